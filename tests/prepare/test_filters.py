"""Filters, and the report of each clip that they leave out."""

import pytest

from tests.prepare import sources
from tests.prepare.sources import CORPUS, expected, read_clips, write_clips, write_csv, write_text


def letters_a_second(u):
    return len(u.clean.replace(" ", "")) / (u.samples / 16000)


@pytest.mark.parametrize(
    ("options", "keeps"),
    [
        (["--min-seconds", 1.035], lambda n, u: n >= 4),
        (["--min-letters-per-second", 7], lambda n, u: letters_a_second(u) >= 7),
        (["--max-letters-per-second", 7], lambda n, u: letters_a_second(u) <= 7),
        (["--drop-matching", "[?!]", "--drop-matching", "^Go"], lambda n, u: n not in (0, 2, 6)),
        (["--only-matching", "^[A-G]"], lambda n, u: u.written[0] in "ABCDEFG"),
        (["--where", "votes>=9"], lambda n, u: n >= 9),
        (["--where", "Votes<9", "--where", "votes!=2"], lambda n, u: n < 9 and n != 2),
        (["--where", "speaker=10", "--where", "speaker=12"], lambda n, u: n // 3 in (0, 2)),
    ],
)
def test_each_filter_lists_what_it_leaves_out(options, keeps, tmp_path, out, prepare):
    write_clips(tmp_path)
    rows = [(f"{u.name}.wav", u.written, u.speaker, n) for n, u in enumerate(CORPUS)]
    table = write_csv(tmp_path / "t.csv", [("path", "text", "speaker", "votes"), *rows])
    prepare(table, "--valid-share", 0, *options)
    kept = [u for n, u in enumerate(CORPUS) if keeps(n, u)]
    assert 0 < len(kept) < len(CORPUS)
    assert read_clips(out, "train") == expected(kept)
    listed = {line.strip() for line in (out / "prepare.log").read_text("utf-8").splitlines()}
    assert [f"{table}:{n + 2}" not in listed for n in range(12)] == [u in kept for u in CORPUS]


def test_where_on_layouts_without_columns(tmp_path, out, prepare, refusal):
    source = sources.pairs(tmp_path / "in")
    assert "no column 'age'" in refusal(source, "--where", "age>3")
    assert "finds nothing" in refusal(source, "--speaker-pattern", "nobody")
    pattern = r"in/(\d+)/"
    assert "3 speakers" in prepare(
        source, "--speaker-pattern", pattern, "--where", "speaker!=10", "--valid-share", 0
    )
    assert read_clips(out, "train") == expected(CORPUS[3:])


def test_where_names_a_column_or_a_cell_that_it_cannot_test(tmp_path, refusal):
    table = sources.spreadsheet(tmp_path / "in")
    assert "has no column 'age'" in refusal(table, "--where", "age>3")
    assert "list.csv:4: 'Good morning.' is not a number" in refusal(table, "--where", "2>3")


def test_the_log_is_never_cut_short(tmp_path, out, prepare):
    rows = ["path,text,split", f"{CORPUS[0].name}.wav,a,dev"]
    rows += [f"{u.name}.wav,[tag{n}] \ufffd {n}," for n, u in enumerate(CORPUS[1:])]
    write_clips(tmp_path / "in")
    write_text(tmp_path / "in" / "train.csv", [*["A title"] * 9, *rows])
    for n in range(12):
        write_text(tmp_path / "in" / f"other{n}.csv", ["a,b"])
    assert " more" in prepare(tmp_path / "in")
    log = (out / "prepare.log").read_text("utf-8")
    assert " more" not in log
    assert "[tag10]" in log
    assert "other9.csv" in log
