"""Forced alignment: finds when each word of a known text is spoken.

The text is split into words and spelled in the model's symbols. `anchors` cuts a long recording and
its text into stretches, and `viterbi` finds the best path through each.

Nothing says how a word that the model cannot spell sounds, such as a number in digits, so the
search leaves it out. Afterwards it may take some of the speech that is left between its neighbours:
whole words of the model's, with no pause among them, and about as many letters as it takes to read
it out. One that gets none was not spoken.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

import numpy as np
import regex

from w2v_plugin.decode.anchors import find_passages, stretches
from w2v_plugin.decode.transcript import AlignedWord, Alignment
from w2v_plugin.decode.viterbi import (
    NO_WORD,
    OTHER_WORD,
    PUNCTUATION,
    SPACE,
    FramePath,
    SilentSymbols,
    best_path,
    scores_of,
)
from w2v_plugin.decode.windows import Emissions
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.cleaning import MARK, unquoted
from w2v_plugin.search.greedy import run_starts, symbol_texts
from w2v_plugin.search.spelling import FOREIGN, Alphabet
from w2v_plugin.text.vocabulary import SPACED, UNSPACED_SCRIPT, Vocabulary

# In a script without spaces each letter is a word, and keeps the marks around it.
_LETTER = UNSPACED_SCRIPT.pattern
_WORD = regex.compile(
    rf"[\p{{Ps}}\p{{Pi}}]*(?={_LETTER})\X(?:(?![\p{{Ps}}\p{{Pi}}])\p{{P}})*"
    rf"|(?:(?![\p{{Ps}}\p{{Pi}}]*{_LETTER})\S)+"
)
_UNSPOKEN = regex.compile(r"(?![°℃℉№])[\p{So}\p{Emoji_Modifier}\ufe0f<>]")  # such as ♪ and >>

_UNSPELLED = (FOREIGN,)  # the symbols of a word whose sound the model's letters cannot tell

_FEWEST_EXTRA = 4  # letters that count as speech, and not as a slip of the model
_PAUSE = 0.6  # seconds without a letter
_FLUENT = 3  # frames between two words that are no silence: a separator and its blanks
# Between two words: a bracket or a quotation mark, or a dash after the end of a sentence.
_OPENING = regex.compile(r" [\p{Ps}\p{Pi}¿¡]|[.!?…:]\p{P}* [\p{Pd}>]")
_PUNCTUATION = regex.compile(r"\p{P}")
_STOP = regex.compile(r"[\p{Sentence_Terminal}…:;]\p{P}*$")

_USUAL, _MOST, _SPARE = 4.5, 10, 6  # letters for each digit or sign, and for the whole word
_MOST_ALONE = 2  # times the usual size, between two pauses, where nothing ties it to the text
_WIDE = 3  # letters that a Chinese or Japanese character is worth
_FOUND = 3.0  # the gain for a word that gets speech of its usual size
_MID_PHRASE = 5.0  # for speech that the text lacks, at each of its ends that has no pause
_RUN_ON = 2.0  # for no pause where the text has a stop
_APART = 1.0  # for other speech between a word and the rest of its sentence
_LARGEST_TABLE = 4_000_000  # words times edges


class TypedWord(NamedTuple):
    """A word of the text, and how the model would spell it."""

    text: str
    written: str  # in the model's letters
    symbols: tuple[int, ...]  # none for bare punctuation


class _HeardSymbols(NamedTuple):
    """The symbols that the model wrote, without blanks and separators."""

    symbols: np.ndarray
    starts: np.ndarray  # in frames
    stops: np.ndarray
    letters: np.ndarray  # how many each is worth
    begins_word: np.ndarray  # true for all, if the model writes no separators


def align(
    emissions: Emissions,
    text: str,
    words: Sequence[TypedWord],
    alphabet: Alphabet,
    hop: int,
    rate: int,
) -> Alignment:
    """Times the words. The emissions' log-probabilities are those that `top_symbols` keeps."""
    best, _, frames, samples = emissions
    assert frames is not None
    vocabulary, step = alphabet.vocabulary, hop / rate
    blanks = [n for n in range(len(vocabulary)) if not vocabulary.is_spoken(n)]
    separators = [] if alphabet.separator is None else [alphabet.separator]
    silent = SilentSymbols(np.array(blanks, int), np.array(separators, int))
    if alphabet.has_pieces:
        words = _respelled(words, best[run_starts(best)].tolist(), alphabet)
    heard = _heard_symbols(best, silent, vocabulary)

    path = _find_path(frames, words, heard, silent)
    _place_unspelled(path, words, heard, max(_PAUSE / step, _FLUENT + 1))
    extra = tuple((first * step, stop * step) for first, stop in _extra_speech(path, heard))
    timed = _attach_punctuation(list(_timed_words(words, path, frames, step)), words)
    return Alignment(text, timed, samples / rate, extra)


