"""Chooses the recipe and settings for a corpus, a model and this machine; `finetune` runs them."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from w2v_plugin.corpus.split import split_names
from w2v_plugin.errors import InputError
from w2v_plugin.host import DEVICE_NAMES, recipe_name
from w2v_plugin.run.command import TrainCommand, parse_overrides, setting

if TYPE_CHECKING:
    from w2v_plugin.encoders.architecture import BaseArchitecture

_HOURS = {"10m": 1 / 6, "1h": 1, "10h": 10, "100h": 100, "960h": 960}
_VALIDATION_SPLITS = ("valid", "dev", "validation", "val", "dev_other", "dev_clean")
_VALIDATION_OPTIONS = {"dataset.valid_subset", "dataset.disable_validation"}
_BASE_WIDTH = 768
_OWN_OPTIONS = {"task.data": "DATA", "model.w2v_path": "--model"}


def finetune(
    data: str | os.PathLike,
    model: str | os.PathLike,
    *,
    out: str | os.PathLike | None = None,
    recipe: str | None = None,
    device: str = "auto",
    overrides: Mapping[str, object] | Sequence[str] = (),
) -> Path | None:
    """Trains, and returns the best checkpoint: else the last, or None if the run saves none.

    The run has a process of its own, so it leaves no memory, device or patch behind, and a second
    call resumes it. An interrupt saves first. `overrides` are `{"optimization.max_update": 500}`
    or `["optimization.max_update=500"]`.
    """
    if isinstance(overrides, Mapping):
        overrides = [setting(key, value) for key, value in overrides.items()]
    elif isinstance(overrides, str):
        overrides = [overrides]
    if "--multirun" in overrides:
        raise InputError("finetune makes one run. For a sweep, call it with each value and `out`.")
    folder = None if out is None else Path(out)
    command = write_command(Path(data), os.fspath(model), folder, recipe, device, overrides)
    print(command, flush=True)
    checkpoint = command.run().checkpoint
    return None if checkpoint is None else Path(checkpoint)


def write_command(
    data: Path,
    model: str,
    out: Path | None,
    recipe: str | None,
    device: str,
    overrides: Sequence[str],
) -> TrainCommand:
    """Returns the `fairseq-hydra-train` command, with remarks on what it has chosen."""
    from w2v_plugin.backends import best_present, open_backend
    from w2v_plugin.corpus.folder_check import guess_labels
    from w2v_plugin.corpus.split import find_splits

    given = parse_overrides(overrides)
    taken = {**_OWN_OPTIONS, **({} if out is None else {"checkpoint.save_dir": "--out"})}
    for key in taken.keys() & given.keys():
        raise InputError(f"{key} is set by {taken[key]} already. Leave one of them out.")
    if device not in ("auto", *DEVICE_NAMES):
        raise InputError(f"There is no device {device}. Choose from {', '.join(DEVICE_NAMES)}.")
    device = given.get("device") or device
    if device == "mps":
        open_backend("mps")  # as `gpu` it would fall back to another device
    device = recipe_name(best_present() if device == "auto" else device)
    splits, remarks = find_splits(data), []
    settings: dict[str, object] = {"device": device, "task.data": data, "model.w2v_path": model}
    usual = Path(str(given.get("hydra.run.dir", "")), "checkpoints")
    save_dir = Path(str(given.get("checkpoint.save_dir", out or usual)))
    if out is not None:
        settings["checkpoint.save_dir"] = out
    if "task.labels" not in given and (labels := guess_labels(data)) != "ltr":
        settings["task.labels"] = labels
    if held_out := [name for name in _VALIDATION_SPLITS if name in splits]:
        settings["dataset.valid_subset"] = held_out[0]
        if (parts := _sources(held_out[0], splits)) and not given.keys() & _VALIDATION_OPTIONS:
            each = shlex.quote(setting("dataset.valid_subset", [held_out[0], *parts]))
            remarks.append(f"To score each source on its own too, add {each}")
    elif not given.keys() & _VALIDATION_OPTIONS:
        raise InputError(
            f"{data} has no split to validate on, only {', '.join(splits) or 'no manifest'}. Name "
            "one with dataset.valid_subset=NAME, or add dataset.disable_validation=true."
        )
    if (parts := _sources("train", splits)) and "dataset.train_subset" not in given:
        each = shlex.quote(setting("dataset.train_subset", parts))  # a sweep keeps a list whole
        remarks.append(
            f"To give the smaller sources more weight, add {each} task.mix_temperature=2"
        )
    if recipe is None:
        names = given.get("dataset.train_subset") or "train"
        names = ",".join(map(str, names)) if isinstance(names, list) else str(names)
        hours = sum(_hours(data, name) for name in split_names("dataset.train_subset", names))
        sizes = _architecture(model, save_dir, str(given.get("checkpoint.checkpoint_suffix", "")))
        recipe = _recipe(sizes, hours, given)
        length = f"{hours:.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
        remarks.append(f"{length} of speech: the recipe {recipe}, on the {device.upper()}.")
        if device == "cpu":
            remarks.append("It would take a CPU weeks. For a short run, choose the recipe demo.")
    words = ["--user-dir", "w2v_plugin", "--config-name", recipe]
    words += [setting(key, value) for key, value in settings.items() if key not in given]
    return TrainCommand([*words, *overrides], remarks)


def _sources(union: str, splits: Sequence[str]) -> list[str]:
    """Returns the splits that `w2v prepare` writes beside their union when it merges sources."""
    parts = [name for name in splits if name.startswith(f"{union}_")]
    return parts if len(parts) > 1 else []


def _hours(data: Path, split: str) -> float:
    from w2v_plugin.corpus.folder_check import SAMPLE_RATE
    from w2v_plugin.corpus.split import load_clips

    return max(int(load_clips(data, split, SAMPLE_RATE).samples.sum()), 1) / SAMPLE_RATE / 3600


def _recipe(sizes: BaseArchitecture, hours: float, given: dict[str, Any]) -> str:
    size = "large" if sizes.dim > _BASE_WIDTH else "base"
    has_adapters = sizes.family == "mms" or given.get("model.new_adapters")
    if has_adapters and given.get("model.adapters_only") is not False:
        return "mms"  # its rate would wreck a whole encoder
    if sizes.family in ("wav2vec2", "mms"):
        return f"{size}_{min(_HOURS, key=lambda name: abs(math.log(_HOURS[name] / hours)))}"
    return f"wavlm_{size}" if sizes.family == "wavlm" else sizes.family


def _architecture(model: str, save_dir: Path, suffix: str) -> BaseArchitecture:
    """Reads the sizes of the model, or of the run in `save_dir`, which may no longer have it."""
    from w2v_plugin.checkpoints.load import read_architecture
    from w2v_plugin.run.save_dir import SaveDir, read_whole

    last = SaveDir(str(save_dir), suffix).last
    return read_architecture(last if read_whole(last) else model)
