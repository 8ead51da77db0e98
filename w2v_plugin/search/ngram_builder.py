"""Puts n-grams into the hash tables that `ngrams.py` describes.

Scoring stops at the first n-gram that it does not find. So it needs each one's suffix and context,
which SRILM's pruning may have dropped. They are put back, with the scores that backing off gives.
"""

from __future__ import annotations

import numpy as np

from w2v_plugin.search.compiled import compiled
from w2v_plugin.search.ngrams import SIGN, SLOTS, START, find_slot, longer_key

_WIDTH = 4
_ROOM = 1.5  # slots for each n-gram
_FULL = 0.8  # the share of its slots at which a table moves to a larger one
_BACKED_OFF = np.uint32(0xFFFFFFFF)  # in place of a probability


class TableBuilder:
    """Takes n-grams from the shortest to the longest.

    `scores` have a row for each n-gram: its log10 probability and its back-off, as float32.
    """

    def __init__(self, scores: np.ndarray) -> None:
        self._cells = _as_cells(scores).flatten()
        self._layout = np.array([[0, len(scores), 2]], np.int64)
        self._counts = [len(scores)]

    def add(self, grams: np.ndarray, scores: np.ndarray, expected: int) -> None:
        """Adds rows of word numbers, the newest first, of about `expected` of this length in all.

        Of an n-gram that is listed twice, the first entry counts.
        """
        while len(self._layout) < grams.shape[1]:
            self._counts.append(0)
            self._layout = np.vstack([self._layout, self._new_table(expected)])
        self._insert(grams, _as_cells(scores))

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the cells and the layout. A model of single words gets an empty second order."""
        if len(self._layout) == 1:
            self._cells[1::2] = SIGN
            self._layout = np.vstack([self._layout, self._new_table(0)])
        return self._cells, self._layout

    def _insert(self, grams: np.ndarray, scores: np.ndarray) -> None:
        level = grams.shape[1] - 1
        if (most := self._counts[level] + len(grams)) > _FULL * self._layout[level, SLOTS]:
            self._grow(level, most)
        waiting = np.zeros(len(grams), bool)
        self._counts[level] += _put(self._cells, self._layout, grams, scores, waiting)
        if waiting.any():
            grams, scores = grams[waiting], scores[waiting]
            shorter = np.concatenate([grams[:, :-1], grams[:, 1:]])
            self._insert(shorter, np.tile(np.array([_BACKED_OFF, SIGN]), (len(shorter), 1)))
            self._insert(grams, scores)

    def _new_table(self, count: int) -> tuple[int, int, int]:
        """Appends an empty table to the cells, in place, and returns its row of the layout."""
        start, slots = len(self._cells), int(_ROOM * count) + 2
        self._cells.resize(start + slots * _WIDTH, refcheck=False)
        return start, slots, _WIDTH

    def _table(self, level: int) -> np.ndarray:
        start, slots = self._layout[level, [START, SLOTS]]
        return self._cells[start : start + slots * _WIDTH].reshape(slots, _WIDTH)

    def _grow(self, level: int, count: int) -> None:
        held = self._table(level)[self._table(level)[:, :2].any(1)]
        self._layout[level] = self._new_table(2 * count)
        table = self._table(level)
        homes = (held.view(np.uint64)[:, 0] % np.uint64(len(table))).astype(np.int64)
        order, steps = np.argsort(homes), np.arange(len(held))
        # In this order, each goes to its home or just after the one before, and round the end.
        slots = np.maximum.accumulate(homes[order] - steps) + steps
        inside = slots < len(table)
        slots[~inside] = np.setdiff1d(steps, slots[inside])[: np.count_nonzero(~inside)]
        table[slots] = held[order]


def _as_cells(scores: np.ndarray) -> np.ndarray:
    """Marks each n-gram as part of no longer one, until `_put` finds that it is."""
    cells = scores.view(np.uint32).copy()
    cells[:, 0] |= SIGN
    cells[cells[:, 1] == 0, 1] = SIGN
    return cells


@compiled
def _put(
    cells: np.ndarray,
    layout: np.ndarray,
    grams: np.ndarray,
    scores: np.ndarray,
    waiting: np.ndarray,
) -> int:
    """Returns how many were new. Those without a suffix or a context are marked as waiting."""
    level, added = grams.shape[1] - 1, 0
    for row in range(len(grams)):
        suffix_key, context_key = np.uint64(grams[row, 0]), np.uint64(grams[row, 1])
        for n in range(1, level):
            suffix_key = longer_key(suffix_key, np.int64(grams[row, n]))
            context_key = longer_key(context_key, np.int64(grams[row, n + 1]))
        key = longer_key(suffix_key, np.int64(grams[row, level]))
        at = -find_slot(cells, layout, level, key)
        suffix = find_slot(cells, layout, level - 1, suffix_key)
        context = find_slot(cells, layout, level - 1, context_key)
        if suffix < 0 or context < 0:
            waiting[row] = True
        elif at > 0:
            cells[at - 2], cells[at - 1] = key, key >> np.uint64(32)
            cells[at], cells[at + 1] = scores[row, 0], scores[row, 1]
            if cells[at] == _BACKED_OFF:
                score = np.uint32(cells[suffix] | SIGN).view(np.float32)
                score += np.uint32(cells[context + 1]).view(np.float32)
                cells[at] = np.float32(score).view(np.uint32) if score < 0 else SIGN
            cells[suffix] &= ~SIGN
            if cells[context + 1] == SIGN:
                cells[context + 1] = 0
            added += 1
    return added
