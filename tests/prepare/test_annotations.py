"""Subtitles, TextGrids and ELAN files, written by other people's libraries where they can be."""

import re

import numpy as np
import pympi
import pysubs2
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from praatio import textgrid

from tests.prepare.sources import read_clips, read_rows, write_audio, write_text
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.annotation_formats import read_subtitles
from w2v_plugin.prepare.textgrid import TextGridFile

TURNS = {
    "Ana": [(0.5, 1.5, 'Où est la "petite" école française'), (4.0, 5.25, "Three")],
    "Ben": [(2.0, 3.5, "Two\nlines")],
}
CLIPS = {"où est la petite école française": (0.5, 1.5), "two lines": (2, 3.5), "three": (4, 5.25)}
BOTH = ("--tier", "Ana", "--tier", "b*")


def write_subtitles(path, label):
    subtitles = pysubs2.SSAFile()
    for start, end, text in sorted((*t[:2], label(n, t[2])) for n in TURNS for t in TURNS[n]):
        subtitles.append(pysubs2.SSAEvent(int(1000 * start), int(1000 * end), text))
    subtitles.append(pysubs2.SSAEvent(5500, 5800, ""))
    subtitles.save(str(path))
    return path, ()


def srt(folder):
    return write_subtitles(folder / "talk.fr.srt", lambda n, t: rf"{n.upper()}: {{\i1}}{t}{{\i0}}")


def vtt(folder):
    return write_subtitles(folder / "talk.vtt", lambda name, text: f"<v {name}>{text}</v>")


def write_grid(path, tiers, form="long_textgrid"):
    grid = textgrid.Textgrid()
    for name, entries in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, entries, 0, 6))
    grid.addTier(textgrid.PointTier("tones", [(1.0, "H*")], 0, 6))
    grid.save(str(path), form, includeBlankSpaces=True)
    return path


def long_grid(folder):
    return write_grid(folder / "talk.TextGrid", TURNS), BOTH


def short_grid(folder):
    return write_grid(folder / "talk.textgrid", TURNS, "short_textgrid"), BOTH


def make_eaf():
    eaf = pympi.Eaf()
    for name, turns in TURNS.items():
        eaf.add_tier(f"tx{len(eaf.tiers)}", part=name)
        for start, end, text in turns:
            eaf.add_annotation(f"tx{len(eaf.tiers) - 1}", int(1000 * start), int(1000 * end), text)
    return eaf


def elan(folder):
    make_eaf().to_file(str(folder / "talk.eaf"))
    return folder / "talk.eaf", ()


FORMATS = [srt, vtt, long_grid, short_grid, elan]


@pytest.fixture
def folder(tmp_path):
    return write_audio(tmp_path / "in" / "talk.wav", 96000).parent


@pytest.fixture
def assert_cut(folder, out):
    def check(clips=CLIPS):
        whole = soundfile.read(folder / "talk.wav")[0]
        parts = {text: soundfile.read(path)[0] for path, _, text in read_rows(out, "train")}
        assert parts.keys() == clips.keys()
        for text, (start, end) in clips.items():
            np.testing.assert_array_equal(parts[text], whole[int(16000 * start) : int(16000 * end)])

    return check


@pytest.mark.parametrize("write", FORMATS)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r"), ("cp1252", "\r\n")],
)
def test_each_format_as_it_is_saved(write, encoding, newline, folder, prepare, assert_cut):
    path, options = write(folder)
    text = path.read_text("utf-8").replace("\n", newline)
    declared = f"encoding='{encoding.removesuffix('-sig')}'"
    path.write_bytes(re.sub("encoding=.UTF-8.", declared, text, flags=re.I).encode(encoding))
    if encoding == "cp1252" and write is not elan:  # XML declares its own
        options = (*options, "--encoding", encoding)
    assert "3 clips, 2 speakers" in prepare(folder, *options, "--valid-share", 0)
    assert_cut()


@pytest.mark.parametrize("write", FORMATS)
def test_one_file_as_the_source_and_audio_elsewhere(write, tmp_path, folder, prepare, refusal, out):
    (tmp_path / "texts").mkdir()
    path, options = write(tmp_path / "texts")
    assert "--audio-root" in refusal(path, *options)
    prepare(path, *options, "--audio-root", folder)
    assert len(read_clips(out, "train", "valid")) == 3


