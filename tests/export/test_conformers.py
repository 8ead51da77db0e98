"""Exports of Parakeet and Granite, as published and with the word pieces of a run."""

import json
import runpy
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from tokenizers import AddedToken, Tokenizer

from tests.decode.models import noise, write_audio
from tests.decode.pieces import CASED, SYMBOLS, TOKENIZER
from tests.encoders import models
from tests.encoders.test_files import babble
from tests.export.test_onnx import onnxruntime
from tests.export.test_write import export
from tests.support import ROOT
from w2v_plugin import Recognizer
from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.checkpoints.load import CtcModel, load_checkpoint
from w2v_plugin.encoders.granite import GraniteArchitecture
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.encoders.parakeet import ParakeetArchitecture
from w2v_plugin.export.alphabets import numbered_tokens
from w2v_plugin.text.pieces import learn_pieces, own_pieces
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary, piece_vocabulary

KINDS = tuple(models.WORD_PIECES)
LETTERS = Vocabulary((*FAIRSEQ_SPECIALS, "|", *"abcř"))
SIZES = {"dim": 16, "ffn_dim": 16, "heads": 2}
SMALL = {
    "parakeet": ParakeetArchitecture(**SIZES, layers=1, channels=4),
    "granite": GraniteArchitecture(**SIZES, layers=4),
}


def with_last_blank(token):
    """Pieces with a blank after them, which the tokenizer has as `token` or else lacks."""
    tokenizer = Tokenizer.from_str(TOKENIZER.to_str())
    tokenizer.add_special_tokens([token] if token else [])
    return piece_vocabulary(tokenizer.to_str(), len(SYMBOLS) + 1, len(SYMBOLS))


ALPHABETS = {
    "published": lambda: CASED,
    "own": lambda: own_pieces(CASED, LETTERS),
    "learnt": lambda: learn_pieces([list("cab|ař|ba")] * 3, LETTERS, 9),
    "named blank": lambda: with_last_blank("<blank>"),
    "unnamed blank": lambda: with_last_blank(None),
}


def saved(path, kind, vocabulary):
    """A file of ours, with a random network whose spoken outputs are all about as likely."""
    torch.manual_seed(0)
    network = CtcNetwork(SMALL[kind], len(vocabulary)).eval().requires_grad_(False)
    network.proj.bias -= network.on_padded(torch.tensor(noise(2))[None], None)[0][0].mean(0)
    network.proj.bias -= 100 * torch.tensor(
        [not vocabulary.is_spoken(x) for x in range(len(vocabulary))]
    )
    weights = network.state_dict()
    model = Checkpoint(SMALL[kind], weights, vocabulary, False, 16000)
    CtcModel(model, vocabulary, False, None).save(path)
    return path


@pytest.mark.parametrize("alphabet", ALPHABETS)
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_transcribes_and_trains_with_the_pieces(tmp_path, kind, alphabet):
    if not hasattr(transformers, "GraniteSpeech5ForCTC"):
        pytest.skip("needs a newer transformers")
    if (kind, alphabet) == ("granite", "named blank"):
        pytest.skip("only Parakeet's processor looks for that name")
    vocabulary, out = ALPHABETS[alphabet](), tmp_path / "out"
    assert export(saved(tmp_path / "ours.pt", kind, vocabulary), out, "transformers") == 0
    theirs, clips = models.Theirs(out), [noise(2.02), noise(0.96)]
    found = Recognizer.load(tmp_path / "ours.pt", device="cpu").transcribe(clips, 16000)
    expected = [transcript.text.split() for transcript in found]
    assert all(expected)
    for clip, words in zip(clips, expected, strict=True):  # the second gets a masked frame
        inputs = theirs.processor(clip, sampling_rate=16000, return_tensors="pt")
        assert theirs.processor.decode(theirs.model.generate(**inputs)[0]).split() == words
    recognise = transformers.pipeline("automatic-speech-recognition", str(out))
    assert recognise(clips[0])["text"].split() == expected[0]

    inputs = theirs.processor(clips[0], "cab ař", sampling_rate=16000, return_tensors="pt")
    labels = vocabulary.encode("cab ař")
    assert inputs.labels.tolist() == [labels]
    assert theirs.processor.decode(labels, group_tokens=False).strip() == "cab ař"
    log_probs = theirs.logits(clips[0]).log_softmax(-1)
    lengths = torch.tensor(len(log_probs)), torch.tensor(len(labels))
    loss = torch.nn.functional.ctc_loss(log_probs, inputs.labels[0], *lengths, vocabulary.blank)
    torch.testing.assert_close(theirs.model(**inputs).loss, loss, rtol=1e-4, atol=0)

    again = load_checkpoint(out).vocabulary
    if alphabet == "unnamed blank":
        again = replace(again, tokenizer=vocabulary.tokenizer)
    assert again == vocabulary


