"""The commands with `wav2vec2-base-960h`, on speech from ffmpeg's synthesiser."""

import functools
import json
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import torch

from w2v_plugin import Recognizer
from w2v_plugin.backends.cpu import Cpu
from w2v_plugin.decode import replicas
from w2v_plugin.nn import layers
from w2v_plugin.nn.layers import Linear

pytestmark = pytest.mark.slow
MODEL = "facebook/wav2vec2-base-960h"
SENTENCES = (
    "The green kettle sings at dawn.",
    "A small boat is near the river.",
    "Nobody asked about the weather in the mountains.",
    "Her brother painted seven little houses!",
)


@functools.cache
def say(text):
    words = "".join(x for x in text if x.isalpha() or x == " ")
    command = ["ffmpeg", "-v", "error", "-f", "lavfi", "-i", f"flite=text={words}:voice=rms"]
    if not shutil.which("ffmpeg"):
        pytest.skip("needs ffmpeg")
    result = subprocess.run([*command, "-ar", "16000", "-f", "f32le", "-"], capture_output=True)
    if result.returncode:
        pytest.skip("needs ffmpeg's flite filter")
    return np.frombuffer(result.stdout, "f4")


def plain(text):
    return text.upper().translate(dict.fromkeys(map(ord, ".!")))


@pytest.fixture(scope="module")
def recognizer():
    return Recognizer.load(MODEL, device="cpu", bf16=False)


@pytest.mark.parametrize(("seconds", "hiss"), [(37, 0), (37, 3e-4), (70, 0)])
def test_a_long_silence_spoils_no_speech(recognizer, seconds, hiss):
    quiet = np.random.default_rng(0).normal(0, hiss, 16000 * seconds).astype("f4")
    one, two = map(say, SENTENCES[:2])
    after, between = recognizer.transcribe(
        [np.append(one, quiet), np.concatenate([one, quiet, two])], 16000
    )
    assert after.text == plain(SENTENCES[0]) and between.text == plain(" ".join(SENTENCES[:2]))
    assert 0 < between.words[6].start - (len(one) / 16000 + seconds) < 0.5


def test_a_far_softer_speaker_is_not_taken_for_silence(recognizer):
    audio = np.concatenate([say(SENTENCES[0]), *(0.01 * say(text) for text in SENTENCES[1:])])
    assert plain(SENTENCES[2]) in recognizer.transcribe(audio, 16000).text


def test_hot_words_mend_a_name_and_leave_endings_alone():
    texts = [
        "Margarets brother took two elephants to the station.",
        "The Robinsons came to dinner.",
    ]
    clips = [say(text) for text in [*texts, "Doctor Kowalski came to dinner."]]
    hot = ["Margaret", "elephant", "Robinson", "Kowalski"]
    before, after = (
        [
            x.text
            for x in Recognizer.load(MODEL, bf16=False, hot_words=words).transcribe(clips, 16000)
        ]
        for words in ([], hot)
    )
    assert after[:2] == before[:2] and "ELEPHANTS" in after[0] and "ROBINSONS" in after[1]
    assert "KOWALSKI" not in before[2] and after[2].split()[1] == "KOWALSKI"


@pytest.fixture
def book(tmp_path):
    """The text lacks the third sentence, and has one of its own."""
    clips = [np.append(say(text), np.zeros(8000, "f4")) for text in SENTENCES]
    (folder := tmp_path / "book").mkdir()
    soundfile.write(folder / "one.wav", np.concatenate(clips), 16000)
    lines = [SENTENCES[0], "This line was never read.", SENTENCES[1], SENTENCES[3]]
    (folder / "one.txt").write_text("\n".join(lines))
    return folder, np.cumsum([0, *map(len, clips)]) / 16000


def test_align_finds_each_sentence_in_its_place(w2v, book):
    folder, bounds = book
    _, output, _ = w2v("align", MODEL, folder / "one.wav", folder / "one.txt", "--format", "jsonl")
    record = json.loads(output)
    found = {}
    for word in record["words"]:
        place = np.searchsorted(bounds, word["start"]) - 1 if word["spoken"] else None
        found.setdefault(place, []).append(word["word"])
    expected = {None: "This line was never read.", **{n: SENTENCES[n] for n in (0, 1, 3)}}
    assert {place: " ".join(words) for place, words in found.items()} == expected
    (extra,) = record["extra"]
    assert bounds[2] < extra["start"] < extra["end"] < bounds[3]


