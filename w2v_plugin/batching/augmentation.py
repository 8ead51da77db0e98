"""Varies a training clip's speed, background and loudness, in that order.

Nothing here has state: a `Take` holds all that decides the result, so a run resumes exactly,
whatever its threads and devices.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import soxr

from w2v_plugin.audio.resampling import fit
from w2v_plugin.batching.noise import Noise


class Take(NamedTuple):
    """One use of a clip."""

    clip: int
    frames: int  # at this speed
    speed: float
    seed: tuple[int, int]  # of the gain and the noise


def samples_at(samples: Any, speed: Any) -> Any:
    """A clip's length when played so much faster; takes numbers or numpy arrays."""
    return np.rint(samples / speed).astype(np.int64)


@dataclass(frozen=True)
class Augmentation:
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
