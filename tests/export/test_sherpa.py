"""`w2v export --to sherpa-onnx`, in the real package."""

import json
import re
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

from tests.decode.models import Oracle, noise, write_audio
from tests.encoders import models
from w2v_plugin.checkpoints.load import load_checkpoint, load_model
from w2v_plugin.cli.main import main
from w2v_plugin.errors import InputError
from w2v_plugin.export import to_onnx, to_sherpa
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary

onnx = pytest.importorskip("onnx")
Recognizer = pytest.importorskip("sherpa_onnx").OfflineRecognizer
slow = pytest.mark.slow

FILES = "model.onnx", "search.onnx", "speller.onnx", "speller.onnx", "tokens.txt"
BYTES = tuple(f"<0x{n:02X}>" for n in range(256))


def results(recognizer, clips):
    streams = [recognizer.create_stream() for _ in clips]
    for stream, clip in zip(streams, clips, strict=True):
        stream.accept_waveform(16000, clip)
    recognizer.decode_streams(streams)
    return [stream.result for stream in streams]


def texts(folder, clips):
    recognizer = Recognizer.from_moonshine(*(str(folder / name) for name in FILES))
    return [result.text for result in results(recognizer, clips)]


def transcribed(w2v, model, clips, folder):
    paths = [folder / f"{n}.wav" for n in range(len(clips))]
    for path, clip in zip(paths, clips, strict=True):
        soundfile.write(path, clip, 16000, "FLOAT")
    status, out, error = w2v("transcribe", model, *paths, "--device", "cpu", "--format", "jsonl")
    assert status == 0, error
    return [json.loads(line)["text"] for line in out.splitlines()]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model that does not normalise, and so hears how loud a clip is."""
    oracle, out = Oracle(tmp_path_factory.mktemp("model"), "local"), tmp_path_factory.mktemp("out")
    assert main(["export", str(oracle.folder), str(out), "--to", "sherpa-onnx"]) == 0
    return oracle, out


def test_loud_quiet_and_short_clips_have_our_text(w2v, exported, tmp_path):
    oracle, out = exported
    clips = [noise(2), 1e-3 * noise(2), noise(2) + 0.1, noise(0.025, 1), noise(20, 2)]
    expected = list(map(oracle.text, clips))
    assert len(set(expected)) == len(clips)
    assert texts(out, clips) == expected == transcribed(w2v, out, clips, tmp_path)


def test_a_clip_without_a_frame_has_no_text_and_no_error(exported, capfd):
    assert texts(exported[1], [noise(n / 16000) for n in (0, 1, 399)]) == ["", "", ""]
    assert capfd.readouterr().err == ""


def test_the_readmes_program_prints_the_text(exported, run_readme, tmp_path):
    oracle, out = exported[0], shutil.copytree(exported[1], tmp_path / "out")
    expected = oracle.text(write_audio(out / "speech.wav"))
    assert run_readme(out)[0] == expected


@slow
@pytest.mark.parametrize("kind", [*models.KINDS, "xls_r", "group"])
def test_each_family(w2v, tmp_path, run_readme, kind):
    swell = np.sin(np.arange(48000, dtype="f4") / 900) ** 4
    clips = [noise(3) * swell, 1e-3 * noise(3) * swell, noise(0.31, 1) + 0.1, noise(0.009, 2)]
    base, model, out = tmp_path / "base", tmp_path / "model.pt", tmp_path / "out"
    ours = load_model(Oracle(base).folder if kind == "group" else models.write(base, kind))
    with torch.no_grad():  # or one symbol may win every frame
        ours.w2v_encoder.proj.bias -= ours(torch.tensor(clips[0])[None])[0][0].mean(0)
    ours.save(model)
    assert w2v("export", model, out, "--to", "sherpa-onnx")[0] == 0
    expected = transcribed(w2v, model, clips, tmp_path)
    assert len(expected[0]) > 9
    assert texts(out, clips) == expected == transcribed(w2v, out, clips, tmp_path)

    # With unit variance, the loader that has time stamps hears what we hear.
    clip = (clips[0] - clips[0].mean()) / clips[0].std()
    soundfile.write(out / "speech.wav", clip, 16000, "FLOAT")
    text, *stamps = run_readme(out)
    assert [text] == transcribed(w2v, model, [clip], tmp_path)
    best = ours(torch.tensor(clip)[None])[0][0].argmax(-1).tolist()
    silent = {ours.vocabulary.blank, ours.vocabulary.ids.get("</s>")}
    starts = [n for n, x in enumerate(best) if x not in silent and [x] != best[n - 1 : n]]
    spelt = re.sub("<s>|<pad>", "", "".join(x.partition(" ")[2] for x in stamps))
    assert spelt.split() == text.split()
    frame = load_checkpoint(model).architecture.hop / 16000
    assert [float(x.split()[0]) for x in stamps] == pytest.approx([n * frame for n in starts])


def write_echo(folder, vocabulary):
    """Writes a folder whose network takes its audio for the logits."""
    graph = f"""<ir_version: 8, opset_import: ["": 17]>
    echo (float[1, samples] audio) => (float[1, frames, {len(vocabulary)}] logits)
    <int64[3] shape = {{1, -1, {len(vocabulary)}}}> {{ logits = Reshape(audio, shape) }}"""
    onnx.save(onnx.parser.parse_model(graph), folder / "model.onnx")
    to_sherpa.write(vocabulary, folder)


ALPHABETS = {
    "letters": Vocabulary((*FAIRSEQ_SPECIALS, "|", *"AB7'")),
    "a letter as output 2": Vocabulary(("a", "|", "b", "<unk>", "<pad>"), 4),
    "two outputs": Vocabulary(("<pad>", "a")),
    "like byte-level BPE": Vocabulary(("<pad>", "|", *"aƙư")),
    "other scripts": Vocabulary(("<s>", " ", "\u3000", *"日本жक\u093f\u200c𞤀")),
    "its own names": Vocabulary(("<pad>", "SIL", "<blk>", "<eps>", "<blank>", "a"), 0, "none"),
    "phones": Vocabulary((*FAIRSEQ_SPECIALS, "DH", "t͡ʃ", "<SIL>", "|"), 0, "silence"),
    "pieces": Vocabulary(
        ("<unk>", "▁", "▁the", "a▁b", "|", "<|nospeech|>", "<pad>"), 6, "sentencepiece"
    ),
    "continued": Vocabulary((*FAIRSEQ_SPECIALS, "the", "c@@", "at"), 0, "subword_nmt"),
    "ended": Vocabulary((*FAIRSEQ_SPECIALS, "the_EOW", "c", "at_EOW"), 0, "_EOW"),
}


@pytest.mark.parametrize("name", ALPHABETS)
def test_any_path_is_spelt_as_we_spell_it(tmp_path, name):
    vocabulary, draw = ALPHABETS[name], np.random.default_rng(0)
    write_echo(tmp_path, vocabulary)
    paths = [draw.integers(len(vocabulary), size=size) for size in [*range(1, 6)] * 20 + [3000]]
    expected = [vocabulary.text(x[np.diff(x, prepend=-1) != 0].tolist()) for x in paths]
    assert texts(tmp_path, [np.eye(len(vocabulary))[x].ravel() for x in paths]) == expected
    assert to_sherpa.has_time_stamps(vocabulary) == (name not in ("pieces", "continued", "ended"))


def test_byte_pieces_become_letters(tmp_path):
    vocabulary = Vocabulary(("<pad>", "▁a", *BYTES), 0, "sentencepiece")
    write_echo(tmp_path, vocabulary)
    path = [1, *(2 + byte for byte in "ř\n日!".encode()), 1]
    assert texts(tmp_path, [np.eye(len(vocabulary))[path].ravel()]) == ["ař 日! a"]


def test_what_it_would_misread_is_refused(w2v, exported, tmp_path, monkeypatch):
    model, path = load_model(exported[0].folder), tmp_path / "model.pt"
    for last, rule, reason in (("▁", "letter", "a letter"), ("<0xC5>", "sentencepiece", "all 256")):
        model.vocabulary = Vocabulary((*model.vocabulary.symbols[:-1], last), 0, rule)
        model.save(path)
        status, _, error = w2v("export", path, tmp_path / "out", "--to", "sherpa-onnx")
        assert status == 1 and reason in error and not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="takes 8000 Hz"):
        to_sherpa.refuse_unfit(
            replace(load_checkpoint(path), sample_rate=8000), model.vocabulary, ""
        )
    monkeypatch.setitem(sys.modules, "sherpa_onnx", None)
    assert (
        "install sherpa-onnx" in w2v("export", "lost", tmp_path / "out", "--to", "sherpa-onnx")[2]
    )


@slow
def test_another_text_in_sherpa_is_caught(w2v, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(to_sherpa, "_ROOM", 1)
    status, _, error = w2v("export", exported[0].folder, tmp_path, "--to", "sherpa-onnx")
    assert status == 1 and "another text" in error and not list(tmp_path.iterdir())


@slow
def test_int8_with_its_weights_apart(w2v, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(to_onnx, "_LARGEST_FILE", 1000)
    out, clips = tmp_path / "out", [noise(1)]
    assert w2v("export", exported[0].folder, out, "--to", "sherpa-onnx", "--int8")[0] == 0
    assert (out / "model.onnx.data").exists() and "assets" in (out / "README.md").read_text()
    assert texts(out, clips) == transcribed(w2v, out, clips, tmp_path) != [""]
