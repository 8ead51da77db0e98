"""The training loop. `train` is the whole run from top to bottom, and `Run` has its steps.

All ranks make the same calls in the same order.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from w2v_plugin.batching.batch import Batch
from w2v_plugin.checkpoints.native import HEADER
from w2v_plugin.errors import InputError, duration
from w2v_plugin.run.collapse import CollapseWatch
from w2v_plugin.run.data import RunData
from w2v_plugin.run.language_model import add_language_model
from w2v_plugin.run.options import Log, RunOptions, Scheduler
from w2v_plugin.run.pace import Pace, limit_of_finished
from w2v_plugin.run.plan import plan_and_check
from w2v_plugin.run.progress import Profile, Progress, summarise
from w2v_plugin.run.resume import StartingPoint, resume
from w2v_plugin.run.same_data import DataComparison
from w2v_plugin.run.saving import Saver, Signals
from w2v_plugin.train.metrics import DeferredMetrics, Diverged
from w2v_plugin.train.objective import ERROR_COUNTS
from w2v_plugin.train.step import Step

logger = logging.getLogger(__name__)


def train(run: Run) -> Path | None:
    """Trains until a limit is reached. Returns the best checkpoint, or else the last, on rank 0."""
    state, schedule = run.state, run.options.schedule
    with run.saving_on_error():
        if limit := run.limit_on_epochs() or run.limit_on_updates() or run.limit_of_plan():
            logger.info(f"this run has reached {limit}, which leaves nothing to train")
        else:
            run.start()
            if state.mid_validation:  # a signal or an error cut it short
                limit = run.count_patience(score := run.validate())
                run.save(score)
        while not limit:
            for batches in run.next_epoch():
                run.update(batches)
                limit = run.limit_on_updates() or run.pace.limit()
                now = state.num_updates, run.ended_epoch()
                due = schedule.validates_at(*now) and run.pace.has_time_to_validate()
                score = run.validate() if limit or due else None
                limit = run.count_patience(score) or limit
                saves = schedule.saves_at(*now) or run.pace.is_save_due()
                if limit or saves or run.saver.wants(score):
                    run.save(score)
                if limit:
                    logger.info(f"stopping at update {state.num_updates}, as {limit} is reached")
                    break
                run.stop_if_signalled()
            run.end_epoch(score, goes_on=not limit)
            limit = limit or run.limit_on_epochs()
        return run.finish()


class Run:
    """A run that is ready to train: its data is loaded, and what it resumes is restored."""

    def __init__(
        self, step: Step, scheduler: Scheduler, log: Log, options: RunOptions, start: StartingPoint
    ) -> None:
        self.step, self.scheduler, self.log, self.options = step, scheduler, log, options
        self.parallel, self.objective, self.state = step.parallel, step.objective, start.state
        task, settings, files = self.objective.task, step.settings, start.options
        self.data = RunData(
            step, options, start.saved and start.saved.state.step, self.state.trained
        )
        self._resumed = start.saved and start.saved.state
        self.state.best_metric = self.data.best_metric
        self.same_data = DataComparison(
            task.data_dir, self.data.train, self.data.valid, task.skipped_checks
        )
        self.metrics = DeferredMetrics(self.parallel)
        draws = settings.rank == 0 and not files.no_save
        picture = start.folder.path / f"curves{files.checkpoint_suffix}.png" if draws else None
        self.saver = Saver(start, self.parallel, self._checkpoint, picture)
        self.signals = Signals(self._announce)
        self._profile: Profile | None = None
        self._ended = False
        self._unsaved_score: float | None = None  # of the first split, from when it is logged
        self._validated_at: int | None = None  # the last update that was scored on every split

        if resume(start, step, scheduler, options, self.same_data, self.data.training):
            self._validated_at = self.state.num_updates
        self.saver.saved_at = self.state.num_updates if start.from_last else 0
        self.progress = Progress(
            self.state.history, picture, settings.rank == 0, options.data.valid_splits
        )
        self.pace = Pace(self.state, options, self.data, step)
        self._watch = CollapseWatch(step, self.state)
        self._position = self.data.training.position  # in the epoch, after the last whole update
        self.scheduler.step_update(self.state.num_updates)
        self.scheduler.step(self.data.training.epoch)
        self._pass_on_update_count()

    def start(self) -> None:
        """Plans and checks the run, scores the model as it is, and takes the folder over."""
        self.objective.set_training(True)
        with self.parallel.exchanging(), self.step.keeping_buffers():
            plan_and_check(self.step, self.data, self.options, self.state.num_updates)
        self._position = self.data.training.position
        self._pass_on_update_count()
        self._watch.begin()
        self.pace.begin()
        self.progress.begin(self.state.num_updates, self.pace.updates_left())
        self._score_start()
        if self.options.profile:
            folder = self.saver.folder.path / "profile"
            self._profile = Profile(self.step.settings, folder, self.pace.updates_left())

    def _score_start(self) -> None:
        """Makes the starting weights the best so far, so that no worse ones are called that.

        A new output layer's score is only shown, as its noise can beat a model that has learnt.
        """
        state, resumed = self.state, self._resumed
        score = None if resumed else self.validate()  # while an earlier run's files are in place
        self._take_folder()
        if resumed and state.best is None and not state.mid_validation:
            # Unless it is still waiting for its first validation, it has lost its score to beat.
            score = self.validate() if resumed.best is not None or not state.num_updates else None
        if score is not None and (resumed or state.writes):
            self.save(score, at_start=True)
        self._unsaved_score = None

    def _take_folder(self) -> None:
        if not self.saver.has_folder:
            self.saver.take_folder()
            if self.state.best is None:
                self._validated_at = None

    # Limits. Each returns the option that ends the run, if it does.

    def limit_on_updates(self) -> str | None:
        reached = 0 < self.options.schedule.max_update <= self.state.num_updates
        return "optimization.max_update" if reached else None

    def limit_on_epochs(self) -> str | None:
        """Checks the two limits that apply between epochs."""
        schedule, epochs = self.options.schedule, self.data.training
        if 0 < schedule.max_epoch < epochs.epoch + epochs.end_of_epoch():
            return "optimization.max_epoch"
        reached = self.scheduler.optimizer.get_lr() <= schedule.stop_min_lr
        return "optimization.stop_min_lr" if reached else None

    def limit_of_plan(self) -> str | None:
        """Checks whether a planned run had finished before this command."""
        if limit := limit_of_finished(self.state, self.options.schedule):
            spent = max(self.state.training_time, 3600 * self.state.pace.ended_hours)
            logger.info(f"to extend this run, give a --time of over its {duration(spent)} so far")
            logger.info(
                f"to start another from its best weights, add task.round={self.state.round + 1}"
            )
        return limit

    def count_patience(self, score: float | None) -> str | None:
        """Counts this score, if there is one, towards the patience."""
        patience = self.options.schedule.patience
        if score is None or patience <= 0:
            return None
        reached = self.state.patience.count(score, self.data.best_metric) >= patience
        return "checkpoint.patience" if reached else None

    # Training

    def next_epoch(self) -> Iterator[list[Batch]]:
        """Starts the next epoch, or the rest of this one. Yields each update's batches."""
        epochs = self.data.training
        batches, each = epochs.next_epoch(), self.data.batches_an_update(epochs.epoch)
        self._position = epochs.position
        self.scheduler.step_begin_epoch(epochs.epoch)
        self._pass_on_update_count()
        self.objective.task.begin_epoch(epochs.epoch, self.objective.model)
        self.metrics.restart_clock()
        done, left = (
            math.ceil(x / each) for x in (self._position, len(epochs.steps) - self._position)
        )
        updates = (list(itertools.islice(batches, each)) for _ in range(left))
        return self.log.follow_epoch(epochs.epoch, updates, done, left)

    def update(self, batches: list[Batch]) -> None:
        """Makes one update. Its results stay on the device until the log needs them."""
        state = self.state
        self.objective.set_training(True)
        batches = self.data.finish_loading(batches)
        with self.parallel.exchanging():
            self.step.prepare(state.num_updates)
            if self._profile:
                self._profile.before_update()
            outcome = self.step(batches)
        state.num_updates, self._position = state.num_updates + 1, self.data.training.position
        self.metrics.add(state.num_updates, outcome, batches)
        self._pass_on_update_count()
        self.pace.advance()
        if self._profile:
            self._profile.after_update()
        logs = not state.num_updates % self.options.schedule.log_interval
        # On a CPU there is nothing to wait for, so a fault is seen at once.
        last = bool(self.pace.limit()) or not self.pace.updates_left()
        if logs or last or self.step.backend.is_host or self.ended_epoch():
            self._recover(at_end=last)
        if logs:
            self.log.write_interval(state.num_updates, self.lr, self.metrics.counters())
        self.progress.move_to(state.num_updates, self.pace.updates_left())

    def _recover(self, at_end: bool) -> None:
        """Reads the updates' results, and undoes a collapse."""
        self._flush()
        if self._watch.recover(at_end):
            self.pace.lower()

    def ended_epoch(self) -> int | None:
        """Returns the epoch that the last update ended, if it did."""
        return self.data.training.epoch if self.data.training.end_of_epoch() else None

    def end_epoch(self, score: float | None, goes_on: bool) -> None:
        """Logs the epoch's means, and tells the scheduler of its last score."""
        self._flush()
        self.log.write_epoch(self.state.num_updates, self.lr, self.metrics.counters())
        if goes_on:
            self.scheduler.step(self.data.training.epoch, score)
            self._pass_on_update_count()

    @property
    def lr(self) -> float:
        return self.scheduler.optimizer.get_lr() * self.step.optimizer.rate_share

    def _pass_on_update_count(self) -> None:
        self.objective.model.set_num_updates(self.state.num_updates)
        self.scheduler.step_update(self.state.num_updates)

    def _flush(self) -> None:
        updates, seconds = self.metrics.flush()
        if updates:
            self.log.add_updates(updates, seconds)
            self.progress.trained(self.state.num_updates, updates, self.lr)
            self._watch.add(updates)

    # Validating

    def validate(self) -> float | None:
        """Scores every validation split. Returns the first one's score, or None without any."""
        if not self.data.validation:
            return None
        self.state.mid_validation = True
        self.step.release()
        self._flush()
        self.progress.say("validating")
        if self.options.validation_seed is not None:
            torch.manual_seed(self.options.validation_seed)
        self.objective.task.begin_valid_epoch(self.data.training.epoch, self.objective.model)
        first, *others = self.data.validation
        with self.pace.timing("validating"):
            score = self._unsaved_score = self.validate_on(first)
            for split in others:
                self.validate_on(split)
        self.pace.validated(first)
        self.state.mid_validation, self._validated_at = False, self.state.num_updates
        self._unsaved_score = score if self.saver.wants(score) else None
        self.metrics.restart_clock()
        return score

    def validate_on(self, split: str) -> float:
        """Scores one split, logs its figures and returns its score."""
        loader, scorer = self.data.validation[split], self.objective.criterion.scorer
        count, most = len(loader.steps), self.options.schedule.max_valid_steps
        count = count if most is None else max(0, min(count, most + 1))
        scorer.waiting.clear()  # of a validation that was cut short
        self.objective.set_training(False)
        epoch = self.data.training.epoch
        with self.log.follow_validation(split, epoch, loader.next_epoch(), count) as batches:
            for batch in batches:
                self.stop_if_signalled()
                self.data.finish_loading([batch])
                with self.parallel.exchanging():
                    logged, scores = self.step.validate(self.step.sample_of(batch))
                logged[ERROR_COUNTS] = scorer.counts(batch, scores)
                self.log.add_validation(self.parallel.gather(logged))
        stats = self.log.validation_stats()
        score = self.parallel.gather(self._score_in(stats, split))[0]  # hooks may differ by rank
        stats["num_updates"] = self.state.num_updates
        unreached = len(next(x for x in self.data.valid if x.name == split)) - stats["clips_scored"]
        self.progress.validated(split, stats, unreached, scorer.examples)
        self.progress.watch_blanks(split, stats["blanks"], self._frozen_until())
        metric, best = self.data.best_metric, self.state.best
        if split == metric.split and best is not None:
            stats[f"best_{metric.metric}"] = score if metric.beats(score, best) else best
        self.log.write_validation(split, stats)
        return score

    def _score_in(self, stats: dict[str, Any], split: str) -> float:
        if "blanks" not in stats and self.options.schedule.max_valid_steps is not None:
            raise InputError(
                f"dataset.max_valid_steps ends the validation on {split} before any clip is "
                "scored. Raise it, or leave it unset."
            )
        for name in ("blanks", metric := self.data.best_metric.metric):
            if name not in stats:
                raise InputError(
                    f"The validation on {split} logged no {name}, only {', '.join(stats)}. Choose "
                    "one as checkpoint.best_checkpoint_metric, and have a subclass's "
                    "reduce_metrics call its parent's."
                )
        return stats[metric]

    def _frozen_until(self) -> int | None:
        frozen = self.objective.model.frozen
        return self.options.schedule.freeze_finetune_updates if frozen else None

    # Saving and ending

    def save(self, score: float | None, at_start: bool = False) -> None:
        """Saves the present update under every name that is due."""
        try:
            self._flush()
            self.progress.say("saving")
            with self.pace.timing("saving"):
                ends_epoch = self.ended_epoch() is not None
                self.saver.save(score, self.data.training.epoch, ends_epoch, at_start)
        finally:  # a save that failed would fail again
            self.saver.saved_at, self._unsaved_score = self.state.num_updates, None
        self.metrics.restart_clock()

    def _checkpoint(self) -> dict[str, Any]:
        """Gathers a checkpoint, in fairseq's layout. Rank 0's is whole."""
        state, (model, criterion) = self.state, self.objective.modules
        state.train_iterator = self.data.training.state_dict()
        state.training_time = self.pace.seconds
        state.step = self.data.choices()
        state.data, state.corpora = self.same_data.record(self.data.size(), state.num_updates)
        if state.num_updates:
            state.trained = self.data.trained.stored()
        config, task_state = self.options.config, self.objective.task.state_dict()
        config["optimization"]["update_freq"] = self.data.update_freq
        history = {
            "criterion_name": config["criterion"]["_name"],
            "optimizer_name": self.step.optimizer.name,
            "lr_scheduler_state": self.scheduler.state_dict(),
            "num_updates": state.num_updates,
        }
        checkpoint = {
            HEADER: task_state[HEADER],
            "cfg": config,
            "model": self.parallel.whole_state(model),
            "criterion": self.parallel.whole_state(criterion),
            "task_state": task_state,
            "optimizer_history": [history],
            **state.stored(),
        }
        if not self.saver.options.no_save_optimizer_state:
            checkpoint["last_optimizer_state"] = self.step.state_dict()
        return checkpoint

    def finish(self) -> Path | None:
        """Validates and saves, unless that was done at the last update, and ends the run."""
        if not self.state.num_updates:
            return self._end(summary=False)
        self._take_folder()
        if self.data.validation and self._validated_at != self.state.num_updates:
            self.save(self.validate())
        elif self.saver.saved_at != self.state.num_updates:
            self.save(None)
        if self.saver.leaves_nothing():
            self.saver.keep_last("the run would leave no checkpoint")
            self.save(None)
        if (
            self.step.settings.rank == 0
            and self.options.builds_lm
            and self.saver.folder.best.exists()
        ):
            self.progress.close()
            splits, seconds = (self.data.train, self.data.valid[0]), self.pace.lm_seconds()
            add_language_model(self.saver.folder, self.step, *splits, seconds)
        return self._end()

    def _end(self, summary: bool = True) -> Path | None:
        self._ended, result = True, None
        self._flush()
        self.progress.close()
        if self._profile:
            self._profile.finish()
        if summary and self.step.settings.rank == 0:
            folder = None if self.saver.options.no_save else self.saver.folder
            result = summarise(folder, self.objective.task, self.data.valid, self.progress.picture)
        self.parallel.gather(None)  # a launcher kills the rest when one rank has ended
        self.signals.close()
        self.saver.folder.unlock()
        return result

    def _announce(self, number: int) -> None:
        if number == signal.SIGINT and self.step.settings.rank == 0:
            logger.warning("Ctrl-C: saving after this update. Press it again to leave at once.")

    def stop_if_signalled(self) -> None:
        """Saves and exits if any rank has had a signal."""
        if not (number := next(filter(None, self.parallel.gather(self.signals.received)), 0)):
            return
        if self.step.settings.rank == 0:
            at = f"at update {self.state.num_updates}"
            saves = self.saver.has_folder and not self.saver.options.no_save
            act = f"saving {at}; rerun to resume" if saves else f"stopping {at}"
            logger.warning(f"{signal.Signals(number).name}: {act}")
        if self._has_unsaved_work():
            if self._unsaved_score is None:  # a rerun would have no weights to go back to
                self._recover(at_end=True)
            self._save_to_resume()
        self._end()
        raise SystemExit(128 + number)

    def _has_unsaved_work(self) -> bool:
        if not self.saver.has_folder:
            return False
        if self.saver.saved_at != self.state.num_updates or self._unsaved_score is not None:
            return True
        return self.saver.options.no_last_checkpoints and self.state.num_updates > 0

    def _save_to_resume(self) -> None:
        self.saver.keep_last("the run could not be resumed")
        self.save(self._unsaved_score)

    @contextlib.contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Saves before an error ends the run, unless the error may have spoilt the state."""
        try:
            yield
        except Exception as error:
            if not self._ended:
                try:
                    self._rescue(error)
                except Exception as second:
                    logger.warning(f"the run could not be saved: {second}")
                self.progress.close()
            raise

    def _rescue(self, error: Exception) -> None:
        together = self.parallel.share_failure(error)
        if not self._has_unsaved_work() or self.saver.options.no_save:
            return
        # Weights that have grown too large give no finite loss, though they are finite themselves.
        sound = not isinstance(error, Diverged) and not self.step.half_applied
        if all(self.parallel.gather(sound)) and (together or not self.step.settings.sharded):
            self.data.training.rewind(self._position)
            self._save_to_resume()
            if self.step.settings.rank == 0:
                at = self.state.num_updates
                logger.warning(f"saved at update {at} before the error; rerun to resume")
            self.parallel.gather(None)
