"""Reads any recording as mono float32 at the model's rate.

A recording is split where files were joined. Each part goes to libsndfile if that reads all of it,
since it is exact and knows the length without decoding, and else to PyAV.
"""

from __future__ import annotations

import hashlib
import itertools
import logging
import os
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import soundfile

from w2v_plugin.audio import headers, joins
from w2v_plugin.audio.files import NO_SAMPLES, AudioError, Source, open_source
from w2v_plugin.audio.headers import Header, after_tags
from w2v_plugin.audio.pyav import open_container
from w2v_plugin.audio.samples import (
    BLOCK_VALUES,
    Recording,
    check_rate,
    conform,
    mix_down,
    resample,
    resampled_length,
)
from w2v_plugin.errors import MAX_CLIP_SECONDS

logger = logging.getLogger(__name__)

_OVERDRIVEN = 16.0  # lossy codecs and float mixes overshoot 1, but not by this much
_UNKNOWN_LENGTH = 1 << 62
# libsndfile reads a short file without complaint, and tells only its log.
_SHORTFALL = re.compile(
    r"^\s*(?:data|SSND|Data Size|riff|Riff size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE
)
# Programs that write to a pipe cannot go back to fill in the size, and leave one near these.
_PLACEHOLDER_SIZES = (0x7F000000, 1 << 31, 1 << 32, 1 << 63)
# WAV, RF64, Wave64, FLAC, AIFF, SPHERE, AU and CAF, in which libsndfile seeks to an exact sample.
_LOSSLESS = (b"RIFF", b"RF64", b"riff", b"fLaC", b"FORM", b"NIST", b".snd", b"caff")
_FEWEST_BYTE_VALUES = 16  # in an excerpt that tells one clip from another
_EXCERPT_SAMPLES, _EXCERPT_BYTES = 256, 1024
# At 16 kHz. A thinner MP3 than this (4 kbit/s) ends before its excerpt, and is decoded whole.
_SAMPLES_PER_BYTE = 32


def read_header(location: str, content: bytes | None = None) -> Header:
    """Returns the length and layout. Decodes only the formats that state no exact length."""
    with open_recording(str(location), content, header_only=True) as recording:
        samples = recording.samples or sum(map(len, _checked_blocks(recording, location)))
        return Header(samples, recording.rate, recording.channels)


def read_audio(location: str, sample_rate: int) -> np.ndarray:
    """Returns the whole recording, and logs a warning if it is damaged, silent or far too loud."""
    audio, warning = decode_audio(location, sample_rate)
    if warning:
        logger.warning("%s: %s", location, warning)
    return audio


def decode_audio(location: str, sample_rate: int) -> tuple[np.ndarray, str | None]:
    """Returns the whole recording, and the warning that `read_audio` would log."""
    blocks, samples = [np.zeros(0, np.float32)], 0
    warnings: list[str] = []
    with open_recording(str(location)) as recording:
        check_length(location, (recording.samples or 0) / recording.rate)
        for block in _mono_blocks(recording, location, sample_rate, warnings):
            samples += len(block)
            check_length(location, samples / sample_rate)
            blocks.append(block)
    return np.concatenate(blocks), warnings[0] if warnings else None


def stream_audio(
    location: str, sample_rate: int, content: bytes | None = None, channel: int | None = None
) -> Generator[np.ndarray, None, None]:
    """Yields the samples of `read_audio` in blocks, for a recording of any length.

    With a `channel`, counted from 0, that one is read in place of the mix.
    """
    warnings: list[str] = []
    with open_recording(str(location), content) as recording:
        if channel is not None:
            blocks = (block[:, [channel]] for block in recording.blocks)
            recording = recording._replace(channels=1, blocks=blocks)
        yield from _mono_blocks(recording, location, sample_rate, warnings)
    if warnings:
        logger.warning("%s: %s", location, warnings[0])


def check_length(location: str, seconds: float) -> None:
    """Refuses a clip that is too long to hold in memory."""
    if seconds > MAX_CLIP_SECONDS:
        raise AudioError(
            location, f"is over the limit of {MAX_CLIP_SECONDS // 3600} hours. Cut it into clips."
        )


def _mono_blocks(
    recording: Recording, location: str, sample_rate: int, warnings: list[str]
) -> Iterator[np.ndarray]:
    """Mixes down and resamples. After the last block, `warnings` has the gravest one first."""

    def measured() -> Iterator[np.ndarray]:
        peak = 0.0
        for block in _checked_blocks(recording, location):
            peak = max(peak, float(np.abs(block).max()))
            yield block
        warnings.extend(recording.warnings)
        if peak == 0:
            warnings.append("is silent: every sample is zero. Check the recording.")
        elif peak > _OVERDRIVEN:
            warnings.append(f"peaks at {peak:.3g}, where full scale is 1. Scale it down.")

    mono = mix_down(measured(), recording.rate, recording.channels)
    return resample(mono, recording.rate, sample_rate)


