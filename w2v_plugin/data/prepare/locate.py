"""Finds the file that a path in a source means."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from w2v_plugin.data.audio import AUDIO_SUFFIXES

_AUDIO_FOLDERS = ("clips", "wavs", "wav", "audio")
_PATHS_TRIED = 50


def is_audio(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in AUDIO_SUFFIXES


def choose_root(listing: Path, paths: Sequence[str], chosen: Path | None) -> str:
    """The folder that the relative paths in the file `listing` start from.

    One folder serves the whole file, so that a missing clip is never replaced by its namesake
    from somewhere else.
    """
    if chosen is not None:
        return os.path.abspath(chosen)
    home = Path(os.path.abspath(listing)).parent
    # Kaldi's paths start from the recipe's folder, two above wav.scp; NeMo's from the current one.
    roots = [home, *(home / name for name in _AUDIO_FOLDERS), *home.parents[:2], Path.cwd()]
    relative = [path for path in paths if path and not os.path.isabs(path)]
    sample = relative[:: len(relative) // _PATHS_TRIED + 1]
    return max(
        (str(root) for root in roots if root.is_dir()),
        key=lambda root: sum(os.path.isfile(locate(root, path)) for path in sample),
    )


def locate(root: str, written: str) -> str:
    """The absolute path of the audio; as written if no spelling of it exists."""
    for spelling in _spellings(written):
        path = os.path.join(root, spelling)
        if os.path.isfile(path):
            return os.path.abspath(path)
    return os.path.abspath(os.path.join(root, written))


def _spellings(written: str) -> Iterator[str]:
    yield written
    path = os.path.expanduser(written.replace("\\", "/"))
    # macOS stores accents in file names decomposed, and tables are read composed.
    for form in (path, unicodedata.normalize("NFD", path)):
        yield form
        stem, suffix = os.path.splitext(form)
        if is_audio(form):  # Windows does not mind the case
            yield from (stem + suffix.lower(), stem + suffix.upper())
        else:
            yield from (form + ending for ending in sorted(AUDIO_SUFFIXES, reverse=True))
