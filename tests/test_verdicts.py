"""The figures of `w2v check` come with words on whether they are good."""

import re

import numpy as np
import pytest
import soundfile


@pytest.fixture
def check(w2v, tmp_path):
    """Checks a folder with one split, which lists one recording so many times."""

    def run(split="train", clips=10, seconds=10, rate=16000):
        noise = np.random.default_rng(0).normal(0, 0.1, seconds * rate)
        soundfile.write(tmp_path / "a.wav", noise, rate)
        (tmp_path / f"{split}.tsv").write_text(".\n" + f"a.wav\t{len(noise)}\n" * clips)
        (tmp_path / f"{split}.ltr").write_text("a b a |\n" * clips)
        (tmp_path / "dict.ltr.txt").write_text("a 1\nb 1\n| 1\n")
        return w2v("check", tmp_path)[1]

    return run


@pytest.mark.parametrize(
    "split,minutes,words",
    [
        ("train", 9, "Too little to train on"),
        ("train", 10, "Little: enough for a first model"),
        ("train_field", 60, "Fair"),
        ("train", 600, "Good: plenty"),
        ("valid", 9, "Little: its scores will be noisy"),
        ("test", 10, "Good: enough for a steady score"),
    ],
)
def test_the_hours_are_judged_by_the_splits_role(check, split, minutes, words):
    assert f"({minutes}.0 minutes). {words}" in check(split, clips=6 * minutes)


def test_sound_figures_are_called_good(check):
    report = check()
    assert re.search(r"audio: .*\. Good\.\n  length: .*\. Good\.\n", report)
    assert "Good: each symbol is common enough to learn." in report


def test_poor_figures_say_what_they_cost(check):
    report = check(clips=5, seconds=31, rate=8000)
    assert "Less accurate for 5 clips under 16000 Hz." in report
    assert "Slow and heavy on memory for 5 clips over 30 s." in report
    assert "Too rare to learn well: 2 of them, seen under 10 times." in report
