"""Keeps only each frame's likeliest symbols, so that memory does not grow with the alphabet.

An hour of log-probabilities over 16,384 pieces takes 3 GB, and 46 MB once it is thinned for a
search. Thinned frames are records, with an array of `symbols` and one of their `scores`.
"""

from __future__ import annotations

import numpy as np

NEVER = -100.0  # a log-probability
_NEGLIGIBLE = -20.0
_FOR_ALIGNMENT = 32
_FOR_SEARCH = 128  # more than any search tries
_LARGE = 512  # symbols


def top_symbols(log_probs: np.ndarray, kept: int = _FOR_ALIGNMENT) -> np.ndarray:
    """Thins (frames, symbols) log-probabilities."""
    if (lacking := kept - log_probs.shape[1]) > 0:
        log_probs = np.pad(log_probs, [(0, 0), (0, lacking)], constant_values=-np.inf)
    frames = np.empty(len(log_probs), [("symbols", np.int32, kept), ("scores", np.float32, kept)])
    frames["symbols"] = np.argpartition(log_probs, -kept, axis=1)[:, -kept:]
    frames["scores"] = np.take_along_axis(log_probs, frames["symbols"], 1)
    return frames


def for_search(log_probs: np.ndarray) -> np.ndarray:
    """Thins the log-probabilities of a large alphabet, and returns others as they are."""
    return top_symbols(log_probs, _FOR_SEARCH) if log_probs.shape[1] > _LARGE else log_probs


def is_thinned(frames: np.ndarray) -> bool:
    return frames.dtype.names is not None


def expanded(frames: np.ndarray, symbols: int) -> np.ndarray:
    """Returns (frames, symbols) log-probabilities, from what `for_search` gives."""
    if not is_thinned(frames):
        return frames
    log_probs = np.full((len(frames), symbols), NEVER, np.float32)
    np.put_along_axis(log_probs, frames["symbols"], frames["scores"], 1)
    return log_probs


def best_symbols(frames: np.ndarray) -> np.ndarray:
    """Returns each frame's likeliest symbol, whether or not the frames are thinned."""
    if not is_thinned(frames):
        return frames.argmax(1)
    return frames["symbols"][np.arange(len(frames)), frames["scores"].argmax(1)]


def merged(log_probs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns (frames, symbols) log-probabilities in which each symbol's goes to its target.

    A target is its own target.
    """
    result, moved = log_probs.copy(), np.flatnonzero(targets != np.arange(len(targets)))
    scores = log_probs[:, moved]
    frames, columns = np.nonzero(scores > _NEGLIGIBLE)
    np.logaddexp.at(result, (frames, targets[moved[columns]]), scores[frames, columns])
    result[:, moved] = NEVER
    return result
