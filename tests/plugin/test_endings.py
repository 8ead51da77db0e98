"""However a run ends, its work is on disk."""

import functools
import os
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
import torch

from tests.plugin.helpers import ALL_RANDOMNESS, NO_RANDOMNESS, SGD, column, distance, on_xla
from tests.plugin.test_clusters import two_gpus
from tests.plugin.test_faults import LONG, spoil, updates
from tests.support import (
    Job,
    default_signals,
    environment,
    free_port,
    start,
    train,
    train_command,
    write_corpus,
)

slow = pytest.mark.slow
SHARDED = "distributed_training.ddp_backend=fully_sharded"
RARELY = "dataset.validate_interval=1000"
NO_LAST = "checkpoint.no_last_checkpoints=true"
TWO = "distributed_training.distributed_world_size=2"


@pytest.mark.parametrize(
    "ending",
    [
        ("optimization.max_epoch=2",),
        ("optimization.max_update=3", "dataset.validate_after_updates=100"),
        ("optimization.stop_time_hours=1e-9",),
        (
            "lr_scheduler._name=fixed",
            "lr_scheduler.force_anneal=1",
            "optimization.stop_min_lr=5e-6",
        ),
    ],
)
def test_every_end_validates_and_saves_once(corpus, pretrained, tmp_path, ending):
    run = train(corpus, pretrained["base"], tmp_path, *LONG, RARELY, *ending)
    (scores,), done = run.logged("valid"), column(run, "num_updates")[-1]
    assert scores["num_updates"] == updates(run) == done
    assert run.state("checkpoint_best.pt")["extra_state"]["val_loss"] == pytest.approx(
        scores["wer"]
    )
    if "max_epoch" in ending[0]:
        again = train(corpus, pretrained["base"], tmp_path, *LONG, RARELY, *ending)
        assert not again.logged("valid") and "best checkpoint by wer" in again.output


def test_the_best_checkpoint_is_the_best_validation_and_patience_saves(
    corpus, pretrained, tmp_path
):
    options = "dataset.validate_interval_updates=1", "checkpoint.best_checkpoint_metric=loss"
    options += ("checkpoint.patience=2", "lr_scheduler._name=fixed", "optimization.lr=[0.05]")
    run = train(corpus, pretrained["base"], tmp_path, *LONG, *options)
    best, last = min(run.logged("valid"), key=lambda x: x["loss"]), run.logged("valid")[-1]
    saved = run.state("checkpoint_best.pt")
    assert saved["optimizer_history"][-1]["num_updates"] == best["num_updates"]
    assert saved["extra_state"]["val_loss"] == pytest.approx(best["loss"], abs=1e-3)
    assert updates(run) == last["num_updates"] == best["num_updates"] + 2
    assert f"checkpoint_best.pt, at update {best['num_updates']:.0f}\n" in run.output
    assert f"scores: valid WER {best['wer']:.1f}%, CER {best['cer']:.1f}%" in run.output


def assert_stopped(run, number):
    assert run.status == 128 + number and "Traceback" not in run.output, run.output[-3000:]
    assert updates(run) == column(run, "num_updates")[-1]


def signals(*quick):
    names = "SIGINT", "SIGHUP", "SIGUSR1"
    return [pytest.param(signal.Signals[x], id=x, marks=() if x in quick else slow) for x in names]


@pytest.mark.parametrize("number", signals("SIGINT", "SIGHUP", "SIGUSR1"))
def test_a_signal_saves(corpus, pretrained, tmp_path, number):
    job = start(corpus, pretrained["base"], tmp_path, *LONG, RARELY)
    job.wait_for('"num_updates": "3"')
    os.kill(job.process.pid, number)
    assert_stopped(run := job.finish(check=False), number)
    assert f"{number.name}: saving at update {updates(run)}" in run.output


@pytest.mark.parametrize("number", signals())
def test_a_signal_saves_on_xla(corpus, pretrained, tmp_path, xla, number):
    job = start(corpus, pretrained["base"], tmp_path, *LONG, RARELY, "device=tpu", TWO, **on_xla(2))
    job.wait_for('"num_updates": "3"')
    os.kill(job.process.pid, number)
    assert_stopped(job.finish(check=False), number)


def two_ranks(command, folder, **options):
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    return [Job(command, folder, env={**world, "RANK": rank}, **options) for rank in (0, 1)]


@pytest.mark.parametrize("number", signals("SIGHUP"))
def test_a_signal_to_one_rank_saves(corpus, pretrained, tmp_path, number):
    ranks = two_ranks(train_command(corpus, pretrained["base"], tmp_path, *LONG, RARELY), tmp_path)
    ranks[0].wait_for('"num_updates": "3"')
    os.kill(ranks[1].process.pid, number)
    assert ranks[1].finish(check=False).status == 128 + number
    assert_stopped(ranks[0].finish(check=False), number)


def spawn_in_own_group():
    os.setsid()
    two_gpus()


