"""A command that is run again, perhaps changed, loses nothing and resumes nothing else."""

import functools
import os
import re
import shutil

import pytest
import torch

from tests.plugin.helpers import column
from tests.plugin.test_endings import fail_in
from tests.plugin.test_faults import LONG, updates
from tests.support import (
    BIN,
    RELEASES,
    execute,
    start,
    train,
    train_command,
    write_corpus,
    write_split,
)

KEEP_EACH = "checkpoint.save_interval_updates=1", "checkpoint.keep_interval_updates=-1"
MORE = "optimization.max_update=5"


@pytest.fixture(scope="module")
def first(corpus, pretrained, tmp_path_factory):
    return train(corpus, pretrained["base"], tmp_path_factory.mktemp("first"), *KEEP_EACH)


@pytest.fixture
def folder(first, tmp_path):
    """A finished run of four updates, with a checkpoint of each."""
    return shutil.copytree(first.save_dir, tmp_path / "run")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.pt")}


def message(run):
    assert run.status == 1 and "Traceback" not in run.output, run.output[-3000:]
    return run.output.rpartition("error: ")[2]


def advice(run):
    return re.search(r"checkpoint\.restore_file=\S+", message(run))[0]


@pytest.mark.slow
def test_a_second_run_is_refused_until_the_first_is_killed(corpus, pretrained, folder):
    job = start(corpus, pretrained["base"], folder, *LONG)
    job.wait_for('"num_updates": "5"')
    second = train(corpus, pretrained["base"], folder, *LONG, check=False)
    job.process.kill()
    done = updates(job.finish(check=False))
    assert f"Another run (process {job.process.pid} on" in message(second)
    third = train(corpus, pretrained["base"], folder, f"optimization.max_update={done + 1}")
    assert column(third, "num_updates") == [done + 1]


@pytest.mark.slow
def test_another_model_is_refused_by_its_content(corpus, pretrained, folder, tmp_path):
    state, before = torch.load(pretrained["base"], weights_only=True), contents(folder)
    state["model"]["mask_emb"][0] += 1
    torch.save(state, other := tmp_path / "other.pt")
    run = train(corpus, other, folder, MORE, check=False)
    assert str(pretrained["base"]) in message(run) and "another checkpoint.save_dir" in message(run)
    assert contents(folder) == before
    assert column(train(corpus, other, folder, MORE, advice(run)), "num_updates") == [5]
    moved = shutil.copy(pretrained["base"], tmp_path / "moved.pt")
    run = train(corpus, moved, folder, "optimization.max_update=6")
    assert "checkpoint_last.pt at update 5\n" in run.output and "not compared" not in run.output
    assert run.state()["extra_state"]["origin"]["source"] == str(pretrained["base"])


def test_a_checkpoint_that_cannot_tell_its_model_only_warns(corpus, pretrained, tmp_path):
    shutil.copy(RELEASES / "0.1/checkpoint_last.pt", tmp_path / "checkpoint_last.pt")
    run = train(corpus, pretrained["base"], tmp_path)
    assert "does not record the model" in run.output and column(run, "num_updates") == [4]


@pytest.mark.slow
def test_such_a_checkpoint_still_refuses_another_network(corpus, pretrained, tmp_path):
    shutil.copy(RELEASES / "0.1/checkpoint_last.pt", tmp_path / "checkpoint_last.pt")
    assert "another network" in message(train(corpus, pretrained["large"], tmp_path, check=False))


@pytest.mark.parametrize("change", ["metric", "labels"])
def test_scores_of_another_kind_start_the_comparison_anew(corpus, pretrained, folder, change):
    old, options = (folder / "checkpoint_best.pt").read_bytes(), []
    if change == "metric":  # the CER of a random model is far above its WER
        options = ["checkpoint.best_checkpoint_metric=cer"]
    else:
        corpus = shutil.copytree(corpus, folder / "data")
        write_split(corpus, "valid", ["a|"])
        options = ["task.skip_checks=same_data"]
    run = train(corpus, pretrained["base"], folder, MORE, *options)
    score = run.logged("valid")[-1]["cer" if change == "metric" else "wer"]
    assert run.state("checkpoint_best.pt")["extra_state"]["val_loss"] == pytest.approx(score, 1e-4)
    assert "starts anew" in run.output
    assert (folder / "earlier1/checkpoint_best.pt").read_bytes() == old


def test_a_fixed_restore_file_is_used_once(corpus, first, tmp_path):
    """With the reset that usually goes with it, and a model that is not the first run's."""
    options = f"checkpoint.restore_file={first.save_dir / 'checkpoint_last.pt'}"
    arguments = corpus, "not/needed.pt", tmp_path, options, "checkpoint.reset_optimizer=true"
    assert column(train(*arguments, "optimization.max_update=2"), "num_updates") == [1, 2]
    run = train(*arguments, "optimization.max_update=3")
    assert f"resuming {tmp_path / 'checkpoint_last.pt'} at update 2\n" in run.output
    assert column(run, "num_updates") == [3] and not list(tmp_path.glob("earlier*"))


