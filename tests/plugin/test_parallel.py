"""Several devices give one device's results. Ranks are gloo processes; XLA runs on the CPU."""

import json
import re

import pytest
import torch

from tests.plugin.helpers import ALL_RANDOMNESS, NO_RANDOMNESS, SGD, column, distance, on_xla
from tests.support import (
    ROOT,
    Job,
    execute,
    free_port,
    torchrun,
    train,
    train_command,
    write_corpus,
    write_split,
)

# Eight batches an update on any number of devices; an epoch ends on fewer.
SAME_UPDATES = (
    *NO_RANDOMNESS,
    *SGD,
    "task.max_shapes=1",
    "distributed_training.distributed_world_size=8",
    "model.freeze_finetune_updates=1",
    "optimization.lr=[0.002]",
    "optimization.clip_norm=50",
    "optimization.max_update=6",
)
HARD_FOR_DDP = (
    *ALL_RANDOMNESS,
    "model.checkpoint_activations=true",
    "model.freeze_finetune_updates=2",
    "common.fp16=true",
    "common.fp16_init_scale=1",
    "optimization.update_freq=[2]",
    "optimization.max_update=8",
)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_corpus(tmp_path_factory.mktemp("data"), train=70, valid=9)
    with (folder / "dict.ltr.txt").open("a") as dictionary:
        dictionary.write("z 1\n")  # eleven outputs do not shard evenly
    return folder


@pytest.fixture(scope="module")
def one_device(data, pretrained, tmp_path_factory):
    return train(data, pretrained["base"], tmp_path_factory.mktemp("one"), *SAME_UPDATES)


def assert_same(run, one_device, pretrained):
    assert column(run, "nsentences") == column(one_device, "nsentences")
    for key in ("loss", "gnorm"):
        assert column(run, key) == pytest.approx(column(one_device, key), rel=1e-4)
    assert column(run, "wer", "valid") == column(one_device, "wer", "valid")
    assert column(run, "loss", "valid") == pytest.approx(column(one_device, "loss", "valid"), 1e-4)
    assert distance(run.state(), one_device.state()) < 1e-5
    start = torch.load(pretrained["base"], weights_only=True)["model"]
    moved = {
        name: (weight - start[short]).abs().max()
        for name, weight in run.state()["model"].items()
        if (short := name.removeprefix("w2v_encoder.w2v_model.")) in start
    }
    assert max(moved.values()) > 1e-3
    assert not any(change for name, change in moved.items() if "feature_extractor" in name)


@pytest.mark.parametrize(
    "backend",
    ["pytorch_ddp", *(pytest.param(x, marks=slow) for x in ("legacy_ddp", "fully_sharded"))],
)
def test_two_ranks_equal_one(data, pretrained, one_device, tmp_path, backend):
    options = *SAME_UPDATES, f"distributed_training.ddp_backend={backend}"
    run = train(data, pretrained["base"], tmp_path, *options, ranks=2, launcher=True)
    assert re.search(
        rf"plan: device 2 x CPU .*, {backend.replace('legacy', 'pytorch')}\n", run.output
    )
    assert_same(run, one_device, pretrained)


@pytest.mark.parametrize(
    "count,backend",
    [
        pytest.param(2, "pytorch_ddp", marks=slow),
        pytest.param(8, "pytorch_ddp", marks=slow),
        (2, "fully_sharded"),
    ],
)
def test_xla_devices_equal_one(xla, data, pretrained, one_device, tmp_path, count, backend):
    options = *SAME_UPDATES, "device=tpu", f"distributed_training.ddp_backend={backend}"
    run = train(data, pretrained["base"], tmp_path, *options, **on_xla(count))
    assert f"plan: device {count} x XLA" in run.output
    assert_same(run, one_device, pretrained)


@slow
def test_compiled_ranks_sum_during_the_backward_pass(data, pretrained, one_device, tmp_path):
    options = "model.compile=true", "common.profile=true", "distributed_training.bucket_cap_mb=0"
    run = train(data, pretrained["base"], tmp_path, *SAME_UPDATES, *options, ranks=2)
    assert "Going on" not in run.output
    assert_same(run, one_device, pretrained)
    early, updates = sums_before_backward_ends(tmp_path / "profile/rank0/trace.json")
    assert early >= 10 * updates > 0


def sums_before_backward_ends(trace):
    """Counts the sums started before an update's last compiled backward, and the updates."""
    events = json.loads(trace.read_text())["traceEvents"]

    def starts(name):
        return sorted(x["ts"] for x in events if x.get("name") == name)

    backward, early, ends = starts("CompiledFunctionBackward"), 0, starts("aten::_foreach_norm")
    for before, end in zip([0, *ends], ends, strict=False):
        own = [ts for ts in backward if before < ts < end]
        early += sum(own[0] < ts < own[-1] for ts in starts("c10d::allreduce_"))
    return early, len(ends)


