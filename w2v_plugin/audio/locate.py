"""Finds the file that a written path means."""

from __future__ import annotations

import os
import stat
import unicodedata
from collections.abc import Iterator

from w2v_plugin.audio.decoders import file_of
from w2v_plugin.audio.reading import AUDIO_SUFFIXES

# Each one tried costs a call to the file system, so the usual ones come first.
_ENDINGS = tuple(dict.fromkeys([".wav", ".opus", ".ogg", ".mp3", ".m4a", ".flac", *AUDIO_SUFFIXES]))
_KNOWN = frozenset(AUDIO_SUFFIXES)


def is_audio(name: str) -> bool:
    dot = name.rfind(".")
    return dot > 0 and name[dot:].lower() in _KNOWN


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
            yield from (form + ending for ending in _ENDINGS)
