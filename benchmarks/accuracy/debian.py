"""Text and noise from Debian's packages, which are unpacked and not installed."""

from __future__ import annotations

import gzip
import re
from pathlib import Path

from examples.prompts import unpack

_FORTUNES = {"English": ("fortunes", ""), "Italian": ("fortunes-it", "it")}


def _package(out: Path, name: str, inside: str) -> Path:
    if not (root := out / "packages" / name).is_dir():
        unpack([name], root)
    return root / "usr/share" / inside


def music(out: Path) -> Path:
    """Five pieces of music on hold at 8 kHz, by Macroform, Manolo Camp and Reno Project."""
    return _package(out, "asterisk-moh-opsound-wav", "asterisk/moh")


def sayings(out: Path, language: str) -> list[str]:
    """Jokes and quotations: text of another domain than either corpus."""
    name, inside = _FORTUNES[language]
    files = sorted(_package(out, name, f"games/fortunes/{inside}").iterdir())
    texts = (x.read_text(encoding="utf-8") for x in files if x.is_file() and not x.suffix)
    return [" ".join(saying.split()) for text in texts for saying in text.split("\n%\n")]


def dictionaries(out: Path) -> list[str]:
    """The lines of GCIDE, WordNet and FOLDOC, without what is not ASCII."""
    lines = []
    for name in ("gcide", "wn", "foldoc"):
        data = gzip.decompress(_package(out, f"dict-{name}", f"dictd/{name}.dict.dz").read_bytes())
        lines += filter(str.strip, re.sub(rb"[^\n -~]", b" ", data).decode().split("\n"))
    return lines
