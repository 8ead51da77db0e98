"""Writes a folder for onnxruntime: `model.onnx`, and `vocab.json` as transformers has it."""

from __future__ import annotations

import importlib.util
import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from w2v_plugin.checkpoints import Checkpoint, build_network
from w2v_plugin.checkpoints.onnx_folder import FORMAT, GRAPH
from w2v_plugin.encoders.families import converter_for
from w2v_plugin.errors import InputError, how_to_install
from w2v_plugin.export.alphabets import numbered_tokens
from w2v_plugin.export.to_transformers import write_json
from w2v_plugin.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    import onnx_ir

# ONNX Runtime reports to Microsoft unless it finds this as it starts. Its own function to switch
# that off comes after the first event.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_LIBRARIES = ("onnx", "onnx_ir", "onnxruntime")
_LARGEST_FILE = 2**31 - 2**26  # protobuf's limit, less room for the graph


def require_libraries() -> None:
    if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
        raise InputError(f"this export needs {', '.join(missing)}. {how_to_install('onnx')}")


def write(
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    folder: Path,
    from_audio: bool = False,
) -> None:
    """Writes the graph and its alphabet.

    w2v-BERT's graph takes filterbanks unless `from_audio` is set. All others take audio.
    """
    from w2v_plugin.export.graph import network

    if from_audio or checkpoint.architecture.family != "w2v_bert":
        model = network.from_audio(build_network(checkpoint), bool(checkpoint.normalize))
    else:
        model = network.from_features(build_network(checkpoint))
        converter = converter_for(checkpoint.architecture)
        settings = converter.feature_extractor(bool(checkpoint.normalize))
        settings.update(sampling_rate=checkpoint.sample_rate, processor_class=converter.processor)
        write_json(folder / "preprocessor_config.json", settings)
    about = {"format": FORMAT, "sample_rate": checkpoint.sample_rate, "blank": vocabulary.blank}
    model.metadata_props.update({key: str(value) for key, value in about.items()})
    _save(model, folder)
    write_json(folder / "vocab.json", numbered_tokens(vocabulary))


def quantise(folder: Path) -> None:
    """Turns the products with weight matrices into int8, the extractor's convolutions included."""
    import onnx_ir

    from w2v_plugin.export.graph import int8

    with tempfile.TemporaryDirectory(dir=folder) as name:
        for file in folder.glob(f"{GRAPH}*"):
            shutil.move(file, name)
        model = onnx_ir.load(Path(name, GRAPH))
        int8.quantise(model)
        _save(model, folder)


def run(folder: Path, checkpoint: Checkpoint, probes: list[Tensor]) -> Tensor:
    """Returns onnxruntime's logits (frames, symbols) for one probe after the other."""
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / GRAPH, providers=["CPUExecutionProvider"])
    name, inputs = session.get_inputs()[0].name, [probe.numpy() for probe in probes]
    if name == "features":
        inputs = [checkpoint.architecture.features(clip) for clip in inputs]
    return torch.cat([torch.from_numpy(session.run(None, {name: x[None]})[0][0]) for x in inputs])


def _save(model: onnx_ir.Model, folder: Path) -> None:
    """Writes the graph, with its weights in a file beside it if they are too large for one.

    It then frees the weights, which the graph's reference cycles would keep during the check.
    """
    import onnx_ir

    weights = (value.const_value for value in model.graph.initializers.values())
    if sum(x.nbytes for x in weights if x is not None) > _LARGEST_FILE:
        onnx_ir.save(model, folder / GRAPH, external_data=f"{GRAPH}.data")
    else:
        onnx_ir.save(onnx_ir.external_data.load_to_model(model), folder / GRAPH)
    for value in model.graph.initializers.values():
        value.const_value = None
