"""Kaldi's log-mel filterbanks of 16 kHz audio, as w2v-BERT takes them.

They are computed in float64: the upper bands of upsampled audio lie 100 dB below the rest, and
standardising each band magnifies their rounding.
"""

from __future__ import annotations

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

RATE, WINDOW, HOP = 16000, 400, 160
STACKED = 2  # windows in a frame
FLOOR = 2.0**-23  # of a band's energy
EPSILON = 1e-7  # added to a band's variance

_FFT, _LOWEST, _PREEMPHASIS = 512, 20, 0.97
_TAPER = 2**15 * np.hanning(WINDOW) ** 0.85  # Povey's window, at the scale of 16-bit samples
_AT_ONCE = 256  # windows, which then stay in the processor's cache


def spectra(windows: np.ndarray) -> np.ndarray:
    """Maps (n, WINDOW) samples linearly to (n, 257) complex amplitudes."""
    windows = windows - windows.mean(1, np.float64, keepdims=True)
    windows[:, 1:] -= _PREEMPHASIS * windows[:, :-1]  # the taper is zero on the first sample
    return np.fft.rfft(windows * _TAPER, _FFT)


@functools.cache
def triangles(bands: int) -> np.ndarray:
    """Returns the (257, bands) filters, which are triangular on the mel scale."""
    mels = np.log1p(np.fft.rfftfreq(_FFT, 1 / RATE) / 700)
    edges, width = np.linspace(np.log1p(_LOWEST / 700), mels[-1], bands + 2, retstep=True)
    return np.maximum(0, 1 - np.abs(mels[:, None] - edges[1:-1]) / width)


def filterbanks(clip: np.ndarray, bands: int) -> np.ndarray:
    """Returns (frames, STACKED * bands) features, each band standardised over the clip.

    An odd last window counts in the statistics, and is then dropped.
    """
    windows, parts = sliding_window_view(clip, WINDOW)[::HOP], []
    for first in range(0, len(windows), _AT_ONCE):
        amplitudes = spectra(windows[first : first + _AT_ONCE])
        # einsum, unlike `@`, starts no BLAS threads to compete with the training step.
        parts.append(np.einsum("nf,fb->nb", np.abs(amplitudes) ** 2, triangles(bands)))
    logs = np.log(np.maximum(np.concatenate(parts), FLOOR))
    logs = (logs - logs.mean(0)) / np.sqrt(logs.var(0, ddof=1) + EPSILON)
    return logs[: len(logs) // STACKED * STACKED].reshape(-1, STACKED * bands).astype(np.float32)
