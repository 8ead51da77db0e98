"""A typed text as the words to look for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import regex

from w2v_plugin.decode.alignment.unspelled import is_letter
from w2v_plugin.decode.typed import FOREIGN, Alphabet
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.cleaning import MARK, unquoted
from w2v_plugin.text.vocabulary import SPACED, UNSPACED_SCRIPT

# In a script without spaces each letter is a word, and keeps the marks around it.
_LETTER = UNSPACED_SCRIPT.pattern
_WORD = regex.compile(
    rf"[\p{{Ps}}\p{{Pi}}]*(?={_LETTER})\X(?:(?![\p{{Ps}}\p{{Pi}}])\p{{P}})*"
    rf"|(?:(?![\p{{Ps}}\p{{Pi}}]*{_LETTER})\S)+"
)
_UNSPOKEN = regex.compile(r"(?![°℃℉№])[\p{So}\p{Emoji_Modifier}\ufe0f<>]")  # such as ♪ and >>

UNSPELLED = (FOREIGN,)  # the symbols of a word whose sound the model's letters cannot tell


class Typed(NamedTuple):
    text: str
    written: str  # in the model's letters
    symbols: tuple[int, ...]  # none for bare punctuation


def typed_words(text: str, alphabet: Alphabet) -> list[Typed]:
    """Splits a text into words. Raises an error unless the model can write most of it."""
    vocabulary = alphabet.vocabulary
    is_spaced = vocabulary.post_process in SPACED
    words = text.split() if is_spaced else list(_split(text))

    @cache
    def write(word: str) -> str:
        spoken = word if is_spaced else _UNSPOKEN.sub(" ", MARK.sub(" ", unquoted(word)))
        return alphabet.write(spoken)

    @cache
    def spell(word: str) -> tuple[int, ...]:
        return tuple(x for part in write(word).split() for x in alphabet.spell(part))

    def is_unspelled(word: str) -> bool:
        """A lacking letter stands for one sound, but a digit or a sign may stand for several."""
        has_sign = not all(is_letter(x) or alphabet.can_write(x) for x in write(word))
        return has_sign or 2 * spell(word).count(FOREIGN) > len(spell(word))

    symbols = [x for word in words for x in spell(word)]
    if not symbols:
        raise InputError("the text has no words. Give what is said in the recording.")
    if 2 * symbols.count(FOREIGN) > len(symbols):
        example = next(word for word in words if FOREIGN in spell(word))
        own = (x for n, x in enumerate(vocabulary.symbols) if vocabulary.is_spoken(n))
        raise InputError(
            f"the model cannot write most of the text, such as {example[:40]!r}. Its symbols "
            f"include {' '.join(list(own)[-8:])}. Use a model for the text's script, or write the "
            "text in these, with numbers as words."
        )
    return [Typed(x, write(x), UNSPELLED if is_unspelled(x) else spell(x)) for x in words]


def _split(text: str) -> Iterator[str]:
    """Yields the words. A mark with spaces, such as `[background noise]`, stays whole."""
    start = 0
    for mark in MARK.finditer(text):
        if " " in mark[0]:
            yield from (*_WORD.findall(text[start : mark.start()]), mark[0])
            start = mark.end()
    yield from _WORD.findall(text[start:])


def as_heard(words: Sequence[Typed], heard: Mapping[str, tuple[int, ...]]) -> list[Typed]:
    """Pieces can spell a word in several ways. Where the model wrote it, its own way is taken."""
    return [word._replace(symbols=heard.get(word.written, word.symbols)) for word in words]
