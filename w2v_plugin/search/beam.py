"""The inner loop of both beam searches, as compiled code.

A hypothesis is a path through the frames so far. Those with the same last symbol and the same state
of the language model have the same future, so only the best of them goes on. The ones that lost to
the result in this way are the rivals from which its words' confidences follow.

A language model takes part as a named tuple of arrays, whose class has a compiled `moves`. Nothing
in it is ever written to, so threads can share it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from w2v_plugin.errors import MAX_ORDER
from w2v_plugin.search.compiled import compiled, inlined
from w2v_plugin.search.confidence import Rival
from w2v_plugin.search.greedy import Search
from w2v_plugin.search.ngrams import Ngrams, NgramTables, ngram_score

END = -1  # the symbol after a sentence's last frame
NO_WORD = -1

_HYPOTHESIS = np.dtype(
    [
        # The language model's state.
        ("history", np.int32, (MAX_ORDER - 1,)),  # of finished words, the newest first
        ("length", np.int32),  # of the history
        ("node", np.int64),  # in the trie, of the word under way
        ("context", np.int64),  # of the spelling model, in a new word
        ("bytes", np.int32),  # of a letter under way
        # What the last step added.
        ("symbol", np.int64),
        ("words", np.int32),  # that it finished
        ("new_letters", np.int32),  # with which no known word goes on
        ("entry", np.int32),  # the lexicon's word that it finished, or NO_WORD
        ("heard", np.float64),
        ("gain", np.float64),  # log10, by the language model
        # The whole path.
        ("parent", np.int64),
        ("score", np.float64),
        ("gains", np.float64),
        ("text", np.uint64),  # a hash of what it spells
        ("key", np.uint64),  # a hash of the state and the symbol
        ("margin", np.float64),  # by which it lost to the result, if it is a rival
    ],
    align=True,
)
_ZERO: Any = np.int64(0)  # Numba compiles a function once more for a plain 0
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio, which spreads bits well


class BeamSettings(NamedTuple):
    """A path scores ln P(path), the language model's weighted gains, and a score for each word."""

    beam: int
    margin: float  # how far a hypothesis may lie behind the best
    weight: float
    word_score: float
    new_word_score: float
    blank: int

    @classmethod
    def of(cls, search: Search, beam: int, margin: float) -> BeamSettings:
        """Converts the numbers, as each type of them would be compiled for anew."""
        weight, word, new_word = map(float, search.weights)
        return cls(int(beam), float(margin), weight, word, new_word, int(search.vocabulary.blank))


class Choices(NamedTuple):
    """The symbols to try in each step of a search, the likeliest first. The last step has `END`."""

    symbols: np.ndarray  # (steps, most)
    scores: np.ndarray  # (steps, most)
    sizes: np.ndarray  # (steps,)

    @classmethod
    def empty(cls, frames: int, most: int) -> Choices:
        """Returns room for so many frames, in which every step ends the sentence."""
        shape = frames + 1, most
        sizes = np.ones(frames + 1, np.int64)
        return cls(np.full(shape, END), np.zeros(shape), sizes)

    @classmethod
    def spelling(cls, symbols: Sequence[int], blank: int) -> Choices:
        """Returns steps that leave no choice but these symbols."""
        steps = cls.empty(2 * len(symbols), 1)
        steps.symbols[:-1:2, 0], steps.symbols[1::2, 0] = symbols, blank
        return steps


def likely_choices(
    log_probs: np.ndarray, most: int, settings: BeamSettings
) -> tuple[Choices, np.ndarray]:
    """Returns each frame's `most` likeliest symbols and the blank, and the frames of those steps.

    A frame that can only repeat a blank would change nothing, and is left out.
    """
    steps, frames = Choices.empty(len(log_probs), most + 1), np.empty(len(log_probs), np.int64)
    log_probs = np.require(log_probs, np.float32, ["C", "W"])
    count = _fill_choices(log_probs, settings.margin, settings.blank, steps, frames)
    return Choices._make(x[: count + 1] for x in steps), frames[:count]


