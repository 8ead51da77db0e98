"""Cuts a long recording into windows for the network, and joins their outputs.

Windows overlap, except at a long silence, which must not go through the network with speech.
Networks standardise their input, or their first layer's output, over all that they are given. A
long silence shrinks the variance, and the speech beside it is then far louder than any in training.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from rapidfuzz.distance import Levenshtein

from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.search.greedy import run_starts
from w2v_plugin.search.top_symbols import NEVER
from w2v_plugin.text.vocabulary import Vocabulary

# In steps, of which published models have 50 a second. A frame has `architecture.steps`.
LONGEST_WHOLE = 3000
WINDOW = 1000
OVERLAP = 200
AGREEMENT = 9  # frames, over which two windows are compared, to place their seam
LONG_SILENCE = 250
SILENCE_MARGIN = 25  # of a silence, which stays with the speech
SPAN = 11  # whose median is a frame's loudness, so that a click does not count as speech
QUIET = 10 ** (-25 / 10)  # of the loudest frame's power


class Emissions(NamedTuple):
    """The network's output for some audio, frame by frame."""

    best: np.ndarray  # the likeliest symbol
    scores: np.ndarray  # (frames, 2): its log-probability, and its doubt by `frame_doubts`
    log_probs: np.ndarray | None  # of every symbol; only a beam search needs them
    samples: int = 0  # of a whole recording


class Window(NamedTuple):
    """A short recording whole, or a part of one."""

    audio: np.ndarray
    start: int  # its first frame's place in the recording
    fresh: int  # samples that the window before did not hold


def cut(blocks: Iterable[np.ndarray], architecture: BaseArchitecture) -> Iterator[Window]:
    """Yields the audio whole if it can be, else its windows, which lie on one grid of frames.

    Windows meet at the edges of a long silence, and elsewhere they overlap.
    """
    hop, steps = architecture.hop, architecture.steps
    window, limit, overlap = WINDOW // steps, LONGEST_WHOLE // steps, OVERLAP // steps
    held, start, shared = np.empty(0, dtype=np.float32), 0, 0
    # A frame's samples that the next one has too. One that needs less than a hop still hears all.
    beyond = max(architecture.receptive_field - hop, 0)

    def first(frames: int) -> np.ndarray:
        return held[: frames * hop + beyond]

    for block in chain(blocks, [None]):
        if block is not None:
            held = np.concatenate([held, block]) if len(held) else block
        while (too_long := architecture.frames(len(held)) > limit) or block is None:
            audio, limit = (first(window), window) if too_long else (held, limit)
            if edge := _silence_edge(audio, hop // steps, shared * steps):
                audio = first(edge // steps)
            yield Window(audio, start, len(audio) - (shared * hop + beyond) * bool(start))
            if not (edge or too_long):
                return
            step, shared = (edge // steps, 0) if edge else (window - overlap, overlap)
            held, start = held[step * hop :], start + step


def _silence_edge(audio: np.ndarray, hop: int, earliest: int) -> int | None:
    """Returns the first frame, from `earliest` on, at which to part a long silence off."""
    count = len(audio) // hop
    if count < LONG_SILENCE:
        return None
    power = audio[: count * hop].reshape(count, hop).var(1)
    power = np.median(sliding_window_view(np.pad(power, SPAN // 2), SPAN), axis=1)
    quiet = power < QUIET * power.max()
    starts, stops = np.flatnonzero(np.diff(quiet, prepend=False, append=False)).reshape(-1, 2).T
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        if stop - start >= LONG_SILENCE:
            if start:
                return max(start + SILENCE_MARGIN, earliest)
            return stop - SILENCE_MARGIN if stop < count else None
    return None


def is_muted(audio: np.ndarray) -> bool:
    """Returns whether the samples never change."""
    return bool(-1 <= audio.min() == audio.max() <= 1)


def correct(window: Emissions, vocabulary: Vocabulary, muted: bool, after_silence: bool) -> None:
    """Edits a window's output in place: a muted one says nothing, and a cut starts a word.

    No network was trained on samples that never change, and some hear letters in them. And many
    write no separator after a clip's last word, which a window that ends at a silence looks like.
    """
    blank, bar = vocabulary.blank, vocabulary.bar
    if muted:
        window.best[:], window.scores[:] = blank, 0
        if window.log_probs is not None:
            window.log_probs[:] = np.where(np.arange(window.log_probs.shape[1]) == blank, 0, NEVER)
    has_bars = vocabulary.post_process == "letter" and bar is not None
    if after_silence and has_bars and window.best[0] == blank:
        window.best[0], pair = bar, np.array([blank, bar])
        if window.log_probs is not None:
            window.log_probs[0, pair] = window.log_probs[0, pair[::-1]]


def join(windows: Sequence[Emissions], starts: Sequence[int]) -> Emissions:
    """Returns a whole recording's output, from that of its windows and their first frames."""
    seams = [
        _seam(left.best[second - first :], right.best[: first + len(left.best) - second])
        for (left, first), (right, second) in pairwise(zip(windows, starts, strict=True))
    ]
    stops = [b - a + seam for (a, b), seam in zip(pairwise(starts), seams, strict=True)]
    kept = [slice(*ends) for ends in zip([0, *seams], [*stops, None], strict=True)]

    def joined(parts: list) -> np.ndarray:
        return np.concatenate([part[frames] for part, frames in zip(parts, kept, strict=True)])

    return Emissions(
        joined([window.best for window in windows]),
        joined([window.scores for window in windows]),
        None if windows[0].log_probs is None else joined([w.log_probs for w in windows]),
    )


def _seam(left: np.ndarray, right: np.ndarray) -> int:
    """Returns the frame of the overlap at which the later window takes over.

    Two windows may put the same symbol a few frames apart, and a seam between the two would lose
    it or double it. So it goes where both have come equally far. Among such frames it takes those
    where they agree best, and then the nearest to the middle.
    """
    if not len(left):
        return 0
    agreement = np.convolve(left == right, np.ones(AGREEMENT), mode="same")
    candidates = np.arange(len(left) // 4, len(left) - len(left) // 4)
    for merit in (_in_step(left, right), agreement):
        candidates = candidates[merit[candidates] == merit[candidates].max()]
    return int(candidates[np.argmin(np.abs(candidates - len(left) // 2))])


def _in_step(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns, for each frame, whether the right path goes on there from where the left one got to.

    Their runs of equal symbols are matched by the fewest edits.
    """
    ours, theirs = run_starts(left), run_starts(right)
    partners = np.full(len(ours) + 1, -2)
    edits = Levenshtein.editops(left[ours].tolist(), right[theirs].tolist())
    for a, b, size in edits.as_matching_blocks():
        partners[a : a + size] = np.arange(b, b + size)
    frames = np.arange(len(left))
    last, following = (
        np.searchsorted(ours, frames) - 1,
        np.searchsorted(theirs, frames, "right") - 1,
    )
    return np.isin(following - partners[last], (0, 1)) | (following == partners[last + 1])
