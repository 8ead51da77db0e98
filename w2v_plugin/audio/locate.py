"""Finds the file that a written path means."""

from __future__ import annotations

import os
import stat
import unicodedata
from collections.abc import Iterator

from w2v_plugin.audio.decoders import file_of
from w2v_plugin.audio.reading import AUDIO_SUFFIXES


def is_audio(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in AUDIO_SUFFIXES


def locate(root: str, written: str, guess: bool = False) -> tuple[str, os.stat_result | None]:
    """Where the file is, and its status; the path as written and None if there is none.

    Copying between systems changes how accents and separators are spelt, so the other spellings
    are tried too. With `guess`, so are `~`, a missing suffix and a suffix in another case.
    """
    for spelling in _spellings(written, guess):
        location = os.path.join(root, spelling)
        try:
            status = os.stat(file_of(location))
        except (OSError, ValueError):
            continue
        if not guess or stat.S_ISREG(status.st_mode):
            return location, status
    return os.path.join(root, written), None


def _spellings(written: str, guess: bool) -> Iterator[str]:
    yield written
    path = written.replace("\\", "/")
    path = os.path.expanduser(path) if guess else path
    for form in dict.fromkeys([path, *(unicodedata.normalize(f, path) for f in ("NFC", "NFD"))]):
        if form != written:
            yield form
        if guess and is_audio(form):
            stem, suffix = os.path.splitext(form)
            yield from (stem + suffix.lower(), stem + suffix.upper())
        elif guess:
            yield from (form + ending for ending in sorted(AUDIO_SUFFIXES, reverse=True))
