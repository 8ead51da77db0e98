"""Whatever names a speaker's channel decides which channel the clip is cut from."""

import io
import json

import numpy as np
import pytest
import soundfile

from tests.prepare.dialogue import ALL, ANA, APART, BEN, MIX, RATE, TURNS, record
from tests.prepare.sources import read_rows, write_csv, write_text
from tests.prepare.test_annotations import write_grid
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import FilterOptions, Options, SourceOptions, pipeline


@pytest.mark.parametrize(
    "names", [("left", "right"), ("L", "R"), ("ch0", "ch1"), ("Channel 1", "tx@channel_2")]
)
def test_tiers_named_for_channels(folder, prepare, assert_cut, names):
    record(folder / "talk.wav", ANA, BEN)
    write_grid(folder / "talk.TextGrid", dict(zip(names, TURNS.values(), strict=True)))
    prepare(folder, "--tier", "*", *ALL)
    assert_cut()


@pytest.mark.parametrize("sides", ["AB", "01"])
def test_an_stm_file_for_each_channel(folder, prepare, assert_cut, sides):
    record(folder / "call.wav", ANA, BEN)
    for side, text in zip(sides, APART, strict=True):
        write_text(folder / f"call_{side}.stm", [f"call {side} unknown 1 2 {text}"])
    prepare(folder, *ALL)
    assert_cut()


def test_speakers_get_the_mix_unless_the_user_names_channels(folder, prepare, refusal, assert_cut):
    record(folder / "talk.wav", ANA, BEN)
    write_grid(folder / "talk.TextGrid", {"A": TURNS["ana"], "B": TURNS["ben"]})
    assert "is 'Cy'" in refusal(folder, "--tier", "A", "--channel", "Cy=left")
    assert "has 2 channels" in refusal(folder, "--tier", "A", "--channel", "A=3")
    prepare(folder, "--tier", "B", *ALL)
    assert_cut({"two": MIX})
    prepare(folder, "--tier", "*", "--channel", "A=left", "--channel", "B=2", "--overwrite", *ALL)
    assert_cut()


@pytest.mark.parametrize("sides", ["AB", "12", "01"])
def test_the_channel_of_an_stm_line(folder, prepare, assert_cut, sides):
    record(folder / "call.wav", ANA, BEN)
    lines = [f"call {sides[0]} ana 1 2 one", f"call {sides[1]} ben 1 2 two"]
    write_text(folder / "call.stm", lines)
    prepare(folder, *ALL)
    assert_cut()


def write_kaldi(folder, sounds, fifth=("", "")):
    record(folder / "my call.wav", ANA, BEN)
    write_text(folder / "wav.scp", [f"a {sounds[0]}", f"b {sounds[1]}"])
    write_text(folder / "segments", [f"u a 1 2 {fifth[0]}", f"v b 1 2 {fifth[1]}"])
    write_text(folder / "text", ["u one", "v two"])


@pytest.mark.parametrize(
    ("command", "sides"),
    [
        ("/tools/sph2pipe -f wav -p -c {} 'my call.wav' |", "12"),
        ("sox 'my call.wav' -r 16000 -b 16 -t wav - remix {} |", "12"),
        ("ffmpeg -v 8 -i 'my call.wav' -af 'pan=mono|c0=c{}' -f wav - |", "01"),
        ("ffmpeg -i 'my call.wav' -map_channel 0.0.{} -ar 16000 -f wav pipe:1|", "01"),
    ],
)
def test_a_kaldi_command_that_picks_a_channel(folder, prepare, assert_cut, command, sides):
    write_kaldi(folder, [command.format(side) for side in sides])
    write_text(folder / "reco2file_and_channel", ["a call A", "b call A"])
    prepare(folder, *ALL)
    assert_cut()


@pytest.mark.parametrize(
    "command",
    [
        "sox a.wav -t wav - remix 1 speed 1.1 |",
        "sox a.wav -t wav - trim 5 |",
        "sph2pipe -f wav -t 3:9 a.sph |",
        "ffmpeg -ss 4 -i a.wav -f wav - |",
        "sph2pipe -f wav a.sph | sox - -t wav - reverse |",
    ],
)
def test_a_kaldi_command_that_alters_the_sound_is_refused(folder, refusal, command):
    write_kaldi(folder, ["my call.wav", command])
    assert "wav.scp:2: this is a piped command" in refusal(folder)


