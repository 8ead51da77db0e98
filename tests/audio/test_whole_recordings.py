"""All that a player would play is read, at the times that it would play it."""

import io
import os
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import soundfile

from tests.audio.sounds import COVER, ID3V1, RATE, encoded, start_of, sweep
from tests.data.folders import ffmpeg, needs_ffmpeg, tone
from w2v_plugin.audio import files
from w2v_plugin.audio.reading import decode_audio, read_header, stream_audio
from w2v_plugin.errors import InputError

NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, 2 * RATE)
PICTURE = "-f lavfi -i color=s=32x32:r=25:d={} -map 1:v -map 0:a"


@pytest.fixture
def read(tmp_path):
    """Reads bytes as a file, from memory and from a zip; all agree, and with their headers."""

    def run(content):
        path, archive = tmp_path / "recording", tmp_path / "all.zip"
        path.write_bytes(content)
        with zipfile.ZipFile(archive, "w") as file:
            file.writestr("a", content)
            file.writestr("b", content)
        audio, warning = decode_audio(str(path), RATE)
        assert warning is None
        for location, held in [
            (path, None),
            ("a", content),
            (f"{archive}:31:{len(content)}", None),
        ]:
            header = read_header(location, held)
            assert int(header.samples * RATE / header.rate + 0.5) == len(audio)
            assert np.array_equal(np.concatenate([*stream_audio(location, RATE, held)]), audio)
        return audio

    return run


@pytest.fixture
def made(tmp_path):
    """A file that the ffmpeg program makes from samples."""

    def run(sound, name, options="", rate=RATE):
        soundfile.write(tmp_path / "input.wav", sound, rate)
        ffmpeg(tmp_path / "input.wav", f"{options} -y", tmp_path / name)
        return (tmp_path / name).read_bytes()

    return run


@pytest.fixture
def without_pyav(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)


@pytest.mark.parametrize("kind", ["wav", "rf64", "flac", "ogg", "opus", "aiff", "au", "caf"])
@pytest.mark.parametrize(("rate", "channels"), [(RATE, 1), (48000, 2)])
def test_joined_files_are_read_one_after_another(read, without_pyav, kind, rate, channels):
    middle = np.tile(sweep(300, 0.5, rate)[:, None], channels)
    parts = encoded(kind, sweep(200)), encoded(kind, middle, rate), encoded(kind, sweep(400))
    expected = np.r_[sweep(200), sweep(300, 0.5), sweep(400)]
    np.testing.assert_allclose(read(b"".join(parts)), expected, atol=0.15)


@pytest.mark.parametrize("kind", ["wav", "flac", "ogg"])
def test_a_file_joined_to_itself(read, monkeypatch, kind):
    """Both parts have the same length, and in Ogg the same serial number."""
    content = encoded(kind, NOISE)
    monkeypatch.setattr(files, "CHUNK_BYTES", len(content) + 2)  # a chunk ends within the join
    alone = soundfile.read(io.BytesIO(content), dtype="float32")[0]
    assert np.array_equal(read(content * 2), np.tile(alone, 2))


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.m4a", ""),
        ("a.mp4", "-movflags frag_keyframe+empty_moov"),
        ("a.wma", ""),
        ("a.flv", "-c:a aac"),
        ("a.webm", ""),
        ("a.aac", ""),
    ],
)
def test_joined_containers(read, made, name, options):
    first, second = made(sweep(200), name, options), made(sweep(500), name, options)
    audio = read(first + second)
    assert start_of(sweep(500), audio) - start_of(sweep(200), audio) == pytest.approx(1, abs=0.1)


@needs_ffmpeg
def test_joined_matroska_whose_parts_differ_in_codec_and_rate(read, made):
    audio = read(made(sweep(200), "a.mka") + made(sweep(500), "b.mka", "-c:a flac -ar 44100"))
    assert start_of(sweep(500), audio) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", ["wav", "flac"])
def test_a_tag_before_each_of_two_joined_files(read, without_pyav, kind):
    audio = read((COVER + encoded(kind, NOISE)) * 2)
    np.testing.assert_allclose(audio, np.tile(NOISE, 2), atol=1e-4)


