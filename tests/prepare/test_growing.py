"""However a corpus grows, its clips keep their splits and its symbols their numbers."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prepare.fieldwork import TALK, spoken, symbols, texts, write_eaf, write_list
from tests.prepare.sources import read_rows, write_text
from w2v_plugin.cli.main import main

_CLIP = st.tuples(
    st.sampled_from(["ana", "ben", "eva", ""]), st.text("abcdéž", min_size=1, max_size=4)
)
_WAY = st.sampled_from(["--add", "--overwrite", "as a source"])
_ROUND = st.tuples(_WAY, st.lists(_CLIP, max_size=3), st.dictionaries(st.integers(0, 5), _CLIP))


def places(folder):
    rows = ((x, row) for x in ("train", "valid") for row in read_rows(folder, x))
    return sorted((path.name, split, text) for split, (path, _, text) in rows)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.lists(_CLIP, min_size=2, max_size=6), st.lists(_ROUND, min_size=1, max_size=4))
def test_any_sequence_of_additions_keeps_splits_and_numbers(clips, rounds):
    with tempfile.TemporaryDirectory() as name:
        table, data = Path(name, "in", "list.csv"), Path(name, "data")

        def prepare(*words):
            write_list(table, [(f"{n}.wav", text, who) for n, (who, text) in enumerate(clips)])
            assert main(["prepare", *map(str, words)]) == 0

        prepare(table, data)
        for number, (way, added, corrections) in enumerate(rounds):
            splits, before = {clip: split for clip, split, _ in places(data)}, symbols(data)
            clips = [corrections.get(n, clip) for n, clip in enumerate(clips)] + added
            now = {f"{n}.wav": text for n, (_, text) in enumerate(clips)}
            for turn in range(2):
                if way.startswith("--"):
                    prepare(table, data, way)
                else:
                    prepare(data, table, data := Path(name, f"data{number}{turn}"))
                assert places(data) == sorted((x, splits.get(x, "train"), now[x]) for x in now)
                assert symbols(data)[: len(before)] == before


_SEGMENT = st.tuples(st.sampled_from(["ana", "ben"]), st.integers(1, 2))
_STATE = st.sampled_from(["as it was", "deleted", "", "xxx", "longer", "corrected"])
_EDIT = st.tuples(_WAY, st.dictionaries(_SEGMENT, _STATE), st.sampled_from(["", "2", "3"]))


def edited(states, suffix):
    """`TALK` with some segments changed, and with a suffix on the speakers' names."""
    turns = {}
    for who, own in TALK.items():
        for number, (start, end, text) in enumerate(own):
            state = states.get((who, number))
            text = {"": "", "xxx": f"{text} xxx", "corrected": f"{text} too"}.get(state, text)
            if state != "deleted":
                segment = start, end + 0.2 * (state == "longer"), text
                turns.setdefault(who + suffix, []).append(segment)
    return turns


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(_EDIT, min_size=1, max_size=3), _WAY)
def test_segments_keep_their_splits_through_removals_and_renamings(edits, last_way):
    with tempfile.TemporaryDirectory() as name:
        talk, data = write_eaf(Path(name, "talk.eaf"), TALK), Path(name, "data")
        assert main(["prepare", str(talk), str(data), "--seed", "1"]) == 0
        for way, states, suffix in [*edits, (last_way, {}, "")]:
            write_eaf(talk, turns := edited(states, suffix))
            results = []
            for _ in range(2):
                words = [talk, data, way]
                if not way.startswith("--"):
                    words = [data, talk, data := Path(f"{data}x")]
                assert main(["prepare", *map(str, words)]) == 0
                results.append(places(data))
            assert results[0] == results[1]
            for split, who in (("train", "ana"), ("valid", "ben")):
                expected = [
                    (round(16000 * (end - start)), text)
                    for start, end, text in turns[who + suffix]
                    if text and "xxx" not in text
                ]
                assert sorted(row[1:] for row in read_rows(data, split)) == sorted(expected)


def test_a_prepared_folder_is_not_moved_by_a_new_sources_split(tmp_path, out, w2v):
    first = tmp_path / "first"
    table = write_list(tmp_path / "a" / "list.csv", spoken(["ana", "ben"]))
    w2v("prepare", table, first, "--seed", 1, "--case", "upper")
    more = write_list(tmp_path / "b" / "list.csv", spoken(["ben", "eva", "ida"], 1, first=5))
    test = write_list(tmp_path / "c" / "test.csv", spoken(["ana"], 1, first=6))
    status, report, _ = w2v("prepare", first, more, test, out)
    assert status == 0 and "train and test (held out, but heard in training): ana" in report
    assert texts(out, "valid") == texts(first, "valid")
    assert texts(out, "train") == texts(first, "train") + [
        f"{x} SAYS OOOOOO" for x in ("BEN", "EVA", "IDA")
    ]
    assert w2v("prepare", first, more, out, "--overwrite", "--valid-share", 0.3)[0] == 0
    assert len(texts(out, "valid")) == 4