def _checked_blocks(recording: Recording, location: str) -> Iterator[np.ndarray]:
    """Yields the decoder's blocks, and refuses samples that are not finite, or none at all."""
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


# Choosing the decoder


@contextmanager
def open_recording(
    location: str, content: bytes | None = None, *, header_only: bool = False
) -> Iterator[Recording]:
    """Opens a recording at its own rate and channels. With `content`, the location only names it.

    With `header_only`, plain WAV and FLAC whose two ends agree come without blocks, and the FLAC
    is not searched for a join.
    """
    with ExitStack() as stack:
        try:
            source = open_source(location, content, stack)
            if header_only and (header := _plain_header(_without_tags(source))):
                recording = Recording(header.rate, header.channels, header.samples, iter(()))
            elif offsets := joins.find_joins(source):
                recording = _open_joined(source, [0, *offsets, source.size])
            else:
                recording = _open_part(source, stack)
        except FileNotFoundError:
            cause = "is missing. Correct the path or restore the file."
            raise AudioError(location, cause) from None
        except OSError as error:
            raise AudioError(location, f"cannot be read: {error.strerror}.") from None
        if recording.samples == 0:
            raise AudioError(location, NO_SAMPLES)
        check_rate(location, recording.rate)
        yield recording


def _plain_header(source: Source) -> Header | None:
    is_flac = joins.is_whole_flac(source)
    return headers.flac_header(source) if is_flac else headers.plain_wav_header(source)


def _without_tags(source: Source) -> Source:
    """Skips leading ID3 tags, except before bare frames, whose decoders expect them."""
    start = after_tags(source)
    if start and joins.format_at(source, start) not in ("", *joins.FRAMES):
        return source.part(start, source.size)
    return source


def _open_joined(source: Source, bounds: list[int]) -> Recording:
    """Chains the parts at the first one's rate and channels. Only one is open at a time."""
    warnings: list[str] = []

    def parts() -> Iterator[Recording]:
        for start, end in itertools.pairwise(bounds):
            with ExitStack() as stack:
                part = _open_part(source.part(start, end), stack)
                check_rate(source.location, part.rate)
                yield part

    def blocks() -> Iterator[np.ndarray]:
        for part in parts():
            yield from conform(zip(itertools.repeat(part.rate), part.blocks), rate, channels)
            warnings.extend(part.warnings)

    stated = [(part.rate, part.channels, part.samples) for part in parts()]
    rate, channels, _ = stated[0]
    lengths = [resampled_length(n, native, rate) for native, _, n in stated if n is not None]
    samples = sum(lengths) if len(lengths) == len(stated) else None
    return Recording(rate, channels, samples, blocks(), warnings)


def _open_part(source: Source, stack: ExitStack) -> Recording:
    """Opens one file with the decoder that reads all of it."""
    start = after_tags(source)
    if source.read(start, 3) in headers.MP3_SIZES and source.size > start + 3:
        mended = headers.mended_mp3(source, start)
        sound = _Sound.open(mended, stack) if mended else None
        return sound.recording() if sound else open_container(source, stack, "mp3")
    source = _without_tags(source)
    if source.head.startswith(headers.WAV):
        return _open_wav(source, stack)
    if source.head.startswith(headers.OGG) and not headers.first_ogg_link(source).is_plain:
        return open_container(source, stack)
    if source.head.startswith(headers.FLAC):
        source = headers.mended_flac(source)
    elif source.head.startswith(b".snd") and source.head[8:12] == bytes(4):
        # An AU file that was never closed states a size of 0. All ones mean "to the end".
        source = source.part(12, source.size, source.head[:8] + b"\xff" * 4)
    sound = _Sound.open(source, stack)
    # What is left of MPEG audio is of another layer, or starts with stray bytes.
    return sound.recording() if sound and sound.format != "MP3" else open_container(source, stack)


def _open_wav(source: Source, stack: ExitStack) -> Recording:
    sound, overrun = _Sound.open(source, stack), headers.overrunning_wav_samples(source)
    if sound and sound.subtype.startswith("MPEG"):  # libsndfile only estimates its length
        sound = None
    if not overrun:
        return sound.recording() if sound else open_container(source, stack)
    if sound and soundfile.check_format("RAW", sound.subtype) and sound.subtype != "GSM610":
        layout = {"samplerate": sound.samplerate, "channels": sound.channels, "format": "RAW"}
        if raw := _Sound.open(overrun, stack, subtype=sound.subtype, endian="LITTLE", **layout):
            return raw.recording()
    return open_container(source, stack, ignore_length="1")


