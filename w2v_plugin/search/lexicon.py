"""The words that the closed search may write, each with its spellings in the model's symbols.

They come from a file in fairseq's format, or else from the language model.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from w2v_plugin.errors import InputError
from w2v_plugin.search.spelling import FOREIGN, Alphabet, case_forms, symbol_ids, units_of
from w2v_plugin.text.files import ENCODING_FLAG, read_text
from w2v_plugin.text.vocabulary import SPACED, UNSPACED_SCRIPT, Vocabulary, join_symbols, written

T = TypeVar("T")


class LexiconEntry(NamedTuple):
    """A word with one of its spellings."""

    word: str  # as the language model has it
    text: str  # as a transcript shows it, with a space if one always follows
    spelling: tuple[int, ...]


def lexicon_for(
    words: list[str], vocabulary: Vocabulary, lexicon: Path | None, encoding: str | None
) -> list[LexiconEntry]:
    """Returns the lexicon: the file's, or else one of the language model's units or words."""
    if lexicon is not None:
        return _read_lexicon(lexicon, words, vocabulary, encoding)
    if units := units_of(words, vocabulary):
        ids = {written(x, vocabulary.post_process): n for x, n in symbol_ids(vocabulary).items()}
        return [LexiconEntry(unit, x, (ids[x],)) for unit, x in units.items() if x in ids]
    return _generate_lexicon(words, vocabulary)


def _generate_lexicon(words: Iterable[str], vocabulary: Vocabulary) -> list[LexiconEntry]:
    """Spells each word in whichever case the alphabet has; leaves out those that it cannot.

    In a script without spaces, a word needs no separator after it.
    """
    ids, alphabet = symbol_ids(vocabulary), Alphabet(vocabulary)
    if vocabulary.tokenizer:
        return _in_pieces(words, alphabet)
    separator = vocabulary.bar
    whole_words = vocabulary.post_process in SPACED
    unspaced = any(map(UNSPACED_SCRIPT.match, ids))
    letters = vocabulary.post_process == "letter" and (separator is not None or unspaced)
    if not (whole_words or letters):
        raise InputError(
            "Spellings can be generated only for letters with | between words, for pieces with "
            "their tokenizer, or for whole words. Give a lexicon that spells each word in this "
            "model's symbols, or leave out --no-open-vocabulary: the open search needs none."
        )
    entries = []
    for word in words:
        for text in case_forms(word, vocabulary):
            spelling = (ids.get(text, FOREIGN),) if whole_words else tuple(alphabet.spell(text))
            if FOREIGN in spelling:
                continue
            if whole_words:
                entries.append(LexiconEntry(word, f"{text} ", spelling))
            elif separator is None or (unspaced and UNSPACED_SCRIPT.search(text)):
                entries.append(LexiconEntry(word, text, spelling))
            else:
                entries.append(LexiconEntry(word, f"{text} ", (*spelling, separator)))
            break
    return entries


def _in_pieces(words: Iterable[str], alphabet: Alphabet) -> list[LexiconEntry]:
    """Spells each word as the tokenizer does, and with capitals too if the model writes them.

    In a script without spaces, a word is also spelt as it is after another.
    """
    vocabulary, forms = alphabet.vocabulary, []
    for word in words:
        if text := next(filter(alphabet.can_write, case_forms(word, vocabulary)), None):
            cases = (text.lower(), text.capitalize(), text.upper()) if alphabet.variants else ()
            writable = filter(alphabet.can_write, dict.fromkeys([text, *cases]))
            forms += [(word, text, form) for form in writable]
    spellings = vocabulary.encode_all([form for _, _, form in forms])
    entries: list[LexiconEntry] = []
    for (word, text, form), spelling in zip(forms, spellings, strict=True):
        if UNSPACED_SCRIPT.search(text):
            ways = spelling, vocabulary.encode_inside(form)
            entries += (LexiconEntry(word, text, tuple(way)) for way in ways if way)
        elif spelling:
            entries.append(LexiconEntry(word, f"{text} ", tuple(spelling)))
    return entries


def _read_lexicon(
    path: Path, words: Iterable[str], vocabulary: Vocabulary, encoding: str | None
) -> list[LexiconEntry]:
    """Reads fairseq's format: on each line a word, then its symbols. Case is matched both ways."""
    known = _by_any_case({vocabulary.respell(word): word for word in words})
    ids = _by_any_case(symbol_ids(vocabulary))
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
        lm_word = known.get(word, known.get(word.lower(), word))
        entries.append(LexiconEntry(lm_word, f"{text} ", spelling))
    return entries


def _by_any_case(table: dict[str, T]) -> dict[str, T]:
    """Adds the lower-case form of each key, without hiding a key that is there already."""
    return {**{key.lower(): value for key, value in table.items()}, **table}
