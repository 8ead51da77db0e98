"""Saves a run: names the files of each save, prunes old ones, and turns signals into a save.

The names are fairseq's. Only a file that the run itself wrote is ever replaced or removed.
"""

from __future__ import annotations

import itertools
import logging
import math
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from w2v_plugin.checkpoints.kept_lm import lm_files
from w2v_plugin.checkpoints.native import write_state
from w2v_plugin.run.options import CheckpointOptions
from w2v_plugin.run.resume import StartingPoint
from w2v_plugin.run.save_dir import Saved, SaveDir, copy_checkpoint, read_whole
from w2v_plugin.train.parallel import Parallelism

logger = logging.getLogger(__name__)

_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
STOPPED = tuple(128 + number for number in _STOPS)  # exit statuses, as a shell reports them
_ECHO_SECONDS = 0.1  # `timeout` and `sudo` deliver one signal twice


class Saver:
    """Writes a run's checkpoints, which `gather` makes. All ranks make the same calls."""

    def __init__(
        self,
        start: StartingPoint,
        parallel: Parallelism,
        gather: Callable[[], dict[str, Any]],
        picture: Path | None,
    ) -> None:
        self.folder, self.options = start.folder, start.options
        self.saved_at = 0  # the last update that was saved
        self.has_folder = False
        self._start, self._state, self._parallel = start, start.state, parallel
        self._gather, self._picture = gather, picture
        self._writes = parallel.settings.rank == 0 and not self.options.no_save
        self._retention = Retention(self.folder, self.options)

    def take_folder(self) -> None:
        """Makes room for this run, and finds the score to beat. Call it once the run works."""
        self._parallel.gather(None)  # every rank has read what it resumes
        self._state.best = self._parallel.gather(self._make_room() if self._writes else None)[0]
        if self._start.from_last or self._start.previous:
            self.keep_last("the next rerun would resume an old one")
        self.has_folder = True

    def _make_room(self) -> float | None:
        """Moves aside what this run does not continue, and returns the score to beat."""
        start, folder, picture = self._start, self.folder, self._picture
        folder.separate_links()
        own = {x: saved for x, saved in folder.checkpoints().items() if start.continues(x, saved)}
        displaced = [path for path in folder.files() if path not in own]
        if not own:
            displaced += [
                x for x in (picture, *lm_files(folder.path, folder.suffix)) if x and x.exists()
            ]
        if previous := start.previous:  # whose last stays until this round has one
            place = folder.set_aside(displaced, True, f"round{previous.state.round}")
            logger.info(f"the checkpoints and any language model so far now lie in {place}")
        elif displaced:
            logger.warning(
                f"this run does not continue {', '.join(path.name for path in displaced)}, which "
                f"now lie in {folder.set_aside(displaced, start.from_last)}"
            )
        best = self._score_to_beat()
        self._retention.adopt({path: saved for path, saved in own.items() if path.exists()})
        return best

    def _score_to_beat(self) -> float | None:
        """Returns the score in `checkpoint_best.pt`, or moves aside one that cannot be compared."""
        folder, metric, cause = self.folder, self._state.best_metric, None
        if not folder.best.exists():
            return None
        best = read_whole(folder.best)
        if not (best and metric and best.state.best_metric) or best.state.val_loss is None:
            cause = "it cannot be read"
        elif self.options.reset_meters or self.options.reset_optimizer:
            cause = "the run was reset"
        elif not (cause := metric.differs_from(best.state.best_metric)):
            return best.state.val_loss
        logger.warning(
            f"the comparison for {folder.best.name} starts anew, as {cause}. The old one now lies "
            f"in {folder.set_aside([folder.best, *folder.ranked()])}"
        )
        return None

    def keep_last(self, cause: str) -> None:
        """Overrules `no_last_checkpoints`, with a warning that ends in `cause`."""
        if self.options.no_last_checkpoints and not self.options.no_save:
            self.options = replace(self.options, no_last_checkpoints=False)
            if self._writes:
                name = self.folder.last.name
                logger.warning(f"writing {name} despite checkpoint.no_last_checkpoints, or {cause}")

    def leaves_nothing(self) -> bool:
        """Returns whether `no_last_checkpoints` has left the folder without any checkpoint."""
        has_files = self._parallel.gather(bool(self.folder.files()))[0]
        return self.options.no_last_checkpoints and not has_files

    def wants(self, score: float | None) -> bool:
        """Returns whether this score calls for a save, whatever the intervals."""
        return self._is_best(score) or (
            score is not None and self.options.keep_best_checkpoints > 0
        )

    def _is_best(self, score: float | None) -> bool:
        metric, best = self._state.best_metric, self._state.best
        if score is None or math.isnan(score) or metric is None:
            return False
        return best is None or not metric.beats(best, score)  # the later one wins a tie

    def save(self, score: float | None, epoch: int, ends_epoch: bool, at_start: bool) -> None:
        """Saves the present update, which had this score, under every name that is due.

        The weights that a run starts with are saved only as the best, for later ones to beat.
        """
        state, folder, began = self._state, self.folder, time.time()
        state.val_loss = score
        if is_best := self._is_best(score):
            state.best = score
        if self.options.no_save:
            return
        self._parallel.gather(None)
        with self._parallel.exchanging():
            checkpoint = self._gather()
        if not self._writes:
            return
        paths = [folder.best] * is_best
        if not at_start:
            now = Saved(state.run, epoch, state.num_updates, score)
            # The last one comes last: a run that is killed before it repeats the whole save.
            last = [folder.last] * (not self.options.no_last_checkpoints)
            paths = [*self._retention.claim(now, ends_epoch), *paths, *last]
        if not paths:
            return
        write_state(checkpoint, paths[0])
        for path in paths[1:]:
            copy_checkpoint(paths[0], path)
        self._retention.prune()
        logger.info(
            f"Saved checkpoint {paths[0]} (epoch {epoch} @ {state.num_updates} updates, score "
            f"{score}) (writing took {time.time() - began:.1f} seconds)"
        )


