"""A label file: for each clip, a line of symbols with spaces between them."""

from __future__ import annotations

import zlib
from collections import Counter
from pathlib import Path

import numpy as np

from w2v_plugin.corpus.symbol_codes import NEWLINE, SymbolCodes
from w2v_plugin.corpus.textfile import LineFile, tidy
from w2v_plugin.corpus.vocabulary import UNKNOWN, Vocabulary
from w2v_plugin.errors import InputError
from w2v_plugin.limits import MAX_SYMBOLS


class Labels:
    """Holds two numbers a line. The symbols stay in the text, and are parsed when asked for."""

    def __init__(self, path: Path, vocabulary: Vocabulary | None) -> None:
        self.path = path
        self.first_lines: dict[str, int] = {}
        self.checksum = 0  # the same however the file is spaced or encoded
        self._file = LineFile(path)
        self._ids = None
        if vocabulary is not None:
            self._ids = {tidy(symbol): index for index, symbol in enumerate(vocabulary.symbols)}
        codes = SymbolCodes()
        totals, unknown = np.zeros(0, np.int64), np.zeros(0, bool)  # by code
        counts, repeats = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
        lines = newlines = 0
        for chunk in self._file.scan():
            stream, unspaced = codes.encode(chunk)
            # Newlines enter the checksum only when more text follows them, so that a file has
            # the same checksum with and without blank lines at its end.
            if body := unspaced.rstrip(b"\n"):
                self.checksum = zlib.crc32(body, zlib.crc32(b"\n" * newlines, self.checksum))
                newlines = 0
            newlines += len(unspaced) - len(body)
            ends = np.flatnonzero(stream == NEWLINE)
            if added := codes.symbols[len(totals) :]:
                totals = np.pad(totals, (0, len(added)))
                unknown = np.append(unknown, [self._is_unknown(symbol) for symbol in added])
            tally = np.bincount(stream, minlength=len(totals))
            tally[NEWLINE] = 0
            if (new := (tally > 0) & (totals == 0)).any():
                self._note_first_lines(codes.symbols, new, stream, ends, lines)
            totals += tally
            if tally[unknown].any():  # two unknown symbols in a row are a repeat of <unk>
                stream = np.where(unknown[stream], np.int32(-1), stream)
            counts.append((np.diff(ends, prepend=-1) - 1).astype(np.int32))
            repeats.append(_count_repeats(stream, ends))
            lines += len(ends)
        self.counts = np.concatenate(counts)
        self.repeats = np.concatenate(repeats)
        self.frequencies = Counter(
            {codes.symbols[code]: int(totals[code]) for code in np.flatnonzero(totals)}
        )

    def symbols(self, row: int) -> list[str]:
        return tidy(self._file.lines(row, row + 1)[0]).split()

    def ids(self, row: int) -> np.ndarray:
        if self._ids is None:
            raise ValueError("labels have no ids, as the split was loaded without a vocabulary")
        ids = self._ids
        return np.array([ids[s if s in ids else UNKNOWN] for s in self.symbols(row)], np.int64)

    def _is_unknown(self, symbol: str) -> bool:
        if self._ids is None or symbol == "\n":
            return False
        return symbol == UNKNOWN or symbol not in self._ids

    def _note_first_lines(
        self, symbols: list[str], new: np.ndarray, stream: np.ndarray, ends: np.ndarray, before: int
    ) -> None:
        places = np.flatnonzero(new[stream])
        codes, firsts = np.unique(stream[places], return_index=True)
        lines = np.searchsorted(ends, places[firsts]) + before + 1
        for code, line in zip(codes.tolist(), lines.tolist(), strict=True):
            self.first_lines[symbols[code]] = line
        if self._ids is not None and len(self.first_lines) > MAX_SYMBOLS:
            raise InputError(
                f"{self.path}:{lines.max()}: over the limit of {MAX_SYMBOLS:,} different symbols "
                "by this line, so the text is probably not spaced. "
                "Write 'H I | Y O U |' for 'HI YOU'."
            )


def _count_repeats(stream: np.ndarray, ends: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(stream[1:] == stream[:-1])
    places = places[stream[places] != NEWLINE]
    return np.diff(np.searchsorted(places, ends), prepend=0).astype(np.int32)
