"""A small clean data folder, and ways to spoil it."""

import os
import shutil
import subprocess
import time
import zipfile

import numpy as np
import pytest
import soundfile

from w2v_plugin.corpus.split import load_split
from w2v_plugin.errors import InputError
from w2v_plugin.text.labels import read_dictionary

NAMES = ["a.wav", "b.wav", "c.wav"]
SAMPLES = [16000, 12000, 20000]
PITCHES = [220, 330, 440]
LINES = ["H E L L O |", "C A F É | O L É |", "A | H A L L |"]
SYMBOLS = ["|", "L", "A", "H", "O", "É", "E", "C", "F"]

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")


def tone(pitch=220, seconds=1.0, rate=16000):
    """Worked out afresh at each rate, so it is an oracle for resampling."""
    times = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * pitch * times) * np.sin(np.pi * times / seconds)).astype("f")


def ffmpeg(source, options, target):
    """Converts a file; a target of "-" gives what ffmpeg writes when it cannot seek."""
    command = ["ffmpeg", "-v", "error", "-i", source, *options.split(), target]
    return subprocess.check_output(command, stdin=subprocess.DEVNULL)


class Folder:
    def __init__(self, path):
        self.path = path
        self.audio = path / "audio"
        self.audio.mkdir(parents=True)
        for name, samples, pitch in zip(NAMES, SAMPLES, PITCHES, strict=True):
            soundfile.write(self.audio / name, tone(pitch, samples / 16000), 16000)
        self.manifest()
        self.write("train.ltr", LINES)
        self.write("dict.ltr.txt", [f"{symbol} {9 - n}" for n, symbol in enumerate(SYMBOLS)])

    def write(self, name, lines):
        (self.path / name).write_bytes("".join(f"{line}\n" for line in lines).encode())

    def manifest(self, names=NAMES, counts=SAMPLES, split="train"):
        rows = [f"{name}\t{count}" for name, count in zip(names, counts, strict=True)]
        self.write(f"{split}.tsv", [self.audio, *rows])

    def edit(self, name, change):
        """Rewrites a text file with `change(text)`, which gives text or bytes."""
        changed = change((self.path / name).read_bytes().decode())
        (self.path / name).write_bytes(changed.encode() if isinstance(changed, str) else changed)

    def zip(self, names=NAMES, compression=zipfile.ZIP_STORED):
        """Archives the audio, and returns each entry's offset and length."""
        with zipfile.ZipFile(self.audio / "all.zip", "w", compression) as archive:
            for name in names:
                archive.write(self.audio / name, name)
        return [
            (entry.header_offset + 30 + len(entry.filename), entry.compress_size)
            for entry in archive.infolist()
        ]

    def age(self):
        """Makes the audio old enough for its headers to be remembered."""
        for path in self.audio.iterdir():
            os.utime(path, (time.time() - 60,) * 2)

    def load(self, split="train", **options):
        vocabulary = read_dictionary(self.path / "dict.ltr.txt")
        return load_split(self.path, split, "ltr", vocabulary, **options)

    def refusal(self, **options):
        with pytest.raises(InputError) as caught:
            self.load(**options)
        return str(caught.value)


def assert_clean(split, tolerance=1e-4):
    """The split holds what a fresh `Folder` was written from."""
    assert split.samples.tolist() == SAMPLES
    assert split.label_counts.tolist() == [6, 9, 7]
    assert split.repeats.tolist() == [1, 0, 1]
    for index, line in enumerate(LINES):
        assert split.symbols(index) == line.split()
        assert split.labels(index).tolist() == [4 + SYMBOLS.index(s) for s in line.split()]
        audio = split.audio(index)
        assert audio.dtype == np.float32
        expected = tone(PITCHES[index], SAMPLES[index] / 16000)
        np.testing.assert_allclose(audio, expected, atol=tolerance)


def assert_mentions(message, *parts):
    assert [part for part in parts if part not in message] == [], message
