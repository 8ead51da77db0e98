from pathlib import Path

import pytest

from tests.decode.tiers.support import SPEECH, ToneRecognizer, speak
from tests.prepare.sources import read_rows
from w2v_plugin.decode.recognizer import Recognizer


@pytest.fixture
def run(w2v, monkeypatch, tmp_path):
    """Runs `transcribe` or `align` with that model in `tmp_path`, and returns standard error."""
    monkeypatch.setattr(Recognizer, "load", lambda *_, **__: ToneRecognizer())
    monkeypatch.chdir(tmp_path)

    def command(name, *words, status=0):
        result = w2v(name, "model", "--device", "cpu", *words)
        assert result[0] == status, result[2]
        return result[2]

    return command


@pytest.fixture
def talk(run, suffix):
    """Returns the name for the annotation file of a recording."""
    speak(Path("in/talk.wav"), SPEECH)
    return Path(f"in/talk.{suffix}")


@pytest.fixture
def draft(run, talk, suffix):
    run("transcribe", "in", "--format", suffix, "--output-dir", "in")
    return talk


@pytest.fixture
def fill(run):
    """Runs a command on a file, and returns the copy."""

    def copy(path, *options, command="transcribe", folder="out"):
        run(command, path, "--output-dir", folder, *options)
        return Path(folder, path.name)

    return copy


@pytest.fixture
def prepared(w2v):
    """Returns the texts that `prepare` takes from a folder, and its report."""

    def prepare(folder="in", *options):
        status, report, error = w2v(
            "prepare", folder, "data", "--overwrite", "--valid-share", 0, *options
        )
        assert status == 0, error
        return [text for _, _, text in read_rows(Path("data"), "train")], report

    return prepare
