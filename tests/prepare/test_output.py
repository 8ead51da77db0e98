"""What `w2v prepare` may replace, and what it leaves when it is stopped."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.prepare import sources
from tests.prepare.sources import CORPUS, expected, read_clips, read_rows, write_csv, write_text


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
@pytest.mark.parametrize("corpus", [sources.common_voice, sources.pairs])
def test_a_corpus_is_never_the_output(corpus, options, tmp_path, out, refusal):
    corpus(out)
    assert "The last path is the folder to write" in refusal(
        sources.pairs(tmp_path / "a"), *options
    )


def test_common_voices_other_tables_survive_when_one_is_the_source(out, refusal):
    table = sources.common_voice(out) / "validated.tsv"
    assert f"{out} holds {table}, which this command reads" in refusal(table, "--overwrite")


def test_a_report_saved_in_a_corpus_does_not_make_it_an_earlier_result(tmp_path, out, w2v, refusal):
    report = w2v("prepare", sources.common_voice(out), tmp_path / "data")[1]
    (out / "prepare.log").write_text(report)
    assert "did not write" in refusal(sources.pairs(tmp_path / "a"), "--overwrite")


def test_a_folder_made_by_hand_is_not_overwritten(tmp_path, out, refusal):
    for name in ("train.tsv", "train.ltr", "dict.ltr.txt"):
        write_text(out / name, ["mine"])
    assert "did not write" in refusal(sources.pairs(tmp_path / "a"), "--overwrite")


def test_the_source_is_not_the_output_through_a_link(tmp_path, out, refusal):
    out.symlink_to(source := sources.pairs(tmp_path / "in"))
    assert f"{out} is {source}, which this command reads" in refusal(source, "--overwrite")


@pytest.mark.parametrize("way", ["folder", "table", "link"])
def test_an_earlier_result_is_kept_while_it_is_a_source(way, tmp_path, out, prepare, refusal):
    prepare(sources.pairs(tmp_path / "in"), "--convert")
    rows = [(path, text) for path, _, text in read_rows(out, "train")]
    if way == "link":
        for path, _ in rows:
            (tmp_path / path.name).symlink_to(path)
        rows = [(path.name, text) for path, text in rows]
    table = write_csv(tmp_path / "t.csv", [("path", "text"), *rows])
    assert "which this command reads" in refusal(out if way == "folder" else table, "--overwrite")


def test_overwriting_removes_the_earlier_result_and_nothing_else(tmp_path, out, prepare, refusal):
    write_text(out / ".DS_Store", ["x"])
    prepare(sources.nemo(tmp_path / "a"), "--convert")
    subset = (out / "test.tsv").read_text().splitlines()[:2]
    for name, lines in {"few.tsv": subset, "few.ltr": ["a |"], "audio16k/mine.flac": ["x"]}.items():
        write_text(out / name, lines)
    own = ["few.tsv", "few.ltr", "audio16k/mine.flac", ".DS_Store"]
    own.append(str(Path(subset[0], subset[1].split("\t")[0]).relative_to(out)))
    before, source = contents(out), sources.pairs(tmp_path / "b")
    assert "add --overwrite" in refusal(source)
    assert "may not fit the new splits: few.ltr, few.tsv" in prepare(source, "--overwrite")
    after = contents(out)
    new = [f"{split}.{kind}" for split in ("train", "valid") for kind in ("tsv", "ltr", "wrd")]
    assert sorted(after) == sorted([*own, *new, "clips.jsonl", "dict.ltr.txt", "prepare.log"])
    assert [after[name] for name in own] == [before[name] for name in own]
    assert read_clips(out, "train", "valid") == expected()


def test_a_split_that_the_user_added_is_not_replaced(tmp_path, out, prepare, refusal):
    prepare(sources.pairs(tmp_path / "a"))
    write_text(out / "test.tsv", ["mine"])
    assert "holds test.tsv" in refusal(sources.nemo(tmp_path / "b"), "--overwrite")


def test_a_folder_from_another_outlives_it(tmp_path, out, w2v, prepare):
    first = tmp_path / "first"
    assert w2v("prepare", sources.pairs(tmp_path / "in"), first, "--convert")[0] == 0
    prepare(first, "--max-seconds", 1.105)
    shutil.rmtree(first)
    assert read_clips(out, "train", "valid") == expected(CORPUS[:-1])
    assert len(os.listdir(out / "audio16k")) == len(CORPUS) - 1


@pytest.mark.parametrize("moment", range(0, 19, 2))
def test_a_stop_while_files_move_never_mixes_two_results(moment, tmp_path, out, w2v, monkeypatch):
    assert w2v("prepare", sources.pairs(tmp_path / "a"), out)[0] == 0
    old, steps = contents(out), iter(range(100))
    command = ["prepare", sources.pairs(tmp_path / "b"), out, "--overwrite", "--case", "upper"]

    def stopping(function):
        def step(path, *arguments, **options):
            if Path(arguments[0] if arguments else path).parent == out and next(steps) == moment:
                raise KeyboardInterrupt
            return function(path, *arguments, **options)

        return step

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stopping(Path.replace))
        patch.setattr(Path, "unlink", stopping(Path.unlink))
        assert w2v(*command)[0] == (130 if moment < 17 else 0)
    visible = {name: content for name, content in contents(out).items() if name[0] != "."}
    assert len({old[name] == content for name, content in visible.items()}) == 1
    assert w2v(*command)[0] == 0


# The real command, which waits for its signal once it has cut a clip.
_WAITING = """
import sys, time
from w2v_plugin.cli.main import main
from w2v_plugin.prepare import output
convert = output.convert_files
def wait(*arguments):
    convert(*arguments)
    print("cut", flush=True)
    time.sleep(600)
output.convert_files = wait
sys.exit(main(sys.argv[1:]))
"""


def kill(number, source, out):
    command = [sys.executable, "-c", _WAITING, "prepare", source, out, "--convert"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        was_at_work = any(out.rglob("*.flac"))
        process.send_signal(number)
    assert (line, was_at_work) == ("cut\n", True)


def test_a_terminated_run_leaves_nothing(tmp_path, out):
    kill(signal.SIGTERM, sources.pairs(tmp_path / "in"), out)
    assert not out.exists()


def test_the_next_run_removes_what_a_killed_one_left(tmp_path, out, prepare):
    kill(signal.SIGKILL, sources.pairs(tmp_path / "in"), out)
    assert len(list(out.glob(".*"))) == 1
    prepare(tmp_path / "in")
    assert not list(out.glob(".*"))
