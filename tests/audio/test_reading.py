"""Recordings in every rate, layout and container, whole and damaged."""

import os
import pickle
import struct
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.folders import (
    NAMES,
    PITCHES,
    SAMPLES,
    assert_clean,
    assert_mentions,
    ffmpeg,
    needs_ffmpeg,
    tone,
)
from w2v_plugin.audio import reading
from w2v_plugin.audio.reading import read_audio, read_header, stream_audio
from w2v_plugin.audio.samples import convert
from w2v_plugin.corpus.selection import Reason, describe_left_out, left_out
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.errors import MAX_CLIP_SECONDS, InputError

OPUS = {"format": "OGG", "subtype": "OPUS"}
NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, 80000)

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=120)


def replace_second(folder, name):
    folder.manifest([NAMES[0], name, NAMES[2]])
    return folder.audio / name


def assert_is_tone(audio, pitch, seconds):
    """Allows for the delay and padding that an encoder adds."""
    expected = tone(pitch, seconds)
    assert 0 <= len(audio) - len(expected) < 2000
    delay = np.correlate(audio, expected).argmax()
    np.testing.assert_allclose(audio[delay : delay + len(expected)], expected, atol=0.06)


@pytest.mark.parametrize(
    ("suffix", "rate", "channels", "options", "tolerance"),
    [
        *[("wav", rate, 1, {}, 1e-3) for rate in (8000, 22050, 44100, 48000)],
        ("wav", 16000, 2, {}, 1e-4),
        ("wav", 48000, 6, {"subtype": "PCM_24"}, 1e-3),
        ("wav", 16000, 1, {"subtype": "FLOAT"}, 1e-7),
        ("wav", 8000, 1, {"subtype": "ULAW"}, 0.03),
        ("FLAC", 44100, 2, {"subtype": "PCM_24"}, 1e-3),
        ("sph", 16000, 1, {"format": "NIST"}, 1e-4),
        ("mp3", 44100, 2, {}, 0.03),
        ("ogg", 48000, 1, {}, 0.03),
        ("opus", 48000, 2, OPUS, 0.03),
    ],
)
def test_decoded_mixed_down_and_resampled(folder, suffix, rate, channels, options, tolerance):
    names = [f"{number}.{suffix}" for number in range(3)]
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    for name, samples, pitch in zip(names, SAMPLES, PITCHES, strict=True):
        sound = np.outer(tone(pitch, samples / 16000, rate), gains)
        soundfile.write(folder.audio / name, sound, rate, **options)
    folder.manifest(names, [soundfile.info(folder.audio / name).frames for name in names])
    split = folder.load()
    assert_clean(split, tolerance)
    assert split.warnings == []
    assert read_header(split.location(0)) == (rate, rate, channels)


def test_clips_in_a_zip_from_threads_and_another_process(folder):
    folder.manifest([f"all.zip:{offset}:{length}" for offset, length in folder.zip()])
    split = pickle.loads(pickle.dumps(folder.load()))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_clean, [split] * 8))


@pytest.mark.parametrize("name", ["b.wav", "b.mp3"])
@pytest.mark.parametrize(("shift", "growth"), [(7, 0), (-35, 0), (0, -300), (10**6, 0)])
def test_a_wrong_zip_offset(folder, name, shift, growth):
    soundfile.write(folder.audio / name, NOISE, 16000)
    offset, length = folder.zip(["a.wav", name, "c.wav"])[1]
    replace_second(folder, f"all.zip:{offset + shift}:{length + growth}")
    assert_mentions(folder.refusal(), "train.tsv:3 (all.zip:", "wrong zip offset")


def test_a_compressed_zip(folder):
    folder.manifest([f"all.zip:{o}:{n}" for o, n in folder.zip(NAMES, zipfile.ZIP_DEFLATED)])
    assert_mentions(folder.refusal(), "3 errors", "compressed", "zip -0")


@needs_ffmpeg
@pytest.mark.parametrize("name", ["b.m4a", "b.webm", "-b: c.m4a"])
def test_other_containers_need_no_program(folder, name, monkeypatch):
    ffmpeg(folder.audio / "b.wav", "-ar 48000", replace_second(folder, name))
    monkeypatch.setenv("PATH", str(folder.path))
    split = folder.load()
    assert_is_tone(split.audio(1), 330, 0.75)
    assert len(split.audio(1)) == split.samples[1]


@needs_ffmpeg
def test_m4a_in_a_zip(folder):
    ffmpeg(folder.audio / "b.wav", "", folder.audio / "b.m4a")
    replace_second(folder, "all.zip:{}:{}".format(*folder.zip(["b.m4a"])[0]))
    assert_is_tone(folder.load().audio(1), 330, 0.75)


