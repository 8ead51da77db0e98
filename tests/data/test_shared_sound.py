"""`w2v check` and training stop at a scored clip that is also trained on."""

import shutil

import pytest

from tests import support

WARNING = "valid.tsv:3 (valid1.wav) is train.tsv:5 (train3.wav)"


@pytest.fixture
def leaky(tmp_path):
    data = support.write_corpus(tmp_path / "data", train=6, valid=2)
    support.write_split(data, "valid", ["ab|", "cd|"], seed=1)
    shutil.copy(data / "train3.wav", data / "valid1.wav")
    return data


def test_check_names_the_copy_and_its_advice_works(leaky, tmp_path, w2v):
    status, output, _ = w2v("check", leaky)
    assert status == 1 and output.count(WARNING) == 1
    assert w2v("prepare", leaky, tmp_path / "new")[0] == 0
    manifest = (tmp_path / "new" / "train.tsv").read_text()
    assert [f"train{n}.wav" in manifest for n in range(6)] == [n != 3 for n in range(6)]
    assert w2v("check", tmp_path / "new")[0] == 0


def test_folds_are_judged_each_on_its_own(tmp_path, w2v):
    data = support.write_corpus(tmp_path / "data", train=6, valid=2)
    for old, new in (("train", "train2"), ("valid", "valid2"), ("valid", "train3")):
        for suffix in ("tsv", "ltr"):
            shutil.copy(data / f"{old}.{suffix}", data / f"{new}.{suffix}")
    status, output, _ = w2v("check", data)
    assert status == 0 and "valid2.tsv:2 (valid0.wav) is train3.tsv:2" in output
    for suffix in ("tsv", "ltr"):
        shutil.copy(data / f"valid.{suffix}", data / f"valid3.{suffix}")
    assert w2v("check", data)[0] == 1


@pytest.mark.slow
def test_a_part_of_training_may_be_watched_beside_the_validation(pretrained, tmp_path):
    data = support.write_corpus(tmp_path / "data", train=6, valid=2)
    for suffix in ("tsv", "ltr"):
        shutil.copy(data / f"train.{suffix}", data / f"train_small.{suffix}")
    options = "optimization.max_update=2", "dataset.valid_subset=valid,train_small"
    run = support.train(data, pretrained["base"], tmp_path / "run", *options)
    assert "train_small.tsv has the sound of 6 training clips" in run.output


@pytest.mark.slow
def test_training_stops_at_the_copy_unless_told(leaky, pretrained, tmp_path):
    arguments = leaky, pretrained["base"], tmp_path / "run", "optimization.max_update=2"
    stopped, way_out = support.train(*arguments, check=False), "task.skip_checks=same_sound"
    assert stopped.status == 1 and WARNING in stopped.output and way_out in stopped.output
    assert support.train(*arguments, way_out).output.count(WARNING) == 1
