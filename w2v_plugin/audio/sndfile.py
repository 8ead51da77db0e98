"""Decodes with libsndfile, which is quick and exact where a file's header is right."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import soundfile

from w2v_plugin.audio import recording
from w2v_plugin.audio.recording import AudioError, Recording, truncated
from w2v_plugin.audio.source import Source

_UNKNOWN_LENGTH = 1 << 62
# libsndfile reads a short file without complaint, and tells only its log.
_SHORTFALL = re.compile(
    r"^\s*(?:data|SSND|Data Size|riff|Riff size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE
)
# Programs that write to a pipe cannot go back to fill in the size, and leave one near these.
_PLACEHOLDER_SIZES = (0x7F000000, 1 << 31, 1 << 32, 1 << 63)
_SPHERE_COUNT = re.compile(rb"\nsample_count -i (\d{1,18})\s")


class Sound(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Else soundfile seeks after each read, which jolts MP3 and fails on streamed FLAC."""
        return False


def open_sound(source: Source, stack: ExitStack, **layout: Any) -> Sound | None:
    """None if libsndfile does not know the format. Bare samples need their `layout`."""
    try:
        file = os.fsencode(source.path) if source.path else source.open()
        return stack.enter_context(Sound(file, **layout))
    except (soundfile.SoundFileError, TypeError):  # TypeError: a .raw file, which has no header
        return None


def recording_of(sound: Sound, source: Source) -> Recording:
    if evidence := _shortfall(sound.extra_info, source.head, sound.frames):
        raise truncated(source.location, evidence)
    samples = sound.frames if sound.frames < _UNKNOWN_LENGTH else None
    return Recording(sound.samplerate, sound.channels, samples, _blocks(sound, source.location))


def _shortfall(log: str, head: bytes, samples: int) -> str | None:
    """How a file falls short of its header, from libsndfile's log and the file's first bytes."""
    for match in _SHORTFALL.finditer(log) if "(should be" in log else ():
        stated, present = int(match[1]), int(match[2])
        placeholder = any(abs(stated - size) <= 1 << 16 for size in _PLACEHOLDER_SIZES)
        if stated > present + 1 and not placeholder:  # writers disagree about one padding byte
            return f"{present:,} of {stated:,} bytes are there"
    count = _SPHERE_COUNT.search(head, 0, 1024) if head.startswith(b"NIST_1A") else None
    if count and int(count[1]) > samples:
        return f"{samples:,} of {int(count[1]):,} samples are there"
    return None


def _blocks(sound: Sound, location: str) -> Iterator[np.ndarray]:
    size = min(recording.BLOCK_VALUES // sound.channels, sound.frames)
    done = 0
    try:
        while len(block := sound.read(size, dtype="float32", always_2d=True)):
            done += len(block)
            yield block
    except soundfile.SoundFileError as error:
        raise AudioError(location, f"is truncated or damaged ({error}). Copy it again.") from None
    if done < sound.frames < _UNKNOWN_LENGTH:
        raise truncated(location, f"{done:,} of {sound.frames:,} samples are there")
