"""Finds the recordings in a folder."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from w2v_plugin.audio.reading import AUDIO_SUFFIXES
from w2v_plugin.errors import InputError


def find_recordings(folder: Path) -> list[Path]:
    """The audio files at any depth, in order of name, without hidden files and folders."""
    try:
        found = list(_walk(folder, frozenset()))
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be listed ({error.strerror}).") from None
    if not found:
        raise InputError(
            f"{folder} holds no file that ends in {' '.join(sorted(AUDIO_SUFFIXES))}. "
            "Name the files themselves if they end otherwise."
        )
    return found


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    place = folder.resolve()
    if place in above:  # a link back up the tree
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _walk(path, above | {place})
        elif path.suffix.lower() in AUDIO_SUFFIXES:
            yield path
