"""Ranks under SLURM and across nodes. Every rank is a CPU process of this machine."""

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from types import SimpleNamespace

import pytest

from tests.plugin.helpers import NO_RANDOMNESS, SGD, column, distance
from tests.support import BIN, Job, execute, free_port, train, train_command
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.ranks import Ranks, find_ranks

FOUR_BATCHES = (
    *NO_RANDOMNESS,
    *SGD,
    "task.max_shapes=1",
    "distributed_training.distributed_world_size=4",
    "optimization.lr=[0.002]",
)


@pytest.fixture(scope="module")
def alone(corpus, pretrained, tmp_path_factory):
    return train(corpus, pretrained["base"], tmp_path_factory.mktemp("alone"), *FOUR_BATCHES)


def assert_same(run, alone):
    assert "plan: device 2 x CPU" in run.output and "update_freq [1] becomes [2]" in run.output
    assert column(run, "nsentences") == column(alone, "nsentences")
    assert distance(run.state(), alone.state()) < 1e-5


def slurm(nodes, tasks, node=0, task=0, local=0):
    names = "STEP_NUM_NODES", "STEP_NUM_TASKS", "NODEID", "PROCID", "LOCALID", "STEP_NODELIST"
    values = nodes, tasks, node, task, local, "n[1-9]"
    return {f"SLURM_{name}": str(value) for name, value in zip(names, values, strict=True)}


@pytest.fixture
def scontrol(tmp_path):
    """A PATH on which it names loopback as the first node."""
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho 127.0.0.1; echo 127.0.0.2\n")
    (tmp_path / "scontrol").chmod(0o755)
    return {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}


def options(**changes):
    usual = {"port": 7, "world_size": 24, "init_method": None, "rank": 0, "no_spawn": False}
    named = {f"distributed_{key}": value for key, value in {**usual, **changes}.items()}
    return SimpleNamespace(device_id=1, **named)


MEETING = "tcp://127.0.0.1:7"


@pytest.mark.parametrize(
    "env,changes,gpus,expected",
    [
        (slurm(2, 2, node=1), {}, 4, Ranks(8, MEETING, 4, (0, 1, 2, 3))),
        (slurm(3, 3, node=2), {}, 1, Ranks(3, MEETING, 2, (0,))),
        (slurm(2, 8, 1, 6, 2), {}, 4, Ranks(8, MEETING, 6, (2,))),
        (slurm(2, 8, 1, 6, 2), {}, 1, Ranks(8, MEETING, 6, (0,))),  # --gpus-per-task=1
        (slurm(1, 1), {}, 1, Ranks(1)),
        (slurm(2, 2), {"port": -1}, 1, Ranks(1)),
        ({}, {}, 4, Ranks(3, MEETING, 0, (0, 1, 2))),
        ({}, {"world_size": 1}, 2, Ranks(2, MEETING, 0, (0, 1))),
        ({}, {}, 0, Ranks(1)),
        ({}, {"init_method": "x", "rank": 8}, 2, Ranks(24, "x", 8, (0, 1))),
        ({}, {"init_method": "x", "rank": 9, "no_spawn": True}, 2, Ranks(24, "x", 9, (1,))),
    ],
)
def test_who_starts_which_ranks(monkeypatch, env, changes, gpus, expected):
    monkeypatch.setattr(os, "environ", {**env})
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: "127.0.0.1\n127.0.0.2\n")
    assert find_ranks(options(**changes), gpus, lambda count: min(count, 3)) == expected


def test_without_scontrol_the_way_out_works(monkeypatch):
    for name, value in {**slurm(2, 2), "PATH": ""}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="Set MASTER_ADDR"):
        find_ranks(options(), 1, int)
    monkeypatch.setenv("MASTER_ADDR", "n1")
    assert find_ranks(options(), 1, int).meeting == "tcp://n1:7"


def test_a_port_without_slurm_trains_in_one_process(corpus, pretrained, alone, tmp_path):
    port = f"distributed_training.distributed_port={free_port()}"
    run = train(corpus, pretrained["base"], tmp_path, *FOUR_BATCHES, port)
    assert "plan: device 1 x CPU" in run.output and distance(run.state(), alone.state()) == 0


def test_a_bare_file_with_a_port_and_no_schedule(corpus, pretrained, tmp_path):
    groups = {
        "task": {"_name": "static_audio_finetuning", "data": str(corpus)},
        "criterion": {"_name": "static_ctc"},
        "model": {"_name": "static_wav2vec_ctc", "w2v_path": str(pretrained["base"])},
        "common": {"cpu": True, "log_format": "json", "log_interval": 1},
        "dataset": {"max_tokens": 64000},
        "optimizer": {"_name": "adam"},
        "optimization": {"max_update": 2, "lr": [0.0002]},
        "distributed_training": {"distributed_world_size": 1, "distributed_port": free_port()},
    }
    (tmp_path / "own.yaml").write_text(f"# @package _group_\n{json.dumps(groups)}")
    words = "--user-dir", "w2v_plugin", "--config-dir", tmp_path, "--config-name", "own"
    run = execute([BIN / "fairseq-hydra-train", *words], tmp_path)
    assert column(run, "lr") == [0.0002] * 2


