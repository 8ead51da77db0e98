"""From a recording's emissions and its words to their times."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import regex

from w2v_plugin.corpus.vocabulary import written
from w2v_plugin.decode.alignment.lattice import NOBODY, Path, Silent, best_path, scores_of
from w2v_plugin.decode.alignment.stretches import stretches
from w2v_plugin.decode.alignment.words import Typed, as_heard
from w2v_plugin.decode.greedy import run_starts
from w2v_plugin.decode.transcript import AlignedWord, Alignment
from w2v_plugin.decode.typed import Alphabet
from w2v_plugin.decode.windows import Emissions

_FEWEST_EXTRA = 4  # symbols that count as speech, and not as a slip of the model
# Between two words: a bracket or a quotation mark, or a dash after the end of a sentence.
_OPENING = regex.compile(r" [\p{Ps}\p{Pi}¿¡]|[.!?…:]\p{P}* [\p{Pd}>]")


def align(
    emissions: Emissions, text: str, words: Sequence[Typed], alphabet: Alphabet, hop: int, rate: int
) -> Alignment:
    """The emissions' log-probabilities are `lattice.likeliest`'s."""
    best, _, frames, samples = emissions
    assert frames is not None
    vocabulary = alphabet.vocabulary
    blanks = [n for n in range(len(vocabulary)) if not vocabulary.is_spoken(n)]
    separators = [] if alphabet.separator is None else [alphabet.separator]
    silent = Silent(np.array(blanks, int), np.array(separators, int))
    starts = run_starts(best)
    if alphabet.has_pieces:
        words = as_heard(words, _spellings(best[starts].tolist(), alphabet), alphabet)
    times = starts[~np.isin(best[starts], blanks + separators)]

    sounding = np.array([n for n, word in enumerate(words) if word.symbols])
    spellings = [words[n].symbols for n in sounding]
    path = Path(np.full(len(best), NOBODY), np.zeros(len(best), int), np.ones(len(best), bool))
    for own, chosen in stretches(spellings, best[times], times, len(best)):
        part = best_path(frames[own], [spellings[n] for n in chosen], silent)
        path.words[own] = np.append(sounding[chosen], NOBODY)[part.words]
        path.places[own], path.filled[own] = part.places, part.filled

    step = hop / rate
    extra = tuple((first * step, stop * step) for first, stop in _extra(path, times, best))
    return Alignment(
        text, _with_marks(list(_timed(words, path, frames, step)), words), samples / rate, extra
    )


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
    for number, (text, symbols) in enumerate(words):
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


def _extra(path: Path, times: np.ndarray, best: np.ndarray) -> Iterator[tuple[int, int]]:
    """The frames of the speech between two words that the filler took."""
    words_before = np.maximum.accumulate(path.words)
    stops = np.append(run_starts(best), len(best))
    for _, run in groupby(times[path.filled[times]].tolist(), lambda time: words_before[time]):
        if len(own := list(run)) >= _FEWEST_EXTRA:
            yield own[0], int(stops[np.searchsorted(stops, own[-1], "right")])
