"""Scores words with a back-off n-gram model, from compiled code or from Python."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from w2v_plugin.search.compiled import compiled
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS

START, SLOTS, WIDTH = range(3)
SIGN = np.uint32(1 << 31)


class NgramTables(NamedTuple):
    """A model as compiled code takes it. Both arrays are contiguous and read-only."""

    cells: np.ndarray  # uint32
    layout: np.ndarray  # int64, with a row for each order


@compiled
def longer_key(key: np.uint64, word: int) -> np.uint64:
    """Returns the key of an n-gram with one more word before it."""
    mixed = np.uint64(word + 1) * np.uint64(17894857484156487943)
    return key * np.uint64(8978948897894561157) ^ mixed


@compiled
def find_slot(cells: np.ndarray, start: int, slots: int, width: int, key: np.uint64) -> int:
    """Returns the cell after the key. If it is missing, returns minus that of its free slot."""
    at, stop = start + np.int64(key % np.uint64(slots)) * width, start + slots * width
    while True:
        held = np.uint64(cells[at]) | np.uint64(cells[at + 1]) << np.uint64(32)
        if held == 0:
            return -(at + 2)
        if held == key:
            return at + 2
        at = at + width if at + width < stop else start


@compiled
def ngram_score(tables: NgramTables, history: np.ndarray, word: int) -> tuple[float, int, int]:
    """Scores a word after a history: int32, the newest word first, and shorter than the order.

    Returns the log10 probability, the length of the n-gram that gave it, and how many of
    (word, *history) can bear on later words.
    """
    cells, layout = tables
    at = layout[0, START] + word * layout[0, WIDTH]
    key, length, kept = np.uint64(word), 1, int(cells[at + 1] != SIGN)
    while length <= len(history) and cells[at] < SIGN:
        key = longer_key(key, history[length - 1])
        found = find_slot(
            cells, layout[length, START], layout[length, SLOTS], layout[length, WIDTH], key
        )
        if found < 0:
            break
        at, length = found, length + 1
        if length < len(layout) and cells[at + 1] != SIGN:
            kept = length
    score = np.uint32(cells[at] | SIGN).view(np.float32)
    for n in range(len(history)):
        key = longer_key(key, history[n]) if n else np.uint64(history[0])
        if n + 1 >= length:
            at = layout[0, START] + history[0] * layout[0, WIDTH]
            if n:
                at = find_slot(cells, layout[n, START], layout[n, SLOTS], layout[n, WIDTH], key)
            if at < 0:
                break
            score += np.uint32(cells[at + 1]).view(np.float32)
    return np.float64(score), length, kept


class Ngrams:
    """A loaded language model and its words."""

    def __init__(self, cells: np.ndarray, layout: np.ndarray, ids: dict[str, int]) -> None:
        cells.flags.writeable = layout.flags.writeable = False
        self.tables = NgramTables(cells, layout)
        self.order = len(layout)
        self.ids = ids  # with the marks; <unk> is 0
        self.words = [word for word in ids if word not in FAIRSEQ_SPECIALS]
        self.start = (ids["<s>"],)  # the history at the start of a sentence
        start, slots, width = layout[0, : WIDTH + 1]
        # Each number's log10 probability with no history.
        self.unigrams = -np.abs(
            cells[start:][: slots * width : width].view(np.float32), dtype=float
        )

    def score(self, history: tuple[int, ...], word: int) -> tuple[float, int, tuple[int, ...]]:
        """Returns the log10 probability, the length of its n-gram, and the next history."""
        score, length, kept = ngram_score(self.tables, np.array(history, np.int32), word)
        return score, length, (word, *history)[:kept]
