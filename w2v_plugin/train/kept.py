"""Chooses among the checkpoints that a run has kept."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from w2v_plugin.checkpoints.judge import Judge, judge_of
from w2v_plugin.checkpoints.native import read_state
from w2v_plugin.checkpoints.record import is_a_runs, updates_of
from w2v_plugin.errors import InputError
from w2v_plugin.train.save_dir import SaveDir


class Kept(NamedTuple):
    path: Path
    updates: int | None
    score: float | None
    options: dict[str, Any]  # the run's `checkpoint` settings
    judge: Judge | None  # what the score was measured on

    def __str__(self) -> str:
        update = "" if self.updates is None else f", at update {self.updates}"
        metric = self.options.get("best_checkpoint_metric")
        return f"{self.path}{update}" + ("" if self.score is None else f", {metric} {self.score:g}")


def list_checkpoints(sources: Sequence[Path]) -> list[Kept]:
    """A folder stands for those that its run wrote."""
    found = []
    for source in sources:
        if not source.exists():
            raise InputError(f"{source}: no such file or folder. Give a run's checkpoint.save_dir.")
        for path in SaveDir(str(source), "").files() if source.is_dir() else [source]:
            state = read_state(path)
            extra, options = (
                state.get("extra_state", {}),
                state.get("cfg", {}).get("checkpoint", {}),
            )
            updates = updates_of(state) if is_a_runs(state) else None
            judge = None if updates is None else judge_of(state)
            found.append(Kept(path, updates, extra.get("val_loss"), options, judge))
    return found


def distinct(found: Iterable[Kept]) -> list[Kept]:
    """A run saves one update under several names, and it counts once."""
    places = {}
    for one in found:
        # Files that were gathered from several runs have names of the user's own.
        own = one.updates is not None and one.path in SaveDir(str(one.path.parent), "").files()
        places[one.path.parent.resolve(), one.updates if own else one.path.name] = one
    return list(places.values())


def choose(found: Sequence[Kept], count: int, by_score: bool) -> list[Kept]:
    """The later one wins a tie."""
    usable = (x for x in found if x.updates is not None and (x.score is not None or not by_score))
    ranked = sorted(distinct(usable), key=lambda x: -(x.updates or 0))
    if len(ranked) < count:
        way_out = f"checkpoint.keep_best_checkpoints={count}"
        if not by_score:
            way_out = (
                f"checkpoint.save_interval_updates=N checkpoint.keep_interval_updates={count}, for "
                f"{count} intervals past dataset.validate_after_updates"
            )
        raise InputError(
            f"{count} checkpoints were asked for, and there are {len(ranked)} different ones"
            f"{' with a score' * by_score}. Ask for fewer, or train with {way_out}."
        )
    if by_score:
        latest = ranked[0]
        for other in ranked:
            if latest.judge and other.judge and latest.judge.differs_from(other.judge):
                raise InputError(
                    f"{other.path} and {latest.path} were scored in different ways, so they "
                    "cannot be ranked. Name the files to average, or use --last."
                )
        sign = -1 if latest.options.get("maximize_best_checkpoint_metric") else 1
        ranked.sort(key=lambda x: sign * (x.score or 0))
    return ranked[:count]
