"""A run knows its data and its model by their content, and resumes on no others unless told to."""

import shutil

import pytest
import soundfile
import torch
from huggingface_hub import ModelCard

import w2v_plugin
from tests.plugin.helpers import column, distance
from tests.plugin.test_reruns import MORE, contents, message
from tests.support import train, write_corpus, write_split
from w2v_plugin.checkpoints.run_state import RunState
from w2v_plugin.errors import InputError

slow = pytest.mark.slow
GO_ON = "task.skip_checks=same_data"


@pytest.fixture(scope="module")
def first(corpus, pretrained, tmp_path_factory):
    return train(corpus, pretrained["base"], tmp_path_factory.mktemp("first"))


@pytest.fixture
def folder(first, tmp_path):
    """A finished run of four updates on 24 clips."""
    return shutil.copytree(first.save_dir, tmp_path / "run")


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("other"), train=13, seed=1)


def own_copy(corpus, folder):
    shutil.copytree(corpus, folder)
    for manifest in folder.glob("*.tsv"):
        manifest.write_text(manifest.read_text().replace(str(corpus), str(folder)))
    return folder


def training_data_on_card(w2v, model, folder):
    assert w2v("export", model, folder, "--to", "transformers")[0] == 0
    return ModelCard.load(folder / "README.md").text.partition("Training data | ")[2].split("|")[0]


@pytest.mark.parametrize(
    "options,way_out",
    [
        ((), f"raise optimization.max_update and add {GO_ON}"),
        pytest.param((GO_ON,), "raise optimization.max_update", marks=slow),
        pytest.param((MORE,), f"data, add {GO_ON}", marks=slow),
    ],
)
def test_other_training_data_is_refused(other, pretrained, folder, options, way_out):
    before = contents(folder)
    run = train(other, pretrained["base"], folder, *options, check=False)
    assert "other training data" in message(run) and message(run).strip().endswith(way_out)
    assert "scores:" not in run.output
    assert contents(folder) == before and not list(folder.glob("earlier*"))


@slow
def test_other_sound_under_the_same_names_and_labels_is_refused(corpus, pretrained, folder):
    data = own_copy(corpus, folder / "data")
    samples, rate = soundfile.read(data / "train7.wav")
    soundfile.write(data / "train7.wav", samples[::-1], rate)
    assert "other training data" in message(train(data, pretrained["base"], folder, check=False))


@slow
def test_other_validation_data_is_refused(corpus, pretrained, folder):
    write_split(data := own_copy(corpus, folder / "data"), "valid", ["a|"])
    before = contents(folder)
    assert "w2v evaluate" in message(train(data, pretrained["base"], folder, check=False))
    assert contents(folder) == before


@slow
def test_a_second_validation_set_that_changed_keeps_no_old_score(corpus, pretrained, tmp_path):
    write_split(data := own_copy(corpus, tmp_path / "data"), "more", ["ab|", "c|"])
    arguments = data, pretrained["base"], tmp_path / "run", "dataset.valid_subset=valid,more"
    train(*arguments)
    write_split(data, "more", ["e|"])
    assert "those of more in" in message(train(*arguments, check=False))
    run = train(*arguments, GO_ON)
    assert f"CER {run.logged('more')[0]['cer']:.1f}%" in run.output.partition("; more WER")[2]


@slow
def test_mend_and_rerun(corpus, pretrained, tmp_path):
    data = own_copy(corpus, tmp_path / "data")
    arguments = data, pretrained["base"], tmp_path / "run"
    (data / "valid3.wav").unlink()
    assert "counting a clip's words as errors" in train(*arguments).output
    shutil.copy(corpus / "valid3.wav", data)
    for path in (data / "train.tsv", data / "train.ltr"):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    run = train(*arguments, MORE)
    assert column(run, "num_updates") == [5] and "starts anew" in run.output
    assert [corpus["clips"] for corpus in RunState.of(run.state()).corpora] == [23]


@slow
def test_moved_and_renamed_data_resumes_exactly(corpus, pretrained, folder, tmp_path):
    data = own_copy(corpus, tmp_path / "moved")
    for path in data.glob("*.wav"):
        path.rename(path.with_suffix(".x.wav"))
    for old, new in (("train", "all"), ("valid", "dev")):
        (data / f"{new}.tsv").write_text(
            (data / f"{old}.tsv").read_text().replace(".wav", ".x.wav")
        )
        (data / f"{old}.ltr").rename(data / f"{new}.ltr")
    unmoved = train(corpus, pretrained["base"], shutil.copytree(folder, tmp_path / "copy"), MORE)
    names = "dataset.train_subset=all", "dataset.valid_subset=dev"
    moved = train(data, pretrained["base"], folder, MORE, *names)
    assert distance(moved.state(), unmoved.state()) == 0 and not list(folder.glob("earlier*"))


@slow
def test_a_card_names_each_corpus_that_was_trained_on(w2v, other, pretrained, folder, tmp_path):
    run = train(other, pretrained["base"], folder, MORE, GO_ON)
    assert column(run, "num_updates") == [5]
    train(other, pretrained["base"], folder, "optimization.max_update=6")
    old, new = training_data_on_card(w2v, folder / "checkpoint_last.pt", tmp_path / "out").split(
        ";"
    )
    assert old.startswith("24 clips") and new.startswith(" 13 clips")


@slow
def test_a_rerun_that_only_scores_leaves_the_card_as_it_was(w2v, corpus, pretrained, folder):
    options = "task.min_sample_size=16000", "checkpoint.best_checkpoint_metric=cer"
    assert train(corpus, pretrained["base"], folder, *options).logged("valid")
    listed = training_data_on_card(w2v, folder / "checkpoint_best.pt", folder / "out")
    assert listed.startswith("24 clips") and ";" not in listed


@slow
def test_a_checkpoint_without_the_record_knows_its_data_too(corpus, other, pretrained, folder):
    for path in folder.glob("*.pt"):
        state = torch.load(path, weights_only=True)
        state["extra_state"].update(data=None, run=None)
        state["extra_state"]["best_metric"]["content"] = None
        torch.save(state, path)
    assert "other training data" in message(train(other, pretrained["base"], folder, check=False))
    run = train(own_copy(corpus, folder / "moved"), pretrained["base"], folder, MORE)
    assert column(run, "num_updates") == [5] and not list(folder.glob("earlier*"))


@slow
def test_finetune_raises_for_other_data(other, pretrained, folder, monkeypatch):
    monkeypatch.chdir(folder)
    options = {"out": folder, "recipe": "demo", "device": "cpu"}
    with pytest.raises(InputError, match="finished run on other training data"):
        w2v_plugin.finetune(
            other, pretrained["base"], **options, overrides="optimization.max_update=4"
        )


def test_a_mistyped_model_does_not_resume_the_old_one(corpus, folder):
    before = contents(folder)
    assert "cannot be read to compare" in message(train(corpus, "larg.pt", folder, check=False))
    assert contents(folder) == before


@slow
def test_the_first_model_may_be_deleted(corpus, pretrained, tmp_path):
    train(corpus, model := shutil.copy(pretrained["base"], tmp_path / "base.pt"), tmp_path)
    model.unlink()
    assert column(train(corpus, model, tmp_path, MORE), "num_updates") == [5]
