"""Reads Praat's TextGrid, in its long or its short text form, and keeps where each value stands.

praatio names no line in an error, and reads a file that is cut short without a word.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.cues import Cue, Tier
from w2v_plugin.text.files import tidy

# Praat reads free-standing numbers, quoted texts and <flags>. All else is comment, which is
# the only difference between the two forms.
_TOKEN = re.compile(
    r'"(?P<text>[^"]*(?:""[^"]*)*)"(?=\s|$)|(?P<stray>")|![^\n]*|\[\s*\d*\s*\]|<(?P<flag>\w+)>'
    r"|(?<![^\s=])(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)(?!\S)"
)
_MEND = "Mend it, or save the file again from Praat as a text file."

Place = tuple[int, int]  # of a value's first character in the file's text, and after its last


class TierPlaces(NamedTuple):
    """Where an interval tier stands in the text, and the times that it spans."""

    start: float
    end: float
    size: Place
    labels: list[Place]


class TextGridFile:
    """A TextGrid's interval tiers. Tiers of points are kept apart from them."""

    def __init__(self, text: str, path: Path) -> None:
        values = _TextGridTokens(text, path)
        if not values.take("text").startswith("ooTextFile") or values.take("text") != "TextGrid":
            raise values.error("this is not a TextGrid")
        self.start, self.end = values.number(), values.number()
        self.is_long = "xmax" in text[: values.place[0]]
        self.has_tiers = values.take("flag") == "exists"
        self.size = values.count() if self.has_tiers else 0
        self.size_place = values.place  # that of the flag, if there are no tiers
        self.places: dict[Tier, TierPlaces] = {}
        self.point_tiers: list[Tier] = []
        for _ in range(self.size):
            self._read_tier(values)
        if self.has_tiers:
            values.take(None)
        self.tiers = list(self.places)

    def _read_tier(self, values: _TextGridTokens) -> None:
        kind, tier = values.take("text"), Tier(values.label())
        if kind not in ("IntervalTier", "TextTier"):
            raise values.error(f"expected a tier, and found {kind[:40]!r}")
        start, end, count = values.number(), values.number(), values.count()
        if kind == "TextTier":
            for _ in range(count):
                time = values.number()
                tier.cues.append(Cue(time, time, values.label(), values.line))
            self.point_tiers.append(tier)
            return
        places = self.places[tier] = TierPlaces(start, end, values.place, [])
        for number in range(count):
            cue = Cue(values.number(), values.number(), values.label(), values.line)
            cue.key = str(number)
            (tier.cues if cue.text.strip() else tier.gaps).append(cue)
            places.labels.append(values.place)


def refuse_binary(content: bytes, path: Path) -> None:
    if content.startswith(b"ooBinaryFile"):
        raise InputError(f"{path}:1: this TextGrid is binary. In Praat, save it as a text file.")


class _TextGridTokens:
    def __init__(self, text: str, path: Path) -> None:
        # Every line end becomes \n, and every character keeps its place.
        self._text = re.sub(r"\r(?=\r*\n)", " ", text).replace("\r", "\n").rstrip("\x1a")
        self._path = path
        self._tokens = (token for token in _TOKEN.finditer(self._text) if token.lastgroup)
        self.place: Place = 0, 0
        self.line = 1

    def take(self, kind: str | None) -> str:
        """Returns the next value, which must be of this kind. None stands for the file's end."""
        token = next(self._tokens, None)
        position = token.start() if token else len(self._text.rstrip())
        self.line += self._text.count("\n", self.place[0], position)
        self.place = position, token.end() if token else position
        if token is None:
            if kind is not None:
                raise self.error("the file ends here, before its last interval")
            return ""
        if token.lastgroup == "stray":
            raise self.error("a quotation mark is not closed, or not doubled inside a text")
        if kind is None:
            raise self.error("the file goes on after the intervals that it announces")
        if token.lastgroup != kind:
            raise self.error(f"expected a {kind}, and found {token[0][:40]}")
        return token[kind]

    def label(self) -> str:
        return tidy(self.take("text").replace('""', '"'))

    def number(self) -> float:
        return float(self.take("number"))

    def count(self) -> int:
        if not (number := self.number()).is_integer() or number < 0:
            raise self.error(f"expected a count, and found {number:g}")
        return int(number)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self._path}:{self.line}: {cause}. {_MEND}")