@pytest.mark.parametrize("number", signals())
def test_a_terminals_signal_to_a_launcher_and_its_ranks_saves(corpus, pretrained, tmp_path, number):
    job = start(
        corpus, pretrained["base"], tmp_path, *LONG, RARELY, TWO, prelude=spawn_in_own_group
    )
    job.wait_for('"num_updates": "3"')
    os.killpg(job.process.pid, number)
    assert_stopped(job.finish(check=False), number)


def test_under_nohup_a_hang_up_changes_nothing(corpus, pretrained, tmp_path):
    nohup = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
    job = start(corpus, pretrained["base"], tmp_path, *LONG, RARELY, prelude=nohup)
    job.wait_for('"num_updates": "3"')
    os.kill(job.process.pid, signal.SIGHUP)
    job.process.terminate()
    assert_stopped(job.finish(check=False), signal.SIGTERM)


def test_no_last_checkpoints_gives_way_to_a_signal(corpus, pretrained, tmp_path):
    arguments = corpus, pretrained["base"], tmp_path, RARELY, NO_LAST
    job = start(*arguments, *LONG, "checkpoint.save_interval_updates=1")
    job.wait_for('"num_updates": "3"')
    job.process.terminate()
    assert_stopped(run := job.finish(check=False), signal.SIGTERM)
    more = updates(run) + 1
    assert updates(train(*arguments, f"optimization.max_update={more}")) == more


@pytest.mark.parametrize("validates,left", [(True, "best"), (False, "last")])
def test_no_last_checkpoints_leaves_one(corpus, pretrained, tmp_path, validates, left):
    train(
        corpus, pretrained["base"], tmp_path, NO_LAST, f"dataset.disable_validation={not validates}"
    )
    assert [path.name for path in tmp_path.glob("*.pt")] == [f"checkpoint_{left}.pt"]


def stop_at_the_second_split(number):
    from w2v_plugin.run.loop import Run

    stock = Run.validate_on

    def validate_on(self, subset):
        if subset == "train" and self.state.num_updates:
            signal.raise_signal(number) if number else 1 / 0
        return stock(self, subset)

    Run.validate_on = validate_on


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(0, marks=slow)])
def test_a_score_that_was_logged_is_kept_though_the_next_split_is_cut_off(
    corpus, pretrained, tmp_path, number
):
    options = *LONG, "dataset.valid_subset='valid,train'", "dataset.validate_interval_updates=2"
    stop = functools.partial(stop_at_the_second_split, number)
    run = train(corpus, pretrained["base"], tmp_path, *options, prelude=stop, check=False)
    (scores,), best = run.logged("valid"), run.state("checkpoint_best.pt")
    assert run.status and best["extra_state"]["val_loss"] == pytest.approx(scores["wer"])


def test_ctrl_c_during_the_imports_is_quiet(corpus, pretrained, tmp_path):
    command = list(map(str, train_command(corpus, pretrained["base"], tmp_path)))
    env = environment(PYTHONPROFILEIMPORTTIME=1)
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=env, preexec_fn=default_signals
    ) as process:
        assert any("hydra" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == -signal.SIGINT


def hang_in_native_code():
    """As XLA does while it compiles: Python's own signal handlers do not run meanwhile."""
    import hashlib

    from w2v_plugin.train.step import Step

    def hang(*_):
        print("hanging", flush=True)
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)

    Step.__call__ = hang


def test_a_second_ctrl_c_leaves_at_once(corpus, pretrained, tmp_path):
    job = start(corpus, pretrained["base"], tmp_path, prelude=hang_in_native_code)
    job.wait_for("hanging")
    os.kill(job.process.pid, signal.SIGINT)
    job.wait_for("Press it again")
    time.sleep(0.2)
    assert job.status() is None
    os.kill(job.process.pid, signal.SIGINT)
    assert "Traceback" not in job.wait_for(timeout=60) and job.status() == 130


def fail_in(place, call, rank=None, at_start=False):
    """Makes a method of the package raise at its so-manyth call after the run's start, or in it."""
    import pkgutil

    from w2v_plugin.run.loop import Run

    path, _, name = place.rpartition(".")
    owner, calls = pkgutil.resolve_name(f"w2v_plugin.{path}"), iter(range(1, 10**6))
    method = getattr(owner, name)

    def failing(*arguments):
        if next(calls) == call and rank in (None, os.environ.get("RANK")):
            raise ZeroDivisionError("an injected fault")
        return method(*arguments)

    def start(run, stock=Run.start):
        stock(run)
        setattr(owner, name, failing)

    if at_start:
        setattr(owner, name, failing)
    else:
        Run.start = start


@pytest.mark.parametrize(
    "place,call,saved",
    [
        ("batching.packed_split.PackedSplit.load", 6, 2),  # the second batch of an update
        pytest.param("train.step.Step._accumulate", 6, 2, marks=slow),
        pytest.param("train.validation.Scorer.counts", 1, 3, marks=slow),
    ],
)
def test_an_error_saves_first_and_the_rerun_equals_an_unbroken_run(
    corpus, pretrained, tmp_path, place, call, saved
):
    options = *ALL_RANDOMNESS, "optimization.update_freq=[2]", "dataset.num_workers=0", RARELY
    options += ("optimization.max_update=3", "dataset.max_tokens=40000")
    arguments = corpus, pretrained["base"], tmp_path / "broken", *options
    broken = train(*arguments, prelude=functools.partial(fail_in, place, call), check=False)
    assert broken.status == 1 and "an injected fault" in broken.output and updates(broken) == saved
    whole = train(corpus, pretrained["base"], tmp_path / "whole", *options)
    resumed = train(*arguments)
    assert distance(resumed.state(), whole.state()) == 0
    assert resumed.logged("valid")[-1]["loss"] == whole.logged("valid")[-1]["loss"]


