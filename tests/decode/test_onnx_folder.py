"""An ONNX export as the model of `transcribe`, `evaluate` and `align`, and its language model."""

import json
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import replace

import jiwer
import numpy as np
import pytest
import torch

from tests.decode.exports import edit_graph, export
from tests.decode.models import noise, write_audio
from tests.decode.test_compare import compared
from tests.decode.test_evaluate import figures, write_split
from tests.encoders import models
from tests.support import RELEASES, ROOT, environment
from w2v_plugin import InputError, Recognizer, backends
from w2v_plugin.checkpoints import onnx_folder
from w2v_plugin.checkpoints.kept_lm import EXPORTED_FILES, find_kept_lm
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.decode import acoustic, onnx_runtime
from w2v_plugin.export.alphabets import numbered_tokens
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary

onnxruntime = pytest.importorskip("onnxruntime")


def test_the_words_and_times_are_those_of_transformers(oracle, served):
    clips = [noise(seconds, n) for n, seconds in enumerate((1, 0.01, 2.3, 0.025))]
    for model in (served, served / "model.onnx"):
        first, none, *others = Recognizer.load(model, lm=False).transcribe(clips, 16000)
        assert none.text == ""
        for found, clip in zip((first, *others), (clips[0], *clips[2:]), strict=True):
            assert [(x.text, x.start, x.end) for x in found.words] == oracle.words(clip)


def test_long_audio_with_a_silence_is_cut_as_for_the_checkpoint(kept_checkpoint, served):
    audio = np.concatenate([noise(45), np.zeros(8 * 16000, "f4"), noise(12, 1)])
    ours, theirs = (Recognizer.load(x, bf16=False, lm=False) for x in (served, kept_checkpoint))
    found = ours.log_probs(audio, 16000)
    np.testing.assert_allclose(found, theirs.log_probs(audio, 16000), atol=2e-3)
    assert not found[47 * 50 : 51 * 50].argmax(1).any()


def assert_alike(ours, theirs):
    """Two outputs may differ only by the rounding of their decimal numbers."""
    number = re.compile(r"\d+\.\d+")
    found, expected = ([*map(float, number.findall(x))] for x in (ours, theirs))
    assert found and found == pytest.approx(expected, abs=0.011)
    assert number.sub("", ours) == number.sub("", theirs)


@pytest.mark.parametrize(
    "options",
    ["--no-lm", "", "--no-open-vocabulary", "--no-lm --hot-word cab", "--no-lm --alphabet abd-z"],
)
def test_each_search_gives_the_checkpoints_words_and_confidences(
    w2v, kept_checkpoint, served, tmp_path, options
):
    audio = write_audio(tmp_path / "a.wav", 2)
    ours, theirs = (
        w2v("transcribe", x, audio, "--format", "jsonl", *options.split())[1]
        for x in (served, kept_checkpoint)
    )
    assert "confidence" in ours
    assert_alike(ours, theirs)


def test_align_gives_the_checkpoints_times(w2v, oracle, kept_checkpoint, served, tmp_path):
    text = oracle.text(audio := write_audio(tmp_path / "a.wav", 3))
    ours, theirs = (
        w2v("align", x, audio, text, "--format", "ctm") for x in (served, kept_checkpoint)
    )
    assert ours[0] == 0 and len(ours[1].splitlines()) == len(text.split())
    assert_alike(ours[1], theirs[1])


def test_evaluate_scores_int8_and_compares_it(w2v, oracle, kept_checkpoint, tmp_path):
    small = export(kept_checkpoint, tmp_path / "int8", "--int8")
    clips = [write_audio(tmp_path / f"{n}.wav", 2, n) for n in range(4)]
    data = write_split(clips, references := [oracle.text(clip) for clip in clips])
    heard = [x.text for x in Recognizer.load(small, lm=False).transcribe(clips)]
    assert 0 < (rate := 100 * jiwer.cer(references, heard)) < 50
    out = w2v("evaluate", kept_checkpoint, data, "--compare", small, "--no-lm")[1]
    assert compared(out, "CER")[:2] == pytest.approx([0, rate], abs=0.01)
    command = "evaluate", small / "model.onnx", data, "--beam", 4
    out = w2v(*command, "--tune", "valid")[1]
    assert "Tuned on valid" in out and figures(out, "WER") <= figures(w2v(*command)[1], "WER")
    for name in ("model.onnx", "w2v.json", "tuned_lm.arpa"):
        assert "is never replaced" in w2v(*command, "--hypotheses", small / name, "--overwrite")[2]


