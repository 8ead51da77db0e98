"""Puts texts into the letter case and punctuation of a split's references.

A model of word pieces has its own case, and may write punctuation. Neither is an error unless the
references use it. They go through the same change, so a stray capital or mark there costs nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from unicodedata import normalize

import regex

from w2v_plugin.prepare.cleaning import has_turkish_i
from w2v_plugin.text.vocabulary import TAG_IN_TEXT, UNKNOWN, UNSPACED_SCRIPT

_MARK = regex.compile(r"\p{P}")
_APOSTROPHES = "'’"
_STRAY = 0.02  # the share of the references that a stray mark or capital is in
_FEWEST_REFERENCES = 4  # among which a single one is a stray too


class TextStyle:
    """Takes from a text, when called, the case and the marks that hardly any reference has."""

    def __init__(self, references: Iterable[str]) -> None:
        texts = [normalize("NFC", text) for text in references]
        tags = [UNKNOWN, *(tag for text in texts for tag in TAG_IN_TEXT.findall(text))]
        self._tags = {tag.lower(): tag for tag in tags}
        self._known_tag = regex.compile(r"(\L<tags>)", regex.IGNORECASE, tags={*tags})
        texts = [TAG_IN_TEXT.sub("", text) for text in texts]
        stray = max(_STRAY * len(texts), len(texts) >= _FEWEST_REFERENCES)

        holders = Counter(x for text in texts for x in set(text))
        self._marks = {x for x, count in holders.items() if count > stray and _MARK.match(x)}
        self._apostrophe = next((x for x in _APOSTROPHES if x in self._marks), "")

        counts = Counter("".join(texts))
        capitals = sum(n for x, n in counts.items() if x != x.lower())
        self._is_upper = capitals > 2 * sum(n for x, n in counts.items() if x != x.upper())
        self._folds = self._is_upper or sum(text != text.lower() for text in texts) <= stray
        self._turkish_i = has_turkish_i(texts)
        # Each letter takes its commoner form, as a text in capitals may have left ß or ö small.
        self._forms = {self._lower(x): x for x, _ in reversed(counts.most_common())}

    def __call__(self, text: str) -> str:
        parts = self._known_tag.split(normalize("NFC", text))
        parts[::2] = (self._without_marks(self._recased(part)) for part in parts[::2])
        parts[1::2] = (self._tags.get(tag.lower(), tag) for tag in parts[1::2])
        return " ".join("".join(parts).split())

    def describe(self) -> str:
        """Returns a sentence on what is not scored."""
        but = f" other than {' '.join(sorted(self._marks))}" if self._marks else ""
        case = "letter case, and " * self._folds
        return f"Scoring ignores {case}punctuation{but}, which the references hardly use."

    def _lower(self, text: str) -> str:
        return (text.replace("I", "ı") if self._turkish_i else text).replace("İ", "i").lower()

    def _recased(self, text: str) -> str:
        def form(letter: str) -> str:
            other = letter.upper() if self._is_upper else letter
            return self._forms.get(letter, other)

        return "".join(map(form, self._lower(text))) if self._folds else text

    def _without_marks(self, text: str) -> str:
        """Parts words at a mark, as `w2v prepare` does, but not at an apostrophe."""

        def stand_in(found: regex.Match[str]) -> str:
            if (mark := found[0]) in self._marks:
                return mark
            is_unspaced = UNSPACED_SCRIPT.match(text, found.end())
            return self._apostrophe if mark in _APOSTROPHES else "" if is_unspaced else " "

        return _MARK.sub(stand_in, text)
