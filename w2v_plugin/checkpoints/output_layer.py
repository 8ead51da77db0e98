"""Carries a model's output layer over to another alphabet.

A symbol that both alphabets have keeps its row. A new letter starts from the nearest letter, and a
new word piece from the mean of the old pieces or letters that spell it.
"""

from __future__ import annotations

import logging
import math
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

import regex
from anyascii import anyascii
from torch import Tensor

from w2v_plugin.text.pieces import spell_pieces
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, TAG, WORD_BOUNDARIES, Vocabulary

logger = logging.getLogger(__name__)

OUTPUT_LAYER = ("proj.weight", "proj.bias")
FEEDBACK = "w2v_model.out_mid.weight"  # Granite's, with a column for each output

_SPACE = WORD_BOUNDARIES["sentencepiece"]
_LETTER = r"(?![\p{Han}\p{Hangul}])\p{L}\p{M}*"
_MAX_SYMBOLS = 20  # that a message lists
# What a new output's logit starts below that of the outputs that it is made from:
_NEW = 1.0  # so that the model at first writes the one that it knows
_ADDED = 10.0  # beside all of the model's own pieces, whose probabilities are to stay
_IMPOSSIBLE = 30.0  # a special symbol, below the blank


class _Source(NamedTuple):
    """The old outputs whose mean a new one starts from."""

    rows: list[int]
    handicap: float = 0.0


def output_weights(
    saved: Mapping[str, Tensor],
    old: Vocabulary | None,
    initial: Mapping[str, Tensor],
    new: Vocabulary,
) -> dict[str, Tensor]:
    """Returns the weights that depend on the alphabet, for `new`. `initial` has seeded ones."""
    weights = {name: initial[name].clone() for name in (*OUTPUT_LAYER, FEEDBACK) if name in initial}
    if old is None:
        cause = "does not name its outputs" if OUTPUT_LAYER[0] in saved else "has no output layer"
        logger.info(f"The checkpoint {cause}, so all {len(new)} outputs start from the seed.")
        return weights
    rows = shared_rows(old, new)
    rows, made = (_piece_sources if old.tokenizer else _letter_sources)(old, new, rows)
    for name, weight in weights.items():
        ours, theirs = (x.t() if name == FEEDBACK else x for x in (weight, saved[name]))
        ours[list(rows)] = theirs[list(rows.values())]
        for index, source in made.items():
            ours[index] = theirs[source.rows].mean(0) - source.handicap * (name == OUTPUT_LAYER[1])
    if old.tokenizer and len(new) < len(old):
        # Lowers the blank, which would otherwise win the frames of the dropped pieces.
        weights[OUTPUT_LAYER[1]][new.blank] -= math.log(len(old) / len(new)) / 2
    logger.info(_describe(old, new, rows, made))
    return weights


def shared_rows(old: Vocabulary, new: Vocabulary) -> dict[int, int]:
    """Maps each output of `new` that `old` also has to its row in `old`."""
    others = [(symbol, row) for row, symbol in enumerate(old.symbols) if row != old.blank]
    exact = dict(others)  # of a symbol that is there twice, labels mean the later
    folded = {_casefold(symbol): row for symbol, row in reversed(others)}
    rows = {new.blank: old.blank}
    for index, symbol in enumerate(new.symbols):
        if index == new.blank:
            continue
        if symbol == old.symbols[old.blank] and not new.is_spoken(index):
            # fairseq's blank is <s> and transformers' is <pad>: the two trade places.
            symbol = new.symbols[new.blank]
        if (row := exact.get(symbol, folded.get(_casefold(symbol)))) is not None:
            rows[index] = row
    return rows


def nearest_rows(old: Vocabulary, new: Vocabulary) -> dict[int, int]:
    """Maps each letter of `new` to the row in `old` of the letter that it is transliterated with.

    So ř starts as r, and ж (zh) as z. A syllable or a word has no nearest letter.
    """
    known = {_casefold(symbol): row for row, symbol in enumerate(old.symbols) if row != old.blank}
    letters = (x for x in enumerate(map(_casefold, new.symbols)) if regex.fullmatch(_LETTER, x[1]))
    latin = {index: anyascii(letter).lower()[:1] for index, letter in letters}
    return {index: known[x] for index, x in latin.items() if x.isalpha() and x in known}


def _casefold(symbol: str) -> str:
    return unicodedata.normalize("NFC", symbol).casefold()


def _letter_sources(
    old: Vocabulary, new: Vocabulary, shared: Mapping[int, int]
) -> tuple[dict[int, int], dict[int, _Source]]:
    """Returns the rows that stay as they are, and where the others start, if `old` has letters."""
    rows = dict(shared)
    if new.tokenizer and old.bar is not None and _SPACE in new.ids:
        rows.setdefault(new.ids[_SPACE], old.bar)
    letters = {new.symbols[index]: row for index, row in (nearest_rows(old, new) | rows).items()}
    made = {}
    for index, symbol in enumerate(new.symbols):
        parts = list(symbol) if new.tokenizer and not TAG.fullmatch(symbol) else [symbol]
        if index not in rows and (spelling := [letters[x] for x in parts if x in letters]):
            made[index] = _Source(spelling, _NEW)
    return rows, made


def _piece_sources(
    old: Vocabulary, new: Vocabulary, shared: Mapping[int, int]
) -> tuple[dict[int, int], dict[int, _Source]]:
    """Returns the rows that stay as they are, and where the others start, if `old` has pieces."""
    rows = {
        index: row
        for index, row in shared.items()
        if new.symbols[index] in (old.symbols[row], *FAIRSEQ_SPECIALS)
    }
    keeps_all = len(set(rows.values())) == len(set(old.symbols))
    others = {index: symbol for index, symbol in enumerate(new.symbols) if index not in rows}
    spellings = spell_pieces(old, [symbol.replace("|", _SPACE) for symbol in others.values()])
    # No row may come from the seed, as all of Parakeet's logits lie far above 0.
    spoken, made = list(filter(old.is_spoken, range(len(old)))), {}
    for (index, symbol), spelling in zip(others.items(), spellings, strict=True):
        if symbol in FAIRSEQ_SPECIALS:
            made[index] = _Source([old.blank], _IMPOSSIBLE)
        else:
            is_twin = len(spelling) == 1 and spelling[0] in rows.values()
            made[index] = _Source(spelling or spoken, _ADDED if keeps_all else _NEW * is_twin)
    return rows, made


def _describe(
    old: Vocabulary, new: Vocabulary, rows: Mapping[int, int], made: Mapping[int, _Source]
) -> str:
    text = f"{len(rows):,} of {len(new):,} outputs keep the checkpoint's weights."
    if unused := len(old) - len(set(rows.values())):
        text += f" Its other {unused:,} are dropped."
    near = [new.symbols[x] for x, source in made.items() if source.handicap < _IMPOSSIBLE]
    fresh = [x for index, x in enumerate(new.symbols) if index not in rows and index not in made]
    units = "pieces" if old.tokenizer else "letters"
    nearest = f"{units} that spell them" if old.tokenizer or new.tokenizer else "nearest letter"
    for symbols, start in ((near, nearest), (fresh, "seed")):
        if symbols:
            more = f" and {rest} more" if (rest := len(symbols) - _MAX_SYMBOLS) > 0 else ""
            text += f" These start from the {start}: {' '.join(symbols[:_MAX_SYMBOLS])}{more}"
    return text
