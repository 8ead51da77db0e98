"""Forced alignment: finds when each word of a known text is spoken.

The text is split into words and spelled in the model's symbols. `anchors` cuts a long recording and
its text into stretches, and `viterbi` finds the best path through each. Pieces that
differ only in case count as one, and the model's punctuation as a separator.

Nothing says how a word that the model cannot spell sounds, such as a number in digits, so the
search leaves it out. Afterwards it may take some of the speech that is left between its neighbours:
whole words of the model's, with no pause among them, and about as many letters as it takes to read
it out. One that gets none was not spoken.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import accumulate, groupby, pairwise, takewhile
from typing import NamedTuple

import numpy as np
import regex

from w2v_plugin.decode.anchors import find_passages, stretches
from w2v_plugin.decode.transcript import AlignedWord, Alignment
from w2v_plugin.decode.unspelled import UnspelledWord, assign_speech, is_letter, letters_in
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
from w2v_plugin.decode.word_times import spoken_times
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.cleaning import MARK, unquoted
from w2v_plugin.search.greedy import Span, run_starts
from w2v_plugin.search.pieces import as_bytes, symbol_texts
from w2v_plugin.search.spelling import FOREIGN, Alphabet
from w2v_plugin.search.top_symbols import best_symbols, merged, top_symbols
from w2v_plugin.text.vocabulary import SPACED, UNSPACED_SCRIPT, Vocabulary

# In a script without spaces each letter is a word, and keeps the marks around it. With a model of
# pieces, `_in_pieces` then joins the letters of each piece.
_LETTER = UNSPACED_SCRIPT.pattern
_WORD = regex.compile(
    rf"[\p{{Ps}}\p{{Pi}}]*(?={_LETTER})\X(?:(?![\p{{Ps}}\p{{Pi}}])\p{{P}})*"
    rf"|(?:(?![\p{{Ps}}\p{{Pi}}]*{_LETTER})\S)+"
)
_UNSPOKEN = regex.compile(r"(?![°℃℉№])[\p{So}\p{Emoji_Modifier}\ufe0f<>]")  # such as ♪ and >>

_UNSPELLED = (FOREIGN,)  # the symbols of a word whose sound the model's letters cannot tell

_FEWEST_EXTRA = 4  # letters that count as speech, and not as a slip of the model
_PAUSE = 0.6  # seconds without a letter
_FLUENT = 3  # frames between two words that are no silence: a separator, or a piece's blanks
# Between two words: a bracket or a quotation mark, or a dash after the end of a sentence.
_OPENING = regex.compile(r" [\p{Ps}\p{Pi}¿¡]|[.!?…:]\p{P}* [\p{Pd}>]")
_PUNCTUATION = regex.compile(r"\p{P}")
_STOP = regex.compile(r"[\p{Sentence_Terminal}…:;]\p{P}*$")


class TypedWord(NamedTuple):
    """A word of the text, and how the model would spell it."""

    text: str
    written: str  # in the model's letters
    symbols: tuple[int, ...]  # none for bare punctuation
    is_inside: bool = False  # it follows another word without a space


class _HeardSymbols(NamedTuple):
    """The symbols that the model wrote, without blanks and separators."""

    symbols: np.ndarray
    starts: np.ndarray  # in frames
    stops: np.ndarray
    letters: np.ndarray  # how many each is worth
    begins_word: np.ndarray  # true for all, if the model writes no separators


def for_alignment(log_probs: np.ndarray, alphabet: Alphabet) -> np.ndarray:
    """Returns what `align` needs of the (frames, symbols) log-probabilities."""
    variants = alphabet.variants
    return top_symbols(merged(log_probs, variants.usual) if variants else log_probs)


def align(
    emissions: Emissions,
    text: str,
    words: Sequence[TypedWord],
    alphabet: Alphabet,
    hop: int,
    rate: int,
    steps: int = 1,
) -> Alignment:
    """Times the words. The log-probabilities are `for_alignment`, and a frame has so many steps."""
    frames, duration = emissions.log_probs, emissions.samples / rate
    assert frames is not None
    vocabulary, step, silent = alphabet.vocabulary, hop / rate, _silent_symbols(alphabet)
    best = best_symbols(frames) if alphabet.variants else emissions.best
    if alphabet.has_pieces:
        own = alphabet.spellings_in(best[run_starts(best)].tolist())
        words = [word for run in _runs(words) for word in _in_pieces(run, own, alphabet)]
    heard = _heard_symbols(best, silent, vocabulary)

    path = _find_path(frames, words, heard, silent, steps)
    _place_unspelled(path, words, heard, max(_PAUSE / step, _FLUENT + 1))
    extra = [Span("", first, stop, 0.0) for first, stop in _extra_speech(path, heard)]
    found = dict(_found_words(words, path, frames, vocabulary))
    sounds = sorted([*found.values(), *extra], key=lambda span: span.start)
    grown = spoken_times(sounds, vocabulary, steps, len(frames))
    times = {
        x: (y.start * step, min(y.stop * step, duration))
        for x, y in zip(sounds, grown, strict=True)
    }

    timed, end = [], 0.0
    for number, word in enumerate(words):
        span = found.get(number)
        start, end = times[span] if span else (end, end)
        timed.append(
            AlignedWord(word.text, start, end, span.confidence if span else 0.0, bool(span))
        )
    return Alignment(
        text, _attach_punctuation(timed, words), duration, tuple(map(times.__getitem__, extra))
    )


@lru_cache(maxsize=2)
def _silent_symbols(alphabet: Alphabet) -> SilentSymbols:
    vocabulary, variants = alphabet.vocabulary, alphabet.variants
    texts = [variants.plain(x) if variants else x for x in symbol_texts(vocabulary)]
    return SilentSymbols(
        np.flatnonzero([not vocabulary.is_spoken(n) for n in range(len(vocabulary))]),
        np.flatnonzero([x == " " for x in texts]),
        np.flatnonzero([x[:1] == " " != x for x in texts]),
    )


def typed_words(text: str, alphabet: Alphabet) -> list[TypedWord]:
    """Splits a text into words. Raises an error unless the model can write most of it."""
    vocabulary = alphabet.vocabulary
    is_spaced = vocabulary.post_process in SPACED
    words = text.split() if is_spaced else list(_split_words(text))

    @cache
    def write(word: str) -> str:
        spoken = word if is_spaced else _UNSPOKEN.sub(" ", MARK.sub(" ", unquoted(word)))
        return alphabet.plain(alphabet.write(spoken))

    @cache
    def spell(word: str) -> tuple[int, ...]:
        return tuple(x for part in write(word).split() for x in alphabet.spell_usually(part))

    def is_unspelled(word: str) -> bool:
        """Tells if its sound is unknown. A lacking letter is one sound, but a sign may be many."""
        has_sign = not all(is_letter(x) or alphabet.can_write(x) for x in write(word))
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
    typed, end, is_inside = [], 0, False
    for word in words:
        is_inside &= (start := text.index(word, end)) == end
        spelling = _UNSPELLED if is_unspelled(word) else spell(word)
        typed.append(TypedWord(word, write(word), spelling, is_inside))
        end, is_inside = start + len(word), is_inside or bool(spelling)
    return typed


def _split_words(text: str) -> Iterator[str]:
    """Yields the words. A mark with spaces, such as `[background noise]`, stays whole."""
    start = 0
    for mark in MARK.finditer(text):
        if " " in mark[0]:
            yield from (*_WORD.findall(text[start : mark.start()]), mark[0])
            start = mark.end()
    yield from _WORD.findall(text[start:])


def _is_letters(word: TypedWord) -> bool:
    """Returns whether a word has only letters that the model can write."""
    has_gaps = FOREIGN in word.symbols or any(x.isdigit() or x == " " for x in word.written)
    return bool(word.symbols) and not has_gaps


def _runs(words: Sequence[TypedWord]) -> Iterator[Sequence[TypedWord]]:
    """Yields the words in runs of letters that no space or punctuation parts."""

    def goes_on(n: int) -> bool:
        is_joined = words[n].is_inside and _boundary_kind(words, n - 1, n) == SPACE
        return is_joined and _is_letters(words[n - 1]) and _is_letters(words[n])

    starts = [n for n in range(len(words)) if not goes_on(n)]
    return (words[start:stop] for start, stop in pairwise([*starts, len(words)]))


def _in_pieces(
    run: Sequence[TypedWord], spellings: dict[str, tuple[int, ...]], alphabet: Alphabet
) -> Iterator[TypedWord]:
    """Spells a run as a whole, and yields a word wherever a letter and a piece end together."""
    first, written = run[0], "".join(word.written for word in run)
    if not (_is_letters(first) and (first.is_inside or run[1:])):
        yield _as_heard(first, spellings)
        return
    heard = None if first.is_inside else spellings.get(written)
    symbols = heard or tuple(alphabet.spell_usually(written, first.is_inside))

    def ends(texts: Iterable[str]) -> dict[int, int]:
        """Numbers the texts but the last by where they end, in bytes, as a piece may be one."""
        sizes = [len(as_bytes(alphabet.plain(text).strip())) for text in texts]
        return {end: n for n, end in enumerate(accumulate(sizes[:-1]), 1)}

    texts = symbol_texts(alphabet.vocabulary)
    letters, pieces = ends(word.written for word in run), ends(texts[x] for x in symbols)
    cuts = [(n, pieces[end]) for end, n in letters.items() if end in pieces]
    for (start, low), (stop, high) in pairwise([(0, 0), *cuts, (len(run), len(symbols))]):
        typed, spelt, *_ = zip(*run[start:stop], strict=True)
        yield TypedWord("".join(typed), "".join(spelt), symbols[low:high])


def _as_heard(word: TypedWord, spellings: dict[str, tuple[int, ...]]) -> TypedWord:
    """Returns the word in the model's own pieces, if it wrote that word.

    A model that has digits may still write a number in words.
    """
    usual = _UNSPELLED if any(map(str.isdigit, word.written)) else word.symbols
    return word._replace(symbols=spellings.get(word.written, usual))


def _heard_symbols(
    best: np.ndarray, silent: SilentSymbols, vocabulary: Vocabulary
) -> _HeardSymbols:
    starts = run_starts(best)
    runs, stops = best[starts], np.append(starts, len(best))[1:]
    kept, parts = ~silent.has(runs), np.isin(runs, silent.separators)
    parts |= np.isin(runs, silent.first_pieces)
    texts = map(symbol_texts(vocabulary).__getitem__, runs[kept].tolist())
    letters = np.array([max(letters_in(text), 1) for text in texts], int)
    if vocabulary.post_process in SPACED:  # a phone is one sound, whatever its name
        letters[:] = 1
    begins_word = (np.diff(np.cumsum(parts)[kept], prepend=-1) > 0) | (not parts.any())
    return _HeardSymbols(runs[kept], starts[kept], stops[kept], letters, begins_word)


def _find_path(
    frames: np.ndarray,
    words: Sequence[TypedWord],
    heard: _HeardSymbols,
    silent: SilentSymbols,
    steps: int,
) -> FramePath:
    """Returns the best path through the words that the model can spell."""
    spelled = np.flatnonzero([word.symbols not in ((), _UNSPELLED) for word in words])
    spellings = [words[n].symbols for n in spelled.tolist()]
    boundaries = np.array([_boundary_kind(words, *x) for x in pairwise([-1, *spelled, len(words)])])
    passages = find_passages([x for word in spellings for x in word], heard.symbols.tolist())

    path = FramePath.empty(count := len(frames))
    for times, span, band in stretches(spellings, heard.symbols, heard.starts, count, passages):
        kinds = boundaries[span.start : span.stop + 1]
        part = best_path(frames[times], spellings[span], silent, band, kinds, passages.trust, steps)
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


def _found_words(
    words: Sequence[TypedWord], path: FramePath, frames: np.ndarray, vocabulary: Vocabulary
) -> Iterator[tuple[int, Span]]:
    """Yields the number of each word that has frames, and its span."""
    used, texts = np.flatnonzero(path.words != NO_WORD), symbol_texts(vocabulary)
    bounds = np.searchsorted(path.words[used], np.arange(len(words) + 1)).tolist()
    for number, (text, _, symbols, _) in enumerate(words):
        if not len(times := used[bounds[number] : bounds[number + 1]]):
            continue
        places = path.places[times]
        scores = scores_of(frames[times], np.array(symbols)[places, None])
        least = np.maximum.reduceat(scores, run_starts(places)).min()
        word = Span(text, int(times[0]), int(times[-1]) + 1, float(np.exp(least)))
        edges = ("?" if x == FOREIGN else texts[x].strip() for x in (symbols[0], symbols[-1]))
        yield number, word._replace(parts=tuple(word._replace(text=x) for x in edges))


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
        shares = assign_speech(
            [UnspelledWord(words[n].written, has_stop(n), has_stop(n + 1)) for n in numbers],
            np.add.reduceat(heard.letters[gap], firsts),
            silences[edges],
        )
        for number, share in zip(numbers, shares, strict=True):
            if share is not None:
                first, last = gap[edges[share.start]], gap[edges[share.stop] - 1]
                taken = slice(heard.starts[first], min(heard.stops[last], end))
                path.words[taken], path.filled[taken] = number, False
