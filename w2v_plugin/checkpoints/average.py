"""The mean of several checkpoints' weights, as a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.checkpoints.native import HEADER, PREFIX, from_native, read_state, write_state
from w2v_plugin.checkpoints.run_state import RunState
from w2v_plugin.corpus.trained_clips import TrainedClips
from w2v_plugin.errors import InputError

_KEPT = (HEADER, "cfg", "task_state", "optimizer_history")  # `fairseq-validate` needs them all


def average(paths: Sequence[Path], out: Path) -> None:
    """Writes the mean to `out`, with the first file's settings. It holds one file at a time."""
    state = read_state(paths[0])
    first, run = from_native(state, paths[0]), RunState.of(state)
    sums, corpora = {name: x.double() for name, x in _weights(first).items()}, run.corpora
    first.weights.clear()
    trained = TrainedClips.parse(run.trained)
    for path in paths[1:]:
        other = read_state(path)
        model, theirs = from_native(other, path), RunState.of(other)
        origins = (x.origin and x.origin["content"] for x in (run, theirs))
        if cause := _difference(first, model, *origins):
            raise InputError(
                f"{path} and {paths[0]} {cause}, so their mean would be no model. Give "
                "checkpoints of one run."
            )
        for name, weight in _weights(model).items():
            sums[name] += weight
        trained |= TrainedClips.parse(theirs.trained)
        corpora = [x for x in theirs.corpora if x not in corpora] + corpora
    result = {key: state[key] for key in _KEPT if key in state}
    result["model"] = {name: (sums.pop(name) / len(paths)).float() for name in list(sums)}
    names = [path.name for path in paths]
    mean = RunState(
        origin=run.origin,
        train_iterator=run.train_iterator,
        corpora=corpora,
        trained=trained.stored(),
        averaged=names,
    )
    write_state(result | mean.stored(), out)


def _weights(model: Checkpoint) -> dict[str, Tensor]:
    return {PREFIX + name: weight for name, weight in model.weights.items()} | model.extras


def _difference(one: Checkpoint, other: Checkpoint, *origins: str | None) -> str | None:
    """Returns why two models have no mean, or None."""
    added = [(x.subclass, {k: v.shape for k, v in x.extras.items()}) for x in (one, other)]
    if one.architecture != other.architecture or added[0] != added[1]:
        return "are different networks"
    if one.vocabulary != other.vocabulary:
        return "have different alphabets"
    if (one.normalize, one.sample_rate) != (other.normalize, other.sample_rate):
        return "prepare their audio differently"
    return "started from different models" if len(set(filter(None, origins))) > 1 else None
