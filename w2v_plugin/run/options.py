"""The options of a run as typed values, and the two things that fairseq does for the loop."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from w2v_plugin.batching.augmentation import Augmentation
from w2v_plugin.batching.batch import Batch
from w2v_plugin.batching.epochs import Epochs
from w2v_plugin.checkpoints.run_state import BestMetric
from w2v_plugin.corpus.selection import Mix
from w2v_plugin.run.global_batch import GlobalBatch
from w2v_plugin.train.metrics import Update
from w2v_plugin.train.objective import LogOutput


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """When a run validates, saves and ends, under fairseq's names. 0 turns an option off."""

    max_update: int
    max_epoch: int
    stop_time_hours: float
    stop_min_lr: float
    patience: int
    freeze_finetune_updates: int
    log_interval: int
    disable_validation: bool
    validate_after_updates: int
    validate_interval: int  # epochs
    validate_interval_updates: int
    max_valid_steps: int | None  # fairseq takes one more
    save_interval: int  # epochs
    save_interval_updates: int
    warmup_steps: int | None  # of the scheduler `planned`, and None under any other

    @property
    def has_limit(self) -> bool:
        return bool(self.max_update or self.max_epoch or self.stop_time_hours)

    def saves_at(self, updates: int, ended_epoch: int | None) -> bool:
        """Returns whether a save is due after this update, which may have ended an epoch."""
        return self._at_save_interval(updates) or _is_due(ended_epoch, self.save_interval)

    def validates_at(self, updates: int, ended_epoch: int | None) -> bool:
        """Returns whether a validation is due after this update."""
        return updates >= self.validate_after_updates and (
            self._at_save_interval(updates)
            or _is_due(updates, self.validate_interval_updates)
            or _is_due(ended_epoch, self.validate_interval)
        )

    def _at_save_interval(self, updates: int) -> bool:
        begun = updates >= self.validate_after_updates
        return begun and _is_due(updates, self.save_interval_updates)

    def updates_left(self, epochs: Epochs, done: int, batches_an_update: int) -> float:
        """Estimates the updates to come, as epochs differ a little. It may be infinite."""
        steps, each = len(epochs.steps), batches_an_update
        by_epochs = math.ceil((steps - epochs.position) / each)
        by_epochs += (self.max_epoch - epochs.epoch) * math.ceil(steps / each)
        left = min(
            self.max_update - done if self.max_update else math.inf,
            by_epochs if self.max_epoch else math.inf,
        )
        return max(0, left)


def _is_due(count: int | None, interval: int) -> bool:
    return count is not None and interval > 0 and not count % interval


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    """fairseq's `checkpoint` options on which files a run reads, writes and keeps."""

    save_dir: str = "checkpoints"
    checkpoint_suffix: str = ""
    restore_file: str = "checkpoint_last.pt"
    continue_once: str | None = None
    finetune_from_model: str | None = None
    reset_optimizer: bool = False
    reset_lr_scheduler: bool = False
    reset_meters: bool = False
    reset_dataloader: bool = False
    no_save: bool = False
    no_epoch_checkpoints: bool = False
    no_last_checkpoints: bool = False
    no_save_optimizer_state: bool = False
    save_interval: int = 1
    save_interval_updates: int = 0
    keep_interval_updates: int = -1
    keep_interval_updates_pattern: int = -1
    keep_last_epochs: int = -1
    keep_best_checkpoints: int = -1
    best_checkpoint_metric: str = "loss"
    maximize_best_checkpoint_metric: bool = False


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Which splits a run uses, and how they are cut into batches."""

    train_splits: Sequence[str]
    valid_splits: Sequence[str]  # none, if the run does not validate
    global_batch: GlobalBatch
    max_tokens: int | None
    batch_size: int | None
    max_tokens_valid: int | None
    batch_size_valid: int | None
    num_workers: int
    max_shapes: int | None
    max_left_out: float
    feature_cache_gb: float | None
    mix: Mix
    augmentation: Augmentation


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    schedule: Schedule
    data: DataOptions
    best_metric: BestMetric  # but for what the validation split adds to it
    profile: bool
    builds_lm: bool
    began: float  # when the command was given, by `time.time`
    validation_seed: int | None
    config: dict[str, Any]  # fairseq's whole configuration, which a checkpoint stores


class Scheduler(Protocol):
    """One of fairseq's learning-rate schedulers."""

    optimizer: Any  # with `get_lr`

    def step_begin_epoch(self, epoch: int) -> object: ...
    def step(self, epoch: int, val_loss: float | None = None) -> object: ...
    def step_update(self, num_updates: int) -> object: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class Log(Protocol):
    """The log in fairseq's format."""

    def follow_epoch(
        self, epoch: int, updates: Iterable[list[Batch]], done: int, left: int
    ) -> Iterator[list[Batch]]:
        """Starts an epoch that has made `done` updates, and passes its other updates through."""

    def add_updates(self, updates: Sequence[Update], seconds: float) -> None:
        """Adds updates that took so long to the means of the interval and of the epoch."""

    def write_interval(self, num_updates: int, lr: float, counters: dict[str, int]) -> None: ...
    def write_epoch(self, num_updates: int, lr: float, counters: dict[str, int]) -> None: ...

    def follow_validation(
        self, split: str, epoch: int, batches: Iterable[Batch], count: int
    ) -> contextlib.AbstractContextManager[Iterable[Batch]]:
        """Starts a validation's means, and passes its batches through."""

    def add_validation(self, logs: list[LogOutput]) -> None:
        """Adds all ranks' outputs for one validation batch."""

    def validation_stats(self) -> dict[str, Any]:
        """Returns the last validation's figures, after the task's `post_validate`."""

    def write_validation(self, split: str, stats: dict[str, Any]) -> None: ...
