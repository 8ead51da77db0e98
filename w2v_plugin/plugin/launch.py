"""Starts a run's processes, from the directory in which the user typed the command."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import traceback
from typing import Any, cast

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from w2v_plugin.backends.cuda.backend import Cuda
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.log import set_up_log
from w2v_plugin.plugin.ranks import Ranks, find_ranks, under_torchrun
from w2v_plugin.plugin.setup import keep_global_batch
from w2v_plugin.train.rendezvous import join
from w2v_plugin.train.signals import STOPPED, Signals, leave

logger = logging.getLogger(__name__)

_swept: set[str] = set()  # the save_dir of each job that this process has run


def _return_to_users_directory(cfg: Any) -> None:
    """Hydra has moved to a new folder, where no relative path is right and no rerun resumes."""
    if not HydraConfig.initialized():
        return
    hydra = HydraConfig.get()
    set_up_log(cfg, hydra.overrides.task)
    # The jobs of a sweep must not share checkpoints, and hydra.run.dir=X means X/checkpoints.
    in_sweep = not OmegaConf.is_missing(hydra.job, "num")
    chose_folder = any(word.startswith("hydra.run.dir") for word in hydra.overrides.hydra)
    if in_sweep or (chose_folder and cfg.checkpoint.save_dir == "checkpoints"):
        cfg.checkpoint.save_dir = os.path.abspath(cfg.checkpoint.save_dir)
    if in_sweep:
        if cfg.checkpoint.save_dir in _swept:
            raise InputError(
                f"The jobs of this sweep would resume each other in {cfg.checkpoint.save_dir}. "
                "Leave checkpoint.save_dir out, and choose their place with hydra.sweep.dir."
            )
        _swept.add(cfg.checkpoint.save_dir)
    os.chdir(hydra.runtime.cwd)


def _train(cfg: Any) -> None:
    from fairseq_cli import train

    logging.raiseExceptions = False  # Ctrl-C also ends the reader of a pipe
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
    except Exception:  # torch would show only that of the rank that happens to end first
        traceback.print_exc()
        sys.exit(1)


def _gpus(cfg: Any) -> int:
    return 0 if cfg.common.cpu else Cuda.present()


def _pass_on(number: int) -> None:
    """A terminal has given the ranks its Ctrl-C already, and a second would stop them unsaved."""
    for rank in multiprocessing.active_children():
        with contextlib.suppress(ProcessLookupError):
            os.kill(cast(int, rank.pid), signal.SIGTERM if number == signal.SIGINT else number)


def _kill_ranks() -> None:
    for rank in multiprocessing.active_children():
        rank.kill()
    leave()


def launch(cfg: Any) -> None:
    _return_to_users_directory(cfg)
    if cfg.common.tpu:
        if under_torchrun() and os.environ["WORLD_SIZE"] != "1":
            raise InputError("One process drives every XLA device: start it without torchrun.")
        _train(cfg)
        return
    ranks = find_ranks(cfg.distributed_training, _gpus(cfg))
    keep_global_batch(cfg, ranks.total, quiet=ranks.first > 0)
    if len(ranks.devices) == 1:  # in this process, so that the trainer itself gets the signals
        _run_rank(0, cfg, ranks)
        return
    signals = Signals(_pass_on, _kill_ranks)
    try:
        torch.multiprocessing.spawn(_run_spawned_rank, (cfg, ranks), len(ranks.devices))
    except torch.multiprocessing.ProcessExitedException as ended:
        if signals.received and ended.exit_code != 1:  # also of a rank that was still starting
            raise SystemExit(128 + signals.received) from None
        if ended.exit_code not in (*STOPPED, 1):
            raise
        raise SystemExit(ended.exit_code) from None
    finally:
        signals.close()
