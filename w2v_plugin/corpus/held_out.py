"""Reads a split that is only scored, in which a clip without readable audio still counts."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from w2v_plugin.corpus.report import Report
from w2v_plugin.corpus.split import Split, inspect_split
from w2v_plugin.text.vocabulary import Vocabulary


def load_held_out(
    data: str | Path,
    name: str,
    labels: str,
    vocabulary: Vocabulary | None,
    sample_rate: int = 16000,
    label_dir: str | Path | None = None,
) -> Split:
    """As `load_split`, but a clip whose header cannot be read is in `unreadable`, and no error."""
    report = Report()
    *_, split = inspect_split(
        Path(data), name, labels, vocabulary, sample_rate, True, report, label_dir
    )
    if split is not None:
        for clip in np.flatnonzero(split.samples == 0).tolist():
            named = f"{split.where(clip)}: "
            if fault := next((x for x in report.errors if x.startswith(named)), None):
                report.errors.remove(fault)
                split.unreadable[clip] = fault
    report.raise_errors()
    assert split is not None
    return split
