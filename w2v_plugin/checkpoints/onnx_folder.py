"""The folder of an ONNX export, and what must be known to run its graph.

`model.onnx` is the graph, whose metadata has the folder's format. `vocab.json` is the alphabet for
other programs. Since format 2, `w2v.json` holds a checkpoint's header: the architecture, from which
the frames follow, and the whole vocabulary. In format 1 the frames are measured on the graph, and
the vocabulary is inferred from `vocab.json`.
"""

from __future__ import annotations

import os
from bisect import bisect_left
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.checkpoints.hub import VOCABULARIES, local_folder
from w2v_plugin.checkpoints.native import make_header, parse_header
from w2v_plugin.encoders.architecture import BaseArchitecture, Wav2VecArchitecture
from w2v_plugin.encoders.w2v_bert import BertArchitecture
from w2v_plugin.errors import InputError
from w2v_plugin.outputs import read_record, write_record
from w2v_plugin.text.vocabulary import WORD_BOUNDARIES, Vocabulary

FORMAT = 2
GRAPH = "model.onnx"
DESCRIPTION = "w2v.json"
WAY_OUT = "Copy the whole folder again, or export the model again."

_PROBE_STEPS = 8  # of features, which any w2v-BERT adapter divides


class OpenGraph(Protocol):
    """A graph that a runtime has loaded."""

    path: Path
    metadata: dict[str, str]
    feature_dim: int | None  # of its input `features`, or None if it takes `audio`

    def logits(self, values: np.ndarray) -> np.ndarray:
        """Maps one clip's samples or features to (frames, symbols)."""


@dataclass(frozen=True)
class OnnxModel(Checkpoint):
    """A model whose weights are in its graph."""

    graph: Any = field(kw_only=True, repr=False)


