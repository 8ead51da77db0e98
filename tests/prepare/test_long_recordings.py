"""`w2v prepare --align`. tests/decode/test_real_speech.py has it with a real model."""

import re
from itertools import pairwise

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decode.models import Oracle, write_audio
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, FilterOptions, Options, SourceOptions, SplitOptions
from w2v_plugin.prepare.long_recordings import TimedWord, cut_long
from w2v_plugin.prepare.pipeline import prepare as prepare_folder
from w2v_plugin.prepare.report import Findings


@pytest.fixture(scope="module")
def minute(tmp_path_factory):
    return str(write_audio(tmp_path_factory.mktemp("long") / "a.wav", 60))


def cut(audio, parts, longest):
    findings = Findings()
    clips = cut_long(
        [Clip(audio, "text", "a.txt", "ann")], lambda *_: parts, str, longest, findings
    )
    return clips, findings


KINDS = st.sampled_from(["word"] * 6 + ["unspoken", "extra", "dash"])


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(KINDS, st.floats(0, 1), st.floats(0.1, 1)), max_size=30), st.floats(2, 9))
def test_each_spoken_word_is_in_one_clip_with_no_other_speech(minute, plan, longest):
    parts, time = [], 0.0
    for number, (kind, pause, length) in enumerate(plan):
        start, time = (
            (time, time) if kind in ("unspoken", "dash") else (time + pause, time + pause + length)
        )
        text = {"extra": "", "dash": "- "}.get(kind, f"w{number} ")
        parts.append(TimedWord(text, start, time, kind in ("word", "dash")))
    clips, findings = cut(minute, parts, longest)
    for clip in clips:
        start, end = clip.span
        inside = [x.text.strip() for x in parts if max(x.start, start) < min(x.end, end)]
        assert inside == clip.text.replace("-", "").split() and end - start <= longest + 1e-9
    assert all(a.span[1] <= b.span[0] for a, b in pairwise(clips))
    reported = " ".join(findings.left_out["text that was not spoken"]).replace("'", " ").split()
    kept = " ".join(clip.text for clip in clips).split()
    for number, (kind, _, _) in enumerate(plan):
        assert (kept.count(f"w{number}"), f"w{number}" in reported) == (
            kind == "word",
            kind == "unspoken",
        )
    assert len(findings.left_out["speech that the text lacks"]) == sum(not x.text for x in parts)


def test_a_number_alone_between_pauses_is_left_out_with_its_speech(minute):
    timed = [("In ", 1, 2), ("1910. ", 2.1, 3), ("(12) ", 4, 5), ("§ ", 5.1, 6), ("Yes. ", 7, 8)]
    timed += [("3 ", 9, 10), ("came", 10.5, 11)]
    clips, findings = cut(minute, [TimedWord(*x, True) for x in timed], 15)
    assert [(x.text, x.span) for x in clips] == [
        ("In 1910.", (0.75, 3.5)),
        ("Yes. 3 came", (6.75, 11.5)),
    ]
    ((cause, places),) = findings.left_out.items()
    assert "number alone" in cause and places == ["a.txt from 4.00 to 6.00 s: '(12) §'"]


