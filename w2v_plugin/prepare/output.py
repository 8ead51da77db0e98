"""Writes the data folder: manifests, labels, dictionary, and audio that was cut or converted.

All is written into a hidden folder and then moved into place. Only what an earlier `w2v prepare`
wrote is ever replaced or deleted: its log names its splits, and its audio has names of a form that
nothing else has.
"""

from __future__ import annotations

import hashlib
import io
import os
import re
import shutil
import zipfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import BinaryIO

import numpy as np
import soundfile

from w2v_plugin.audio.files import file_of, is_audio
from w2v_plugin.audio.reading import stream_audio
from w2v_plugin.corpus.manifest import CONVERTED, SHARDS, Manifest, prepared_name
from w2v_plugin.errors import UNPRINTABLE, InputError, printable
from w2v_plugin.outputs import scratch
from w2v_plugin.prepare import RATE, Clip, Splits, grouped
from w2v_plugin.prepare.audio_index import suffix_of
from w2v_plugin.prepare.report import Findings, first_few, in_parallel
from w2v_plugin.prepare.tables import stream_cells
from w2v_plugin.text.labels import write_dictionary

DICTIONARY = "dict.ltr.txt"
LOG = "prepare.log"
SHARD_BYTES = 1 << 30
_RESIDENT_BYTES = 8 << 20  # two minutes
_THREADS = min(8, os.cpu_count() or 1)
# The top of the log, as every release writes it: a heading, then a line for each split's files.
_SPLIT_LINE = re.compile(rb"  ([\w\x80-\xff]+) +[\d.]+ (?:min|h), \d+ clip.*\n")
_LOG_TOP = re.compile(rb"Read [\s\S]*?, and wrote .*:\r?\n((?:%b)+)" % _SPLIT_LINE.pattern)
_LOG_TOP_BYTES = 1 << 20

_Entry = tuple[Clip, bytes, str]  # of a shard: a clip, its file's content and that file's ending


