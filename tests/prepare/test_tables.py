import csv
import io
import json
import unicodedata

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.prepare.sources import (
    CORPUS,
    expected,
    read_clips,
    write_audio,
    write_clips,
    write_csv,
    write_text,
)
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import SourceOptions
from w2v_plugin.prepare.tables import find_columns, parse_table

ROWS = [(f"{u.name}.wav", u.written) for u in CORPUS]


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    write_clips(folder)
    return folder


def as_csv(rows=ROWS, header=("path", "text"), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return file.getvalue()


RECORDS = [{"audio": path, "text": text} for path, text in ROWS]
VARIANTS = {
    "semicolons": as_csv(delimiter=";"),
    "tabs": as_csv(delimiter="\t"),
    "bars": as_csv(delimiter="|"),
    "all quoted": as_csv(quoting=csv.QUOTE_ALL),
    "tabs and no quoting": "path\ttext\n" + "".join(f"{p}\t{t}\n" for p, t in ROWS),
    "padded cells": "path , text\n"
    + "".join(f'{p} , "{t.replace(chr(34), "")}" \n' for p, t in ROWS),
    "crlf": as_csv(lineterminator="\r\n"),
    "cr": as_csv(lineterminator="\r"),
    "csv.writer without newline=''": as_csv(lineterminator="\r\r\n"),
    "bom": as_csv().encode("utf-8-sig"),
    "utf-16": as_csv(delimiter="\t").encode("utf-16"),
    "nfd": unicodedata.normalize("NFD", as_csv()),
    "header case": as_csv(header=(" Audio File ", "TRANSCRIPT")),
    "title": "Clips, May; checked\n\n;;\n" + as_csv(delimiter=";"),
    "excel's separator line": "sep=;\n" + as_csv(delimiter=";"),
    "empty rows": as_csv([cells for row in ROWS for cells in (row, ("", ""), ())]),
    "empty columns": as_csv([("", *row, "") for row in ROWS], ("", "path", "text", "")),
    "pandas' index": as_csv([(n, *r) for n, r in enumerate(ROWS)], ("", "path", "text")),
    "other order": as_csv([row[::-1] for row in ROWS], ("text", "path")),
    "line breaks in cells": as_csv([(p, t.replace(" ", "\n")) for p, t in ROWS]),
    "joined with cat": as_csv(ROWS[:5]) + "\ufeff" + as_csv(ROWS[5:]),
    "total below": as_csv() + "Total: 12\n",
    "no header": as_csv(ROWS[1:], ROWS[0]),
    "no file endings": as_csv([(p[:-4], t) for p, t in ROWS]),
    "unknown audio column": as_csv(header=("Datei", "Text")),
    "a name beside the path": as_csv([(p[:-4], p, t) for p, t in ROWS], ("clip", "path", "text")),
    "json lines": "\n\n".join(map(json.dumps, RECORDS)),
    "json array": json.dumps(RECORDS, indent=2),
    "nested audio": "\n".join(json.dumps({"audio": {"path": p}, "text": t}) for p, t in ROWS),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_tables_as_they_are_saved(variant, tmp_path, audio, out, prepare):
    content = VARIANTS[variant]
    table = tmp_path / "table.txt"
    table.write_bytes(content if isinstance(content, bytes) else content.encode())
    prepare(table, "--audio-root", audio)
    assert read_clips(out, "train", "valid") == expected()


_CELLS = st.text(st.sampled_from("ab é中,;|\t\n\"'"), max_size=12)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.tuples(_CELLS, _CELLS), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, cells, separator, quoting):
    # With both in a cell, each of its lines can look like a row whose quotation mark is a stray.
    assume(separator in ",;" or not any(separator in c and "\n" in c for r in cells for c in r))
    rows = [[note, f"{n}.wav", text] for n, (note, text) in enumerate(cells)]
    text = as_csv(rows, ("note", "path", "text"), delimiter=separator, quoting=quoting)
    table = parse_table(text, tmp_path_factory.getbasetemp(), SourceOptions())
    assert [row for _, row in table.rows] == [[cell.strip() for cell in row] for row in rows]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*',;\t\n"{}[]: 1', "a.wav", "path", "text", '{"text": "'])))
