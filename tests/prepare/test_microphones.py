"""Whatever names a speaker's recording or channel decides where the clip is cut from."""

import io
import json

import numpy as np
import pympi
import pytest
import soundfile

from tests.prepare.sources import read_rows, write_csv, write_text
from tests.prepare.test_annotations import write_grid
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import FilterOptions, Options, SourceOptions, pipeline

RATE = 16000
ANA, BEN, ROOM = np.random.default_rng(0).integers(-9000, 9000, (3, 6 * RATE)).astype("i2") & ~1
# They speak at the very same time, which is no conflict on two microphones.
TURNS = {"ana": [(1, 2, "one")], "ben": [(1, 2, "two")]}
APART = {"one": ANA[RATE : 2 * RATE], "two": BEN[RATE : 2 * RATE]}
MIX = (ANA // 2 + BEN // 2)[RATE : 2 * RATE]
ALL = ("--valid-share", 0)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def assert_cut(out):
    def check(expected=APART):
        cut = {text: soundfile.read(p, dtype="int16")[0] for p, _, text in read_rows(out, "train")}
        assert cut.keys() == expected.keys()
        for text, sound in expected.items():
            np.testing.assert_array_equal(cut[text], sound)

    return check


def record(path, *channels):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.stack(channels, 1), RATE, format="wav")


def write_eaf(folder, links, tiers=(("tx@ana", "ana"), ("tx@ben", "ben")), turns=TURNS):
    """A link is a file's name, or that with pympi's further arguments."""
    eaf = pympi.Eaf()
    for link in links:
        name, more = (link, {}) if isinstance(link, str) else link
        kind = "video/mp4" if name.endswith("mp4") else "audio/x-wav"
        eaf.add_linked_file(f"file:///C:/field/{name}", f"./{name}", kind, **more)
    for (name, participant), own in zip(tiers, turns.values(), strict=False):
        eaf.add_tier(name, part=participant)
        for start, end, text in own:
            eaf.add_annotation(name, 1000 * start, 1000 * end, text)
    eaf.to_file(str(folder / "talk.eaf"))


@pytest.mark.parametrize(
    ("files", "tiers"),
    [
        (("ana.wav", "ben.wav"), [("tx@ana", "ana"), ("tx@ben", "ben")]),
        (("2024_Ana.wav", "2024_Ben.wav"), [("a", "Ana Silva"), ("b", "Ben Okoro")]),
        (("ana/talk.wav", "ben/talk.wav"), [("ana", None), ("ben", None)]),
        (("talk_ch1.wav", "talk_ch2.wav"), [("ch1", None), ("ch2", None)]),
        (("mic1.wav", "mic2.wav"), [("mic1 words", "ana"), ("mic2 words", "ben")]),
        (("ana.wav", "ben.mp4"), [("tx@ana", None), ("tx@ben", None)]),
    ],
)
def test_each_elan_tier_is_cut_from_its_own_recording(folder, prepare, assert_cut, files, tiers):
    record(folder / files[0], ANA), record(folder / files[1], BEN)
    write_eaf(folder, files[::-1], tiers)
    report = prepare(folder, "--tier", tiers[0][0], "--tier", tiers[1][0], *ALL)
    assert_cut()
    assert "no transcript" not in report and "Overlapping" not in report


def test_each_recording_has_its_own_time_origin(folder, prepare, assert_cut):
    record(folder / "ana.wav", ANA), record(folder / "ben.wav", BEN)
    write_eaf(folder, [("ana.wav", {"time_origin": "500"}), ("ben.wav", {"time_origin": "2000"})])
    prepare(folder, *ALL)
    assert_cut({"one": ANA[24000:40000], "two": BEN[48000:64000]})


def test_a_video_and_its_sound_are_one_recording(folder, prepare, assert_cut):
    record(folder / "camera.mp4", ROOM), record(folder / "sound.wav", ANA)
    sound = "sound.wav", {"ex_from": "file:///C:/field/camera.mp4", "time_origin": "1000"}
    write_eaf(folder, [("camera.mp4", {"time_origin": "3000"}), sound], [("words", None)])
    assert "no transcript" not in prepare(folder, *ALL)
    assert_cut({"one": ANA[32000:48000]})
    (folder / "sound.wav").unlink()
    prepare(folder, *ALL, "--overwrite")
    assert_cut({"one": ROOM[64000:80000]})