@compiled
def _fill_choices(
    log_probs: np.ndarray, margin: float, blank: int, steps: Choices, frames: np.ndarray
) -> int:
    (symbols, scores, sizes), count, was_silent = steps, 0, False
    most = symbols.shape[1] - 1
    for frame in range(len(log_probs)):
        best = log_probs[frame, blank]
        for symbol in range(log_probs.shape[1]):
            best = max(best, log_probs[frame, symbol])
        size = _ZERO
        for symbol in range(log_probs.shape[1]):
            score = np.float64(log_probs[frame, symbol])
            if score >= best - margin:
                size = _insert(symbols[count], scores[count], size, most, symbol, score)
        has_blank = False
        for place in range(size):
            has_blank |= symbols[count, place] == blank
        is_silent = has_blank and size == 1
        if not has_blank:  # with which any hypothesis can go on
            symbols[count, size], scores[count, size] = blank, log_probs[frame, blank]
            size += 1
        if not (is_silent and was_silent):
            sizes[count], frames[count] = size, frame
            count += 1
        was_silent = is_silent
    symbols[count, 0], scores[count, 0] = END, 0
    return count


@compiled
def _insert(
    items: np.ndarray, scores: np.ndarray, size: int, most: int, item: int, score: float
) -> int:
    """Puts an item among the `most` best, of which there are `size`. Returns how many there are."""
    if size == most and score <= scores[most - 1]:
        return size
    place = min(size, most - 1)
    while place and score > scores[place - 1]:
        items[place], scores[place] = items[place - 1], scores[place - 1]
        place -= 1
    items[place], scores[place] = item, score
    return min(size + 1, most)


class Beams:
    """Searches one sentence. `best` is the result's hypothesis in each step, `END` included."""

    def __init__(self, lm: Any, ngrams: Ngrams, steps: Choices, settings: BeamSettings) -> None:
        self._lm, self._settings = lm, settings
        room = settings.beam * steps.symbols.shape[1] * lm.forks
        self._found = np.empty(room, _HYPOTHESIS)
        kept = np.empty(1 + len(steps.sizes) * settings.beam, _HYPOTHESIS)
        kept[:1].view(np.uint8)[:] = 0
        kept["history"][0, : len(ngrams.start)] = ngrams.start
        kept["length"][0], kept["symbol"][0] = len(ngrams.start), settings.blank
        self._starts = np.empty(len(steps.sizes) + 2, np.int64)  # of each beam in `kept`
        slots = np.zeros(2 << room.bit_length(), np.int64)
        ranks = np.empty(settings.beam, np.int64), np.empty(settings.beam)
        self._path = np.empty(len(steps.sizes) + 1, np.int64)
        _search(lm, steps, settings, kept, self._starts, self._found, slots, *ranks, self._path)
        self._kept, self.best = kept[: self._starts[-1]], kept.take(self._path[1:])

    def rivals(self) -> Iterator[Rival]:
        """Yields the paths with another text that lost to the best, at the end or on meeting it."""
        kept = self._kept
        kept["margin"] = np.inf
        _mark_rivals(self._lm, self._settings, kept, self._starts, self._found, self._path)
        on_path = {index: step for step, index in enumerate(self._path.tolist())}
        shared = self.best["symbol"][:-1].tolist()
        parent_of, symbol_of, margins = kept["parent"].item, kept["symbol"].item, kept["margin"]
        for rival in np.flatnonzero(margins < np.inf).tolist():
            symbols, index = [], rival
            while index not in on_path:
                symbols.append(symbol_of(index))
                index = parent_of(index)
            start = on_path[index]
            met = start + len(symbols)
            yield Rival(start, symbols[::-1] + shared[met : met + 1], margins.item(rival))


def _moves(lm, found, row, symbol):  # type: ignore[no-untyped-def]
    """Calls the `moves` of the language model's class, in compiled code.

    That reads a symbol into the hypothesis `found[row]`: it changes the state, and notes what the
    step added. It returns the number of ways to do so, up to `lm.forks`, which fill so many rows.
    """


@overload(_moves, jit_options={"forceinline": True})
def _moves_of_class(lm, found, row, symbol) -> Callable:  # type: ignore[no-untyped-def]
    moves = lm.instance_class.moves
    return lambda lm, found, row, symbol: moves(lm, found, row, symbol)


@compiled
def peek(ngrams: NgramTables, own: Any, word: int) -> float:
    """Returns a word's log10 probability after a hypothesis' history."""
    return ngram_score(ngrams, own.history[: own.length], word)[0]


