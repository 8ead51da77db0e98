"""Builds fairseq's optimizer and scheduler, and wraps the optimizer for the step."""

from __future__ import annotations

import argparse
import math
from typing import Any

from fairseq import optim
from fairseq.optim import lr_scheduler
from omegaconf import OmegaConf

from w2v_plugin.errors import InputError
from w2v_plugin.plugin.overrides import legacy_defaults
from w2v_plugin.train.adam import FusedAdam, StackedAdam
from w2v_plugin.train.optimizer import Optimizer, trainable_weights
from w2v_plugin.train.parallel import OneDevice


def _options(cfg: Any) -> Any:
    """Optimizers from before hydra, such as `sgd`, get neither their defaults nor `lr` from it."""
    if cfg.optimizer._name in optim.OPTIMIZER_DATACLASS_REGISTRY:
        return cfg.optimizer
    options = {**legacy_defaults(cfg.optimizer._name), "lr": cfg.optimization.lr}
    return argparse.Namespace(**{**options, **cfg.optimizer, "optimizer": cfg.optimizer._name})


def _new_pace(cfg: Any) -> float:
    """The new weights follow the same schedule, to a peak of their own."""
    own, usual = cfg.model.new_weights_lr, cfg.optimization.lr[0]
    if own is None:
        return 1.0
    if not (0 < own < math.inf and usual > 0):
        raise InputError(
            f"model.new_weights_lr={own} and optimization.lr={usual} must both be above 0. To "
            "train the new weights alone, set model.freeze_layers or model.adapters_only."
        )
    return own / usual


def build_optimizer(cfg: Any, parallel: OneDevice) -> tuple[Optimizer, Any]:
    """The optimizer, and the scheduler that sets its learning rate."""
    name, weights = cfg.optimizer._name, trainable_weights(parallel, _new_pace(cfg))
    if name == "adam":
        if cfg.optimizer.fp16_adam_stats:
            raise InputError("optimizer.fp16_adam_stats is not supported: Adam's state is fp32.")
        cfg.optimizer.use_old_adam = True  # only its settings are used, so Apex's is no help
    theirs = optim.build_optimizer(_options(cfg), [weight.part for weight in weights])
    adam = StackedAdam if parallel.settings.backend.compiles_shapes else FusedAdam
    fused = name == "adam" and parallel.settings.backend.fuses_adam
    ours = (adam if fused else Optimizer)(name, theirs.optimizer, weights, parallel)
    schedule = cfg.lr_scheduler
    if not schedule:  # fairseq's default, which a configuration file of one's own does not inherit
        schedule = OmegaConf.create({"_name": "fixed", "lr": list(cfg.optimization.lr)})
    elif not schedule.get("_name"):
        raise InputError("lr_scheduler has settings but no name. Add lr_scheduler._name.")
    return ours, lr_scheduler.build_lr_scheduler(schedule, theirs)
