"""`w2v transcribe` and `w2v align`, and the options of a model and of its search."""

from __future__ import annotations

import argparse
import io
import logging
import os
import re
import shlex
import sys
import textwrap
import time
from collections.abc import Sequence
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from w2v_plugin.audio.files import find_recordings, is_audio
from w2v_plugin.cli import add_blank_argument, add_encoding
from w2v_plugin.decode.scoring import describe_mismatch
from w2v_plugin.decode.transcript import (
    SUBTITLES,
    Alignment,
    plan_subtitle_files,
    render,
    write_subtitle_file,
)
from w2v_plugin.errors import MAX_ALIGNED_CHARACTERS, InputError, counted, printable
from w2v_plugin.host import DEVICE_NAMES
from w2v_plugin.progress import audio_progress
from w2v_plugin.search.greedy import HOT_WORD_SCORE, LEXICON, OPEN
from w2v_plugin.search.hot_words import read_hot_words
from w2v_plugin.text.files import read_text
from w2v_plugin.text.vocabulary import UNSPACED_SCRIPT

if TYPE_CHECKING:
    from w2v_plugin.checkpoints.kept_lm import KeptLm
    from w2v_plugin.decode.recognizer import Recognizer

logger = logging.getLogger(__name__)

_TIMED = (".srt", ".vtt", ".textgrid", ".eaf", ".ctm", ".stm")
_FILE_NAME = re.compile(r".*\.(txt|text|lab|wrd|md|docx?|pdf)|[./~]*[\w.-]*/\S*", re.IGNORECASE)
_PROBLEMS_SHOWN = 10


def add_transcribe_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_search_arguments(parser)
    add = parser.add_argument
    add("audio", nargs="+", metavar="AUDIO", help="files, or folders of them")
    formats = "a line of text or of JSON for each file, or subtitles (default: text)"
    add("--format", choices=("text", "jsonl", *SUBTITLES), default="text", help=formats)
    add("--output-dir", type=Path, metavar="DIR", help="write one subtitle file a recording here")
    add("--overwrite", action="store_true", help="replace subtitle files (default: keep them)")


def run_transcribe(args: argparse.Namespace) -> int:
    if args.overwrite and args.output_dir is None:
        raise InputError("--overwrite is for the files of --output-dir. Leave it out.")
    recordings, failures = _find(args.audio)
    if not recordings or not (jobs := _jobs(recordings, args)):
        return 1 if failures else 0
    _set_output_encoding(args.format)
    choose_lm(args)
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
                text = render(args.format, location, result)
                if target is None:
                    print(text, end="", flush=True)
                else:
                    write_subtitle_file(target, text, args.overwrite)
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


def _find(arguments: list[str]) -> tuple[list[tuple[str, Path]], int]:
    """Returns each recording with its name below its folder, and how many folders gave none."""
    recordings, failures = [], 0
    for argument in arguments:
        path = Path(argument)
        if not argument or not path.is_dir():
            recordings.append((argument, Path(path.name or "unnamed")))
            continue
        try:
            recordings += [(str(file), file.relative_to(path)) for file in find_recordings(path)]
        except InputError as error:
            _complain(error)
            failures += 1
    return recordings, failures


def _jobs(
    recordings: list[tuple[str, Path]], args: argparse.Namespace
) -> Sequence[tuple[str, Path | None]]:
    """Returns each recording to transcribe, with its file. None stands for standard output."""
    folder, kind = args.output_dir, args.format
    if folder is None:
        if kind in SUBTITLES and len(recordings) > 1:
            raise InputError(
                f"{len(recordings)} recordings need a subtitle file each. Give --output-dir DIR."
            )
        return [(location, None) for location, _ in recordings]
    if kind not in SUBTITLES:
        raise InputError(
            f"--output-dir is for --format srt or vtt. For {kind}, redirect the output with > FILE."
        )
    sources = filter(None, [args.lm, args.lexicon, args.hot_words])
    planned = plan_subtitle_files(recordings, folder, kind, sources)
    if not args.overwrite and (kept := list(filter(Path.is_file, planned))):
        files = f"{counted(len(kept), 'existing subtitle file')}, such as {printable(str(kept[0]))}"
        print(f"Kept {files}. --overwrite makes them anew.", file=sys.stderr)
        for target in kept:
            del planned[target]
    if planned and not os.access(folder, os.W_OK):
        raise InputError(f"{folder} cannot be written. Choose another --output-dir.")
    return [(location, target) for target, location in planned.items()]


def _complain(error: InputError) -> None:
    print(f"w2v transcribe: {printable(str(error))}", file=sys.stderr)


def add_align_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("audio", metavar="AUDIO", help="one recording")
    add("text", metavar="TEXT", help="a plain text file, or the words themselves in quotes")
    formats = ("text", "jsonl", *SUBTITLES, "textgrid", "ctm")
    add("--format", type=str.lower, choices=formats, default="text", help="default: text, a table")
    add_encoding(parser, "a text file")


def run_align(args: argparse.Namespace) -> int:
    text = _text_to_align(args.text, args.encoding)
    _set_output_encoding(args.format)
    recognizer = _load_model(args, lm=False)
    with audio_progress("Aligning") as bar:
        alignment = recognizer.align(args.audio, text, progress=bar.update)
    print(render(args.format, args.audio, alignment), end="", flush=True)
    _report_alignment(alignment)
    return 0