def typed_words(text: str, alphabet: Alphabet) -> list[TypedWord]:
    """Splits a text into words. Raises an error unless the model can write most of it."""
    vocabulary = alphabet.vocabulary
    is_spaced = vocabulary.post_process in SPACED
    words = text.split() if is_spaced else list(_split_words(text))

    @cache
    def write(word: str) -> str:
        spoken = word if is_spaced else _UNSPOKEN.sub(" ", MARK.sub(" ", unquoted(word)))
        return alphabet.write(spoken)

    @cache
    def spell(word: str) -> tuple[int, ...]:
        return tuple(x for part in write(word).split() for x in alphabet.spell(part))

    def is_unspelled(word: str) -> bool:
        """Tells if its sound is unknown. A lacking letter is one sound, but a sign may be many."""
        has_sign = not all(_is_letter(x) or alphabet.can_write(x) for x in write(word))
        return has_sign or 2 * spell(word).count(FOREIGN) > len(spell(word))

    symbols = [x for word in words for x in spell(word)]
    if not symbols:
        raise InputError("the text has no words. Give what is said in the recording.")
    if 2 * symbols.count(FOREIGN) > len(symbols):
        example = next(word for word in words if FOREIGN in spell(word))
        usable = [x for n, x in enumerate(vocabulary.symbols) if vocabulary.is_spoken(n)]
        raise InputError(
            f"the model cannot write most of the text, such as {example[:40]!r}. Its symbols "
            f"include {' '.join(usable[-8:])}. Use a model for the text's script, or write the "
            "text in these, with numbers as words."
        )
    return [TypedWord(x, write(x), _UNSPELLED if is_unspelled(x) else spell(x)) for x in words]


def _split_words(text: str) -> Iterator[str]:
    """Yields the words. A mark with spaces, such as `[background noise]`, stays whole."""
    start = 0
    for mark in MARK.finditer(text):
        if " " in mark[0]:
            yield from (*_WORD.findall(text[start : mark.start()]), mark[0])
            start = mark.end()
    yield from _WORD.findall(text[start:])


def _respelled(words: Sequence[TypedWord], heard: list[int], alphabet: Alphabet) -> list[TypedWord]:
    """Returns the words, each in the model's own pieces where it wrote that word.

    Pieces can spell a word in several ways.
    """
    vocabulary, texts = alphabet.vocabulary, symbol_texts(alphabet.vocabulary)
    groups: list[list[int]] = [[]]
    for symbol in filter(vocabulary.is_spoken, heard):
        if texts[symbol].startswith(" "):
            groups.append([])
        if texts[symbol] != " ":
            groups[-1].append(symbol)
        if texts[symbol].endswith(" "):
            groups.append([])
    spellings = {vocabulary.text(group): tuple(group) for group in groups if group}
    return [word._replace(symbols=spellings.get(word.written, word.symbols)) for word in words]


def _heard_symbols(
    best: np.ndarray, silent: SilentSymbols, vocabulary: Vocabulary
) -> _HeardSymbols:
    starts = run_starts(best)
    runs, stops = best[starts], np.append(starts, len(best))[1:]
    kept, parts = ~np.isin(runs, np.concatenate(silent)), np.isin(runs, silent.separators)
    letters = np.array([max(_letters_in(text), 1) for text in symbol_texts(vocabulary)])
    if vocabulary.post_process in SPACED:  # a phone is one sound, whatever its name
        letters[:] = 1
    begins_word = (np.diff(np.cumsum(parts)[kept], prepend=-1) > 0) | (not parts.any())
    return _HeardSymbols(runs[kept], starts[kept], stops[kept], letters[runs[kept]], begins_word)


