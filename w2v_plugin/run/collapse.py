"""Notices a model that has stopped writing, and gives it back the last weights that wrote.

Too high a learning rate can leave a CTC model with nothing but blanks, and a finite loss, for good.
A new output layer also writes nothing at first, and recovers. So a silence counts as a collapse
only in a model that has written before.
"""

from __future__ import annotations

import logging
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from w2v_plugin.checkpoints.run_state import RunState
from w2v_plugin.train.metrics import Diverged, Update
from w2v_plugin.train.objective import WRITTEN
from w2v_plugin.train.step import Step

logger = logging.getLogger(__name__)

_SILENT_UPDATES, _RECENT_UPDATES = 25, 5
_SILENT, _WRITING = 0.03, 0.3  # symbols written for each label
# Losses, as shares of that of guessing each label among all symbols. A new output layer's noise
# starts at 2 or more, and its first silence lies near 0.9. Another language starts near 1.
_LEARNT, _NOT_NOISE = 0.7, 1.5
_MOST_COLLAPSES = 6  # in a row, which leave a 64th of the rate
_LONGEST_GAP = 1000  # updates between two copies of the weights


class _Counts(NamedTuple):
    written: float
    labels: float
    loss: float

    @classmethod
    def of(cls, updates: Sequence[_Counts]) -> _Counts:
        return cls(*map(sum, zip(*updates, strict=True)))


class CollapseWatch:
    """Keeps a copy of the trained weights on the host. All ranks make the same calls."""

    def __init__(self, step: Step, state: RunState) -> None:
        self._step, self._state = step, state
        self._recent: deque[_Counts] = deque(maxlen=_SILENT_UPDATES)
        self._good: list[Tensor] = []
        self._good_at = 0
        self._confirmed = True  # false while the copy is of starting weights that may not write
        self._collapses = 0  # since that copy

    def begin(self) -> None:
        """Copies the starting weights, if they may write already."""
        if self._state.writes:
            self._keep()
            self._confirmed = False

    def add(self, updates: Sequence[Update]) -> None:
        """Takes the updates up to the present one."""
        for update in updates:
            if not (update.is_finite and all(WRITTEN in log for log in update.logs)):
                continue
            own = [
                _Counts(x[WRITTEN], x["ntokens"], x["nll_loss" if "nll_loss" in x else "loss"])
                for x in update.logs
            ]
            self._recent.append(counts := _Counts.of(own))
            if not (self._confirmed or self._writes(counts, _NOT_NOISE)):
                self._good, self._state.writes = [], False
            self._confirmed = True
        done = self._state.num_updates
        gap = min(max(_SILENT_UPDATES, done // 10), _LONGEST_GAP)
        due, recent = not self._good or done - self._good_at >= gap, self._last(_RECENT_UPDATES)
        if due and recent and self._writes(recent, _LEARNT):
            self._keep()

    def _last(self, count: int) -> _Counts | None:
        return _Counts.of([*self._recent][-count:]) if len(self._recent) >= count else None

    def _writes(self, counts: _Counts, most_loss: float) -> bool:
        guess = math.log(len(self._step.objective.task.vocabulary)) * counts.labels
        return counts.written > _WRITING * counts.labels and counts.loss < most_loss * guess

    def _keep(self) -> None:
        parts = [weight.part for weight in self._step.optimizer.weights]
        self._good = []  # before its successor is made
        copies = self._step.backend.to_host(parts)
        self._good = [x.clone() for x in copies] if self._step.backend.is_host else copies
        self._good_at, self._collapses, self._state.writes = self._state.num_updates, 0, True

    def recover(self, at_end: bool) -> bool:
        """Restores the weights after a collapse, and returns whether there was one.

        At the run's end a shorter silence counts, as nothing could mend it later.
        """
        recent = self._last(_RECENT_UPDATES if at_end else _SILENT_UPDATES)
        if not (self._good and recent and recent.written < _SILENT * recent.labels):
            return False
        done, self._collapses = self._state.num_updates, self._collapses + 1
        if self._collapses > _MOST_COLLAPSES:
            raise Diverged(
                f"The model has collapsed to blanks {self._collapses} times since update "
                f"{self._good_at}, although its learning rate was halved each time. Check that the "
                "text matches the audio, or lower optimization.lr and model.new_weights_lr a lot."
            )
        self._step.restore(self._good)
        self._recent.clear()
        if self._step.settings.rank == 0:
            logger.warning(
                f"the model has collapsed to blanks by update {done}: going back to its weights of "
                f"update {self._good_at}, at half the learning rate"
            )
        return True
