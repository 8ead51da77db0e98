"""Praat's TextGrid, in its long and its short text form.

praatio is not used: it reads a file that is cut short without a word, and names no line.
"""

from __future__ import annotations

import re
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.annotations.tiers import Cue, Tier

# Praat reads free-standing numbers, quoted texts and <flags>. All else is comment, which is
# the only difference between the two forms.
_TOKEN = re.compile(
    r'"(?P<text>[^"]*(?:""[^"]*)*)"(?=\s|$)|(?P<stray>")|![^\n]*|\[\s*\d*\s*\]|<(?P<flag>\w+)>'
    r"|(?<![^\s=])(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)(?!\S)"
)
_WAY_OUT = "Mend it, or save the file again from Praat as a text file."


def read_textgrid(text: str, path: Path) -> list[Tier]:
    values = _Values(text, path)
    if not values.take("text").startswith("ooTextFile") or values.take("text") != "TextGrid":
        raise values.error("this is not a TextGrid")
    values.number(), values.number()
    if values.take("flag") != "exists":
        return []
    tiers = []
    for _ in range(values.count()):
        kind, tier = values.take("text"), Tier(values.take("text"))
        if kind not in ("IntervalTier", "TextTier"):
            raise values.error(f"expected a tier, and found {kind[:40]!r}")
        values.number(), values.number()
        for _ in range(values.count()):
            if kind == "TextTier":  # points, which have no length
                values.number(), values.take("text")
                continue
            start, end, words = values.number(), values.number(), values.take("text")
            if words.strip():  # the others are the pauses
                tier.cues.append(Cue(start, end, words.replace('""', '"'), values.line))
        if kind == "IntervalTier":
            tiers.append(tier)
    values.take(None)
    return tiers


class _Values:
    def __init__(self, text: str, path: Path) -> None:
        self._text, self._path = text, path
        self._tokens = (token for token in _TOKEN.finditer(text) if token.lastgroup)
        self._position = 0
        self.line = 1

    def take(self, kind: str | None) -> str:
        """The next value, which must be of this kind. None stands for the end of the file."""
        token = next(self._tokens, None)
        position = token.start() if token else len(self._text.rstrip())
        self.line += self._text.count("\n", self._position, position)
        self._position = position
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

    def number(self) -> float:
        return float(self.take("number"))

    def count(self) -> int:
        if not (number := self.number()).is_integer() or number < 0:
            raise self.error(f"expected a count, and found {number:g}")
        return int(number)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self._path}:{self.line}: {cause}. {_WAY_OUT}")