def test_it_asks_which_recording_a_tier_belongs_to(folder, prepare, refusal, advised, assert_cut):
    record(folder / "x.wav", ANA), record(folder / "y.wav", BEN)
    write_eaf(folder, ["x.wav", "y.wav"])
    message = refusal(folder, "--skip-bad")
    assert "which recording the tier 'tx@ana'" in message and "tx@ana=y.wav" in message
    assert "fits 0 of the recordings" in refusal(folder, "--recording", "*=z.wav")
    answers = "--recording", "*=x.wav", "--recording", "cy=y.wav"
    assert "names no tier or speaker" in refusal(folder, *answers)
    prepare(folder, "--recording", "tx@ana=x.wav", "--recording", "ben=y.wav", *ALL)
    assert_cut()
    advised(folder, "--recording", "--tier", "tx@ben", "--overwrite", *ALL)
    assert_cut({"two": APART["one"]})


@pytest.mark.parametrize("files", [("ana.wav", "ben.wav"), ("ana/talk.wav", "ben/talk.wav")])
def test_a_missing_microphone_is_not_replaced(folder, prepare, refusal, assert_cut, files):
    record(folder / files[0], ANA)
    write_eaf(folder, files)
    assert f"its recording ./{files[1]} is not under" in refusal(folder)
    prepare(folder, "--skip-bad", *ALL)
    assert_cut({"one": APART["one"]})


@pytest.mark.parametrize(
    "names", [("left", "right"), ("L", "R"), ("ch0", "ch1"), ("Channel 1", "tx@channel_2")]
)
def test_tiers_named_for_channels(folder, prepare, assert_cut, names):
    record(folder / "talk.wav", ANA, BEN)
    write_grid(folder / "talk.TextGrid", dict(zip(names, TURNS.values(), strict=True)))
    prepare(folder, "--tier", "*", *ALL)
    assert_cut()


@pytest.mark.parametrize("names", [("ana", "ben"), ("ch1", "ch2")])
def test_tiers_named_for_files_beside_a_textgrid(folder, prepare, assert_cut, names):
    record(folder / f"talk_{names[0]}.wav", ANA), record(folder / f"talk_{names[1]}.wav", BEN)
    write_grid(folder / "talk.TextGrid", dict(zip(names, TURNS.values(), strict=True)))
    prepare(folder, "--tier", "*", *ALL)
    assert_cut()


@pytest.mark.parametrize("name", ["talk_{}.wav", "{}.wav", "2024 {} mic.wav", "{}/talk.wav"])
def test_a_microphone_that_is_not_linked(folder, prepare, refusal, assert_cut, name):
    record(folder / name.format("ana"), ANA)
    write_eaf(folder, [name.format("ana")], turns={**TURNS, "ben": [(3, 4, "two")]})
    prepare(folder, *ALL)
    assert_cut({"one": APART["one"], "two": ANA[3 * RATE : 4 * RATE]})
    record(folder / name.format("Ben"), BEN)
    assert "cannot tell which recording the tier 'tx@ben'" in refusal(folder, "--overwrite")
    prepare(folder, *ALL, "--overwrite", "--recording", "*=*.wav")
    assert_cut({"one": APART["one"], "two": ANA[3 * RATE : 4 * RATE]})
    answer = "--recording", f"ben={name.format('Ben')}"
    assert "no transcript" not in prepare(folder, *ALL, "--overwrite", *answer)
    assert_cut({"one": APART["one"], "two": BEN[3 * RATE : 4 * RATE]})


@pytest.mark.parametrize(("other", "origin"), [("talk_x.wav", 0), ("talk_ben.wav", 1)])
def test_it_asks_about_a_file_that_is_not_linked(
    folder, prepare, refusal, assert_cut, other, origin
):
    record(folder / "talk_ana.wav", ANA), record(folder / other, BEN)
    write_eaf(folder, [("talk_ana.wav", {"time_origin": str(1000 * origin)})])
    assert f"tx@ben={other}" in refusal(folder)
    prepare(folder, "--recording", f"ben={other}", *ALL)
    part = slice((1 + origin) * RATE, (2 + origin) * RATE)
    assert_cut({"one": ANA[part], "two": BEN[part]})


def test_a_folder_named_for_both_speakers_decides_nothing(folder, refusal):
    record((session := folder / "ana_ben") / "talk_ana.wav", ANA)
    record(session / "talk_ben.wav", BEN)
    write_eaf(session, ["../ana_ben/talk_ana.wav"])
    assert "cannot tell which recording the tier" in refusal(folder)


@pytest.mark.parametrize("files", [("ana", "ana_clean"), ("ana_1", "ana_2")])
def test_another_file_of_the_same_speaker_is_no_microphone(folder, prepare, assert_cut, files):
    linked, other = (f"talk_{name}.wav" for name in files)
    record(folder / linked, ANA), record(folder / other, BEN)
    write_eaf(folder, [linked], [("tx@ana", "ana")])
    prepare(folder, *ALL)
    assert_cut({"one": APART["one"]})
    prepare(folder, *ALL, "--overwrite", "--recording", f"ana={other}")
    assert_cut({"one": APART["two"]})


