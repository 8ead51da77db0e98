"""`--alphabet`: finds the outputs that a multilingual model may give, from a language's letters.

Only letters are restricted, in both cases. Spaces, punctuation, signs and the digits 0 to 9 stay. A
word piece stays if all its letters do, and a byte piece if a given letter is spelt with it.
"""

from __future__ import annotations

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import regex

from w2v_plugin.errors import InputError, counted, listed, printable, quoted
from w2v_plugin.prepare import grouped
from w2v_plugin.search.pieces import as_bytes, symbol_texts
from w2v_plugin.text.files import read_text, tidy
from w2v_plugin.text.vocabulary import BYTE_PIECE, SPACED, TAG, TAG_IN_TEXT, Vocabulary

logger = logging.getLogger(__name__)

_LETTER = regex.compile(r"[\p{L}\p{M}]")
_RANGE = regex.compile(r"(\p{L})-(\p{L})")
_FILE_NAME = regex.compile(r".*(\w[/\\]\w.*|\w\.[A-Za-z][A-Za-z0-9]{1,3})|[.~]*/.*")
_FEWEST = 10  # letters of a language; fewer are a name, such as "latin"
_STRAY_SCRIPT = 0.005  # of a text's letters


def read_alphabet(argument: str | os.PathLike, encoding: str | None) -> str:
    """Returns the text of the file that `argument` names, less its tags, or the letters listed."""
    if not isinstance(argument, str) or os.path.exists(argument):
        return TAG_IN_TEXT.sub(" ", read_text(os.fspath(argument), encoding))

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
    if is_spaced:
        given = {found[0] for found in regex.finditer(r"\S+", text)}
    else:
        counts = Counter(text)
        given = {letter.lower()[0] for letter in counts if _LETTER.match(letter)}
    if not given:
        raise InputError("--alphabet holds no letter. Give the letters, or a text that has them.")
    if is_spaced:
        names = {"|", *map(vocabulary.respell, given)}
        allowed = [not x or x in names or bool(TAG.fullmatch(x)) for x in map(str.strip, texts)]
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
    units = counted(len(given), "phone" if is_spaced else "letter")
    if not is_spaced and (scripts := _check_scripts(counts)):
        units += f" ({', '.join(scripts)})"
    logger.info(
        f"Keeping to {units}, which leaves {sum(allowed):,} of the model's {len(allowed):,} "
        "outputs."
    )
    return np.array(allowed)


def _check_scripts(counts: Mapping[str, int]) -> list[str]:
    """Returns the scripts of these characters, the commonest first, and warns of the rare ones."""
    letters = (x for x in counts if unicodedata.category(x) in ("Lu", "Ll", "Lo"))
    scripts = grouped((_name(unicodedata.normalize("NFKC", x)[0])[0], x) for x in letters)
    sizes = Counter({script: sum(counts[x] for x in own) for script, own in scripts.items()})
    names = {x: x if x == "CJK" else x.title() for x, _ in sizes.most_common()}
    for script, name in names.items():
        if sizes[script] < _STRAY_SCRIPT * sizes.total():
            shown = printable(listed(sorted(scripts[script]), len(scripts[script]), _FEWEST))
            logger.warning(
                f"--alphabet: under {_STRAY_SCRIPT:.1%} of the text is {name}, so the model may "
                f"write {shown} too. If they are strays, take them out of the file."
            )
    return list(names.values())


def _in_any_case(text: str, vocabulary: Vocabulary) -> set[str]:
    """Returns the text's characters in both cases, whole and as the model spells them."""
    found = {*text, *(marked[0] for marked in regex.finditer(r"\P{M}\p{M}+", text))}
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
