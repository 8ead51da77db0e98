"""Builds one file that installs, tests and measures w2v_plugin on a machine without a network.

That machine needs Linux on this processor's architecture, Python 3.12, torch 2.11 and transformers.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIMIT = 64 * 2**20
# torch and transformers bring the first two lines. fairseq asks for the third, but we do not.
# PyAV's wheel alone would take half of the limit; a file that needs it is refused with that advice.
_LEFT_OUT = [
    *("torch", "numpy", "regex", "tqdm", "safetensors", "huggingface-hub", "pyyaml", "setuptools"),
    "tokenizers",
    *("torchaudio", "cython"),
    "av",
    "numba",
]
_PIP = "pip==24.0"  # the last that accepts omegaconf 2.0's metadata
_TOOLS = [_PIP, "pytest", "pytest-xdist", "hypothesis"]
_BESIDE = ["tests", "benchmarks", "examples", "pyproject.toml"]
_PACKAGE = ["w2v_plugin", "config", "_w2v_plugin_hook.py", "setup.py", "README.md", "LICENSE"]


def _run(*words: object) -> None:
    subprocess.run([str(word) for word in words], check=True)


def _copy(names: list[str], folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    for name in names:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def _collect_wheels(python: str, scratch: Path, wheels: Path) -> None:
    uv, builder = [Path(sys.executable).with_name("uv"), "--quiet"], scratch / "env/bin/python"
    _run(*uv, "venv", "--python", python, scratch / "env")
    if subprocess.check_output([builder, "--version"], text=True).split()[1][:5] != "3.12.":
        sys.exit(f"{python} is not Python 3.12. Name one with --python.")
    _run(*uv, "pip", "install", "--python", builder, _PIP)
    source = _copy([*_PACKAGE, "pyproject.toml"], scratch / "source")
    (scratch / "tools.in").write_text("\n".join(_TOOLS))
    never = (f'{name}; sys_platform == "never"' for name in _LEFT_OUT)
    (scratch / "left_out.in").write_text("\n".join(never))
    inputs = source / "setup.py", scratch / "tools.in", "--overrides", scratch / "left_out.in"
    uv += ["--directory", source]  # whose pyproject.toml corrects omegaconf's metadata
    _run(*uv, "pip", "compile", "--python", builder, *inputs, "--output-file", scratch / "pins")
    pip = [builder, "-m", "pip", "--quiet", "--quiet", "--disable-pip-version-check"]
    _run(*pip, "wheel", "--no-deps", "--wheel-dir", wheels, "-r", scratch / "pins", source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("dist/w2v_offline.zip"))
    parser.add_argument("--python", default="3.12", help="the Python 3.12 that builds fairseq")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        content = _copy(_BESIDE, Path(scratch, "content"))
        shutil.copy(ROOT / "offline/run.py", content / "__main__.py")
        try:
            _collect_wheels(args.python, Path(scratch), content / "wheels")
        except subprocess.CalledProcessError:
            sys.exit("The wheels could not be made. That needs Python 3.12, g++ and a network.")
        args.out.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(args.out, "w", zipfile.ZIP_DEFLATED) as bundle:
            for path in sorted(content.rglob("*")):
                bundle.write(path, path.relative_to(content))
    size = args.out.stat().st_size
    print(f"{args.out}: {size / 2**20:.1f} MiB. On the other machine: python3 {args.out.name}")
    if size >= LIMIT:
        sys.exit(f"That is over the limit of {LIMIT // 2**20} MiB.")


if __name__ == "__main__":
    main()
