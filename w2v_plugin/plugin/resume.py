"""Chooses what a run starts from, such that a rerun neither loses work nor takes the wrong work."""

from __future__ import annotations

import hashlib
import logging
import os
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from torch import Tensor

from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.checkpoints.load import Changes, is_hub_name
from w2v_plugin.checkpoints.native import HEADER, parse_header, read_state
from w2v_plugin.checkpoints.record import is_a_runs, updates_of
from w2v_plugin.errors import InputError
from w2v_plugin.train.save_dir import Saved, SaveDir

logger = logging.getLogger(__name__)

_LAST = "checkpoint_last.pt"  # as `restore_file`, it means the one in `save_dir`
_RESETS = ("reset_optimizer", "reset_lr_scheduler", "reset_meters", "reset_dataloader")


@dataclass
class Start:
    folder: SaveDir
    restored: dict[str, str] | None = None  # the `restore_file` that this line of runs began with
    run: str | None = field(default_factory=lambda: uuid.uuid4().hex)  # kept by every resume
    kept_until: int = -1  # the update up to which the folder's checkpoints are this run's past
    spared: Path | None = None  # one more file that stays
    resets: list[str] = field(default_factory=list)  # the `reset_` options that the command sets
    from_last: bool = False
    step: dict[str, Any] | None = None  # what the start of the resumed run chose

    def continues(self, path: Path, saved: Saved) -> bool:
        """Whether a checkpoint in the folder is this run's own, to replace and to prune."""
        is_spared = self.spared is not None and path.resolve() == self.spared.resolve()
        return saved.run == self.run and (saved.updates <= self.kept_until or is_spared)


def origin_of(model: Checkpoint, source: str, blank: str | None) -> dict[str, Any]:
    """What a checkpoint records of the model that its run started from."""
    content = f"{_digest(model.weights)}/{model.vocabulary and model.vocabulary.blank}"
    return {"source": source, "revision": model.revision, "blank": blank, "content": content}


def changes_of(model: Any) -> Changes:
    return Changes(**{option.name: getattr(model, option.name) for option in fields(Changes)})


def _check_changes(model: Any, state: dict[str, Any], path: object, exactly: bool) -> None:
    """A saved model has its shape already. `exactly` says that an unset option counts too."""
    origin, usual = state.get("extra_state", {}).get("origin") or {}, asdict(Changes())
    then, now = origin.get("changes", {}), changes_of(model).given()
    for key in usual if exactly else now:
        if then.get(key) != now.get(key):
            old, new = (f"{x[key]}" if key in x else "unset" for x in (then, now))
            raise InputError(
                f"{path} is from a run in which model.{key} was {old}, and now it is {new}. To "
                "resume that run, set it back. For a new one, choose another checkpoint.save_dir, "
                "and give the model to start from as model.w2v_path."
            )


def _digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].contiguous().numpy().data)
    return digest.hexdigest()


def choose_start(cfg: Any, folder: SaveDir) -> Start:
    """Points `cfg` at the file to start from. A run that resumes needs no other."""
    options = cfg.checkpoint
    start = Start(folder, resets=[name for name in _RESETS if options[name]])
    restore = Path(options.restore_file.replace(".pt", f"{folder.suffix}.pt"))
    named = options.restore_file != _LAST and restore.resolve() != folder.last.resolve()
    if options.restore_file != _LAST and options.finetune_from_model:
        raise InputError("Set checkpoint.restore_file or finetune_from_model, but not both.")
    if folder.last.exists() and (not named or _began_with(folder, restore)):
        state = _read_last(folder)
        if named:
            logger.info(
                f"{folder.last} continues checkpoint.restore_file={restore}, so it is resumed in "
                "its place. To start from that file again, choose another checkpoint.save_dir."
            )
            options.restore_file = _LAST
            options.update(dict.fromkeys(_RESETS, False))
        elif options.restore_file == _LAST and not options.continue_once:
            _check_origin(cfg, folder, state)
        if not named and start.resets and start.resets == _resets_of(state):
            logger.warning(
                f"{folder.last} comes from a run with {', '.join(start.resets)} already, so it is "
                "resumed with no reset. To reset it again, give it as checkpoint.restore_file with "
                "another checkpoint.save_dir."
            )
            options.update(dict.fromkeys(_RESETS, False))
        start.from_last = True
        if not _renumbers(options):
            # The best may be ahead of the last, after a kill or a `cp`. It is still to be beaten.
            start.kept_until, start.spared = updates_of(state), folder.best
        start.restored = state["extra_state"].get("restored")
        if named and start.restored is None:
            start.restored = {"path": str(restore.absolute()), "content": ""}
        source: Path | str | None = folder.last
    elif options.restore_file != _LAST:
        if not restore.exists():
            raise InputError(f"checkpoint.restore_file: there is no file {restore}.")
        state, source = _read_resumable(restore), restore
        start.restored = {"path": str(restore.absolute()), "content": _digest(state["model"])}
        if _lies_in(folder, restore) and not _renumbers(options):
            start.kept_until = updates_of(state)
    else:
        source, state = options.continue_once or options.finetune_from_model, {}
        if source and not os.path.exists(source):
            raise InputError(f"There is no file {source} to continue or fine-tune from.")
        if options.continue_once:
            start.spared = Path(options.continue_once)
            state = _read_resumable(start.spared)
        options.finetune_from_model = None  # its weights are all that is wanted
    if state:
        _check_changes(cfg.model, state, source, exactly=False)
        start.step = state["extra_state"].get("step")
        if start.kept_until >= 0 or start.spared:
            start.run = state["extra_state"].get("run")
        cfg.model.update(asdict(Changes()))
    if source:
        cfg.model.w2v_path, cfg.model.blank = str(source), None
        cfg.model.no_pretrained_weights = False
    return start


