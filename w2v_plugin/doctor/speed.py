"""`w2v doctor --speed`: a base model's training speed, beside stock fairseq's.

A `Trial` has each contender train on the same made-up clips, in a process of its own that runs
`timing`. The benchmarks use it too.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from w2v_plugin.doctor import REPORT_FACTS, Finding, describe_run, json_lines, reported
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.host import DEVICES

OURS, STOCK = "w2v_plugin", "stock fairseq"
SIZES = Wav2VecArchitecture()
SECONDS = {"cpu": 40.0, "gpu": 15.0, "tpu": 15.0}  # measured, for each contender
_LIMIT = 285  # seconds in all
_STOCK_START_UP = 50  # seconds that are kept for it, beside its measured ones
_WARM_CALLS = 3
_FEWEST_CALLS = 5

# What a figure means, from each value on. Well-tuned training on a GPU reaches about a third of
# the matmul rate, and so short a measurement varies by a tenth.
_BY_MATMUL_SHARE = {
    0.0: "Low: most of the device's power is unused. Is something else running?",
    0.15: "Fair: the device could do more.",
    0.3: "Good: the device is kept busy.",
}
_BY_MEMORY_SHARE = {0.0: "Memory has room to spare.", 0.9: "Memory is nearly full."}
_BY_RATIO = {
    0.0: "Poor: ours is slower. Please report this.",
    0.9: "Fine: they are level, within the noise of so short a run.",
    1.1: "Good: ours is faster.",
}

# The base_100h recipe's, but for LayerDrop, which would make a short run's time a matter of luck.
REGULARISATION = {
    "mask_prob": 0.65,
    "mask_length": 10,
    "mask_channel_prob": 0.5,
    "mask_channel_length": 64,
    "activation_dropout": 0.1,
    "attention_dropout": 0.0,
    "dropout": 0.0,
    "final_dropout": 0.0,
    "layerdrop": 0.0,
}


def measure_speed(kind: str, compiled: bool) -> Iterator[Finding]:
    """Times the plugin and then stock fairseq on a `cpu`, `gpu` or `tpu`."""
    deadline = time.monotonic() + _LIMIT
    trainers = [OURS] if kind == "tpu" else [OURS, STOCK]
    results: dict[str, TimedRun] = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            trial = Trial(kind, SIZES, Path(folder), _LIMIT)
        except Unfinished as error:
            yield Finding("device", str(error), passed=False)
            return
        yield Finding("device", trial.describe())
        for trainer in trainers:
            topic = "stock" if trainer == STOCK else "ours"
            kept = 0 if trainer == trainers[-1] else SECONDS[kind] + _STOCK_START_UP
            limit = deadline - time.monotonic() - kept
            try:
                results[trainer] = result = trial.train(trainer, SECONDS[kind], limit, compiled)
            except Unfinished as error:
                yield Finding(topic, str(error), passed=False)
                continue
            yield from describe_run(result.log)
            yield Finding(topic, trial.summary(result))
            if trainer == OURS:
                yield Finding("verdict", trial.verdict(result))
    if len(results) == 2:
        ratio = results[OURS].speed / results[STOCK].speed
        verdict = _verdict(_BY_RATIO, ratio)
        yield Finding("ratio", f"{ratio:.2f} times the speed of {STOCK}. {verdict}")
    elif kind == "tpu":
        yield Finding("stock", "not measured: it does not run on XLA")


def _verdict(scale: dict[float, str], figure: float) -> str:
    return scale[max(least for least in scale if least <= figure)]


class Unfinished(Exception):
    """A process gave no result."""


class Timing(NamedTuple):
    """What was trained on after the warm-up, and how long it took."""

    updates: int
    seconds: float
    audio_seconds: float  # without padding
    flops: int
    memory: int | None  # the peak, in bytes


class TimedRun(NamedTuple):
    """A contender's timing, and all that its process printed."""

    timing: Timing
    log: str

    @property
    def speed(self) -> float:
        """Returns the seconds of audio trained on in a second."""
        return self.timing.audio_seconds / self.timing.seconds


