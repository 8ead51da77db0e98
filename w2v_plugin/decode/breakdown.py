"""Breaks an evaluation's errors down by speaker, by source and by letter."""

from __future__ import annotations

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from w2v_plugin.decode.evaluation import Evaluation
from w2v_plugin.errors import listed

SMALL_GROUP_SECONDS = 30
_NAMED_LETTERS = 20  # in a sentence
_DOTTED_CIRCLE = "\u25cc"


class ClipGroup(NamedTuple):
    """The clips of one speaker or source, as each model scored them."""

    name: str
    scores: list[Evaluation]

    @property
    def is_small(self) -> bool:
        return self.scores[0].seconds < SMALL_GROUP_SECONDS


def group_clips(scores: Sequence[Evaluation], key: str) -> list[ClipGroup]:
    """Returns the groups by `key`, which is "speaker" or "source". A lone group gives none.

    The first model's worst come first, by CER or PER. Small groups come last, as chance alone puts
    some of them at the top.
    """
    places = defaultdict(list)
    for place, clip in enumerate(scores[0].clips):
        places[getattr(clip, key)].append(place)
    groups = [
        ClipGroup(
            name or "(not known)", [replace(x, clips=[x.clips[n] for n in own]) for x in scores]
        )
        for name, own in places.items()
    ]
    rate = "PER" if scores[0].phones else "CER"
    groups.sort(key=lambda group: (group.is_small, -group.scores[0].rates[rate], group.name))
    return groups if len(groups) > 1 else []


def count_confusions(
    pairs: Iterable[tuple[Sequence[str], Sequence[str]]],
) -> Counter[tuple[str, str]]:
    """Counts what each unit of the references became, by the edits that the error rate counts.

    A unit that was right is paired with itself. "" stands for nothing, so that (x, "") is a
    deletion and ("", x) an insertion.
    """
    counts: Counter[tuple[str, str]] = Counter()
    for reference, hypothesis in pairs:
        became = list(reference)
        for edit in Levenshtein.editops(reference, hypothesis):
            result = "" if edit.tag == "delete" else hypothesis[edit.dest_pos]
            if edit.tag == "insert":
                counts["", result] += 1
            else:
                became[edit.src_pos] = result
        counts.update(zip(reference, became, strict=True))
    return counts


def word_confusions(scores: Evaluation) -> Counter[tuple[str, str]]:
    return count_confusions((x.reference.split(), x.hypothesis.split()) for x in scores.clips)


def commonest(confusions: Counter[tuple[str, str]], count: int) -> list[tuple[str, str, int]]:
    """Returns the most frequent errors: the reference's unit, what it became, and how often.

    Substitutions win a tie, as they say more than deletions and insertions.
    """
    wrong = [(*pair, times) for pair, times in confusions.items() if pair[0] != pair[1]]
    return sorted(wrong, key=lambda error: (-error[2], "" in error, error))[:count]


class LetterScore(NamedTuple):
    """How one letter or phone fared."""

    letter: str
    occurrences: int  # in the references
    right: int
    written: int  # by the model, rightly or not
    became: tuple[str, int] | None  # its commonest error, which is "" for a deletion, and how often
    in_alphabet: bool

    @property
    def missed(self) -> int:
        return self.occurrences - self.right

    @property
    def percent_right(self) -> float:
        return 100 * self.right / max(self.occurrences, 1)

    @property
    def remark(self) -> str:
        if self.written:
            return ""
        return "never written" if self.in_alphabet else "not in the model's alphabet"


class LetterTable:
    """The score of each character that CER counts, or of each phone. The most missed are first."""

    def __init__(self, scores: Evaluation) -> None:
        self.unit = "phone" if scores.phones else "letter"
        texts = ((x.reference, x.hypothesis) for x in scores.clips)
        self.confusions = word_confusions(scores) if scores.phones else count_confusions(texts)
        occurrences: Counter[str] = Counter()
        written: Counter[str] = Counter()
        for (letter, result), times in self.confusions.items():
            occurrences[letter] += times
            written[result] += times
        became: dict[str, tuple[str, int]] = {}
        for letter, result, times in commonest(self.confusions, len(self.confusions)):
            became.setdefault(letter, (result, times))
        rows = (
            LetterScore(
                x,
                occurrences[x],
                self.confusions[x, x],
                written[x],
                became.get(x),
                scores.can_write(x),
            )
            for x in {*occurrences, *written} - {""}
        )
        self.rows = sorted(rows, key=lambda x: (-x.missed, -x.occurrences, x.letter))

    def describe_unwritten(self) -> list[str]:
        """Returns a sentence on the letters that the model lacks, and one on its unused ones."""
        length, sentences = sum(row.occurrences for row in self.rows), []
        causes = {False: "as its alphabet lacks", True: "though its alphabet has"}
        for in_alphabet, cause in causes.items():
            rows = [x for x in self.rows if not x.written and x.in_alphabet == in_alphabet]
            if count := sum(row.occurrences for row in rows):
                names = map(_with_count, rows)
                lead = f"wrote none of {count:,} {self.unit}s"
                if count == 1:
                    lead = f"did not write 1 {self.unit}"
                sentences.append(
                    f"The model {lead} in the references "
                    f"({100 * count / length:.1f}% of their text), {cause} "
                    f"{'it' if count == 1 else 'them'}: {listed(names, len(rows), _NAMED_LETTERS)}."
                )
        return sentences


def _with_count(row: LetterScore) -> str:
    """Returns such as "á (63)". A mark keeps a right-to-left letter from turning the list round."""
    mark = "\u200e" * (unicodedata.bidirectional(row.letter[0]) in ("R", "AL"))
    return f"{visible(row.letter)}{mark} ({row.occurrences:,})"


def visible(unit: str) -> str:
    """Returns a letter, phone or word in a form that can be read by itself.

    An accent gets a dotted circle to sit on, and an invisible character is named.
    """
    if not unit:
        return "(nothing)"
    category = unicodedata.category(unit[0])
    if len(unit) == 1 and category[0] in "CZ":
        return f"({unicodedata.name(unit, f'U+{ord(unit):04X}').lower()})"
    return _DOTTED_CIRCLE * (category[0] == "M") + unit
