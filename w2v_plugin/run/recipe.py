"""Chooses the recipe and settings for a corpus, a model and this machine; `finetune` runs them."""

from __future__ import annotations

import logging
import os
import re
import shlex
import time as clock
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from w2v_plugin.corpus.folder_check import SAMPLE_RATE, guess_labels
from w2v_plugin.corpus.split import Split, find_splits, load_clips, load_held_out, split_names
from w2v_plugin.errors import InputError
from w2v_plugin.host import DEVICE_NAMES, recipe_name
from w2v_plugin.run.command import TrainCommand, parse_overrides, setting
from w2v_plugin.run.published import AUTO, LIMITS, PLANNED, TIME, nearest_recipe

if TYPE_CHECKING:
    from w2v_plugin.run.planner import Plan
    from w2v_plugin.run.save_dir import SavedRun

_LARGE_CORPUS = 30  # hours
_SHORTEST_WITH_LM = 100  # seconds of a run
_UNITS = {"h": 3600, "m": 60, "s": 1}
_AMOUNT = re.compile(
    r"(\d+(?:\.\d*)?|\.\d+)\s*(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
)
_VALIDATION_SPLITS = ("valid", "dev", "validation", "val", "dev_other", "dev_clean")
_VALIDATION_OPTIONS = {"dataset.valid_subset", "dataset.disable_validation"}
_OWN_OPTIONS = {"task.data": "DATA", "model.w2v_path": "--model"}


def finetune(
    data: str | os.PathLike,
    model: str | os.PathLike,
    *,
    out: str | os.PathLike | None = None,
    recipe: str | None = None,
    time: str | float | None = None,
    device: str = "auto",
    overrides: Mapping[str, object] | Sequence[str] = (),
) -> Path | None:
    """Trains, and returns the best checkpoint: else the last, or None if the run saves none.

    The run has a process of its own, so it leaves no memory, device or patch behind, and a second
    call resumes it. An interrupt saves first. `overrides` are `{"optimization.max_update": 500}`
    or `["optimization.max_update=500"]`. `time` is seconds, or text such as `30m`.
    """
    began, seconds = clock.time(), None if time is None else seconds_of(time)
    if isinstance(overrides, Mapping):
        overrides = [setting(key, value) for key, value in overrides.items()]
    elif isinstance(overrides, str):
        overrides = [overrides]
    if "--multirun" in overrides:
        raise InputError("finetune makes one run. For a sweep, call it with each value and `out`.")
    folder = None if out is None else Path(out)
    command = write_command(
        Path(data), os.fspath(model), folder, recipe, seconds, device, overrides
    )
    print(command, flush=True)
    checkpoint = command.run(began).checkpoint
    return None if checkpoint is None else Path(checkpoint)


def seconds_of(time: str | float) -> float:
    """Reads a length of time such as `90s`, `30m`, `2h` or `1h30m`. A number is seconds."""
    seconds = time
    if isinstance(seconds, str):
        text = seconds.strip().lower()
        parts = [] if _AMOUNT.sub("", text) else _AMOUNT.findall(text)
        seconds = sum(float(amount) * _UNITS[unit[0]] for amount, unit in parts)
    if not 0 < seconds < float("inf"):
        raise InputError(f"{time!r} is not a length of time above 0, such as 90s, 30m or 1.5h.")
    return seconds


def write_command(
    data: Path,
    model: str,
    out: Path | None,
    recipe: str | None,
    seconds: float | None,
    device: str,
    overrides: Sequence[str],
) -> TrainCommand:
    """Returns the `fairseq-hydra-train` command, with remarks on what it has chosen."""
    from w2v_plugin.backends import best_present, open_backend

    given = parse_overrides(overrides)
    taken = {**_OWN_OPTIONS, **({} if out is None else {"checkpoint.save_dir": "--out"})}
    taken |= {} if seconds is None else {TIME: "--time"}
    recipe = None if recipe == AUTO else recipe
    if recipe is not None and seconds is not None:
        raise InputError(
            f"--time plans a run, and the recipe {recipe} has a length of its own. Leave one of "
            f"the two out, or cut that recipe short with {TIME}."
        )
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
    if seconds is not None:
        settings[TIME] = float(f"{seconds / 3600:.6g}")
    if recipe is None:
        # Each job of a sweep has a folder of its own.
        folder = None if "--multirun" in overrides else save_dir
        recipe, chosen, lines = _choose(
            folder, settings | given | {"device": device}, seconds is not None
        )
        settings |= {key: value for key, value in chosen.items() if key not in settings}
        remarks += lines
    words = ["--user-dir", "w2v_plugin", "--config-name", recipe]
    words += [setting(key, value) for key, value in settings.items() if key not in given]
    return TrainCommand([*words, *overrides], remarks)


def _sources(union: str, splits: Sequence[str]) -> list[str]:
    """Returns the splits that `w2v prepare` writes beside their union when it merges sources."""
    parts = [name for name in splits if name.startswith(f"{union}_")]
    return parts if len(parts) > 1 else []


