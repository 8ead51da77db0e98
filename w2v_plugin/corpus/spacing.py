"""Reads from an alphabet how its symbols make words: fairseq's `post_process`."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import regex

from w2v_plugin.corpus.textfile import tidy
from w2v_plugin.corpus.vocabulary import SPACED, UNKNOWN, WORD_BOUNDARIES, Vocabulary

WORDS = "wrd"  # the kind of label file that holds plain text
PHONE_KINDS = ("phn", "phone", "phones", "phonemes", "ipa")
_SPACED_KINDS = (WORDS, *PHONE_KINDS)
_BAR, _PIECE = WORD_BOUNDARIES["letter"], WORD_BOUNDARIES["sentencepiece"]
TAG = regex.compile(r"<.+>|\[.+\]")  # such as <unk> or [noise]
_ONE_LETTER = regex.compile(r"\X")
UNSPACED_SCRIPT = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Yi}]"
)


def choose_post_process(
    symbols: Iterable[str], stated: str | None = None, kind: str | None = None, meant: bool = False
) -> str:
    """`kind` is the label files' suffix, which alone tells phones of one letter from letters.

    `letter` is fairseq's default, so files state it for any alphabet. It is taken at its word only
    where there is a bar to part the words, and for phones only if it is known to be `meant`.
    """
    own = [symbol for symbol in symbols if not TAG.fullmatch(symbol)]
    if stated and (stated != "letter" or (_BAR in own and (meant or kind not in PHONE_KINDS))):
        return stated
    if kind in _SPACED_KINDS:
        return "none"
    if marked := _by_marks(own):
        return marked
    unspaced = sum(bool(UNSPACED_SCRIPT.match(symbol)) for symbol in own)
    return "letter" if 2 * unspaced > len(own) or all(map(_ONE_LETTER.fullmatch, own)) else "none"


def post_process_of_labels(symbols: Collection[str], kind: str, model: Vocabulary) -> str:
    """For references, which need not be in the model's units."""
    if kind == WORDS:
        return "none"
    if set(symbols) - {UNKNOWN} <= set(map(tidy, model.symbols)):
        return model.post_process
    marks = symbols if kind == "ltr" else set(symbols) - set(model.symbols)  # phones have bars too
    if model.post_process in SPACED and not _by_marks(marks):
        return model.post_process
    return choose_post_process(symbols, kind=kind)


def are_phones(vocabulary: Vocabulary, kind: str) -> bool:
    """Symbols that stand apart are phones, unless the labels are words."""
    return vocabulary.post_process in SPACED and kind != WORDS


def _by_marks(symbols: Collection[str]) -> str | None:
    # Among pieces, a bar is punctuation.
    if sum(_PIECE in symbol for symbol in symbols) > (_BAR in symbols):
        return "sentencepiece"
    for name, mark in (("subword_nmt", "@@"), ("_EOW", "_EOW")):
        if any(symbol.endswith(mark) and symbol != "@@" for symbol in symbols):
            return name
    if _BAR in symbols:
        return "letter"
    return "wordpiece" if sum(symbol.startswith("_") for symbol in symbols) > 1 else None