def _find_path(
    frames: np.ndarray, words: Sequence[TypedWord], heard: _HeardSymbols, silent: SilentSymbols
) -> FramePath:
    """Returns the best path through the words that the model can spell."""
    spelled = np.flatnonzero([word.symbols not in ((), _UNSPELLED) for word in words])
    spellings = [words[n].symbols for n in spelled.tolist()]
    boundaries = np.array([_boundary_kind(words, *x) for x in pairwise([-1, *spelled, len(words)])])
    passages = find_passages([x for word in spellings for x in word], heard.symbols.tolist())

    path = FramePath.empty(count := len(frames))
    for times, span, band in stretches(spellings, heard.symbols, heard.starts, count, passages):
        kinds = boundaries[span.start : span.stop + 1]
        part = best_path(frames[times], spellings[span], silent, band, kinds, passages.trust)
        path.words[times] = np.append(spelled[span], NO_WORD)[part.words]
        path.places[times], path.filled[times] = part.places, part.filled
    return path


def _boundary_kind(words: Sequence[TypedWord], before: int, after: int) -> int:
    """Returns what the text has between two words that are searched for, or at one of its ends."""
    if any(word.symbols for word in words[before + 1 : after]):
        return OTHER_WORD
    if before < 0 or after == len(words) or after > before + 1:
        return PUNCTUATION
    edges = words[before].text[-1] + words[after].text[0]
    return PUNCTUATION if _PUNCTUATION.search(edges) else SPACE


def _timed_words(
    words: Sequence[TypedWord], path: FramePath, frames: np.ndarray, step: float
) -> Iterator[AlignedWord]:
    """Yields the timed words. One without frames has no length, at the end of the word before."""
    used = np.flatnonzero(path.words != NO_WORD)
    bounds = np.searchsorted(path.words[used], np.arange(len(words) + 1)).tolist()
    end = 0.0
    for number, (text, _, symbols) in enumerate(words):
        times = used[bounds[number] : bounds[number + 1]]
        if not len(times):
            yield AlignedWord(text, end, end, 0.0, spoken=False)
            continue
        places = path.places[times]
        scores = scores_of(frames[times], np.array(symbols)[places, None])
        least = np.maximum.reduceat(scores, run_starts(places)).min()
        end = int(times[-1] + 1) * step
        yield AlignedWord(text, int(times[0]) * step, end, float(np.exp(least)), spoken=True)


def _attach_punctuation(
    timed: list[AlignedWord], words: Sequence[TypedWord]
) -> tuple[AlignedWord, ...]:
    """Gives bare punctuation the time of the word before it, or of the next if it is an opening."""
    for is_word, run in groupby(range(len(words)), lambda n: bool(words[n].symbols)):
        if is_word:
            continue
        marks = list(run)
        before, after, opens = marks[0] - 1, marks[-1] + 1, marks[0] == 0
        for n in marks:
            opens = opens or bool(_OPENING.search(f"{words[n - 1].text} {words[n].text}"))
            goes_ahead = opens and after < len(words)
            owner = timed[after if goes_ahead else before]
            time = owner.start if goes_ahead else owner.end
            timed[n] = AlignedWord(words[n].text, time, time, float(owner.spoken), owner.spoken)
    return tuple(timed)


def _extra_speech(path: FramePath, heard: _HeardSymbols) -> Iterator[tuple[int, int]]:
    """Yields the frames of each stretch of speech that the filler took, and that no word has."""
    words_before = np.maximum.accumulate(path.words)[heard.starts]
    for _, run in groupby(np.flatnonzero(path.filled[heard.starts]), words_before.__getitem__):
        if heard.letters[taken := list(run)].sum() >= _FEWEST_EXTRA:
            last = slice(heard.starts[taken[-1]], heard.stops[taken[-1]])
            length = np.logical_and.accumulate(path.filled[last]).sum()
            yield int(heard.starts[taken[0]]), int(last.start + length)


class _UnspelledWord(NamedTuple):
    written: str  # cleaned
    stop_before: bool  # whether punctuation parts it from the word before
    stop_after: bool


