"""How well word confidences tell right words from wrong ones, and how near they are to chances.

A word is right if the Levenshtein alignment with the reference matches it. The area under the ROC
curve is the chance that a right word has a higher confidence than a wrong one. Its 95% interval
comes from drawing whole clips. The least sure symbol's probability is shown for comparison.

By default this scores what `make demo` has left in runs/demo, on the clips that the demo scores.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from benchmarks.accuracy import corpora
from benchmarks.accuracy.emissions import run_network
from benchmarks.accuracy.english import english_prompts
from benchmarks.summary import table
from w2v_plugin.checkpoints.kept_lm import find_kept_lm
from w2v_plugin.search import SearchOptions
from w2v_plugin.search.greedy import GreedySearch, Search, Span

_DOUBTFUL = 0.5
_RESAMPLES = 1000
_ENGLISH_MODEL = "facebook/wav2vec2-base-960h"
_HEADER = [
    *("Search", "Confidence", "Area under the ROC curve", "Words", "Wrong", "Expected wrong"),
    *("Doubtful words that are wrong", "Wrong words that are doubtful"),
]


class Words(NamedTuple):
    """For each recognised word."""

    confidence: np.ndarray
    right: np.ndarray


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="runs/demo/checkpoints/checkpoint_last.pt", help="default: %(default)s")
    add("--data", type=Path, default=Path("runs/demo/data"), help="default: %(default)s")
    add("--split", default="valid", help="default: %(default)s")
    add("--lm", type=Path, help="default: the one that training has kept, with its weights")
    add(
        "--english",
        action="store_true",
        help=f"in place of those: {_ENGLISH_MODEL} on half of the English prompts, with a "
        "language model of the other half",
    )


def confidence(args: argparse.Namespace) -> None:
    """Word confidences against the words' errors, greedy and with a language model."""
    if args.english:
        args.model, args.split = _ENGLISH_MODEL, "valid"
        args.data, args.lm = _english(args.out)
    output = run_network(args.model, args.data, args.split, args.device)
    lm, weights = args.lm, {}
    if lm is None and (found := find_kept_lm(args.model)):
        lm, kept = found
        weights = {x: getattr(kept, x) for x in ("weight", "word_score", "new_word_score")}
    searches: dict[str, Search | None] = {
        "Greedy": GreedySearch(output.vocabulary),
        "Open": SearchOptions(lm, **weights).search(output.vocabulary),
        "Closed": SearchOptions(lm, open_vocabulary=False).search(output.vocabulary),
    }
    rows = []
    for name, search in searches.items():
        if search is None:
            continue
        for kind, find in {"Least sure symbol": search.words, "Ours": search.rated_words}.items():
            clips = list(map(_compared, output.references, map(find, output.log_probs)))
            rows.append([name, kind, *_figures(clips)])
    print(table(_HEADER, rows))


def _english(out: Path) -> tuple[Path, Path]:
    """Returns a data folder with every other sentence in `valid`, and a model of the rest."""
    data, lm = out / "english/data", out / "english/lm.arpa"
    if not lm.exists():
        prompts = english_prompts(argparse.Namespace(out=out, clips=None))
        held_out = set(sorted({text for _, text in prompts})[::2])
        rows = [(str(x), text, "valid" if text in held_out else "train") for x, text in prompts]
        corpora.prepare(rows, data)
        corpora.w2v("lm", data / "train.wrd", lm)
    return data, lm


def _compared(reference: str, words: Sequence[Span]) -> Words:
    right = np.zeros(len(words), bool)
    texts = [word.text.lower() for word in words]
    for block in Levenshtein.opcodes(reference.lower().split(), texts):
        right[block.dest_start : block.dest_end] = block.tag == "equal"
    return Words(np.array([word.confidence for word in words]), right)


def _joined(clips: Sequence[Words]) -> Words:
    return Words(*map(np.concatenate, zip(*clips, strict=True)))


def _area(words: Words) -> float:
    """Returns the area under the ROC curve, in which a tie counts half. It needs both kinds."""
    right, wrong = words.confidence[words.right], np.sort(words.confidence[~words.right])
    below = wrong.searchsorted(right, "left") + wrong.searchsorted(right, "right")
    return below.mean() / 2 / len(wrong) if len(right) and len(wrong) else np.nan


def _figures(clips: Sequence[Words]) -> list[str]:
    draws = np.random.default_rng(0).integers(len(clips), size=(_RESAMPLES, len(clips)))
    areas = [_area(_joined([clips[n] for n in draw])) for draw in draws]
    low, high = np.nanpercentile(areas, [2.5, 97.5])
    words = _joined(clips)
    wrong, doubtful = ~words.right, words.confidence < _DOUBTFUL
    both = (wrong & doubtful).sum()
    return [
        f"{_area(words):.3f} ({low:.2f} to {high:.2f})",
        *(f"{x:.0f}" for x in (len(wrong), wrong.sum(), (1 - words.confidence).sum())),
        *(f"{both / max(n, 1):.0%} of {n}" for n in (doubtful.sum(), wrong.sum())),
    ]
