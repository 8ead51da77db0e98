import re
import shlex

import numpy as np
import pytest
import soundfile

from tests.prepare.dialogue import APART
from tests.prepare.sources import read_rows
from w2v_plugin.cli.main import main


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def prepare(out, capsys):
    """Runs `w2v prepare SOURCE out`, which must succeed, and returns its report."""

    def run(source, *options):
        status = main(["prepare", str(source), str(out), *map(str, options)])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return run


@pytest.fixture
def refusal(out, capsys):
    """Runs `w2v prepare SOURCE out`, which must fail and write nothing, and returns why."""

    def contents():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    def run(source, *options):
        before = contents()
        assert main(["prepare", str(source), str(out), *map(str, options)]) == 1
        assert contents() == before
        return capsys.readouterr().err

    return run


@pytest.fixture
def advised(prepare, refusal):
    """Runs a command that is refused, and then again with the first `flag` that it suggests."""

    def run(source, flag, *options):
        message = refusal(source, *options)
        advice = re.search(rf"""{flag} ('[^']*'|"[^"]*"|\S)+""", message)
        assert advice, message
        prepare(source, *options, *shlex.split(advice[0]))
        return message

    return run


@pytest.fixture
def folder(tmp_path):
    """An empty folder for a source."""
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def assert_cut(out):
    """Checks that the training clips are these sounds, by their texts."""

    def check(expected=APART):
        cut = {text: soundfile.read(p, dtype="int16")[0] for p, _, text in read_rows(out, "train")}
        assert cut.keys() == expected.keys()
        for text, sound in expected.items():
            np.testing.assert_array_equal(cut[text], sound)

    return check
