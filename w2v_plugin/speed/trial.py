"""Times contenders on the same made-up work, each in a process of its own."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from w2v_plugin.device_names import DEVICES
from w2v_plugin.encoders.wav2vec2.config import Architecture
from w2v_plugin.speed.contenders import STOCK, arguments
from w2v_plugin.speed.stopwatch import Timing


class Unfinished(Exception):
    """A process gave no result."""


class Result(NamedTuple):
    timing: Timing
    log: str

    @property
    def speed(self) -> float:
        """Seconds of audio a second."""
        return self.timing.audio_seconds / self.timing.seconds


class Trial:
    """Writes the inputs to `folder`. This process leaves the device alone: a TPU serves one."""

    def __init__(self, kind: str, sizes: Architecture, folder: Path, limit: float) -> None:
        self.kind, self.sizes, self.folder = kind, sizes, folder
        self.machine, _ = self._execute(self._worker("prepare", DEVICES[kind], folder), limit)

    def _worker(self, mode: str, *words: object) -> list[object]:
        return ["w2v_plugin.speed.worker", mode, json.dumps(self.sizes.to_dict()), *words]

    def train(self, trainer: str, seconds: float, limit: float, compiled: bool = False) -> Result:
        """For about `seconds` after a warm-up, and for at most `limit` in all."""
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
            settings |= {"task.feature_cache_gb": 0, "model.compile": compiled}
        folder = self.folder
        words = arguments(trainer, folder / "model.pt", folder / "data", folder, settings)
        return self.time(self._worker("train", seconds, *words), limit)

    def time(self, module_and_arguments: list[object], limit: float) -> Result:
        """Runs a module that prints a `Timing`."""
        figures, log = self._execute(module_and_arguments, limit)
        return Result(Timing(**figures), log)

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
        if results := re.findall(r"^result: (.*)", log, re.MULTILINE):
            return json.loads(results[-1]), log
        raise Unfinished(f"{ending or f'ended with status {process.returncode}'}\n{log[-2000:]}")

    def describe(self) -> str:
        machine = self.machine
        return (
            f"{machine['device']}, {machine['precision']}, {machine['matmul'] / 1e9:,.0f} "
            f"GFLOP/s in matrix products; max_tokens={machine['max_tokens']}"
        )

    def summary(self, result: Result) -> str:
        timing = result.timing
        devices = re.search(r"plan: device (\d+) x", result.log)
        rate = self.machine["matmul"] * (int(devices[1]) if devices else 1)
        share = timing.flops / timing.seconds / rate
        if timing.memory is None:
            estimate = re.findall(r"memory peaks .* at about (\S+ GB)", result.log)[0]
            memory = f"an estimated {estimate} (the device does not tell)"
        else:
            memory = f"{timing.memory / 1e9:.1f} GB"
        return (
            f"{result.speed:,.1f} audio-seconds a second, {share:.0%} of the matmul rate, "
            f"peak memory {memory}, over {timing.updates} updates"
        )
