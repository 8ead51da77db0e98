"""Runs `fairseq-hydra-train`, with the plugin or without, and reads the times from its log."""

from __future__ import annotations

import json
import re
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

from benchmarks import processes
from benchmarks.bench import Bench
from benchmarks.summary import Run
from w2v_plugin.doctor.speed import OURS, training_arguments

_LINE = re.compile(r"^\[([\d-]+ [\d:,]+)\]\[([\w.]+)\]\[INFO\] - (.*)", re.MULTILINE)


def read_log(text: str) -> dict[str, Any]:
    """Each epoch from its first batch to its last result, and when each update was logged."""
    epochs, marks, last = [], [], {}
    start = end = datetime.min
    updates = 0
    for stamp, source, message in _LINE.findall(text):
        now = datetime.strptime(stamp, "%Y-%m-%d %H:%M:%S,%f")
        if message == "Start iterating over samples":
            start = now
        elif message.startswith("end of epoch"):
            end = now
        elif source in ("train", "train_inner", "valid"):
            logged = json.loads(message).items()
            stats = last[source] = {key.removeprefix(f"{source}_"): value for key, value in logged}
            done = int(stats["num_updates"])
            if source == "train_inner":
                marks.append([done, now.timestamp()])
            elif source == "train":
                epoch = {"seconds": (end - start).total_seconds(), "updates": done - updates}
                if "nsentences" in stats:  # on XLA, stock has figures at log steps only
                    epoch["clips"] = round(float(stats["nsentences"]) * epoch["updates"])
                    epoch["loss"] = float(stats["loss"])
                epochs.append(epoch)
                updates = done
    return {"epochs": epochs, "marks": marks, "last": last}


def train(
    bench: Bench,
    trainer: str,
    model: Path,
    data: Path,
    settings: dict[str, Any],
    log: Path,
    xla: bool = False,
    limit: float = processes.LIMIT,
    watch: str | None = None,
    environment: dict[str, str] | None = None,
) -> Run:
    """Nothing is saved, and nothing validated unless `settings` asks for it.

    `watch` is a mode of `workers.training`, whose result is added to the run.
    """
    xla = xla or bench.device == "tpu"
    everything = {
        "common.cpu": bench.device == "cpu" and not xla,
        "common.tpu": xla,
        "common.bf16": bench.bf16,
        "dataset.max_tokens": bench.max_tokens,
        # Stock forks its loaders anew each epoch, which these short epochs would overweight.
        "dataset.num_workers": 0 if bench.device == "cpu" else 2,
        **({"model.compile": False} if trainer == OURS else {}),  # a timed run has no trial in it
        **settings,
    }
    command = [str(Path(sys.executable).with_name("fairseq-hydra-train"))]
    if watch:
        command = [sys.executable, "-m", "benchmarks.workers.training", watch]
    command += training_arguments(trainer, model, data, bench.scratch, everything)
    options = bench.process_options(xla)
    options["environment"] |= environment or {}
    run = processes.execute(command, log, limit=limit, **options)
    if watch:
        processes.add_result(run, log)
    return {**run, **read_log(log.read_text(encoding="utf-8", errors="replace"))}
