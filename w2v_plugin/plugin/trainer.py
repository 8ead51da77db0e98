"""The trainer that fairseq's training loop drives for our task, in place of its own."""

from __future__ import annotations

import logging
import os
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fairseq import metrics

from w2v_plugin.batching.augmentation import Augmentation
from w2v_plugin.batching.batch import Batch
from w2v_plugin.batching.packed_split import PackedSplit
from w2v_plugin.checkpoints.judge import judge_of
from w2v_plugin.checkpoints.native import read_state, write_state
from w2v_plugin.corpus.selection import Mix, Reason, ScoredSplit, describe_excess, left_out_of_part
from w2v_plugin.corpus.split import AnySplit, Split, join, parts_of
from w2v_plugin.decode.scoring import find_overlaps
from w2v_plugin.errors import InputError
from w2v_plugin.plugin import meters, state
from w2v_plugin.plugin.augmentation import augmentation_of
from w2v_plugin.plugin.criterion import StaticCtcCriterion
from w2v_plugin.plugin.global_batch import divide
from w2v_plugin.plugin.iterator import EpochIterator
from w2v_plugin.plugin.legacy_ddp import LegacyDdp
from w2v_plugin.plugin.model import StaticWav2VecCtc
from w2v_plugin.plugin.optimizers import build_optimizer
from w2v_plugin.plugin.resume import Start
from w2v_plugin.plugin.run_data import RunData
from w2v_plugin.plugin.saves import Saves
from w2v_plugin.plugin.setup import schedule_of
from w2v_plugin.plugin.subsets import mix_of, train_splits, valid_splits
from w2v_plugin.plugin.task import COMPILED_SHAPES, EAGER_SHAPES, StaticAudioFinetuningTask
from w2v_plugin.train.features import Features
from w2v_plugin.train.history import History
from w2v_plugin.train.kernels import hardware_for
from w2v_plugin.train.memory import MemoryModel, memory_for_a_step
from w2v_plugin.train.metrics import DeferredMetrics
from w2v_plugin.train.parallel import parallelize
from w2v_plugin.train.profile import Profile
from w2v_plugin.train.progress import Progress
from w2v_plugin.train.rehearsal import ClipTooLong, TooLarge
from w2v_plugin.train.settings import Settings
from w2v_plugin.train.start import start
from w2v_plugin.train.step import Step
from w2v_plugin.train.validation import ValidationReporter, capture_validation, for_scoring

logger = logging.getLogger(__name__)


