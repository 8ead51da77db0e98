"""Decoded samples, and their conversion to one channel and another rate, block by block.

A mix is the channels' mean, with a channel of inverted polarity turned over so that it does not
cancel. The first channel is never turned, so the result keeps its sign.
"""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import soxr

from w2v_plugin.audio.files import AudioError
from w2v_plugin.errors import MIN_SAMPLE_RATE, InputError

BLOCK_VALUES = 1 << 19

WINDOW_SECONDS = 10
SAMPLES_COMPARED = 1 << 14  # of a window, at most
# The energy of two channels' difference over that of their sum. At equal loudness these are
# correlations of -0.67 and 0.33. Microphones that stand apart stay above the first.
INVERTED, UPRIGHT = 5.0, 0.5

Piece = tuple[int, np.ndarray]  # a sample rate, and float32 of shape (samples, channels)


class Recording(NamedTuple):
    """What every decoder returns."""

    rate: int
    channels: int
    samples: int | None  # None where only decoding tells
    blocks: Iterator[np.ndarray]  # float32 of shape (samples, channels), none of them empty
    warnings: Sequence[str] = ()  # complete once the last block has been read


def check_rate(location: str, rate: int) -> None:
    if rate < MIN_SAMPLE_RATE:
        raise AudioError(
            location,
            f"has a sample rate of {rate} Hz, under the limit of {MIN_SAMPLE_RATE} Hz. "
            "Export it again.",
        )


def convert(array: np.ndarray, rate: int, sample_rate: int) -> np.ndarray:
    """Mixes down and resamples (samples,) or (samples, channels); integers are scaled to 1."""
    array = np.asarray(array)
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiu" or 0 in array.shape[1:]:
        raise InputError(
            "audio must be numbers of shape (samples,) or (samples, channels), "
            f"not {array.dtype} of shape {array.shape}."
        )
    if array.ndim == 2 and 0 < array.shape[0] < array.shape[1]:
        raise InputError(f"audio of shape {array.shape} has its channels first. Transpose it.")
    if not isinstance(rate, numbers.Real) or not (rate > 0 and float(rate).is_integer()):
        raise InputError(f"the sample rate must be positive and whole, not {rate!r}.")
    rate = int(rate)
    if array.dtype.kind != "f":
        if array.dtype.itemsize > 4:
            raise InputError(f"{array.dtype} audio has no known scale. Pass floats or int16.")
        half = 2.0 ** (8 * array.dtype.itemsize - 1)
        array = array / half - (array.dtype.kind == "u")
    array = array.astype(np.float32)
    if not np.isfinite(array).all():
        raise InputError("the audio holds NaN or infinite samples.")
    mono = array
    if array.ndim == 2:
        mono = np.concatenate([np.zeros(0, np.float32), *mix_down([array], rate, array.shape[1])])
    if rate == sample_rate:
        return mono
    length = resampled_length(len(mono), rate, sample_rate)
    return fit(soxr.resample(mono, rate, sample_rate), length)


def resampled_length(samples: Any, rate: Any, sample_rate: int) -> Any:
    """Returns the length of `read_audio` for a header. Takes numbers or numpy arrays."""
    return (samples * sample_rate + rate // 2) // rate


def fit(audio: np.ndarray, samples: int) -> np.ndarray:
    """Cuts or pads audio to a length, from which it differs by rounding."""
    if len(audio) >= samples:
        return audio[:samples]
    return np.pad(audio, [(0, samples - len(audio)), *[(0, 0)] * (audio.ndim - 1)])


def resample(blocks: Iterable[np.ndarray], rate: int, sample_rate: int) -> Iterator[np.ndarray]:
    """Resamples blocks of (samples,) or (samples, channels) to exactly `resampled_length`."""
    if rate == sample_rate:
        yield from blocks
        return
    resampler, taken, given = None, 0, 0
    for block in blocks:
        resampler = resampler or soxr.ResampleStream(rate, sample_rate, block[0].size, "float32")
        resampled = resampler.resample_chunk(block)
        taken, given = taken + len(block), given + len(resampled)
        if len(resampled):
            yield resampled
    owed = resampled_length(taken, rate, sample_rate) - given
    if resampler and owed > 0:
        yield fit(resampler.resample_chunk(block[:0], last=True), owed)


def conform(pieces: Iterable[Piece], rate: int, channels: int) -> Iterator[np.ndarray]:
    """Brings pieces to one rate and layout. Another layout is mixed down onto every channel."""

    def spread(run: Iterable[Piece], own_rate: int) -> Iterator[np.ndarray]:
        for width, blocks in itertools.groupby((block for _, block in run), lambda b: b.shape[1]):
            if width == channels:
                yield from blocks
            else:
                mono = mix_down(blocks, own_rate, width)
                yield from (np.tile(block[:, None], channels) for block in mono)

    for own_rate, run in itertools.groupby(pieces, key=lambda piece: piece[0]):
        yield from resample(spread(run, own_rate), own_rate, rate)


def mix_down(blocks: Iterable[np.ndarray], rate: int, channels: int) -> Iterator[np.ndarray]:
    """Turns blocks of (samples, channels) into blocks of (samples,).

    Polarity is judged over windows at fixed places in the recording, and so is the same however
    the samples arrive. It carries over to windows that say nothing about it.
    """
    if channels == 1:
        yield from (block[:, 0].copy() for block in blocks)
        return
    signs = np.ones(channels)
    judged = ((window, _polarity(window)) for window in _windows(blocks, WINDOW_SECONDS * rate))
    current = next(judged, None)
    while current:
        (window, found), current = current, next(judged, None)
        if current:  # inverted speech may start in a window's last moments
            signs = np.where(current[1] < 0, -1, signs)
        signs = np.where(found, found, signs)
        yield from (_mean(block, signs) for block in window)


def _windows(blocks: Iterable[np.ndarray], size: int) -> Iterator[list[np.ndarray]]:
    """Groups blocks into windows. The last takes in the remainder, which is too short to judge."""
    full: list[np.ndarray] = []
    filling: list[np.ndarray] = []
    room = size
    for block in blocks:
        while len(block) >= room:
            if full:
                yield full
            full, filling, block, room = [*filling, block[:room]], [], block[room:], size
        if len(block):
            filling.append(block)
            room -= len(block)
    if full or filling:
        yield full + filling


def _polarity(window: list[np.ndarray]) -> np.ndarray:
    """Returns for each channel -1 if it opposes those before it, 1 if it agrees, and else 0."""
    starts = [0, *itertools.accumulate(map(len, window))]
    step = 1 + starts.pop() // SAMPLES_COMPARED
    picked = [block[-start % step :: step] for start, block in zip(starts, window, strict=True)]
    channels = np.array(np.concatenate(picked).T, float, order="C")
    channels -= channels.mean(1, keepdims=True)
    signs, total = np.zeros(len(channels)), channels[0]
    for number, channel in enumerate(channels[1:], 1):
        before = total / number
        apart, together = np.square(before - channel).sum(), np.square(before + channel).sum()
        signs[number] = -1 if apart > INVERTED * together else apart < UPRIGHT * together
        total = total - channel if signs[number] < 0 else total + channel
    return signs


def _mean(block: np.ndarray, signs: np.ndarray) -> np.ndarray:
    # Several times faster than `mean`, which is slow over so short an axis.
    total = block[:, 0]
    for channel, sign in zip(block.T[1:], signs[1:], strict=True):
        total = total - channel if sign < 0 else total + channel
    return total / np.float32(block.shape[1])
