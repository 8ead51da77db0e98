"""Chooses the recipe and settings for a corpus, a model and this machine."""

from __future__ import annotations

import itertools
import logging
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from w2v_plugin.corpus.checks import Check
from w2v_plugin.corpus.folder_check import SAMPLE_RATE, guess_labels
from w2v_plugin.corpus.split import (
    MODEL_LABELLED,
    Split,
    find_splits,
    load_clips,
    load_held_out,
    split_names,
)
from w2v_plugin.errors import InputError
from w2v_plugin.host import DEVICE_NAMES, recipe_name, under_torchrun
from w2v_plugin.run.command import TrainCommand, parse_overrides, setting
from w2v_plugin.run.published import AUTO, LIMITS, PLANNED, TIME, WORLD_SIZE, nearest_recipe
from w2v_plugin.text.labels import read_dictionary

if TYPE_CHECKING:
    from w2v_plugin.run.planner import Plan
    from w2v_plugin.run.save_dir import SavedRun

_LARGE_CORPUS = 30  # hours
_TRIED, _TRIED_IF_OURS, _SHORT = 16, 60, 12  # seconds that a model is tried on, and of a clip
_SHORTEST_WITH_LM = 100  # seconds of a run
_UNITS = {"h": 3600, "m": 60, "s": 1}
_AMOUNT = re.compile(
    r"(\d+(?:\.\d*)?|\.\d+)\s*(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
)
_VALIDATION_SPLITS = ("valid", "dev", "validation", "val", "dev_other", "dev_clean")
_VALIDATION_OPTIONS = {"dataset.valid_subset", "dataset.disable_validation"}
_OWN_OPTIONS = {"task.data": "DATA", "model.w2v_path": "--model"}
ROUND = "task.round"
_RESUMING_OPTIONS = [
    f"checkpoint.{name}"
    for name in ("restore_file", "continue_once", "reset_optimizer", "reset_dataloader")
]


@dataclass(frozen=True)
class Request:
    """What a user asks of `w2v train`."""

    data: Path
    model: str
    out: Path | None
    recipe: str | None
    seconds: float | None
    device: str
    overrides: Sequence[str]

    def changed(self, without: Collection[str], added: Mapping[str, object]) -> Request:
        """Returns the request without the overrides of some keys, and with others set."""
        gone = {*without, *added}
        kept = [word for word in self.overrides if not gone & parse_overrides([word]).keys()]
        return replace(self, overrides=[*kept, *itertools.starmap(setting, added.items())])


@dataclass(frozen=True)
class Settled:
    """What follows from a request and its data folder, before a recipe is chosen."""

    settings: dict[str, Any]
    given: dict[str, Any]  # the user's overrides
    model: str  # whose weights a new run starts with
    save_dir: Path
    remarks: list[str]

    @property
    def options(self) -> dict[str, Any]:
        return self.settings | self.given | {"device": self.settings["device"]}

    @property
    def suffix(self) -> str:
        return str(self.given.get("checkpoint.checkpoint_suffix", ""))

    @property
    def labels(self) -> str:
        kinds = self.options.get("task.labels", "ltr")
        return str(kinds[0] if isinstance(kinds, list) and kinds else kinds)

    @property
    def label_dir(self) -> Path:
        return Path(self.given.get("task.label_dir") or self.settings["task.data"])

    @property
    def joined_by(self) -> str | None:
        """The launcher or option by which other copies of the command join this run."""
        port, meeting = (f"distributed_training.distributed_{x}" for x in ("port", "init_method"))
        if under_torchrun():
            return "torchrun" if os.environ["WORLD_SIZE"] != "1" else None
        if self.given.get(meeting):
            return meeting if self.given.get(WORLD_SIZE, 1) != 1 else None
        has_port = self.given.get(port) not in (None, 0, -1)
        return port if has_port and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" else None

    def names(self, key: str) -> list[str]:
        """Returns the splits that an option lists."""
        names = self.options.get(key) or "train"
        return split_names(
            key, ",".join(map(str, names)) if isinstance(names, list) else str(names)
        )

    def splits(self, key: str) -> list[Split]:
        arguments = self.labels, None, SAMPLE_RATE, self.label_dir
        return [load_held_out(self.settings["task.data"], x, *arguments) for x in self.names(key)]

    def validation(self) -> list[Split]:
        """Returns the splits that the run validates on, if it does."""
        validates = not self.options.get("dataset.disable_validation")
        return self.splits("dataset.valid_subset") if validates else []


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


