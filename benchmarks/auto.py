"""`model.compile=auto` beside `true` and `false`: whole runs, with nothing cached.

Seconds for the whole command, with wav2vec2-base-960h in bf16 on the short clips and 2 Xeon cores:

    Updates                 false   true   auto
    8                          41    123     41   auto stayed plain without timing
    60                        221    276    212   the same
    The start of 100,000       10           100   it timed 2,120 ms plain and 2,295 ms compiled

There `auto` tries the compiler from about 1,200 updates, so the 90 s that it loses are at most 3.6%
of a run. No run of that length was timed whole.
"""

from __future__ import annotations

import re
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import speech
from benchmarks.bench import Bench
from benchmarks.processes import interleave
from benchmarks.summary import Report, Run, spreads, table
from benchmarks.trainers import train
from w2v_plugin.doctor.speed import OURS

_CHOICES = "false", "true", "auto"
_ENDLESS = 100_000  # updates, of which none is made


def _run(bench: Bench, model: Path, data: Path, choice: str, updates: int, log: Path) -> Run:
    caches = tempfile.mkdtemp(dir=bench.scratch)
    environment = {"TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor", "XDG_CACHE_HOME": caches}
    settings = {"model.compile": choice, "optimization.max_update": updates}
    watch = "start" if updates == _ENDLESS else None
    run = train(bench, OURS, model, data, settings, log, watch=watch, environment=environment)
    steps = re.findall(r"plan: step: ((?:plain|compiled).*)", log.read_text(encoding="utf-8"))
    return {**run, "plan": "".join(steps)}


def run(bench: Bench) -> Report:
    if bench.device == "tpu":
        return Report("XLA has no `model.compile=true`.", {})
    model = bench.small_model if bench.quick else bench.base_model[0]
    data = speech.write_corpus(bench.scratch / "auto", bench.corpora["short"])
    lengths = (2, 4) if bench.quick else (8, 60) if bench.device == "cpu" else (20, 3000)
    rows, raw = [], {}
    for updates in (*lengths, _ENDLESS):
        choices = ("false", "auto") if updates == _ENDLESS else _CHOICES
        contenders = {x: partial(_run, bench, model, data, x, updates) for x in choices}
        runs = raw[updates] = interleave(f"auto-{updates}", contenders, bench.rounds, bench.logs)
        seconds = spreads(runs, lambda run: run["wall"])
        title = f"The start of {updates:,}" if updates == _ENDLESS else str(updates)
        cells = [f"{seconds[x]:.0f}" if x in seconds else "" for x in _CHOICES]
        rows.append([title, *cells, runs["auto"][-1]["plan"]])
    note = "Seconds for the whole command, with empty caches for the compiler and for the times."
    header = ["Updates", *(f"`{x}`" for x in _CHOICES), "What `auto` said"]
    return Report(f"{note}\n\n{table(header, rows)}", raw)
