"""Starts a run's processes, from the directory in which the user typed the command."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
from fairseq.dataclass.initialize import add_defaults
from fairseq.dataclass.utils import omegaconf_no_object_check
from fairseq.utils import reset_logging
from hydra._internal.utils import get_args
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from w2v_plugin.backends.cuda import Cuda
from w2v_plugin.corpus.split import load_clips
from w2v_plugin.errors import InputError
from w2v_plugin.host import share_of, this_host, under_torchrun
from w2v_plugin.plugin.log import logging_config
from w2v_plugin.plugin.ranks import Ranks, find_ranks, join
from w2v_plugin.plugin.settings import Launch, compute_threads, loader_threads, train_splits
from w2v_plugin.plugin.training import main
from w2v_plugin.run.command import BEGAN, Result, parse_overrides
from w2v_plugin.run.global_batch import GlobalBatch, useful_devices
from w2v_plugin.run.published import WORLD_SIZE, recipes
from w2v_plugin.run.saving import STOPPED, Signals, leave

logger = logging.getLogger(__name__)

_swept: set[str] = set()  # the save_dir of each job that this process has run


def launch(cfg: Any) -> float:
    """Runs the training that hydra has configured. Returns its best score, or infinity."""
    add_defaults(cfg)
    with omegaconf_no_object_check():
        cfg = OmegaConf.create(OmegaConf.to_container(cfg, resolve=True, enum_to_str=True))
    OmegaConf.set_struct(cfg, True)
    try:
        score = _start_ranks(cfg).score
    except (Exception, SystemExit) as error:  # a spawned rank's error comes as an exit
        if not cfg.common.suppress_crashes or getattr(error, "code", None) in STOPPED:
            raise
        logger.error(f"Crashed! {error}")
        score = None
    return math.inf if score is None else score


def _start_ranks(cfg: Any) -> Result:
    began = float(os.environ.pop(BEGAN, time.time()))
    is_users, logs = _leave_hydra(cfg)
    options, limits = cfg.distributed_training, cfg.dataset
    sized = map(is_users, ("dataset.max_tokens", "dataset.batch_size", "optimization.update_freq"))
    update_freq = list(cfg.optimization.update_freq)
    batch = GlobalBatch(options.distributed_world_size, update_freq, may_merge=not any(sized))
    found = Launch(batch, began, is_users("dataset.num_workers"), logs)
    if cfg.common.tpu:
        if under_torchrun() and os.environ["WORLD_SIZE"] != "1":
            raise InputError("One process drives every XLA device: start it without torchrun.")
        return main(cfg, found)

    def useful(gpus: int) -> int:
        nonlocal batch
        sizes = limits.max_tokens, limits.batch_size, functools.partial(_longest_clip, cfg)
        count, batch = useful_devices(batch, gpus, is_users(WORLD_SIZE), *sizes)
        return count

    ranks = find_ranks(options, _gpus(cfg), useful)
    options.distributed_world_size, found = ranks.total, found._replace(global_batch=batch)
    if len(ranks.devices) == 1:  # in this process, so that the loop itself gets the signals
        return _run_rank(0, cfg, found, ranks)
    _spawn(cfg, found, ranks)
    return Result()


def _leave_hydra(cfg: Any) -> tuple[Callable[[str], bool], dict[str, Any] | None]:
    """Goes back to the user's directory: in hydra's, no path is right and no rerun resumes.

    Returns a test of whether the user has chosen an option's value, and the logging's settings.
    """
    if cfg.common.reset_logging:
        reset_logging()
    if not HydraConfig.initialized():
        return lambda _: True, None
    hydra, flags, logs = HydraConfig.get(), get_args(), None
    words: Any = OmegaConf.to_container(hydra.overrides)
    typed = parse_overrides([*words["task"], *words["hydra"]])
    shipped = (
        not flags.config_path
        and Path(hydra.runtime.cwd, flags.config_dir or "").resolve() == recipes().resolve()
    )
    if not cfg.common.reset_logging:
        logs = logging_config(hydra.job_logging, cfg.common, "common.log_format" in typed)
    # The jobs of a sweep must not share checkpoints, and hydra.run.dir=X means X/checkpoints.
    in_sweep = not OmegaConf.is_missing(hydra.job, "num")
    if in_sweep or ("hydra.run.dir" in typed and cfg.checkpoint.save_dir == "checkpoints"):
        cfg.checkpoint.save_dir = os.path.abspath(cfg.checkpoint.save_dir)
    if in_sweep:
        if cfg.checkpoint.save_dir in _swept:
            raise InputError(
                f"The jobs of this sweep would resume each other in {cfg.checkpoint.save_dir}. "
                "Leave checkpoint.save_dir out, and choose their place with hydra.sweep.dir."
            )
        _swept.add(cfg.checkpoint.save_dir)
    os.chdir(hydra.runtime.cwd)
    return lambda key: key in typed or not shipped, logs


def _longest_clip(cfg: Any) -> tuple[int, float]:
    """Returns the samples and seconds of the longest training clip that shares batches."""
    task = cfg.task
    limits = cfg.dataset.max_tokens, task.max_sample_size, task.max_keep_size
    most = min(filter(None, limits), default=math.inf)
    splits = (load_clips(Path(task.data), name, task.sample_rate) for name in train_splits(cfg))
    samples = max(int(x.samples.max(where=x.samples <= most, initial=0)) for x in splits)
    return samples, samples / task.sample_rate


def _run_rank(place: int, cfg: Any, found: Launch, ranks: Ranks) -> Result:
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
        return main(cfg, found)
    assert ranks.meeting is not None
    logger.info(f"rank {options.distributed_rank} of {ranks.total} joins at {ranks.meeting}")
    backend = options.distributed_backend if gpus else "gloo"
    device = torch.device("cuda", options.device_id) if backend == "nccl" else None
    join(backend, ranks.meeting, options.distributed_rank, ranks.total, device)
    logging.getLogger().setLevel(logging.WARNING if options.distributed_rank else logging.INFO)
    result = main(cfg, found)
    torch.distributed.barrier()
    # Not after an error: NCCL would wait for exchanges that the other ranks never join.
    torch.distributed.destroy_process_group()
    return result


def _run_spawned_rank(place: int, cfg: Any, found: Launch, ranks: Ranks) -> None:
    try:
        _run_rank(place, cfg, found, ranks)
    except InputError as error:  # torch would bury it in a traceback
        Result(error=str(error)).report()
        sys.exit(1)
    except Exception:  # torch would show only that of the rank that happens to end first
        traceback.print_exc()
        sys.exit(1)


def _gpus(cfg: Any) -> int:
    return 0 if cfg.common.cpu else Cuda.present()


def _pass_on(number: int) -> None:
    """Signals the ranks. They have a terminal's Ctrl-C, and a second would stop them unsaved."""
    for rank in multiprocessing.active_children():
        with contextlib.suppress(ProcessLookupError):
            os.kill(cast(int, rank.pid), signal.SIGTERM if number == signal.SIGINT else number)


