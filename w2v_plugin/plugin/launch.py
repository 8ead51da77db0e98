"""Starts a run's processes, from the directory in which the user typed the command."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Callable
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from w2v_plugin.backends.cuda import Cuda
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.setup import keep_global_batch

STOPPED = 128 + signal.SIGTERM


def _return_to_users_directory(cfg: Any) -> None:
    """Hydra has moved to a new folder, where no relative path is right and no rerun resumes."""
    if not HydraConfig.initialized():
        return
    hydra = HydraConfig.get()
    for handler in (cfg.get("job_logging_cfg") or {}).get("handlers", {}).values():
        if "filename" in handler:
            handler.filename = os.path.abspath(handler.filename)
    # The jobs of a sweep must not share checkpoints, and hydra.run.dir=X means X/checkpoints.
    in_sweep = not OmegaConf.is_missing(hydra.job, "num")
    chose_folder = any(word.startswith("hydra.run.dir") for word in hydra.overrides.hydra)
    if in_sweep or (chose_folder and cfg.checkpoint.save_dir == "checkpoints"):
        cfg.checkpoint.save_dir = os.path.abspath(cfg.checkpoint.save_dir)
    os.chdir(hydra.runtime.cwd)


def _train(cfg: Any) -> None:
    """A spawned rank imports this module to find this function, and so gets the patches."""
    from fairseq_cli import train

    train.main(cfg)


def _pass_on(number: int, _: object) -> None:
    for rank in multiprocessing.active_children():
        rank.terminate()


def launch(cfg: Any, call_main: Callable[..., None]) -> None:
    _return_to_users_directory(cfg)
    distributed = cfg.distributed_training
    under_torchrun = {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"} <= os.environ.keys()
    if cfg.common.tpu:
        if under_torchrun and os.environ["WORLD_SIZE"] != "1":
            raise InputError("One process drives every XLA device: start it without torchrun.")
        _train(cfg)
        return
    gpus = 0 if cfg.common.cpu else Cuda.present()
    if not gpus:
        distributed.distributed_backend = "gloo"
    if under_torchrun:
        keep_global_batch(cfg, int(os.environ["WORLD_SIZE"]))
        distributed.device_id = int(os.environ.get("LOCAL_RANK", 0))
        if distributed.distributed_world_size == 1:
            _train(cfg)
            return
    elif distributed.distributed_init_method is None and distributed.distributed_port <= 0:
        keep_global_batch(cfg, max(1, min(gpus, distributed.distributed_world_size)))
    elif not gpus and not distributed.distributed_no_spawn:
        raise InputError("fairseq starts one rank for each GPU. Start CPU ranks with torchrun.")
    if not under_torchrun and not distributed.distributed_no_spawn and gpus > 1:
        signal.signal(signal.SIGTERM, _pass_on)  # a trainer in this process sets its own
    try:
        call_main(cfg, _train)
    except torch.multiprocessing.ProcessExitedException as ended:
        if ended.exit_code != STOPPED:
            raise
        raise SystemExit(STOPPED) from None
