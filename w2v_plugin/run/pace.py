"""When a run ends, and what share of its scheduler's learning rate each update gets.

Under the scheduler `planned` the rate rises, holds, and falls to zero at the first of the run's
limits: updates, epochs or time. Without a limit it holds while validation improves. Under any
scheduler, a collapse lowers the rate and warms it up again.

All ranks go by rank 0's clock, so they agree on every decision.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from w2v_plugin.checkpoints.run_state import RunState, error_rates
from w2v_plugin.errors import InputError, duration
from w2v_plugin.run.data import RunData
from w2v_plugin.run.options import RunOptions, Schedule
from w2v_plugin.run.published import TIME
from w2v_plugin.train.step import Step

logger = logging.getLogger(__name__)

ANNEALED = "the end of the annealing"
SILENT = 99.0  # per cent of blank frames

_FALLING = 0.6  # of a run with a limit
_ADDED = 0.4  # updates of annealing for each one before it, in a run without a limit
_PATIENCE, _LEAST_GAIN = 3, 0.02  # validations that must bring this share fewer errors
_LEAST_TIME_SHARE = 0.3  # that the start must leave
_SAVE_SECONDS = 900
_REWARMING = 20  # updates, under a scheduler of fairseq's

# What the end of a timed run is expected to take, until it has been measured.
_SCORING_COST = 0.7  # of a second of audio, beside training on it
_MOST_VALIDATING = 0.25  # of the time, as a few slow updates must not end the run
_SAVED_BYTES_A_SECOND = 2.5e8
_MARGIN, _EXIT_SECONDS = 0.01, 1.5  # of the time, for an estimate that is too low; and to exit
_LM_SHARE, _LEAST_LM_SECONDS, _MOST_LM_SECONDS = 0.03, 6.0, 120.0


def limit_of_finished(state: RunState, schedule: Schedule) -> str | None:
    """Returns the limit at which a planned run has ended, unless that has been raised since."""
    if schedule.warmup_steps is None:
        return None
    pace, hours = state.pace, schedule.stop_time_hours
    if 0 < hours <= max(pace.ended_hours, state.training_time / 3600):
        return TIME
    annealed = pace.ends_at is not None and state.num_updates >= pace.ends_at
    return ANNEALED if annealed and not schedule.has_limit else None


def has_stalled(validations: Sequence[dict[str, Any]]) -> bool:
    """Returns whether the last validations of a split have brought no clear gain.

    A model that writes nothing yet has no error rate to go by, so its loss decides.
    """
    earlier, recent = validations[:-_PATIENCE], validations[-_PATIENCE:]
    if not earlier:
        return False

    def lowest(entries: Sequence[dict[str, Any]]) -> float:
        by_loss = recent[-1]["blanks"] >= SILENT
        return min(x["loss"] if by_loss else error_rates(x).popitem()[1] for x in entries)

    return not lowest(recent) < (1 - _LEAST_GAIN) * lowest(earlier)


class Pace:
    """Follows a run's updates and time, and sets the optimizer's `rate_share`."""

    def __init__(self, state: RunState, options: RunOptions, data: RunData, step: Step) -> None:
        self._run, self._state, self._data, self._step = state, state.pace, data, step
        self._schedule, self._builds_lm = options.schedule, options.builds_lm
        state.pace.update_freq = list(options.data.global_batch.update_freq)
        self.is_planned = options.schedule.warmup_steps is not None
        self._began = options.began - state.training_time
        self._limit = 3600 * options.schedule.stop_time_hours or math.inf
        self._deadline = (1 - _MARGIN) * self._limit - _EXIT_SECONDS
        self._took: dict[str, float] = {}  # the seconds of the last validation, and the last save
        self._saved_at = time.time()
        # From the end of this process's first update, which may compile and so tells nothing.
        self._first = math.inf, state.num_updates + 1
        self._waited = 0.0  # in validations and saves since then
        self._time_left = self._time_share = self._seconds_an_update = math.inf

    @property
    def seconds(self) -> float:
        """The time since the command was given, with that of the runs that it resumes."""
        return time.time() - self._began

    def begin(self) -> None:
        """Starts the updates. A run that was annealed and has a new limit warms up again."""
        state = self._state
        if self._schedule.has_limit:
            state.ends_at = None
        if state.annealed and self.is_planned:
            state.warm_from = self._run.num_updates
        self.advance()
        if self._time_share < _LEAST_TIME_SHARE and not self._run.num_updates:
            raise InputError(
                f"Starting took {duration(self.seconds)} of the {duration(self._limit)} allowed, "
                "which leaves no time to train. Give a longer --time. If a model was downloaded, "
                "the same command will now start sooner."
            )

    def advance(self) -> None:
        """Reads the clock and sets the next update's rate. All ranks call it after each update."""
        if self._limit < math.inf:
            clock = self._step.parallel.gather(self._read_clock())[0]
            self._time_left, self._time_share, self._seconds_an_update = clock
        self._state.ended_hours = self._schedule.stop_time_hours * (self._time_left <= 0)
        self._set_rate()

    def _set_rate(self) -> None:
        state, done, share = self._state, self._run.num_updates, 1.0
        if self.is_planned or state.warm_from:
            length = self._schedule.warmup_steps if self.is_planned else _REWARMING
            share = min(1.0, (done - state.warm_from + 1) / (length or 1))
        if self.is_planned:
            share *= self._annealed_share()
            state.annealed = not share
        self._step.optimizer.rate_share = state.lowered * share

    def lower(self) -> None:
        """Halves the rate for the rest of the run, and warms it up again."""
        self._state.lowered, self._state.warm_from = self._state.lowered / 2, self._run.num_updates
        self._set_rate()

    def _annealed_share(self) -> float:
        done, end = self._run.num_updates, self._state.ends_at
        if end is not None:
            return min(1.0, max(0, end - done) * (1 + _ADDED) / (_ADDED * end))
        left = self._counted_left()
        by_count = 1.0 if math.isinf(left) else left / max(done + left, 1)
        return min(1.0, min(by_count, self._time_share) / _FALLING)

    # The end

    def _counted_left(self) -> float:
        data, done = self._data, self._run.num_updates
        return self._schedule.updates_left(data.training, done, data.update_freq[-1])

    def updates_left(self) -> float:
        """Estimates the updates to come. It is infinite while nothing tells."""
        if self._state.ends_at is not None:
            return max(0, self._state.ends_at - self._run.num_updates)
        timed = self.is_planned and self._seconds_an_update < math.inf
        by_time = self._time_left / self._seconds_an_update if timed else math.inf
        return min(self._counted_left(), by_time)

    def limit(self) -> str | None:
        """Returns the limit that the last update has reached, if it is the time or the plan's."""
        if self._time_left <= 0:
            return TIME
        return ANNEALED if self._state.ends_at is not None and not self.updates_left() else None

    def validated(self, split: str) -> None:
        """Starts the annealing of a run without a limit, once this split has stopped improving."""
        state, done = self._state, self._run.num_updates
        if not self.is_planned or self._schedule.has_limit or state.ends_at is not None:
            return
        own = self._run.history.validations
        if has_stalled([x for x in own if x["split"] == split and x["update"] > state.warm_from]):
            state.ends_at = math.ceil((1 + _ADDED) * done)
            logger.info(f"{split} has stopped improving: annealing until update {state.ends_at}")

    # The clock

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Measures `validating` or `saving`, which the run's end will need time for again.

        Before the first update they tell little: caches are cold, and the optimizer is empty.
        """
        start = time.time()
        yield
        if self._run.num_updates >= self._first[1]:
            self._took[activity] = time.time() - start
            self._waited += self._took[activity]
        if activity == "saving":
            self._saved_at = time.time()

    def is_save_due(self) -> bool:
        """Returns whether a planned run has gone unsaved for long. It looks at each log line."""
        if not self.is_planned or self._run.num_updates % self._schedule.log_interval:
            return False
        return self._step.parallel.gather(time.time() - self._saved_at > _SAVE_SECONDS)[0]

    def has_time_to_validate(self) -> bool:
        """Returns false so near the end of a timed run that a validation would delay that."""
        if not self.is_planned or self._limit == math.inf:
            return True
        return self._step.parallel.gather(self._time_left > 2 * self._ending_seconds())[0]

    def lm_seconds(self) -> float:
        """Returns the time that is left for the language model."""
        return min(_MOST_LM_SECONDS, self._deadline - self.seconds)

    def _read_clock(self) -> tuple[float, float, float]:
        """Returns the seconds left for updates, their share of all, and an update's seconds."""
        if not self.is_planned:
            return self._limit - self.seconds, 1.0, math.inf
        if (updates := self._run.num_updates - self._first[1]) <= 0:
            self._first, self._waited = (time.time(), self._first[1]), 0.0
            return math.inf, max(0.0, 1 - self.seconds / self._limit), math.inf
        each = self._seconds_an_update = (time.time() - self._first[0] - self._waited) / updates
        for_lm = min(max(_LEAST_LM_SECONDS, _LM_SHARE * self._limit), _MOST_LM_SECONDS)
        end = self._deadline - for_lm * self._builds_lm - self._ending_seconds() - each
        left = max(0.0, end - self.seconds)
        return left, left / max(left + self.seconds, 1e-9), each

    def _ending_seconds(self) -> float:
        """Returns the time of a validation and a save: as measured, or else as estimated."""
        validating = _SCORING_COST * self._updates_of_validation * self._seconds_an_update
        expected = {
            "validating": min(validating, _MOST_VALIDATING * self._limit),
            "saving": self._saved_bytes / _SAVED_BYTES_A_SECOND,
        }
        return sum((expected | self._took).values())

    @functools.cached_property
    def _updates_of_validation(self) -> float:
        """The audio that a validation scores, in updates."""
        data, most, scored = self._data, self._schedule.max_valid_steps, 0.0
        for loader in data.validation.values():
            share = 1 if most is None else min(1, (most + 1) / max(len(loader.steps), 1))
            scored += share * float(loader.steps.frames.sum())
        epoch = data.training.steps
        return scored * len(epoch) / data.update_freq[-1] / float(epoch.frames.sum())

    @functools.cached_property
    def _saved_bytes(self) -> int:
        """The size of the best and the last checkpoint, each with Adam's two moments."""
        trained = sum(x.whole.numel() for x in self._step.optimizer.weights)
        return 2 * 4 * (sum(x.numel() for x in self._step.network.parameters()) + 2 * trained)
