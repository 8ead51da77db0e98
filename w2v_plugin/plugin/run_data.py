"""Records which data a run trains and validates on, and refuses to resume it on other data.

Data is known by its content, so a folder may be moved, and its splits and clips renamed. An
unfinished run also goes on after a few clips were mended, corrected, added or deleted.
"""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from w2v_plugin.checkpoints.judge import Judge, judge_of
from w2v_plugin.checkpoints.record import corpora_of, updates_of
from w2v_plugin.corpus.report import Check, skip_checks_setting
from w2v_plugin.corpus.split import Likeness, Split, compare_identities, join
from w2v_plugin.errors import InputError

_NEW_RUN = "choose another checkpoint.save_dir (--out)"
_ABOUT = 0.05  # by which sizes may differ, where a checkpoint records nothing better


class RunData:
    """The splits of a run, beside what the checkpoint that it resumed has learnt from."""

    def __init__(
        self, cfg: Any, train: Sequence[Split], valid: Sequence[Split], skipped: Collection[Check]
    ) -> None:
        self._cfg, self._train, self._valid, self._skipped = cfg, train, valid, skipped
        self._record: dict[str, Any] = {
            "train": [split.identity for split in train],
            "valid": {split.name: {**split.identity, "content": split.content} for split in valid},
        }
        self._names = ",".join(split.name for split in train)
        self._way_past = skip_checks_setting([Check.SAME_DATA], skipped)
        self._resumed_at: int | None = None
        self._before: dict[str, Any] = {"train": [], "valid": {}}
        self._likeness = Likeness.SAME  # of the training data to the resumed checkpoint's
        self._corpora: list[dict[str, Any]] = []  # that the resumed weights were trained on

    def resume(self, state: dict[str, Any], path: str, judge: Judge) -> None:
        """Raises if `state` is of other data. Otherwise fits its epoch and scores to this data."""
        extra, restarts = state["extra_state"], self._cfg.checkpoint.reset_optimizer
        if "data" in extra:
            self._before = extra["data"]
            self._likeness = compare_identities(self._before["train"], self._record["train"])
        else:
            self._likeness = _compare_unrecorded(state, self._train, self._cfg.task.data)
        self._corpora = corpora_of(state)
        self._resumed_at = 0 if restarts else updates_of(state)
        rescored = forget_other_scores(state, self._valid)
        if "best" in extra and judge.has_other_clips(judge_of(state)):
            rescored.insert(0, judge.split)
        if not restarts:
            self._check_training(state, path)
            self._check_validation(state, rescored, path)
        then, now = ([x["digest"] for x in data["train"]] for data in (self._before, self._record))
        if self._likeness < Likeness.SAME:
            extra["train_iterator"]["corpus"] = ""
        elif then == now:
            extra["train_iterator"]["corpus"] = join(self._train).fingerprint

    def _check_training(self, state: dict[str, Any], path: str) -> None:
        if self._likeness is Likeness.SAME:
            return
        allowed = (
            self._likeness is Likeness.EDITED
            or Check.SAME_DATA in self._skipped
            or self._cfg.checkpoint.reset_dataloader
        )
        limit = self._reached_limit(state)
        if allowed and not limit:
            return
        steps = [f"raise optimization.{limit}"] if limit else []
        steps += [] if allowed else [f"add {self._way_past}"]
        then = state["cfg"]
        raise InputError(
            f"{path} is from a {'finished ' * bool(limit)}run on other training data "
            f"({then['dataset']['train_subset']} in {then['task']['data']}, as it was then): "
            f"{self._names} in {self._cfg.task.data} has other clips or labels. For a new run, "
            f"{_NEW_RUN}, and to build on these weights, also give this file as model.w2v_path "
            f"(--model). To continue that run on the new data, {' and '.join(steps)}"
        )

    def _reached_limit(self, state: dict[str, Any]) -> str | None:
        """Returns the option that leaves the saved run nothing to train, if one does."""
        limits, epoch = self._cfg.optimization, state["extra_state"]["train_iterator"]
        if 0 < limits.max_update <= updates_of(state):
            return "max_update"
        upcoming = (
            1 if self._cfg.checkpoint.reset_dataloader else epoch["epoch"] + epoch["finished"]
        )
        return "max_epoch" if 0 < limits.max_epoch < upcoming else None

    def _compare_validation(self, state: dict[str, Any], name: str) -> Likeness:
        """Compares a split with the one that had its name, or else with the likest."""
        recorded, now = self._before["valid"], self._record["valid"][name]
        if recorded:
            candidates = [recorded[name]] if name in recorded else recorded.values()
            return max(compare_identities([then], [now]) for then in candidates)
        # Older checkpoints know only the first split, by a fingerprint that any change alters.
        first, *followed = state["cfg"]["dataset"]["valid_subset"].split(",")
        if not _had_folder(state, self._cfg.task.data):
            return Likeness.OTHER
        if name in followed:
            return Likeness.SAME
        return Likeness.EDITED if name == first else Likeness.OTHER

    def _check_validation(self, state: dict[str, Any], rescored: Sequence[str], path: str) -> None:
        least = Likeness.SAME if self._reached_limit(state) else Likeness.EDITED
        others = [name for name in rescored if self._compare_validation(state, name) < least]
        if others and Check.SAME_DATA not in self._skipped:
            raise InputError(
                f"{path} is from a run that was validated on other clips or labels than those of "
                f"{others[0]} in {self._cfg.task.data}, so its scores cannot be compared. To "
                f"score a model on them, use `w2v evaluate`. For a new run, {_NEW_RUN}. To "
                f"continue that run and score anew, add {self._way_past}"
            )

    def extra_state(self, corpus: dict[str, Any], updates: int) -> dict[str, Any]:
        """Returns a checkpoint's record. `corpus` counts only once an update was made on it."""
        train, corpora = self._record["train"], self._corpora
        is_other = self._likeness is Likeness.OTHER
        if updates != self._resumed_at:
            corpora = [*(corpora if is_other else corpora[:-1]), corpus]
        elif is_other:
            train = self._before["train"]
        valid = {**self._before["valid"], **self._record["valid"]}
        return {
            "data": {"train": train, "valid": valid},
            "corpus": corpora[-1] if corpora else None,
            "earlier_corpora": corpora[:-1],
        }


