"""`w2v align`."""

from __future__ import annotations

import argparse
import logging
import os
import re
import textwrap
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from w2v_plugin.audio.files import is_audio
from w2v_plugin.cli import add_encoding, destinations
from w2v_plugin.cli.recognition import add_model_arguments, alphabet_file, load_model
from w2v_plugin.decode.filling import align_segments
from w2v_plugin.decode.scoring import describe_mismatch
from w2v_plugin.decode.transcript import Alignment
from w2v_plugin.errors import MAX_ALIGNED_CHARACTERS, InputError, counted, printable
from w2v_plugin.prepare.tier_choice import choose_tiers_to_align
from w2v_plugin.progress import audio_progress
from w2v_plugin.text.files import read_text
from w2v_plugin.text.vocabulary import UNSPACED_SCRIPT

logger = logging.getLogger(__name__)

_TIMED = (".srt", ".vtt", ".textgrid", ".eaf", ".ctm", ".stm")
_FILE_NAME = re.compile(r".*\.(txt|text|lab|wrd|md|docx?|pdf)|[./~]*[\w.-]*/\S*", re.IGNORECASE)
_PROBLEMS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("audio", metavar="AUDIO", help="one recording, or an .eaf or .TextGrid file without TEXT")
    # With nargs="?", argparse would not look for it after an option.
    text = add(
        "text", metavar="[TEXT]", help="a plain text file, or the words themselves in quotes"
    )
    text.required = False
    formats = ("text", "jsonl", *destinations.FILE_FORMATS, "ctm")
    add("--format", type=str.lower, choices=formats, help="default: text, a table")
    add_encoding(parser, "text files or a TextGrid")
    destinations.add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    destinations.settle_format(args, [args.audio])
    kind = destinations.format_of(args.audio)
    if os.path.isdir(args.audio) or (kind is None) == (args.text is None):
        raise InputError("give one recording and its TEXT, or one .eaf or .TextGrid file alone.")
    letters = alphabet_file(args)
    if kind == "eaf" and args.encoding and not letters:
        raise InputError("an ELAN file states its own encoding. Drop --encoding.")
    text = "" if kind else _text_to_align(args.text, args.encoding, bool(letters))
    jobs, errors = destinations.find_jobs(args, [args.audio], choose_tiers_to_align, args.encoding)
    if errors:
        raise errors[0]
    if jobs[0].annotated and not any(tier.written() for tier in jobs[0].annotated.tracks):
        raise InputError(f"{args.audio} has no text to align. `w2v transcribe` writes some.")
    for job in destinations.plan_files(args, jobs, filter(None, [args.text, letters])):
        recognizer = load_model(args, lm=False)
        with audio_progress("Aligning") as bar:
            if job.annotated:
                edits, parts = align_segments(recognizer, job.annotated, bar.update)
                content: str | bytes = job.annotated.edited(edits, job.folder)
            else:
                parts = [(0, recognizer.align(job.location, text, progress=bar.update))]
                content = destinations.rendered(args.format, job, parts[0][1])
        destinations.write_result(job, content, args.overwrite)
        if parts:
            _report(parts, has_jsonl=not kind)
    return 0


def _text_to_align(argument: str, encoding: str | None, encoding_is_used: bool) -> str:
    """Returns the text of the file that TEXT names, or else TEXT itself."""
    if not os.path.exists(argument):
        is_one_word = len(argument.split()) < 2 and not UNSPACED_SCRIPT.search(argument)
        if is_one_word or _FILE_NAME.fullmatch(argument):
            raise InputError(
                f"{argument}: no such file. Give a text file, or two or more words in quotes."
            )
        if encoding and not encoding_is_used:
            raise InputError("--encoding is for a text file, not for words in quotes. Drop it.")
        return argument
    path = Path(argument)
    if path.suffix.lower() in _TIMED:
        alone = ", or give it alone, without AUDIO" if destinations.format_of(argument) else ""
        raise InputError(
            f"{path} has times and markup, which are not spoken. Give plain text{alone}."
        )
    if is_audio(path.name):
        raise InputError(f"{path} is a recording, by its name. The order is MODEL AUDIO TEXT.")
    if path.stat().st_size > 4 * MAX_ALIGNED_CHARACTERS:
        raise InputError(
            f"{path} is over the limit of {MAX_ALIGNED_CHARACTERS:,} characters. Give the part "
            "that the recording has."
        )
    return read_text(path, encoding)


def _report(parts: Sequence[tuple[float, Alignment]], has_jsonl: bool) -> None:
    """Logs what did not match in the alignments, each of which comes with its start."""
    problems = []
    for offset, alignment in parts:
        runs = [list(run) for said, run in groupby(alignment.words, lambda x: x.spoken) if not said]
        for run in runs:
            problems.append((offset + run[0].start, f"not spoken: {' '.join(x.text for x in run)}"))
        problems += [(offset + a, f"not in the text: {b - a:.1f} s") for a, b in alignment.extra]
    for start, problem in sorted(problems)[:_PROBLEMS_SHOWN]:
        logger.warning(f"At {start:.2f} s, {printable(textwrap.shorten(problem, 90))}")
    if len(problems) > _PROBLEMS_SHOWN:
        lead = "--format jsonl has these and" if has_jsonl else "There are"
        logger.warning(f"{lead} {len(problems) - _PROBLEMS_SHOWN} more.")
    words = [word for _, alignment in parts for word in alignment.words]
    spoken = sum(word.spoken for word in words)
    missing = 100 - 100 * spoken / len(words)
    seconds = sum(alignment.duration for _, alignment in parts)
    extra = 100 * sum(b - a for _, alignment in parts for a, b in alignment.extra) / (seconds or 1)
    logger.info(f"Found {spoken} of {counted(len(words), 'word')}.")
    logger.info(f"Unmatched: {missing:.1f}% of the words, and {extra:.1f}% of the recording.")
    logger.info(describe_mismatch(max(missing, extra)))
