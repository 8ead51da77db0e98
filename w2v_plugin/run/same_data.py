"""Records which data a run trains and validates on, and refuses to resume it on other data.

Data is known by its content, so a folder may be moved, and its splits and clips renamed. An
unfinished run also goes on after a few clips were mended, corrected, added or deleted.
"""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from w2v_plugin.checkpoints.run_state import BestMetric, CorpusSize, DataRecord, RunState
from w2v_plugin.corpus.checks import Check, skip_checks_setting
from w2v_plugin.corpus.identity import Likeness, compare_identities
from w2v_plugin.corpus.split import Split, join
from w2v_plugin.errors import InputError
from w2v_plugin.run.options import CheckpointOptions, Schedule
from w2v_plugin.run.pace import limit_of_finished
from w2v_plugin.run.save_dir import SavedRun

_NEW_RUN = "choose another checkpoint.save_dir (--out)"
_ABOUT = 0.05  # by which sizes may differ, where a checkpoint records nothing better


class DataComparison:
    """Compares the splits of a run with those that the checkpoint it resumes has learnt from."""

    def __init__(
        self,
        folder: Path,
        train: Sequence[Split],
        valid: Sequence[Split],
        skipped: Collection[Check],
    ) -> None:
        self._folder, self._train, self._valid = folder, train, valid
        self._now: DataRecord = {
            "train": [split.identity for split in train],
            "valid": {split.name: {**split.identity, "content": split.content} for split in valid},
        }
        self._before: DataRecord = {"train": [], "valid": {}}
        self._skips, self._way_past = (
            Check.SAME_DATA in skipped,
            skip_checks_setting([Check.SAME_DATA], skipped),
        )
        self._resumed_at = 0
        self._likeness = Likeness.SAME  # of the training data to the resumed checkpoint's
        self._corpora: list[CorpusSize] = []  # that the resumed weights were trained on

    def resume(
        self, saved: SavedRun, metric: BestMetric, limits: Schedule, resets: CheckpointOptions
    ) -> None:
        """Raises if `saved` is of other data. Otherwise fits its epoch and scores to this data."""
        state = saved.state
        self._before = state.data or self._before
        self._likeness = compare_training(saved, self._train, self._folder)
        self._corpora = state.corpora
        self._resumed_at = 0 if resets.reset_optimizer else state.num_updates
        rescored = forget_other_scores(state, self._valid)
        if (
            state.best is not None
            and state.best_metric
            and metric.has_other_clips(state.best_metric)
        ):
            rescored.insert(0, metric.split)
        if not resets.reset_optimizer:
            limit = _reached_limit(state, limits, resets.reset_dataloader)
            self._check_training(saved, limit, resets.reset_dataloader)
            self._check_validation(saved, limit, rescored)
        then, now = ([x["digest"] for x in data["train"]] for data in (self._before, self._now))
        if self._likeness < Likeness.SAME:
            state.train_iterator["corpus"] = ""
        elif then == now:
            state.train_iterator["corpus"] = join(self._train).fingerprint

    def _check_training(self, saved: SavedRun, limit: str | None, resets_data: bool) -> None:
        allowed = self._likeness is Likeness.EDITED or self._skips or resets_data
        if self._likeness is Likeness.SAME or (allowed and not limit):
            return
        steps = [f"raise optimization.{limit}"] if limit else []
        steps += [] if allowed else [f"add {self._way_past}"]
        then, names = saved.config, ",".join(split.name for split in self._train)
        raise InputError(
            f"{saved.path} is from a {'finished ' * bool(limit)}run on other training data "
            f"({then['dataset']['train_subset']} in {then['task']['data']}, as it was then): "
            f"{names} in {self._folder} has other clips or labels. For a new run, "
            f"{_NEW_RUN}. To train on from this run's best weights, add "
            f"task.round={saved.state.round + 1}. To continue that run on the new data, "
            f"{' and '.join(steps)}"
        )

    def _compare_validation(self, saved: SavedRun, name: str) -> Likeness:
        """Compares a split with the one that had its name, or else with the likest."""
        recorded, now = self._before["valid"], self._now["valid"][name]
        if recorded:
            candidates = [recorded[name]] if name in recorded else recorded.values()
            return max(compare_identities([then], [now]) for then in candidates)
        # Without a record only the first split is known, by a fingerprint that any change alters.
        first, *followed = saved.config["dataset"]["valid_subset"].split(",")
        if not _had_folder(saved, self._folder):
            return Likeness.OTHER
        if name in followed:
            return Likeness.SAME
        return Likeness.EDITED if name == first else Likeness.OTHER

    def _check_validation(self, saved: SavedRun, limit: str | None, rescored: list[str]) -> None:
        least = Likeness.SAME if limit else Likeness.EDITED
        others = [name for name in rescored if self._compare_validation(saved, name) < least]
        if others and not self._skips:
            raise InputError(
                f"{saved.path} is from a run that was validated on other clips or labels than "
                f"those of {others[0]} in {self._folder}, so its scores cannot be compared. To "
                f"score a model on them, use `w2v evaluate`. For a new run, {_NEW_RUN}. To "
                f"train on from its best weights, add task.round={saved.state.round + 1}. To "
                f"continue that run and score anew, add {self._way_past}"
            )

    def record(self, corpus: CorpusSize, updates: int) -> tuple[DataRecord, list[CorpusSize]]:
        """Returns what a checkpoint stores. `corpus` counts only once an update was made on it."""
        train, corpora = self._now["train"], self._corpora
        is_other = self._likeness is Likeness.OTHER
        if updates != self._resumed_at:
            corpora = [*(corpora if is_other else corpora[:-1]), corpus]
        elif is_other:
            train = self._before["train"]
        return {"train": train, "valid": {**self._before["valid"], **self._now["valid"]}}, corpora


