"""examples/train.sbatch under a real SLURM of two nodes, in a network namespace of its own."""

import os
import re
import shutil
import subprocess
import time
import uuid

import pytest

from tests.support import BIN, ROOT, environment, train_command

pytestmark = pytest.mark.slow

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=gentle Nodes=ALL PriorityTier=1 GraceTime=30
PartitionName=high Nodes=ALL PriorityTier=2
"""
# A real model takes seconds to save, in which nothing may kill it.
SLOW_DISK = """
import sys, time
sys.addaudithook(lambda event, x: event == "os.rename" and "_last" in str(x[1]) and time.sleep(4))
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a SLURM command, and returns its output."""
    if os.geteuid() or not all(map(shutil.which, ("ip", "munged", "slurmctld", "slurmd"))):
        pytest.skip("needs root, iproute2, munge and SLURM")
    folder, space = tmp_path_factory.mktemp("slurm"), f"w2v{uuid.uuid4().hex[:8]}"
    host = os.uname().nodename.partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but it is looked for
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "sitecustomize.py").write_text(SLOW_DISK)
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    env = environment(SLURM_CONF=folder / "slurm.conf", PATH=path, MASTER_ADDR="127.0.0.1")
    env["PYTHONPATH"] = str(folder)
    inside = ["ip", "netns", "exec", space]

    def run(*words):
        return subprocess.check_output([*inside, *map(str, words)], env=env, cwd=folder, text=True)

    subprocess.run(["ip", "netns", "add", space], check=True)
    try:
        run("ip", "link", "set", "lo", "up")
        # SLURM resolves no address on a host that has only loopback's.
        run("ip", "addr", "add", "10.9.0.1/32", "dev", "lo")
        files = (f"--{x}-file={folder}/{x}" for x in ("key", "log", "pid", "seed"))
        run("munged", "--force", f"--socket={folder}/munge.socket", *files)
        run("slurmctld", "-L", folder / "slurmctld.log")
        for node in ("n1", "n2"):
            run("slurmd", "-N", node, "-L", folder / f"{node}.log")
        yield run
    finally:
        left = subprocess.check_output(["ip", "netns", "pids", space], text=True).split()
        subprocess.run(["kill", "-9", *left])
        subprocess.run(["ip", "netns", "delete", space], check=True)


def wait_until(condition, log):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, log.read_text()[-3000:]
        time.sleep(0.2)


def test_a_job_goes_on_where_it_was_stopped(slurm, corpus, pretrained, tmp_path):
    command = train_command(
        corpus, pretrained["base"], tmp_path, "optimization.max_update=99999", "model.compile=false"
    )
    (log := tmp_path / "log").touch()
    options = "--parsable", "--nodes=2", f"--output={log}", "--time=60"
    job = slurm("sbatch", *options, ROOT / "examples/train.sbatch", *command[3:]).strip()

    def state():
        return slurm("squeue", "--noheader", "--states=all", "--format=%T", "--job", job).strip()

    def pre_empt():
        slurm("sbatch", "--partition=high", "--nodes=2", "--exclusive", "--wrap=true")

    def warn_of_the_limit():
        slurm("scancel", "--batch", "--signal=USR1", job)
        wait_until(lambda: state() == "PENDING", log)
        slurm("scontrol", "update", f"JobId={job}", "Partition=gentle")

    seen = 0
    for stop in (pre_empt, warn_of_the_limit, pre_empt, lambda: slurm("scancel", job)):
        wait_until(lambda seen=seen: '"num_updates"' in log.read_text()[seen:], log)
        stop()
        wait_until(lambda: state() in ("PENDING", "CANCELLED"), log)
        seen = len(log.read_text())
        if state() == "PENDING":
            slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")  # not in two minutes
    assert state() == "CANCELLED" and log.read_text().count("plan: device 2 x CPU") == 4
    saved = re.findall(r"SIGTERM: saving at update (\d+)", log.read_text())
    resumed = re.findall(r"resuming .* at update (\d+)", log.read_text())
    assert len(resumed) == 3 and resumed == list(dict.fromkeys(saved))[:3]
    assert log.read_text().count("Saved checkpoint") == 4
