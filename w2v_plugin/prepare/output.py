"""Writes a data folder's files: manifests, labels, and audio that was cut or converted."""

from __future__ import annotations

import hashlib
import io
import os
import shutil
import zipfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import BinaryIO

import numpy as np
import soundfile

from w2v_plugin.audio.files import file_of, is_audio
from w2v_plugin.audio.reading import stream_audio
from w2v_plugin.corpus.manifest import CONVERTED, SHARDS, prepared_name
from w2v_plugin.errors import UNPRINTABLE, InputError
from w2v_plugin.prepare import RATE, Clip, Splits, grouped
from w2v_plugin.prepare.audio_index import suffix_of
from w2v_plugin.prepare.report import Findings, in_parallel
from w2v_plugin.prepare.tables import stream_cells

STEM_LENGTH = 50  # of a recording's name, with which the names of its cut clips start
SHARD_BYTES = 1 << 30
_RESIDENT_BYTES = 8 << 20  # two minutes
_THREADS = min(8, os.cpu_count() or 1)

_Entry = tuple[Clip, bytes, str]  # of a shard: a clip, its file's content and that file's ending


def split_files(splits: Splits, final: Path) -> dict[str, list[str]]:
    """Returns the lines of each split's manifest and labels, for a folder at `final`."""
    files = {}
    for split, clips in splits.items():
        lines = [(clip.lines or {}).get(split) or _label_lines(clip.text) for clip in clips]
        files[f"{split}.tsv"] = list(_manifest_lines(clips, final))
        files[f"{split}.ltr"] = [letters for letters, _ in lines]
        files[f"{split}.wrd"] = [words for _, words in lines]
    return files


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(f"{line}\n" for line in lines)


def _label_lines(text: str) -> tuple[str, str]:
    # fairseq ends every word with a bar, the last one too.
    return " ".join(text.replace(" ", "|") + "|"), text


def _manifest_lines(clips: Sequence[Clip], final: Path) -> Iterator[str]:
    folders = {os.path.dirname(clip.audio) for clip in clips}
    # Only the first line then names the data folder, and audio outside it has whole paths.
    yield (root := os.path.commonpath([x for x in folders if Path(x).parent == final] or folders))
    for clip in clips:
        path = clip.audio.removeprefix(os.path.join(root, ""))
        # fairseq strips each line, which would take a leading space off the name.
        yield f"{'./' if path[0].isspace() else ''}{path}\t{clip.samples}"


def write_audio(clips: list[Clip], staging: Path, convert: bool, findings: Findings) -> list[Clip]:
    """Writes the audio that cannot stay where it is. Returns the clips that failed to decode."""
    files = [clip for clip in clips if not clip.embedded]
    to_convert = [clip for clip in files if convert or clip.span or UNPRINTABLE.search(clip.audio)]
    if renamed := [clip.audio for clip in to_convert if not (convert or clip.span)]:
        findings.lists[f"Copied to {CONVERTED}, as the path has control characters"] += renamed
    failed = convert_files(to_convert, staging / CONVERTED, findings) if to_convert else []
    if embedded := [clip for clip in clips if clip.embedded]:
        failed += _write_shards(embedded, staging / SHARDS, convert, findings)
    paths = {clip.audio for clip in failed}
    return [clip for clip in clips if clip.audio in paths]


def convert_files(clips: list[Clip], folder: Path, findings: Findings) -> list[Clip]:
    """Writes each clip as 16 kHz mono FLAC, and points it there. Returns those that failed."""
    folder.mkdir()

    def write(parts: list[Clip]) -> None:
        source, written = parts[0].audio, []
        for channel, same in grouped((clip.channel, clip) for clip in parts).items():
            for part in cut(stream_audio(source, RATE, channel=channel), same, folder):
                # `gather_audio` gives the final name, and removes the files that no clip has.
                stem = Path(source).stem[:STEM_LENGTH]
                part.write(target := folder / f"{stem}-{id(part.clip):x}.flac")
                written.append((part.clip, str(target), part.samples))
        for clip, path, samples in written:
            clip.audio, clip.samples, clip.rate = path, samples, RATE

    recordings, failed = grouped((clip.audio, clip) for clip in clips).values(), []
    # Far ahead, so that one long recording does not idle the other threads.
    results = in_parallel(write, recordings, len(recordings), "Converting", _THREADS, ahead=512)
    for parts, result in zip(recordings, results, strict=True):
        if isinstance(result, InputError):
            findings.errors += [f"{clip.where}: {result}" for clip in parts]
            failed += parts
    return failed


def _write_shards(clips: list[Clip], folder: Path, convert: bool, findings: Findings) -> list[Clip]:
    """Moves embedded recordings into stored zip files, from which fairseq reads them by offset.

    A recording keeps its bytes unless it is cut or converted. Returns the clips that failed.
    """
    folder.mkdir()
    failed = []

    def encode(item: tuple[Clip, bytes]) -> _Entry:
        clip, content = item
        if not convert and clip.span is None:
            return clip, content, suffix_of(clip.audio) if is_audio(clip.audio) else ""
        try:
            [part] = cut(stream_audio(clip.where, RATE, content, clip.channel), [clip], folder)
            part.write(flac := io.BytesIO())
        except InputError:
            failed.append(clip)
            raise
        clip.samples, clip.rate = part.samples, RATE
        return clip, flac.getvalue(), ".flac"

    def entries() -> Iterator[_Entry]:
        threads = _THREADS if convert else 0
        for result in in_parallel(encode, _contents(clips), len(clips), "Writing shards", threads):
            if isinstance(result, InputError):
                findings.errors.append(str(result))
            else:
                yield result

    for first in (rest := entries()):
        _fill_shard(chain([first], rest), folder)
    return failed


