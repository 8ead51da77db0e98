"""Cuts a long recording and its text into stretches that are small enough to search whole.

The cuts are at anchors: words whose start the model wrote just as the text has it, in a run of such
words that keep their distances.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import LCSseq

# Frames times states, in one stretch. A small one is faster, and a large one needs fewer anchors.
_SMALL, _LARGEST = 2_000_000, 25_000_000
_SURE, _SUREST = 4, 8  # matches in step on each side of an anchor
_MOST_MATCHES = 30_000  # matching takes a bit for each pair
_CHANCE = 14.0  # nats; a match is so unlikely at a given place


class Stretch(NamedTuple):
    """Each is a run of numbers, or only its two ends if nothing in it could be matched."""

    frames: np.ndarray
    words: np.ndarray


def stretches(
    words: Sequence[Sequence[int]], heard: np.ndarray, times: np.ndarray, frames: int
) -> Iterator[Stretch]:
    """`heard` has the symbols that the model wrote, and `times` the first frame of each."""
    starts = np.array([0, *accumulate(map(len, words))])
    found, places = _matches([x for word in words for x in word], starts[:-1], heard.tolist())
    support, times = _support(starts[found], places), times[places]
    waiting = [(0, frames, 0, len(words))]
    while waiting:
        begin, end, first, stop = waiting.pop()
        states = 2 * (starts[stop] - starts[first]) + 1
        inside = np.arange(*np.searchsorted(found, [first + 1, stop]))
        best = support[inside].max(initial=0)
        size = (end - begin) * states
        if size > _SMALL and best >= (1 if size > _LARGEST else _SURE):
            inside = inside[support[inside] == best]
            anchor = inside[np.abs(times[inside] - (begin + end) / 2).argmin()]
            time, word = int(times[anchor]), int(found[anchor])
            waiting += [(time, end, word, stop), (begin, time, first, word)]
            continue
        most_frames = max(math.isqrt(_LARGEST), _LARGEST // states)
        most_symbols = _LARGEST // max(min(end - begin, most_frames), 1) // 2
        own_frames, own_words = np.arange(begin, end), np.arange(first, stop)
        if size > _LARGEST:
            near = np.minimum(own_frames - begin, end - 1 - own_frames) < most_frames / 2
            depth = np.minimum(
                starts[own_words + 1] - starts[first], starts[stop] - starts[own_words]
            )
            own_frames, own_words = own_frames[near], own_words[depth <= most_symbols / 2]
        yield Stretch(own_frames, own_words)


def _matches(
    text: list[int], starts: np.ndarray, heard: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The most words that can be found in order by their first symbols, and where in `heard`."""
    shares = np.unique(text, return_counts=True)[1] / len(text)
    size = math.ceil(_CHANCE / max(-float((shares * np.log(shares)).sum()), 1.0))
    grams = [tuple(heard[n : n + size]) for n in range(len(heard) - size + 1)]
    written = set(grams)
    ours = [(word, tuple(text[n : n + size])) for word, n in enumerate(starts.tolist())]
    ours = [pair for pair in ours if pair[1] in written]
    ours = ours[:: 1 + len(ours) // _MOST_MATCHES]
    numbers = {gram: number for number, (_, gram) in enumerate(ours)}
    theirs = [place for place, gram in enumerate(grams) if gram in numbers]
    edits = LCSseq.editops([numbers[x] for _, x in ours], [numbers[grams[n]] for n in theirs])
    pairs = [
        (ours[block.a + n][0], theirs[block.b + n])
        for block in edits.as_matching_blocks()
        for n in range(block.size)
    ]
    found, places = np.array(pairs, int).reshape(-1, 2).T
    return found, places


def _support(in_text: np.ndarray, in_heard: np.ndarray) -> np.ndarray:
    """For each match, how many are in step with it on the side that has fewer."""
    ours, theirs = np.diff(in_text), np.diff(in_heard)
    breaks = np.flatnonzero(np.abs(ours - theirs) > 2 + 0.2 * ours) + 1
    bounds, matches = np.array([0, *breaks, len(in_text)]), np.arange(len(in_text))
    run = np.searchsorted(breaks, matches, "right")
    return np.minimum(np.minimum(matches - bounds[run], bounds[run + 1] - 1 - matches), _SUREST)
