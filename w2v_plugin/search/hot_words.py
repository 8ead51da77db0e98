"""Writes names and terms that the user expects over the words that nearly say them.

This is a second pass over a finished search, as in CTC word spotting. All that it can do is put a
whole phrase in the place of whole words, so every other word keeps its text and its times. Among
word pieces a phrase matches in any case, and the model chooses its capitals and punctuation.
"""

from __future__ import annotations

import heapq
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from w2v_plugin.errors import InputError
from w2v_plugin.search.greedy import (
    SYMBOLS_TRIED,
    Sentence,
    Span,
    beam_threshold,
    join_spans,
    path_words,
)
from w2v_plugin.search.pieces import LOOSE_BYTES, as_bytes, symbol_texts, with_bytes_joined
from w2v_plugin.search.spelling import Alphabet
from w2v_plugin.text.files import read_text
from w2v_plugin.text.vocabulary import UNSPACED_SCRIPT, Vocabulary

_CLEAR = 0.9  # the probability of a letter that was clearly spoken
_CONTEXT = 6  # units on each side, which is as far as a language model looks
_WIDENING = 2.0
_CACHED_FRAMES = 1024
_PIECES_TRIED = 64  # in each frame

_Backtrace = tuple[int, int, Any] | None  # a frame, its symbol, and those before it
_Beam = dict[tuple[str, int], tuple[float, _Backtrace]]  # by the text so far and the last symbol
_Symbols = list[tuple[int, float]]  # each with its score, less that of its frame's best


class _Unit(NamedTuple):
    """The least that a phrase replaces: a word, or a letter of a script without spaces."""

    span: Span
    starts_word: bool


class _Match(NamedTuple):
    """A phrase in the place of the units from `first` to before `stop`."""

    first: int
    stop: int
    words: list[Span]
    gain: float
    frames: slice  # of the old words and the new
    path: np.ndarray  # in those frames


