"""Finds the best path through some text and audio, where either may have what the other lacks.

It is CTC's Viterbi search with two more moves at each boundary between words: a filler state takes
any speech, and a skip passes over words in no time. Both cost something to begin, so that one long
mismatch beats many short ones.

The search covers a band, which is a row of blocks. It keeps only the scores at each block's start,
and computes a block again when it traces the path back, so it holds one block at a time.

Scores are in nats, below each frame's best symbol. T frames, W words, S states. The frames are
those that `top_symbols` keeps, and a step is 20 ms.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from w2v_plugin.search.spelling import FOREIGN
from w2v_plugin.search.top_symbols import best_symbols

_WRONG = 10.0  # the most for a symbol in a frame; networks are surer than their errors warrant
_SKIP, _SKIP_START = 2.5, 12.0  # for each symbol, and once
_FILL, _FILL_START = 0.5, 12.0  # for each frame of speech, and once
_OTHER_START = 2.0  # for a filler where the text has a word that the search leaves out
_MID_WORD = 6.0  # for a filler that starts or ends inside a word that the model wrote
_WILD = 0.5  # for each frame of speech that a foreign symbol takes
_SPLIT = 2.0  # for a separator inside a word
_STRETCH = 0.02  # for each blank step in a word, which keeps a symbol that was not heard close by
# For a pause between two words with no punctuation, and inside a word. It is spread over these
# steps of a silence, and keeps a short word that was misheard with its own sentence.
_PAUSE_IN_PHRASE, _PAUSE_IN_WORD, _PAUSE_STEPS = 4.0, 8.0, (20, 50)

NO_WORD = -1
# The columns of a block's scores, before those of its symbols.
_GAP, _PHRASE_GAP, _BLANK, _WILD_SYMBOL, _SPECIAL = range(5)
# What the text has at a boundary: punctuation, only a space, or a word that the search leaves out.
PUNCTUATION, SPACE, OTHER_WORD = range(3)


class SilentSymbols(NamedTuple):
    """The symbols that write no letter, and the pieces that hold a separator."""

    blanks: np.ndarray  # padding and sentence marks too
    separators: np.ndarray
    first_pieces: np.ndarray = np.empty(0, int)  # of a word

    def has(self, symbols: np.ndarray) -> np.ndarray:
        """Returns whether each symbol writes no letter."""
        return np.isin(symbols, np.append(self.blanks, self.separators))


class FramePath(NamedTuple):
    """What each frame is aligned with, in arrays of shape (T,)."""

    words: np.ndarray  # the word whose symbol a frame is, or NO_WORD
    places: np.ndarray  # that symbol's place in its word
    filled: np.ndarray  # whether the filler took the frame

    @classmethod
    def empty(cls, frames: int) -> FramePath:
        return cls(np.full(frames, NO_WORD), np.zeros(frames, int), np.zeros(frames, bool))


class Block(NamedTuple):
    """A part of a band. Its frames follow the last block's, and its words start within that one."""

    frames: slice
    words: slice


class _Costs(NamedTuple):
    edges: np.ndarray  # to start or end the filler before each frame
    pauses: np.ndarray  # each frame's share of the cost of a pause
    trust: float
    steps: int  # in a frame


class _Row(NamedTuple):
    """The best scores at one time."""

    states: np.ndarray
    fillers: np.ndarray


_Place = tuple[int, bool]  # a state, and whether it is the filler at that gap


def best_path(
    frames: np.ndarray,
    words: Sequence[Sequence[int]],
    silent: SilentSymbols,
    band: Sequence[Block] = (),
    boundaries: np.ndarray | None = None,
    trust: float = 1.0,
    steps: int = 1,
) -> FramePath:
    """Finds the best path within a band, by default among all.

    `boundaries` is (W + 1,), and has the kind of each. `trust` weighs the model's scores against
    the costs of a mismatch. A block takes T x S numbers, where S is twice its words' symbols.
    """
    band = band or [Block(slice(0, len(frames)), slice(0, len(words)))]
    kinds = np.full(len(words) + 1, PUNCTUATION) if boundaries is None else boundaries
    best = best_symbols(frames)
    edges, pauses = _filler_edge_costs(best, silent), _pause_shares(best, silent, steps)

    def search(block: Block, start: _Row) -> _Lattice:
        times, span = block
        costs = _Costs(edges[times.start :], pauses[times], trust, steps)
        return _Lattice(frames[times], words[span], kinds[span.start :], silent, costs, start)

    shifts = [after.words.start - before.words.start for before, after in pairwise(band)]
    starts = [_Row(np.zeros(1), np.full(1, -np.inf))]
    for block, shift in zip(band, shifts, strict=False):
        starts.append(search(block, starts[-1]).last_row(shift))

    path = FramePath.empty(len(frames))
    place, shifts = (0, False), [*shifts, len(words) - band[-1].words.start]
    for block, start, shift in reversed(list(zip(band, starts, shifts, strict=True))):
        part = FramePath(*(values[block.frames] for values in path))
        place = search(block, start).trace(part, shift, place)
        part.words[part.words != NO_WORD] += block.words.start
    return path


