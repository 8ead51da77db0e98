"""Keeps a run's history, and shows it as a bar and as a picture."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from w2v_plugin.checkpoints.record import error_rates
from w2v_plugin.errors import InputError
from w2v_plugin.train.history import History, describe
from w2v_plugin.train.metrics import Update
from w2v_plugin.train.terminal import Bar, has_terminal

logger = logging.getLogger("w2v_plugin")

_SMOOTHED = 10  # points of the history in the bar's loss


class Progress:
    def __init__(self, picture: Path | None, shown: bool, splits: Sequence[str]) -> None:
        """`splits` are those to validate on. The bar has room for the first, which decides."""
        self.picture, self._shown, self._splits = picture, shown, list(splits)
        self.history = History()
        self.bar = Bar(0, 0, shown=False)

    def begin(self, done: int, left: float) -> None:
        self.bar = Bar(done, left, self._shown)
        self._show_figures()

    def trained(self, last: int, updates: Sequence[Update], rate: float) -> None:
        if finite := [update for update in updates if update.is_finite]:
            bits = sum(update.loss for update in finite) / math.log(2)
            size = sum(update.sample_size for update in finite)
            self.history.add_updates(last, bits, size, float(rate))
            self._show_figures()

    def validated(self, update: int, split: str, stats: dict[str, Any]) -> None:
        entry = self.history.add_validation(update, split, stats)
        self._show_figures()
        if self._shown and has_terminal():  # elsewhere the JSON line says it
            logger.info(f"update {update}: {describe(entry)}, blanks {entry['blanks']:.0f}%")
        if split == self._splits[-1]:  # drawing can take longer than scoring a small split
            self.draw()

    def draw(self) -> None:
        if self.picture is None:
            return
        from w2v_plugin.train.curves import draw

        try:
            draw(self.history, self.picture)
        except InputError as error:  # a checkpoint may still fit, or be wanted elsewhere
            logger.warning(error)

    def _show_figures(self) -> None:
        history = self.history
        if recent := history.points[-_SMOOTHED:]:
            loss = sum(point[1] for point in recent) / max(sum(point[2] for point in recent), 1)
            self.bar.show({"loss": f"{loss:.4g}"})
        if own := [entry for entry in history.validations if entry["split"] in self._splits[:1]]:
            name, value = error_rates(own[-1]).popitem()
            label = f"{self._splits[0]} {name}" if self._splits[1:] else name
            self.bar.show({label: f"{value:.1f}%"})
