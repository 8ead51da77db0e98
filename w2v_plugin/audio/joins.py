"""Splits files that were joined end to end, in one format or in several.

libsndfile and FFmpeg mostly read the first alone, or turn the rest into noise. FFmpeg also loses a
second FLAC of another rate, and refuses such an Ogg link. The bytes consumed do not show the loss,
as FFmpeg consumes all that follows FLAC, MP3 or a piped WAV. So a file is searched for the start of
another, unless its header accounts for its size.

Most formats start with a signature. MP3, MP2, AAC, AC-3 and DTS are bare frames, which a container
may hold too, so they are another file only after the first one's end.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Literal

import numpy as np

from w2v_plugin.audio import headers
from w2v_plugin.audio.files import Source
from w2v_plugin.audio.headers import ID3V1_BYTES, KILOBITS, MP2_SIZES, MP3_SIZES, after_tags

# The format, three fixed bytes, their place in the file, and the pattern from its first byte.
_SIGNATURES = (
    ("wav", b"RIF", 0, rb"RIF[FX]....WAVE"),
    ("wav", b"RF6", 0, rb"RF64....WAVE"),
    ("w64", b"rif", 0, rb"riff\x2e\x91\xcf\x11"),
    ("avi", b"RIF", 0, rb"RIFF....AVI "),
    ("aiff", b"FOR", 0, rb"FORM....AIF[FC]"),
    ("au", b".sn", 0, rb"\.snd\0\0......\0\0\0"),
    ("caf", b"caf", 0, rb"caff\0\x01\0\0desc"),
    ("sphere", b"NIS", 0, rb"NIST_1A\n"),
    ("flac", b"fLa", 0, rb'fLaC[\0\x80]\0\0"'),
    ("ogg", b"Ogg", 0, rb"OggS\0\x02\0{8}"),
    ("mp4", b"fty", 4, rb"\0\0..ftyp[ -~]{4}"),
    ("matroska", b"\x1a\x45\xdf", 0, rb"\x1a\x45\xdf\xa3.{1,40}?\x42\x82.{1,8}?(matroska|webm)"),
    ("asf", b"\x30\x26\xb2", 0, rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11\xa6\xd9"),
    ("flv", b"FLV", 0, rb"FLV\x01[\x01\x04\x05]\0{3}\x09\0{4}"),
    ("rm", b".RM", 0, rb"\.RMF\0\0\0"),
    ("amr", b"#!A", 0, rb"#!AMR(-WB)?\n"),
    ("ape", b"MAC", 0, rb"MAC .[\x0e-\x10]..\x34\0\0\0"),
    ("tta", b"TTA", 0, rb"TTA1\x01\0.\0"),
    # The block at sample 0 that has the flag of the first channels.
    ("wavpack", b"wvp", 0, rb"wvpk.....\x04.{6}\0{4}.{5}[\x08-\x0f\x18-\x1f]"),
    ("mxf", b"\x06\x0e\x2b", 0, rb"\x06\x0e\x2b\x34\x02\x05\x01\x01\x0d\x01\x02\x01\x01\x02"),
    ("mpegts", b"G@\0", 0, rb"G@\0.{185}(G.{187}){2}G"),
    ("mpegts", b"G@\x11", 0, rb"G@\x11.{185}(G.{187}){2}G"),
    ("mpegts", b"G@\0", 4, rb"....G@\0.{189}(G.{191}){2}G"),
    ("mpegts", b"G@\x11", 4, rb"....G@\x11.{189}(G.{191}){2}G"),
    ("mpeg", b"\0\x01\xba", 1, rb"\0\0\x01\xba.{8,17}\0\0\x01\xbb"),
    ("dts", b"\x7f\xfe\x80", 0, rb"\x7f\xfe\x80\x01[\xfc\xfd]"),
    ("id3", b"ID3", 0, rb"ID3[\x02-\x04]\0.[\0-\x7f]{4}"),
)
# The first three bytes of a frame -> its format. ADTS may also start FF F8, but so does FLAC.
_FRAME_STARTS = {
    **dict.fromkeys(MP3_SIZES, "mp3"),
    **dict.fromkeys(MP2_SIZES, "mp2"),
    **{bytes([0xFF, b, c]): "aac" for b in (0xF0, 0xF1, 0xF9) for c in range(4, 0xC0)},
    **{bytes([0x0B, 0x77, c]): "ac3" for c in range(256)},
}
FRAMES = frozenset(_FRAME_STARTS.values())
_FRAMED, _BROADCASTS = FRAMES | {"dts"}, {"mpegts", "mpeg"}
_FRAMED_WAV = re.compile(rb"(?s)fmt ....([\x50\x55\xff]\0|[\0\x01]\x20)")  # MP2 to DTS
# So many frames and bytes in a row do not occur by chance, or inside one packet of MPEG-TS.
_RUN_FRAMES, _RUN_BYTES, _LONGEST_FRAME = 4, 400, 8192
_LONGEST_LEAD, _STRAY_BYTES = 4, 4096
_BOX_NAME = re.compile(rb"[ -~]{4}")

_PATTERNS: dict[bytes, list[tuple[str, int, re.Pattern[bytes]]]] = {}
for _format, _fixed, _lead, _pattern in _SIGNATURES:
    _PATTERNS.setdefault(_fixed, []).append((_format, _lead, re.compile(_pattern, re.DOTALL)))
# Which pairs of bytes can be the first and second, and which the second and third, of those three.
_PAIRS = np.zeros((2, 1 << 16), bool)
for _fixed in (*_PATTERNS, *_FRAME_STARTS):
    _PAIRS[0, _fixed[0] | _fixed[1] << 8] = _PAIRS[1, _fixed[1] | _fixed[2] << 8] = True


def find_joins(source: Source) -> list[int]:
    """Returns the offsets at which further files start."""
    joins, rest = [0], source
    while size := _first_size(rest):
        joins.append(joins[-1] + size)
        rest = source.part(joins[-1], source.size)
    return joins[1:]


def _first_size(source: Source) -> int | None:
    """Returns the number of bytes before the second file and its tags, if there is one."""
    if (skipped := after_tags(source)) >= source.size:
        return None
    source = source.part(skipped, source.size) if skipped else source
    if format := format_at(source, 0):
        inner = {format} & (_FRAMED | _BROADCASTS)  # formats whose starts recur within the file
        body, end = _extent(source, format)
    else:  # a recorded stream may be cut anywhere, and other files may follow stray bytes
        offset, format = next(find_starts(source), (source.size, ""))
        if not format:
            return None
        offset, format = (offset, format) if offset < _STRAY_BYTES else (0, "")
        inner, body = _BROADCASTS | ({format} & _FRAMED), offset + 1
        end = body if format in FRAMES else None
    if end is not None and end > body and source.size - end in (0, ID3V1_BYTES):
        return None
    tag = after_tag = -1
    for offset, found in find_starts(source, body):
        if found == "id3":
            tag, after_tag = offset, after_tags(source, offset)
        elif found not in inner and (found not in _FRAMED or (end is not None and offset >= end)):
            return skipped + (tag if offset == after_tag else offset)
    return None


def _extent(source: Source, format: str) -> tuple[int, int | None]:
    """Returns where a file's headers end, which may quote another format's, and where it does.

    A file that states no size, or more than is there, ends with its headers if it cannot hold bare
    frames. If it can, its end is None.
    """

    def number(offset: int, width: int, order: Literal["big", "little"] = "big") -> int:
        return int.from_bytes(source.read(offset, width), order)

    body, end, holds_frames = 1, 0, False
    match format:
        case "wav":
            body, end = headers.wav_data(source) or (12, 12)
            if end < source.size and (source.size - end) % (1 << 32) == 0:  # the size wrapped round
                end = source.size
            while end < source.size:
                end += source.read(end, 1) == b"\0"  # most writers pad a chunk of odd size
                if not (size := headers.wav_chunk_size(source, end)):
                    break
                end += 8 + size
            holds_frames = bool(_FRAMED_WAV.match(source.head, 12))
        case "w64":
            body, end = 40, number(16, 8, "little")
        case "aiff":
            body, end = 12, 8 + number(4, 4)
            end += source.read(end, 1) == b"\0"
        case "au":
            body, end = 24, number(4, 4) + number(8, 4)
        case "sphere":
            fields = (b"sample_count", b"sample_n_bytes", b"channel_count")
            body, end = 1024, 1024 + math.prod(headers.sphere_field(source, f) for f in fields)
        case "caf":
            body = end = 8
            while _BOX_NAME.match(source.read(end, 4)):
                if (after := end + 12 + number(end + 4, 8)) > source.size:
                    break
                end = after
            end += source.read(end, 2) == b"\0"  # a padding byte
        case "mp4":  # a run of boxes, of which only the first is `ftyp`
            body = 8
            while _BOX_NAME.match(name := source.read(end + 4, 4)):
                if end and name == b"ftyp":
                    break
                size = number(end + 8, 8) if number(end, 4) == 1 else number(end, 4)
                if not 8 <= size <= source.size - end:
                    return body, None if name == b"mdat" else end
                end += size
        case "flac":  # a second stream of as many frames ends with the same frame number
            body = headers.flac_body(source)
            if is_whole_flac(source) and max(source.find(headers.FLAC)) < body:
                end = source.size
        case "mp3":
            end = headers.xing_table(source, 0).size
        case "ogg":
            body, end, _ = headers.first_ogg_link(source)
        case "matroska":
            body = next(source.find(b"\x1f\x43\xb6\x75"), 0) + 1  # the first cluster
            end, holds_frames = headers.container_size(source.head), True
        case "wavpack":  # the first block keeps the header of the WAV that it was made from
            body = 8 + number(4, 4, "little")
        case "ape":  # it keeps that header too, as the last of four parts before the frames
            body = sum(number(place, 4, "little") for place in (8, 12, 16, 20))
        case _:
            holds_frames = format not in (*_FRAMED, "amr", "tta")
    if body < end <= source.size:
        return body, end
    return body, None if holds_frames else body


def is_whole_flac(source: Source) -> bool:
    """Whether this is FLAC that ends with the last frame that its header counts, or with tags.

    This reads a few kilobytes, and may miss a second file with as many frames as the first.
    """
    last = headers.last_flac_frame(source) if source.head.startswith(headers.FLAC) else None
    return last is not None and all(found == "id3" for _, found in find_starts(source, last))


def format_at(source: Source, offset: int) -> str:
    """Returns the format of the file that starts exactly here, or ""."""
    head = source.read(offset, 1024)
    for place in (0, 1, 4):
        for format, lead, pattern in _PATTERNS.get(head[place : place + 3], ()):
            if lead == place and pattern.match(head):
                return format
    return _frame_format(head)


def find_starts(source: Source, offset: int = 0) -> Iterator[tuple[int, str]]:
    """Yields the offset and format of each signature and run of frames, except inside ID3 tags."""
    for first, chunk, length in source.chunks(offset, _RUN_FRAMES * _LONGEST_FRAME):
        for place in _candidates(chunk, length + _LONGEST_LEAD):
            start, format = _start_at(chunk, place) if first + place >= offset else (0, "")
            if format and start < length:
                if format == "id3":
                    offset = after_tags(source, first + start)
                yield first + start, format


def _candidates(chunk: bytes, length: int) -> list[int]:
    """Returns the places worth a closer look. One regular expression is several times slower."""
    if len(chunk) < 3:
        return []
    pairs: np.ndarray = np.ndarray(len(chunk) - 1, "<u2", chunk, strides=(1,))
    places = np.flatnonzero(_PAIRS[0].take(pairs[: min(length, len(pairs) - 1)]))
    return places[_PAIRS[1].take(pairs[places + 1])].tolist()


def _start_at(chunk: bytes, start: int) -> tuple[int, str]:
    """Returns the start and format of the signature or run of frames at a candidate, or ""."""
    for format, lead, pattern in _PATTERNS.get(chunk[start : start + 3], ()):
        if start >= lead and pattern.match(chunk, start - lead):
            return start - lead, format
    format, place, count = _frame_format(chunk[start : start + 6]), start, 0
    while format and (count < _RUN_FRAMES or place - start < _RUN_BYTES):
        header = chunk[place : place + 6]
        is_alike = _frame_format(header) == format and header[1] | 1 == chunk[start + 1] | 1
        if not is_alike or (size := _frame_size(format, header)) < 7:
            return start, ""
        place, count = place + size, count + 1
    return start, format


def _frame_format(head: bytes) -> str:
    return _FRAME_STARTS.get(head[:3], "") if len(head) >= 6 else ""


def _frame_size(format: str, header: bytes) -> int:
    if format == "aac":
        return int.from_bytes(header[3:6], "big") >> 5 & 0x1FFF
    if format != "ac3":
        return (MP3_SIZES if format == "mp3" else MP2_SIZES)[header[:3]]
    if header[5] >> 3 > 10:  # E-AC-3 states its size in words of 16 bits
        return 2 * (int.from_bytes(header[2:4], "big") & 0x7FF) + 2
    rate, code = divmod(header[4], 64)
    if rate == 3 or code >= 2 * len(KILOBITS):
        return 0
    words = KILOBITS[code // 2] * 96_000 // (48000, 44100, 32000)[rate]
    return 2 * (words + (code % 2 if rate == 1 else 0))
