"""Greedy decoding, and the `Search` interface that the beam searches share with it.

A path has one symbol for each frame. Greedy decoding reads the path of each frame's best symbol,
and a beam search looks for a path that a language model likes better.
"""

from __future__ import annotations

import copy
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from w2v_plugin.errors import InputError
from w2v_plugin.search.confidence import path_doubts, word_confidences
from w2v_plugin.text.vocabulary import Vocabulary, written

SYMBOLS_TRIED = 8  # in each frame, the likeliest first
_MARGIN = 8.0  # at the usual beam
_WIDENING = 2.0  # of the margin, for each doubling of the usual beam
_LONGEST_SEARCH = 3000  # frames; a search keeps what every frame's beam held


class Defaults(NamedTuple):
    """A beam search's default settings."""

    beam: int
    weight: float
    word_score: float


LEXICON = Defaults(100, 2.0, 0.0)
OPEN = Defaults(16, 1.0, -1.0)
HOT_WORD_SCORE = 1.0

Self = TypeVar("Self", bound="Search")


class Span(NamedTuple):
    """A word as a search finds it, in frames; `stop` is one past its last frame."""

    text: str
    start: int
    stop: int
    confidence: float  # its least sure symbol's probability, until it is `rated`
    parts: tuple[Span, ...] = ()  # its symbols

    def shifted(self, frames: int) -> Span:
        if not frames:
            return self
        parts = tuple(part.shifted(frames) for part in self.parts)
        return Span(self.text, self.start + frames, self.stop + frames, self.confidence, parts)


def collapse(best: np.ndarray, blank: int) -> list[int]:
    """Returns the labels that a path stands for: repeats merged, then blanks dropped."""
    labels = best[run_starts(best)]
    return labels[labels != blank].tolist()


def run_starts(path: np.ndarray) -> np.ndarray:
    """Returns the first frame of each run of equal values."""
    changed = np.ones(len(path), dtype=bool)
    changed[1:] = path[1:] != path[:-1]
    return np.flatnonzero(changed)


def path_words(path: np.ndarray, scores: np.ndarray, vocabulary: Vocabulary) -> list[Span]:
    """Returns the words that a path spells. `scores` has the log-probability of each frame."""
    words: list[list[Span]] = [[]]
    for index, start, stop, confidence in spoken_runs(path, scores, vocabulary):
        for part in _parts(vocabulary.symbols[index], vocabulary.post_process):
            if part.isspace():
                words.append([])
            else:
                words[-1].append(Span(part, start, stop, confidence))
    return [join_spans(parts) for parts in words if parts]


@cache
def _parts(symbol: str, post_process: str) -> list[str]:
    """Returns a symbol's share of the text, with the spaces apart."""
    return re.findall(r"\s+|\S+", written(symbol, post_process))


def join_spans(parts: list[Span]) -> Span:
    """Returns one word of these parts."""
    text, least = "".join(x.text for x in parts), min(x.confidence for x in parts)
    return Span(text, parts[0].start, parts[-1].stop, least, tuple(parts))


def spoken_runs(
    path: np.ndarray, scores: np.ndarray, vocabulary: Vocabulary
) -> Iterator[tuple[int, int, int, float]]:
    """Yields each spoken symbol of a path, with its first frame, end and highest probability."""
    if not len(path):
        return
    starts = run_starts(path)
    symbols, peaks = path[starts].tolist(), np.maximum.reduceat(scores, starts).tolist()
    bounds = pairwise([*starts.tolist(), len(path)])
    for index, (start, stop), peak in zip(symbols, bounds, peaks, strict=True):
        if vocabulary.is_spoken(index):
            yield index, start, stop, math.exp(peak)


def rated(
    words: Sequence[Span],
    doubts: np.ndarray,
    known: Sequence[bool] | bool = False,
    margins: Sequence[float] | float = math.inf,
) -> list[Span]:
    """Returns the words with their `word_confidences`. Their symbols keep their own."""
    found = word_confidences([(x.start, x.stop) for x in words], doubts, known, margins)
    return [word._replace(confidence=x) for word, x in zip(words, found, strict=True)]


class Sentence(NamedTuple):
    """A search's result, and what another reading of the same frames has to beat."""

    words: list[Span]
    path: np.ndarray  # a symbol for each frame
    prior: Callable[[str], float] | None = None  # the language model's part in a text's score
    margins: Mapping[Span, float] = {}  # each word's lead over its rivals, if that was asked for


def beam_threshold(beam: int) -> float:
    """Returns how far a symbol may lie behind its frame's best, or a hypothesis behind the best."""
    return _MARGIN + _WIDENING * max(math.log2(beam / OPEN.beam), 0)


def symbol_texts(vocabulary: Vocabulary) -> list[str]:
    """Returns what each symbol adds to a text."""
    return [
        written(symbol, vocabulary.post_process) if vocabulary.is_spoken(index) else ""
        for index, symbol in enumerate(vocabulary.symbols)
    ]


