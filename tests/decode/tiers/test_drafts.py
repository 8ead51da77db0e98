"""New ELAN files and TextGrids: what other readers find in them, and what `prepare` does."""

import shutil
import subprocess
from pathlib import Path

import pympi
import pytest
import soundfile

from tests.decode.models import write_audio
from tests.decode.tiers.support import ODD, SPEECH, both, correct, read, speak, texts, write

pytestmark = pytest.mark.filterwarnings("ignore:Parsing unknown version")
UTTERANCES = [(0.25, 1.8, "one two"), (2.75, 4.3, "three hm"), (5.75, 7.3, "two one")]


@both
def test_a_draft_has_utterances_words_and_doubts(draft):
    tiers = read(draft)
    assert list(tiers) == ["utterances", "words", "doubtful", "w2v"]
    assert tiers["utterances"] == UTTERANCES
    assert tiers["words"] == [(start, round(start + 0.3, 2), word) for start, word in SPEECH]
    assert tiers["doubtful"] == [(3.5, 3.8, "hm (20%)")]


@both
def test_a_real_networks_words_are_written_and_filled_in(w2v, oracle, tmp_path, suffix):
    audio = write_audio(tmp_path / "a.wav", 2)
    out = w2v("transcribe", oracle.folder, audio, "--format", suffix)[1]
    (path := tmp_path / f"a.{suffix}").write_text(out, "utf-8")
    assert read(path)["words"] == [(start, end, word) for word, start, end in oracle.words(audio)]
    path.unlink()
    write(path, {"tx": [(0, 1, "known"), (1, 2, "")]}, seconds=2)
    assert w2v("transcribe", oracle.folder, path, "--output-dir", tmp_path / "out")[0] == 0
    heard = oracle.text(soundfile.read(audio, dtype="float32", start=16000)[0])
    assert texts(tmp_path / "out" / path.name, "tx") == ["known", heard]


def test_speech_without_pauses_is_cut_short(run):
    speak(Path("a.wav"), [(n / 2, "one") for n in range(60)], seconds=30)
    run("transcribe", "a.wav", "--format", "eaf", "--output-dir", ".")
    utterances = read("a.eaf")["utterances"]
    assert sum(len(text.split()) for _, _, text in utterances) == 60
    assert all(1 < end - start <= 12 for start, end, _ in utterances)


def test_elan_finds_the_recording_and_text_stays_text(run, prepared):
    audio = speak(Path('my rec/a&b "é" 100%25.wav'), [(1, '<é&"猫\x01>')])
    for suffix in ("eaf", "TextGrid"):
        run("transcribe", audio, "--format", suffix, "--output-dir", f"drafts/{suffix}")
        assert texts(f"drafts/{suffix}/{audio.stem}.{suffix}", "utterances") == [ODD]
    eaf = pympi.Eaf(f"drafts/eaf/{audio.stem}.eaf")
    assert eaf.media_descriptors == [
        {
            "MEDIA_URL": f"file://{audio.absolute()}",
            "MIME_TYPE": "audio/x-wav",
            "RELATIVE_MEDIA_URL": f"../../{audio}",
        }
    ]
    assert eaf.properties == [("lastUsedAnnotationId", str(len(eaf.annotations)))]
    correct(Path(f"drafts/eaf/{audio.stem}.eaf"), "utterances", ODD, "plain")
    assert prepared("drafts/eaf")[0] == ["plain"]


@both
def test_prepare_takes_utterances_and_counts_those_not_corrected(draft, prepared):
    correct(draft, "utterances", "three hm", "three four")
    clips, report = prepared()
    assert clips == ["one two", "three four", "two one"]
    assert f"as a model wrote them: 2 segments (2 in {draft})" in report
    assert "speaker" not in report.partition("train")[2].split("\n")[0]


@both
def test_a_correction_among_the_words_is_not_lost(draft, prepared):
    correct(draft, "words", "hm", "four")
    correct(draft, "words", "one", "won")
    correct(draft, "utterances", "one two", "one too")
    clips, report = prepared()
    assert clips == ["one too", "three four", "two one"]
    assert "Corrected on the tier of words only" in report and "Corrected in two ways" in report


@both
def test_the_utterances_may_get_their_speakers_name(draft, prepared):
    draft.write_text(
        draft.read_text()
        .replace('TIER_ID="utterances"', 'TIER_ID="Ana"')
        .replace('name = "utterances"', 'name = "Ana"')
    )
    clips, report = prepared()
    assert len(clips) == 3 and "1 speaker" in report and "wrote them: 3 segments" in report


@both
def test_an_alignment_is_read_back_without_what_did_not_match(run, prepared, suffix):
    speak(Path("in/talk.wav"), SPEECH)
    run("align", "in/talk.wav", "--format", suffix, "A b, c.", "--output-dir", "in")
    assert texts(f"in/talk.{suffix}", "not in the text") == ["speech"] * 3
    assert read(f"in/talk.{suffix}")["utterances"][1] == (2.75, 3.4, "c.")
    clips, report = prepared()
    assert clips == ["a b", "c"] and "as a model wrote" not in report
    run(
        "align",
        "in/talk.wav",
        "a b c d e f g",
        "--format",
        suffix,
        "--output-dir",
        "in",
        "--overwrite",
    )
    assert texts(f"in/talk.{suffix}", "not spoken") == ["g"]
    assert prepared()[0] == ["a b", "c d", "e f"]


@pytest.mark.parametrize("options", [(), ("--tier", "words")])
def test_words_without_utterances_are_grouped_around_other_speech(run, prepared, options):
    speak(Path("in/talk.wav"), SPEECH)
    words = [(0.5, 0.8, "a"), (1, 1.3, "b"), (1.7, 2, "c"), (4, 4.2, "天"), (4.2, 4.4, "河")]
    write(Path("in/talk.TextGrid"), {"words": words, "not in the text": [(1.4, 1.6, "speech")]})
    assert prepared("in", *options)[0] == ["a b", "c", "天河"]


@pytest.mark.skipif(not shutil.which("praat"), reason="needs Praat")
@pytest.mark.parametrize("suffix", ["TextGrid"])
def test_praat_opens_corrects_and_saves_a_draft(draft, prepared):
    script = f"""Read from file: "{draft.absolute()}"
        Set interval text: 1, 4, "tři " + "čtyři"
        Save as short text file: "{draft.absolute()}"
    """
    Path("edit.praat").write_text(script, "utf-8")
    subprocess.run(["praat", "--no-pref-files", "--run", "edit.praat"], check=True)
    clips, report = prepared()
    assert clips == ["one two", "tři čtyři", "two one"] and "wrote them: 2 segments" in report


def test_the_utterances_most_worth_correcting_are_listed_over_all_files(run):
    speak(Path("in/a.wav"), SPEECH)
    speak(Path("in/b.wav"), [(62, "hm"), (62.5, "eh"), (65, "one")], seconds=66)
    lines = run("transcribe", "in", "--to-correct", 2).partition("effort:\n")[2].splitlines()
    assert lines == [
        "  in/b.wav  00:01:01.750 - 00:01:03.300  1.4 of 2 wrong  hm eh",
        "  in/a.wav  00:00:02.750 - 00:00:04.300  1.0 of 2 wrong  three hm",
    ]
    assert "worth" not in run("transcribe", "in")
    options = "in", "--format", "eaf", "--output-dir", "out", "--overwrite"
    assert "effort:\n  out/b.eaf  00:01:01.750" in run("transcribe", *options)
    assert "worth" not in run("transcribe", *options, "--to-correct", 0)
