"""fairseq's label files, and the dictionary that lists their symbols.

`<split>.<kind>` has a line of spaced symbols for each clip. `dict.<kind>.txt` has a symbol on each
line, with or without its count.
"""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from w2v_plugin.errors import MAX_SYMBOLS, InputError, quoted, raise_together
from w2v_plugin.text.files import LineFile, tidy
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, UNKNOWN, Vocabulary

_COUNT = re.compile(r"-?\d[\d.,eE+]*")
_OVERWRITE = "#fairseq:overwrite"

_NEWLINE, _SPACE = ord("\n"), ord(" ")
_ASCII = 128
_TABLE_BITS = 18
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)  # large and odd


def read_dictionary(path: str | Path, post_process: str = "letter") -> Vocabulary:
    """Returns the symbols in fairseq's order: its four special ones, then those of the file."""
    errors: list[str] = []
    symbols = scan_dictionary(Path(path), errors)
    raise_together(errors)
    return Vocabulary(symbols, blank=0, post_process=post_process)


def scan_dictionary(path: Path, errors: list[str]) -> tuple[str, ...]:
    """Returns the symbols of the good lines, and adds the bad ones to `errors`."""
    if not path.exists():
        others = ", ".join(sorted(other.name for other in path.parent.glob("dict*.txt")))
        found = f"The folder has {others}. " if others else ""
        raise InputError(f"{path}: no such dictionary. {found}`w2v prepare` writes one.")
    symbols, first_lines = list(FAIRSEQ_SPECIALS), dict.fromkeys(FAIRSEQ_SPECIALS, 0)
    for entries, (number, line) in enumerate(_filled_lines(path), 1):
        if entries > MAX_SYMBOLS:
            raise InputError(
                f"{path}:{number}: over the limit of {MAX_SYMBOLS:,} symbols. "
                "List letters, phones or word pieces, not words."
            )
        written, *rest = line.split()
        symbol = tidy(written)
        # As in fairseq, such a line gets an output of its own, and the labels then mean that one.
        if overwrites := rest[-1:] == [_OVERWRITE]:
            rest.pop()
        if len(rest) > 1 or (rest and not _COUNT.fullmatch(rest[0])):
            problem = f"{quoted(line)} is not a symbol and its count. Symbols hold no spaces."
        elif not rest and line[0].isspace() and symbol.isdigit():
            problem = "a space cannot be a symbol. Write | between words, here and in the labels."
        elif symbol in FAIRSEQ_SPECIALS and not overwrites:
            problem = (
                f"{symbol} is there twice, as every dictionary starts with it. Delete the line."
            )
        elif symbol in first_lines and not overwrites:
            problem = (
                f"{quoted(symbol)} is there twice, first on line {first_lines[symbol]}. "
                "Delete one of the two lines."
            )
        else:
            first_lines[symbol] = number
            symbols.append(written if len(written) == 1 else symbol)  # NFC takes some letters apart
            continue
        errors.append(f"{path}:{number}: {problem}")
    if len(first_lines) == len(FAIRSEQ_SPECIALS):
        errors.append(f"{path}: has no symbols. Write one on each line.")
    return tuple(symbols)


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    lines = (line for chunk in LineFile(path).scan() for line in chunk.split(b"\n")[:-1])
    for number, line in enumerate(lines, 1):
        if text := line.decode().rstrip():
            yield number, text


def write_dictionary(
    path: str | Path, counts: Mapping[str, int], first: Sequence[str] = ()
) -> None:
    """Writes the commonest symbol first, leaving out the special ones that reading adds.

    The symbols `first` come before all others, in their order, and so keep their numbers.
    """
    others = set(counts) - {*FAIRSEQ_SPECIALS, *first}
    symbols = [*first, *sorted(others, key=lambda s: (-counts[s], s))]
    lines, seen = [], set(FAIRSEQ_SPECIALS)
    if len(symbols) > MAX_SYMBOLS:
        raise InputError(f"{path}: {len(symbols):,} symbols are over the limit of {MAX_SYMBOLS:,}.")
    for symbol in symbols:
        if symbol.split() != [symbol]:
            raise InputError(f"{path}: the symbol {quoted(symbol)} is empty or holds a space.")
        lines.append(f"{symbol} {counts.get(symbol, 0)}{f' {_OVERWRITE}' * (symbol in seen)}\n")
        seen.add(symbol)
    Path(path).write_bytes("".join(lines).encode())


class Labels:
    """A label file, with each line's number of labels and of repeated ones.

    Only those two numbers are held. The symbols stay in the text, and are parsed when asked for.
    """

    def __init__(self, path: Path, vocabulary: Vocabulary | None) -> None:
        self.path = path
        self.first_lines: dict[str, int] = {}
        self.checksum = 0  # the same however the file is spaced or encoded
        self._file = LineFile(path)
        self._ids = None if vocabulary is None else vocabulary.label_ids
        codes = _SymbolCodes()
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
            ends = np.flatnonzero(stream == _NEWLINE)
            if added := codes.symbols[len(totals) :]:
                totals = np.pad(totals, (0, len(added)))
                unknown = np.append(unknown, [self._is_unknown(symbol) for symbol in added])
            tally = np.bincount(stream, minlength=len(totals))
            tally[_NEWLINE] = 0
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
        """Returns a line's symbols."""
        return self.lines(row, row + 1)[0]

    def lines(self, start: int, stop: int) -> list[list[str]]:
        """Returns the symbols of lines `start` to `stop`, from 0."""
        return [tidy(line).split() for line in self._file.lines(start, stop)]

    def ids(self, row: int) -> np.ndarray:
        """Returns a line's ids. A symbol that the vocabulary lacks is <unk>."""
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
    places = places[stream[places] != _NEWLINE]
    return np.diff(np.searchsorted(places, ends), prepend=0).astype(np.int32)


class _SymbolCodes:
    """Numbers symbols as they appear. An ASCII character, the newline too, is its own code.

    A corpus has hundreds of millions of labels but few different symbols. So each label's bytes are
    looked up in a hash table with numpy, and only those that the table lacks go through Python.
    """

    def __init__(self) -> None:
        self.symbols = [chr(code) for code in range(_ASCII)]
        self._codes = {bytes([code]): code for code in (_NEWLINE, *range(_SPACE + 1, _ASCII))}
        # A slot holds a symbol's first and second 8 bytes. No symbol has a zero byte.
        self._heads, self._tails = np.zeros((2, 1 << _TABLE_BITS), np.uint64)
        self._slot_codes = np.zeros(1 << _TABLE_BITS, np.int32)

    def encode(self, chunk: bytes) -> tuple[np.ndarray, bytes]:
        """Returns the codes of the labels and newlines, and their bytes without the spaces."""
        unspaced = chunk.translate(None, b" \t\r")
        letters = np.frombuffer(unspaced, np.uint8)
        solid = np.frombuffer(chunk, np.uint8) > _SPACE
        if (
            chunk.isascii()
            and not (solid[1:] & solid[:-1]).any()
            and np.count_nonzero(letters < _SPACE) == np.count_nonzero(letters == _NEWLINE)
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
        """Returns the codes, or None if the text has unusual white space or accents to compose."""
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
