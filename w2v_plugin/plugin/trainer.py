"""The trainer that fairseq's training loop drives for our task, in place of its own."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
from typing import Any

import numpy as np
import torch
from fairseq import checkpoint_utils, metrics

from w2v_plugin import devices
from w2v_plugin.checkpoints.native import read_state, write_state
from w2v_plugin.data.batches import Batch, PackedSplit
from w2v_plugin.errors import InputError
from w2v_plugin.nn.cache import FeatureCache
from w2v_plugin.plugin import briefing, state
from w2v_plugin.plugin.criterion import StaticCtcCriterion
from w2v_plugin.plugin.iterator import EpochIterator
from w2v_plugin.plugin.launch import STOPPED
from w2v_plugin.plugin.ledger import Ledger
from w2v_plugin.plugin.model import StaticWav2VecCtc
from w2v_plugin.plugin.parallel import spread
from w2v_plugin.plugin.setup import Setup
from w2v_plugin.plugin.task import EAGER_SHAPES, StaticAudioFinetuningTask
from w2v_plugin.plugin.updater import Updater

logger = logging.getLogger(__name__)

_CACHE_GB = 1.0


class StaticTrainer:
    """The public methods are those that `fairseq_cli.train` and `checkpoint_utils` call."""

    always_call_state_dict_during_save_checkpoint = False

    def __init__(
        self,
        setup: Setup,
        cfg: Any,
        task: StaticAudioFinetuningTask,
        model: StaticWav2VecCtc,
        criterion: StaticCtcCriterion,
        quantizer: None = None,
    ) -> None:
        self.setup, self.cfg, self.task = setup, cfg, task
        self.model, self.criterion = model, criterion
        self.data_parallel_rank = setup.rank
        self.should_save_checkpoint_on_current_rank = setup.rank == 0
        self.checkpoint_suffix = cfg.checkpoint.checkpoint_suffix or ""
        self._tune_model()
        self.parallel = spread(model, setup, cfg)
        self.updater = Updater(cfg, self.parallel)
        least_scale = self.updater.scale.least if self.updater.scale else None
        self.ledger = Ledger(self.parallel, cfg.optimization.clip_norm, least_scale)
        task.post_validate = briefing.Listener(model, criterion.examples)

        self._epochs = self._iterator(cfg.dataset.train_subset, training=True)
        self._validation: dict[str, EpochIterator] = {}
        if not cfg.dataset.disable_validation:
            for name in cfg.dataset.valid_subset.split(","):
                self._validation[name] = self._iterator(name, training=False)
        self._wrapped_frozen: bool | None = None
        self._gathered: dict[str, Any] = {}
        self._planned = self._terminated = False
        self._started = time.time()
        self._set_num_updates(0)
        metrics.log_start_time("wall", priority=790, round=0)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))

    def _tune_model(self) -> None:
        setup, network = self.setup, self.model.w2v_encoder
        network.w2v_model.skips_dropped_layers = setup.devices == 1 and not setup.traced
        size = self.cfg.task.feature_cache_gb
        if network.regularisation.feature_grad_mult and size:
            raise InputError("task.feature_cache_gb needs a frozen extractor: feature_grad_mult=0.")
        if not (setup.on_xla or network.regularisation.feature_grad_mult):
            limit = int(1e9 * (_CACHE_GB if size is None else size))
            extractor = network.w2v_model.feature_extractor
            self.model.feature_cache = FeatureCache(extractor, network.architecture, limit)
        if setup.compiled:
            # Each shape is compiled frozen, unfrozen and for validation.
            torch._dynamo.config.recompile_limit = 8 * (self.cfg.task.max_shapes or 1)
            network.compile_regions()
            loss = self.criterion.clip_losses
            self.criterion.clip_losses = torch.compile(loss, fullgraph=True, dynamic=False)

    def _iterator(self, name: str, training: bool) -> EpochIterator:
        options, setup = self.cfg.dataset, self.setup
        batching = self.task.batching(
            options.max_tokens if training else options.max_tokens_valid,
            options.batch_size if training else options.batch_size_valid,
            max_shapes=1 if setup.traced else EAGER_SHAPES,
            devices=setup.devices,
            rank=None if setup.on_xla else setup.rank,
            with_keys=self.model.feature_cache is not None,
        )
        data = PackedSplit(name, self.task.dataset(name), batching, training)
        return EpochIterator(data, self.cfg.common.seed, options.num_workers)

    # Steps

    def train_step(self, samples: list[Batch]) -> dict[str, Any]:
        with metrics.aggregate("train"):
            self._update(samples)
            # On a CPU there is nothing to wait for, so a fault is seen at once.
            if (
                self.setup.device.type == "cpu"
                or not self._num_updates % self.cfg.common.log_interval
            ):
                self.ledger.settle()
        return {}

    def _update(self, samples: list[Batch]) -> None:
        setup, parallel = self.setup, self.parallel
        entropy = [self.cfg.common.seed, self._num_updates, setup.rank]
        devices.seed_device(setup.device, int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        self._set_training(True)
        if self._wrapped_frozen != self.model.frozen:
            self._wrapped_frozen = self.model.frozen
            parallel.rewrap()
        self.updater.begin()
        clip_losses, sample_size = [], 0
        for number, batch in enumerate(samples, 1):
            with parallel.accumulating(number < len(samples)):
                with devices.autocast(setup.device, setup.dtype):
                    loss, size, log = self.criterion(parallel.wrapped, parallel.upload(batch))
                self.updater.backward(loss)
            del loss
            clip_losses.append(log["clip_losses"])
            sample_size += size
            self.updater.end_batch(clip_losses[-1])
        result = self.updater.step(sample_size)
        devices.finish_step(setup.device)
        self._set_num_updates(self._num_updates + 1)
        self.ledger.add(self._num_updates, result, sample_size, samples, clip_losses)

    @torch.no_grad()
    def valid_step(self, sample: Batch) -> None:
        self._set_training(False)
        with metrics.aggregate("valid"):
            with devices.autocast(self.setup.device, self.setup.dtype):
                *_, log = self.criterion(self.model, self.parallel.upload(sample))
            self.criterion.reduce_metrics(self.parallel.gather(log))
        self.ledger.restart_clock()

    def _set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)
            self.criterion.train(training)

    def after_update(self) -> None:
        if self._epochs.end_of_epoch() or self.finished:
            self.ledger.settle()
        if not self.finished and any(self.parallel.gather(self._terminated)):
            logger.warning(f"SIGTERM: saving at update {self._num_updates}; rerun to resume")
            checkpoint_utils.save_checkpoint(self.cfg.checkpoint, self, self._epochs, None)
            self.parallel.gather(None)  # a launcher kills the rest when one rank has ended
            raise SystemExit(STOPPED)

    # Epochs

    def get_train_iterator(self, *_: Any, **__: Any) -> EpochIterator:
        return self._epochs

    def get_valid_iterator(self, subset: str) -> EpochIterator:
        return self._validation[subset]

    def begin_epoch(self, epoch: int) -> None:
        if not self._planned:
            self._planned = True
            briefing.show_plan(self.cfg, self.setup, self.model, self._epochs)
            for validation in self._validation.values():
                briefing.show_validation_plan(validation.data)
        self.updater.scheduler.step_begin_epoch(epoch)
        self._set_num_updates(self._num_updates)
        self.ledger.restart_clock()

    def begin_valid_epoch(self, epoch: int) -> None:
        self.ledger.settle()

    def lr_step(self, epoch: int, val_loss: float | None = None) -> float:
        self.updater.scheduler.step(epoch, val_loss)
        self._set_num_updates(self._num_updates)
        return self.get_lr()

    def get_lr(self) -> float:
        return self.updater.optimizer.get_lr()

    def get_model(self) -> StaticWav2VecCtc:
        return self.model

    def get_num_updates(self) -> int:
        return self._num_updates

    def _set_num_updates(self, count: int) -> None:
        self._num_updates = count
        self.model.set_num_updates(count)
        self.updater.scheduler.step_update(count)
        metrics.log_scalar("num_updates", count, weight=0, priority=200)
        metrics.log_scalar("lr", self.get_lr(), weight=0, priority=300)

    @property
    def finished(self) -> bool:
        return 0 < self.cfg.optimization.max_update <= self._num_updates

    def cumulative_training_time(self) -> float:
        """The same on all ranks where it decides when to stop."""
        elapsed = time.time() - self._started
        return (
            self.parallel.gather(elapsed)[0] if self.cfg.optimization.stop_time_hours else elapsed
        )

    # Checkpoints

    def consolidate_optimizer(self) -> None:
        """The one call before a save that every rank makes."""
        self.ledger.settle()
        self._gathered = state.gather_state(self.cfg, self.task, self.updater, self._num_updates)

    def save_checkpoint(self, filename: str, extra_state: dict[str, Any]) -> None:
        gathered, self._gathered = self._gathered, {}
        gathered["extra_state"].update(extra_state, training_time=time.time() - self._started)
        write_state(gathered, filename)
        self.ledger.restart_clock()

    def load_checkpoint(
        self,
        filename: str,
        reset_optimizer: bool = False,
        reset_lr_scheduler: bool = False,
        optimizer_overrides: Any = None,
        reset_meters: bool = False,
    ) -> dict[str, Any] | None:
        found = self.parallel.gather(os.path.exists(filename))
        if not any(found):
            return None
        if not all(found):
            raise InputError(f"Only some ranks see {filename}. Put save_dir on a shared disk.")
        saved = read_state(filename)
        state.check_dictionary(saved, filename, self.task.vocabulary)
        if not reset_optimizer:
            with_schedule = not reset_lr_scheduler
            self._set_num_updates(
                state.restore_optimizer(saved, filename, self.updater, with_schedule)
            )
        self._started -= saved["extra_state"]["training_time"]
        logger.info(f"resuming {filename} at update {self._num_updates}")
        return saved["extra_state"]