class _Lattice:
    """One block's scores. Its states are a gap, a word's symbols with blanks between, a gap, ..."""

    def __init__(
        self,
        frames: np.ndarray,
        words: Sequence[Sequence[int]],
        boundaries: np.ndarray,
        silent: SilentSymbols,
        costs: _Costs,
        start: _Row,
    ) -> None:
        symbols = sorted({x for word in words for x in word} - {FOREIGN})
        column = {FOREIGN: _WILD_SYMBOL} | {x: n for n, x in enumerate(symbols, _SPECIAL)}
        states = [_GAP]
        for word in words:
            states += [state for symbol in word for state in (column[symbol], _BLANK)]
            states[-1] = _GAP
        columns = np.array(states)
        self.gaps = np.flatnonzero(columns == _GAP)
        boundaries = boundaries[: len(self.gaps)]
        columns[self.gaps[boundaries == SPACE]] = _PHRASE_GAP
        self.skipped = (_SKIP * self.gaps / 2).astype(np.float32)  # the cost of all words before
        # A symbol may follow the one before it with no blank between, unless they are the same.
        self.leaps = np.full(len(columns), -np.inf, np.float32)
        self.leaps[3::2][(columns[3::2] != columns[1:-2:2]) | (columns[3::2] == _WILD_SYMBOL)] = 0
        self.edges = costs.edges
        self.openings = np.where(boundaries == OTHER_WORD, _OTHER_START, _FILL_START).astype("f4")
        self._fill(_score_table(frames, symbols, silent, costs), columns, start)

    def _fill(self, table: np.ndarray, columns: np.ndarray, start: _Row) -> None:
        """Computes the rows; row t has the best scores after t frames."""
        gaps, firsts = self.gaps, self.gaps[:-1] + 1
        self.states = np.full((len(table) + 1, len(columns)), -np.inf, np.float32)
        self.fillers = np.full((len(table) + 1, len(gaps)), -np.inf, np.float32)
        self.states[0, : len(start.states)], self.fillers[0, : len(start.fillers)] = start
        for time, scores in enumerate(table):
            old, new, entries = self.states[time], self.states[time + 1], self._entries(time)
            np.maximum(old[1:], old[:-1], out=new[1:])
            np.maximum(new[2:], old[:-2] + self.leaps[2:], out=new[2:])
            new[gaps] = entries
            new[firsts] = np.maximum(old[firsts], entries[:-1])
            new += scores[columns]
            filling = np.maximum(self.fillers[time], entries - self.openings - self.edges[time])
            self.fillers[time + 1] = filling + max(scores[_GAP], -_FILL)

    def last_row(self, boundary: int) -> _Row:
        """Returns the start of the next block, whose first gap is this one's at `boundary`."""
        states = self.states[-1, self.gaps[boundary] :].copy()
        states[0] = self._entries(len(self.states) - 1)[boundary]
        return _Row(states - states.max(), self.fillers[-1, boundary:] - states.max())

    def _boundaries(self, time: int) -> np.ndarray:
        """Returns the best score with each number of words done, as (W + 1,)."""
        states = self.states[time]
        done = np.maximum(states[self.gaps], self.fillers[time] - self.edges[time])
        np.maximum(done[1:], states[self.gaps[1:] - 1], out=done[1:])
        return done

    def _entries(self, time: int) -> np.ndarray:
        """Returns the same as `_boundaries`, if words may be skipped first."""
        done = self._boundaries(time)
        skipping = np.maximum.accumulate(done + self.skipped) - self.skipped - _SKIP_START
        return np.maximum(done, skipping)

    def _before_entry(self, time: int, boundary: int) -> _Place:
        """Returns the place that an entry came from."""
        scores = self._boundaries(time)[: boundary + 1] + self.skipped[: boundary + 1]
        scores[:-1] -= _SKIP_START
        origin = int(scores.argmax())
        gap, states = int(self.gaps[origin]), self.states[time]
        state = gap - 1 if origin and states[gap - 1] > states[gap] else gap
        filled = self.fillers[time, origin] - self.edges[time] > states[state]
        return (gap, True) if filled else (state, False)

    def trace(self, path: FramePath, boundary: int, place: _Place) -> _Place:
        """Writes the path that ends at a place in `last_row(boundary)`, and returns its start."""
        count = len(self.states) - 1
        word_of = np.searchsorted(self.gaps, np.arange(len(self.leaps)), "right") - 1
        state, filling = int(self.gaps[boundary]) + place[0], place[1]
        if place == (0, False):
            state, filling = self._before_entry(count, boundary)
        for time in reversed(range(count)):
            word, old = int(word_of[state]), self.states[time]
            depth = state - int(self.gaps[word])
            path.filled[time] = filling
            if depth % 2:
                path.words[time], path.places[time] = word, depth // 2
            if depth > 1:
                ways = old[state], old[state - 1], old[state - 2] + self.leaps[state]
                state -= ways.index(max(ways))
                continue
            opening = self.openings[word] + self.edges[time]
            staying = self.fillers[time, word] + opening if filling else old[state]
            if staying < self._entries(time)[word]:
                state, filling = self._before_entry(time, word)
        return state, filling


