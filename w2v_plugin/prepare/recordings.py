"""Measures the audio, and writes the clips that have to be cut or converted."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import soundfile
from tqdm import tqdm

from w2v_plugin.audio.reading import Header, read_header, stream_audio
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.clips import Clip, Findings
from w2v_plugin.threads import map_ahead

RATE = 16_000
# Times in tables are rounded, so an end may pass the recording's by this much.
_SLACK_SECONDS = 0.05
_AHEAD = 512  # files, so that one long recording does not idle the other threads

Item = TypeVar("Item")
Result = TypeVar("Result")


def measure(clips: Sequence[Clip], findings: Findings) -> list[Clip]:
    """The clips whose audio opens, with their lengths filled in."""
    paths = list(dict.fromkeys(clip.audio for clip in clips))
    # More threads than cores, because the time goes in waiting for the disk or the network.
    results = _in_parallel(read_header, paths, "Reading headers", threads=16)
    headers = dict(zip(paths, results, strict=True))
    measured = []
    for clip in clips:
        header = headers[clip.audio]
        if isinstance(header, InputError):
            findings.errors.append(f"{clip.where}: {header}")
        elif problem := _set_length(clip, header):
            findings.errors.append(f"{clip.where}: {problem}")
        else:
            measured.append(clip)
    return measured


def _set_length(clip: Clip, header: Header) -> str | None:
    clip.samples, clip.rate = header.samples, header.rate
    if re.search(r"[\t\n\r\ud800-\udfff]", clip.audio):
        return f"a manifest cannot hold the name {clip.audio!r}. Rename the file."
    if clip.span is not None:
        whole = clip.seconds
        start, end = clip.span[0], clip.span[1] or whole
        if start >= whole or end > whole + _SLACK_SECONDS:
            return (
                f"the clip runs from {start:g} s to {end:g} s, but {clip.audio} lasts "
                f"{whole:.2f} s. Give the times in seconds from the start of that file."
            )
        if start == 0 and end >= whole - _SLACK_SECONDS:
            clip.span = None
        else:
            clip.samples, clip.rate = round((min(end, whole) - start) * RATE), RATE
    return None if clip.samples else f"the clip in {clip.audio} has no samples. Remove it."


def convert(clips: Sequence[Clip], staging: Path, final: Path, findings: Findings) -> set[str]:
    """Writes each clip into `staging` as 16 kHz mono FLAC, and points it to its place in `final`.

    Returns the recordings that could not be decoded.
    """
    groups: dict[str, list[Clip]] = {}
    for clip in clips:
        groups.setdefault(clip.audio, []).append(clip)
    staging.mkdir()

    def write(path: str) -> None:
        audio = np.concatenate([np.zeros(0, np.float32), *stream_audio(path, RATE)])
        parts = [_cut(audio, clip) for clip in groups[path]]
        for clip, part in zip(groups[path], parts, strict=True):
            # The hash keeps namesakes from different folders apart.
            digest = hashlib.sha256(f"{path}{clip.span}".encode()).hexdigest()[:12]
            name = f"{Path(path).stem[:50]}-{digest}.flac"
            # Resampling overshoots, and float files may be louder than integers can be.
            part = part / max(1.0, float(np.abs(part).max()))
            try:
                soundfile.write(staging / name, part, RATE, subtype="PCM_16")
            except soundfile.LibsndfileError as error:
                raise OSError(f"cannot write {staging / name}. Is the disk full?") from error
            clip.audio, clip.samples, clip.rate = str(final / name), len(part), RATE

    failed = set()
    results = _in_parallel(write, list(groups), "Converting", threads=min(8, os.cpu_count() or 1))
    for path, result in zip(groups, results, strict=True):
        if isinstance(result, InputError):
            findings.errors += [f"{clip.where}: {result}" for clip in groups[path]]
            failed.add(path)
    return failed


def _cut(audio: np.ndarray, clip: Clip) -> np.ndarray:
    if clip.span is not None:
        audio = audio[round(clip.span[0] * RATE) :][: clip.samples]
    if not len(audio):
        raise InputError(f"{clip.audio} is shorter than its header says. Replace the file.")
    return audio


def _in_parallel(
    job: Callable[[Item], Result], items: Sequence[Item], title: str, threads: int
) -> Iterator[Result | InputError]:
    def attempt(item: Item) -> Result | InputError:
        try:
            return job(item)
        except InputError as error:
            return error

    # In a log file, each refresh is more text, so there are few.
    interval = 0.2 if sys.stderr.isatty() else 10
    progress = tqdm(total=len(items), desc=title, unit=" files", mininterval=interval)
    with progress:
        for result in map_ahead(attempt, items, threads, _AHEAD):
            progress.update()
            yield result
