"""Chooses what a run starts from, and restores it.

A rerun must neither lose work nor take the wrong work. `choose_start` decides before the model is
built, and `resume` puts the chosen checkpoint's state into the run.
"""

from __future__ import annotations

import hashlib
import logging
import os
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from w2v_plugin.batching.epochs import Epochs
from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.checkpoints.load import Changes, is_hub_name, read_own_file
from w2v_plugin.checkpoints.native import HEADER, parse_header
from w2v_plugin.checkpoints.run_state import Origin, RunState
from w2v_plugin.checkpoints.upgrade import RESETS
from w2v_plugin.errors import InputError
from w2v_plugin.run.options import CheckpointOptions, RunOptions, Scheduler
from w2v_plugin.run.same_data import DataComparison
from w2v_plugin.run.save_dir import Saved, SaveDir, SavedRun, read_run
from w2v_plugin.text.files import tidy
from w2v_plugin.text.vocabulary import Vocabulary
from w2v_plugin.train.step import Step

logger = logging.getLogger(__name__)

_LAST = "checkpoint_last.pt"  # as `restore_file`, it means the one in `save_dir`


class WantedModel(NamedTuple):
    """The `model.` options that say which model a new run starts from."""

    path: str | None
    blank: str | None
    changes: Changes


@dataclass
class StartingPoint:
    """What a run starts from, and which files in its folder are its own past."""

    folder: SaveDir
    options: CheckpointOptions  # without the resets that have been made already
    state: RunState
    saved: SavedRun | None = None  # the checkpoint to resume
    weights: str | None = None  # the file that takes the place of `model.w2v_path`
    from_last: bool = False
    kept_until: int = -1  # the update up to which the folder's checkpoints are this run's past
    spared: Path | None = None  # one more file that stays
    previous: SavedRun | None = None  # the last checkpoint of the round before, if one begins

    def continues(self, path: Path, saved: Saved) -> bool:
        """Returns whether a checkpoint in the folder is this run's, to replace and to prune."""
        is_spared = self.spared is not None and path.resolve() == self.spared.resolve()
        return saved.run == self.state.run and (saved.updates <= self.kept_until or is_spared)


def choose_start(
    options: CheckpointOptions, model: WantedModel, wanted_round: int | None, claims: bool
) -> StartingPoint:
    """Finds what to start from. The rank that `claims` the folder locks it first."""
    folder = SaveDir(options.save_dir, options.checkpoint_suffix)
    if claims:
        folder.check_writable()
        if not options.no_save:
            folder.lock()
    if options.restore_file != _LAST and options.finetune_from_model:
        raise InputError("Set checkpoint.restore_file or finetune_from_model, but not both.")
    resets = [name for name in RESETS if getattr(options, name)]
    start = StartingPoint(folder, options, RunState(run=uuid.uuid4().hex, resets=resets))
    restore = Path(options.restore_file.replace(".pt", f"{folder.suffix}.pt"))
    named = options.restore_file != _LAST and restore.resolve() != folder.last.resolve()
    if wanted_round is not None and (previous := _round_before(folder, wanted_round)):
        _start_round(start, model, previous, wanted_round)
    elif folder.last.exists() and (not named or _began_with(folder, restore)):
        _start_from_last(start, model, restore if named else None)
    elif options.restore_file != _LAST:
        if not restore.exists():
            raise InputError(f"checkpoint.restore_file: there is no file {restore}.")
        start.saved = read_run(restore)
        content = _digest(start.saved.content["model"])
        start.state.restored = {"path": str(restore.absolute()), "content": content}
        if _lies_in(folder, restore) and not _renumbers(options):
            start.kept_until = start.saved.state.num_updates
    elif source := options.continue_once or options.finetune_from_model:
        if not os.path.exists(source):
            raise InputError(f"There is no file {source} to continue or fine-tune from.")
        start.weights = source
        if options.continue_once:
            start.spared, start.saved = Path(source), read_run(Path(source))
    if start.saved:
        _check_changes(model.changes, start.saved, exactly=False)
        start.weights = str(start.saved.path)
        if start.kept_until >= 0 or start.spared:
            start.state.run = start.saved.state.run
    return start


