"""fairseq's epoch iterator over a packed split, whose position survives a change of shapes."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from fairseq.data.iterators import CountingIterator

from w2v_plugin.data.batches import Batch, PackedSplit, Steps

logger = logging.getLogger(__name__)


class EpochIterator:
    """Epochs count from 1. `position` counts the steps handed out, not those loaded ahead."""

    def __init__(self, data: PackedSplit, seed: int, workers: int) -> None:
        self.data, self.seed, self.workers = data, seed, workers
        self.epoch, self.position = 1, 0
        self._seen_before = np.zeros(len(data.split), bool)  # when this packing was made
        self._steps: Steps | None = None

    @property
    def steps(self) -> Steps:
        if self._steps is None:
            seed = int(np.random.SeedSequence([self.seed, self.epoch]).generate_state(1)[0])
            self._steps = self.data.steps(seed, self.data.training, self._seen_before)
        return self._steps

    def end_of_epoch(self) -> bool:
        return self.position == len(self.steps)

    @property
    def next_epoch_idx(self) -> int:
        return self.epoch + self.end_of_epoch()

    def next_epoch_itr(self, **_: Any) -> CountingIterator:
        if not self.data.training:
            self.position = 0
        elif self.end_of_epoch():
            self._start(self.epoch + 1, np.zeros_like(self._seen_before))
        return CountingIterator(self._batches(), start=self.position, total=len(self.steps))

    def _start(self, epoch: int, seen: np.ndarray) -> None:
        self.epoch, self.position, self._seen_before, self._steps = epoch, 0, seen, None

    def _batches(self) -> Iterator[Batch]:
        for batch in self._load(self.steps, range(self.position, len(self.steps))):
            self.position += 1
            yield batch

    def _load(self, steps: Steps, wanted: range) -> Iterator[Batch]:
        """In threads: decoding and resampling release the GIL, and XLA does not survive a fork."""
        if not self.workers:
            yield from (self.data.load(steps, step) for step in wanted)
            return
        pool = ThreadPoolExecutor(self.workers)
        pending: deque[Future[Batch]] = deque()
        try:
            for step in wanted:
                pending.append(pool.submit(self.data.load, steps, step))
                if len(pending) > self.workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _plan(self) -> list[Any]:
        """All that decides the packing, but for the clips."""
        batching = self.data.batching
        shapes = [list(shape) for shape in self.data.shapes]
        usable = int(self.data.packed.sum())
        return [
            shapes,
            usable,
            self.seed,
            batching.max_clips,
            batching.devices,
            batching.rank is None,
        ]

    def _seen(self) -> np.ndarray:
        return self._seen_before | self.steps.covered(self.position, len(self._seen_before))

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": 1,
            "epoch": self.epoch,
            "iterations_in_epoch": self.position,
            "corpus": self.data.split.fingerprint,
            "plan": self._plan(),
            "seen_before": torch.from_numpy(np.packbits(self._seen_before)),
            "seen": torch.from_numpy(np.packbits(self._seen())),
            "finished": self.end_of_epoch(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        nothing = np.zeros_like(self._seen_before)
        if state["finished"]:
            self._start(state["epoch"] + 1, nothing)
            return
        if state["corpus"] != self.data.split.fingerprint:
            logger.warning(f"the training data has changed, so epoch {state['epoch']} starts again")
            self._start(state["epoch"], nothing)
            return
        before, seen = (
            np.unpackbits(state[key].numpy(), count=len(nothing)).astype(bool)
            for key in ("seen_before", "seen")
        )
        if state["plan"] == self._plan():
            self._start(state["epoch"], before)
            self.position = min(state["iterations_in_epoch"], len(self.steps))
            if np.array_equal(self._seen(), seen):  # another release may pack differently
                return
        logger.info(f"the batch shapes have changed: repacking the rest of epoch {state['epoch']}")
        self._start(state["epoch"], seen)
