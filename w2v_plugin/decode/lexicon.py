"""The words that a language model knows, and their spellings in a model's symbols."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from w2v_plugin.corpus.textfile import read_text
from w2v_plugin.corpus.vocabulary import (
    FAIRSEQ_SPECIALS,
    SPACED,
    WORD_BOUNDARIES,
    Vocabulary,
    join_symbols,
)
from w2v_plugin.errors import InputError

T = TypeVar("T")

_KENLM_MAGIC = b"mmap lm "
_COMPRESSED_MAGICS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")


class Entry(NamedTuple):
    word: str  # as the language model has it
    text: str  # as a transcript shows it
    spelling: tuple[int, ...]


def word_separator(vocabulary: Vocabulary) -> int | None:
    """The symbol that stands alone between words, if there is one."""
    mark = WORD_BOUNDARIES["letter"]
    return vocabulary.symbols.index(mark) if mark in vocabulary.symbols else None


def lm_words(path: Path) -> list[str]:
    """The words of an ARPA file or a KenLM binary. KenLM's bindings do not list them."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Give an ARPA file or a KenLM binary.")
    with path.open("rb") as file:
        head = file.read(len(_KENLM_MAGIC))
        file.seek(0)
        if head.startswith(_COMPRESSED_MAGICS):
            raise InputError(f"{path} is compressed. Unpack it first.")
        if head == _KENLM_MAGIC:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                # The words close the file, each ended by a zero byte, and <unk> is the first.
                start = data.rfind(b"<unk>\0")
                words = data[start:].split(b"\0")[:-1] if start >= 0 else []
        else:
            words = _unigrams(file)
    if not words:
        raise InputError(
            f"{path} lists no words. Give an ARPA file, or a KenLM binary built without -v."
        )
    try:
        return [text for word in words if (text := word.decode()) not in FAIRSEQ_SPECIALS]
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path}: the word {error.object!r} is not UTF-8. Build the model from UTF-8 text."
        ) from None


def _unigrams(lines: Iterable[bytes]) -> list[bytes]:
    words = []
    inside = False
    for line in lines:
        if line.startswith(b"\\"):
            if inside:
                break
            inside = line.strip() == b"\\1-grams:"
        elif inside:
            words += line.split()[1:2]
    return words


def generate_lexicon(words: Iterable[str], vocabulary: Vocabulary) -> list[Entry]:
    """Spells each word in whichever case the alphabet has; leaves out those that it cannot."""
    ids, respell = _ids(vocabulary), vocabulary.respell
    separator = word_separator(vocabulary)
    whole_words = vocabulary.post_process in SPACED
    if not whole_words and (vocabulary.post_process != "letter" or separator is None):
        raise InputError(
            "Spellings can be generated only for letters with | between words, or for symbols "
            "that are whole words. Give a lexicon that spells each word in this model's symbols."
        )
    longest = max(map(len, ids), default=0)
    entries = []
    spelling: tuple[int, ...] | None
    for word in words:
        for text in map(respell, (word, word.lower(), word.upper())):
            if whole_words:
                spelling = (ids[text],) if text in ids else None
            else:
                spelling = None if "|" in text else _spell(text + "|", ids, longest)
            if spelling:
                entries.append(Entry(word, text, spelling))
                break
    return entries


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    symbols = enumerate(map(vocabulary.respell, vocabulary.symbols))
    return {symbol: index for index, symbol in symbols if vocabulary.is_spoken(index)}


def _spell(text: str, ids: dict[str, int], longest: int) -> tuple[int, ...] | None:
    """Takes the longest symbol first, as some alphabets hold digraphs or letters with marks."""
    spelling = []
    while text:
        for size in range(min(longest, len(text)), 0, -1):
            if text[:size] in ids:
                spelling.append(ids[text[:size]])
                text = text[size:]
                break
        else:
            return None
    return tuple(spelling)


def read_lexicon(path: Path, words: Iterable[str], vocabulary: Vocabulary) -> list[Entry]:
    """Reads fairseq's format: on each line a word, then its symbols. Case is matched both ways."""
    known = _by_any_case({vocabulary.respell(word): word for word in words})
    ids = _by_any_case(_ids(vocabulary))
    entries = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        word, *symbols = map(vocabulary.respell, line.split())
        if not symbols:
            raise InputError(f"{path}:{number}: {word!r} has no spelling. Write: WORD W O R D |")
        found = [ids.get(symbol, ids.get(symbol.lower(), -1)) for symbol in symbols]
        if -1 in found:
            raise InputError(
                f"{path}:{number}: the model has no symbol {symbols[found.index(-1)]!r}. "
                "Remove the line, or spell the word in the model's symbols."
            )
        spelling = tuple(found)
        spelt = join_symbols((vocabulary.symbols[i] for i in spelling), vocabulary.post_process)
        text = spelt if spelt.lower() == word.lower() else word
        entries.append(Entry(known.get(word, known.get(word.lower(), word)), text, spelling))
    return entries


def _by_any_case(table: dict[str, T]) -> dict[str, T]:
    """Adds the lower-case form of each key, without hiding a key that is there already."""
    return {**{key.lower(): value for key, value in table.items()}, **table}
