"""Beam search that can write any word: one that the language model lacks is spelled out."""

from __future__ import annotations

import heapq
import math
from pathlib import Path
from typing import Any

import numpy as np

from w2v_plugin.decode.search.base import (
    OPEN,
    SYMBOLS_TRIED,
    Search,
    Sentence,
    margin_for,
    symbol_texts,
)
from w2v_plugin.decode.search.open_lm import OpenLm, Prefix
from w2v_plugin.decode.typed import FOREIGN, Alphabet
from w2v_plugin.text.vocabulary import Vocabulary

_REMEMBERED = 50_000  # states, which later sentences meet again


class _State:
    """All of a text that bears on the score of what follows. Texts that share it compete."""

    __slots__ = ("moves", "prefix")

    def __init__(self, prefix: Prefix) -> None:
        self.prefix = prefix
        self.moves: dict[int, list[tuple[_State, float]]] = {}  # by symbol, with the score it adds


_Trail = tuple[int, Any] | None  # a frame's symbol, and the trail before it
_Beam = dict[tuple[_State, int], tuple[float, _Trail]]  # by state and last symbol


class OpenSearch(Search):
    """Finds the path with the highest

        ln P(path) + weight * log10 (P_lm(words) / P_letters(words)) + word_score * len(words).

    `OpenLm` explains the ratio. A sentence that the language model does not suit is read greedily.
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
        self._margin = margin_for(beam)
        self._lm = OpenLm(Path(lm), vocabulary)
        self.known_words, self.joins_words = self._lm.known_words, self._lm.joins_words
        self.ngrams = self._lm.ngrams
        self._texts, self._alphabet = symbol_texts(vocabulary), Alphabet(vocabulary)
        self._states: dict[Prefix, _State] = {}

    def reweighted(self, weight: float, word_score: float) -> OpenSearch:
        other = super().reweighted(weight, word_score)
        other._states = {}  # their moves have the old weights
        return other

    def _search(self, log_probs: np.ndarray) -> Sentence:
        sentence = self._read(self._best_path(log_probs), log_probs)
        if self._lm.suits(sentence.words):
            return sentence._replace(prior=self._prior)
        return self._read(log_probs.argmax(1), log_probs)

    def _prior(self, text: str) -> float:
        """All of a text's score but that of its path."""
        alphabet, symbols = self._alphabet, []
        for word in text.split():
            symbols += alphabet.spell(word)
            if alphabet.separator is not None and not alphabet.has_pieces:
                symbols.append(alphabet.separator)
        scores = {_State(self._lm.start): 0.0}
        for symbol in (x for x in symbols if x != FOREIGN):
            moves = [
                (following, score + gain)
                for state, score in scores.items()
                for following, gain in self._moves(state, symbol)
            ]
            scores = dict(sorted(moves, key=lambda move: move[1]))  # each state's best comes last
        return max(score + self._finish(state) for state, score in scores.items())

    def _best_path(self, log_probs: np.ndarray) -> np.ndarray:
        if len(self._states) > _REMEMBERED:
            self._states = {}
        blank = self.vocabulary.blank
        beam: _Beam = {(_State(self._lm.start), blank): (0.0, None)}
        path, searched, idle = log_probs.argmax(1), [], False
        for frame, symbols in enumerate(self._candidates(log_probs)):
            only_blank = len(symbols) == 1 and symbols[0][0] == blank
            if not (only_blank and idle):  # which would change nothing, and is most frames
                beam = self._advance(beam, symbols)
                searched.append(frame)
            idle = only_blank
        last = max(beam, key=lambda key: beam[key][0] + self._finish(key[0]))
        trail = beam[last][1]
        for frame in reversed(searched):
            assert trail is not None
            path[frame], trail = trail
        return path

    def _candidates(self, log_probs: np.ndarray) -> list[list[tuple[int, float]]]:
        """Each frame's symbols that are worth trying, with their scores, the best first."""
        count = min(SYMBOLS_TRIED, log_probs.shape[1])
        symbols = np.argpartition(-log_probs, count - 1, axis=1)[:, :count]
        order = np.argsort(-np.take_along_axis(log_probs, symbols, 1), axis=1, kind="stable")
        symbols = np.take_along_axis(symbols, order, 1)
        scores = np.take_along_axis(log_probs, symbols, 1)
        sizes = (scores >= scores[:, :1] - self._margin).sum(1).tolist()
        rows = zip(symbols.tolist(), scores.tolist(), sizes, strict=True)
        return [list(zip(own[:size], values, strict=False)) for own, values, size in rows]

    def _advance(self, beam: _Beam, symbols: list[tuple[int, float]]) -> _Beam:
        """The beam one frame on, the best first."""
        blank, floor, margin = self.vocabulary.blank, -math.inf, self._margin
        found: _Beam = {}
        for (state, last), (before, trail) in beam.items():
            for symbol, heard in symbols:
                heard += before
                if symbol in (blank, last):
                    moves = [(state, 0.0)]
                elif heard < floor:  # not worth asking the language model about
                    break
                elif (moves := state.moves.get(symbol, [])) == []:
                    moves = state.moves[symbol] = self._moves(state, symbol)
                for following, gain in moves:
                    if (score := heard + gain) < floor:
                        continue
                    rival = found.get(key := (following, symbol))
                    if rival is None or score > rival[0]:
                        found[key] = score, (symbol, trail)
                        if score - margin > floor:
                            floor = score - margin
        best = heapq.nlargest(self.beam, found.items(), key=lambda item: item[1][0])
        return {key: value for key, value in best if value[0] >= floor}

    def _moves(self, state: _State, symbol: int) -> list[tuple[_State, float]]:
        """More than one in a script without spaces, where a word may end at any letter."""
        moves = []
        for prefix, ratio, words in self._lm.after(state.prefix, self._texts[symbol]):
            if (following := self._states.get(prefix)) is None:
                following = self._states[prefix] = _State(prefix)
            moves.append((following, self.weight * ratio + self.word_score * words))
        return moves

    def _finish(self, state: _State) -> float:
        ratio, words = self._lm.at_end(state.prefix)
        return self.weight * ratio + self.word_score * words
