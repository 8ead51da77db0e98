"""Utterances with their timed words: the tiers that show them, and which to correct first."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from w2v_plugin.decode.transcript import AlignedWord, Alignment, Transcript, Word, pieces_of
from w2v_plugin.errors import printable
from w2v_plugin.prepare import word_tiers
from w2v_plugin.prepare.cues import Cue, Tier
from w2v_plugin.prepare.long_recordings import TimedWord
from w2v_plugin.prepare.word_tiers import WordTiers, cut_utterances, doubt_label, record_label

DOUBTFUL_BELOW = 0.5  # a word's confidence
# Finding an utterance and starting on it takes about as long as correcting so much speech.
_START_SECONDS = 3.0


class Utterance(NamedTuple):
    """A segment with its text, and its words on the same clock."""

    cue: Cue
    words: tuple[Word, ...]

    def expected_errors(self) -> float:
        return sum(1 - word.confidence for word in self.words)


@dataclass
class TierEdit:
    """What changes on one tier. If the file lacks the tier, it is added after the others."""

    tier: Tier
    filled: list[Cue] = field(default_factory=list)  # its cues and gaps, with their new texts
    added: list[Cue] = field(default_factory=list)  # in order, where it has no other cue
    removed: list[Cue] = field(default_factory=list)
    has_points: bool = False  # a new tier whose cues are moments, if the format has such


def in_segment(segment: Cue, result: Transcript, offset: float) -> Utterance:
    """Returns a segment with the words of its sound, which started at `offset` seconds."""

    def moved(word: Word) -> Word:
        start, end = (_within(segment, offset + time) for time in (word.start, word.end))
        return Word(as_label(word.text), start, end, word.confidence)

    words = (moved(word) for word in result.words if word.end > word.start)
    return Utterance(segment, tuple(word for word in words if word.end > word.start))


def at_pauses(result: Transcript, stretch: Cue | None = None, offset: float = 0) -> list[Utterance]:
    """Cuts a recording's words into utterances. It may be a `stretch` that starts at `offset`."""
    stretch = stretch or Cue(0, round(result.duration, 6), "")
    pieces = [
        piece._replace(before=piece.before if place else before)
        for before, word in result.spaced()
        if not isinstance(word, AlignedWord) or word.spoken
        for place, piece in enumerate(pieces_of(word))
    ]
    spaces = [*(piece.before for piece in pieces), ""][1:]
    parts = [
        TimedWord(x.text + space, x.start, x.end, True)
        for x, space in zip(pieces, spaces, strict=True)
    ]
    words = {part: Word(*piece[:4]) for part, piece in zip(parts, pieces, strict=True)}
    if isinstance(result, Alignment):
        parts += [TimedWord("", start, end, False) for start, end in result.extra]
    parts.sort(key=lambda part: (part.start, part.end))
    utterances = []
    for run, cue in cut_utterances(parts, result.duration):
        start, end = (_within(stretch, offset + time) for time in (cue.start, cue.end))
        heard = Transcript(cue.text, tuple(words[part] for part in run), result.duration)
        utterances.append(in_segment(Cue(start, end, as_label(cue.text)), heard, offset))
    return [utterance for utterance in utterances if utterance.words]


def _within(span: Cue, time: float) -> float:
    """Returns the time in whole milliseconds, as ELAN has it, but not outside the span."""
    return min(max(round(time, 3), span.start), span.end)


def as_label(text: str) -> str:
    """Returns the text with escapes for what XML forbids or a terminal would obey."""
    return printable(text).replace("\ufffe", r"\ufffe").replace("\uffff", r"\uffff")


def word_edits(group: WordTiers, utterances: Sequence[Utterance], origin: str) -> list[TierEdit]:
    """Returns the edits that put the utterances on the tiers of words, of doubts and of records."""
    roles = word_tiers.WORDS, word_tiers.DOUBTFUL, word_tiers.RECORDS
    words, doubtful, records = (TierEdit(group.tier(role)) for role in roles)
    for cue, heard in sorted(utterances, key=lambda utterance: utterance.cue.start):
        if records.added and cue.start < records.added[-1].end:
            continue  # no tier may have overlaps, though other programs than ELAN write them
        cues = [Cue(word.start, word.end, word.text) for word in heard]
        words.added += cues
        doubtful.added += (
            replace(x, text=doubt_label(x.text, word.confidence))
            for x, word in zip(cues, heard, strict=True)
            if word.confidence < DOUBTFUL_BELOW
        )
        records.added.append(Cue(cue.start, cue.end, record_label(origin, cue.text, cues)))
    return [words, doubtful, records]


def new_utterance_tier() -> Tier:
    return Tier(word_tiers.UTTERANCES, kind=word_tiers.UTTERANCES)


def new_tiers(result: Transcript, words_first: bool) -> list[TierEdit]:
    """Returns all the tiers of a new file."""
    utterances = at_pauses(result)
    text = TierEdit(new_utterance_tier(), added=[utterance.cue for utterance in utterances])
    if not isinstance(result, Alignment):
        return [text, *word_edits(WordTiers({}, ""), utterances, word_tiers.DRAFT)]
    words, *rest = word_edits(WordTiers({}, ""), utterances, word_tiers.GIVEN)
    whole = Cue(0, round(result.duration, 6), "")
    label = word_tiers.EXTRA_LABEL
    extra = [Cue(_within(whole, a), _within(whole, b), label) for a, b in result.extra]
    runs = groupby((x for x in result.words if not x.spoken), lambda x: _within(whole, x.start))
    unspoken = [Cue(time, time, as_label(" ".join(x.text for x in run))) for time, run in runs]
    faults = [
        TierEdit(Tier(word_tiers.EXTRA, kind=word_tiers.RECORDS), added=extra),
        TierEdit(
            Tier(word_tiers.UNSPOKEN, kind=word_tiers.RECORDS), added=unspoken, has_points=True
        ),
    ]
    return [words, *faults, text, *rest] if words_first else [text, words, *faults, *rest]


def most_worth_correcting(
    utterances: Iterable[tuple[str, Utterance]], number: int
) -> list[tuple[str, Utterance]]:
    """Returns the utterances, each with its file, that have most expected errors for the effort.

    The effort is the utterance's length, and a constant for finding it.
    """

    def worth(entry: tuple[str, Utterance]) -> float:
        utterance = entry[1]
        seconds = utterance.cue.end - utterance.cue.start
        return utterance.expected_errors() / (seconds + _START_SECONDS)

    return heapq.nlargest(number, utterances, key=worth)