class Destination:
    """The folder `OUT`: says whether it may be written, and puts a finished result in it."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self._overwrite = Path(os.path.realpath(path)), overwrite
        self._name = printable(str(path))

    def check_sources(self, paths: Iterable[str | Path]) -> None:
        """Raises if the folder is or holds something that the command reads, also through links."""
        if not self._entries():
            return
        for path in paths:
            real = os.path.realpath(path)
            if f"{real}/".startswith(os.path.join(self.path, "")):
                relation = "is" if real == str(self.path) else "holds"
                raise InputError(
                    f"{self._name} {relation} {printable(str(path))}, which this command reads, "
                    "so nothing is written there. Name a new folder last."
                )

    def check(self, splits: Iterable[str] = ()) -> None:
        """Raises unless the folder is new or empty, or is an earlier result and may be replaced."""
        way_out = "The last path is the folder to write. Add a new one, or name another."
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self._name} is a file. {way_out}")
        if UNPRINTABLE.search(str(self.path)):
            raise InputError(
                f"a manifest cannot name the folder {printable(str(self.path))}. "
                "Choose a path in UTF-8 without control characters."
            )
        others = self.others()
        if others and not self._earlier_files():
            raise InputError(
                f"{self._name} holds {printable(first_few(others))}, which `w2v prepare` did not "
                f"write, so nothing is written there. {way_out}"
            )
        if self._entries() and not self._overwrite:
            raise InputError(
                f"{self._name} already holds prepared data. "
                "Write into another folder, or add --overwrite to replace it."
            )
        if taken := [name for name in file_names(splits) if name in others]:
            raise InputError(
                f"{self._name} holds {first_few(taken)}, which {LOG} does not show to be from "
                "`w2v prepare`. Move them away, or write into another folder."
            )

    def others(self) -> list[str]:
        """Returns the names in the folder that are not from an earlier run."""
        earlier = self._earlier_files()
        for folder in (self.path / CONVERTED, self.path / SHARDS):
            # With no log, these may be from a first run that was killed as it moved them in.
            files = (prepared_name(str(file)) for file in folder.glob("*"))
            if LOG in earlier or (folder.is_dir() and all(files)):
                earlier.append(folder.name)
        return [name for name in self._entries() if name not in earlier]

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yields a hidden folder whose files replace the earlier result if the block succeeds."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        try:
            with scratch(self.path) as folder:
                yield folder
                # Another command may have written here in the meantime.
                self.check(path.stem for path in folder.glob("*.tsv"))
                self._publish(folder)
        except BaseException:
            with suppress(OSError):
                for folder in made:
                    folder.rmdir()
            raise

    def _publish(self, staging: Path) -> None:
        """Moves the files in, in an order in which a kill never pairs old labels with new clips.

        Audio is named by its content, so new files do not disturb the old manifests. A split's
        `.ltr` comes first and goes last, so that the next run knows all the files for its own.
        """
        needed = set(self._audio_of_other_manifests())
        for file in sorted(staging.glob("*/*")):
            needed.add(name := f"{file.parent.name}/{file.name}")
            (self.path / file.parent.name).mkdir(exist_ok=True)
            shutil.move(file, self.path / name)
        for name in reversed(self._earlier_files()):
            if name != LOG:
                (self.path / name).unlink(missing_ok=True)
        for name in file_names(sorted(path.stem for path in staging.glob("*.tsv"))):
            (staging / name).replace(self.path / name)
        for folder in (self.path / CONVERTED, self.path / SHARDS):
            # A link may lead to audio that another data folder uses.
            if folder.is_dir() and not folder.is_symlink():
                for file in folder.iterdir():
                    if (prepared := prepared_name(str(file))) and prepared not in needed:
                        file.unlink()
                with suppress(OSError):
                    folder.rmdir()

    def _entries(self) -> list[str]:
        """Returns the folder's names, but for those that file managers and mounts put anywhere."""
        names = sorted(os.listdir(self.path)) if self.path.is_dir() else []
        return [name for name in names if not name.startswith(".") and name != "lost+found"]

    def _earlier_files(self) -> list[str]:
        """Returns the names of the text files that the earlier run wrote, if there was one."""
        if not (self.path / LOG).is_file():
            return []
        with (self.path / LOG).open("rb") as file:
            top = _LOG_TOP.match(file.read(_LOG_TOP_BYTES))
        # A report that was saved into a corpus must not pass off the corpus's train.tsv as ours.
        named = map(os.fsdecode, _SPLIT_LINE.findall(top[1] if top else b""))
        splits = [x for x in named if (self.path / f"{x}.ltr").exists()]
        is_alone = set(self._entries()) <= {LOG, DICTIONARY, CONVERTED, SHARDS}
        return file_names(splits) if splits or (top and is_alone) else []

    def _audio_of_other_manifests(self) -> Iterator[str]:
        """Yields the prepared audio that the user's own manifests list, such as a subset's."""
        for name in self.others():
            if name.endswith(".tsv"):
                with suppress(InputError):  # a table of another kind
                    manifest = Manifest(self.path / name, errors=[])
                    rows = manifest.names(0, len(manifest))
                    paths = (os.path.join(manifest.written_root, row) for row in rows)
                    yield from filter(None, map(prepared_name, paths))


def file_names(splits: Iterable[str]) -> list[str]:
    """Returns the text files of a data folder, in the order in which they are put in place."""
    names = [f"{split}.{suffix}" for split in splits for suffix in ("ltr", "wrd", "tsv")]
    return [LOG, *names, DICTIONARY]


def write_text_files(
    staging: Path, final: Path, splits: Splits, letters: Counter[str], clip_count: int, log: str
) -> None:
    """Writes the manifests, labels, dictionary and log, which will move to `final`."""

    def write(name: str, lines: Iterable[str]) -> None:
        with open(staging / name, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in lines)

    for split, clips in splits.items():
        write(f"{split}.tsv", _manifest_lines(clips, final))
        # fairseq ends every word with a bar, the last one too.
        write(f"{split}.ltr", (" ".join(clip.text.replace(" ", "|") + "|") for clip in clips))
        write(f"{split}.wrd", (clip.text for clip in clips))
    counts = Counter({**letters, "|": letters[" "] + clip_count})
    del counts[" "]
    write_dictionary(staging / DICTIONARY, counts)
    write(LOG, [log])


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
                part.write(target := folder / f"{Path(source).stem[:50]}-{id(part.clip):x}.flac")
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
            if name.startswith(CONVERTED) and (is_new or (staging / name).exists()):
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
