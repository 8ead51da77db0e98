"""The tiers that `transcribe` and `align` write beside a transcript, and how they are read back.

A new file has `utterances`, `words`, `doubtful` and `w2v`. Beside a user's tier `tx`, the last
three are called `w2v words: tx`, `w2v doubtful: tx` and `w2v: tx`.

The tier `w2v` has a record for each utterance, such as `draft 3fa9c2 3fa9c2`: whether the model
wrote it, and checksums of its text and of its words. These show later which of the two was
corrected. They stand on a tier because Praat keeps nothing else when it saves a file.
"""

from __future__ import annotations

import re
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.prepare.cleaning import UNINTELLIGIBLE
from w2v_plugin.prepare.cues import Cue, Tier
from w2v_plugin.prepare.long_recordings import Cutter, TimedWord
from w2v_plugin.prepare.report import Findings
from w2v_plugin.text.files import tidy
from w2v_plugin.text.vocabulary import UNSPACED_SCRIPT

UTTERANCES, WORDS, DOUBTFUL, RECORDS = "utterances", "words", "doubtful", "w2v"
EXTRA, UNSPOKEN = "not in the text", "not spoken"
DRAFT, ALIGNED = "draft", "aligned"

_LONGEST = 12.0  # seconds of an utterance, with its share of the pauses around it
_PAUSE = 0.8  # seconds between two words that end an utterance
_BESIDE = re.compile(rf"{RECORDS}(?: ({WORDS}|{DOUBTFUL}))?: (.*)", re.DOTALL)
_RECORD = re.compile(rf"({DRAFT}|{ALIGNED}) ([0-9a-f]{{6}}) ([0-9a-f]{{6}})")


def cut_utterances(
    parts: Sequence[TimedWord], seconds: float
) -> Iterator[tuple[Sequence[TimedWord], Cue]]:
    """Groups words, which are in order, into utterances that end at pauses.

    No utterance reaches across a part that is not usable, which is speech that the text lacks.
    """
    cutter = Cutter([part for part in parts if part.end > part.start], seconds, _LONGEST)
    for usable, group in groupby(parts, lambda part: part.usable):
        run = list(group)
        sounds = [n for n, word in enumerate(run) if word.end > word.start]
        if not (usable and sounds):
            continue
        cuts = [b for a, b in pairwise(sounds) if run[b].start - run[a].end >= _PAUSE]
        for first, stop in pairwise([0, *cuts, len(run)]):
            for words, start, end in cutter.pieces(run[first:stop]):
                heard = [word for word in words if word.end > word.start]
                start, end = min(start, heard[0].start), max(end, heard[-1].end)  # one long word
                yield words, Cue(start, end, "".join(word.text for word in words).strip())


def record_label(origin: str, text: str, words: Iterable[Cue]) -> str:
    """Returns an utterance's label on the tier of records. `origin` is `DRAFT` or `ALIGNED`."""
    return f"{origin} {_checksum(text)} {_checksum(' '.join(word.text for word in words))}"


def _checksum(text: str) -> str:
    plain = " ".join(tidy(text).split()).encode(errors="replace")
    return f"{zlib.crc32(plain) & 0xFFFFFF:06x}"


class Timeline:
    """Finds the cues at a given time."""

    def __init__(self, cues: Iterable[Cue]) -> None:
        self._cues = sorted(cues, key=lambda cue: cue.start)
        self._reached = list(accumulate((cue.end for cue in self._cues), max))

    def during(self, span: Cue) -> list[Cue]:
        first = bisect_right(self._reached, span.start)
        stop = bisect_left(self._cues, span.end, key=lambda cue: cue.start)
        return [cue for cue in self._cues[first:stop] if cue.overlap(span) > 1e-6]


class UtteranceRecord(NamedTuple):
    """What a command noted of an utterance, and the words that stand there now."""

    cue: Cue
    is_draft: bool
    text_checksum: str
    words_checksum: str
    words: list[Cue]

    def fits(self, text: str) -> bool:
        """Returns whether this is the text that the utterance had."""
        return _checksum(text) == self.text_checksum

    def has_new_words(self) -> bool:
        """Returns whether someone has corrected the words, and not just removed them all."""
        text = " ".join(word.text for word in self.words)
        return bool(self.words) and _checksum(text) != self.words_checksum


