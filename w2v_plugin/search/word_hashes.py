"""Finds words' numbers by their 64-bit hashes, which a KenLM binary holds in place of words."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from w2v_plugin.search.compiled import compiled


@compiled
def hash_spans(text: np.ndarray, starts: np.ndarray, stops: np.ndarray, out: np.ndarray) -> None:
    """Hashes stretches of bytes as KenLM does: with Appleby's MurmurHash64A and a seed of 0."""
    factor, shift = np.uint64(0xC6A4A7935BD1E995), np.uint64(47)
    for n in range(len(out)):
        state, block, bits = np.uint64(stops[n] - starts[n]) * factor, np.uint64(0), 0
        for at in range(starts[n], stops[n]):
            block |= np.uint64(text[at]) << np.uint64(bits)
            bits += 8
            if bits == 64:
                block *= factor
                state = (state ^ (block ^ block >> shift) * factor) * factor
                block, bits = np.uint64(0), 0
        if bits:
            state = (state ^ block) * factor
        state = (state ^ state >> shift) * factor
        out[n] = state ^ state >> shift


def hash_words(words: Sequence[bytes]) -> np.ndarray:
    edges, hashes = (
        np.cumsum([0, *map(len, words)], dtype=np.int64),
        np.empty(len(words), np.uint64),
    )
    hash_spans(np.frombuffer(b"".join(words), np.uint8), edges[:-1], edges[1:], hashes)
    return hashes


class WordIndex:
    """Maps hashes to numbers. Of equal hashes, the first counts."""

    def __init__(self, hashes: np.ndarray, numbers: np.ndarray) -> None:
        order = np.argsort(hashes, kind="stable")
        self._hashes = np.append(hashes[order], ~np.uint64(0))
        self._numbers = np.append(numbers[order], -1).astype(np.int32)
        # Hashes are spread evenly, so their top bits say where to look: quicker than bisecting.
        bits = len(hashes).bit_length() + 1
        self._shift = np.uint64(64 - bits)
        edges = np.arange(1 << bits, dtype=np.uint64) << self._shift
        self._firsts = np.searchsorted(self._hashes, edges).astype(np.int32)

    def numbers(self, hashes: np.ndarray) -> np.ndarray:
        """Returns each hash's number, or -1."""
        places = self._firsts.take((hashes >> self._shift).view(np.int64))
        behind = np.flatnonzero(self._hashes.take(places) < hashes)
        while len(behind):
            places[behind] += 1
            behind = behind[self._hashes.take(places[behind]) < hashes[behind]]
        return np.where(self._hashes.take(places) == hashes, self._numbers.take(places), -1)
