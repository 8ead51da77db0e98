"""`w2v evaluate MODEL DATA --split NAME`"""

from __future__ import annotations

import argparse
import logging
import os
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from w2v_plugin.cli.recognition import (
    add_model_arguments,
    add_search_arguments,
    choose_lm,
    clock,
    load_recognizer,
)
from w2v_plugin.decode.scoring import (
    Errors,
    Overlap,
    describe_error_rate,
    describe_unknown_words,
    find_overlaps,
    interval,
    total,
)
from w2v_plugin.errors import EXAMPLES, InputError, counted, printable
from w2v_plugin.outputs import refuse_to_replace, replacing
from w2v_plugin.progress import audio_progress, logging_above_bars
from w2v_plugin.text.vocabulary import PHONE_KINDS, SPACED, WORDS, Vocabulary, are_phones

if TYPE_CHECKING:
    from w2v_plugin.corpus.split import Split
    from w2v_plugin.decode.evaluation import Evaluation, ScoredClip
    from w2v_plugin.decode.recognizer import Recognizer

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_search_arguments(parser)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="the folder of manifests")
    add("--split", default="valid", metavar="NAME", help="default: valid")
    add("--labels", metavar="SUFFIX", help="of the label files (default: ltr, or phn for phones)")
    add("--worst", type=int, default=5, metavar="N", help="clips to show (default: 5)")
    suspects = "list the clips whose text the model most disbelieves, to find wrong labels"
    add("--suspects", type=int, default=0, metavar="N", help=suspects)
    add("--hypotheses", type=Path, metavar="FILE", help="write every clip's result as a table")
    add("--overwrite", action="store_true", help="replace that table if it exists")
    add("--tune", metavar="SPLIT", help="first choose --lm-weight and --word-score on this split")


def run(args: argparse.Namespace) -> int:
    from w2v_plugin.checkpoints.seen import training_labels
    from w2v_plugin.corpus.split import load_held_out
    from w2v_plugin.decode.evaluation import evaluate

    kept = choose_lm(args)
    names = [*dict.fromkeys(name for name in (args.split, args.tune) if name is not None)]
    _check(args, names)
    recognizer = load_recognizer(args)
    vocabulary, rate = recognizer.vocabulary, recognizer.sample_rate
    labels = args.labels or _usual_labels(args, vocabulary)
    splits = {name: load_held_out(args.data, name, labels, None, rate) for name in names}
    for warning in chain.from_iterable(split.warnings for split in splits.values()):
        logger.warning("%s", warning)
    kinds = [labels] if are_phones(vocabulary, labels) else [labels, WORDS, "ltr"]
    training = training_labels(args.model, args.data, kinds)
    if args.hypotheses:
        texts = [*training, *(args.data / f"{name}.{labels}" for name in names)]
        audio = (x.location(row) for x in splits.values() for row in range(len(x)))
        refuse_to_replace([args.hypotheses], overwrite=True, sources=chain(texts, audio))
    overlaps = find_overlaps([*splits.values()], vocabulary, training, args.lm, recognizer.decoder)
    if args.tune is not None:
        scores_prompts = 2 * len(overlaps[args.split].rows) > len(splits[args.split])
        _tune(recognizer, splits[args.tune], overlaps[args.tune], scores_prompts)
        if args.tune == args.split:
            print("The score below is for the same clips, so it flatters the model.")
    elif kept and kept.tuned_on == args.split:
        print(
            f"The language model's weights were tuned on {args.split}, which flatters it a little."
        )

    split, overlap = splits[args.split], overlaps[args.split]
    with logging_above_bars(), audio_progress("Evaluating", _seconds(split)) as bar:
        result = evaluate(recognizer, split, bar.update, suspect_labels=args.suspects > 0)
    try:
        if args.hypotheses:
            # It may have been made since the start.
            refuse_to_replace([args.hypotheses], overwrite=args.overwrite)
            with replacing(args.hypotheses) as temporary:
                temporary.write_text("".join(result.table(overlap)), encoding="utf-8")
    finally:  # a full disk does not cost the score too
        print(f"{args.split}: {len(result.clips)} clips, {clock(_seconds(split))} of audio")
        aids = {"language model": args.lm, "hot words": args.hot_word or args.hot_words}
        _report_rates(result, " and ".join(name for name, given in aids.items() if given))
        if result.unknown_words and args.open_vocabulary is False and not args.lexicon:
            print("The closed search cannot write those. Leave out --no-open-vocabulary.")
        _report_faults(result.faults)
        _report_overlap(result, overlap, training, args.lm is not None)
        _report_clips(result, args.worst, args.suspects)
    return 0


