"""WAV files that hold more than their header says: never closed, over 4 GiB, or joined.

libsndfile and FFmpeg both stop at the stated size.
"""

from __future__ import annotations

import re
import struct
from contextlib import ExitStack

import soundfile

from w2v_plugin.audio import pyav
from w2v_plugin.audio.recording import Recording
from w2v_plugin.audio.sndfile import open_sound, recording_of
from w2v_plugin.audio.source import Source
from w2v_plugin.audio.tags import TAG_STARTS, after_tags

MAGIC = (b"RIFF", b"RF64")

_CHUNK_NAME = re.compile(rb"[\w ]{4}")
_STRAY_BYTES = 64  # some writers leave a few after the samples
_LONGEST_PADDING = 1 << 16


def plain_header(source: Source) -> Recording | None:
    """Without its blocks, a file of 16-bit samples that end with it, as most of a corpus's do."""
    data = _data(source, 0)
    if not data or data[1] != source.size or source.head[12:22] != b"fmt \x10\0\0\0\1\0":
        return None
    channels, rate, frame_bytes, bits = struct.unpack_from("<Hi4xHH", source.head, 22)
    if not (channels in (1, 2) and rate > 0 and (frame_bytes, bits) == (2 * channels, 16)):
        return None
    return Recording(rate, channels, (data[1] - data[0]) // frame_bytes, iter(()))


def joins(source: Source) -> list[int]:
    """Where further WAV files start."""
    starts, offset = [], 0
    while data := _data(source, offset):
        if (offset := data[1]) >= source.size:
            break
        while (size := _chunk_size(source, offset := _aligned(source, offset))) is not None:
            offset += 8 + size
        offset = after_tags(source, offset)
        if not _starts_file(source, offset):
            break
        starts.append(offset)
    return starts


def open_wav(source: Source, stack: ExitStack) -> Recording:
    sound, data = open_sound(source, stack), _data(source, 0)
    overruns = data is not None and _holds_samples(source, data[1])
    # libsndfile only estimates the length of MP3 in a WAV.
    if sound and not sound.subtype.startswith("MPEG"):
        if not (data and overruns):
            return recording_of(sound, source)
        if soundfile.check_format("RAW", sound.subtype) and sound.subtype != "GSM610":
            bare = source.part(data[0], source.size)
            layout = {"samplerate": sound.samplerate, "channels": sound.channels, "format": "RAW"}
            if sound := open_sound(bare, stack, subtype=sound.subtype, endian="LITTLE", **layout):
                return recording_of(sound, bare)
    return pyav.open_container(source, stack, ignore_length=str(int(overruns)))


def _starts_file(source: Source, offset: int) -> bool:
    head = source.read(offset, 12)
    return head.startswith(MAGIC) and head[8:] == b"WAVE"


def _data(source: Source, start: int) -> tuple[int, int] | None:
    """Where the samples of the file at `start` begin, and where its header says that they end."""
    if not _starts_file(source, start):
        return None
    offset, long_size = start + 12, None
    while len(header := source.read(offset, 8)) == 8 and _CHUNK_NAME.match(header):
        name, size = struct.unpack("<4sI", header)
        offset += 8
        if name == b"ds64":
            long_size = int.from_bytes(source.read(offset + 8, 8), "little")
        elif name == b"data":
            return offset, offset + (size if long_size is None else long_size)
        offset += size + size % 2
    return None


def _aligned(source: Source, offset: int) -> int:
    """Most writers, but not all, put a zero after a chunk of odd size."""
    return offset + (source.read(offset, 1) == b"\0")


def _chunk_size(source: Source, offset: int) -> int | None:
    header = source.read(offset, 8)
    if len(header) < 8 or not _CHUNK_NAME.match(header) or header.startswith(MAGIC):
        return None
    size = int.from_bytes(header[4:], "little")
    return size if offset + 8 + size <= source.size else None


def _holds_samples(source: Source, offset: int) -> bool:
    """Whether what follows the stated end is neither a chunk, nor a tag, nor padding."""
    length = source.size - offset
    if length <= _STRAY_BYTES:
        return False
    for place in (offset, offset + 1):
        named = source.read(place, 16).startswith((*TAG_STARTS, b"LIST", b"id3 "))
        if named or _chunk_size(source, place) is not None:
            return False
    return length > _LONGEST_PADDING or any(source.read(offset, length))
