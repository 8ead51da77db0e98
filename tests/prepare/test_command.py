import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.prepare import sources
from tests.prepare.sources import CORPUS, expected, read_clips, write_audio, write_text
from w2v_plugin.cli.main import main


def test_the_installed_command_with_relative_paths_and_an_ascii_terminal(tmp_path):
    sources.spreadsheet(tmp_path / "in")
    result = subprocess.run(
        [Path(sys.executable).with_name("w2v"), "prepare", "in/list.csv", "data"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "Reading headers: 100%" in result.stderr
    assert "\\xe9" in result.stdout
    assert read_clips(tmp_path / "data", "train", "valid") == expected()


def test_a_rerun_does_not_read_its_own_output(tmp_path, out, prepare):
    sources.pairs(tmp_path)
    first = prepare(tmp_path, "--convert")
    again = prepare(tmp_path, "--convert", "--overwrite")
    assert again.partition("Kept 12 clips")[0] == first.partition("Held out")[0]
    assert read_clips(out, "train", "valid") == expected()


def test_clips_that_are_left_out_are_counted_and_listed(tmp_path, out, prepare):
    sources.write_clips(tmp_path)
    rows = [f"{u.name}.wav,{u.clean}" for u in CORPUS[1:]]
    table = write_text(
        tmp_path / "t.csv", ["path,text", f"{CORPUS[0].name}.wav,...", *rows, rows[0]]
    )
    report = prepare(table, "--max-seconds", 1.105)
    assert f"Left out 1 (no transcript):\n  {table}:2\n" in report
    assert f"Left out 1 (longer than 1.105 s):\n  {table}:13\n" in report
    assert f"Left out 1 (listed twice):\n  {table}:14\n" in report
    assert read_clips(out, "train", "valid") == expected(CORPUS[1:-1])


def test_audio_that_breaks_while_converting(tmp_path, out, prepare, refusal):
    source = sources.pairs(tmp_path / "in")
    soundfile.write(source / "nan.wav", np.full(8000, np.nan), 16000, subtype="FLOAT")
    write_text(source / "nan.txt", ["lost"])
    assert "NaN" in refusal(source, "--convert")
    assert "Left out 1 (broken)" in prepare(source, "--convert", "--skip-bad")
    assert read_clips(out, "train", "valid") == expected()


def test_a_name_that_would_break_the_manifest(tmp_path, refusal):
    source = sources.pairs(tmp_path / "in")
    write_audio(source / "a\tb.wav")
    write_text(source / "a\tb.txt", ["tab"])
    assert "Rename the file" in refusal(source)


def test_when_no_audio_is_found_the_way_out_is_the_root(tmp_path, refusal):
    table = write_text(tmp_path / "t.csv", ["path,text", "a.wav,one", "b.wav,two"])
    assert "--audio-root" in refusal(table, "--skip-bad")


@pytest.mark.parametrize(
    "option",
    [
        "--valid-share=10",
        "--max-seconds=nan",
        "--replace=x",
        "--keep=|",
        "--where=age",
        "--where=age>old",
        "--drop-matching=(",
    ],
)
def test_bad_option_values(option, capsys):
    with pytest.raises(SystemExit):
        main(["prepare", "in", "out", option])
    assert f"argument {option.partition('=')[0]}:" in capsys.readouterr().err