def _seconds(split: Split) -> float:
    return float(split.samples.sum()) / split.sample_rate


def _tune(recognizer: Recognizer, split: Split, overlap: Overlap, scores_prompts: bool) -> None:
    """Gives the recognizer the weights that suit the split's new sentences, and prints them."""
    from w2v_plugin.decode.evaluation import rows_left_out_of_tuning, tune, worded_rows

    left_out = rows_left_out_of_tuning(split, overlap.rows, scores_prompts)
    seconds = _seconds(split) - split.samples[[*left_out]].sum() / split.sample_rate
    with logging_above_bars(), audio_progress("Tuning", seconds) as bar:
        tuning = tune(recognizer, split, bar.update, left_out, report=logger.info)
    decoder = recognizer.decoder = tuning.search
    weights = f"--lm-weight {decoder.weight:g} --word-score {decoder.word_score:g}"
    print(f"Tuned on {split.name}: {weights}")
    if left_out:
        print(
            "Sentences left out of the tuning, as they are also in the training text or the "
            f"language model: {len(left_out):,} of {len(split):,}"
        )
    elif overlap.rows:
        new = len(worded_rows(split) - overlap.rows)
        print(
            f"Sentences new to the training text and the language model: {new:,} of "
            f"{len(split):,}. That is too few to tune on, so all were used. The weights suit "
            "these sentences, and not new ones."
        )
    faults = [fault for row, fault in sorted(split.unreadable.items()) if row not in left_out]
    _report_faults(faults, " in the tuning")


def _usual_labels(args: argparse.Namespace, vocabulary: Vocabulary) -> str:
    """Returns the default --labels: phones for a model of phones that has no lexicon."""
    kinds = PHONE_KINDS if vocabulary.post_process in SPACED and args.lexicon is None else ()
    return next((x for x in kinds if (args.data / f"{args.split}.{x}").exists()), "ltr")


def _check(args: argparse.Namespace, splits: list[str]) -> None:
    """Finds now what would otherwise fail after the whole split has been decoded."""
    from w2v_plugin.checkpoints.load import model_files

    if args.tune is not None and args.lm is None:
        raise InputError("--tune chooses the weights of a language model. Give one with --lm.")
    for name in ("worst", "suspects"):
        if getattr(args, name) < 0:
            raise InputError(f"--{name} is {getattr(args, name)}. It must be 0 or more.")
    table = args.hypotheses
    if table is None:
        if args.overwrite:
            raise InputError("--overwrite is for the file of --hypotheses. Leave it out.")
        return
    if not table.exists() and not (table.parent.is_dir() and os.access(table.parent, os.W_OK)):
        raise InputError(
            f"--hypotheses {table}: give a file name in a folder that exists and can be written."
        )
    manifests = [args.data / f"{name}.tsv" for name in splits]
    sources = [*model_files(args.model), *manifests, args.lm, args.lexicon, args.hot_words]
    refuse_to_replace([table], overwrite=args.overwrite, sources=filter(None, sources))


