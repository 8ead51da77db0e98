"""`w2v align` and `Recognizer.align`, against transformers' word times and other tools' readers."""

import json
import re
from itertools import groupby
from pathlib import Path

import numpy as np
import pysubs2
import pytest
from praatio import textgrid

from tests.decode.models import write_audio
from w2v_plugin import InputError, Recognizer
from w2v_plugin.cli.destinations import Job, rendered
from w2v_plugin.decode import transcript
from w2v_plugin.decode.transcript import AlignedWord, Alignment, subrip


@pytest.fixture
def audio(tmp_path):
    return write_audio(tmp_path / "my talk.wav", seconds=2)


def test_the_models_own_text_gets_its_own_times(w2v, oracle, audio, tmp_path):
    expected = [(f"“{word.title()},”", start, end) for word, start, end in oracle.words(audio)]
    text = "\r\n".join(word for word, _, _ in expected)
    (tmp_path / "text.txt").write_bytes(text.encode("utf-16"))
    status, out, _ = w2v("align", oracle.folder, audio, tmp_path / "text.txt", "--format", "jsonl")
    record, heard = (
        json.loads(out),
        json.loads(w2v("transcribe", oracle.folder, audio, "--format", "jsonl")[1]),
    )
    assert status == 0 and len(expected) > 3 and record["text"] == " ".join(text.split())
    assert [(x["word"], x["start"], x["end"]) for x in record["words"]] == expected
    assert record.keys() == {*heard, "extra"} and record["duration"] == 2
    frames = np.exp(oracle.log_probs(audio))
    for word in record["words"]:  # its confidence is the probability of its least sure symbol
        runs = groupby(frames[round(50 * word["start"]) : round(50 * word["end"])], np.argmax)
        least = min(np.max(list(run)) for symbol, run in runs if symbol)
        assert word["confidence"] == pytest.approx(least, abs=1e-3)

    rows = [x.split("\t") for x in w2v("align", oracle.folder, audio, text)[1].splitlines()]
    assert [(word, float(start), float(end)) for start, end, _, word in rows] == expected
    words = Recognizer.load(oracle.folder).align(audio.read_bytes(), text).words
    assert [(x.text, round(x.start, 2), round(x.end, 2)) for x in words] == expected


def test_the_unmatched_shares_get_a_verdict(w2v, oracle, audio, caplog):
    w2v("align", oracle.folder, audio, oracle.text(audio))
    assert caplog.messages[-2:] == [
        "Unmatched: 0.0% of the words, and 0.0% of the recording.",
        "As a rule of thumb, under 5% of each is fine.",
    ]
    # Two words could be stretched over all that a random model hears in a short recording.
    long = write_audio(audio.with_name("long.wav"), seconds=8)
    for recording, text, figures in (
        (long, " ".join(oracle.text(long).split()[:2]), r"0.0% .* \d\d.\d%"),
        (audio, "abc " * 100, r"\d\d.\d% of the w"),
    ):
        w2v("align", oracle.folder, recording, text)
        assert re.match(f"Unmatched: {figures}", caplog.messages[-2])
        assert "calls for a look" in caplog.messages[-1]


def test_text_that_cannot_fit_is_reported(w2v, oracle, audio, caplog):
    status, out, _ = w2v("align", oracle.folder, audio, "abc " * 100)
    assert status == 0 and "\tnot spoken" in out and "not spoken: abc abc" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("my notes.txt", "no such file"),
        ("a.srt", "times and markup"),
        ("my talk.wav", "The order is"),
    ],
)
def test_a_wrong_text_argument_is_refused(w2v, oracle, audio, monkeypatch, text, cause):
    monkeypatch.chdir(audio.parent)
    (audio.parent / "a.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\nab\n")
    status, out, error = w2v("align", oracle.folder, audio, text)
    assert status == 1 and not out and cause in error


