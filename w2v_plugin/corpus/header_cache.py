"""Audio headers from earlier runs, in one file for each manifest under the user's cache folder.

An entry's key covers the clip's location, size and times, so a changed clip simply is not found.
The cache is only ever a short cut: whatever goes wrong with it, the headers are read again.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import logging
import os
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

from w2v_plugin.host import cache_folder

logger = logging.getLogger(__name__)

# Raise it too when `read_header` comes to judge any file differently. Formats 1 and 2 have the same
# layout, but too short a length for some joined files. Only the audio tells which entries those
# are, so none is carried over; their releases can go on using them until they expire.
FORMAT = 3
ENTRY = np.dtype([("key", "<u8"), ("samples", "<i8"), ("rate", "<i4"), ("channels", "<i4")])
_NO_KEY = 0
# Some file systems keep times to 2 s, so a file this fresh could change again unnoticed.
_SETTLE_SECONDS = 2
_KEEP_SECONDS = 90 * 24 * 3600


def file_key(location: str, status: os.stat_result | None) -> int:
    if status is None or abs(time.time() - status.st_mtime) < _SETTLE_SECONDS:
        return _NO_KEY
    facts = f"{location}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}"
    return int.from_bytes(hashlib.blake2b(os.fsencode(facts), digest_size=8).digest(), "little")


class HeaderCache:
    """The file is a CRC-32, then the entries in the order of their keys.

    An `entry` starts with its key, and then a number that is positive once the clip has been read.
    """

    def __init__(self, manifest: Path, entry: np.dtype = ENTRY) -> None:
        self._entry, self._value = entry, list(entry.names or ())[1]
        facts = f"{manifest.resolve()}\0{_pyav_version()}"
        name = hashlib.sha256(os.fsencode(facts)).hexdigest()[:32]
        self._path = cache_folder(f"headers-v{FORMAT}") / name
        self._entries = self._load()
        self._keys = np.ascontiguousarray(self._entries["key"])

    def look_up(self, keys: list[int]) -> np.ndarray:
        """An entry for each key; those not remembered hold zeros after it."""
        entries = np.zeros(len(keys), self._entry)
        entries["key"] = np.array(keys, np.uint64)
        if len(self._keys):
            places = np.searchsorted(self._keys, entries["key"]) % len(self._keys)
            hits = self._keys[places] == entries["key"]
            entries[hits] = self._entries[places[hits]]
        return entries

    def save(self, entries: np.ndarray, complete: bool) -> None:
        """Remembers the good entries; if they cover the whole manifest, forgets all others."""
        entries = entries[(entries["key"] != _NO_KEY) & (entries[self._value] > 0)]
        if not complete:
            entries = np.concatenate([entries, self._entries])
        entries = entries[np.unique(entries["key"], return_index=True)[1]]
        if np.array_equal(entries["key"], self._keys):
            return
        try:
            self._write(entries.tobytes())
        except OSError as error:
            logger.warning(
                "Audio headers will be read again next time, as %s cannot be written (%s). "
                "XDG_CACHE_HOME chooses another place.",
                self._path.parent,
                error.strerror,
            )

    def _load(self) -> np.ndarray:
        with contextlib.suppress(OSError, ValueError):
            content = memoryview(self._path.read_bytes())
            if content[:4] == _checksum(content[4:]):
                return np.frombuffer(content[4:], self._entry)
        return np.zeros(0, self._entry)

    def _write(self, content: bytes) -> None:
        """Each writer renames a whole file of its own into place, so ranks need no lock."""
        folder = self._path.parent
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=folder, suffix=".tmp")
        try:
            with open(descriptor, "wb") as file:
                file.writelines([_checksum(content), content])
            os.replace(temporary, self._path)
        finally:
            Path(temporary).unlink(missing_ok=True)
        # Deleted manifests, killed writers and earlier formats would leave their files for ever.
        for other in folder.parent.glob("headers-v*/*"):
            with contextlib.suppress(OSError):
                status = other.stat()
                if time.time() - max(status.st_atime, status.st_mtime) > _KEEP_SECONDS:
                    other.unlink()


def _pyav_version() -> str:
    """Its releases trim a codec's delay differently: by 4 ms for Opus in WebM, from 14 to 17."""
    try:
        return importlib.metadata.version("av")
    except importlib.metadata.PackageNotFoundError:  # as in the offline bundle
        return ""


def _checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")
