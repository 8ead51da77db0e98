"""Writes a folder for onnxruntime: `model.onnx`, and `vocab.json` as transformers has it.

The graph is traced from a network that takes one clip of any length: transformers', or `OneClip`.
Ours takes packed rows and their statistics from the host, and the result is checked against it.
"""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.checkpoints import Checkpoint, build_network
from w2v_plugin.encoders.conformer import ConformerArchitecture
from w2v_plugin.errors import InputError, how_to_install
from w2v_plugin.export import to_transformers
from w2v_plugin.export.alphabets import numbered_tokens
from w2v_plugin.export.one_clip import OneClip
from w2v_plugin.text.vocabulary import Vocabulary

# ONNX Runtime reports to Microsoft unless it finds this as it starts. Its own function to switch
# that off comes after the first event, and the tracer's libraries may load it before we do.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

FORMAT = 1
MODEL = "model.onnx"
_LIBRARIES = ("onnx", "onnxruntime", "onnxscript", "transformers")
_OPSET = 20  # the first with Gelu, which is otherwise five passes over its input
_LARGEST_FILE = 2**31 - 2**26  # protobuf's limit, less room for the graph


def require_libraries() -> None:
    if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
        raise InputError(f"this export needs {', '.join(missing)}. {how_to_install('onnx')}")


class _FromAudio(nn.Module):
    """Maps (1, samples), as decoded, to logits. Audio that is too short for a frame gets none."""

    def __init__(self, network: nn.Module, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.network, self.normalize = network, checkpoint.normalize
        self.shortest = checkpoint.architecture.receptive_field

    def forward(self, audio: Tensor) -> Tensor:
        if self.normalize:
            audio = audio - audio.mean()
            audio = audio * torch.rsqrt(audio.square().mean() + 1e-5)
        lacking = torch.sym_max(self.shortest - audio.shape[1], 0)
        logits = self.network(F.pad(audio, (0, lacking)))
        return logits[:, : logits.shape[1] - torch.sym_min(lacking, 1)]


class _Theirs(nn.Module):
    """transformers' network, written to `folder` and loaded from there. It returns the logits."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary, folder: Path) -> None:
        from transformers import AutoModelForCTC

        super().__init__()
        to_transformers.write(checkpoint, vocabulary, folder)
        self.network = AutoModelForCTC.from_pretrained(folder, attn_implementation="eager")
        self.takes_channels = checkpoint.architecture.family == "omnilingual"

    def forward(self, values: Tensor) -> Tensor:
        return self.network(values[:, None] if self.takes_channels else values).logits


def write(
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    folder: Path,
    probe: Tensor,
    from_audio: bool = False,
) -> None:
    """Traces the network on `probe`, and writes the graph and its alphabet.

    w2v-BERT's graph takes filterbanks unless `from_audio` is set. All others take audio.
    """
    takes_audio = _takes_audio(checkpoint)
    with tempfile.TemporaryDirectory(dir=folder) as name, _quiet():
        network: nn.Module
        if isinstance(checkpoint.architecture, ConformerArchitecture):
            network = OneClip(build_network(checkpoint))
        else:
            network = _Theirs(checkpoint, vocabulary, Path(name))
        program = torch.onnx.export(
            (_FromAudio(network, checkpoint) if takes_audio else network).eval(),
            (_input(checkpoint, probe),),
            input_names=["audio" if takes_audio else "features"],
            output_names=["logits"],
            dynamic_shapes=({1: "samples" if takes_audio else "steps"},),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        about = {"format": FORMAT, "sample_rate": checkpoint.sample_rate, "blank": vocabulary.blank}
        program.model.metadata_props.update({key: str(value) for key, value in about.items()})
        size = sum(weight.nbytes for weight in checkpoint.weights.values())
        program.save(folder / MODEL, external_data=size > _LARGEST_FILE)
        if not takes_audio:  # the settings of the filterbanks
            shutil.move(Path(name, "preprocessor_config.json"), folder)
    to_transformers.write_json(folder / "vocab.json", numbered_tokens(vocabulary))


def quantise(folder: Path) -> None:
    """Turns the products with weight matrices into int8. The convolutions stay fp32."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory(dir=folder) as name, _quiet():
        size = 0
        for file in folder.glob(f"{MODEL}*"):
            size += file.stat().st_size
            shutil.move(file, name)
        quantize_dynamic(
            Path(name, MODEL),
            folder / MODEL,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,  # without VNNI, x86 adds products in 16 bits, which 8 would overflow
            use_external_data_format=size / 3 > _LARGEST_FILE,
        )


def run(folder: Path, checkpoint: Checkpoint, probes: list[Tensor]) -> Tensor:
    """Returns onnxruntime's logits (frames, symbols) for one probe after the other."""
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / MODEL, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    outputs = (session.run(None, {name: _input(checkpoint, x).numpy()}) for x in probes)
    return torch.cat([torch.from_numpy(output[0][0]) for output in outputs])


def _takes_audio(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture.family != "w2v_bert"


def _input(checkpoint: Checkpoint, audio: Tensor) -> Tensor:
    if _takes_audio(checkpoint):
        return audio[None]
    return torch.from_numpy(checkpoint.architecture.features(audio.numpy()))[None]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides the warnings of the tracer and the quantiser, which the check afterwards settles."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
