"""Writes a run's log in fairseq's format, and fits hydra's logging to a terminal."""

from __future__ import annotations

import contextlib
import logging
import logging.config
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fairseq import metrics
from fairseq.data.iterators import CountingIterator
from fairseq.logging import progress_bar
from omegaconf import OmegaConf

from w2v_plugin.batching.batch import Batch
from w2v_plugin.run.progress import TerminalHandler
from w2v_plugin.train.metrics import Update
from w2v_plugin.train.objective import LogOutput
from w2v_plugin.train.settings import StepSettings

logger = logging.getLogger(__name__)
stock_logger = logging.getLogger("fairseq_cli.train")  # for the lines that stock writes too

_EPOCH, _INTERVAL = "train", "train_inner"  # fairseq's tags


def logging_config(hydras: Any, common: Any, format_typed: bool) -> dict[str, Any]:
    """Returns hydra's logging with a file that takes any text. Call it in hydra's folder.

    A terminal gets a bar and the essentials. A YAML file's `log_format` is that of the log file,
    but one that is typed is meant to be seen.
    """
    settings: Any = OmegaConf.to_container(hydras, resolve=True)
    handlers = settings.get("handlers", {})
    files = [handler for handler in handlers.values() if "filename" in handler]
    for file in files:
        file.update(filename=os.path.abspath(file["filename"]), errors="backslashreplace")
        file.setdefault("encoding", "utf-8")
    plain = common.no_progress_bar or (format_typed and common.log_format != "tqdm")
    if files and "console" in handlers and sys.stdout.isatty() and not plain:
        handlers["console"] = {"class": f"{TerminalHandler.__module__}.{TerminalHandler.__name__}"}
        if common.log_format in (None, "tqdm"):
            common.log_format = "json"
        logging.config.dictConfig(settings)
        logger.info(f"the whole log is in {files[0]['filename']}")
    return settings


class FairseqLog:
    """The loop's `Log`, through fairseq's meters and its writers of JSON, TensorBoard and more."""

    def __init__(
        self, cfg: Any, settings: StepSettings, task: Any, model: Any, criterion: Any
    ) -> None:
        self._cfg, self._settings = cfg, settings
        self._task, self._model, self._criterion = task, model, criterion
        metrics.reset()
        metrics.log_start_time("wall", priority=790, round=0)
        if cfg.common.log_file:
            handler = logging.FileHandler(cfg.common.log_file)
            progress_bar.logger.handlers, stock_logger.handlers = [handler], [handler]

    def _bar(self, items: CountingIterator, epoch: int, prefix: str | None = None) -> Any:
        """Returns fairseq's writer for one pass. Only rank 0 writes to trackers."""
        common, folder = self._cfg.common, self._cfg.checkpoint.save_dir
        trackers = {
            "aim_repo": common.aim_repo,
            "aim_run_hash": common.aim_run_hash,
            "aim_param_checkpoint_dir": folder,
            "wandb_project": common.wandb_project,
            "wandb_run_name": os.environ.get("WANDB_NAME", os.path.basename(folder)),
            "azureml_logging": common.azureml_logging and prefix is None,
        }
        return progress_bar.progress_bar(
            items,
            log_format=common.log_format,
            log_interval=common.log_interval,
            epoch=epoch,
            prefix=prefix,
            default_log_format="simple" if common.no_progress_bar else "tqdm",
            **(trackers if self._settings.rank == 0 else {}),
        )

    def _to_tensorboard(self, stats: dict[str, Any], tag: str) -> None:
        if self._settings.rank == 0 and (folder := self._cfg.common.tensorboard_logdir):
            silent = progress_bar.NoopProgressBar([])
            progress_bar.TensorboardProgressBarWrapper(silent, folder).print(stats, tag)

    def follow_epoch(
        self, epoch: int, updates: Iterable[list[Batch]], done: int, left: int
    ) -> Iterator[list[Batch]]:
        self._training = self._bar(CountingIterator(updates, done, done + left), epoch)
        self._training.update_config(OmegaConf.to_container(self._cfg))
        self._epoch = epoch
        stock_logger.info("Start iterating over samples")
        return iter(self._training)

    def add_updates(self, updates: Sequence[Update], seconds: float) -> None:
        with metrics.aggregate(_EPOCH), metrics.aggregate(_INTERVAL):
            for update in updates:
                if self._settings.loss_scaling:
                    metrics.log_scalar("loss_scale", update.scale, weight=0, priority=700, round=4)
                if not update.is_finite:
                    metrics.log_scalar_sum("skipped_updates", 1, priority=710)
                    continue
                self._task.reduce_metrics(update.logs, self._criterion)
                metrics.log_scalar("gnorm", update.norm, priority=400, round=3)
                if self._settings.clip_norm > 0:
                    clipped = update.norm > self._settings.clip_norm
                    metrics.log_scalar("clip", 100.0 * clipped, priority=500, round=1)
            audio = sum(update.seconds for update in updates)
            metrics.log_scalar("audio_s_per_s", audio / seconds, seconds, priority=80, round=2)
            metrics.log_scalar("ups", len(updates) / seconds, seconds, priority=100, round=2)

    def write_interval(self, num_updates: int, lr: float, counters: dict[str, int]) -> None:
        stats = self._take_means(_INTERVAL, num_updates, lr, counters)
        self._training.log(stats, tag=_INTERVAL, step=num_updates)

    def write_epoch(self, num_updates: int, lr: float, counters: dict[str, int]) -> None:
        stock_logger.info(f"end of epoch {self._epoch} (average epoch stats below)")
        stats = self._take_means(_EPOCH, num_updates, lr, counters)
        self._training.print(stats, tag=_EPOCH, step=num_updates)

    def _take_means(
        self, tag: str, num_updates: int, lr: float, counters: dict[str, int]
    ) -> dict[str, Any]:
        """Returns the means since the last line of this tag, and starts them anew."""
        with metrics.aggregate(tag):
            metrics.log_scalar("num_updates", num_updates, weight=0, priority=200)
            metrics.log_scalar("lr", lr, weight=0, priority=300)
            for priority, (name, count) in enumerate(counters.items(), 900):
                metrics.log_scalar(name, count, weight=0, priority=priority)
        stats = metrics.get_smoothed_values(tag)
        stats["wall"] = round(metrics.get_meter("default", "wall").elapsed_time, 0)
        metrics.reset_meters(tag)
        self._to_tensorboard(stats, tag)
        return stats

    @contextlib.contextmanager
    def follow_validation(
        self, split: str, epoch: int, batches: Iterable[Batch], count: int
    ) -> Iterator[Iterable[Batch]]:
        stock_logger.info(f'begin validation on "{split}" subset')
        items = CountingIterator(batches, 0, count)
        self._validating = self._bar(items, epoch, f"valid on '{split}' subset")
        with metrics.aggregate(new_root=True) as self._means:
            yield self._validating

    def add_validation(self, logs: list[LogOutput]) -> None:
        self._task.reduce_metrics(logs, self._criterion)

    def validation_stats(self) -> dict[str, Any]:
        stats = self._means.get_smoothed_values()
        self._task.post_validate(self._model, stats, self._means)
        return stats

    def write_validation(self, split: str, stats: dict[str, Any]) -> None:
        self._validating.print(stats, tag=split, step=stats["num_updates"])
        # Under its own name, a validation on `train` would be drawn into the training's curves.
        self._to_tensorboard(stats, f"valid_on_{split}" if split in (_EPOCH, _INTERVAL) else split)