class HotWords:
    """Writes a phrase where its bonus, `score` for each letter, outweighs what the search loses."""

    def __init__(
        self, phrases: Sequence[str], vocabulary: Vocabulary, score: float, beam: int
    ) -> None:
        if not 0 <= score < math.inf:
            raise InputError(f"The hot word score is {score}. It must be finite, and 0 or more.")
        self._vocabulary, self._texts = vocabulary, symbol_texts(vocabulary)
        self._score, self._beam, self._margin = score, beam, beam_threshold(beam, _WIDENING)
        # A word is too short to show which i its language has.
        alphabets = [Alphabet(vocabulary, turkish_i) for turkish_i in (False, True)]
        self._plain = alphabets[0].plain
        if variants := alphabets[0].variants:
            self._texts = tuple(map(variants.plain, self._texts))
        # A rare word's piece has many more rivals than its letter would have.
        self._tried = _PIECES_TRIED if vocabulary.tokenizer else SYMBOLS_TRIED
        self._phrases = {form for phrase in phrases for form in _written_forms(phrase, alphabets)}
        self.words = frozenset(word for phrase in self._phrases for word in phrase.split())
        spelt = (as_bytes(f"{phrase} ") for phrase in self._phrases)  # a piece may be one byte
        beginnings = (
            x[:size].decode(errors="surrogateescape") for x in spelt for size in range(len(x) + 1)
        )
        self._bonus = {x: score * len(_unspaced(LOOSE_BYTES.sub("", x))) for x in beginnings}

    def write_into(self, sentence: Sentence, log_probs: np.ndarray) -> Sentence:
        """Returns the sentence with the phrases that gain by it. Of rivals, the best is taken."""
        units = list(_units(sentence.words))
        chosen: list[_Match] = []
        plain = [unit._replace(span=self._as_plain(unit.span)) for unit in units]
        for match in sorted(self._matches(sentence, plain, log_probs), key=lambda x: -x.gain):
            if all(_precedes(match, other) or _precedes(other, match) for other in chosen):
                chosen.append(match)
        path = sentence.path.copy()
        for match in sorted(chosen, key=lambda x: -x.first):
            units[match.first : match.stop] = _in_place_of(units[match.first], match.words)
            path[match.frames] = match.path
        return sentence._replace(words=_words(units), path=path)

    def _as_plain(self, word: Span) -> Span:
        """Returns a word without its capitals and marks. It keeps the frames of those."""
        if (text := self._plain(word.text)) in ("", word.text):
            return word
        parts = (part._replace(text=self._plain(part.text)) for part in word.parts)
        return word._replace(text=text, parts=tuple(part for part in parts if part.text))

    def _matches(
        self, sentence: Sentence, units: list[_Unit], log_probs: np.ndarray
    ) -> Iterator[_Match]:
        """Yields each replacement that is allowed and raises the score."""
        best, frames = log_probs.argmax(1), np.arange(len(log_probs))
        # Without a language model's score for it, a phrase is judged by sound alone.
        to_beat = best if sentence.prior is None else sentence.path
        lost = log_probs[frames, best] - log_probs[frames, to_beat]
        earned = self._earned(units)
        symbols = lru_cache(_CACHED_FRAMES)(partial(self._likely_symbols, log_probs))
        # A phrase may use the silence on both sides of the units that it replaces.
        starts = [0, *(unit.span.stop for unit in units)]
        stops = [*(unit.span.start for unit in units), len(log_probs)]

        def read(path: np.ndarray, start: int) -> list[Span]:
            scores = log_probs[frames[start : start + len(path)], path]
            return [word.shifted(start) for word in path_words(path, scores, self._vocabulary)]

        def spoken(words: list[Span]) -> list[Span]:
            return [self._as_plain(word) for word in words if self._plain(word.text)]

        for first, start in enumerate(starts[:-1]):
            for stop, path, score in self._spot(symbols, first, starts, stops):
                old, words = units[first:stop], read(path, start)
                heard = read(best[start : stops[stop]], start)
                if not _may_replace(spoken(words), old, spoken(heard)):
                    continue
                gain = score + float(lost[start : stops[stop]].sum()) - sum(earned[first:stop])
                if sentence.prior is not None:
                    before = units[max(first - _CONTEXT, 0) : first]
                    after = units[stop : stop + _CONTEXT]
                    gain += sentence.prior(_text([*before, *_in_place_of(old[0], words), *after]))
                    gain -= sentence.prior(_text([*before, *old, *after]))
                if gain > 0:
                    left = min(words[0].start, old[0].span.start)
                    right = max(words[-1].stop, old[-1].span.stop)
                    symbols_there = path[left - start : right - start]
                    yield _Match(first, stop, words, gain, slice(left, right), symbols_there)

    def _earned(self, units: Sequence[_Unit]) -> list[float]:
        """Returns each unit's bonus for being in a phrase already, which a replacement forfeits."""
        earned = [0.0] * len(units)
        for first in range(len(units)):
            for stop in range(first + 1, len(units) + 1):
                if (text := _text(run := units[first:stop])) not in self._bonus:
                    break
                if text in self._phrases:
                    earned[first:stop] = (self._score * len(unit.span.text) for unit in run)
        return earned

    def _likely_symbols(self, log_probs: np.ndarray, frame: int) -> _Symbols:
        scores = log_probs[frame] - log_probs[frame].max()
        near = np.flatnonzero(scores >= -self._margin)
        symbols = zip(near.tolist(), scores[near].tolist(), strict=True)
        return heapq.nlargest(self._tried, symbols, key=lambda symbol: symbol[1])

    def _spot(
        self, symbols: Callable[[int], _Symbols], first: int, starts: list[int], stops: list[int]
    ) -> Iterator[tuple[int, np.ndarray, float]]:
        """Reads the frames from one unit on as a phrase and nothing else, by a beam search.

        Yields the unit before which a phrase is whole, its path, and its score with the bonus.
        """
        blank, start = self._vocabulary.blank, starts[first]
        beam: _Beam = {("", blank): (0.0, None)}
        frame = start
        for stop in range(first + 1, len(stops)):
            while frame < stops[stop]:
                if frame == starts[first + 1]:  # a phrase that starts later is another unit's
                    beam = {key: value for key, value in beam.items() if key[0]}
                if not (beam := self._advance(beam, frame, symbols(frame))):
                    return
                frame += 1
            for (text, _), (score, backtrace) in beam.items():
                if text.rstrip() in self._phrases:
                    path = np.full(frame - start, blank)
                    while backtrace is not None:
                        time, symbol, backtrace = backtrace
                        path[time - start] = symbol
                    yield stop, path, score

    def _advance(self, beam: _Beam, frame: int, symbols: _Symbols) -> _Beam:
        """Returns the beam one frame on. A letter's bonus counts at once, to keep it there."""
        blank = self._vocabulary.blank
        found: _Beam = {}
        for (text, last), (before, backtrace) in beam.items():
            for symbol, heard in symbols:
                longer = text
                if symbol not in (blank, last):
                    longer = with_bytes_joined(text + self._texts[symbol])
                    longer = longer.lstrip().replace("  ", " ")
                if longer not in self._bonus:
                    continue
                score = before + heard + (self._bonus[longer] - self._bonus[text])
                rival = found.get(key := (longer, symbol))
                if score > (-self._margin if rival is None else rival[0]):
                    found[key] = score, backtrace if symbol == blank else (frame, symbol, backtrace)
        return dict(heapq.nlargest(self._beam, found.items(), key=lambda item: item[1][0]))


