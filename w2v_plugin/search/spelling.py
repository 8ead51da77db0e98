"""Spells typed text, and the words of a language model, in an acoustic model's own symbols."""

from __future__ import annotations

import heapq
import logging
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import regex

from w2v_plugin.errors import InputError
from w2v_plugin.prepare import TextOptions
from w2v_plugin.prepare.cleaning import Cleaner
from w2v_plugin.search.pieces import symbol_texts, variants_of
from w2v_plugin.text.vocabulary import BYTE_PIECE, SPACED, TAG, Vocabulary, written

logger = logging.getLogger(__name__)

FOREIGN = -1  # in place of a symbol, for a character that the model lacks

_SPACES = ("|", "_", "\u2581", "<space>", "<sp>", "<w>")  # in language models over characters
_STRAY_WORDS = 0.05  # of such a model's entries, such as foreign names
_ONE_CHARACTER = regex.compile(r"\X|#\d+")  # or one of Kaldi's marks


class Alphabet:
    """Writes text as people type it in a model's own letters, and spells it in its symbols."""

    def __init__(self, vocabulary: Vocabulary, turkish_i: bool = False) -> None:
        """`turkish_i` is about the text, and counts only if the model has those letters."""
        self.vocabulary, self._respell = vocabulary, vocabulary.respell
        # Each symbol's text has a space wherever it ends a word.
        self._ids = {
            vocabulary.respell(written(symbol, vocabulary.post_process)): index
            for index, symbol in enumerate(vocabulary.symbols)
            if vocabulary.is_spoken(index)
        }
        self.separator = self._ids.get(" ")
        tags = {x for x in self._ids if TAG.fullmatch(x.strip())}
        self._letters = {*"".join(self._ids.keys() - tags), " "}
        self.variants = variants_of(vocabulary)
        self._has_bytes = bool(vocabulary.tokenizer) and any(map(BYTE_PIECE.fullmatch, tags))
        self._longest = max(map(len, self._ids), default=0)
        self._marks_starts = any(text[:1] == " " != text for text in self._ids)
        self._marks_ends = any(text[-1:] == " " != text for text in self._ids)
        self.has_pieces = self._marks_starts or self._marks_ends
        letters = "".join(self._letters)
        case = "lower" if letters.islower() else "upper" if letters.isupper() else "keep"
        marks = "".join(x for x in letters if unicodedata.category(x)[0] == "P" and x != "'")
        marks += "<" * ("<" in letters)  # a letter, as in Buckwalter's Arabic, and so no markup
        turkish_i &= "ı" in letters or "İ" in letters
        self._clean = Cleaner(TextOptions(case, keep=marks), turkish_i)

    def write(self, text: str) -> str:
        """Cleans a text as `w2v prepare` does, into the model's case and the marks it has."""
        if self.vocabulary.post_process in SPACED:  # a phone's case and marks are part of its name
            return " ".join(self._respell(text).split())
        return " ".join("".join(map(self._nearest, self._respell(self._clean(text)))).split())

    def plain(self, text: str) -> str:
        """Returns a text without the capitals and punctuation that a model of pieces may add."""
        return " ".join(self.variants.plain(text).split()) if self.variants else text

    def _nearest(self, letter: str) -> str:
        if letter in self._letters:
            return letter
        if unicodedata.category(letter) == "Cf":  # such as a zero-width non-joiner: it has no sound
            return ""
        if self._has_bytes:
            return letter
        parts = unicodedata.normalize("NFKD", letter)
        bare = "".join(x for x in parts if not unicodedata.combining(x) and x != "'")
        return next((x for x in (bare, bare.swapcase()) if self.can_write(x)), letter)

    def can_write(self, text: str) -> bool:
        return self._has_bytes or self._letters.issuperset(text)

    def spell(self, word: str, is_inside: bool = False) -> list[int]:
        """Returns a word's symbols with no separator. One that `is_inside` follows no space.

        They are the tokenizer's, as in training. Without one, the longest that fits goes first.
        """
        if self.vocabulary.tokenizer and self.can_write(word):
            encode = self.vocabulary.encode_inside if is_inside else self.vocabulary.encode
            return [x for x in encode(word) if x != self.separator]
        text = " " * (self._marks_starts and not is_inside) + word + " " * self._marks_ends
        symbols = []
        while text:
            sizes = range(min(self._longest, len(text)), 0, -1)
            size = next((n for n in sizes if text[:n] in self._ids), 1)
            if text[:size] != " ":
                symbols.append(self._ids.get(text[:size], FOREIGN))
            text = text[size:]
        return symbols

    def spell_usually(self, word: str, is_inside: bool = False) -> list[int]:
        """As `spell`, with the piece that stands for each piece's variants."""
        symbols, variants = self.spell(word, is_inside), self.variants
        return [int(variants.usual[x]) if variants and x != FOREIGN else x for x in symbols]

    def spell_words(self, words: Sequence[str]) -> list[int]:
        """Returns the symbols that the model has of these words, with their separators."""
        if self.vocabulary.tokenizer:
            return self.vocabulary.encode(" ".join(words))
        after = [] if self.separator is None or self.has_pieces else [self.separator]
        return [x for word in words for x in (*self.spell(word), *after) if x != FOREIGN]

    def spellings_in(self, heard: Iterable[int]) -> dict[str, tuple[int, ...]]:
        """Returns the pieces of each `plain` word that the model wrote, as there are other ways."""
        texts = symbol_texts(self.vocabulary)
        groups: list[list[int]] = [[]]
        for symbol in filter(self.vocabulary.is_spoken, heard):
            text = self.variants.plain(texts[symbol]) if self.variants else texts[symbol]
            if text.startswith(" "):
                groups.append([])
            if text != " ":
                groups[-1].append(symbol)
            if text.endswith(" "):
                groups.append([])
        return {self.plain(self.vocabulary.text(x)): tuple(x) for x in groups if x}


