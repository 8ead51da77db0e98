"""Installs w2v_plugin without a network, runs its GPU tests and its benchmark, and writes a report.

It takes at most 10 minutes. The Python that runs it is left as it is.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
import venv
import zipfile
from pathlib import Path

LIMIT = 585  # seconds
_BENCHMARK_LIMIT = 390  # the tests get what it leaves
_TESTS = ["tests/gpu", "tests/ctc", "tests/nn", "tests/backends", "tests/test_doctor.py"]
_MARK = ".w2v_offline"


def install(bundle: Path, folder: Path) -> Path:
    """Into an environment that also sees this Python's packages. Returns its interpreter."""
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARK).exists():
        sys.exit(f"{folder} holds other files. Name an empty or a new folder with --folder.")
    source, env = folder / "source", folder / "env"
    shutil.rmtree(source, ignore_errors=True)
    with zipfile.ZipFile(bundle) as archive:
        archive.extractall(source)
    (folder / _MARK).touch()
    venv.create(env, clear=True, symlinks=True)
    python, wheels = env / "bin/python", sorted(source.glob("wheels/*.whl"))
    pip = next(source.glob("wheels/pip-*.whl")) / "pip"
    options = "--quiet", "--isolated", "--disable-pip-version-check", "--no-index", "--no-deps"
    subprocess.run([python, pip, "install", *options, *wheels], check=True)
    # `venv` itself can only add the packages of a Python that is no environment.
    theirs = [path for path in sys.path[1:] if Path(path).is_dir()]
    (next(env.glob("lib/*/site-packages")) / "host.pth").write_text("\n".join(theirs) + "\n")
    return python


def run(command: list[object], folder: Path, name: str, limit: float) -> tuple[bool, str]:
    """Whether it succeeded, and its output."""
    print(f"running the {name}, for at most {limit:.0f} s", flush=True)
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"}
    log, start, ending = folder / f"{name}.log", time.monotonic(), ""
    with log.open("w") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=output,
            stderr=output,
            cwd=folder / "source",
            env=env,
            start_new_session=True,
        )
        try:
            process.wait(limit)
        except subprocess.TimeoutExpired:
            ending = "Stopped unfinished. "
            process.send_signal(signal.SIGINT)  # so that it says what it has so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    text = log.read_text(encoding="utf-8", errors="replace").strip()
    passed = process.wait() == 0 and not ending
    return passed, f"{text}\n\n{ending}Took {time.monotonic() - start:.0f} s."


def main() -> int:
    deadline = time.monotonic() + LIMIT
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("w2v_offline"), help="for everything")
    parser.add_argument("--install-only", action="store_true")
    args = parser.parse_args()
    missing = [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]
    if missing or sys.version_info[:2] != (3, 12):
        sys.exit(
            f"Run this with a Python 3.12 that has torch and transformers, not {sys.executable}."
        )
    folder = args.folder.resolve()
    python = install(Path(__file__).parent, folder)
    print(f"installed: the commands are in {python.parent}", flush=True)
    if args.install_only:
        return 0

    benchmark = [python, "-m", "benchmarks.offline", _BENCHMARK_LIMIT - 10]
    measured, figures = run(benchmark, folder, "benchmark", _BENCHMARK_LIMIT)
    jobs = min(6, len(os.sched_getaffinity(0)))
    pytest = [python, "-m", "pytest", "-q", "-rfEs", "--tb=short", "--disable-warnings"]
    chosen = "-m", "gpu and not slow", "-n", jobs, "--dist", "worksteal", *_TESTS
    tested, tests = run([*pytest, *chosen], folder, "tests", deadline - time.monotonic())
    verdict = "All passed." if tested and measured else "Something FAILED: see below."
    indented = "\n".join(f"    {line}" for line in tests.splitlines())
    report = f"# w2v_plugin on this machine\n\n{verdict}\n\n{figures}\n\n## Tests\n\n{indented}\n"
    (folder / "report.md").write_text(report, encoding="utf-8")
    print(f"\n{report}\nThis report is in {folder / 'report.md'}")
    return int(not (tested and measured))


if __name__ == "__main__":
    sys.exit(main())
