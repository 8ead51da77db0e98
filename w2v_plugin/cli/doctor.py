"""`w2v doctor`."""

from __future__ import annotations

import argparse
import itertools

from w2v_plugin.device_names import DEVICE_NAMES, recipe_name
from w2v_plugin.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("auto", *DEVICE_NAMES),
        default="auto",
        help="tpu is torch-xla on the devices that PJRT_DEVICE names (default: the best present)",
    )
    parser.add_argument(
        "--speed",
        action="store_true",
        help="instead, time a base model beside stock fairseq, in at most 5 minutes",
    )
    parser.add_argument("--compile", action="store_true", help="train with model.compile=true")


def run(args: argparse.Namespace) -> int:
    from w2v_plugin.backends import open_backend
    from w2v_plugin.cli import checkup, speed_check

    if args.device == "mps":
        open_backend("mps")  # as `gpu` it would fall back to another device
    kind = checkup.best_kind() if args.device == "auto" else recipe_name(args.device)
    if args.compile and kind == "tpu":
        raise InputError("--compile is for CPU and GPU: XLA compiles the step already.")
    examine = speed_check.measure if args.speed else checkup.examine
    faults = 0
    for topic, text, passed in itertools.chain(checkup.machine(), examine(kind, args.compile)):
        print(f"{'ok' if passed else 'FAULT':<6}{topic:<10}{text}", flush=True)
        faults += not passed
    print(f"{faults} fault(s). Paste this into a bug report." if faults else "No fault found.")
    return int(faults > 0)
