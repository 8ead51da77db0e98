"""Text files as editors save them: any Unicode encoding, any line ending."""

from __future__ import annotations

import codecs
import io
import os
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from w2v_plugin.errors import InputError
from w2v_plugin.limits import MAX_LINE_BYTES

# Small enough for numpy's passes over a chunk to stay in the processor's cache.
CHUNK_BYTES = 1 << 18
# A larger file is read again line by line when needed, and so takes 8 bytes a line.
RESIDENT_BYTES = 32 << 20

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | Path) -> str:
    """The file's text in composed form (NFC), with plain newlines and no byte order mark."""
    with _open(Path(path)) as file:
        return tidy(_decode(file.read(), Path(path)))


def tidy(text: str) -> str:
    """Composes accents, and drops the byte order marks that joining files leaves inside."""
    return unicodedata.normalize("NFC", text.replace("\ufeff", ""))


class LineFile:
    """A text file of any size: `scan` it once, then ask for lines by number from any thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute = path.absolute()  # the process may change directory later
        self._content: bytes | None = None
        self._offsets = np.zeros(1, np.int64)
        self._checksum = 0
        with _open(path) as file:
            self._stamp = _stamp(file)
            head = file.read(CHUNK_BYTES)
            plain = _encoding(head) == "utf-8" and (b"\n" in head or b"\r" not in head)
            if not plain or self._stamp[0] <= RESIDENT_BYTES:
                content = head + file.read()
                self._content = content if plain else _decode(content, path).encode()

    def scan(self) -> Iterator[bytes]:
        """Yields the file as UTF-8 in runs of whole lines, each line ending in a newline."""
        ends = [np.zeros(1, np.int64)]
        position = lines = self._checksum = 0
        with _open(self._absolute) if self._content is None else io.BytesIO(self._content) as file:
            while chunk := file.read(CHUNK_BYTES) + file.readline(MAX_LINE_BYTES + 1):
                self._checksum = zlib.crc32(chunk, self._checksum)
                if not chunk.endswith(b"\n"):
                    chunk += b"\n"
                stops = np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n")) + 1
                self._verify(chunk, stops, lines)
                ends.append(stops + position)
                position += len(chunk)
                lines += len(stops)
                yield chunk if chunk.isascii() else chunk.replace(codecs.BOM_UTF8, b"")
        self._offsets = np.concatenate(ends)

    def lines(self, start: int, stop: int) -> list[str]:
        """Lines `start` to `stop`, counted from 0. Accents stay as written, as paths need."""
        first, last = int(self._offsets[start]), int(self._offsets[stop])
        if self._content is not None:
            content = self._content[first:last]
        else:
            with _open(self._absolute) as file:
                self._verify_unchanged(file)
                file.seek(first)
                content = file.read(last - first)
        return content.decode().replace("\ufeff", "").split("\n")[: stop - start]

    def _verify(self, chunk: bytes, stops: np.ndarray, lines_before: int) -> None:
        too_long = np.flatnonzero(np.diff(stops, prepend=0) > MAX_LINE_BYTES + 1)
        if len(too_long):
            raise InputError(
                f"{self.path}:{lines_before + too_long[0] + 1}: the line is over the limit of "
                f"{MAX_LINE_BYTES:,} bytes. The file needs one line for each clip or symbol."
            )
        if b"\0" in chunk or not chunk.isascii():
            _decode_as(chunk, "utf-8", self.path, lines_before)

    def _verify_unchanged(self, file: BinaryIO) -> None:
        """Old offsets into an edited file would give clips the wrong text."""
        stamp = _stamp(file)
        if stamp == self._stamp:
            return
        checksum = 0
        while block := file.read(CHUNK_BYTES):
            checksum = zlib.crc32(block, checksum)
        if checksum != self._checksum:
            raise InputError(f"{self.path} changed while in use. Run the command again.")
        self._stamp = stamp


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None


def _stamp(file: BinaryIO) -> tuple[int, int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _encoding(content: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in its spaces and newlines, which are half zero.
    even, odd = content[0:4096:2].count(0), content[1:4096:2].count(0)
    if odd > 4 * even and b"\n\0" in content:
        return "utf-16-le"
    if even > 4 * odd and b"\0\n" in content:
        return "utf-16-be"
    return "utf-8"


def _decode(content: bytes, path: Path) -> str:
    text = _decode_as(content, _encoding(content), path, 0)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode_as(content: bytes, encoding: str, path: Path, lines_before: int) -> str:
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = lines_before + content[: error.start].decode(encoding).count("\n") + 1
        raise InputError(
            f"{path}:{line}: byte 0x{content[error.start]:02x} is not {encoding.upper()}, and "
            "other encodings cannot be told apart. Save the file as UTF-8, for example with "
            "`iconv -f windows-1252 -t utf-8`."
        ) from None
    if "\0" in text:
        line = lines_before + text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path}:{line}: holds a zero byte, so the file is damaged or is not text. "
            "Write it again as UTF-8."
        )
    return text
