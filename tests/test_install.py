"""A short training from an installed copy, outside the checkout, on the other Pythons."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import BIN, ROOT, execute, train_command

UV = shutil.which("uv", path=os.pathsep.join([str(BIN), os.environ["PATH"]]))
pytestmark = pytest.mark.skipif(not UV, reason="needs uv")


def uv(*words):
    subprocess.run([UV, "--quiet", *map(str, words)], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "runs"))
    uv("build", "--wheel", "--out-dir", folder, source)
    return next(folder.glob("*.whl"))


def interpreter(version):
    """One of pyenv's if there is one; otherwise uv finds or fetches it."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    return next(pyenv.glob(f"versions/{version}.*/bin/python"), version)


@pytest.mark.parametrize(
    "version,source,torch",
    [
        pytest.param(
            "3.10", "wheel", ["torch==2.9.0", "torchaudio==2.9.0"], marks=pytest.mark.slow
        ),
        ("3.13", "wheel", ["torch>2.9.1"]),
        pytest.param("3.12", "wheel", ["torch>2.9.1"], marks=pytest.mark.slow),
        pytest.param("3.11", "git", ["torch==2.9.0", "torchaudio==2.9.0"], marks=pytest.mark.slow),
    ],
)
def test_trains_when_installed(corpus, pretrained, wheel, tmp_path, version, source, torch):
    programs = tmp_path / "env/bin"
    uv("venv", "--python", interpreter(version), programs.parent)
    package = wheel if source == "wheel" else f"w2v_plugin @ git+{ROOT.as_uri()}"
    uv("pip", "install", "--python", programs / "python", package, *torch)
    assert not list(programs.parent.glob("lib/*/site-packages/torch_xla"))
    _, *arguments = train_command(corpus, pretrained["base"], tmp_path / "out", recipe="base_100h")
    command = [programs / "fairseq-hydra-train", *arguments, "dataset.valid_subset=valid"]
    run = execute(command, tmp_path / "out", fresh=True)
    assert len(run.logged("train_inner")) == 4 and run.logged("valid")
    transcribe = [programs / "w2v", "transcribe", run.save_dir / "checkpoint_last.pt"]
    assert execute([*transcribe, corpus / "valid0.wav"], tmp_path).output.strip()
    shutil.rmtree(programs.parent)  # gigabytes