def test_decoding_finds_a_flac_join_that_the_ends_of_the_file_hide():
    content = encoded("flac", np.r_[NOISE[:4096], np.zeros(9 * 4096)]) * 2
    assert sum(map(len, stream_audio("a", RATE, content))) == 20 * 4096


def test_a_cut_part_of_a_joined_file_is_refused():
    content = encoded("ogg", np.tile(NOISE, 3))
    with pytest.raises(InputError, match=r"a\.ogg: is truncated"):
        read_header("a.ogg", content[:-999] + content)


def test_a_flac_whose_tags_have_a_wrong_size_is_measured_by_decoding():
    content = bytearray(encoded("flac", NOISE))
    content[44] = 1  # the block after STREAMINFO now takes in a part of the first frame
    decoded = sum(map(len, stream_audio("a", RATE, bytes(content))))
    assert read_header("a", bytes(content)).samples == decoded


def test_a_flac_count_that_is_too_low(read):
    content = encoded("flac", NOISE)
    audio = read(content[:22] + struct.pack(">I", 10000) + content[26:])
    np.testing.assert_allclose(audio, NOISE, atol=1e-4)


@needs_ffmpeg
@pytest.mark.parametrize(
    ("options", "between", "rate"),
    [
        ("", b"", RATE),
        ("-id3v2_version 0", b"", RATE),
        ("-id3v2_version 0", ID3V1 + COVER, RATE),
        ("", b"", 44100),
        ("-write_xing 0", b"", RATE),
        ("-write_xing 0 -id3v2_version 0", b"", 44100),
    ],
    ids=["tagged", "bare", "cover", "other rate", "no table", "no table and other rate"],
)
def test_joined_mp3_keeps_the_times_of_the_ffmpeg_program(
    read, made, tmp_path, options, between, rate
):
    first = made(sweep(200), "a.mp3", options)
    content = first + between + made(sweep(500, 1, rate), "b.mp3", options, rate)
    (path := tmp_path / "joined.mp3").write_bytes(content)
    played = np.frombuffer(ffmpeg(path, f"-v quiet -ar {RATE} -f f32le", "-"), "<f4")
    audio = read(content)
    assert abs(len(audio) - len(played)) < 0.04 * RATE  # a frame
    for pitch in (200, 500):
        assert start_of(sweep(pitch), audio) == pytest.approx(
            start_of(sweep(pitch), played), abs=0.04
        )


def test_a_short_mp3_after_a_long_one(read):
    audio = read(encoded("mp3", np.tile(NOISE, 20) / 9) + encoded("mp3", sweep(500, 0.2)))
    assert start_of(sweep(500, 0.2), audio) == pytest.approx(40.1, abs=0.1)


@pytest.mark.parametrize(("frames", "size"), [(0.5, 1), (0.5, 0.5), (3, 1), (0, 0)])
def test_a_wrong_xing_table(read, frames, size):
    content = bytearray(encoded("mp3", sweep(200, 2)))
    place = content.index(b"Xing") + 8
    stated = struct.unpack_from(">2I", content, place)
    struct.pack_into(">2I", content, place, int(stated[0] * frames), int(stated[1] * size))
    audio = read(bytes(content))
    assert 2 <= len(audio) / RATE < 2.2 and 0 <= start_of(sweep(200, 2), audio) < 0.12


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3"])
@pytest.mark.parametrize("trailer", [ID3V1, COVER, bytes(500)], ids=["v1", "cover", "zeros"])
def test_tags_and_padding_are_not_audio(read, without_pyav, kind, trailer):
    np.testing.assert_allclose(read(encoded(kind, tone()) + trailer), tone(), atol=0.03)


