"""`w2v doctor`: whether this machine trains correctly (`checks`), and how fast (`speed`).

Both need nothing from outside, and yield their `Finding`s as they make them.
"""

from __future__ import annotations

import importlib.metadata
import platform
import re
from collections.abc import Iterator
from typing import NamedTuple

from w2v_plugin import __version__

_PACKAGES = "torch triton torch-xla libtpu fairseq hydra-core numpy soundfile av"


class Finding(NamedTuple):
    """One line of the doctor's report."""

    topic: str
    text: str
    passed: bool = True


def describe_machine() -> Iterator[Finding]:
    """Yields the system and the versions of the libraries, for a bug report."""
    yield Finding("system", f"{platform.platform()}, Python {platform.python_version()}")
    yield Finding("versions", ", ".join([f"w2v_plugin {__version__}", *_versions()]))


def _versions() -> Iterator[str]:
    for name in _PACKAGES.split():
        try:
            yield f"{name} {importlib.metadata.version(name)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"no {name}"


def fallbacks(log: str) -> Iterator[Finding]:
    """Yields a fault for each tuned kernel that a run's log says it had to do without."""
    lines = re.findall(r"\[WARNING\] - (.*)\. Going on ", log)
    return (Finding("kernels", line, passed=False) for line in dict.fromkeys(lines))
