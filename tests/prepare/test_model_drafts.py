"""A model's uncorrected text never takes the place of a person's, and is no reference."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.decode.tiers.support import ToneRecognizer, correct, speak
from tests.prepare.fieldwork import TALK, files_of, texts, write_eaf
from tests.prepare.sources import write_text
from w2v_plugin.decode.recognizer import Recognizer

DATA, HUMAN, DRAFT = Path("data"), Path("in/talk.eaf"), Path("drafts/talk.eaf")
# The model hears nothing in each speaker's last turn, and one word that nobody has labelled.
HEARD = [(0.4, "one"), (2.4, "two"), (4.4, "three"), (6.4, "hm"), (14, "eh")]
ANA, BEN = ([text for _, _, text in TALK[x]] for x in ("ana", "ben"))


def record(path, words):
    """A recording with some noise, so that no two clips have the same sound."""
    sound = soundfile.read(speak(path, words, seconds=16))[0]
    noise = np.random.default_rng(len(path.name)).uniform(-0.01, 0.01, len(sound))
    soundfile.write(path, sound + noise, 16000)
    return path


@pytest.fixture
def run(w2v, monkeypatch, tmp_path):
    """Runs a command in `tmp_path`, where a labelled recording lies, and returns its report."""
    monkeypatch.setattr(Recognizer, "load", lambda *_, **__: ToneRecognizer())
    monkeypatch.chdir(tmp_path)
    record(HUMAN.with_suffix(".wav"), HEARD)
    write_eaf(HUMAN.absolute(), TALK)

    def command(*words):
        status, report, error = w2v(*words)
        assert status == 0, error
        return report

    return command


def transcribe(run, audio="in/talk.wav", folder="drafts"):
    Path(folder, f"{Path(audio).stem}.eaf").unlink(missing_ok=True)
    options = "--device", "cpu", "--format", "eaf"
    run("transcribe", "model", audio, *options, "--output-dir", folder)


@pytest.fixture
def drafted(run):
    """A prepared recording, in which Ben is held out, and a newer draft of it."""
    run("prepare", "in", DATA, "--seed", 1)
    transcribe(run)


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("folder", ["drafts", "in"])
def test_a_draft_adds_only_what_nobody_has_labelled(folder, has_record, run):
    run("prepare", "in", DATA, "--seed", 1)
    if not has_record:
        (DATA / "clips.jsonl").unlink()
    held = files_of(DATA, "valid")
    transcribe(run, folder=folder)
    for _ in range(2):
        report = run("prepare", folder, DATA, "--add")
        assert files_of(DATA, "valid") == held and "(a model's uncorrected draft" in report
        assert texts(DATA, "train") == [*ANA, "eh"]


@pytest.mark.parametrize("is_in_place", [True, False])
def test_corrections_in_a_draft_count_and_the_rest_stays(is_in_place, drafted, run):
    correct(DRAFT, "utterances", "two", "ben won")
    data = DATA
    for _ in range(2):
        words = [DRAFT, data, "--add"] if is_in_place else [data, DRAFT, data := Path(f"{data}x")]
        assert "Left out 3 (a model's uncorrected draft" in run("prepare", *words)
        assert texts(data, "valid") == ["ben won", *BEN[1:]]
        assert sorted(texts(data, "train")) == sorted([*ANA, "eh"])


def test_a_correction_does_not_replace_a_neighbour_that_it_cuts_into(run):
    write_eaf(HUMAN.absolute(), {"ben": [(0, 5, "ben one"), (6.5, 14.2, "ben long")]})
    run("prepare", "in", DATA, "--valid-share", 0)
    before = texts(DATA, "train")
    transcribe(run)
    correct(DRAFT, "utterances", "eh", "ah")
    run("prepare", DRAFT, DATA, "--add")
    assert texts(DATA, "train") == [*before, "ah"]


def test_the_older_file_still_counts_for_all_but_the_corrections(drafted, run):
    write_eaf(HUMAN.absolute(), TALK | {"ana": [(0, 1, "ana won"), *TALK["ana"][1:]]})
    correct(DRAFT, "utterances", "two", "ben won")
    run("prepare", DRAFT, DATA, "--add")
    run("prepare", "in", DATA, "--add")
    assert texts(DATA, "train") == ["ana won", *ANA[1:], "eh"]
    assert texts(DATA, "valid") == ["ben won", *BEN[1:]]


@pytest.mark.parametrize("edited", ["nowhere", "in the draft", "in the data folder"])
def test_a_later_draft_replaces_a_draft_that_nobody_has_edited(edited, drafted, run):
    run("prepare", DRAFT, DATA, "--add")
    if edited == "in the draft":
        correct(DRAFT, "utterances", "eh", "ah")
        run("prepare", DRAFT, DATA, "--add")
    elif edited == "in the data folder":
        for path, line in ((DATA / "train.ltr", "a h |"), (DATA / "train.wrd", "ah")):
            write_text(path, [*path.read_text().splitlines()[:-1], line])
    record(HUMAN.with_suffix(".wav"), [*HEARD[:-1], (14, "one")])
    transcribe(run)
    run("prepare", DRAFT, DATA, "--add")
    assert texts(DATA, "train") == [*ANA, "one" if edited == "nowhere" else "ah"]


def test_overwriting_makes_no_draft_a_reference(drafted, run):
    held = files_of(DATA, "valid")
    run("prepare", "in", DRAFT, DATA, "--overwrite")
    assert files_of(DATA, "valid") == held and texts(DATA, "train") == [*ANA, "eh"]


@pytest.mark.parametrize("seed", range(3))
def test_drafts_are_not_chosen_for_validation(seed, run):
    transcribe(run, record(Path("drafts/other.wav"), HEARD))
    run("prepare", "in", "drafts", DATA, "--seed", seed)
    assert texts(DATA, "valid") in (ANA, BEN)
    correct(Path("drafts/other.eaf"), "utterances", "two", "too")
    run("prepare", "drafts", "alone", "--seed", seed)
    assert texts(Path("alone"), "valid") == ["too"]
