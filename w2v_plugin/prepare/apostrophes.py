"""Tells single quotation marks from the apostrophes of words that have lost a letter."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import regex

_LETTER = r"[\p{L}\p{M}]"
_MARK = "['’‘`´＇]"
# Common in Italian, English, Dutch, Afrikaans and German. A corpus shows its others itself.
_STARTS = "sto sta sti ste na nu tis twas Tis Twas em cause cos til bout n s t k ne nen"
_ENDS = "po be mo fa va di da sta de ca ol nothin somethin goin doin comin talkin lookin gettin"
_PAIR = regex.compile(rf"(?<!{_LETTER}){_MARK}{_LETTER}.*?{_MARK}(?!{_LETTER})")
_EDGE = regex.compile(
    rf"(?<!{_LETTER}){_MARK}(?P<start>\p{{Ll}}{_LETTER}*)|(?<=(?P<end>{_LETTER}+)){_MARK}(?!{_LETTER})"
)
_OPEN = regex.compile(rf"{_MARK}(?:(?<!{_LETTER}.)|(?!{_LETTER}))")


def quotation_pattern(texts: Iterable[str]) -> regex.Pattern[str]:
    """Matches `'words'`, unless a mark belongs to a word that mostly has one without a partner."""
    alone: Counter[tuple[str | None, str | None]] = Counter()
    for text in filter(_OPEN.search, texts):
        pairs = [pair.span() for pair in _PAIR.finditer(text)]
        for edge in _EDGE.finditer(text):
            is_paired = any(start <= edge.start() < end for start, end in pairs)
            alone[edge["start"], edge["end"]] += -1 if is_paired else 1
    elided = [words for words, lead in alone.items() if lead > 1]
    return regex.compile(
        # A letter between two marks is quoted, except in rock 'n' roll.
        rf"(?<!{_LETTER})'(?!n'|\L<starts>(?!{_LETTER}|'))"
        rf"({_LETTER}.*?)(?<!(?<!{_LETTER}|')\L<ends>)'(?!{_LETTER})",
        starts=[*_STARTS.split(), *(start for start, _ in elided if start)],
        ends=[*_ENDS.split(), *(end for _, end in elided if end)],
    )
