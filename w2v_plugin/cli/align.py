"""`w2v align MODEL AUDIO TEXT`"""

from __future__ import annotations

import argparse
import logging
import os
import re
import textwrap
from itertools import groupby
from pathlib import Path

from w2v_plugin.cli import add_encoding
from w2v_plugin.cli.transcribe import add_model_arguments, load_model, set_output_encoding
from w2v_plugin.decode.scoring import describe_mismatch
from w2v_plugin.decode.transcript import Alignment, render
from w2v_plugin.errors import MAX_ALIGNED_CHARACTERS, InputError, printable
from w2v_plugin.progress import audio_progress
from w2v_plugin.text.vocabulary import UNSPACED_SCRIPT

logger = logging.getLogger(__name__)

_FORMATS = ("text", "jsonl", "srt", "vtt", "textgrid", "ctm")
_TIMED = (".srt", ".vtt", ".textgrid", ".eaf", ".ctm", ".stm")
_FILE_NAME = re.compile(r".*\.(txt|text|lab|wrd|md|docx?|pdf)|[./~]*[\w.-]*/\S*", re.IGNORECASE)
_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("audio", metavar="AUDIO", help="one recording")
    add("text", metavar="TEXT", help="a plain text file, or the words themselves in quotes")
    add("--format", type=str.lower, choices=_FORMATS, default="text", help="default: text, a table")
    add_encoding(parser, "a text file")


def run(args: argparse.Namespace) -> int:
    text = _read(args.text, args.encoding)
    set_output_encoding(args.format)
    recognizer = load_model(args)
    with audio_progress("Aligning") as bar:
        alignment = recognizer.align(args.audio, text, progress=bar.update)
    print(render(args.format, args.audio, alignment), end="", flush=True)
    _report(alignment)
    return 0


def _read(argument: str, encoding: str | None) -> str:
    from w2v_plugin.audio.files import is_audio
    from w2v_plugin.text.files import read_text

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


def _report(alignment: Alignment) -> None:
    runs = [list(run) for spoken, run in groupby(alignment.words, lambda x: x.spoken) if not spoken]
    problems = [
        (run[0].start, f"not spoken: {' '.join(word.text for word in run)}") for run in runs
    ]
    problems += [(start, f"not in the text: {end - start:.1f} s") for start, end in alignment.extra]
    for time, problem in sorted(problems)[:_SHOWN]:
        logger.warning(f"At {time:.2f} s, {printable(textwrap.shorten(problem, 90))}")
    if len(problems) > _SHOWN:
        logger.warning(f"--format jsonl has these and {len(problems) - _SHOWN} more.")
    spoken = sum(word.spoken for word in alignment.words)
    missing = 100 - 100 * spoken / len(alignment.words)
    extra = 100 * sum(end - start for start, end in alignment.extra) / (alignment.duration or 1)
    logger.info(f"Found {spoken} of {len(alignment.words)} words.")
    logger.info(f"Unmatched: {missing:.1f}% of the words, and {extra:.1f}% of the recording.")
    logger.info(describe_mismatch(max(missing, extra)))
