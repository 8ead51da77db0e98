"""`w2v transcribe MODEL AUDIO...`, and the options that `evaluate` and `align` share with it."""

from __future__ import annotations

import argparse
import io
import logging
import os
import re
import shlex
import sys
import time
import unicodedata
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from w2v_plugin.cli import add_encoding
from w2v_plugin.decode.transcript import render
from w2v_plugin.errors import InputError, counted, printable
from w2v_plugin.host import DEVICE_NAMES
from w2v_plugin.outputs import refuse_to_replace, replacing, sweep
from w2v_plugin.progress import audio_progress
from w2v_plugin.search.greedy import HOT_WORD_SCORE, LEXICON, OPEN
from w2v_plugin.search.hot_words import read_hot_words

if TYPE_CHECKING:
    from w2v_plugin.decode.recognizer import Recognizer

logger = logging.getLogger(__name__)

_SUBTITLES = ("srt", "vtt")


class _Recording(NamedTuple):
    location: str
    name: Path  # below the folder that was given, or the file's own name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_search_arguments(parser)
    add = parser.add_argument
    add("audio", nargs="+", metavar="AUDIO", help="files, or folders of them")
    add(
        "--format",
        choices=("text", "jsonl", *_SUBTITLES),
        default="text",
        help="a line of text or of JSON for each file, or subtitles (default: text)",
    )
    add("--output-dir", type=Path, metavar="DIR", help="write one subtitle file a recording here")
    add("--overwrite", action="store_true", help="replace subtitle files (default: keep them)")


def run(args: argparse.Namespace) -> int:
    if args.overwrite and args.output_dir is None:
        raise InputError("--overwrite is for the files of --output-dir. Leave it out.")
    recordings, failures = _find(args.audio)
    if not recordings:
        return 1
    targets = _targets(recordings, args.format, args.output_dir)
    jobs = _still_to_do(recordings, targets, args)
    if not jobs:
        return 1 if failures else 0
    set_output_encoding(args.format)
    recognizer = load_recognizer(args)
    began = time.monotonic()
    done, seconds = 0, 0.0
    with audio_progress("Transcribing") as bar:
        results = recognizer.stream((location for location, _ in jobs), progress=bar.update)
        for (location, target), result in zip(jobs, results, strict=True):
            bar.clear()
            try:
                if isinstance(result, InputError):
                    raise result if location in str(result) else InputError(f"{location}: {result}")
                _write(render(args.format, location, result), target, args.overwrite)
            except InputError as error:
                _complain(error)
                failures += 1
                continue
            done += 1
            seconds += result.duration
            bar.set_postfix_str(f"{done} of {len(jobs)} files", refresh=False)
    print(
        f"Transcribed {done} of {len(jobs)} files, {clock(seconds)} of audio, "
        f"in {time.monotonic() - began:.1f} s",
        file=sys.stderr,
    )
    return 1 if failures else 0


def _find(arguments: list[str]) -> tuple[list[_Recording], int]:
    """Returns the recordings, and the number of folders that gave none."""
    from w2v_plugin.audio.files import find_recordings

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
    """Returns the file for each recording's output; None stands for standard output."""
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
    targets = [folder / name.with_suffix(f".{kind}") for _, name in recordings]
    taken: dict[str, str] = {}
    for (location, _), target in zip(recordings, targets, strict=True):
        # Links can join two names, and many file systems ignore case and the form of accents.
        file = unicodedata.normalize("NFC", os.path.realpath(target)).casefold()
        if file in taken:
            raise InputError(
                f"{taken[file]} and {location} would both be written to {target}. "
                "Rename one, or transcribe them into different folders."
            )
        taken[file] = location
    folder.mkdir(parents=True, exist_ok=True)
    for parent in {target.parent for target in targets}:
        sweep(parent)
    return [*targets]


def _still_to_do(
    recordings: list[_Recording], targets: list[Path | None], args: argparse.Namespace
) -> list[tuple[str, Path | None]]:
    """Returns each recording with its target, but for those whose subtitles exist and are kept."""
    locations = [location for location, _ in recordings]
    existing = [target for target in targets if target and target.is_file()]
    sources = filter(None, [*locations, args.lm, args.lexicon, args.hot_words])
    refuse_to_replace(existing, overwrite=True, sources=sources)
    kept = set() if args.overwrite else set(existing)
    if kept:
        print(
            f"Kept {counted(len(kept), 'existing subtitle file')}, such as "
            f"{printable(str(existing[0]))}. --overwrite makes them anew.",
            file=sys.stderr,
        )
    jobs = [job for job in zip(locations, targets, strict=True) if job[1] not in kept]
    if jobs and args.output_dir and not os.access(args.output_dir, os.W_OK):
        raise InputError(f"{args.output_dir} cannot be written. Choose another --output-dir.")
    return jobs


