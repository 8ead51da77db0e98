"""Shares out the speech that an alignment leaves over, among the words that it could not spell."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_USUAL, _MOST, _SPARE = 4.5, 10, 6  # letters for each digit or sign, and for the whole word
_MOST_ALONE = 2  # times the usual size, between two pauses, where nothing ties it to the text
_WIDE = 3  # letters that a Chinese or Japanese character is worth
_FOUND = 3.0  # the gain for a word that gets speech of its usual size
_MID_PHRASE = 5.0  # for speech that the text lacks, at each of its ends that has no pause
_RUN_ON = 2.0  # for no pause where the text has a stop
_APART = 1.0  # for other speech between a word and the rest of its sentence
_LARGEST_TABLE = 4_000_000  # words times edges


class UnspelledWord(NamedTuple):
    written: str  # cleaned
    stop_before: bool  # whether punctuation parts it from the word before
    stop_after: bool


def assign_speech(
    words: Sequence[UnspelledWord], sizes: np.ndarray, silences: np.ndarray
) -> list[slice | None]:
    """Returns, for each unspelled word, the heard words that it takes, in order.

    `sizes` has the letters of each heard word. An edge lies before each and after the last, and
    `silences` has the silence at each edge; 1 is a pause.
    """
    if len(words) > 1 and len(words) * len(silences) > _LARGEST_TABLE:
        half, middle = len(words) // 2, len(sizes) * (len(words) // 2) // len(words)
        later = assign_speech(words[half:], sizes[middle:], silences[middle:])
        return assign_speech(words[:half], sizes[:middle], silences[: middle + 1]) + [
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
    letters = letters_in("".join(filter(is_letter, written)))
    signs = sum(not is_letter(x) for x in written if x != " ")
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


def is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"


def letters_in(text: str) -> int:
    return sum(_WIDE if unicodedata.east_asian_width(x) == "W" else 1 for x in text if x != " ")
