import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.decode.models import noise, write_audio
from w2v_plugin.decode.recognizer import Recognizer


def test_the_installed_command_finishes_the_good_files_and_fails(oracle, tmp_path):
    good = [write_audio(tmp_path / name, seed=i) for i, name in enumerate(["è a.wav", "z.FLAC"])]
    (tmp_path / "broken.wav").write_text("not audio")
    (tmp_path / "nothing").mkdir()
    words = ["transcribe", oracle.folder, "missing.wav", "nothing", tmp_path]
    result = subprocess.run(
        [Path(sys.executable).with_name("w2v"), *words], cwd=tmp_path, capture_output=True
    )
    assert result.returncode == 1
    assert result.stdout.decode() == "".join(f"{p}\t{oracle.text(p)}\n" for p in sorted(good))
    errors = result.stderr.decode()
    assert all(part in errors for part in ("broken.wav", "missing.wav", "nothing holds no file"))
    assert "Transcribed 2 of 4 files" in errors and "Traceback" not in errors


def test_folders_are_searched_in_order_through_links(w2v, oracle, tmp_path):
    folder = tmp_path / "in"
    for name in ("b.wav", "a/x.ogg", "._b.wav", ".trash/c.wav", "../elsewhere/d.wav"):
        write_audio(folder / name)
    (folder / "notes.txt").write_text("not a recording")
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "a/loop").symlink_to(folder)
    status, out, _ = w2v("transcribe", oracle.folder, folder)
    assert status == 0
    found = [line.split("\t")[0] for line in out.splitlines()]
    assert found == [str(folder / name) for name in ("a/x.ogg", "b.wav", "linked/d.wav")]


@pytest.mark.filterwarnings("ignore:overflow")
def test_audio_that_overflows_the_network_is_named(w2v, oracle, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(16000, 3e38), 16000, "FLOAT")
    good = write_audio(tmp_path / "b.wav")
    status, out, errors = w2v("transcribe", oracle.folder, tmp_path)
    assert (status, out) == (1, f"{good}\t{oracle.text(good)}\n")
    assert "a.wav: the model's output is not a number" in errors


def test_json_lines_hold_the_words_and_their_times(w2v, oracle, tmp_path):
    path = write_audio(tmp_path / "a.wav", 2.5)
    record = json.loads(w2v("transcribe", oracle.folder, path, "--format", "jsonl")[1])
    assert (record["audio"], record["duration"]) == (str(path), 2.5)
    assert record["text"] == oracle.text(path)
    assert [(w["word"], w["start"], w["end"]) for w in record["words"]] == oracle.words(path)


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_subtitles_mirror_the_folder(w2v, oracle, tmp_path, kind):
    paths = [write_audio(tmp_path / f"in/{name}/take.1.wav", 3, i) for i, name in enumerate("ab")]
    options = ["--format", kind, "--output-dir", tmp_path / "out"]
    assert w2v("transcribe", oracle.folder, tmp_path / "in", *options)[:2] == (0, "")
    for path in paths:
        written = (tmp_path / "out" / path.parent.name / f"take.1.{kind}").read_text()
        assert written == w2v("transcribe", oracle.folder, path, "--format", kind)[1]
        assert written.startswith("WEBVTT\n" if kind == "vtt" else "1\n00:00:0")
        spoken = [word for word in written.split() if set(word) <= set("ABC")]
        assert spoken == oracle.text(path).split()


def test_a_subtitle_that_cannot_be_written_stops_no_other(w2v, oracle, tmp_path):
    paths = [write_audio(tmp_path / name) for name in ("a.wav", "b.wav")]
    (tmp_path / "a.srt").mkdir()
    options = ["--format", "srt", "--output-dir", tmp_path]
    status, _, errors = w2v("transcribe", oracle.folder, *paths, *options)
    assert status == 1 and "a.srt is a folder" in errors
    assert (tmp_path / "b.srt").read_text()


def test_corrected_subtitles_are_kept_and_the_rest_is_done(w2v, oracle, tmp_path):
    talk, subtitles = write_audio(tmp_path / "talk.wav"), tmp_path / "talk.srt"
    options = tmp_path, "--format", "srt", "--output-dir", tmp_path
    w2v("transcribe", oracle.folder, *options)
    fresh = subtitles.read_text()
    subtitles.write_text("corrected")
    shutil.copy(talk, tmp_path / "new.wav")
    status, _, errors = w2v("transcribe", oracle.folder, *options)
    assert (status, subtitles.read_text()) == (0, "corrected")
    assert (tmp_path / "new.srt").read_text() == fresh
    assert "Kept 1 existing subtitle file" in errors and "Transcribed 1 of 1" in errors
    status, _, errors = w2v("transcribe", "no model is loaded", *options)
    assert status == 0 and "Kept 2 existing" in errors
    assert w2v("transcribe", oracle.folder, *options, "--overwrite")[0] == 0
    assert subtitles.read_text() == fresh
    assert {path.name for path in tmp_path.iterdir()} == {
        "talk.wav",
        "talk.srt",
        "new.wav",
        "new.srt",
    }