def test_a_word_over_the_limit_is_left_out(minute):
    parts = [
        TimedWord("one ", 1, 2, True),
        TimedWord("two ", 3, 50, True),
        TimedWord("three", 51, 52, True),
    ]
    clips, findings = cut(minute, parts, 15)
    assert [(x.text, x.span) for x in clips] == [("one", (0.75, 2.5)), ("three", (50.75, 52.5))]
    assert findings.left_out == {"a word of over 14.95 s": ["a.txt from 3.00 to 50.00 s: 'two'"]}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(KINDS, st.integers(0, 40), st.sampled_from([5, 15, 25, 40, 90, 200])),
        min_size=4,
        max_size=12,
    ),
    st.sampled_from([0.4, 1, 2, 3]),
    st.sampled_from([None, 0.3]),
    st.sampled_from([None, 6]),
)
def test_the_clips_keep_the_limits_and_the_report_has_the_rest(
    tmp_path_factory, plan, longest, shortest, fastest
):
    """Each sample of the recording tells its own time, so the written clips show what they hold."""
    parts, frame = [], 0
    for letter, (kind, pause, length) in zip("abcdefghijkl", plan, strict=False):
        pause, length = (0, 0) if kind in ("unspoken", "dash") else (pause, length)
        text = {"extra": "", "dash": "- "}.get(kind, f"qq{letter} ")
        start, frame = frame + pause, frame + pause + length
        parts.append(TimedWord(text, start / 50, frame / 50, kind in ("word", "dash")))
    folder = tmp_path_factory.mktemp("book")
    (folder / "in").mkdir()
    soundfile.write(folder / "in/a.wav", np.arange(frame + 200, dtype="i2").repeat(320), 16000)
    (folder / "in/a.txt").write_text("text")
    filters = FilterOptions(shortest, longest, None, fastest, (re.compile("qqc"),))
    options, out = Options(filters=filters, split=SplitOptions(valid_share=0)), folder / "out"
    clips = []
    try:
        prepare_folder([(folder / "in", SourceOptions())], out, options, lambda *_: parts)
    except InputError as error:
        report = str(error)
        assert "no clip with audio and text is left" in report
    else:
        report = (out / "prepare.log").read_text()
        root, *rows = (out / "train.tsv").read_text().splitlines()
        for row, text in zip(rows, (out / "train.wrd").read_text().splitlines(), strict=True):
            samples = soundfile.read(out / root / row.split("\t")[0], dtype="int16")[0]
            seconds = len(samples) / 16000
            assert (shortest or 0) <= seconds <= longest and "qqc" not in text
            assert len(text.replace(" ", "")) / seconds <= (fastest or np.inf)
            clips.append((samples[0] / 50, (samples[-1] + 1) / 50, text.split()))
    report = report.partition("Left out")[2]
    listed = [(float(a), float(b)) for a, b in re.findall(r"from ([\d.]+) to ([\d.]+) s", report)]
    for start, end, words in clips:
        assert words == [x.text.strip() for x in parts if start <= x.start < x.end <= end]
        assert all(min(end, b) - max(start, a) < 0.021 for a, b in listed)  # a frame is 0.02
    for part in parts:
        if part.text != "- ":
            named = bool(part.text) and part.text.strip() in report
            timed = any(a <= part.start < part.end <= b for a, b in listed)
            assert sum(part.text.strip() in words for _, _, words in clips) + (named or timed) == 1


def test_a_cut_prefers_the_end_of_a_sentence(minute):
    texts = ["One ", "two ", "three. ", "Four ", "five ", "six"]
    clips, _ = cut(minute, [TimedWord(x, n, n + 0.8, True) for n, x in enumerate(texts)], 5.5)
    assert [(x.text, x.speaker) for x in clips] == [
        ("One two three.", "ann"),
        ("Four five six", "ann"),
    ]
    assert [x.span for x in clips] == [(0, 2.9), (2.9, 6.3)]


def test_the_command_cuts_only_what_is_long(prepare, out, tmp_path):
    oracle, source = Oracle(tmp_path / "model"), tmp_path / "source"
    texts = {}
    for name, seconds in (("long", 12), ("short", 2)):
        texts[name] = oracle.text(write_audio(source / f"{name}.wav", seconds))
        (source / f"{name}.txt").write_text(texts[name])
    options = "--align", oracle.folder, "--valid-share", 0
    prepare(source, *options, "--max-seconds", 3)
    *parts, short = (out / "train.wrd").read_text().upper().splitlines()
    assert len(parts) > 3 and " ".join(parts) == texts["long"] and short == texts["short"]
    (source / "long.txt").write_text(texts["long"].replace("B", "Б").replace("A", "Я"))
    rules = "--replace", "A=C", "--replace", "Б=B", "--replace", "Я=A"  # wrong if applied twice
    prepare(source, *options, *rules, "--max-seconds", 3, "--overwrite")
    assert (out / "train.wrd").read_text().upper().splitlines()[:-1] == parts
    (source / "list.csv").write_text("audio,text,ok\nlost.wav,ab,0\nshort.wav,ab,1\n")
    assert "1 clip" in prepare(source / "list.csv", *options, "--where", "ok=1", "--overwrite")
    (source / "list.csv").unlink()
    assert "--align cut nothing" in prepare(source, *options, "--overwrite")


def test_the_aligner_gets_no_marks_and_the_report_lists_them(tmp_path):
    (tmp_path / "in").mkdir()
    write_audio(tmp_path / "in/a.wav", 16)
    (tmp_path / "in/a.txt").write_text("one [laughter] two <noise>")
    given = []

    def align(_, text):
        given.append(text)
        return [TimedWord(text, 1, 2, True)]

    options = Options(split=SplitOptions(valid_share=0))
    report = prepare_folder([(tmp_path / "in", SourceOptions())], tmp_path / "out", options, align)
    assert given == ["one two"] and f"[laughter] at {tmp_path}/in/a.txt" in report

    filters = FilterOptions(drop_matching=(re.compile("noise"),))
    with pytest.raises(InputError, match="matches noise"):
        options = Options(filters=filters)
        prepare_folder([(tmp_path / "in", SourceOptions())], tmp_path / "other", options, align)
