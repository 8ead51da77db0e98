"""A device has the name that the recipes use and the one that torch uses. Both work everywhere."""

from __future__ import annotations

DEVICES = {"cpu": "cpu", "gpu": "cuda", "tpu": "xla"}
DEVICE_NAMES = tuple(dict.fromkeys([*DEVICES, *DEVICES.values()]))


def torch_name(name: str) -> str:
    """Also takes a number, as in `gpu:1`."""
    kind, colon, number = name.partition(":")
    return DEVICES.get(kind, kind) + colon + number


def recipe_name(name: str) -> str:
    return next((ours for ours, theirs in DEVICES.items() if theirs == name), name)
