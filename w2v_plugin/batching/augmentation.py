"""Varies a training clip's speed, background and loudness, in that order.

Nothing here has state: a `Take` holds all that decides the result, so a run resumes exactly,
whatever its threads and devices.
"""

from __future__ import annotations

import random
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soxr

from w2v_plugin.audio.files import find_recordings
from w2v_plugin.audio.reading import stream_audio
from w2v_plugin.audio.samples import fit
from w2v_plugin.errors import InputError
from w2v_plugin.host import map_ahead

MOST_NOISE_SECONDS = 3600  # 230 MB at 16 kHz
_LEAST_SHARE = 10  # seconds of a recording
_READERS = 4


class Take(NamedTuple):
    """One use of a clip."""

    clip: int
    frames: int  # at this speed
    speed: float
    seed: tuple[int, int]  # of the gain and the noise


@dataclass(frozen=True)
class Augmentation:
    """How clips are varied. By default they are not."""

    speeds: tuple[float, ...] = (1.0,)  # each is as likely as the others
    gain_db: float = 0.0  # the most, up or down
    noise: Noise | None = None

    @property
    def cacheable(self) -> bool:
        """Whether a clip and its speed alone decide the samples."""
        return not self.gain_db and self.noise is None

    def apply(self, audio: np.ndarray, rate: int, take: Take) -> np.ndarray:
        if take.speed != 1:  # as a tape would be, so the pitch moves too
            length = int(samples_at(len(audio), take.speed))
            audio = fit(soxr.resample(audio, rate * take.speed, rate), length)
        if self.noise is not None:
            audio = self.noise.add(audio, np.random.default_rng([*take.seed, 0]))
        if self.gain_db:
            decibels = np.random.default_rng([*take.seed, 1]).uniform(-self.gain_db, self.gain_db)
            limit = max(1.0, float(np.abs(audio).max()))  # a float file may be past full scale
            audio = np.clip(audio * np.float32(10 ** (decibels / 20)), -limit, limit)
        return audio


def samples_at(samples: Any, speed: Any) -> Any:
    """Returns a clip's length when played so much faster; takes numbers or numpy arrays."""
    return np.rint(samples / speed).astype(np.int64)


@dataclass(frozen=True)
class Noise:
    """Background sound from a folder of recordings, held in a bounded amount of memory."""

    recordings: list[np.ndarray] = field(repr=False)
    found: int  # recordings in the folder
    chance: float  # that a clip gets noise
    snr_db: tuple[float, float]  # the lowest and highest ratio of a clip's power to the noise's

    def add(self, audio: np.ndarray, draw: np.random.Generator) -> np.ndarray:
        """Adds a stretch of one recording, which starts again if it ends before the clip."""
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
    """Reads the start of each recording, in equal shares of `MOST_NOISE_SECONDS`.

    If that would leave each too little, some are chosen: the same ones in every run.
    """
    paths = find_recordings(folder)
    share = rate * max(_LEAST_SHARE, MOST_NOISE_SECONDS // len(paths))

    def read(path: Path) -> np.ndarray:
        blocks, size = [], 0
        with closing(stream_audio(str(path), rate)) as stream:
            while size < share and (block := next(stream, None)) is not None:
                blocks.append(block)
                size += len(block)
        return np.concatenate([np.zeros(0, np.float32), *blocks])[:share].copy()

    recordings, size = [], 0
    for audio in map_ahead(read, random.Random(0).sample(paths, len(paths)), _READERS):
        if size + len(audio) > rate * MOST_NOISE_SECONDS:
            break
        if audio.any():
            recordings.append(audio)
            size += len(audio)
    if not recordings:
        raise InputError(f"{folder} holds only silence. Give recordings of noise or music.")
    return Noise(recordings, len(paths), chance, snr_db)
