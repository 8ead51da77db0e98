"""What `w2v transcribe` and `w2v align` read, and the files that they write."""

from __future__ import annotations

import argparse
import os
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from w2v_plugin.audio.files import find_recordings
from w2v_plugin.cli import channel_choice, recording_choice
from w2v_plugin.decode.annotated import AnnotatedFile, TierChooser, open_annotated
from w2v_plugin.decode.drafts import new_tiers
from w2v_plugin.decode.elan_writer import new_elan
from w2v_plugin.decode.manual_work import holds_manual_work
from w2v_plugin.decode.textgrid_writer import new_textgrid
from w2v_plugin.decode.transcript import SUBTITLES, Transcript, render
from w2v_plugin.errors import InputError, counted, listed, printable
from w2v_plugin.outputs import refuse_to_replace, replacing, sweep
from w2v_plugin.prepare import SourceOptions
from w2v_plugin.prepare.source import CorpusSource

TIERED = ("eaf", "textgrid")
FILE_FORMATS = (*SUBTITLES, *TIERED)  # those that take a file for each recording
_FOR_ANNOTATIONS = ("tier", "recording", "channel", "audio_root", "audio_files")


@dataclass
class Job:
    """A recording or an annotation file, and where its result goes."""

    location: str
    name: Path  # of its result, below --output-dir
    annotated: AnnotatedFile | None = None
    target: Path | None = None  # None stands for standard output

    @property
    def folder(self) -> Path:
        """The folder that the result's links start from."""
        return self.target.parent if self.target else Path()

    def would_lose_work(self) -> bool:
        """Returns whether its target is an annotation file that someone has made or corrected."""
        if not (self.target and format_of(str(self.target)) and self.target.is_file()):
            return False
        return holds_manual_work(self.target, self.annotated)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    files = f"write a file for each recording here: {', '.join(FILE_FORMATS)}"
    add("--output-dir", type=Path, metavar="DIR", help=files)
    add("--overwrite", action="store_true", help="replace its files, but no edited eaf or textgrid")
    add = parser.add_argument_group("for an existing .eaf or .TextGrid file").add_argument
    several = partial(add, action="append", default=[])
    several("--tier", metavar="NAME", help="a transcript's; * is a wildcard; repeatable")
    recording = "which of several recordings a tier or speaker is heard in; repeatable"
    several("--recording", type=recording_choice, metavar="TIER=FILE", help=recording)
    channel = "hear a tier or speaker in left, right, a number from 1, or all; repeatable"
    several("--channel", type=channel_choice, metavar="NAME=SIDE", help=channel)
    add("--audio-root", type=Path, metavar="FOLDER", help="where the audio is")
    add("--audio-files", metavar="PATTERN", help="use only such recordings, as in '*_mic1.flac'")


def format_of(argument: str) -> str | None:
    """Returns the format of an annotation file, and None for anything else."""
    kind = Path(argument).suffix.lower()[1:]
    return kind if kind in TIERED and not os.path.isdir(argument) else None


def settle_format(args: argparse.Namespace, arguments: Sequence[str]) -> None:
    """Fills in `args.format`, which is that of the annotation files if any are given."""
    given = [argument for argument in arguments if format_of(argument)]
    is_chosen = args.format is not None
    if not is_chosen:
        args.format = format_of(given[0]) if given else _format_in_folders(args, arguments)
    for argument in given:
        if format_of(argument) != args.format:
            raise InputError(
                f"{argument} is copied in its own format, and not as {args.format}. Give its "
                "recording instead, or give it without --format and without other kinds of file."
            )
    if args.overwrite and args.output_dir is None:
        raise InputError("--overwrite is for the files of --output-dir. Leave it out.")
    if args.output_dir is not None and args.format not in FILE_FORMATS:
        way_out = "For" if is_chosen else "Add one, such as --format eaf. For"
        raise InputError(
            "--output-dir is for --format srt or vtt, and for eaf or textgrid. "
            f"{way_out} {args.format}, redirect the output with > FILE."
        )


def _format_in_folders(args: argparse.Namespace, arguments: Sequence[str]) -> str:
    """Returns the one format of the folders' annotation files, unless plain text can be meant."""
    sources = [CorpusSource(Path(x), SourceOptions()) for x in arguments if os.path.isdir(x)]
    kinds = [kind for kind in TIERED if any(x.all_files((f".{kind}",)) for x in sources)]
    if len(kinds) == 1 and (args.output_dir or not any(x.audio.recordings for x in sources)):
        return kinds[0]
    return "text"