def _contents(clips: list[Clip]) -> Iterator[tuple[Clip, bytes]]:
    """Yields the embedded clips with their bytes, reading each Parquet file once."""
    files = grouped((c.embedded[:2], (c.embedded.row, c)) for c in clips if c.embedded)
    for (path, column), numbered in files.items():
        rows = dict(numbered)
        for number, content in enumerate(stream_cells(path, column), 1):
            if number in rows:
                yield rows[number], content or b""


def _fill_shard(entries: Iterator[_Entry], folder: Path) -> None:
    unnamed, digest = folder / "shard", hashlib.sha256()
    places: list[tuple[Clip, int, int]] = []
    with unnamed.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for clip, content, suffix in entries:
            info = zipfile.ZipInfo(f"{len(places):07}{suffix}")
            archive.writestr(info, content)
            places.append((clip, file.tell() - len(content), len(content)))
            digest.update(f"{info.filename} {info.CRC} {len(content)}\n".encode())
            if file.tell() >= SHARD_BYTES:
                break
    # Named by content, so that a later run never changes a shard that a manifest points into.
    shard = unnamed.rename(folder / f"{digest.hexdigest()[:16]}.zip")
    for clip, offset, length in places:
        clip.audio = f"{shard}:{offset}:{length}"


class ClipBuffer:
    """Holds a clip's samples until their peak is known, on disk if they are many."""

    def __init__(self, clip: Clip, folder: Path) -> None:
        self.clip = clip
        self.start = round(clip.span[0] * RATE) if clip.span else 0
        self.stop = self.start + clip.samples if clip.span else None
        self.samples = 0
        # Resampling overshoots, and float files may be louder than integers can be.
        self._peak = 1.0
        self._held = SpooledTemporaryFile(_RESIDENT_BYTES, dir=str(folder))  # noqa: SIM115

    def add(self, block: np.ndarray, position: int) -> None:
        stop = None if self.stop is None else self.stop - position
        if len(inside := block[max(self.start - position, 0) : stop]):
            self._peak = max(self._peak, float(np.abs(inside).max()))
            self.samples += len(inside)
            self._held.write(inside.astype(np.float32).tobytes())

    def write(self, target: Path | BinaryIO) -> None:
        with self._held:
            if not self.samples:
                raise InputError(
                    f"{self.clip.audio} is shorter than its header says. Replace the file."
                )
            self._held.seek(0)
            try:
                with soundfile.SoundFile(target, "w", RATE, 1, "PCM_16", format="FLAC") as file:
                    while chunk := self._held.read(_RESIDENT_BYTES):
                        file.write(np.frombuffer(chunk, np.float32) / self._peak)
            except soundfile.LibsndfileError as error:
                raise OSError(f"cannot write {target}. Is the disk full?") from error


def cut(blocks: Iterable[np.ndarray], clips: Sequence[Clip], folder: Path) -> Iterator[ClipBuffer]:
    """Yields the clips of one recording, each as soon as the stream has passed its end."""
    buffers = (ClipBuffer(clip, folder) for clip in clips)
    waiting = deque(sorted(buffers, key=lambda part: part.start))
    under_way: list[ClipBuffer] = []
    position = 0
    for block in blocks:
        end = position + len(block)
        while waiting and waiting[0].start < end:
            under_way.append(waiting.popleft())
        for part in under_way:
            part.add(block, position)
        yield from (part for part in under_way if part.stop is not None and part.stop <= end)
        under_way = [part for part in under_way if part.stop is None or part.stop > end]
        position = end
    yield from (*under_way, *waiting)


def gather_audio(clips: Sequence[Clip], staging: Path, final: Path) -> None:
    """Leaves in `staging` just the audio that the folder is to hold, and points clips to `final`.

    That is what this run wrote, and what lies in another prepared folder, which may be moved or
    overwritten later. Cut clips are named by their content, so that a stale path finds the same
    sound or none.
    """
    names: dict[str, str] = {}
    for clip in clips:
        file = file_of(clip.audio)
        is_new = file.startswith(f"{staging}/")
        if file not in names:
            name = os.path.relpath(file, staging) if is_new else prepared_name(file)
            if name is None:
                continue
            is_taken = (staging / name).exists() or (final / name).exists()
            if name.startswith(CONVERTED) and (is_new or is_taken):
                name = _name_by_content(Path(file))
            names[file] = name
            _place(file, staging / name, is_new)
        clip.audio = f"{final / names[file]}{clip.audio[len(file) :]}"
    used = set(names.values())
    for path in list(staging.glob("*/*")):
        if f"{path.parent.name}/{path.name}" not in used:
            path.unlink()


def _name_by_content(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    stem = UNPRINTABLE.sub("_", file.stem.rpartition("-")[0])
    return f"{CONVERTED}/{stem}-{digest.hexdigest()[:12]}.flac"


def _place(file: str, target: Path, is_new: bool) -> None:
    """Moves a new file, and links another folder's, or copies it where links cannot reach."""
    if target.exists():
        return
    target.parent.mkdir(exist_ok=True)
    try:
        (os.rename if is_new else os.link)(os.path.realpath(file), target)
    except OSError:
        shutil.copyfile(file, target)
