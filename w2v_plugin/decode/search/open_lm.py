"""Extends an n-gram model to every word, and scores a text as it is spelled, letter by letter.

A word that the model lacks gets the chance of meeting a new word there, times that of its spelling.

Scores are log10 of a text's probability over that of its letters drawn one by one by their
frequencies. A probability alone falls with every letter, fastest for a model of another domain,
and so would pay the search to drop letters. The ratio is near 0 where the model knows nothing.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from w2v_plugin.decode.search.lexicon import spellable, units_of
from w2v_plugin.decode.search.spelling_model import EDGE, SpellingModel, context_of
from w2v_plugin.decode.transcript import Span
from w2v_plugin.ngram.files import load_ngrams
from w2v_plugin.text.vocabulary import UNKNOWN, UNSPACED_SCRIPT, Vocabulary

_NEW_WORDS = (1e-4, 0.5)  # bounds on their share of a text
_REMEMBERED = 1 << 16  # beginnings of words
_LEAST_END = -6.0  # some files rule the end of a sentence out
_MOSTLY = 0.9  # a model suits a sentence if it knows this share of the words,
_LEAST_FIT = 0.2  # or gives each letter this score
_TINY = 1e-99
_LAST_LETTER = chr(0x10FFFF)


class Prefix(NamedTuple):
    history: Any  # KenLM's state after the finished words
    letters: str  # of the word under way
    is_new: bool = False  # if no known word starts so; then only the last letters are kept


Way = tuple[Prefix, float, int]  # where some text leads, its score, and the words that it finishes


class OpenLm:
    def __init__(self, path: Path, vocabulary: Vocabulary) -> None:
        self.ngrams = self._model, words = load_ngrams(path)
        import kenlm  # which `load_ngrams` has found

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
        self.joins_words = bool(self._units) or any(map(UNSPACED_SCRIPT.match, self._words))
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

    def _new_word_after(self, history: Any) -> tuple[float, Any]:
        score, following = self._score(history, UNKNOWN)
        return score - self._unknown + self._new_word, following

    def _best_case(self, letters: str) -> float | None:
        """What the beginning of a known word is credited with, until the word's score is known."""
        if not letters:
            return 0.0
        first, stop = (bisect_left(self._sorted, x) for x in (letters, letters + _LAST_LETTER))
        if first == stop:
            return None
        spelt, by_chance = self._spelling.beginning(letters)
        share = self._sums[stop] - self._sums[first]
        return math.log10(share + 10 ** (self._new_word + spelt) + _TINY) - by_chance

    def _word(self, history: Any, text: str) -> tuple[float, Any]:
        """A known word never scores less than it would as a new one."""
        spelt, by_chance = self._spelling.whole(text)
        new, following = self._new_word_after(history)
        if (word := self._words.get(text)) is None:
            return new + spelt - by_chance, following
        known, following = self._score(history, word)
        return max(known, new + spelt) - by_chance, following

    def _end_word(self, way: Way) -> Way:
        (history, letters, is_new), score, words = way
        if is_new:
            spelt, by_chance = self._spelling.next(letters, EDGE)
            return Prefix(history, ""), score + spelt - by_chance, words + 1
        if not letters:
            return way
        own, history = self._word(history, letters)
        return Prefix(history, ""), score + own - (self._promise(letters) or 0), words + 1

    def _add_letter(self, way: Way, letter: str) -> Way:
        (history, letters, is_new), score, words = way
        longer = letters + letter
        if is_new:
            spelt, by_chance = self._spelling.next(letters, letter)
        else:
            score -= self._promise(letters) or 0
            if (promise := self._promise(longer)) is not None:
                return Prefix(history, longer), score + promise, words
            new, history = self._new_word_after(history)
            score, (spelt, by_chance) = score + new, self._spelling.beginning(longer)
        return Prefix(history, context_of(longer), True), score + spelt - by_chance, words

    def after(self, prefix: Prefix, text: str) -> list[Way]:
        """The ways to read one symbol's text."""
        ways = [(prefix, 0.0, 0)]
        if not self._units:
            for letter in text:
                ways = [following for way in ways for following in self._read(way, letter)]
        elif text and (text != " " or text in self._words):
            score, history = self._word(prefix.history, text)
            ways = [(Prefix(history, ""), score, 1)]
        return ways

    def _read(self, way: Way, letter: str) -> list[Way]:
        """In a script without spaces a word may end at any letter, and a new one always does."""
        if letter == " ":
            return [self._end_word(way)]
        ways, last = [self._add_letter(way, letter)], way[0].letters[-1:]
        if self.joins_words and last and UNSPACED_SCRIPT.search(last + letter):
            known = [longer for longer in ways if not longer[0].is_new]
            return [*known, self._add_letter(self._end_word(way), letter)]
        return ways

    def at_end(self, prefix: Prefix) -> tuple[float, int]:
        """The score of ending the sentence here, and the words that this finishes."""
        last, score, words = self._end_word((prefix, 0.0, 0))
        return score + max(self._score(last.history, "</s>")[0], _LEAST_END), words

    def suits(self, found: Sequence[Span]) -> bool:
        """Whether to trust a search's result over the greedy one.

        A model of another language or domain would only bend the spelling. It shows itself in that
        even the text that it chose has new words, and is little likelier than by chance.
        """
        text = " ".join(word.text for word in found)
        if self._units or UNSPACED_SCRIPT.search(text):  # it has no whole words to know
            return True
        if sum(word.text in self.known_words for word in found) >= _MOSTLY * len(found):
            return True
        ((last, score, _),) = self.after(self.start, text)
        return score + self.at_end(last)[0] > _LEAST_FIT * len(text)
