"""Options that cannot apply to an ONNX export, and folders that are damaged."""

import json
import re
import sys

import pytest

from tests.decode.exports import edit_graph
from tests.decode.models import noise, write_audio
from w2v_plugin import InputError, Recognizer

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def edit_json(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--bf16", "precision is fixed.* Leave --bf16 out"),
        ("--blank 0", "blank is fixed.* Leave --blank out"),
        ("--language tur", "language is fixed.* Leave --language out"),
        ("--device tpu", "not on tpu"),
        ("--device mps", "not on mps"),
        ("--device gpu:1", "cannot use the GPU. Install an onnxruntime-gpu"),
    ],
)
def test_options_that_cannot_apply_are_refused(
    w2v, served, tmp_path, monkeypatch, options, message
):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    status, out, error = w2v(
        "transcribe", served, write_audio(tmp_path / "a.wav"), *options.split()
    )
    assert (status, out) == (1, "") and re.search(message, error)


def test_a_gpu_that_does_not_start_is_not_replaced_by_the_cpu(served, monkeypatch):
    asked, usual = [], onnxruntime.InferenceSession

    def on_cpu(path, options, providers):
        asked.append(providers[0])
        return usual(path, options, providers[1:])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", on_cpu)
    with pytest.raises(InputError, match="cannot use the GPU"):
        Recognizer.load(served, device="gpu:1", lm=False)
    assert asked[0][0] == "CUDAExecutionProvider" and asked[0][1]["device_id"] == 1


def test_a_missing_onnxruntime_says_how_to_install_it(served, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"needs onnxruntime.*install '\.\[onnx\]'"):
        Recognizer.load(served)


def test_it_is_not_trained_averaged_or_converted(w2v, served, corpus, tmp_path):
    for model in (served, served / "model.onnx"):
        for command in (
            ("export", model, tmp_path / "out", "--to", "transformers"),
            ("average", model, tmp_path / "mean.pt", "--last", 2),
            ("train", corpus, "--model", model, "--out", tmp_path / "run", "--dry-run"),
        ):
            status, _, error = w2v(*command)
            assert status == 1 and "is an ONNX export, which cannot be trained" in error


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def with_weights_apart(folder):
    graph = folder / "model.onnx"
    apart = {"save_as_external_data": True, "location": "model.onnx.data", "size_threshold": 256}
    onnx.save(onnx.load(graph), graph, **apart)
    return folder / "model.onnx.data"


def edit_header(folder, change):
    edit_json(folder / "w2v.json", lambda content: change(content["model"]))


DAMAGE = {
    "cannot load it .* Copy the whole": lambda x: cut(x / "model.onnx"),
    "cannot load it": lambda x: (x / "model.onnx").write_bytes(b""),
    "model.onnx is missing": lambda x: (x / "model.onnx").unlink(),
    "model.onnx.data, which is missing": lambda x: with_weights_apart(x).unlink(),
    "model.onnx: .* cannot load it": lambda x: cut(with_weights_apart(x)),
    "has format 3.* Upgrade": lambda x: edit_graph(x, format=3),
    "did not write this graph": lambda x: edit_graph(x, blank=None),
    "w2v.json, which is missing": lambda x: (x / "w2v.json").unlink(),
    "w2v.json is damaged": lambda x: cut(x / "w2v.json"),
    "w2v.json is from a later": lambda x: edit_json(x / "w2v.json", lambda y: y.update(format=3)),
    "header is damaged.* Copy the whole": lambda x: edit_header(x, lambda y: y.pop("vocabulary")),
    "describes another": lambda x: edit_header(x, lambda y: y["vocabulary"]["symbols"].pop()),
    "w2v.json describes another": lambda x: edit_graph(x, blank=1),
    "another model": lambda x: edit_header(x, lambda y: y["architecture"]["conv_layers"].pop()),
    "has 7 tokens.* 8 outputs": lambda x: edit_json(x / "vocab.json", lambda y: y.pop("C")),
    "does not number": lambda x: edit_json(x / "vocab.json", lambda y: y.update(C=0)),
    "vocab.json: not valid JSON": lambda x: cut(x / "vocab.json"),
    "tuned_lm.arpa, which is missing": lambda x: (x / "tuned_lm.arpa").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_is_refused(served_copy, message):
    DAMAGE[message](served_copy)
    with pytest.raises(InputError, match=message) as raised:
        Recognizer.load(served_copy)
    assert str(served_copy) in str(raised.value)


def test_weights_in_a_file_of_their_own_are_found(oracle, served_copy):
    with_weights_apart(served_copy)
    assert Recognizer.load(served_copy, lm=False).transcribe(noise(1), 16000).text == oracle.text(
        noise(1)
    )
