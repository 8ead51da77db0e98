"""Reads an option that names several splits."""

from __future__ import annotations

from w2v_plugin.errors import InputError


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
