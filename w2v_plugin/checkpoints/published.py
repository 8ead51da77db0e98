"""Recognises a published encoder by its weights.

A file fine-tuned by fairseq may describe its encoder only by the path of the pre-trained file, on
someone else's machine. Weights do not show the strides, the heads or the order of the norms, so
only an exact match with a published size is accepted.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from w2v_plugin.checkpoints.checkpoint import check_shapes
from w2v_plugin.encoders.wav2vec2.config import Architecture
from w2v_plugin.errors import InputError

_LARGE = Architecture(dim=1024, ffn_dim=4096, layers=24, heads=16)
_PRE_NORM = replace(_LARGE, extractor_norm="layer", pre_norm=True)
PUBLISHED = {
    "wav2vec 2.0 or HuBERT base": Architecture(),
    "wav2vec 2.0 large (LibriSpeech)": _LARGE,
    "large (LV-60, XLSR-53, XLS-R or MMS 300M, HuBERT)": _PRE_NORM,
    "XLS-R or MMS 1B, or HuBERT extra large": replace(_PRE_NORM, dim=1280, ffn_dim=5120, layers=48),
    "XLS-R 2B": replace(_PRE_NORM, dim=1920, ffn_dim=7680, layers=48),
}


def published_architecture(
    weights: Mapping[str, Any], path: Path, pointer: str
) -> tuple[Architecture, str]:
    conv_bias = "w2v_model.feature_extractor.conv_layers.0.0.bias" in weights
    way_out = f"put that file beside this one, named {Path(pointer).name or 'as in w2v_path'}"
    for name, published in PUBLISHED.items():
        architecture = replace(published, conv_bias=conv_bias)
        try:
            check_shapes(weights, architecture, None, path)
        except InputError:
            continue
        return architecture, (
            f"{path}: its pre-trained file {pointer} is not here. The weights have the sizes of "
            f"{name}, so that is assumed. If it was pre-trained with other settings, {way_out}."
        )
    raise InputError(
        f"{path}: its encoder is described only in the pre-trained file {pointer}, which is not "
        f"here, and its weights match no published model that is supported. To load it, {way_out}."
    )
