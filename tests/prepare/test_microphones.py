"""Whatever names a speaker's recording decides which file the clip is cut from."""

import pympi
import pytest

from tests.prepare.dialogue import ALL, ANA, APART, BEN, RATE, ROOM, TURNS, record
from tests.prepare.sources import write_text
from tests.prepare.test_annotations import write_grid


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


@pytest.mark.parametrize(
    ("files", "fields"), [(("x", "y"), ("x 1", "y 1")), (("x_A", "x_B"), ("x A", "x B"))]
)
def test_the_recording_of_an_stm_line(folder, prepare, assert_cut, files, fields):
    record(folder / f"{files[0]}.wav", ANA), record(folder / f"{files[1]}.wav", BEN)
    write_text(folder / "all.stm", [f"{fields[0]} ana 1 2 one", f"{fields[1]} ben 1 2 two"])
    prepare(folder, *ALL)
    assert_cut()