@pytest.mark.parametrize(
    ("kind", "to"),
    [
        ("w2v_bert_adapter", "onnx"),
        pytest.param("parakeet", "onnx", marks=pytest.mark.slow),
        pytest.param("granite", "onnx", marks=pytest.mark.slow),
        pytest.param("omnilingual", "onnx", marks=pytest.mark.slow),
        pytest.param("w2v_bert", "sherpa-onnx", marks=pytest.mark.slow),
        pytest.param("parakeet", "sherpa-onnx", marks=pytest.mark.slow),
    ],
)
def test_other_families_give_transformers_text(tmp_path, kind, to):
    if to == "sherpa-onnx":
        pytest.importorskip("sherpa_onnx")
    theirs = models.Theirs(source := models.write(tmp_path / kind, kind))
    recognizer = Recognizer.load(export(source, tmp_path / "served", to=to))
    original, clips = Recognizer.load(source, bf16=False), [noise(1.51), noise(0.7, 1)]
    assert recognizer.vocabulary.post_process == original.vocabulary.post_process
    for clip in clips:
        found, expected = (x.transcribe(clip, 16000) for x in (recognizer, original))
        assert [x.start for x in found.words] == [x.start for x in expected.words]
        assert found.text == expected.text != ""
        if to == "onnx":
            logs = theirs.logits(clip).log_softmax(-1).detach()
            np.testing.assert_allclose(recognizer.log_probs(clip, 16000), logs, atol=2e-3)
    if kind == "w2v_bert_adapter":  # in format 1, the adapter is found by measuring
        edit_graph(tmp_path / "served", format=1)
        (tmp_path / "served/w2v.json").unlink()
        assert Recognizer.load(tmp_path / "served").transcribe(clip, 16000) == found


# Threads


def watch_runs(monkeypatch, threads):
    """Returns a list that gets each run's samples, its session's threads and its own thread."""
    runs, usual = [], onnxruntime.InferenceSession.run

    def run(session, names, feed, options):
        own = session.get_session_options().intra_op_num_threads
        runs.append((feed["audio"].size, own, threading.current_thread()))
        return usual(session, names, feed, options)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    return runs


@pytest.mark.parametrize("threads", [1, 3])
def test_short_clips_share_torchs_threads_and_others_get_them_all(
    oracle, served, monkeypatch, threads
):
    runs = watch_runs(monkeypatch, threads)
    recognizer = Recognizer.load(served, lm=False)
    runs.clear()
    clips = [noise(1 + n % 4 / 10, n) for n in range(12)]
    found = recognizer.transcribe([*clips, noise(21)], 16000)
    assert [x.text for x in found[:-1]] == [oracle.text(clip) for clip in clips]
    assert runs[0][:2] == (21 * 16000, threads) and {x[1] for x in runs[1:]} == {1}
    assert len({x[2] for x in runs[1:]}) <= threads
    recognizer.transcribe(clips[0], 16000)
    assert runs[-1][1] == threads


def test_a_loaded_model_outlives_its_files(oracle, served_copy, monkeypatch):
    watch_runs(monkeypatch, 2)
    recognizer, clips = Recognizer.load(served_copy, lm=False), [noise(1, n) for n in range(4)]
    shutil.rmtree(served_copy)
    assert [x.text for x in recognizer.transcribe(clips, 16000)] == [*map(oracle.text, clips)]


