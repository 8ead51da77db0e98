"""Times in every unit, under the names that tools give them."""

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prepare.sources import read_clips, read_rows, write_audio, write_text
from w2v_plugin.prepare import Clip
from w2v_plugin.prepare.output import cut

FIRST, SECOND = "the first part", "and the second"
TABLES = {
    "speechbrain": ("duration,start,stop", "1.0,8000,24000", "1.5,40000,64000"),
    "elan": (
        "Begin Time - hh:mm:ss.ms,Begin Time - ss.msec,End Time - hh:mm:ss.ms,End Time - ss.msec",
        "00:00:00.500,0.5,00:00:01.500,1.5",
        "00:00:02.500,2.5,00:00:04.000,4.0",
    ),
    "elan in ms": ("Begin Time - msec,End Time - msec", "500,1500", "2500,4000"),
    "praat": ("tmin,tmax", "0.5,1.5", "2.5,4"),
    "named ms": ("start_ms,duration_ms", "500,1000", "2500,1500"),
    "two units": ("start_ms,duration_s", "500,1", "2500,1.5"),
    "named samples": ("start_sample,end_sample", "8000,24000", "40000,64000"),
    "onsets": ("onset,offset", "0.5,1.5", "2.5,4"),
    "camel case": ("startTime,endTime", "0.5s,1.5s", "2.5s,4s"),
    "ms in the cells": ("start,end", "500 ms,1500 ms", "2500 ms,4000 ms"),
    "length": ("start,length", "0.5,1", "2.5,1.5"),
    "bare ms": ("start,end", "500,1500", "2500,4000"),
    "bare samples": ("start,end", "8000,24000", "40000,64000"),
}


@pytest.fixture
def table(tmp_path):
    write_audio(tmp_path / "in" / "long.wav", 64000)

    def write(header, first, second):
        rows = [f"wav,text,{header}", f"long.wav,{FIRST},{first}", f"long.wav,{SECOND},{second}"]
        return write_text(tmp_path / "in" / "t.csv", rows)

    return write


@pytest.fixture
def assert_cut(tmp_path, out):
    def check():
        whole = soundfile.read(tmp_path / "in" / "long.wav")[0]
        parts = {text: soundfile.read(path)[0] for path, _, text in read_rows(out, "train")}
        assert parts.keys() == {FIRST, SECOND}
        np.testing.assert_array_equal(parts[FIRST], whole[8000:24000])
        np.testing.assert_array_equal(parts[SECOND], whole[40000:])

    return check


@pytest.mark.parametrize("name", TABLES)
def test_time_columns(name, table, prepare, assert_cut):
    prepare(table(*TABLES[name]), "--valid-share", 0)
    assert_cut()


def test_rows_that_share_a_recording_need_times(table, prepare, refusal, assert_cut):
    path = table("von,bis", "500,1500", "2500,4000")
    message = refusal(path, "--skip-bad")
    assert "t.csv:3" in message
    assert "--start-column and --end-column: 1 'wav', 2 'text', 3 'von', 4 'bis'" in message
    assert "--start-column" in refusal(path, "--time-unit", "ms")
    prepare(path, "--start-column", "von", "--end-column", 4, "--valid-share", 0)
    assert_cut()


@pytest.mark.parametrize("times", ['"2,500","4,000"', "2.500,4.000", "2 500,4 000", "2.5s,4s"])
def test_milliseconds_that_could_be_misread_are_refused(times, table, refusal):
    assert "t.csv:3: '2" in refusal(table("start_ms,end_ms", "500,1500", times))


def test_starts_alone_do_not_divide_a_recording(table, refusal):
    assert "where each ends" in refusal(table("start", "0.5", "2.5"))


