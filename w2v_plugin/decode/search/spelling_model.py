"""How likely a spelling is for a new word, learnt from the words that a language model has."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from w2v_plugin.text.vocabulary import Vocabulary

_CONTEXT = 3  # letters
_WORDS = 30_000  # the commonest; more take longer and teach little
_REMEMBERED = 1 << 16
EDGE = "\n"  # before and after a word
_FEW_WORDS = 100  # with so many, a letter's own frequency counts half, and the usual one half
_SMOOTHING = 4.0  # times Witten and Bell's weight for a shorter context, as the words may be few


class SpellingModel:
    """An n-gram model of letters with Witten-Bell smoothing, in which each word counts once.

    Each method gives two log10 probabilities: this model's, and that of the same letters drawn one
    by one by their frequencies in running text.
    """

    def __init__(self, words: Sequence[str], chances: np.ndarray, vocabulary: Vocabulary) -> None:
        self._anything = 1 / (len({*"".join(vocabulary.symbols)}) + 1)
        self._followers: defaultdict[str, Counter[str]] = defaultdict(Counter)
        running: defaultdict[str, float] = defaultdict(float)
        longest: Counter[str] = Counter()
        for index in np.argsort(-chances, kind="stable")[:_WORDS].tolist():
            padded, chance = EDGE * _CONTEXT + words[index] + EDGE, float(chances[index])
            longest.update(padded[n : n + _CONTEXT + 1] for n in range(len(padded) - _CONTEXT))
            for letter in padded[_CONTEXT:]:
                running[letter] += chance
        for gram, count in longest.items():
            for start in range(len(gram)):
                self._followers[gram[start:-1]][gram[-1]] += count
        self._totals = {context: seen.total() for context, seen in self._followers.items()}
        shares = np.array([*running.values()]) / sum(running.values())
        trust, logs = len(words) / (len(words) + _FEW_WORDS), np.log10(shares)
        logs = trust * logs + (1 - trust) * (shares @ logs)
        self._by_chance = dict(zip(running, logs.tolist(), strict=True))
        self.next = lru_cache(_REMEMBERED)(self._next)
        self.beginning = lru_cache(_REMEMBERED)(self._beginning)

    def _next(self, context: str, letter: str) -> tuple[float, float]:
        """One letter, or `EDGE` for the word's end, after what `context_of` gives."""
        chance, alone = self._anything, 0.0
        for start in range(_CONTEXT, -1, -1):
            if not (seen := self._followers.get(context[start:])):
                break
            kinds, total = _SMOOTHING * len(seen), self._totals[context[start:]]
            chance = (seen.get(letter, 0) + kinds * chance) / (total + kinds)
            alone = alone or chance
        # A letter that no word has is as rare by both measures.
        return math.log10(chance), self._by_chance.get(letter) or math.log10(alone)

    def _beginning(self, letters: str) -> tuple[float, float]:
        if not letters:
            return 0.0, 0.0
        before, last = (
            self.beginning(letters[:-1]),
            self.next(context_of(letters[:-1]), letters[-1]),
        )
        return before[0] + last[0], before[1] + last[1]

    def whole(self, word: str) -> tuple[float, float]:
        return self.beginning(word + EDGE)


def context_of(letters: str) -> str:
    """All of a word's beginning that bears on its next letter."""
    return letters[-_CONTEXT:].rjust(_CONTEXT, EDGE)
