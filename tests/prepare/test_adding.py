"""`w2v prepare --add` grows a data folder in place."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import soundfile

from tests.prepare import sources
from tests.prepare.fieldwork import TALK, files_of, spoken, symbols, texts, write_eaf, write_list
from tests.prepare.sources import read_rows, write_audio, write_text
from tests.prepare.test_parquet import write_parquet
from w2v_plugin.prepare import pipeline

_listeners = []
sys.addaudithook(lambda event, words: event == "open" and [x.append(words[0]) for x in _listeners])


@pytest.fixture
def opened():
    """Returns the names of the recordings that were opened since the last call."""
    _listeners.append(paths := [])

    def names():
        found = {Path(str(x)).name for x in paths if str(x).endswith((".wav", ".flac"))}
        paths.clear()
        return found

    yield names
    _listeners.clear()


@pytest.fixture
def talk(folder, out, prepare):
    """A prepared ELAN file, in which Ben is held out."""
    path = write_eaf(folder / "talk.eaf", TALK)
    assert "Speakers held out in valid: ben" in prepare(folder, "--seed", 1)
    return path


@pytest.fixture
def listed(folder, prepare):
    """A prepared table, in which Ben is held out."""
    path = write_list(folder / "list.csv", spoken(["ana", "ben"]))
    assert "Speakers held out in valid: ben" in prepare(path, "--seed", 1)
    return path


def edit(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new), "utf-8")


def test_new_clips_train_and_new_symbols_come_last(listed, tmp_path, out, prepare, w2v):
    held, before, trained = files_of(out, "valid"), symbols(out), texts(out, "train")
    rows = [("x.wav", "Žluť", "ben"), ("y.wav", "ano", "eva")]
    report = prepare(write_list(tmp_path / "more" / "list.csv", rows), "--add")
    assert texts(out, "train") == [*trained, "žluť", "ano"]
    assert files_of(out, "valid") == held
    assert symbols(out) == [*before, "l", "u", "ť", "ž"]
    assert "Added 2 clips (0.0 min, 2 to train), corrected 0 and removed 0" in report
    assert "New symbols, numbered after the others: l u ť ž" in report
    assert "(held out, but heard in training): ben" in report
    assert "by speaker, with seed 1" in (out / "prepare.log").read_text("utf-8")
    assert w2v("check", out)[0] == 0


def test_only_the_new_audio_is_opened(listed, out, prepare, opened):
    write_list(listed, [*spoken(["ana", "ben"]), *spoken(["ben"], 2, first=3)])
    opened()
    assert "6 were there already" in prepare(listed, "--add")
    assert opened() == {"ben3.wav", "ben4.wav"}
    assert len(texts(out, "train")) == 5


def test_corrected_texts_replace_the_old_without_reading_audio(talk, out, prepare, opened):
    manifest, before = files_of(out, "valid")["valid.tsv"], symbols(out)
    fixed = {x: [(a, b, text.replace("two", "too")) for a, b, text in TALK[x]] for x in TALK}
    write_eaf(talk, fixed)
    opened()
    report = prepare(talk, "--add")
    assert opened() == set()
    assert texts(out, "train") == ["ana one", "ana too", "ana three"]
    assert texts(out, "valid") == ["ben one", "ben too", "ben three"]
    assert (out / "valid.tsv").read_bytes() == manifest
    assert symbols(out) == before
    assert "'ben two' is now 'ben too'" in report and "kept in dict.ltr.txt: w" in report


@pytest.mark.parametrize("place", ["in", "filled"])
def test_segments_move_split_go_and_come(place, talk, tmp_path, out, prepare, w2v):
    turns = {
        "ana": [(0, 0.5, "ana"), (0.5, 1.2, "one"), (4, 5, "ana xxx"), (8, 9, "ana three")],
        "ben": [(1.8, 3.1, "ben one"), (6, 7, "ben two"), (12, 13, "ben four")],
    }
    report = prepare(
        write_eaf(tmp_path / place / "talk.eaf", turns, talk.with_suffix(".wav")), "--add"
    )
    assert texts(out, "train") == ["ana", "one", "ana three", "ben four"]
    assert [row[1:] for row in read_rows(out, "valid")] == [(20800, "ben one"), (16000, "ben two")]
    assert "Added 1 clip (0.0 min, 1 to train), corrected 3 and removed 2" in report
    assert len(os.listdir(out / "audio16k")) == 6
    assert w2v("check", out)[0] == 0


def test_an_older_file_does_not_undo_its_corrected_copy(talk, tmp_path, out, prepare):
    turns = TALK | {"ana": [(0, 1, "ana won"), (4, 5, "ana two"), (12, 13, "ana four")]}
    prepare(write_eaf(tmp_path / "filled" / "talk.eaf", turns, talk.with_suffix(".wav")), "--add")
    assert "a newer file gave these clips" in prepare(talk.parent, "--add")
    assert texts(out, "train") == ["ana won", "ana two", "ana four"]


def test_what_a_file_never_had_or_a_filter_hides_stays(talk, tmp_path, out, prepare):
    before = files_of(out, "train"), files_of(out, "valid")
    rows = [(talk.with_suffix(".wav"), "ana one", 0, 1)]
    table = sources.write_csv(tmp_path / "few.csv", [("path", "text", "start", "end"), *rows])
    for words in ([talk, "--tier", "ana"], [talk, "--drop-matching", "two"], [table]):
        assert "removed 0" in prepare(*words, "--add")
    assert (files_of(out, "train"), files_of(out, "valid")) == before


def test_a_tables_name_may_be_used_again_for_other_clips(listed, out, prepare):
    for _ in range(2):
        prepare(write_list(listed, spoken(["eva"])), "--add")
        assert len(texts(out, "train")) == 6 and len(texts(out, "valid")) == 3


def test_a_recordings_name_may_be_used_again(talk, out, prepare, w2v):
    write_audio(talk.with_suffix(".wav"), 17 * 16000)
    prepare(write_eaf(talk, {"ben": [(2.5, 3.5, "other words")]}), "--add")
    assert texts(out, "train") == ["ana one", "ana two", "ana three", "other words"]
    assert len(texts(out, "valid")) == 3 and w2v("check", out)[0] == 0


def test_held_out_speech_never_reaches_training(talk, tmp_path, out, prepare):
    held, trained = files_of(out, "valid"), texts(out, "train")
    turns = TALK | {"ana": [(0, 2.6, "ana longer"), *TALK["ana"][1:]], "eva": [(6.5, 7.5, "hm")]}
    assert "Left out 2 (overlaps a clip of another split)" in prepare(
        write_eaf(talk, turns), "--add"
    )
    shutil.copy(read_rows(out, "valid")[0][0], talk.with_name("copy.flac"))
    table = write_list(talk.with_name("more.csv"), [("copy.flac", "ben again", "ben")])
    assert "the same sound is in another split" in prepare(table, "--add")
    assert (files_of(out, "valid"), texts(out, "train")) == (held, trained)


def test_a_named_split_gets_its_clips_but_no_trained_sound(listed, folder, out, prepare):
    shutil.copy(folder / "ana0.wav", folder / "copy.wav")
    rows = [("copy.wav", "trained", "ana"), ("ana1.wav", "ana says oo", "ana"), *spoken(["eva"], 1)]
    report = prepare(write_list(folder / "test.csv", rows), "--add")
    assert texts(out, "test") == ["eva says o"] and len(texts(out, "train")) == 3
    assert "Left in their splits, though the source now names another" in report


def test_the_users_edits_stay(listed, out, prepare):
    edit(out / "train.ltr", "a n a | s a y s | o |", "a n a | <unk> |")
    for kind in ("tsv", "ltr"):
        lines = (out / f"train.{kind}").read_text().splitlines()
        write_text(out / f"train.{kind}", lines[:-1])
    (out / "valid.ltr").write_bytes((out / "valid.ltr").read_bytes().replace(b"\n", b"\r\n"))
    mine = write_text(out / "notes.txt", ["mine"])
    held = files_of(out, "valid")
    write_list(listed, [*spoken(["ana", "ben"]), ("z.wav", "no", "ana")])
    for _ in range(2):
        assert "Left out 1 (you took it out" in prepare(listed, "--add")
        labels = (out / "train.ltr").read_text().splitlines()
        assert labels == ["a n a | <unk> |", "a n a | s a y s | o o |", "n o |"]
    assert files_of(out, "valid") == held and mine.read_text() == "mine\n"


def test_a_test_split_made_by_hand_is_held_out_too(talk, out, prepare):
    root, first, *rest = (out / "train.tsv").read_text().splitlines()
    write_text(out / "test.tsv", [root, first])
    write_text(out / "train.tsv", [root, *rest])
    write_text(out / "train.ltr", (out / "train.ltr").read_text().splitlines()[1:])
    prepare(write_eaf(talk, TALK | {"ana": [(0, 1.3, "ana one"), *TALK["ana"][1:]]}), "--add")
    assert len((out / "train.ltr").read_text().splitlines()) == 2
    assert Path(root, first.split("\t")[0]).exists()


def test_the_first_runs_options_go_on_applying(folder, out, prepare, refusal):
    table = write_list(folder / "list.csv", spoken(["ana", "ben"]))
    rules = ["--replace", "&= and ", "--replace-regex", r"\d", "n"]
    prepare(table, "--case", "upper", "--keep", "-", "--turkish-i", "--convert", *rules)
    more = write_list(folder / "more.csv", [("x.wav", "in-7 & q, xxx", "ana")])
    for flag, *value in (
        ("--case", "lower"),
        ("--keep", ","),
        ("--no-turkish-i",),
        ("--seed", 1),
        ("--valid-share", 0),
        ("--ignore-speakers",),
    ):
        assert flag in refusal(more, "--add", flag, *value)
    assert "' and ' for it" in refusal(more, "--add", "--replace", "&=et")
    assert "would change too" in refusal(more, "--add", "--replace", "A=E")
    prepare(more, "--add", "--case", "upper", "--replace", "xxx=")
    prepare(write_list(more, [("y.wav", "xxx no", "ana")]), "--add")
    assert texts(out, "train")[-2:] == ["İN-N AND Q", "NO"]
    assert {path.parent.name for path, _, _ in read_rows(out, "train")} == {"audio16k"}


def test_a_moved_folder_without_a_record(folder, tmp_path, out, prepare, w2v):
    talk = write_eaf(folder / "talk.eaf", TALK)
    prepare(folder, "--seed", 1, "--case", "upper")
    (out / "clips.jsonl").unlink()
    edit(out / "train.ltr", "O N E", "W O N")
    moved = out.rename(tmp_path / "moved")
    turns = {
        "ana": [*TALK["ana"][:2], (8, 9, "ana tree"), (12, 13, "ana four")],
        "ben": [(2, 3.2, "ben one"), *TALK["ben"][1:]],
    }
    for _ in range(2):
        assert w2v("prepare", write_eaf(talk, turns), moved, "--add")[0] == 0
        assert texts(moved, "train") == ["ANA ONE", "ANA TWO", "ANA TREE", "ANA FOUR"]
        assert [samples for _, samples, _ in read_rows(moved, "valid")] == [19200, 16000, 16000]
    assert "W O N" in (moved / "train.ltr").read_text()
    assert w2v("check", moved)[0] == 0


@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.parametrize("way", ["--add", "--overwrite"])
def test_clips_without_a_record_are_found_by_their_samples(way, rate, folder, out, prepare):
    write_audio(folder / "talk.wav", 16 * rate, rate)
    prepare(talk := write_eaf(folder / "talk.eaf", TALK), "--seed", 1)
    (out / "clips.jsonl").unlink()
    turns = {x: [*TALK[x][:2], (TALK[x][2][0], TALK[x][2][1] + 0.1, f"{x} tree")] for x in TALK}
    turns["ben"].append((13, 14, "ben four"))
    prepare(write_eaf(talk, turns), way)
    assert texts(out, "train") == ["ana one", "ana two", "ana tree", "ben four"]
    assert texts(out, "valid") == ["ben one", "ben two", "ben tree"]


def test_nothing_is_added_where_a_lost_held_out_clip_may_be(talk, out, prepare):
    (out / "clips.jsonl").unlink()
    for split in ("train", "valid"):
        path = read_rows(out, split)[0][0]
        soundfile.write(path, soundfile.read(path)[0] / 2, 16000)
    before = files_of(out, "train"), files_of(out, "valid")
    write_eaf(talk, {x: [(TALK[x][0][0], TALK[x][0][1] + 0.1, "won"), *TALK[x][1:]] for x in TALK})
    for _ in range(2):
        report = prepare(talk, "--add")
        assert "Left out 2 (may overlap a clip of another split" in report
        assert "train.tsv:2 (train)" in report and "valid.tsv:2 (valid)" in report
        assert (files_of(out, "train"), files_of(out, "valid")) == before


def test_a_held_out_speaker_who_was_deleted_comes_back_held_out(talk, out, prepare):
    assert "removed 3" in prepare(write_eaf(talk, TALK | {"ben": []}), "--add")
    turns = {"ana": TALK["ana"], "benjamin": [(2, 3.1, "ben one"), *TALK["ben"][1:]]}
    assert "3 to valid" in prepare(write_eaf(talk, turns), "--add")
    assert texts(out, "valid") == ["ben one", "ben two", "ben three"]


def test_another_speakers_file_replaces_no_clip(talk, out, prepare):
    turns = {"eva": [(0.5, 1.5, "with ana"), (2.5, 3.5, "with ben")]}
    prepare(write_eaf(talk.with_name("eva.eaf"), turns, talk.with_suffix(".wav")), "--add")
    assert texts(out, "train") == ["ana one", "ana two", "ana three", "with ana"]
    assert texts(out, "valid") == ["ben one", "ben two", "ben three"]


@pytest.mark.parametrize("sign", ["time", "text"])
def test_a_renamed_recording_is_known(sign, talk, out, prepare):
    talk.unlink()
    renamed = talk.with_suffix(".wav").rename(talk.with_name("2026.wav"))
    ending = " too" if sign == "time" else ""
    if sign == "text":
        os.utime(renamed, (1, 1))
    turns = {x: [(a, b + 0.1, text + ending) for a, b, text in TALK[x]] for x in TALK}
    prepare(write_eaf(renamed.with_suffix(".eaf"), turns), "--add")
    for split, who in (("train", "ana"), ("valid", "ben")):
        assert texts(out, split) == [text for _, _, text in turns[who]]


def test_converted_clips_without_a_record_are_known_by_their_sound(folder, out, prepare):
    shutil.copy(write_audio(folder / "a.wav", 22050, 22050), folder / "b.wav")
    table = write_list(folder / "list.csv", [("a.wav", "yes", ""), ("b.wav", "yes", "")])
    prepare(table, "--convert", "--valid-share", 0)
    (out / "clips.jsonl").unlink()
    before = files_of(out, "train")
    assert "2 were there already" in prepare(table, "--add")
    assert files_of(out, "train") == before


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_recordings_are_known_in_another_place(move, listed, folder, tmp_path, out, prepare, w2v):
    move(folder, tmp_path / "elsewhere")
    assert "6 were there already" in prepare(tmp_path / "elsewhere", "--add")
    assert len(texts(out, "train")) == 3 and w2v("check", out)[0] == 0


def test_subsets_stay_parts_of_train(tmp_path, out, prepare, w2v):
    a, b = (write_list(tmp_path / x / "list.csv", spoken([f"{x}a", f"{x}b"])) for x in "pq")
    assert w2v("prepare", a.parent, b.parent, out)[0] == 0
    prepare(write_list(a, [*spoken(["pa", "pb"]), ("x.wav", "more", "pa")]), "--add")
    prepare(write_list(tmp_path / "r" / "list.csv", spoken(["ra"])), "--add")
    assert texts(out, "train_p")[-1] == "more" and len(texts(out, "train_r")) == 3
    parts = [text for name in "pqr" for text in texts(out, f"train_{name}")]
    assert sorted(parts) == sorted(texts(out, "train"))


def test_embedded_audio_is_not_doubled(tmp_path, out, prepare):
    prepare(source := write_parquet(tmp_path / "a.parquet"))
    before = files_of(out, "train"), os.listdir(out / "shards")
    assert "Added 0 clips" in prepare(source, "--add")
    assert (files_of(out, "train"), os.listdir(out / "shards")) == before


def test_it_is_offered_and_needs_an_earlier_result(folder, out, prepare, refusal):
    table = write_list(folder / "list.csv", spoken(["ana", "ben"]))
    assert "no prepared data to add to" in refusal(table, "--add")
    prepare(table)
    assert "Add --add" in refusal(table)
    edit(out / "train.ltr", "o o |\n", "o o | ")
    assert "train.ltr has 2 lines" in refusal(table, "--add")


def test_an_edit_during_the_run_is_not_lost(listed, out, w2v, monkeypatch):
    def edit_meanwhile(*_):
        edit(out / "train.ltr", "s a y s", "s e z")

    monkeypatch.setattr(pipeline, "remember_held_out", edit_meanwhile)
    status, _, message = w2v("prepare", write_list(listed, spoken(["eva"])), out, "--add")
    assert status == 1 and "changed while this command ran" in message
    assert "s e z" in (out / "train.ltr").read_text()


@pytest.mark.parametrize("moment", range(11))
def test_a_stop_while_files_move_loses_nothing(moment, talk, out, w2v, monkeypatch):
    edit(out / "train.ltr", "o n e", "w o n")
    held, steps = files_of(out, "valid"), iter(range(100))
    write_eaf(talk, TALK | {"ana": [*TALK["ana"], (12, 13, "ana four")]})

    def stopping(function):
        def step(path, *arguments, **options):
            if Path(arguments[0] if arguments else path).parent == out and next(steps) == moment:
                raise KeyboardInterrupt
            return function(path, *arguments, **options)

        return step

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stopping(Path.replace))
        patch.setattr(Path, "unlink", stopping(Path.unlink))
        assert w2v("prepare", talk, out, "--add")[0] == 130
    assert (out / "dict.ltr.txt").exists() == (moment == 0)
    assert w2v("prepare", talk, out, "--add")[0] == 0
    assert len(texts(out, "train")) == 4 and "w o n" in (out / "train.ltr").read_text()
    assert files_of(out, "valid") == held and not list(out.glob(".*"))
