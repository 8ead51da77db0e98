"""Awkward clips and other kinds of label, through training."""

import math
import re

import numpy as np
import pytest
import soundfile

from tests.plugin.helpers import ALL_RANDOMNESS, column
from tests.support import train, write_corpus

IN_BOTH = "task.skip_checks=same_sound"  # as `add_clip` puts a clip in both splits


def add_clip(folder, name, wave, labels):
    soundfile.write(folder / f"{name}.wav", wave, 16000, subtype="FLOAT")
    for split in ("train", "valid"):
        with (folder / f"{split}.tsv").open("a") as manifest:
            manifest.write(f"{name}.wav\t{len(wave)}\n")
        with (folder / f"{split}.ltr").open("a") as file:
            file.write(f"{labels}\n")


def test_awkward_clips_train_or_are_listed_and_are_still_scored(pretrained, tmp_path):
    data = write_corpus(tmp_path / "data", train=5, valid=2)
    noise = np.random.default_rng(0).normal(0, 0.1, 70000)
    add_clip(data, "wordless", noise[:8000], "")
    add_clip(data, "silent", np.zeros(8000), "a |")
    add_clip(data, "brief", noise[:1500], "b |")  # shorter than a mask
    add_clip(data, "frameless", noise[:300], "c |")
    add_clip(data, "crowded", noise[:1500], "d d d |")
    add_clip(data, "endless", noise, "e |")
    options = "optimization.max_epoch=1", "checkpoint.save_interval=1", IN_BOTH, *ALL_RANDOMNESS
    run = train(data, pretrained["base"], tmp_path / "out", "optimization.max_update=99", *options)
    assert sum(column(run, "nsentences")) == 9 and all(map(math.isfinite, column(run, "loss")))
    assert "2 clips left out" in run.output
    for name in ("frameless", "crowded"):
        assert re.search(rf"left out of training.*train.tsv:\d+ \({name}.wav\)", run.output)
    (scores,) = run.logged("valid")
    assert scores["clips_scored"] == 8 and math.isfinite(scores["loss"])
    words = (data / "valid.ltr").read_text().count("|")
    assert scores["wer"] * words / 100 == pytest.approx(
        round(scores["wer"] * words / 100), abs=1e-3
    )


@pytest.mark.parametrize(
    "labels,post_process,spell,text",
    [
        ("phn", "none", {"|": "sil", "a": "aa"}, r"reference:  (\w+ )+sil\n"),
        ("bpe", "sentencepiece", {"|": "▁the", "a": "ing"}, r"reference:  \w+( the\w*)+\n"),
    ],
)
def test_phones_and_word_pieces(pretrained, tmp_path, labels, post_process, spell, text):
    data, table = write_corpus(tmp_path / "data", train=5, valid=2), str.maketrans(spell)
    for name in ("train.{}", "valid.{}", "dict.{}.txt"):
        spelt = (data / name.format("ltr")).read_text().translate(table)
        (data / name.format(labels)).write_text(spelt, encoding="utf-8")
    options = f"task.labels={labels}", f"criterion.post_process={post_process}"
    run = train(data, pretrained["base"], tmp_path / "out", *options)
    assert re.search(text, run.output)
    assert run.state()["w2v_plugin"]["vocabulary"]["post_process"] == post_process


def test_validation_can_use_a_language_model(corpus, pretrained, tmp_path):
    lm = tmp_path / "lm.arpa"
    lm.write_text(
        "\\data\\\nngram 1=4\nngram 2=1\n\n"
        "\\1-grams:\n-9\t<unk>\n-9\t<s>\t0\n-0.3\t</s>\n-0.3\tab\t0\n"
        "\n\\2-grams:\n-0.1\t<s> ab\n\n\\end\\\n"
    )
    run = train(
        corpus,
        pretrained["base"],
        tmp_path,
        f"criterion.wer_kenlm_model={lm}",
        "criterion.wer_open_vocabulary=false",
    )
    heard = " ".join(re.findall(r"hypothesis: (.*)", run.output)).split()
    assert set(heard) == {"ab"}
    assert run.logged("valid")[-1]["wer"] != run.logged("valid")[-1]["raw_wer"]


@pytest.mark.parametrize(
    "mode", ["one shape", "eager", pytest.param("xla", marks=pytest.mark.slow)]
)
def test_a_far_longer_clip_is_named_and_gets_its_own_shape(pretrained, tmp_path, mode, request):
    if mode == "xla":
        request.getfixturevalue("xla")
    data = write_corpus(tmp_path / "data", train=200)
    add_clip(data, "lecture", np.random.default_rng(0).normal(0, 0.1, 480000), "a |")
    choice = {"one shape": "task.max_shapes=1", "eager": "device=cpu", "xla": "device=tpu"}[mode]
    options = "dataset.max_tokens=640000", "optimization.max_update=99", "optimization.max_epoch=1"
    run = train(data, pretrained["base"], tmp_path / "out", choice, IN_BOTH, *options)
    words = "task.max_shapes=1 makes every row" if mode == "one shape" else "the widest shape is"
    assert re.search(rf"{words}.* of train .*train.tsv:202 \(lecture.wav\)", run.output)
    assert sum(column(run, "nsentences")) == 201