def units_of(words: Sequence[str], vocabulary: Vocabulary) -> dict[str, str]:
    """Returns each word's text if the language model is over the model's characters or pieces.

    Otherwise the result is empty. Such a model may have more characters than the alphabet, and its
    own name for the space.
    """
    if vocabulary.post_process in SPACED:
        return {}
    ids, texts, others = symbol_ids(vocabulary), {}, 0
    for word in words:
        if symbol := next(filter(ids.__contains__, case_forms(word, vocabulary)), None):
            texts[word] = written(symbol, vocabulary.post_process)
        elif word.lower() in _SPACES:
            texts[word] = " "
        else:
            others += not (_ONE_CHARACTER.fullmatch(word) or TAG.fullmatch(word))
    # The words of a small language model may all be pieces too, but none of them has a space.
    if vocabulary.tokenizer and not any(" " in x for x in texts.values()):
        others += sum(len(x) > 1 for x in texts.values())
    return texts if others <= _STRAY_WORDS * len(words) and set(texts.values()) - {" "} else {}


def spellable(words: Sequence[str], vocabulary: Vocabulary, lm: Path) -> dict[str, str]:
    """Returns each word in whichever case the alphabet has, less those that it cannot write."""
    symbols = symbol_ids(vocabulary).keys()
    is_spaced = vocabulary.post_process in SPACED
    fits = symbols.__contains__ if is_spaced else Alphabet(vocabulary).can_write
    forms = {word: next(filter(fits, case_forms(word, vocabulary)), None) for word in words}
    texts = {word: text for word, text in forms.items() if text}
    if is_spaced and 2 * len(set(texts.values())) < len(symbols):
        raise InputError(
            f"{lm} lacks most of the model's symbols, which are phones or whole words. To turn "
            "phones into its words, give a lexicon. To write only the symbols that it has, ask "
            "for the closed search, with --no-open-vocabulary."
        )
    check_spelt(words, texts, lm)
    return texts


def check_spelt(words: Sequence[str], spelt: Collection[str], source: Path) -> None:
    """Warns of the words that could not be spelt, and raises an error if none could."""
    if not spelt:
        raise InputError(
            f"{source} holds no word that the model's symbols can spell. "
            "Build it from text in the model's alphabet."
        )
    if unspelt := [word for word in words if word not in spelt]:
        logger.warning(
            "%s: %d of %d words have letters that the model lacks and are left out, such as %s",
            *(source, len(unspelt), len(words), ", ".join(heapq.nsmallest(3, unspelt))),
        )


def symbol_ids(vocabulary: Vocabulary) -> dict[str, int]:
    """Returns the number of each spoken symbol."""
    symbols = enumerate(map(vocabulary.respell, vocabulary.symbols))
    return {symbol: index for index, symbol in symbols if vocabulary.is_spoken(index)}


def case_forms(word: str, vocabulary: Vocabulary) -> Iterator[str]:
    """Returns the word as it is, in lower case and in upper case: the order to try them in."""
    return map(vocabulary.respell, (word, word.lower(), word.upper()))
