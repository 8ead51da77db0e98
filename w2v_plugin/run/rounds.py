"""Tells when `w2v train` is to start another round, rather than resume the run in its folder.

A corpus grows, and the same command is given again. A round is a new run from the best weights so
far, with a plan, a dictionary and a schedule of its own. `task.round` asks for it, and
`resume.choose_start` starts it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from w2v_plugin.checkpoints.native import HEADER, parse_header
from w2v_plugin.corpus.identity import Likeness, compare_identities
from w2v_plugin.corpus.split import Split
from w2v_plugin.corpus.trained_clips import clip_keys
from w2v_plugin.run.resume import changed_symbols
from w2v_plugin.run.same_data import compare_training, reached_count
from w2v_plugin.run.save_dir import SaveDir, SavedRun
from w2v_plugin.text.pieces import missing_letters
from w2v_plugin.text.vocabulary import Vocabulary


def reason_for_round(
    folder: SaveDir,
    last: SavedRun,
    train: Sequence[Split],
    valid: Sequence[Split],
    vocabulary: Vocabulary,
    options: Mapping[str, Any],
) -> str | None:
    """Returns why the folder's run is to be trained on from. Else it is resumed, or refused."""
    data, model = Path(options["task.data"]), str(options["model.w2v_path"])
    if last.state.round == 1 and Path(model).resolve() == folder.best.resolve():
        return "--model is the best checkpoint of this folder"
    likeness = compare_training(last, train, data)
    is_other = likeness is Likeness.OTHER
    if is_other and not (folder.is_own(model) or _holds_most_clips(last, train, data)):
        return None
    scored = last.state.data["valid"] if last.state.data else {}
    for split in (x for x in valid[:1] if x.name in scored):
        likeness = min(likeness, compare_identities([scored[split.name]], [split.identity]))
    if likeness is Likeness.OTHER or (likeness is Likeness.EDITED and _has_finished(last, options)):
        return "The data has changed"
    trained = parse_header(last.content[HEADER], last.path).vocabulary
    if trained and trained.tokenizer:
        return "The dictionary has new letters" if missing_letters(trained, vocabulary) else None
    return "The dictionary has changed" if changed_symbols(last, vocabulary) is not None else None


def _holds_most_clips(last: SavedRun, train: Sequence[Split], data: Path) -> bool:
    """Returns whether the splits have most of a sample of the sounds that the run trained on."""
    record = last.state.data
    if not (
        sounds := [x[2] for split in record["train"] for x in split["sample"]] if record else []
    ):
        return False
    keys = np.concatenate([clip_keys(split, data) for split in train])
    return bool(np.isin(sounds, keys[keys > 0]).mean() >= 0.5)


def _has_finished(last: SavedRun, options: Mapping[str, Any]) -> bool:
    saved = last.config["optimization"]
    limits = (options.get(f"optimization.{x}", saved[x]) or 0 for x in ("max_update", "max_epoch"))
    return last.state.pace.annealed or bool(reached_count(last.state, *limits))
