"""Scores words with a back-off n-gram model, from compiled code or from Python.

A model is held in either of KenLM's two structures (Heafield, 2011), so that its binary files are
used as they are. Both find an n-gram from its newest word backwards.

- Hash tables, one for each order. A slot holds a key in two cells, a log10 probability and a
  back-off. Single words have no key, and stand in the order of their numbers. The probability's
  sign bit is cleared if a longer n-gram ends in this one.
- A trie, of bit-packed records. A record holds its oldest word, its two scores and a pointer to its
  first child in the next order. Children are sorted by word.

In both, a back-off of -0.0 says that the n-gram has no bearing on later words.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from w2v_plugin.search.compiled import compiled
from w2v_plugin.search.ngram_marks import NEVER
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS

# The columns of a layout. Hash tables have only the first three, and count in cells, not in bits.
START, SLOTS, WIDTH = range(3)
# Each field of a trie's record has three: its first bit, its number of bits, and its table's first
# cell, or 0. A score's table has the quantised values. A pointer's gives its high bits: it lists
# the first record with each value of them.
WORD, PROB, BACKOFF, POINTER = range(3, 15, 3)
POINTER_TABLE_SIZE, TRIE_COLUMNS = 15, 16

SIGN = np.uint32(1 << 31)
SCORE_LIMIT = 1000.0  # a binary may hold minus infinity, which a search cannot weigh


class NgramTables(NamedTuple):
    """A model as compiled code takes it. Both arrays are contiguous and read-only."""

    cells: np.ndarray  # uint32
    layout: np.ndarray  # int64, with a row for each order


@compiled
def longer_key(key: np.uint64, word: int) -> np.uint64:
    """Returns the key of an n-gram with one more word before it. A word's key is its number."""
    mixed = np.uint64(word + 1) * np.uint64(17894857484156487943)
    return key * np.uint64(8978948897894561157) ^ mixed


@compiled
def find_slot(cells: np.ndarray, layout: np.ndarray, level: int, key: np.uint64) -> int:
    """Returns the cell of an n-gram's probability, or minus the one that it would have.

    The table must have a free slot.
    """
    start, slots, width = layout[level, START], layout[level, SLOTS], layout[level, WIDTH]
    if level == 0:
        return start + np.int64(key) * width
    at = start + np.int64(key % np.uint64(slots)) * width
    while True:
        held = np.uint64(cells[at]) | np.uint64(cells[at + 1]) << np.uint64(32)
        if held == key or held == 0:
            return at + 2 if held else -(at + 2)
        at = at + width if at + width < start + slots * width else start


@compiled
def trie_field(cells: np.ndarray, layout: np.ndarray, level: int, record: int, field: int) -> int:
    """Returns a record's word, its pointer, or the bits of one of its float32 scores."""
    bit = layout[level, START] + record * layout[level, WIDTH] + layout[level, field]
    bits, table = layout[level, field + 1], layout[level, field + 2]
    both = np.int64(cells[bit >> 5]) | np.int64(cells[(bit >> 5) + 1]) << 32
    value = both >> (bit & 31) & (1 << bits) - 1
    if table == 0:
        return value
    if field != POINTER:
        return np.int64(cells[table + value])  # type: ignore[return-value]
    low, high = 0, layout[level, POINTER_TABLE_SIZE]
    while high - low > 1:
        middle = (low + high) >> 1
        first = np.int64(cells[table + 2 * middle]) | np.int64(cells[table + 2 * middle + 1]) << 32
        low, high = (middle, high) if first <= record else (low, middle)
    return low << bits | value


@compiled
def ngram_score(tables: NgramTables, history: np.ndarray, word: int) -> tuple[float, int, int]:
    """Scores a word after a history: int32, the newest word first, and shorter than the order.

    Returns the log10 probability, the length of the n-gram that gave it, and how many of
    (word, *history) can bear on later words.
    """
    cells, layout = tables
    score, length, kept = np.float32(0), 0, 0
    # The first walk finds the longest n-gram that ends in the word. The second goes along the
    # history alone, and adds the back-offs of the contexts that were too long.
    for walk in range(2):
        size = len(history) + 1 - walk
        if length > size:
            break
        key, record = np.uint64(0), np.int64(0)
        for level in range(size):
            older = np.int64(history[level + walk - 1] if level + walk else word)
            if layout.shape[1] == TRIE_COLUMNS:
                record = _find_child(cells, layout, level, record, older) if level else older
                if record < 0:
                    break
                prob = np.uint32(trie_field(cells, layout, level, record, np.int64(PROB)))
                backoff = np.uint32(trie_field(cells, layout, level, record, np.int64(BACKOFF)))
                last = False
            else:
                key = longer_key(key, older) if level else np.uint64(older)
                at = find_slot(cells, layout, level, key)
                if at < 0:
                    break
                prob, last = cells[at], cells[at] >= SIGN
                backoff = cells[at + 1] if level + 1 < len(layout) else SIGN
            if walk == 0:
                score, length = np.uint32(prob | SIGN).view(np.float32), level + 1
                if backoff != SIGN and length < len(layout):
                    kept = length
            elif level + 1 >= length:
                score += np.uint32(backoff).view(np.float32)
            if last:
                break
    return (np.float64(score) if abs(score) < SCORE_LIMIT else NEVER), length, kept


@compiled
def _find_child(cells: np.ndarray, layout: np.ndarray, level: int, parent: int, word: int) -> int:
    """Returns the record of the parent's child with this word, or -1, whatever the cells hold."""
    low = trie_field(cells, layout, level - 1, parent, np.int64(POINTER))
    high = trie_field(cells, layout, level - 1, parent + 1, np.int64(POINTER))
    while low < high <= layout[level, SLOTS]:
        middle = (low + high) >> 1
        held = trie_field(cells, layout, level, middle, np.int64(WORD))
        if held == word:
            return middle
        low, high = (middle + 1, high) if held < word else (low, middle)
    return -1


class Ngrams:
    """A loaded language model and its words."""

    def __init__(self, cells: np.ndarray, layout: np.ndarray, ids: dict[str, int]) -> None:
        cells.flags.writeable = layout.flags.writeable = False
        self.tables = NgramTables(cells, layout)
        self.order = len(layout)
        self.ids = ids  # with the marks; <unk> is 0
        self.words = [word for word in ids if word not in FAIRSEQ_SPECIALS]
        self.start: tuple[int, ...] = (ids["<s>"],)  # the history at the start of a sentence
        logs = -np.abs(unigram_cells(cells, layout)[:, 0].view(np.float32), dtype=float)
        self.unigrams = np.where(logs > -SCORE_LIMIT, logs, NEVER)  # by number, with no history

    def score(self, history: tuple[int, ...], word: int) -> tuple[float, int, tuple[int, ...]]:
        """Returns the log10 probability, the length of its n-gram, and the next history."""
        recent = np.array(history[: self.order - 1], np.int32)
        score, length, kept = ngram_score(self.tables, recent, word)
        return score, length, (word, *history)[:kept]


def unigram_cells(cells: np.ndarray, layout: np.ndarray) -> np.ndarray:
    """Returns a row for each word: its probability, its back-off and, in a trie, its pointer."""
    unit = 32 if layout.shape[1] == TRIE_COLUMNS else 1
    start, words, width = layout[0, START] // unit, layout[0, SLOTS], layout[0, WIDTH] // unit
    return cells[start : start + words * width].reshape(words, width)
