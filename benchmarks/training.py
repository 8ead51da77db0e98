"""The base model's steady training speed and peak memory, on both corpora.

wav2vec2-base-960h trains at max_tokens=320000, with a frozen extractor and the masks and dropout of
`base_100h`. LayerDrop is off for all, as it makes short runs noisy. transformers has length-sorted
batches and SDPA. Each contender trains two epochs of four updates on the same audio, and the speed
is the real audio of the second epoch.

docs/results.md has the medians. In fp32 on the Xeon, all contenders use 52% to 56% of its matmul
rate of 242 GFLOP/s, so without the feature cache they are level. Of our peak of 3.1 GB, about
1.8 GB is live data, 0.6 GB libraries, and the rest holes in glibc's heap. Returning large blocks to
the system brought the peak to 2.45 GB, but cost a fifth of the speed.
"""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any

from benchmarks import speech, summary
from benchmarks.bench import Bench
from benchmarks.processes import interleave
from benchmarks.summary import Report, Run, contender_table, ratio, spreads
from benchmarks.trainers import train
from w2v_plugin.doctor.speed import OURS, REGULARISATION, STOCK
from w2v_plugin.doctor.timing import training_flops

UNCACHED, COMPILED, TRANSFORMERS = f"{OURS}, no cache", f"{OURS}, compiled", "transformers"
PEERS = STOCK, TRANSFORMERS
_MATCH = 0.1  # how far the audio per update may differ without a warning


def checked(run: Run, clips: int) -> Run:
    """A contender that skipped clips or diverged did other work than the rest."""
    for epoch in run.get("epochs", []):
        # fairseq rounds the mean number of clips an update.
        if abs(epoch.get("clips", clips) - clips) > 0.05 * epoch["updates"]:
            run.setdefault("error", f"trained on {epoch['clips']} of {clips} clips")
        if not math.isfinite(epoch.get("loss", 0)):
            run.setdefault("error", "its loss was not finite")
    return run


def _measure_corpus(bench: Bench, corpus: str) -> dict[str, Any]:
    clips = speech.sample(bench.corpora[corpus], bench.max_tokens, 1 if bench.quick else 4)
    data = speech.write_corpus(bench.scratch / corpus, clips)
    model, architecture = bench.base_model
    epochs = 2 if bench.device == "cpu" else 4 if bench.quick else 20

    def fairseq(trainer: str, changes: dict[str, Any], log: Path) -> Run:
        settings = {"optimization.max_epoch": epochs, **changes}
        return checked(train(bench, trainer, model, data, settings, log), len(clips))

    def transformers(log: Path) -> Run:
        shared = {"max_tokens": bench.max_tokens, "regularisation": REGULARISATION}
        inputs = {"model": bench.model, "data": str(data), "bf16": bench.bf16, "epochs": epochs}
        return checked(bench.work("transformers_training", log, **shared, **inputs), len(clips))

    modes: dict[str, dict[str, Any]] = {OURS: {}, UNCACHED: {"task.feature_cache_gb": 0}}
    if bench.compiled:
        modes[COMPILED] = {"model.compile": True}
    contenders = {name: functools.partial(fairseq, OURS, modes[name]) for name in modes}
    contenders |= {STOCK: functools.partial(fairseq, STOCK, {}), TRANSFORMERS: transformers}
    lengths = speech.lengths(clips)
    return {
        "clips": len(clips),
        "audio_seconds": sum(lengths) / speech.RATE,
        "epochs": epochs,
        "epoch_flops": {
            name: training_flops(architecture, lengths, name in (OURS, COMPILED))
            for name in contenders
        },
        "runs": interleave(f"training {corpus}", contenders, bench.rounds, bench.logs),
    }


# Speed and memory are two views of the same runs.
_measure_once = functools.cache(_measure_corpus)


def rates(result: dict[str, Any]) -> dict[str, summary.Spread]:
    return spreads(result["runs"], lambda run: summary.steady_rate(run, result["audio_seconds"]))


def speed_table(result: dict[str, Any], matmul_rate: float) -> str:
    runs, audio, speed = result["runs"], result["audio_seconds"], rates(result)
    peer = summary.highest(speed, PEERS)
    batch = spreads(runs, lambda run: summary.audio_per_update(run, audio))
    warm_up = spreads(runs, summary.warm_up)
    start_up = spreads(runs, lambda run: run["wall"] - sum(e["seconds"] for e in run["epochs"]))

    def cells(name: str) -> list[str]:
        flops = result["epoch_flops"][name] / audio * speed[name].median
        return [
            f"{speed[name]:.2f}",
            ratio(speed, name, peer),
            f"{batch[name].median:.1f}",
            f"{flops / matmul_rate:.0%}",
            f"{warm_up[name]:.1f}",
            f"{start_up[name].median:.0f}",
        ]

    header = ["Audio s/s", "Times the faster peer", "Audio s an update", "Share of matmul rate"]
    text = contender_table([*header, "Warm-up and compiling, s", "Start-up, s"], runs, cells)
    sizes = [size.median for size in batch.values()]
    if sizes and max(sizes) > (1 + _MATCH) * min(sizes):
        text += f"\n\nThe audio per update differs by {max(sizes) / min(sizes) - 1:.0%} here."
    return text


def speed(bench: Bench) -> Report:
    results = {corpus: _measure_once(bench, corpus) for corpus in bench.corpora}
    parts = [
        f"{bench.model}, max_tokens={bench.max_tokens}, frozen extractor, base_100h's masks and "
        "dropout, LayerDrop 0 for all. Speed is real audio over the epochs after the first. "
        "Warm-up is what the first took beyond them. The share of the matmul rate counts no "
        "padding, and no extractor where its output is cached."
    ]
    for corpus, result in results.items():
        parts.append(
            f"{corpus.capitalize()} clips: {result['epochs']} epochs of {result['clips']} clips, "
            f"{result['audio_seconds']:.0f} s."
        )
        parts.append(speed_table(result, max(bench.machine["flops"].values())))
    return Report("\n\n".join(parts), results)


def memory(bench: Bench) -> Report:
    results = {corpus: _measure_once(bench, corpus) for corpus in bench.corpora}
    rows = []
    for corpus, result in results.items():
        peaks = spreads(result["runs"], lambda run: run["memory"] / 1e9)
        for name, runs in result["runs"].items():
            figure = summary.failure(runs) or f"{peaks[name]:.2f}"
            rows.append([corpus, name, figure, ratio(peaks, name, STOCK)])
    kind = "GPU memory" if bench.device == "gpu" else "resident memory"
    note = "In the runs of `training`. On a larger corpus the cache grows, up to its size limit."
    header = ["Clips", "Contender", f"Peak {kind}, GB", "Times stock fairseq"]
    return Report(f"{note}\n\n{summary.table(header, rows)}", results)
