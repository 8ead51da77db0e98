"""`read_architecture` agrees with the full load, and needs no weight."""

import pytest
import torch

from tests.checkpoints.builders import edit_state, make_old, write_finetuned, write_pretrained
from tests.encoders import models
from tests.support import ROOT
from w2v_plugin import InputError, load_model
from w2v_plugin.checkpoints.load import load_checkpoint, read_architecture, read_own_file


@pytest.mark.parametrize("kind", [*models.KINDS, "xls_r"])
def test_each_family_as_a_folder_and_as_our_file(tmp_path, kind):
    folder, path = models.write(tmp_path / "model", kind), tmp_path / "ours.pt"
    expected = load_checkpoint(folder).architecture
    load_model(folder).save(path)
    assert load_checkpoint(path).architecture == expected
    for file in folder.iterdir():
        if file.name != "config.json":
            file.unlink()
    edit_state(path, lambda state: state["model"].clear())
    assert read_architecture(folder) == read_architecture(path) == expected


def test_our_first_format():
    path = ROOT / "tests/releases/0.1/checkpoint_last.pt"
    assert read_architecture(path) == load_checkpoint(path).architecture


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("write", [write_pretrained, write_finetuned])
def test_fairseq_files(tmp_path, write, old, caplog):
    write(path := tmp_path / "model.pt", "large")
    expected = load_checkpoint(path).architecture
    edit_state(path, lambda state: [x.fill_(torch.nan) for x in state["model"].values()])
    if old:
        make_old(path)
        path.write_bytes(path.read_bytes()[:-1000])  # its weights come last
    caplog.clear()
    assert read_architecture(path) == expected and not caplog.text
    assert read_own_file(path) == {}  # as for a model card, which needs no weight either
    with pytest.raises(InputError, match="cut short" if old else "NaN"):
        load_checkpoint(path)


def test_an_encoder_that_is_described_in_another_file(tmp_path):
    write_finetuned(path := tmp_path / "model.pt", "large")
    edit_state(path, lambda s: s["cfg"]["model"].update(w2v_args=None, w2v_path="/gone/vox.pt"))
    with pytest.raises(InputError, match=r"beside this one, named vox\.pt"):
        read_architecture(path)
    write_pretrained(tmp_path / "vox.pt", "large")
    make_old(tmp_path / "vox.pt")
    assert read_architecture(path) == load_checkpoint(path).architecture


@pytest.mark.parametrize("name", ["lost.pt", "empty.pt", "."])
def test_what_is_no_model_is_refused_in_the_same_words(tmp_path, name):
    (tmp_path / "empty.pt").touch()
    with pytest.raises(InputError) as full:
        load_checkpoint(tmp_path / name)
    with pytest.raises(InputError) as short:
        read_architecture(tmp_path / name)
    assert str(short.value) == str(full.value)
