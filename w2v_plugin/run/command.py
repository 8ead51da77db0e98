"""How programs talk to `fairseq-hydra-train`: overrides go in, and a `Result` comes out.

Overrides are read by hydra's own parser, here and nowhere else.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tty
from collections import deque
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple

from w2v_plugin.errors import InputError

PROGRAM = "fairseq-hydra-train"
SUBSETS = ("dataset.train_subset", "dataset.valid_subset")
_WITH_COMMAS = (*SUBSETS, "task.mix_weights", "task.skip_checks")
BEGAN = "_W2V_BEGAN"  # the variable that tells a run when its caller began, by `time.time`
_RESULT_FILE = "_W2V_RESULT"  # the variable that names where a caller wants the result
_KEPT_LINES = 40


def setting(key: str, value: object) -> str:
    """Writes an override. Hydra needs quotes around text with spaces, commas or accents."""
    if isinstance(value, list | tuple):
        return f"{key}=[{','.join(setting('', item)[1:] for item in value)}]"
    if not isinstance(value, str | os.PathLike):
        return f"{key}={'null' if value is None else str(value).lower()}"
    text = os.fspath(value)
    if "${" in text or text.endswith("\\"):  # omegaconf would take it for an interpolation
        raise InputError(f"{key}: hydra cannot take {text!r}. Use a name without ${{ or \\.")
    if not re.fullmatch(r"[A-Za-z_./][\w./@-]*", text, re.ASCII) or re.fullmatch(
        r"null|true|false|inf|nan|\.\d.*", text, re.IGNORECASE
    ):
        text = "'" + text.replace("'", "\\'") + "'"
    return f"{key}={text}"


def quote_commas(words: Sequence[str]) -> list[str]:
    """Quotes `dataset.train_subset=a,b` and its like, which hydra would take for a sweep.

    In a sweep the commas keep their meaning, which is a run for each value.
    """
    if any(word == "-m" or (len(word) > 2 and "--multirun".startswith(word)) for word in words):
        return list(words)
    bare = rf"(\+?(?:{'|'.join(map(re.escape, _WITH_COMMAS))}))=([^'\"\[{{]*,[^'\"]*)"
    return [f"{x[1]}='{x[2]}'" if (x := re.fullmatch(bare, word)) else word for word in words]


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """Returns each key's value: the first one of a sweep, and None for a key that is deleted."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    values, parser = {}, OverridesParser.create()
    for word in quote_commas(list(words)):
        if word == "--multirun":
            continue
        try:
            (override,) = parser.parse_overrides([word])
        except HydraException:
            raise InputError(
                f"{word!r} is not KEY=VALUE, as in optimization.max_update=500. A value with "
                "spaces or accents needs quotes that get past the shell: \"KEY='VALUE'\"."
            ) from None
        value = next(iter(override.sweep_iterator())) if override.is_discrete_sweep() else None
        if not (override.is_sweep_override() or override.is_delete()):
            value = override.value()
        values[override.key_or_group] = override._convert_value(value)  # without its quotes
    return values


class Result(NamedTuple):
    """How a run ended."""

    checkpoint: str | None = None  # the best, or else the last
    score: float | None = None  # the best of the validations
    error: str | None = None  # the message, if bad input ended it

    def report(self) -> None:
        """Prints the error, and hands the result to a calling `run_program`."""
        if self.error is not None:
            print(f"error: {self.error}", file=sys.stderr)
        if path := os.environ.get(_RESULT_FILE):
            with open(path, "a", encoding="ascii") as file:  # several ranks may have an error
                file.write(json.dumps(self._asdict()) + "\n")


class Refused(InputError):
    """A program has ended for bad input, and has shown this message."""


class Failed(RuntimeError):
    """A program has ended for another reason than bad input. A signal's status is the shell's."""

    def __init__(self, status: int, ending: str) -> None:
        super().__init__(status, ending)
        self.status = status if status > 0 else 128 - status

    def __str__(self) -> str:
        return "Training ended with status {}. Its last lines:\n{}".format(*self.args)


class TrainCommand(NamedTuple):
    words: list[str]
    remarks: list[str]  # what was chosen, and why

    def __str__(self) -> str:
        return "\n".join([*self.remarks, f"$ {shlex.join([PROGRAM, *self.words])}"])

    def argv(self) -> list[str]:
        """Returns the words behind this environment's program, whether or not it is activated."""
        places = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        if not (program := shutil.which(PROGRAM, path=places)):
            raise InputError(f"{PROGRAM} was not found. Install w2v_plugin again.")
        return [program, *self.words]

    def run(self, began: float) -> Result:
        """Trains in another process, and shows its output. Raises unless it succeeds."""
        return run_program(self.argv(), {BEGAN: str(began)})


def run_program(argv: list[str], variables: dict[str, str]) -> Result:
    """Runs a program that reports a `Result`, and shows its output. Raises unless it succeeds."""
    with tempfile.NamedTemporaryFile() as file:
        status, ending = _run(argv, {_RESULT_FILE: file.name, **variables})
        results = [Result(**json.loads(line)) for line in file]
    if status == 1 and (errors := [x.error for x in results if x.error is not None]):
        raise Refused(errors[0])
    if status:
        raise Failed(status, ending)
    return results[-1] if results else Result()


def _run(argv: list[str], variables: dict[str, str]) -> tuple[int, str]:
    """Relays a program's output, and returns its status and last lines.

    A notebook shows only what goes to `sys.stdout`, and redraws a line as terminals do.
    """
    if sys.stdout.isatty() or "ipykernel" in sys.modules:
        reader, writer = pty.openpty()
        tty.setraw(writer)
    else:
        reader, writer = os.pipe()
    ending: deque[str] = deque(maxlen=_KEPT_LINES)
    with open(reader, encoding="utf-8", errors="replace", newline="") as output:
        try:
            environment = {**os.environ, "PYTHONIOENCODING": "utf-8:backslashreplace", **variables}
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
            with contextlib.suppress(OSError):  # a closed terminal must not keep it from saving
                print(line, end="", flush=True)
    except OSError as error:
        if error.errno != errno.EIO:  # how a pseudo-terminal ends
            raise
