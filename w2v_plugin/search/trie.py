"""A trie in flat arrays, which numpy builds and compiled code walks.

Nodes are numbered level by level from the root, 0. A node's children are thus neighbours, in the
order of their labels.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from w2v_plugin.search.compiled import compiled

ROOT = 0
NO_NODE = -1

_LABEL_BITS = 32


class Arcs(NamedTuple):
    """What is needed to walk a trie."""

    first: np.ndarray  # each node's first child, and then the number of nodes
    labels: np.ndarray  # of the arc into each node


class Trie:
    """Holds sequences of whole numbers, which are given end to end with their lengths."""

    def __init__(self, labels: np.ndarray, lengths: Sequence[int]) -> None:
        left = np.array(lengths, np.int64)
        places, going = left.cumsum() - left, np.flatnonzero(left)
        self.ends = np.zeros(len(left), np.int64)  # each sequence's last node
        keys, bounds = [np.zeros(1, np.int64)], [1]
        while len(going):
            arcs = self.ends[going] << _LABEL_BITS | labels[places[going] + len(keys) - 1]
            level, nodes = np.unique(arcs, return_inverse=True)
            self.ends[going] = bounds[-1] + nodes
            going = going[left[going] > len(keys)]
            keys.append(level)
            bounds.append(bounds[-1] + len(level))
        self.levels = [slice(*pair) for pair in pairwise(bounds)]  # below the root
        self.parents, own = np.divmod(np.concatenate(keys), 1 << _LABEL_BITS)
        first = 1 + np.searchsorted(self.parents[1:], np.arange(len(own) + 1))
        self.arcs = Arcs(first.astype(np.int32), own.astype(np.int32))

    @classmethod
    def of_texts(cls, texts: Sequence[str]) -> Trie:
        return cls(code_points("".join(texts)), list(map(len, texts)))

    def __len__(self) -> int:
        return len(self.parents)

    def gathered(self, values: np.ndarray, combine: np.ufunc, nothing: float) -> np.ndarray:
        """Combines, for each node, the values of the sequences that pass it or end there."""
        result = np.full(len(self), nothing)
        combine.at(result, self.ends, values)
        for level in reversed(self.levels):
            combine.at(result, self.parents[level], result[level].copy())
        return result


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4").astype(np.int32)


@compiled
def child(arcs: Arcs, node: int, label: int) -> int:
    """Returns the node that a label leads to, or `NO_NODE`."""
    low, high = arcs.first[node], arcs.first[node + 1]
    while low < high:
        middle = (low + high) >> 1
        if arcs.labels[middle] == label:
            return middle
        if arcs.labels[middle] < label:
            low = middle + 1
        else:
            high = middle
    return NO_NODE
