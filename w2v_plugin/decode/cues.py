"""Cuts a transcript into subtitle cues."""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from w2v_plugin.decode.transcript import AlignedWord, Transcript, Word
from w2v_plugin.text.vocabulary import UNSPACED_SCRIPT

_LINE_WIDTH = 42  # columns, of which a Chinese, Japanese or Korean character takes two
_LONGEST_CUE = 7.0  # seconds, as are the next two
_PAUSE = 0.8
_LINGER = 0.5


class _Piece(NamedTuple):
    """What is never cut: a word, or a letter of one that has to be."""

    text: str
    start: float
    end: float
    before: str  # a space, or nothing


def cues(transcript: Transcript) -> Iterator[tuple[float, float, list[str]]]:
    """Up to two lines at a time. A cue stays a moment after its last word if there is room."""
    groups: list[list[_Piece]] = []
    for place, (before, word) in enumerate(transcript.spaced()):
        if isinstance(word, AlignedWord) and not word.spoken:
            continue
        first, *rest = _pieces(word, transcript._parts.get(place, ()))
        for piece in (first._replace(before=before), *rest):
            if groups and _fits(groups[-1], piece):
                groups[-1].append(piece)
            else:
                groups.append([piece])
    limits = [*(group[0].start for group in groups[1:]), transcript.duration]
    for group, limit in zip(groups, limits, strict=False):
        yield group[0].start, min(group[-1].end + _LINGER, limit), _lines(group)


def may_be_cut(text: str) -> bool:
    """Whether a word is really a run of words, in a script without spaces."""
    return bool(UNSPACED_SCRIPT.search(text))


def _pieces(word: Word, parts: Sequence[Word]) -> list[_Piece]:
    whole = _width(word.text) <= _LINE_WIDTH and word.end - word.start <= _LONGEST_CUE
    if not may_be_cut(word.text) or (
        whole and all(b.start - a.end < _PAUSE for a, b in itertools.pairwise(parts))
    ):
        return [_Piece(word.text, word.start, word.end, " ")]
    pieces: list[_Piece] = []
    for part in parts or _spread(word):
        if pieces and _belong_together(pieces[-1].text[-1], part.text[0]):
            pieces[-1] = pieces[-1]._replace(text=pieces[-1].text + part.text, end=part.end)
        else:
            pieces.append(_Piece(part.text, part.start, part.end, "" if pieces else " "))
    return pieces


def _spread(word: Word) -> Iterator[Word]:
    """The letters of a word whose symbols have no times, at an even pace."""
    step = (word.end - word.start) / len(word.text)
    for n, letter in enumerate(word.text):
        yield Word(letter, word.start + n * step, word.start + (n + 1) * step, word.confidence)


def _belong_together(last: str, first: str) -> bool:
    """A mark stays with its letter, and a Latin name or a number stays whole."""
    return unicodedata.category(first)[0] in "MP" or (last + first).isascii()


def _fits(cue: Sequence[_Piece], piece: _Piece) -> bool:
    return (
        piece.start - cue[-1].end < _PAUSE
        and piece.end - cue[0].start <= _LONGEST_CUE
        and len(_lines([*cue, piece])) <= 2
    )


def _lines(pieces: Iterable[_Piece]) -> list[str]:
    lines: list[str] = []
    for piece in pieces:
        if lines and _width(longer := lines[-1] + piece.before + piece.text) <= _LINE_WIDTH:
            lines[-1] = longer
        else:
            lines.append(piece.text)
    return lines


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)
