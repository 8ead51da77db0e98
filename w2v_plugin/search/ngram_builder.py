"""Puts n-grams into the hash tables that `ngrams.py` describes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from w2v_plugin.search.compiled import compiled
from w2v_plugin.search.ngrams import SIGN, SLOTS, START, WIDTH, find_slot, longer_key


class TableBuilder:
    """Takes n-grams from the shortest to the longest, with room for `counts` of each length."""

    def __init__(self, unigrams: np.ndarray, counts: Sequence[int]) -> None:
        widths = np.array([2, *[4] * (len(counts) - 1), 3])
        slots = np.array([len(unigrams), *(2 * count + 2 for count in counts)])
        stops = np.cumsum(widths * slots)
        self.layout = np.stack([stops - widths * slots, slots, widths], 1)
        self.cells = np.zeros(stops[-1], np.uint32)
        self.cells[: stops[0]] = _signed(unigrams).ravel()

    def add(self, grams: np.ndarray, weights: np.ndarray) -> None:
        _add(self.cells, self.layout, grams, _signed(weights))


def _signed(weights: np.ndarray) -> np.ndarray:
    cells = weights.astype(np.float32).view(np.uint32)
    cells[:, 0] |= SIGN
    cells[cells[:, 1] == 0, 1] = SIGN
    return cells


@compiled
def _add(cells: np.ndarray, layout: np.ndarray, grams: np.ndarray, weights: np.ndarray) -> None:
    size = grams.shape[1]
    places = np.empty(size, np.int64)
    keys = np.empty(size, np.uint64)
    for row in range(len(grams)):
        for n in range(size):
            keys[n], places[n] = grams[row, n], 2 * grams[row, n]
        for level in range(1, size):
            for n in range(size - level):
                keys[n] = key = longer_key(keys[n], grams[row, n + level])
                at = find_slot(
                    cells, layout[level, START], layout[level, SLOTS], layout[level, WIDTH], key
                )
                if at < 0:
                    at, suffix, context = -at, places[n], places[n + 1]
                    cells[at - 2], cells[at - 1] = key, key >> np.uint64(32)
                    if level == size - 1:
                        cells[at] = weights[row, 0]
                        if level < len(layout) - 1:
                            cells[at + 1] = weights[row, 1]
                    else:
                        score = np.uint32(cells[suffix] | SIGN).view(np.float32)
                        score += np.uint32(cells[context + 1]).view(np.float32)
                        cells[at], cells[at + 1] = np.float32(score).view(np.uint32) | SIGN, SIGN
                    cells[suffix] &= ~SIGN
                    if cells[context + 1] == SIGN:
                        cells[context + 1] = 0
                places[n] = at
