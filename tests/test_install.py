"""A short training from an installed copy, outside the checkout, on the other Pythons."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from tests.environments import UV, interpreter, needs_uv, uv
from tests.support import ROOT, execute, train_command

pytestmark = needs_uv


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "runs"))
    uv("build", "--wheel", "--out-dir", folder, source)
    return next(folder.glob("*.whl"))


def install_without_a_clone(programs, *packages):
    """Runs the manual's line in a folder that has no pyproject.toml."""
    line = re.search(r"^uvx .*", (ROOT / "docs/install.md").read_text(), re.M)[0]
    line = line.replace("[xla]", "").replace("URL", ROOT.as_uri())
    path = os.pathsep.join([str(programs), os.path.dirname(UV), os.environ["PATH"]])
    command = f"{line} --quiet {shlex.join(packages)}"
    subprocess.run(command, shell=True, check=True, cwd=programs, env={**os.environ, "PATH": path})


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
    if source == "wheel":
        uv("pip", "install", "--python", programs / "python", wheel, *torch)
    else:
        install_without_a_clone(programs, *torch)
    assert not list(programs.parent.glob("lib/*/site-packages/torch_xla"))
    _, *arguments = train_command(corpus, pretrained["base"], tmp_path / "out", recipe="base_100h")
    command = [programs / "fairseq-hydra-train", *arguments, "dataset.valid_subset=valid"]
    run = execute(command, tmp_path / "out", fresh=True)
    assert len(run.logged("train_inner")) == 4 and run.logged("valid")
    transcribe = [programs / "w2v", "transcribe", run.save_dir / "checkpoint_last.pt"]
    assert execute([*transcribe, corpus / "valid0.wav"], tmp_path).output.strip()
    shutil.rmtree(programs.parent)  # gigabytes
