"""`--alphabet`: finds the outputs that a multilingual model may give, from a language's letters.

Only letters are restricted, in both cases. Spaces, punctuation, signs and the digits 0 to 9 stay. A
word piece stays if all its letters do, and a byte piece if a given letter is spelt with it.
"""

from __future__ import annotations

import logging
import os
import unicodedata
from collections.abc import Collection, Iterable

import numpy as np
import regex

from w2v_plugin.errors import InputError, counted, listed, printable, quoted
from w2v_plugin.search.pieces import as_bytes, symbol_texts
from w2v_plugin.text.files import read_text, tidy
from w2v_plugin.text.vocabulary import BYTE_PIECE, SPACED, TAG, Vocabulary

logger = logging.getLogger(__name__)

_LETTER = regex.compile(r"[\p{L}\p{M}]")
_RANGE = regex.compile(r"(\p{L})-(\p{L})")
_FILE_NAME = regex.compile(r".*(\w[/\\]\w.*|\w\.[A-Za-z][A-Za-z0-9]{1,3})|[.~]*/.*")
_FEWEST = 10  # letters of a language; fewer are a name, such as "latin"


def read_alphabet(argument: str | os.PathLike, encoding: str | None) -> str:
    """Returns the text of the file that `argument` names, or else the letters that it lists."""
    if not isinstance(argument, str) or os.path.exists(argument):
        return read_text(os.fspath(argument), encoding)

    def spelt_out(found: regex.Match[str]) -> str:
        return "".join(map(chr, range(ord(found[1]), ord(found[2]) + 1))) or found[0]

    letters = _RANGE.sub(spelt_out, typed := tidy(argument))
    # A list has each letter once, unlike a word.
    own = _LETTER.findall(typed)
    is_word = typed.isascii() and len(typed.split()) == 1 and len(set(own)) < len(own)
    if is_word or _FILE_NAME.fullmatch(typed) or len(set(_LETTER.findall(letters))) < _FEWEST:
        raise InputError(
            f"--alphabet {quoted(argument)}: no such file, and it does not look like a list of "
            f"letters. Give a text file, or {_FEWEST} letters or more, as in --alphabet a-zäöüß."
        )
    return letters


def allowed_symbols(vocabulary: Vocabulary, text: str, hot_words: Iterable[str] = ()) -> np.ndarray:
    """Returns, for each output, whether the model may give it if it keeps to the text's letters.

    A model of phones keeps to the text's phones instead.
    """
    texts, is_spaced = symbol_texts(vocabulary), vocabulary.post_process in SPACED
    given = set(text.split() if is_spaced else _LETTER.findall(text.lower().replace("i̇", "i")))
    if not given:
        raise InputError("--alphabet holds no letter. Give the letters, or a text that has them.")
    if is_spaced:
        names = {"|", *map(vocabulary.respell, given)}
        allowed = [not x.strip() or x.strip() in names for x in texts]
    else:
        names = _in_any_case(text, vocabulary)
        allowed = _allowed_by_letters(vocabulary, names)
    kept = [x for x, ok in zip(texts, allowed, strict=True) if ok and not TAG.fullmatch(x.strip())]
    if is_spaced:
        written = set(map(str.strip, kept))
        lacking = [x for x in given if vocabulary.respell(x) not in written]
    elif any(map(BYTE_PIECE.fullmatch, vocabulary.symbols)):
        lacking = []
    else:
        written = set("".join(kept).casefold())
        lacking = [x for x in given if not written.issuperset(vocabulary.respell(x).casefold())]
    shown = printable(listed(sorted(lacking), len(lacking), _FEWEST))
    if len(lacking) == len(given):
        raise InputError(
            f"--alphabet: the model can write none of {shown}. Use a model for this script."
        )
    if lacking:
        logger.warning(f"--alphabet: the model cannot write {shown}.")
    for phrase in () if is_spaced else hot_words:
        if outside := set(_LETTER.findall(vocabulary.respell(tidy(phrase)))) - names:
            raise InputError(
                f"The hot word {phrase!r} has {min(outside)!r}, which --alphabet lacks. Add it."
            )
    logger.info(
        f"Keeping to {counted(len(given), 'phone' if is_spaced else 'letter')}, which leaves "
        f"{sum(allowed):,} of the model's {len(allowed):,} outputs."
    )
    return np.array(allowed)


def _in_any_case(text: str, vocabulary: Vocabulary) -> set[str]:
    """Returns the text's characters in both cases, whole and as the model spells them."""
    found = set(regex.findall(r"\X", text))
    found |= {x.lower() for x in found - {"İ"}}
    found |= {x.upper() for x in found if len(x.upper()) == len(x)}  # ß is no S
    for pair in ("σς", "ıİi"):  # letters whose case is not one to one
        if not found.isdisjoint(pair[:2]):
            found.update(pair)
    return {x for cluster in found for x in cluster + vocabulary.respell(cluster)}


def _allowed_by_letters(vocabulary: Vocabulary, given: Collection[str]) -> list[bool]:
    scripts = {_name(x)[0] for x in given if _LETTER.match(x)}

    def allows(character: str) -> bool:
        if unicodedata.category(character) == "Nd" and not character.isascii():
            return character in given or not scripts.isdisjoint(_name(character))
        return character in given or not _LETTER.match(character)

    # A letter that has a piece needs no bytes, which could join up as other letters.
    pieces = set(vocabulary.symbols)
    needed = set("".join(x for x in given if x not in pieces).encode(errors="ignore"))
    allowed = []
    for symbol, text in zip(vocabulary.symbols, symbol_texts(vocabulary), strict=True):
        if BYTE_PIECE.fullmatch(symbol):
            allowed.append(needed.issuperset(as_bytes(text)))
        else:
            allowed.append(bool(TAG.fullmatch(symbol)) or all(map(allows, text)))
    return allowed


def _name(character: str) -> list[str]:
    """Returns the words of a character's name, which for a letter starts with its script."""
    return regex.split("[ -]", unicodedata.name(character, ""))
