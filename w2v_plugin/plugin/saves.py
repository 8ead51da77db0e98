"""Saves a run: when fairseq's schedule says, at a new best score, and however the run ends."""

from __future__ import annotations

import contextlib
import logging
import math
import signal
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fairseq import checkpoint_utils
from fairseq_cli import train

from w2v_plugin.checkpoints.judge import Judge, judge_of
from w2v_plugin.plugin.resume import Start
from w2v_plugin.plugin.summary import summarise
from w2v_plugin.train.metrics import Diverged
from w2v_plugin.train.retention import Retention
from w2v_plugin.train.save_dir import Saved, copy_checkpoint, read_whole
from w2v_plugin.train.signals import Signals

if TYPE_CHECKING:
    from w2v_plugin.plugin.trainer import StaticTrainer

logger = logging.getLogger(__name__)


class Saves:
    """All ranks make the same calls."""

    def __init__(self, trainer: StaticTrainer, start: Start, judge: Judge) -> None:
        self.trainer, self.start, self.judge = trainer, start, judge
        self.options = trainer.cfg.checkpoint
        self.saved_at = 0  # updates, as is the next
        self.validated_at: int | None = None
        self.mid_validation = False  # until the last split is scored; a checkpoint records it
        self.score: float | None = None  # of the first split, from when it is logged until saved
        self.signals = Signals(self._announce)
        self._retention = Retention(start.folder, self.options)
        self._begun = self._ended = False
        # fairseq keeps the best score and the patience on these functions, even between the jobs
        # of a sweep.
        self._memory = vars(checkpoint_utils.save_checkpoint)
        self._memory.pop("best", None)
        vars(train.should_stop_early).clear()

    def _announce(self, number: int) -> None:
        if number == signal.SIGINT and self.trainer.settings.rank == 0:
            logger.warning("Ctrl-C: saving after this update. Press it again to leave at once.")

    def begin(self) -> None:
        """Nothing in the folder is touched until the run is known to work."""
        if self._begun:
            return
        parallel, writes = self.trainer.parallel, not self.options.no_save
        parallel.gather(None)  # every rank has read what it resumes
        best = self._take_folder() if writes and self.trainer.settings.rank == 0 else None
        self._memory.pop("best", None)
        if (best := parallel.gather(best)[0]) is not None:
            self._memory["best"] = best
        else:
            self.validated_at = None
        if self.start.from_last:
            self._keep_last("the next rerun would resume an old one")
        self._begun = True

    def _keep_last(self, cause: str) -> None:
        if self.options.no_last_checkpoints and not self.options.no_save:
            self.options.no_last_checkpoints = False
            if self.trainer.settings.rank == 0:
                name = self.start.folder.last.name
                logger.warning(f"writing {name} despite checkpoint.no_last_checkpoints, or {cause}")

    def _take_folder(self) -> float | None:
        """Moves aside what this run does not continue, and returns the score to beat."""
        start, folder, picture = self.start, self.start.folder, self.trainer.progress.picture
        folder.separate_links()
        own = {x: saved for x, saved in folder.checkpoints().items() if start.continues(x, saved)}
        displaced = [path for path in folder.files() if path not in own]
        if not own and picture and picture.exists():
            displaced.append(picture)
        if displaced:
            logger.warning(
                f"this run does not continue {', '.join(path.name for path in displaced)}, which "
                f"now lie in {folder.set_aside(displaced, start.from_last)}"
            )
        best = self._score_to_beat()
        self._retention.adopt({path: saved for path, saved in own.items() if path.exists()})
        return best

    def _score_to_beat(self) -> float | None:
        """Returns the score in `checkpoint_best.pt`, or moves aside one that cannot be compared."""
        folder = self.start.folder
        if not folder.best.exists():
            return None
        state, cause = read_whole(folder.best), None
        if state is None or state["extra_state"]["val_loss"] is None:
            cause = "it cannot be read"
        elif self.options.reset_meters or self.options.reset_optimizer:
            cause = "the run was reset"
        elif not (cause := self.judge.differs_from(judge_of(state))):
            return state["extra_state"]["val_loss"]
        logger.warning(
            f"the comparison for {folder.best.name} starts anew, as {cause}. The old one now lies "
            f"in {folder.set_aside([folder.best, *folder.ranked()])}"
        )
        return None

    @property
    def at_interval(self) -> bool:
        """Whether `checkpoint.save_interval_updates` asks for a save at this update."""
        updates, interval = self.trainer.get_num_updates(), self.options.save_interval_updates
        begun = updates >= self.trainer.cfg.dataset.validate_after_updates
        return interval > 0 and begun and not updates % interval

    def save(self, score: float | None) -> None:
        """Saves the present update under every name that is due."""
        if is_best := self._is_best(score):
            self._memory["best"] = score
        try:
            if not self.options.no_save:
                self.trainer.consolidate_optimizer()
                if self.trainer.settings.rank == 0:
                    self._write(score, is_best)
        finally:  # a save that failed would fail again
            self.saved_at, self.score = self.trainer.get_num_updates(), None

    def _is_best(self, score: float | None) -> bool:
        if score is None or math.isnan(score):
            return False
        best, sign = self._memory.get("best", score), -1 if self.judge.maximize else 1
        return not sign * score > sign * best

    def _write(self, score: float | None, is_best: bool) -> None:
        trainer, folder, began = self.trainer, self.start.folder, time.time()
        now = Saved(self.start.run, trainer.epochs.epoch, trainer.get_num_updates(), score)
        paths = self._retention.claim(now, trainer.epochs.end_of_epoch())
        # The last one comes last: a run that is killed before it repeats the whole save.
        paths += [folder.best] * is_best + [folder.last] * (not self.options.no_last_checkpoints)
        if not paths:
            return
        extra = {"train_iterator": trainer.epochs.state_dict(), "val_loss": score}
        if "best" in self._memory:
            extra["best"] = self._memory["best"]
        trainer.save_checkpoint(str(paths[0]), extra)
        for path in paths[1:]:
            copy_checkpoint(paths[0], path)
        self._retention.prune()
        trainer.deferred.restart_clock()
        logger.info(
            f"Saved checkpoint {paths[0]} (epoch {now.epoch} @ {now.updates} updates, score "
            f"{score}) (writing took {time.time() - began:.1f} seconds)"
        )

    @property
    def _unsaved(self) -> bool:
        return self.trainer.get_num_updates() != self.saved_at

    @property
    def _resumable(self) -> bool:
        """Whether a rerun would find all that was done."""
        if self._unsaved or self.score is not None:
            return False
        return not (self.options.no_last_checkpoints and self.saved_at)

    def _save_to_resume(self) -> None:
        self._keep_last("the run could not be resumed")
        self.save(self.score)

    def keep_if_best(self, score: float | None) -> None:
        """After fairseq has had its turn to validate and to save."""
        self.score = None
        if score is None or not self._unsaved:
            return
        if self._is_best(score) or self.options.keep_best_checkpoints > 0:
            self.save(score)

    def stop_if_signalled(self) -> None:
        trainer = self.trainer
        number = next(filter(None, trainer.parallel.gather(self.signals.received)), 0)
        if not number:
            return
        if trainer.settings.rank == 0:
            at = f"at update {trainer.get_num_updates()}"
            act = f"stopping {at}" if self.options.no_save else f"saving {at}; rerun to resume"
            logger.warning(f"{signal.Signals(number).name}: {act}")
        if not self._resumable:
            self._save_to_resume()
        self._end()
        raise SystemExit(128 + number)

    def _validate(self) -> float:
        """Scores every split, and returns the first one's score."""
        trainer = self.trainer
        subsets = trainer.cfg.dataset.valid_subset.split(",")
        return train.validate(trainer.cfg, trainer, trainer.task, trainer.epochs, subsets)[0]

    def redo_validation(self) -> bool:
        """Repeats one that a signal or an error cut short. Returns whether patience has run out."""
        if not self.mid_validation:
            return False
        self.trainer.begin_epoch(self.trainer.epochs.epoch)
        score = self._validate()
        stops = train.should_stop_early(self.trainer.cfg, score)
        self.save(score)
        return stops

    def finish(self) -> None:
        """Validates and saves, unless that was done at the last update."""
        trainer, dataset = self.trainer, self.trainer.cfg.dataset
        if self._ended or not trainer.get_num_updates():
            return
        with self.rescuing():
            self.begin()
            if not dataset.disable_validation and self.validated_at != trainer.get_num_updates():
                self.save(self._validate())
            elif self._unsaved:
                self.save(None)
            if (
                self.options.no_last_checkpoints
                and not trainer.parallel.gather(bool(self.start.folder.files()))[0]
            ):
                self._keep_last("the run would leave no checkpoint")
                self.save(None)
            self._end()

    def _end(self) -> None:
        self._ended, trainer = True, self.trainer
        trainer.end()
        if trainer.settings.rank == 0:
            summarise(trainer.cfg, self.start.folder, trainer.task, trainer.progress)
        trainer.parallel.gather(None)  # a launcher kills the rest when one rank has ended
        self.signals.close()
        self.start.folder.unlock()

    @contextlib.contextmanager
    def rescuing(self) -> Iterator[None]:
        """Saves before an error ends the run, unless the error may have spoilt the state."""
        try:
            yield
        except Exception as error:
            if not self._ended:
                self._ended = True
                try:
                    self._rescue(error)
                except Exception as second:
                    logger.warning(f"the run could not be saved: {second}")
                self.trainer.progress.bar.close()
            raise

    def _rescue(self, error: Exception) -> None:
        trainer = self.trainer
        together = trainer.parallel.share_failure(error)
        if not self._begun or self._resumable or self.options.no_save:
            return
        # Weights that have grown too large give no finite loss, though they are finite themselves.
        sound = not isinstance(error, Diverged) and not trainer.step.half_applied
        if all(trainer.parallel.gather(sound)) and (together or not trainer.settings.sharded):
            trainer.rewind()
            self._save_to_resume()
            if trainer.settings.rank == 0:
                logger.warning(f"saved at update {self.saved_at} before the error; rerun to resume")
            trainer.parallel.gather(None)

    def extra_state(self) -> dict[str, Any]:
        return {
            "run": self.start.run,
            "restored": self.start.restored,
            "resets": self.start.resets,
            "judge": self.judge._asdict(),
            "mid_validation": self.mid_validation,
        }
