"""A paired test of two models' errors on the same clips.

If the models were equally good, each clip's difference in errors would be as likely to have the
other sign. The p-value is the share of all ways to set those signs whose sum lies at least as far
from zero as the real one: Fisher's randomisation test, two-sided.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from w2v_plugin.decode.scoring import Errors, interval, total

_LEVEL = 0.05
_SMALLEST_SHOWN = 0.0001


class RateDifference(NamedTuple):
    """Two models' rates in per cent, and how far to trust the first minus the second."""

    name: str
    rate: float
    other_rate: float
    low: float  # of the difference's 95% interval, in points
    high: float
    p_value: float

    @property
    def points(self) -> float:
        return self.rate - self.other_rate

    @property
    def is_clear(self) -> bool:
        """Whether the test and the interval both tell the difference from chance."""
        return self.p_value < _LEVEL and not self.low <= 0 <= self.high

    @property
    def p_text(self) -> str:
        if self.p_value < _SMALLEST_SHOWN:
            return f"p < {_SMALLEST_SHOWN}"
        return f"p = {self.p_value:.4f}"


def compare_rate(name: str, clips: Sequence[Errors], others: Sequence[Errors]) -> RateDifference:
    """Compares two models' errors, which are given clip by clip in the same order."""
    differences = [ours.count - theirs.count for ours, theirs in zip(clips, others, strict=True)]
    rates = total(clips).percent, total(others).percent
    return RateDifference(name, *rates, *interval(clips, others), sign_flip_p_value(differences))


def sign_flip_p_value(differences: Sequence[int]) -> float:
    """Returns the test's exact p-value, for any number of clips.

    The differences that get a plus sign sum to a whole number T. Its distribution is the
    convolution of each difference's two outcomes, which is a product of Fourier transforms.
    """
    sizes, counts = np.unique(np.abs(differences), return_counts=True)
    most = int(sizes @ counts)
    angles = 2 * np.pi * np.fft.rfftfreq(most + 1)
    transform = np.exp(-0.5j * most * angles)
    for size, count in zip(sizes, counts, strict=True):
        transform *= np.cos(0.5 * size * angles) ** count
    chances = np.fft.irfft(transform, most + 1)
    sums = 2 * np.arange(most + 1) - most
    return float(np.clip(chances[np.abs(sums) >= abs(sum(differences))].sum(), 0, 1))


def describe_winner(differences: Sequence[RateDifference], model: str, other: str) -> str:
    """Returns the verdict of a comparison, in a sentence or two."""
    sentences = []
    for name, sign in ((model, -1), (other, 1)):
        if won := [x.name for x in differences if x.is_clear and sign * x.points > 0]:
            sentences.append(f"{name} is clearly better by {' and '.join(won)}.")
    if not sentences:
        return "Neither model is clearly better: on these clips the difference could be chance."
    unclear = (
        f"The difference in {x.name} could be chance." for x in differences if not x.is_clear
    )
    return " ".join([*sentences, *unclear])