def _renumbers(options: Any) -> bool:
    """Whether the updates or the epochs start again, and with them the checkpoints' names."""
    return options.reset_optimizer or options.reset_dataloader


def _resets_of(state: dict[str, Any]) -> list[str]:
    # Release 0.1 recorded only the settings.
    settings = [name for name in _RESETS if state["cfg"]["checkpoint"].get(name)]
    return state["extra_state"].get("resets", settings)


def _lies_in(folder: SaveDir, path: Path) -> bool:
    return path.parent.resolve() == folder.path.resolve()


def _read_resumable(path: Path) -> dict[str, Any]:
    state = read_state(path)
    if not is_a_runs(state):
        raise InputError(f"{path} holds weights alone. Give it as model.w2v_path.")
    return state


def _read_last(folder: SaveDir) -> dict[str, Any]:
    try:
        return _read_resumable(folder.last)
    except InputError as error:
        way_out = "The folder has no whole checkpoint: to start anew, move that file away."
        if newest := folder.newest_whole():
            way_out = (
                f"The newest whole checkpoint is at update {newest[1]}. To go on from it, add "
                f"checkpoint.restore_file={newest[0]}"
            )
        raise InputError(f"{error} {way_out}") from None


def _began_with(folder: SaveDir, restore: Path) -> bool:
    """Whether the folder's last checkpoint comes from a run that was given this file."""
    try:
        state = _read_resumable(folder.last)
    except InputError:
        return False
    # Release 0.1 recorded only the setting.
    recorded = {"path": state["cfg"]["checkpoint"]["restore_file"], "content": ""}
    recorded = state["extra_state"].get("restored") or recorded
    same_path = Path(recorded["path"]).resolve() == restore.resolve()
    # The run itself replaces and prunes the files of its own folder.
    if not recorded["content"] or not restore.exists() or (same_path and _lies_in(folder, restore)):
        return same_path
    return recorded["content"] == _digest(_read_resumable(restore)["model"])


def _check_origin(cfg: Any, folder: SaveDir, state: dict[str, Any]) -> None:
    key, source = "checkpoint.finetune_from_model", cfg.checkpoint.finetune_from_model
    if not source:
        if OmegaConf.is_missing(cfg.model, "w2v_path"):
            return
        key, source = "model.w2v_path", cfg.model.w2v_path
    if Path(source).resolve() == folder.last.resolve():
        return
    _check_changes(cfg.model, state, folder.last, exactly=True)
    origin, blank = state["extra_state"].get("origin"), cfg.model.blank
    # A branch on the hub may have moved on since, and is still what the user asked for.
    if origin and is_hub_name(source) and (source, blank) == (origin["source"], origin["blank"]):
        return
    ways_out = (
        f"To train this one, choose another checkpoint.save_dir (--out). To resume that run, set "
        f"{key} back, or add checkpoint.restore_file={folder.last.absolute()}"
    )
    try:
        model = changes_of(cfg.model).load(source, blank)
    except InputError as error:
        if origin and os.path.abspath(source) != os.path.abspath(origin["source"]):
            raise InputError(
                f"{folder.last} is from a run that started from {origin['source']}, and "
                f"{key}={source} cannot be read to compare the two: {error} {ways_out}"
            ) from None
        logger.info(f"{key} is not needed to resume, and was not compared: {error}")
        return
    if origin is None:
        if model.architecture != parse_header(state[HEADER], folder.last).architecture:
            raise InputError(f"{folder.last} is another network than {key}={source}. {ways_out}")
        logger.warning(
            f"{folder.last} does not record the model that it started from, so it is resumed "
            f"whether or not that was {source}. For a new run, choose another checkpoint.save_dir."
        )
    elif origin_of(model, source, blank)["content"] != origin["content"]:
        began = origin["source"] + (" as it was then" if source == origin["source"] else "")
        raise InputError(
            f"{folder.last} is from a run that started from {began}, and {key}={source} is another "
            f"model{', or has another model.blank' * (blank != origin['blank'])}. {ways_out}"
        )
