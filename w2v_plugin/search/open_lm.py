"""The language model of the open search, which has a score for any word.

`OpenVocabularyLm` extends an n-gram model to every word, and scores a text letter by letter. A word
that it lacks gets the probability of a new word there, times that which `SpellingModel` gives it.

Scores are log10 of a text's probability over that of its letters drawn one by one by their
frequencies. A probability alone falls with every letter, fastest for a model of another domain,
and so would pay the search to drop letters. The ratio is near 0 where the model knows nothing.

Word pieces are scored without the capitals and punctuation that the language model has not learned.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from w2v_plugin.prepare.cleaning import has_turkish_i
from w2v_plugin.search.greedy import Span
from w2v_plugin.search.ngram_files import load_ngrams
from w2v_plugin.search.pieces import LOOSE_BYTES, UNSPOKEN_MARK, with_bytes_joined
from w2v_plugin.search.spelling import spellable, units_of
from w2v_plugin.text.vocabulary import UNKNOWN, UNSPACED_SCRIPT, Vocabulary

_CACHED_PREFIXES = 1 << 16  # beginnings of words

_NEW_WORDS = (1e-4, 0.5)  # bounds on their share of a text
_LEAST_END = -6.0  # some files rule the end of a sentence out
_MOSTLY = 0.9  # a model suits a sentence if it knows this share of the words,
_LEAST_FIT = 0.2  # or gives each letter this score
_STRAY = 0.02  # of a model's words, which do not show that it has learned a mark or capitals
_TINY = 1e-99
_BYTES = "".join(map(chr, range(0xDC80, 0xDD00)))
_LONGEST_LETTER = 4  # bytes
_LAST_LETTER = chr(0x10FFFF)

_CONTEXT = 3  # letters
_SPELLING_WORDS = 30_000  # the commonest; more take longer and teach little
_EDGE = "\n"  # before and after a word
_FEW_WORDS = 100  # with so many, a letter's own frequency counts half, and the usual one half
_SMOOTHING = 4.0  # times Witten and Bell's weight for a shorter context, as the words may be few


class Prefix(NamedTuple):
    """What the language model knows of a text that is being spelled."""

    history: Any  # KenLM's state after the finished words
    letters: str  # of the word under way
    is_new: bool = False  # if no known word starts so; then only the last letters are kept
    loose_bytes: str = ""  # of a letter under way


# Where some text leads, its score, and the words that it finishes.
_Reading = tuple[Prefix, float, int]


class OpenVocabularyLm:
    """An n-gram model that gives any word a score, also one that is only begun."""

    def __init__(self, path: Path, vocabulary: Vocabulary) -> None:
        self.ngrams = self._model, words, self._new_state, start = load_ngrams(path)
        self.start = Prefix(start, "")
        self._model.NullContextWrite(nothing := self._new_state())

        self._units = units_of(words, vocabulary)
        texts = self._units or spellable(words, vocabulary, path)
        self._recased, self._marks = _style(texts.values(), vocabulary)
        if not self._units:
            texts = {word: text.translate(self._recased) for word, text in texts.items()}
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
        self._lookahead = lru_cache(_CACHED_PREFIXES)(self._score_ahead)

    def _score(self, history: Any, word: str) -> tuple[float, Any]:
        following = self._new_state()
        return self._model.BaseScore(history, word, following), following

    def _new_word_after(self, history: Any) -> tuple[float, Any]:
        score, following = self._score(history, UNKNOWN)
        return score - self._unknown + self._new_word, following

    def _score_ahead(self, letters: str) -> float | None:
        """Returns the credit for a known word's beginning, or None if no word begins so."""
        if not letters:
            return 0.0
        first, stop = (bisect_left(self._sorted, x) for x in (letters, letters + _LAST_LETTER))
        if first == stop:
            return None
        spelt, by_chance = self._spelling.beginning(letters)
        share = self._sums[stop] - self._sums[first]
        return math.log10(share + 10 ** (self._new_word + spelt) + _TINY) - by_chance

    def _word(self, history: Any, text: str) -> tuple[float, Any]:
        """Scores a whole word. A known one never scores less than it would as a new one."""
        spelt, by_chance = self._spelling.whole(text)
        new, following = self._new_word_after(history)
        if (word := self._words.get(text)) is None:
            return new + spelt - by_chance, following
        known, following = self._score(history, word)
        return max(known, new + spelt) - by_chance, following

    def _end_word(self, reading: _Reading) -> _Reading:
        (history, letters, is_new, _), score, words = reading
        if is_new:
            spelt, by_chance = self._spelling.next(letters, _EDGE)
            return Prefix(history, ""), score + spelt - by_chance, words + 1
        if not letters:
            return reading
        ratio, history = self._word(history, letters)
        return Prefix(history, ""), score + ratio - (self._lookahead(letters) or 0), words + 1

    def _add_letter(self, reading: _Reading, letter: str) -> _Reading:
        (history, letters, is_new, _), score, words = reading
        longer = letters + letter
        if is_new:
            spelt, by_chance = self._spelling.next(letters, letter)
        else:
            score -= self._lookahead(letters) or 0
            if (ahead := self._lookahead(longer)) is not None:
                return Prefix(history, longer), score + ahead, words
            new, history = self._new_word_after(history)
            score, (spelt, by_chance) = score + new, self._spelling.beginning(longer)
        return Prefix(history, _context_of(longer), True), score + spelt - by_chance, words

    def after(self, prefix: Prefix, text: str) -> list[_Reading]:
        """Returns the ways to read one symbol's text."""
        if prefix.loose_bytes or LOOSE_BYTES.search(text):
            text = with_bytes_joined(prefix.loose_bytes + text)
            whole = text.rstrip(_BYTES) if len(text) < _LONGEST_LETTER else text
            found = self.after(prefix._replace(loose_bytes=""), LOOSE_BYTES.sub("\ufffd", whole))
            return [(x[0]._replace(loose_bytes=text[len(whole) :]), *x[1:]) for x in found]
        readings = [(prefix, 0.0, 0)]
        if not self._units:
            for letter in text.translate(self._recased):
                readings = [new for old in readings for new in self._read(old, letter)]
        elif text and (text != " " or text in self._words):
            score, history = self._word(prefix.history, text)
            readings = [(Prefix(history, ""), score, 1)]
        return readings

    def _read(self, reading: _Reading, letter: str) -> list[_Reading]:
        """Adds a letter. Without spaces a word may end at any letter, and a new one does."""
        if letter == " " or (letter in self._marks and not self._goes_on(reading[0], letter)):
            return [self._end_word(reading)]
        readings, last = [self._add_letter(reading, letter)], reading[0].letters[-1:]
        if self.joins_words and last and UNSPACED_SCRIPT.search(last + letter):
            known = [longer for longer in readings if not longer[0].is_new]
            return [*known, self._add_letter(self._end_word(reading), letter)]
        return readings

    def _goes_on(self, prefix: Prefix, mark: str) -> bool:
        """Returns whether a known word has this mark here, as e-mail does."""
        begun = not prefix.is_new and prefix.letters
        return bool(begun) and self._lookahead(prefix.letters + mark) is not None

    def knows(self, word: str) -> bool:
        """Returns whether the model has a word, or else each part that its marks leave."""
        word = word.translate(self._recased)
        parts = "".join(" " if x in self._marks else x for x in word).split()
        return word in self.known_words or self.known_words.issuperset(parts)

    def at_end(self, prefix: Prefix) -> tuple[float, int]:
        """Returns the score of ending the sentence here, and the words that this finishes."""
        last, score, words = self._end_word((prefix, 0.0, 0))
        return score + max(self._score(last.history, "</s>")[0], _LEAST_END), words

    def suits(self, found: Sequence[Span]) -> bool:
        """Returns whether to trust a search's result over the greedy one.

        A model of another language or domain would only bend the spelling. It shows itself in that
        even the text that it chose has new words, and is little likelier than by chance.
        """
        text = " ".join(word.text for word in found)
        if self._units or UNSPACED_SCRIPT.search(text):  # it has no whole words to know
            return True
        if sum(self.knows(word.text) for word in found) >= _MOSTLY * len(found):
            return True
        ((last, score, _),) = self.after(self.start, text)
        return score + self.at_end(last)[0] > _LEAST_FIT * len(text)