@pytest.mark.parametrize("text", ["abc cab 3.50", "abc and/or cab", "abcab天", "cab abc.cab"])
def test_quoted_words_are_no_path_and_fit_no_audio_without_a_frame(w2v, oracle, tmp_path, text):
    audio = write_audio(tmp_path / "a.wav", 0.01)
    record = json.loads(w2v("align", oracle.folder, audio, text, "--format", "jsonl")[1])
    assert record["text"] == text and not any(word["spoken"] for word in record["words"])


def test_html_is_no_part_of_the_text(w2v, oracle, audio):
    texts = "AB CA B", '<font color="red">AB</font> C&#65;<br>B'
    plain, tagged = (w2v("align", oracle.folder, audio, text)[:2] for text in texts)
    assert plain == tagged and plain[0] == 0
    status, _, error = w2v("align", oracle.folder, audio, texts[0], "--encoding", "cp1252")
    assert status == 1 and "--encoding is for a text file" in error


def test_bad_arguments_in_python(oracle, audio):
    recognizer = Recognizer.load(oracle.folder)
    with pytest.raises(TypeError, match="one recording"):
        recognizer.align([audio], "ab")
    with pytest.raises(InputError, match=r"lost\.wav"):
        recognizer.align("lost.wav", "ab")
    with pytest.raises(InputError, match="over the limit"):
        recognizer.align(audio, "ab " * 700_000)


WORDS = (
    AlignedWord("Well", 0.0, 0.0, 0.0, False),
    AlignedWord('"Say', 0.5, 0.8, 0.9, True),
    AlignedWord("—", 0.8, 0.8, 1.0, True),
    AlignedWord("=<i>", 0.8, 1.2, 0.5, True),
    AlignedWord("never", 1.2, 1.2, 0.0, False),
    AlignedWord("said", 1.2, 1.2, 0.0, False),
    AlignedWord("天", 4.0, 4.2, 1.0, True),
    AlignedWord("河。", 4.3, 5.0, 1.0, True),
)
RESULT = Alignment('Well "Say — =<i> never said 天河。', WORDS, 5.0, ((2.0, 3.5),))


def test_praatio_reads_the_textgrid(tmp_path):
    (tmp_path / "a.TextGrid").write_bytes(rendered("textgrid", Job("a.wav", Path()), RESULT))
    grid = textgrid.openTextgrid(tmp_path / "a.TextGrid", includeEmptyIntervals=True)
    assert grid.tierNames == (
        "words",
        "not in the text",
        "not spoken",
        "utterances",
        "doubtful",
        "w2v",
    )
    assert grid.validate() and {x.name: list(map(tuple, x.entries)) for x in grid.tiers[:4]} == {
        "words": [
            *((0, 0.5, ""), (0.5, 0.8, '"Say'), (0.8, 1.2, "=<i>"), (1.2, 4, "")),
            *((4, 4.2, "天"), (4.2, 4.3, ""), (4.3, 5, "河。")),
        ],
        "not in the text": [(0, 2, ""), (2, 3.5, "speech"), (3.5, 5, "")],
        "not spoken": [(0, "Well"), (1.2, "never said")],
        "utterances": [
            *((0, 0.25, ""), (0.25, 1.6, '"Say — =<i>'), (1.6, 3.75, ""), (3.75, 5, "天河。")),
        ],
    }


def test_subtitles_have_what_was_spoken():
    cues = pysubs2.SSAFile.from_string(subrip(RESULT), "srt")
    assert [(x.start, x.text) for x in cues] == [(500, '"Say — =＜i＞'), (4000, "天河。")]


def test_the_ctm_and_the_table():
    assert transcript.ctm("a/my talk.wav", RESULT).splitlines()[:2] == [
        'my_talk 1 0.50 0.30 "Say 0.900',
        "my_talk 1 0.80 0.40 =<i> 0.500",
    ]
    assert transcript.word_table(RESULT).splitlines()[3:5] == [
        "0.80\t1.20\t0.500\t'=<i>",
        "1.20\t1.20\t0.000\tnever\tnot spoken",
    ]