class Search(ABC):
    """Finds the words in one recording's log-probabilities, of shape (frames, symbols)."""

    tuning_steps: Sequence[tuple[float, float]]  # of the weight and the word score, ever smaller

    def __init__(self, vocabulary: Vocabulary, beam: int, weight: float, word_score: float) -> None:
        if beam < 1:
            raise InputError(f"The beam is {beam}. It must be 1 or more.")
        if not (0 <= weight < math.inf and math.isfinite(word_score)):
            raise InputError(
                f"The LM weight is {weight} and the word score {word_score}. "
                "Both must be finite, and the weight 0 or more."
            )
        self.vocabulary = vocabulary
        self.beam, self.weight, self.word_score = beam, weight, word_score
        self.known_words: frozenset[str] = frozenset()  # the language model's, as they are written
        self.joins_words = False  # whether those may follow each other without a space
        self.second_pass: Callable[[Sentence, np.ndarray], Sentence] | None = None
        self.hot_words: frozenset[str] = frozenset()  # that the second pass writes
        self.ngrams: Any = None  # `ngram_files.Ngrams`, if it has loaded them so

    def reweighted(self: Self, weight: float, word_score: float) -> Self:
        """Returns a search with other weights that shares this one's language model."""
        other = copy.copy(self)
        other.weight, other.word_score = weight, word_score
        return other

    def text(self, log_probs: np.ndarray) -> str:
        sentences = self._sentences(log_probs, margins=False)
        return " ".join(word.text for _, sentence in sentences for word in sentence.words)

    def words(self, log_probs: np.ndarray) -> list[Span]:
        """Returns the timed words."""
        sentences = self._sentences(log_probs, margins=False)
        return [word.shifted(start) for start, sentence in sentences for word in sentence.words]

    def rated_words(self, log_probs: np.ndarray) -> list[Span]:
        """Returns `words`, with the probability that each is right as its confidence."""
        found: list[Span] = []
        for start, (words, path, _, margins) in self._sentences(log_probs, margins=True):
            doubts = path_doubts(path, log_probs[start : start + len(path)], self.vocabulary.blank)
            known = [x.text in self.known_words or x.text in self.hot_words for x in words]
            leads = [margins.get(word, math.inf) for word in words]
            found += (word.shifted(start) for word in rated(words, doubts, known, leads))
        return found

    def _sentences(self, log_probs: np.ndarray, margins: bool) -> Iterator[tuple[int, Sentence]]:
        """Searches a recording a sentence at a time, and yields each with its first frame."""
        if log_probs.ndim != 2 or log_probs.shape[1] != len(self.vocabulary):
            raise ValueError(f"expected (frames, {len(self.vocabulary)}), not {log_probs.shape}")
        start = 0
        while start < len(log_probs):
            stop = start + self._next_pause(log_probs[start:])
            sentence = self._search(log_probs[start:stop], margins)
            if self.second_pass is not None:
                sentence = self.second_pass(sentence, log_probs[start:stop])
            yield start, sentence
            start = stop

    def _next_pause(self, log_probs: np.ndarray) -> int:
        """Returns where to end a search: in the longest pause of the last half that it holds."""
        if len(log_probs) <= _LONGEST_SEARCH:
            return len(log_probs)
        # Looking further shows whether a silence at the limit lies inside a word.
        ahead = log_probs[: 2 * _LONGEST_SEARCH]
        words = path_words(ahead.argmax(1), ahead.max(1), self.vocabulary)
        limits = (_LONGEST_SEARCH // 2, _LONGEST_SEARCH)
        starts = np.clip([0, *(word.stop for word in words)], *limits)
        stops = np.clip([*(word.start for word in words), len(ahead)], *limits)
        longest = np.argmax(stops - starts)
        return int(starts[longest] + stops[longest]) // 2

    def _read(self, path: np.ndarray, log_probs: np.ndarray) -> Sentence:
        """Returns the sentence that a path spells."""
        scores = log_probs[np.arange(len(path)), path]
        return Sentence(path_words(path, scores, self.vocabulary), path)

    @abstractmethod
    def _search(self, log_probs: np.ndarray, margins: bool) -> Sentence:
        """Finds the words of one sentence, and their margins if asked and able to."""


class GreedySearch(Search):
    """Takes each frame's best symbol. Hot words start from it when there is no language model."""

    def __init__(self, vocabulary: Vocabulary, beam: int = OPEN.beam) -> None:
        super().__init__(vocabulary, beam, 0.0, 0.0)

    def _next_pause(self, log_probs: np.ndarray) -> int:
        return len(log_probs)

    def _search(self, log_probs: np.ndarray, margins: bool) -> Sentence:
        return self._read(log_probs.argmax(1), log_probs)
