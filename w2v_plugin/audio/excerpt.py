"""Tells recordings apart by a short excerpt, without decoding them.

Checkpoints record these hashes, so what is read and how it is hashed must not change.
"""

from __future__ import annotations

import hashlib
from contextlib import ExitStack

import numpy as np
import soundfile

from w2v_plugin.audio.recording import AudioError
from w2v_plugin.audio.sndfile import open_sound
from w2v_plugin.audio.source import Source, open_source
from w2v_plugin.audio.tags import after_tags
from w2v_plugin.audio.wav import plain_header

# WAV, RF64, Wave64, FLAC, AIFF, SPHERE, AU and CAF, in which libsndfile seeks to an exact sample.
_LOSSLESS = (b"RIFF", b"RF64", b"riff", b"fLaC", b"FORM", b"NIST", b".snd", b"caff")
_EXCERPT_SAMPLES, _EXCERPT_BYTES = 256, 1024
# At 16 kHz. A thinner MP3 than this (4 kbit/s) ends before its excerpt, and is decoded whole.
_SAMPLES_PER_BYTE = 32


def hash_excerpt(location: str, samples: int) -> int:
    """Returns a positive hash of the length and of an excerpt, or 0 if the file is unreadable."""
    try:
        with ExitStack() as stack:
            excerpt = _read_excerpt(open_source(location, None, stack), samples, stack)
    except (AudioError, OSError, soundfile.SoundFileError):
        return 0
    digest = hashlib.blake2b(b"%d %b" % (samples, excerpt), digest_size=7).digest()
    return 1 + int.from_bytes(digest, "little")


def _read_excerpt(source: Source, samples: int, stack: ExitStack) -> bytes:
    """Returns the middle samples of a lossless file, whatever its container.

    Other files give bytes, since their decoders take far longer to start. An MP3 gives them from a
    place that its tags do not shift.
    """
    if start := after_tags(source):
        source = source.part(start, source.size)
    if plain := plain_header(source):  # as below, at a fraction of libsndfile's cost
        total, width = plain.samples or 0, 2 * plain.channels
        middle = source.read(source.size - (total - total // 2) * width, _EXCERPT_SAMPLES * width)
        return (np.frombuffer(middle, "<i2") / np.float32(32768)).tobytes()
    sound = open_sound(source, stack) if source.head.startswith(_LOSSLESS) else None
    if sound is not None and soundfile.SoundFile.seekable(sound):  # ours always says no
        sound.seek(sound.frames // 2)
        return sound.read(_EXCERPT_SAMPLES, "float32").tobytes()
    is_mp3 = source.head.startswith(b"\xff")
    place = samples // _SAMPLES_PER_BYTE if is_mp3 else 3 * source.size // 4
    return source.read(place, _EXCERPT_BYTES)