def _round_before(folder: SaveDir, wanted: int) -> SavedRun | None:
    """Returns the folder's last checkpoint, unless the wanted round has begun already."""
    if wanted < 1 or (wanted > 1 and not folder.last.exists()):
        raise InputError(
            f"task.round={wanted} must be 1, or else follow a run, and {folder.path} has none. "
            "Leave it out, or name that run's checkpoint.save_dir."
        )
    last = _read_last(folder) if wanted > 1 else None
    return last if last and last.state.round < wanted else None


def _start_round(start: StartingPoint, model: WantedModel, last: SavedRun, number: int) -> None:
    """Takes the weights of the folder's run, for a new one."""
    options, folder = start.options, start.folder
    if options.restore_file != _LAST or options.continue_once:
        raise InputError(
            f"task.round={number} starts a new run, and checkpoint.restore_file and continue_once "
            "resume one. Leave one of them out."
        )
    start.state.round, start.previous = number, last
    _check_origin(start, model, last)
    start.weights = str(folder.weights_for_round(options.finetune_from_model or model.path))
    logger.info(f"round {number} trains on from {start.weights}")


def _start_from_last(start: StartingPoint, model: WantedModel, restored: Path | None) -> None:
    """Takes the folder's last checkpoint. `restored` is the `restore_file` that it continues."""
    folder, options, resets = start.folder, start.options, start.state.resets
    last = start.saved = _read_last(folder)
    start.from_last, start.state.restored = True, last.state.restored
    start.state.round = last.state.round
    if restored:
        logger.info(
            f"{folder.last} continues checkpoint.restore_file={restored}, so it is resumed in "
            "its place. To start from that file again, choose another checkpoint.save_dir."
        )
    elif options.restore_file == _LAST and not options.continue_once:
        _check_origin(start, model, last)
    if repeated := not restored and resets and resets == last.state.resets:
        logger.warning(
            f"{folder.last} comes from a run with {', '.join(resets)} already, so it is "
            "resumed with no reset. To reset it again, give it as checkpoint.restore_file with "
            "another checkpoint.save_dir."
        )
    if restored or repeated:
        start.options = replace(options, **dict.fromkeys(RESETS, False))  # type: ignore[arg-type]
    if not _renumbers(start.options):
        # The best may be ahead of the last, after a kill or a `cp`. It is still to be beaten.
        start.kept_until, start.spared = last.state.num_updates, folder.best


def _renumbers(options: CheckpointOptions) -> bool:
    """Returns whether updates or epochs start again, and with them the checkpoints' names."""
    return options.reset_optimizer or options.reset_dataloader


def _lies_in(folder: SaveDir, path: Path) -> bool:
    return path.parent.resolve() == folder.path.resolve()


def _read_last(folder: SaveDir) -> SavedRun:
    try:
        return read_run(folder.last)
    except InputError as error:
        way_out = "The folder has no whole checkpoint: to start anew, move that file away."
        if newest := folder.newest_whole():
            way_out = (
                f"The newest whole checkpoint is at update {newest[1]}. To go on from it, add "
                f"checkpoint.restore_file={newest[0]}"
            )
        raise InputError(f"{error} {way_out}") from None


def _began_with(folder: SaveDir, restore: Path) -> bool:
    """Returns whether the folder's last checkpoint comes from a run that was given this file."""
    try:
        recorded = read_run(folder.last).state.restored
    except InputError:
        return False
    if recorded is None:
        return False
    same_path = Path(recorded["path"]).resolve() == restore.resolve()
    # The run itself replaces and prunes the files of its own folder.
    if not recorded["content"] or not restore.exists() or (same_path and _lies_in(folder, restore)):
        return same_path
    return recorded["content"] == _digest(read_run(restore).content["model"])


