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
from itertools import groupby, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from w2v_plugin.errors import InputError
from w2v_plugin.search.confidence import path_doubts, word_confidences
from w2v_plugin.search.pieces import as_bytes, symbol_texts, variants_of
from w2v_plugin.search.top_symbols import best_symbols, expanded, is_thinned
from w2v_plugin.text.vocabulary import BYTE_PIECE, Vocabulary

SYMBOLS_TRIED = 8  # in each frame, the likeliest first
_MARGIN = 8.0  # at the usual beam
_WIDEST_BEAM = 10_000
_LONGEST_SEARCH = 3000  # steps of 20 ms; a search keeps what every frame's beam held


class Defaults(NamedTuple):
    """A beam search's default settings."""

    beam: int
    weight: float
    word_score: float


LEXICON = Defaults(100, 2.0, 0.0)
OPEN = Defaults(16, 1.0, -1.0)
HOT_WORD_SCORE = 1.0

Weights = tuple[float, float, float]  # of the language model, of a word, and of a new word's letter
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
    for text, start, stop, confidence, _ in _spoken_texts(path, scores, vocabulary):
        for part in _parts(text):
            if part.isspace():
                words.append([])
            else:
                words[-1].append(Span(part, start, stop, confidence))
    return [join_spans(parts) for parts in words if parts]


def _spoken_texts(path: np.ndarray, scores: np.ndarray, vocabulary: Vocabulary) -> Iterator[Span]:
    """Yields each symbol's share of the text. A run of byte pieces counts as one symbol."""
    texts, symbols = symbol_texts(vocabulary), vocabulary.symbols
    runs = spoken_runs(path, scores, vocabulary)
    for are_bytes, group in groupby(runs, lambda run: _is_byte(symbols[run[0]])):
        spans = [Span(texts[run[0]], *run[1:]) for run in group]
        if are_bytes:
            whole = join_spans(spans)
            try:
                spans = [whole._replace(text=as_bytes(whole.text).decode())]
            except UnicodeDecodeError:
                spans = [whole._replace(text="\ufffd" * len(spans))]
        yield from spans


@cache
def _is_byte(symbol: str) -> bool:
    return bool(BYTE_PIECE.fullmatch(symbol))


@cache
def _parts(text: str) -> list[str]:
    """Returns a symbol's share of the text, with the spaces apart."""
    return re.findall(r"\s+|\S+", text)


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
    steps: int = 1,
) -> list[Span]:
    """Returns the words with their `word_confidences`. Their symbols keep their own."""
    found = word_confidences([(x.start, x.stop) for x in words], doubts, known, margins, steps)
    return [word._replace(confidence=x) for word, x in zip(words, found, strict=True)]


class Sentence(NamedTuple):
    """A search's result, and what another reading of the same frames has to beat."""

    words: list[Span]
    path: np.ndarray  # a symbol for each frame
    prior: Callable[[str], float] | None = None  # the language model's part in a text's score
    margins: Mapping[Span, float] = {}  # each word's lead over its rivals, if that was asked for


def beam_threshold(beam: int, widening: float) -> float:
    """Returns how far a symbol may lie behind its frame's best, or a hypothesis behind the best.

    It grows by `widening` for each doubling of the usual beam.
    """
    return _MARGIN + widening * max(math.log2(beam / OPEN.beam), 0)