@slow
def test_two_torchrun_nodes_equal_one_device(data, pretrained, one_device, tmp_path):
    command, port = train_command(data, pretrained["base"], tmp_path, *SAME_UPDATES), free_port()
    where = "--nnodes", "2", "--master-port", port, "--node-rank"
    nodes = [Job([*torchrun(1, *where, node), *command], tmp_path) for node in (0, 1)]
    first, _ = (node.finish() for node in nodes)
    assert "plan: device 2 x" in first.output
    assert_same(first, one_device, pretrained)


@pytest.mark.parametrize("backend", ["pytorch_ddp", "legacy_ddp", "fully_sharded"])
def test_ranks_spawned_on_gpus(data, pretrained, one_device, tmp_path, backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    options = *SAME_UPDATES, "device=gpu", f"distributed_training.ddp_backend={backend}"
    exact = {"NVIDIA_TF32_OVERRIDE": 0}
    run = train(data, pretrained["base"], tmp_path, *options, fresh=True, env=exact)
    assert_same(run, one_device, pretrained)


@pytest.mark.parametrize(
    "ranks,backend,compiled",
    [
        (2, "pytorch_ddp", False),
        pytest.param(4, "pytorch_ddp", False, marks=slow),
        pytest.param(4, "legacy_ddp", False, marks=slow),
        pytest.param(2, "pytorch_ddp", True, marks=slow),
        pytest.param(2, "legacy_ddp", True, marks=slow),
        pytest.param(2, "fully_sharded", True, marks=slow),
    ],
)
def test_reduction_finishes_with_layerdrop_checkpointing_and_fp16(
    corpus, pretrained, tmp_path, ranks, backend, compiled
):
    options = (
        *HARD_FOR_DDP,
        f"distributed_training.ddp_backend={backend}",
        f"model.compile={compiled}",
    )
    force = {"W2V_FORCE_PRECISION": 1}
    run = train(corpus, pretrained["base"], tmp_path, *options, ranks=ranks, env=force)
    assert "precision fp16" in run.output and len(column(run, "loss")) == 8
    first_epoch = [line for line in run.logged("train_inner") if line["epoch"] == 1]
    assert sum(line["nsentences"] for line in first_epoch) == 24


@slow
def test_ranks_draw_different_masks(pretrained, tmp_path):
    """Two ranks hold the same clip, so equal masks would give the loss of one rank."""
    data = write_corpus(tmp_path / "data", train=1)
    write_split(data, "train", ["abcde|abcde|"])
    for name in ("train.tsv", "train.ltr"):
        lines = (data / name).read_text().splitlines(keepends=True)
        (data / name.replace("train", "twice")).write_text("".join([*lines, lines[-1]]))
    options = "optimization.max_epoch=1", "dataset.batch_size=1", "model.mask_prob=0.6"
    one = train(data, pretrained["base"], tmp_path / "one", *options)
    twice = "dataset.train_subset=twice"
    two = train(data, pretrained["base"], tmp_path / "two", *options, twice, ranks=2)
    assert column(two, "nsentences") == [2]
    assert column(two, "loss") != pytest.approx(column(one, "loss"), rel=1e-3)


@slow
def test_each_fsdp_rank_holds_half(corpus, pretrained, tmp_path):
    command = train_command(corpus, pretrained["base"], tmp_path, ranks=2)
    command = [word for word in command if "fairseq-hydra-train" not in str(word)]
    command.insert(command.index("--user-dir"), ROOT / "tests/plugin/weigh.py")
    run = execute([*command, "distributed_training.ddp_backend=fully_sharded"], tmp_path)
    state = run.state()
    weights = sum(x.nbytes for name, x in state["model"].items() if "extractor" not in name)
    moments = sum(2 * x["exp_avg"].nbytes for x in state["last_optimizer_state"]["state"].values())
    held = re.findall(r"holds (\d+) of weights and (\d+) of state", run.output)
    shares = [[int(first) / weights, int(second) / moments] for first, second in held]
    # The optimizer has no state yet at each rank's first validation.
    halves = [pytest.approx(x, abs=0.01) for x in ([0.5, 0], [0.5, 0], [0.5, 0.5], [0.5, 0.5])]
    assert shares == halves


@pytest.mark.parametrize(
    "env,words",
    [
        ({"TPU_WORKER_HOSTNAMES": "localhost,localhost"}, "several hosts"),
        ({"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "WORLD_SIZE": 2, "RANK": 0}, "torchrun"),
    ],
)
def test_xla_in_several_processes_is_refused(corpus, pretrained, tmp_path, env, words, xla):
    run = train(corpus, pretrained["base"], tmp_path, "device=tpu", env=env, check=False)
    assert run.status == 1 and words in run.output.rpartition("error: ")[2]
