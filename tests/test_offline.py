"""The bundle, on a Python that has only torch and transformers, with no network."""

import os
import subprocess
import sys

import pytest

from tests.environments import interpreter, needs_uv, uv
from tests.support import ROOT, environment

pytestmark = [
    pytest.mark.slow,
    needs_uv,
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root"),
]


def test_it_installs_and_trains(tmp_path):
    bundle, python = tmp_path / "bundle.zip", tmp_path / "box/bin/python"
    build = [sys.executable, ROOT / "offline/build.py", "--python", interpreter("3.12")]
    subprocess.run([*build, "--out", bundle], check=True)
    assert bundle.stat().st_size < 64 * 2**20
    uv("venv", "--python", interpreter("3.12"), python.parents[1])
    uv("pip", "install", "--python", python, "torch==2.11.0", "transformers")

    def cut_off(*command):
        options = {"cwd": tmp_path, "env": environment(PYTHONPATH=""), "text": True}
        return subprocess.run(["unshare", "--net", *command], capture_output=True, **options)

    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/env").write_text("kept")
    assert "holds other files" in cut_off(python, bundle, "--folder", "mine").stderr
    assert cut_off(python, bundle, "--install-only").returncode == 0
    assert cut_off(python, "-c", "import fairseq").returncode == 1  # that Python is as it was
    doctor = cut_off(tmp_path / "w2v_offline/env/bin/w2v", "doctor")
    assert "torch 2.11.0" in doctor.stdout and "No fault found" in doctor.stdout, doctor
    assert "no av" in doctor.stdout
