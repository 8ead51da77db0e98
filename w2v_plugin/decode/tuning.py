"""Chooses a language model's weights on a split."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from w2v_plugin.corpus.split import Split
from w2v_plugin.decode.acoustic import Progress
from w2v_plugin.decode.evaluation import emissions_of, references_of, worded_rows
from w2v_plugin.decode.recognizer import Recognizer
from w2v_plugin.decode.scoring import Errors, character_errors, total, word_errors
from w2v_plugin.decode.search_threads import map_searches
from w2v_plugin.errors import InputError
from w2v_plugin.search.greedy import Search, Weights, collapse
from w2v_plugin.search.top_symbols import best_symbols

logger = logging.getLogger(__name__)

_ENOUGH_NEW = 20  # sentences to tune on, unless fewer are half of the split


class Tuning(NamedTuple):
    """A search with tuned weights, and the word and character errors with it and without."""

    search: Search
    errors: tuple[Errors, Errors]
    greedy_errors: tuple[Errors, Errors]
    clips: int


def tune(
    recognizer: Recognizer,
    split: Split,
    progress: Progress | None = None,
    seen: Collection[int] = (),
    deadline: float = math.inf,
    report: Callable[[str], object] = logger.debug,
) -> Tuning:
    """Finds the weights with which the recognizer's search makes the fewest word errors.

    The network runs once. The weights walk downhill from the present ones in halving steps, until
    `time.monotonic` reaches the deadline. The rows in `seen` have no say, as a sentence that a
    model knows by heart favours that model. `report` gets a line for each trial.
    """
    decoder = recognizer.decoder
    assert decoder is not None
    references, respell, _ = references_of(split, recognizer)
    rows = [row for row in range(len(split)) if row not in seen]
    if not any(references := [references[row] for row in rows]):
        raise InputError(
            f"{split.name} has no words to tune on. Tune on another split, or leave --tune out."
        )
    clips = [e.log_probs for e in emissions_of(recognizer, split, True, progress, rows)]
    readable = [clip for clip in clips if clip is not None]
    heard = (np.unique(best_symbols(clip)).tolist() for clip in readable)
    if not any(map(recognizer.vocabulary.text, heard)):
        raise InputError(
            f"The model gives only blanks on {split.name}, so there is nothing to tune. Train it "
            "further: a new output layer says nothing for hundreds or thousands of updates."
        )

    def errors_of(decode: Callable[[np.ndarray], str]) -> tuple[Errors, Errors]:
        found = map_searches(decode, readable, decoder, len)
        texts = ["" if clip is None else respell(next(found)) for clip in clips]
        words = total(map(word_errors, references, texts))
        return words, total(map(character_errors, references, texts))

    tried: dict[Weights, tuple[Errors, Errors]] = {}

    def cost(point: Weights) -> tuple[float, ...]:
        if point not in tried:
            if tried and time.monotonic() > deadline:
                return (math.inf,)
            words, _ = tried[point] = errors_of(decoder.reweighted(point).text)
            new = f", new word score {point[2]:g}" if point[2] else ""
            report(
                f"LM weight {point[0]:g}, word score {point[1]:g}{new}: WER {words.percent:.2f}%"
            )
        # On a small split many weights tie in words; the characters tell them apart.
        return tuple(errors.count for errors in tried[point])

    best, vocabulary = walk_downhill(decoder, cost), recognizer.vocabulary
    greedy = errors_of(lambda clip: vocabulary.text(collapse(best_symbols(clip), vocabulary.blank)))
    return Tuning(decoder.reweighted(best), tried[best], greedy, len(rows))


def rows_left_out_of_tuning(
    split: Split, seen: frozenset[int], prompts: bool, trained: frozenset[int] = frozenset()
) -> frozenset[int]:
    """Returns the `trained` rows, and those whose sentences were `seen` if enough others remain.

    A corpus of fixed prompts has too few others. With `prompts`, which says that most scored
    sentences have been seen too, seen ones then count. Without it the split is refused.
    """
    worded = worded_rows(split) - trained
    if trained and not worded:
        raise InputError(
            f"Every clip of {split.name} that has words was trained on, so weights that suit it "
            "would not suit new speech. Tune on another split, or leave --tune out."
        )
    if (new := len(worded - seen)) >= min(_ENOUGH_NEW, len(worded) / 2):
        return seen | trained
    if prompts:
        return trained
    raise InputError(
        f"Only {new:,} of the {len(worded):,} sentences of {split.name} are new to the training "
        "text and the language model, so weights that suit it would not suit the scored ones. "
        f"Build the language model without the text of {split.name}, or tune on another split."
    )


def walk_downhill(search: Search, cost: Callable[[Weights], Any]) -> Weights:
    """Returns weights that cost no more than their neighbours, starting from the search's own."""
    best = search.weights
    for steps in search.tuning_steps:
        while (better := min(_neighbours(best, steps), key=cost)) != best:
            best = better
    return best


def _neighbours(point: Weights, steps: Weights) -> list[Weights]:
    """Returns the point, first so that it wins a tie, and the points one step from it.

    The weight and the word score both change the number of words, so the valley runs diagonally.
    """
    flat = (0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (-1, -1), (1, 1), (1, -1), (-1, 1)
    moves = np.array([*((*move, 0) for move in flat), (0, 0, -1), (0, 0, 1)])
    return [(max(0.0, x), y, z) for x, y, z in (point + moves * steps).tolist()]
