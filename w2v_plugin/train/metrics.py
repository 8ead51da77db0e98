"""Leaves the results of updates on the device until they are wanted, then reads and checks them."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from w2v_plugin.batching.batch import Batch
from w2v_plugin.corpus.split import AnySplit
from w2v_plugin.errors import InputError, listed
from w2v_plugin.train.objective import LogOutput, read_logs
from w2v_plugin.train.parallel import Parallelism
from w2v_plugin.train.step import Outcome

logger = logging.getLogger(__name__)

MOST_BAD_UPDATES = 5  # in a row


class Diverged(InputError):
    """Training has failed again and again. The state is not worth saving."""


class Update(NamedTuple):
    """An update's results on the host, over all devices."""

    loss: float  # summed
    sample_size: float
    norm: float  # of the gradient, before clipping
    scale: float  # of the loss
    seconds: float  # of audio
    logs: list[LogOutput]  # of each batch

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


class _Pending(NamedTuple):
    number: int
    outcome: Outcome
    seconds: float
    split: AnySplit
    rows: list[list[list[int]]]  # for each batch, its clips


class DeferredMetrics:
    def __init__(self, parallel: Parallelism) -> None:
        self.parallel, self.settings = parallel, parallel.settings
        self._pending: list[_Pending] = []
        self._bad_updates = 0
        self._clock = time.perf_counter()

    def add(self, number: int, outcome: Outcome, batches: Sequence[Batch]) -> None:
        seconds = sum(batch.seconds for batch in batches)
        rows = [batch.rows for batch in batches]
        self._pending.append(_Pending(number, outcome, seconds, batches[0].split, rows))

    def restart_clock(self) -> None:
        """Leaves the time since the last flush, spent validating or saving, out of the speed."""
        self._clock = time.perf_counter()

    def flush(self) -> tuple[list[Update], float]:
        """Waits for the device, and returns the updates since the last call and their seconds.

        It reports skipped updates, and too many in a row stop the run. All ranks call it.
        """
        if not (pending := self._pending):
            return [], 0.0
        to_host = self.settings.backend.to_host
        figures = to_host([entry.outcome.figures for entry in pending])
        read = iter(read_logs([x.log for entry in pending for x in entry.outcome.batches], to_host))
        own = [[next(read) for _ in entry.outcome.batches] for entry in pending]
        logs = zip(*self.parallel.gather(own), strict=True)
        self._pending, elapsed = [], time.perf_counter() - self._clock
        self.restart_clock()
        updates = []
        for entry, values, by_rank in zip(pending, figures, logs, strict=True):
            loss, size, norm, scale = values.tolist()
            everyones = [log for batches in by_rank for log in batches]
            updates.append(Update(loss, size, norm, scale, entry.seconds, everyones))
            if updates[-1].is_finite:
                self._bad_updates = 0
            else:
                self._report_skipped(entry, loss, scale)
        return updates, elapsed

    def counters(self) -> dict[str, int]:
        """Returns running totals of compilations, and of XLA's operations on the host."""
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return {"compilations": graphs} if graphs else self.settings.backend.counters()

    def _report_skipped(self, entry: _Pending, loss: float, scale: float) -> None:
        scaling = self.settings.loss_scaling
        if math.isfinite(loss) and scaling and scale > 1.001 * scaling.least:
            logger.info(f"update {entry.number} skipped: fp16 overflow at loss scale {scale:g}")
            return
        clips = []
        for rows, (_, losses) in zip(entry.rows, entry.outcome.batches, strict=True):
            if losses is None or math.isfinite(loss):
                continue
            (losses,) = self.settings.backend.to_host([losses])
            for row, values in zip(rows, losses.tolist(), strict=True):
                clips += [c for c, x in zip(row, values, strict=False) if not math.isfinite(x)]
        if not any(shares := self.parallel.gather(clips)):  # no single clip's loss is at fault
            shares = self.parallel.gather([x for rows in entry.rows for row in rows for x in row])
        clips = sorted({clip for share in shares for clip in share})
        what = "gradient" if math.isfinite(loss) else "loss"
        names = listed(map(entry.split.where, clips), len(clips), 20)
        problem = f"update {entry.number} had a non-finite {what}, on the clips {names}"
        self._bad_updates += 1
        if self._bad_updates >= MOST_BAD_UPDATES:
            raise Diverged(
                f"{MOST_BAD_UPDATES} updates in a row were not finite; {problem}. None reached the "
                "weights, and the last checkpoint is intact. Check these clips with "
                "`w2v check --decode`, lower optimization.lr, or use bf16 instead of fp16."
            )
        logger.warning(f"{problem}; it was skipped")