@pytest.mark.parametrize("padding", [b"", b"\0"])
def test_chunks_after_a_wavs_samples_are_not_audio(read, padding):
    content = encoded("wav", NOISE[:999], subtype="PCM_U8")[: 44 + 999] + padding
    content += b"cue " + struct.pack("<I", 400) + b"x" * 400
    assert [len(read(content * parts)) for parts in (1, 2)] == [999, 1998]


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT", "ULAW", "IMA_ADPCM"])
@pytest.mark.parametrize("size", [0, 0xFFFFFFFF, 6144])
def test_a_wav_whose_sizes_were_never_put_right(read, subtype, size):
    whole = encoded(
        "wav", np.c_[np.r_[np.zeros(4000), NOISE], np.r_[NOISE, np.zeros(4000)]], RATE, subtype
    )
    content = bytearray(whole)
    for place in (4, content.index(b"data") + 4):
        struct.pack_into("<I", content, place, size)
    expected = soundfile.read(io.BytesIO(whole))[0].mean(1)
    np.testing.assert_allclose(read(bytes(content)), expected, atol=0.01)


def test_an_au_whose_size_is_zero(read, without_pyav):
    content = encoded("au", NOISE)
    np.testing.assert_allclose(read(content[:8] + bytes(4) + content[12:]), NOISE, atol=1e-4)


def test_a_wav_of_over_4_gib_whose_size_wrapped_round(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(encoded("wav", NOISE))
    os.truncate(path, path.stat().st_size + 2**32)  # sparse, so it takes no room
    assert read_header(path) == (len(NOISE) + 2**31, RATE, 1)


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.ts", "-c:a aac"),
        ("a.m2ts", ""),
        ("a.mpg", ""),
        ("a.flv", "-c:a aac"),
        ("a.ac3", ""),
        ("a.mp2", ""),
        ("a.m4a", "-c:a alac"),
        ("a.mov", "-c:a pcm_u8"),
        ("a.wav", "-c:a libmp3lame"),
        ("a.mka", "-c:a aac -af pan=7.1|" + "|".join(f"c{n}=c0" for n in range(8))),
        ("a.mp4", "-metadata title=caf\udce9"),
    ],
)
def test_a_format_gives_the_samples_of_the_ffmpeg_program(read, made, tmp_path, name, options):
    audio = read(made(sweep(200), name, options))
    played = soundfile.read(io.BytesIO(ffmpeg(tmp_path / name, f"-ar {RATE} -f au", "-")))[0]
    played = played.reshape(len(played), -1).mean(1)
    assert abs(len(audio) - len(played)) <= 1024  # newer FFmpegs trim an encoder's padding
    np.testing.assert_allclose(audio[:RATE], played[:RATE], atol=2e-3)


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "delay"),
    [("a.mp4", 4), ("a.mkv", 4), ("a.mkv", 0.08), ("a.ogv", 4), ("a.ts", 30), ("a.flv", 100)],
)
def test_sound_that_starts_after_the_picture(read, made, name, delay):
    codec = "-c:a aac" if name == "a.flv" else ""
    options = f"{PICTURE.format(delay + 2)} -af asetpts=PTS+{delay}/TB {codec}"
    audio = read(made(sweep(200), name, options))
    assert start_of(sweep(200), audio) == pytest.approx(delay, abs=0.03)


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "gap", "picture"),
    [
        *[(name, 3, False) for name in ("a.m4a", "a.webm", "a.ts", "a.ogg", "a.opus")],
        ("a.mka", 20, False),
        ("a.ts", 20, True),
    ],
)
def test_a_gap_in_the_timestamps_is_silence(read, made, name, gap, picture):
    sound = np.r_[sweep(200), np.zeros(3 * RATE), sweep(500)]
    options = f"{PICTURE.format(gap + 5) * picture} -af asetpts=PTS+gte(T\\,2.5)*{gap}/TB"
    audio = read(made(sound, name, options))
    assert start_of(sweep(200), audio) == pytest.approx(0, abs=0.04)
    assert start_of(sweep(500), audio) == pytest.approx(4 + gap, abs=0.04)


@needs_ffmpeg
def test_uneven_timestamps_put_no_holes_into_speech(read, made):
    options = "-c:a pcm_s16le -af asetpts=PTS+0.04*sin(9*T)/TB"
    np.testing.assert_allclose(read(made(NOISE, "a.mka", options)), NOISE, atol=1e-4)


