"""Log-mel features of 16 kHz audio, for the families that have no learnt extractor.

A family writes its front end once, with the operations that numpy and torch share. The loader runs
it in numpy, which starts no threads to compete with the training step. Padded audio from elsewhere
goes through torch, on the device. Both work in float64: the upper bands of upsampled audio lie
100 dB below the rest, and standardising each band magnifies their rounding.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from w2v_plugin.backends.kernels import without_autocast
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layout import PackedAudio, count_to

Array = Any  # of numpy or of torch

RATE, WINDOW, HOP, FFT = 16000, 400, 160, 512
_AT_ONCE = 256  # windows, which then stay in the processor's cache


class MelBank:
    """Computes the energy of each window in each band.

    `spectra` maps (n, 400) samples linearly to (n, 257) amplitudes, and `filters` are (257, bands).
    It is no module, so that casting a model leaves its tables in float64.
    """

    def __init__(self, spectra: Callable[[np.ndarray], np.ndarray], filters: np.ndarray) -> None:
        self._spectra, self._filters = spectra, filters
        self.transform = torch.from_numpy(spectra(np.eye(WINDOW)).view(np.float64))
        self.paired_filters = torch.from_numpy(filters.repeat(2, 0))  # real and imaginary parts

    def __call__(self, samples: Array, count: int) -> Array:
        """Maps (R, N) samples, with zeros after them, to (R, count, bands)."""
        spanned = -(-WINDOW // HOP)
        size = (count + spanned - 1) * HOP
        if isinstance(samples, np.ndarray):
            rows = padded(samples, 0, size)[:, :size]
            return np.stack([self._on_host(row) for row in rows])
        hops = F.pad(samples, (0, size - samples.shape[1])).reshape(samples.shape[0], -1, HOP)
        windows = torch.cat([hops[:, n : n + count] for n in range(spanned)], -1)[..., :WINDOW]
        transform, filters = (x.to(samples.device) for x in (self.transform, self.paired_filters))
        with without_autocast(samples):
            return (windows @ transform).square() @ filters

    def _on_host(self, samples: np.ndarray) -> np.ndarray:
        windows, parts = sliding_window_view(samples, WINDOW)[::HOP], []
        for first in range(0, len(windows), _AT_ONCE):
            power = np.abs(self._spectra(windows[first : first + _AT_ONCE])) ** 2
            parts.append(np.einsum("nf,fb->nb", power, self._filters))  # `@` would start threads
        return np.concatenate(parts)


@dataclass(frozen=True, kw_only=True)
class MelArchitecture(BaseArchitecture):
    """The sizes of a network that reads log-mel features."""

    has_extractor: ClassVar[bool] = False

    bands: int = 80

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.bands <= FFT // 2:
            raise InputError(f"{self.bands} mel bands are not from 1 to {FFT // 2}")

    def mel_bank(self) -> MelBank:
        raise NotImplementedError

    def front_end(self, bank: MelBank, samples: Array, sizes: Array) -> tuple[Array, Array]:
        """Returns the (R, steps, feature_dim) features of padded clips, and the (R,) steps of each.

        `samples` is (R, N) in float64, with N a multiple of `hop` and zeros after a clip's `sizes`.
        """
        raise NotImplementedError

    def features(self, clip: np.ndarray) -> np.ndarray:
        samples = padded(clip[None].astype(np.float64), 0, -len(clip) % self.hop)
        features, (steps,) = self.front_end(self.mel_bank(), samples, np.array([len(clip)]))
        return features[0, :steps].astype(np.float32)

    def features_of(self, audio: PackedAudio, bank: MelBank) -> tuple[Tensor, Tensor]:
        """Returns a batch's features and each clip's steps: the loader's, or else computed here."""
        if audio.features is not None and audio.inner_lengths is not None:
            return audio.features, audio.inner_lengths
        assert audio.samples is not None and audio.sizes is not None
        features, steps = self.front_end(bank, audio.samples.double(), audio.sizes)
        return features.float(), steps[:, None]


def library_of(x: Array) -> Any:
    return np if isinstance(x, np.ndarray) else torch


def padded(x: Array, before: int, after: int) -> Array:
    """Returns (R, N) samples between so many zeros."""
    if isinstance(x, np.ndarray):
        return np.pad(x, ((0, 0), (before, after)))
    return F.pad(x, (before, after))


def numbered(count: int, like: Array) -> Array:
    """Returns `arange` in the library and the type of `like`."""
    return np.arange(count) if isinstance(like, np.ndarray) else count_to(count, like)


def centred(logs: Array, counts: Array) -> tuple[Array, Array]:
    """Returns (R, n, bands) less each band's mean, and its variance, over a row's first `counts`.

    The other windows become zero.
    """
    counts = counts[:, None, None]
    inside = numbered(logs.shape[1], counts)[:, None] < counts
    deviations = (logs - (logs * inside).sum(1)[:, None] / counts.clip(min=1)) * inside
    return deviations, (deviations**2).sum(1)[:, None] / (counts - 1).clip(min=1)


def triangles(edges: np.ndarray) -> np.ndarray:
    """Returns (257, bands) filters that rise and fall in straight lines between `edges` in Hz."""
    frequencies = np.fft.rfftfreq(FFT, 1 / RATE)
    corners = sliding_window_view(edges, 3)
    return np.stack([np.interp(frequencies, x, (0, 1, 0)) for x in corners], 1)
