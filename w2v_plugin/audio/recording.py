"""What every decoder gives, or raises."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from w2v_plugin.errors import MIN_SAMPLE_RATE, InputError

BLOCK_VALUES = 1 << 19
NO_SAMPLES = "is empty: it has a header but no samples. Export it again."


class AudioError(InputError):
    """Keeps the cause apart, so that a manifest can put its own line in front."""

    def __init__(self, location: str, cause: str) -> None:
        super().__init__(location, cause)
        self.location, self.cause = location, cause

    def __str__(self) -> str:
        return f"{self.location}: {self.cause}"


class Recording(NamedTuple):
    rate: int
    channels: int
    samples: int | None  # None where only decoding tells
    blocks: Iterator[np.ndarray]  # float32 of shape (samples, channels), none of them empty
    warnings: Sequence[str] = ()  # complete once the last block has been read


def truncated(location: str, evidence: str) -> AudioError:
    return AudioError(location, f"is truncated: {evidence}. Copy it again.")


def check_rate(location: str, rate: int) -> None:
    if rate < MIN_SAMPLE_RATE:
        raise AudioError(
            location,
            f"has a sample rate of {rate} Hz, under the limit of {MIN_SAMPLE_RATE} Hz. "
            "Export it again.",
        )
