"""Writes text in an alphabet's own characters, wherever Unicode has several ways to write it.

NFC alone will not do. It takes apart letters that alphabets have whole, such as the Bengali U+09DF,
and it joins the accents and the Korean jamo that others have apart.
"""

from __future__ import annotations

from collections.abc import Iterable
from unicodedata import normalize

import regex

_LONGEST = 4  # characters that one can decompose into
_CLUSTER = regex.compile(r"\X")


class Speller:
    """Texts that Unicode calls equivalent get the same spelling."""

    def __init__(self, symbols: Iterable[str]) -> None:
        self._letters = {normalize("NFD", c): c for symbol in symbols for c in symbol}

    def __call__(self, text: str) -> str:
        if text.isascii():
            return text
        return "".join(map(self._spell_cluster, _CLUSTER.findall(normalize("NFC", text))))

    def _spell_cluster(self, cluster: str) -> str:
        """A letter with its marks, in the fewest of the alphabet's characters, or else composed."""
        rest, spelt = normalize("NFD", cluster), ""
        while rest:
            size = next((n for n in range(_LONGEST, 0, -1) if rest[:n] in self._letters), 0)
            if not size:
                return cluster
            spelt, rest = spelt + self._letters[rest[:size]], rest[size:]
        return spelt