def describe(folder: Path, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
    """Writes what `w2v` needs besides the graph. `vocabulary` is in the order of its outputs."""
    normalize = bool(checkpoint.normalize)
    header = make_header(
        checkpoint.architecture, vocabulary, normalize, checkpoint.sample_rate, checkpoint.language
    )
    write_record(folder / DESCRIPTION, FORMAT, {"model": header})


def find_graph(source: str | os.PathLike) -> Path | None:
    """Returns the path of the graph that `source` stands for, or None for other kinds of model.

    A folder that also holds a model with weights stands for that one.
    """
    path = Path(os.path.expanduser(source))
    if path.suffix == ".onnx" and path.is_file():
        return path
    if not any(os.path.lexists(path / name) for name in (GRAPH, DESCRIPTION)):
        return None
    folder = local_folder(path)
    return None if folder("config.json") or folder.published_files else path / GRAPH


def refuse_onnx(source: str | os.PathLike) -> None:
    """Raises if a command that needs a model's weights was given an ONNX export."""
    if find_graph(source):
        raise InputError(
            f"{source} is an ONNX export, which cannot be trained, averaged or converted. Give the "
            "checkpoint that it was exported from."
        )


def graph_input(graph: OpenGraph, architecture: BaseArchitecture, clip: np.ndarray) -> np.ndarray:
    """Returns what the graph takes for a clip: its samples as they are, or its features."""
    return clip if graph.feature_dim is None else architecture.features(clip)


def read_folder(graph: OpenGraph) -> OnnxModel:
    """Returns the model of a graph and of the files beside it, if they belong together."""
    try:
        version, rate, blank = (int(graph.metadata[x]) for x in ("format", "sample_rate", "blank"))
    except (KeyError, ValueError):
        raise InputError(
            f"{graph.path}: `w2v export` did not write this graph, as its metadata lacks format, "
            "sample_rate or blank. Give the model that it was made from."
        ) from None
    if version > FORMAT:
        raise InputError(
            f"{graph.path}: it has format {version}, and this w2v_plugin reads up to {FORMAT}. "
            "Upgrade w2v_plugin."
        )
    needed = graph.path.with_name(VOCABULARIES if version == 1 else DESCRIPTION)
    if not needed.is_file():
        raise InputError(f"{graph.path} belongs with {needed.name}, which is missing. {WAY_OUT}")
    tokens = _read_tokens(graph.path.with_name(VOCABULARIES))
    if version == 1:
        architecture, vocabulary = _measure(graph, rate), _infer_vocabulary(tokens or [], blank)
        model = Checkpoint(architecture, {}, vocabulary, False, rate)
    else:
        header = read_record(needed, FORMAT, lambda model: model, WAY_OUT)
        model = parse_header(header, needed, WAY_OUT)
    _check(graph, model, tokens, needed, (rate, blank))
    return OnnxModel(**vars(model), graph=graph)


def _read_tokens(path: Path) -> list[str] | None:
    """Returns the tokens of a vocab.json in the order of the outputs, or None if it is absent."""
    if not path.is_file():
        return None
    numbers = local_folder(path.parent).json(path.name)
    tokens = {n: token for token, n in numbers.items() if isinstance(n, int)}
    if tokens.keys() != set(range(len(numbers))):
        raise InputError(f"{path} does not number its tokens from 0, each once. {WAY_OUT}")
    return [tokens[n] for n in range(len(tokens))]


def _check(
    graph: OpenGraph,
    model: Checkpoint,
    tokens: list[str] | None,
    described_in: Path,
    rate_and_blank: tuple[int, int],
) -> None:
    """Runs a short clip, and raises unless its output is what the files describe."""
    sizes, vocabulary = model.architecture, model.vocabulary
    assert vocabulary is not None
    other = InputError(f"{described_in} describes another model than {graph.path.name}. {WAY_OUT}")
    if graph.feature_dim and (sizes.has_extractor or sizes.feature_dim != graph.feature_dim):
        raise other
    clip = np.zeros(sizes.receptive_field + 3 * sizes.hop, np.float32)
    frames, outputs = graph.logits(graph_input(graph, sizes, clip)).shape
    if tokens is not None and len(tokens) != outputs:
        raise InputError(
            f"{graph.path.with_name(VOCABULARIES)} has {len(tokens):,} tokens, and "
            f"{graph.path.name} has {outputs:,} outputs. {WAY_OUT}"
        )
    expected = sizes.frames(len(clip)), len(vocabulary), model.sample_rate, vocabulary.blank
    if (frames, outputs, *rate_and_blank) != expected or vocabulary.blank not in range(outputs):
        raise other


# Format 1


def _measure(graph: OpenGraph, rate: int) -> BaseArchitecture:
    """Returns an architecture with the graph's frames. Its other sizes mean nothing."""

    def frames(*shape: int) -> int:
        return len(graph.logits(np.zeros(shape, np.float32)))

    if width := graph.feature_dim:
        halvings = (_PROBE_STEPS // frames(_PROBE_STEPS, width)).bit_length() - 1
        return BertArchitecture(bands=width // 2, adapter_layers=halvings)
    first, second = (bisect_left(range(rate // 4), n, 1, key=frames) for n in (1, 2))
    if not 0 < second - first <= first:
        raise InputError(f"{graph.path}: its frames cannot be measured. Export the model again.")
    return Wav2VecArchitecture(conv_layers=((1, first, second - first),))


def _infer_vocabulary(tokens: list[str], blank: int) -> Vocabulary:
    """Returns symbols that spell as these tokens do, each of which carries its own space."""
    letters, space = Vocabulary(tuple(tokens), blank), " " if " " in tokens else "|"
    spoken = {token for n, token in enumerate(tokens) if letters.is_spoken(n)} - {"|"}
    if not any(" " in token for token in spoken):
        return letters
    if all(token.endswith(" ") for token in spoken):
        symbols = ("<SIL>" if token == space else token.strip() for token in tokens)
        return Vocabulary(tuple(symbols), blank, "silence" if space in tokens else "none")
    kind = "_EOW" if any(token.endswith(" ") for token in spoken - {" "}) else "sentencepiece"
    mark = WORD_BOUNDARIES[kind]
    return Vocabulary(
        tuple(mark if x == space else x.replace(" ", mark) for x in tokens), blank, kind
    )