class Trial:
    """Times contenders on the same inputs, which it writes to `folder`.

    This process leaves the device alone, as a TPU serves only one.
    """

    def __init__(self, kind: str, sizes: Wav2VecArchitecture, folder: Path, limit: float) -> None:
        self.kind, self.sizes, self.folder = kind, sizes, folder
        self.machine, _ = self._execute(self._worker("prepare", DEVICES[kind], folder), limit)

    def _worker(self, mode: str, *words: object) -> list[object]:
        return ["w2v_plugin.doctor.timing", mode, json.dumps(self.sizes.to_dict()), *words]

    def train(self, trainer: str, seconds: float, limit: float, compiled: bool = False) -> TimedRun:
        """Times training for about `seconds` after a warm-up, and for at most `limit` in all."""
        precision = self.machine["precision"]
        if trainer == STOCK and self.kind == "gpu":
            # As in its recipes: only then does its optimizer take one flat tensor.
            precision = "fp16"
        settings = {
            "common.cpu": self.kind == "cpu",
            "common.tpu": self.kind == "tpu",
            "common.bf16": precision == "bf16",
            "common.fp16": precision == "fp16",
            "dataset.max_tokens": self.machine["max_tokens"],
            "dataset.num_workers": 0 if self.kind == "cpu" else 6,
        }
        if trainer != STOCK:  # a corpus of this size would not fit the cache
            settings |= {"task.feature_cache_gb": 0, "model.compile": compiled, **REPORT_FACTS}
        folder = self.folder
        words = training_arguments(trainer, folder / "model.pt", folder / "data", folder, settings)
        return self.time(self._worker("train", seconds, *words), limit)

    def time(self, module_and_arguments: list[object], limit: float) -> TimedRun:
        """Runs a module that prints a `Timing`."""
        figures, log = self._execute(module_and_arguments, limit)
        return TimedRun(Timing(**figures), log)

    def _execute(self, words: list[object], limit: float) -> tuple[dict[str, Any], str]:
        path, ending = self.folder / "log", None
        with path.open("w") as output:
            command = [sys.executable, "-m", *map(str, words)]
            process = subprocess.Popen(
                command, stdout=output, stderr=output, start_new_session=True
            )
            try:
                process.wait(max(limit, 0))
            except subprocess.TimeoutExpired:
                ending = f"not finished after {limit:.0f} s"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # its loader processes too
                process.wait()
        log = path.read_text(encoding="utf-8", errors="replace")
        if results := json_lines(log, "result:"):
            return results[-1], log
        raise Unfinished(f"{ending or f'ended with status {process.returncode}'}\n{log[-2000:]}")

    def describe(self) -> str:
        """Returns a line on the device, and the settings that were chosen for it."""
        machine = self.machine
        return (
            f"{machine['device']}, {machine['precision']}, {machine['matmul'] / 1e9:,.0f} "
            f"GFLOP/s in matrix products; max_tokens={machine['max_tokens']}"
        )

    def summary(self, result: TimedRun) -> str:
        """Returns a line with a run's speed, share of the matmul rate and peak memory."""
        timing, share = result.timing, self._matmul_share(result)
        if timing.memory is None:
            estimate = reported(result.log, "memory")[0]
            memory = f"an estimated {estimate / 1e9:.1f} GB (the device does not tell)"
        else:
            memory = f"{timing.memory / 1e9:.1f} GB"
        return (
            f"{result.speed:,.1f} audio-seconds a second, {share:.0%} of the matmul rate, "
            f"peak memory {memory}, over {timing.updates} updates"
        )

    def verdict(self, result: TimedRun) -> str:
        """Says in plain words whether the figures of `summary` are good."""
        text = _verdict(_BY_MATMUL_SHARE, self._matmul_share(result))
        seconds = 3600 / result.speed
        wait = f"{seconds / 60:,.0f} minutes" if seconds >= 120 else f"{seconds:.1f} s"
        text += f" An hour of audio takes {wait}."
        if result.timing.memory is None:
            return text
        return f"{text} {_verdict(_BY_MEMORY_SHARE, result.timing.memory / self.machine['memory'])}"

    def _matmul_share(self, result: TimedRun) -> float:
        rate = self.machine["matmul"] * max(reported(result.log, "devices"), default=1)
        return result.timing.flops / result.timing.seconds / rate


def training_arguments(
    trainer: str, model: Path, data: Path, scratch: Path, settings: dict[str, Any]
) -> list[str]:
    """Returns the arguments of `fairseq-hydra-train` on which ours and stock do the same work.

    Nothing is saved, and nothing is validated unless `settings` ask for it.
    """
    everything = {
        "task.data": f"'{data}'",
        "model.w2v_path": f"'{model}'",
        "hydra.run.dir": f"'{scratch / 'hydra'}'",
        "checkpoint.save_dir": f"'{scratch / 'checkpoints'}'",
        "checkpoint.no_save": True,
        # Never reached: at a log step on XLA, stock asks for a memory figure that is gone.
        "common.log_interval": 1_000_000,
        "dataset.valid_subset": "train",  # fairseq opens it even when it does not validate
        "dataset.disable_validation": True,
        "distributed_training.distributed_world_size": 1,
        "optimization.update_freq": [1],
        **{f"model.{key}": value for key, value in REGULARISATION.items()},
        **settings,
    }
    if trainer == STOCK:
        recipe = ["--config-dir", str(Path(__file__).parent), "--config-name", "stock"]
    else:
        recipe = ["--user-dir", "w2v_plugin", "--config-name", "base_100h"]
    return [*recipe, *(f"{key}={value}" for key, value in everything.items())]


def timed(call: Callable[[], object]) -> float:
    """Returns the seconds taken by a call, which must wait for its device."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def first_and_steady(call: Callable[[], object], seconds: float) -> tuple[float, float]:
    """Returns the first call's time, and the median over about `seconds` of warm calls."""
    first = timed(call)
    for _ in range(_WARM_CALLS):
        call()
    times: list[float] = []
    while len(times) < _FEWEST_CALLS or sum(times) < seconds:
        times.append(timed(call))
    return first, statistics.median(times)
