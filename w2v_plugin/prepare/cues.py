"""What every annotation format is read into: tiers of timed cues."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

# Names that say what a tier holds, and not who speaks.
_GENERIC = re.compile(
    r"w2v[ :].*|w2v|doubtful|"
    r"(text|tx|ref|words?|phones?|sentences?|utt(erance)?s?|phrases?|segments?|speech|default|tier"
    r"|trans([ck]ri[^\W\d_]{0,8})?|ort(ho(graph(y|ic))?)?|ipus?|silences|annotations?|labels?|main"
    r"|satz|frase|texte|texto|testo|mary|[\W\d_])*",
    re.IGNORECASE,
)
# `tx@Ana` in ELAN, and `Ana - words` from the Montreal Forced Aligner.
_NAMED = re.compile(r".*@(.+)|(.+) - [^-]+")
# The labels of Praat's "To TextGrid (silences)".
SOUNDING, SILENT = "sounding", "silent"


@dataclass
class Cue:
    start: float
    end: float
    text: str
    line: int = 0
    speaker: str = ""
    removed: list[str] = field(default_factory=list)  # taken out of the text as markup
    key: str = ""  # its ELAN annotation's id, or its interval's number in a TextGrid's tier
    is_draft: bool = False  # its text is still exactly as a model wrote it

    def overlap(self, other: Cue) -> float:
        """Returns the seconds that the two share."""
        return max(0.0, min(self.end, other.end) - max(self.start, other.start))

    def milliseconds(self) -> tuple[int, int]:
        """Returns its start and end as exactly as ELAN keeps them."""
        return round(1000 * self.start), round(1000 * self.end)


@dataclass(eq=False)
class Tier:
    name: str
    cues: list[Cue] = field(default_factory=list)
    participant: str = ""
    kind: str = ""  # ELAN's linguistic type
    channel: str = ""  # in an STM file, whose tiers are the channels of its recordings
    # Where text could be written and no cue is: a TextGrid's empty intervals, and in ELAN the
    # parent's segments that have no annotation here, with the key of the nearest one above.
    gaps: list[Cue] = field(default_factory=list)
    parent: str = ""
    is_associated: bool = False  # each annotation stands for one of the parent's, and has its times
    is_untimed: bool = False  # it divides a segment into parts without times, or depends on such
    has_vocabulary: bool = False  # its values come from a controlled vocabulary

    def speaker(self) -> str:
        if self.participant:
            return self.participant
        if match := _NAMED.fullmatch(self.name):
            return match[1] or match[2]
        return "" if _GENERIC.fullmatch(self.name) else self.name

    def placeholders(self) -> tuple[str, ...]:
        """Returns the labels that only say where sound is, if Praat made the tier from silences.

        A list of English words may have either of them once.
        """
        labels = sum(cue.text in (SOUNDING, SILENT) for cue in self.cues)
        return (SOUNDING, SILENT) if labels > 1 or self.name == "silences" else ()

    def written(self) -> list[Cue]:
        """Returns the cues that have text."""
        blank = ("", *self.placeholders())
        return [cue for cue in self.cues if cue.text.strip() not in blank]
