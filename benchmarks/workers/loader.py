"""Reads a base recipe's updates from the loader, with no model behind it."""

from __future__ import annotations

import itertools
import os
import time
from pathlib import Path
from typing import Any

from w2v_plugin.batching.epochs import Epochs
from w2v_plugin.batching.packed_split import Batching, PackedSplit
from w2v_plugin.corpus.split import load_split
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.text.labels import read_dictionary

_BATCHES, _MAX_TOKENS = 8, 3_200_000
_THREADS = 2  # as a run has on up to three cores
_SLOWER = 1.5  # the step, than the loader


def measure(device: str, data: str, cores: int, updates: int) -> dict[str, Any]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])  # new threads inherit it
    split = load_split(data, "train", "ltr", read_dictionary(Path(data, "dict.ltr.txt")))
    batching = Batching(Wav2VecArchitecture(), False, _MAX_TOKENS, None, 1, update_steps=_BATCHES)
    epochs = Epochs(PackedSplit("train", split, batching, training=True), 1, _THREADS)
    batches = itertools.chain.from_iterable(epochs.next_epoch() for _ in itertools.count())

    def update() -> float:
        return sum(batch.seconds for batch in itertools.islice(batches, _BATCHES))

    # The clock starts with nothing loaded ahead, and the reader is never behind.
    start, cpu_start = time.perf_counter(), time.process_time()
    audio = sum(update() for _ in range(updates))
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    waits = []
    for _ in range(min(updates, 2)):
        time.sleep(_SLOWER * seconds / updates)
        start = time.perf_counter()
        update()
        waits.append(time.perf_counter() - start)
    rates = {"rate": audio / seconds / cores, "cpu_rate": audio / cpu_seconds}
    return {**rates, "wait_ms": 1000 * max(waits)}