def _had_folder(state: dict[str, Any], folder: str) -> bool:
    return os.path.realpath(state["cfg"]["task"]["data"]) == os.path.realpath(folder)


def _compare_unrecorded(state: dict[str, Any], splits: Sequence[Split], folder: str) -> Likeness:
    """Compares the training data with what a checkpoint without identities knows of its own."""
    epoch, cfg = state["extra_state"]["train_iterator"], state["cfg"]
    places = {name: n for n, name in enumerate(cfg["dataset"]["train_subset"].split(","))}
    data = join(sorted(splits, key=lambda split: places.get(split.name, 0)))
    if epoch["corpus"] == data.fingerprint:
        return Likeness.SAME
    if not _had_folder(state, folder) or places.keys() != {split.name for split in splits}:
        return Likeness.OTHER
    # The fingerprint has decoded lengths, which differ between releases. So the sizes decide.
    if corpus := state["extra_state"].get("corpus"):
        task = cfg["task"]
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


def forget_other_scores(state: dict[str, Any], splits: Collection[Split]) -> list[str]:
    """Drops the scores that `state` has for other data under a split's name; returns the names.

    A checkpoint that records no data scored only the clips that it could batch. Such partial scores
    are dropped too, but their splits are the same data, and are not returned.
    """
    extra = state["extra_state"]
    recorded, history = extra.get("data", {}).get("valid", {}), extra.get("history", {})
    changed = {
        x.name for x in splits if x.name in recorded and recorded[x.name]["content"] != x.content
    }
    longest = judge_of(state).tokens or math.inf
    had_limits = () if "data" in extra else splits
    partial = {x.name for x in had_limits if x.unreadable or x.samples.max() > longest}
    scores = history.get("validations", [])
    history["validations"] = [x for x in scores if x["split"] not in changed | partial]
    return sorted(changed & {entry["split"] for entry in scores})
