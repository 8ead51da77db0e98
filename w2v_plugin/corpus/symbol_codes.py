"""Turns runs of label lines into numbers, without a Python object for each label.

A corpus has hundreds of millions of labels but few different symbols. So each label's bytes are
looked up in a hash table with numpy, and only those that the table lacks go through Python.
"""

from __future__ import annotations

import numpy as np

from w2v_plugin.corpus.textfile import tidy

NEWLINE = ord("\n")

_SPACE = ord(" ")
_ASCII = 128
_TABLE_BITS = 18
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)  # large and odd


class SymbolCodes:
    """Numbers symbols as they appear. An ASCII character, the newline too, is its own code."""

    def __init__(self) -> None:
        self.symbols = [chr(code) for code in range(_ASCII)]
        self._codes = {bytes([code]): code for code in (NEWLINE, *range(_SPACE + 1, _ASCII))}
        # A slot holds a symbol's first and second 8 bytes. No symbol has a zero byte.
        self._heads, self._tails = np.zeros((2, 1 << _TABLE_BITS), np.uint64)
        self._slot_codes = np.zeros(1 << _TABLE_BITS, np.int32)

    def encode(self, chunk: bytes) -> tuple[np.ndarray, bytes]:
        """The codes of the labels and newlines, and their bytes without the spaces."""
        unspaced = chunk.translate(None, b" \t\r")
        letters = np.frombuffer(unspaced, np.uint8)
        solid = np.frombuffer(chunk, np.uint8) > _SPACE
        if (
            chunk.isascii()
            and not (solid[1:] & solid[:-1]).any()
            and np.count_nonzero(letters < _SPACE) == np.count_nonzero(letters == NEWLINE)
        ):
            return letters, unspaced
        codes = self._look_up(chunk.replace(b"\r", b" "))
        if codes is None:
            lines = tidy(chunk.decode()).split("\n")
            chunk = "\n".join(" ".join(line.split()) for line in lines).encode()
            codes, unspaced = self._look_up(chunk), chunk.replace(b" ", b"")
        assert codes is not None
        return codes, unspaced

    def _look_up(self, chunk: bytes) -> np.ndarray | None:
        """None if the text has other white space than spaces, or accents to compose."""
        text = chunk.replace(b"\n", b" \n ") + bytes(16)
        stops = np.flatnonzero(np.frombuffer(text, np.uint8) == _SPACE)
        sizes = np.diff(stops, prepend=-1) - 1
        if not sizes.all():
            stops, sizes = stops[sizes > 0], sizes[sizes > 0]
        starts = stops - sizes
        words = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))  # the 8 bytes from each place
        heads = words[starts] & _MASKS.take(sizes, mode="clip")
        tails = np.zeros_like(heads)
        long = np.flatnonzero(sizes > 8)
        tails[long] = words[starts[long] + 8] & _MASKS.take(sizes[long] - 8, mode="clip")
        mixed = (heads + tails * _MULTIPLIERS[1]) * _MULTIPLIERS[0]
        slots = (mixed >> np.uint64(64 - _TABLE_BITS)).view(np.int64)
        codes = self._slot_codes.take(slots)
        absent = (self._heads.take(slots) != heads) | (self._tails.take(slots) != tails)
        misses = np.flatnonzero(absent | (sizes > 16))
        spans = zip(starts[misses].tolist(), stops[misses].tolist(), strict=True)
        labels = [text[start:stop] for start, stop in spans]
        for label in dict.fromkeys(labels):
            if label not in self._codes and not self._add(label):
                return None
        codes[misses] = [self._codes[label] for label in labels]
        misses = misses[sizes[misses] <= 16]
        taken, firsts = np.unique(slots[misses], return_index=True)
        chosen = misses[firsts]
        self._heads[taken], self._tails[taken] = heads[chosen], tails[chosen]
        self._slot_codes[taken] = codes[chosen]
        return codes

    def _add(self, label: bytes) -> bool:
        symbol = label.decode()
        if tidy(symbol).split() != [symbol]:
            return False
        self._codes[label] = len(self.symbols)
        self.symbols.append(symbol)
        return True
