"""Writes the `fairseq-hydra-train` command for a corpus, a model and this machine."""

from __future__ import annotations

import logging
import math
import os
import re
import shlex
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from w2v_plugin.corpus.split import split_names
from w2v_plugin.errors import InputError
from w2v_plugin.host import DEVICE_NAMES, recipe_name

if TYPE_CHECKING:
    from w2v_plugin.encoders.architecture import BaseArchitecture

PROGRAM = "fairseq-hydra-train"
_HOURS = {"10m": 1 / 6, "1h": 1, "10h": 10, "100h": 100, "960h": 960}
_VALIDATION_SPLITS = ("valid", "dev", "validation", "val", "dev_other", "dev_clean")
_VALIDATION_OPTIONS = {"dataset.valid_subset", "dataset.disable_validation"}
_BASE_WIDTH = 768
_OWN_OPTIONS = {"task.data": "DATA", "model.w2v_path": "--model"}


class Command(NamedTuple):
    words: list[str]
    remarks: list[str]  # what was chosen, and why

    def __str__(self) -> str:
        return "\n".join([*self.remarks, f"$ {shlex.join([PROGRAM, *self.words])}"])

    def argv(self) -> list[str]:
        """The program of this environment, whether or not that is activated."""
        places = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        if not (program := shutil.which(PROGRAM, path=places)):
            raise InputError(f"{PROGRAM} was not found. Install w2v_plugin again.")
        return [program, *self.words]


def setting(key: str, value: object) -> str:
    """Hydra needs quotes around text with spaces, commas or accents, and omegaconf reads `${`."""
    if isinstance(value, list | tuple):
        return f"{key}=[{','.join(setting('', item)[1:] for item in value)}]"
    if not isinstance(value, str | os.PathLike):
        return f"{key}={'null' if value is None else str(value).lower()}"
    text = os.fspath(value)
    if "${" in text or text.endswith("\\"):
        raise InputError(f"{key}: hydra cannot take {text!r}. Use a name without ${{ or \\.")
    if not re.fullmatch(r"[A-Za-z_./][\w./@-]*", text, re.ASCII) or re.fullmatch(
        r"null|true|false|inf|nan|\.\d.*", text, re.IGNORECASE
    ):
        text = "'" + text.replace("'", "\\'") + "'"
    return f"{key}={text}"


def write_command(
    data: Path,
    model: str,
    out: Path | None,
    recipe: str | None,
    device: str,
    overrides: Sequence[str],
) -> Command:
    from w2v_plugin.backends import best_present, open_backend
    from w2v_plugin.corpus.folder_check import guess_labels
    from w2v_plugin.corpus.split import find_splits

    given = _parse(overrides, out)
    if device not in ("auto", *DEVICE_NAMES):
        raise InputError(f"There is no device {device}. Choose from {', '.join(DEVICE_NAMES)}.")
    device = given.get("device") or device
    if device == "mps":
        open_backend("mps")  # as `gpu` it would fall back to another device
    device = recipe_name(best_present() if device == "auto" else device)
    splits, remarks = find_splits(data), []
    settings: dict[str, object] = {"device": device, "task.data": data, "model.w2v_path": model}
    usual = Path(given.get("hydra.run.dir", ""), "checkpoints")
    save_dir = Path(given.get("checkpoint.save_dir") or out or usual)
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
        hours = sum(_hours(data, name) for name in _train_splits(overrides))
        sizes = _architecture(model, save_dir, given.get("checkpoint.checkpoint_suffix", ""))
        recipe = _recipe(sizes, hours, given)
        length = f"{hours:.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
        remarks.append(f"{length} of speech: the recipe {recipe}, on the {device.upper()}.")
        if device == "cpu":
            remarks.append("It would take a CPU weeks. For a short run, choose the recipe demo.")
    words = ["--user-dir", "w2v_plugin", "--config-name", recipe]
    words += [setting(key, value) for key, value in settings.items() if key not in given]
    return Command([*words, *overrides], remarks)


def _parse(overrides: Sequence[str], out: Path | None) -> dict[str, str]:
    given = {}
    taken = {**_OWN_OPTIONS, **({} if out is None else {"checkpoint.save_dir": "--out"})}
    for override in overrides:
        key, equals, value = override.lstrip("+").partition("=")
        if not equals and not key.startswith("~") and key != "--multirun":
            raise InputError(f"{override!r} is not KEY=VALUE, as in optimization.max_update=500.")
        if key in taken:
            raise InputError(f"{key} is set by {taken[key]} already. Leave one of them out.")
        given[key] = value.strip("'\"")
    return given


def _sources(union: str, splits: Sequence[str]) -> list[str]:
    """The splits that `w2v prepare` writes beside their union when it merges sources."""
    parts = [name for name in splits if name.startswith(f"{union}_")]
    return parts if len(parts) > 1 else []


def _train_splits(overrides: Sequence[str]) -> list[str]:
    """Typed as `a,b`, `'a,b'` or `[a,b]`. Of a sweep, they are the first job's."""
    key, value = "dataset.train_subset", "train"
    for override in overrides:
        if override.lstrip("+").startswith(f"{key}="):
            value = override.partition("=")[2]
    if "--multirun" in overrides and (first := re.match(r"""\[.*?\]|'.*?'|".*?"|[^,]+""", value)):
        value = first[0]
    return split_names(key, ",".join(word.strip("[]'\" ") for word in value.split(",")))


def _hours(data: Path, split: str) -> float:
    from w2v_plugin.corpus.folder_check import SAMPLE_RATE
    from w2v_plugin.corpus.split import load_clips

    return max(int(load_clips(data, split, SAMPLE_RATE).samples.sum()), 1) / SAMPLE_RATE / 3600


def _recipe(sizes: BaseArchitecture, hours: float, given: dict[str, str]) -> str:
    size = "large" if sizes.dim > _BASE_WIDTH else "base"
    has_adapters = sizes.family == "mms" or given.get("model.new_adapters", "").lower() == "true"
    if has_adapters and given.get("model.adapters_only", "").lower() != "false":
        return "mms"  # its rate would wreck a whole encoder
    if sizes.family in ("wav2vec2", "mms"):
        return f"{size}_{min(_HOURS, key=lambda name: abs(math.log(_HOURS[name] / hours)))}"
    return f"wavlm_{size}" if sizes.family == "wavlm" else sizes.family


def _architecture(model: str, save_dir: Path, suffix: str) -> BaseArchitecture:
    """A run that resumes may no longer have its first model."""
    from w2v_plugin.checkpoints.load import load_checkpoint
    from w2v_plugin.checkpoints.native import HEADER, parse_header
    from w2v_plugin.train.save_dir import SaveDir, read_whole

    last = SaveDir(str(save_dir), suffix).last
    state = read_whole(last)
    logging.disable(logging.WARNING)  # the run loads it with its own options, and says what holds
    try:
        found = parse_header(state[HEADER], last) if state else load_checkpoint(model, shared=True)
        return found.architecture
    finally:
        logging.disable(logging.NOTSET)
