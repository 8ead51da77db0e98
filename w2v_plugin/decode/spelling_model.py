"""How likely a spelling is for a new word, learnt from the words that a language model has."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from w2v_plugin.corpus.vocabulary import Vocabulary

_CONTEXT = 3  # letters
_WORDS = 30_000  # the commonest; more take longer and teach little
_REMEMBERED = 1 << 16
_EDGE = "\n"  # before and after a word
_SMOOTHING = 1.0


class SpellingModel:
    """An n-gram model of letters with Witten-Bell smoothing, in which each word counts once.

    Each method gives two log10 probabilities: this model's, and that of the same letters drawn one
    by one by their frequencies in running text.
    """

    def __init__(self, words: Sequence[str], chances: np.ndarray, vocabulary: Vocabulary) -> None:
        self._anything = 1 / (len({*"".join(vocabulary.symbols)}) + 1)
        self._followers: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._running: defaultdict[str, float] = defaultdict(float)
        longest: Counter[str] = Counter()
        for index in np.argsort(-chances, kind="stable")[:_WORDS].tolist():
            padded, chance = _EDGE * _CONTEXT + words[index] + _EDGE, float(chances[index])
            longest.update(padded[n : n + _CONTEXT + 1] for n in range(len(padded) - _CONTEXT))
            for letter in padded[_CONTEXT:]:
                self._running[letter] += chance
        for gram, count in longest.items():
            for start in range(len(gram)):
                self._followers[gram[start:-1]][gram[-1]] += count
        self._letters = sum(self._running.values())
        self._next = lru_cache(_REMEMBERED)(self._letter)

    def _letter(self, context: str, letter: str) -> tuple[float, float]:
        chance = by_chance = self._anything
        for start in range(_CONTEXT, -1, -1):
            if not (seen := self._followers.get(context[start:])):
                break
            kinds = _SMOOTHING * len(seen)
            chance = (seen[letter] + kinds * chance) / (seen.total() + kinds)
            if start == _CONTEXT:  # a letter that no word has is as rare by both measures
                by_chance = self._running.get(letter, 0) / self._letters or chance
        return math.log10(chance), math.log10(by_chance)

    def beginning(self, letters: str) -> tuple[float, float]:
        padded, spelt, by_chance = _EDGE * _CONTEXT + letters, 0.0, 0.0
        for place, letter in enumerate(letters):
            first, second = self._next(padded[place : place + _CONTEXT], letter)
            spelt, by_chance = spelt + first, by_chance + second
        return spelt, by_chance

    def whole(self, word: str) -> tuple[float, float]:
        return self.beginning(word + _EDGE)
