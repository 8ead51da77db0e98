"""The words that a language model knows, and their spellings in a model's symbols."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import regex

from w2v_plugin.decode.typed import FOREIGN, Alphabet
from w2v_plugin.errors import InputError
from w2v_plugin.text.files import ENCODING_FLAG, read_text
from w2v_plugin.text.vocabulary import (
    SPACED,
    TAG,
    UNSPACED_SCRIPT,
    Vocabulary,
    join_symbols,
    written,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SPACES = ("|", "_", "\u2581", "<space>", "<sp>", "<w>")  # in language models over characters
_STRAY_WORDS = 0.05  # of such a model's entries, such as foreign names
_ONE_CHARACTER = regex.compile(r"\X|#\d+")  # or one of Kaldi's marks


class Entry(NamedTuple):
    word: str  # as the language model has it
    text: str  # as a transcript shows it, with a space if one always follows
    spelling: tuple[int, ...]


def units_of(words: Sequence[str], vocabulary: Vocabulary) -> dict[str, str]:
    """If the language model is over the model's own characters or pieces, the text of each.

    Such a model may have more characters than the alphabet, and its own name for the space.
    """
    if vocabulary.post_process in SPACED:
        return {}
    ids, texts, others = _ids(vocabulary), {}, 0
    for word in words:
        if symbol := next(filter(ids.__contains__, _cases(word, vocabulary)), None):
            texts[word] = written(symbol, vocabulary.post_process)
        elif word.lower() in _SPACES:
            texts[word] = " "
        else:
            others += not (_ONE_CHARACTER.fullmatch(word) or TAG.fullmatch(word))
    return texts if others <= _STRAY_WORDS * len(words) and set(texts.values()) - {" "} else {}


def spellable(words: Sequence[str], vocabulary: Vocabulary, lm: Path) -> dict[str, str]:
    """Each word in whichever case the alphabet has; leaves out those that it cannot write."""
    symbols = _ids(vocabulary).keys()
    fits = (
        symbols.__contains__
        if vocabulary.post_process in SPACED
        else Alphabet(vocabulary).can_write
    )
    texts = {x: text for x in words if (text := next(filter(fits, _cases(x, vocabulary)), None))}
    if vocabulary.post_process in SPACED and 2 * len(set(texts.values())) < len(symbols):
        raise InputError(
            f"{lm} lacks most of the model's symbols, which are phones or whole words. To turn "
            "phones into its words, give a lexicon. To write only the symbols that it has, ask "
            "for the closed search, with --no-open-vocabulary."
        )
    check_spelt(words, texts, lm)
    return texts


def check_spelt(words: Sequence[str], spelt: Collection[str], source: Path) -> None:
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


def unit_lexicon(units: dict[str, str], vocabulary: Vocabulary) -> list[Entry]:
    """For the result of `units_of`. An entry's text has a space where it ends a word."""
    ids = {written(x, vocabulary.post_process): n for x, n in _ids(vocabulary).items()}
    return [Entry(word, text, (ids[text],)) for word, text in units.items() if text in ids]


def generate_lexicon(words: Iterable[str], vocabulary: Vocabulary) -> list[Entry]:
    """Spells each word in whichever case the alphabet has; leaves out those that it cannot.

    In a script without spaces, a word needs no separator after it.
    """
    ids, alphabet = _ids(vocabulary), Alphabet(vocabulary)
    separator = vocabulary.bar
    whole_words = vocabulary.post_process in SPACED
    unspaced = any(map(UNSPACED_SCRIPT.match, ids))
    if not whole_words and (
        vocabulary.post_process != "letter" or (separator is None and not unspaced)
    ):
        raise InputError(
            "Spellings can be generated only for letters with | between words, or for symbols "
            "that are whole words. Give a lexicon that spells each word in this model's symbols, "
            "or leave out --no-open-vocabulary: the open search needs none."
        )
    entries = []
    for word in words:
        for text in _cases(word, vocabulary):
            spelling = (ids.get(text, FOREIGN),) if whole_words else tuple(alphabet.spell(text))
            if FOREIGN in spelling:
                continue
            if whole_words:
                entries.append(Entry(word, f"{text} ", spelling))
            elif separator is None or (unspaced and UNSPACED_SCRIPT.search(text)):
                entries.append(Entry(word, text, spelling))
            else:
                entries.append(Entry(word, f"{text} ", (*spelling, separator)))
            break
    return entries


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    symbols = enumerate(map(vocabulary.respell, vocabulary.symbols))
    return {symbol: index for index, symbol in symbols if vocabulary.is_spoken(index)}


def _cases(word: str, vocabulary: Vocabulary) -> Iterator[str]:
    """The forms to try, in their order."""
    return map(vocabulary.respell, (word, word.lower(), word.upper()))


def read_lexicon(
    path: Path, words: Iterable[str], vocabulary: Vocabulary, encoding: str | None = None
) -> list[Entry]:
    """Reads fairseq's format: on each line a word, then its symbols. Case is matched both ways."""
    known = _by_any_case({vocabulary.respell(word): word for word in words})
    ids = _by_any_case(_ids(vocabulary))
    entries = []
    way_out = f"Save the file as UTF-8. `transcribe` and `evaluate` also take {ENCODING_FLAG}."
    for number, line in enumerate(read_text(path, encoding, way_out=way_out).split("\n"), 1):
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
        entries.append(Entry(known.get(word, known.get(word.lower(), word)), f"{text} ", spelling))
    return entries


def _by_any_case(table: dict[str, T]) -> dict[str, T]:
    """Adds the lower-case form of each key, without hiding a key that is there already."""
    return {**{key.lower(): value for key, value in table.items()}, **table}