def test_subtitles_never_replace_their_recording(w2v, oracle, tmp_path):
    talk = write_audio(tmp_path / "talk.wav")
    before = talk.read_bytes()
    (tmp_path / "talk.srt").symlink_to(talk)
    command = "transcribe", oracle.folder, talk, "--format", "srt", "--output-dir", tmp_path
    for options in ([], ["--overwrite"]):
        assert "is read by this command" in w2v(*command, *options)[2]
        assert talk.read_bytes() == before


def test_names_that_some_file_systems_join_share_no_subtitles(w2v, oracle, tmp_path):
    paths = [write_audio(tmp_path / name) for name in ("Caf\u00e9.wav", "cafe\u0301.flac")]
    options = "--format", "srt", "--output-dir", tmp_path / "out"
    assert "would both be written" in w2v("transcribe", oracle.folder, *paths, *options)[2]


def test_language_model_options_reach_the_search(w2v, oracle, lm, tmp_path):
    path = write_audio(tmp_path / "a.wav", 3)
    (tmp_path / "lexicon").write_text("a a |\n")
    options = [("beam", 1), ("lm_weight", 9), ("word_score", -9), ("lexicon", tmp_path / "lexicon")]
    closed = {"lm": lm, "open_vocabulary": False}
    usual = Recognizer.load(oracle.folder, **closed).transcribe(path).text
    for name, value in options:
        flag = f"--{name.replace('_', '-')}"
        text = Recognizer.load(oracle.folder, **closed, **{name: value}).transcribe(path).text
        out = w2v(
            "transcribe", oracle.folder, path, "--lm", lm, "--no-open-vocabulary", flag, value
        )[1]
        assert out == f"{path}\t{text}\n" and text != usual


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format srt", "Give --output-dir"),
        ("--format vtt --output-dir out", "would both be written"),
        ("--output-dir out", "is for --format srt or vtt"),
        ("--overwrite", "is for the files of --output-dir"),
        ("--beam 5", "only to a language model"),
        ("--word-score 0", "only to a language model"),
        ("--lm missing.arpa", "missing.arpa: no such file"),
    ],
)
def test_options_that_cannot_be_met_are_refused(
    w2v, oracle, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    paths = [write_audio(tmp_path / name) for name in ("a.wav", "a.flac")]
    status, out, errors = w2v("transcribe", oracle.folder, *paths, *options.split())
    assert (status, out) == (1, "")
    assert any(part in errors for part in message.split("|"))
    assert not (tmp_path / "out").exists()


def test_hot_words_come_from_flags_or_a_file(w2v, oracle, tmp_path):
    audio, listed = write_audio(tmp_path / "a.wav", 2), tmp_path / "names.txt"
    listed.write_bytes("Cab\r\n\r\nabba \r\n".encode("utf-16"))
    command = "transcribe", oracle.folder, audio
    out = w2v(*command, "--hot-word", "cab", "--hot-word", "ABBA")[1]
    assert out.count("CAB ") + out.count("ABBA") > 1 + oracle.text(audio).count("CAB ")
    assert w2v(*command, "--hot-words", listed)[1] == out
    assert w2v(*command, "--hot-words", listed, "--hot-word-score", 0)[1] == w2v(*command)[1]
    listed.write_text("cab\nabba, baba")
    assert "names.txt:2: 'abba, baba' looks like several" in w2v(*command, "--hot-words", listed)[2]


def test_a_models_own_language_model_is_offered(w2v, oracle, lm, tmp_path, caplog):
    model, audio = shutil.copytree(oracle.folder, tmp_path / "m"), write_audio(tmp_path / "a.wav")
    (model / "language_model").mkdir()
    shutil.copy(lm, model / "language_model")
    greedy = w2v("transcribe", model, audio)[1]
    advice = caplog.messages[-1].partition("To use it: ")[2].split()
    out = w2v("transcribe", model, audio, *advice)[1]
    assert greedy != out == w2v("transcribe", model, audio, "--lm", lm, "--open-vocabulary")[1]


def test_a_long_silence_leaves_the_words_beside_it_alone(oracle):
    audio = np.append(noise(1), np.zeros(600_000, "f4"))
    result = Recognizer.load(oracle.folder).transcribe(audio, 16000)
    assert result.text == oracle.text(audio[: 75 * 320 + 80])  # with 0.5 s of the silence
    assert result.duration == 38.5 and result.text != oracle.text(audio)
