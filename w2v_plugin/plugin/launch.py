"""Starts a run's processes, from the directory in which the user typed the command."""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import sys
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from w2v_plugin.backends.cuda.backend import Cuda
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.ranks import Ranks, find_ranks, under_torchrun
from w2v_plugin.plugin.setup import keep_global_batch
from w2v_plugin.train.rendezvous import join

logger = logging.getLogger(__name__)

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
    from fairseq_cli import train

    train.main(cfg)


def _run_rank(place: int, cfg: Any, ranks: Ranks) -> None:
    options = cfg.distributed_training
    options.distributed_rank, options.device_id = ranks.first + place, ranks.devices[place]
    if gpus := _gpus(cfg):
        if options.device_id >= gpus:
            raise InputError(
                f"Rank {options.distributed_rank} needs GPU {options.device_id}, but sees only "
                f"{gpus}. Start at most one rank for each GPU."
            )
        Cuda.select(options.device_id)
    if ranks.total == 1:
        _train(cfg)
        return
    assert ranks.meeting is not None
    logger.info(f"rank {options.distributed_rank} of {ranks.total} joins at {ranks.meeting}")
    backend = options.distributed_backend if gpus else "gloo"
    join(backend, ranks.meeting, options.distributed_rank, ranks.total)
    logging.getLogger().setLevel(logging.WARNING if options.distributed_rank else logging.INFO)
    _train(cfg)
    torch.distributed.barrier()


def _run_spawned_rank(place: int, cfg: Any, ranks: Ranks) -> None:
    """The rank imports this module to find this function, and so gets the patches."""
    try:
        _run_rank(place, cfg, ranks)
    except InputError as error:  # torch would bury it in a traceback
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)


def _gpus(cfg: Any) -> int:
    return 0 if cfg.common.cpu else Cuda.present()


def _pass_on(number: int, _: object) -> None:
    for rank in multiprocessing.active_children():
        rank.terminate()


def launch(cfg: Any) -> None:
    _return_to_users_directory(cfg)
    if cfg.common.tpu:
        if under_torchrun() and os.environ["WORLD_SIZE"] != "1":
            raise InputError("One process drives every XLA device: start it without torchrun.")
        _train(cfg)
        return
    ranks = find_ranks(cfg.distributed_training, _gpus(cfg))
    keep_global_batch(cfg, ranks.total, quiet=ranks.first > 0)
    if len(ranks.devices) == 1:  # in this process, so that the trainer itself gets SIGTERM
        _run_rank(0, cfg, ranks)
        return
    signal.signal(signal.SIGTERM, _pass_on)
    try:
        torch.multiprocessing.spawn(_run_spawned_rank, (cfg, ranks), len(ranks.devices))
    except torch.multiprocessing.ProcessExitedException as ended:
        if ended.exit_code not in (STOPPED, 1):
            raise
        raise SystemExit(ended.exit_code) from None