class Retention:
    """Names the run's numbered and ranked checkpoints, and removes those beyond `keep_`."""

    def __init__(self, folder: SaveDir, options: CheckpointOptions) -> None:
        self._folder, self._options = folder, options
        self._epochs: dict[Path, Saved] = {}
        self._intervals: dict[Path, Saved] = {}
        self._ranked: dict[Path, Saved] = {}

    def adopt(self, found: Mapping[Path, Saved]) -> None:
        """Takes over the files of a resumed run. One whose name belies it is the user's copy."""
        for path, saved in found.items():
            name = path.name.removeprefix("checkpoint").removesuffix(f"{self._folder.suffix}.pt")
            if name == str(saved.epoch):
                self._epochs[path] = saved
            elif re.fullmatch(rf"_\d+_{saved.updates}", name):
                self._intervals[path] = saved
            elif saved.score is not None and name.startswith(self._ranked_name(saved.score)):
                self._ranked[path] = saved

    def claim(self, now: Saved, ends_epoch: bool) -> list[Path]:
        """Returns the files that this save is due, besides the best and the last."""
        options, paths = self._options, []
        if (
            ends_epoch
            and not options.no_epoch_checkpoints
            and not now.epoch % options.save_interval
        ):
            paths.append(self._claim(self._epochs, str(now.epoch), now))
        if options.save_interval_updates > 0 and not now.updates % options.save_interval_updates:
            paths.append(self._claim(self._intervals, f"_{now.epoch}_{now.updates}", now))
        if now.score is not None and math.isfinite(now.score) and self._ranks(now):
            # A last digit parts equal scores.
            names = (f"{self._ranked_name(now.score)}{digit}" for digit in itertools.count())
            free = next(name for name in names if not self._path(name).exists())
            paths.append(self._claim(self._ranked, free, now))
        return paths

    def prune(self) -> None:
        """Removes the files beyond each `keep_` option's number. Call it after a whole save."""
        options, spared = self._options, self._options.keep_interval_updates_pattern
        intervals = [x for x, y in self._intervals.items() if spared <= 0 or y.updates % spared]
        for series, paths, order, keep in (
            (self._epochs, self._epochs, _age, options.keep_last_epochs),
            (self._intervals, intervals, _age, options.keep_interval_updates),
            (self._ranked, self._ranked, self._rank, options.keep_best_checkpoints),
        ):
            present = sorted((order(series[path]), path) for path in paths if path.exists())
            for _, path in present[keep:] if keep > 0 else ():
                path.unlink(missing_ok=True)
                del series[path]

    def _claim(self, series: dict[Path, Saved], name: str, now: Saved) -> Path:
        """Returns the file for `now` in a series. An update that is saved again keeps its file."""
        own = next((x for x, saved in series.items() if saved.updates == now.updates), None)
        path = own or self._path(name)
        if not own and path.exists():
            folder = self._folder.set_aside([path])
            logger.warning(f"this run did not write {path.name}, which now lies in {folder}")
        series[path] = now
        return path

    def _ranks(self, now: Saved) -> bool:
        """Whether this score is among the `keep_best_checkpoints` best."""
        ahead = (x for x, saved in self._ranked.items() if self._rank(saved) < self._rank(now))
        return sum(path.exists() for path in ahead) < self._options.keep_best_checkpoints

    def _rank(self, saved: Saved) -> tuple[float, ...]:
        """Sorts the best first, and the later one of a tie."""
        sign = -1 if self._options.maximize_best_checkpoint_metric else 1
        return sign * (saved.score or 0), -saved.updates

    def _ranked_name(self, score: float) -> str:
        return f".best_{self._options.best_checkpoint_metric}_{score:.3f}"

    def _path(self, name: str) -> Path:
        return self._folder.path / f"checkpoint{name}{self._folder.suffix}.pt"


