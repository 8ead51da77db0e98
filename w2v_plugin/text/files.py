"""Reads text files: in UTF-8, in what a byte order mark says, or in the encoding that is named.

`decode` is the one place where the bytes of a user's file become text. It never guesses.
"""

from __future__ import annotations

import codecs
import io
import os
import re
import shlex
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from w2v_plugin.errors import MAX_LINE_BYTES, InputError

# Small enough for numpy's passes over a chunk to stay in the processor's cache.
CHUNK_BYTES = 1 << 18
# A larger file is read again line by line when needed, and so takes 8 bytes a line.
RESIDENT_BYTES = 32 << 20

_MARKS = {
    codecs.BOM_UTF8: "UTF-8",
    codecs.BOM_UTF32_LE: "UTF-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
_WIDE_MARKS = tuple(mark for mark, name in _MARKS.items() if name != "UTF-8")
# Python's csv module on Windows ends lines in \r\r\n.
_LINE_END = re.compile(r"\r*\n|\r")
# No text starts so. One Greek or Cyrillic word in UTF-16 does, and has no zero byte to show it.
_CONTROL_AT_START = re.compile(r".?[\x01-\x08\x0e-\x19]")

ENCODING_FLAG = "--encoding cp1252 (Western Europe), cp1251 (Cyrillic), gbk, utf-16-le or another"
NAME_THE_ENCODING = f"Save the file as UTF-8, or name its encoding: {ENCODING_FLAG}."


class NotText(InputError):
    """The file is not text in the encoding that it was read in."""


def decode(
    content: bytes,
    path: Path,
    encoding: str | None = None,
    *,
    way_out: str = NAME_THE_ENCODING,
    first_line: int = 1,
) -> str:
    """Returns the text with plain newlines and no byte order mark. Accents stay as written.

    A mark counts before `encoding`. `way_out` ends a refusal: give another where the command has
    no --encoding for this file.
    """
    marked = next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
    encoding = marked or encoding or "UTF-8"

    def refusal(before: str, cause: str) -> NotText:
        line = first_line + len(_LINE_END.findall(before))
        damaged = f"The byte order mark says {marked}, so the file is damaged. Type the line again."
        return NotText(f"{path}:{line}: {cause}. {damaged if marked else way_out}")

    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        before = content[: error.start].decode(encoding, "ignore")
        raise refusal(before, f"byte 0x{content[error.start]:02x} is not {encoding}") from None
    if (zero := text.find("\0")) >= 0:
        raise refusal(text[:zero], f"a zero byte is not {encoding} text")
    if _CONTROL_AT_START.match(text) and "\n" not in text:
        raise refusal("", f"a control character at the start is not {encoding} text")
    text = text.removeprefix("\ufeff")
    return _LINE_END.sub("\n", text) if "\r" in text else text


def read_text(
    path: str | Path, encoding: str | None = None, *, way_out: str = NAME_THE_ENCODING
) -> str:
    """Returns a file's text as `decode` does, but composed (NFC) and without DOS's end mark."""
    with _open(Path(path)) as file:
        return tidy(decode(file.read(), Path(path), encoding, way_out=way_out).rstrip("\x1a"))


def stream_lines(file: IO[bytes], path: Path, way_out: str, first_line: int) -> Iterator[bytes]:
    """Yields an open file's lines in UTF-8. Only UTF-16 and UTF-32 are held in memory whole."""
    number = first_line
    while run := file.read(CHUNK_BYTES):
        run += file.read() if run.startswith(_WIDE_MARKS) else file.readline()
        lines = decode(run, path, way_out=way_out, first_line=number).encode().splitlines(True)
        number += len(lines)
        yield from lines


def tidy(text: str) -> str:
    """Composes accents, and drops the byte order marks that joining files leaves inside."""
    return unicodedata.normalize("NFC", text.replace("\ufeff", ""))


class LineFile:
    """A data folder's file of any size: `scan` it once, then ask for lines from any thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute = path.absolute()  # the process may change directory later
        self._content: bytes | None = None
        self._offsets = np.zeros(1, np.int64)
        self._checksum = 0
        with _open(path) as file:
            self._stamp = _stamp(file)
            head = file.read(CHUNK_BYTES)
            plain = not head.startswith(_WIDE_MARKS) and (b"\n" in head or b"\r" not in head)
            if not plain or self._stamp[0] <= RESIDENT_BYTES:
                content = head + file.read()
                self._content = content if plain else self._decode(content).encode()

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
        """Returns lines `start` to `stop`, from 0. Accents stay as written, as paths need."""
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
            self._decode(chunk, lines_before + 1)

    def _decode(self, content: bytes, first_line: int = 1) -> str:
        way_out = (
            "Save the file as UTF-8, which fairseq reads. Or copy a folder of .ltr labels with "
            f"`w2v prepare {shlex.quote(str(self.path.parent))} NEW --case keep`, and name its "
            f"encoding there: {ENCODING_FLAG}."
        )
        return decode(content, self.path, way_out=way_out, first_line=first_line)

    def _verify_unchanged(self, file: BinaryIO) -> None:
        """Raises if the file was edited, as the old offsets would give clips the wrong text."""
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
