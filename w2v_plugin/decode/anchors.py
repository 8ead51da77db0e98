"""Cuts a long recording and its text into stretches, and says which part of each to search.

The cuts are at anchors: words whose start the model wrote just as the text has it, in a run of such
words that keep their distances. A stretch that has no anchor, and is too large to search whole, is
searched in a band that leads from one roughly matched passage to the next.

A model of another language hardly writes a word right, but over a hundred letters it still comes
closer to the text than chance would. Chance is measured: it is how close the same passage comes
when it is read backwards.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import LCSseq, Levenshtein
from rapidfuzz.process import cdist

from w2v_plugin.decode.viterbi import Block

# Frames times states, in one block. A small one is faster, and a large one needs fewer anchors.
_SMALL, _LARGEST = 2_000_000, 25_000_000
_SURE, _SUREST = 4, 8  # matches in step on each side of an anchor
_MOST_PAIRS = 1_000_000_000  # of a word and a place; matching takes a bit for each
_CHANCE = 14.0  # nats; a match is so unlikely at a given place
# Between two passages, the band has so many symbols on each side of the straight line: the first
# number, or the second over the frames if that is more. It passes neither by over the third.
_WIDTH, _AREA, _MARGIN = 1000, 100_000_000, 200
_BLOCK_FRAMES = 1024

_PASSAGE, _STEP = 128, 16  # symbols in a passage, and between the places where it is tried
_SHORTEST = 48  # symbols; less tells nothing
_LEAD = 0.04  # edits for each symbol, by which a passage must beat chance
_MOST_TRIALS = 4_000_000  # of a passage and a place; beyond them, only some passages are tried
_PHRASE = 24  # symbols
# A text is unrelated if it has room for so many passages, but under this share is found.
_ENOUGH, _FEWEST_FOUND = 6, 0.1
# The weight of the model's scores, by the share of symbols that it gets right, and for such a text.
_ACCURACIES, _TRUSTS, _UNRELATED_TRUST = (0.6, 0.9), (0.6, 1.0), 2.0


class Stretch(NamedTuple):
    """Some frames and words that are searched together."""

    frames: slice
    words: slice
    band: list[Block]  # counted from the stretch's start


def stretches(
    words: Sequence[Sequence[int]],
    heard: np.ndarray,
    times: np.ndarray,
    frames: int,
    passages: Passages,
) -> Iterator[Stretch]:
    """Yields stretches that hold each frame and each word once.

    `heard` has the symbols that the model wrote, and `times` the first frame of each.
    """
    starts = np.array([0, *accumulate(map(len, words))])
    found, places = _matches([x for word in words for x in word], starts[:-1], heard.tolist())
    support, found_at = _support(starts[found], places), times[places]
    guide = np.stack([times[passages.in_heard], passages.in_text], 1)
    waiting = [(0, frames, 0, len(words))]
    while waiting:
        begin, end, first, stop = waiting.pop()
        inside = np.arange(*np.searchsorted(found, [first + 1, stop]))
        best = support[inside].max(initial=0)
        size = (end - begin) * (2 * (starts[stop] - starts[first]) + 1)
        if size > _SMALL and best >= (1 if size > _LARGEST else _SURE):
            inside = inside[support[inside] == best]
            anchor = inside[np.abs(found_at[inside] - (begin + end) / 2).argmin()]
            time, word = int(found_at[anchor]), int(found[anchor])
            waiting += [(time, end, word, stop), (begin, time, first, word)]
            continue
        band = [Block(slice(0, end - begin), slice(0, stop - first))]
        if size > _LARGEST:
            corners = np.array([(begin, starts[first]), (end, starts[stop])])
            between = guide[((corners[0] < guide) & (guide < corners[1])).all(1)]
            limits = _band_limits(np.vstack([corners[0], between, corners[1]]), times)
            band = list(_blocks(*limits, starts[first : stop + 1]))
        yield Stretch(slice(begin, end), slice(first, stop), band)


def _band_limits(points: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the band's first and last symbol at each frame. `points` are (frame, symbol)."""
    frames, symbols = points.T
    each = np.arange(frames[0], frames[-1] + 1)
    clock = np.searchsorted(times, each) + each / 1000  # which all but stops in a silence
    line = np.interp(clock, clock[frames - frames[0]], symbols)
    last = np.searchsorted(frames[:-1], each, "right") - 1
    width = np.maximum(_WIDTH, _AREA / np.diff(frames)[last])
    return (
        np.maximum(line - width, symbols[last]) - _MARGIN,
        np.minimum(line + width, symbols[last + 1]) + _MARGIN,
    )


def _blocks(lowest: np.ndarray, highest: np.ndarray, starts: np.ndarray) -> Iterator[Block]:
    """Covers a band with blocks. `starts` has each word's first symbol, and the last one's end."""
    firsts = np.maximum(np.searchsorted(starts, lowest, "right") - 1, 0)
    stops = np.minimum(np.searchsorted(starts, highest), len(starts) - 1)
    begin = 0
    while begin < len(lowest) - 1:
        ends = np.arange(begin + 1, min(begin + _BLOCK_FRAMES + 1, len(lowest)))
        sizes = (ends - begin) * (2 * (starts[stops[ends]] - starts[firsts[begin]]) + 1)
        end = begin + max(int((sizes <= _LARGEST).sum()), 1)
        yield Block(slice(begin, end), slice(int(firsts[begin]), int(stops[end])))
        begin = end


