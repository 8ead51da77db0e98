"""A short run of a small model on XLA, from the command to its exit.

Stock fairseq has not finished this run, as XLA's compiler ran out of memory, so there is no ratio.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path

from benchmarks import speech
from benchmarks.bench import Bench
from benchmarks.models import SMALL_TEXT
from benchmarks.processes import LIMIT, interleave
from benchmarks.summary import Report, Run, Runs, contender_table, ratio, spreads
from benchmarks.trainers import train
from w2v_plugin.doctor.speed import OURS, STOCK


def verdict(runs: Runs) -> str:
    wall = spreads(runs, lambda run: run["wall"])
    if OURS in wall and STOCK in wall:
        return f"{OURS} is {ratio(wall, STOCK, OURS)} times as fast."
    return "A contender did not finish, so there is no ratio."


def run(bench: Bench) -> Report:
    updates, limit = (2, 120.0) if bench.quick else (30, LIMIT)
    prompts = bench.corpora["short"]
    valid = prompts[:: 128 if bench.quick else 8]
    training = [clip for number, clip in enumerate(prompts) if number % 8]
    data = speech.write_corpus(bench.scratch / "xla", training, valid)
    settings = {
        "optimization.max_update": updates,
        "dataset.max_tokens": 320_000,
        "dataset.valid_subset": "valid",
        "dataset.disable_validation": False,
        "dataset.validate_interval": 1000,  # so once, at the end
    }

    def contender(trainer: str, log: Path) -> Run:
        result = train(bench, trainer, bench.small_model, data, settings, log, True, limit)
        if int(result["last"].get("valid", {}).get("num_updates", 0)) != updates:
            result.setdefault("error", f"it did not validate after {updates} updates")
        return result

    # Stock takes minutes, so it runs once.
    runs = interleave("xla", {OURS: partial(contender, OURS)}, bench.rounds, bench.logs)
    runs |= interleave("xla", {STOCK: partial(contender, STOCK)}, 1, bench.logs)
    wall = spreads(runs, lambda run: run["wall"])
    loop = spreads(runs, lambda run: sum(epoch["seconds"] for epoch in run["epochs"]))
    memory = spreads(runs, lambda run: run["memory"] / 1e9)
    table = contender_table(
        ["Whole command, s", "Updates and validation, s", "Peak resident memory, GB"],
        runs,
        lambda name: [f"{wall[name]:.1f}", f"{loop[name]:.1f}", f"{memory[name]:.2f}"],
    )
    note = (
        f"{SMALL_TEXT}, XLA on {bench.xla_platform}, short clips, max_tokens=320000: {updates} "
        f"updates and a validation on {len(valid)} clips, compilation included. Stock fairseq "
        "runs once, with task.tpu=false and no log step, without which it fails."
    )
    return Report(f"{note}\n\n{table}\n\n{verdict(runs)}", runs)
