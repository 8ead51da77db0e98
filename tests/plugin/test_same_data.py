"""Which changes to its data a run resumes on, decided without training."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from tests.support import write_corpus, write_split
from w2v_plugin.checkpoints.run_state import BestMetric, RunState
from w2v_plugin.checkpoints.upgrade import _best_metric
from w2v_plugin.corpus.identity import Likeness, choose_sample, compare_identities
from w2v_plugin.corpus.split import join, load_held_out
from w2v_plugin.errors import InputError
from w2v_plugin.run.options import CheckpointOptions
from w2v_plugin.run.same_data import DataComparison
from w2v_plugin.run.save_dir import SavedRun

UPDATES = 5


@pytest.fixture
def data(tmp_path):
    write_split(write_corpus(tmp_path), "more", ["ab|", "cde|"], seed=1)
    return tmp_path


def start(data, train="train", valid="valid"):
    """Returns a run's data, what it is scored by, and the checkpoint that it would write."""
    trained, scored = (
        [load_held_out(data, name, "ltr", None) for name in x.split(",")] for x in (train, valid)
    )
    run, first, whole = DataComparison(data, trained, scored, ()), scored[0], join(trained)
    metric = BestMetric("wer", False, first.name, first.fingerprint, "", first.content, 30_000)
    epoch = {"corpus": whole.fingerprint, "epoch": 1, "finished": False}
    state = RunState(num_updates=UPDATES, best=1, best_metric=metric, train_iterator=epoch)
    size = {"clips": len(whole), "seconds": whole.samples.sum() / 16000}
    state.data, state.corpora = run.record(size, UPDATES)
    cfg = {"dataset": {"train_subset": train, "valid_subset": valid}, "task": {"data": data}}
    return run, metric, SavedRun(Path("last.pt"), {"cfg": cfg}, state)


def resume(saved, data, finished=False, **splits):
    """Returns whether the epoch goes on, and whether the comparison does."""
    run, metric, _ = start(data, **splits)
    limits = SimpleNamespace(max_update=UPDATES + (not finished), max_epoch=0, warmup_steps=None)
    run.resume(saved, metric, limits, CheckpointOptions())
    keeps_epoch = bool(saved.state.train_iterator["corpus"])
    return keeps_epoch, not metric.differs_from(saved.state.best_metric)


def as_of_an_old_release(saved, **dataset):
    """Leaves what release 0.2 recorded, with these settings, after its upgrade."""
    options = {"best_checkpoint_metric": "wer", "maximize_best_checkpoint_metric": False}
    cfg = {"dataset": saved.config["dataset"] | dataset, "checkpoint": options, "criterion": {}}
    recorded = dict(list(saved.state.best_metric._asdict().items())[:5])
    saved.state.data, saved.state.best_metric = None, BestMetric(**_best_metric(cfg, recorded))
    return saved


