"""A node's cores and memory are shared among its ranks."""

import pytest
import torch
from omegaconf import OmegaConf

from w2v_plugin import host
from w2v_plugin.backends import Backend
from w2v_plugin.host import Host, Share, share_of
from w2v_plugin.plugin import settings


def process(cores, name="a", memory=64, quota=None):
    return Host(name, frozenset(cores), quota or len(cores), memory)


@pytest.mark.parametrize(
    "everyone,expected",
    [
        ([process(range(48))] * 6, Share(8, 10)),
        ([process(range(2))] * 8, Share(1, 8)),
        ([process(range(8)), process(range(8, 16))], Share(8, 32)),  # pinned apart, as by SLURM
        ([process(range(8)), process(range(8), "b", memory=20)], Share(8, 20)),
        ([process(range(64), quota=8)] * 2, Share(4, 32)),
    ],
)
def test_shares(everyone, expected):
    assert share_of(everyone[0], everyone) == expected


def test_a_containers_limits_count(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    files = {"own": "0::/job/step", "job/memory.max": "1000", "job/step/memory.max": "max"}
    for name, text in {**files, "cpu.max": "50000 100000"}.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    assert host.this_host()[2:] == (0.5, 1000)


@pytest.mark.parametrize(
    "cores,typed,own_limit,loaders,threads",
    [(16, False, False, 6, [10]), (4, False, False, 3, [1]), (4, True, True, 6, [])],
)
def test_a_rank_fits_its_threads_to_its_cores(
    monkeypatch, cores, typed, own_limit, loaders, threads
):
    cfg, limits = OmegaConf.create({"dataset": {"num_workers": 6}}), []
    monkeypatch.setattr(settings, "this_host", lambda: process(range(cores)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", limits.append)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    if not own_limit:
        monkeypatch.delenv("OMP_NUM_THREADS")
    settings._take_share_of_host(
        cfg, settings.Launch(None, 0, typed), Backend(torch.device("meta"))
    )
    assert (cfg.dataset.num_workers, limits) == (loaders, threads)
