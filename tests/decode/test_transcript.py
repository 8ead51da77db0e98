import csv
import html
import io
import json
import re
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from w2v_plugin.decode.transcript import Transcript, Word, json_line, subrip, table_row, webvtt

odd_text = st.text(st.sampled_from("=+-@\"' \t\r\n\x1b\x85\u2028\udce9a猫"), max_size=6)


def transcript(*words, duration=4000.0):
    words = tuple(Word(*word, 0.5) for word in words)
    return Transcript(" ".join(word.text for word in words), words, duration)


def test_subtitles_worked_by_hand():
    spoken = transcript(("a", 1.0, 1.2), ("b", 1.4, 2.0), ("c", 3599.9996, 3601.0), duration=3601.2)
    assert subrip(spoken) == (
        "1\n00:00:01,000 --> 00:00:02,500\na b\n\n2\n01:00:00,000 --> 01:00:01,200\nc\n\n"
    )
    assert webvtt(spoken) == (
        "WEBVTT\n\n00:00:01.000 --> 00:00:02.500\na b\n\n01:00:00.000 --> 01:00:01.200\nc\n\n"
    )


def test_silence_has_no_cues():
    assert (subrip(transcript()), webvtt(transcript())) == ("", "WEBVTT\n\n")


@pytest.mark.parametrize("step", [0.1, 0.7])
def test_unbroken_speech_becomes_short_cues_that_do_not_overlap(step):
    spoken = transcript(*((f"w{i}", i * step, (i + 0.5) * step) for i in range(70)))
    cues = [block.split("\n") for block in subrip(spoken).strip().split("\n\n")]
    assert " ".join(line for cue in cues for line in cue[2:]) == spoken.text
    assert all(len(cue) <= 4 and max(map(len, cue[2:])) <= 42 for cue in cues)
    times = [float(time[6:].replace(",", ".")) for cue in cues for time in cue[1].split(" --> ")]
    assert times == sorted(times)
    assert max(end - start for start, end in zip(times[::2], times[1::2], strict=True)) <= 7.5


@pytest.mark.parametrize(
    "text", ["<unk>", "<b>x</b>", "-->", "{\\an8}", "{\\p1}a", "a\\hb", "a\\Nb", "&lt;", "R&D"]
)
def test_markup_in_a_word_stays_text(text):
    spoken = transcript((text, 0.0, 1.0))
    vtt, srt = webvtt(spoken).split("\n")[3], subrip(spoken).split("\n")[2]
    assert html.unescape(vtt) == text and not re.search("[<>]", vtt)
    assert unicodedata.normalize("NFKC", srt) == text and not re.search(r"[<>{}\\]|&\w+;", srt)


@settings(derandomize=True)
@given(odd_text, odd_text)
def test_a_row_is_one_line_of_cells_that_are_not_formulas(path, text):
    line = table_row(path, text)
    assert len(line.encode().decode().splitlines()) == 1 and "\x1b" not in line
    (cells,) = csv.reader(io.StringIO(line), delimiter="\t")
    assert len(cells) == 2
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


def test_a_guarded_path_names_the_same_file_and_plain_cells_are_unchanged():
    assert table_row("=a.wav", "=1+1", "l'è", 3) == "./=a.wav\t'=1+1\tl'è\t3\n"


@settings(derandomize=True)
@given(odd_text, odd_text)
def test_json_keeps_any_text_exactly_on_one_line(path, text):
    (line,) = json_line(path, transcript((text, 0.1, 0.2))).encode().decode().splitlines()
    assert json.loads(line) == {
        "format": 1,
        "audio": path,
        "duration": 4000.0,
        "text": text,
        "words": [{"word": text, "start": 0.1, "end": 0.2, "confidence": 0.5}],
    }
