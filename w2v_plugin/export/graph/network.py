"""The whole graph of any family, from its input to the logits."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch

from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.export.graph import conformers, filterbanks, wav2vec2
from w2v_plugin.export.graph.builder import Array, Builder
from w2v_plugin.export.graph.layers import linear

_CONFORMERS = {
    "parakeet": (filterbanks.parakeet, conformers.parakeet),
    "granite": (filterbanks.granite, conformers.granite),
    "w2v_bert": (filterbanks.w2v_bert, conformers.w2v_bert),
}


@torch.no_grad()
def from_audio(network: CtcNetwork, normalize: bool) -> ir.Model:
    """Returns the graph for (1, samples), as decoded. Audio too short for a frame gets none."""
    sizes, source = network.architecture, Builder().input("audio", (1, "samples"))
    audio = source.op("Squeeze", [0])
    lacking = (audio.size() * -1 + sizes.receptive_field).op("Max", 0)
    audio = audio.pad(0, lacking)
    if normalize:
        audio = audio - audio.mean()
        audio = audio / ((audio * audio).mean() + 1e-5).op("Sqrt")
    if sizes.has_extractor:
        x = wav2vec2.encode(network, audio)
    else:
        front_end, encode = _CONFORMERS[sizes.family]
        x = encode(network, front_end(sizes, audio))
    logits = linear(network.proj, x)
    return _model(network, source, logits.slice(0, logits.size() - lacking.op("Min", 1)))


@torch.no_grad()
def from_features(network: CtcNetwork) -> ir.Model:
    """Returns a Conformer's graph for (1, steps, feature_dim)."""
    sizes = network.architecture
    source = Builder().input("features", (1, "steps", sizes.feature_dim))
    x = _CONFORMERS[sizes.family][1](network, source.op("Squeeze", [0]))
    return _model(network, source, linear(network.proj, x))


def _model(network: Any, source: Array, logits: Array) -> ir.Model:
    shape = 1, "frames", network.proj.out_features
    return source.builder.model(source, logits.unsqueeze(0), "logits", shape)
