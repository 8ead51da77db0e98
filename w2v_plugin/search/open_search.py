"""Open-vocabulary beam search: a word that the language model lacks is spelled out.

Hypotheses that the language model cannot tell apart are merged, and only the best goes on. Those
that lost to the result in this way are the rivals from which its words' confidences follow.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from w2v_plugin.search.confidence import Rival, word_margins
from w2v_plugin.search.greedy import (
    OPEN,
    SYMBOLS_TRIED,
    Search,
    Sentence,
    beam_threshold,
)
from w2v_plugin.search.open_lm import OpenVocabularyLm, Prefix
from w2v_plugin.search.pieces import symbol_texts
from w2v_plugin.search.spelling import Alphabet
from w2v_plugin.text.vocabulary import Vocabulary

_CACHED_STATES = 50_000  # which later sentences meet again


class _State:
    """All of a text that bears on the score of what follows. Texts that share it compete."""

    __slots__ = ("moves", "prefix")

    def __init__(self, prefix: Prefix) -> None:
        self.prefix = prefix
        self.moves: dict[int, list[tuple[_State, float]]] = {}  # by symbol, with the score it adds


_Backtrace = tuple[int, Any] | None  # a frame's symbol, and those before it
_Key = tuple[_State, int]  # with the last symbol
_Beam = dict[_Key, tuple[float, _Backtrace]]


class OpenSearch(Search):
    """Finds the path with the highest

        ln P(path) + weight * log10 (P_lm(words) / P_letters(words)) + word_score * len(words).

    A sentence that the language model does not suit is read greedily.
    """

    tuning_steps = ((0.5, 1.0), (0.25, 0.5))

    def __init__(
        self,
        vocabulary: Vocabulary,
        lm: Path,
        beam: int = OPEN.beam,
        weight: float = OPEN.weight,
        word_score: float = OPEN.word_score,
    ) -> None:
        super().__init__(vocabulary, beam, weight, word_score)
        self._margin = beam_threshold(beam)
        self._lm = OpenVocabularyLm(Path(lm), vocabulary)
        self.known_words, self.joins_words = self._lm.known_words, self._lm.joins_words
        self.ngrams = self._lm.ngrams
        self._texts, self._alphabet = symbol_texts(vocabulary), Alphabet(vocabulary)
        self._states: dict[Prefix, _State] = {}

    def reweighted(self, weight: float, word_score: float) -> OpenSearch:
        other = super().reweighted(weight, word_score)
        other._states = {}  # their moves have the old weights
        return other

    def knows(self, word: str) -> bool:
        return self._lm.knows(word) or super().knows(word)

    def _search(self, log_probs: np.ndarray, margins: bool) -> Sentence:
        frames = self._frames_to_search(log_probs)
        beams = deque(self._beams(log_probs[frames]), maxlen=None if margins else 1)
        ends = [(score + self._finish(key[0]), key) for key, (score, _) in beams[-1].items()]
        steps = _symbols_since(beams[-1][max(ends, key=itemgetter(0))[1]][1], None)
        path = log_probs.argmax(1)
        path[frames] = steps
        words = self._read(path, log_probs).words
        if not self._lm.suits(words):
            return self._read(log_probs.argmax(1), log_probs)
        if not margins:
            return Sentence(words, path, self._prior)
        rivals, blank = self._rivals(beams, ends), self.vocabulary.blank
        leads = word_margins(steps, rivals, self._texts, blank, self.variants)
        # Only bytes that spell a space can make more words than leads.
        return Sentence(words, path, self._prior, dict(zip(words, leads, strict=False)))

    def _prior(self, text: str) -> float:
        """Returns all of a text's score but that of its path."""
        scores = {_State(self._lm.start): 0.0}
        for symbol in self._alphabet.spell_words(text.split()):
            moves = [
                (following, score + gain)
                for state, score in scores.items()
                for following, gain in self._moves(state, symbol)
            ]
            scores = dict(sorted(moves, key=lambda move: move[1]))  # each state's best comes last
        return max(score + self._finish(state) for state, score in scores.items())

    def _frames_to_search(self, log_probs: np.ndarray) -> np.ndarray:
        """Returns all frames but those that can only repeat a blank, which would change nothing."""
        tried = log_probs >= log_probs.max(1, keepdims=True) - self._margin
        only_blank = tried[:, self.vocabulary.blank] & (tried.sum(1) == 1)
        return np.flatnonzero(~(only_blank & np.append(False, only_blank)[:-1]))

    def _beams(self, log_probs: np.ndarray) -> Iterator[_Beam]:
        """Yields the beam at the start, and after each frame."""
        if len(self._states) > _CACHED_STATES:
            self._states = {}
        first: _Beam = {(_State(self._lm.start), self.vocabulary.blank): (0.0, None)}
        return accumulate(self._candidates(log_probs), self._advance, initial=first)

    def _rivals(self, beams: deque[_Beam], ends: list[tuple[float, _Key]]) -> Iterator[Rival]:
        """Yields the paths that lost to the best one, at the end or where they met it.

        `ends` has the last beam's final scores. This walks back along the best path, and empties
        `beams` as it goes.
        """
        met, beam = ends, beams.pop()
        shared: list[int] = []  # the symbol on which they met
        while beams:
            best, winner = max(met, key=itemgetter(0)) if len(met) > 1 else met[0]
            for score, key in met:
                if key is not winner:
                    symbols = _symbols_since(beam[key][1], beam[winner][1])
                    yield Rival(len(beams) - len(symbols), symbols + shared, best - score)
            beam, shared = beams.pop(), [winner[1]]
            met = self._ways_to(*winner, beam)

    def _ways_to(self, target: _State, symbol: int, beam: _Beam) -> list[tuple[float, _Key]]:
        """Returns the hypotheses that a symbol leads to a state, each with its score there."""
        ways, is_blank = [], symbol == self.vocabulary.blank
        for key, (score, _) in beam.items():
            state, last = key
            if is_blank or symbol == last:
                if state is target:
                    ways.append((score, key))
                continue
            if not (moves := state.moves.get(symbol)):
                moves = state.moves[symbol] = self._moves(state, symbol)
            for following, gain in moves:
                if following is target:
                    ways.append((score + gain, key))
        return ways

    def _candidates(self, log_probs: np.ndarray) -> list[list[tuple[int, float]]]:
        """Returns each frame's symbols that are worth trying, with their scores, the best first."""
        count = min(SYMBOLS_TRIED, log_probs.shape[1])
        symbols = np.argpartition(-log_probs, count - 1, axis=1)[:, :count]
        order = np.argsort(-np.take_along_axis(log_probs, symbols, 1), axis=1, kind="stable")
        symbols = np.take_along_axis(symbols, order, 1)
        scores = np.take_along_axis(log_probs, symbols, 1)
        sizes = (scores >= scores[:, :1] - self._margin).sum(1).tolist()
        rows = zip(symbols.tolist(), scores.tolist(), sizes, strict=True)
        return [list(zip(ids[:size], values, strict=False)) for ids, values, size in rows]

    def _advance(self, beam: _Beam, symbols: list[tuple[int, float]]) -> _Beam:
        """Returns the beam one frame on, the best first."""
        blank, floor, margin = self.vocabulary.blank, -math.inf, self._margin
        found: _Beam = {}
        for (state, last), (before, backtrace) in beam.items():
            for symbol, heard in symbols:
                heard += before
                if symbol in (blank, last):
                    moves = [(state, 0.0)]
                elif heard < floor:  # not worth asking the language model about
                    break
                elif not (moves := state.moves.get(symbol, [])):
                    moves = state.moves[symbol] = self._moves(state, symbol)
                for following, gain in moves:
                    if (score := heard + gain) < floor:
                        continue
                    rival = found.get(key := (following, symbol))
                    if rival is None or score > rival[0]:
                        found[key] = score, (symbol, backtrace)
                        if score - margin > floor:
                            floor = score - margin
        if len(found) == 1:
            return found
        best = sorted(found.items(), key=lambda item: -item[1][0])[: self.beam]
        return {key: value for key, value in best if value[0] >= floor}

    def _moves(self, state: _State, symbol: int) -> list[tuple[_State, float]]:
        """Returns where a symbol leads. Without spaces a word may end anywhere, so it forks."""
        moves = []
        for prefix, ratio, words in self._lm.after(state.prefix, self._texts[symbol]):
            if (following := self._states.get(prefix)) is None:
                following = self._states[prefix] = _State(prefix)
            moves.append((following, self.weight * ratio + self.word_score * words))
        return moves

    def _finish(self, state: _State) -> float:
        ratio, words = self._lm.at_end(state.prefix)
        return self.weight * ratio + self.word_score * words


def _symbols_since(backtrace: _Backtrace, other: _Backtrace) -> list[int]:
    """Returns a path's symbols from where it parted from another of its length, or all of them."""
    symbols = []
    while backtrace is not None and backtrace is not other:
        symbol, backtrace = backtrace
        symbols.append(symbol)
        other = other and other[1]
    return symbols[::-1]
