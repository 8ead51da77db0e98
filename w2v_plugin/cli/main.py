"""Picks the sub-command and turns bad input into a message and an exit status."""

from __future__ import annotations

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from w2v_plugin import __version__
from w2v_plugin.errors import InputError
from w2v_plugin.locales import use_utf8

COMMANDS = {
    "prepare": "write manifests, labels and a dictionary from your recordings",
    "check": "list every problem in a data folder",
    "train": "fine-tune a model, with a recipe and a device chosen for you",
    "transcribe": "turn audio into text or subtitles",
    "evaluate": "score a model on a split",
    "lm": "build an n-gram language model from plain text",
    "align": "find the times of the words of a known text",
    "average": "average the best or last checkpoints of a run",
    "export": "write a model for transformers, onnxruntime or stock fairseq",
    "doctor": "check that this machine trains correctly",
}


def main(argv: Sequence[str] | None = None) -> int:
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
            module = importlib.import_module(f"w2v_plugin.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    # Only the sub-command's own parser can take settings on both sides of a flag.
    args = (
        parser.parse_args(words)
        if words[:1] != ["train"]
        else commands.choices["train"].parse_intermixed_args(
            words[1:], argparse.Namespace(command="train")
        )
    )
    logging.basicConfig(format="%(message)s")
    logging.getLogger("w2v_plugin").setLevel(logging.INFO)
    try:
        return args.run(args)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        return 1
    except (InputError, OSError) as error:
        print(f"w2v {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
