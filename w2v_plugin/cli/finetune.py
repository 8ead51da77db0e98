"""`w2v_plugin.finetune`: `w2v train` for a program or a notebook."""

from __future__ import annotations

import errno
import os
import pty
import subprocess
import sys
import tempfile
import tty
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from w2v_plugin.cli.train_command import setting, write_command
from w2v_plugin.errors import InputError
from w2v_plugin.train.save_dir import RESULT_VARIABLE

_KEPT_LINES = 40


def finetune(
    data: str | os.PathLike,
    model: str | os.PathLike,
    *,
    out: str | os.PathLike | None = None,
    recipe: str | None = None,
    device: str = "auto",
    overrides: Mapping[str, object] | Sequence[str] = (),
) -> Path | None:
    """Trains, and returns the best checkpoint: else the last, or None if the run saves none.

    The run has a process of its own, so it leaves no memory, device or patch behind, and a second
    call resumes it. An interrupt saves first. `overrides` are `{"optimization.max_update": 500}`
    or `["optimization.max_update=500"]`.
    """
    if isinstance(overrides, Mapping):
        overrides = [setting(key, value) for key, value in overrides.items()]
    elif isinstance(overrides, str):
        overrides = [overrides]
    if "--multirun" in overrides:
        raise InputError("finetune makes one run. For a sweep, call it with each value and `out`.")
    folder = None if out is None else Path(out)
    command = write_command(Path(data), os.fspath(model), folder, recipe, device, overrides)
    print(command, flush=True)
    with tempfile.NamedTemporaryFile() as result:
        status, ending = _run(command.argv(), result.name)
        saved = result.read()
    if status:
        _, named, message = ("\n" + ending).rpartition("\nerror: ")
        if named and status == 1:
            raise InputError(message.strip())
        raise RuntimeError(f"Training ended with status {status}. Its last lines:\n{ending}")
    return Path(os.fsdecode(saved)) if saved else None


def _run(argv: list[str], result: str) -> tuple[int, str]:
    """A notebook shows only what goes to `sys.stdout`, and redraws a line as terminals do."""
    if sys.stdout.isatty() or "ipykernel" in sys.modules:
        reader, writer = pty.openpty()
        tty.setraw(writer)
    else:
        reader, writer = os.pipe()
    ending: deque[str] = deque(maxlen=_KEPT_LINES)
    with open(reader, encoding="utf-8", errors="replace", newline="") as output:
        try:
            environment = {**os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace"}
            environment[RESULT_VARIABLE] = result
            process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer, env=environment
            )
        finally:
            os.close(writer)
        try:
            _relay(output, ending)
            process.wait()
        except KeyboardInterrupt:
            process.terminate()  # not SIGINT: it may have had one, and a second would not save
            _relay(output, ending)
            raise
        finally:
            process.kill()  # after a second interrupt
            process.wait()
    return process.returncode, "".join(ending).replace("\r", "\n")


def _relay(output: IO[str], ending: deque[str]) -> None:
    try:
        for line in output:
            ending.append(line)
            print(line, end="", flush=True)
    except OSError as error:
        if error.errno != errno.EIO:  # how a pseudo-terminal ends
            raise
