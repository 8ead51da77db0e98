"""Works out a run's ranks from torchrun, SLURM or the configuration, and joins them.

Left alone, gloo listens on the address of the host's name. Many systems give that name a loopback
address, which no other node can reach (pytorch issue 68726). So `join` finds the network by which
the ranks reach each other. NCCL finds its own way.
"""

from __future__ import annotations

import ipaddress
import logging
import os
import socket
import subprocess
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from w2v_plugin.errors import InputError
from w2v_plugin.host import under_torchrun

logger = logging.getLogger(__name__)


_INTERFACE = "GLOO_SOCKET_IFNAME"


class Ranks(NamedTuple):
    total: int  # in the whole run
    meeting: str | None = None  # an `init_method` of torch.distributed
    first: int = 0  # of those that this command starts
    devices: tuple[int, ...] = (0,)  # for each of those, its GPU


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
    """Returns a rank for each GPU of a node's only task, or else one for each task."""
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


def join(backend: str, meeting: str, rank: int, count: int, device: torch.device | None) -> None:
    """Makes torch's default process group. `meeting` is its `init_method`.

    With the rank's `device`, NCCL connects at once, and a barrier need not guess the GPU.
    """
    store, _, _ = next(dist.rendezvous(meeting, rank, count))
    # torchrun's store outlives a restart of its ranks.
    store = dist.PrefixStore(f"w2v{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)
    server = store.underlying_store
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    if isinstance(server, dist.TCPStore):
        own = _own_address(store, server.host, rank, count)
        if _INTERFACE not in os.environ and (name := _interface_of(own)):
            os.environ[_INTERFACE] = name
    dist.init_process_group(backend, store=store, rank=rank, world_size=count, device_id=device)


def _own_address(store: dist.Store, first_host: str, rank: int, count: int) -> str:
    """Returns this rank's address. The first node may know it only by its route to another."""
    own = _source_towards(first_host)
    store.set(f"address{rank}", own)
    if not _is_loopback(own):
        return own
    others = (store.get(f"address{other}").decode() for other in range(count))
    return next((_source_towards(other) for other in others if not _is_loopback(other)), own)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _source_towards(host: str) -> str:
    """Asks the routing table, by connecting a datagram socket, which sends nothing."""
    places = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    family, kind, _, _, place = min(places, key=lambda found: found[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(place)
        return probe.getsockname()[0]


def _interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None