def _place_unspelled(
    path: FramePath, words: Sequence[TypedWord], heard: _HeardSymbols, pause: float
) -> None:
    """Moves frames from the filler to the unspelled words beside a word that was found."""
    used = np.flatnonzero(path.words != NO_WORD)
    owners, free = path.words[used], np.flatnonzero(path.filled[heard.starts])
    free_starts = heard.starts[free]

    def is_open(number: int) -> bool:
        return words[number].symbols in ((), _UNSPELLED)

    def has_stop(number: int) -> bool:
        """Returns whether one comes before this word."""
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
        gap = free[slice(*np.searchsorted(free_starts, [begin, end]))]
        if not len(gap):
            continue
        gaps = np.append(heard.starts[gap], end) - np.append(begin, heard.stops[gap])
        silences = np.maximum(gaps - _FLUENT, 0) / (pause - _FLUENT)
        firsts = np.union1d(0, np.flatnonzero(heard.begins_word[gap] | (silences[:-1] >= 1)))
        edges = np.append(firsts, len(gap))
        shares = _assign_speech(
            [_UnspelledWord(words[n].written, has_stop(n), has_stop(n + 1)) for n in numbers],
            np.add.reduceat(heard.letters[gap], firsts),
            silences[edges],
        )
        for number, share in zip(numbers, shares, strict=True):
            if share is not None:
                first, last = gap[edges[share.start]], gap[edges[share.stop] - 1]
                taken = slice(heard.starts[first], min(heard.stops[last], end))
                path.words[taken], path.filled[taken] = number, False


def _assign_speech(
    words: Sequence[_UnspelledWord], sizes: np.ndarray, silences: np.ndarray
) -> list[slice | None]:
    """Returns, for each unspelled word, the heard words that it takes, in order.

    `sizes` has the letters of each heard word. An edge lies before each and after the last, and
    `silences` has the silence at each edge; 1 is a pause.
    """
    if len(words) > 1 and len(words) * len(silences) > _LARGEST_TABLE:
        half, middle = len(words) // 2, len(sizes) * (len(words) // 2) // len(words)
        later = _assign_speech(words[half:], sizes[middle:], silences[middle:])
        return _assign_speech(words[:half], sizes[:middle], silences[: middle + 1]) + [
            share and slice(share.start + middle, share.stop + middle) for share in later
        ]
    edges, fluency = np.arange(len(silences)), 1 - np.minimum(silences, 1)
    cuts = _MID_PHRASE * fluency

    def passing(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each edge's best score if speech may be passed over first, and from where."""
        leaving = np.maximum.accumulate(scores - cuts)
        origins = np.maximum.accumulate(np.where(scores - cuts == leaving, edges, 0))
        return np.maximum(scores, leaving - cuts), np.where(scores < leaving - cuts, origins, edges)

    scores, steps = np.where(edges == 0, 0.0, -np.inf), []
    for number, word in enumerate(words):
        entries, origins = passing(scores)
        entries -= _RUN_ON * fluency if word.stop_before else _APART * (origins < edges)
        is_last = number == len(words) - 1
        exits = _RUN_ON * fluency if word.stop_after else _APART * is_last * (edges < len(sizes))
        taken = np.zeros(len(edges), int)
        for count, gains in _gains(word.written, sizes, silences):
            ending = entries[:-count] + gains - exits[count:]
            taken[count:][ending > scores[count:]] = count
            scores[count:] = np.maximum(scores[count:], ending)
        steps.append((taken, origins))

    edge = int(passing(scores)[1][-1])
    shares: list[slice | None] = []
    for taken, origins in reversed(steps):
        first = edge - int(taken[edge])
        shares.append(slice(first, edge) if first < edge else None)
        edge = int(origins[first]) if first < edge else edge
    return shares[::-1]


def _gains(
    written: str, sizes: np.ndarray, silences: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each count of heard words, and how well so many from each edge on suit the word."""
    letters = _letters_in("".join(filter(_is_letter, written)))
    signs = sum(not _is_letter(x) for x in written if x != " ")
    usual, most = letters + _USUAL * signs, 1.5 * letters + _MOST * signs + _SPARE
    ends, pauses = np.cumsum([0, *sizes]), np.cumsum(silences >= 1)
    for count in range(1, len(sizes) + 1):
        size = ends[count:] - ends[:-count]
        fits = (size <= most) & (pauses[count - 1 : -1] == pauses[:-count])
        if not fits.any():
            return
        is_alone = (silences[:-count] >= 1) & (silences[count:] >= 1)
        fits &= (size >= min(usual, 2)) & (~is_alone | (size <= _MOST_ALONE * usual))
        yield count, np.where(fits, _FOUND - np.log(size / usual) ** 2, -np.inf)


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"


def _letters_in(text: str) -> int:
    return sum(_WIDE if unicodedata.east_asian_width(x) == "W" else 1 for x in text if x != " ")
