"""Headers are read once, and again when a file changes; the cache can never change a result."""

import io
import os
import pwd
import shutil
import subprocess
import sys
import threading

import numpy as np
import platformdirs
import platformdirs.macos
import pytest
import soundfile

from tests.data.folders import NAMES, SAMPLES, assert_clean, tone
from tests.support import ROOT
from w2v_plugin.corpus import header_cache
from w2v_plugin.host import cache_folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, folder):
    folder.age()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "w2v_plugin" / "headers-v3"


@pytest.fixture
def load(folder, monkeypatch):
    """Loads the split, and gives its lengths and the files whose headers it read."""
    opened, read_header = [], header_cache.read_header

    def spy(location):
        opened.append(os.path.basename(location))
        return read_header(location)

    def run(**options):
        opened.clear()
        return folder.load(**options).samples.tolist(), sorted(opened)

    monkeypatch.setattr(header_cache, "read_header", spy)
    return run


def test_headers_are_remembered_for_any_rate_and_order(folder, load):
    assert load() == (SAMPLES, ["a.wav", "b.wav", "c.wav"])
    assert load() == (SAMPLES, [])
    assert load(sample_rate=8000) == ([8000, 6000, 10000], [])
    folder.manifest(["c.wav", "b.wav", "a.wav"])
    assert load() == (SAMPLES[::-1], [])


def test_a_changed_clip_is_noticed_even_with_its_old_size_and_date(folder, load):
    load()
    path = folder.audio / "b.wav"
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # until the file system's clock ticks
        soundfile.write(path, tone(330, 1.5, 8000), 8000)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert load() == ([16000, 24000, 20000], ["b.wav"])


def test_a_deleted_clip_is_noticed_and_errors_are_not_remembered(folder, load):
    load()
    shutil.move(folder.audio / "b.wav", folder.path)
    assert "is missing" in folder.refusal()
    shutil.move(folder.path / "b.wav", folder.audio)
    assert load() == (SAMPLES, ["b.wav"])


def test_a_clip_still_being_written_is_not_remembered(folder, load, monkeypatch):
    monkeypatch.setattr(header_cache, "_SETTLE_SECONDS", 50)
    (folder.audio / "c.wav").touch()
    load()
    assert load()[1] == ["c.wav"]


@pytest.mark.parametrize(
    "spoil", [lambda old: b"", lambda old: old[:-24], lambda old: old[:12] + b"\1" + old[13:]]
)
def test_a_damaged_cache_is_rebuilt(load, cache, spoil):
    load()
    (path,) = cache.iterdir()
    path.write_bytes(spoil(path.read_bytes()))
    assert load() == (SAMPLES, ["a.wav", "b.wav", "c.wav"])
    assert load() == (SAMPLES, [])


@pytest.mark.parametrize(("release", "version"), [("0.1", 1), ("0.2", 2)])
def test_lengths_that_a_release_stored_are_read_again(
    folder, load, cache, monkeypatch, release, version
):
    """The release wrote its file for clips like these, and took only the first part of b.wav."""
    stored = (ROOT / "tests/releases" / release / "header_cache").read_bytes()
    entries = np.frombuffer(stored[4:], header_cache.ENTRY)
    with (folder.audio / "b.wav").open("wb") as file:
        for kind in ("AIFF", "FLAC"):
            soundfile.write(part := io.BytesIO(), tone(330, 0.75), 16000, format=kind)
            file.write(part.getvalue())
    # A key covers the clip's path and times, which the stored ones cannot match.
    keys = {NAMES[SAMPLES.index(samples)]: key for key, samples, *_ in entries.tolist()}
    monkeypatch.setattr(header_cache, "file_key", lambda path, _: keys[os.path.basename(path)])
    load()
    (new,) = cache.iterdir()
    new.unlink()
    (old := cache.with_name(f"headers-v{version}")).mkdir()
    for name in (new.name, "unused"):
        (old / name).write_bytes(stored)
    os.utime(old / "unused", (1, 1))
    assert load() == ([16000, 24000, 20000], NAMES)
    assert load() == ([16000, 24000, 20000], [])
    assert {file.name: file.read_bytes() for file in old.iterdir()} == {new.name: stored}
    new.write_bytes(stored)  # to show that the entries would have been believed
    assert load() == (SAMPLES, [])


def test_lengths_from_another_pyav_are_read_again(load, monkeypatch):
    load()
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.0")
    assert len(load()[1]) == 3


def test_an_unwritable_cache_only_warns(folder, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert_clean(folder.load())
    assert "(Not a directory). XDG_CACHE_HOME" in caplog.text


def test_the_default_place_is_under_home(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    folder.load()
    assert len(list((tmp_path / ".cache/w2v_plugin/headers-v3").iterdir())) == 1


def test_on_macos_the_cache_is_in_the_library(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(platformdirs, "PlatformDirs", platformdirs.macos.MacOS)
    assert cache_folder("xla") == tmp_path / "Library/Caches/w2v_plugin/xla"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "mine"))
    assert cache_folder("xla") == tmp_path / "mine/w2v_plugin/xla"


def test_a_relative_cache_variable_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder("xla").is_relative_to(tmp_path)


def test_a_user_without_a_home_only_gets_a_warning(folder, monkeypatch, caplog):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert_clean(folder.load())
    assert "XDG_CACHE_HOME" in caplog.text


def test_long_unused_files_are_removed(folder, cache):
    cache.mkdir(parents=True)
    for name in ("old", "recent"):
        (cache / name).touch()
    os.utime(cache / "old", (1, 1))
    folder.load()
    assert [(cache / name).exists() for name in ("old", "recent")] == [False, True]


def test_ranks_write_at_once(folder, load, cache):
    script = (
        "import sys; from w2v_plugin.corpus.split import load_split; print(flush=True); input()\n"
        "print(load_split(sys.argv[1], 'train', 'ltr', None).samples.tolist())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, "-c", script, folder.path]
    ranks = [subprocess.Popen(command, text=True, **pipes) for _ in range(4)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    assert [rank.communicate()[0] for rank in ranks] == [f"{SAMPLES}\n"] * 4
    assert len(list(cache.iterdir())) == 1
    assert load() == (SAMPLES, [])


def test_headers_are_read_in_parallel(folder, monkeypatch):
    together, read_header = threading.Barrier(3, timeout=30), header_cache.read_header

    def meet(location):
        together.wait()
        return read_header(location)

    monkeypatch.setattr(header_cache, "read_header", meet)
    assert_clean(folder.load())
