"""What a run tells the user before it starts."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from w2v_plugin.backends.base import type_name
from w2v_plugin.batching.epochs import Epochs
from w2v_plugin.batching.packed_split import PackedSplit
from w2v_plugin.batching.shapes import outlier_cost
from w2v_plugin.corpus.report import counted, listed
from w2v_plugin.corpus.selection import ScoredSplit, describe_left_out, left_out_of_part
from w2v_plugin.corpus.split import parts_of
from w2v_plugin.train.memory import MemoryModel
from w2v_plugin.train.step import Step

logger = logging.getLogger("w2v_plugin")

_NOTICED_SLOWDOWN = 1.2


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """When things happen. 0 turns a limit or an interval off."""

    batches_an_update: int
    max_update: int
    max_epoch: int
    most_seconds: float
    freeze_updates: int
    validates: bool
    best_metric: str  # of the first validation split, which picks the best checkpoint
    validate_after_updates: int
    validate_interval: int  # epochs
    update_intervals: tuple[int, ...]  # each of which brings a validation too
    max_valid_steps: int | None = None  # fairseq takes one more

    def updates_left(self, epochs: Epochs, done: int) -> float:
        """About so many, as epochs differ a little in length. Infinite if there is no limit."""
        steps, each = len(epochs.steps), self.batches_an_update
        by_epochs = math.ceil((steps - epochs.position) / each)
        by_epochs += (self.max_epoch - epochs.epoch) * math.ceil(steps / each)
        return min(
            self.max_update - done if self.max_update else math.inf,
            by_epochs if self.max_epoch else math.inf,
        )


def show(lines: Iterable[str]) -> None:
    for line in lines:
        logger.info(f"plan: {line}")


def show_plan(step: Step, epochs: Epochs, schedule: Schedule, frozen: bool) -> None:
    data, settings, backend = epochs.data, step.settings, step.backend
    modes = {True: ["compiled"], False: ["eager"], None: []}[settings.compile]
    if backend.drives_all_devices:
        modes = ["SPMD"]
    if settings.devices > 1 and (settings.sharded or not backend.drives_all_devices):
        modes.append("gradients summed in buckets" if settings.may_record else settings.strategy)
    logger.info(", ".join([f"plan: device {settings.devices} x {backend.describe()}", *modes]))
    logger.info(
        f"plan: precision {type_name(settings.dtype)}, with fp32 weights, gradients and loss"
    )
    show(backend.plan(step.optimizer.replayable, step.optimizer.name))
    updates = math.ceil(len(epochs.steps) / schedule.batches_an_update)
    hours = data.split.samples[data.packed].sum() / data.split.sample_rate / 3600
    logger.info(
        f"plan: {data.name} has {data.packed.sum():,} clips, {hours:.2f} h, {updates:,} updates an "
        f"epoch, padding {data.padding(epochs.steps):.1%}, {(~data.packed).sum():,} clips left out"
    )
    show(describe_mix(data))
    show(describe_augmentation(data))
    show_shapes(data)
    if data.is_lone.any():
        show([_clips(data, data.is_lone, "over dataset.max_tokens, each in a batch of its own")])
    for part, own in parts_of(data.split):
        for line in describe_left_out(part, left_out_of_part(data.left_out, own)):
            logger.warning(line)
    _show_memory(step, data, schedule.freeze_updates * frozen)
    limits = schedule.max_update, schedule.max_epoch * updates
    _warn_of_long_waits(schedule, min(filter(None, limits), default=math.inf), updates)


def describe_mix(data: PackedSplit) -> list[str]:
    """A line for each split, if there are several."""
    mixer, lines = data.mixer, []
    for portion, share in zip(mixer.portions, mixer.shares(), strict=True):
        hours = portion.seconds / 3600
        lines.append(
            f"mix: {portion.name} has {counted(len(portion.clips), 'clip')}, {_figure(hours)} h, "
            f"{share:.1%} of the audio, {_figure(portion.repeats)} repeats an epoch"
        )
    return lines if len(lines) > 1 else []


def describe_augmentation(data: PackedSplit) -> Iterator[str]:
    augmentation = data.batching.augmentation
    if augmentation.speeds != (1,):
        yield f"speed: one of {', '.join(f'{x:g}' for x in augmentation.speeds)} for each use"
    for speed, played in zip(augmentation.speeds, data.speeds, strict=True):
        if len(kept := np.flatnonzero(data.packed & (played != speed))):
            yield (
                f"speed: at {speed:g}, {counted(len(kept), 'clip')} would be too "
                f"{'long' if speed < 1 else 'short'}, so 1 takes its place there: "
                f"{listed(map(data.split.where, kept.tolist()), len(kept))}"
            )
    if augmentation.gain_db:
        yield f"gain: up to {augmentation.gain_db:g} dB either way"
    if noise := augmentation.noise:
        minutes = sum(map(len, noise.recordings)) / data.split.sample_rate / 60
        yield (
            f"noise: under {noise.chance:.0%} of the clips, {noise.snr_db[0]:g} to "
            f"{noise.snr_db[1]:g} dB below them, from {_figure(minutes)} min of "
            f"{len(noise.recordings):,} of the folder's {counted(noise.found, 'recording')}"
        )


def _figure(value: float) -> str:
    """With two decimals, or as many as keep a small one from reading as 0."""
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def show_shapes(data: PackedSplit) -> None:
    shapes = ", ".join("x".join(map(str, shape)) for shape in data.shapes)
    logger.info(f"plan: {data.name} shapes (rows x frames x clips x labels, a device) {shapes}")
    _show_outliers(data)


def show_validation_plan(splits: Sequence[PackedSplit], schedule: Schedule) -> None:
    if len(splits) > 1:
        logger.info(
            f"plan: {', '.join(data.name for data in splits)} are each scored apart, and the "
            f"{schedule.best_metric} on {splits[0].name} picks the best checkpoint"
        )
    for data in splits:
        show_shapes(data)
        _show_scoring(data)
        most = schedule.max_valid_steps
        if most is not None and most + 1 < (steps := len(data.steps(0, shuffle=False))):
            logger.warning(
                f"dataset.max_valid_steps={most} scores {most + 1} of the {steps} batches of "
                f"{data.name}, and not at random. Its rates are not those of the split."
            )


def _show_scoring(data: PackedSplit) -> None:
    """Names the validation clips that are not simply decoded whole, with a loss."""
    split = data.split
    assert isinstance(split, ScoredSplit)
    if split.in_parts.any():
        show([_clips(data, split.in_parts, "decoded in parts, as by `w2v evaluate`")])
    short = (data.frames == 0) & ~split.unreadable
    lossless = ~(data.has_loss | split.is_part | split.unreadable | short)
    for clips, treatment in (
        (split.unreadable, "unreadable, with every word counted as an error"),
        (short, "shorter than a frame, with every word counted as an error"),
        (lossless, "scored without a loss, for their length or for more labels than frames"),
    ):
        if clips.any():
            logger.warning(_clips(data, clips, treatment))


def _clips(data: PackedSplit, mask: np.ndarray, what: str) -> str:
    clips = np.flatnonzero(mask).tolist()
    names = listed(map(data.split.where, clips), len(clips))
    return f"{data.name} has {counted(len(clips), 'clip')} {what}: {names}"


def _show_memory(step: Step, data: PackedSplit, frozen_until: int) -> None:
    model = MemoryModel(step.network, step.settings)
    limit = step.backend.memory() or step.settings.host_memory
    estimates = (model.estimate(shape, data.cache is not None) for shape in data.shapes)
    peak = max(estimates, key=lambda memory: memory.total)
    total, state, layers, attention, loss = (f"{x / 1e9:.1f}" for x in (peak.total, *peak))
    when = f"once the encoder unfreezes at update {frozen_until}" if frozen_until else "at once"
    logger.info(
        f"plan: memory peaks {when}, at about {total} GB a device: {state} GB of weights, "
        f"gradients and Adam state, {layers} GB of activations, {attention} GB for attention and "
        f"{loss} GB for the loss"
    )
    if peak.total > limit:
        logger.warning(
            f"an update needs about {total} GB, which a device of {limit / 1e9:.0f} GB does not "
            "have. Set model.checkpoint_activations=true or "
            "distributed_training.ddp_backend=fully_sharded, or lower dataset.max_tokens and "
            "raise optimization.update_freq to match."
        )


def _show_outliers(data: PackedSplit) -> None:
    if not len(clips := np.flatnonzero(data.packed & ~data.is_lone)):
        return
    frames = data.frames[clips]
    long, slowdown = outlier_cost(frames, data.batching.encoder)
    if slowdown < _NOTICED_SLOWDOWN:
        return
    names = listed(map(data.split.where, clips[long]), int(long.sum()))
    found = f"{counted(int(long.sum()), 'clip')} of {data.name} far longer than the rest"
    if len(data.shared_shapes) > 1:
        logger.info(f"plan: the widest shape is for {found}: {names}")
    elif data.batching.max_shapes == 1:
        logger.warning(
            f"task.max_shapes=1 makes every row wide enough for {found}, which takes at least "
            f"{slowdown:.1f} times the work: {names}. Raise it, or leave it unset."
        )


def _warn_of_long_waits(schedule: Schedule, length: float, epoch: int) -> None:
    freeze = schedule.freeze_updates
    if freeze >= length:
        logger.warning(
            f"model.freeze_finetune_updates={freeze} covers the whole run of {length} updates, "
            "so only the output layer will learn"
        )
    if not schedule.validates:
        return
    intervals = schedule.update_intervals
    if schedule.validate_after_updates > length:
        logger.warning(
            f"dataset.validate_after_updates={schedule.validate_after_updates} is beyond the run's "
            f"{length} updates: it will validate only at its end"
        )
    elif min(filter(None, (schedule.validate_interval * epoch, *intervals))) > length:
        logger.warning(
            f"dataset.validate_interval={schedule.validate_interval} epochs is longer than the "
            f"run's {length} updates: set dataset.validate_interval_updates to see progress"
        )
