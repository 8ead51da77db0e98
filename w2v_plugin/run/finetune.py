"""`finetune`, which does from Python what `w2v train` does."""

from __future__ import annotations

import os
import time as clock
from collections.abc import Mapping, Sequence
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.run.command import setting
from w2v_plugin.run.recipe import Request, seconds_of, write_command


def finetune(
    data: str | os.PathLike,
    model: str | os.PathLike,
    *,
    out: str | os.PathLike | None = None,
    recipe: str | None = None,
    time: str | float | None = None,
    unlabelled: str | os.PathLike | None = None,
    device: str = "auto",
    overrides: Mapping[str, object] | Sequence[str] = (),
) -> Path | None:
    """Trains, and returns the best checkpoint: else the last, or None if the run saves none.

    The run has a process of its own, so it leaves no memory, device or patch behind, and a second
    call resumes it. An interrupt saves first. `overrides` are `{"optimization.max_update": 500}`
    or `["optimization.max_update=500"]`. `time` is seconds, or text such as `30m`. `unlabelled`
    is a folder of recordings without text, which are model-labelled and trained on too.
    """
    began, seconds = clock.time(), None if time is None else seconds_of(time)
    if isinstance(overrides, Mapping):
        overrides = [setting(key, value) for key, value in overrides.items()]
    elif isinstance(overrides, str):
        overrides = [overrides]
    if "--multirun" in overrides:
        raise InputError("finetune makes one run. For a sweep, call it with each value and `out`.")
    folder = None if out is None else Path(out)
    request = Request(Path(data), os.fspath(model), folder, recipe, seconds, device, overrides)
    if unlabelled is not None:
        from w2v_plugin.run.self_training import SelfTraining  # which loads torch

        return SelfTraining(request, Path(unlabelled)).run(began)
    print(command := write_command(request), flush=True)
    checkpoint = command.run(began).checkpoint
    return None if checkpoint is None else Path(checkpoint)
