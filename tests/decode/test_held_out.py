"""Clips that a model was trained on never count as held out."""
# ruff: noqa: F811

import re

import jiwer
import pytest

from tests import support
from tests.checkpoints.builders import edit_state
from tests.decode.test_evaluate import (
    clips,  # noqa: F401
    figures,
    printed_table,
    table_of,
    write_provenance,
    write_split,
)
from w2v_plugin.checkpoints.load import load_model
from w2v_plugin.checkpoints.run_state import RunState
from w2v_plugin.corpus.split import load_held_out
from w2v_plugin.corpus.trained_clips import TrainedClips, clip_keys


def write_checkpoint(oracle, path, trained=(), run=None, subset="train"):
    """Saves the tiny model as if a run had trained it on these clips."""
    load_model(oracle.folder).save(path)
    keys = []
    if trained:
        data = write_split(trained, "A" * len(trained), "earlier")
        keys.append(clip_keys(load_held_out(data, "earlier", "ltr", None), data))
    state = RunState(run=run, trained=TrainedClips(keys).stored())
    config = {"cfg": {"dataset": {"train_subset": subset}}}
    edit_state(path, lambda content: content.update(state.stored(), **config))
    return path


def test_every_rate_and_table_leaves_them_out(w2v, oracle, clips, tmp_path):
    model = write_checkpoint(oracle, tmp_path / "model.pt", clips[1:3])
    texts, table = ["A B", "Ž", "Ž C", "C A"], tmp_path / "out.tsv"
    write_split(clips[::3], texts[::3], "rest")
    write_split(clips[:3], texts[:3], "train")
    data = write_split(clips, texts)
    write_provenance(clips, ["ann", "tom", "tom", "bob"])
    command = "evaluate", model, data, "--suspects", 4
    head, notice, *lines = w2v(*command, "--hypotheses", table)[1].splitlines()
    assert [head.replace("valid", "rest"), *lines] == w2v(*command, "--split", "rest")[
        1
    ].splitlines()
    assert "the model was trained on 2 of its 4 clips" in notice and "first is talk.txt:2" in notice
    heard = [oracle.text(clip) for clip in clips[::3]]
    assert figures("\n".join(lines), "CER")[0] == round(100 * jiwer.cer(texts[::3], heard), 2)
    assert [row["trained"] for row in table_of(table)] == ["", "model", "model", ""]


def test_a_comparison_leaves_out_those_of_either_model(w2v, oracle, clips, tmp_path):
    first = write_checkpoint(oracle, tmp_path / "first.pt", clips[:2])
    second = write_checkpoint(oracle, tmp_path / "second.pt", clips[1:3])
    data = write_split(clips, ["A", "B", "C", oracle.text(clips[3])])
    options = "--hypotheses", tmp_path / "out.tsv", "--report", tmp_path / "out.html"
    out = w2v("evaluate", first, data, "--compare", second, *options)[1]
    notice = f"{first} or {second} was trained on 3 of its 4 clips"
    assert notice in out and notice in (tmp_path / "out.html").read_text()
    assert printed_table(out, "Comparison on the same 1 clip")[-1][:3] == ["CER", "0.00%", "0.00%"]
    marks = [row["trained"] for row in table_of(tmp_path / "out.tsv")]
    assert marks == ["model", "model,other", "other", ""]


@pytest.mark.parametrize(
    ("split", "trained", "cause"),
    [
        ("valid", 4, "valid has no new clip, and the model was trained on 4 of its 4 clips."),
        ("train", 2, "train is a training split, and the model was trained on 2 of its 4 clips."),
        ("own", 2, "own is a training split, and the model was trained on 2 of its 4 clips."),
        ("train", 0, "train is a training split."),
    ],
)
def test_a_training_split_is_scored_whole_and_called_so(
    w2v, oracle, clips, tmp_path, split, trained, cause
):
    model = write_checkpoint(oracle, tmp_path / "model.pt", clips[:trained], subset="own")
    out = w2v(
        "evaluate", model, write_split(clips, "ABCA", split), "--split", split, "--suspects", 9
    )[1]
    assert f"{split}: 4 clips" in out and f"\nThis is not a held-out score: {cause}\n" in out
    assert out.count(": doubt") == 4


def test_an_unreadable_clip_does_not_make_a_split_held_out(w2v, oracle, clips, tmp_path):
    model = write_checkpoint(oracle, tmp_path / "model.pt", clips)
    clips[3].unlink()
    out = w2v("evaluate", model, write_split(clips, "ABCA"))[1]
    assert "valid: 4 clips" in out and "not a held-out score" in out


def test_tuning_leaves_them_out(w2v, oracle, clips, lm, tmp_path, caplog):
    """Their labels are the language model's words, which a heavy weight would write."""
    model = write_checkpoint(oracle, tmp_path / "model.pt", clips[:2])
    heard = [oracle.text(clip) for clip in clips]
    write_split(clips, ["AB CA", "CA AB AB", *heard[2:]], "dev")
    data = write_split(clips[2:], heard[2:])
    options = data, "--lm", lm, "--beam", 4, "--tune"
    runs = (model, "dev"), (model, "valid"), (oracle.folder, "dev")
    outs, trials = [], []
    for name, split in runs:
        caplog.clear()
        outs.append(w2v("evaluate", name, *options, split)[1])
        trials.append(re.findall("LM weight.*: WER.*", caplog.text))
    ours, clean, leaky = trials
    assert ours == clean != leaky and "tuning, as they were trained on: 2 of 4\n" in outs[0]
    status, _, error = w2v("evaluate", model, *options, "earlier")
    assert status == 1 and "Every clip of earlier that has words was trained on" in error


@pytest.mark.slow
def test_a_real_runs_clips_are_known_in_another_split(w2v, pretrained, tmp_path):
    data = support.write_corpus(tmp_path / "data")
    model = (
        support.train(data, pretrained["base"], tmp_path / "run").save_dir / "checkpoint_last.pt"
    )
    for suffix in "tsv", "ltr":
        learnt = (data / f"train.{suffix}").read_text().splitlines(keepends=True)[-2:]
        (data / f"mixed.{suffix}").write_text(
            (data / f"valid.{suffix}").read_text() + "".join(learnt)
        )
    mixed, valid = (w2v("evaluate", model, data, "--split", x)[1] for x in ("mixed", "valid"))
    assert "trained on 2 of its 9 clips" in mixed and "trained on" not in valid
    assert figures(mixed, "CER") == figures(valid, "CER")