def origin_of(model: Checkpoint, wanted: WantedModel) -> Origin:
    """Returns what a checkpoint records of the model that its run started from."""
    origin: Origin = {
        "source": str(wanted.path),
        "revision": model.revision,
        "blank": wanted.blank,
        "content": f"{_digest(model.weights)}/{model.vocabulary and model.vocabulary.blank}",
        "changes": wanted.changes.given(),
    }
    if earlier := RunState.of(read_own_file(origin["source"])).origin:
        origin["first"] = earlier.get("first") or [earlier["source"], earlier["revision"]]
    return origin


def inherited_clips(source: str, resumes: bool) -> str:
    """Returns `RunState.trained` of the model that a run starts from."""
    state = RunState.of(read_own_file(source))
    if state.num_updates and not state.trained and not resumes:
        logger.warning(
            f"{source} is too old to record its training clips. If any of them is in a validation "
            "split now, that score will be too good."
        )
    return state.trained


def _digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].contiguous().numpy().data)
    return digest.hexdigest()


def _check_changes(changes: Changes, saved: SavedRun, exactly: bool) -> None:
    """Refuses to change a saved model's shape. With `exactly`, an unset option counts too."""
    origin = saved.state.origin
    then, now = origin["changes"] if origin else {}, changes.given()
    for key in asdict(Changes()) if exactly else now:
        if then.get(key) != now.get(key):
            old, new = (f"{x[key]}" if key in x else "unset" for x in (then, now))
            raise InputError(
                f"{saved.path} is from a run in which model.{key} was {old}, and now it is {new}. "
                "To resume that run, set it back. For a new one, choose another "
                "checkpoint.save_dir, and give the model to start from as model.w2v_path."
            )


def _check_origin(start: StartingPoint, wanted: WantedModel, last: SavedRun) -> None:
    """Refuses to go on with a run that started from another model than the wanted one."""
    options, is_first = start.options, start.state.round == 1
    key = "checkpoint.finetune_from_model" if options.finetune_from_model else "model.w2v_path"
    source = options.finetune_from_model or wanted.path
    is_last = not source or Path(source).resolve() == last.path.resolve()
    _check_changes(wanted.changes, last, exactly=is_first and not is_last)
    if not source or is_last or (not is_first and start.folder.is_own(source)):
        return
    origin, blank = last.state.origin, wanted.blank
    # A branch on the hub may have moved on since, and is still what the user asked for.
    if origin and is_hub_name(source) and (source, blank) == (origin["source"], origin["blank"]):
        return
    ways_out = (
        f"To train this one, choose another checkpoint.save_dir (--out). To resume that run, set "
        f"{key} back, or add checkpoint.restore_file={last.path.absolute()}"
    )
    try:
        model = wanted.changes.load(source, blank)
    except InputError as error:
        if origin and os.path.abspath(source) != os.path.abspath(origin["source"]):
            raise InputError(
                f"{last.path} is from a run that started from {origin['source']}, and "
                f"{key}={source} cannot be read to compare the two: {error} {ways_out}"
            ) from None
        logger.info(f"{key} is not needed to resume, and was not compared: {error}")
        return
    if origin is None:
        if model.architecture != parse_header(last.content[HEADER], last.path).architecture:
            raise InputError(f"{last.path} is another network than {key}={source}. {ways_out}")
        logger.warning(
            f"{last.path} does not record the model that it started from, so it is used "
            f"whether or not that was {source}. For a new run, choose another checkpoint.save_dir."
        )
    elif origin_of(model, wanted)["content"] != origin["content"]:
        began = origin["source"] + (" as it was then" if source == origin["source"] else "")
        raise InputError(
            f"{last.path} is from a run that started from {began}, and {key}={source} is another "
            f"model{', or has another model.blank' * (blank != origin['blank'])}. {ways_out}"
        )