@pytest.mark.parametrize("finished", [False, True])
def test_damage_is_no_part_of_the_data(data, finished):
    soundfile.write(flac := data / "train3.flac", *soundfile.read(data / "train3.wav"))
    (data / "train.tsv").write_text((data / "train.tsv").read_text().replace("n3.wav", "n3.flac"))
    whole = flac.read_bytes()
    flac.write_bytes(whole[: len(whole) * 3 // 4])
    damaged = start(data)[2]
    flac.write_bytes(whole)
    assert resume(damaged, data, finished=finished) == (True, True)
    (data / "valid3.wav").rename(data / "away")
    assert resume(damaged, data, finished=finished) == (True, False)
    lacking = start(data)[2]
    (data / "away").rename(data / "valid3.wav")
    assert resume(lacking, data, finished=finished) == (True, False)


@pytest.mark.parametrize("split,goes_on", [("train", (False, True)), ("valid", (True, False))])
def test_a_correction_is_for_an_unfinished_run_and_other_labels_for_none(data, split, goes_on):
    state, labels = start(data)[2], data / f"{split}.ltr"
    labels.write_text("a " + labels.read_text())
    assert resume(state, data) == goes_on
    with pytest.raises(InputError, match="other"):
        resume(state, data, finished=True)
    labels.write_text(labels.read_text().replace("\n", " a |\n"))
    with pytest.raises(InputError, match="other"):
        resume(state, data)


def test_swapped_validation_sets_restart_the_comparison(data):
    state = start(data, valid="valid,more")[2]
    assert resume(state, data, valid="more,valid", finished=True) == (True, False)


def test_an_old_run_is_known_in_any_order_of_splits_or_by_its_size(data):
    state = as_of_an_old_release(start(data, train="train,more")[2])
    assert resume(state, data, train="more,train", finished=True) == (True, True)
    state.state.train_iterator["corpus"] = "of other decoded lengths"
    assert resume(state, data, train="train,more") == (False, True)
    with pytest.raises(InputError, match="other training data"):
        resume(state, data, train="more")


@pytest.mark.parametrize("relative", [False, True])
def test_an_old_run_takes_no_other_folder_for_its_own_by_its_size(data, monkeypatch, relative):
    monkeypatch.chdir(data.parent)
    state = as_of_an_old_release(start(Path(data.name) if relative else data)[2])
    fold = shutil.copytree(data, data / "fold" / data.name, ignore=shutil.ignore_patterns("fold"))
    assert resume(state, fold) == (True, True)
    for split, error in (("valid", "validated on other"), ("train", "other training data")):
        (fold / f"{split}.ltr").write_text("a " + (data / f"{split}.ltr").read_text())
        with pytest.raises(InputError, match=error):
            resume(state, fold)


def test_sound_that_differs_only_after_a_silent_start_is_other_data(data):
    def rewrite(step):
        for path in data.glob("train*.wav"):
            sound = soundfile.read(path)[0][::step]
            sound[:3200] = sound[-3200:] = 0
            soundfile.write(path, sound, 16000)

    rewrite(1)
    state = start(data)[2]
    rewrite(-1)
    with pytest.raises(InputError, match="other training data"):
        resume(state, data)


def test_an_old_score_of_any_set_is_forgotten_if_it_left_out_long_clips(data):
    state = as_of_an_old_release(start(data, valid="valid,more")[2], max_tokens_valid=80_000)
    soundfile.write(data / "more0.wav", np.ones(90_000) / 2, 16000)
    state.state.history.validations = [{"split": "valid"}, {"split": "more"}]
    assert resume(state, data, valid="valid,more", finished=True) == (True, True)
    assert state.state.history.validations == [{"split": "valid"}]


def test_a_score_of_a_few_batches_is_not_one_to_beat(data):
    _, metric, state = start(data)
    assert not metric.differs_from(as_of_an_old_release(state).state.best_metric)
    partial = as_of_an_old_release(state, max_valid_steps=1).state.best_metric
    assert "max_valid_steps" in metric.differs_from(partial)


@pytest.mark.parametrize(
    "most,unheard,stays", [(30_000, 0, True), (29_999, 0, False), (None, 1, False)]
)
def test_an_old_score_stays_only_if_it_was_of_the_whole_split(data, most, unheard, stays):
    _, metric, state = start(data)
    old = as_of_an_old_release(state, max_tokens_valid=most).state.best_metric
    assert (metric._replace(unheard=unheard).differs_from(old) is None) == stays


@pytest.mark.parametrize("replaced,likeness", [(300, Likeness.EDITED), (2000, Likeness.OTHER)])
def test_a_large_corpus_is_judged_by_a_sample(replaced, likeness):
    def identity(lengths):
        sample = [[key, 1, 1] for _, key in choose_sample(lengths, lengths // 1000)]
        return {"digest": str(lengths.sum()), "clips": len(lengths), "sample": sample}

    lengths = np.random.default_rng(0).integers(16_000, 300_000, 10_000 + replaced)
    assert (
        compare_identities([identity(lengths[:10_000])], [identity(lengths[replaced:])]) is likeness
    )
