"""What someone has written into an annotation file survives `transcribe` and `align`."""

from pathlib import Path

import pytest
from praatio import textgrid

from tests.decode.tiers.support import (
    SPEECH,
    ToneRecognizer,
    both,
    correct,
    read,
    rewrite,
    speak,
    texts,
    write,
)
from tests.decode.tiers.test_filling import FILLED, SEGMENTS, toolbox

pytestmark = pytest.mark.filterwarnings("ignore:Parsing unknown version")
KEPT = "Kept 1 file with corrections"


def moved(cues):
    return [(0.45, *cues[0][1:]), *cues[1:]]


EDITS = {
    "text": lambda path: correct(path, "utterances", "one two", "mine"),
    "word": lambda path: correct(path, "words", "hm", "four"),
    "doubt": lambda path: correct(path, "doubtful", "hm (20%)", "four (20%)"),
    "boundary": lambda path: rewrite(path, {"utterances": moved(read(path)["utterances"])}),
    "word's boundary": lambda path: rewrite(path, {"words": moved(read(path)["words"])}),
    "deletion": lambda path: rewrite(path, {"utterances": read(path)["utterances"][1:]}),
    "new tier": lambda path: rewrite(path, {"notes": []}),
    "no records": lambda path: rewrite(path, {"w2v": None}),
    "damage": lambda path: path.write_bytes(path.read_bytes()[:-99]),
}


@both
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_draft_is_never_replaced(run, draft, suffix, edit):
    EDITS[edit](draft)
    before = draft.read_bytes()
    for source in ("in", "in/talk.wav"):
        for more in ([], ["--overwrite"]):
            said = run("transcribe", source, "--format", suffix, "--output-dir", "in", *more)
            assert KEPT in said and "another --output-dir" in said and "--overwrite" not in said
    assert draft.read_bytes() == before


@both
@pytest.mark.parametrize("source", ["in", "in/talk.wav"])
def test_a_draft_that_was_only_saved_again_is_replaced(run, draft, suffix, source):
    rewrite(draft, {})
    speak(Path("in/talk.wav"), [(1, "three")])
    options = source, "--format", suffix, "--output-dir", "in"
    assert "--overwrite makes them anew" in run("transcribe", *options)
    assert "Kept" not in run("transcribe", *options, "--overwrite")
    assert texts(draft, "utterances") == ["three"]
    assert "never replaced" in run("transcribe", draft, "--output-dir", "in", status=1)


@both
def test_a_file_made_by_hand_is_kept_and_the_others_are_written(run, talk, suffix):
    before = write(talk, {"tx": SEGMENTS}).read_bytes()
    options = "--format", suffix, "--output-dir", "in", "--overwrite"
    assert KEPT in run("transcribe", "in/talk.wav", speak(Path("in/new.wav"), SPEECH), *options)
    assert KEPT in run("align", "in/talk.wav", "a b", *options)
    assert talk.read_bytes() == before and len(texts(f"in/new.{suffix}", "words")) == 6


@pytest.mark.parametrize("suffix", ["TextGrid"])
@pytest.mark.parametrize("edit", ["point", "boundary"])
def test_points_and_empty_intervals_are_work_too(run, draft, edit):
    if edit == "point":
        grid = textgrid.openTextgrid(str(draft), includeEmptyIntervals=True)
        grid.addTier(textgrid.PointTier("tones", [(1, "H*")], 0, 8))
        grid.save(str(draft), "long_textgrid", includeBlankSpaces=True)
    else:
        rewrite(draft, {"utterances": sorted([*read(draft)["utterances"], (2, 2.5, "")])})
    options = "--format", "textgrid", "--output-dir", "in", "--overwrite"
    assert KEPT in run("transcribe", "in/talk.wav", *options)


@both
@pytest.mark.parametrize("command", ["transcribe", "align"])
def test_a_copy_is_replaced_only_if_its_original_has_all_the_work(run, talk, fill, command):
    copy = fill(write(talk, {"tx": SEGMENTS, "notes": [(0.4, 1.5, "a")]}), command=command)
    options = "--output-dir", "out", "--overwrite"
    assert KEPT in run("transcribe", "in/talk.wav", "--format", talk.suffix[1:], *options)
    assert "Kept" not in run(command, talk, *options)
    correct(copy, "notes", "a", "b")
    assert KEPT in run(command, talk, *options) and texts(copy, "notes") == ["b"]


@pytest.mark.parametrize("suffix", ["eaf"])
@pytest.mark.parametrize("has_segments", [True, False])
def test_an_untouched_copy_with_dependent_tiers_is_replaced(run, talk, fill, has_segments):
    Path("in/talk.wav").rename("in/rec.wav")
    talk.write_text(toolbox(has_segments), "utf-8")
    fill(talk)
    assert "Transcribed 1 of 1" in run("transcribe", talk, "--output-dir", "out", "--overwrite")


@pytest.mark.parametrize("suffix", ["eaf"])
def test_a_correction_made_while_the_command_runs_is_kept(run, draft, monkeypatch):
    def stream(self, audio, **_):
        correct(draft, "utterances", "one two", "mine")
        return map(self._hear, audio)

    monkeypatch.setattr(ToneRecognizer, "stream", stream)
    options = "--format", "eaf", "--output-dir", "in", "--overwrite"
    assert KEPT in run("transcribe", "in", *options, status=1)
    assert texts(draft, "utterances")[0] == "mine"


@both
def test_a_users_tiers_with_our_names_stay_as_they_are(talk, fill):
    own = {"utterances": FILLED, "words": [(3, 3.3, "θɹiː")], "doubtful": [(3, 4, "ask Ana")]}
    tiers = read(fill(write(talk, own), command="align"))
    assert {name: tiers[name] for name in own} == own
    assert len(tiers["w2v words: utterances"]) == 6


@both
def test_notes_on_our_tiers_outlast_a_new_alignment(draft, fill):
    notes = [(0.5, 0.8, "a name?"), (3.4, 3.7, "a cough")]
    words = sorted([*read(draft)["words"], (7.4, 7.6, "added")])
    utterances = [(0.25, 1.8, "a b"), (2.75, 4.3, "c d"), (5.75, 7.7, "e f")]
    rewrite(draft, {"doubtful": notes, "words": words, "utterances": utterances})
    copy = fill(draft, command="align")
    assert read(copy)["doubtful"] == notes
    assert texts(copy, "words") == ["a", "b", "c", "d", "two", "one", "added"]