def _reached_limit(state: RunState, limits: Schedule, resets_data: bool) -> str | None:
    """Returns the option that leaves the saved run nothing to train, if one does."""
    by_time = "stop_time_hours (--time)" if limit_of_finished(state, limits) else None
    return reached_count(state, limits.max_update, limits.max_epoch * (not resets_data)) or by_time


def reached_count(state: RunState, max_update: int, max_epoch: int) -> str | None:
    """Returns the one of these two options that a saved run has reached, if any."""
    if 0 < max_update <= state.num_updates:
        return "max_update"
    epoch = state.train_iterator
    return "max_epoch" if 0 < max_epoch < epoch["epoch"] + epoch["finished"] else None


def _had_folder(saved: SavedRun, folder: Path) -> bool:
    return os.path.realpath(saved.config["task"]["data"]) == os.path.realpath(folder)


def compare_training(saved: SavedRun, splits: Sequence[Split], folder: Path) -> Likeness:
    """Compares the training splits of a folder with those of a checkpoint's run."""
    if record := saved.state.data:
        return compare_identities(record["train"], [split.identity for split in splits])
    return _compare_unrecorded(saved, splits, folder)


def _compare_unrecorded(saved: SavedRun, splits: Sequence[Split], folder: Path) -> Likeness:
    """Compares the training data with what a checkpoint without identities knows of its own."""
    epoch, cfg = saved.state.train_iterator, saved.config
    places = {name: n for n, name in enumerate(cfg["dataset"]["train_subset"].split(","))}
    data = join(sorted(splits, key=lambda split: places.get(split.name, 0)))
    if epoch["corpus"] == data.fingerprint:
        return Likeness.SAME
    if not _had_folder(saved, folder) or places.keys() != {split.name for split in splits}:
        return Likeness.OTHER
    # The fingerprint has decoded lengths, which differ between releases. So the sizes decide.
    if saved.state.corpora:
        corpus, task = saved.state.corpora[-1], cfg["task"]
        limits = (
            cfg["dataset"].get("max_tokens"),
            task.get("max_sample_size"),
            task.get("max_keep_size"),
        )
        shortest, longest = task.get("min_sample_size"), min(filter(None, limits), default=np.inf)
        trained = data.samples[((shortest or 0) <= data.samples) & (data.samples <= longest)]
        seconds = float(trained.sum() / data.sample_rate)
        sizes: list[tuple[float, float]] = [
            (len(trained), corpus["clips"]),
            (seconds, corpus["seconds"]),
        ]
    else:  # there is only a bit for each clip
        sizes = [(math.ceil(len(data) / 8), len(epoch["seen"]))]
    alike = all(math.isclose(now, then, rel_tol=_ABOUT) for now, then in sizes)
    return Likeness.EDITED if alike else Likeness.OTHER


def forget_other_scores(state: RunState, splits: Collection[Split]) -> list[str]:
    """Drops the scores that `state` has for other data under a split's name; returns the names.

    A checkpoint that records no data scored only the clips that it could batch. Such partial scores
    are dropped too, but their splits are the same data, and are not returned.
    """
    recorded = state.data["valid"] if state.data else {}
    changed = {
        x.name for x in splits if x.name in recorded and recorded[x.name]["content"] != x.content
    }
    longest = (state.best_metric and state.best_metric.tokens) or math.inf
    had_limits = () if state.data else splits
    partial = {x.name for x in had_limits if x.unreadable or x.samples.max() > longest}
    scores = state.history.validations
    state.history.validations = [x for x in scores if x["split"] not in changed | partial]
    return sorted(changed & {entry["split"] for entry in scores})