def test_another_sessions_recording_is_no_microphone(folder, prepare, assert_cut):
    record(folder / "ana.wav", ANA), record(folder / "ben.wav", BEN)
    write_eaf(folder, ["ana.wav"], turns={**TURNS, "ben": [(3, 4, "reply")]})
    write_grid(folder / "ben.TextGrid", {"words": TURNS["ben"]})
    prepare(folder, *ALL)
    assert_cut({**APART, "reply": ANA[3 * RATE : 4 * RATE]})


def test_recording_answers_for_textgrids(folder, prepare, refusal, assert_cut):
    record(folder / "talk_mic1.wav", ANA), record(folder / "talk_mic2.wav", BEN)
    write_grid(folder / "talk.TextGrid", TURNS)
    record(folder / "talk_2_mic1.wav", ROOM), record(folder / "talk_2_mic2.wav", BEN)
    write_grid(folder / "talk_2.TextGrid", {"ana": [(1, 2, "more")]})
    assert "ana=*_mic1.wav" in refusal(folder, "--tier", "*")
    answers = "--recording", "ana=*_mic1.wav", "--recording", "ben=*_mic2.wav"
    prepare(folder, "--tier", "*", *answers, *ALL)
    assert_cut({**APART, "more": ROOM[RATE : 2 * RATE]})


def test_recording_chooses_a_file_beside_the_namesake(folder, prepare, assert_cut):
    record(folder / "talk.wav", ANA), record(folder / "talk_ben.wav", BEN)
    write_grid(folder / "talk.TextGrid", TURNS)
    report = prepare(folder, "--tier", "*", "--recording", "ben=talk_ben.wav", *ALL)
    assert_cut()
    assert "no transcript" not in report


@pytest.mark.parametrize("sides", ["AB", "01"])
def test_an_stm_file_for_each_channel(folder, prepare, assert_cut, sides):
    record(folder / "call.wav", ANA, BEN)
    for side, text in zip(sides, APART, strict=True):
        write_text(folder / f"call_{side}.stm", [f"call {side} unknown 1 2 {text}"])
    prepare(folder, *ALL)
    assert_cut()


def test_stm_files_are_versions_only_if_they_cover_the_same(folder, prepare, refusal, assert_cut):
    record(folder / "x.wav", ANA), record(folder / "y.wav", BEN)
    write_text(folder / "first.stm", ["x 1 ana 1 2 one", "y 1 ben 1 2 two"])
    write_text(folder / "second.stm", ["x 1 ana 3 4 three"])
    prepare(folder, *ALL)
    assert_cut({**APART, "three": ANA[3 * RATE : 4 * RATE]})
    write_text(folder / "second.stm", ["y A someone 1.1 2 too"])
    assert "y.wav has two texts" in refusal(folder, "--overwrite")


def test_an_stm_file_gives_way_only_for_the_recording_that_has_a_better_text(
    folder, prepare, assert_cut
):
    record(folder / "x.wav", ANA), record(folder / "y.wav", BEN)
    write_text(folder / "all.stm", ["x 1 ana 1 2 1", "y 1 ben 1 2 two"])
    write_text(folder / "x.normalized.stm", ["x 1 ana 1 2 one"])
    prepare(folder, *ALL)
    assert_cut()


def test_words_in_double_angle_brackets_are_spoken(folder, prepare, assert_cut):
    record(folder / "x.wav", ANA)
    write_text(folder / "x.stm", ["x 1 ana 1 2 say <<one>>"])
    prepare(folder, *ALL)
    assert_cut({"say one": APART["one"]})


def test_an_stm_file_far_from_its_recording(tmp_path, prepare, refusal, assert_cut):
    (sounds := tmp_path / "sounds" / "may").mkdir(parents=True)
    (texts := tmp_path / "texts" / "june").mkdir(parents=True)
    record(sounds / "x.wav", ANA)
    write_text(texts / "x.stm", ["x 1 ana 1 2 one"])
    assert "no recording under" in refusal(texts / "x.stm", "--audio-root", sounds.parent, *ALL)
    prepare(texts / "x.stm", "--audio-root", sounds, *ALL)
    assert_cut({"one": APART["one"]})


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


@pytest.mark.parametrize(
    ("files", "fields"), [(("x", "y"), ("x 1", "y 1")), (("x_A", "x_B"), ("x A", "x B"))]
)
def test_the_recording_of_an_stm_line(folder, prepare, assert_cut, files, fields):
    record(folder / f"{files[0]}.wav", ANA), record(folder / f"{files[1]}.wav", BEN)
    write_text(folder / "all.stm", [f"{fields[0]} ana 1 2 one", f"{fields[1]} ben 1 2 two"])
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
