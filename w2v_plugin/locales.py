"""Lets a command work in a locale that cannot spell the user's text or file names."""

from __future__ import annotations

import io
import os
import sys


def use_utf8(command: str) -> None:
    """Call first: in an ASCII locale this starts `command` again, in Python's UTF-8 mode.

    The encoding of file names is fixed as Python starts. A program that merely calls the command's
    function is not started again.
    """
    is_program = os.path.basename(sys.argv[0]) == command
    if is_program and sys.getfilesystemencoding() == "ascii":
        os.environ["PYTHONUTF8"] = "1"  # for the ranks too
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.argv])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding != "utf-8":
            stream.reconfigure(errors="backslashreplace")
