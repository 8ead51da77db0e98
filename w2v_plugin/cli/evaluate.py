"""`w2v evaluate MODEL DATA --split NAME`"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm.contrib.logging import logging_redirect_tqdm

from w2v_plugin.cli.recognition import (
    add_model_arguments,
    add_search_arguments,
    clock,
    load_recognizer,
    progress_bar,
)
from w2v_plugin.corpus.spacing import PHONE_KINDS
from w2v_plugin.corpus.vocabulary import SPACED, Vocabulary
from w2v_plugin.decode.formats import printable, table_row
from w2v_plugin.decode.scoring import Errors, interval, total
from w2v_plugin.errors import InputError

if TYPE_CHECKING:
    from w2v_plugin.decode.evaluation import Evaluation, Scored

_COLUMNS = ("words", "substitutions", "deletions", "insertions", "reference", "hypothesis")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_search_arguments(parser)
    parser.add_argument("data", type=Path, metavar="DATA", help="the folder of manifests")
    parser.add_argument("--split", default="valid", metavar="NAME", help="default: valid")
    parser.add_argument(
        "--labels", metavar="SUFFIX", help="of the label files (default: ltr, or phn for phones)"
    )
    parser.add_argument(
        "--worst", type=int, default=5, metavar="N", help="clips to show (default: 5)"
    )
    parser.add_argument(
        "--suspects",
        type=int,
        default=0,
        metavar="N",
        help="list the clips whose text the model most disbelieves, to find wrong labels",
    )
    parser.add_argument(
        "--hypotheses", type=Path, metavar="FILE", help="write every clip's result as a table"
    )
    parser.add_argument(
        "--tune", metavar="SPLIT", help="first choose --lm-weight and --word-score on this split"
    )


def run(args: argparse.Namespace) -> int:
    from w2v_plugin.corpus.split import load_split
    from w2v_plugin.decode.evaluation import evaluate, tune

    _check(args)
    recognizer = load_recognizer(args)
    rate = recognizer.sample_rate
    names = dict.fromkeys(name for name in (args.split, args.tune) if name is not None)
    labels = args.labels or _usual_labels(args, recognizer.vocabulary)
    splits = {name: load_split(args.data, name, labels, None, rate) for name in names}
    seconds = {name: float(split.samples.sum()) / rate for name, split in splits.items()}
    if args.tune is not None:
        with logging_redirect_tqdm(), progress_bar("Tuning", seconds[args.tune]) as bar:
            decoder = recognizer.decoder = tune(recognizer, splits[args.tune], bar.update)
        print(
            f"Tuned on {args.tune}: "
            f"--lm-weight {decoder.weight:g} --word-score {decoder.word_score:g}"
        )
        if args.tune == args.split:
            print("The score below is for the same clips, so it flatters the model.")
    with logging_redirect_tqdm(), progress_bar("Evaluating", seconds[args.split]) as bar:
        result = evaluate(recognizer, splits[args.split], bar.update, doubts=args.suspects > 0)
    if args.hypotheses:
        _write_hypotheses(result, args.hypotheses)
    print(f"{args.split}: {len(result.clips)} clips, {clock(seconds[args.split])} of audio")
    aids = {"language model": args.lm, "hot words": args.hot_word or args.hot_words}
    _report_rates(result, " and ".join(name for name, given in aids.items() if given))
    if result.unknown_words and not (args.open_vocabulary or args.lexicon):
        print("Each of those is an error. --open-vocabulary spells them out.")
    _report_clips(result, args.worst, args.suspects)
    return 0


def _usual_labels(args: argparse.Namespace, vocabulary: Vocabulary) -> str:
    """A model of phones is scored on phones, unless a lexicon makes words of them."""
    kinds = PHONE_KINDS if vocabulary.post_process in SPACED and args.lexicon is None else ()
    return next((x for x in kinds if (args.data / f"{args.split}.{x}").exists()), "ltr")


def _check(args: argparse.Namespace) -> None:
    """Finds now what would otherwise fail after the whole split has been decoded."""
    if args.tune is not None and args.lm is None:
        raise InputError("--tune chooses the weights of a language model. Give one with --lm.")
    for name in ("worst", "suspects"):
        if getattr(args, name) < 0:
            raise InputError(f"--{name} is {getattr(args, name)}. It must be 0 or more.")
    table = args.hypotheses
    if table is None:
        return
    if table.is_dir() or not table.parent.is_dir():
        raise InputError(f"--hypotheses {table}: give a file name in a folder that exists.")
    if table.is_file():
        with table.open("rb") as file:
            start = file.read(200)
        # Manifests end in .tsv too, and are easily named by mistake.
        if start and not start.startswith(table_row("audio", *_COLUMNS).rstrip().encode()):
            raise InputError(
                f"{table} exists and is not a table of hypotheses. Choose another name."
            )


def _report_rates(result: Evaluation, aids: str) -> None:
    """`aids` names what the search had that the greedy one lacks."""
    rate, unit = ("PER", "phone") if result.phones else ("WER", "word")
    words, greedy = [x.words for x in result.clips], [x.greedy for x in result.clips]
    rates = {rate: words}
    print(f"{rate} {_summary(result.words, f'{unit}s')}")
    if not result.phones:
        rates["CER"] = [clip.characters for clip in result.clips]
        print(f"CER {_summary(result.characters, 'characters')}")
    if len(words) > 1:
        ranges = ("{} {:.2f}% to {:.2f}%".format(name, *interval(x)) for name, x in rates.items())
        print(f"95% intervals, from resampling the clips: {', '.join(ranges)}")
    if aids:
        print(f"Without the {aids}: {rate} {total(greedy).percent:.2f}%")
    if aids and len(words) > 1:
        low, high = interval(words, greedy)
        print(f"95% interval of the change in {rate}: {low:+.2f} to {high:+.2f} points")
    if result.unknown_words is not None:
        share = 100 * result.unknown_words / max(result.words.length, 1)
        print(f"Out of its vocabulary: {share:.2f}% of the {unit}s ({result.unknown_words})")


def _report_clips(result: Evaluation, worst: int, suspects: int) -> None:
    unit = "phone" if result.phones else "word"
    if clips := result.worst(worst):
        print(f"\nClips with the most {unit} errors:")
    for clip in clips:
        _show(clip, f"{clip.words.count} in {clip.words.length} {unit}s")
    if suspects:
        clips = result.suspects(suspects)
        print(f"\nClips whose text the model most disbelieves:{' none' * (not clips)}")
        for clip in clips:
            _show(clip, f"doubt {clip.doubt:.2f}")


def _show(clip: Scored, figure: str) -> None:
    print(f"{printable(clip.where)}: {figure}")
    print(f"  reference:  {printable(clip.reference)}")
    print(f"  hypothesis: {printable(clip.hypothesis)}")


def _summary(errors: Errors, unit: str) -> str:
    return (
        f"{errors.percent:.2f}%  ({errors.substitutions} substitutions, {errors.deletions} "
        f"deletions, {errors.insertions} insertions in {errors.length} {unit})"
    )


def _write_hypotheses(result: Evaluation, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        doubts = any(clip.doubt is not None for clip in result.clips)
        file.write(table_row("audio", *_COLUMNS, *["doubt"] * doubts))
        for clip in result.clips:
            words = clip.words
            counts = (words.length, words.substitutions, words.deletions, words.insertions)
            more = [f"{clip.doubt:.3f}"] if doubts else []
            file.write(table_row(clip.location, *counts, clip.reference, clip.hypothesis, *more))
