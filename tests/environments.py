"""Other Python environments, built by uv as the manual says."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import BIN, ROOT

UV = shutil.which("uv", path=os.pathsep.join([str(BIN), os.environ["PATH"]]))
needs_uv = pytest.mark.skipif(not UV, reason="needs uv")


def uv(*words):
    """In the clone, whose pyproject.toml corrects omegaconf's metadata."""
    subprocess.run([UV, "--quiet", *map(str, words)], check=True, cwd=ROOT)


def interpreter(version):
    """One of pyenv's if there is one; otherwise uv finds or fetches it."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    return next(pyenv.glob(f"versions/{version}.*/bin/python"), version)
