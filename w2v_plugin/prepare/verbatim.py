"""A file's text exactly as it is stored, so that a copy can differ in a few places only."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.text.files import NAME_THE_ENCODING, decode

# Under these names, a codec keeps the byte order mark as the text's first character.
_MARKED = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")


class Splice(NamedTuple):
    """Puts `text` in the place of the characters from `start` to `stop`."""

    start: int
    stop: int
    text: str


class Verbatim:
    """Text with its own line ends, accents and byte order mark, and the encoding that it had."""

    def __init__(
        self, content: bytes, path: Path, encoding: str | None, way_out: str = NAME_THE_ENCODING
    ) -> None:
        decode(content, path, encoding, way_out=way_out)  # refuses what is not text
        marked = (name for name in _MARKED if content.startswith("\ufeff".encode(name)))
        name = codecs.lookup(next(marked, encoding or "utf-8")).name
        self.encoding = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le"}.get(name, name)
        self.text = content.decode(self.encoding)

    def spliced(self, splices: Iterable[Splice]) -> str:
        """Returns the text with the splices, in its own line ends. Ties keep their order."""
        newline = next(iter(re.findall(r"\r*\n|\r", self.text[:4096])), "\n")
        parts, place = [], 0
        for start, stop, text in sorted(splices, key=lambda splice: splice[:2]):
            parts += [self.text[place:start], text.replace("\n", newline)]
            place = stop
        return "".join([*parts, self.text[place:]])
