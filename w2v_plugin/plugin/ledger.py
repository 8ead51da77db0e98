"""Updates whose results are still on the device, and what is logged once they are read back."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from fairseq import metrics
from torch import Tensor

from w2v_plugin import devices
from w2v_plugin.data.batches import Batch, Totals
from w2v_plugin.data.report import listed
from w2v_plugin.errors import InputError
from w2v_plugin.plugin.criterion import StaticCtcCriterion
from w2v_plugin.plugin.parallel import OneDevice

logger = logging.getLogger(__name__)

MOST_BAD_UPDATES = 5  # in a row


@dataclass(frozen=True)
class _Entry:
    number: int
    result: Tensor  # loss, gradient norm, loss scale
    sample_size: int
    totals: list[Totals]
    rows: list[list[list[int]]]  # for each batch, its clips
    clip_losses: list[Tensor]


class Ledger:
    def __init__(self, parallel: OneDevice, clip_norm: float, least_scale: float | None) -> None:
        self.parallel, self.clip_norm, self.least_scale = parallel, clip_norm, least_scale
        self._entries: list[_Entry] = []
        self._bad_updates = 0
        self._clock = time.perf_counter()
        self._split: Any = None

    def add(
        self,
        number: int,
        result: Tensor,
        sample_size: int,
        batches: Sequence[Batch],
        clip_losses: list[Tensor],
    ) -> None:
        self._split = batches[0].split
        totals, rows = [batch.totals for batch in batches], [batch.rows for batch in batches]
        self._entries.append(_Entry(number, result, sample_size, totals, rows, clip_losses))

    def restart_clock(self) -> None:
        """Leave the time since the last settling, spent validating or saving, out of the speed."""
        self._clock = time.perf_counter()

    def settle(self) -> None:
        """Wait for the device, log the updates since the last call, and stop if they all fail."""
        entries, self._entries = self._entries, []
        if not entries:
            return
        results = devices.to_host([entry.result for entry in entries])
        elapsed = time.perf_counter() - self._clock
        self.restart_clock()
        with metrics.aggregate("train_inner"):
            for entry, result in zip(entries, results, strict=True):
                self._log(entry, *result.tolist())
            seconds = sum(totals.seconds for entry in entries for totals in entry.totals)
            metrics.log_scalar("audio_s_per_s", seconds / elapsed, elapsed, priority=80, round=2)
            metrics.log_scalar("ups", len(entries) / elapsed, elapsed, priority=100, round=2)
            self.count_compilations()

    def count_compilations(self) -> None:
        if self.parallel.setup.compiled:
            graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
            metrics.log_scalar("compilations", graphs, weight=0, priority=900)
        if self.parallel.setup.on_xla:
            compilations, fallbacks = devices.xla_counters()
            metrics.log_scalar("compilations", compilations, weight=0, priority=900)
            metrics.log_scalar("fallbacks", sum(fallbacks.values()), weight=0, priority=901)

    def _log(self, entry: _Entry, loss: float, norm: float, scale: float) -> None:
        if self.least_scale is not None:
            metrics.log_scalar("loss_scale", scale, weight=0, priority=700, round=4)
        if not (math.isfinite(loss) and math.isfinite(norm)):
            metrics.log_scalar_sum("skipped_updates", 1, priority=710)
            self._report_skipped(entry, loss, scale)
            return
        self._bad_updates = 0
        clips, labels, _ = map(sum, zip(*entry.totals, strict=True))
        log = {
            "loss": loss,
            "sample_size": entry.sample_size,
            "ntokens": labels,
            "nsentences": clips,
        }
        StaticCtcCriterion.reduce_metrics([log])
        metrics.log_scalar("gnorm", norm, priority=400, round=3)
        if self.clip_norm > 0:
            metrics.log_scalar("clip", 100.0 * (norm > self.clip_norm), priority=500, round=1)

    def _report_skipped(self, entry: _Entry, loss: float, scale: float) -> None:
        if (
            math.isfinite(loss)
            and self.least_scale is not None
            and scale > 1.001 * self.least_scale
        ):
            logger.info(f"update {entry.number} skipped: fp16 overflow at loss scale {scale:g}")
            return
        clips = []
        for rows, losses in zip(entry.rows, devices.to_host(entry.clip_losses), strict=True):
            for row, values in zip(rows, losses.tolist(), strict=True):
                pairs = zip(row, values, strict=False)
                clips += [
                    c for c, value in pairs if math.isfinite(loss) or not math.isfinite(value)
                ]
        clips = sorted({clip for share in self.parallel.gather(clips) for clip in share})
        what = "gradient" if math.isfinite(loss) else "loss"
        names = listed(map(self._split.where, clips), len(clips), 20)
        problem = f"update {entry.number} had a non-finite {what}, on the clips {names}"
        self._bad_updates += 1
        if self._bad_updates >= MOST_BAD_UPDATES:
            raise InputError(
                f"{MOST_BAD_UPDATES} updates in a row were not finite; {problem}. None reached the "
                "weights, and the last checkpoint is sound. Check these clips with "
                "`w2v check --decode`, lower optimization.lr, or use bf16 instead of fp16."
            )
        logger.warning(f"{problem}; it was skipped")
