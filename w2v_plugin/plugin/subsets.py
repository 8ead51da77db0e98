"""The options that choose a run's splits and their mix."""

from __future__ import annotations

import math
from typing import Any

from w2v_plugin.corpus.report import counted
from w2v_plugin.corpus.selection import Mix
from w2v_plugin.corpus.split import split_names
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.options import items_of


def train_splits(cfg: Any) -> list[str]:
    return split_names("dataset.train_subset", cfg.dataset.train_subset or "")


def valid_splits(cfg: Any) -> list[str]:
    return split_names("dataset.valid_subset", cfg.dataset.valid_subset or "")


def mix_of(cfg: Any) -> Mix:
    names, weights, temperature = train_splits(cfg), cfg.task.mix_weights, cfg.task.mix_temperature
    if weights is None and temperature is None:
        return Mix()
    if weights is not None and temperature is not None:
        raise InputError("Set task.mix_weights or task.mix_temperature, but not both.")
    if len(names) == 1:
        raise InputError(
            f"task.mix_{'temperature' if weights is None else 'weights'} mixes several splits, "
            f"but dataset.train_subset names only {names[0]}. Name more, with commas, or leave "
            "the option out."
        )
    if weights is not None:
        return Mix(weights=_weights(weights, names))
    if not temperature > 0:  # NaN too
        raise InputError(
            f"task.mix_temperature={temperature:g} must be above 0. At 1 the splits share an epoch "
            "by their hours, and a higher one brings their shares closer together."
        )
    return Mix(temperature=temperature)


def _weights(given: Any, names: list[str]) -> list[float]:
    words = items_of(given)
    setting = f"task.mix_weights={','.join(words)}"
    try:
        weights = [float(word) for word in words]
    except ValueError:
        example = ",".join(["3", *["1"] * (len(names) - 1)])
        raise InputError(
            f"{setting} must be numbers, in the order of dataset.train_subset, such as {example}."
        ) from None
    if len(weights) != len(names):
        raise InputError(
            f"{setting} has {counted(len(weights), 'weight')}, but dataset.train_subset names "
            f"{len(names)} splits: {', '.join(names)}. Give one for each, in that order."
        )
    for name, weight in zip(names, weights, strict=True):
        if not 0 < weight < math.inf:
            raise InputError(
                f"{setting} gives {name} the weight {weight:g}, which must be finite and above 0. "
                "To leave a split out, take it out of dataset.train_subset."
            )
    return weights
