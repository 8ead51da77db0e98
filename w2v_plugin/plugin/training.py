"""Builds one rank's run from the configuration and the registries, and trains it.

This takes the place of fairseq's `train.main`.
"""

from __future__ import annotations

import argparse
import logging
import logging.config
import math
import time
from dataclasses import asdict
from typing import Any

import numpy as np
from fairseq import optim, tasks, utils
from fairseq.optim import lr_scheduler
from omegaconf import OmegaConf
from torch import nn

from w2v_plugin.checkpoints.load import Changes
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.log import FairseqLog, stock_logger
from w2v_plugin.plugin.model import wanted_model
from w2v_plugin.plugin.options import legacy_defaults
from w2v_plugin.plugin.settings import (
    Launch,
    check_config,
    run_options,
    step_settings,
    train_splits,
    typed,
)
from w2v_plugin.plugin.subclasses import load_user_dir
from w2v_plugin.run.alphabet import standing_choice
from w2v_plugin.run.command import Result
from w2v_plugin.run.loop import Run, train
from w2v_plugin.run.options import CheckpointOptions, Scheduler
from w2v_plugin.run.resume import StartingPoint, check_dictionary, choose_start, inherited_clips
from w2v_plugin.train.objective import Objective, place_of
from w2v_plugin.train.optimizer import (
    FusedAdam,
    LrScales,
    Optimizer,
    StackedAdam,
    trainable_weights,
)
from w2v_plugin.train.parallel import Parallelism, parallelize
from w2v_plugin.train.step import Step


def main(cfg: Any, launch: Launch) -> Result:
    """Trains as one rank, which has joined the others."""
    logging.raiseExceptions = False  # Ctrl-C also ends the reader of a pipe
    load_user_dir(cfg.common.user_dir)
    check_config(cfg)
    settings = step_settings(cfg, launch)  # before seeding starts XLA, after which SPMD would crash
    if settings.rank == 0 and launch.logging:
        logging.config.dictConfig(launch.logging)
    files = typed(CheckpointOptions, cfg.checkpoint)
    start = choose_start(files, wanted_model(cfg.model), cfg.task.round, claims=settings.rank == 0)
    np.random.seed(cfg.common.seed)
    utils.set_torch_seed(cfg.common.seed)
    stock_logger.info(cfg)

    task, model, criterion = _build(cfg, start)
    parallel = parallelize(Objective(task, model, criterion), settings)
    optimizer, scheduler = _build_optimizer(cfg, parallel)
    step = Step(optimizer)
    step.specialise(bool(settings.compile))
    log = FairseqLog(cfg, settings, task, model, criterion)
    run = Run(step, scheduler, log, run_options(cfg, launch, task, criterion), start)
    began = time.monotonic()
    checkpoint = train(run)
    stock_logger.info(f"done training in {time.monotonic() - began:.1f} seconds")
    result = Result(str(checkpoint) if checkpoint else None, run.state.best)
    if settings.rank == 0:
        result.report()
    return result


