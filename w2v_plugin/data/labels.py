"""A label file: for each clip, a line of symbols with spaces between them.

Scanning keeps two numbers a line. It works on codes: a symbol of one character has its code
point, and longer ones are numbered from the end of Unicode.
"""

from __future__ import annotations

import zlib
from collections import Counter
from pathlib import Path

import numpy as np

from w2v_plugin.data.limits import MAX_SYMBOLS
from w2v_plugin.data.textfile import LineFile, tidy
from w2v_plugin.data.vocabulary import UNKNOWN, Vocabulary
from w2v_plugin.errors import InputError

_NEWLINE = ord("\n")
_LONG = 0x110000
_END = "\0"  # stands for a newline while splitting; `LineFile` refuses files that hold it


class Labels:
    def __init__(self, path: Path, vocabulary: Vocabulary | None) -> None:
        self.path = path
        self.frequencies: Counter[str] = Counter()
        self.first_lines: dict[str, int] = {}
        self.checksum = 0
        self._file = LineFile(path)
        self._ids = None
        if vocabulary is not None:
            self._ids = {tidy(symbol): index for index, symbol in enumerate(vocabulary.symbols)}
        codes = _Codes()
        counts, repeats = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
        lines = newlines = 0
        for chunk in self._file.scan():
            stream, found, unspaced = _read_letters(chunk) or codes.read(chunk)
            # Newlines count only once text follows, so that blank lines at the end do not.
            if body := unspaced.rstrip(b"\n"):
                self.checksum = zlib.crc32(body, zlib.crc32(b"\n" * newlines, self.checksum))
                newlines = 0
            newlines += len(unspaced) - len(body)
            ends = np.flatnonzero(stream == _NEWLINE)
            symbols = {code: codes.symbol(code) for code in found}
            self._note_first_lines(symbols, stream, ends, lines)
            self.frequencies.update({symbols[code]: count for code, count in found.items()})
            if self._ids is not None:
                self._check_alphabet_size(lines + len(ends))
                # Two different unknown symbols in a row are a repeat of <unk>.
                unknown = [code for code, symbol in symbols.items() if symbol not in self._ids]
                if unknown:
                    stream = np.where(np.isin(stream, unknown), np.int32(codes[UNKNOWN]), stream)
            counts.append((np.diff(ends, prepend=-1) - 1).astype(np.int32))
            repeats.append(_count_repeats(stream, ends))
            lines += len(ends)
        self.counts = np.concatenate(counts)
        self.repeats = np.concatenate(repeats)

    def symbols(self, row: int) -> list[str]:
        return tidy(self._file.lines(row, row + 1)[0]).split()

    def ids(self, row: int) -> np.ndarray:
        if self._ids is None:
            raise ValueError("labels have no ids, as the split was loaded without a vocabulary")
        ids = self._ids
        return np.array([ids[s if s in ids else UNKNOWN] for s in self.symbols(row)], np.int64)

    def _note_first_lines(
        self, symbols: dict[int, str], stream: np.ndarray, ends: np.ndarray, lines_before: int
    ) -> None:
        new = [code for code, symbol in symbols.items() if symbol not in self.first_lines]
        if new:
            places = np.flatnonzero(np.isin(stream, new))
            codes, firsts = np.unique(stream[places], return_index=True)
            lines = np.searchsorted(ends, places[firsts]) + lines_before + 1
            for code, line in zip(codes.tolist(), lines.tolist(), strict=True):
                self.first_lines[symbols[code]] = line

    def _check_alphabet_size(self, line: int) -> None:
        if len(self.frequencies) > MAX_SYMBOLS:
            raise InputError(
                f"{self.path}:{line}: over the limit of {MAX_SYMBOLS:,} different symbols by this "
                "line, so the text is probably not spaced. Write 'H I | Y O U |' for 'HI YOU'."
            )


# The codes with a newline after each line, how often each occurs, and the text without spaces.
_Chunk = tuple[np.ndarray, dict[int, int], bytes]


def _read_letters(chunk: bytes) -> _Chunk | None:
    """What `_Codes.read` gives, ten times faster; None unless each symbol is one character."""
    if chunk.isascii():
        spaced = np.frombuffer(chunk, np.uint8)
    else:
        text = tidy(chunk.decode())
        chunk, spaced = text.encode(), np.frombuffer(text.encode("utf-32-le"), "<i4")
    solid = spaced > ord(" ")
    if (solid[1:] & solid[:-1]).any():
        return None
    unspaced = chunk.translate(None, b" \t\r")
    if spaced.itemsize == 1:
        stream = np.frombuffer(unspaced, np.uint8)
    else:
        stream = np.frombuffer(unspaced.decode().encode("utf-32-le"), "<i4")
    tally = np.bincount(stream)
    tally[_NEWLINE] = 0
    present = np.flatnonzero(tally).tolist()
    if any(code < ord(" ") or chr(code).isspace() for code in present):
        return None
    return stream, dict(zip(present, tally[present].tolist(), strict=True)), unspaced


class _Codes(dict[str, int]):
    """Gives each symbol its code on first sight."""

    def __init__(self) -> None:
        super().__init__({_END: _NEWLINE})
        self._long: list[str] = []

    def __missing__(self, symbol: str) -> int:
        if len(symbol) == 1:
            self[symbol] = ord(symbol)
        else:
            self[symbol] = _LONG + len(self._long)
            self._long.append(symbol)
        return self[symbol]

    def symbol(self, code: int) -> str:
        return chr(code) if code < _LONG else self._long[code - _LONG]

    def read(self, chunk: bytes) -> _Chunk:
        symbols = tidy(chunk.decode()).replace("\n", f" {_END} ").split()
        stream = np.fromiter(map(self.__getitem__, symbols), np.int32, len(symbols))
        present, tally = np.unique(stream, return_counts=True)
        found = dict(zip(present.tolist(), tally.tolist(), strict=True))
        del found[_NEWLINE]
        return stream, found, "".join(symbols).replace(_END, "\n").encode()


def _count_repeats(stream: np.ndarray, ends: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(stream[1:] == stream[:-1])
    places = places[stream[places] != _NEWLINE]
    return np.diff(np.searchsorted(places, ends), prepend=0).astype(np.int32)