def test_without_pyav_m4a_is_refused_up_front(folder, monkeypatch):
    replace_second(folder, "b.m4a").write_bytes(b"\0\0\0\x1cftypM4A " + bytes(200))
    monkeypatch.setitem(sys.modules, "av", None)
    assert_mentions(folder.refusal(), "train.tsv:3 (b.m4a)", "Install the package `av`")


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("b.m4a", "ffconcat version 1.0\nfile a.wav\n"),
        ("b.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n"),
    ],
    ids=["concat", "hls"],
)
def test_no_playlist_is_followed(folder, monkeypatch, name, text):
    monkeypatch.chdir(folder.audio)
    ffmpeg("a.wav", "", "a.ts")
    playlist = replace_second(folder, name)
    playlist.write_text(text)
    assert len(ffmpeg(playlist, "-f wav", "-")) > 32000  # left to itself, it would
    assert_mentions(folder.refusal(), f"train.tsv:3 ({name})", "is not audio")


@needs_ffmpeg
@pytest.mark.parametrize("options", ["-f wav", "-f flac", "-f mp3", "-ar 44100 -ac 2 -f mp3"])
def test_files_written_to_a_pipe_state_no_length(folder, options):
    replace_second(folder, "piped").write_bytes(ffmpeg(folder.audio / "b.wav", options, "-"))
    audio = folder.load().audio(1)
    assert_is_tone(audio * (2**0.5 if "-ac 2" in options else 1), 330, 0.75)  # ffmpeg's pan law


@pytest.mark.parametrize("rate", [16000, 44100])
def test_variable_rate_mp3_without_a_length_table_is_read_to_its_end(tmp_path, monkeypatch, rate):
    path = tmp_path / "a.mp3"
    soundfile.write(path, np.r_[NOISE[:8000], np.zeros(2 * rate), tone(rate=rate)], rate)
    content = path.read_bytes()
    second_frame = content.index(content[:2], content.index(b"Xing") + 150)
    path.write_bytes(content[second_frame:])
    monkeypatch.setitem(sys.modules, "av", None)
    audio = read_audio(str(path), 16000)
    assert len(audio) >= 3 * 16000 + 8000 * 16000 // rate
    assert_is_tone(audio[-17900:], 220, 1)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (os.remove, "is missing"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: soundfile.write(path, np.zeros(0), 16000), "is empty"),
        (lambda path: path.write_text("<html>Not found</html>"), "is not audio"),
        (lambda path: (path.unlink(), path.mkdir()), "is a folder"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "pipe"),
        (lambda path: soundfile.write(path, np.zeros(99), 5), "5 Hz"),
    ],
)
def test_bad_files_are_named_before_training(folder, spoil, cause):
    spoil(folder.audio / "b.wav")
    assert_mentions(folder.refusal(), "train.tsv:3 (b.wav)", cause)