def test_going_back_on_purpose_keeps_the_newer_checkpoints(corpus, pretrained, folder):
    before, back = contents(folder), f"checkpoint.restore_file={folder / 'checkpoint_1_2.pt'}"
    run = train(corpus, pretrained["base"], folder, back, *KEEP_EACH, "optimization.lr=[0.01]")
    assert column(run, "num_updates") == [3, 4]
    assert set(before.values()) <= {
        *contents(folder).values(),
        *contents(folder / "earlier1").values(),
    }
    assert column(train(corpus, pretrained["base"], folder, back, MORE), "num_updates") == [5]


def test_an_error_at_the_start_leaves_the_folder_as_it_was(corpus, pretrained, folder):
    before, back = contents(folder), f"checkpoint.restore_file={folder / 'checkpoint_1_2.pt'}"
    fault = functools.partial(fail_in, "run.loop.plan_and_check", 1, at_start=True)
    run = train(corpus, pretrained["base"], folder, back, prelude=fault, check=False)
    assert "an injected fault" in run.output and contents(folder) == before


@pytest.mark.parametrize(
    "name", [None, *(pytest.param(x, marks=pytest.mark.slow) for x in ("last", "1_2"))]
)
def test_a_reset_in_the_same_folder_acts_once_and_keeps_the_old(corpus, pretrained, folder, name):
    before, options = contents(folder), [*KEEP_EACH, "checkpoint.reset_optimizer=true"]
    options += [f"checkpoint.restore_file={folder}/checkpoint_{name}.pt"] if name else []
    for limit, expected in ((2, [1, 2]), (3, [3]), (4, [4])):
        run = train(
            corpus, pretrained["base"], folder, *options, f"optimization.max_update={limit}"
        )
        assert column(run, "num_updates") == expected
    assert contents(folder / "earlier1") == before and not (folder / "earlier2").exists()


def test_a_start_from_nothing_keeps_what_the_folder_held(corpus, pretrained, folder):
    (folder / "checkpoint_last.pt").unlink()
    before, others = contents(folder), ("checkpoint_last-other.pt", "checkpoint_mine.pt")
    for name in others:
        shutil.copy(folder / "checkpoint_best.pt", folder / name)
    run = train(corpus, pretrained["large"], folder)
    assert contents(folder / "earlier1") == before and "earlier1" in run.output
    assert contents(folder).keys() > set(others)


def test_a_last_checkpoint_cut_short_names_the_newest_whole_one(corpus, pretrained, folder):
    for name in ("checkpoint_last.pt", "checkpoint_best.pt", "checkpoint_1_4.pt"):
        os.truncate(folder / name, 5000)
    run = train(corpus, pretrained["base"], folder, MORE, check=False)
    assert "cut short" in message(run) and advice(run).endswith("checkpoint_1_3.pt")
    assert column(train(corpus, pretrained["base"], folder, MORE, advice(run)), "num_updates") == [
        4,
        5,
    ]


@pytest.mark.slow
def test_a_read_only_folder_is_refused_before_training(corpus, pretrained, folder, tmp_path):
    command = train_command(corpus, pretrained["base"], folder, MORE, f"hydra.run.dir={tmp_path}")
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("root may write anywhere")
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override", *command]
    folder.chmod(0o555)
    run = execute(command, folder, check=False)
    folder.chmod(0o755)
    assert f"{folder} cannot be written" in message(run) and not run.logged("train_inner")


@pytest.mark.slow
def test_an_ascii_locale_just_works(pretrained, tmp_path):
    data = write_corpus(tmp_path / "données")
    for name in ("train.ltr", "valid.ltr", "dict.ltr.txt"):
        (data / name).write_text((data / name).read_text().replace("a", "ж"))
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    run = train(f"'{data}'", pretrained["base"], tmp_path, env=ascii_only, fresh=True)
    assert "Traceback" not in run.output and re.search("reference: .*ж", run.output)
    assert "ж" in (tmp_path / "hydra/hydra_train.log").read_text()
    evaluate = [BIN / "w2v", "evaluate", tmp_path / "checkpoint_last.pt", data]
    assert re.search("reference: .*ж", execute(evaluate, tmp_path, env=ascii_only).output)


@pytest.mark.slow
def test_the_jobs_of_a_sweep_share_nothing(corpus, pretrained, tmp_path):
    command = train_command(corpus, pretrained["base"], "checkpoints", "optimization.lr=[0.01],[0]")
    command = [word for word in command if not str(word).startswith("hydra.run.dir")]
    command += ["checkpoint.best_checkpoint_metric=loss", "hydra.sweep.dir=sweep", "--multirun"]
    good, bad = execute(command, tmp_path, cwd=tmp_path).logged("valid")
    assert good["loss"] < bad["loss"]
    for job, scores in enumerate((good, bad)):
        best = torch.load(tmp_path / f"sweep/{job}/checkpoints/checkpoint_best.pt")
        assert best["extra_state"]["val_loss"] == pytest.approx(scores["loss"], abs=1e-3)
    command.insert(-1, f"checkpoint.save_dir={tmp_path}")
    assert "would resume each other" in message(execute(command, tmp_path, False, cwd=tmp_path))