def test_prepare_cuts_clips_that_say_their_texts(w2v, recognizer, book, tmp_path):
    options = "--align", MODEL, "--max-seconds", 4, "--valid-share", 0
    status, report, _ = w2v("prepare", book[0], tmp_path / "data", *options)
    assert status == 0 and "This line was never read." in report and "text lacks" in report
    texts = (tmp_path / "data/train.wrd").read_text().upper().splitlines()
    assert texts == [plain(SENTENCES[n]) for n in (0, 1, 3)]
    root, *rows = (tmp_path / "data/train.tsv").read_text().splitlines()
    heard = recognizer.transcribe([f"{root}/{row.split()[0]}" for row in rows])
    assert [x.text for x in heard] == texts


def test_numbers_take_their_own_speech_or_none(w2v, tmp_path):
    spoken = "It ended in nineteen ninety nine", SENTENCES[2], *SENTENCES[:2]
    clips = [np.append(say(text), np.zeros(16000, "f4")) for text in spoken]
    (folder := tmp_path / "book").mkdir()
    soundfile.write(folder / "one.wav", np.concatenate(clips), 16000)
    (folder / "one.txt").write_text(f"1 It ended in 1999.\n2 {SENTENCES[0]}\n3 {SENTENCES[1]}")
    options = "--align", MODEL, "--max-seconds", 12, "--valid-share", 0
    _, report, _ = w2v("prepare", folder, tmp_path / "data", *options)
    texts = (tmp_path / "data/train.wrd").read_text().upper().splitlines()
    assert texts == ["IT ENDED IN 1999", *map(plain, SENTENCES[:2])]
    first = (tmp_path / "data/train.tsv").read_text().splitlines()[1]
    assert int(first.split("\t")[1]) < len(clips[0])
    assert "1 (speech that the text lacks)" in report and "3 (text that was not spoken)" in report


def test_the_wrong_labels_head_the_suspects(w2v, tmp_path):
    for number, text in enumerate(SENTENCES):
        soundfile.write(tmp_path / f"{number}.wav", say(text), 16000)
    (tmp_path / "valid.tsv").write_text(".\n0.wav\n1.wav\n2.wav\n3.wav\n")
    texts = [plain(x).lower() for x in SENTENCES]
    texts[1:3] = texts[1].replace("small", "large"), texts[0]
    (tmp_path / "valid.wrd").write_text("\n".join(texts))
    _, output, _ = w2v("evaluate", MODEL, tmp_path, "--labels", "wrd", "--suspects", 4)
    listed = [x for x in output.partition("disbelieves")[2].splitlines() if "doubt" in x]
    assert "(2.wav)" in listed[0] and "(1.wav)" in listed[1]


@pytest.mark.parametrize(("centred", "chosen"), [(True, torch.bfloat16), (False, torch.float32)])
def test_the_check_passes_bf16_unless_it_rounds_the_keys_away(monkeypatch, centred, chosen):
    """One close call can triple the disagreement of so short a batch, so five take a vote."""
    monkeypatch.setattr(Cpu, "native_types", lambda _: [torch.bfloat16])
    monkeypatch.setattr(replicas, "_HOST_CHECK_FRAMES", 0)
    monkeypatch.setattr(replicas, "_CHECK_RATIO", 1)
    if not centred:
        monkeypatch.setattr(layers._Keys, "forward", lambda k, x, _: Linear.forward(k, x))
    speech, choices = np.concatenate([say(text) for text in SENTENCES]), []
    for shift in range(0, 320, 64):  # within one frame
        recognizer = Recognizer.load(MODEL, device="cpu")
        recognizer.transcribe(np.pad(speech, (shift, 0)), 16000)
        precision = recognizer.acoustic.replicas.precision
        assert precision.candidate is None
        choices.append(precision.dtype)
    assert choices.count(chosen) > len(choices) / 2
