"""What libsndfile does not tell about a file's bytes, and would misread in silence."""

from __future__ import annotations

import re
import struct
from typing import IO

# libsndfile reads a short file without complaint, and tells only its log.
_SHORTFALL = re.compile(
    r"^\s*(?:data|SSND|Data Size|riff|Riff size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE
)
# Programs that write to a pipe cannot go back to fill in the size, and leave one near these.
_PLACEHOLDER_SIZES = (0x7F000000, 1 << 31, 1 << 32, 1 << 63)
_SPHERE_COUNT = re.compile(rb"\nsample_count -i (\d{1,18})\s")
_ZIP_ENTRY = b"PK\x03\x04"


def shortfall(log: str, head: bytes, samples: int) -> str | None:
    """How a file falls short of its header, from libsndfile's log and the file's first bytes."""
    for match in _SHORTFALL.finditer(log):
        stated, present = int(match[1]), int(match[2])
        placeholder = any(abs(stated - size) <= 1 << 16 for size in _PLACEHOLDER_SIZES)
        if stated > present + 1 and not placeholder:  # writers disagree about one padding byte
            return f"{present:,} of {stated:,} bytes are there"
    # A recorded live stream lacks the bit too, but ends with a whole page.
    if "lacks an end-of-stream bit" in log and "Junk after the last page" in log:
        return "it ends in the middle of an Ogg page"
    count = _SPHERE_COUNT.search(head) if head.startswith(b"NIST_1A") else None
    if count and int(count[1]) > samples:
        return f"{samples:,} of {int(count[1]):,} samples are there"
    return None


def zip_problem(file: IO[bytes], size: int, offset: int, length: int) -> str | None:
    """Why these bytes are not one stored entry. MP3 would decode from any wrong offset."""
    if offset + length > size:
        return f"the archive has only {size:,} bytes"
    start = max(0, offset - 4096)
    file.seek(start)
    before = file.read(offset - start)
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


class Mp3Start:
    """The first frame of an MP3, which may be a Xing or Info table that states the length."""

    def __init__(self, file: IO[bytes]) -> None:
        self.offset = 0
        file.seek(0)
        while (tag := file.read(10)).startswith(b"ID3"):
            self.offset += 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(tag[6:]))
            file.seek(self.offset)
        file.seek(self.offset)
        self._frame = frame = file.read(64).ljust(64, b"\0")
        self.found = frame[0] == 0xFF and frame[1] & 0xE6 == 0xE2  # sync bits, and layer III
        self._mpeg1, mono = bool(frame[1] & 0x08), frame[3] >> 6 == 3
        self._table = 4 + ((17 if mono else 32) if self._mpeg1 else (9 if mono else 17))
        name, flags, frames, size = struct.unpack_from(">4s3I", frame, self._table)
        self.states_length = name in (b"Xing", b"Info") and bool(flags & 1 and frames)
        self.stated_bytes: int = size if self.states_length and flags & 2 else 0

    def endless_table(self, rate: int) -> bytes:
        """A first frame that claims more audio than any file has.

        Without a table libsndfile guesses the length from the first frame's bit rate and stops
        there, which can lose most of a variable-rate file.
        """
        frame = self._frame
        header = bytes([0xFF, frame[1] | 0x01, 0x90 | frame[2] & 0x0C, frame[3]])
        size = (144 * 128_000 if self._mpeg1 else 72 * 80_000) // rate  # bit rate number 9
        table = struct.pack(">4s2I", b"Xing", 1, 1 << 30)
        return (header.ljust(self._table, b"\0") + table).ljust(size, b"\0")
