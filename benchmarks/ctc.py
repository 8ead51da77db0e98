"""CTC's loss and gradient, beside optax on XLA and beside torch's own kernel elsewhere.

Milliseconds for `log_softmax`, the loss and its gradient in fp32, for 8 clips and 32 symbols on 2
CPU cores:

    Frames, labels          750, 200   1,500, 400
    Ours on XLA                   51          188
    optax on XLA                  92          329
    Ours, eager                   79          407
    Ours, compiled                84          351
    F.ctc_loss                    77          345

On XLA our first call, with its compilation, took 7 and 11 s, and optax's 2 s. The last three rows
are from another processor.
"""

from __future__ import annotations

import math
from functools import partial

from benchmarks.bench import Bench
from benchmarks.processes import interleave
from benchmarks.summary import Report, Runs, contender_table, failure, ratio, spreads
from benchmarks.workers.ctc import BATCH, SYMBOLS

SIZES = [(750, 200), (1500, 400)]  # frames, labels
_OPTAX, _TORCH = "optax.ctc_loss", "F.ctc_loss"
_ON_XLA = {"w2v_plugin": "ours", _OPTAX: "optax"}
_NATIVE = {"w2v_plugin, eager": "ours", "w2v_plugin, compiled": "compiled", _TORCH: "torch"}
WORK = f"log_softmax, loss and gradient in fp32, batch {BATCH}, {SYMBOLS} symbols"


def _measure(
    bench: Bench, title: str, kinds: dict[str, str], sizes: list[tuple[int, int]], seconds: float
) -> Runs:
    """The last contender is the peer, and the others must give its numbers."""
    work = partial(bench.work, "ctc", xla=kinds is _ON_XLA, sizes=sizes, seconds=seconds)
    contenders = {name: partial(work, kind=kind) for name, kind in kinds.items()}
    runs = interleave(title, contenders, bench.rounds, bench.logs)
    *others, peer = runs.values()
    for own in others:
        if not failure(own + peer):
            for ours, theirs in zip(own[0]["sizes"], peer[0]["sizes"], strict=True):
                for key in ("loss", "gradient_norm"):
                    if not math.isclose(ours[key], theirs[key], rel_tol=5e-3):
                        own[0]["error"] = f"its {key} is {ours[key]:g}, not {theirs[key]:g}"
    return runs


def _table(runs: Runs, index: int, peer: str) -> str:
    steady = spreads(runs, lambda run: 1000 * run["sizes"][index]["steady"])
    first = spreads(runs, lambda run: run["sizes"][index]["first"])
    table = contender_table(
        ["ms a call", f"Times the speed of {peer}", "First call, s"],
        runs,
        lambda name: [f"{steady[name]:.1f}", ratio(steady, peer, name), f"{first[name]:.2f}"],
    )
    return "{:,} frames, {} labels:\n\n".format(*SIZES[index]) + table


def _compare(bench: Bench, title: str, kinds: dict[str, str], note: str) -> Report:
    runs = _measure(bench, title, kinds, SIZES, 0.2 if bench.quick else 1.5)
    tables = [_table(runs, index, list(kinds)[-1]) for index in range(len(SIZES))]
    return Report("\n\n".join([note, *tables]), runs)


def on_xla(bench: Bench) -> Report:
    note = f"{WORK}, XLA on {bench.xla_platform}. torch-xla and JAX each bring their own XLA."
    return _compare(bench, "ctc-xla", _ON_XLA, note)


def native(bench: Bench) -> Report:
    note = f"{WORK}. A compiled first call may find Inductor's cache on disk."
    return _compare(bench, "ctc", _NATIVE, note)


def compile_time(bench: Bench) -> Report:
    runs = _measure(bench, "ctc-compile", _ON_XLA, SIZES[-1:], 0)
    seconds = spreads(runs, lambda run: run["sizes"][0]["first"] - run["sizes"][0]["steady"])
    table = contender_table(["Tracing and compiling, s"], runs, lambda n: [f"{seconds[n]:.2f}"])
    note = (
        f"{WORK}, {SIZES[-1][0]:,} frames, {SIZES[-1][1]} labels, XLA on {bench.xla_platform}: "
        "what a new process's first call takes beyond a later one."
    )
    return Report(f"{note}\n\n{table}", runs)
