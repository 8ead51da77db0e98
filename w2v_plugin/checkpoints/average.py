"""The mean of several checkpoints' weights, as a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.checkpoints.native import HEADER, PREFIX, from_native, read_state, write_state
from w2v_plugin.checkpoints.record import corpora_of
from w2v_plugin.errors import InputError

_KEPT = (HEADER, "cfg", "task_state", "optimizer_history")  # `fairseq-validate` needs them all


def average(paths: Sequence[Path], out: Path) -> None:
    """Writes the mean to `out`, with the first file's settings. It holds one file at a time."""
    state = read_state(paths[0])
    first = from_native(state, paths[0])
    sums = {name: weight.double() for name, weight in first.weights.items()}
    first.weights.clear()
    corpora = corpora_of(state)
    for path in paths[1:]:
        other = read_state(path)
        model = from_native(other, path)
        if cause := _difference(first, model, _origin(state), _origin(other)):
            raise InputError(
                f"{path} and {paths[0]} {cause}, so their mean would be no model. Give "
                "checkpoints of one run."
            )
        for name, total in sums.items():
            total += model.weights[name]
        corpora = [x for x in corpora_of(other) if x not in corpora] + corpora
    extra = state.get("extra_state", {})
    result = {key: state[key] for key in _KEPT if key in state}
    result["model"] = {PREFIX + name: (sums.pop(name) / len(paths)).float() for name in list(sums)}
    result["extra_state"] = {
        **{key: extra[key] for key in ("origin", "train_iterator") if key in extra},
        "corpus": corpora[-1] if corpora else None,
        "earlier_corpora": corpora[:-1],
        "averaged": [path.name for path in paths],
    }
    write_state(result, out)


def _origin(state: dict[str, Any]) -> str | None:
    return (state.get("extra_state", {}).get("origin") or {}).get("content")


def _difference(one: Checkpoint, other: Checkpoint, *origins: str | None) -> str | None:
    """Returns why two models have no mean, or None."""
    if one.architecture != other.architecture:
        return "are different networks"
    if one.vocabulary != other.vocabulary:
        return "have different alphabets"
    if (one.normalize, one.sample_rate) != (other.normalize, other.sample_rate):
        return "prepare their audio differently"
    return "started from different models" if len(set(filter(None, origins))) > 1 else None