def test_any_text_is_read_or_refused_with_a_message(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "t.csv"
    try:
        table = parse_table("".join(pieces), path, SourceOptions())
        columns = find_columns(table, SourceOptions())
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert columns["audio"] != columns["text"]


def test_two_text_columns_need_a_choice(tmp_path, audio, out, prepare, refusal):
    rows = [(audio / path, "raw", text) for path, text in ROWS]
    table = write_csv(tmp_path / "t.csv", [("path", "text", "Sentence"), *rows])
    assert "2 'text', 3 'Sentence'. Choose one with --text-column" in refusal(table)
    assert "has no column 'words'" in refusal(table, "--text-column", "words")
    prepare(table, "--text-column", "sentence")
    assert read_clips(out, "train", "valid") == expected()


def test_an_unknown_column_is_not_taken_for_the_text(tmp_path, audio, out, prepare, refusal):
    table = write_csv(tmp_path / "t.csv", [("Datei", "Satz"), *ROWS])
    assert "1 'Datei', 2 'Satz'. Give its name or number with --text-column" in refusal(table)
    prepare(table, "--text-column", "Satz", "--audio-root", audio)
    assert read_clips(out, "train", "valid") == expected()


def test_lj_speech_by_column_numbers(tmp_path, out, prepare, refusal):
    write_clips(tmp_path / "in" / "wavs")
    rows = [f"{u.name}|As it is printed|{u.written}" for u in CORPUS]
    write_text(tmp_path / "in" / "metadata.csv", rows)
    assert "--text-column" in refusal(tmp_path / "in")
    for options in (["--audio-column", 1], []):
        prepare(tmp_path / "in", *options, "--text-column", 3, "--overwrite")
        assert read_clips(out, "train", "valid") == expected()


def test_every_broken_row_is_named_in_one_pass(tmp_path, out, prepare, refusal):
    for name in "abcdefg":
        write_audio(tmp_path / f"{name}.wav")
    (tmp_path / "empty.wav").touch()
    lines = {
        "a.wav,,,fine": None,
        "b.wav,,,one, two": "the row has 5 cells",
        ",,,no path": "no audio path",
        "gone.wav,,,missing": "gone.wav",
        "empty.wav,,,nothing": "empty.wav",
        "c.wav,,,#NAME?": "a spreadsheet's error",
        "g.wav,,,some words": "with another text",
        "g.wav,,,other words": "with another text",
        "d.wav,0.5,9.5,too late": "lasts 1.00 s",
        "e.wav,soon,1,words": "'soon' is not a time",
        "f.wav,,1,words": "an end and no start",
    }
    table = write_text(tmp_path / "t.csv", ["path,start,end,text", *lines])
    message = refusal(table).splitlines()
    for number, cause in enumerate(lines.values(), 2):
        found = [line for line in message if line.startswith(f"  {table}:{number}: ")]
        assert [cause in line for line in found] == ([True] if cause else [])
    assert "Left out 10 (broken)" in prepare(table, "--skip-bad", "--valid-share", 0)
    assert read_clips(out, "train") == [(16000, "fine")]
    assert (out / "prepare.log").read_text().count(f"\n  {table}:") == 10


def test_broken_json_names_its_line(tmp_path, refusal):
    table = write_text(tmp_path / "t.jsonl", [json.dumps(RECORDS[0]), "", '{"audio": "b.wav",'])
    assert "t.jsonl:3: not valid JSON" in refusal(table)


def test_a_missing_clip_is_not_replaced_by_a_namesake_elsewhere(tmp_path, refusal):
    write_clips(tmp_path / "in" / "clips", CORPUS[1:])
    write_clips(tmp_path / "in", CORPUS[:1])
    message = refusal(write_csv(tmp_path / "in" / "t.csv", [("path", "text"), *ROWS]))
    assert "1 broken clip:" in message
    assert f"clips/{ROWS[0][0]}" in message
