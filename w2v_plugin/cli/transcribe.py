"""`w2v transcribe`."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from w2v_plugin.cli import destinations
from w2v_plugin.cli.destinations import FILE_FORMATS, TIERED, Job
from w2v_plugin.cli.recognition import (
    add_model_arguments,
    add_search_arguments,
    alphabet_file,
    choose_lm,
    clock,
    load_recognizer,
)
from w2v_plugin.decode.drafts import Utterance, at_pauses, most_worth_correcting
from w2v_plugin.decode.filling import transcribe_segments
from w2v_plugin.decode.transcript import timestamp
from w2v_plugin.errors import InputError, printable, printable_lines
from w2v_plugin.prepare.tier_choice import choose_tiers_to_fill
from w2v_plugin.progress import audio_progress

if TYPE_CHECKING:
    from w2v_plugin.decode.acoustic import Progress
    from w2v_plugin.decode.recognizer import Recognizer

_TO_CORRECT = 10


class _Transcribed(NamedTuple):
    content: str | bytes
    utterances: list[Utterance]
    seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_search_arguments(parser, "--alphabet, --hot-words, --lexicon and TextGrid files")
    add = parser.add_argument
    inputs = "recordings, .eaf or .TextGrid files to fill in a copy, or folders of them"
    add("audio", nargs="+", metavar="AUDIO", help=inputs)
    formats = (
        "a line of text or JSON for each file, subtitles, or ELAN's or Praat's (default: text)"
    )
    add("--format", type=str.lower, choices=("text", "jsonl", *FILE_FORMATS), help=formats)
    worth = f"list the utterances most worth correcting (default: {_TO_CORRECT} for eaf, textgrid)"
    add("--to-correct", type=_count, metavar="N", help=worth)
    destinations.add_output_arguments(parser)


def _count(word: str) -> int:
    if not word.isdecimal():
        raise argparse.ArgumentTypeError("give a whole number, or 0 for none")
    return int(word)


def run(args: argparse.Namespace) -> int:
    destinations.settle_format(args, args.audio)
    if args.to_correct is None:
        args.to_correct = _TO_CORRECT if args.format in TIERED else 0
    jobs, errors = destinations.find_jobs(args, args.audio, choose_tiers_to_fill, args.encoding)
    for error in errors:
        _complain(error)
    sources = filter(None, [args.lm, args.lexicon, args.hot_words, alphabet_file(args)])
    if not jobs or not (jobs := destinations.plan_files(args, jobs, sources)):
        return 1 if errors else 0
    choose_lm(args)
    reads_textgrids = args.format == "textgrid" and any(job.annotated for job in jobs)
    recognizer = load_recognizer(args, encoding_is_used=reads_textgrids)
    began = time.monotonic()
    done, seconds = 0, 0.0
    to_correct: list[tuple[str, Utterance]] = []
    with audio_progress("Transcribing") as bar:
        for job, result in _transcribe(recognizer, jobs, args, bar.update):
            bar.clear()
            try:
                if isinstance(result, InputError):
                    is_named = job.location in str(result)
                    raise result if is_named else InputError(f"{job.location}: {result}")
                destinations.write_result(job, result.content, args.overwrite)
            except InputError as error:
                _complain(error)
                continue
            done += 1
            seconds += result.seconds
            to_correct += [(str(job.target or job.location), x) for x in result.utterances]
            to_correct = most_worth_correcting(to_correct, args.to_correct)
            bar.set_postfix_str(f"{done} of {len(jobs)} files", refresh=False)
    print(
        f"Transcribed {done} of {len(jobs)} files, {clock(seconds)} of audio, "
        f"in {time.monotonic() - began:.1f} s",
        file=sys.stderr,
    )
    _list_to_correct(to_correct)
    return 1 if errors or done < len(jobs) else 0


def _transcribe(
    recognizer: Recognizer, jobs: Sequence[Job], args: argparse.Namespace, progress: Progress
) -> Iterator[tuple[Job, _Transcribed | InputError]]:
    """Yields each job's result. The recordings share their batches, and so come first."""
    plain = [job for job in jobs if not job.annotated]
    results = recognizer.stream((job.location for job in plain), progress=progress)
    for job, result in zip(plain, results, strict=True):
        if isinstance(result, InputError):
            yield job, result
        else:
            utterances = at_pauses(result) if args.to_correct else []
            content = destinations.rendered(args.format, job, result)
            yield job, _Transcribed(content, utterances, result.duration)
    for job in jobs:
        if file := job.annotated:
            try:
                edits, utterances, seconds = transcribe_segments(recognizer, file, progress)
                yield job, _Transcribed(file.edited(edits, job.folder), utterances, seconds)
            except InputError as error:
                yield job, error


def _list_to_correct(utterances: Sequence[tuple[str, Utterance]]) -> None:
    if utterances:
        print("Most worth correcting, by wrong words expected for the effort:", file=sys.stderr)
    for file, utterance in utterances:
        cue = utterance.cue
        wrong = f"{utterance.expected_errors():.1f} of {len(utterance.words)} wrong"
        line = f"  {file}  {timestamp(cue.start)} - {timestamp(cue.end)}  {wrong}  {cue.text}"
        print(printable(line), file=sys.stderr)


def _complain(error: InputError) -> None:
    print(printable_lines(f"w2v transcribe: {error}"), file=sys.stderr)
