"""Sounds and tags to make files from, and a way to find a sound in a recording."""

import io

import numpy as np
import soundfile

RATE = 16000
COVER = b"ID3\3\0\0\0\4\0\0" + np.random.default_rng(1).bytes(1 << 16)
ID3V1 = b"TAG" + b"a title".ljust(125, b"\0")


def encoded(kind, sound, rate=RATE, subtype=None):
    file = io.BytesIO()
    kind, subtype = ("ogg", "OPUS") if kind == "opus" else (kind, subtype)
    soundfile.write(file, sound, rate, subtype, format=kind)
    return file.getvalue()


def sweep(pitch, seconds=1.0, rate=RATE):
    """Unlike a tone it matches itself at one shift only."""
    times = np.arange(round(seconds * rate)) / rate
    return 0.5 * np.sin(2 * np.pi * pitch * times * (1 + times)) * np.sin(np.pi * times / seconds)


def start_of(sound, audio):
    """The second at which `audio` holds `sound`."""
    size = len(audio) + len(sound)
    match = np.fft.irfft(np.fft.rfft(audio, size) * np.fft.rfft(sound, size).conj(), size)
    assert match.max() > 0.8 * sound @ sound
    return ((match.argmax() + len(sound)) % size - len(sound)) / RATE
