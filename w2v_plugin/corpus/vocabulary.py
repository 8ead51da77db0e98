"""A model's output symbols, and how a sequence of them becomes text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from w2v_plugin.corpus.spelling import Speller
from w2v_plugin.errors import InputError

FAIRSEQ_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
UNKNOWN = "<unk>"
_UNSPOKEN = frozenset(FAIRSEQ_SPECIALS) - {UNKNOWN}

# fairseq's names for `criterion.post_process`, by the mark that they put between or inside words.
WORD_BOUNDARIES = {"letter": "|", "wordpiece": "_", "sentencepiece": "\u2581", "_EOW": "_EOW"}
CONTINUATIONS = {"subword_nmt": "@@", "@@ ": "@@", "@@": "@@"}
SPACED = ("silence", "none")  # each symbol stands apart: phones, or whole words
POST_PROCESSES = (*WORD_BOUNDARIES, *CONTINUATIONS, *SPACED)


def written(symbol: str, post_process: str) -> str:
    """A symbol's share of the text, with a space wherever it ends a word."""
    if post_process in WORD_BOUNDARIES:
        return symbol.replace(WORD_BOUNDARIES[post_process], " ")
    if post_process in CONTINUATIONS:
        return (symbol + " ").replace(CONTINUATIONS[post_process] + " ", "")
    return (symbol.replace("<SIL>", "") if post_process == "silence" else symbol) + " "


def join_symbols(symbols: Iterable[str], post_process: str) -> str:
    """The text that the symbols spell, with single spaces between words."""
    return " ".join("".join(written(symbol, post_process) for symbol in symbols).split())


@dataclass(frozen=True)
class Vocabulary:
    """Symbols in the order of the output layer's rows."""

    symbols: tuple[str, ...]
    blank: int = 0
    post_process: str = "letter"

    def __post_init__(self) -> None:
        if self.post_process not in POST_PROCESSES:
            raise InputError(
                f"post_process {self.post_process!r} is unknown. "
                f"Choose one of: {', '.join(POST_PROCESSES)}."
            )

    def __len__(self) -> int:
        return len(self.symbols)

    @cached_property
    def respell(self) -> Speller:
        """Puts a text in the alphabet's own characters."""
        return Speller(self.symbols)

    @cached_property
    def ids(self) -> dict[str, int]:
        """Of a symbol that is there twice, labels mean the later."""
        return {symbol: index for index, symbol in enumerate(self.symbols)}

    @property
    def bar(self) -> int | None:
        """The symbol that stands alone between words, if there is one."""
        mark = WORD_BOUNDARIES["letter"]
        return self.symbols.index(mark) if mark in self.symbols else None

    def scored(self, text: str) -> str:
        """A text as it is compared and counted. Between phones, a bar only marks a word's end."""
        if self.post_process in SPACED:
            text = " ".join(word for word in text.split() if word != WORD_BOUNDARIES["letter"])
        return self.respell(text)

    def is_spoken(self, index: int) -> bool:
        """False for the blank, the padding and the sentence marks, which no text shows."""
        return index != self.blank and self.symbols[index] not in _UNSPOKEN

    def text(self, indices: Iterable[int]) -> str:
        """The text of a label sequence whose CTC repeats are already merged."""
        spoken = (self.symbols[index] for index in indices if self.is_spoken(index))
        return join_symbols(spoken, self.post_process)
