"""A device has the name that the recipes use and the one that torch uses. Both work everywhere."""

from __future__ import annotations

DEVICES = {"cpu": "cpu", "gpu": "cuda", "tpu": "xla"}
DEVICE_NAMES = (*dict.fromkeys([*DEVICES, *DEVICES.values()]), "mps")


def torch_name(name: str) -> str:
    """Also takes a number, as in `gpu:1`."""
    kind, colon, number = name.partition(":")
    return DEVICES.get(kind, kind) + colon + number


def recipe_name(name: str) -> str:
    """Apple's GPU, `mps`, is a Mac's `gpu`."""
    name = "cuda" if name == "mps" else name
    return next((ours for ours, theirs in DEVICES.items() if theirs == name), name)