@pytest.mark.parametrize(
    "suffix", ["wav", "aiff", "au", "w64", "rf64", "nist", "mp3", "ogg", "opus", "flac"]
)
def test_truncated_files(folder, suffix):
    path = replace_second(folder, f"b.{suffix}")
    soundfile.write(path, NOISE, 16000, **(OPUS if suffix == "opus" else {}))
    os.truncate(path, path.stat().st_size * 2 // 3)
    message = rf"train.tsv:3 \(b.{suffix}\): is truncated"
    if suffix == "flac":  # whose header does not give the size in bytes
        split = folder.load()
        with pytest.raises(InputError, match=message):
            split.audio(1)
    else:
        with pytest.raises(InputError, match=message):
            folder.load()


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "options"),
    [("b.m4a", "-movflags faststart"), ("b.webm", ""), ("b.avi", ""), ("b.wv", ""), ("b.wma", "")],
)
def test_truncated_containers(folder, name, options):
    path = replace_second(folder, name)
    ffmpeg(folder.audio / "c.wav", options, path)
    os.truncate(path, path.stat().st_size * 2 // 3)
    assert_mentions(folder.refusal(), f"train.tsv:3 ({name})", "truncated")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_is_named_when_read(folder, value):
    sound = tone(330, 0.75)
    sound[8000] = value
    soundfile.write(folder.audio / "b.wav", sound, 16000, "FLOAT")
    split = folder.load()
    with pytest.raises(InputError, match=r"train.tsv:3 \(b.wav\): holds NaN .* 0.50 s"):
        split.audio(1)


@pytest.mark.parametrize(
    ("sound", "cause"),
    [
        (np.zeros(12000), "is silent"),
        (tone(330, 0.75) * 32768, "full scale is 1"),
    ],
)
def test_odd_levels_are_read_with_one_warning(folder, caplog, sound, cause):
    soundfile.write(folder.audio / "b.wav", sound, 16000, "FLOAT")
    split = folder.load()
    for index in (0, 1, 2, 1):
        assert np.isfinite(split.audio(index)).all()
    (warning,) = caplog.messages
    assert_mentions(warning, "train.tsv:3 (b.wav)", cause)


def test_limit_on_clip_length_spares_streams(folder):
    path, size = folder.audio / "b.wav", (MAX_CLIP_SECONDS + 1) * 32000
    with path.open("r+b") as file:  # sparse, so it takes no room
        file.seek(40)
        file.write(struct.pack("<I", size))
        file.truncate(44 + size)
    assert_mentions(folder.refusal(), "train.tsv:3", "limit of 2 hours")
    with pytest.raises(InputError, match="limit of 2 hours"):
        read_audio(str(path), 16000)
    assert len(next(stream_audio(str(path), 16000))) <= reading.BLOCK_VALUES


@pytest.mark.parametrize("suffix", ["wav", "mp3"])
def test_block_boundaries_leave_no_trace(tmp_path, monkeypatch, suffix):
    path = str(tmp_path / f"a.{suffix}")
    soundfile.write(path, NOISE.reshape(-1, 2), 44100)
    monkeypatch.setattr(reading, "BLOCK_VALUES", 3000)
    blocks = list(stream_audio(path, 16000))
    assert len(blocks) > 5
    whole = convert(soundfile.read(path)[0], 44100, 16000)
    np.testing.assert_allclose(np.concatenate(blocks), whole, atol=1e-5)


def test_convert_scales_integers_and_refuses_doubtful_arrays():
    assert convert(np.int16([-32768, 16384]), 8, 8).tolist() == [-1, 0.5]
    assert convert(np.uint8([0, 128]), 8, 8).tolist() == [-1, 0]
    for array in (np.zeros((2, 100)), np.zeros((9, 2, 2)), np.int64([1]), np.array([np.nan])):
        with pytest.raises(InputError):
            convert(array, 16000, 16000)


def test_clips_left_out_of_training_at_the_exact_bounds(folder):
    # 400 samples make one frame and 1040 three, which "L L" needs and "L L A" exceeds.
    cases = [(399, "A"), (400, "A"), (1040, "L L"), (1040, "L L A"), (9000, ""), (9001, "A " * 99)]
    for number, (samples, _) in enumerate(cases):
        soundfile.write(folder.audio / f"{number}.wav", NOISE[:samples], 16000)
    folder.manifest([f"{number}.wav" for number in range(6)], [samples for samples, _ in cases])
    folder.write("train.ltr", [line for _, line in cases])
    split = folder.load()
    reasons = left_out(split, Wav2VecArchitecture(), None, 9000)
    assert {reason: rows.tolist() for reason, rows in reasons.items()} == {
        Reason.TOO_SHORT: [0],
        Reason.TOO_LONG: [5],
        Reason.IMPOSSIBLE: [3],
    }
    for line, row in zip(describe_left_out(split, reasons), (0, 5, 3), strict=True):
        assert_mentions(line, "1 of 6 clips", f"train.tsv:{row + 2} ({row}.wav)")
    assert left_out(split, Wav2VecArchitecture(), 1040, None)[Reason.TOO_SHORT].tolist() == [0, 1]
    # The split itself keeps them whole, for validation to score.
    assert [len(split.audio(row)) for row in range(6)] == [samples for samples, _ in cases]


@seeded
@given(st.integers(1, 5000), st.sampled_from([8000, 11025, 16000, 22050, 44100, 48000, 96000]))
def test_the_header_predicts_the_length(samples, rate):
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        soundfile.write(file.name, np.full(samples, 0.1), rate)
        assert read_header(file.name) == (samples, rate, 1)
        assert len(read_audio(file.name, 16000)) == int(samples * 16000 / rate + 0.5)


@seeded
@given(st.sampled_from(["wav", "flac", "ogg", "mp3"]), st.integers(0, 80), st.binary(max_size=4))
def test_a_damaged_header_gives_finite_audio_or_an_input_error(suffix, start, scrap):
    with tempfile.NamedTemporaryFile(suffix=f".{suffix}") as file:
        soundfile.write(file.name, tone(seconds=0.2), 16000)
        file.seek(start)
        file.write(scrap)
        file.flush()
        with suppress(InputError):
            assert np.isfinite(read_audio(file.name, 16000)).all()