@dataclass
class WordTiers:
    """The tiers that were written for one transcript, by their names in a new file."""

    tiers: dict[str, Tier]
    suffix: str  # the transcript's name as theirs have it; empty in a new file
    transcript: Tier | None = None

    def tier(self, role: str) -> Tier:
        """Returns the tier for `WORDS`, `DOUBTFUL` or `RECORDS`: a new one, if there is none."""
        prefix = RECORDS if role == RECORDS else f"{RECORDS} {role}"
        name = f"{prefix}: {self.suffix}" if self.suffix else role
        participant = self.transcript.participant if self.transcript else ""
        return self.tiers.get(role) or Tier(name, [], participant, prefix)

    def records(self) -> list[UtteranceRecord]:
        """Returns the records. A word belongs to the one that it shares most time with."""
        labels = ((cue, _RECORD.fullmatch(cue.text.strip())) for cue in self.tier(RECORDS).cues)
        records = {id(c): UtteranceRecord(c, m[1] == DRAFT, m[2], m[3], []) for c, m in labels if m}
        timeline = Timeline(record.cue for record in records.values())
        for word in sorted(self.tier(WORDS).written(), key=lambda word: word.start):
            if cues := timeline.during(word):
                records[id(max(cues, key=word.overlap))].words.append(word)
        return list(records.values())

    def as_utterances(self) -> Tier:
        """Returns the tier of words with its words grouped into utterances."""
        tier = self.tier(WORDS)
        words = sorted(tier.written(), key=lambda word: word.start)
        texts = _spaced([word.text.strip() for word in words])
        parts = [
            TimedWord(text, x.start, x.end, True) for text, x in zip(texts, words, strict=True)
        ]
        lines = {part: word.line for part, word in zip(parts, words, strict=True)}
        parts += [TimedWord("", x.start, x.end, False) for x in self.tier(EXTRA).written()]
        seconds = max((cue.end for cue in tier.cues + tier.gaps), default=0)
        pieces = cut_utterances(sorted(parts, key=lambda part: part.start), seconds)
        return replace(tier, cues=[replace(cue, line=lines[run[0]]) for run, cue in pieces])


def find_word_tiers(tiers: Sequence[Tier]) -> list[WordTiers]:
    """Returns the sets of tiers that our commands wrote, each with its transcript if it is left."""
    groups: dict[str, WordTiers] = {}
    plain = {x.name: x for x in tiers if x.name in (WORDS, DOUBTFUL, RECORDS, EXTRA, UNSPOKEN)}
    if RECORDS in plain or (WORDS in plain and len(plain) > 1):
        groups[""] = WordTiers(plain, "")
    for tier in tiers:
        if match := _BESIDE.fullmatch(tier.name):
            groups.setdefault(match[2], WordTiers({}, match[2])).tiers[match[1] or RECORDS] = tier
    others = without_word_tiers(tiers, groups.values())
    for group in groups.values():
        named = (tier for tier in others if tier.name == (group.suffix or UTTERANCES))
        group.transcript = next(named, None) or _renamed(group, others)
    return list(groups.values())


def without_word_tiers(tiers: Sequence[Tier], groups: Iterable[WordTiers]) -> list[Tier]:
    ours = {tier for group in groups for tier in group.tiers.values()}
    return [tier for tier in tiers if tier not in ours]


def _renamed(group: WordTiers, tiers: Sequence[Tier]) -> Tier | None:
    """Returns the tier that has most of the records' texts and times, if any has some."""
    records = group.records()
    checksums = {record.text_checksum for record in records}
    spans = {(record.cue.start, record.cue.end) for record in records}

    def likeness(tier: Tier) -> int:
        return sum(
            (_checksum(x.text) in checksums) + ((x.start, x.end) in spans) for x in tier.cues
        )

    return max(filter(likeness, tiers), key=likeness, default=None)


def take_corrections(group: WordTiers, path: Path, findings: Findings) -> None:
    """Gives the transcript what was corrected on the tier of words alone, and reports that.

    It also marks the utterances that are still exactly as the model wrote them.
    """
    assert group.transcript
    utterances, name = Timeline(group.transcript.written()), group.transcript.name
    records = group.records()
    for record in records:
        cues = utterances.during(record.cue)
        same = next((cue for cue in cues if record.fits(cue.text)), None)
        words = "".join(_spaced([word.text.strip() for word in record.words]))
        if not record.has_new_words():
            if same and record.is_draft:
                same.is_draft = True
        elif same:
            # A mark of unintelligible speech may have no word, and must still keep the clip out.
            marks = [mark[0] for mark in UNINTELLIGIBLE.finditer(same.text)]
            same.text = " ".join([words, *marks])
            heading = "Corrected on the tier of words only, so the text is taken from there"
            findings.lists[heading].append(f"{path}:{same.line}")
        elif cues and words.split() != " ".join(cue.text for cue in cues).split():
            heading = f"Corrected in two ways, so the tier {name!r} counts and its words do not"
            findings.lists[heading].append(f"{path}:{cues[0].line}")
    recorded = Timeline(record.cue for record in records)
    for word in group.tier(WORDS).written():
        if not utterances.during(word) and not recorded.during(word):
            findings.left_out[f"a word outside the segments of {name!r}"].append(
                f"{path}:{word.line}"
            )


def _spaced(words: Sequence[str]) -> list[str]:
    """Returns the words with a space after each, but for the last and in scripts without spaces."""
    return [
        word + " " * bool(following and not all(map(UNSPACED_SCRIPT.search, (word, following))))
        for word, following in pairwise([*words, ""])
    ]