def start_tasks(command, folder, scontrol):
    command = [*command, f"distributed_training.distributed_port={free_port()}"]
    return [Job(command, folder, env={**scontrol, **slurm(2, 2, n, n)}) for n in (0, 1)]


def test_slurm_keeps_an_updates_batch(corpus, pretrained, alone, scontrol, tmp_path):
    command = train_command(corpus, pretrained["base"], tmp_path, *FOUR_BATCHES)
    first, _ = (task.finish() for task in start_tasks(command, tmp_path, scontrol))
    assert_same(first, alone)


def two_gpus():
    """Only the launcher is told so. The ranks that it spawns find none, and use the CPU."""
    from w2v_plugin.plugin import launch

    launch._gpus = lambda cfg: 2


@pytest.mark.parametrize("spawned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sigterm_reaches_the_trainers(corpus, pretrained, scontrol, tmp_path, spawned):
    long = "optimization.max_update=9999", "model.compile=false"
    command = train_command(corpus, pretrained["base"], tmp_path, *FOUR_BATCHES, *long)
    if spawned:
        tasks = [Job(command, tmp_path, prelude=two_gpus)]
    else:
        tasks = start_tasks(command, tmp_path, scontrol)
    tasks[0].wait_for('"num_updates": "2"')
    tasks[-1].process.terminate()
    runs = [task.finish(check=False) for task in tasks]
    assert {run.status for run in runs} == {128 + signal.SIGTERM}
    assert "plan: device 2 x" in runs[0].output
    saved = runs[0].state()["optimizer_history"][-1]["num_updates"]
    assert saved == column(runs[0], "num_updates")[-1]


@pytest.fixture
def nodes(tmp_path):
    """Command prefixes for two hosts on a cable, each of which knows its own name as loopback."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    spaces, prefixes = [f"w2v{uuid.uuid4().hex[:8]}" for _ in range(2)], []

    def ip(words):
        return subprocess.run(["ip", *words.split()], capture_output=True).returncode

    try:
        if any(ip(f"netns add {space}") for space in spaces):
            pytest.skip("cannot make network namespaces")
        assert not ip(f"-n {spaces[0]} link add cable type veth peer name cable netns {spaces[1]}")
        for own, space in enumerate(spaces):
            for words in (
                f"addr add 10.9.0.{own + 1}/24 dev cable",
                "link set cable up",
                "link set lo up",
            ):
                assert not ip(f"-n {space} {words}")
            hosts = tmp_path / f"hosts{own}"
            hosts.write_text(
                f"127.0.0.1 localhost\n127.0.1.1 node{own}\n10.9.0.{2 - own} node{1 - own}\n"
            )
            enter = f'hostname node{own} && mount --bind {hosts} /etc/hosts && exec "$@"'
            unset = ["env", "-u", "GLOO_SOCKET_IFNAME"]
            prefixes.append(
                ["ip", "netns", "exec", space, "unshare", "-um", "sh", "-c", enter, "-", *unset]
            )
        yield prefixes
    finally:
        for space in spaces:
            ip(f"netns delete {space}")


def on_nodes(nodes, command, folder, how):
    if how == "torchrun":
        start = [command[0].with_name("torchrun"), "--nnodes=2", "--master-addr=node0"]
        return [Job([*nodes[n], *start, f"--node-rank={n}", *command], folder) for n in (0, 1)]
    command = [*command, "distributed_training.distributed_port=23456"]
    first = {"MASTER_ADDR": "node0"}
    return [Job([*nodes[n], *command], folder, env=first | slurm(2, 2, n, n)) for n in (0, 1)]


@pytest.mark.parametrize("how", ["slurm", "torchrun"])
@pytest.mark.slow
def test_nodes_whose_names_are_loopback(corpus, pretrained, alone, nodes, tmp_path, how):
    command = train_command(corpus, pretrained["base"], tmp_path, *FOUR_BATCHES)
    first, _ = (job.finish() for job in on_nodes(nodes, command, tmp_path, how))
    assert_same(first, alone)


@pytest.mark.slow
def test_gloo_alone_fails_on_those_nodes(nodes, tmp_path):
    code = (
        "import sys, datetime, torch.distributed as d; d.init_process_group('gloo', "
        "'tcp://node0:23456', datetime.timedelta(seconds=20), 2, int(sys.argv[1])); d.barrier()"
    )
    jobs = [Job([*nodes[n], sys.executable, "-c", code, n], tmp_path) for n in (0, 1)]
    runs = [job.finish(check=False) for job in jobs]
    assert all(run.status for run in runs) and "127.0.1.1" in runs[0].output + runs[1].output
