"""`w2v train DATA --model NAME`: prints a `fairseq-hydra-train` command, and becomes it."""

from __future__ import annotations

import argparse
import os
import sys
import time
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.host import DEVICE_NAMES
from w2v_plugin.run.command import BEGAN, Failed, Refused, parse_overrides, setting
from w2v_plugin.run.recipe import Request, seconds_of, write_command

_KEYS = {  # the flags that stand for one setting each
    "user_dir": "common.user_dir",
    "train_splits": "dataset.train_subset",
    "valid_splits": "dataset.valid_subset",
    "mix_weights": "task.mix_weights",
    "mix_temperature": "task.mix_temperature",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="a folder that `w2v prepare` wrote")
    add("--model", required=True, metavar="NAME", help="a checkpoint, a folder or a hub name")
    add("--out", type=Path, metavar="DIR", help="for the checkpoints (default: checkpoints)")
    add("--recipe", metavar="NAME", help="a published one (default: a plan for this run)")
    add("--time", metavar="30m", help="end within it (default: when validation stops improving)")
    without_text = "recordings without text, which the model labels and then trains on too"
    add("--unlabelled", "--unlabeled", type=Path, metavar="FOLDER", help=without_text)
    add("--device", choices=("auto", *DEVICE_NAMES), default="auto")
    add("--train-splits", type=_names, metavar="A,B", help="to train on (default: train)")
    add(
        "--valid-splits",
        type=_names,
        metavar="A,B",
        help="each is scored apart, and the first picks the best checkpoint",
    )
    mix = parser.add_mutually_exclusive_group().add_argument
    mix("--mix-weights", type=_numbers, metavar="3,1", help="each training split's share")
    mix("--mix-temperature", type=float, metavar="T", help="shares follow hours ** (1 / T)")
    add("--user-dir", type=Path, metavar="DIR", help="with your own task, criterion or model")
    add("--multirun", action="store_true", help="a run for each value, as in KEY=1,2,3")
    add("--dry-run", action="store_true", help="only print the plan and the command")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="passed to fairseq-hydra-train")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not numbers with commas, as 3,1") from None


def _flagged(args: argparse.Namespace) -> list[str]:
    typed = parse_overrides(args.overrides)
    settings = []
    for name, key in _KEYS.items():
        if (value := getattr(args, name)) is None:
            continue
        if key in typed:
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"{key} is set by {flag} already. Leave one of them out.")
        settings.append(setting(key, value))
    return settings


def run(args: argparse.Namespace) -> int:
    began, seconds = time.time(), None if args.time is None else seconds_of(args.time)
    overrides = [*_flagged(args), *args.overrides, *["--multirun"] * args.multirun]
    request = Request(args.data, args.model, args.out, args.recipe, seconds, args.device, overrides)
    if args.unlabelled is not None:
        from w2v_plugin.run.self_training import SelfTraining

        steps = SelfTraining(request, args.unlabelled)
        if args.dry_run:
            print(steps.describe())
            return 0
        try:
            steps.run(began)
        except Refused:
            return 1
        except Failed as error:  # whose last lines have been shown
            print(f"w2v train: a step ended with status {error.status}.", file=sys.stderr)
            return error.status
        return 0
    print(command := write_command(request), flush=True)
    if args.dry_run:
        return 0
    argv = command.argv()
    # In this process, so that signals and the exit status are the run's own.
    os.execve(argv[0], argv, {**os.environ, BEGAN: str(began)})
