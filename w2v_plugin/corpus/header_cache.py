"""Reads the audio header of every clip in a manifest, and remembers the results between runs.

Each manifest has one file under the user's cache folder. An entry's key covers the clip's location,
size and times, so a changed clip simply is not found. The cache is only ever a short cut: whatever
goes wrong with it, the headers are read again.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import logging
import os
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np

from w2v_plugin.audio.reading import AudioError, check_length, read_header
from w2v_plugin.corpus.manifest import Manifest
from w2v_plugin.errors import InputError, counted
from w2v_plugin.host import cache_folder, map_ahead
from w2v_plugin.outputs import replacing
from w2v_plugin.progress import counting

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

FORMAT = 3  # raise it too when `read_header` comes to judge any file differently
ENTRY = np.dtype([("key", "<u8"), ("samples", "<i8"), ("rate", "<i4"), ("channels", "<i4")])
_NO_KEY = 0
# Some file systems keep times to 2 s, so a file this fresh could change again unnoticed.
_SETTLE_SECONDS = 2
_KEEP_SECONDS = 90 * 24 * 3600
_THREADS = 8  # more than the cores of a small machine, as most of the wait is for storage


def read_headers(manifest: Manifest, rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Returns an `ENTRY` for each ascending row, and an error for each that has 0 samples."""
    cache = HeaderCache(manifest.path)
    faults: dict[int, str] = {}  # by row
    missing: list[int] = []

    def read(batch: np.ndarray) -> np.ndarray:
        names = manifest.names(batch[0], batch[-1] + 1)
        found = [manifest.locate(names[row - batch[0]]) for row in batch]
        entries = cache.look_up([file_key(location, status) for location, status in found])
        for place in np.flatnonzero(entries["samples"] == 0):
            row, (location, status) = batch[place], found[place]
            try:
                header = read_header(location)
                check_length(location, header.samples / header.rate)
                entries[place] = (entries["key"][place], *header)
            except AudioError as error:
                faults[row] = f"{manifest.where(row)}: {error.cause}"
                if status is None:
                    faults[row] += f" Looked for {location}"
                    missing.append(row)
        return entries

    batches = in_batches(read, rows, f"{manifest.path.name}: headers")
    cache.save(headers := np.concatenate([np.zeros(0, ENTRY), *batches]))
    if len(missing) == len(manifest) and (len(missing) > 1 or not os.path.isdir(manifest.root)):
        return headers, [
            f"{manifest.path}:1: none of {counted(len(missing), 'clip')} is found; the first "
            f"should be {manifest.location(0)}. Put the folder that holds the audio on the first "
            "line."
        ]
    return headers, [faults[row] for row in sorted(faults)]


def in_batches(
    work: Callable[[np.ndarray], Result], rows: np.ndarray, title: str, largest: int = 256
) -> Iterable[Result]:
    """Runs `work` on slices of the rows in threads, and yields its results in order."""
    size = min(largest, len(rows) // (4 * _THREADS) + 1)
    slices = (rows[start : start + size] for start in range(0, len(rows), size))
    with counting(title, len(rows), "clip") as bar:
        for result in map_ahead(work, slices, _THREADS):
            yield result
            bar.update(min(size, len(rows) - bar.n))


def file_key(location: str, status: os.stat_result | None) -> int:
    """Returns the key of a clip's entry, or `_NO_KEY` if it is not to be remembered."""
    if status is None or abs(time.time() - status.st_mtime) < _SETTLE_SECONDS:
        return _NO_KEY
    facts = f"{location}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}"
    return int.from_bytes(hashlib.blake2b(os.fsencode(facts), digest_size=8).digest(), "little")


class HeaderCache:
    """What earlier runs read of a manifest's clips.

    The file is a CRC-32, then the entries in the order of their keys. An `entry` starts with its
    key, and then a number that is positive once the clip has been read.
    """

    def __init__(self, manifest: Path, entry: np.dtype = ENTRY) -> None:
        self._entry, self._value = entry, list(entry.names or ())[1]
        facts = f"{manifest.resolve()}\0{_pyav_version()}"
        name = hashlib.sha256(os.fsencode(facts)).hexdigest()[:32]
        self._path = cache_folder(f"headers-v{FORMAT}") / name
        self._entries = self._load()
        self._keys = np.ascontiguousarray(self._entries["key"])

    def look_up(self, keys: list[int]) -> np.ndarray:
        """Returns an entry for each key; those not remembered hold zeros after it."""
        entries = np.zeros(len(keys), self._entry)
        entries["key"] = np.array(keys, np.uint64)
        if len(self._keys):
            places = np.searchsorted(self._keys, entries["key"]) % len(self._keys)
            hits = self._keys[places] == entries["key"]
            entries[hits] = self._entries[places[hits]]
        return entries

    def save(self, entries: np.ndarray) -> None:
        """Remembers the good ones of these entries, and forgets all others."""
        entries = entries[(entries["key"] != _NO_KEY) & (entries[self._value] > 0)]
        entries = entries[np.unique(entries["key"], return_index=True)[1]]
        if np.array_equal(entries["key"], self._keys):
            return
        path, content = self._path, entries.tobytes()
        try:
            with replacing(path) as temporary:  # whole files are renamed, so ranks need no lock
                temporary.write_bytes(_checksum(content) + content)
        except (InputError, OSError) as error:
            logger.warning(
                "Audio headers will be read again next time, as %s cannot be written (%s). "
                "XDG_CACHE_HOME chooses another place.",
                path.parent,
                getattr(error.__context__ or error, "strerror", error),
            )
            return
        # Deleted manifests and earlier formats would leave their files for ever.
        for other in path.parent.parent.glob("headers-v*/*"):
            with contextlib.suppress(OSError):
                status = other.stat()
                if time.time() - max(status.st_atime, status.st_mtime) > _KEEP_SECONDS:
                    other.unlink()

    def _load(self) -> np.ndarray:
        """Returns the entries, or none if the file is missing or damaged."""
        with contextlib.suppress(OSError, ValueError):
            content = self._path.read_bytes()
            if content[:4] == _checksum(body := memoryview(content)[4:]):
                return np.frombuffer(body, self._entry)
        return np.zeros(0, self._entry)


def _pyav_version() -> str:
    """Returns PyAV's version. From 14 to 17, its length of Opus in WebM changed by 4 ms."""
    try:
        return importlib.metadata.version("av")
    except importlib.metadata.PackageNotFoundError:  # as in the offline bundle
        return ""


def _checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")
