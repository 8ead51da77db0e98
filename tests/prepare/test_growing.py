"""However a corpus grows, its clips keep their splits and its symbols their numbers."""

import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prepare.fieldwork import TALK, spoken, symbols, texts, write_eaf, write_list
from tests.prepare.sources import read_rows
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
            if way.startswith("--"):
                prepare(table, data, way)
            else:
                prepare(data, table, data := Path(name, f"data{number}"))
            now = {f"{n}.wav": text for n, (_, text) in enumerate(clips)}
            assert places(data) == sorted((x, splits.get(x, "train"), now[x]) for x in now)
            assert symbols(data)[: len(before)] == before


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
