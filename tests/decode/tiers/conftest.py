from pathlib import Path

import pytest

from tests.decode.tiers.support import ToneRecognizer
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
def prepared(w2v):
    """Returns the texts that `prepare` takes from a folder, and its report."""

    def prepare(folder="in", *options):
        status, report, error = w2v(
            "prepare", folder, "data", "--overwrite", "--valid-share", 0, *options
        )
        assert status == 0, error
        return [text for _, _, text in read_rows(Path("data"), "train")], report

    return prepare