def _build(cfg: Any, start: StartingPoint) -> tuple[Any, Any, Any]:
    """Builds the registered task, model and criterion, with the weights to start from."""
    if start.weights:
        cfg.model.update({"w2v_path": start.weights, "blank": None, "no_pretrained_weights": False})
    if start.saved or start.previous:
        cfg.model.update(asdict(Changes()))  # a saved model has its shape already
    task = tasks.setup_task(cfg.task)
    task.training_splits = train_splits(cfg)
    task.keeps_alphabet, cfg.task.pieces = standing_choice(start, task.pieces)
    model, criterion = task.build_model(cfg.model), task.build_criterion(cfg.criterion)
    task.take_model(model)
    start.state.origin = start.previous.state.origin if start.previous else task.origin
    if not cfg.model.no_pretrained_weights:
        start.state.trained = inherited_clips(cfg.model.w2v_path, resumes=bool(start.saved))
    start.state.writes = task.origin_has_alphabet
    if saved := start.saved:
        check_dictionary(saved, task.vocabulary)
        for module, key in ((model, "model"), (criterion, "criterion")):
            then, now = (
                {name: x.shape for name, x in weights.items() if name not in task.network_weights}
                for weights in (saved.content.get(key, {}), module.state_dict())
            )
            if changed := sorted(name for name, _ in then.items() ^ now.items()):
                raise InputError(
                    f"{saved.path} was trained with the {key} {saved.config[key]['_name']}, whose "
                    f"weights differ from those of {place_of(type(module))} in {changed[0]}. To "
                    f"resume it, set {key}._name and its options back. For a new run, give this "
                    "file as model.w2v_path with a new checkpoint.save_dir."
                )
        # Again, as a subclass may have set some weights anew while it was built.
        nn.Module.load_state_dict(model, saved.content["model"])
        criterion.load_state_dict(saved.content.get("criterion", {}))
    for name, built in (("task", task), ("model", model), ("criterion", criterion)):
        stock_logger.info(f"{name}: {type(built).__name__}")
    weights = [(x.numel(), x.requires_grad) for x in model.parameters()]
    total, trained = sum(size for size, _ in weights), sum(size for size, yes in weights if yes)
    stock_logger.info(f"num. shared model params: {total:,} (num. trained: {trained:,})")
    return task, model, criterion


def _build_optimizer(cfg: Any, parallel: Parallelism) -> tuple[Optimizer, Scheduler]:
    """Builds fairseq's optimizer and scheduler, and wraps the optimizer for the step."""
    name, options = cfg.optimizer._name, cfg.optimizer
    if name == "adam":
        if options.fp16_adam_stats:
            raise InputError("optimizer.fp16_adam_stats is not supported: Adam's state is fp32.")
        options.use_old_adam = True  # only its settings are used, so Apex's is no help
    if name not in optim.OPTIMIZER_DATACLASS_REGISTRY:  # hydra gives these no defaults, and no `lr`
        defaults = {**legacy_defaults(name), "lr": cfg.optimization.lr}
        options = argparse.Namespace(**{**defaults, **options, "optimizer": name})

    scales = LrScales(_new_lr_scale(cfg), cfg.model.bias_lr_scale, cfg.model.lowest_lr_scale)
    weights = trainable_weights(parallel, scales)
    # fairseq leaves out frozen weights, and a subclass may unfreeze its own later.
    frozen = [weight.whole for weight in weights if not weight.whole.requires_grad]
    theirs = optim.build_optimizer(options, [weight.part.requires_grad_() for weight in weights])
    for weight in frozen:
        weight.requires_grad_(False)
    backend = parallel.settings.backend
    adam = StackedAdam if backend.compiles_shapes else FusedAdam
    kind = adam if name == "adam" and backend.fuses_adam else Optimizer

    schedule = cfg.lr_scheduler
    if not schedule:  # fairseq's default, which a configuration file of one's own does not inherit
        schedule = OmegaConf.create({"_name": "fixed", "lr": list(cfg.optimization.lr)})
    elif not schedule.get("_name"):
        raise InputError("lr_scheduler has settings but no name. Add lr_scheduler._name.")
    ours = kind(name, theirs.optimizer, weights, parallel)
    return ours, lr_scheduler.build_lr_scheduler(schedule, theirs)


def _new_lr_scale(cfg: Any) -> float:
    """Returns the new weights' learning rate, as a multiple of the schedule's."""
    own, usual = cfg.model.new_weights_lr, cfg.optimization.lr[0]
    if own is None:
        return 1.0
    if not (0 < own < math.inf and usual > 0):
        raise InputError(
            f"model.new_weights_lr={own} and optimization.lr={usual} must both be above 0. To "
            "train the new weights alone, set model.freeze_layers or model.adapters_only."
        )
    return own / usual