@needs_ffmpeg
@pytest.mark.parametrize(
    "options", ["", "-output_ts_offset 5000", "-ar 44100 -ac 2", "-mpegts_start_pid 300"]
)
def test_broadcasts_joined_where_the_clock_restarts_or_jumps(read, made, options):
    audio = read(made(sweep(200), "a.ts") + made(2**0.5 * sweep(500), "b.ts", options))
    assert start_of(sweep(500), audio) - start_of(sweep(200), audio) == pytest.approx(1, abs=0.04)


@needs_ffmpeg
@pytest.mark.parametrize("offset", [0, 5000])
def test_joined_broadcasts_keep_their_sound_with_their_picture(read, made, offset):
    """The first one's sound ends 2 s before its picture, and the second one's starts 4 s after."""
    late = f"{PICTURE.format(6)} -af asetpts=PTS+4/TB -output_ts_offset {offset}"
    audio = read(made(sweep(200), "a.ts", PICTURE.format(3)) + made(sweep(500), "b.ts", late))
    assert start_of(sweep(500), audio) == pytest.approx(3 + 4, abs=0.06)


@needs_ffmpeg
def test_the_default_track_is_read(read, made):
    options = "-f lavfi -i anullsrc=d=1 -map 1 -map 0 -disposition:0 0 -disposition:1 default"
    assert start_of(sweep(200), read(made(sweep(200), "a.mkv", options))) < 0.03


@needs_ffmpeg
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (PICTURE.format(1) + " -an", "has no sound track"),
        ("-af asetpts=PTS+gte(T\\,1)*360000/TB", "clock jumps by 100 hours"),
    ],
)
def test_a_file_that_cannot_be_played_says_why(made, options, cause):
    with pytest.raises(InputError, match=f"a.mkv: .*{cause}"):
        read_header("a.mkv", made(NOISE, "a.mkv", options))


@needs_ffmpeg
def test_a_glitch_is_passed_over_with_a_warning_and_much_damage_is_refused(made, caplog):
    content = made(np.r_[NOISE, NOISE, sweep(500)], "a.m4a")
    middle = len(content) // 2

    def spoilt(length):
        return content[:middle] + bytes(length) + content[middle + length :]

    audio = np.concatenate([*stream_audio("a.m4a", RATE, spoilt(1500))])
    assert start_of(sweep(500), audio) == pytest.approx(4, abs=0.1)
    assert "a.m4a: has damage at 2." in caplog.text
    with pytest.raises(InputError, match="packets cannot be decoded"):
        read_header("a.m4a", spoilt(middle // 2))


@needs_ffmpeg
def test_a_long_pause_is_streamed_in_bounded_memory(made):
    content = made(NOISE, "a.mka", "-af asetpts=PTS+gte(T\\,1)*10800/TB")
    read_header("warm-up", made(NOISE, "b.mka"))
    tracemalloc.start()
    try:
        samples = sum(map(len, stream_audio("a.mka", RATE, content)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert samples / RATE == pytest.approx(10802, abs=0.05) and peak < 30e6


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3"])
def test_the_header_of_an_ordinary_file_takes_a_few_small_reads(monkeypatch, tmp_path, kind):
    path = tmp_path / f"a.{kind}"
    soundfile.write(path, np.tile(NOISE, 20), RATE)
    lengths, original = [], files.Source.read

    def spy(self, offset, length):
        lengths.append(length)
        return original(self, offset, length)

    monkeypatch.setattr(files.Source, "read", spy)
    assert read_header(path) == (40 * RATE, RATE, 1)
    assert 0 < sum(lengths) < 20_000


@pytest.mark.slow
def test_pyav_is_imported_only_when_a_file_needs_it(tmp_path):
    soundfile.write(path := tmp_path / "a.mp3", NOISE, RATE)
    script = (
        "import sys; from w2v_plugin.audio.reading import read_audio\n"
        "read_audio(sys.argv[1], 16000); sys.exit('av' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
