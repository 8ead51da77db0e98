"""Estimates the probability that a recognised word is right, from the odds against it.

Those odds have two sources:

- The sound. A frame's doubt is -ln of the probability that its symbol leaves the text as it is.
  Many frames are close calls between a letter and the blank beside it, and these cost nothing. A
  missed letter or space costs as much as a misheard one. The sum of a word's doubts is, to first
  order, -ln of its CTC probability.
- The search. A word's margin is the score by which the best path beat the best rival that lacks the
  word, among the rivals that the search merged into it. This is the soft output Viterbi algorithm
  (https://en.wikipedia.org/wiki/Soft_output_Viterbi_algorithm). Only the open search has margins.

    odds = (exp(sum of doubts) - 1) ^ scale * (discount if the word is known, else 1)
           + exp(-scale * margin)
    confidence = 1 / (1 + odds)

Doubt about a piece's case, or about punctuation, is no doubt about the word.

The three constants were chosen on Czech, Italian and English together. `benchmarks.accuracy`
measures the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from w2v_plugin.search.pieces import Variants

_SCALE = 0.5  # of log-odds, as a network is too sure of itself
_KNOWN_DISCOUNT = 0.04  # as what sounds nearly like a known word is seldom a word itself
_REACH = 10  # steps of 20 ms on each side of a word that count, so that a long pause does not


class Rival(NamedTuple):
    """A path that leaves the best one for a while."""

    start: int  # the step at which it leaves
    symbols: list[int]  # from there on, up to and with the step at which it is back
    margin: float  # by which its score is lower


def frame_doubts(
    path: np.ndarray, chances: np.ndarray, blank: int, variants: Variants | None = None
) -> np.ndarray:
    """Returns -ln of the probability that each frame spells what the path does, given the others.

    `chances` has four log-probabilities for each frame: of its own symbol on the path, of the
    previous frame's, of the next frame's, and of the blank. Beyond the path's ends lie blanks,
    whatever `chances` has for them. With `variants`, a symbol's chance includes its twin's, and
    the blank's that of all marks.

    Between two different symbols, a frame may have either of them or a blank, to the same effect.
    """
    own, earlier, later, silent = np.exp(chances.T, dtype=np.float64)
    if variants:
        path = np.where(variants.is_silent[path], blank, variants.usual[path])
        own = np.where(path == blank, silent, own)
    padded = np.concatenate([[blank], path, [blank]])
    before, after = padded[:-2], padded[2:]
    is_free = (before != after) & ((path == before) | (path == after) | (path == blank))
    either = np.where(before == blank, 0, earlier) + np.where(after == blank, 0, later)
    return -np.log(np.clip(np.where(is_free, either + silent, own), 1e-30, 1))


def path_doubts(
    path: np.ndarray, log_probs: np.ndarray, blank: int, variants: Variants | None = None
) -> np.ndarray:
    """Returns `frame_doubts` from the (frames, symbols) log-probabilities."""
    symbols = np.stack([path, np.roll(path, 1), np.roll(path, -1), np.full_like(path, blank)], 1)
    chances = np.take_along_axis(log_probs, symbols, 1)
    if variants:
        twins = variants.twins[symbols]
        both = np.logaddexp(chances, np.take_along_axis(log_probs, twins, 1))
        chances = np.where(twins == symbols, chances, both)
        chances[:, -1] = np.logaddexp.reduce(log_probs[:, variants.is_silent], 1)
    return frame_doubts(path, chances, blank, variants)


def word_margins(
    path: list[int],
    rivals: Iterable[Rival],
    texts: Sequence[str],
    blank: int,
    variants: Variants | None = None,
) -> list[float]:
    """Returns, for each word of a path, the least margin of a rival that lacks it, or infinity.

    `texts` has what each symbol adds to a text.
    """

    def spell(symbols: list[int], last: int) -> list[str]:
        return [texts[x] if x != y else "" for x, y in zip(symbols, [last, *symbols], strict=False)]

    def words(text: str) -> list[str]:
        return [variants.plain(x).strip() for x in text.split()] if variants else text.split()

    text = "".join(shares := spell(path, blank))
    places = [0, *accumulate(map(len, shares))]
    margins = [np.inf] * len(text.split())
    for start, symbols, margin in rivals:
        first, stop = places[start], places[start + len(symbols)]
        other = "".join(spell(symbols, path[start - 1] if start else blank))
        if other == text[first:stop]:  # only its timing differs
            continue
        left, right = text.rfind(" ", 0, first) + 1, f"{text} ".find(" ", stop)
        ours, theirs = text[left:right], text[left:first] + other + text[stop:right]
        before = len(text[:left].split())
        for edit in Levenshtein.editops(words(ours), words(theirs)):
            if edit.tag != "insert":
                word = before + edit.src_pos
                margins[word] = min(margins[word], margin)
    return margins


def word_confidences(
    frames: Sequence[tuple[int, int]],
    doubts: np.ndarray,
    known: Sequence[bool] | bool = False,
    margins: Sequence[float] | float = np.inf,
    steps: int = 1,
) -> list[float]:
    """Returns each word's confidence, from the doubts of all frames of its recording.

    `frames` has each word's first frame, and one past its last. A pause counts for the words on
    both sides. A word is `known` if the language model or the hot words have it. A frame has
    so many `steps` of 20 ms.
    """
    starts, stops = np.array(frames, dtype=np.int64).reshape(-1, 2).T
    reach = math.ceil(_REACH / steps)
    firsts = np.clip(np.append(0, stops)[:-1], starts - reach, starts)
    lasts = np.clip(np.append(starts, len(doubts))[1:], stops, stops + reach)
    sums = np.append(0, np.cumsum(doubts, dtype=np.float64))
    with np.errstate(over="ignore"):
        by_sound = np.expm1(sums[lasts] - sums[firsts]) ** _SCALE
    by_sound *= np.where(known, _KNOWN_DISCOUNT, 1)
    return (1 / (1 + by_sound + np.exp(-_SCALE * np.asarray(margins)))).tolist()