def test_a_corrected_file_beside_its_prepared_folder(folder, tmp_path, out, w2v):
    talk, first = write_eaf(folder / "talk.eaf", TALK), tmp_path / "first"
    w2v("prepare", talk, first, "--seed", 1)
    write_eaf(talk, TALK | {"ben": [(2, 3.3, "ben won"), (6, 7, "ben too"), (12, 13, "ben four")]})
    assert w2v("prepare", first, talk, out)[0] == 0
    assert texts(out, "valid") == ["ben won", "ben too"]
    assert texts(out, "train") == ["ana one", "ana two", "ana three", "ben four"]


def test_overwriting_keeps_the_splits_until_other_options_are_given(folder, out, prepare):
    table = write_list(folder / "list.csv", [*spoken(["ana"], 4), *spoken(["ben"], 3)])
    prepare(table, "--valid-share", 0.1)
    held = texts(out, "valid")
    write_list(table, [*spoken(["ana"], 4), *spoken(["ben"], 5)])
    for options in (["--valid-share", 0.1], [], ["--valid-share", 0.1]):
        assert "Kept" in prepare(table, "--overwrite", *options)
        assert texts(out, "valid") == held
    assert "divided anew" in prepare(table, "--overwrite", "--seed", 0)
    assert {text[:3] for text in texts(out, "valid")} == {"ana"} != {held[0][:3]}


def test_overwriting_follows_cut_clips_even_without_a_record(folder, out, prepare):
    talk = write_eaf(folder / "talk.eaf", TALK)
    prepare(talk, "--seed", 1)
    (out / "clips.jsonl").unlink()
    write_eaf(talk, TALK | {"ben": [(2, 3.3, "ben one"), *TALK["ben"][1:], (12, 13, "ben four")]})
    prepare(talk, "--overwrite")
    assert texts(out, "valid") == ["ben one", "ben two", "ben three"]


def test_another_corpus_or_spelling_starts_afresh(folder, out, prepare):
    table = write_list(folder / "list.csv", spoken(["ana", "ben"]))
    prepare(table)
    prepare(table, "--overwrite", "--replace", "b=p")
    assert "b" not in symbols(out)
    other = write_list(table, [(f"{n}.wav", "z" * n, str(n)) for n in range(1, 5)])
    assert "divided anew" in prepare(other, "--overwrite")
    assert symbols(out) == ["z", "|"]


@pytest.mark.parametrize("is_added_to", [False, True])
@pytest.mark.parametrize(
    ("options", "is_kept"),
    [
        (["--seed", 1], True),
        (["--seed", 1, "--valid-share", 0.2], True),
        (["--seed", 0], False),
        (["--ignore-speakers"], False),
        (["--valid-share", 0], False),
    ],
)
def test_without_a_record_the_log_shows_which_options_are_new(
    options, is_kept, is_added_to, folder, out, prepare
):
    table = write_list(folder / "list.csv", spoken(["ana", "ben"]))
    prepare(table, "--seed", 1)
    (out / "clips.jsonl").unlink()
    if is_added_to:
        prepare(table, "--add")
    held = texts(out, "valid")
    write_list(table, [*spoken(["ana"]), *spoken(["ben"], 5)])
    assert ("options for splits are new" in prepare(table, "--overwrite", *options)) != is_kept
    assert ((out / "valid.tsv").exists() and texts(out, "valid") == held) == is_kept


def test_a_clip_that_was_filtered_or_taken_out_returns_to_its_split(folder, tmp_path, out, w2v):
    talk, first = write_eaf(folder / "talk.eaf", TALK), tmp_path / "first"
    w2v("prepare", talk, first, "--seed", 1)
    held = texts(first, "valid")
    w2v("prepare", first, out, "--drop-matching", "two")
    assert texts(out, "valid") == ["ben one", "ben three"]
    w2v("prepare", talk, out, "--add")
    assert sorted(texts(out, "valid")) == sorted(held)
    for path in first.glob("valid.*"):
        write_text(path, path.read_text().splitlines()[:-1])
    w2v("prepare", talk, first, "--overwrite")
    assert texts(first, "valid") == held


def test_reports_count_the_earlier_clips_that_stay_and_go(folder, tmp_path, out, prepare, w2v):
    table = write_list(folder / "list.csv", spoken(["ana", "ben"]))
    more = write_list(tmp_path / "more" / "more.csv", spoken(["eva"], 2))
    prepare(table)
    report = w2v("prepare", out, more, tmp_path / "new")[1]
    assert "Unchanged: 6 earlier clips." in report and "there already" not in report
    prepare(more, "--add")
    report = prepare(table, "--overwrite")
    assert "Removed 2 earlier clips of more.csv" in report and f"{more}:3 (train)" in report