def test_kaldis_files_that_name_channels(folder, prepare, assert_cut):
    write_kaldi(folder, ["my call.wav"] * 2, fifth="01")
    prepare(folder, *ALL)
    assert_cut()
    write_kaldi(folder, ["my call.wav"] * 2)
    write_text(folder / "reco2file_and_channel", ["a call A", "b call B"])
    prepare(folder, *ALL, "--overwrite")
    assert_cut()


def write_table(folder, sides):
    record(folder / "call.wav", ANA, BEN)
    rows = [("call.wav", 1, 2, side, text) for side, text in zip(sides, APART, strict=False)]
    write_csv(folder / "list.csv", [("audio", "start", "end", "Channel", "text"), *rows])


@pytest.mark.parametrize("sides", ["01", "12", "AB", ("Left", "Right"), ("0.0", "1.0")])
def test_a_column_of_channels(folder, prepare, assert_cut, sides):
    write_table(folder, sides)
    prepare(folder, *ALL)
    assert_cut()


def test_it_asks_what_a_channel_means(folder, prepare, refusal, advised, assert_cut):
    write_table(folder, "1")
    assert "may count from 0 or from 1" in advised(folder, "--channel", *ALL)
    assert_cut({"one": APART["one"]})
    write_table(folder, ["agent", "caller"])
    assert "'caller' is not a number or a side" in refusal(folder, "--overwrite")
    prepare(folder, "--channel", "agent=1", "--channel", "caller=2", "--overwrite", *ALL)
    assert_cut()


def test_a_broadcasters_name_is_no_channel(folder, prepare, assert_cut):
    write_table(folder, ["Radio Two"])
    prepare(folder, *ALL)
    assert_cut({"one": MIX})


def test_a_mono_file_is_the_channel_already(folder, prepare, out):
    record(folder / "b.wav", BEN)
    write_csv(folder / "list.csv", [("audio", "channel", "text"), ("b.wav", "B", "two")])
    prepare(folder, *ALL)
    assert read_rows(out, "train") == [(folder / "b.wav", len(BEN), "two")]


def test_whole_channels_in_a_nemo_manifest(folder, prepare, assert_cut):
    record(folder / "call.wav", ANA, BEN)
    rows = [
        {"audio_filepath": "call.wav", "channel_selector": n, "text": text}
        for n, text in enumerate(APART)
    ]
    write_text(folder / "manifest.json", map(json.dumps, rows))
    prepare(folder, *ALL)
    assert_cut({"one": ANA, "two": BEN})


def test_one_channels_text_is_not_aligned_with_the_mix(folder, out):
    record(folder / "call.wav", ANA, BEN)
    write_csv(folder / "list.csv", [("audio", "channel", "text"), ("call.wav", "B", "two")])
    options = Options(filters=FilterOptions(max_seconds=2))
    with pytest.raises(InputError, match=r"list\.csv:2: the text is that of one channel"):
        pipeline.prepare([(folder, SourceOptions())], out, options, lambda audio, text: [])


def test_lhotses_supervisions_count_from_zero(folder, prepare, assert_cut):
    record(folder / "call.wav", ANA, BEN)
    rows = [
        {
            "id": text,
            "recording_id": "call",
            "start": 1.0,
            "duration": 1.0,
            "channel": n,
            "text": text,
        }
        for text, n in [("two", 1), ("both", [0, 1])]
    ]
    write_text(folder / "supervisions.jsonl", map(json.dumps, rows))
    prepare(folder, *ALL)
    assert_cut({"two": APART["two"], "both": MIX})


def test_a_channel_of_audio_inside_parquet(folder, prepare, out):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    soundfile.write(call := io.BytesIO(), np.c_[ANA, BEN], RATE, format="wav")
    columns = {"audio": [call.getvalue()], "channel": ["right"], "text": ["two"]}
    parquet.write_table(pyarrow.table(columns), folder / "a.parquet")
    prepare(folder, *ALL)
    [(location, _, _)] = read_rows(out, "train")
    archive, offset, length = str(location).rsplit(":", 2)
    content = (out / archive).read_bytes()[int(offset) :][: int(length)]
    np.testing.assert_array_equal(soundfile.read(io.BytesIO(content), dtype="int16")[0], BEN)


def test_a_part_of_inverted_stereo_is_speech(folder, prepare, assert_cut):
    record(folder / "talk.wav", ANA, -ANA)
    write_grid(folder / "talk.TextGrid", {"words": TURNS["ana"]})
    prepare(folder, *ALL)
    assert_cut({"one": APART["one"]})
