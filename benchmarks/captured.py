"""The captured step on XLA: the host's time, each device's arithmetic, and its memory.

These figures are from XLA on 2 CPU cores, with the layers rolled.

`xla-host` and `xla-thin` use layers of width 16, so that only overheads show, and take the mean
over 300 updates. With 24 layers the main thread spent 29.0 ms an update. With 12, XLA made 45.1
updates a second and eager mode 14.1.

`xla-depth` compiles the whole update in bf16, at that width. 2, 12 and 24 layers took 12.8, 12.5
and 14.9 s. An update of 4 layers of width 768 took 5.3 s rolled and 4.3 s unrolled, in one run
each.

`xla-partition` counts operations in the compiled program, for two layers of width 128. Each of 1,
2, 4 or 8 devices had 4,692 MFLOP of products, and no all-gather.

`xla-memory` compares the estimate with XLA's buffer assignment, for the base model with
`base_100h`'s batch in bf16. A CPU holds bf16 as fp32, and the estimate assumes that of a TPU too,
where it is likely to be high. The estimate and the compiler gave 7.12 and 7.19 GB for short clips,
8.10 and 7.93 GB for clips of 30 s, and 7.98 and 7.41 GB for short clips with 5,000 symbols.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import hlo, models, speech
from benchmarks.bench import Bench
from benchmarks.processes import interleave
from benchmarks.summary import Report, Run, contender_table, ratio, spreads, table
from benchmarks.trainers import train
from w2v_plugin.doctor.speed import OURS

_REPLAYED, _EAGER = "XLA, replayed", "eager"
_THIN_TOKENS = 16_000
_RECIPE_TOKENS = 3_200_000
_THIN = {"dataset.max_tokens": _THIN_TOKENS, "model.mask_channel_length": 4, "task.max_shapes": 1}
_UNOPTIMISED = "--xla_backend_optimization_level=0"  # of machine code only


def _thin_corpus(bench: Bench) -> Path:
    """The prompts that are shorter than a batch."""
    clips = [clip for clip in bench.corpora["short"] if len(clip.wave) < _THIN_TOKENS - 400]
    return speech.write_corpus(bench.scratch / "thin", clips)


def _thin_runs(bench: Bench, title: str, layers: int, modes: list[str]) -> dict[str, list[Run]]:
    data = _thin_corpus(bench)
    models.write_pretrained(model := bench.scratch / "thin.pt", replace(models.THIN, layers=layers))

    def contender(mode: str, log: Path) -> Run:
        settings = {"optimization.max_update": 16 if bench.quick else 600, **_THIN}
        return train(bench, OURS, model, data, settings, log, mode != _EAGER, watch="clock")

    contenders = {mode: partial(contender, mode) for mode in modes}
    return interleave(title, contenders, bench.rounds, bench.logs)


def _an_update(run: Run, clock: int) -> float:
    """Seconds, on the wall clock (0) or the main thread's (1).

    Only the run's second half counts: by then eager mode has filled its feature cache too.
    """
    times = [marks[clock] for marks in run["clocks"][len(run["clocks"]) // 2 :]]
    return (times[-1] - times[0]) / (len(times) - 1)


def host_time(bench: Bench) -> Report:
    runs = _thin_runs(bench, "xla-host", 24, [_REPLAYED])
    wall, host = (spreads(runs, lambda run, n=n: 1000 * _an_update(run, n)) for n in (0, 1))
    header = ["Main thread's CPU, ms an update", "Whole update, ms"]
    note = (
        f"24 layers of width {models.THIN.dim}, XLA on {bench.xla_platform}. The main thread runs "
        "the loop, the loader and the step; XLA computes in other threads."
    )
    cells = contender_table(header, runs, lambda n: [f"{host[n]:.1f}", f"{wall[n]:.1f}"])
    return Report(f"{note}\n\n{cells}", runs)


def thin_layers(bench: Bench) -> Report:
    runs = _thin_runs(bench, "xla-thin", 12, [_REPLAYED, _EAGER])
    rate = spreads(runs, lambda run: 1 / _an_update(run, 0))
    note = (
        f"12 layers of width {models.THIN.dim} at max_tokens={_THIN_TOKENS}, so that overheads are "
        f"all there is. XLA is on {bench.xla_platform}."
    )
    header = ["Updates a second", "Times eager mode"]
    cells = contender_table(header, runs, lambda n: [f"{rate[n]:.1f}", ratio(rate, n, _EAGER)])
    return Report(f"{note}\n\n{cells}", runs)


def _compile(
    bench: Bench,
    log: Path,
    model: Path,
    data: Path,
    settings: dict[str, Any],
    devices: int = 1,
    flags: str = "",
) -> Run:
    """Compiles an update in bf16 for XLA on the CPU, extractor included, and does not run it."""
    environment = {"CPU_NUM_DEVICES": str(devices), "XLA_FLAGS": flags}
    settings = {
        "common.bf16": True,
        "task.feature_cache_gb": 0,
        "task.max_shapes": 1,
        "model.layerdrop": 0.1,
        "distributed_training.distributed_world_size": devices,
        **settings,
    }
    options: dict[str, Any] = {"watch": "compile", "environment": environment}
    return train(replace(bench, device="cpu"), OURS, model, data, settings, log, True, **options)


def _dump(
    bench: Bench, name: str, model: Path, data: Path, settings: dict[str, Any], devices: int = 1
) -> tuple[Run, Path]:
    """`_compile`, and the folder in which the compiler has left its programs."""
    dump, log = bench.scratch / f"dump-{name}", bench.logs / f"{name}.log"
    flags = f"{hlo.dump_flags(dump)} {_UNOPTIMISED}"
    return _compile(bench, log, model, data, settings, devices, flags), dump


def depth(bench: Bench) -> Report:
    data = _thin_corpus(bench)

    def contender(layers: int, log: Path) -> Run:
        model = bench.scratch / f"depth{layers}.pt"
        models.write_pretrained(model, replace(models.THIN, layers=layers))
        return _compile(bench, log, model, data, _THIN, flags=_UNOPTIMISED * bench.quick)

    depths = (2, 12) if bench.quick else (2, 12, 24)
    contenders = {f"{layers} layers": partial(contender, layers) for layers in depths}
    runs = interleave("xla-depth", contenders, bench.rounds, bench.logs)
    wall, cpu = (spreads(runs, lambda run, n=n: run["compilation"][n]) for n in (0, 1))

    def cells(name: str) -> list[str]:
        return [x for t in (wall, cpu) for x in (f"{t[name]:.1f}", ratio(t, name, "2 layers"))]

    header = ["Compiling, s", "Times 2 layers", "CPU time, s", "Times 2 layers"]
    note = (
        f"Layers of width {models.THIN.dim} in bf16, with masks, dropout and LayerDrop: XLA "
        "compiles the whole update for the CPU, from the extractor to Adam."
    )
    return Report(f"{note}\n\n{contender_table(header, runs, cells)}", runs)


def partition(bench: Bench) -> Report:
    clips = [clip for clip in bench.corpora["short"] if len(clip.wave) < 4 * speech.RATE]
    data = speech.write_corpus(bench.scratch / "partition", clips, copies=3)
    rows, raw, first = [], {}, None
    for devices in (1, 4) if bench.quick else (1, 2, 4, 8):
        settings = {"dataset.max_tokens": 330_000}
        run, dump = _dump(
            bench, f"xla-partition-{devices}", bench.small_model, data, settings, devices
        )
        raw[devices] = run
        if "error" in run:
            rows.append([str(devices), run["error"]])
            continue
        program = hlo.largest_compiled(dump)
        counts = run["operations"] = hlo.operations(program)
        first = first or counts
        gathers = sum(x.kind == "all-gather" for x in hlo.instructions(program))
        cells = (f"{x / 1e6:,.0f} ({x / one:.3f})" for x, one in zip(counts, first, strict=True))
        rows.append([str(devices), "{} x {}".format(*run["shape"]), *cells, str(gathers)])
    header = ["Devices", "Rows x frames", "Products, MFLOP", "Other operations, M", "All-gathers"]
    note = (
        f"{models.SMALL_TEXT}, with masks, dropout and LayerDrop: what one device computes in the "
        "compiled update, and in brackets that over the first row's."
    )
    return Report(f"{note}\n\n{table(header, rows)}", raw)


def memory(bench: Bench) -> Report:
    prompts = bench.corpora["short"]
    pairs = zip(*[iter(bench.corpora["long"])] * 3, strict=False)
    long = [
        speech.Clip(
            np.concatenate([x.wave for x in xs])[: 30 * speech.RATE],
            "".join(x.letters for x in xs)[:400],
        )
        for xs in pairs
    ]
    cases = {"short clips": (prompts, 0), "30 s clips": (long, 0), "5,000 symbols": (prompts, 5000)}
    model = bench.small_model if bench.quick else bench.base_model[0]
    rows, raw = [], {}
    for number, (case, (clips, symbols)) in enumerate(cases.items()):
        data = speech.write_corpus(bench.scratch / f"memory{number}", clips, symbols=symbols)
        settings = {"dataset.max_tokens": _RECIPE_TOKENS}
        run, dump = _dump(bench, f"xla-memory-{number}", model, data, settings)
        raw[case] = run
        if "error" in run:
            rows.append([case, run["error"]])
            continue
        ours, theirs = sum(run["estimate"].values()), hlo.peak_bytes(dump)
        run["compiler"] = theirs
        sizes = [f"{size / 1e9:.2f}" for size in (ours, theirs)]
        rows.append([case, "{} x {}".format(*run["shape"]), *sizes, f"{ours / theirs - 1:+.0%}"])
    header = ["Corpus", "Rows x frames", "Estimate, GB", "Compiler, GB", "Error"]
    note = (
        f"base_100h's batch in bf16 on one device, with {'a small' if bench.quick else 'the base'} "
        "model and no feature cache. The compiler's figure is XLA's buffer assignment for the CPU."
    )
    return Report(f"{note}\n\n{table(header, rows)}", raw)
