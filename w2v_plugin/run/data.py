"""Loads a run's splits, and cuts them into batches that suit its devices and its step."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from w2v_plugin.batching.batch import Batch
from w2v_plugin.batching.epochs import Epochs
from w2v_plugin.batching.packed_split import PackedSplit
from w2v_plugin.checkpoints.run_state import BestMetric, CorpusSize, StepChoices
from w2v_plugin.corpus.selection import Reason, ScoredSplit, describe_excess, left_out_of_part
from w2v_plugin.corpus.split import AnySplit, Split, join, parts_of, role_of
from w2v_plugin.corpus.trained_clips import TrainedClips, clip_keys
from w2v_plugin.errors import InputError, counted, listed
from w2v_plugin.run.global_batch import divide
from w2v_plugin.run.options import RunOptions
from w2v_plugin.train.features import Features
from w2v_plugin.train.memory import MemoryModel, memory_for_a_step
from w2v_plugin.train.step import Step
from w2v_plugin.train.tuning import hardware_for
from w2v_plugin.train.validation import for_scoring

logger = logging.getLogger(__name__)

EAGER_SHAPES = 8
COMPILED_SHAPES = 3  # one for most clips, and two more if there are outliers


class RunData:
    """The loaders of a run.

    `before` is what the start of the run that it resumes chose. `trained` is `RunState.trained` of
    the weights that it starts with.
    """

    def __init__(
        self, step: Step, options: RunOptions, before: StepChoices | None, trained: str
    ) -> None:
        self._step, self._options, self._task = step, options.data, step.objective.task
        settings, gather, limits = step.settings, step.parallel.gather, options.schedule
        device = settings.backend.describe()
        self._basis = [device, settings.devices, limits.max_update, limits.max_epoch]
        before = gather(before if before and before["basis"] == self._basis else None)[0]
        specialised = before["specialised"] if before else None
        self.may_merge = before["may_merge"] if before else True
        self.undecided = settings.compile is None and specialised is None  # on the step's form
        self.features = Features(step.network, settings, options.data.feature_cache_gb)

        # The validation splits come first, so that an error in them shows at once.
        self.valid = [self._task.dataset(name) for name in options.data.valid_splits]
        self.train = [self._task.dataset(name) for name in options.data.train_splits]
        self._task.refuse_mistakes(self.train, self.valid)
        own = TrainedClips(clip_keys(split, self._task.data_dir) for split in self.train)
        earlier = TrainedClips.parse(trained)
        self.trained = earlier | own
        self.valid = [self._held_out(split, earlier - own) for split in self.valid]
        joined, memory = join(self.train), min(gather(memory_for_a_step(settings)))
        self.longest_fitting = MemoryModel(step.network, settings).longest_clip(joined, memory)
        self.training = self._loader(self._pack_for_training(joined))
        self.validation = {
            x.name: self._loader(self._pack_for_validation(self._scored(x))) for x in self.valid
        }
        self.best_metric = self._complete(options.best_metric)
        step.objective.criterion.find_seen_sentences(self.train, self.valid)
        if settings.compile is None and specialised:
            for loader in self.loaders:  # in the order of the first start, for the same batches
                loader.reshape(self.for_compiling(loader.data))
            step.specialise(True)

    @property
    def loaders(self) -> list[Epochs]:
        return [self.training, *self.validation.values()]

    def batches_an_update(self, epoch: int) -> int:
        return self.update_freq[min(epoch, len(self.update_freq)) - 1]

    def finish_loading(self, batches: Sequence[Batch]) -> list[Batch]:
        """Extracts the features that the loader lacked, and notes any rank's unreadable clips."""
        for batch in batches:
            self.features.complete(batch)
        shares, done = self._step.parallel.gather([batch.unreadable for batch in batches]), []
        for batch, *parts in zip(batches, *shares, strict=True):
            faults = [fault for part in parts for fault in part]
            scored, quiet = isinstance(batch.split, ScoredSplit), self._step.settings.rank > 0
            self._task.bad_clips.note(batch.split, faults, quiet, scored=scored)
            done.append(batch.without([clip for clip, _ in faults]))
        return done

    def size(self) -> CorpusSize:
        data = self.training.data
        seconds = float(data.split.samples[data.packed].sum() / data.split.sample_rate)
        return {"splits": data.name, "clips": int(data.packed.sum()), "seconds": seconds}

    def choices(self) -> StepChoices:
        chosen = self._step.settings.compile is None and not self.undecided
        specialised = self._step.specialised if chosen else None
        return {"basis": self._basis, "specialised": specialised, "may_merge": self.may_merge}

    def repack(self) -> None:
        """Packs every split again, after `longest_fitting` or `may_merge` has changed."""
        self.undecided = self._step.settings.compile is None
        self.training.reshape(self._pack_for_training(self.training.data.split))
        for loader in self.validation.values():
            loader.reshape(self._pack_for_validation(loader.data.split))

    def for_compiling(self, data: PackedSplit) -> PackedSplit:
        """Returns a split in the shapes that suit a compiled step."""
        batching = replace(data.batching, **self._shaping(data.training, compiled=True))
        replanned = PackedSplit(data.name, data.split, batching, data.training)
        replanned.cache = data.cache
        return replanned

    def _loader(self, data: PackedSplit) -> Epochs:
        return Epochs(data, self._step.settings.seed, self._options.num_workers, self._step.upload)

    def _shaping(self, training: bool, compiled: bool) -> dict[str, Any]:
        """Returns the fields of `Batching` that depend on the devices and the kind of step."""
        own, settings = self._options.max_shapes, self._step.settings
        hardware, compiles = hardware_for(self._step.parallel, training, bool(own), compiled)
        return {
            "hardware": hardware,
            "max_shapes": own or (COMPILED_SHAPES if compiles else EAGER_SHAPES),
            "devices": settings.devices,
            "rank": None if settings.backend.drives_all_devices else settings.rank,
        }

    def _pack_for_training(self, split: AnySplit) -> PackedSplit:
        options = self._options
        batching = self._task.batching(
            options.max_tokens,
            options.batch_size,
            fitting_samples=self.longest_fitting,
            mix=options.mix,
            augmentation=options.augmentation,
            **self._shaping(True, bool(self._step.settings.compile)),
        )
        data, self.update_freq = divide(
            options.global_batch, split, batching, self._step.parallel, self.may_merge
        )
        asked = [Reason.TOO_LONG, *[Reason.TOO_SHORT] * bool(data.batching.min_samples)]
        for part, own in parts_of(data.split):
            left_out = left_out_of_part(data.left_out, own)
            if error := describe_excess(part, left_out, options.max_left_out, asked):
                raise InputError(error)
        return data

    def _pack_for_validation(self, split: AnySplit) -> PackedSplit:
        trained = self.training.data
        batching = self._task.batching(
            self._options.max_tokens_valid,
            self._options.batch_size_valid,
            # A clip gets a loss up to a length that training has shown to fit.
            fitting_samples=int(trained.split.samples[trained.packed].max()),
            **self._shaping(False, bool(self._step.settings.compile)),
        )
        return PackedSplit(split.name, split, batching, False)

    def _held_out(self, split: Split, earlier: TrainedClips) -> Split:
        """Returns a validation split without the clips that only `earlier` runs trained on.

        Those of this run's own training are a mistake, which the task has refused or warned of.
        """
        if role_of(split.name) == "train" or not (
            rows := earlier.rows_in(split, self._task.data_dir)
        ):
            return split
        places = listed(map(split.where, sorted(rows)), len(rows))
        if len(rows) == len(split):
            raise InputError(
                f"The model has been trained on every clip of {split.name}, so none is left to "
                f"validate on: {places}. Hold out the clips that were held out then, as "
                "`w2v prepare --add` does, or new ones."
            )
        if self._step.settings.rank == 0:
            logger.warning(
                f"the model has been trained on {counted(len(rows), 'clip')} of {split.name}, so "
                f"only the other {len(split) - len(rows):,} are scored: {places}"
            )
        return split.without(rows)

    def _scored(self, split: Split) -> ScoredSplit:
        settings, gather = self._step.settings, self._step.parallel.gather
        ranks = 1 if settings.backend.drives_all_devices else settings.devices
        scored = for_scoring(split, self._step.network.architecture, settings.rank, ranks, gather)
        faults = sorted(split.unreadable.items())
        self._task.bad_clips.note(split, faults, settings.rank > 0, scored=True)
        return scored

    def _complete(self, metric: BestMetric) -> BestMetric:
        """Adds the first validation split's clips to what scores are compared by."""
        if not self.valid:
            return metric
        split, encoder = self.valid[0], self._step.network.architecture
        has_loss = self.validation[split.name].data.has_loss.any()
        if metric.metric in ("loss", "nll_loss") and not has_loss:
            raise InputError(
                f"No clip of {split.name} has a loss: each is too long, or has more labels than "
                "frames. Set checkpoint.best_checkpoint_metric=wer."
            )
        frames = encoder.frames(split.samples)
        return metric._replace(
            clips=split.fingerprint,
            content=split.content,
            tokens=(int(frames.max()) + encoder.gap) * encoder.hop,
            unheard=len({*split.unreadable, *np.flatnonzero(frames <= 0).tolist()}),
        )
