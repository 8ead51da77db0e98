import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prepare import sources
from tests.prepare.sources import CORPUS, expected, read_clips, write_clips, write_csv
from w2v_plugin.prepare import Clip, SplitOptions
from w2v_plugin.prepare.report import Findings
from w2v_plugin.prepare.splits import make_splits


def clips_of(sizes):
    return [
        Clip(f"{speaker}-{n}.wav", f"text {speaker} {n}", "", str(speaker))
        for speaker, size in enumerate(sizes)
        for n in range(size)
    ]


def held_out(clips, **options):
    return {clip.audio for clip in make_splits(clips, SplitOptions(**options), Findings())["valid"]}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(1, 30), min_size=2, max_size=20), st.floats(0.01, 0.99), st.integers())
def test_every_clip_is_in_one_split_and_no_speaker_in_two(sizes, share, seed):
    clips = clips_of(sizes)
    splits = make_splits(clips, SplitOptions(share, seed), Findings())
    train, valid = splits["train"], splits["valid"]
    assert sorted(clip.audio for clip in train + valid) == sorted(clip.audio for clip in clips)
    assert not {clip.speaker for clip in train} & {clip.speaker for clip in valid}


def test_the_split_follows_the_seed_and_not_the_order():
    clips = clips_of([10] * 50)
    assert len(held_out(clips)) == 50
    assert len(held_out(clips, valid_share=0.3)) == 150
    assert held_out(clips, seed=1) == held_out(clips[::-1], seed=1) != held_out(clips, seed=2)


def test_a_large_corpus_holds_out_no_more_than_validation_needs():
    assert len(held_out(clips_of([100] * 400))) == 3000


def test_two_speakers_cost_half_unless_ignored():
    clips, findings = clips_of([50, 50]), Findings()
    assert len(make_splits(clips, SplitOptions(), findings)["valid"]) == 50
    assert "--ignore-speakers" in findings.notes[0]
    assert len(held_out(clips, ignore_speakers=True)) == 10


def test_without_speakers_no_sentence_is_in_both():
    clips = [Clip(f"{n}.wav", f"sentence {n % 20}", "") for n in range(100)]
    splits = make_splits(clips, SplitOptions(), Findings())
    assert len(splits["valid"]) == 10
    assert not {clip.text for clip in splits["train"]} & {clip.text for clip in splits["valid"]}


@pytest.fixture
def table(tmp_path):
    def write(splits):
        write_clips(tmp_path)
        rows = [
            (f"{u.name}.wav", u.written, u.speaker, splits[n // 3]) for n, u in enumerate(CORPUS)
        ]
        return write_csv(tmp_path / "t.csv", [("path", "text", "speaker", "Split"), *rows])

    return write


def test_a_split_column_in_any_spelling(table, out, prepare):
    report = prepare(table(["Training", "", "Validation set", "../Noisy room"]))
    assert read_clips(out, "train") == expected(CORPUS[:6])
    assert read_clips(out, "valid") == expected(CORPUS[6:9])
    assert read_clips(out, "noisy_room") == expected(CORPUS[9:])
    assert "so put in train" in report


def test_validation_comes_out_of_train_and_leaves_test_alone(table, out, prepare):
    assert "by speaker" in prepare(table(["train", "train", "train", "test"]))
    assert read_clips(out, "test") == expected(CORPUS[9:])
    assert read_clips(out, "valid") in [expected(CORPUS[n : n + 3]) for n in (0, 3, 6)]
    assert read_clips(out, "train", "valid") == expected(CORPUS[:9])


def test_the_split_column_can_be_switched_off(table, out, prepare):
    assert "No split is named train" in prepare(table(["test"] * 4))
    prepare(table(["test"] * 4), "--split-column", "none", "--overwrite")
    assert read_clips(out, "train", "valid") == expected()
    assert not list(out.glob("test.*"))


def test_split_options_are_not_ignored_where_the_source_has_splits(tmp_path, refusal):
    assert "has its own splits" in refusal(sources.nemo(tmp_path / "in"), "--valid-share", 0.2)
