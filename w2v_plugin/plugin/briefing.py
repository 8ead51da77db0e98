"""What a run tells the user beyond its metrics: the plan, and what validation heard."""

from __future__ import annotations

import logging
import math
from typing import Any

from w2v_plugin import devices
from w2v_plugin.data.batches import PackedSplit
from w2v_plugin.data.report import listed
from w2v_plugin.data.selection import Reason, describe_left_out
from w2v_plugin.plugin.iterator import EpochIterator
from w2v_plugin.plugin.model import StaticWav2VecCtc
from w2v_plugin.plugin.setup import Setup

logger = logging.getLogger("w2v_plugin")

_BLANK_ROUNDS = 2  # validations in a row with nothing but blanks before that is explained
_IN_VALIDATION = {
    Reason.TOO_LONG: "are over dataset.max_tokens_valid, and are not scored; raise it",
    Reason.TOO_SHORT: "are shorter than a frame, and score as silence",
    Reason.IMPOSSIBLE: "have more labels than frames; they are scored but add no loss",
}


def show_plan(cfg: Any, setup: Setup, model: StaticWav2VecCtc, epochs: EpochIterator) -> None:
    data = epochs.data
    mode = "SPMD" if setup.on_xla else "compiled" if setup.compiled else "eager"
    if setup.devices > 1 and (setup.sharded or not setup.on_xla):
        mode += f", {setup.backend}"
    logger.info(f"plan: device {setup.devices} x {devices.describe(setup.device)}, {mode}")
    logger.info(f"plan: precision {devices.type_name(setup.dtype)}, with fp32 weights and loss")
    updates = math.ceil(len(epochs.steps) / cfg.optimization.update_freq[-1])
    hours = data.split.samples[data.packed].sum() / data.split.sample_rate / 3600
    logger.info(
        f"plan: {data.name} has {data.packed.sum():,} clips, {hours:.2f} h, {updates:,} updates an "
        f"epoch, padding {data.padding(epochs.steps):.1%}, {(~data.packed).sum():,} clips left out"
    )
    _show_shapes(data)
    for line in describe_left_out(data.split, data.left_out):
        logger.warning(line)
    logger.info(f"plan: {_memory(setup, model, data)}")
    limits = cfg.optimization.max_update, cfg.optimization.max_epoch * updates
    _warn_of_long_waits(cfg, min(filter(None, limits), default=math.inf), updates)


def _show_shapes(data: PackedSplit) -> None:
    shapes = ", ".join("x".join(map(str, shape)) for shape in data.shapes)
    logger.info(f"plan: {data.name} shapes (rows x frames x clips x labels, a device) {shapes}")


def show_validation_plan(data: PackedSplit) -> None:
    _show_shapes(data)
    for reason, clips in data.left_out.items():
        names = listed(map(data.split.where, clips), len(clips))
        logger.warning(f"{len(clips):,} clips of {data.name} {_IN_VALIDATION[reason]}: {names}")


def _memory(setup: Setup, model: StaticWav2VecCtc, data: PackedSplit) -> str:
    """An estimate from the sizes, as the peak may be hours away."""
    network = model.w2v_encoder
    sizes, settings = network.architecture, network.regularisation
    weights = 4 * sum(weight.numel() for weight in model.parameters())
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
    when = (
        f"once the encoder unfreezes at update {model.freeze_updates}"
        if model.frozen
        else "at once"
    )
    return (
        f"memory peaks {when}: a device holds about {4 * weights / 1e9:.1f} GB of weights, "
        f"gradients and Adam state, and {activations / 1e9:.1f} GB of activations"
    )


def _warn_of_long_waits(cfg: Any, length: float, epoch: int) -> None:
    freeze, dataset = cfg.model.freeze_finetune_updates, cfg.dataset
    if freeze >= length:
        logger.warning(
            f"model.freeze_finetune_updates={freeze} covers the whole run of {length} updates, "
            "so only the output layer will learn"
        )
    if dataset.disable_validation:
        return
    intervals = dataset.validate_interval_updates, cfg.checkpoint.save_interval_updates
    if dataset.validate_after_updates > length:
        logger.warning(
            f"dataset.validate_after_updates={dataset.validate_after_updates} is beyond the run's "
            f"{length} updates: there will be no validation, and no checkpoint_best.pt"
        )
    elif min(filter(None, (dataset.validate_interval * epoch, *intervals))) > length:
        logger.warning(
            f"dataset.validate_interval={dataset.validate_interval} epochs is longer than the "
            f"run's {length} updates: set dataset.validate_interval_updates to see progress"
        )


class Listener:
    """Shows a few transcripts after each validation, and explains a model that says nothing."""

    def __init__(self, model: StaticWav2VecCtc, examples: list[tuple[str, str]]) -> None:
        self.model, self.examples, self.silent_rounds = model, examples, 0

    def __call__(self, _: Any, stats: dict[str, Any], meters: Any) -> None:
        for reference, hypothesis in self.examples:
            logger.info(f"reference:  {reference}")
            logger.info(f"hypothesis: {hypothesis}")
        self.examples.clear()
        self.silent_rounds = self.silent_rounds + 1 if stats["blanks"] >= 99.9 else 0
        if self.silent_rounds == _BLANK_ROUNDS:
            advice = (
                "If it lasts, lower optimization.lr, and check that the text matches the audio."
            )
            if self.model.frozen:
                advice = f"The encoder is frozen until update {self.model.freeze_updates}."
            logger.warning(
                "the model gives only blanks, so WER stays at 100. A new output layer often does "
                f"for its first hundreds or thousands of updates, while the loss falls. {advice}"
            )