def _may_replace(phrase: list[Span], old: Sequence[_Unit], heard: list[Span]) -> bool:
    """Returns whether the old units can be a near miss of the phrase, and are not it and more.

    `heard` is the greedy reading of the same frames.
    """
    if phrase[0].start >= old[0].span.stop or phrase[-1].stop <= old[-1].span.start:
        return False
    new_text, old_text = " ".join(word.text for word in phrase), _text(old)
    new, whole = _unspaced(new_text), _unspaced(old_text)
    if new_text == old_text or (new != whole and new in whole):
        return False
    kept = {unit.span.text for unit in old}
    starts = [-math.inf, *(word.stop for word in phrase[:-1])]
    stops = [*(word.start for word in phrase[1:]), math.inf]
    for word, start, stop in zip(phrase, starts, stops, strict=True):
        ours, theirs = _letters([word]), [x for x in _letters(heard) if start <= x.start < stop]
        if new != whole and word.text not in kept and _overrules(word, theirs):
            return False
        clear = (x for x in theirs if x.confidence >= _CLEAR)
        if any(x.start >= word.stop or x.stop <= word.start for x in clear):
            return False
        if _has_affix(theirs, ours[-1]) or _has_affix(theirs[::-1], ours[0]):
            return False
    return True


def _overrules(word: Span, heard: Sequence[Span]) -> bool:
    """Tells if all heard letters are clear, and `word` does more than add some that nearly won."""
    if not heard or min(letter.confidence for letter in heard) < _CLEAR:
        return False
    letters = iter(word.text)
    return word.confidence < 1 - _CLEAR or not all(x.text in letters for x in heard)


def _has_affix(heard: Sequence[Span], edge: Span) -> bool:
    """Returns whether a word's outermost letter was heard, and a clear one beyond it: an affix.

    Times alone do not show one that shares a piece with that letter, or that the letter runs over.
    """
    for place, letter in reversed(list(enumerate(heard))):
        if letter.text == edge.text and letter.start < edge.stop and edge.start < letter.stop:
            return any(other.confidence >= _CLEAR for other in heard[place + 1 :])
    return False


def _letters(words: Sequence[Span]) -> list[Span]:
    return [part._replace(text=x) for word in words for part in word.parts for x in part.text]


def _precedes(one: _Match, other: _Match) -> bool:
    return one.stop <= other.first and one.words[-1].stop <= other.words[0].start


def _units(words: Sequence[Span]) -> Iterator[_Unit]:
    for word in words:
        cuts = [n for n, pair in enumerate(pairwise(word.parts), 1) if _may_part(*pair)]
        for first, stop in pairwise([0, *cuts, len(word.parts)]):
            yield _Unit(join_spans(list(word.parts[first:stop])) if cuts else word, first == 0)


def _may_part(left: Span, right: Span) -> bool:
    is_mark = unicodedata.category(right.text[0]).startswith("M")
    return not is_mark and bool(UNSPACED_SCRIPT.search(left.text[-1] + right.text[0]))


def _in_place_of(first: _Unit, words: Sequence[Span]) -> list[_Unit]:
    return [_Unit(word, place > 0 or first.starts_word) for place, word in enumerate(words)]


def _words(units: Sequence[_Unit]) -> list[Span]:
    """Joins units into words, which undoes `_units`."""
    words: list[list[Span]] = []
    for span, starts_word in units:
        if starts_word:
            words.append([])
        words[-1].append(span)
    return [
        join_spans([part for span in spans for part in span.parts]) if spans[1:] else spans[0]
        for spans in words
    ]


def _text(units: Sequence[_Unit]) -> str:
    return "".join(" " * unit.starts_word + unit.span.text for unit in units).lstrip()


def _unspaced(text: str) -> str:
    return text.replace(" ", "")


def _written_forms(phrase: str, alphabets: Sequence[Alphabet]) -> list[str]:
    alphabet, texts = alphabets[0], [x.plain(x.write(phrase)) for x in alphabets]
    if not (writable := [text for text in texts if text and alphabet.can_write(text)]):
        foreign = [letter for letter in texts[0] if not alphabet.can_write(letter)]
        cause = f"the model has no {foreign[0]!r}" if foreign else "it has no letters"
        raise InputError(
            f"The hot word {phrase!r} cannot be written: {cause}. Spell it as it is spoken, in "
            "the model's letters."
        )
    return writable


def read_hot_words(path: Path, encoding: str | None) -> list[str]:
    """Reads a file with one word or phrase on each line."""
    phrases = [line.strip() for line in read_text(path, encoding).split("\n")]
    for number, phrase in enumerate(phrases, 1):
        if re.search(r"\S\s*[,;\t]\s*[^\s,;]", phrase):
            raise InputError(
                f"{path}:{number}: {phrase[:80]!r} looks like several hot words, or one with a "
                "weight. Put one word or phrase on each line, with no comma, semicolon or tab."
            )
    if not (phrases := [phrase for phrase in phrases if phrase.strip(",;")]):
        raise InputError(f"{path} holds no hot word. Put one word or phrase on each line.")
    return phrases
