"""Reads the names of splits: what a name says of its split's role, and options that list names."""

from __future__ import annotations

import re

from w2v_plugin.errors import InputError

ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "development"), "valid"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def role_of(split: str) -> str:
    """Returns `train`, `valid`, `test`, or "" for a split of another kind."""
    return ROLES.get(_parts(split)[0], "")


def subset_of(split: str) -> str:
    """Returns what follows the role: `clean` for `dev-clean`, `2` for `train2`."""
    return _parts(split)[1]


def _parts(split: str) -> list[str]:
    return re.split(r"[_-]|(?=\d)|$", split.lower(), maxsplit=1)


def split_names(key: str, value: str) -> list[str]:
    """The names between the commas. `key` is the option, for messages."""
    names = [name.strip() for name in value.split(",")]
    if not all(names):
        raise InputError(f"{key}={value} has an empty name. Put one comma between two splits.")
    for name in names:
        if names.count(name) > 1:
            way_out = " To train more on it, set task.mix_weights." * key.endswith("train_subset")
            raise InputError(f"{key}={value} names {name} twice. Name it once.{way_out}")
    return names
