"""Finds known clips within other recordings, also after cutting, resampling or lossy encoding.

A frame's fingerprint has a bit for each pair of neighbouring frequency bands, which says whether
the difference of their energies has just risen (Haitsma and Kalker, 2002). Most of these bits
survive such changes. A frame that differs in at most one bit proposes a place, and the clip is
there if most bits of a run of frames agree too. Another take of the words agrees in far fewer.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

RATE = 16000

_WINDOW, _HOP = 2048, 160
_LAG = 4  # frames over which a rise is taken
_STRIDE = 2  # frames of a recording for each one of a known clip
_BITS = 30
_LOWEST, _HIGHEST = 300, 3400  # Hz, which a telephone passes
_QUIET = 1e-3  # of a clip's loudest frame; the bits of a quieter one are those of its noise
_MOST_WRONG = 0.25  # of the bits
_FEWEST_FRAMES = 10  # loud ones that must overlap, unless the clip has fewer
_COMPARED_FRAMES = 40  # in a row, as a recording may have only a part of the clip
_MOST_PROPOSALS = 64  # for one frame, as a steady tone has the same bits everywhere
_AT_ONCE = 4096  # frames

_EDGES = np.geomspace(_LOWEST, _HIGHEST, _BITS + 2) * _WINDOW / RATE
_BANDS = torch.from_numpy(np.digitize(np.arange(_WINDOW // 2 + 1), _EDGES))
_FLIPS = np.append(0, 1 << np.arange(_BITS)).astype(np.uint32)


class Match(NamedTuple):
    """Where a known clip lies in a recording, in seconds. It may reach past either end."""

    clip: int
    start: float
    end: float


def _band_energies(frames: torch.Tensor) -> torch.Tensor:
    spectra = torch.fft.rfft(frames * torch.hann_window(_WINDOW))
    powers = spectra.real**2 + spectra.imag**2
    return torch.zeros(len(frames), _BITS + 3).index_add_(1, _BANDS, powers)[:, 1:-1]


def _fingerprints(audio: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bits and the energy of every `stride`th frame."""
    if len(audio) < _WINDOW + _LAG * _HOP:
        return np.zeros(0, np.uint32), np.zeros(0, np.float32)
    frames = torch.from_numpy(audio).unfold(0, _WINDOW, stride * _HOP)
    bands = torch.cat([_band_energies(part) for part in frames.split(_AT_ONCE)]).numpy()
    slopes, lag = np.diff(bands), _LAG // stride
    bits = (slopes[lag:] > slopes[:-lag]) @ (1 << np.arange(_BITS))
    return bits.astype(np.uint32), bands[lag:].sum(1)


class KnownSounds:
    """The fingerprints of some clips, which are numbered in order. All audio is at `RATE`."""

    def __init__(self, clips: Iterable[np.ndarray]) -> None:
        self._seconds: list[float] = []
        frames, bits = [], []
        for audio in clips:
            own, energy = _fingerprints(audio, _STRIDE)
            loud = np.flatnonzero(energy > _QUIET * energy.max(initial=0))
            frames.append((_STRIDE * loud).astype(np.int32))
            bits.append(own[loud])
            self._seconds.append(len(audio) / RATE)
        self._bounds = np.cumsum([0, *map(len, bits)])
        self._frames, self._bits = np.concatenate(frames), np.concatenate(bits)
        self._order = np.argsort(self._bits)
        self._sorted = self._bits[self._order]

    def find(self, audio: np.ndarray) -> list[Match]:
        """Returns each place at which the recording has a known clip, or a part of one."""
        bits, _ = _fingerprints(audio, 1)
        found: list[Match] = []
        for clip, offset in sorted({*self._proposals(bits)}):
            start = offset * _HOP / RATE
            if found and found[-1].clip == clip and start < found[-1].start + _WINDOW / RATE:
                continue
            if self._agrees(clip, offset, bits):
                found.append(Match(clip, start, start + self._seconds[clip]))
        return found

    def _proposals(self, bits: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yields a clip, and the frame at which it would start, for each pair of like frames."""
        for keys in (bits ^ flip for flip in _FLIPS):
            firsts, stops = self._sorted.searchsorted(keys), self._sorted.searchsorted(keys + 1)
            for frame in np.flatnonzero(stops > firsts).tolist():
                places = self._order[firsts[frame] : stops[frame]][:_MOST_PROPOSALS]
                clips = self._bounds.searchsorted(places, "right") - 1
                yield from zip(clips.tolist(), (frame - self._frames[places]).tolist(), strict=True)

    def _agrees(self, clip: int, offset: int, bits: np.ndarray) -> bool:
        own = slice(*self._bounds[clip : clip + 2])
        frames = self._frames[own] + offset
        inside = (frames >= 0) & (frames < len(bits))
        differences = self._bits[own][inside] ^ bits[frames[inside]]
        if len(differences) < min(_FEWEST_FRAMES, len(frames)):
            return False
        wrong = np.unpackbits(differences.view(np.uint8)).reshape(len(differences), -1).sum(1)
        windows = np.convolve(wrong, np.ones(width := min(len(wrong), _COMPARED_FRAMES)), "valid")
        return bool(windows.min() <= _MOST_WRONG * _BITS * width)