@pytest.mark.parametrize(
    ("write", "old", "new"),
    [
        (srt, "00:00:03,500", "00:00:0x,500"),
        (srt, "00:00:02,000 --> 00:00:03,500", "00:00:02,000 00:00:03,500"),
        (srt, "00:00:03,500", "00:00:01,000"),
        (vtt, "00:00:05.250", "00:01:05.250"),
        (long_grid, "xmax = 3.5", 'xmax = "3.5"'),
        (long_grid, '"Three"', '"Th"ree"'),
        (elan, "Three<", "Three & four<"),
        (elan, 'TIME_VALUE="2000"', 'TIME_VALUE="soon"'),
    ],
)
def test_damage_is_refused_with_its_line(write, old, new, folder, out, refusal):
    path, options = write(folder)
    text = path.read_text("utf-8")
    path.write_text(text.replace(old, new), "utf-8")
    line = text.count("\n", 0, text.index(old)) + 1
    assert f"{path}:{line}: " in refusal(folder, *options)
    assert not out.exists()


@pytest.mark.parametrize("write", [long_grid, short_grid, elan])
def test_a_file_that_is_cut_short_is_refused(write, folder, refusal):
    path, options = write(folder)
    content = path.read_bytes()
    path.write_bytes(content[: content.index(b"Three")].rpartition(b"\n")[0])
    assert re.search(rf"{path}:\d+: ", refusal(folder, *options, "--skip-bad"))


def test_the_advice_on_tiers_works(folder, advised, refusal, assert_cut):
    write_grid(folder / "talk.TextGrid", {"Ana's $text": TURNS["Ben"], "gloss": TURNS["Ana"]})
    assert "--tier words names no tier" in refusal(folder, "--tier", "gloss", "--tier", "words")
    assert "--tier gloss" in advised(folder, "--tier", "--valid-share", 0)
    assert_cut({"two lines": (2, 3.5)})


def test_overlapping_tiers_are_reported_or_dropped(folder, prepare, assert_cut):
    write_grid(folder / "talk.TextGrid", TURNS | {"Cy": [(3.0, 3.9, "Yes"), (5, 6, "[laughs]")]})
    assert "Overlapping in time" in prepare(folder, "--tier", "*", "--valid-share", 0)
    assert_cut(CLIPS | {"yes": (3.0, 3.9)})
    report = prepare(folder, "--tier", "*", "--valid-share", 0, "--drop-overlaps", "--overwrite")
    assert "Left out 2 (overlaps another)" in report
    assert_cut({text: times for text, times in CLIPS.items() if text != "two lines"})


def test_a_tier_of_speakers(folder, prepare):
    turns = sorted(turn for turns in TURNS.values() for turn in turns)
    write_grid(folder / "talk.TextGrid", {"text": turns, "Speaker": [(0, 2, "a"), (2, 6, "b")]})
    assert "3 clips, 2 speakers" in prepare(folder, "--valid-share", 0)


def test_elan_tiers_that_take_their_times_from_others(folder, prepare, assert_cut):
    eaf = make_eaf()
    eaf.add_linguistic_type("free", "Symbolic_Association", timealignable=False)
    eaf.add_tier("ft@Ben", "free", parent="tx2")
    eaf.add_ref_annotation("ft@Ben", "tx2", 2500, "Deux lignes")
    eaf.add_linked_file("file:///C:/My%20files/talk.wav", mimetype="audio/x-wav", time_origin="250")
    eaf.to_file(str(folder / "raw.eaf"))
    write_audio(folder / "raw.wav", 99000)
    prepare(folder, "--tier", "ft@*", "--valid-share", 0)
    assert_cut({"deux lignes": (2.25, 3.75)})


def test_subtitles_win_over_a_long_plain_transcript(folder, prepare, assert_cut):
    srt(folder)
    write_text(folder / "talk.txt", ["short"])
    assert "--layout annotations" in prepare(folder, "--valid-share", 0)
    prepare(folder, "--valid-share", 0, "--overwrite", "--layout", "annotations")
    assert_cut()
    write_text(folder / "talk.txt", ["long " * 300])
    prepare(folder, "--valid-share", 0, "--overwrite")
    assert_cut()


def test_a_file_for_each_speaker(folder, prepare, assert_cut):
    for name in TURNS:
        write_grid(folder / f"talk_{name}.TextGrid", {name: TURNS[name]})
    prepare(folder, "--valid-share", 0)
    assert_cut()


@pytest.mark.parametrize(
    "texts",
    [
        {
            "THE POINT IS THIS:\nNO MONEY": "THE POINT IS THIS: NO MONEY",
            "ANA: GO": "GO",
            "NO": "NO",
        },
        {"OK: go": "OK: go", "The agency (NASA) said": "The agency (NASA) said", "Yes": "Yes"},
        {
            "Hi (laughs) there": "Hi there",
            "MAN (on radio): # La la #": "La la",
            "(door) Who": "Who",
        },
        {"Ana Li: one": "one", "bo (he/him): two": "two", "Li, Cy: at 10:30:00": "at 10:30:00"},
        {"<v A>the end": "the end", "<v B>the end": "the end", "10:30:00 sharp": "10:30:00 sharp"},
    ],
)
def test_what_subtitles_speak(texts, folder):
    content = "".join(f"{n}\n0:0{n}.0 --> 0:0{n}.9\n{text}\n\n" for n, text in enumerate(texts))
    cues = read_subtitles(content, folder / "talk.srt")
    assert [" ".join(cue.text.split()) for cue in cues] == list(texts.values())


