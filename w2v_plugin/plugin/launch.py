"""Starts a run's processes, from the directory in which the user typed the command."""

from __future__ import annotations

import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf, open_dict

from w2v_plugin.backends.cuda import Cuda
from w2v_plugin.errors import InputError
from w2v_plugin.host import share_of, this_host
from w2v_plugin.plugin.global_batch import WORLD_SIZE, allow_merging, set_devices, useful_devices
from w2v_plugin.plugin.log import set_up_log
from w2v_plugin.plugin.overrides import set_by_user
from w2v_plugin.plugin.ranks import Ranks, find_ranks, under_torchrun
from w2v_plugin.plugin.setup import compute_threads, loader_threads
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
    device = torch.device("cuda", options.device_id) if backend == "nccl" else None
    join(backend, ranks.meeting, options.distributed_rank, ranks.total, device)
    logging.getLogger().setLevel(logging.WARNING if options.distributed_rank else logging.INFO)
    _train(cfg)
    torch.distributed.barrier()
    # Not after an error: NCCL would wait for exchanges that the other ranks never join.
    torch.distributed.destroy_process_group()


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


@contextlib.contextmanager
def _sharing_cores(cfg: Any, ranks: int) -> Iterator[None]:
    """Sets OMP_NUM_THREADS for spawned ranks, whose BLAS reads it before any of our code runs."""
    if "OMP_NUM_THREADS" in os.environ:
        yield
        return
    host = this_host()
    cores = share_of(host, [host] * ranks).cores
    os.environ["OMP_NUM_THREADS"] = str(compute_threads(cores, loader_threads(cfg, cores)))
    try:
        yield
    finally:
        del os.environ["OMP_NUM_THREADS"]


def launch(cfg: Any, recipes: Path) -> None:
    """Runs the training to its end. `recipes` is the folder of the shipped ones."""
    _return_to_users_directory(cfg)
    is_users = functools.partial(set_by_user, recipes)
    allow_merging(cfg, is_users)
    with open_dict(cfg):
        cfg.fixed_num_workers = is_users("dataset.num_workers")
    if cfg.common.tpu:
        if under_torchrun() and os.environ["WORLD_SIZE"] != "1":
            raise InputError("One process drives every XLA device: start it without torchrun.")
        _train(cfg)
        return
    useful = functools.partial(useful_devices, cfg, is_users(WORLD_SIZE))
    ranks = find_ranks(cfg.distributed_training, _gpus(cfg), useful)
    set_devices(cfg, ranks.total)
    if len(ranks.devices) == 1:  # in this process, so that the trainer itself gets the signals
        _run_rank(0, cfg, ranks)
        return
    signals = Signals(_pass_on, _kill_ranks)
    try:
        with _sharing_cores(cfg, len(ranks.devices)):
            torch.multiprocessing.spawn(_run_spawned_rank, (cfg, ranks), len(ranks.devices))
    except torch.multiprocessing.ProcessExitedException as ended:
        if signals.received and ended.exit_code != 1:  # also of a rank that was still starting
            raise SystemExit(128 + signals.received) from None
        if ended.exit_code not in (*STOPPED, 1):
            raise
        raise SystemExit(ended.exit_code) from None
    finally:
        signals.close()
