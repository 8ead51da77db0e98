"""Numba and its cache, on machines where either is missing or broken."""

import os
import subprocess
import sys

import numba
import pytest

from tests.decode.conftest import kept_checkpoint, oracle  # noqa: F401
from tests.decode.models import write_audio
from w2v_plugin.search.compiled import compiled


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def doubler():
    """Returns the function as a new process would have it."""
    return compiled(lambda x: 2 * x)


def test_code_is_compiled_once(cache):
    first, second = doubler(), doubler()
    assert first(2) == second(2) == 4
    assert first.stats.cache_misses and not second.stats.cache_misses


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_passed_over(cache, files):
    doubler()(2)
    (path,) = cache.rglob(files)
    path.write_bytes(b"")
    assert doubler()(2) == 4


def test_code_for_other_types_is_not_run(cache):
    """That is left by two processes that save at the same moment."""
    first = doubler()
    first(2), first(0.5)
    for_int, for_float = sorted(cache.rglob("*.nbc"))
    for_float.write_bytes(for_int.read_bytes())
    assert doubler()(0.25) == 0.5


def test_a_full_disk_stops_nothing(cache, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert doubler()(2) == 4 and not [*cache.rglob("*.nbc")]


def test_only_a_language_model_needs_numba(kept_checkpoint, tmp_path):  # noqa: F811
    code = (
        "import sys; sys.modules['numba'] = None; from w2v_plugin.cli.main import main; "
        "print(main([*sys.argv[1:], '--no-lm', '--hot-word', 'ab']), main(sys.argv[1:]))"
    )
    words = "transcribe", kept_checkpoint, write_audio(tmp_path / "a.wav"), "--device", "cpu"
    run = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert run.stdout.endswith("\n0 1\n") and "A language model needs Numba" in run.stderr
