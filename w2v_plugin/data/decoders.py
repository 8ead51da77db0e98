"""Opens a location with libsndfile, or with ffmpeg for the containers that libsndfile lacks."""

from __future__ import annotations

import io
import os
import re
import shutil
import stat
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, NamedTuple

import numpy as np
import soundfile

from w2v_plugin.data.limits import MIN_SAMPLE_RATE
from w2v_plugin.errors import InputError

BLOCK_VALUES = 1 << 19

_SLICE = re.compile(r"(.+\.zip):(\d{1,18}):(\d{1,18})", re.IGNORECASE)
# libsndfile reads a short file without complaint, and tells only its log.
_SHORTFALL = re.compile(
    r"^\s*(?:data|SSND|Data Size|riff|Riff size)\s*: (\d+) \(should be (\d+)\)", re.M
)
# Programs that write to a pipe cannot go back to fill in the size, and leave one near these.
_PLACEHOLDER_SIZES = (1 << 31, 1 << 32, 1 << 63)
_UNKNOWN_LENGTH = 1 << 62
# Containers only: playlists and scripts would make ffmpeg open further files or addresses.
_FFMPEG_FORMATS = "mov,matroska,aac,asf,amr,ogg,wav,w64,mp3,flac,aiff,caf,wv,ape,avi,nistsphere"


class AudioError(InputError):
    """Keeps the cause apart, so that a manifest can put its own line in front."""

    def __init__(self, location: str, cause: str) -> None:
        super().__init__(location, cause)
        self.location, self.cause = location, cause

    def __str__(self) -> str:
        return f"{self.location}: {self.cause}"


class Recording(NamedTuple):
    rate: int
    channels: int
    samples: int | None  # None where only decoding tells
    blocks: Iterator[np.ndarray]  # float32 of shape (samples, channels), none of them empty


def file_of(location: str) -> str:
    """The file that holds the recording."""
    match = _SLICE.fullmatch(location)
    return match[1] if match else location


@contextmanager
def open_recording(location: str) -> Iterator[Recording]:
    with ExitStack() as stack:
        try:
            recording = _open(location, stack)
        except FileNotFoundError:
            raise AudioError(
                location, "is missing. Correct the path or restore the file."
            ) from None
        except OSError as error:
            raise AudioError(location, f"cannot be read: {error.strerror}.") from None
        if recording.samples == 0:
            raise AudioError(location, "is empty: it has a header but no samples. Export it again.")
        if recording.rate < MIN_SAMPLE_RATE:
            raise AudioError(
                location,
                f"has a sample rate of {recording.rate} Hz, under the limit of "
                f"{MIN_SAMPLE_RATE} Hz. Export it again.",
            )
        yield recording


def _open(location: str, stack: ExitStack) -> Recording:
    path = file_of(location)
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise AudioError(location, "is a folder, pipe or device. Name an audio file.")
    if status.st_size == 0:
        raise AudioError(location, "is empty: it has 0 bytes. Copy it again.")
    file: IO[bytes] = stack.enter_context(open(path, "rb", buffering=0))  # noqa: SIM115
    if path != location:
        file = _read_slice(file, location, status.st_size)
    # soundfile opens one file at a time, so threads wait for slow storage here instead.
    head = file.read(4096)
    file.seek(0)
    try:
        sound = stack.enter_context(
            soundfile.SoundFile(os.fsencode(path) if path == location else file)
        )
    except (soundfile.SoundFileError, TypeError):  # TypeError: a .raw file, which has no header
        return _open_with_ffmpeg(location, file, stack)
    _refuse_truncated(sound, location)
    samples = sound.frames if sound.frames < _UNKNOWN_LENGTH else None
    return Recording(sound.samplerate, sound.channels, samples, _sound_blocks(sound, location))


def _read_slice(file: IO[bytes], location: str, size: int) -> io.BytesIO:
    offset, length = map(int, location.rsplit(":", 2)[1:])
    if length == 0 or offset + length > size:
        raise AudioError(
            location,
            f"has a wrong zip offset or length: the archive has {size:,} bytes. "
            "Write the manifest again from this archive.",
        )
    file.seek(offset)
    return io.BytesIO(file.read(length))


def _refuse_truncated(sound: soundfile.SoundFile, location: str) -> None:
    for match in _SHORTFALL.finditer(sound.extra_info):
        stated, present = int(match[1]), int(match[2])
        placeholder = any(abs(stated - size) <= 1 << 16 for size in _PLACEHOLDER_SIZES)
        if stated > present + 1 and not placeholder:  # writers disagree about one padding byte
            raise AudioError(
                location,
                f"is truncated: {present:,} of {stated:,} bytes are there. Copy it again.",
            )


def _sound_blocks(sound: soundfile.SoundFile, location: str) -> Iterator[np.ndarray]:
    size = BLOCK_VALUES // sound.channels
    try:
        while len(block := sound.read(size, dtype="float32", always_2d=True)):
            yield block
    except soundfile.SoundFileError as error:
        raise AudioError(location, f"is truncated or damaged ({error}). Copy it again.") from None


def _open_with_ffmpeg(location: str, file: IO[bytes], stack: ExitStack) -> Recording:
    path, unreadable = location, "is not audio, or is damaged"
    if isinstance(file, io.BytesIO):
        unreadable = (
            "is not audio: the zip offset is wrong, or the archive is compressed (use `zip -0`)"
        )
    program = shutil.which("ffmpeg")
    if program is None:
        raise AudioError(
            location,
            f"{unreadable}, or is in a format such as m4a that needs ffmpeg. "
            "Install ffmpeg, or convert the file to WAV or FLAC.",
        )
    if isinstance(file, io.BytesIO):  # MP4 needs seeking, which a pipe cannot offer
        copy = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        copy.write(file.getvalue())
        copy.flush()
        path = copy.name
    # A file, as a full pipe that nobody reads would stop ffmpeg.
    log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    command = [program, "-nostdin", "-loglevel", "error", "-xerror"]
    command += ["-protocol_whitelist", "file", "-format_whitelist", _FFMPEG_FORMATS]
    command += ["-i", f"file:{os.path.abspath(path)}", "-map", "0:a:0"]
    command += ["-codec:a", "pcm_f32be", "-f", "au", "pipe:1"]
    process = stack.enter_context(
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log)
    )
    stack.callback(process.kill)
    output = process.stdout
    assert output is not None

    def failure(cause: str) -> AudioError:
        log.seek(0)
        said = log.read(4096).decode(errors="replace").strip().rpartition(": ")[2]
        return AudioError(location, f"{cause} (ffmpeg: {said.splitlines()[-1:]}). Export it again.")

    # The AU format states the rate and channels in six numbers, which saves a run of ffprobe.
    header = output.read(24)
    if len(header) < 24:
        process.wait()
        raise failure(unreadable)
    _, start, _, _, rate, channels = struct.unpack(">6I", header)
    output.read(start - 24)

    def blocks() -> Iterator[np.ndarray]:
        frame = 4 * channels
        while len(content := output.read(BLOCK_VALUES // channels * frame)) >= frame:
            values = np.frombuffer(content, ">f4", len(content) // frame * channels)
            yield values.astype(np.float32).reshape(-1, channels)
        if process.wait():
            raise failure("is truncated or damaged")

    return Recording(rate, channels, None, blocks())
