"""`w2v check`, which examines a data folder, and `w2v doctor`, which examines this machine."""

from __future__ import annotations

import argparse
import itertools
import textwrap
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from w2v_plugin.errors import InputError, counted
from w2v_plugin.host import DEVICE_NAMES, recipe_name

if TYPE_CHECKING:
    from w2v_plugin.corpus.folder_check import SplitSummary

_BIN_SECONDS = (1, 2, 5, 10, 15, 20, 30, 60)
_BAR_WIDTH = 30
_COMMONEST, _RAREST = 100, 20

# What a split's length means, from so many minutes on. The steps are the published recipes'.
_TO_TRAIN_ON = {
    0: "Too little to train on alone: aim for 10 minutes or more.",
    10: "Little: enough for a first model, which will misspell many words.",
    60: "Fair: enough for a useful model, and more would help.",
    600: "Good: plenty to train on.",
}
_TO_SCORE_ON = {0: "Little: its scores will be noisy.", 10: "Good: enough for a steady score."}
_FULL_RATE, _LONG_SECONDS, _RARE_COUNT = 16000, 30, 10


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="folder with manifests, labels and dictionary")
    labels = "suffix of the label files (default: ltr, or that of the only dictionary)"
    add("--labels", metavar="KIND", help=labels)
    split = "check only this split; may be repeated (default: every .tsv file)"
    add("--split", action="append", metavar="NAME", help=split)
    decode = "also decode all the audio, to find damage and silence that headers do not show"
    add("--decode", action="store_true", help=decode)


def run_check(args: argparse.Namespace) -> int:
    """Prints every problem in a data folder, and then its statistics."""
    from w2v_plugin.corpus.folder_check import check_folder

    result = check_folder(args.data, args.labels, args.split, args.decode)
    errors, warnings = result.report.errors, result.report.warnings
    sections = [
        [f"error: {error}" for error in errors] + [f"warning: {text}" for text in warnings],
        *map(_split_lines, result.splits),
        _alphabet_lines(result.alphabet),
    ]
    for section in filter(None, sections):
        print(*section, sep="\n", end="\n\n")
    depth = "" if args.decode else " Only headers were read; --decode reads all the audio."
    print(f"{counted(len(errors), 'error')}, {counted(len(warnings), 'warning')}.{depth}")
    return 1 if errors else 0


def _split_lines(split: SplitSummary) -> list[str]:
    """Returns a split's figures, each with whether it is good, and a histogram of its lengths."""
    import numpy as np

    from w2v_plugin.corpus.split import role_of

    seconds = split.seconds
    if not len(seconds):
        return [f"{split.name}: no readable clips"]
    layouts = ", ".join(
        f"{rate} Hz {'mono' if channels == 1 else f'in {channels} channels'} ({clips:,})"
        for (rate, channels), clips in Counter(split.layouts).most_common()
    )
    minutes = seconds.sum() / 60
    scale = _TO_SCORE_ON if role_of(split.name) in ("valid", "test") else _TO_TRAIN_ON
    amount = scale[max(least for least in scale if least <= minutes)]
    sound = length = "Good."
    if narrow := sum(clips for (rate, _), clips in split.layouts.items() if rate < _FULL_RATE):
        sound = f"Less accurate for {counted(narrow, 'clip')} under {_FULL_RATE} Hz."
    if long := int((seconds > _LONG_SECONDS).sum()):
        length = f"Slow and heavy on memory for {counted(long, 'clip')} over {_LONG_SECONDS} s."
    lines = [
        f"{split.name}: {counted(len(seconds), 'clip')}, {minutes / 60:,.2f} hours "
        f"({minutes:,.1f} minutes). {amount}",
        f"  audio: {layouts}. {sound}",
        f"  length: shortest {seconds.min():.2f} s, median {np.median(seconds):.2f} s, "
        f"longest {seconds.max():.2f} s. {length}",
    ]
    tally = np.bincount(np.digitize(seconds, _BIN_SECONDS))
    for place in range(np.flatnonzero(tally)[0], len(tally)):
        low = (0, *_BIN_SECONDS)[place]
        span = f"{low}-{_BIN_SECONDS[place]} s" if place < len(_BIN_SECONDS) else f"{low}+ s"
        bar = "#" * int(np.ceil(_BAR_WIDTH * tally[place] / tally.max()))
        lines.append(f"  {span:>9} {tally[place]:>9,} {bar}".rstrip())
    return lines


def _alphabet_lines(alphabet: Counter[str]) -> list[str]:
    if not alphabet:
        return []
    entries = [
        f"{symbol if symbol.isprintable() else ascii(symbol)}:{count}"
        for symbol, count in alphabet.most_common()
    ]
    if len(entries) > _COMMONEST + _RAREST:
        entries[_COMMONEST:-_RAREST] = ["..."]
    body = textwrap.wrap("  ".join(entries), 96, break_long_words=False, break_on_hyphens=False)
    title = f"alphabet: {len(alphabet):,} symbols in {alphabet.total():,} labels"
    verdict = "Good: each symbol is common enough to learn."
    if rare := sum(count < _RARE_COUNT for count in alphabet.values()):
        verdict = f"Too rare to learn well: {rare:,} of them, seen under {_RARE_COUNT} times."
    return [title, *(f"  {line}" for line in (*body, verdict))]


def add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    device = "tpu is torch-xla on the devices that PJRT_DEVICE names (default: the best present)"
    add("--device", choices=("auto", *DEVICE_NAMES), default="auto", help=device)
    speed = "instead, time a base model beside stock fairseq, in at most 5 minutes"
    add("--speed", action="store_true", help=speed)
    add("--compile", action="store_true", help="train with model.compile=true")


def run_doctor(args: argparse.Namespace) -> int:
    """Prints the doctor's findings as they come."""
    from w2v_plugin.backends import best_present, open_backend
    from w2v_plugin.doctor import describe_machine
    from w2v_plugin.doctor.checks import examine
    from w2v_plugin.doctor.speed import measure_speed

    if args.device == "mps":
        open_backend("mps")  # as `gpu` it would fall back to another device
    kind = recipe_name(best_present() if args.device == "auto" else args.device)
    if args.compile and kind == "tpu":
        raise InputError("--compile is for CPU and GPU: XLA compiles the step already.")
    findings = (measure_speed if args.speed else examine)(kind, args.compile)
    faults = 0
    for topic, text, passed in itertools.chain(describe_machine(), findings):
        print(f"{'ok' if passed else 'FAULT':<6}{topic:<10}{text}", flush=True)
        faults += not passed
    print(f"{faults} fault(s). Paste this into a bug report." if faults else "No fault found.")
    return int(faults > 0)