def _matches(
    text: list[int], starts: np.ndarray, heard: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the most words that are found in order by their starts, and where in `heard`."""
    shares = np.unique(text, return_counts=True)[1] / len(text)
    size = math.ceil(_CHANCE / max(-float((shares * np.log(shares)).sum()), 1.0))
    grams = [tuple(heard[n : n + size]) for n in range(len(heard) - size + 1)]
    written = set(grams)
    ours = [(word, tuple(text[n : n + size])) for word, n in enumerate(starts.tolist())]
    ours = [pair for pair in ours if pair[1] in written]
    while True:
        numbers = {gram: number for number, (_, gram) in enumerate(ours)}
        theirs = [place for place, gram in enumerate(grams) if gram in numbers]
        if len(ours) * len(theirs) <= _MOST_PAIRS:
            break
        ours = ours[::2]
    edits = LCSseq.editops([numbers[x] for _, x in ours], [numbers[grams[n]] for n in theirs])
    pairs = [
        (ours[block.a + n][0], theirs[block.b + n])
        for block in edits.as_matching_blocks()
        for n in range(block.size)
    ]
    found, places = np.array(pairs, int).reshape(-1, 2).T
    return found, places


def _support(in_text: np.ndarray, in_heard: np.ndarray) -> np.ndarray:
    """Returns how many matches are in step with each one, on the side that has fewer."""
    ours, theirs = np.diff(in_text), np.diff(in_heard)
    breaks = np.flatnonzero(np.abs(ours - theirs) > 2 + 0.2 * ours) + 1
    bounds, matches = np.array([0, *breaks, len(in_text)]), np.arange(len(in_text))
    run = np.searchsorted(breaks, matches, "right")
    return np.minimum(np.minimum(matches - bounds[run], bounds[run + 1] - 1 - matches), _SUREST)


class Passages(NamedTuple):
    """The middle of each passage that was found, counted in symbols. Both rise."""

    in_text: np.ndarray
    in_heard: np.ndarray
    # The weight for the model's scores. It is low for a model that hardly knows the language, whose
    # errors are no mismatch, and high for an unrelated text, whose words must not match by chance.
    trust: float


def find_passages(text: Sequence[int], heard: Sequence[int]) -> Passages:
    """Returns the passages that together beat chance by most, in the order of the text."""
    ours, theirs = _as_string(text), _as_string(heard)
    length = min(_PASSAGE, len(ours))
    if min(length, len(theirs)) < _SHORTEST:
        return Passages(np.empty(0, int), np.empty(0, int), 1.0)
    places = np.arange(0, max(len(theirs) - length, 0) + _STEP, _STEP)
    starts = np.arange(0, len(ours) - length + 1, length)
    starts = starts[:: 1 + len(starts) * len(places) // _MOST_TRIALS]
    passages = [ours[n : n + length] for n in starts]
    windows = [theirs[n : n + length] for n in places]

    def distances(texts: list[str]) -> np.ndarray:
        return cdist(texts, windows, scorer=Levenshtein.distance, dtype=np.int16)

    chance = distances([passage[::-1] for passage in passages]).min(1, keepdims=True)
    rows, columns = _best_chain(chance - distances(passages) - np.float32(_LEAD * length))
    pairs = ((passages[a], windows[b]) for a, b in zip(rows, columns, strict=True))
    middles = np.minimum(places[columns] + length // 2, len(theirs) - 1)
    room = len(starts) * min(len(theirs) / len(ours), 1)
    is_unrelated = room >= _ENOUGH and len(rows) < _FEWEST_FOUND * room
    trust = _UNRELATED_TRUST if is_unrelated else np.interp(_accuracy(pairs), _ACCURACIES, _TRUSTS)
    return Passages(starts[rows] + length // 2, middles, float(trust))


def _as_string(symbols: Sequence[int]) -> str:
    return "".join(chr(symbol + 1) for symbol in symbols)  # a foreign one is -1


def _best_chain(gains: np.ndarray) -> tuple[list[int], list[int]]:
    """Returns the rows and columns with the highest sum, each half a passage or more apart."""
    apart = _PASSAGE // _STEP // 2
    # Entry (r, apart + c) is the highest sum of r rows, in the columns up to c.
    sums = np.zeros((len(gains) + 1, apart + gains.shape[1]), np.float32)
    for row, row_gains in enumerate(gains):
        taken = np.maximum.accumulate(sums[row, :-apart] + row_gains)
        sums[row + 1, apart:] = np.maximum(sums[row, apart:], taken)
    rows, columns, last = [], [], sums.shape[1] - 1
    for row in reversed(range(len(gains))):
        if sums[row + 1, last] > sums[row, last]:
            last = int(sums[row + 1, : last + 1].argmax()) - apart
            rows.append(row)
            columns.append(last)
    return rows[::-1], columns[::-1]


def _accuracy(pairs: Iterable[tuple[str, str]]) -> float:
    """Returns the share of right symbols in the better phrases, which a faulty text leaves high."""
    shares: list[float] = []
    for passage, window in pairs:
        right = np.zeros(len(passage))
        for block in Levenshtein.editops(passage, window).as_matching_blocks():
            right[block.a : block.a + block.size] = 1
        shares += np.convolve(right, np.ones(_PHRASE) / _PHRASE, "valid").tolist()
    return float(np.quantile(shares, 0.8)) if shares else 1.0
