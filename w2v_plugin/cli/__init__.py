"""The `w2v` command: arguments and printing. `main` lists the sub-commands.

This module holds the options that several of them share.
"""

from __future__ import annotations

import argparse
from typing import Any


def add_encoding(
    parser: argparse._ActionsContainer, files: str = "text files", **settings: Any
) -> None:
    """Adds --encoding, for `text.files.read_text`. `files` says in the help what it is for."""
    text = f"of {files} without a byte order mark, such as cp1251 (default: UTF-8)"
    parser.add_argument("--encoding", type=_encoding, metavar="NAME", help=text, **settings)


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{name!r} is not a text encoding. Use a name such as cp1252, cp1251 or gbk."
        ) from None
    return name


def add_blank_argument(parser: argparse.ArgumentParser) -> None:
    text = "a transformers model's blank, or its number (default: found from the model's output)"
    parser.add_argument("--blank", metavar="TOKEN", help=text)


def recording_choice(word: str) -> tuple[str, str]:
    """Reads a --recording."""
    name, _, file = word.rpartition("=")
    if not (name and file):
        raise argparse.ArgumentTypeError("write TIER=FILE, such as ana=mic1.wav")
    return name, file


def channel_choice(word: str) -> tuple[str, int | None]:
    """Reads a --channel. None stands for the mix."""
    name, _, side = word.rpartition("=")
    sides = {"left": 0, "right": 1, "all": None} | {str(n + 1): n for n in range(256)}
    if not name or side.lower() not in sides:
        raise argparse.ArgumentTypeError(
            "write NAME=SIDE, such as ana=left, with left, right, a number from 1, or all"
        )
    return name, sides[side.lower()]