def _age(saved: Saved) -> tuple[float, ...]:
    """Sorts the newest first."""
    return (-saved.updates,)


def leave(*_: object) -> None:
    os._exit(128 + signal.SIGINT)


class Signals:
    """Catches the signals that would end a run, so that it can save first.

    `received` is the first signal's number, or 0. A second Ctrl-C calls `on_second`.
    Python runs a handler only between bytecodes, and XLA can compile for minutes. So `on_first` and
    `on_second` are called from a thread, which the interpreter wakes at once.
    """

    def __init__(
        self, on_first: Callable[[int], object], on_second: Callable[[], object] = leave
    ) -> None:
        self.received = 0
        self._before: dict[int, Any] = {}
        if threading.current_thread() is not threading.main_thread():
            return
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._other_writer = signal.set_wakeup_fd(self._writer)
        for number in _STOPS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                self._before[number] = signal.signal(number, self._note)
        arguments = reader, on_first, on_second
        threading.Thread(target=self._watch, args=arguments, daemon=True).start()

    def _note(self, number: int, _: object) -> None:
        self.received = self.received or number

    def _watch(
        self, reader: int, on_first: Callable[[int], object], on_second: Callable[[], object]
    ) -> None:
        told, interrupted = False, None
        while byte := os.read(reader, 1):
            if byte[0] == signal.SIGINT:
                interrupted = interrupted or time.monotonic()
                if time.monotonic() - interrupted > _ECHO_SECONDS:
                    on_second()
            if byte[0] in self._before and not told:
                told = True
                on_first(byte[0])
        os.close(reader)

    def close(self) -> None:
        """Gives the signals back, as the next job of a sweep runs in the same process."""
        if self._before:
            before, self._before = self._before, {}
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            signal.set_wakeup_fd(self._other_writer)
            os.close(self._writer)
