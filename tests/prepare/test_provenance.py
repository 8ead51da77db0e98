"""`clips.jsonl` says where each clip comes from."""

import os
import re
import unicodedata
from pathlib import Path

import pytest

from tests.prepare.fieldwork import TALK, spoken, write_eaf, write_list
from tests.prepare.sources import write_text
from w2v_plugin.corpus.provenance import provenance_of
from w2v_plugin.corpus.split import load_split
from w2v_plugin.errors import InputError


def origins(folder, split="train"):
    return provenance_of(load_split(folder, split, "ltr", None), folder)


def test_cut_clips_cite_the_users_files_from_anywhere(folder, tmp_path, w2v, monkeypatch):
    talk = write_eaf(folder / "talk.eaf", TALK)
    monkeypatch.chdir(tmp_path)
    assert w2v("prepare", "in", "first", "--seed", 1)[0] == 0
    assert w2v("prepare", "first", "second")[0] == 0
    monkeypatch.chdir(Path("second").rename("moved"))
    found = origins(Path("."), "valid")
    wav = str(talk.with_suffix(".wav"))
    expected = [("in", wav, start, end, "ben") for start, end, _ in TALK["ben"]]
    assert [(x.source, x.recording, x.start, x.end, x.speaker) for x in found] == expected
    assert re.fullmatch(rf"{talk}:\d+ \({wav} from 2.00 to 3.00 s\)", str(found[0]))


def test_whole_clips_are_found_through_links_and_relative_roots(tmp_path, out, prepare):
    home = tmp_path / unicodedata.normalize("NFD", "nahrávky")
    table = write_list(home / "list.csv", spoken(["ana"]))
    prepare(table, "--valid-share", 0)
    (tmp_path / "link").symlink_to(home)
    _, *rows = (out / "train.tsv").read_text("utf-8").splitlines()
    for root in (home, tmp_path / "link", os.path.relpath(home, out)):
        write_text(out / "train.tsv", [root, *rows[::-1]])
        assert [x.where for x in origins(out)] == [f"{table}:{n}" for n in (4, 3, 2)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"text": "ana says oo"', '"text": "ana', r"jsonl:3: .*not JSON"),
        ('"speaker": "ana"', '"speaker": 7', r"jsonl:2: .*`speaker` is of the wrong kind"),
        ('"where"', '"were"', r"jsonl:2: .*`where` is missing"),
        ('"start": null', '"start": 1', r"jsonl:2: .*only one of"),
        ('"format": 1', '"format": 2', "Upgrade"),
        ('"format": 1', '"form": 1', r"jsonl:1: .*`format`"),
    ],
)
def test_damage_is_named(old, new, message, folder, out, prepare):
    prepare(write_list(folder / "list.csv", spoken(["ana"])), "--valid-share", 0)
    record = out / "clips.jsonl"
    record.write_text(record.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(InputError, match=message):
        origins(out)


def test_a_users_table_of_the_same_name_is_read_and_never_replaced(folder, out, prepare, refusal):
    write_list(folder / "list.csv", spoken(["ana"], 1)).unlink()
    line = '{"path": "ana0.wav", "text": "mine"}'
    write_text(folder / "clips.jsonl", [line])
    prepare(folder, "--valid-share", 0)
    write_text(out / "clips.jsonl", [line])
    assert "holds clips.jsonl" in refusal(folder, "--overwrite", "--valid-share", 0)
