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

from w2v_plugin.audio.containers import Mp3Start, shortfall, zip_problem
from w2v_plugin.errors import InputError
from w2v_plugin.limits import MIN_SAMPLE_RATE

BLOCK_VALUES = 1 << 19

_SLICE = re.compile(r"(.+\.zip):(\d{1,18}):(\d{1,18})", re.IGNORECASE)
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


class _Sound(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Else soundfile seeks after each read, which jolts MP3 and fails on streamed FLAC."""
        return False


def file_of(location: str) -> str:
    """The file that holds the recording."""
    match = _SLICE.fullmatch(location)
    return match[1] if match else location


@contextmanager
def open_recording(location: str, content: bytes | None = None) -> Iterator[Recording]:
    """With a file's `content`, the location only names it."""
    if content == b"":
        raise AudioError(location, "is empty: it has 0 bytes. An open file may need a seek(0).")
    with ExitStack() as stack:
        try:
            file = _open_file(location, stack) if content is None else io.BytesIO(content)
            recording = _open(location, file, stack)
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


def _open_file(location: str, stack: ExitStack) -> IO[bytes]:
    path = file_of(location)
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise AudioError(location, "is a folder, pipe or device. Name an audio file.")
    if status.st_size == 0:
        raise AudioError(location, "is empty: it has 0 bytes. Copy it again.")
    file: IO[bytes] = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    return file if path == location else _read_slice(file, location, status.st_size)


def _open(location: str, file: IO[bytes], stack: ExitStack) -> Recording:
    # soundfile opens one file at a time, so threads wait for slow storage here instead.
    head = file.read(1024)
    file.seek(0)
    try:
        # libsndfile gets bytes of its own, as it must keep its place in them.
        source = (
            io.BytesIO(file.getvalue()) if isinstance(file, io.BytesIO) else os.fsencode(location)
        )
        sound = stack.enter_context(_Sound(source))
        samples = sound.frames if sound.frames < _UNKNOWN_LENGTH else None
        lack = shortfall(sound.extra_info, head, sound.frames)
        if sound.format == "MP3":
            start = Mp3Start(file)
            size = file.seek(0, os.SEEK_END)
            if not start.found:
                return _open_with_ffmpeg(location, file, stack)
            if size < 0.99 * start.stated_bytes:  # taggers leave the figure slightly off
                lack = f"{size:,} of {start.stated_bytes:,} bytes are there"
            if not start.states_length:
                file.seek(start.offset)
                content = start.endless_table(sound.samplerate) + file.read()
                sound, samples = stack.enter_context(_Sound(io.BytesIO(content))), None
    except (soundfile.SoundFileError, TypeError):  # TypeError: a .raw file, which has no header
        return _open_with_ffmpeg(location, file, stack)
    if lack:
        raise AudioError(location, f"is truncated: {lack}. Copy it again.")
    return Recording(sound.samplerate, sound.channels, samples, _sound_blocks(sound, location))


def _read_slice(file: IO[bytes], location: str, size: int) -> io.BytesIO:
    offset, length = map(int, location.rsplit(":", 2)[1:])
    if problem := zip_problem(file, size, offset, length):
        raise AudioError(
            location,
            f"has a wrong zip offset or length: {problem}. "
            "Write the manifest again from the archive.",
        )
    file.seek(offset)
    return io.BytesIO(file.read(length))


def _sound_blocks(sound: soundfile.SoundFile, location: str) -> Iterator[np.ndarray]:
    size = min(BLOCK_VALUES // sound.channels, sound.frames)
    try:
        while len(block := sound.read(size, dtype="float32", always_2d=True)):
            yield block
    except soundfile.SoundFileError as error:
        raise AudioError(location, f"is truncated or damaged ({error}). Copy it again.") from None


def _open_with_ffmpeg(location: str, file: IO[bytes], stack: ExitStack) -> Recording:
    path, unreadable = location, "is not audio, or is damaged"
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
    command += ["-i", f"file:{os.path.abspath(path)}", "-map", "0:a:0?"]
    command += ["-codec:a", "pcm_f32be", "-f", "au", "pipe:1"]
    # In a session of its own, or Ctrl-C would end it and make a sound clip look damaged.
    process = stack.enter_context(
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    )
    stack.callback(process.kill)
    output = process.stdout
    assert output is not None

    def complaints() -> str:
        log.seek(0)
        return log.read(1 << 16).decode(errors="replace").strip()

    def failure(cause: str) -> AudioError:
        last = re.split(r"\n|: |\] ", complaints())[-1]
        return AudioError(location, f"{cause} (ffmpeg: {last}). Export it again.")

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
        # ffmpeg counts a Matroska file that is cut short as a success.
        if process.wait() or "ended prematurely" in complaints():
            raise failure("is truncated or damaged")

    return Recording(rate, channels, None, blocks())
