"""Whether an update's time, or the memory, grows with the corpus or with the run.

The model has two layers of width 128, so that overheads show, and no feature cache. On 2 Xeon
cores, 30 updates on 507 clips took 279 ms each and 1,021 MB. Ten times the clips took 336 ms and
1,094 MB, and ten times the updates 227 ms and 1,114 MB.
"""

from __future__ import annotations

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks import speech
from benchmarks.bench import Bench
from benchmarks.models import SMALL_TEXT
from benchmarks.processes import interleave
from benchmarks.summary import Report, Run, contender_table, ratio, spreads
from benchmarks.trainers import train
from w2v_plugin.doctor.speed import OURS
from w2v_plugin.errors import InputError


def seconds_per_update(run: Run) -> float:
    """From the first log line to the last, so without the warm-up."""
    (first, start), *_, (last, end) = run["marks"]
    return (end - start) / (last - first)


def run(bench: Bench) -> Report:
    prompts, updates = bench.corpora["short"], 4 if bench.quick else 30
    contenders = {}
    for copies, count in ((1, updates), (10, updates), (1, 10 * updates)):
        data = speech.write_corpus(bench.scratch / f"scaling{copies}", prompts, copies=copies)
        settings = {
            "optimization.max_update": count,
            "common.log_interval": 2 if bench.quick else 5,
            "task.feature_cache_gb": 0,
        }
        name = f"{copies * len(prompts):,} clips, {count} updates"
        contenders[name] = partial(train, bench, OURS, bench.small_model, data, settings)
    runs = interleave("scaling", contenders, bench.rounds, bench.logs)
    first = next(iter(runs))
    time = spreads(runs, lambda run: 1000 * seconds_per_update(run))
    memory = spreads(runs, lambda run: run["memory"] / 1e6)

    def cells(name: str) -> list[str]:
        pairs = ((f"{x[name]:,.0f}", ratio(x, name, first)) for x in (time, memory))
        return [cell for pair in pairs for cell in pair]

    header = ["ms an update", "Times the first", "Peak memory, MB", "Times the first"]
    note = (
        f"{SMALL_TEXT}, so that overheads show. The larger corpus lists each prompt ten times. "
        "The feature cache is off: it would serve the repeats, and it has its own size limit."
    )
    return Report(f"{note}\n\n{contender_table(header, runs, cells)}", runs)


def loading(bench: Bench) -> Report:
    """loading.py interleaves its own processes, and prints its own table."""
    rows = ["28000"] if bench.quick else ["28000", "280000"]
    command = [sys.executable, str(Path(__file__).with_name("loading.py")), "--rows", *rows]
    command += ["--repeats", str(bench.rounds)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise InputError(f"{command[1]} stopped with status {done.returncode}.")
    lines = done.stdout.strip().splitlines()
    note = "From a data folder to the first epoch's batches, without opening the audio."
    return Report("\n".join([note, "", *lines]), {"table": lines})
