"""Measures w2v_plugin beside its peers, on Linux. Keep the machine otherwise idle.

Prints Markdown. --out gets NAME.md, the raw runs as NAME.json, training.svg and each process's log.
A figure is the median of interleaved rounds, with their range in brackets.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    auto,
    captured,
    conformers,
    ctc,
    encoders,
    kernels,
    loader,
    padding,
    plot,
    precision,
    preparing,
    scaling,
    training,
    transcription,
    xla,
)
from benchmarks.bench import Bench
from benchmarks.summary import Report
from w2v_plugin.errors import InputError
from w2v_plugin.host import DEVICE_NAMES, recipe_name

FORMAT = 1
BENCHMARKS: dict[str, tuple[str, Callable[[Bench], Report]]] = {
    "training": ("Steady training", training.speed),
    "memory": ("Peak memory in training", training.memory),
    "auto": ("`model.compile=auto` beside `true` and `false`", auto.run),
    "w2v-bert": ("Training w2v-BERT", encoders.bert_training),
    "w2v-bert-gap": ("w2v-BERT's hidden states", encoders.bert_gap),
    "conformer-gap": ("Parakeet's and Granite's log-probabilities", conformers.gap),
    "conformer-training": ("Training Parakeet and Granite", conformers.training),
    "conformer-transcription": ("Transcribing with Parakeet and Granite", conformers.transcription),
    "adapters": ("Peak memory with adapters alone", encoders.adapter_memory),
    "xla": ("A short run on XLA", xla.run),
    "xla-host": ("The host's time for an update on XLA", captured.host_time),
    "xla-thin": ("Thin layers, on XLA and in eager mode", captured.thin_layers),
    "xla-depth": ("Compile time by depth on XLA", captured.depth),
    "xla-partition": ("Each device's share of an update", captured.partition),
    "xla-memory": ("The memory estimate", captured.memory),
    "precision": ("Half precision", precision.run),
    "ctc-xla": ("CTC on XLA", ctc.on_xla),
    "ctc-compile": ("CTC's compile time on XLA", ctc.compile_time),
    "ctc": ("CTC in eager mode and compiled", ctc.native),
    "builds": ("The Triton kernels, compiled for GPUs", kernels.builds),
    "blocks": ("Attention's skipped blocks", kernels.skipped_blocks),
    "padding": ("Padding", padding.run),
    "loader": ("The loader alone", loader.run),
    "transcription": ("Transcribing a folder", transcription.run),
    "scaling": ("Ten times the clips, and ten times the updates", scaling.run),
    "loading": ("Loading a large manifest", scaling.loading),
    "preparing": ("Preparing a corpus", preparing.speed),
    "preparing-memory": ("Peak memory in preparing", preparing.memory),
}
_LIBRARIES = {"torch", "torch-xla", "fairseq", "transformers", "jax", "optax", "w2v-plugin"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(BENCHMARKS)}")
    add("--quick", action="store_true", help="one round of little work: a check, not a figure")
    add("--device", type=recipe_name, choices=DEVICE_NAMES, default="cpu")
    add("--precision", choices=("fp32", "bf16"), default="fp32")
    add("--rounds", type=int, metavar="N", help="runs of each contender (default: 3)")
    add("--compiled", action="store_true", help="also train with model.compile=true")
    add("--model", default="facebook/wav2vec2-base-960h", help="a transformers folder or hub name")
    add("--prompts", type=Path, metavar="FOLDER", help="for the speech (default: OUT/prompts)")
    add("--out", type=Path, default=Path("runs/bench"), help="default: %(default)s")
    args = parser.parse_intermixed_args()
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from {', '.join(BENCHMARKS)}.")
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if args.compiled and args.device == "tpu":
        parser.error("--compiled is for CPU and GPU: XLA compiles the step already.")
    return args


def versions() -> dict[str, str]:
    found = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    return {name: found[name] for name in sorted(_LIBRARIES & found.keys())}


def run(bench: Bench, names: list[str], out: Path) -> None:
    libraries = versions()
    rates = (f"{name} {rate / 1e9:,.0f}" for name, rate in bench.machine["flops"].items())
    print(
        f"{bench.machine['device']}, {bench.precision}. Matmul GFLOP/s: {', '.join(rates)}. "
        f"{', '.join(map(' '.join, libraries.items()))}. Rounds: {bench.rounds}."
        + " Quick mode: too little work for figures to quote."
        * bench.quick,
        flush=True,
    )
    for name in names:
        title, measure = BENCHMARKS[name]
        report = measure(bench)
        text = f"## {title}\n\n{report.text}\n"
        print(f"\n{text}", end="", flush=True)
        record = {
            "format": FORMAT,
            "arguments": sys.argv[1:],
            "precision": bench.precision,
            "machine": bench.machine,
            "versions": libraries,
            "results": report.raw,
        }
        (out / f"{name}.md").write_text(text, encoding="utf-8")
        (out / f"{name}.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
        if name == "training":
            plot.draw(record, out / "training.svg")


def main() -> int:
    args = parse_arguments()
    out = args.out.resolve()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the contender stops too
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=out) as scratch:
            bench = Bench(
                device=args.device,
                precision=args.precision,
                quick=args.quick,
                rounds=args.rounds or (1 if args.quick else 3),
                compiled=args.compiled,
                model=str(Path(args.model).resolve()) if Path(args.model).exists() else args.model,
                prompts=args.prompts or out / "prompts",
                logs=out / "logs",
                scratch=Path(scratch),
            )
            run(bench, args.names or list(BENCHMARKS), out)
    except (InputError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
