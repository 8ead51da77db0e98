"""The language model that a run leaves beside its checkpoints, with its tuned weights.

`checkpoint_lm.arpa` is the model. `checkpoint_lm.json` names the run, so that it serves that run's
checkpoints and no other file in the folder. An export holds one model, and has a copy of both.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.checkpoints.hub import ModelFolder, hub_folder, is_hub_name, local_folder
from w2v_plugin.checkpoints.load import read_own_file
from w2v_plugin.checkpoints.onnx_folder import find_graph
from w2v_plugin.checkpoints.run_state import RunState
from w2v_plugin.errors import InputError
from w2v_plugin.outputs import read_record, write_record

FORMAT = 1
EXPORTED_FILES = ("tuned_lm.json", "tuned_lm.arpa")  # the record and the model, in an export


class KeptLm(NamedTuple):
    """The record of a run's language model."""

    run: str | None
    update: int  # of the checkpoint that it was tuned with
    helped: bool  # if not, there is no ARPA file
    weight: float
    word_score: float
    tuned_on: str  # the split
    new_word_score: float = 0.0

    def weights(self, given: Sequence[float | None]) -> list[float]:
        """Returns the open search's three weights: those given, and the tuned ones for the rest."""
        tuned = self.weight, self.word_score, self.new_word_score
        return [own if x is None else x for x, own in zip(given, tuned, strict=True)]

    def write(self, path: Path) -> None:
        write_record(path, FORMAT, self._asdict())

    @classmethod
    def read(cls, path: Path) -> KeptLm:
        return read_record(path, FORMAT, cls, "Delete it, and train or export again.")


def lm_files(folder: Path, suffix: str) -> tuple[Path, Path]:
    """Returns the paths of the record and of the model."""
    return folder / f"checkpoint_lm{suffix}.json", folder / f"checkpoint_lm{suffix}.arpa"


def find_kept_lm(
    model: str | os.PathLike, language: str | None = None
) -> tuple[Path, KeptLm] | None:
    """Returns the language model of an export or of a checkpoint's run, and its record.

    `language` is the choice among an MMS folder's adapters. Only the folder's own has that model.
    """
    if is_hub_name(name := os.fspath(model)):
        return _in_export(hub_folder(name, quiet=True)[0], language)
    path = Path(os.path.expanduser(model))
    if graph := find_graph(path):
        path = graph.parent
    if path.is_dir():
        return _in_export(local_folder(path), language)
    records = sorted(path.parent.glob("checkpoint_lm*.json")) if path.is_file() else []
    if not records or not (run := RunState.of(read_own_file(path)).run):
        return None
    for record in records:
        if (kept := KeptLm.read(record)).run == run and kept.helped:
            return _require(record.with_suffix(".arpa"), record), kept
    return None


def copy_kept_lm(model: str | os.PathLike, folder: Path, language: str | None = None) -> bool:
    """Puts a model's language model into an export's folder. Returns whether it has one."""
    if not (found := find_kept_lm(model, language)):
        return False
    arpa, kept = found
    record, copy = (folder / name for name in EXPORTED_FILES)
    shutil.copyfile(arpa, copy)
    kept._replace(run=None, tuned_on=Path(kept.tuned_on).name).write(record)  # with no local path
    return True


def _in_export(folder: ModelFolder, language: str | None) -> tuple[Path, KeptLm] | None:
    if language and language != folder.json("tokenizer_config.json").get("target_lang"):
        return None
    if not (record := folder(EXPORTED_FILES[0])):
        return None
    arpa = folder(EXPORTED_FILES[1]) or record.with_name(EXPORTED_FILES[1])
    return _require(arpa, record), KeptLm.read(record)


def _require(arpa: Path, record: Path) -> Path:
    if not arpa.is_file():
        raise InputError(
            f"{record} belongs with {arpa.name}, which is missing. Put that beside it, or "
            "add --no-lm."
        )
    return arpa