def _report_rates(result: Evaluation, aids: str) -> None:
    """Prints each rate and how to read it. `aids` names what the search had beyond greedy's."""
    rate, unit = ("PER", "phone") if result.phones else ("WER", "word")
    words, greedy = [x.words for x in result.clips], [x.greedy for x in result.clips]
    rates = {rate: words}
    print(f"{rate} {_summary(result.words, f'{unit}s')}")
    if result.phones:
        print("  As a rule of thumb, a PER under 15% is good, and one over 30% is poor.")
    else:
        rates["CER"] = [clip.characters for clip in result.clips]
        print(f"CER {_summary(result.characters, 'characters')}")
        print(f"  {describe_error_rate(result.characters.percent)}")
    if len(words) > 1:
        ranges = ("{} {:.2f}% to {:.2f}%".format(name, *interval(x)) for name, x in rates.items())
        print(f"95% intervals, from resampling the clips: {', '.join(ranges)}")
        print("  Other clips of this kind may score anywhere in that range. More clips narrow it.")
    if aids:
        print(f"Without the {aids}: {rate} {total(greedy).percent:.2f}%")
    if aids and len(words) > 1:
        low, high = interval(words, greedy)
        print(f"95% interval of the change in {rate}: {low:+.2f} to {high:+.2f} points")
        effect = "a clear gain" if high < 0 else "a clear loss" if low > 0 else "no clear change"
        print(f"  That is {effect} from the {aids}.")
    if result.unknown_words is not None:
        share = 100 * result.unknown_words / max(result.words.length, 1)
        print(f"Out of its vocabulary: {share:.2f}% of the {unit}s ({result.unknown_words})")
        print(f"  {describe_unknown_words(share)}")


def _report_faults(faults: list[str], when: str = "") -> None:
    if faults:
        print(f"Clips that could not be read, whose words count as errors{when}: {len(faults):,}")
    for fault in faults[:EXAMPLES]:
        print(f"  {printable(fault)}")


def _report_overlap(
    result: Evaluation, overlap: Overlap, training: list[Path], has_lm: bool
) -> None:
    """Prints how many sentences the models may know by heart, and the rates of the others."""
    clips = len(result.clips)
    if overlap.in_training is None:
        print("The training text was not found, so the sentences are not compared with it.")
    else:
        place = f"the training text ({printable(', '.join(map(str, training)))})"
        print(f"Sentences also in {place}: {len(overlap.in_training):,} of {clips:,}")
    if overlap.in_lm is not None:
        print(f"Sentences also in the language model: {len(overlap.in_lm):,} of {clips:,}")
    elif has_lm:
        print("The language model's n-grams are too short to show which sentences it was given.")
    if not overlap.rows:
        return
    rest = result.without(overlap.rows)
    if not rest.words.length:
        print("No other sentence is left, so there is no rate without them.")
        return
    rates = f"WER {rest.words.percent:.2f}%, CER {rest.characters.percent:.2f}%"
    if rest.phones:
        rates = f"PER {rest.words.percent:.2f}%"
    print(f"Without them: {rates} on {counted(len(rest.clips), 'clip')}")
    print("  That is the better guide to new speech, as a model can know a sentence by heart.")


def _report_clips(result: Evaluation, worst: int, suspects: int) -> None:
    unit = "phone" if result.phones else "word"
    if clips := result.worst(worst):
        print(f"\nClips with the most {unit} errors:")
    for clip in clips:
        _show(clip, f"{clip.words.count} in {clip.words.length} {unit}s")
    if suspects:
        clips = result.suspect_labels(suspects)
        print("\nA doubt of 0 means that a text matches its sound. Check the highest by ear.")
        print(f"Clips whose text the model most disbelieves:{' none' * (not clips)}")
        for clip in clips:
            _show(clip, f"doubt {clip.doubt:.2f}")


def _show(clip: ScoredClip, figure: str) -> None:
    print(f"{printable(clip.where)}: {figure}")
    print(f"  reference:  {printable(clip.reference)}")
    print(f"  hypothesis: {printable(clip.hypothesis)}")


def _summary(errors: Errors, unit: str) -> str:
    return (
        f"{errors.percent:.2f}%  ({errors.substitutions} substitutions, {errors.deletions} "
        f"deletions, {errors.insertions} insertions in {errors.length} {unit})"
    )
