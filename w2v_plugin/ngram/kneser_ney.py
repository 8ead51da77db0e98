"""Interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998), in arrays.

    P(w | h) = (a(hw) - D[a(hw)]) / a(h.) + backoff(h) P(w | h without its first word)

a is a gram's count at the top order or after <s>, and otherwise the number of different words that
come before it. D has a value for each of 1, 2 and "3 or more" at each order, and backoff(h) is the
share that the discounts took from h. Single words back off to an equal share each, <unk> included.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from w2v_plugin.ngram.sentences import END, START, Sentences

_FALLBACK = (0.5, 1.0, 1.5)  # lmplz's, for a text too small to show its own discounts


@dataclass
class Level:
    """The grams of one length. A gram is a number: its place in these arrays."""

    contexts: np.ndarray  # the gram without its last word, in the level below
    words: np.ndarray  # that last word
    suffixes: np.ndarray  # the gram without its first word, in the level below
    counts: np.ndarray  # `a` above
    chances: np.ndarray = field(init=False)
    backoffs: np.ndarray | None = None  # the top level has none


def estimate(sentences: Sentences, order: int) -> list[Level]:
    levels = _count(sentences, order)
    below = np.array([1 / (len(sentences.words) - 1)])  # <s> is never predicted
    for size, level in enumerate(levels):
        taken = _discounts(level.counts)[np.minimum(level.counts, 3)]
        totals = np.bincount(level.contexts, level.counts, len(below))
        spare = np.bincount(level.contexts, taken, len(below))
        backoffs = np.divide(spare, totals, out=np.ones(len(below)), where=totals > 0)
        chances = (level.counts - taken) / totals[level.contexts]
        chances += backoffs[level.contexts] * below[level.suffixes]
        level.chances = below = chances.astype(np.float32)
        if size:
            levels[size - 1].backoffs = backoffs.astype(np.float32)
    levels[0].chances[START] = 0
    return levels


def _count(sentences: Sentences, order: int) -> list[Level]:
    """Stops below `order` if no sentence is so long."""
    tokens, size = sentences.tokens, len(sentences.words)
    nothing = np.zeros(size, np.int32)
    levels = [Level(nothing, np.arange(size, dtype=np.int32), nothing, nothing)]
    ends = np.arange(len(tokens), dtype=np.int32)  # the places at which a gram of this length ends
    grams = tokens.copy()  # that gram, at each of these places
    opens = levels[0].words == START  # whether a gram starts with <s>
    while len(levels) < order and len(ends := ends[tokens[ends] != END] + 1):
        keys = grams[ends - 1].astype(np.int64) * size + tokens[ends]
        keys, numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
        suffixes = np.empty(len(keys), np.int32)
        suffixes[numbers] = grams[ends]
        grams[ends] = numbers
        below = levels[-1]
        below.counts = np.where(opens, below.counts, np.bincount(suffixes, minlength=len(opens)))
        below.counts = below.counts.astype(np.int32)
        contexts, words = (x.astype(np.int32) for x in np.divmod(keys, size))
        levels.append(Level(contexts, words, suffixes, counts.astype(np.int32)))
        opens = opens[contexts]
    return levels


def _discounts(counts: np.ndarray) -> np.ndarray:
    """For the counts 0, 1, 2 and more, from how many grams have each of 1 to 4."""
    n = np.bincount(np.minimum(counts, 5), minlength=6).astype(float)
    if n[1:4].all():
        k = np.arange(1, 4)
        found = k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[2:5] / n[1:4]
        if (found > 0).all():
            return np.array([0, *found])
    return np.array([0, *_FALLBACK])
