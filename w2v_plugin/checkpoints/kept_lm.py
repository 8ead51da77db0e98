"""The language model that a run leaves beside its checkpoints, with its tuned weights.

`checkpoint_lm.arpa` is the model. `checkpoint_lm.json` names the run, so that it serves that run's
checkpoints and no other file in the folder.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.checkpoints.load import read_own_file
from w2v_plugin.checkpoints.run_state import RunState
from w2v_plugin.errors import InputError
from w2v_plugin.outputs import read_record, write_record

FORMAT = 1


class KeptLm(NamedTuple):
    """The record of a run's language model."""

    run: str | None
    update: int  # of the checkpoint that it was tuned with
    helped: bool  # if not, there is no ARPA file
    weight: float
    word_score: float
    tuned_on: str  # the split

    def write(self, path: Path) -> None:
        write_record(path, FORMAT, self._asdict())

    @classmethod
    def read(cls, path: Path) -> KeptLm:
        return read_record(path, FORMAT, cls, "Delete it, and run the training command again.")


def lm_files(folder: Path, suffix: str) -> tuple[Path, Path]:
    """Returns the paths of the record and of the model."""
    return folder / f"checkpoint_lm{suffix}.json", folder / f"checkpoint_lm{suffix}.arpa"


def find_kept_lm(model: str | os.PathLike) -> tuple[Path, KeptLm] | None:
    """Returns the language model that has helped this checkpoint's run, and its record."""
    path = Path(os.path.expanduser(model))
    records = sorted(path.parent.glob("checkpoint_lm*.json")) if path.is_file() else []
    if not records or not (run := RunState.of(read_own_file(path)).run):
        return None
    for record in records:
        if (kept := KeptLm.read(record)).run == run and kept.helped:
            if not (arpa := record.with_suffix(".arpa")).is_file():
                raise InputError(
                    f"{record} belongs with {arpa.name}, which is missing. Put that beside it, or "
                    "add --no-lm."
                )
            return arpa, kept
    return None
