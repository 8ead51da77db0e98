"""Runs contenders in turn, each in a process of its own, and watches their memory."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.summary import Run, Runs, failure

ROOT = Path(__file__).resolve().parents[1]
LIMIT = 600.0  # seconds a process
_POLL = 0.1


def _peak_resident(pid: int) -> int:
    """Not `ru_maxrss`, which a child inherits from this process."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def _gpu_memory() -> int:
    """In use on all GPUs, as the driver sees it: contexts and allocators' spare blocks count."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return 2**20 * sum(map(int, subprocess.check_output(query).split()))


def execute(
    command: Sequence[str],
    log: Path,
    environment: Mapping[str, str],
    gpu: bool = False,
    limit: float = LIMIT,
) -> Run:
    """The process's `wall` time and peak `memory`, which is the GPU's if it uses one."""
    idle = _gpu_memory() if gpu else 0
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(
            command,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=ROOT,
            env={**os.environ, "PYTHONUTF8": "1", **environment},
            start_new_session=True,
        )
        try:
            while process.poll() is None and time.perf_counter() - start < limit:
                peak = max(peak, _gpu_memory() - idle if gpu else _peak_resident(process.pid))
                time.sleep(_POLL)
            run: Run = {"wall": time.perf_counter() - start, "memory": peak, "log": log.name}
        finally:
            status = process.poll()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its loader processes too
            process.wait()
    if status is None:
        run.update(error=f"not finished after {limit:.0f} s", limit=limit)
    elif status:
        errors = re.findall(r"^[\w.]*(?:[Ee]rror|Exception)\b.*", _read(log), re.MULTILINE)
        cause = errors[-1][:120] if errors else f"exit status {status}"
        run["error"] = f"failed: {cause} (logs/{log.name})"
    return run


def _read(log: Path) -> str:
    return log.read_text(encoding="utf-8", errors="replace")


def work(module: str, arguments: dict[str, Any], log: Path, **options: Any) -> Run:
    """`execute` for the `measure` function of a module in `benchmarks.workers`."""
    command = [sys.executable, "-m", "benchmarks.workers", module, json.dumps(arguments)]
    return add_result(execute(command, log, **options), log)


def add_result(run: Run, log: Path) -> Run:
    """Adds what a worker printed."""
    if "error" not in run:
        run.update(json.loads(re.findall(r"^result: (.*)", _read(log), re.MULTILINE)[-1]))
    return run


def interleave(
    title: str, contenders: Mapping[str, Callable[[Path], Run]], rounds: int, logs: Path
) -> Runs:
    """Every round starts with another contender. One that has failed is not run again."""
    names = list(contenders)
    runs: Runs = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            if not failure(runs[name]):
                label = f"{title}, {name}, round {number + 1}"
                run = contenders[name](logs / (re.sub(r"\W+", "-", label) + ".log"))
                runs[name].append(run)
                print(f"{label}: {run['wall']:.0f} s {run.get('error', '')}", file=sys.stderr)
    return runs
