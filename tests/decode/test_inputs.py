"""The forms of a recording, devices' names, and subtitles without spaces."""

import io
import re
import shutil
import subprocess
from dataclasses import asdict

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.decode.models import Oracle, noise, write_audio
from tests.decode.test_alphabets import relabelled
from w2v_plugin import InputError, Recognizer
from w2v_plugin.decode.transcript import Transcript, Word, cues


@pytest.fixture(scope="module")
def recognizer(oracle):
    return Recognizer.load(oracle.folder, device="cpu", bf16=False)


def test_every_form_gives_the_files_transcript(recognizer, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", noise(1, rate=8000), 8000)
    content, array = path.read_bytes(), soundfile.read(path)[0]
    with path.open("rb") as file:
        forms = [content, bytearray(content), io.BytesIO(content), file]
        forms += [{"array": x, "sampling_rate": 8000, "path": "gone"} for x in (array, [*array])]
        forms += [{"array": array, "sampling_rate": 8000.0}]
        forms += [{"bytes": content, "path": "gone"}, {"bytes": None, "path": str(path)}]
        assert [recognizer.transcribe(x).text for x in forms] == [
            recognizer.transcribe(path).text
        ] * 9
    assert recognizer.transcribe(content).duration == 1 and recognizer.transcribe(content).text


def test_a_word_has_the_documented_fields_also_with_timed_symbols():
    plain = Word("日本", 0, 1, 0.5)
    timed = Word("日本", 0, 1, 0.5, symbols=(Word("日", 0, 0.5, 1), Word("本", 0.5, 1, 0.5)))
    assert timed == plain == Word(**asdict(timed))


def test_a_transcript_has_the_documented_fields(recognizer):
    assert list(asdict(recognizer.transcribe(noise(1), 16000))) == ["text", "words", "duration"]


@pytest.mark.parametrize("rate", [0, 8000.5, "8000", float("nan")])
def test_a_rate_that_is_no_whole_number_is_refused(recognizer, rate):
    with pytest.raises(InputError, match="must be positive and whole"):
        recognizer.transcribe({"array": noise(1), "sampling_rate": rate})


@pytest.mark.parametrize("form", [np.asarray, torch.tensor])
def test_bare_samples_need_their_rate(recognizer, form):
    clip = form(noise(1, rate=22050))
    for call in (
        recognizer.transcribe,
        lambda audio, **rate: recognizer.transcribe([audio], **rate)[0],
        lambda audio, **rate: recognizer.align(audio, "ab", **rate),
    ):
        with pytest.raises(InputError, match=r"array 0 has no sample rate.*sample_rate=22050"):
            call(clip)
        assert call(clip, sample_rate=22050).duration == 1
    bare, labelled = recognizer.stream([clip, {"array": clip, "sampling_rate": 22050}])
    assert "no sample rate" in str(bare) and labelled.duration == 1


def test_files_may_be_closed_as_soon_as_they_are_handed_over(recognizer, tmp_path):
    paths = [write_audio(tmp_path / f"{n}.wav", seed=n) for n in range(3)]

    def opened():
        for path in paths:
            with path.open("rb") as file:
                yield file

    assert recognizer.transcribe(opened()) == recognizer.transcribe(paths)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
def test_the_bytes_of_a_container(recognizer, tmp_path):
    clip, packed = write_audio(tmp_path / "a.wav"), tmp_path / "a.m4a"
    subprocess.run(["ffmpeg", "-v", "error", "-i", clip, packed], check=True)
    assert recognizer.transcribe(packed.read_bytes()) == recognizer.transcribe(packed)


@pytest.mark.parametrize(
    "audio,words",
    [
        (b"", "0 bytes"),
        (b"not audio at all", "recording 0: is not audio"),
        (io.StringIO("text"), "mode 'rb'"),
        ({"array": np.zeros(800)}, "needs array and sampling_rate; it has array"),
    ],
)
def test_a_bad_form_says_why(recognizer, audio, words):
    with pytest.raises(InputError, match=words):
        recognizer.transcribe(audio)


def test_a_device_has_two_names(w2v, oracle, tmp_path, xla):
    clip = write_audio(tmp_path / "a.wav")
    assert (
        w2v("transcribe", oracle.folder, clip, "--device", "tpu")[1]
        .strip()
        .endswith(oracle.text(clip))
    )
    status, _, error = w2v("transcribe", oracle.folder, clip, "--device", "gpu")
    assert status == 0 if torch.cuda.is_available() else "sees no GPU" in error


def test_tuning_a_model_that_says_only_blanks_says_so(w2v, tmp_path, lm):
    silent = Oracle(tmp_path / "model")
    silent.model.lm_head.bias[0] = 100
    silent.model.save_pretrained(silent.folder)
    write_audio(tmp_path / "a.wav")
    (tmp_path / "valid.tsv").write_text(".\na.wav\n")
    (tmp_path / "valid.ltr").write_text("A B |\n")
    _, out, error = w2v("evaluate", silent.folder, tmp_path, "--lm", lm, "--tune", "valid")
    assert "only blanks" in error and "Tuned" not in out


def test_chinese_subtitles_keep_the_limits_and_the_symbols_times(w2v, oracle, tmp_path):
    relabelled(oracle, tmp_path / "model", "你好猫狗")
    clip = write_audio(tmp_path / "a.wav", 10)
    blocks = w2v("transcribe", tmp_path / "model", clip, "--format", "srt")[1].strip().split("\n\n")
    best = oracle.log_probs(clip).argmax(1)
    onsets = np.flatnonzero((best > 3) & (best != np.r_[0, best[:-1]])) / 50
    shown = 0
    for block in blocks:
        _, times, *lines = block.split("\n")
        assert len(lines) <= 2 and max(map(len, lines)) <= 21
        assert float(re.match(r"00:00:(\S+)", times)[1].replace(",", ".")) == onsets[shown]
        shown += len("".join(lines))
    assert shown == len(onsets) > 100


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(["猫", "ที่", "ก", "น้ำ"]), min_size=1, max_size=200),
    st.floats(0.05, 0.5),
)
def test_a_cue_never_parts_a_letter_from_its_marks(letters, pace):
    text = "".join(letters)
    found = list(cues(Transcript(text, (Word(text, 0, pace * len(text), 1),), 1000)))
    lines = [line for *_, cue in found for line in cue]
    assert "".join(lines) == text and all(line[0] in "猫ทกนำ" and len(line) <= 42 for line in lines)
    assert all(end - start <= 7.51 for start, end, _ in found)
