"""Audio and text that are found by id, wherever they lie."""

import os
import shutil

import pytest

from tests.prepare import sources
from tests.prepare.sources import (
    CORPUS,
    PARTS,
    expected,
    read_clips,
    read_rows,
    write_audio,
    write_clips,
    write_text,
)


def mls(root):
    for name, part in PARTS.items():
        for u in part:
            write_audio(root / name / "audio" / u.speaker / "7" / f"{u.name}.flac", u.samples)
        write_text(root / name / "transcripts.txt", [f"{u.name}\t{u.written}" for u in part])
        write_text(root / name / "segments.txt", [f"{u.name}\thttp\t1.0\t2.0" for u in part])
    write_text(root / "metainfo.txt", ["SPEAKER | GENDER", "10 | F"])
    return []


def aishell(root):
    for name, part in PARTS.items():
        for u in part:
            write_audio(root / "wav" / name / f"S{u.speaker}" / f"S{u.name}.wav", u.samples)
    write_text(root / "transcript" / "all.txt", [f"S{u.name}  {u.written}" for u in CORPUS])
    write_text(root / "speaker.info", ["10 F"])
    return []


def fleurs(root):
    for name, part in PARTS.items():
        # Each split numbers its clips from 0, so only the folder tells them apart.
        for n, u in enumerate(part):
            write_audio(root / "audio" / name / f"{n}.wav", u.samples)
        rows = [f"9\t{n}.wav\tRaw text\t{u.clean}\tr a w\t1\tMALE" for n, u in enumerate(part)]
        write_text(root / f"{name}.tsv", rows)
    return ["--text-column", 4]


def moved(root):
    for name, part in PARTS.items():
        for n, u in enumerate(part):
            write_audio(root / "sound" / u.speaker / f"{n % 3}.wav", u.samples)
        rows = [f"D:\\old\\{u.speaker}\\{n % 3}.wav\t{u.written}" for n, u in enumerate(part)]
        write_text(root / f"{name}.tsv", rows)
    return []


def parallel_tree(root):
    for name, part in PARTS.items():
        for n, u in enumerate(part):
            write_audio(root / name / "wav48" / u.speaker / f"{n % 3}_mic1.flac", u.samples)
            write_text(root / name / "txt" / u.speaker / f"{n % 3}.txt", [u.written])
    return []


def libritts(root):
    for name, part in PARTS.items():
        for u in part:
            folder = root / name / u.speaker / "7"
            write_audio(folder / f"{u.name}.wav", u.samples)
            write_text(folder / f"{u.name}.original.txt", ["Chapter 1"])
            write_text(folder / f"{u.name}.normalized.txt", [u.written])
            write_text(folder / "7.trans.tsv", [f"{u.name}\tChapter 1\t{u.written}"])
    return []


def timit(root):
    for name, part in PARTS.items():
        for n, u in enumerate(part):
            stem = root / name.upper() / "DR1" / f"MAB{'CDEF'[int(u.speaker) - 10]}0" / f"SX{n}"
            write_audio(stem.with_suffix(".WAV"), u.samples)
            write_text(stem.with_suffix(".TXT"), [f"0 {u.samples} {u.written}"])
            write_text(stem.with_suffix(".WRD"), ["0 4000 a", "4000 9000 b"])
    return []


def arctic(root):
    for name, part in PARTS.items():
        write_clips(root / name / "wav", part)
        for u in part:
            write_text(root / name / "lab" / f"{u.name}.lab", ["#", "0.1 125 pau", "0.2 125 ao"])
        write_text(
            root / name / "etc" / "txt.done.data", [f'( {u.name} "{u.written}" )' for u in part]
        )
    return []


def thchs(root):
    write_clips(root / "data")
    for name, part in PARTS.items():
        write_clips(root / name, part)
        for u in part:
            write_text(root / "data" / f"{u.name}.wav.trn", [u.written, "lv4 shi4", "l v4 sh ix4"])
            write_text(root / name / f"{u.name}.wav.trn", [f"../data/{u.name}.wav.trn"])
    return []


def table_of_ids(root):
    for name, part in PARTS.items():
        write_clips(root / "deep" / name / "er", part)
    rows = [(u.name, u.written.replace(" ", "\n")) for u in CORPUS]
    sources.write_csv(root / "list.csv", [("A title", ""), ("ID", "Text"), *rows])
    return []


