"""Progress bars, and messages beside them. This is the only module that uses tqdm.

A `ProgressBar` shows on a terminal and is erased when it closes. `counting` and `audio_progress`
make the two usual kinds.
"""

from __future__ import annotations

import contextlib
import logging
import shutil
import sys
from typing import Any, TextIO

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from w2v_plugin.errors import printable, printable_lines


class ProgressBar(tqdm):
    """A tqdm bar, by default on standard error if that is a terminal. `options` are tqdm's."""

    def __init__(self, title: str, total: float | None = None, **options: Any) -> None:
        options = {"disable": None, "leave": False, **options}
        super().__init__(desc=printable(title), total=total, **options)


def counting(title: str, total: int, unit: str, *, logged: bool = False) -> ProgressBar:
    """Returns a bar that counts items, and appears only if the work takes some seconds.

    A `logged` bar appears at once, stays when it is done, and is also written to a file or pipe.
    """
    if not logged:
        return ProgressBar(title, total, unit=unit, delay=2)
    interval = 0.2 if sys.stderr.isatty() else 10  # in a log file, each refresh is more text
    return ProgressBar(title, total, unit=unit, mininterval=interval, disable=False, leave=True)


def audio_progress(title: str, seconds: float | None = None) -> ProgressBar:
    """Returns a bar that counts seconds of audio, out of `seconds` if they are known."""
    if not seconds:
        return ProgressBar(title, bar_format="{desc}: {n:.0f} s of audio in {elapsed}{postfix}")
    layout = "{desc}: {percentage:3.0f}% |{bar}| {elapsed}, {remaining} to go"
    # Rounding in the sum must not carry the count past the total, which tqdm would then drop.
    return ProgressBar(title, seconds + 1e-3, bar_format=layout)


def print_above_bars(text: str, file: TextIO) -> None:
    """Prints a line without breaking the bars that are showing."""
    tqdm.write(text, file=file)
    file.flush()


class _PrintableFormatter(logging.Formatter):
    """Keeps a file's name or text in a message from steering the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))


def log_to_terminal() -> None:
    """Makes a program print the package's messages on standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("w2v_plugin").setLevel(logging.INFO)


def logging_above_bars() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which log messages do not break the bars that are showing."""
    return logging_redirect_tqdm()


def terminal_columns() -> int:
    """Returns a width to give a bar as `ncols`.

    By itself tqdm draws nothing on a terminal that states no size, as those of many containers do.
    """
    return (shutil.get_terminal_size().columns or 80) - 1