def test_the_advice_on_an_export_without_a_header_works(
    tmp_path, table, prepare, refusal, assert_cut
):
    rows = [f"tx\tAna\t0.5\t1.5\t{FIRST}", f"tx\tAna\t2.5\t4.0\t{SECOND}"]
    folder = write_text(tmp_path / "in" / "long.txt", rows).parent
    assert "--start-column and --end-column" in refusal(folder)
    prepare(folder, "--start-column", 3, "--end-column", 4, "--valid-share", 0)
    assert_cut()


def test_the_advice_on_times_of_another_recording_works(tmp_path, out, advised):
    write_audio(tmp_path / "a.wav", 16000), write_audio(tmp_path / "b.wav", 32000)
    rows = ["path,text,start,end", "a.wav,a,10.5,19", "b.wav,b,60,69"]
    advised(write_text(tmp_path / "t.csv", rows), "--start-column")
    assert read_clips(out, "train", "valid") == [(16000, "a"), (32000, "b")]


def test_a_unit_in_doubt_is_asked_for(tmp_path, out, table, advised):
    path = table("start,end", "0,100", "200,300")
    assert "--time-unit ms or --time-unit samples" in advised(path, "--time-unit")
    assert read_clips(out, "train", "valid") == [(1600, SECOND), (1600, FIRST)]


def test_samples_count_at_the_recordings_own_rate(tmp_path, out, table, prepare):
    path = table("start,end", "4000,12000", "20000,32000")
    write_audio(tmp_path / "in" / "long.wav", 32000, 8000)
    prepare(path, "--time-unit", "samples")
    assert read_clips(out, "train", "valid") == [(16000, FIRST), (24000, SECOND)]


def test_clips_that_are_cut_already_are_not_cut_again(tmp_path, out, prepare):
    write_audio(tmp_path / "a.wav", 16000), write_audio(tmp_path / "b.wav", 32000)
    rows = ["path,text,begin_time,end_time", "a.wav,a,0.5,1.5", "b.wav,b,60,62"]
    assert "Used whole" in prepare(write_text(tmp_path / "t.csv", rows))
    assert read_clips(out, "train", "valid") == [(16000, "a"), (32000, "b")]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("long.txt", ["0.500000\t1.500000\t{}", "\\\t100.0\t200.0", "2.500000\t4.000000\t{}"]),
        ("long.txt", ["8000 24000 {}", "40000 64000 {}"]),
        ("long.txt", ["[00:00.500 --> 00:01.500]  {}", "[00:02.500 --> 00:04.000]  {}"]),
        ("long.txt", ["[0.5,1.5]\tG01\tmale\t{}", "[2.5,4.0]\tG02\tmale\t{}"]),
        (
            "long.txt",
            ["Begin Time - msec\tEnd Time - msec\ttext", "500\t1500\t{}", "2500\t4000\t{}"],
        ),
        (
            "long.stm",
            [";; a talk", "long 1 a 0.5 1.5 <o,f0,male> <sil> {}(2)", "long 1 b 2.5 4 {}"],
        ),
        ("long.tsv", ["start\tend\ttext", "500\t1500\t{}", "2500\t4000\t{}"]),
    ],
)
def test_timed_texts_beside_their_recording(name, lines, tmp_path, table, prepare, assert_cut):
    write_text(tmp_path / "in" / name, ["\n".join(lines).format(FIRST, SECOND)])
    prepare(tmp_path / "in", "--valid-share", 0)
    assert_cut()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 299), st.integers(1, 300)), min_size=1, max_size=6),
    st.lists(st.integers(0, 300), max_size=8),
)
def test_streamed_cuts_equal_slices(tmp_path_factory, parts, borders):
    folder = tmp_path_factory.getbasetemp()
    audio = np.arange(300, dtype=np.float32) / 32768
    clips = [Clip("", "", "", span=(start / 16000, None), samples=n) for start, n in parts]
    found = []
    for part in cut(np.split(audio, sorted(borders)), clips, folder):
        part.write(folder / "part.flac")
        found.append(list(soundfile.read(folder / "part.flac", dtype="int16")[0]))
    assert sorted(found) == sorted(list(range(300))[start : start + n] for start, n in parts)
