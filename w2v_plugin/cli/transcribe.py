"""`w2v transcribe MODEL AUDIO...`"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.cli.recognition import (
    add_model_arguments,
    add_search_arguments,
    clock,
    load_recognizer,
    progress_bar,
    set_output_encoding,
)
from w2v_plugin.decode import formats
from w2v_plugin.decode.transcript import Transcript
from w2v_plugin.errors import InputError

_SUBTITLES = {"srt": formats.subrip, "vtt": formats.webvtt}


class _Recording(NamedTuple):
    location: str
    name: Path  # below the folder that was given, or the file's own name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_search_arguments(parser)
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help="files, or folders of them")
    parser.add_argument(
        "--format",
        choices=("text", "jsonl", *_SUBTITLES),
        default="text",
        help="a line of text or of JSON for each file, or subtitles (default: text)",
    )
    parser.add_argument(
        "--output-dir", type=Path, metavar="DIR", help="write one subtitle file a recording here"
    )


def run(args: argparse.Namespace) -> int:
    recordings, failures = _find(args.audio)
    if not recordings:
        return 1
    targets = _targets(recordings, args.format, args.output_dir)
    set_output_encoding(args.format)
    recognizer = load_recognizer(args)
    began = time.monotonic()
    done, seconds = 0, 0.0
    with progress_bar("Transcribing") as bar:
        results = recognizer.stream((r.location for r in recordings), progress=bar.update)
        for (location, _), target, result in zip(recordings, targets, results, strict=True):
            bar.clear()
            if isinstance(result, InputError):
                _complain(result if location in str(result) else f"{location}: {result}")
                failures += 1
                continue
            try:
                _write(_render(location, result, args.format), target)
            except InputError as error:
                _complain(error)
                failures += 1
                continue
            done += 1
            seconds += result.duration
            bar.set_postfix_str(f"{done} of {len(recordings)} files", refresh=False)
    print(
        f"Transcribed {done} of {len(recordings)} files, {clock(seconds)} of audio, "
        f"in {time.monotonic() - began:.1f} s",
        file=sys.stderr,
    )
    return 1 if failures else 0


def _find(arguments: list[str]) -> tuple[list[_Recording], int]:
    """The recordings, and the number of folders that gave none."""
    from w2v_plugin.audio.folders import find_recordings

    recordings = []
    failures = 0
    for argument in arguments:
        path = Path(argument)
        if not argument or not path.is_dir():
            recordings.append(_Recording(argument, Path(path.name or "unnamed")))
            continue
        try:
            recordings += [_Recording(str(f), f.relative_to(path)) for f in find_recordings(path)]
        except InputError as error:
            _complain(error)
            failures += 1
    return recordings, failures


def _targets(recordings: list[_Recording], kind: str, folder: Path | None) -> list[Path | None]:
    """The file for each recording's output; None stands for standard output."""
    if folder is None:
        if kind in _SUBTITLES and len(recordings) > 1:
            raise InputError(
                f"{len(recordings)} recordings need a subtitle file each. Give --output-dir DIR."
            )
        return [None] * len(recordings)
    if kind not in _SUBTITLES:
        raise InputError(
            f"--output-dir is for --format srt or vtt. For {kind}, redirect the output with > FILE."
        )
    taken: dict[Path, str] = {}
    for location, name in recordings:
        target = folder / name.with_suffix(f".{kind}")
        if target in taken:
            raise InputError(
                f"{taken[target]} and {location} would both be written to {target}. "
                "Rename one, or transcribe them into different folders."
            )
        taken[target] = location
    folder.mkdir(parents=True, exist_ok=True)
    return [*taken]


def _render(location: str, transcript: Transcript, kind: str) -> str:
    if kind == "text":
        return formats.table_row(location, transcript.text)
    if kind == "jsonl":
        return formats.json_line(location, transcript)
    return _SUBTITLES[kind](transcript)


def _write(text: str, target: Path | None) -> None:
    if target is None:
        print(text, end="", flush=True)
        return
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{target}: cannot be written ({error.strerror}).") from None


def _complain(error: InputError | str) -> None:
    print(f"w2v transcribe: {formats.printable(str(error))}", file=sys.stderr)
