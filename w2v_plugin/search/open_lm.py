"""The language model of the open search, which has a score for any word.

`OpenVocabularyLm` extends an n-gram model to every word, and scores a text letter by letter. A word
that it lacks gets the probability of a new word there, times that of its spelling.

Scores are log10 of a text's probability over that of its letters drawn one by one by their
frequencies. A probability alone falls with every letter, fastest for a model of another domain,
and so would pay the search to drop letters. The ratio is near 0 where the model knows nothing.

Word pieces are scored without the capitals and punctuation that the language model has not learned.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from w2v_plugin.prepare.cleaning import has_turkish_i
from w2v_plugin.search.beam import END, NO_WORD, follow, peek
from w2v_plugin.search.compiled import compiled
from w2v_plugin.search.ngram_files import load_ngrams
from w2v_plugin.search.ngrams import NgramTables
from w2v_plugin.search.pieces import UNSPOKEN_MARK, symbol_texts
from w2v_plugin.search.spelling import spellable, units_of
from w2v_plugin.search.spelling_model import EDGE, SpellingModel, learn_spelling, next_letter
from w2v_plugin.search.trie import NO_NODE, ROOT, Arcs, Trie, child, code_points
from w2v_plugin.text.vocabulary import UNSPACED_SCRIPT, Vocabulary

_NEW_WORDS = (1e-4, 0.5)  # bounds on their share of a text
_LEAST_END = -6.0  # some files rule the end of a sentence out
_MOSTLY = 0.9  # a model suits a sentence if it knows this share of the words,
_LEAST_FIT = 0.2  # or gives each letter this score
_STRAY = 0.02  # of a model's words, which do not show that it has learned a mark or capitals
_TINY = 1e-99
_FORKS = 32  # ways to cut one piece into words

_UNKNOWN = np.int64(0)  # the number of <unk>
_NEW, _NEW_UNSPACED = -1, -2  # in place of a node, once no known word starts so; by the last letter
_CODE_POINTS = 0x110000
_SPACE, _MARK, _UNSPACED = 1 << 21, 1 << 22, 1 << 23  # flags on a code point
_LETTER = _SPACE - 1
_LOOSE_BYTE, _REPLACEMENT = 0xDC00, np.int64(0xFFFD)

_BEGINNING = np.dtype(  # of known words
    [
        ("ahead", np.float64),  # its credit, until the word ends
        ("spelt", np.float64),
        ("by_chance", np.float64),
        ("context", np.int64),
        ("word", np.int64),  # that it spells whole, or NO_WORD
    ]
)


@compiled
def _end_word(lm: Any, own: Any) -> None:
    """Scores the word under way. A known one never scores less than it would as a new one."""
    if own.node == ROOT:
        return
    if own.node < 0:
        spelt, by_chance, _ = next_letter(lm.spelling, own.context, EDGE)
        own.gain += spelt - by_chance
    else:
        begun = lm.beginnings[own.node]
        spelt, by_chance, _ = next_letter(lm.spelling, begun.context, EDGE)
        score = lm.new_word + begun.spelt + spelt
        if begun.word == NO_WORD:
            score += follow(lm.ngrams, own, _UNKNOWN)
            own.new_letters += 1
        else:
            score = max(score + peek(lm.ngrams, own, _UNKNOWN), follow(lm.ngrams, own, begun.word))
        own.gain += score - begun.by_chance - by_chance - begun.ahead
    own.node, own.context, own.words = ROOT, 0, own.words + 1


@compiled
def _add_letter(lm: Any, own: Any, flagged: int) -> None:
    if own.node >= 0:
        begun = lm.beginnings[own.node]
        node = child(lm.arcs, own.node, flagged & _LETTER)
        if node != NO_NODE:
            own.node, own.gain = node, own.gain + lm.beginnings[node].ahead - begun.ahead
            return
        own.gain += lm.new_word + follow(lm.ngrams, own, _UNKNOWN)
        own.gain += begun.spelt - begun.by_chance - begun.ahead
        own.context = begun.context
    own.new_letters += 1
    spelt, by_chance, own.context = next_letter(lm.spelling, own.context, flagged & _LETTER)
    own.node, own.gain = (
        _NEW_UNSPACED if flagged & _UNSPACED else _NEW,
        own.gain + spelt - by_chance,
    )


@compiled
def _read_letter(lm: Any, found: np.ndarray, first: int, stop: int, letter: int) -> int:
    """Adds a letter to some rows, and returns their new end.

    Without spaces a word may end at any letter, and a new one does. A mark ends a word unless a
    known one has it there, as e-mail does.
    """
    flagged = lm.letters[letter]
    for row in range(first, stop):
        own, node = found[row], found[row].node
        last = lm.letters[lm.arcs.labels[node]] if node > 0 else _UNSPACED * (node == _NEW_UNSPACED)
        if not flagged & (_SPACE | _MARK | _UNSPACED) and not last & _UNSPACED:
            _add_letter(lm, own, flagged)
            continue
        goes_on = node > 0 and child(lm.arcs, node, flagged & _LETTER) != NO_NODE
        if flagged & _SPACE or (flagged & _MARK and not goes_on):
            _end_word(lm, own)
            continue
        if (flagged | last) & _UNSPACED:
            if goes_on and stop - first < lm.forks:
                found[stop] = own
                _add_letter(lm, found[stop], flagged)
                stop += 1
            _end_word(lm, own)
        _add_letter(lm, own, flagged)
    return stop


class OpenTables(NamedTuple):
    """An `OpenVocabularyLm`, as the beam search takes it."""

    ngrams: NgramTables
    end: int  # the number of </s>
    new_word: float  # what a new word scores more than <unk>
    arcs: Arcs  # of the known words' letters
    beginnings: np.ndarray  # for each of those nodes
    spelling: SpellingModel
    texts: np.ndarray  # the symbols' code points, end to end
    text_starts: np.ndarray
    letters: np.ndarray  # for each code point, the one that the words have for it, with flags
    is_of_units: bool  # each symbol is a word
    forks: int

    @compiled
    def moves(self, found: np.ndarray, first: int, symbol: int) -> int:
        """Reads a symbol's letters, and makes letters of its bytes. See `beam._moves`."""
        own, stop = found[first], first + 1
        if symbol == END:
            _end_word(self, own)
            own.gain += max(peek(self.ngrams, own, self.end), _LEAST_END)
            return 1
        bits, lacking = own.bytes >> 2, own.bytes & 3
        for place in range(self.text_starts[symbol], self.text_starts[symbol + 1]):
            letter = np.int64(self.texts[place])
            byte = letter - _LOOSE_BYTE if letter >> 7 == (_LOOSE_BYTE + 0x80) >> 7 else 0
            if lacking and byte >> 6 == 0b10:
                bits, lacking = bits << 6 | byte & 0x3F, lacking - 1
                letter = bits if bits < _CODE_POINTS else _REPLACEMENT
            else:
                if lacking:
                    stop = _read_letter(self, found, first, stop, _REPLACEMENT)
                lacking = (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
                bits, letter = byte & 0x3F >> lacking, _REPLACEMENT if byte else letter
            if not lacking:
                stop = _read_letter(self, found, first, stop, letter)
        for row in range(first, stop):
            found[row].bytes = bits << 2 | lacking if lacking else 0
        if self.is_of_units:
            _end_word(self, own)
        return stop - first


class OpenVocabularyLm:
    """An n-gram model that gives any word a score, also one that is only begun."""

    def __init__(self, path: Path, vocabulary: Vocabulary) -> None:
        self.ngrams = ngrams = load_ngrams(path)
        self._units = units_of(ngrams.words, vocabulary)
        texts = self._units or spellable(ngrams.words, vocabulary, path)
        self._recased, self._marks = _style(texts.values(), vocabulary)
        if not self._units:
            texts = {word: text.translate(self._recased) for word, text in texts.items()}
        # Of words that differ only in case, the commonest stands for all.
        alone = ngrams.unigrams.tolist()
        rarest_first = sorted(texts, key=lambda word: alone[ngrams.ids[word]])
        numbers = {texts[word]: ngrams.ids[word] for word in rarest_first}
        self.known_words = frozenset(numbers)
        self.joins_words = bool(self._units) or any(map(UNSPACED_SCRIPT.match, numbers))

        words = sorted(numbers)
        ids = [numbers[word] for word in words]
        chances = 10 ** ngrams.unigrams[ids].astype(np.float64)
        spelling = learn_spelling(words, chances, len({*"".join(vocabulary.symbols)}))
        # Tools differ by far in <unk>'s score, so only its back-off is used. By Good and Turing,
        # new words come as often as those seen once, which are about the rarer half.
        new_word = np.clip(np.sort(chances)[: (len(chances) + 1) // 2].sum(), *_NEW_WORDS)
        trie = Trie.of_texts(words)
        symbols = symbol_texts(vocabulary)
        if self._units and " " not in numbers:
            symbols = tuple("" if text == " " else text for text in symbols)
        self.tables = OpenTables(
            ngrams.tables,
            ngrams.ids["</s>"],
            math.log10(new_word) - alone[_UNKNOWN],
            trie.arcs,
            _beginnings(trie, ids, chances, new_word, spelling),
            spelling,
            code_points("".join(symbols)),
            np.cumsum([0, *map(len, symbols)], dtype=np.int32),
            self._letters(),
            bool(self._units),
            min(max(map(len, symbols)) ** 2 + 1, _FORKS) if self.joins_words else 1,
        )

    def _letters(self) -> np.ndarray:
        letters = np.arange(_CODE_POINTS, dtype=np.int32)
        if self._units:
            return letters
        if self.joins_words:
            for found in UNSPACED_SCRIPT.finditer("".join(map(chr, range(_CODE_POINTS)))):
                letters[found.start()] |= _UNSPACED
        letters[code_points("".join(self._marks))] |= _MARK
        letters[ord(" ")] |= _SPACE
        letters[list(self._recased)] = letters[code_points("".join(self._recased.values()))]
        return letters

    def knows(self, word: str) -> bool:
        """Returns whether the model has a word, or else each part that its marks leave."""
        word = word.translate(self._recased)
        parts = "".join(" " if x in self._marks else x for x in word).split()
        return word in self.known_words or self.known_words.issuperset(parts)

    def suits(self, words: Sequence[str], score: float) -> bool:
        """Returns whether to trust a search's result, which has this score, over the greedy one.

        A model of another language or domain would only bend the spelling. It shows itself in that
        even the text that it chose has new words, and is little likelier than by chance.
        """
        text = " ".join(words)
        if self._units or score > _LEAST_FIT * len(text):
            return True
        if UNSPACED_SCRIPT.search(text):  # it has no whole words to know
            return True
        return sum(map(self.knows, words)) >= _MOSTLY * len(words)


def _beginnings(
    trie: Trie, ids: list[int], chances: np.ndarray, new_word: float, spelling: SpellingModel
) -> np.ndarray:
    """Scores each node of the known words by all the words, known or new, that begin so."""
    found = np.zeros(len(trie), _BEGINNING)
    found["word"], found["context"][ROOT] = NO_WORD, spelling.start
    found["word"][trie.ends] = ids
    _spell_nodes(spelling, trie.parents, trie.arcs.labels, found)
    share = trie.gathered(chances, np.add, 0.0) + new_word * 10 ** found["spelt"]
    found["ahead"][1:] = (np.log10(share + _TINY) - found["by_chance"])[1:]
    return found


@compiled
def _spell_nodes(
    spelling: SpellingModel, parents: np.ndarray, labels: np.ndarray, found: np.ndarray
) -> None:
    for node in range(1, len(found)):
        own, parent = found[node], found[parents[node]]
        letter = np.int64(labels[node])
        spelt, by_chance, own.context = next_letter(spelling, parent.context, letter)
        own.spelt, own.by_chance = parent.spelt + spelt, parent.by_chance + by_chance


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
