"""What `prepare` uses of a draft or a filled copy, and that it lists all the rest."""

import re
from pathlib import Path

import pympi
import pytest

from tests.decode.tiers.support import SPEECH, both, correct, read, rewrite, speak, texts, write
from tests.decode.tiers.test_filling import FILLED, SEGMENTS

pytestmark = pytest.mark.filterwarnings("ignore:Parsing unknown version")
ROOT = "--audio-root", "in"
DRAFTED = ["one two", "three hm", "two one"]


def cited(report, heading):
    """Returns the lines of a file around the one that the report cites under a heading."""
    path, line = re.search(rf"{heading}.*: (\S+):(\d+)$", report, re.M).groups()
    return " ".join(Path(path).read_text("utf-8").splitlines()[int(line) - 1 :][:2])


def write_scene(path, ben):
    """Writes two speakers' tiers under one parent, and a translation under each."""
    eaf = pympi.Eaf()
    eaf.add_linguistic_type("in", "Included_In")
    eaf.add_linguistic_type("sa", "Symbolic_Association", timealignable=False)
    eaf.add_tier("scene")
    eaf.add_annotation("scene", 0, 8000, "kitchen")
    for name, start, text in (("tx@Ana", 400, ""), (ben, 2800, "his words")):
        part = name.partition("@")[2] or None
        eaf.add_tier(name, "in", "scene", part=part)
        eaf.add_annotation(name, start, start + 1200, text)
        eaf.add_tier(f"ft {name}", "sa", name, part=part)
        eaf.add_ref_annotation(f"ft {name}", name, start + 1, "in English")
    eaf.to_file(str(path))
    return path


@pytest.mark.parametrize("suffix", ["eaf"])
def test_a_speaker_whose_tier_was_not_filled_is_still_read(talk, fill, prepared):
    fill(write_scene(talk, "tx@Ben"), "--tier", "tx@Ana")
    clips, report = prepared("out")
    assert clips == ["one two", "his words"]
    unread = re.search("Tiers with text that are not read.*", report)[0]
    assert re.findall("'(.*?)'", unread) == ["scene", "ft tx@Ana", "ft tx@Ben"]


@pytest.mark.parametrize("suffix", ["eaf"])
def test_a_sibling_with_its_own_segments_may_be_a_speaker(w2v, talk, fill):
    fill(write_scene(talk, "Ben"), "--tier", "tx@Ana")
    status, _, error = w2v("prepare", "out", "data")
    assert status == 1 and "--tier Ben" in error


@both
@pytest.mark.parametrize("name", ["Ge", "Tone"])
def test_a_name_alone_does_not_rule_a_speaker_out(w2v, talk, fill, name):
    write(talk, {"Ana": FILLED[:1], name: FILLED[1:]})
    fill(talk, "--tier", "Ana", command="align")
    status, _, error = w2v("prepare", "out", "data", *ROOT)
    assert status == 1 and f"--tier {name}" in error


@both
@pytest.mark.parametrize("label", ["four", "four (20%)"])
def test_a_correction_among_the_doubts_is_listed_until_the_text_has_it(draft, prepared, label):
    assert "'doubtful'" not in prepared()[1]
    correct(draft, "doubtful", "hm (20%)", label)
    assert label in cited(prepared()[1], "Written on the tier 'doubtful'")
    correct(draft, "utterances", "three hm", "three four")
    assert "'doubtful'" not in prepared()[1]


@both
def test_words_without_records_are_compared_with_the_text(draft, prepared):
    rewrite(draft, {"w2v": None, "doubtful": None})
    clips, report = prepared()
    assert clips == DRAFTED and "differ" not in report
    correct(draft, "words", "three", "four")
    clips, report = prepared()
    assert clips == DRAFTED and "four" in cited(report, "Its words differ from the text")


@both
def test_a_word_added_to_a_lengthened_utterance_is_listed(draft, prepared):
    tiers = read(draft)
    utterances = [*tiers["utterances"][:2], (5.75, 7.9, "two one")]
    rewrite(draft, {"utterances": utterances, "words": [*tiers["words"], (7.4, 7.8, "more")]})
    assert "more" in cited(prepared()[1], "Its words differ from the text")
    correct(draft, "utterances", "two one", "two one more")
    assert "differ" not in prepared()[1]


@both
def test_a_corrected_word_does_not_cost_those_that_were_not_aligned(talk, fill, prepared):
    copy = fill(write(talk, {"tx": [(0.4, 1.5, "a b c"), (2.8, 4, "天 河")]}), command="align")
    correct(copy, "w2v words: tx", "b", "d")
    correct(copy, "w2v words: tx", "河", "山")
    clips, report = prepared("out", *ROOT)
    assert clips == ["a b c", "天山"]
    assert "a b c" in cited(report, "Corrected on a tier that lacks some words")


@both
@pytest.mark.parametrize(("pause", "is_warned"), [(0.05, True), (0.6, False)])
def test_running_speech_cut_into_words_is_warned_of(talk, prepared, pause, is_warned):
    speak(Path("in/talk.wav"), SPEECH, seconds=30)
    write(talk, {"words": [(n, n + 1 - pause, "word") for n in range(25)]}, seconds=30)
    assert ("cut into single words" in prepared()[1]) == is_warned


@both
def test_a_folder_of_annotations_shows_the_format(run, talk):
    assert "such as --format eaf" in run("transcribe", "in", "--output-dir", "out", status=1)
    write(talk, {"tx": SEGMENTS})
    run("transcribe", "in", "--output-dir", "out")
    assert read(f"out/{talk.name}")["tx"] == FILLED


@both
def test_a_copy_below_its_original_is_offered_as_the_source(w2v, talk, fill, prepared):
    fill(write(talk, {"tx": SEGMENTS}), folder="in/drafts")
    error = w2v("prepare", "in", "data")[2]
    assert "Remove" not in error
    words = re.search(r"as the source, such as (\S+) with (\S+) (\w+)", error).groups()
    assert prepared(*words)[0] == ["mine é", *DRAFTED[1:]]


@both
def test_align_takes_the_tier_that_transcribe_would(talk, fill):
    copy = fill(write(talk, {"tx": FILLED[:1], "ft": [(0.4, 1.5, "a b")]}), command="align")
    assert texts(copy, "w2v words: tx") == ["Mine,", "é"] and "w2v: ft" not in read(copy)


@both
def test_only_marked_segments_count_as_silent(talk, fill, caplog):
    fill(write(talk, {"tx": [*SEGMENTS[:2], (4.5, 5.5, "")]}))
    assert ("heard nothing in 1 empty one." in caplog.text) == (talk.suffix == ".eaf")
    assert caplog.text.count("heard nothing") == (talk.suffix == ".eaf")
