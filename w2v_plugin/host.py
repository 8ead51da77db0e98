"""The host's cores and memory, and a rank's share of them."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Host(NamedTuple):
    """What one process may use."""

    name: str
    cores: frozenset[int]
    quota: float  # in cores: a container may see more than it is given time on
    memory: int  # bytes that are available


class Share(NamedTuple):
    cores: int
    memory: int


def this_host() -> Host:
    """Reads the process's affinity, and the limits of its container or SLURM job."""
    pinned = hasattr(os, "sched_getaffinity")
    cores = frozenset(os.sched_getaffinity(0) if pinned else range(os.cpu_count() or 1))
    quotas = (int(time) / int(period) for time, period in _limits("cpu.max"))
    limits = (int(x) for (x,) in (*_limits("memory.max"), *_limits("memory.limit_in_bytes")))
    memory = min([psutil.virtual_memory().available, *limits])
    return Host(socket.gethostname(), cores, min([len(cores), *quotas]), memory)


def _limits(name: str) -> Iterator[list[str]]:
    """Yields the words of this file in the process's control groups and their parents."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controller, path in (line.split(":", 2) for line in lines):
        for group in (Path(path), *Path(path).parents):
            file = _CGROUPS / controller / str(group).lstrip("/") / name
            if os.access(file, os.R_OK) and (words := file.read_text().split())[0] != "max":
                yield words


def share_of(own: Host, everyone: Sequence[Host]) -> Share:
    """Divides each core among the ranks that may run on it, and memory among a node's ranks.

    `everyone` includes `own`. All get the memory of the poorest, so that they cache alike.
    """

    def on_node(host: Host) -> list[Host]:
        return [other for other in everyone if other.name == host.name]

    node = on_node(own)
    cores = sum(1 / sum(core in host.cores for host in node) for core in own.cores)
    cores *= own.quota / len(own.cores)
    memory = min(host.memory // len(on_node(host)) for host in everyone)
    return Share(max(1, int(cores + 1e-6)), memory)
