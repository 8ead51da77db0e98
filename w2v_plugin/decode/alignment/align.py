"""From a recording's emissions and its words to their times."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

import numpy as np
import regex

from w2v_plugin.decode.alignment.lattice import (
    MARK,
    NOBODY,
    OTHER_WORD,
    SPACE,
    Path,
    Silent,
    best_path,
    scores_of,
)
from w2v_plugin.decode.alignment.passages import find_passages
from w2v_plugin.decode.alignment.stretches import stretches
from w2v_plugin.decode.alignment.unspelled import Unspelled, letters_in, share_out
from w2v_plugin.decode.alignment.words import UNSPELLED, Typed, as_heard
from w2v_plugin.decode.greedy import run_starts
from w2v_plugin.decode.transcript import AlignedWord, Alignment
from w2v_plugin.decode.typed import Alphabet
from w2v_plugin.decode.windows import Emissions
from w2v_plugin.text.vocabulary import SPACED, Vocabulary, written

_FEWEST_EXTRA = 4  # letters that count as speech, and not as a slip of the model
_PAUSE = 0.6  # seconds without a letter
_FLUENT = 3  # frames between two words that are no silence: a separator and its blanks
# Between two words: a bracket or a quotation mark, or a dash after the end of a sentence.
_OPENING = regex.compile(r" [\p{Ps}\p{Pi}¿¡]|[.!?…:]\p{P}* [\p{Pd}>]")
_MARK = regex.compile(r"\p{P}")
_STOP = regex.compile(r"[\p{Sentence_Terminal}…:;]\p{P}*$")


class _Heard(NamedTuple):
    """The symbols that the model wrote, without blanks and separators."""

    symbols: np.ndarray
    starts: np.ndarray  # in frames
    stops: np.ndarray
    letters: np.ndarray  # how many each is worth
    begins_word: np.ndarray  # true for all, if the model writes no separators


def align(
    emissions: Emissions, text: str, words: Sequence[Typed], alphabet: Alphabet, hop: int, rate: int
) -> Alignment:
    """Times the words. The emissions' log-probabilities are `lattice.likeliest`'s."""
    best, _, frames, samples = emissions
    assert frames is not None
    vocabulary, step = alphabet.vocabulary, hop / rate
    blanks = [n for n in range(len(vocabulary)) if not vocabulary.is_spoken(n)]
    separators = [] if alphabet.separator is None else [alphabet.separator]
    silent = Silent(np.array(blanks, int), np.array(separators, int))
    if alphabet.has_pieces:
        words = as_heard(words, _spellings(best[run_starts(best)].tolist(), alphabet))
    heard = _heard(best, silent, vocabulary)

    path = _search(frames, words, heard, silent)
    _place_unspelled(path, words, heard, max(_PAUSE / step, _FLUENT + 1))
    extra = tuple((first * step, stop * step) for first, stop in _extra(path, heard))
    return Alignment(
        text, _with_marks(list(_timed(words, path, frames, step)), words), samples / rate, extra
    )


def _heard(best: np.ndarray, silent: Silent, vocabulary: Vocabulary) -> _Heard:
    starts = run_starts(best)
    runs, stops = best[starts], np.append(starts, len(best))[1:]
    kept, parts = ~np.isin(runs, np.concatenate(silent)), np.isin(runs, silent.separators)
    letters = np.array(
        [max(letters_in(written(x, vocabulary.post_process)), 1) for x in vocabulary.symbols]
    )
    if vocabulary.post_process in SPACED:  # a phone is one sound, whatever its name
        letters[:] = 1
    begins_word = (np.diff(np.cumsum(parts)[kept], prepend=-1) > 0) | (not parts.any())
    return _Heard(runs[kept], starts[kept], stops[kept], letters[runs[kept]], begins_word)


def _search(frames: np.ndarray, words: Sequence[Typed], heard: _Heard, silent: Silent) -> Path:
    """The best path through the words that the model can spell."""
    spelled = np.flatnonzero([word.symbols not in ((), UNSPELLED) for word in words])
    spellings = [words[n].symbols for n in spelled.tolist()]
    boundaries = np.array([_boundary(words, *x) for x in pairwise([-1, *spelled, len(words)])])
    passages = find_passages([x for word in spellings for x in word], heard.symbols.tolist())

    count = len(frames)
    path = Path(np.full(count, NOBODY), np.zeros(count, int), np.zeros(count, bool))
    for times, own, band in stretches(spellings, heard.symbols, heard.starts, count, passages):
        kinds = boundaries[own.start : own.stop + 1]
        part = best_path(frames[times], spellings[own], silent, band, kinds, passages.trust)
        path.words[times] = np.append(spelled[own], NOBODY)[part.words]
        path.places[times], path.filled[times] = part.places, part.filled
    return path


def _boundary(words: Sequence[Typed], before: int, after: int) -> int:
    """What the text has between two words that the search looks for, or at one of its ends."""
    if any(word.symbols for word in words[before + 1 : after]):
        return OTHER_WORD
    if before < 0 or after == len(words) or after > before + 1:
        return MARK
    return MARK if _MARK.search(words[before].text[-1] + words[after].text[0]) else SPACE


def _place_unspelled(path: Path, words: Sequence[Typed], heard: _Heard, pause: float) -> None:
    """Moves frames from the filler to the unspelled words beside a word that was found."""
    used = np.flatnonzero(path.words != NOBODY)
    owners, free = path.words[used], np.flatnonzero(path.filled[heard.starts])
    free_starts = heard.starts[free]

    def is_open(number: int) -> bool:
        return words[number].symbols in ((), UNSPELLED)

    def has_stop(number: int) -> bool:
        """Whether one comes before this word."""
        return number in (0, len(words)) or bool(_STOP.search(words[number - 1].text))

    for before, after in pairwise([-1, *np.unique(owners).tolist(), len(words)]):
        between = range(before + 1, after)
        near = set(takewhile(is_open, reversed(between))) if after < len(words) else set()
        if before >= 0 or all(map(is_open, between)):
            near.update(takewhile(is_open, between))
        if not (numbers := [n for n in sorted(near) if words[n].symbols]):
            continue
        place = np.searchsorted(owners, after)
        begin = used[place - 1] + 1 if place else -np.inf
        end = used[place] if place < len(used) else np.inf
        own = free[slice(*np.searchsorted(free_starts, [begin, end]))]
        if not len(own):
            continue
        gaps = np.append(heard.starts[own], end) - np.append(begin, heard.stops[own])
        silences = np.maximum(gaps - _FLUENT, 0) / (pause - _FLUENT)
        firsts = np.union1d(0, np.flatnonzero(heard.begins_word[own] | (silences[:-1] >= 1)))
        edges = np.append(firsts, len(own))
        shares = share_out(
            [Unspelled(words[n].written, has_stop(n), has_stop(n + 1)) for n in numbers],
            np.add.reduceat(heard.letters[own], firsts),
            silences[edges],
        )
        for number, share in zip(numbers, shares, strict=True):
            if share is not None:
                first, last = own[edges[share.start]], own[edges[share.stop] - 1]
                taken = slice(heard.starts[first], min(heard.stops[last], end))
                path.words[taken], path.filled[taken] = number, False


def _spellings(heard: list[int], alphabet: Alphabet) -> dict[str, tuple[int, ...]]:
    vocabulary = alphabet.vocabulary
    words: list[list[int]] = [[]]
    for symbol in filter(vocabulary.is_spoken, heard):
        text = written(vocabulary.symbols[symbol], vocabulary.post_process)
        if text.startswith(" "):
            words.append([])
        if text != " ":
            words[-1].append(symbol)
        if text.endswith(" "):
            words.append([])
    return {vocabulary.text(word): tuple(word) for word in words if word}


def _timed(
    words: Sequence[Typed], path: Path, frames: np.ndarray, step: float
) -> Iterator[AlignedWord]:
    """A word without frames gets no length, at the end of the word before."""
    used = np.flatnonzero(path.words != NOBODY)
    bounds = np.searchsorted(path.words[used], np.arange(len(words) + 1)).tolist()
    end = 0.0
    for number, (text, _, symbols) in enumerate(words):
        own = used[bounds[number] : bounds[number + 1]]
        if not len(own):
            yield AlignedWord(text, end, end, 0.0, spoken=False)
            continue
        places = path.places[own]
        scores = scores_of(frames[own], np.array(symbols)[places, None])
        least = np.maximum.reduceat(scores, run_starts(places)).min()
        end = int(own[-1] + 1) * step
        yield AlignedWord(text, int(own[0]) * step, end, float(np.exp(least)), spoken=True)


def _with_marks(timed: list[AlignedWord], words: Sequence[Typed]) -> tuple[AlignedWord, ...]:
    """Bare punctuation goes with the word before it, or with the next if it opens something."""
    for is_word, run in groupby(range(len(words)), lambda n: bool(words[n].symbols)):
        if is_word:
            continue
        marks = list(run)
        before, after, opens = marks[0] - 1, marks[-1] + 1, marks[0] == 0
        for n in marks:
            opens = opens or bool(_OPENING.search(f"{words[n - 1].text} {words[n].text}"))
            owner = timed[after if opens and after < len(words) else before]
            time = owner.start if opens and after < len(words) else owner.end
            timed[n] = AlignedWord(words[n].text, time, time, float(owner.spoken), owner.spoken)
    return tuple(timed)


def _extra(path: Path, heard: _Heard) -> Iterator[tuple[int, int]]:
    """The frames of the speech between two words that the filler took. No word has any of them."""
    words_before = np.maximum.accumulate(path.words)[heard.starts]
    for _, run in groupby(np.flatnonzero(path.filled[heard.starts]), words_before.__getitem__):
        if heard.letters[own := list(run)].sum() >= _FEWEST_EXTRA:
            last = slice(heard.starts[own[-1]], heard.stops[own[-1]])
            length = np.logical_and.accumulate(path.filled[last]).sum()
            yield int(heard.starts[own[0]]), int(last.start + length)
