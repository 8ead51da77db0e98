"""A data folder reads its own audio wherever it is moved."""

import os
import re
import shutil
import time

import numpy as np
import pytest
import soundfile

from tests.prepare.sources import read_rows, write_audio, write_csv, write_text
from tests.prepare.test_layouts import read_with_stock_fairseq
from tests.prepare.test_parquet import write_parquet
from w2v_plugin.corpus.split import load_split
from w2v_plugin.errors import InputError


def write_source(folder, seed, whole):
    """Two parts of a recording after `whole` clips that stay in place. Returns their samples."""
    folder.mkdir(exist_ok=True)
    talk = np.random.default_rng(seed).integers(-9000, 9000, 32000, np.int16)
    soundfile.write(folder / "talk.wav", talk, 16000)
    kept = [write_audio(folder / f"{n}.wav", 3200) for n in range(whole)]
    rows = [(path.name, "whole", 0, 0.2) for path in kept]
    rows += [("talk.wav", "one", 0, 1), ("talk.wav", "two", 1, 2)]
    write_csv(folder / "list.csv", [("path", "text", "start", "end"), *rows])
    return [*(soundfile.read(path)[0] for path in kept), talk[:16000] / 32768, talk[16000:] / 32768]


def assert_reads(data, sounds):
    split = load_split(data, "train", "ltr", None)
    assert len(split) == len(sounds)
    for index, sound in enumerate(sounds):
        np.testing.assert_allclose(split.audio(index), sound, atol=1e-4)


def as_release_0_2(data):
    """Releases 0.1 and 0.2 named a clip by its source's path, and began at the common folder."""
    rows = []
    for n, (path, samples, _) in enumerate(read_rows(data, "train")):
        if path.parent.name == "audio16k":
            path = path.rename(path.with_name(f"talk-{n:012x}.flac"))
        rows.append((path, samples))
    root = os.path.commonpath(path.parent for path, _ in rows)
    write_text(data / "train.tsv", [root, *(f"{x.relative_to(root)}\t{n}" for x, n in rows)])


@pytest.mark.parametrize("whole", [0, 25])
@pytest.mark.parametrize("release", [as_release_0_2, lambda data: None], ids=["0.2", "now"])
@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_folder_reads_its_own_audio(move, release, whole, tmp_path, out, prepare, w2v):
    source, moved = tmp_path / "in", tmp_path / "else where" / "moved"
    sounds = write_source(source, 0, whole)
    prepare(source, "--valid-share", 0)
    release(out)
    moved.parent.mkdir()
    move(out, moved)
    assert_reads(moved, sounds)

    others = write_source(source, 1, whole)
    prepare(source, "--valid-share", 0, "--overwrite")
    release(out)
    assert_reads(out, others)
    assert_reads(moved, sounds)
    assert w2v("check", moved, "--decode")[0] == 0
    assert w2v("prepare", moved, tmp_path / "again", "--valid-share", 0)[0] == 0
    assert_reads(tmp_path / "again", sounds)


def test_two_folders_whose_clips_have_the_same_names_merge(tmp_path, out, prepare, w2v):
    sounds = []
    for seed, name in enumerate("ab"):
        sounds += write_source(tmp_path / "in", seed, 0)
        prepare(tmp_path / "in", "--valid-share", 0)
        as_release_0_2(out)
        out.rename(tmp_path / name)
    assert w2v("prepare", tmp_path / "a", tmp_path / "b", out, "--valid-share", 0)[0] == 0
    assert_reads(out, sounds)


def test_a_lost_clip_is_not_taken_from_the_next_corpus(tmp_path, out, prepare, w2v):
    write_source(tmp_path / "in", 0, 0)
    prepare(tmp_path / "in", "--valid-share", 0)
    moved = shutil.copytree(out, tmp_path / "moved")
    (moved / "audio16k" / read_rows(out, "train")[0][0].name).unlink()
    status, report, _ = w2v("check", moved)
    assert status == 1
    assert f"Looked for {moved}" in report


def test_shards_move_too(tmp_path, out, prepare, monkeypatch):
    prepare(write_parquet(tmp_path / "a.parquet"), "--valid-share", 0)
    split = load_split(out, "train", "ltr", None)
    sounds = [split.audio(index) for index in range(len(split))]
    monkeypatch.chdir(out.rename(tmp_path / "moved"))
    assert_reads(".", sounds)


def test_stock_fairseq_reads_it_and_never_another_corpus(tmp_path, out, prepare, monkeypatch):
    write_source(tmp_path / "in", 0, 1)
    prepare(tmp_path / "in", "--valid-share", 0)
    monkeypatch.chdir(tmp_path / "in")
    clips = [(3200, "whole"), (16000, "one"), (16000, "two")]
    assert read_with_stock_fairseq(out, "train") == clips

    moved = out.rename(tmp_path / "moved")
    write_source(tmp_path / "in", 1, 1)
    prepare(tmp_path / "in", "--valid-share", 0)
    with pytest.raises(soundfile.LibsndfileError):
        read_with_stock_fairseq(moved, "train")
    root, *rows = (moved / "train.tsv").read_text().splitlines()
    write_text(moved / "train.tsv", [root.replace(str(out), str(moved)), *rows])
    assert read_with_stock_fairseq(moved, "train") == clips


def write_by_hand(data, audio, samples):
    path = write_audio(audio / "wav" / "a.wav", samples)
    os.utime(path, (time.time() - 60,) * 2)  # old enough for the header cache
    write_text(data / "train.tsv", [audio / "wav", f"a.wav\t{samples}"])
    write_text(data / "train.ltr", ["a |"])
    return [soundfile.read(path)[0]]


def test_a_folder_made_by_hand_moves_with_its_audio(tmp_path, out):
    sounds = write_by_hand(out, out, 8000)
    assert_reads(out, sounds)
    assert_reads(moved := out.rename(tmp_path / "moved"), sounds)
    assert_reads(out, write_by_hand(out, out, 9000))
    assert_reads(moved, sounds)


def test_it_asks_which_of_two_sounds_is_meant(tmp_path, out):
    own = write_by_hand(out, out, 8000)
    other = write_by_hand(out, tmp_path / "noisy", 9000)
    with pytest.raises(InputError) as error:
        assert_reads(out, other)
    message, written = str(error.value), (out / "train.tsv").read_text()
    assert f"{out}/wav/a.wav" in message and f"{tmp_path}/noisy/wav/a.wav" in message
    for new, sounds in zip(re.findall(r"write (\S+) for", message), (own, other), strict=True):
        (out / "train.tsv").write_text(written.replace(f"{tmp_path}/noisy", new))
        assert_reads(out, sounds)
    (out / "train.tsv").write_text(written)
    (out / "wav").rename(out / "clean")
    assert_reads(out, other)


def test_a_second_data_folder_is_no_former_place(tmp_path, out):
    write_by_hand(out, out, 8000)
    other = write_by_hand(out, tmp_path / "noisy", 9000)
    write_text(tmp_path / "noisy" / "dict.ltr.txt", ["a 1"])
    with pytest.raises(InputError, match="which differs"):
        assert_reads(out, other)


def test_a_copy_of_the_audio_is_no_rival(tmp_path, out):
    sounds = write_by_hand(out, tmp_path / "store", 8000)
    shutil.copytree(tmp_path / "store" / "wav", out / "wav")
    assert_reads(out, sounds)