def settle(request: Request) -> Settled:
    """Checks a request, and finds its device, its labels and its validation split."""
    from w2v_plugin.backends import best_present, open_backend

    data, out, seconds, device = request.data, request.out, request.seconds, request.device
    given = parse_overrides(request.overrides)
    taken = {**_OWN_OPTIONS, **({} if out is None else {"checkpoint.save_dir": "--out"})}
    taken |= {} if seconds is None else {TIME: "--time"}
    if request.recipe not in (None, AUTO) and seconds is not None:
        raise InputError(
            f"--time plans a run, and the recipe {request.recipe} has a length of its own. Leave "
            f"one of the two out, or cut that recipe short with {TIME}."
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
    settings: dict[str, Any] = {"device": device, "task.data": data}
    settings["model.w2v_path"] = request.model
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
    model = str(given.get("checkpoint.finetune_from_model") or request.model)
    return Settled(settings, given, model, save_dir, remarks)


def write_command(request: Request) -> TrainCommand:
    """Returns the `fairseq-hydra-train` command, with remarks on what it has chosen."""
    settled, recipe = settle(request), request.recipe
    saved = _run_to_resume(settled, in_sweep="--multirun" in request.overrides)
    if saved and (next_round := _next_round(settled, saved)):
        settled, saved = next_round, None
    settings, remarks = settled.settings, settled.remarks
    if recipe is None or recipe == AUTO:
        recipe, chosen, lines = _choose(request, settled, saved)
        settings = settings | {key: x for key, x in chosen.items() if key not in settings}
        remarks = remarks + lines
    words = ["--user-dir", "w2v_plugin", "--config-name", recipe]
    words += [setting(key, value) for key, value in settings.items() if key not in settled.given]
    return TrainCommand([*words, *request.overrides], remarks)


def _sources(union: str, splits: Sequence[str]) -> list[str]:
    """Returns the splits that `w2v prepare` writes beside their union when it merges sources."""
    parts = [name for name in splits if name.startswith(f"{union}_")]
    return parts if len(parts) > 1 else []


def _next_round(settled: Settled, last: SavedRun) -> Settled | None:
    """Returns what is settled for another round, if the folder's run is not to be resumed."""
    from w2v_plugin.run.rounds import reason_for_round
    from w2v_plugin.run.save_dir import SaveDir

    folder, given = SaveDir(str(settled.save_dir), settled.suffix), settled.given
    asks_to_resume = Check.SAME_DATA.value in str(given.get("task.skip_checks"))
    if last.path != folder.last or asks_to_resume or any(map(given.get, _RESUMING_OPTIONS)):
        return None
    if (number := given.get(ROUND)) is not None:
        reason = (
            f"{ROUND} is {number}"
            if isinstance(number, int) and number > last.state.round
            else None
        )
    else:
        number, train = last.state.round + 1, settled.splits("dataset.train_subset")
        vocabulary = read_dictionary(settled.label_dir / f"dict.{settled.labels}.txt")
        reason = reason_for_round(
            folder, last, train, settled.validation(), vocabulary, settled.options
        )
    if reason is None:
        return None
    weights = folder.weights_for_round(settled.model)
    remarks = [*settled.remarks, f"{reason}, so round {number} trains on from {weights}."]
    settings = settled.settings | {ROUND: number}
    return replace(settled, settings=settings, remarks=remarks, model=str(weights))


def _choose(
    request: Request, settled: Settled, saved: SavedRun | None
) -> tuple[str, dict[str, Any], list[str]]:
    """Returns the recipe, the settings to apply to it, and what to tell the user."""
    from w2v_plugin.checkpoints.load import read_architecture
    from w2v_plugin.checkpoints.native import HEADER, parse_header

    options, names = settled.options, settled.names("dataset.train_subset")
    device = options["device"]
    lengths = {x: load_clips(request.data, x, SAMPLE_RATE).samples for x in names}
    samples = np.concatenate([*lengths.values()])
    labelled = sum(int(x.sum()) for name, x in lengths.items() if name != MODEL_LABELLED)
    is_large = labelled >= _LARGE_CORPUS * 3600 * SAMPLE_RATE
    hours = max(int(samples.sum()), 1) / SAMPLE_RATE / 3600
    speech = f"{hours:.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
    opening = f"{speech} of speech, on the {device.upper()}."
    ending = _ending(options)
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
    elif joiner := settled.joined_by:  # each would time its own device, and they would disagree
        reason = f"the commands that {joiner} joins cannot make one plan"
        if request.seconds is not None:
            raise InputError(
                f"--time needs a plan, and {reason}. On one of the run's nodes, run this with "
                f"--dry-run and without {joiner}. Then start the command that it prints, with "
                f"{joiner}, as in docs/devices.md."
            )
    elif is_large and device != "cpu" and not options.get(TIME):
        reason = "no plan was measured on so much speech"
    else:
        plan = _plan(settled, hours, samples)
        return AUTO, plan.settings | ending, [opening, *plan.lines]
    if request.seconds is not None:
        raise InputError(
            f"--time needs the planned schedule, and {reason}. Leave one of the two out, or "
            "choose another --out for a new run."
        )
    if saved:
        sizes = parse_header(saved.content[HEADER], saved.path).architecture
    else:
        sizes = read_architecture(settled.model)
    recipe = nearest_recipe(sizes, hours, options)
    return recipe, ending, [f"{opening} The recipe is {recipe}, as {reason}."]


def _ending(options: dict[str, Any]) -> dict[str, Any]:
    """Returns what picks the best checkpoint, and whether a language model follows."""
    has_words = options.get("task.labels", "ltr") == "ltr"
    tunes = not (options.get("dataset.disable_validation") or options.get("checkpoint.no_save"))
    metric = {} if has_words else {"checkpoint.best_checkpoint_metric": "wer"}
    has_time = not 0 < 3600 * (options.get(TIME) or 0) < _SHORTEST_WITH_LM
    return {"criterion.build_lm": has_words and tunes and has_time, **metric}


def _run_to_resume(settled: Settled, in_sweep: bool) -> SavedRun | None:
    from w2v_plugin.run.save_dir import SaveDir, read_whole

    options, suffix = settled.options, settled.suffix
    # Each job of a sweep has a folder of its own.
    last = None if in_sweep else SaveDir(str(settled.save_dir), suffix).last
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


def _plan(settled: Settled, hours: float, samples: np.ndarray) -> Plan:
    """Tries the model and times the device, and plans for them."""
    from w2v_plugin.checkpoints.load import Changes, read_own_file
    from w2v_plugin.run.planner import Situation, make_plan
    from w2v_plugin.run.survey import skill_of, speed_of

    options = settled.options
    valid = settled.validation()
    # These options shape the first round's model, from which the later ones have it.
    source, shaping = settled.model, {} if (options.get(ROUND) or 1) > 1 else options
    blank, language = shaping.get("model.blank"), shaping.get("model.language")
    changes = Changes(new_adapters=bool(shaping.get("model.new_adapters")), language=language)
    logging.disable(logging.WARNING)  # the run loads it again, and says the same
    try:
        model = changes.load(source, None if blank is None else str(blank))
    finally:
        logging.disable(logging.NOTSET)
    is_ours, train = bool(read_own_file(source)), settled.splits("dataset.train_subset")
    # A checkpoint of ours may know the training clips by heart, and is often near the borderline.
    unseen = [x for x in valid if is_ours and 0 < np.median(x.samples) <= _SHORT * SAMPLE_RATE]
    tried = unseen or train, _TRIED_IF_OURS if is_ours else _TRIED
    case = Situation(
        hours=hours,
        long_clip=float(np.quantile(samples, 0.9)) / SAMPLE_RATE,
        valid_seconds=sum(int(split.samples.sum()) for split in valid) / SAMPLE_RATE,
        sizes=model.architecture,
        skill=skill_of(model, *tried),
        is_ours=is_ours,
        speed=speed_of(options["device"]),
        given=options,
        model_labelled=any(split.name == MODEL_LABELLED for split in train),
    )
    return make_plan(case)