def changed_symbols(saved: SavedRun, vocabulary: Vocabulary) -> list[str] | None:
    """Returns None for the checkpoint's own dictionary, or the symbols that only one side has."""
    trained = parse_header(saved.content[HEADER], saved.path).vocabulary
    assert trained is not None
    old, new = (list(map(tidy, x.symbols)) for x in (trained, vocabulary))
    return None if old == new else sorted(set(old) ^ set(new))


def check_dictionary(saved: SavedRun, vocabulary: Vocabulary) -> None:
    """Refuses to resume a checkpoint with another dictionary."""
    if (changed := changed_symbols(saved, vocabulary)) is not None:
        raise InputError(
            f"{saved.path} was trained with another dictionary "
            f"({'only one has ' + ' '.join(changed[:20]) if changed else 'the order differs'}), so "
            "it cannot be resumed. Restore the dictionary, or give this file as model.w2v_path "
            f"with a new checkpoint.save_dir or with task.round={saved.state.round + 1}: shared "
            "symbols then keep their weights."
        )


def resume(
    start: StartingPoint,
    step: Step,
    scheduler: Scheduler,
    options: RunOptions,
    data: DataComparison,
    epochs: Epochs,
) -> bool:
    """Restores all but the weights, which came with the model, as far as no reset prevents it.

    Returns whether the resumed update has been validated as this run would.
    """
    if len(set(step.parallel.gather(start.saved is None))) > 1:
        raise InputError(f"Only some ranks see {start.folder.last}. Put save_dir on a shared disk.")
    if (saved := start.saved) is None:
        return False
    state, old, resets, validated = start.state, saved.state, start.options, False
    assert state.best_metric is not None and old.best_metric is not None
    data.resume(saved, state.best_metric, options.schedule, resets)
    comparable = not state.best_metric.differs_from(old.best_metric)
    state.origin, state.writes, state.round = old.origin, old.writes, old.round
    if not (resets.reset_optimizer and options.schedule.warmup_steps is not None):
        state.training_time = old.training_time
    if not resets.reset_optimizer:
        _restore_optimizer(saved, step)
        if not resets.reset_lr_scheduler:
            _restore_scheduler(saved, scheduler, options, comparable)
            state.pace = old.pace
        state.num_updates, state.history = old.num_updates, old.history
        if comparable:
            state.patience = old.patience
        if start.from_last:
            splits = options.data.valid_splits
            state.mid_validation = bool(splits and old.mid_validation)
            # A split may have been added since, or a signal may have cut the validation short.
            whole = state.validations.keys() >= set(splits[1:])
            validated = comparable and old.val_loss is not None and whole
    if not resets.reset_dataloader:
        epochs.load_state_dict(old.train_iterator)
    logger.info(f"resuming {saved.path} at update {state.num_updates}")
    return validated


def _restore_optimizer(saved: SavedRun, step: Step) -> None:
    name = saved.content["optimizer_history"][-1]["optimizer_name"]
    if name != step.optimizer.name:
        raise InputError(
            f"{saved.path} was trained with the optimizer {name}, not {step.optimizer.name}. Set "
            "checkpoint.reset_optimizer=true to start that anew."
        )
    if "last_optimizer_state" in saved.content:
        step.load_state_dict(saved.content["last_optimizer_state"])


def _restore_scheduler(
    saved: SavedRun, scheduler: Scheduler, options: RunOptions, comparable: bool
) -> None:
    """Restores a scheduler of the same kind. It forgets a best score that cannot be compared."""
    old, new = ((x["lr_scheduler"] or {}).get("_name") for x in (saved.config, options.config))
    if old == new:
        stored = saved.content["optimizer_history"][-1]["lr_scheduler_state"]
        fresh = {} if comparable else {"best": scheduler.state_dict().get("best")}
        scheduler.load_state_dict({**stored, **fresh})
