"""The error that users see without a traceback, and wording that several of them share."""

from pathlib import Path


class InputError(ValueError):
    """Bad data, settings or files. The message names the place, the cause and the way out."""


def refuse_existing(out: Path) -> None:
    if out.exists():
        raise InputError(f"{out} exists and is never overwritten. Remove it or choose another.")


def how_to_install(extra: str) -> str:
    return f"Install the `{extra}` extra: in a clone, run uv pip install '.[{extra}]'"