def _choose(
    save_dir: Path | None, options: dict[str, Any], timed: bool
) -> tuple[str, dict[str, Any], list[str]]:
    """Returns the recipe, the settings to apply to it, and what to tell the user."""
    from w2v_plugin.checkpoints.load import read_architecture
    from w2v_plugin.checkpoints.native import HEADER, parse_header

    data, device = Path(options["task.data"]), options["device"]
    samples = _samples(data, _names(options, "dataset.train_subset"))
    hours = max(int(samples.sum()), 1) / SAMPLE_RATE / 3600
    speech = f"{hours:.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
    opening = f"{speech} of speech, on the {device.upper()}."
    saved, ending = _run_to_resume(save_dir, options), _ending(options)
    if saved and _is_planned(saved):
        kept, resumed = _plan_of(saved, options), f"The run of {saved.path} keeps its plan."
        return AUTO, kept | _ending(kept | options), [f"{opening} {resumed}"]
    schedule = [
        x for x in options if x.startswith("lr_scheduler") and not x.endswith("warmup_steps")
    ]
    if saved:
        reason = f"{saved.path} was not planned"
    elif schedule:
        reason = f"{schedule[0]} is set"
    elif hours >= _LARGE_CORPUS and device != "cpu" and not options.get(TIME):
        reason = "no plan was measured on so much speech"
    else:
        plan = _plan(data, options, hours, samples)
        return AUTO, plan.settings | ending, [opening, *plan.lines]
    if timed:
        raise InputError(
            f"--time needs the planned schedule, and {reason}. Leave one of the two out, or "
            "choose another --out for a new run."
        )
    if saved:
        sizes = parse_header(saved.content[HEADER], saved.path).architecture
    else:
        sizes = read_architecture(_starting_model(options))
    recipe = nearest_recipe(sizes, hours, options)
    return recipe, ending, [f"{opening} The recipe is {recipe}, as {reason}."]


def _names(options: dict[str, Any], key: str) -> list[str]:
    names = options.get(key) or "train"
    return split_names(key, ",".join(map(str, names)) if isinstance(names, list) else str(names))


def _samples(data: Path, names: Sequence[str]) -> np.ndarray:
    return np.concatenate([load_clips(data, name, SAMPLE_RATE).samples for name in names])


def _starting_model(options: dict[str, Any]) -> str:
    return str(options.get("checkpoint.finetune_from_model") or options["model.w2v_path"])


def _ending(options: dict[str, Any]) -> dict[str, Any]:
    """Returns what picks the best checkpoint, and whether a language model follows."""
    has_words = options.get("task.labels", "ltr") == "ltr"
    tunes = not (options.get("dataset.disable_validation") or options.get("checkpoint.no_save"))
    metric = {} if has_words else {"checkpoint.best_checkpoint_metric": "wer"}
    has_time = not 0 < 3600 * (options.get(TIME) or 0) < _SHORTEST_WITH_LM
    return {"criterion.build_lm": has_words and tunes and has_time, **metric}


def _run_to_resume(save_dir: Path | None, options: dict[str, Any]) -> SavedRun | None:
    from w2v_plugin.run.save_dir import SaveDir, read_whole

    suffix = str(options.get("checkpoint.checkpoint_suffix", ""))
    last = save_dir and SaveDir(str(save_dir), suffix).last
    restore = options.get("checkpoint.restore_file", "checkpoint_last.pt")
    named = None if restore == "checkpoint_last.pt" else restore.replace(".pt", f"{suffix}.pt")
    paths = filter(None, (named, last, options.get("checkpoint.continue_once")))
    return next(filter(None, (read_whole(Path(path)) for path in paths)), None)


def _is_planned(saved: SavedRun) -> bool:
    return (saved.content.get("cfg", {}).get("lr_scheduler") or {}).get("_name") == PLANNED


def _plan_of(saved: SavedRun, options: dict[str, Any]) -> dict[str, Any]:
    """Returns a saved run's planned settings. A new limit takes the place of its own."""
    from w2v_plugin.run.planner import PLANNED_KEYS

    groups = {**saved.config, "model": {**saved.config["model"]}}
    groups["model"].update(saved.state.origin["changes"] if saved.state.origin else {})
    found = {key: groups[key.split(".")[0]].get(key.split(".")[1]) for key in PLANNED_KEYS}
    found["optimization.update_freq"] = saved.state.pace.update_freq
    for key in LIMITS:
        found[key] = None if options.keys() & set(LIMITS) else found[key] or None
    return {key: value for key, value in found.items() if value is not None}


def _plan(data: Path, options: dict[str, Any], hours: float, samples: np.ndarray) -> Plan:
    """Tries the model and times the device, and plans for them."""
    from w2v_plugin.checkpoints.load import Changes, read_own_file
    from w2v_plugin.run.planner import Situation, make_plan
    from w2v_plugin.run.survey import skill_of, speed_of

    def splits(key: str) -> list[Split]:
        labels, folder = options.get("task.labels", "ltr"), options.get("task.label_dir")
        kind = str(labels[0] if isinstance(labels, list) and labels else labels)
        return [
            load_held_out(data, x, kind, None, SAMPLE_RATE, folder) for x in _names(options, key)
        ]

    train = splits("dataset.train_subset")
    valid = [] if options.get("dataset.disable_validation") else splits("dataset.valid_subset")
    source, blank = _starting_model(options), options.get("model.blank")
    changes = Changes(
        new_adapters=bool(options.get("model.new_adapters")), language=options.get("model.language")
    )
    logging.disable(logging.WARNING)  # the run loads it again, and says the same
    try:
        model = changes.load(source, None if blank is None else str(blank))
    finally:
        logging.disable(logging.NOTSET)
    case = Situation(
        hours=hours,
        long_clip=float(np.quantile(samples, 0.9)) / SAMPLE_RATE,
        valid_seconds=sum(int(split.samples.sum()) for split in valid) / SAMPLE_RATE,
        sizes=model.architecture,
        skill=skill_of(model, train),
        is_ours=bool(read_own_file(source)),
        speed=speed_of(options["device"]),
        given=options,
    )
    return make_plan(case)
