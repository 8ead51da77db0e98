"""`w2v prepare --align`. tests/decode/test_real_speech.py has it with a real model."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decode.models import Oracle, write_audio
from w2v_plugin.prepare.aligned import Part, cut_long
from w2v_plugin.prepare.clips import Clip, Findings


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
        parts.append(Part(text, start, time, kind in ("word", "dash")))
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


def test_a_cut_prefers_the_end_of_a_sentence(minute):
    texts = ["One ", "two ", "three. ", "Four ", "five ", "six"]
    clips, _ = cut(minute, [Part(x, n, n + 0.8, True) for n, x in enumerate(texts)], 5.5)
    assert [(x.text, x.speaker) for x in clips] == [
        ("One two three.", "ann"),
        ("Four five six", "ann"),
    ]
    assert [x.span for x in clips] == [(0, 2.9), (2.9, 6.05)]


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