@compiled
def follow(ngrams: NgramTables, own: Any, word: int) -> float:
    """As `peek`, and adds the word to the history."""
    score, _, length = ngram_score(ngrams, own.history[: own.length], word)
    for place in range(length - 1, 0, -1):
        own.history[place] = own.history[place - 1]
    own.history[0], own.length = word, length
    return score


@compiled
def _mixed(key: Any, value: int) -> Any:
    key = (key + np.uint64(value + 2)) * _GOLDEN
    return key ^ (key >> np.uint64(32))


@inlined
def _extend(
    lm: Any,
    settings: BeamSettings,
    old: Any,
    symbol: int,
    heard: float,
    found: np.ndarray,
    first: int,
) -> int:
    """Writes what a symbol makes of a hypothesis, from row `first` on. Returns the row after."""
    found[first] = old
    own, ways = found[first], 1
    own.symbol, own.heard, own.entry = symbol, heard, NO_WORD
    own.gain, own.words, own.new_letters = 0.0, 0, 0
    if symbol != settings.blank and symbol != old.symbol:
        own.text = _mixed(own.text, symbol)
        ways = _moves(lm, found, first, symbol)
    for row in range(first, first + ways):
        own = found[row]
        own.score += heard + settings.weight * own.gain + settings.word_score * own.words
        own.score += settings.new_word_score * own.new_letters
        own.gains += own.gain
        key = _mixed(np.uint64(0), symbol)
        if symbol != END:  # after which all are alike
            key = _mixed(_mixed(_mixed(key, own.node), own.context), own.bytes)
            for place in range(own.length):
                key = _mixed(key, own.history[place])
        own.key = key
    return first + ways


@compiled
def _search(
    lm: Any,
    steps: Choices,
    settings: BeamSettings,
    kept: np.ndarray,
    starts: np.ndarray,
    found: np.ndarray,
    slots: np.ndarray,
    ranked: np.ndarray,
    scores: np.ndarray,
    path: np.ndarray,
) -> None:
    """Fills `kept` with each step's beam, the best first, and `path` with the result's rows there.

    `slots` is a hash table of the rows of `found`, plus an offset that outdates earlier steps'.
    """
    starts[0], starts[1], offset, mask = 0, 1, 1, len(slots) - 1
    for step in range(len(steps.sizes)):
        count, floor = _ZERO, -np.inf
        for parent in range(starts[step], starts[step + 1]):
            for place in range(steps.sizes[step]):
                symbol, heard = steps.symbols[step, place], steps.scores[step, place]
                if kept[parent].score + heard < floor:  # not worth asking the language model about
                    break
                stop = _extend(lm, settings, kept[parent], symbol, heard, found, count)
                for row in range(count, stop):
                    own = found[row]
                    if own.score < floor:
                        continue
                    floor, own.parent = max(floor, own.score - settings.margin), parent
                    slot = np.int64(own.key) & mask
                    while slots[slot] >= offset and found[slots[slot] - offset].key != own.key:
                        slot = (slot + 1) & mask
                    if slots[slot] < offset:
                        slots[slot], found[count] = offset + count, own
                        count += 1
                    elif own.score > found[slots[slot] - offset].score:
                        found[slots[slot] - offset] = own
        size, offset = _ZERO, offset + count
        for row in range(count):
            if not found[row].score < floor:
                size = _insert(ranked, scores, size, settings.beam, row, found[row].score)
        for place in range(size):
            kept[starts[step + 1] + place] = found[ranked[place]]
        starts[step + 2] = starts[step + 1] + size
    path[-1] = starts[-2]
    for step in range(len(path) - 1, 0, -1):
        path[step - 1] = kept[path[step]].parent


@compiled
def _mark_rivals(
    lm: Any,
    settings: BeamSettings,
    kept: np.ndarray,
    starts: np.ndarray,
    found: np.ndarray,
    path: np.ndarray,
) -> None:
    """Gives a margin to each hypothesis that the result's next symbol leads to the same state."""
    for step in range(len(path) - 1):
        winner = kept[path[step + 1]]
        for index in range(starts[step], starts[step + 1]):
            old = kept[index]
            for row in range(_extend(lm, settings, old, winner.symbol, winner.heard, found, _ZERO)):
                if found[row].key == winner.key and found[row].text != winner.text:
                    old.margin = min(old.margin, max(winner.score - found[row].score, 0.0))
