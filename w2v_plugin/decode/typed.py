"""Text as people type it, in a model's own letters and symbols."""

from __future__ import annotations

import unicodedata

from w2v_plugin.prepare import TextOptions
from w2v_plugin.prepare.cleaning import Cleaner
from w2v_plugin.text.vocabulary import SPACED, TAG, Vocabulary, written

FOREIGN = -1  # in place of a symbol, for a character that the model lacks


class Alphabet:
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
        """Cleaned as `w2v prepare` cleans, in the model's case, less marks that it lacks."""
        if self.vocabulary.post_process in SPACED:  # a phone's case and marks are part of its name
            return " ".join(self._respell(text).split())
        return " ".join("".join(map(self._nearest, self._respell(self._clean(text)))).split())

    def _nearest(self, letter: str) -> str:
        if letter in self._letters:
            return letter
        if unicodedata.category(letter) == "Cf":  # such as a zero-width non-joiner: it has no sound
            return ""
        parts = unicodedata.normalize("NFKD", letter)
        bare = "".join(x for x in parts if not unicodedata.combining(x) and x != "'")
        return next((x for x in (bare, bare.swapcase()) if self.can_write(x)), letter)

    def can_write(self, text: str) -> bool:
        return self._letters.issuperset(text)

    def spell(self, word: str) -> list[int]:
        """The longest symbol first, as alphabets hold digraphs or pieces. It has no separator."""
        text, symbols = " " * self._marks_starts + word + " " * self._marks_ends, []
        while text:
            sizes = range(min(self._longest, len(text)), 0, -1)
            size = next((n for n in sizes if text[:n] in self._ids), 1)
            if text[:size] != " ":
                symbols.append(self._ids.get(text[:size], FOREIGN))
            text = text[size:]
        return symbols