def _style(words: Collection[str], vocabulary: Vocabulary) -> tuple[dict[int, str], frozenset[str]]:
    """Returns what puts a text in the case of these words, and the marks that count as spaces."""
    if not vocabulary.tokenizer:  # among letters or phones, a capital or a mark may be a sound
        return {}, frozenset()
    stray, letters = _STRAY * len(words), {*"".join(vocabulary.symbols)}
    edges = Counter(x for word in words for x in {word[:1], word[-1:]})
    marks = frozenset(x for x in letters if UNSPOKEN_MARK.match(x) and edges[x] <= stray)
    letters.update(*words, *map(str.swapcase, letters.union(*words)))
    recased = {} if any("’" in word for word in words) else {"’": "'"}
    for recase in (str.lower, str.upper):
        if sum(word != recase(word) for word in words) <= stray:
            recased |= {x: recase(x) for x in letters if len(recase(x)) == 1}
            if has_turkish_i(words):
                recased |= {"I": "ı", "İ": "i"} if recase is str.lower else {"i": "İ"}
            break
    return str.maketrans(recased), marks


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
        for index in np.argsort(-chances, kind="stable")[:_SPELLING_WORDS].tolist():
            padded, chance = _EDGE * _CONTEXT + words[index] + _EDGE, float(chances[index])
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
        self.next = lru_cache(_CACHED_PREFIXES)(self._next)
        self.beginning = lru_cache(_CACHED_PREFIXES)(self._beginning)

    def _next(self, context: str, letter: str) -> tuple[float, float]:
        """Scores one letter, or `_EDGE` for the word's end, after what `_context_of` gives."""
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
        before = self.beginning(letters[:-1])
        last = self.next(_context_of(letters[:-1]), letters[-1])
        return before[0] + last[0], before[1] + last[1]

    def whole(self, word: str) -> tuple[float, float]:
        return self.beginning(word + _EDGE)


def _context_of(letters: str) -> str:
    """Returns all of a word's beginning that bears on its next letter."""
    return letters[-_CONTEXT:].rjust(_CONTEXT, _EDGE)