@pytest.mark.parametrize("kind", KINDS)
def test_an_old_transformers_is_named_as_the_cause(w2v, tmp_path, kind):
    if hasattr(transformers, "GraniteSpeech5ForCTC") or transformers.utils.is_librosa_available():
        pytest.skip("needs an old transformers")
    model = saved(tmp_path / "ours.pt", kind, CASED)
    status, _, error = w2v("export", model, tmp_path / "out", "--to", "transformers")
    assert status == 1 and "--upgrade transformers" in error


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_onnx_takes_audio_of_every_length(tmp_path, kind):
    folder = models.write(tmp_path / "model", kind)
    assert export(folder, tmp_path / "out", "onnx") == 0
    session, theirs = (
        onnxruntime.InferenceSession(tmp_path / "out/model.onnx"),
        models.Theirs(folder),
    )
    shortest = {"parakeet": 160, "granite": 1120}[kind]
    for samples in (0, 1, shortest - 1):
        assert session.run(None, {"audio": np.ones((1, samples), "f")})[0].shape[1] == 0
    # Every number of windows up to two blocks of frames, and many blocks.
    for samples in (*range(max(shortest, 320), 17000, 157), 200_001):
        audio = noise(samples / 16000)
        (logits,) = session.run(None, {"audio": audio[None]})[0]
        np.testing.assert_allclose(logits, theirs.logits(audio).detach(), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_int8_has_every_matrix_but_those_of_the_features(tmp_path, kind):
    onnx = pytest.importorskip("onnx")
    model = saved(tmp_path / "ours.pt", kind, ALPHABETS["own"]())
    assert export(model, tmp_path / "out", "onnx", "--int8") == 0
    graph = onnx.load(tmp_path / "out/model.onnx").graph
    checkpoint, audio = load_checkpoint(model), babble(20)[None]
    matrices = Counter(x.data_type for x in graph.initializer if len(x.dims) == 2)
    # A Parakeet layer has 9, and a Granite layer 8. Granite's output layer is used twice.
    assert matrices[onnx.TensorProto.INT8] == {"parakeet": 9 + 2, "granite": 4 * 8 + 3}[kind]
    ours = CtcModel(checkpoint, checkpoint.vocabulary, False, None).eval()(torch.tensor(audio))[0]
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    error = np.abs(session.run(None, {"audio": audio})[0] - ours.detach().numpy()).mean()
    assert error < 0.3 * ours.std(1).mean()  # which is the change from frame to frame


@pytest.mark.parametrize("bar", [False, True])
def test_the_example_spells_pieces_bytes_and_control_tokens(tmp_path, monkeypatch, capsys, bar):
    """The graph gives a fixed path. A piece may be the bar, which otherwise stands for a space."""
    onnx = pytest.importorskip("onnx")
    tokenizer = Tokenizer.from_str(TOKENIZER.to_str())
    tokenizer.add_tokens([AddedToken("|", normalized=False)] * bar)
    vocabulary = piece_vocabulary(tokenizer.to_str(), tokenizer.get_vocab_size(), 0)
    said = "<|nospeech|> ▁Ca b b <unk> b , ▁ <0xC5> <0xC5> <unk> <0x99> é" + " |" * bar
    path = [tokenizer.token_to_id(token) for token in said.split()]
    logits = onnx.numpy_helper.from_array(np.eye(len(vocabulary), dtype="f")[None, path])
    ends = [[onnx.helper.make_tensor_value_info(x, 1, None)] for x in ("audio", "logits")]
    node = onnx.helper.make_node("Constant", [], ["logits"], value=logits)
    graph, opset = onnx.helper.make_graph([node], "fixed", *ends), onnx.helper.make_opsetid("", 20)
    model = onnx.helper.make_model(graph, opset_imports=[opset], ir_version=10)
    onnx.helper.set_model_props(model, {"sample_rate": "16000"})
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "vocab.json").write_text(json.dumps(numbered_tokens(vocabulary)))
    monkeypatch.setattr(
        sys, "argv", ["", str(tmp_path), str(write_audio(tmp_path / "a.wav", 1, 1))]
    )
    runpy.run_path(str(ROOT / "examples/onnx_transcribe.py"), run_name="__main__")
    assert capsys.readouterr().out == "Cabb, řé" + "|" * bar + "\n"
