"""`w2v doctor --speed`: a base model's training speed, beside stock fairseq's."""

from __future__ import annotations

import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from w2v_plugin.cli.checkup import Finding, fallbacks
from w2v_plugin.encoders.wav2vec2.config import Architecture
from w2v_plugin.speed.contenders import OURS, STOCK
from w2v_plugin.speed.trial import Result, Trial, Unfinished

SIZES = Architecture()
SECONDS = {"cpu": 40.0, "gpu": 15.0, "tpu": 15.0}  # measured, for each contender
_LIMIT = 285  # seconds in all
_STOCKS_START = 50  # seconds that are kept for it, beside its measured ones


def measure(kind: str, compiled: bool) -> Iterator[Finding]:
    deadline = time.monotonic() + _LIMIT
    trainers = [OURS] if kind == "tpu" else [OURS, STOCK]
    results: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            trial = Trial(kind, SIZES, Path(folder), _LIMIT)
        except Unfinished as error:
            yield Finding("device", str(error), passed=False)
            return
        yield Finding("device", trial.describe())
        for trainer in trainers:
            topic = "stock" if trainer == STOCK else "ours"
            kept = 0 if trainer == trainers[-1] else SECONDS[kind] + _STOCKS_START
            limit = deadline - time.monotonic() - kept
            try:
                results[trainer] = result = trial.train(trainer, SECONDS[kind], limit, compiled)
            except Unfinished as error:
                yield Finding(topic, str(error), passed=False)
                continue
            for line in re.findall(r"plan: ((?:device|loss:|attention:|step:) .*)", result.log):
                yield Finding("run", line)
            yield from fallbacks(result.log)
            yield Finding(topic, trial.summary(result))
    if len(results) == 2:
        ratio = results[OURS].speed / results[STOCK].speed
        yield Finding("ratio", f"{ratio:.2f} times the speed of {STOCK}")
    elif kind == "tpu":
        yield Finding("stock", "not measured: it does not run on XLA")
