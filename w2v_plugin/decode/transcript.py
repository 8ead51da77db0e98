"""What recognition returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple


class Span(NamedTuple):
    """A word as a search finds it, in frames; `stop` is one past its last frame."""

    text: str
    start: int
    stop: int
    confidence: float
    parts: tuple[Span, ...] = ()  # its symbols

    def shifted(self, frames: int) -> Span:
        parts = tuple(part.shifted(frames) for part in self.parts)
        return Span(self.text, self.start + frames, self.stop + frames, self.confidence, parts)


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

    def spaced(self) -> Iterator[tuple[str, Word]]:
        """Each word, after what parts it from the one before in the text: a space or nothing."""
        place = 0
        for word in self.words:
            found = self.text.find(word.text, place)
            yield " " * (found != place), word
            place = max(place, found + len(word.text))


@dataclass(frozen=True)
class AlignedWord(Word):
    """A word as it was typed. One that was not spoken has no length, and a confidence of 0."""

    spoken: bool


@dataclass(frozen=True)
class Alignment(Transcript):
    """A known text, with the start and end of each stretch of speech that it lacks."""

    words: tuple[AlignedWord, ...]
    extra: tuple[tuple[float, float], ...]