@pytest.mark.parametrize(
    "layout",
    [mls, aishell, fleurs, moved, parallel_tree, libritts, timit, table_of_ids, arctic, thchs],
)
def test_public_layouts(layout, tmp_path, out, prepare):
    report = prepare(tmp_path / "in", *layout(tmp_path / "in"))
    for name, part in PARTS.items():
        assert read_clips(out, name.replace("dev", "valid")) == expected(part)
    assert "Left out" not in report
    if layout in (mls, aishell, libritts, timit):
        assert "6 clips, 2 speakers" in report


@pytest.mark.parametrize(
    "form",
    ["{} {}", "{}.wav {}", "a/{}|{}", "{}: {}", "{} :: {}", '( {} "{}" )', "<s> {1} </s> ({0})"],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_lines_of_id_and_text(form, encoding, tmp_path, out, prepare):
    write_clips(tmp_path / "in" / "x" / "a")
    lines = [form.format(u.name, u.written) for u in CORPUS]
    (tmp_path / "in" / "prompts.txt").write_bytes("\r\n\r\n".join(lines).encode(encoding))
    write_text(tmp_path / "in" / "genders.txt", [f"{u.name} f" for u in CORPUS])
    prepare(tmp_path / "in")
    assert read_clips(out, "train", "valid") == expected()


def test_lines_and_recordings_without_a_partner_are_named(tmp_path, out, prepare, refusal):
    write_clips(tmp_path / "in" / "a", CORPUS[1:])
    write_text(tmp_path / "in" / "all.txt", [f"{u.name} {u.written}" for u in CORPUS[:-1]])
    assert f"all.txt:1: no recording under {tmp_path / 'in'} fits" in refusal(tmp_path / "in")
    report = prepare(tmp_path / "in", "--skip-bad")
    assert f"(no transcript):\n  {tmp_path}/in/a/{CORPUS[-1].name}.wav" in report
    assert read_clips(out, "train", "valid") == expected(CORPUS[1:-1])


@pytest.mark.parametrize("other", ["b/{}.wav", "a/{}.mp3", "a/deeper/{}.wav"])
@pytest.mark.parametrize("listing", ["all.txt", "all.tsv"])
def test_two_files_for_one_id_are_refused(other, listing, tmp_path, out, refusal):
    root = tmp_path / "in"
    write_clips(root / "a")
    twin = write_audio(root / other.format(CORPUS[3].name))
    write_text(root / listing, [f"{u.name}\t{u.written}" for u in CORPUS])
    message = refusal(root, "--skip-bad")
    assert f"{listing}:4:" in message
    assert str(twin) in message
    assert str(root / "a" / f"{CORPUS[3].name}.wav") in message


def test_the_advice_on_two_microphones_works(tmp_path, out, advised):
    for u in CORPUS:
        write_audio(tmp_path / "in" / "wav" / f"{u.name}_mic1.flac", u.samples)
        write_audio(tmp_path / "in" / "wav" / f"{u.name}_mic2.flac", 5000)
        write_text(tmp_path / "in" / "txt" / f"{u.name}.txt", [u.written])
    advised(tmp_path / "in", "--audio-files")
    assert read_clips(out, "train", "valid") == expected()


@pytest.mark.parametrize("is_listing", [False, True])
def test_the_advice_on_two_versions_works(is_listing, tmp_path, out, advised):
    write_clips(tmp_path / "in" / "wav")
    for version, tail in (("checked", ""), ("draft", " um")):
        lines = {u.name: u.written + tail for u in CORPUS}
        files = {"all": [f"{k} {v}" for k, v in lines.items()]} if is_listing else lines
        for name, text in files.items():
            write_text(tmp_path / "in" / version / f"{name}.txt", text if is_listing else [text])
    message = advised(tmp_path / "in", "--text-files")
    assert "checked/" in message
    assert "draft/" in message
    assert read_clips(out, "train", "valid") == expected()


def test_another_version_can_be_chosen(tmp_path, out, prepare):
    libritts(tmp_path / "in")
    prepare(tmp_path / "in", "--text-files", "*.original.txt")
    assert {text for _, text in read_clips(out, "train")} == {"chapter 1"}


@pytest.mark.parametrize("layout", [mls, aishell, fleurs, moved, parallel_tree, table_of_ids])
def test_the_advice_on_audio_elsewhere_works(layout, tmp_path, out, prepare, refusal):
    options = layout(tmp_path / "in")
    for path in [*(tmp_path / "in").rglob("*.wav"), *(tmp_path / "in").rglob("*.flac")]:
        os.renames(path, tmp_path / "far" / "away" / path.relative_to(tmp_path / "in"))
    assert "--audio-root" in refusal(tmp_path / "in", *options)
    prepare(tmp_path / "in", *options, "--audio-root", tmp_path / "far")
    assert read_clips(out, "valid") == expected(PARTS["dev"])


@pytest.mark.parametrize(
    ("layout", "lost"),
    [(fleurs, "audio/dev/1.wav"), (fleurs, "audio/train/4.wav"), (moved, "sound/11/0.wav")],
)
def test_a_namesake_does_not_stand_in_for_a_lost_clip(layout, lost, tmp_path, refusal):
    options = layout(tmp_path / "in")
    write_audio(tmp_path / "in" / "audio" / "test" / "4.wav")
    (tmp_path / "in" / lost).unlink()
    assert "1 broken clip:" in refusal(tmp_path / "in", *options)


def test_another_speakers_folder_does_not_stand_in(tmp_path, refusal):
    write_audio(tmp_path / "in" / "wav" / "bob" / "0.wav")
    write_text(tmp_path / "in" / "txt" / "ana" / "0.txt", ["words"])
    assert "folders of other names" in refusal(tmp_path / "in")
    write_audio(tmp_path / "in" / "wav" / "cy" / "x.wav")
    for old in ("", "/old/"):
        rows = [f"{old}wav/ana/0.wav,one", f"{old}wav/cy/x.wav,two"]
        assert "ana/0.wav: is missing" in refusal(write_text(tmp_path / "in" / "t.csv", rows))


def test_a_sample_does_not_hide_the_corpus(tmp_path, out, prepare):
    mls(tmp_path / "in")
    write_audio(tmp_path / "in" / "demo" / "a.wav")
    write_text(tmp_path / "in" / "demo" / "a.txt", ["words"])
    assert "--layout pairs fits too" in prepare(tmp_path / "in")
    assert read_clips(out, "train", "valid", "test") == expected()


def test_chapters_whose_ids_have_underscores(tmp_path, prepare):
    for n in range(4):
        write_audio(tmp_path / "in" / f"{n // 2}_3_{n}.flac")
    write_text(tmp_path / "in" / "a.trans.txt", [f"{n // 2}_3_{n} words" for n in range(4)])
    assert "4 clips, 2 speakers" in prepare(tmp_path / "in", "--valid-share", 0)


def test_audio_files_chooses_among_a_tables_rows(tmp_path, out, prepare):
    prepare(sources.spreadsheet(tmp_path / "in"), "--audio-files", "10-*", "--valid-share", 0)
    assert read_clips(out, "train") == expected(CORPUS[:3])


def test_many_speakers_with_the_same_file_names(tmp_path, out, prepare):
    for n in range(40):
        write_audio(tmp_path / "in" / "wav" / f"{n // 8}" / f"{n % 8}" / "1.wav", 1000 + n)
        write_text(tmp_path / "in" / "txt" / f"{n // 8}" / f"{n % 8}" / "1.txt", [f"text {n}"])
    prepare(tmp_path / "in", "--valid-share", 0)
    assert read_clips(out, "train") == [(1000 + n, f"text {n}") for n in range(40)]


def test_a_copied_corpus_is_read_where_the_root_says(tmp_path, out, prepare):
    shutil.copytree(sources.nemo(tmp_path / "old"), tmp_path / "new")
    prepare(tmp_path / "new", "--audio-root", tmp_path / "new")
    assert {path.parent for path, _, _ in read_rows(out, "train")} == {tmp_path / "new" / "wav"}


def test_spoken_numbers_are_not_taken_for_times(tmp_path, out, prepare):
    texts = ["1 2 3 go", "10 5000 metres", "1984 2001 were years"]
    for n, text in enumerate(texts):
        write_audio(tmp_path / "in" / f"{n}.wav", 16000 + n)
        write_text(tmp_path / "in" / f"{n}.txt", [text])
    prepare(tmp_path / "in", "--valid-share", 0)
    assert read_clips(out, "train") == list(enumerate(texts, 16000))


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        (["Dev Team", "Studio"], {"train"}),
        (["test-tones", "Training Day"], {"train"}),
        (["Train set", "Test speakers"], {"train", "test_speakers"}),
        (["train", "test_meeting"], {"train", "test_meeting"}),
        (["Test Set", "studio"], {"train", "test"}),
    ],
)
def test_which_folders_are_splits(folders, splits, tmp_path, out, prepare):
    for folder in folders:
        write_audio(tmp_path / "in" / folder / "a.wav")
        write_text(tmp_path / "in" / folder / "a.txt", ["words"])
    prepare(tmp_path / "in", "--valid-share", 0)
    assert {path.stem for path in out.glob("*.tsv")} == splits