def find_jobs(
    args: argparse.Namespace, arguments: Sequence[str], choose: TierChooser, encoding: str | None
) -> tuple[list[Job], list[InputError]]:
    """Returns what the arguments name, and why some of that cannot be used.

    A recording that belongs to one of the annotation files is no job of its own.
    """
    settings = {name: getattr(args, name) for name in _FOR_ANNOTATIONS}
    options = SourceOptions(encoding=encoding, **settings)
    jobs: list[Job] = []
    errors: list[InputError] = []
    taken: set[str] = set()  # the annotation files and their recordings, without their endings
    for argument in arguments:
        path = Path(argument)
        is_folder = bool(argument) and path.is_dir()
        if not is_folder and not format_of(argument):
            jobs.append(Job(argument, _renamed(Path(path.name or "unnamed"), args.format)))
            continue
        try:
            if not path.exists():
                raise InputError(f"{path} is missing. Correct the path or restore the file.")
            paths = _annotations_in(path, args) if is_folder else [path]
            is_in_place = is_folder and args.output_dir and _is_same(path, args.output_dir)
            if is_in_place:  # untouched drafts are results here, which their recordings make anew
                paths = list(filter(holds_manual_work, paths))
            taken.update(map(_stem, paths))
            if paths:
                files, failed, used = open_annotated(CorpusSource(path, options), paths, choose)
                taken.update(map(_stem, used))
                top = path if is_folder else path.parent
                if is_in_place:
                    print(printable(_kept_work(paths)), file=sys.stderr)
                else:
                    jobs += [Job(str(x.path), x.path.relative_to(top), x) for x in files]
                    errors += failed
            for file in _recordings_in(path, bool(paths)) if is_folder else ():
                jobs.append(Job(str(file), _renamed(file.relative_to(path), args.format)))
        except InputError as error:
            errors.append(error)
    if not (taken or errors) and (unused := [name for name, value in settings.items() if value]):
        flag = "--" + unused[0].replace("_", "-")
        raise InputError(f"{flag} is for an existing .eaf or .TextGrid file. Drop it, or give one.")
    return [x for x in jobs if format_of(x.location) or _stem(x.location) not in taken], errors


def _annotations_in(folder: Path, args: argparse.Namespace) -> list[Path]:
    """Returns the folder's files in the output's format, but for those in --output-dir."""
    if args.format not in TIERED:
        return []
    paths = list(CorpusSource(folder, SourceOptions()).all_files((f".{args.format}",)))
    if args.output_dir and folder.resolve() in args.output_dir.resolve().parents:
        return [path for path in paths if args.output_dir.resolve() not in path.resolve().parents]
    return paths


def _recordings_in(folder: Path, has_annotations: bool) -> list[Path]:
    """Returns the folder's recordings. One with annotation files need not have any."""
    if has_annotations and not CorpusSource(folder, SourceOptions()).audio.recordings:
        return []
    return find_recordings(folder)


def _renamed(name: Path, kind: str) -> Path:
    return name.with_suffix(".TextGrid" if kind == "textgrid" else f".{kind}")


def _stem(path: str | Path) -> str:
    return os.path.splitext(os.path.abspath(path))[0]


def _is_same(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def plan_files(args: argparse.Namespace, jobs: list[Job], sources: Iterable[Path]) -> list[Job]:
    """Gives the jobs their files in --output-dir, and returns those that are still to do.

    No file may serve two jobs, or be one that the command reads, as its other `sources` are.
    """
    folder, noun = args.output_dir, "subtitle file" if args.format in SUBTITLES else "file"
    if folder is None:
        if args.format in FILE_FORMATS and len(jobs) > 1:
            raise InputError(f"{len(jobs)} recordings need a {noun} each. Give --output-dir DIR.")
        return jobs
    planned: dict[Path, Job] = {}
    taken: dict[str, str] = {}
    for job in jobs:
        job.target = folder / job.name
        # Links can join two names, and many file systems ignore case and the form of accents.
        file = unicodedata.normalize("NFC", os.path.realpath(job.target)).casefold()
        if file in taken:
            raise InputError(
                f"{taken[file]} and {job.location} would both be written to {job.target}. "
                "Rename one, or transcribe them into different folders."
            )
        planned[job.target], taken[file] = job, job.location
    folder.mkdir(parents=True, exist_ok=True)
    for parent in {target.parent for target in planned}:
        sweep(parent)
    existing = list(filter(Path.is_file, planned))
    read = [job.location for job in jobs]
    read += [path for job in jobs if job.annotated for path in job.annotated.recordings]
    refuse_to_replace(existing, overwrite=True, sources=[*read, *sources])
    if edited := [target for target in existing if planned[target].would_lose_work()]:
        print(printable(_kept_work(edited)), file=sys.stderr)
    if others := [] if args.overwrite else [x for x in existing if x not in edited]:
        files = f"{counted(len(others), f'existing {noun}')}, such as {others[0]}"
        print(printable(f"Kept {files}. --overwrite makes them anew."), file=sys.stderr)
    for target in (*edited, *others):
        del planned[target]
    if planned and not os.access(folder, os.W_OK):
        raise InputError(f"{folder} cannot be written. Choose another --output-dir.")
    return list(planned.values())


def _kept_work(paths: Sequence[Path]) -> str:
    files = counted(len(paths), "file")
    return (
        f"Kept {files} with corrections or other work by hand, which is never replaced: "
        f"{listed(map(str, paths), len(paths))}. Move {'them' if paths[1:] else 'it'} away, or "
        "give another --output-dir."
    )


def rendered(kind: str, job: Job, result: Transcript) -> str | bytes:
    """Returns a recording's transcript or alignment in a command's --format."""
    if kind == "eaf":
        return new_elan(new_tiers(result, words_first=False), job.location, job.folder)
    if kind == "textgrid":  # scripts for Praat know an alignment's tiers by their numbers
        return new_textgrid(new_tiers(result, words_first=True), result.duration)
    text = render(kind, job.location, result)
    return text if kind == "text" else text.encode()


def write_result(job: Job, content: str | bytes, overwrite: bool) -> None:
    """Writes to the job's file or to standard output. Only text follows the locale's encoding."""
    if isinstance(content, str):
        print(content, end="", flush=True)
    elif job.target is None:
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
    elif job.would_lose_work():  # it may have been made or corrected since the plan
        raise InputError(_kept_work([job.target]))
    else:
        refuse_to_replace([job.target], overwrite=overwrite)
        with replacing(job.target, swept=True) as temporary:
            temporary.write_bytes(content)
