"""What recognition returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple


class Span(NamedTuple):
    """A word as a search finds it, in frames; `stop` is one past its last frame."""

    text: str
    start: int
    stop: int
    confidence: float
    parts: tuple[Span, ...] = ()  # its symbols


@dataclass(frozen=True)
class Word:
    """Times are in seconds. The confidence is the probability of the word's least sure symbol."""

    text: str
    start: float
    end: float
    confidence: float


@dataclass(frozen=True)
class Transcript:
    """The text of one recording, its words with their times, and its length in seconds."""

    text: str
    words: tuple[Word, ...]
    duration: float
    # By a word's place, its timed symbols. A script without spaces needs them for subtitles.
    # It is no field, so that `asdict` and `astuple` give the three above.
    _parts: ClassVar[Mapping[int, tuple[Word, ...]]] = {}

    def __str__(self) -> str:
        return self.text