def _kill_ranks() -> None:
    for rank in multiprocessing.active_children():
        rank.kill()
    leave()


@contextlib.contextmanager
def _sharing_cores(cfg: Any, found: Launch, ranks: int) -> Iterator[None]:
    """Sets OMP_NUM_THREADS for spawned ranks, whose BLAS reads it before any of our code runs."""
    if "OMP_NUM_THREADS" in os.environ:
        yield
        return
    host = this_host()
    cores = share_of(host, [host] * ranks).cores
    loaders = loader_threads(cfg.dataset.num_workers, found.fixed_workers, cores)
    os.environ["OMP_NUM_THREADS"] = str(compute_threads(cores, loaders))
    try:
        yield
    finally:
        del os.environ["OMP_NUM_THREADS"]


def _spawn(cfg: Any, found: Launch, ranks: Ranks) -> None:
    """Runs this node's ranks in processes of their own, and passes signals on to them."""
    signals = Signals(_pass_on, _kill_ranks)
    try:
        with _sharing_cores(cfg, found, len(ranks.devices)):
            torch.multiprocessing.spawn(_run_spawned_rank, (cfg, found, ranks), len(ranks.devices))
    except torch.multiprocessing.ProcessExitedException as ended:
        if signals.received and ended.exit_code != 1:  # also of a rank that was still starting
            raise SystemExit(128 + signals.received) from None
        if ended.exit_code not in (*STOPPED, 1):
            raise
        raise SystemExit(ended.exit_code) from None
    finally:
        signals.close()
