"""What a checkpoint records of its training clips and text, and of scored ones among them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from w2v_plugin.checkpoints.load import read_own_file
from w2v_plugin.checkpoints.pickles import fields, first_text
from w2v_plugin.checkpoints.run_state import RunState, error_rates
from w2v_plugin.corpus.trained_clips import TrainedClips
from w2v_plugin.text.files import LineFile


def trained_clips(model: str | Path) -> TrainedClips:
    """Returns the clips that a checkpoint has learnt from. Other models know of none."""
    return TrainedClips.parse(RunState.of(read_own_file(model)).trained)


def training_labels(model: str | Path, data: Path, kinds: Sequence[str]) -> list[Path]:
    """Finds the label files that the model was trained on, each in the first of `kinds` it has.

    They are the splits that the checkpoint names, or else `train`, in the folder that it names and
    in `data`. Folders get moved and reused, so one is ruled out only if the other has exactly the
    number of clips that the run recorded.
    """
    state = read_own_file(model)
    config = fields(state.get("cfg"))
    task, dataset = fields(config.get("task")), fields(config.get("dataset"))
    names = [x.strip() for x in (first_text(dataset.get("train_subset")) or "train").split(",")]
    recorded = first_text(task.get("label_dir")) or first_text(task.get("data"))
    folders = {os.path.realpath(folder): folder for folder in (recorded, data) if folder}

    def files_in(folder: str | Path) -> list[Path]:
        choices = ([Path(folder, f"{name}.{kind}") for kind in kinds] for name in names)
        # os.path.isfile, unlike Path's, is also False in someone else's unreadable home.
        return [file for files in choices if (file := next(filter(os.path.isfile, files), None))]

    found = [files for folder in folders.values() if (files := files_in(folder))]
    if len(found) > 1 and (corpora := RunState.of(state).corpora):
        clips = corpora[-1]["clips"]
        found = [files for files in found if sum(map(_count_lines, files)) == clips] or found
    return [file for files in found for file in files]


def _count_lines(path: Path) -> int:
    return sum(chunk.count(b"\n") for chunk in LineFile(path).scan())


def describe_seen(validation: dict[str, Any], state: dict[str, Any]) -> str:
    """Says how many of a validation's sentences the models had seen, and the rates without them."""
    if "seen_sentences" not in validation:
        return "its sentences were not compared with the training text, as `w2v evaluate` does"
    seen, others = int(validation["seen_sentences"]), int(validation["unseen_sentences"])
    place = "the training text"
    if state["cfg"]["criterion"].get("wer_kenlm_model"):
        place += " or the language model"
    count = f"sentences also in {place}: {seen:,} of {seen + others:,}"
    if not seen:
        return count
    if "unseen_wer" not in validation:
        return f"{count}, so there is no rate without them"
    keys = {"WER": "unseen_wer", "PER": "unseen_wer", "CER": "unseen_cer"}
    rates = (f"{name} {validation[keys[name]]:.2f}%" for name in error_rates(validation))
    return f"{count}; without them {', '.join(rates)}"
