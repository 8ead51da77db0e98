"""What sets word pieces apart from letters in a search: their bytes, their case and their marks.

A byte piece's text is the surrogate that Python's `surrogateescape` has for that byte, until
`with_bytes_joined` makes a letter of it and its neighbours.

A model that writes capitals and punctuation has several outputs for one sound. `Variants` tells
which, so that a word can be found and rated whatever its case and the marks around it.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import regex

from w2v_plugin.text.vocabulary import BYTE_PIECE, TAG, Vocabulary, written

UNSPOKEN_MARK = regex.compile(r"(?!['’%&@#§])\p{P}")
LOOSE_BYTES = regex.compile("[\udc80-\udcff]+")


@lru_cache(maxsize=8)
def symbol_texts(vocabulary: Vocabulary) -> tuple[str, ...]:
    """Returns what each symbol adds to a text."""

    def text(symbol: str) -> str:
        if vocabulary.post_process == "sentencepiece" and BYTE_PIECE.fullmatch(symbol):
            return bytes.fromhex(symbol[3:5]).decode(errors="surrogateescape")
        return written(symbol, vocabulary.post_process)

    symbols = enumerate(vocabulary.symbols)
    return tuple(text(symbol) if vocabulary.is_spoken(n) else "" for n, symbol in symbols)


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def with_bytes_joined(text: str) -> str:
    """Returns the text with a letter in place of each run of bytes that spells one."""
    return text if text.isascii() else as_bytes(text).decode(errors="surrogateescape")


class Variants:
    """The outputs that differ only in case and punctuation. Each array has an entry for each."""

    def __init__(self, vocabulary: Vocabulary, has_case: bool) -> None:
        self._has_case, texts = has_case, symbol_texts(vocabulary)
        groups: dict[str, list[int]] = {}
        # Of each group, the piece that is plain already comes first.
        for n in sorted(range(len(texts)), key=lambda n: self.plain(texts[n]) != texts[n]):
            if texts[n]:
                groups.setdefault(self.plain(texts[n]), []).append(n)
        self.usual = np.arange(len(texts))  # the one that stands for its group
        self.twins = np.arange(len(texts))  # another of its group, if there is one
        for first, *others in groups.values():
            self.usual[others] = self.twins[others] = first
            self.twins[first] = others[0] if others else first
        self.is_silent = np.array([bool(x.strip()) and self.plain(x) == " " for x in texts])
        self.is_silent[vocabulary.blank] = True

    def plain(self, text: str) -> str:
        """Returns a text in lower case, with a space for its marks."""
        text = text.replace("İ", "i").lower() if self._has_case else text
        return regex.sub(" +", " ", UNSPOKEN_MARK.sub(" ", text.replace("’", "'")))


@lru_cache(maxsize=8)
def variants_of(vocabulary: Vocabulary) -> Variants | None:
    """Returns None unless the model writes pieces with punctuation, or in both cases.

    Among letters, a capital or a mark may be a sound of its own, as in Buckwalter's Arabic.
    """
    if vocabulary.post_process != "sentencepiece":
        return None
    letters = "".join(x for x in symbol_texts(vocabulary) if not TAG.fullmatch(x.strip()))
    has_case = letters.lower() != letters != letters.upper()
    return Variants(vocabulary, has_case) if has_case or UNSPOKEN_MARK.search(letters) else None
