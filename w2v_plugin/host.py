"""The machine that a command runs on: its cores and memory, devices, cache folder and locale.

Nothing here imports torch until it is needed, so that a command's arguments are parsed at once.
"""

from __future__ import annotations

import io
import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import platformdirs
import psutil

Item = TypeVar("Item")
Result = TypeVar("Result")

# A device has the name that the recipes use and the one that torch uses. Both work everywhere.
DEVICES = {"cpu": "cpu", "gpu": "cuda", "tpu": "xla"}
DEVICE_NAMES = (*dict.fromkeys([*DEVICES, *DEVICES.values()]), "mps")

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Host(NamedTuple):
    """What one process may use."""

    name: str
    cores: frozenset[int]
    quota: float  # in cores: a container may see more than it is given time on
    memory: int  # bytes that are available


class Share(NamedTuple):
    """One rank's part of a node's cores and memory."""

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


def map_ahead(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int,
    ahead: int = 0,
    initializer: Callable[[], None] | None = None,
) -> Iterator[Result]:
    """Maps in threads, and yields the results in order with `ahead` (or `threads`) under way.

    `Executor.map` would take in every item at once: gigabytes for a large corpus, and a slow
    Ctrl-C. With no threads, the reader's own does the work.
    """
    if not threads:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, initializer=initializer)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > (ahead or threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def load_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int = 0
) -> Iterator[Result]:
    """Maps as `map_ahead` does, in threads in which torch starts no OpenMP team.

    Each thread has its own limit, which it takes at its first use of torch from the last that any
    thread has set. `get_num_threads` counts as that use, so the reader keeps its limit.
    """
    import torch  # the other users of this module start without it

    def use_one_core() -> None:
        torch.get_num_threads()
        torch.set_num_threads(1)

    torch.get_num_threads()
    return map_ahead(function, items, threads, ahead, use_one_core)


def torch_name(name: str) -> str:
    """Returns torch's name for a device, which may have a number, as in `gpu:1`."""
    kind, colon, number = name.partition(":")
    return DEVICES.get(kind, kind) + colon + number


def recipe_name(name: str) -> str:
    """Returns the recipes' name for a device. Apple's GPU, `mps`, is a Mac's `gpu`."""
    name = "cuda" if name == "mps" else name
    return next((ours for ours, theirs in DEVICES.items() if theirs == name), name)


def cache_folder(name: str) -> Path:
    """Returns the folder of one of our caches, under `$XDG_CACHE_HOME` or the system's default."""
    try:
        return platformdirs.user_cache_path("w2v_plugin", appauthor=False) / name
    except RuntimeError:  # a container's user may have no home. Writing there fails safely.
        return Path(os.devnull, name)


def use_utf8(command: str) -> None:
    """Lets `command` work in a locale that cannot spell the user's text or file names.

    Call it first: in an ASCII locale it starts the command again in Python's UTF-8 mode, as the
    encoding of file names is fixed when Python starts. A program that merely calls the command's
    function is not started again.
    """
    is_program = os.path.basename(sys.argv[0]) == command
    if is_program and sys.getfilesystemencoding() == "ascii":
        os.environ["PYTHONUTF8"] = "1"  # for the ranks too
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.argv])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding != "utf-8":
            stream.reconfigure(errors="backslashreplace")


def under_torchrun() -> bool:
    return {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK"} <= os.environ.keys()
