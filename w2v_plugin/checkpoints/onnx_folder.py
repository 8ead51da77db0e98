"""The folder of an ONNX export, and what must be known to run its graph.

`model.onnx` is the graph, whose metadata has the folder's format. `vocab.json` is the alphabet for
other programs. Since format 2, `w2v.json` holds a checkpoint's header: the architecture, from which
the frames follow, and the whole vocabulary.
"""

from __future__ import annotations

import os
from pathlib import Path

from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.checkpoints.native import make_header
from w2v_plugin.outputs import write_record
from w2v_plugin.text.vocabulary import Vocabulary

FORMAT = 2
GRAPH = "model.onnx"
DESCRIPTION = "w2v.json"


def describe(folder: Path, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
    """Writes what `w2v` needs besides the graph. `vocabulary` is in the order of its outputs."""
    normalize = bool(checkpoint.normalize)
    header = make_header(
        checkpoint.architecture, vocabulary, normalize, checkpoint.sample_rate, checkpoint.language
    )
    write_record(folder / DESCRIPTION, FORMAT, {"model": header})


def find_graph(source: str | os.PathLike) -> Path | None:
    """Returns the graph that `source` is or holds, or None for any other kind of model."""
    path = Path(os.path.expanduser(source))
    if path.suffix == ".onnx" and path.is_file():
        return path
    is_export = any(os.path.isfile(path / name) for name in (GRAPH, DESCRIPTION))
    return path / GRAPH if is_export and not (path / "config.json").exists() else None
