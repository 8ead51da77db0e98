"""Finds recordings, and reads their bytes from a file, a zip archive or memory.

A location is a path, or fairseq's `archive.zip:offset:length` for a file stored uncompressed.
"""

from __future__ import annotations

import io
import os
import re
import stat
import struct
import unicodedata
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from w2v_plugin.errors import InputError

# In lower case. `locate` asks the file system for each in turn, so the usual ones come first.
_SUFFIXES = """
    .wav .opus .ogg .mp3 .m4a .flac .wave .bwf .rf64 .w64 .oga .aif .aiff .aifc .au .snd .caf .sph
    .m4b .aac .weba .mka .wma .amr .awb .3ga .wv .ape .tta .spx .mp2 .mpga .ac3 .eac3 .dts .ra
    .mp4 .m4v .mov .3gp .3g2 .webm .mkv .ogv .avi .wmv .asf .flv .f4v .mxf .rm .rmvb
    .ts .mts .m2ts .mpg .mpeg .vob
"""
AUDIO_SUFFIXES = tuple(_SUFFIXES.split())
CHUNK_BYTES = 1 << 20
NO_SAMPLES = "is empty: it has a header but no samples. Export it again."

_SUFFIX_SET = frozenset(AUDIO_SUFFIXES)
_ZIP_SLICE = re.compile(r"(.+\.zip):(\d{1,18}):(\d{1,18})", re.IGNORECASE)
_ZIP_ENTRY = b"PK\x03\x04"
_HEAD_BYTES = 4096


class AudioError(InputError):
    """An unreadable recording. The cause is kept apart, so that a manifest can name its line."""

    def __init__(self, location: str, cause: str) -> None:
        super().__init__(location, cause)
        self.location, self.cause = location, cause

    def __str__(self) -> str:
        return f"{self.location}: {self.cause}"


def is_audio(name: str) -> bool:
    """Whether a file's name ends in one of `AUDIO_SUFFIXES`."""
    dot = name.rfind(".")
    return dot > 0 and name[dot:].lower() in _SUFFIX_SET


def file_of(location: str) -> str:
    """Returns the path of the file that holds the recording."""
    match = _ZIP_SLICE.fullmatch(location)
    return match[1] if match else location


def find_recordings(folder: Path) -> list[Path]:
    """Returns the audio files at any depth, in order of name, without hidden files and folders."""
    try:
        found = list(_walk(folder, frozenset()))
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be listed ({error.strerror}).") from None
    if not found:
        raise InputError(
            f"{folder} holds no file that ends in {' '.join(sorted(AUDIO_SUFFIXES))}. "
            "Name the files themselves if they end otherwise."
        )
    return found


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (place := folder.resolve()) in above:  # a link back up the tree
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _walk(path, above | {place})
        elif is_audio(path.name):
            yield path


def locate(root: str, written: str, guess: bool = False) -> tuple[str, os.stat_result | None]:
    """Returns the location that a written path means and its status, which is None if missing.

    Copying between systems changes how accents and separators are spelt, so the other spellings
    are tried too. With `guess`, so are `~`, a missing suffix and a suffix in another case.
    """
    for spelling in _spellings(written, guess):
        location = os.path.join(root, spelling)
        try:
            status = os.stat(file_of(location))
        except (OSError, ValueError):
            continue
        if not guess or stat.S_ISREG(status.st_mode):
            return location, status
    return os.path.join(root, written), None


def _spellings(written: str, guess: bool) -> Iterator[str]:
    yield written
    path = written.replace("\\", "/")
    path = os.path.expanduser(path) if guess else path
    for form in dict.fromkeys([path, *(unicodedata.normalize(f, path) for f in ("NFC", "NFD"))]):
        if form != written:
            yield form
        if guess and is_audio(form):
            stem, suffix = os.path.splitext(form)
            yield from (stem + suffix.lower(), stem + suffix.upper())
        elif guess:
            yield from (form + suffix for suffix in AUDIO_SUFFIXES)