def _text_to_align(argument: str, encoding: str | None) -> str:
    """Returns the text of the file that TEXT names, or else TEXT itself."""
    if not os.path.exists(argument):
        is_one_word = len(argument.split()) < 2 and not UNSPACED_SCRIPT.search(argument)
        if is_one_word or _FILE_NAME.fullmatch(argument):
            raise InputError(
                f"{argument}: no such file. Give a text file, or two or more words in quotes."
            )
        if encoding:
            raise InputError("--encoding is for a text file, not for words in quotes. Drop it.")
        return argument
    path = Path(argument)
    if path.suffix.lower() in _TIMED:
        raise InputError(f"{path} has times and markup, which are not spoken. Give plain text.")
    if is_audio(path.name):
        raise InputError(f"{path} is a recording, by its name. The order is MODEL AUDIO TEXT.")
    if path.stat().st_size > 4 * MAX_ALIGNED_CHARACTERS:
        raise InputError(
            f"{path} is over the limit of {MAX_ALIGNED_CHARACTERS:,} characters. Give the part "
            "that the recording has."
        )
    return read_text(path, encoding)


def _report_alignment(alignment: Alignment) -> None:
    runs = [list(run) for spoken, run in groupby(alignment.words, lambda x: x.spoken) if not spoken]
    problems = [(run[0].start, f"not spoken: {' '.join(x.text for x in run)}") for run in runs]
    problems += [(start, f"not in the text: {end - start:.1f} s") for start, end in alignment.extra]
    for start, problem in sorted(problems)[:_PROBLEMS_SHOWN]:
        logger.warning(f"At {start:.2f} s, {printable(textwrap.shorten(problem, 90))}")
    if len(problems) > _PROBLEMS_SHOWN:
        logger.warning(f"--format jsonl has these and {len(problems) - _PROBLEMS_SHOWN} more.")
    spoken = sum(word.spoken for word in alignment.words)
    missing = 100 - 100 * spoken / len(alignment.words)
    extra = 100 * sum(end - start for start, end in alignment.extra) / (alignment.duration or 1)
    logger.info(f"Found {spoken} of {len(alignment.words)} words.")
    logger.info(f"Unmatched: {missing:.1f}% of the words, and {extra:.1f}% of the recording.")
    logger.info(describe_mismatch(max(missing, extra)))


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint, a folder or a hub name")
    devices = f"auto, {', '.join(DEVICE_NAMES)}, or one of several, as gpu:1 (default: auto)"
    add("--device", type=_device, default="auto", help=devices)
    add_blank_argument(parser)
    add("--language", metavar="CODE", help="the adapters of an MMS model, as tur")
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
    add(
        "--lm",
        type=Path,
        metavar="FILE",
        help="an ARPA file, a KenLM binary, or their folder (default: the one that training kept)",
    )
    add("--no-lm", action="store_true", help="do not use the one that training kept")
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


def _load_model(args: argparse.Namespace, **search: Any) -> Recognizer:
    """Loads the model that the options of `add_model_arguments` name."""
    from w2v_plugin.backends import has_tpu
    from w2v_plugin.decode.recognizer import Recognizer

    model = {name: getattr(args, name) for name in ("device", "bf16", "blank", "language")}
    recognizer = Recognizer.load(args.model, **model, **search)
    # A process keeps a TPU until it ends, so only a command takes one unasked.
    if args.device == "auto" and has_tpu():
        recognizer.acoustic.spare_device = "tpu"
    return recognizer


def choose_lm(args: argparse.Namespace) -> KeptLm | None:
    """Fills in `args.lm` and its weights from the language model that training has kept."""
    from w2v_plugin.decode.recognizer import usable_kept_lm

    if args.no_lm and args.lm is not None:
        raise InputError("--lm and --no-lm contradict each other. Leave one of them out.")
    if args.no_lm or args.lm is not None:
        return None
    closed = args.open_vocabulary is False or args.lexicon is not None
    if not (found := usable_kept_lm(args.model, closed, args.lm_weight, args.word_score)):
        return None
    args.lm, kept, args.lm_weight, args.word_score = found
    logger.info(f"Using the language model {args.lm}. To leave it out, add --no-lm.")
    return kept


def load_recognizer(args: argparse.Namespace) -> Recognizer:
    """Loads the model with the search that the options ask for."""
    if args.open_vocabulary is False and args.lm is None:
        raise InputError("--no-open-vocabulary keeps to a language model's words. Give --lm.")
    if args.encoding and not (args.hot_words or args.lexicon):
        raise InputError("--encoding is for the files of --hot-words and --lexicon. Drop it.")
    listed = read_hot_words(args.hot_words, args.encoding) if args.hot_words else ()
    names = "lm", "lexicon", "beam", "lm_weight", "word_score", "open_vocabulary", "hot_word_score"
    search = {name: getattr(args, name) for name in names}
    search["lm"] = args.lm or False
    search["encoding"] = args.encoding if args.lexicon else None
    recognizer = _load_model(args, hot_words=[*args.hot_word, *listed], **search)
    if recognizer.has_language_model and args.lm is None and not args.no_lm:
        folder = shlex.quote(f"{args.model.rstrip('/')}/language_model")
        logger.info(f"The model has a language model. To use it: --lm {folder}")
    return recognizer


def _set_output_encoding(kind: str) -> None:
    """Makes standard output UTF-8 in any locale, for every format but the plain table."""
    if kind != "text" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def clock(seconds: float) -> str:
    """Returns a length of time as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))
