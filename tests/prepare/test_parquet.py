"""The hub's Parquet files, and the zip shards that their audio goes into."""

import io
import sys
import time
import zipfile

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from pyarrow import parquet

from tests.prepare.sources import CORPUS, PARTS, expected, read_rows, write_audio, write_clips
from tests.prepare.test_layouts import read_with_stock_fairseq
from w2v_plugin.cli.main import main
from w2v_plugin.prepare import output


def sound(samples, rate=16000, kind="FLAC"):
    file = io.BytesIO()
    soundfile.write(file, np.sin(np.arange(samples) / 9) / 2, rate, format=kind)
    return file.getvalue()


CELLS = {
    "struct": lambda u: {"bytes": sound(u.samples), "path": f"{u.name}.flac"},
    "no path": lambda u: {"bytes": sound(u.samples, kind="WAV"), "path": None},
    "bytes": lambda u: sound(u.samples),
    "decoded": lambda u: {"array": np.sin(np.arange(u.samples)) / 2, "sampling_rate": 16000},
    "outside": lambda u: {"bytes": None, "path": f"/old/cache/{u.name}.wav"},
    "paths": lambda u: f"sound/{u.name}.wav",
}


def write_parquet(path, part=CORPUS, cell=CELLS["struct"], **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = {
        "id": [u.name for u in part],
        "audio": [cell(u) for u in part],
        "sentence": [u.written for u in part],
        "speaker_id": [int(u.speaker) for u in part],
        "scores": [[{"word": "a", "score": 1.0}] for _ in part],
        "added": pa.array([1] * len(part), pa.timestamp("ns")),
    } | columns
    parquet.write_table(pa.table(columns), path, row_group_size=2)
    return path


def write_repository(root, cell=CELLS["struct"]):
    for n, part in enumerate((PARTS["train"][:4], PARTS["train"][4:])):
        write_parquet(root / "data" / f"train-0000{n}-of-00002-ab12.parquet", part, cell)
    write_parquet(root / "data" / "validation-00000-of-00001.parquet", PARTS["dev"], cell)
    write_parquet(root / "data" / "test" / "0000.parquet", PARTS["test"], cell)
    return root


@pytest.mark.parametrize("cell", CELLS)
def test_stock_fairseq_reads_the_result(cell, tmp_path, out, prepare):
    if cell in ("outside", "paths"):
        write_clips(tmp_path / "in" / "sound")
    assert "6 clips, 2 speakers" in prepare(write_repository(tmp_path / "in", CELLS[cell]))
    for name, part in PARTS.items():
        assert read_with_stock_fairseq(out, name.replace("dev", "valid")) == expected(part)
    assert main(["check", str(out)]) == 0


def test_shards_are_stored_zips_of_the_same_bytes(tmp_path, out, prepare, monkeypatch):
    monkeypatch.setattr(output, "SHARD_BYTES", 3 * len(sound(16000)))
    prepare(write_parquet(tmp_path / "a.parquet"), "--valid-share", 0)
    files = list((out / "shards").iterdir())
    assert 1 < len(files) < len(CORPUS) / 2
    assert all(zipfile.ZipFile(file).testzip() is None for file in files)
    for u, (place, _, _) in zip(CORPUS, read_rows(out, "train"), strict=True):
        name, offset, length = place.name.split(":")
        assert place.with_name(name).read_bytes()[int(offset) :][: int(length)] == sound(u.samples)


def test_decoded_arrays_give_the_same_shard_at_any_time(tmp_path, out, prepare):
    path = write_parquet(tmp_path / "a.parquet", cell=CELLS["decoded"])
    prepare(path, "--valid-share", 0)
    first = {file.name: file.read_bytes() for file in (out / "shards").iterdir()}
    time.sleep(1.1)  # libsndfile reads the clock itself, in whole seconds
    prepare(path, "--overwrite", "--valid-share", 0)
    assert {file.name: file.read_bytes() for file in (out / "shards").iterdir()} == first


def test_converting_and_cutting_go_into_shards_too(tmp_path, out, prepare):
    path = write_parquet(tmp_path / "a.parquet", cell=lambda u: sound(3 * u.samples, 48000, "OGG"))
    prepare(path, "--convert", "--valid-share", 0)
    assert read_with_stock_fairseq(out, "train") == expected()
    write_parquet(path, start=[0.25] * 12, end=[0.75] * 12)
    prepare(path, "--overwrite", "--valid-share", 0)
    assert {samples for samples, _ in read_with_stock_fairseq(out, "train")} == {8000}
    assert not (out / "audio16k").exists()


def test_broken_rows_are_named(tmp_path, out, prepare, refusal):
    cells = [None, b"not audio", *(sound(u.samples) for u in CORPUS[2:])]
    path = write_parquet(tmp_path / "a.parquet", audio=cells)
    message = refusal(path)
    assert f"{path}, row 1: " in message
    assert f"{path}, row 2: " in message
    assert not out.exists()
    prepare(path, "--skip-bad", "--valid-share", 0, "--where", "speaker_id<13")
    assert read_with_stock_fairseq(out, "train") == expected(CORPUS[2:9])


def test_damaged_files_are_refused(tmp_path, refusal):
    path = write_parquet(tmp_path / "a.parquet")
    path.write_bytes(path.read_bytes()[:-100])
    assert f"{path} is damaged" in refusal(path, "--skip-bad")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(path)


def test_the_advice_on_subsets_and_columns_works(tmp_path, out, prepare, refusal):
    for language in ("de", "fr"):
        write_parquet(tmp_path / "in" / language / "train.parquet", noisy=[sound(99)] * 12)
    assert f"{tmp_path}/in/de, {tmp_path}/in/fr. Give those" in refusal(tmp_path / "in")
    assert "2 'audio', 7 'noisy'. Choose one with --audio-column" in refusal(tmp_path / "in" / "de")
    prepare(tmp_path / "in" / "de", "--audio-column", "audio", "--valid-share", 0)
    assert read_with_stock_fairseq(out, "train") == expected()


def test_a_repositorys_files_as_sources(tmp_path, out):
    files = sorted(write_repository(tmp_path / "in").glob("data/*.parquet"))
    assert main(["prepare", *map(str, files), str(out)]) == 0
    assert {path.stem for path in out.glob("*.tsv")} == {"train", "valid"}


def test_a_missing_pyarrow_names_the_extra(tmp_path, refusal, monkeypatch):
    write_audio(tmp_path / "in" / "a.wav")
    write_parquet(tmp_path / "in" / "a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "[parquet]" in refusal(tmp_path / "in")
