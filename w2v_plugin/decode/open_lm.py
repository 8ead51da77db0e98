"""Extends an n-gram model to every word, and scores a text as it is spelled, letter by letter.

A word that the model lacks gets the chance of meeting a new word there, times that of its spelling.

Scores are log10 of a text's probability over that of its letters drawn one by one by their
frequencies. A probability alone falls with every letter, fastest for a model of another domain,
and so would pay the search to drop letters. The ratio is near 0 where the model knows nothing.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from w2v_plugin.corpus.spacing import UNSPACED_SCRIPT
from w2v_plugin.corpus.vocabulary import UNKNOWN, Vocabulary
from w2v_plugin.decode.lexicon import spellable, units_of
from w2v_plugin.decode.spelling_model import SpellingModel
from w2v_plugin.ngram.files import lm_extra, open_lm

_NEW_WORDS = (1e-4, 0.5)  # bounds on their share of a text
_REMEMBERED = 1 << 16  # beginnings of words
_LEAST_END = -6.0  # some files rule the end of a sentence out
_LAST_LETTER = chr(0x10FFFF)


class Prefix(NamedTuple):
    history: Any  # KenLM's state after the finished words
    letters: str  # of the word under way


Way = tuple[Prefix, float, int]  # where some text leads, its score, and the words that it finishes


class OpenLm:
    def __init__(self, path: Path, vocabulary: Vocabulary) -> None:
        with lm_extra():
            import kenlm
        config = kenlm.Config()
        config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE
        self._model, words = open_lm(path, lambda file, _: kenlm.Model(str(file), config))
        self._new_state = kenlm.State
        nothing, start = kenlm.State(), kenlm.State()
        self._model.NullContextWrite(nothing)
        self._model.BeginSentenceWrite(start)
        self.start = Prefix(start, "")

        self._units = units_of(words, vocabulary)
        texts = self._units or spellable(words, vocabulary, path)
        alone = {word: self._score(nothing, word)[0] for word in texts}
        # Of words that differ only in case, the commonest stands for all.
        self._words = {texts[word]: word for word in sorted(texts, key=alone.__getitem__)}
        self.known_words = frozenset(self._words)
        self.joins_words = bool(self._units) or any(map(UNSPACED_SCRIPT.match, vocabulary.symbols))
        self._sorted = sorted(self._words)
        chances = 10 ** np.array([alone[self._words[text]] for text in self._sorted])
        self._sums = np.append(0, chances.cumsum()).tolist()
        self._spelling = SpellingModel(self._sorted, chances, vocabulary)
        # Tools differ by far in <unk>'s score, so only its back-off is used. By Good and Turing,
        # new words come as often as those seen once, which are about the rarer half.
        rare = np.sort(chances)[: (len(chances) + 1) // 2].sum()
        self._new_word = math.log10(np.clip(rare, *_NEW_WORDS))
        self._unknown = self._score(nothing, UNKNOWN)[0]
        self._promise = lru_cache(_REMEMBERED)(self._best_case)

    def _score(self, history: Any, word: str) -> tuple[float, Any]:
        following = self._new_state()
        return self._model.BaseScore(history, word, following), following

    def _known_share(self, letters: str) -> float:
        """Of running text, the share of the known words that start so."""
        first, stop = (bisect_left(self._sorted, x) for x in (letters, letters + _LAST_LETTER))
        return self._sums[stop] - self._sums[first]

    def _best_case(self, letters: str) -> float:
        """What an unfinished word is credited with, until its real score replaces this."""
        if not letters:
            return 0.0
        spelt, by_chance = self._spelling.beginning(letters)
        known = self._known_share(letters)
        return (
            max(self._new_word + spelt, math.log10(known) if known > 0 else -math.inf) - by_chance
        )

    def _word(self, history: Any, text: str) -> tuple[float, Any]:
        spelt, by_chance = self._spelling.whole(text)
        score, following = self._score(history, UNKNOWN)
        new = score - self._unknown + self._new_word + spelt
        if (word := self._words.get(text)) is not None:
            score, following = self._score(history, word)
            return max(score, new) - by_chance, following
        return new - by_chance, following

    def _end_word(self, way: Way) -> Way:
        (history, letters), score, words = way
        if not letters:
            return way
        own, history = self._word(history, letters)
        return Prefix(history, ""), score + own - self._promise(letters), words + 1

    def after(self, prefix: Prefix, text: str) -> list[Way]:
        """The ways to read one symbol's text."""
        if self._units:
            if not text or (text == " " and text not in self._words):
                return [(prefix, 0.0, 0)]
            score, history = self._word(prefix.history, text)
            return [(Prefix(history, ""), score, 1)]
        ways = [(prefix, 0.0, 0)]
        for letter in text:
            ways = [following for way in ways for following in self._after_letter(way, letter)]
        return ways

    def _after_letter(self, way: Way, letter: str) -> list[Way]:
        if letter == " ":
            return [self._end_word(way)]
        letters, starts = way[0].letters, [way]
        if (
            letters
            and not (pair := letters[-1] + letter).isascii()
            and UNSPACED_SCRIPT.search(pair)
        ):
            starts = [self._end_word(way), *starts * (self._known_share(letters + letter) > 0)]
        return [
            (Prefix(history, old + letter), score + self._gain(old, letter), words)
            for (history, old), score, words in starts
        ]

    def _gain(self, letters: str, letter: str) -> float:
        return self._promise(letters + letter) - self._promise(letters)

    def at_end(self, prefix: Prefix) -> tuple[float, int]:
        """The score of ending the sentence here, and the words that this finishes."""
        (history, _), score, words = self._end_word((prefix, 0.0, 0))
        return score + max(self._score(history, "</s>")[0], _LEAST_END), words
