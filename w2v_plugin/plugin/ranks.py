"""Works out a run's ranks from torchrun, SLURM or the configuration, before any is started."""

from __future__ import annotations

import logging
import os
import socket
import subprocess
from collections.abc import Callable
from typing import Any, NamedTuple

from w2v_plugin.errors import InputError

logger = logging.getLogger(__name__)


class Ranks(NamedTuple):
    total: int  # in the whole run
    meeting: str | None = None  # an `init_method` of torch.distributed
    first: int = 0  # of those that this command starts
    devices: tuple[int, ...] = (0,)  # for each of those, its GPU


def under_torchrun() -> bool:
    return {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"} <= os.environ.keys()


def find_ranks(options: Any, gpus: int, useful: Callable[[int], int]) -> Ranks:
    """Returns the run's ranks. `options` are `distributed_training`'s.

    This process sees `gpus`. If it alone starts the run, `useful` says how many of them get a rank.
    """
    port, wanted = options.distributed_port, options.distributed_world_size
    if under_torchrun():
        rank, local = int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", 0))
        meeting = options.distributed_init_method or "env://"
        return Ranks(int(os.environ["WORLD_SIZE"]), meeting, rank, (local,))
    if options.distributed_init_method:
        here = tuple(range(max(1, min(gpus, wanted))))
        own = (options.device_id,) if options.distributed_no_spawn else here
        return Ranks(wanted, options.distributed_init_method, options.distributed_rank, own)
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    if port > 0 and nodes:
        return _under_slurm(nodes, port, gpus)
    if _number("SLURM_STEP_NUM_TASKS", default=1) > 1:
        logger.warning(
            "each task of this SLURM step trains on its own. To make them one run, set "
            "distributed_training.distributed_port to a free port."
        )
    here = tuple(range(max(1, useful(gpus))))
    if len(here) == 1:
        return Ranks(1)
    return Ranks(len(here), f"tcp://127.0.0.1:{port if port > 0 else _free_port()}", 0, here)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _number(*names: str, default: int) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def _under_slurm(node_list: str, port: int, gpus: int) -> Ranks:
    """A node's only task starts a rank for each of its GPUs. Otherwise each task is a rank."""
    nodes = _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", default=1)
    each = _number("SLURM_NTASKS_PER_NODE", default=1)
    tasks = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=nodes * each)
    if tasks == nodes:
        here = tuple(range(max(1, gpus)))
        ranks = Ranks(nodes * len(here), None, _number("SLURM_NODEID", default=0) * len(here), here)
    else:
        local = _number("SLURM_LOCALID", default=0)
        # With --gpus-per-task=1 every task sees its own GPU as the first.
        ranks = Ranks(tasks, None, _number("SLURM_PROCID", default=0), (local if gpus > 1 else 0,))
    if ranks.total == 1:
        return ranks
    return ranks._replace(meeting=f"tcp://{_first_host(node_list)}:{port}")


def _first_host(node_list: str) -> str:
    if host := os.environ.get("MASTER_ADDR"):
        return host
    try:
        names = subprocess.check_output(["scontrol", "show", "hostnames", node_list], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(
            f"scontrol could not list the nodes {node_list} ({error}). Set MASTER_ADDR to the "
            "first one's name."
        ) from None
    return names.split()[0]
