"""Updates whose results are still on the device, and what they show once they are read back."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from w2v_plugin.batching.batch import Batch, Totals
from w2v_plugin.corpus.report import listed
from w2v_plugin.corpus.split import AnySplit
from w2v_plugin.errors import InputError
from w2v_plugin.train.parallel import OneDevice
from w2v_plugin.train.step import Outcome

logger = logging.getLogger(__name__)

MOST_BAD_UPDATES = 5  # in a row


class Diverged(InputError):
    """The state is not worth saving."""


class Update(NamedTuple):
    loss: float  # summed
    norm: float
    scale: float
    sample_size: int
    totals: Totals

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)


class _Pending(NamedTuple):
    number: int
    outcome: Outcome
    totals: Totals
    split: AnySplit
    rows: list[list[list[int]]]  # for each batch, its clips


class DeferredMetrics:
    def __init__(self, parallel: OneDevice) -> None:
        self.parallel, self.settings = parallel, parallel.settings
        self._pending: list[_Pending] = []
        self._bad_updates = 0
        self._clock = time.perf_counter()

    def add(self, number: int, outcome: Outcome, batches: Sequence[Batch]) -> None:
        totals = Totals._make(map(sum, zip(*(batch.totals for batch in batches), strict=True)))
        rows = [batch.rows for batch in batches]
        self._pending.append(_Pending(number, outcome, totals, batches[0].split, rows))

    def restart_clock(self) -> None:
        """Leave the time since the last flush, spent validating or saving, out of the speed."""
        self._clock = time.perf_counter()

    def flush(self) -> tuple[list[Update], float]:
        """Waits for the device, and gives the updates since the last call and their seconds.

        Skipped updates are reported, and too many in a row stop the run.
        """
        pending, self._pending = self._pending, []
        if not pending:
            return [], 0.0
        figures = self.settings.backend.to_host([entry.outcome.figures for entry in pending])
        elapsed = time.perf_counter() - self._clock
        self.restart_clock()
        updates = []
        for entry, values in zip(pending, figures, strict=True):
            loss, norm, scale = values.tolist()
            updates.append(Update(loss, norm, scale, entry.outcome.sample_size, entry.totals))
            if updates[-1].is_finite:
                self._bad_updates = 0
            else:
                self._report_skipped(entry, loss, scale)
        return updates, elapsed

    def counters(self) -> dict[str, int]:
        """Running totals of compilations, and of XLA's operations on the host."""
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return {"compilations": graphs} if graphs else self.settings.backend.counters()

    def _report_skipped(self, entry: _Pending, loss: float, scale: float) -> None:
        scaling = self.settings.loss_scaling
        if math.isfinite(loss) and scaling and scale > 1.001 * scaling.least:
            logger.info(f"update {entry.number} skipped: fp16 overflow at loss scale {scale:g}")
            return
        clips = []
        all_losses = self.settings.backend.to_host(entry.outcome.clip_losses)
        for rows, losses in zip(entry.rows, all_losses, strict=True):
            for row, values in zip(rows, losses.tolist(), strict=True):
                pairs = zip(row, values, strict=False)
                clips += [
                    c for c, value in pairs if math.isfinite(loss) or not math.isfinite(value)
                ]
        clips = sorted({clip for share in self.parallel.gather(clips) for clip in share})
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
