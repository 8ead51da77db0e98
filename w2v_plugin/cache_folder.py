"""Where things that are only a short cut are kept between runs."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """Under `$XDG_CACHE_HOME`, or else the system's place for a user's caches."""
    earlier = Path(os.path.expanduser("~/.cache/w2v_plugin"))  # release 0.1's, on macOS too
    if not os.path.isabs(os.environ.get("XDG_CACHE_HOME", "")) and os.path.isdir(earlier):
        return earlier / name
    try:
        return platformdirs.user_cache_path("w2v_plugin", appauthor=False) / name
    except RuntimeError:  # a container's user may have no home. Callers cope with this place.
        return Path(os.devnull, name)
