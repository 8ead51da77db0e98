"""Joins a run's ranks, over the network by which they reach each other.

Left alone, gloo listens on the address of the host's name. Many systems give that name a loopback
address, which no other node can reach (pytorch issue 68726). NCCL finds its own way.
"""

from __future__ import annotations

import ipaddress
import os
import socket

import psutil
import torch
import torch.distributed as dist

_INTERFACE = "GLOO_SOCKET_IFNAME"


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
    """The first node may know itself by loopback only, so it takes its route to another node."""
    own = _source_towards(first_host)
    store.set(f"address{rank}", own)
    if not _is_loopback(own):
        return own
    others = (store.get(f"address{other}").decode() for other in range(count))
    return next((_source_towards(other) for other in others if not _is_loopback(other)), own)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _source_towards(host: str) -> str:
    """Connecting a datagram socket asks the routing table, and sends nothing."""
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
