"""`w2v check DATA`: every problem in a data folder, then its statistics."""

from __future__ import annotations

import argparse
import textwrap
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from w2v_plugin.corpus.survey import SplitSummary

_BIN_SECONDS = (1, 2, 5, 10, 15, 20, 30, 60)
_BAR_WIDTH = 30
_COMMONEST, _RAREST = 100, 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", type=Path, metavar="DATA", help="folder with manifests, labels and dictionary"
    )
    parser.add_argument(
        "--labels",
        metavar="KIND",
        help="suffix of the label files (default: ltr, or that of the only dictionary)",
    )
    parser.add_argument(
        "--split",
        action="append",
        metavar="NAME",
        help="check only this split; may be repeated (default: every .tsv file)",
    )
    parser.add_argument(
        "--decode",
        action="store_true",
        help="also decode all the audio, to find damage and silence that headers do not show",
    )


def run(args: argparse.Namespace) -> int:
    from w2v_plugin.corpus.report import counted
    from w2v_plugin.corpus.survey import survey

    result = survey(args.data, args.labels, args.split, args.decode)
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
    import numpy as np

    from w2v_plugin.corpus.report import counted

    seconds = split.seconds
    if not len(seconds):
        return [f"{split.name}: no readable clips"]
    layouts = ", ".join(
        f"{rate} Hz {'mono' if channels == 1 else f'in {channels} channels'} ({clips:,})"
        for (rate, channels), clips in Counter(split.layouts).most_common()
    )
    lines = [
        f"{split.name}: {counted(len(seconds), 'clip')}, {seconds.sum() / 3600:,.2f} hours "
        f"({seconds.sum() / 60:,.1f} minutes)",
        f"  audio: {layouts}",
        f"  length: shortest {seconds.min():.2f} s, median {np.median(seconds):.2f} s, "
        f"longest {seconds.max():.2f} s",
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
    return [title, *(f"  {line}" for line in body)]