def _pause_shares(best: np.ndarray, silent: SilentSymbols, steps: int) -> np.ndarray:
    """Returns each frame's share of the cost of a pause."""
    times = np.arange(len(best))
    since = times - np.maximum.accumulate(np.where(silent.has(best), 0, times))
    frames = range(*(step // steps for step in _PAUSE_STEPS))
    return np.isin(since, frames) / len(frames)


def _filler_edge_costs(best: np.ndarray, silent: SilentSymbols) -> np.ndarray:
    """Returns what it costs to start or end the filler before each frame, as (T + 1,)."""
    times = np.flatnonzero(~np.isin(best, silent.blanks))
    parts = np.isin(best[times], silent.separators)
    firsts = np.isin(best[times], silent.first_pieces)
    if not (parts | firsts).any():  # a script without spaces
        return np.zeros(len(best) + 1, np.float32)
    is_edge = np.append(True, parts) | np.append(parts | firsts, True)  # before each symbol
    following = np.searchsorted(times, np.arange(len(best) + 1))
    return np.where(is_edge[following], 0, _MID_WORD).astype(np.float32)


def _score_table(
    frames: np.ndarray, symbols: Sequence[int], silent: SilentSymbols, costs: _Costs
) -> np.ndarray:
    """Returns each frame's score in each column: the special ones, then those of `symbols`."""
    best = frames["scores"].max(1)
    table = np.full((len(frames), _SPECIAL + len(symbols)), -np.inf, np.float32)
    times, kept = np.nonzero(np.isin(frames["symbols"], symbols))
    columns = _SPECIAL + np.searchsorted(symbols, frames["symbols"][times, kept])
    table[times, columns] = frames["scores"][times, kept] - best[times]
    blank, separator = (scores_of(frames, group) - best for group in silent[:2])
    table[:, _GAP] = np.maximum(blank, separator)
    table[:, _BLANK] = np.maximum(blank, separator - _SPLIT) - _STRETCH * costs.steps
    table[:, _WILD_SYMBOL] = np.where(table[:, _GAP] < 0, -_WILD, -_WRONG)
    np.maximum(table, -_WRONG, out=table)
    table *= costs.trust
    table[:, _PHRASE_GAP] = table[:, _GAP] - _PAUSE_IN_PHRASE * costs.pauses
    table[:, _BLANK] -= _PAUSE_IN_WORD * costs.pauses
    return table


def scores_of(frames: np.ndarray, symbols: np.ndarray) -> np.ndarray:
    """Returns each frame's best score among `symbols`: (N,) for all frames, or (T, 1) for each."""
    kept = frames["symbols"]
    found = np.isin(kept, symbols) if symbols.ndim == 1 else kept == symbols
    return frames["scores"].max(1, where=found, initial=-np.inf)