class Search(ABC):
    """Finds the words in one recording's log-probabilities, of shape (frames, symbols).

    They may be thinned, by `top_symbols.for_search`. Several threads may use one search at once.
    """

    tuning_steps: Sequence[Weights]  # ever smaller

    def __init__(
        self,
        vocabulary: Vocabulary,
        beam: int,
        weight: float,
        word_score: float,
        new_word_score: float = 0.0,
    ) -> None:
        if not 1 <= beam <= _WIDEST_BEAM:
            raise InputError(f"The beam is {beam}. It must be from 1 to {_WIDEST_BEAM:,}.")
        if not (0 <= weight < math.inf and math.isfinite(word_score)):
            raise InputError(
                f"The LM weight is {weight} and the word score {word_score}. "
                "Both must be finite, and the weight 0 or more."
            )
        if not math.isfinite(new_word_score):
            raise InputError(f"The new word score is {new_word_score}. It must be finite.")
        self.vocabulary, self.variants = vocabulary, variants_of(vocabulary)
        self.steps = 1  # of 20 ms in a frame; a recognizer sets its model's
        self.beam, self.weight = beam, weight
        self.word_score, self.new_word_score = word_score, new_word_score
        self.known_words: frozenset[str] = frozenset()  # the language model's, as they are written
        self.joins_words = False  # whether those may follow each other without a space
        self.second_pass: Callable[[Sentence, np.ndarray], Sentence] | None = None
        self.hot_words: frozenset[str] = frozenset()  # that the second pass writes
        self.ngrams: Any = None  # the language model's `ngrams.Ngrams`

    @property
    def weights(self) -> Weights:
        return self.weight, self.word_score, self.new_word_score

    def reweighted(self: Self, weights: Weights) -> Self:
        """Returns a search with other weights that shares this one's language model."""
        other = copy.copy(self)
        other.weight, other.word_score, other.new_word_score = weights
        return other

    def text(self, log_probs: np.ndarray) -> str:
        sentences = self._sentences(log_probs, margins=False)
        return " ".join(word.text for _, sentence, _ in sentences for word in sentence.words)

    def words(self, log_probs: np.ndarray) -> list[Span]:
        """Returns the timed words."""
        sentences = self._sentences(log_probs, margins=False)
        return [word.shifted(start) for start, sentence, _ in sentences for word in sentence.words]

    def rated_words(self, log_probs: np.ndarray) -> list[Span]:
        """Returns `words`, with the probability that each is right as its confidence."""
        found: list[Span] = []
        for start, (words, path, _, margins), frames in self._sentences(log_probs, margins=True):
            doubts = path_doubts(path, frames, self.vocabulary.blank, self.variants)
            known = [self.knows(word.text) for word in words]
            leads = [margins.get(word, math.inf) for word in words]
            found += (x.shifted(start) for x in rated(words, doubts, known, leads, self.steps))
        return found

    def knows(self, word: str) -> bool:
        """Returns whether the language model or the hot words have a word of the output."""
        plain = self.variants.plain(word).strip() if self.variants else word
        return any(x in self.known_words or x in self.hot_words for x in (word, plain))

    def _sentences(
        self, log_probs: np.ndarray, margins: bool
    ) -> Iterator[tuple[int, Sentence, np.ndarray]]:
        """Searches a sentence at a time. Yields its first frame, itself and its probabilities."""
        symbols = len(self.vocabulary)
        if not is_thinned(log_probs) and log_probs.shape[1:] != (symbols,):
            raise ValueError(f"expected (frames, {symbols}), not {log_probs.shape}")
        start = 0
        while start < len(log_probs):
            stop = start + self._next_pause(log_probs[start:])
            sentence = self._search(frames := expanded(log_probs[start:stop], symbols), margins)
            if self.second_pass is not None:
                sentence = self.second_pass(sentence, frames)
            yield start, sentence, frames
            start = stop

    def _next_pause(self, log_probs: np.ndarray) -> int:
        """Returns where to end a search: in the longest pause of the last half that it holds."""
        if len(log_probs) <= (most := _LONGEST_SEARCH // self.steps):
            return len(log_probs)
        # Looking further shows whether a silence at the limit lies inside a word.
        ahead = best_symbols(log_probs[: 2 * most])
        words = path_words(ahead, np.zeros(len(ahead)), self.vocabulary)
        starts = np.clip([0, *(word.stop for word in words)], most // 2, most)
        stops = np.clip([*(word.start for word in words), len(ahead)], most // 2, most)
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
        """Cuts only what would be too large to expand whole."""
        return super()._next_pause(log_probs) if is_thinned(log_probs) else len(log_probs)

    def _search(self, log_probs: np.ndarray, margins: bool) -> Sentence:
        return self._read(log_probs.argmax(1), log_probs)
