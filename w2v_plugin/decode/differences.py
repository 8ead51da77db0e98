"""Marks where a hypothesis differs from its reference: the words, and the letters within them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import regex
from rapidfuzz.distance import Levenshtein

_CLUSTER = regex.compile(r"\X")  # one letter with its marks, which must be drawn together


class WordRun(NamedTuple):
    """Neighbouring words that are all right or all wrong, with the spaces between them."""

    wrong: bool
    pieces: list[tuple[str, bool]]  # the text, and whether it is what the other side lacks


def mark_differences(reference: str, hypothesis: str) -> tuple[list[WordRun], list[WordRun]]:
    """Returns both texts as runs, between which a space belongs.

    The letters of a run of wrong words are compared as a whole, so that a word that was split or
    joined has only its space marked.
    """
    texts = reference.split(), hypothesis.split()
    runs: tuple[list[WordRun], list[WordRun]] = [], []
    for wrong, blocks in groupby(Levenshtein.opcodes(*texts), lambda block: block.tag != "equal"):
        edits = list(blocks)
        ours = _CLUSTER.findall(" ".join(texts[0][edits[0].src_start : edits[-1].src_end]))
        theirs = _CLUSTER.findall(" ".join(texts[1][edits[0].dest_start : edits[-1].dest_end]))
        forward = Levenshtein.opcodes(ours, theirs)
        for side, letters, steps in zip(
            runs, (ours, theirs), (forward, forward.inverse()), strict=True
        ):
            if letters:
                spans = [(x.src_start, x.src_end, x.tag != "equal") for x in steps]
                side.append(WordRun(wrong, _pieces(letters, spans)))
    return runs


def _pieces(
    letters: Sequence[str], spans: Sequence[tuple[int, int, bool]]
) -> list[tuple[str, bool]]:
    return [("".join(letters[start:end]), differs) for start, end, differs in spans if start < end]
