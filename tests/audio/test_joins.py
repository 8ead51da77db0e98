"""Two formats joined in one file are read whole or refused, and never as the first alone."""

import functools
import io
import struct

import numpy as np
import pytest
import soundfile

from tests.audio.sounds import COVER, ID3V1, RATE, encoded, start_of, sweep
from tests.data.folders import ffmpeg, needs_ffmpeg
from w2v_plugin.audio.reading import decode_audio, read_header, stream_audio
from w2v_plugin.errors import InputError

pytestmark = needs_ffmpeg

# Name -> ffmpeg's options. Those of `PIPED` go to a pipe, and so state no size.
COMMON = {
    "wav": "-f wav",
    "flac": "-f flac",
    "mp3": "-f mp3",
    "ogg": "-f ogg -c:a libvorbis",
    "opus": "-f opus",
    "m4a": "-f ipod",
    "aiff": "-f aiff",
    "aac": "-f adts",
    "webm": "-f webm",
}
RARE = {
    "au": "-f au",
    "caf": "-f caf",
    "w64": "-f w64",
    "oga": "-f ogg -c:a flac",
    "mka": "-f matroska -c:a flac",
    "wv": "-f wv",
    "tta": "-f tta",
    "mp2": "-f mp2",
    "ac3": "-f ac3 -ar 44100",
    "eac3": "-f eac3 -ar 48000",
    "wma": "-f asf",
    "flv": "-f flv -c:a aac",
    "avi": "-f avi -c:a libmp3lame",
    "ts": "-f mpegts",
    "mpg": "-f mpeg",
    "bare mp3": "-f mp3 -write_xing 0 -id3v2_version 0",
}
PIPED = {"piped wav": "-f wav", "piped flac": "-f flac", "live webm": "-f webm"}
FORMATS = COMMON | RARE | PIPED
# Nothing tells frames after one of these from frames inside it, short of demuxing.
UNSIZED = ("wma", "flv", "avi", "ts", "mpg", "live webm")
FRAMES = ("mp3", "bare mp3", "mp2", "aac", "ac3", "eac3")
APE_TAG = b"".join(
    [
        b"APETAGEX" + struct.pack("<4I8x", 2000, 47, 1, 0xA0000000),
        struct.pack("<2I", 1, 0) + b"Title\0a",
        b"APETAGEX" + struct.pack("<4I8x", 2000, 47, 1, 0x80000000),
    ]
)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two sounds of a second in a format. One call of ffmpeg makes each sound in many formats."""
    folder = tmp_path_factory.mktemp("formats")

    @functools.cache
    def files(pitch, names):
        soundfile.write(wav := folder / f"{pitch}.wav", sweep(pitch), RATE)
        if names[0] in PIPED:
            return {names[0]: ffmpeg(wav, PIPED[names[0]], "-")}
        targets = {name: folder / f"{pitch}-{name.replace(' ', '')}" for name in names}
        options = " ".join(f"{FORMATS[name]} {target}" for name, target in targets.items())
        ffmpeg(wav, f"{options} -f null", "-")
        return {name: target.read_bytes() for name, target in targets.items()}

    def content(name, pitch):
        group = COMMON if name in COMMON else RARE if name in RARE else [name]
        return files(pitch, tuple(group))[name]

    return content


@functools.lru_cache(4)
def decoded(content):
    audio = np.concatenate([*stream_audio("a", RATE, content)])
    header = read_header("a", content)
    assert int(header.samples * RATE / header.rate + 0.5) == len(audio)
    return audio


def check_pair(made, first, second, between=b""):
    parts = made(first, 200), made(second, 500)
    if first in UNSIZED and second in FRAMES:
        with pytest.raises(InputError, match="a: is two files joined"):
            read_header("a", between.join(parts))
        return
    audio, alone = decoded(between.join(parts)), decoded(parts[0])
    assert start_of(sweep(200), audio) == pytest.approx(0, abs=0.08), (first, second)
    assert start_of(sweep(500), audio) == pytest.approx(len(alone) / RATE, abs=0.15), (
        first,
        second,
    )
    assert 1.9 < len(audio) / RATE < 2.4, (first, second)


@pytest.mark.parametrize("first", COMMON)
def test_each_pair_of_common_formats_is_read_whole(made, first):
    for second in COMMON:
        check_pair(made, first, second)


@pytest.mark.slow
@pytest.mark.parametrize("first", FORMATS)
def test_each_pair_of_all_formats(made, first):
    for second in FORMATS:
        check_pair(made, first, second)


def test_frames_after_a_container_that_states_no_size_are_refused(made):
    check_pair(made, "live webm", "mp3")


@pytest.mark.parametrize("name", COMMON)
def test_trailing_tags_and_padding_are_no_second_file(made, name, tmp_path):
    alone = decoded(made(name, 200))
    for trailer in (ID3V1, APE_TAG + ID3V1, COVER, bytes(500)):
        (path := tmp_path / "a").write_bytes(made(name, 200) + trailer)
        audio, warning = decode_audio(str(path), RATE)
        assert np.array_equal(audio, alone) and warning is None, trailer[:8]


@pytest.mark.parametrize("first", COMMON)
def test_tags_between_two_formats(made, first):
    check_pair(made, first, "ogg", APE_TAG + ID3V1 + COVER)


def test_a_file_inside_a_tag_is_no_part(made):
    inner = encoded("wav", sweep(500, 0.2))
    size = bytes(len(inner) >> shift & 0x7F for shift in (21, 14, 7, 0))
    tag = b"ID3\3\0\0" + size + inner
    assert len(decoded(tag + made("flac", 200) + tag)) == RATE


@pytest.mark.parametrize("shift", range(-5, 3))
def test_a_join_at_the_end_of_a_chunk(made, monkeypatch, shift):
    first = made("aac", 200)
    monkeypatch.setattr("w2v_plugin.audio.files.CHUNK_BYTES", len(first) + shift)
    assert read_header("a", first + made("m4a", 500)).samples > 2 * RATE


def test_a_second_file_that_is_smaller_than_a_flac_frame(made):
    noise = np.random.default_rng(0).uniform(-0.9, 0.9, (4096 * 3 + 10, 2))
    soundfile.write(first := io.BytesIO(), noise, RATE, format="flac")
    assert read_header("a", first.getvalue() + made("opus", 500)).samples == len(noise) + RATE


@pytest.mark.parametrize("first", ["wav", "aiff", "m4a", "webm"])
def test_a_first_part_that_is_cut_short_is_refused(made, first):
    with pytest.raises(InputError, match=r"truncated|damaged"):
        read_header("a", made(first, 200)[:-999] + made("wav", 500))


@pytest.mark.parametrize("name", ["ts", "mp2"])
@pytest.mark.slow
def test_a_stream_that_is_cut_anywhere_is_one_file(made, name):
    content = (made(name, 200) * 2)[len(made(name, 200)) // 2 + 77 :]
    assert 1 <= read_header("a", content).samples / RATE < 1.6


@pytest.mark.filterwarnings("error")  # PyAV 19 warns of options that a format does not take
@pytest.mark.parametrize("options", ["-f ipod", "-f matroska", "-f asf", "-f avi"])
def test_tags_that_are_not_utf8(tmp_path, options):
    soundfile.write(wav := tmp_path / "a.wav", sweep(200), RATE)
    ffmpeg(wav, f"{options} -metadata title=cafX -metadata:s:a title=cafX", tmp_path / "a")
    content = (tmp_path / "a").read_bytes().replace(b"cafX", b"caf\xe9")
    assert start_of(sweep(200), decoded(content)) == pytest.approx(0, abs=0.08)
