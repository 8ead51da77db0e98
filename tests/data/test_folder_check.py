"""`w2v check`, and the loading benchmark, as commands."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.data.folders import LINES, assert_mentions
from w2v_plugin.cli.main import main


@pytest.fixture
def check(folder, capsys):
    def run(*options):
        status = main(["check", str(folder.path), *options])
        return status, "".join(capsys.readouterr())

    return run


def test_a_clean_folder_gives_its_statistics(check):
    status, output = check()
    assert status == 0
    assert_mentions(
        " ".join(output.split()),
        "train: 3 clips, 0.00 hours",
        "16000 Hz mono (3)",
        "shortest 0.75 s, median 1.00 s, longest 1.25 s",
        "0-1 s 1 #",
        "1-2 s 2 #",
        "9 symbols in 22 labels L:5 |:5",
        "0 errors, 0 warnings",
    )


def test_every_problem_comes_in_one_pass(folder, check):
    folder.edit("dict.ltr.txt", lambda text: text + "A 1\nL 1\n")
    (folder.audio / "a.wav").unlink()
    soundfile.write(folder.audio / "c.wav", np.full(500, 0.1), 16000)
    folder.edit("train.ltr", lambda text: text.replace("F", "?"))
    folder.write("valid.tsv", ["audio", "b.wav\t12000", "b.wav\twords", "train.ltr\t5"])
    folder.write("valid.ltr", LINES[:2])
    folder.write("test.tsv", [])
    status, output = check()
    assert status == 1
    assert_mentions(
        output,
        "dict.ltr.txt:10",
        "dict.ltr.txt:11",
        "test.tsv: lists no clips",
        "test.ltr: no such label file",
        "train.tsv:2 (a.wav): is missing",
        "valid.tsv:3: 'b.wav\\twords'",
        "valid.ltr has 2 lines",
        "valid.tsv:4 (train.ltr): is missing",
        "'?' (1 time, first on line 2)",
        "differs from the audio's header",
        "train.tsv:4 (c.wav) with 7 labels in 0.03 s",
        "valid.tsv repeats 2 clips of train.tsv: line 2 (there 3)",
        "8 errors, 5 warnings",
    )
    assert check("--split", "train")[1].count("error:") == 3


def test_check_lists_the_errors_that_training_cuts_short(folder, check):
    folder.manifest(["a.wav", *(f"{number}.wav" for number in range(300))], [1] * 301)
    folder.write("train.ltr", ["A |"] * 301)
    assert folder.refusal().count("is missing") == 20
    lines = [line for line in check()[1].splitlines() if "is missing" in line]
    assert [line.split()[1] for line in lines] == [f"train.tsv:{n}" for n in range(3, 303)]


def test_decode_finds_what_headers_hide(folder, check):
    soundfile.write(folder.audio / "a.wav", np.full(16000, np.nan), 16000, "FLOAT")
    soundfile.write(folder.audio / "b.wav", np.zeros(12000), 16000)
    assert check()[0] == 0
    status, output = check("--decode")
    assert status == 1
    assert_mentions(output, "error: train.tsv:2 (a.wav): holds NaN", "(b.wav): is silent")


def test_the_kind_of_labels_is_found_or_asked_for(folder, check):
    (folder.path / "dict.ltr.txt").unlink()
    assert_mentions(check()[1], "no such dictionary", "train: 3 clips")
    folder.write("dict.phn.txt", ["HH", "AY1"])
    folder.write("train.phn", ["HH AY1"] * 3)
    assert_mentions(check()[1], "AY1:3", "0 errors")
    folder.write("dict.wp.txt", ["▁hi"])
    assert check()[0] == 1
    assert check("--labels", "phn")[0] == 0
    assert "Splits found: train" in check("--labels", "phn", "--split", "dev")[1]


def test_the_real_command_needs_no_torch(folder):
    (folder.audio / "b.wav").unlink()
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from w2v_plugin.cli.main import main; sys.exit(main())"
    )
    for data, message in [(folder.path, "is missing"), (folder.audio, "has no manifest")]:
        command = [sys.executable, "-c", script, "check", data]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 1
        assert message in result.stdout + result.stderr
        assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_both_loaders_of_the_benchmark_batch_every_row():
    script = Path(__file__).parents[2] / "benchmarks" / "loading.py"
    command = [sys.executable, script, "--rows", "3000", "--repeats", "1"]
    assert "| 3,000 |" in subprocess.check_output(command, text=True)
