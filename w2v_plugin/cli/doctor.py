"""`w2v doctor`."""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=["auto", "cpu", "gpu", "tpu"],
        default="auto",
        help="tpu is torch-xla on the devices that PJRT_DEVICE names (default: the best present)",
    )


def run(args: argparse.Namespace) -> int:
    from w2v_plugin.cli.checkup import examine

    faults = 0
    for topic, text, passed in examine(args.device):
        print(f"{'ok' if passed else 'FAULT':<6}{topic:<10}{text}", flush=True)
        faults += not passed
    print(f"{faults} fault(s). Paste this into a bug report." if faults else "No fault found.")
    return int(faults > 0)
