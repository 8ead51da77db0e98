"""Finding copies among clips, with as little reading as will do, and stopping at a scored one."""

import shutil

import numpy as np
import pytest
import soundfile

from tests import support
from w2v_plugin.corpus import duplicates
from w2v_plugin.corpus.duplicates import describe_shared_sound, find_same_sound


@pytest.fixture
def reads(monkeypatch):
    """The files whose excerpts were read, and those that were decoded."""
    seen = {"hash_excerpt": [], "hash_samples": []}
    for name, files in seen.items():

        def spy(location, *rest, function=getattr(duplicates, name), files=files):  # noqa: B008
            files.append(location)
            return function(location, *rest)

        monkeypatch.setattr(duplicates, name, spy)
    return list(seen.values())


@pytest.mark.parametrize("seed", range(5))
def test_the_groups_are_those_of_equal_samples(seed, tmp_path):
    rng = np.random.default_rng(seed)
    sounds = [np.zeros((rng.choice([301, 900]), 1 + seed % 2), np.int16) for _ in range(8)]
    for level, sound in enumerate(sounds, 1):
        sound[rng.choice([0, len(sound) // 2, -1])] = level
    chosen, sides = rng.integers(0, 8, 20), rng.integers(0, 3, 20)
    paths = [f"{tmp_path}/{n}.{rng.choice(['wav', 'flac', 'au', 'caf', 'w64'])}" for n in range(20)]
    for path, number in zip(paths, chosen, strict=True):
        soundfile.write(path, sounds[number], 16000, rng.choice(["PCM_16", "PCM_24"]))
    groups = [np.flatnonzero(chosen == number).tolist() for number in range(8)]
    found = find_same_sound(paths.__getitem__, np.array([len(sounds[n]) for n in chosen]), sides)
    assert sorted(found) == sorted(group for group in groups if len(set(sides[group])) > 1)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg"])
def test_clips_of_one_length_are_not_decoded_nor_others_opened(kind, tmp_path, reads):
    lengths, paths = [16000] * 4 + [17000, 18000], [f"{tmp_path}/{n}.{kind}" for n in range(6)]
    for n, path in enumerate(paths):
        noise = np.random.default_rng(n).uniform(-0.3, 0.3, lengths[n])
        soundfile.write(path, noise, 16000)
    assert find_same_sound(paths.__getitem__, np.array(lengths), np.arange(6) % 2) == []
    assert [sorted(files) for files in reads] == [paths[:4], []]


def test_excerpts_are_remembered_until_a_file_changes(folder, reads):
    soundfile.write(folder.audio / "d.wav", np.full(12000, 0.1), 16000)
    folder.manifest(["d.wav"], [12000], "valid")
    folder.write("valid.ltr", ["A |"])
    folder.age()
    splits = [folder.load("train")], [folder.load("valid")]
    for _ in range(2):
        assert describe_shared_sound(folder.path, *splits) == []
        assert len(reads[0]) == 2
    shutil.copy(folder.audio / "b.wav", folder.audio / "d.wav")
    [warning] = describe_shared_sound(folder.path, *splits)
    assert "valid.tsv:2 (d.wav) is train.tsv:3 (b.wav)" in warning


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
