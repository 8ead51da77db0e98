"""Word and character error rates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from rapidfuzz.distance import Levenshtein

_RESAMPLES = 1000
# By the character error rate, in per cent, that each band stays under.
_BANDS = {
    5: "is good, and fit to read or to use as subtitles after a light check",
    15: "is fair, and fit for searching or as a draft to correct",
    30: "is poor, and fit only for getting the gist",
    60: "is bad, and correcting it takes longer than typing anew",
}


@dataclass(frozen=True)
class Errors:
    """The fewest edits that turn a reference of `length` words or characters into a hypothesis."""

    length: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0

    @property
    def count(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def percent(self) -> float:
        """Against an empty reference, each insertion counts as 100%, as in jiwer."""
        return 100 * self.count / max(self.length, 1)

    def __add__(self, other: Errors) -> Errors:
        return Errors(
            self.length + other.length,
            self.substitutions + other.substitutions,
            self.deletions + other.deletions,
            self.insertions + other.insertions,
        )


def word_errors(reference: str, hypothesis: str) -> Errors:
    return edit_errors(reference.split(), hypothesis.split())


def character_errors(reference: str, hypothesis: str) -> Errors:
    """The single space between two words counts as a character."""
    return edit_errors(" ".join(reference.split()), " ".join(hypothesis.split()))


def total(errors: Iterable[Errors]) -> Errors:
    return sum(errors, Errors())


def describe_error_rate(cer: float) -> str:
    """Returns a sentence on what transcripts with this CER, in per cent, are fit for."""
    for low, high in pairwise([0, *_BANDS]):
        if cer < high:
            band = f"of {low}% to {high}%" if low else f"under {high}%"
            return f"As a rule of thumb, text with a CER {band} {_BANDS[high]}."
    return f"As a rule of thumb, text with a CER of {max(_BANDS)}% or more is of no use."


def edit_errors(reference: Sequence[Hashable], hypothesis: Sequence[Hashable]) -> Errors:
    edits = Counter(edit.tag for edit in Levenshtein.editops(reference, hypothesis))
    return Errors(len(reference), edits["replace"], edits["delete"], edits["insert"])


def interval(clips: Sequence[Errors], baseline: Sequence[Errors] = ()) -> tuple[float, float]:
    """The 95% bootstrap interval of the error rate, in per cent (Bisani and Ney, 2004).

    With the same clips' errors in a baseline, it is that of the change from there, in points.
    Whole clips are drawn with replacement, since the errors within one are not independent.
    """
    lengths, counts = np.array([(clip.length, clip.count) for clip in clips]).T
    if baseline:
        counts = counts - [clip.count for clip in baseline]
    draw = np.random.default_rng(0)
    samples = (draw.integers(len(clips), size=len(clips)) for _ in range(_RESAMPLES))
    rates = [100 * counts[chosen].sum() / max(lengths[chosen].sum(), 1) for chosen in samples]
    low, high = np.percentile(rates, [2.5, 97.5]).tolist()
    return low, high
