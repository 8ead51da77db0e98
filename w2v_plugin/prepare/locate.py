"""Finds the folder that a source's paths start from."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from w2v_plugin.audio.locate import locate

_AUDIO_FOLDERS = ("clips", "wavs", "wav", "audio")
_PATHS_TRIED = 50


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
        key=lambda root: sum(os.path.isfile(find_audio(root, path)) for path in sample),
    )


def find_audio(root: str, written: str) -> str:
    """The absolute path of the audio; as written if no spelling of it exists."""
    return os.path.abspath(locate(root, written, guess=True)[0])
