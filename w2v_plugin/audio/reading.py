"""Any recording as mono float32 at the model's rate.

A location is a path, or fairseq's `archive.zip:offset:length` for a file stored uncompressed.
"""

from __future__ import annotations

import logging
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import soxr

from w2v_plugin.audio.decoders import AudioError, Recording, open_recording
from w2v_plugin.errors import InputError
from w2v_plugin.limits import MAX_CLIP_SECONDS

logger = logging.getLogger(__name__)

_NATIVE = ".wav .flac .mp3 .ogg .oga .opus .aif .aiff .aifc .au .caf .sph .w64 .rf64"
_THROUGH_FFMPEG = ".m4a .m4b .mp4 .mov .aac .webm .mka .mkv .wma .amr .3gp .wv"
AUDIO_SUFFIXES = (*_NATIVE.split(), *_THROUGH_FFMPEG.split())  # compare in lower case

_CANCELLED = 0.01  # the mix keeps less than this share of the channels' energy
_OVERDRIVEN = 16.0  # lossy codecs and float mixes overshoot 1, but not by this much


class Header(NamedTuple):
    samples: int  # of one channel, at `rate`
    rate: int
    channels: int


def read_header(location: str, content: bytes | None = None) -> Header:
    """The length and layout. Decodes only those formats that do not state an exact length."""
    with open_recording(str(location), content) as recording:
        samples = recording.samples
        if samples is None:
            samples = sum(len(block) for block in _blocks(recording, location))
        return Header(samples, recording.rate, recording.channels)


def read_audio(location: str, sample_rate: int) -> np.ndarray:
    """The whole recording; logs a warning if it is silent or its channels cancel."""
    audio, remark = decode_audio(location, sample_rate)
    if remark:
        logger.warning("%s: %s", location, remark)
    return audio


def decode_audio(location: str, sample_rate: int) -> tuple[np.ndarray, str | None]:
    """The whole recording, and what a listener would find wrong with it."""
    levels = _Levels()
    with open_recording(str(location)) as recording:
        check_length(location, (recording.samples or 0) / recording.rate)
        blocks, samples = [], 0
        for block in _converted(recording, location, sample_rate, levels):
            samples += len(block)
            check_length(location, samples / sample_rate)
            blocks.append(block)
    return np.concatenate([np.zeros(0, np.float32), *blocks]), levels.remark()


def stream_audio(
    location: str, sample_rate: int, content: bytes | None = None
) -> Iterator[np.ndarray]:
    """The samples of `read_audio` in blocks, for a recording of any length."""
    levels = _Levels()
    with open_recording(str(location), content) as recording:
        yield from _converted(recording, location, sample_rate, levels)
    if remark := levels.remark():
        logger.warning("%s: %s", location, remark)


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
    mono = _mix(array) if array.ndim == 2 else array
    if rate == sample_rate:
        return mono
    length = resampled_length(len(mono), rate, sample_rate)
    return fit(soxr.resample(mono, rate, sample_rate), length)


def resampled_length(samples: Any, rate: Any, sample_rate: int) -> Any:
    """How many samples `read_audio` returns for a header; takes numbers or numpy arrays."""
    return (samples * sample_rate + rate // 2) // rate


def fit(audio: np.ndarray, samples: int) -> np.ndarray:
    """Absorbs a rounding difference in length."""
    return audio[:samples] if len(audio) >= samples else np.pad(audio, (0, samples - len(audio)))


def check_length(location: str, seconds: float) -> None:
    if seconds > MAX_CLIP_SECONDS:
        raise AudioError(
            location, f"is over the limit of {MAX_CLIP_SECONDS // 3600} hours. Cut it into clips."
        )


class _Levels:
    """Loudness before and after mixing down, gathered block by block."""

    def __init__(self) -> None:
        self.peak = self.channel_energy = self.mix_energy = 0.0

    def add(self, block: np.ndarray, mono: np.ndarray) -> None:
        self.peak = max(self.peak, float(np.abs(block).max()))
        if block.shape[1] > 1:
            self.channel_energy += float(np.square(block, dtype=float).sum()) / block.shape[1]
            self.mix_energy += float(np.square(mono, dtype=float).sum())

    def remark(self) -> str | None:
        if self.peak == 0:
            return "is silent: every sample is zero. Check the recording."
        if self.mix_energy < _CANCELLED * self.channel_energy:
            return "has channels in opposite phase, which mix down to silence. Keep one channel."
        if self.peak > _OVERDRIVEN:
            return f"peaks at {self.peak:.3g}, where full scale is 1. Scale it down."
        return None


def _mix(block: np.ndarray) -> np.ndarray:
    # Several times faster than `mean`, which is slow over so short an axis.
    return sum(block.T[1:], block[:, 0]) / np.float32(block.shape[1])


def _blocks(recording: Recording, location: str) -> Iterator[np.ndarray]:
    """The decoder's blocks, refusing what it lets through."""
    done = 0
    for block in recording.blocks:
        if not np.isfinite(block).all():
            second = (done + np.argwhere(~np.isfinite(block))[0, 0]) / recording.rate
            raise AudioError(
                location, f"holds NaN or infinite samples from {second:.2f} s. Export it again."
            )
        done += len(block)
        yield block
    if done < (recording.samples or 0):
        raise AudioError(
            location,
            f"is truncated: {done:,} of {recording.samples:,} samples are there. Copy it again.",
        )
    if done == 0:
        raise AudioError(location, "is empty: it has a header but no samples. Export it again.")


def _converted(
    recording: Recording, location: str, sample_rate: int, levels: _Levels
) -> Iterator[np.ndarray]:
    resampler = None
    if recording.rate != sample_rate:
        resampler = soxr.ResampleStream(recording.rate, sample_rate, 1, dtype="float32")
    taken = given = 0
    for block in _blocks(recording, location):
        mono = _mix(block)
        levels.add(block, mono)
        taken += len(mono)
        if resampler is not None:
            mono = resampler.resample_chunk(mono)
        given += len(mono)
        if len(mono):
            yield mono
    owed = resampled_length(taken, recording.rate, sample_rate) - given
    if resampler is not None and owed > 0:
        yield fit(resampler.resample_chunk(np.zeros(0, np.float32), last=True), owed)
