import json
import unicodedata

import numpy as np
import pytest
import soundfile

from tests.prepare import sources
from tests.prepare.sources import (
    CORPUS,
    LAYOUTS,
    PARTS,
    expected,
    read_clips,
    read_rows,
    write_audio,
    write_clips,
    write_csv,
    write_text,
)
from w2v_plugin.cli.main import main


def split_names(out):
    return {path.stem for path in out.glob("*.tsv")}


def read_with_stock_fairseq(data, split):
    from fairseq.tasks.audio_finetuning import AudioFinetuningConfig, AudioFinetuningTask
    from omegaconf import OmegaConf

    config = OmegaConf.structured(AudioFinetuningConfig(data=str(data), labels="ltr", tpu=False))
    config.text_compression_level = "none"
    task = AudioFinetuningTask.setup_task(config)
    task.load_dataset(split, task_cfg=config)
    dataset, symbols = task.dataset(split), task.target_dictionary
    items = [dataset[index] for index in range(len(dataset))]
    assert [len(item["source"]) for item in items] == list(dataset.sizes)
    return sorted((len(item["source"]), symbols.string(item["label"], "letter")) for item in items)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_passes_check_and_stock_fairseq_reads_it(layout, tmp_path, out, prepare):
    report = prepare(layout(tmp_path / "source"))
    splits = split_names(out) & {"train", "valid", "test", "test_clean"}
    assert read_clips(out, *splits) == expected()
    assert "Left out" not in report
    assert main(["check", str(out)]) == 0
    assert sorted(c for split in splits for c in read_with_stock_fairseq(out, split)) == expected()


@pytest.mark.parametrize(
    "layout", [sources.common_voice, sources.nemo, sources.hugging_face, sources.kaldi]
)
def test_the_sources_splits_are_kept(layout, tmp_path, out, prepare):
    prepare(layout(tmp_path / "source"))
    assert split_names(out) == {"train", "valid", "test"}
    for name, part in PARTS.items():
        assert read_clips(out, name.replace("dev", "valid")) == expected(part)


def test_librispeech_subsets_keep_their_names_and_join_into_train(tmp_path, out, prepare):
    prepare(sources.librispeech(tmp_path / "LibriSpeech"))
    assert {name: read_clips(out, name) for name in split_names(out)} == {
        "train_clean_100": expected(CORPUS[:3]),
        "train_other_500": expected(CORPUS[3:6]),
        "train": expected(CORPUS[:6]),
        "dev_other": expected(CORPUS[6:9]),
        "valid": expected(CORPUS[6:9]),
        "test_clean": expected(CORPUS[9:]),
    }


def test_the_files_are_exactly_fairseqs(tmp_path, out, prepare):
    write_audio(tmp_path / "in" / "a.wav", 8000)
    write_text(tmp_path / "in" / "a.txt", ["No, on", "noon"])
    prepare(tmp_path / "in", "--valid-share", 0)
    assert (out / "train.tsv").read_text() == f"{tmp_path / 'in'}\na.wav\t8000\n"
    assert (out / "train.ltr").read_text() == "n o | o n | n o o n |\n"
    assert (out / "train.wrd").read_text() == "no on noon\n"
    assert (out / "dict.ltr.txt").read_text() == "n 4\no 4\n| 3\n"
    assert split_names(out) == {"train"}


def test_convert_gives_stock_fairseq_audio_of_any_rate(tmp_path, out, prepare):
    for folder, rate in (("a", 8000), ("b", 48000)):
        tone = np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2
        write_text(tmp_path / "in" / folder / "same.txt", [folder])
        soundfile.write(tmp_path / "in" / folder / "same.wav", np.stack([tone, tone], 1), rate)
    assert "Not at 16 kHz: 2 clips" in prepare(tmp_path / "in", "--valid-share", 0)
    assert "16 kHz" not in prepare(tmp_path / "in", "--valid-share", 0, "--convert", "--overwrite")
    assert read_with_stock_fairseq(out, "train") == [(16000, "a"), (16000, "b")]
    paths = {path for path, _, _ in read_rows(out, "train")}
    assert len(paths) == 2
    tone = np.sin(2 * np.pi * 440 * np.arange(16000) / 16000) / 2
    for path in paths:
        np.testing.assert_allclose(soundfile.read(path)[0][500:-500], tone[500:-500], atol=2e-3)


def kaldi_segments(root):
    write_text(root / "wav.scp", ["r long.wav"])
    write_text(root / "segments", ["u1 r 0.5 1.25", "u2 r 2 -1"])
    return write_text(root / "text", ["u1 first", "u2 second"]).parent


def nemo_offsets(root):
    rows = [("long.wav", 0.5, 0.75, "first"), ("long.wav", 2, 1.01, "second")]
    keys = ("audio_filepath", "offset", "duration", "text")
    return write_text(root / "m.json", [json.dumps(dict(zip(keys, r, strict=True))) for r in rows])