class StaticTrainer:
    """The public methods are those that `fairseq_cli.train` and `checkpoint_utils` call."""

    always_call_state_dict_during_save_checkpoint = False

    def __init__(
        self,
        settings: Settings,
        beginning: Start,
        cfg: Any,
        task: StaticAudioFinetuningTask,
        model: StaticWav2VecCtc,
        criterion: StaticCtcCriterion,
        quantizer: None = None,
    ) -> None:
        self.settings, self.cfg, self.task = settings, cfg, task
        self.model, self.criterion = model, criterion
        if cfg.checkpoint.best_checkpoint_metric == "per" and not criterion.scorer.phones:
            raise InputError("best_checkpoint_metric=per is for labels of phones. Use wer or cer.")
        self.data_parallel_rank = settings.rank
        self.should_save_checkpoint_on_current_rank = settings.rank == 0
        self.checkpoint_suffix = cfg.checkpoint.checkpoint_suffix or ""
        self.parallel = parallelize(model.w2v_encoder, settings, legacy_ddp=LegacyDdp)
        optimizer, self.scheduler = build_optimizer(cfg, self.parallel)
        self.step = Step(optimizer)
        self.step.specialise(bool(settings.compile))
        # A resumed run keeps what its start chose, or it would round and pack otherwise.
        before = beginning.step or {}
        before = self.parallel.gather(before if before.get("for") == self._basis() else {})[0]
        self._may_merge = before.get("may_merge", True)
        self._undecided = settings.compile is None and before.get("specialised") is None
        self.features = Features(model.w2v_encoder, settings, cfg.task.feature_cache_gb)
        self.deferred = DeferredMetrics(self.parallel)
        self._validate = capture_validation(self.step, criterion.scorer)
        task.post_validate = self._after_validation

        # These are small, so a fault in them shows before the wait for the training splits.
        self._augmentation = augmentation_of(cfg.task)
        held_out = [] if cfg.dataset.disable_validation else valid_splits(cfg)
        valid = [task.dataset(name, strict=name in train_splits(cfg)) for name in held_out]
        train = [task.dataset(name, strict=True) for name in train_splits(cfg)]
        task.refuse_mistakes(train, valid)
        training = join(train)
        memory = min(self.parallel.gather(memory_for_a_step(settings)))
        self._fitting = MemoryModel(model.w2v_encoder, settings).longest_clip(training, memory)
        self.epochs = self._iterator(training, True)
        self._validation = {x.name: self._iterator(self._for_scoring(x), False) for x in valid}
        self._data = RunData(cfg, train, valid, task.skipped_checks)  # the bad clips are known now
        texts = [task.label_dir / f"{name}.{task.labels}" for name in train_splits(cfg)]
        lm, scorer = cfg.criterion.wer_kenlm_model, criterion.scorer
        scorer.overlaps = find_overlaps(valid, task.vocabulary, texts, lm, scorer.decoder)
        if settings.compile is None and before.get("specialised"):
            for loader in self._loaders:  # in the order of the first start, for the same batches
                loader.reshape(self._for_compiling(loader.data))
            self.step.specialise(True)
        self._reporter = ValidationReporter(criterion.scorer, self._validation)
        self._log_interval = cfg.common.log_interval
        self._gathered: dict[str, Any] = {}
        self._profile: Profile | None = None
        self._planned = False
        self._position = 0  # in the epoch, after the last whole update
        self._subset = ""  # being validated
        self._started = time.time()
        self._set_num_updates(0)
        metrics.log_start_time("wall", priority=790, round=0)
        draws = settings.rank == 0 and not cfg.checkpoint.no_save
        picture = beginning.folder.path / f"curves{self.checkpoint_suffix}.png" if draws else None
        self.progress = Progress(picture, shown=settings.rank == 0, splits=list(self._validation))
        self._schedule = schedule_of(cfg)
        self.saves = Saves(self, beginning, state.judge_for(cfg, task))

    @property
    def _loaders(self) -> list[EpochIterator]:
        return [self.epochs, *self._validation.values()]

    def _basis(self) -> list[Any]:
        """What the start's choices rest on: the kind of device, their number, and the length."""
        device, limits = self.settings.backend.describe(), self.cfg.optimization
        return [device, self.settings.devices, limits.max_update, limits.max_epoch]

    def _shaping(self, training: bool, compiled: bool) -> dict[str, Any]:
        """The fields of `Batching` that depend on the kind of step."""
        own = self.cfg.task.max_shapes
        hardware, compiles = hardware_for(self.parallel, training, bool(own), compiled)
        usual = COMPILED_SHAPES if compiles else EAGER_SHAPES
        return {"hardware": hardware, "max_shapes": own or usual}

    def _for_compiling(self, data: PackedSplit) -> PackedSplit:
        batching = replace(data.batching, **self._shaping(data.training, compiled=True))
        replanned = PackedSplit(data.name, data.split, batching, data.training)
        replanned.cache = data.cache
        return replanned

    def _for_scoring(self, split: Split) -> ScoredSplit:
        settings, rank = self.settings, self.settings.rank
        ranks = 1 if settings.backend.drives_all_devices else settings.devices
        encoder = self.parallel.network.architecture
        scored = for_scoring(split, encoder, rank, ranks, self.parallel.gather)
        self.task.bad_clips.note(split, sorted(split.unreadable.items()), rank > 0, scored=True)
        return scored

    def _iterator(self, split: AnySplit, training: bool) -> EpochIterator:
        data, threads = self._packed(split, training), self.cfg.dataset.num_workers
        return EpochIterator(data, self.cfg.common.seed, threads, self.step.upload)

    def _packed(self, split: AnySplit, training: bool) -> PackedSplit:
        options, settings = self.cfg.dataset, self.settings
        batching = self.task.batching(
            options.max_tokens if training else options.max_tokens_valid,
            options.batch_size if training else options.batch_size_valid,
            **self._shaping(training, bool(settings.compile)),
            # Validation takes a clip's loss up to a length that training has shown to fit.
            fitting_samples=self._fitting if training else self._longest_trained(),
            devices=settings.devices,
            rank=None if settings.backend.drives_all_devices else settings.rank,
            mix=mix_of(self.cfg) if training else Mix(),
            augmentation=self._augmentation if training else Augmentation(),
        )
        if training:
            data = divide(self.cfg, split, batching, self.parallel, self._may_merge)
            self._check_left_out(data)
        else:
            data = PackedSplit(split.name, split, batching, training)
            self._check_best_metric(data)
        return data

    def _check_left_out(self, data: PackedSplit) -> None:
        if not 0 <= (most := self.task.cfg.max_left_out) <= 1:
            raise InputError(f"task.max_left_out={most:g} must be a share, from 0 to 1.")
        asked = [Reason.TOO_LONG, *[Reason.TOO_SHORT] * bool(data.batching.min_samples)]
        for part, own in parts_of(data.split):
            if error := describe_excess(part, left_out_of_part(data.left_out, own), most, asked):
                raise InputError(error)

    def _check_best_metric(self, data: PackedSplit) -> None:
        by_loss = self.cfg.checkpoint.best_checkpoint_metric in ("loss", "nll_loss")
        if by_loss and data.name == valid_splits(self.cfg)[0] and not data.has_loss.any():
            raise InputError(
                f"No clip of {data.name} has a loss: each is too long, or has more labels than "
                "frames. Set checkpoint.best_checkpoint_metric=wer."
            )

    def _longest_trained(self) -> int:
        data = self.epochs.data
        return int(data.split.samples[data.packed].max())

    # Steps

    def train_step(self, samples: list[Batch]) -> dict[str, Any]:
        self._set_training(True)
        for batch in samples:
            self.features.complete(batch)
        samples = [x.without(lost) for x, lost in zip(samples, self._lost(samples), strict=True)]
        with metrics.aggregate("train"):
            with self.parallel.exchanging():
                self.step.prepare(self.model.frozen)
                if self._profile:
                    self._profile.before_update()
                outcome = self.step(samples, self._num_updates)
            self._position = self.epochs.position
            self._set_num_updates(self._num_updates + 1)
            self.deferred.add(self._num_updates, outcome, samples)
            if self._profile:
                self._profile.after_update()
            # On a CPU there is nothing to wait for, so a fault is seen at once.
            if self.settings.backend.is_host or not self._num_updates % self._log_interval:
                self._flush()
        return {}

    def _lost(self, batches: list[Batch]) -> list[list[int]]:
        """For each batch, the clips that any rank failed to decode. All must divide by one size."""
        shares, lost = self.parallel.gather([batch.unreadable for batch in batches]), []
        for batch, *parts in zip(batches, *shares, strict=True):
            faults = [fault for part in parts for fault in part]
            scored = isinstance(batch.split, ScoredSplit)
            self.task.bad_clips.note(batch.split, faults, self.settings.rank > 0, scored=scored)
            lost.append([clip for clip, _ in faults])
        return lost

    def _flush(self) -> None:
        self.progress.trained(self._num_updates, meters.log_updates(self.deferred), self.get_lr())

    def valid_step(self, sample: Batch) -> None:
        self.saves.stop_if_signalled()
        self._set_training(False)
        self.features.complete(sample)
        self._lost([sample])
        with self.parallel.exchanging():
            results = self.settings.backend.to_host(self._validate(sample.audio, sample.targets))
        with metrics.aggregate("valid"):
            meters.log_losses(self.parallel.gather(self.criterion.log(sample, *results)))
        self.deferred.restart_clock()

    def _after_validation(self, model: StaticWav2VecCtc, stats: dict[str, Any], _: Any) -> None:
        if "blanks" not in stats:
            raise InputError(
                f"dataset.max_valid_steps ends the validation on {self._subset} before any clip "
                "is scored. Raise it, or leave it unset."
            )
        unreached = len(self.task.dataset(self._subset)) - stats["clips_scored"]
        partial = {"clips_not_reached": unreached} if unreached else {}
        self.progress.validated(self._num_updates, self._subset, {**stats, **partial})
        frozen_until = model.freeze_updates if model.frozen else None
        self._reporter.report(self._subset, stats["blanks"], frozen_until)
        self.saves.validated_at = self._num_updates
        self.saves.mid_validation = self._subset != list(self._validation)[-1]
        if self._subset == next(iter(self._validation)):
            self.saves.score = stats[self.cfg.checkpoint.best_checkpoint_metric]

    def _set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)

    def log_counters(self) -> None:
        meters.log_counters(self.deferred)

    def after_update(self) -> None:
        if self.epochs.end_of_epoch() or self.finished:
            self._flush()
        self.progress.bar.move_to(self._num_updates, self._updates_left())

    def _updates_left(self) -> float:
        return max(0, self._schedule.updates_left(self.epochs, self._num_updates))

    def rewind(self) -> None:
        """Forgets the batches that were loaded for an update that was not made."""
        self.epochs.rewind(self._position)

    def end(self) -> None:
        self._flush()
        self.progress.bar.close()
        if self._profile:
            self._profile.finish()

    # Epochs

    def get_train_iterator(self, *_: Any, **__: Any) -> EpochIterator:
        return self.epochs

    def get_valid_iterator(self, subset: str) -> EpochIterator:
        self._subset = subset
        self.criterion.scorer.waiting.clear()  # of a validation that was cut short
        return self._validation[subset]

    def begin_epoch(self, epoch: int) -> None:
        self._position = self.epochs.position
        self.scheduler.step_begin_epoch(epoch)
        self._set_num_updates(self._num_updates)
        self.deferred.restart_clock()

    def start(self) -> None:
        """Plans and checks the run, once. Call it before an epoch is packed: it may repack."""
        if self._planned:
            return
        self._planned = True
        self._set_training(True)
        with self.parallel.exchanging():
            while not self._passes_checks():
                self._undecided = self.settings.compile is None
                for loader in self._loaders:
                    loader.reshape(self._packed(loader.data.split, loader.data.training))
                self._schedule = schedule_of(self.cfg)
        self._undecided = False
        self.saves.begin()
        self.progress.begin(self._num_updates, self._updates_left())
        if self.cfg.common.profile:
            folder = Path(self.cfg.checkpoint.save_dir, "profile")
            self._profile = Profile(self.settings, folder, self._updates_left())

    def _passes_checks(self) -> bool:
        """False if the memory ran out in batches over `max_tokens`, which are then made smaller."""
        replan = self._for_compiling if self._undecided else None
        rest = self._validate, self._schedule, self._num_updates, replan
        try:
            start(self.step, self.features, self._loaders, *rest)
        except ClipTooLong as error:
            logger.warning(f"{error}, so the run is planned again without its longest clips")
            self._fitting = error.samples
            return False
        except TooLarge:
            if not (self._may_merge and self.epochs.data.batching.is_merged):
                raise
            logger.warning("the merged batches ran out of memory, so the recipe's are used")
            self._may_merge = False
            return False
        return True

    def begin_valid_epoch(self, epoch: int) -> None:
        self.saves.mid_validation = True
        self.step.release()
        self._flush()
        self.progress.bar.say("validating")

    def lr_step(self, epoch: int, val_loss: float | None = None) -> float:
        """fairseq calls this last before it decides whether there is another epoch."""
        self.scheduler.step(epoch, val_loss)
        self._set_num_updates(self._num_updates)
        limits = self.cfg.optimization
        if 0 < limits.max_epoch < self.epochs.next_epoch_idx or self.get_lr() <= limits.stop_min_lr:
            if not self._planned:
                logger.info("optimization.max_epoch or stop_min_lr leaves nothing to train")
            self.saves.finish()
        return self.get_lr()

    def get_lr(self) -> float:
        return self.scheduler.optimizer.get_lr()

    def get_model(self) -> StaticWav2VecCtc:
        return self.model

    def get_num_updates(self) -> int:
        return self._num_updates

    def _set_num_updates(self, count: int) -> None:
        self._num_updates = count
        self.model.set_num_updates(count)
        self.scheduler.step_update(count)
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
        self._flush()
        self.progress.bar.say("saving")
        self.parallel.gather(None)
        with self.parallel.exchanging():
            self._gathered = state.gather_state(
                self.cfg, self.task, self.step, self.scheduler, self._num_updates
            )

    def save_checkpoint(self, filename: str, extra_state: dict[str, Any]) -> None:
        gathered, self._gathered = self._gathered, {}
        gathered["extra_state"].update(
            extra_state,
            **self.saves.extra_state(),
            training_time=time.time() - self._started,
            origin=self.task.origin,
            step=self._choices(),
            **self._data.extra_state(self._corpus(), self._num_updates),
            history=asdict(self.progress.history),
        )
        write_state(gathered, filename)
        self.deferred.restart_clock()

    def _choices(self) -> dict[str, Any]:
        """What the start has chosen, for a resume to keep."""
        chosen = self.settings.compile is None and not self._undecided
        specialised = self.step.specialised if chosen else None
        return {"for": self._basis(), "specialised": specialised, "may_merge": self._may_merge}

    def _corpus(self) -> dict[str, Any]:
        """For a model card."""
        data = self.epochs.data
        seconds = float(data.split.samples[data.packed].sum() / data.split.sample_rate)
        return {"splits": data.name, "clips": int(data.packed.sum()), "seconds": seconds}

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
        self._data.resume(saved, filename, self.saves.judge)
        extra = saved["extra_state"]
        self.task.origin = extra.get("origin")
        same_judge = not self.saves.judge.differs_from(judge_of(saved))
        if not reset_optimizer:
            if not reset_lr_scheduler:
                state.restore_schedule(saved, self.cfg, self.scheduler, same_judge)
            self._set_num_updates(state.restore_optimizer(saved, filename, self.step, same_judge))
            self.progress.history = History(**extra.get("history", {}))
            if Path(filename).resolve() == self.saves.start.folder.last.resolve():
                self.saves.saved_at = self._num_updates
                self.saves.mid_validation = bool(self._validation and extra.get("mid_validation"))
                # A split may have been added since, or a signal may have cut the validation short.
                scored = self.progress.history.scored(self._num_updates)
                whole = scored.issuperset(list(self._validation)[1:])
                if same_judge and extra["val_loss"] is not None and whole:
                    self.saves.validated_at = self._num_updates
        self._started -= extra["training_time"]
        logger.info(f"resuming {filename} at update {self._num_updates}")
        return extra
