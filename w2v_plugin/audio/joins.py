"""Where further files start in AIFF, CAF, AU, MP4, Matroska, ASF and FLV that were joined.

libsndfile and FFmpeg read only the first of them, and give no sign of the rest. In Matroska, FFmpeg
reads on, but with the first part's codec and rate, which can turn the rest into noise.
"""

from __future__ import annotations

import re

from w2v_plugin.audio.source import Source

# These may be written as a stream, with no size to go by, but their first bytes occur nowhere else.
_ASF = re.escape(bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c"))
_FLV = rb"FLV\x01[\x01\x04\x05]\x00{3}\x09\x00{4}"
_MATROSKA = rb"\x1a\x45\xdf\xa3.{1,40}?\x42\x82.{1,8}?(?:matroska|webm)"


def joins(source: Source) -> list[int]:
    head = source.head
    if head[4:8] == b"ftyp":
        return _mp4_joins(source)
    for start in (_ASF, _FLV, _MATROSKA):
        if re.match(start, head, re.DOTALL):
            return list(source.find(start))[1:]
    starts = [0]
    while (end := _stated_end(source, starts[-1])) and source.read(end, 4) == head[:4]:
        starts.append(end)
    return starts[1:]


def _stated_end(source: Source, start: int) -> int | None:
    name, first, second = source.read(start, 4), start + 4, start + 8
    if name == b"FORM":
        end = second + _number(source, first, 4)
        return end + (source.read(end, 1) == b"\0")
    if name == b".snd" and (header := _number(source, first, 4)):
        return start + header + _number(source, second, 4)
    if name == b"caff":
        end = second
        while source.read(end, 4).isalpha() and source.read(end, 4) != name:
            end += 12 + _number(source, end + 4, 8)
        return end
    return None


def _mp4_joins(source: Source) -> list[int]:
    """Each file is a run of boxes, of which the first is `ftyp`."""
    starts, offset = [], 0
    while size := _number(source, offset, 4):
        if offset and source.read(offset + 4, 4) == b"ftyp":
            starts.append(offset)
        size = _number(source, offset + 8, 8) if size == 1 else size
        if size < 8:
            break
        offset += size
    return starts


def _number(source: Source, offset: int, width: int) -> int:
    return int.from_bytes(source.read(offset, width), "big")
