"""Plans a run and checks it before the first update, and tells the user what it has found."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from w2v_plugin.backends.base import type_name
from w2v_plugin.batching.epochs import Epochs
from w2v_plugin.batching.packed_split import PackedSplit
from w2v_plugin.batching.shapes import outlier_cost
from w2v_plugin.corpus.selection import ScoredSplit, describe_left_out, left_out_of_part
from w2v_plugin.corpus.split import parts_of
from w2v_plugin.errors import counted, listed
from w2v_plugin.run.data import RunData
from w2v_plugin.run.options import RunOptions, Schedule
from w2v_plugin.train.memory import MemoryModel
from w2v_plugin.train.rehearsal import ClipTooLong, TooLarge, Workload, rehearse
from w2v_plugin.train.step import Step
from w2v_plugin.train.tuning import Length, choose_kernels, decide

logger = logging.getLogger("w2v_plugin")

_NOTICED_SLOWDOWN = 1.2
_FROZEN_SHARE = 1 / 3  # of an update's work, when only the output layer has a backward pass


def plan_and_check(step: Step, data: RunData, options: RunOptions, done: int) -> None:
    """Prepares a run that has made `done` updates. All ranks call it.

    If batches over `max_tokens` run out of memory, it makes them smaller and tries again.
    """
    while True:
        try:
            return _try_plan(step, data, options.schedule, done)
        except ClipTooLong as error:
            logger.warning(f"{error}, so the run is planned again without its longest clips")
            data.longest_fitting = error.samples
        except TooLarge:
            if not (data.may_merge and data.training.data.batching.is_merged):
                raise
            logger.warning("the merged batches ran out of memory, so the recipe's are used")
            data.may_merge = False
        data.repack()


def _try_plan(step: Step, data: RunData, schedule: Schedule, done: int) -> None:
    """Shows the plan and runs the checks, with what can fail soonest first."""
    (training, *validation), backend = (x.data for x in data.loaders), step.backend
    each = data.update_freq[-1]
    left = schedule.updates_left(data.training, done, each)
    frozen = min(left, max(0, schedule.freeze_finetune_updates - done))
    phases = [done + int(frozen), done] if 0 < frozen < left else [done]
    work = Workload(training, validation, phases, always_frozen=0 < frozen == left)

    cached = data.features.choose(work.splits)
    _show_training(step, data.training, schedule, each, bool(frozen))
    _show_validation(validation, schedule, data.best_metric.metric)
    show(cached)
    show(choose_kernels(step.parallel, work.shapes, step.compiled), setup=True)
    if step.settings.compile is None and not data.undecided:
        show([f"step: {step.forms[step.specialised]}, as before the resume"], setup=True)
    if backend.reports_full_memory or backend.compiles_shapes or step.compiled:
        show(rehearse(step, work), setup=True)
    peak = backend.peak_memory()
    if data.undecided:
        updates = left if work.always_frozen else left - (1 - _FROZEN_SHARE) * frozen
        length = Length(updates, each, 3600 * schedule.stop_time_hours or math.inf)
        winner, text = decide(step, work, length, data.for_compiling)
        show([text], setup=True)
        for loader, packed in zip(data.loaders, winner.splits if winner else (), strict=False):
            peak = backend.peak_memory()
            if packed.shapes != loader.data.shapes:
                loader.reshape(packed)
                _show_shapes(packed)
    if backend.reports_full_memory:
        without = "" if step.optimizer.replayable else f", without {step.optimizer.name}'s state"
        show([f"every step was rehearsed, and took {(peak or 0) / 1e9:.1f} GB{without}"])
    show(step.describe(), setup=True)
    for packed in work.splits:
        data.features.fill(packed, data.training.workers, peak or 0)
    data.undecided = False


def show(lines: Iterable[str], setup: bool = False) -> None:
    """Logs lines of the plan. `w2v doctor` repeats those on the `setup` of device and kernels."""
    for line in lines:
        logger.info(f"plan: {line}", extra={"facts": {"setup": line}} if setup else None)


def _show_training(step: Step, epochs: Epochs, schedule: Schedule, each: int, frozen: bool) -> None:
    data, settings, backend = epochs.data, step.settings, step.backend
    modes = {True: ["compiled"], False: ["eager"], None: []}[settings.compile]
    if backend.drives_all_devices:
        modes = ["SPMD"]
    if settings.devices > 1 and (settings.sharded or not backend.drives_all_devices):
        modes.append(
            "gradients summed in buckets" if settings.sums_gradients else settings.strategy
        )
    device = ", ".join([f"device {settings.devices} x {backend.describe()}", *modes])
    precision = f"precision {type_name(settings.dtype)}, with fp32 weights, gradients and loss"
    show([device, precision], setup=True)
    if settings.uncaptured and backend.compiles_shapes:
        logger.warning(f"plan: each update is traced anew, which is slow, as {settings.uncaptured}")
    else:
        show(backend.plan(step.optimizer.replayable, step.optimizer.name))
    updates = math.ceil(len(epochs.steps) / each)
    hours = data.split.samples[data.packed].sum() / data.split.sample_rate / 3600
    logger.info(
        f"plan: {data.name} has {data.packed.sum():,} clips, {hours:.2f} h, {updates:,} updates an "
        f"epoch, padding {data.padding(epochs.steps):.1%}, {(~data.packed).sum():,} clips left out"
    )
    show(describe_mix(data))
    show(describe_augmentation(data))
    _show_shapes(data)
    if data.is_lone.any():
        show([_clips(data, data.is_lone, "over dataset.max_tokens, each in a batch of its own")])
    for part, own in parts_of(data.split):
        for line in describe_left_out(part, left_out_of_part(data.left_out, own)):
            logger.warning(line)
    _show_memory(step, data, schedule.freeze_finetune_updates * frozen)
    limits = schedule.max_update, schedule.max_epoch * updates
    _warn_of_long_waits(schedule, min(filter(None, limits), default=math.inf), updates)


def describe_mix(data: PackedSplit) -> list[str]:
    """Returns a line for each split, if there are several."""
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
    """Writes two decimals, or as many as keep a small number from reading as 0."""
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def _show_shapes(data: PackedSplit) -> None:
    shapes = ", ".join("x".join(map(str, shape)) for shape in data.shapes)
    logger.info(f"plan: {data.name} shapes (rows x frames x clips x labels, a device) {shapes}")
    _show_outliers(data)


def _show_validation(splits: Sequence[PackedSplit], schedule: Schedule, metric: str) -> None:
    if len(splits) > 1:
        logger.info(
            f"plan: {', '.join(data.name for data in splits)} are each scored apart, and the "
            f"{metric} on {splits[0].name} picks the best checkpoint"
        )
    for data in splits:
        _show_shapes(data)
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
        f"{loss} GB for the loss",
        extra={"facts": {"memory": int(peak.total), "devices": step.settings.devices}},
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
    freeze = schedule.freeze_finetune_updates
    if freeze >= length:
        logger.warning(
            f"model.freeze_finetune_updates={freeze} covers the whole run of {length} updates, "
            "so only the output layer will learn"
        )
    if schedule.disable_validation:
        return
    intervals = schedule.validate_interval_updates, schedule.save_interval_updates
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