class _Sound(soundfile.SoundFile):
    """A source that libsndfile decodes."""

    source: Source

    @classmethod
    def open(cls, source: Source, stack: ExitStack, **layout: Any) -> _Sound | None:
        """Returns None if libsndfile does not know the format. Bare samples need a `layout`."""
        try:
            sound = cls(os.fsencode(source.path) if source.path else source.open(), **layout)
        except (soundfile.SoundFileError, TypeError):  # TypeError: a .raw file, which has no header
            return None
        sound.source = source
        return stack.enter_context(sound)

    def seekable(self) -> bool:
        """Stops soundfile from seeking after each read, which jolts MP3 and fails on piped FLAC."""
        return False

    def recording(self) -> Recording:
        """Returns the recording, unless the file falls short of its header."""
        log, source = self.extra_info, self.source
        for match in _SHORTFALL.finditer(log) if "(should be" in log else ():
            stated, present = int(match[1]), int(match[2])
            placeholder = any(abs(stated - size) <= 1 << 16 for size in _PLACEHOLDER_SIZES)
            if stated > present + 1 and not placeholder:  # writers disagree about one padding byte
                raise source.truncated(f"{present:,} of {stated:,} bytes are there")
        is_sphere = source.head.startswith(b"NIST_1A")
        if is_sphere and (stated := headers.sphere_field(source, b"sample_count")) > self.frames:
            raise source.truncated(f"{self.frames:,} of {stated:,} samples are there")
        samples = self.frames if self.frames < _UNKNOWN_LENGTH else None
        return Recording(self.samplerate, self.channels, samples, self._decode())

    def _decode(self) -> Iterator[np.ndarray]:
        size, done = min(BLOCK_VALUES // self.channels, self.frames), 0
        try:
            while len(block := self.read(size, dtype="float32", always_2d=True)):
                done += len(block)
                yield block
        except soundfile.SoundFileError as error:
            cause = f"is truncated or damaged ({error}). Copy it again."
            raise AudioError(self.source.location, cause) from None
        if done < self.frames < _UNKNOWN_LENGTH:
            raise self.source.truncated(f"{done:,} of {self.frames:,} samples are there")


# Telling recordings apart


def hash_excerpt(location: str, samples: int) -> int:
    """Returns a positive hash of the length and of an excerpt, or 0 if the file is unreadable.

    Many clips may share a length and a silent excerpt, so for those all the samples count.
    Checkpoints record these hashes, so what is read and how it is hashed must not change.
    """
    try:
        with ExitStack() as stack:
            excerpt = _read_excerpt(open_source(location, None, stack), samples, stack)
        if len(set(excerpt)) < _FEWEST_BYTE_VALUES:
            excerpt = hash_samples(location)
    except (AudioError, OSError, soundfile.SoundFileError):
        return 0
    digest = hashlib.blake2b(b"%d %b" % (samples, excerpt), digest_size=7).digest()
    return 1 + int.from_bytes(digest, "little")


def hash_samples(location: str) -> bytes:
    """Returns a hash of all the samples, or nothing if they cannot be decoded."""
    try:
        with open_recording(location) as recording:
            digest = hashlib.sha256(b"%d %d" % (recording.rate, recording.channels))
            for block in recording.blocks:
                digest.update(block.tobytes())
    except AudioError:
        return b""
    return digest.digest()


def _read_excerpt(source: Source, samples: int, stack: ExitStack) -> bytes:
    """Returns the middle samples of a lossless file, whatever its container.

    Other files give bytes, since their decoders take far longer to start. An MP3 gives them from a
    place that its tags do not shift.
    """
    if start := after_tags(source):
        source = source.part(start, source.size)
    if plain := headers.plain_wav_header(source):  # as below, but much faster
        total, width = plain.samples, 2 * plain.channels
        middle = source.read(source.size - (total - total // 2) * width, _EXCERPT_SAMPLES * width)
        return (np.frombuffer(middle, "<i2") / np.float32(32768)).tobytes()
    sound = _Sound.open(source, stack) if source.head.startswith(_LOSSLESS) else None
    if sound is not None and soundfile.SoundFile.seekable(sound):  # ours always says no
        sound.seek(sound.frames // 2)
        return sound.read(_EXCERPT_SAMPLES, "float32").tobytes()
    is_mp3 = source.head.startswith(b"\xff")
    place = samples // _SAMPLES_PER_BYTE if is_mp3 else 3 * source.size // 4
    return source.read(place, _EXCERPT_BYTES)
