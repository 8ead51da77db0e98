"""fairseq's `<split>.tsv`: the audio folder, then a path and a sample count on each line.

Stock fairseq takes a relative folder line from the working directory, which Hydra changes, so
manifests name their audio by its absolute path. That path goes stale when the data folder moves,
and may then lead into the next corpus of the same name. The audio beside the manifest therefore
wins: see `find_move`.
"""

from __future__ import annotations

import filecmp
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from w2v_plugin.audio.files import AUDIO_SUFFIXES, file_of, locate
from w2v_plugin.errors import InputError, quoted
from w2v_plugin.text.files import LineFile, tidy

# In `Manifest.counts`, for lines that give no count:
UNCOUNTED, MALFORMED, BLANK = 0, -1, -2
CONVERTED, SHARDS = "audio16k", "shards"  # the folders in which `w2v prepare` puts audio

_NUMBER = re.compile(r"[-+]?\d[\d.,eE+ \u00a0\u202f]*|nan|none|null|n/?a|[-?]", re.IGNORECASE)
_COUNT_WITHOUT_TAB = re.compile(r"(?<=[\s,;])-?\d[\d.]{0,20}$")
_PREPARED = re.compile(
    rf"(?:^|/)({CONVERTED}/[^/]*-[0-9a-f]{{12}}\.flac|{SHARDS}/[0-9a-f]{{16}}\.zip)(?::\d+:\d+)?\Z"
)
_ORDINARY_BYTES = bytes(set(range(256)) - set(b'\t\n"'))
_MAX_DIGITS = 15
_ROWS_AT_ONCE = 1000
_PATHS_TRIED = 20


class Manifest:
    """A manifest's clips, by row. Malformed lines are added to `errors`.

    Only the counts are held. Paths stay in the text, and are parsed again when asked for.
    """

    def __init__(self, path: Path, errors: list[str]) -> None:
        self.path = path
        self._file = LineFile(path)
        self._first = 0  # lines before the first clip
        self.written_root = ""
        names = hashlib.sha256()
        parts: list[np.ndarray] = []
        for chunk in self._file.scan():
            if not parts:
                chunk = self._take_root(chunk)
            paths, counts = _parse_regular(chunk) or _parse_any(chunk)
            names.update(paths if paths.isascii() else tidy(paths.decode()).encode())
            parts.append(counts)
        counts = np.concatenate([np.zeros(0, np.int64), *parts])
        filled = counts != BLANK
        if not filled.any():
            raise InputError(f"{path}: lists no clips. After the audio folder, give one a line.")
        self.counts = counts[: len(counts) - int(filled[::-1].argmax())]
        self.digest = names.digest()
        written = (os.path.join(self.written_root, name) for _, name in self.named_rows())
        self._move = find_move(path, written)
        self.root = self._find_root()
        for row in np.flatnonzero(self.counts == MALFORMED).tolist():
            errors.append(
                f"{path}:{self.line(row)}: {quoted(self._lines(row, row + 1)[0].strip())} is not "
                "a path, a tab and a sample count. `w2v prepare` reads other tables."
            )

    def __len__(self) -> int:
        return len(self.counts)

    def line(self, row: int) -> int:
        """Returns the row's line number in the file."""
        return int(row) + self._first + 1

    def names(self, start: int, stop: int) -> list[str]:
        """Returns the paths of these rows as written."""
        return [_parse_line(line)[0] for line in self._lines(start, stop)]

    def named_rows(self) -> Iterator[tuple[int, str]]:
        """Yields each row that has a path, and the path as written."""
        for start in range(0, len(self), _ROWS_AT_ONCE):
            names = self.names(start, min(start + _ROWS_AT_ONCE, len(self)))
            yield from ((row, name) for row, name in enumerate(names, start) if name)

    def where(self, row: int) -> str:
        """Returns the clip as messages name it: "train.tsv:12 (a.wav)"."""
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
        """Returns the audio folder: from the manifest's, or as in fairseq from the working one."""
        written = os.path.expanduser(self.written_root)
        written = self._move.follow(written) if self._move else written
        bases = self.path.absolute().parent, Path.cwd()
        roots = [str(Path(locate(str(base), written)[0])) for base in bases]
        for name in self.names(0, min(len(self), 20)):
            for root in roots:
                if name and locate(root, name)[1] is not None:
                    return root
        return next(filter(os.path.isdir, roots), roots[0])


def _parse_regular(chunk: bytes) -> tuple[bytes, np.ndarray] | None:
    """Parses as `_parse_any` does, several times faster. None unless every line is regular."""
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
    """Returns the paths, one on each line, and the counts."""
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


class Move(NamedTuple):
    """Where a data folder was when its manifest was written, and where it is."""

    old: str
    new: str

    def follow(self, path: str) -> str:
        """Returns the present place of a path. One outside the folder stays as it is."""
        inside = f"{path}/".startswith(f"{self.old}/")
        return self.new + path[len(self.old) :] if inside else path


def find_move(manifest: Path, written: Iterable[str]) -> Move | None:
    """Returns the folder's move, as shown by the first of the manifest's clips that it holds.

    Only the first few paths are tried, and then those of prepared audio, which may follow any
    number of clips that were left in place. Refuses if other audio of the same names lies at both
    places, and nothing tells which is meant.
    """
    # A manifest that is a link may have its audio beside either end.
    folders = dict.fromkeys([str(manifest.parent.resolve()), str(manifest.resolve().parent)])
    has_prepared = any(
        os.path.isdir(f"{x}/{name}") for x in folders for name in (CONVERTED, SHARDS)
    )
    paths = iter(written)
    later = filter(prepared_name, paths if has_prepared else ())
    ambiguity = ""
    for path in filter(os.path.isabs, chain(islice(paths, _PATHS_TRIED), later)):
        for folder in folders:
            for slash in re.finditer("/", path):
                old, name = path[: slash.start()], path[slash.end() :]
                here, status = locate(folder, name)
                if status is None or os.path.isabs(name):
                    continue
                if os.path.realpath(f"{old}/") == folder:
                    return None
                if os.path.realpath(here) == os.path.realpath(path):
                    continue
                if _is_former_place(old, name, manifest):
                    return Move(old, folder)
                other = locate(f"{old}/", name)[0]
                if not ambiguity and _differ(here, other):
                    relative = os.path.relpath(os.path.realpath(f"{old}/"), folder)
                    ambiguity = (
                        f"{manifest} names {other}, but its own folder holds {here}, which "
                        f"differs. If the folder was moved, write {folder} for {old} in the "
                        f"manifest. If not, write {relative} for it. Or move away the audio that "
                        "is not meant."
                    )
    if ambiguity:
        raise InputError(ambiguity)
    return None


def prepared_name(location: str) -> str | None:
    """Returns a file's name within its data folder, if `w2v prepare` names its audio like this."""
    match = _PREPARED.search(location)
    return match[1] if match else None


def _is_former_place(old: str, name: str, manifest: Path) -> bool:
    """Whether the data folder was at `old`, which may instead hold other audio of these names."""
    return (
        prepared_name(name) == file_of(name)
        or os.path.exists(f"{old}/{manifest.name}")
        or locate(f"{old}/", name)[1] is None
    )


def _differ(one: str, other: str) -> bool:
    try:
        return not filecmp.cmp(file_of(one), file_of(other), shallow=False)
    except OSError:
        return False  # the check of the audio reports it