def test_an_error_inside_the_optimizer_saves_nothing(corpus, pretrained, tmp_path):
    fault = functools.partial(fail_in, "train.step.Step._adjust_scale", 3)
    run = train(corpus, pretrained["base"], tmp_path, prelude=fault, check=False)
    assert run.status == 1 and not list(tmp_path.glob("*.pt"))


@pytest.mark.parametrize(
    "place,options",
    [
        ("batching.packed_split.PackedSplit.load", (SHARDED,)),
        ("train.step.Step._accumulate", ()),
        pytest.param("batching.packed_split.PackedSplit.load", (), marks=slow),
    ],
)
def test_an_error_on_the_second_rank_saves(corpus, pretrained, tmp_path, place, options):
    command = train_command(corpus, pretrained["base"], tmp_path, "dataset.num_workers=0", *options)
    ranks = two_ranks(command, tmp_path, prelude=functools.partial(fail_in, place, 3, "1"))
    first, second = (rank.finish(check=False) for rank in ranks)
    assert first.status == second.status == 1 and "an injected fault" in second.output
    assert updates(first) == 2


def cut_short(path):
    """A FLAC file whose header is sound, under the clip's name."""
    import soundfile

    soundfile.write(path, *soundfile.read(path), format="FLAC")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def without(data, folder, split, clip):
    shutil.copytree(data, folder, dirs_exist_ok=True)
    for name, line in ((f"{split}.tsv", clip + 1), (f"{split}.ltr", clip)):
        lines = (folder / name).read_text().splitlines(keepends=True)
        (folder / name).write_text("".join(lines[:line] + lines[line + 1 :]))
    return folder


@pytest.mark.parametrize(
    "mode,how",
    [
        ((), {}),
        (("task.feature_cache_gb=0",), {}),
        pytest.param((), {"ranks": 2}, marks=slow),
        pytest.param(("device=tpu", TWO), on_xla(2), marks=slow),
    ],
)
def test_bad_clips_are_named_and_count_as_absent(pretrained, tmp_path, mode, how, request):
    """An update holds the whole corpus, so the oracle is a corpus without those clips."""
    if "device=tpu" in mode:
        request.getfixturevalue("xla")
    data = write_corpus(tmp_path / "data", train=8)
    rest = without(without(data, tmp_path / "a", "train", 5), tmp_path / "b", "valid", 2)
    options = *NO_RANDOMNESS, *SGD, "dataset.max_tokens=400000", "optimization.update_freq=[9]"
    options += ("optimization.max_update=2", "optimization.lr=[0.002]")
    sound = train(rest, pretrained["base"], tmp_path / "sound", *options)
    cut_short(data / "train5.wav")
    cut_short(data / "valid2.wav")
    run = train(data, pretrained["base"], tmp_path / "run", *options, *mode, **how)
    assert column(run, "nsentences") == [7, 7] and distance(run.state(), sound.state()) < 1e-5
    ours, theirs = run.logged("valid")[-1], sound.logged("valid")[-1]
    assert (ours["clips_scored"], ours["clips_not_scored"]) == (7, 1)
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-3)
    for clip in ("train.tsv:7 (train5.wav)", "valid.tsv:4 (valid2.wav)"):
        assert run.output.count(f"{clip}: is truncated") == 1
    assert "2 clips could not be decoded" in run.output


def test_too_many_bad_clips_save_and_stop_and_the_way_out_works(pretrained, tmp_path):
    data = write_corpus(tmp_path / "data")
    for clip in (1, 4):
        cut_short(data / f"valid{clip}.wav")
    arguments = spoil(data, [5], np.nan), pretrained["base"], tmp_path, "optimization.max_update=12"
    run = train(*arguments, "task.max_bad_clips=2", check=False)
    assert run.status == 1 and "task.max_bad_clips=2" in run.output.rpartition("error: ")[2]
    assert "Traceback" not in run.output and updates(run) == column(run, "num_updates")[-1]
    again = train(*arguments, "task.max_bad_clips=3")
    assert updates(again) == 12 and torch.isfinite(torch.tensor(column(again, "loss"))).all()


def test_a_validation_without_a_readable_clip_gives_no_score(pretrained, tmp_path):
    data = write_corpus(tmp_path / "data", valid=1)
    cut_short(data / "valid0.wav")
    run = train(data, pretrained["base"], tmp_path, check=False)
    assert "No clip of valid could be decoded" in run.output and not column(run, "loss")
    assert not (tmp_path / "checkpoint_best.pt").exists()
