"""Picks the sub-command, and turns bad input into a message and an exit status.

A sub-command NAME is the functions `add_arguments` and `run` of the module NAME. In a module that
several share, they are `add_NAME_arguments` and `run_NAME`. Only the chosen one is imported.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from w2v_plugin import __version__
from w2v_plugin.errors import InputError, printable_lines
from w2v_plugin.host import use_utf8
from w2v_plugin.progress import log_to_terminal

COMMANDS = {
    "prepare": "write manifests, labels and a dictionary from your recordings",
    "check": "list every problem in a data folder",
    "train": "fine-tune a model, with a recipe and a device chosen for you",
    "transcribe": "turn audio into text, subtitles, or files for ELAN and Praat",
    "evaluate": "score a model on a split",
    "lm": "build an n-gram language model from plain text",
    "align": "find the times of the words of a known text",
    "average": "average the best or last checkpoints of a run",
    "export": "write a model for transformers, onnxruntime or stock fairseq",
    "doctor": "check that this machine trains correctly",
}
_SHARED_MODULES = {
    "checks": ("check", "doctor"),
    "models": ("average", "export", "lm"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `w2v` with these arguments, or the process's own, and returns the exit status."""
    if argv is None:
        use_utf8("w2v")
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="w2v", description="Tools around fine-tuning wav2vec 2.0 with w2v_plugin."
    )
    parser.add_argument("--version", action="version", version=f"w2v_plugin {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            _set_up(command, name)
    if words[:1] == ["train"]:  # only its own parser can take settings on both sides of a flag
        args = commands.choices["train"].parse_intermixed_args(words[1:])
    else:
        args = parser.parse_args(words)
    log_to_terminal()
    try:
        with _cleaning_up_on_signals():
            return args.run(args)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 1
    except (InputError, OSError) as error:
        print(printable_lines(f"w2v {args.command}: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        return 128 + (stop.args[0] if isinstance(stop, _Signalled) else signal.SIGINT)


def _set_up(command: argparse.ArgumentParser, name: str) -> None:
    """Gives a sub-command's parser its arguments, and the function that runs it."""
    shared = next((home for home, names in _SHARED_MODULES.items() if name in names), None)
    module = importlib.import_module(f"w2v_plugin.cli.{shared or name}")
    infix = f"_{name}" if shared else ""
    getattr(module, f"add{infix}_arguments")(command)
    command.set_defaults(command=name, run=getattr(module, f"run{infix}"))


class _Signalled(KeyboardInterrupt):
    """Raised with the number of a signal that asks the command to end."""


@contextlib.contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Makes `kill` and a closed terminal end a command as Ctrl-C does, with its clean-up."""
    numbers = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
        if signal.getsignal(number) == signal.SIG_DFL  # nohup ignores SIGHUP
        and threading.current_thread() is threading.main_thread()
    ]

    def handle(action: Any) -> None:
        for number in numbers:
            signal.signal(number, action)

    def stop(number: int, _: object) -> None:
        handle(signal.SIG_IGN)  # `timeout` and `sudo` deliver one signal twice
        raise _Signalled(number)

    handle(stop)
    try:
        yield
    finally:
        handle(signal.SIG_DFL)