def spreadsheet_times(root):
    rows = ["file;Start (s);End (s);text", "long.wav;0,5;1,25;first", "long.wav;0:00:02;3;second"]
    return write_text(root / "m.csv", rows)


@pytest.mark.parametrize("layout", [kaldi_segments, nemo_offsets, spreadsheet_times])
def test_parts_of_a_recording_are_cut_out(layout, tmp_path, out, prepare):
    whole, _ = soundfile.read(write_audio(tmp_path / "in" / "long.wav", 48000))
    prepare(layout(tmp_path / "in"), "--valid-share", 0)
    cut = {text: soundfile.read(path)[0] for path, _, text in read_rows(out, "train")}
    np.testing.assert_array_equal(cut["first"], whole[8000:20000])
    np.testing.assert_array_equal(cut["second"], whole[32000:])


def test_a_piped_command_is_refused_and_not_run(tmp_path, refusal):
    folder = sources.kaldi(tmp_path / "in") / "data" / "dev"
    marker = tmp_path / "ran"
    write_text(folder / "wav.scp", ["a a.wav", f"b touch {marker} |"])
    assert "wav.scp:2: this is a piped command" in refusal(folder)
    assert not marker.exists()


def test_kaldi_lines_without_a_partner_are_named(tmp_path, out, prepare, refusal):
    write_clips(tmp_path / "in", CORPUS[:3])
    write_text(tmp_path / "in" / "wav.scp", [f"u{n} {CORPUS[n].name}.wav" for n in range(3)])
    write_text(tmp_path / "in" / "text", ["u0 a", "u2 b", "u9 c"])
    assert "text:3: wav.scp has no path for 'u9'" in refusal(tmp_path / "in")
    report = prepare(tmp_path / "in", "--skip-bad")
    assert "Left out 1 (no transcript)" in report
    assert "wav.scp:2" in report
    assert read_clips(out, "train", "valid") == [(16000, "a"), (16320, "b")]
    write_text(tmp_path / "in" / "text", ["u0 a", "u0 b"])
    assert "text:2: the id 'u0' is already at" in refusal(tmp_path / "in", "--overwrite")


def test_a_folder_of_pairs_as_people_keep_it(tmp_path, out, prepare):
    folder = tmp_path / "in"
    for n, name in enumerate(["a.wav", " b.wav", unicodedata.normalize("NFD", "é.wav"), "new.wav"]):
        write_audio(folder / name, 8000 + n)
    write_audio(folder / "a.ogg")
    (folder / "._a.wav").write_bytes(b"resource fork")
    (folder / "a.txt").write_text("one", encoding="utf-16")
    write_text(folder / " b.wav.TXT", ["two"])
    write_text(folder / "é.txt", ["three"])
    write_text(folder / "lost.txt", ["four"])
    write_text(folder / "a.json", ['{"loudness": 3}'])
    write_text(folder / "speakers.csv", ["name,age", "x,30"])
    (folder / "loop").symlink_to(folder)
    report = prepare(folder, "--valid-share", 0)
    clips = [(8000, "one"), (8001, "two"), (8002, "three")]
    assert read_clips(out, "train") == read_with_stock_fairseq(out, "train") == clips
    assert main(["check", str(out)]) == 0
    for name in ("new.wav", "lost.txt", "a.ogg", "speakers.csv"):
        assert name in report


def test_one_metadata_file_for_several_split_folders(tmp_path, out, prepare):
    rows = []
    for name, part in PARTS.items():
        write_clips(tmp_path / "in" / "data" / name, part)
        rows += [(f"data/{name}/{u.name}.wav", u.written) for u in part]
    prepare(write_csv(tmp_path / "in" / "metadata.csv", [("file_name", "text"), *rows]).parent)
    assert read_clips(out, "valid") == expected(PARTS["dev"])


def test_sources_that_could_be_read_in_two_ways_are_refused(tmp_path, refusal):
    sources.pairs(tmp_path / "in" / "a")
    table = sources.spreadsheet(tmp_path / "in" / "b")
    assert "Give the one that you mean" in refusal(tmp_path / "in")
    table.with_name("list (copy).csv").write_bytes(table.read_bytes())
    assert "several tables of clips: list (copy).csv, list.csv" in refusal(table.parent)


def test_sources_with_nothing_to_read(tmp_path, refusal):
    assert "does not exist" in refusal(tmp_path / "in")
    audio = write_audio(tmp_path / "in" / "a.wav")
    assert "holds no transcribed audio" in refusal(tmp_path / "in")
    assert "is one recording" in refusal(audio)
    (tmp_path / "book.xlsx").write_bytes(b"PK\x03\x04...")
    assert "save a table as CSV" in refusal(tmp_path / "book.xlsx")


def test_a_table_option_is_not_ignored_for_other_layouts(tmp_path, refusal):
    message = refusal(sources.pairs(tmp_path / "in"), "--text-column", "words")
    assert "--text-column is for tables" in message
