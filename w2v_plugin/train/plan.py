"""What a run tells the user before it starts."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

from w2v_plugin.backends.base import type_name
from w2v_plugin.batching.batches import PackedSplit
from w2v_plugin.batching.epochs import Epochs
from w2v_plugin.corpus.report import listed
from w2v_plugin.corpus.selection import Reason, describe_left_out
from w2v_plugin.train.step import Step

logger = logging.getLogger("w2v_plugin")

_IN_VALIDATION = {
    Reason.TOO_LONG: "are over dataset.max_tokens_valid, and are not scored; raise it",
    Reason.TOO_SHORT: "are shorter than a frame, and score as silence",
    Reason.IMPOSSIBLE: "have more labels than frames; they are scored but add no loss",
}


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """When things happen. 0 turns a limit or an interval off."""

    batches_an_update: int
    max_update: int
    max_epoch: int
    freeze_updates: int
    validates: bool
    validate_after_updates: int
    validate_interval: int  # epochs
    update_intervals: tuple[int, ...]  # each of which brings a validation too


def show_plan(step: Step, epochs: Epochs, schedule: Schedule, frozen: bool) -> None:
    data, settings, backend = epochs.data, step.settings, step.backend
    mode = "SPMD" if backend.drives_all_devices else "compiled" if settings.compiled else "eager"
    if settings.devices > 1 and (settings.sharded or not backend.drives_all_devices):
        mode += f", {settings.strategy}"
    logger.info(f"plan: device {settings.devices} x {backend.describe()}, {mode}")
    logger.info(f"plan: precision {type_name(settings.dtype)}, with fp32 weights and loss")
    updates = math.ceil(len(epochs.steps) / schedule.batches_an_update)
    hours = data.split.samples[data.packed].sum() / data.split.sample_rate / 3600
    logger.info(
        f"plan: {data.name} has {data.packed.sum():,} clips, {hours:.2f} h, {updates:,} updates an "
        f"epoch, padding {data.padding(epochs.steps):.1%}, {(~data.packed).sum():,} clips left out"
    )
    _show_shapes(data)
    for line in describe_left_out(data.split, data.left_out):
        logger.warning(line)
    logger.info(f"plan: {_memory(step, data, schedule.freeze_updates * frozen)}")
    limits = schedule.max_update, schedule.max_epoch * updates
    _warn_of_long_waits(schedule, min(filter(None, limits), default=math.inf), updates)


def _show_shapes(data: PackedSplit) -> None:
    shapes = ", ".join("x".join(map(str, shape)) for shape in data.shapes)
    logger.info(f"plan: {data.name} shapes (rows x frames x clips x labels, a device) {shapes}")


def show_validation_plan(data: PackedSplit) -> None:
    _show_shapes(data)
    for reason, clips in data.left_out.items():
        names = listed(map(data.split.where, clips), len(clips))
        logger.warning(f"{len(clips):,} clips of {data.name} {_IN_VALIDATION[reason]}: {names}")


def _memory(step: Step, data: PackedSplit, frozen_until: int) -> str:
    """An estimate from the sizes, as the peak may be hours away."""
    network, setup = step.network, step.settings
    sizes, settings = network.architecture, network.regularisation
    weights = 4 * sum(weight.numel() for weight in network.parameters())
    weights //= setup.devices if setup.sharded else 1
    half = setup.dtype.itemsize
    layer = (5 * half + 8) * sizes.dim + (
        3 if settings.activation_dropout else 2
    ) * half * sizes.ffn_dim
    per_frame = sizes.layers * layer
    if settings.checkpoint_activations:
        per_frame = layer + sizes.layers * 4 * sizes.dim
    if settings.feature_grad_mult:
        per_frame += 8 * half * sizes.feature_dim * sizes.hop // sizes.conv_layers[0][2]
    activations = per_frame * max(shape.rows * shape.frames for shape in data.shapes)
    when = f"once the encoder unfreezes at update {frozen_until}" if frozen_until else "at once"
    return (
        f"memory peaks {when}: a device holds about {4 * weights / 1e9:.1f} GB of weights, "
        f"gradients and Adam state, and {activations / 1e9:.1f} GB of activations"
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
            f"{length} updates: there will be no validation, and no checkpoint_best.pt"
        )
    elif min(filter(None, (schedule.validate_interval * epoch, *intervals))) > length:
        logger.warning(
            f"dataset.validate_interval={schedule.validate_interval} epochs is longer than the "
            f"run's {length} updates: set dataset.validate_interval_updates to see progress"
        )
