"""Each validation set has its own scores wherever scores are shown, and the first decides."""

import functools
import logging
import re
import shutil
import signal

import pytest

from tests.batching.sources import write_sources
from tests.plugin.helpers import column, distance
from tests.plugin.test_progress import in_terminal
from tests.support import train, train_command
from w2v_plugin.checkpoints.run_state import History
from w2v_plugin.cli.main import main
from w2v_plugin.run.progress import Progress

slow = pytest.mark.slow
BOTH = "valid_b,valid_a"
OFTEN = "dataset.validate_interval_updates=2", "optimization.max_update=6", "optimization.lr=[3e-4]"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture(scope="module")
def runs(sources, pretrained, tmp_path_factory):
    """The same training, by its `dataset.valid_subset`."""
    folder = tmp_path_factory.mktemp("runs")
    return {
        x: train(sources, pretrained["base"], folder / str(n), *OFTEN, f"dataset.valid_subset={x}")
        for n, x in enumerate((BOTH, "valid_b", "valid_a"))
    }


def history_of(run, split):
    return [x for x in run.state()["extra_state"]["history"]["validations"] if x["split"] == split]


@slow
def test_each_set_scores_as_it_does_alone(sources, runs, capsys):
    (_, *names), (both, *alone) = runs.keys(), runs.values()
    assert column(both, "cer", "valid_a") != column(both, "cer", "valid_b")
    summary = re.search(r"scores: (.*)", both.output)[1]
    for name, run in zip(names, alone, strict=True):
        for key in ("loss", "wer", "cer", "uer", "blanks"):
            assert column(both, key, name) == column(run, key, name)
        assert history_of(both, name) == history_of(run, name) != []
        shown = re.findall(r"- ((?:reference|hypothesis): .*)", run.output)
        assert re.findall(rf"- {name} ((?:reference|hypothesis): .*)", both.output) == shown != []
        model = str(both.save_dir / "checkpoint_best.pt")
        assert main(["evaluate", model, str(sources), "--split", name, "--device", "cpu"]) == 0
        printed = capsys.readouterr().out
        rates = re.search(rf"{name} WER ([\d.]+)%, CER ([\d.]+)%", summary).groups()
        for kind, rate in zip(("WER", "CER"), rates, strict=True):
            found = float(re.search(rf"{kind} +([\d.]+)", printed)[1])
            assert found == pytest.approx(float(rate), abs=0.06)
    best, first, second = (x.state("checkpoint_best.pt")["extra_state"] for x in (both, *alone))
    assert best["val_loss"] == first["val_loss"] != second["val_loss"]
    assert "the wer on valid_b picks the best checkpoint" in both.output
    assert "best checkpoint by wer on valid_b: " in both.output


@slow
def test_a_set_that_is_added_to_a_finished_run_is_scored_once(sources, pretrained, runs, tmp_path):
    folder = shutil.copytree(runs["valid_b"].save_dir, tmp_path / "run")
    options = *OFTEN, "dataset.valid_subset=valid_b,valid_a"
    added, again = (train(sources, pretrained["base"], folder, *options) for _ in range(2))
    assert history_of(added, "valid_a") == history_of(runs["valid_a"], "valid_a")[-1:]
    assert history_of(again, "valid_b") == history_of(runs["valid_b"], "valid_b")
    assert not again.logged("valid_a")


def stop_in(place):
    """Sends SIGTERM at the second update: in the update itself, or as a split's turn comes."""
    from w2v_plugin.run.loop import Run

    name = "limit_on_updates" if place == "update" else "validate_on"
    stock = getattr(Run, name)

    def signalling(self, *split):
        if self.state.num_updates == 2 and split in ((), (place,)):
            signal.raise_signal(signal.SIGTERM)
        return stock(self, *split)

    setattr(Run, name, signalling)


@slow
@pytest.mark.parametrize("place", ["update", "valid_a"])
def test_a_rerun_repeats_the_validation_that_was_cut_short(
    sources, pretrained, runs, tmp_path, place
):
    arguments = sources, pretrained["base"], tmp_path, *OFTEN, f"dataset.valid_subset={BOTH}"
    stopped = train(*arguments, prelude=functools.partial(stop_in, place), check=False)
    assert stopped.status == 128 + signal.SIGTERM and not stopped.logged("valid_a")
    resumed = train(*arguments)
    for name in ("checkpoint_best.pt", "checkpoint_last.pt"):
        ours, theirs = resumed.state(name), runs[BOTH].state(name)
        assert distance(ours, theirs) == 0
        assert ours["extra_state"]["history"] == theirs["extra_state"]["history"]


@slow
def test_a_repeated_validation_counts_for_the_patience(sources, pretrained, tmp_path):
    """Nothing is learnt, so the second validation is no better than the first."""
    options = "optimization.lr=[0]", "dataset.validate_interval_updates=1", "checkpoint.patience=1"
    arguments = sources, pretrained["base"], tmp_path, *options, f"dataset.valid_subset={BOTH}"
    train(*arguments, prelude=functools.partial(stop_in, "valid_a"), check=False)
    resumed = train(*arguments)
    assert column(resumed, "num_updates", "valid_a") == [2] and not resumed.logged("train_inner")


@slow
def test_a_terminal_and_tensorboard_keep_the_sets_apart(sources, pretrained, tmp_path):
    boards = tmp_path / "boards"
    options = *OFTEN, "dataset.valid_subset=valid_b,train", f"common.tensorboard_logdir={boards}"
    shown = in_terminal(train_command(sources, pretrained["base"], tmp_path, *options), tmp_path)
    scores = dict(re.findall(r"update 4: (\w+) WER \S+ CER ([\d.]+)%", shown))
    assert len(set(scores.values())) == 2
    assert f"valid_b CER {scores['valid_b']}%" in shown and "train CER" not in shown
    assert "valid_b reference: " in shown and "train reference: " in shown
    has_scores = {x.name for x in boards.iterdir() if b"blanks" in next(x.iterdir()).read_bytes()}
    assert has_scores == {"valid_b", "valid_on_train"} and (boards / "train").is_dir()


def test_rounds_of_blanks_are_counted_for_each_set(caplog):
    progress = Progress(History(), None, False, ["a", "b", "c"])
    for warnings in ([], ["a", "b"]):
        for split, blanks in (("a", 100), ("b", 100), ("c", 50)):
            with caplog.at_level(logging.WARNING):
                progress.watch_blanks(split, blanks, None)
        assert re.findall(r"only blanks on (\w+),", caplog.text) == warnings
