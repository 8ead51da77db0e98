"""Measures error rates on real speech, and what the tools around them cost. Prints Markdown.

It fetches what it needs from Debian's packages. Training runs and outputs are kept under --out, and
are not made again. `parity` and `long` exit with status 1 if their result is out of bounds.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmarks.accuracy import (
    aligning,
    browser,
    building,
    confidence,
    elsewhere,
    foreign,
    gains,
    searching,
    serving,
    transcripts,
)
from w2v_plugin.errors import InputError

CHECKS = {
    "parity": transcripts.parity,
    "long": transcripts.long,
    "training": gains.training,
    "decoding": gains.decoding,
    "search": searching.speed,
    "overhead": searching.overhead,
    "confidence": confidence.confidence,
    "lm": building.lm,
    "align": aligning.align,
    "foreign": foreign.foreign,
    "suspects": aligning.suspects,
    "onnx": serving.onnx,
    "browser": browser.browser,
    "elsewhere": elsewhere.elsewhere,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for name, check in CHECKS.items():
        command = commands.add_parser(name, help=check.__doc__.partition("\n")[0])
        command.set_defaults(check=check)
        add = command.add_argument
        add("--out", type=Path, default=Path("runs/accuracy"), help="default: %(default)s")
        if name in ("training", "decoding", "search", "overhead"):
            add("--speechocean", type=Path, metavar="FOLDER", help="measure on that corpus too")
        elif name == "confidence":
            confidence.add_arguments(command)
        elif name != "lm":
            add("--model", default="facebook/wav2vec2-base-960h")
            if name != "foreign":
                add("--clips", type=int, help="use only so many of the English prompts")
        if name in ("long", "align", "foreign"):
            add("--minutes", type=float, default=10 if name == "foreign" else 60)
        if name not in ("lm", "onnx", "foreign", "browser"):
            add("--device", choices=("cpu", "gpu"), default="cpu")
    args = parser.parse_args()
    args.out = args.out.resolve()
    try:
        return int(args.check(args) is False)
    except (InputError, OSError) as error:
        print(error, file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