def _write(text: str, target: Path | None, overwrite: bool) -> None:
    if target is None:
        print(text, end="", flush=True)
        return
    refuse_to_replace([target], overwrite=overwrite)  # it may have been made since the start
    with replacing(target, swept=True) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _complain(error: InputError) -> None:
    print(f"w2v transcribe: {printable(str(error))}", file=sys.stderr)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint, a folder or a hub name")
    parser.add_argument(
        "--device",
        type=_device,
        default="auto",
        help=f"auto, {', '.join(DEVICE_NAMES)}, or one of several, as gpu:1 (default: auto)",
    )
    add_blank_argument(parser)
    parser.add_argument("--language", metavar="CODE", help="the adapters of an MMS model, as tur")
    add = parser.add_mutually_exclusive_group().add_argument
    half = "always multiply in half precision (default: for much audio, after a check)"
    add("--bf16", action="store_const", const=True, help=half)
    add("--fp32", dest="bf16", action="store_const", const=False, help="never use half precision")


def _device(name: str) -> str:
    if name not in ("auto", *DEVICE_NAMES) and not re.fullmatch(r"(gpu|cuda|tpu|xla):[0-9]+", name):
        raise argparse.ArgumentTypeError(
            f"invalid choice: {name!r} (choose from auto, {', '.join(DEVICE_NAMES)}, gpu:N, tpu:N)"
        )
    return name


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    def defaults(name: str) -> str:
        return f"default: {getattr(OPEN, name):g}, or {getattr(LEXICON, name):g} if closed"

    add = parser.add_argument_group("language model").add_argument
    add("--lm", type=Path, metavar="FILE", help="an ARPA file, a KenLM binary, or their folder")
    add(
        "--open-vocabulary",
        action=argparse.BooleanOptionalAction,
        help="spell out the words that the language model lacks (the default), or write only its "
        "own: the closed search",
    )
    add("--lexicon", type=Path, metavar="FILE", help="the only words to write, with spellings")
    add("--beam", type=int, metavar="N", help=defaults("beam"))
    add("--lm-weight", type=float, metavar="X", help=defaults("weight"))
    add("--word-score", type=float, metavar="X", help=defaults("word_score"))
    add = parser.add_argument_group("names and terms to favour").add_argument
    add("--hot-word", action="append", default=[], metavar="PHRASE", help="repeatable")
    add("--hot-words", type=Path, metavar="FILE", help="with one on each line")
    add("--hot-word-score", type=float, metavar="X", help=f"a letter (default: {HOT_WORD_SCORE:g})")
    add_encoding(parser, "--hot-words and --lexicon files")


def add_blank_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--blank",
        metavar="TOKEN",
        help="a transformers model's blank, or its number (default: found from the model's output)",
    )


def load_model(args: argparse.Namespace, **search: Any) -> Recognizer:
    """Loads the model that the options of `add_model_arguments` name."""
    from w2v_plugin.backends import has_tpu
    from w2v_plugin.decode.recognizer import Recognizer

    model = {name: getattr(args, name) for name in ("device", "bf16", "blank", "language")}
    recognizer = Recognizer.load(args.model, **model, **search)
    # A process keeps a TPU until it ends, so only a command takes one unasked.
    if args.device == "auto" and has_tpu():
        recognizer.acoustic.spare_device = "tpu"
    return recognizer


def load_recognizer(args: argparse.Namespace) -> Recognizer:
    """Loads the model with the search that the options ask for."""
    if args.open_vocabulary is False and args.lm is None:
        raise InputError("--no-open-vocabulary keeps to a language model's words. Give --lm.")
    names = "lm", "lexicon", "beam", "lm_weight", "word_score", "open_vocabulary", "hot_word_score"
    if args.encoding and not (args.hot_words or args.lexicon):
        raise InputError("--encoding is for the files of --hot-words and --lexicon. Drop it.")
    listed = read_hot_words(args.hot_words, args.encoding) if args.hot_words else ()
    search = {name: getattr(args, name) for name in names}
    search["encoding"] = args.encoding if args.lexicon else None
    recognizer = load_model(args, hot_words=[*args.hot_word, *listed], **search)
    if recognizer.has_language_model and args.lm is None:
        folder = shlex.quote(f"{args.model.rstrip('/')}/language_model")
        logger.info(f"The model has a language model. To use it: --lm {folder}")
    return recognizer


def set_output_encoding(kind: str) -> None:
    """Makes standard output UTF-8 in any locale, for every format but the plain table."""
    if kind != "text" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def clock(seconds: float) -> str:
    """Returns a length of time as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))