class Source:
    """A range of an open file, optionally behind a `prefix` that stands in for its header."""

    def __init__(
        self, location: str, file: IO[bytes], start: int, end: int, prefix: bytes = b""
    ) -> None:
        self.location = location
        self.size = len(prefix) + end - start
        self.path: str | None = None  # set if these bytes are a whole file
        self._file, self._start, self._prefix = file, start, prefix
        self.head = b""
        # soundfile opens one file at a time, so threads wait for slow storage here instead.
        self.head = self.read(0, _HEAD_BYTES)

    def read(self, offset: int, length: int) -> bytes:
        if offset + length <= len(self.head) or offset >= self.size:
            return self.head[offset : offset + length]
        end = min(offset + length, self.size)
        known = self._prefix[offset:end]
        self._file.seek(self._start + max(0, offset - len(self._prefix)))
        return known + self._file.read(end - offset - len(known))

    def part(self, start: int, end: int, prefix: bytes = b"") -> Source:
        assert not self._prefix
        return Source(self.location, self._file, self._start + start, self._start + end, prefix)

    def chunks(self, offset: int, overlap: int) -> Iterator[tuple[int, bytes, int]]:
        """Yields the offset, content and own length of each chunk from `offset` on.

        The content runs on into the next chunk, so that a match may start anywhere in this one.
        """
        for start in range(offset, self.size, CHUNK_BYTES):
            length = min(CHUNK_BYTES + overlap, self.size - start)
            yield start, self.read(start, length), CHUNK_BYTES

    def find(self, pattern: bytes) -> Iterator[int]:
        """Yields the offsets at which a regular expression matches up to 64 bytes."""
        for start, chunk, length in self.chunks(0, 64):
            places = (match.start() for match in re.finditer(pattern, chunk, re.DOTALL))
            yield from (start + place for place in places if place < length)

    def open(self) -> IO[bytes]:
        """Returns a file with a position of its own, as each library must keep its place."""
        return io.BufferedReader(_SourceReader(self), 1 << 16)

    def truncated(self, evidence: str) -> AudioError:
        return AudioError(self.location, f"is truncated: {evidence}. Copy it again.")


class _SourceReader(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        # A damaged header can point anywhere, and the libraries' callbacks must not raise.
        origin = (0, self._position, self._source.size)[whence]
        self._position = min(max(0, origin + offset), 1 << 62)
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._source.read(self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def open_source(location: str, content: bytes | None, stack: ExitStack) -> Source:
    """Opens the bytes at a location. With a file's `content`, the location only names it."""
    if content is not None:
        if not content:
            raise AudioError(location, "is empty: it has 0 bytes. An open file may need a seek(0).")
        return Source(location, io.BytesIO(content), 0, len(content))
    path = file_of(location)
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise AudioError(location, "is a folder, pipe or device. Name an audio file.")
    if status.st_size == 0:
        raise AudioError(location, "is empty: it has 0 bytes. Copy it again.")
    file = stack.enter_context(open(path, "rb", buffering=0))  # noqa: SIM115
    if path == location:
        source = Source(location, file, 0, status.st_size)
        source.path = path
        return source
    offset, length = map(int, location.rsplit(":", 2)[1:])
    if problem := _zip_problem(file, status.st_size, offset, length):
        raise AudioError(
            location,
            f"has a wrong zip offset or length: {problem}. "
            "Write the manifest again from the archive.",
        )
    return Source(location, file, offset, offset + length)


def _zip_problem(file: IO[bytes], size: int, offset: int, length: int) -> str | None:
    """Says why these bytes are not one stored entry. MP3 would decode from any wrong offset."""
    if offset + length > size:
        return f"the archive has only {size:,} bytes"
    before = file.read(offset - file.seek(max(0, offset - 4096)))
    entry = before[max(0, before.rfind(_ZIP_ENTRY)) :]
    if entry.startswith(_ZIP_ENTRY) and len(entry) >= 30:
        method, stored, name, extra = struct.unpack_from("<8xH8xI4xHH", entry)
        if 30 + name + extra == len(entry):
            if method != 0:
                return "the entry is compressed, and must be stored as by `zip -0`"
            # Streamed and very large entries state their size elsewhere.
            if stored not in (length, 0, 0xFFFFFFFF):
                return f"the entry at this offset has {stored:,} bytes"
            return None
    return "no entry starts at this offset"
