"""The warning that texts do not belong to their clips."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support import write_corpus
from w2v_plugin.cli.main import main
from w2v_plugin.corpus.pace import check_pace
from w2v_plugin.corpus.report import Report


def warnings(seconds, letters):
    name, report = SimpleNamespace(name="train"), Report()
    manifest = SimpleNamespace(path=name, where=str, line=int)
    labels = SimpleNamespace(path=name, counts=np.maximum(1, letters).astype(int))
    check_pace(manifest, (16000 * seconds).astype(int), labels, report)
    return report.warnings


def speech(draw, count, spread=0.5, pace=0.15, silence=0.5):
    seconds = draw.lognormal(1.3, spread, count)
    letters = 14 * seconds * draw.lognormal(0, pace, count)
    return seconds + draw.uniform(0, silence, count), letters


SOUND = {
    "read": {},
    "spontaneous": {"spread": 0.8, "pace": 0.45},
    "long silences": {"silence": 4},
    "clips of one length": {"spread": 0.02, "pace": 0.5, "silence": 0},
    "nearly one length": {"spread": 0.1, "pace": 0.2},
}


@pytest.mark.parametrize("kind", SOUND)
def test_sound_corpora_are_left_in_peace(kind):
    draw = np.random.default_rng(0)
    for count in (*[1, 5, 12, 25, 60, 300] * 30, 120_000):
        seconds, letters = speech(draw, count, **SOUND[kind])
        assert not warnings(seconds, letters)
        assert not warnings(np.sort(seconds), letters[np.argsort(seconds)])
    assert not warnings(draw.uniform(0.5, 5, 500), np.full(500, 4))  # one word, said many times


@pytest.mark.parametrize("shift", [1, -1, 2, -3])
@pytest.mark.parametrize(
    "count,first,last", [(40, 0, 40), (2000, 700, 760), (70_000, 60_000, 70_000)]
)
def test_a_shifted_stretch_is_found(count, first, last, shift):
    seconds, letters = speech(np.random.default_rng(0), count)
    letters[first:last] = np.roll(letters, shift)[first:last]
    (warning,) = warnings(seconds, letters)
    assert f"{abs(shift)} line" in warning and ("later" in warning) == (shift > 0)
    assert abs(int(warning.partition("about ")[2].split()[0]) - first) <= 5


def test_texts_in_another_order_are_found():
    seconds, letters = speech(np.random.default_rng(0), 60)
    assert "same order" in warnings(seconds, letters[::-1])[0]


def test_the_command_warns(tmp_path, capsys):
    data = write_corpus(tmp_path, train=40)
    assert main(["check", str(data)]) == 0 and "0 warnings" in capsys.readouterr().out
    lines = (data / "train.ltr").read_text().splitlines(keepends=True)
    (data / "train.ltr").write_text("".join(lines[1:] + lines[:1]))
    assert main(["check", str(data)]) == 0 and "1 line earlier" in capsys.readouterr().out