def test_a_cue_that_lost_its_times_is_not_joined_to_the_last(folder, refusal):
    path, _ = srt(folder)
    path.write_text(
        path.read_text("utf-8").replace("2\n00:00:02,000 --> 00:00:03,500\n", ""), "utf-8"
    )
    assert f"{path}:5: this cue has no times" in refusal(folder)


def test_the_advice_on_two_annotations_works(folder, advised, assert_cut):
    srt(folder), vtt(folder)
    advised(folder, "--text-files", "--valid-share", 0)
    assert_cut()


def test_markup_is_removed(folder, prepare, assert_cut):
    text = """WEBVTT - a talk
Kind: captions

STYLE
::cue { color: red }

NOTE the times
were checked

intro
00:00.500 --> 00:01.500 align:start position:0%
- <c.yellow>Salt</c> &amp; <b>pepper</b>&nbsp;[door slams]
- {\\an8}(SIGHS) <ruby>now<rt>nau</rt></ruby>

00:01.500 --> 00:02.000
♪ [music] ♪

00:02.000 --> 00:03.000
Look: it is
1984

00:05.000 --> 00:07.000
>> It lingers
"""
    write_text(folder / "talk.vtt", [text])
    assert "talk.vtt:15" in prepare(folder, "--valid-share", 0)
    assert_cut({"salt & pepper now": (0.5, 1.5), "look it is 1984": (2, 3), "it lingers": (5, 6)})


@pytest.mark.parametrize("stamps", ["", "<.*?>"])
def test_rolling_captions_give_each_line_once(stamps, folder, prepare, assert_cut):
    cues = [
        "00:00.000 --> 00:01.000\n \none<00:00.500><c> two</c>",
        "00:01.000 --> 00:01.010\none two\n ",
        "00:01.500 --> 00:03.000\none two\nthree<00:02.500><c> four</c>",
    ]
    write_text(folder / "talk.en.vtt", [re.sub(stamps, "", "\n\n".join(["WEBVTT", *cues]))])
    prepare(folder, "--valid-share", 0)
    assert_cut({"one two": (0, 1), "three four": (1.5, 3)})


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.text('a é"!=[]<>1\n', max_size=8).map(str.strip), min_size=1, max_size=5),
    st.sampled_from(["long_textgrid", "short_textgrid"]),
)
def test_whatever_praatio_writes_is_read_back(tmp_path_factory, texts, form):
    entries = [(n + 0.25, n + 1, text) for n, text in enumerate(texts)]
    path = write_grid(tmp_path_factory.getbasetemp() / "a.TextGrid", {"t": entries}, form)
    [tier] = TextGridFile(path.read_text("utf-8"), path).tiers
    assert [(c.start, c.end, c.text) for c in tier.cues] == [e for e in entries if e[2]]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(["", "1", "0:01.0 --> 0:02.0", "-->", "NOTE", "A: <i>", "{"])))
def test_any_subtitles_are_read_or_refused_with_a_line(tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "a.srt"
    try:
        cues = read_subtitles("\n".join(lines), path)
    except InputError as error:
        assert re.match(rf"{path}:\d+: ", str(error))
    else:
        assert [cue.line for cue in cues] == [n for n, line in enumerate(lines, 1) if "0" in line]


@pytest.mark.parametrize("write", [*FORMATS, "stm"])
@pytest.mark.parametrize("mark", ["[unintelligible]", "(inaudible)", "<unintelligible>", "xxx"])
def test_a_cue_with_unintelligible_speech_is_left_out(write, mark, folder, prepare, assert_cut):
    if write == "stm":
        turns = [(name, *turn) for name in TURNS for turn in TURNS[name]]
        lines = [f"talk 1 {name} {a} {b} {' '.join(text.split())}" for name, a, b, text in turns]
        path, options = write_text(folder / "talk.stm", lines), ()
    else:
        path, options = write(folder)
    mark = mark.replace("<", "&lt;") if write is elan else mark
    path.write_text(path.read_text("utf-8").replace("Three", f"Three {mark} four"), "utf-8")
    assert (
        "unintelligible" in prepare(folder, *options, "--valid-share", 0).partition("Left out")[2]
    )
    assert_cut({text: times for text, times in CLIPS.items() if text != "three"})
