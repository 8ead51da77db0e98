"""Background sound from a folder of recordings, held in a bounded amount of memory."""

from __future__ import annotations

import random
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from w2v_plugin.audio.folders import find_recordings
from w2v_plugin.audio.reading import stream_audio
from w2v_plugin.errors import InputError
from w2v_plugin.host import map_ahead

MOST_SECONDS = 3600  # 230 MB at 16 kHz
_LEAST_SHARE = 10  # seconds of a recording
_READERS = 4


@dataclass(frozen=True)
class Noise:
    recordings: list[np.ndarray] = field(repr=False)
    found: int  # recordings in the folder
    chance: float  # that a clip gets noise
    snr_db: tuple[float, float]  # the lowest and highest ratio of a clip's power to the noise's

    def add(self, audio: np.ndarray, draw: np.random.Generator) -> np.ndarray:
        """A stretch of one recording, which starts again if it ends before the clip."""
        if draw.random() >= self.chance:
            return audio
        recording = self.recordings[draw.integers(len(self.recordings))]
        start = draw.integers(len(recording))
        noise = recording.take(np.arange(start, start + len(audio)) % len(recording))
        if not (power := _power(noise)):
            return audio
        wanted = _power(audio) / 10 ** (draw.uniform(*self.snr_db) / 10)
        return audio + noise * np.float32(np.sqrt(wanted / power))


def _power(audio: np.ndarray) -> float:
    return float(np.square(audio, dtype=np.float64).mean())


def read_noise(folder: Path, rate: int, chance: float, snr_db: tuple[float, float]) -> Noise:
    """The start of each recording, in equal shares of `MOST_SECONDS`.

    If that would leave each too little, some are chosen: the same ones in every run.
    """
    paths = find_recordings(folder)
    share = rate * max(_LEAST_SHARE, MOST_SECONDS // len(paths))

    def read(path: Path) -> np.ndarray:
        blocks, size = [], 0
        with closing(stream_audio(str(path), rate)) as stream:
            while size < share and (block := next(stream, None)) is not None:
                blocks.append(block)
                size += len(block)
        return np.concatenate([np.zeros(0, np.float32), *blocks])[:share].copy()

    recordings, size = [], 0
    for audio in map_ahead(read, random.Random(0).sample(paths, len(paths)), _READERS):
        if size + len(audio) > rate * MOST_SECONDS:
            break
        if audio.any():
            recordings.append(audio)
            size += len(audio)
    if not recordings:
        raise InputError(f"{folder} holds only silence. Give recordings of noise or music.")
    return Noise(recordings, len(paths), chance, snr_db)
