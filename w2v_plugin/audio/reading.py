"""Any recording as mono float32 at the model's rate.

A location is a path, or fairseq's `archive.zip:offset:length` for a file stored uncompressed.
"""

from __future__ import annotations

import logging
import numbers
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
import soxr

from w2v_plugin.audio.decoders import open_recording
from w2v_plugin.audio.mixing import mix_down
from w2v_plugin.audio.recording import NO_SAMPLES, AudioError, Recording
from w2v_plugin.audio.resampling import fit, resample, resampled_length
from w2v_plugin.errors import MAX_CLIP_SECONDS, InputError

logger = logging.getLogger(__name__)

_SUFFIXES = """
    .wav .wave .bwf .rf64 .w64 .flac .mp3 .ogg .oga .opus .aif .aiff .aifc .au .snd .caf .sph
    .m4a .m4b .aac .weba .mka .wma .amr .awb .3ga .wv .ape .tta .spx .mp2 .mpga .ac3 .eac3 .dts .ra
    .mp4 .m4v .mov .3gp .3g2 .webm .mkv .ogv .avi .wmv .asf .flv .f4v .mxf .rm .rmvb
    .ts .mts .m2ts .mpg .mpeg .vob
"""
AUDIO_SUFFIXES = tuple(_SUFFIXES.split())  # compare in lower case

_OVERDRIVEN = 16.0  # lossy codecs and float mixes overshoot 1, but not by this much


class Header(NamedTuple):
    samples: int  # of one channel, at `rate`
    rate: int
    channels: int


def read_header(location: str, content: bytes | None = None) -> Header:
    """The length and layout. Decodes only those formats that do not state an exact length."""
    with open_recording(str(location), content, quick=True) as recording:
        samples = recording.samples
        if samples is None:
            samples = sum(len(block) for block in _blocks(recording, location))
        return Header(samples, recording.rate, recording.channels)


def read_audio(location: str, sample_rate: int) -> np.ndarray:
    """The whole recording; logs a warning if it is damaged, silent or far too loud."""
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
    return np.concatenate([np.zeros(0, np.float32), *blocks]), _remark(recording, levels)


def stream_audio(
    location: str, sample_rate: int, content: bytes | None = None, channel: int | None = None
) -> Generator[np.ndarray, None, None]:
    """The samples of `read_audio` in blocks, for a recording of any length.

    With a `channel`, counted from 0, that one is read in place of the mix.
    """
    levels = _Levels()
    with open_recording(str(location), content) as recording:
        if channel is not None:
            blocks = (block[:, [channel]] for block in recording.blocks)
            recording = recording._replace(channels=1, blocks=blocks)
        yield from _converted(recording, location, sample_rate, levels)
    if remark := _remark(recording, levels):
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
    mono = array
    if array.ndim == 2:
        mono = np.concatenate([np.zeros(0, np.float32), *mix_down([array], rate, array.shape[1])])
    if rate == sample_rate:
        return mono
    length = resampled_length(len(mono), rate, sample_rate)
    return fit(soxr.resample(mono, rate, sample_rate), length)


def check_length(location: str, seconds: float) -> None:
    if seconds > MAX_CLIP_SECONDS:
        raise AudioError(
            location, f"is over the limit of {MAX_CLIP_SECONDS // 3600} hours. Cut it into clips."
        )


class _Levels:
    """The loudest sample, gathered block by block."""

    def __init__(self) -> None:
        self.peak = 0.0

    def add(self, block: np.ndarray) -> np.ndarray:
        self.peak = max(self.peak, float(np.abs(block).max()))
        return block

    def remark(self) -> str | None:
        if self.peak == 0:
            return "is silent: every sample is zero. Check the recording."
        if self.peak > _OVERDRIVEN:
            return f"peaks at {self.peak:.3g}, where full scale is 1. Scale it down."
        return None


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
    if done == 0:
        raise AudioError(location, NO_SAMPLES)


def _converted(
    recording: Recording, location: str, sample_rate: int, levels: _Levels
) -> Iterator[np.ndarray]:
    blocks = map(levels.add, _blocks(recording, location))
    mono = mix_down(blocks, recording.rate, recording.channels)
    return resample(mono, recording.rate, sample_rate)


def _remark(recording: Recording, levels: _Levels) -> str | None:
    return recording.warnings[0] if recording.warnings else levels.remark()
