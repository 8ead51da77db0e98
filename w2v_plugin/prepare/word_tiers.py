"""The tiers that `transcribe` and `align` write beside a transcript, and how they are read back.

A new file has `utterances`, `words`, `doubtful` and `w2v`. Beside a user's tier `tx`, the last
three are called `w2v words: tx`, `w2v doubtful: tx` and `w2v: tx`.

The tier `w2v` has a record for each utterance, such as `draft 3fa9c2 3fa9c2 07be41`: where its text
came from, and checksums of that text, of its words and of their times. These show later what was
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

from w2v_plugin.prepare import grouped
from w2v_plugin.prepare.cues import Cue, Tier
from w2v_plugin.prepare.long_recordings import Cutter, TimedWord
from w2v_plugin.prepare.report import Findings
from w2v_plugin.text.files import tidy
from w2v_plugin.text.vocabulary import UNSPACED_SCRIPT

UTTERANCES, WORDS, DOUBTFUL, RECORDS = "utterances", "words", "doubtful", "w2v"
EXTRA, UNSPOKEN = "not in the text", "not spoken"
EXTRA_LABEL = "speech"
# A record's text was written by the model, given to `align` for a new file, or in the file before.
DRAFT, GIVEN, ALIGNED = "draft", "given", "aligned"

_LONGEST = 12.0  # seconds of an utterance, with its share of the pauses around it
_PAUSE = 0.8  # seconds between two words that end an utterance
_BESIDE = re.compile(rf"{RECORDS}(?: ({WORDS}|{DOUBTFUL}))?: (.*)", re.DOTALL)
_SUM = "([0-9a-f]{6})"
_RECORD = re.compile(rf"({DRAFT}|{GIVEN}|{ALIGNED}) {_SUM} {_SUM}(?: {_SUM})?")
_CONFIDENCE = re.compile(r" \(\d+%\)$")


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


def record_label(origin: str, text: str, words: Sequence[Cue]) -> str:
    """Returns an utterance's label on the tier of records."""
    return " ".join([origin, *map(_checksum, (text, _spelt(words), _times(words)))])


def doubt_label(word: str, confidence: float) -> str:
    """Returns a word's label on the tier of doubtful words."""
    return f"{word} ({int(100 * confidence)}%)"


def _spelt(cues: Iterable[Cue]) -> str:
    """Returns the cues' words as one text, which is the same however they divide it."""
    return "".join(_spaced([word for cue in cues for word in cue.text.split()]))


def _times(cues: Iterable[Cue]) -> str:
    return " ".join(str(time) for cue in cues for time in cue.milliseconds())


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

    def main(self, span: Cue) -> Cue | None:
        """Returns the cue that shares most time with the span, if any shares some."""
        return max(self.during(span), key=span.overlap, default=None)


class UtteranceRecord(NamedTuple):
    """What a command noted of an utterance, and what stands there now."""

    cue: Cue
    origin: str
    text_checksum: str
    words_checksum: str
    times_checksum: str | None
    words: list[Cue]
    marks: list[Cue]  # the doubts that the command wrote, and annotations that were emptied

    def fits(self, text: str) -> bool:
        """Returns whether this is the text that the utterance had."""
        return _checksum(text) == self.text_checksum

    def had_words_for(self, utterance: Cue) -> bool:
        """Returns whether the words spelt all of this text. Those not spoken have no times."""
        return _checksum(_spelt([utterance])) == self.words_checksum

    def has_new_words(self) -> bool:
        """Returns whether someone has corrected the words, and not just removed them all."""
        return bool(self.words) and _checksum(_spelt(self.words)) != self.words_checksum

    def is_corrected(self) -> bool:
        """Returns whether someone has corrected the words or their times."""
        is_moved = self.times_checksum not in (None, _checksum(_times(self.words)))
        return self.has_new_words() or (bool(self.words) and is_moved)

    def cues(self) -> list[Cue]:
        """Returns the record's own cue, and those that belong to it on the other tiers."""
        return [self.cue, *self.words, *self.marks]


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

    def is_writable(self) -> bool:
        """Returns whether the tiers are surely ours. Plain names alone may be a user's choice."""
        return bool(self.suffix) or RECORDS in self.tiers

    def records(self) -> list[UtteranceRecord]:
        """Returns the records. A word belongs to the one that it shares most time with."""
        labels = ((cue, _RECORD.fullmatch(cue.text.strip())) for cue in self.tier(RECORDS).cues)
        records = {
            id(cue): UtteranceRecord(cue, m[1], m[2], m[3], m[4], [], []) for cue, m in labels if m
        }
        timeline = Timeline(record.cue for record in records.values())
        for word in sorted(self.tier(WORDS).cues, key=lambda word: word.start):
            if record := records.get(id(timeline.main(word))):
                (record.words if word.text.strip() else record.marks).append(word)
        for doubt in self.tier(DOUBTFUL).cues:
            if (record := records.get(id(timeline.main(doubt)))) and _is_mark(doubt, record):
                record.marks.append(doubt)
        return list(records.values())

    def by_hand(self, role: str) -> list[Cue]:
        """Returns the cues of a tier that no record shows to be as a command wrote them."""
        ours = {id(cue) for x in self.records() if not x.is_corrected() for cue in x.cues()}
        return [cue for cue in self.tier(role).cues if id(cue) not in ours]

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


