"""fairseq's `<split>.tsv`: the audio folder, then a path and a sample count on each line."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from w2v_plugin.audio.decoders import file_of
from w2v_plugin.audio.locate import locate
from w2v_plugin.audio.reading import AUDIO_SUFFIXES
from w2v_plugin.corpus.own_audio import find_move
from w2v_plugin.corpus.report import Report
from w2v_plugin.errors import InputError
from w2v_plugin.text.files import LineFile, quoted, tidy

# In `Manifest.counts`, for lines that give no count:
UNCOUNTED, MALFORMED, BLANK = 0, -1, -2

_NUMBER = re.compile(r"[-+]?\d[\d.,eE+ \u00a0\u202f]*|nan|none|null|n/?a|[-?]", re.IGNORECASE)
_COUNT_WITHOUT_TAB = re.compile(r"(?<=[\s,;])-?\d[\d.]{0,20}$")
_ORDINARY_BYTES = bytes(set(range(256)) - set(b'\t\n"'))
_MAX_DIGITS = 15
_ROWS_AT_ONCE = 1000


class Manifest:
    """Holds the counts. Paths stay in the text, and are parsed again when asked for."""

    def __init__(self, path: Path, report: Report) -> None:
        self.path = path
        self._file = LineFile(path)
        self._first = 0  # lines before the first clip
        self.written_root = ""
        names = hashlib.sha256()
        parts: list[np.ndarray] = []
        for chunk in self._file.scan():
            if not parts:
                chunk = self._take_root(chunk)
            paths, counts = _parse_clean(chunk) or _parse_any(chunk)
            names.update(paths if paths.isascii() else tidy(paths.decode()).encode())
            parts.append(counts)
        counts = np.concatenate([np.zeros(0, np.int64), *parts])
        filled = counts != BLANK
        if not filled.any():
            raise InputError(f"{path}: lists no clips. After the audio folder, give one a line.")
        self.counts = counts[: len(counts) - int(filled[::-1].argmax())]
        self.digest = names.digest()
        self._move = find_move(path, self._written_paths())
        self.root = self._find_root()
        for row in np.flatnonzero(self.counts == MALFORMED).tolist():
            report.errors.append(
                f"{path}:{self.line(row)}: {quoted(self._lines(row, row + 1)[0].strip())} is not "
                "a path, a tab and a sample count. `w2v prepare` reads other tables."
            )

    def __len__(self) -> int:
        return len(self.counts)

    def line(self, row: int) -> int:
        return int(row) + self._first + 1

    def names(self, start: int, stop: int) -> list[str]:
        """The paths of these rows as written."""
        return [_parse_line(line)[0] for line in self._lines(start, stop)]

    def where(self, row: int) -> str:
        return f"{self.path.name}:{self.line(row)} ({self.names(row, row + 1)[0]})"

    def location(self, row: int) -> str:
        return self.locate(self.names(row, row + 1)[0])[0]

    def locate(self, name: str) -> tuple[str, os.stat_result | None]:
        """Returns where a path of this manifest leads, and the file's status if it exists."""
        if self._move and os.path.isabs(written := os.path.join(self.written_root, name)):
            moved = self._move.follow(written)
            if moved != written:
                return locate(self._move.new, moved[len(self._move.new) :].lstrip("/"))
        return locate(self.root, name)

    def _written_paths(self) -> Iterator[str]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            names = self.names(start, min(start + _ROWS_AT_ONCE, len(self)))
            yield from (os.path.join(self.written_root, name) for name in names if name)

    def _lines(self, start: int, stop: int) -> list[str]:
        return self._file.lines(start + self._first, stop + self._first)

    def _take_root(self, chunk: bytes) -> bytes:
        """Notes the first line if it is a folder and not a clip; returns the clips' lines."""
        first, _, rest = chunk.partition(b"\n")
        line = first.decode().strip()
        name, count = _parse_line(line)
        if count == MALFORMED:
            raise InputError(
                f"{self.path}:1: {quoted(line)} is neither the audio folder nor a clip. If this "
                "is a table with a header, `w2v prepare` turns it into a manifest."
            )
        is_audio = file_of(name) != name or name.lower().endswith(AUDIO_SUFFIXES)
        if "\t" in line or (is_audio and not os.path.isdir(self.path.parent / line)):
            return chunk
        self._first, self.written_root = 1, _unquote(line)
        return rest

    def _find_root(self) -> str:
        """Beside the manifest, unless only the working directory has the clips, as for fairseq."""
        written = os.path.expanduser(self.written_root)
        written = self._move.follow(written) if self._move else written
        roots = [
            locate(str(base), written)[0] for base in (self.path.absolute().parent, Path.cwd())
        ]
        roots = [str(Path(root)) for root in roots]
        for name in self.names(0, min(len(self), 20)):
            for root in roots:
                if name and locate(root, name)[1] is not None:
                    return root
        return next(filter(os.path.isdir, roots), roots[0])


def _parse_clean(chunk: bytes) -> tuple[bytes, np.ndarray] | None:
    """What `_parse_any` gives, several times faster; None unless every line is regular."""
    if b"\r" in chunk:
        chunk = chunk.replace(b"\r\n", b"\n")
    skeleton = chunk.translate(None, _ORDINARY_BYTES)
    if not chunk or skeleton != b"\t\n" * (len(skeleton) // 2):
        return None
    fields = chunk.replace(b"\n", b"\t").split(b"\t")
    names, counts = fields[:-1:2], fields[1::2]
    if not (all(names) and all(counts) and b"".join(counts).isdigit()):
        return None
    if max(map(len, counts)) > _MAX_DIGITS or names != list(map(bytes.strip, names)):
        return None
    return b"\n".join(names) + b"\n", np.fromiter(map(int, counts), np.int64, len(counts))


def _parse_any(chunk: bytes) -> tuple[bytes, np.ndarray]:
    rows = [_parse_line(line) for line in chunk.decode().split("\n")[:-1]]
    names = "".join(f"{name}\n" for name, _ in rows if name)
    return names.encode(), np.array([count for _, count in rows], np.int64)


def _parse_line(line: str) -> tuple[str, int]:
    line = line.rstrip()
    if not line:
        return "", BLANK
    name, tab, count = line.partition("\t")
    if not tab and (match := _COUNT_WITHOUT_TAB.search(line)):
        name, count = line[: match.start()].rstrip(" ,;"), match[0]
    name, count = _unquote(name), _unquote(count)
    if not name or (count and not _NUMBER.fullmatch(count)):
        return name, MALFORMED
    # Seconds, or a number as a spreadsheet shows it: the audio's header knows better.
    exact = count.isdecimal() and len(count) <= _MAX_DIGITS
    return name, int(count) if exact else UNCOUNTED


def _unquote(field: str) -> str:
    field = field.strip(" \t\r\v\f")
    if len(field) >= 2 and field[0] == field[-1] == '"':
        return field[1:-1].replace('""', '"')
    return field
