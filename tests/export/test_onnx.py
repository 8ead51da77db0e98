"""`w2v export --to onnx`, against transformers on each family."""

import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from tests.decode.models import Oracle, noise, write_audio
from tests.encoders import models
from tests.support import ROOT
from w2v_plugin.cli.main import main
from w2v_plugin.export import to_onnx

onnxruntime = pytest.importorskip("onnxruntime")
slow = pytest.mark.slow


def logits(folder, values):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    (only,) = session.get_inputs()
    return session.run(None, {only.name: values[None]})[0][0]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    oracle, out = Oracle(tmp_path_factory.mktemp("model"), "layer"), tmp_path_factory.mktemp("onnx")
    assert main(["export", str(oracle.folder), str(out), "--to", "onnx"]) == 0
    return oracle, out


def test_raw_audio_of_any_length_and_the_example(exported, tmp_path):
    oracle, out = exported
    session = onnxruntime.InferenceSession(out / "model.onnx")
    about = {"format": "2", "sample_rate": "16000", "blank": "0"}
    assert session.get_modelmeta().custom_metadata_map == about
    assert [x.shape for x in session.get_outputs()] == [[1, "frames", 8]]
    assert str(ROOT).encode() not in (out / "model.onnx").read_bytes()
    for samples in (400, 719, 720, 100_001):
        audio = 3 * noise(samples / 16000) + 0.3
        ours = logits(out, audio)
        ours -= np.logaddexp.reduce(ours, 1, keepdims=True)
        np.testing.assert_allclose(ours, oracle.log_probs(audio), atol=2e-3)
    for samples in (0, 1, 399):
        assert logits(out, noise(samples / 16000)).shape == (0, 8)

    paths = [write_audio(tmp_path / f"{n}.wav", n, n) for n in (1, 2)]
    alone = "import runpy, sys; sys.modules.update(torch=None, w2v_plugin=None); del sys.argv[0]; "
    alone += "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", alone, ROOT / "examples/onnx_transcribe.py", out]
    printed = subprocess.check_output([*command, *paths], text=True)
    assert printed.splitlines() == list(map(oracle.text, paths))
    soundfile.write(paths[0], noise(1), 8000)
    assert b"-ar 16000" in subprocess.run([*command, paths[0]], capture_output=True).stderr


@slow
@pytest.mark.parametrize("kind", [kind for kind in models.KINDS if kind not in models.WORD_PIECES])
def test_each_family_without_transformers(w2v, tmp_path, monkeypatch, kind):
    folder = models.write(tmp_path / "model", kind)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        assert w2v("export", folder, tmp_path / "out", "--to", "onnx")[0] == 0
    theirs = models.Theirs(folder)
    for seconds in (0.31, 3.0):
        values = audio = noise(seconds)
        if kind.startswith("w2v_bert"):
            extractor = type(theirs.processor.feature_extractor).from_pretrained(tmp_path / "out")
            inputs = extractor(audio, sampling_rate=16000, return_tensors="np")
            values = inputs.input_features[inputs.attention_mask.astype(bool)]
        expected = theirs.logits(audio).detach().numpy()
        np.testing.assert_allclose(logits(tmp_path / "out", values), expected, atol=2e-3)
    tokens = json.loads((tmp_path / "out/vocab.json").read_text())
    assert tokens["<pad>"] == 0 and "|" in tokens


@slow
@pytest.mark.parametrize("too_large", [False, True])
def test_int8_is_smaller_and_close(w2v, tmp_path, monkeypatch, too_large):
    """A model beyond protobuf's limit keeps its weights in a file beside the graph."""
    if too_large:
        monkeypatch.setattr(to_onnx, "_LARGEST_FILE", 1000)
    folder = models.write(tmp_path / "model", "xls_r", intermediate_size=4096)
    assert w2v("export", folder, tmp_path / "out", "--to", "onnx", "--int8")[0] == 0
    files = list((tmp_path / "out").glob("model.onnx*"))
    assert len(files) == 1 + too_large
    assert (
        sum(x.stat().st_size for x in files) < 0.5 * (folder / "model.safetensors").stat().st_size
    )
    expected = models.Theirs(folder).logits(noise(2)).detach().numpy()
    assert np.abs(logits(tmp_path / "out", noise(2)) - expected).mean() < 0.1 * expected.std()


def test_a_graph_that_differs_is_not_written(w2v, exported, tmp_path, monkeypatch):
    monkeypatch.setattr("w2v_plugin.export.graph.wav2vec2.layer_norm", lambda module, x: x)
    status, _, error = w2v("export", exported[0].folder, tmp_path, "--to", "onnx")
    assert status == 1 and "differ from ours" in error and not list(tmp_path.iterdir())


def test_wrong_options_are_refused_before_any_work(w2v, tmp_path, monkeypatch):
    assert "--int8 is for" in w2v("export", "lost", tmp_path, "--to", "fairseq", "--int8")[2]
    assert "name a folder" in w2v("export", "lost", tmp_path / "a.onnx", "--to", "onnx")[2]
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    assert "`onnx` extra" in w2v("export", "lost", tmp_path, "--to", "onnx")[2]