def _is_mark(doubt: Cue, record: UtteranceRecord) -> bool:
    """Returns whether a cue on the tier of doubtful words is empty, or could be as written."""
    word, is_marked = _CONFIDENCE.subn("", doubt.text.strip())
    known = [] if record.has_new_words() else [cue.text.strip() for cue in record.words]
    return not word or (bool(is_marked) and (not known or word in known))


def find_word_tiers(tiers: Sequence[Tier]) -> list[WordTiers]:
    """Returns the sets of tiers that our commands wrote, each with its transcript if it is left."""
    groups: dict[str, WordTiers] = {}
    plain = {x.name: x for x in tiers if x.name in (WORDS, DOUBTFUL, RECORDS, EXTRA, UNSPOKEN)}
    has_company = len(plain) > 1 or any(tier.name == UTTERANCES for tier in tiers)
    if RECORDS in plain or (WORDS in plain and has_company):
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
    """Gives the transcript what was corrected on the tier of words alone, and lists all the rest.

    It also marks the utterances that are still exactly as the model wrote them.
    """
    assert group.transcript
    utterances, name = Timeline(group.transcript.written()), group.transcript.name
    records = group.records()
    for record in records:
        cues = utterances.during(record.cue)
        same = next((cue for cue in cues if record.fits(cue.text)), None)
        if not record.has_new_words():
            if same and record.origin == DRAFT:
                same.is_draft = True
        elif same and record.had_words_for(same):
            same.text = _spelt(record.words)
            heading = "Corrected on the tier of words only, so the text is taken from there"
            findings.lists[heading].append(f"{path}:{same.line}")
        elif _spelt(record.words) != _spelt(cues):
            cause = "Corrected on a tier that lacks some words" if same else "Corrected in two ways"
            heading = f"{cause}, so the tier {name!r} counts and its words do not"
            findings.lists[heading].append(f"{path}:{(cues or record.words)[0].line}")
    recorded = {id(word) for record in records for word in record.words}
    words = sorted(group.tier(WORDS).written(), key=lambda word: word.start)
    for own in grouped((id(utterances.main(word)), word) for word in words).values():
        if not (others := [f"{path}:{x.line}" for x in own if id(x) not in recorded]):
            continue
        if not (utterance := utterances.main(own[0])):
            findings.left_out[f"a word outside the segments of {name!r}"] += others
        elif _spelt(own) != _spelt([utterance]):
            heading = f"Its words differ from the text, so the tier {name!r} counts and they do not"
            findings.lists[heading].append(others[0])


def list_changed_doubts(group: WordTiers, read: Tier, path: Path, findings: Findings) -> None:
    """Lists what someone has written on the tier of doubtful words, which is never read.

    A word is not listed if the tier that is `read` has been given it too.
    """
    records, utterances = group.records(), Timeline(read.written())
    marks = {id(cue) for record in records for cue in record.marks}
    drafts = {record.text_checksum for record in records}
    tier = group.tier(DOUBTFUL)
    for doubt in (cue for cue in tier.written() if id(cue) not in marks):
        word = _CONFIDENCE.sub("", doubt.text.strip())
        texts = [x.text for x in utterances.during(doubt) if _checksum(x.text) not in drafts]
        if not any(f" {word} " in f" {text} " for text in texts):
            heading = f"Written on the tier {tier.name!r}, but only {read.name!r} is read"
            findings.lists[heading].append(f"{path}:{doubt.line}")


def _spaced(words: Sequence[str]) -> list[str]:
    """Returns the words with a space after each, but for the last and in scripts without spaces."""
    return [
        word + " " * bool(following and not all(map(UNSPACED_SCRIPT.search, (word, following))))
        for word, following in pairwise([*words, ""])
    ]