def test_an_interruption_ends_the_clips_under_way(served, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    recognizer, made, usual = Recognizer.load(served, lm=False), [], onnx_runtime._run_options
    monkeypatch.setattr(onnx_runtime, "_run_options", lambda: made.append(usual()) or made[-1])
    runs = watch_runs(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        list(recognizer.stream([noise(1)] * 30, 16000, interrupt))
    assert made[0].terminate and len(runs) < 5


_BARE = """
import os, sys
sys.modules.update(dict.fromkeys(["transformers", "onnx", "onnx_ir", "fairseq"]))
def watch(event, details):
    if event == "import" and details[0] == "onnxruntime":
        print("telemetry off:", os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        if os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
            os._exit(1)
del os.environ["ORT_DISABLE_TELEMETRY"]
sys.addaudithook(watch)
from w2v_plugin.cli.main import main
sys.exit(main(sys.argv[1:]))
"""


def test_it_runs_without_the_exporters_libraries_or_telemetry(oracle, served, tmp_path):
    audio = write_audio(tmp_path / "a.wav")
    command = [sys.executable, "-c", _BARE, "transcribe", served, audio, "--no-lm"]
    out = subprocess.check_output(command, env=environment(), cwd=ROOT, text=True)
    assert out == f"telemetry off: 1\n{audio}\t{oracle.text(audio)}\n"


def test_auto_leaves_a_tpu_alone(w2v, oracle, served, tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "has_tpu", lambda: True)
    monkeypatch.setattr(acoustic, "_SPARE_FRAMES", 1)
    monkeypatch.delattr(acoustic, "open_backends")
    audio = write_audio(tmp_path / "a.wav")
    assert w2v("transcribe", served, audio, "--no-lm")[1] == f"{audio}\t{oracle.text(audio)}\n"


# Format 1


def test_a_folder_of_release_0_2_gives_its_checkpoints_words(tmp_path):
    """That release exported it from the checkpoint beside it."""
    names = "onnx", "checkpoint_last.pt"
    ours, theirs = (Recognizer.load(RELEASES / "0.2" / x, bf16=False) for x in names)
    for clip in (noise(2), noise(0.025)):
        found, expected = (x.transcribe(clip, 16000).words for x in (ours, theirs))
        assert [(x.text, x.start, x.end) for x in found] == [
            (x.text, x.start, x.end) for x in expected
        ]
    assert len(ours.transcribe(noise(2), 16000).words) > 3
    (shutil.copytree(RELEASES / "0.2/onnx", tmp_path / "copy") / "vocab.json").unlink()
    with pytest.raises(InputError, match=r"vocab\.json, which is missing"):
        Recognizer.load(tmp_path / "copy")


@pytest.mark.parametrize(
    ("symbols", "post_process", "inferred"),
    [
        ("| a b", "letter", "letter"),
        ("你 好", "letter", "letter"),
        ("▁ ▁the ing s", "sentencepiece", "sentencepiece"),
        ("_ _the ing s", "wordpiece", "sentencepiece"),
        ("a th@@ ing s@@", "subword_nmt", "_EOW"),
        ("_EOW a_EOW th", "_EOW", "_EOW"),
        ("sh ih |", "none", "none"),
        ("sh ih <SIL>", "silence", "silence"),
    ],
)
def test_the_tokens_of_format_1_spell_as_their_symbols_did(symbols, post_process, inferred):
    vocabulary = Vocabulary((*FAIRSEQ_SPECIALS, *symbols.split()), 0, post_process)
    found = onnx_folder._infer_vocabulary([*numbered_tokens(vocabulary)], 0)
    labels = np.random.default_rng(0).integers(len(vocabulary), size=200).tolist()
    assert found.text(labels) == vocabulary.text(labels) and found.post_process == inferred


def test_the_description_keeps_the_vocabulary_and_no_record_of_training(kept_checkpoint, tmp_path):
    model = replace(load_checkpoint(kept_checkpoint), revision="abc", base="secret")
    onnx_folder.describe(tmp_path, model, model.vocabulary)
    text = (tmp_path / "w2v.json").read_text()
    assert json.loads(text)["model"]["vocabulary"]["symbols"] == [*model.vocabulary.symbols]
    assert "secret" not in text and str(kept_checkpoint.parent) not in text


# The language model


def test_an_export_uses_the_tuned_language_model_and_passes_it_on(
    kept_checkpoint, served, tmp_path
):
    first = export(kept_checkpoint, tmp_path / "first", to="transformers")
    second = export(first, tmp_path / "second", to="transformers")
    for model in (served, served / "model.onnx", first, second):
        search = Recognizer.load(model).decoder
        assert (search.weight, search.word_score) == (3.0, 0.5) and search.knows("BCB")
        assert Recognizer.load(model, lm=False).decoder is None
    assert all((second / name).is_file() for name in EXPORTED_FILES)


def test_another_language_of_an_mms_folder_gets_no_language_model(served, tmp_path):
    folder = models.write(tmp_path / "mms", "mms")
    for name in EXPORTED_FILES:
        shutil.copy(served / name, folder)
    assert find_kept_lm(folder) and find_kept_lm(folder, "eng")
    assert Recognizer.load(folder, language="tur").decoder is None
