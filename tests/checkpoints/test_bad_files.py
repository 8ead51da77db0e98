"""Files that hold code, are damaged, or are no model at all."""

import os
import pickle
from argparse import Namespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoints.builders import (
    edit_json,
    edit_state,
    make_old,
    write_pretrained,
    write_transformers,
)
from w2v_plugin.checkpoints.from_fairseq import parse_convolutions
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.checkpoints.native import read_state
from w2v_plugin.checkpoints.pickles import read_pickle
from w2v_plugin.encoders.conversion import ForeignConfig
from w2v_plugin.errors import InputError


class Marker:
    """Makes a folder when it is unpickled."""

    def __init__(self, path, function):
        self.call = (function, (f"__import__('os').mkdir({str(path)!r})",))
        if function is not eval:
            self.call = (function, (str(path),))

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("function", [os.mkdir, os.makedirs, eval])
def test_a_pickled_action_is_refused(tmp_path, function, zipped):
    marker, path = tmp_path / "marker", tmp_path / "model.pt"
    state = {"model": {}, "args": Namespace(note=Marker(marker, function))}
    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    for read in (load_checkpoint, read_state):
        with pytest.raises(InputError, match=f"would call .*{function.__name__}"):
            read(path)
    assert not marker.exists()
    pickle.loads(pickle.dumps(state))  # the marker does work
    assert marker.exists()


@pytest.mark.parametrize("zipped", [False, True])
def test_a_whole_module_is_refused_by_name(tmp_path, zipped):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=r"would call .*Linear"):
        read_pickle(tmp_path / "a.pt")


def test_actions_in_a_transformers_folder_are_refused(tmp_path):
    marker = tmp_path / "marker"
    write_transformers(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({"weight": Marker(marker, os.mkdir)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="would call"):
        load_checkpoint(tmp_path)
    (tmp_path / "custom.py").write_text(f"import os; os.mkdir({str(marker)!r})")
    edit_json(tmp_path / "config.json", auto_map={"AutoModel": "custom.Model"})
    with pytest.raises(InputError, match="its own code"):
        load_checkpoint(tmp_path)
    assert not marker.exists()


def test_an_action_in_a_config_is_refused(tmp_path):
    marker, path = tmp_path / "marker", tmp_path / "model.pt"
    write_pretrained(path)
    action = f"__import__('os').mkdir({str(marker)!r}) or [(8, 10, 5)]"
    edit_state(path, lambda state: state["cfg"]["model"].update(conv_feature_layers=action))
    with pytest.raises(InputError, match="conv_feature_layers"):
        load_checkpoint(path)
    assert not marker.exists()


def test_the_layout_before_torch_1_6_keeps_every_type_and_view(tmp_path):
    base = torch.arange(300.0).reshape(20, 15)
    types = [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
    ]
    state = {name: base.to(getattr(torch, name)) for name in types}
    state |= {"view": base.T[2:], "empty": torch.zeros(0), "none": None, "scalar": base.sum()}
    torch.save(state, path := tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_pickle(path), state, rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut short"):
        read_pickle(path)


def test_the_allow_list_ends_with_the_load(tmp_path):
    write_pretrained(tmp_path / "model.pt")
    make_old(tmp_path / "model.pt")
    before = set(torch.serialization.get_safe_globals())
    load_checkpoint(tmp_path / "model.pt")
    assert set(torch.serialization.get_safe_globals()) == before


sizes = st.integers(1, 600)
terms = st.tuples(
    st.lists(st.tuples(sizes, sizes, sizes), min_size=1, max_size=3), st.integers(0, 4)
)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(terms, min_size=1, max_size=4), st.booleans())
def test_expressions_mean_what_python_says(parts, flipped):
    text = " + ".join(f"{n} * {layers}" if flipped else f"{layers}*{n}" for layers, n in parts)
    expected = tuple(layer for layers, times in parts for layer in layers * times)
    assert parse_convolutions(ForeignConfig({"conv_feature_layers": text}, "file")) == expected


@pytest.mark.parametrize(
    "text", ["[(1,1,1)] * 999999999999", "[(1,1)]", "[(8,0,0)]", "[(8.5,2,2)]", "3", "[" * 999, "x"]
)
def test_other_expressions_are_refused(text):
    with pytest.raises(InputError, match="file: conv_feature_layers is"):
        parse_convolutions(ForeignConfig({"conv_feature_layers": text}, "file"))


@pytest.mark.parametrize("old", [False, True])
def test_a_file_cut_anywhere_is_refused(tmp_path, old):
    path = tmp_path / "model.pt"
    write_pretrained(path)
    if old:
        make_old(path)
    whole = path.read_bytes()
    for size in range(5, len(whole), len(whole) // 23):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"model\.pt: the file is damaged or cut short"):
            load_checkpoint(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("<html>Forbidden</html>"), "not a PyTorch checkpoint"),
        (lambda path: path.write_text("version https://git-lfs.github.com/"), "git lfs pull"),
        (lambda path: torch.save([1], path), "no 'model' entry"),
        (lambda path: torch.save({"model": 3}, path), "unnamed"),
        (lambda path: torch.save({"model": {}}, path, pickle_protocol=4), "protocol 2"),
    ],
)
def test_files_that_are_no_model(tmp_path, write, message):
    write(tmp_path / "model.pt")
    with pytest.raises(InputError, match=f"model.pt: .*{message}"):
        load_checkpoint(tmp_path / "model.pt")


def test_near_misses_name_the_right_path(tmp_path):
    for name in ("checkpoint1.pt", "checkpoint_best.pt"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"such as .*checkpoint_best\.pt"):
        load_checkpoint(tmp_path)
    write_transformers(tmp_path)
    with pytest.raises(InputError, match=f"Give {tmp_path}"):
        load_checkpoint(tmp_path / "model.safetensors")
