"""Finds the long silences that must not go through the network together with speech.

Networks standardise their input, or their first layer's output, over all that they are given. A
long silence shrinks the variance, and the speech beside it is then far louder than any in training.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# In the layers' frames, of which published models have 50 a second.
LONG = 250
MARGIN = 25  # of a silence, which stays with the speech
_SPAN = 11  # whose median is a frame's loudness, so that a click does not count as speech
_QUIET = 10 ** (-25 / 10)  # of the loudest frame's power


def first_edge(audio: np.ndarray, hop: int, earliest: int) -> int | None:
    """The first frame, from `earliest` on, at which to part a long silence from its neighbour."""
    count = len(audio) // hop
    if count < LONG:
        return None
    power = audio[: count * hop].reshape(count, hop).var(1)
    power = np.median(sliding_window_view(np.pad(power, _SPAN // 2), _SPAN), axis=1)
    quiet = power < _QUIET * power.max()
    starts, stops = np.flatnonzero(np.diff(quiet, prepend=False, append=False)).reshape(-1, 2).T
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        if stop - start >= LONG:
            if start:
                return max(start + MARGIN, earliest)
            return stop - MARGIN if stop < count else None
    return None
