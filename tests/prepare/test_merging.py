"""Several sources in one data folder."""

from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prepare import sources
from tests.prepare.sources import CORPUS, PARTS, expected, read_clips, write_clips, write_csv
from w2v_plugin.cli.main import main
from w2v_plugin.prepare import Clip, SplitOptions
from w2v_plugin.prepare.report import Findings
from w2v_plugin.prepare.splits import merge_splits


@pytest.fixture
def merge(out, capsys):
    def run(paths, *options, status=0):
        assert main(["prepare", *map(str, [*paths, out, *options])]) == status
        return capsys.readouterr()[status]

    return run


def write_table(folder, part, header=("path", "text", "speaker"), text=lambda u: u.written):
    write_clips(folder, part)
    rows = [(f"{u.name}.wav", text(u), u.speaker) for u in part]
    return write_csv(folder / "list.csv", [header, *rows])


def test_one_alphabet_and_a_split_for_each_source(tmp_path, out, merge):
    write_table(tmp_path / "en", CORPUS[:6], text=lambda u: "I SIT")
    write_table(tmp_path / "tr", CORPUS[6:], ("path", "söz", "speaker"), lambda u: "ILIK ışık")
    paths = [tmp_path / "en", tmp_path / "tr"]
    assert "--text-column" in merge(paths, status=1)
    merge(paths, "--for", tmp_path / "tr", "--text-column", "söz")
    for name, text in (("en", "i sit"), ("tr", "ılık ışık")):
        for role in ("train", "valid"):
            assert [text for _, text in read_clips(out, f"{role}_{name}")] == [text] * 3
    for role in ("train", "valid"):
        assert read_clips(out, role) == read_clips(out, f"{role}_en", f"{role}_tr")
    assert set((out / "dict.ltr.txt").read_text("utf-8").split()[::2]) == set("istılkş|")
    assert main(["check", str(out)]) == 0


def test_a_speaker_held_out_in_one_source_is_not_trained_on(tmp_path, out, merge):
    paths = [sources.kaldi(tmp_path / "a"), write_table(tmp_path / "b", CORPUS[3:])]
    assert "3 clips of 13 to test" in merge(paths)
    assert read_clips(out, "test") == sorted(2 * expected(PARTS["test"]))
    assert read_clips(out, "valid") == sorted(2 * expected(PARTS["dev"]))
    assert "Moved" not in merge(paths, "--separate-speakers", "--overwrite")
    assert read_clips(out, "test") == expected(PARTS["test"])


def test_splits_of_one_corpus_stay_one_corpus(tmp_path, out, merge):
    root = sources.common_voice(tmp_path / "in")
    merge([root / "train.tsv", root / "dev.tsv"])
    assert {path.stem for path in out.glob("*.tsv")} == {"train", "valid"}
    assert read_clips(out, "valid") == expected(PARTS["dev"])


def test_a_prepared_folder_can_be_a_source(tmp_path, out, merge):
    first = tmp_path / "first"
    assert main(["prepare", str(sources.librispeech(tmp_path / "in")), str(first)]) == 0
    merge([first, write_table(tmp_path / "more", CORPUS[:6])])
    assert read_clips(out, "train_first") == expected(CORPUS[:6])
    assert read_clips(out, "test") == expected(CORPUS[9:])


def test_options_that_would_do_nothing_are_refused(tmp_path, merge):
    a, b = sources.kaldi(tmp_path / "a"), sources.nemo(tmp_path / "b")
    assert "given twice" in merge([a, a], status=1)
    assert "none of the sources" in merge([a, b], "--for", tmp_path, status=1)
    assert "its own validation split" in merge([a, b], "--seed", 1, status=1)
    assert "for several sources" in merge([a], "--separate-speakers", status=1)


_CORPUS = st.dictionaries(st.sampled_from("abcdef"), st.sampled_from(["", "", "valid", "test"]))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(_CORPUS, min_size=2, max_size=4))
def test_no_speaker_is_in_two_splits_and_no_clip_is_lost(corpora):
    clips = [
        Clip(f"{n}{speaker}{k}", f"{n}{speaker}{k}", "", speaker, split, f"c{n}")
        for n, corpus in enumerate([*corpora, {"y": "", "z": ""}])
        for speaker, split in corpus.items()
        for k in range(2)
    ]
    splits = merge_splits(clips, SplitOptions(), Findings())
    roles = defaultdict(set)
    for role in ("train", "valid", "test"):
        for clip in splits.get(role, []):
            roles[clip.speaker].add(role)
    assert all(len(own) == 1 for own in roles.values())
    parts = [clip.audio for name, own in splits.items() if "_" in name for clip in own]
    assert sorted(parts) == sorted(clip.audio for clip in clips)
    assert splits["train"]
    assert splits["valid"]
