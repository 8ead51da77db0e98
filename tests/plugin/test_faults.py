"""Signals, kills, a full disk, non-finite values and a failing rank."""

import functools
import random
import resource
import signal
import time

import numpy as np
import pytest
import soundfile

from tests.plugin.helpers import ALL_RANDOMNESS, SGD, all_finite, column, distance
from tests.support import Job, free_port, start, train, train_command, write_corpus

LONG = "optimization.max_update=100000", "model.compile=false"  # auto would try the compiler
OFTEN = "checkpoint.save_interval_updates=1", "checkpoint.keep_interval_updates=1"


def spoil(data, clips, value):
    """Replace clips by audio whose header is sound."""
    for clip in clips:
        path = data / f"train{clip}.wav"
        wave = value * np.random.default_rng(0).choice([-1, 1], soundfile.info(path).frames)
        soundfile.write(path, wave, 16000, subtype="FLOAT")
    return data


def stop_at(update):
    """End a run early without changing its learning-rate schedule."""
    from w2v_plugin.run.loop import Run

    step = Run.update

    def step_then_signal(run, samples):
        if run.state.num_updates + 1 == update:
            signal.raise_signal(signal.SIGTERM)
        return step(run, samples)

    Run.update = step_then_signal


def updates(run):
    return run.state()["optimizer_history"][-1]["num_updates"]


def test_sigterm_saves_at_the_next_update(corpus, pretrained, tmp_path):
    job = start(corpus, pretrained["base"], tmp_path, *LONG)
    job.wait_for('"num_updates": "3"')
    job.process.terminate()
    run = job.finish(check=False)
    assert run.status == 128 + signal.SIGTERM and updates(run) == column(run, "num_updates")[-1]
    again = train(
        corpus, pretrained["base"], tmp_path, f"optimization.max_update={updates(run) + 1}"
    )
    assert len(column(again, "loss")) == 1


@pytest.mark.parametrize("backend", ["pytorch_ddp", "fully_sharded"])
def test_sigterm_to_one_rank_stops_them_all(corpus, pretrained, tmp_path, backend):
    options = *LONG, f"distributed_training.ddp_backend={backend}"
    command = train_command(corpus, pretrained["base"], tmp_path, *options)
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    ranks = [Job(command, tmp_path, env={**world, "RANK": rank}) for rank in (0, 1)]
    ranks[0].wait_for('"num_updates": "3"')
    ranks[1].process.terminate()
    first, second = (rank.finish(check=False) for rank in ranks)
    assert first.status == second.status == 128 + signal.SIGTERM
    assert updates(first) == column(first, "num_updates")[-1]


@pytest.mark.parametrize("kills", [4, pytest.param(30, marks=pytest.mark.slow)])
def test_killed_at_random_moments_it_always_resumes(corpus, pretrained, tmp_path, kills):
    options = *OFTEN, *ALL_RANDOMNESS, *LONG, "dataset.disable_validation=true"
    draw, reached = random.Random(0), 0
    for _ in range(kills):
        job = start(corpus, pretrained["base"], tmp_path / "killed", *options)
        output = job.wait_for("Saved checkpoint")
        assert not reached or f"at update {reached}\n" in output
        time.sleep(draw.uniform(0, 0.1))
        job.process.kill()
        run = job.finish(check=False)
        assert run.status == -signal.SIGKILL and updates(run) > reached
        reached = updates(run)
    stop = functools.partial(stop_at, reached)
    whole = train(corpus, pretrained["base"], tmp_path, *options, prelude=stop, check=False)
    assert updates(whole) == reached and distance(run.state(), whole.state()) == 0


def test_a_full_disk_leaves_the_last_checkpoint_whole(corpus, pretrained, tmp_path):
    saved = train(corpus, pretrained["base"], tmp_path).save_dir / "checkpoint_last.pt"
    before, files = saved.read_bytes(), set(tmp_path.iterdir())
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)
    more = "optimization.max_update=6"
    run = train(corpus, pretrained["base"], tmp_path, more, prelude=limit, check=False)
    assert run.status == 1 and "checkpoint_" in run.output.rpartition("error: ")[2]
    assert saved.read_bytes() == before and set(tmp_path.iterdir()) == files


@pytest.mark.parametrize(
    "options",
    [
        ("device=cpu",),
        ("device=cpu", *SGD),
        ("device=tpu", "common.log_interval=4"),
        pytest.param(("device=tpu", *SGD, "+optimizer.momentum=0.9"), marks=pytest.mark.slow),
    ],
)
def test_a_non_finite_loss_is_skipped_and_its_clip_named(pretrained, tmp_path, options, request):
    if "device=tpu" in options:
        request.getfixturevalue("xla")
    data = spoil(write_corpus(tmp_path / "data"), [5], 3e38)
    run = train(data, pretrained["base"], tmp_path, *options, "optimization.max_update=16")
    assert run.logged("train")[0]["skipped_updates"] == 1
    assert "non-finite loss" in run.output and "train.tsv:7 (train5.wav)" in run.output
    assert all_finite(run.state())


def test_non_finite_losses_that_persist_stop_the_run(pretrained, tmp_path):
    data = write_corpus(tmp_path / "data")
    sound = train(data, pretrained["base"], tmp_path).state()
    options = *LONG, *OFTEN, "task.skip_checks=same_data"
    run = train(spoil(data, range(24), 3e38), pretrained["base"], tmp_path, *options, check=False)
    message = run.output.rpartition("error: ")[2]
    assert run.status == 1 and "5 updates in a row" in message and "train.tsv:" in message
    assert distance(run.state(), sound) == 0 and all_finite(run.state())


@pytest.mark.slow
def test_one_failing_rank_ends_the_job_with_its_error(pretrained, tmp_path):
    data = spoil(write_corpus(tmp_path / "data"), [5], np.nan)
    run = train(
        data,
        pretrained["base"],
        tmp_path,
        *LONG,
        "task.max_bad_clips=0",
        ranks=2,
        launcher=True,
        check=False,
    )
    assert run.status != 0 and "error: " in run.output and "train.tsv:7" in run.output
