"""What every kind of model file becomes, and the check that it is whole."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from w2v_plugin.data.vocabulary import Vocabulary
from w2v_plugin.errors import InputError
from w2v_plugin.nn.architecture import Architecture

logger = logging.getLogger(__name__)

MASK_EMBEDDING = "w2v_model.mask_emb"
OUTPUT_LAYER = ("proj.weight", "proj.bias")
FAMILIES = "wav2vec 2.0, XLSR-53, XLS-R, pre-trained MMS and HuBERT"

_Shapes = Iterator[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Checkpoint:
    """A model as plain data.

    `weights` are fp32 and have `CtcNetwork`'s names. The mask embedding and the output layer may
    be absent. `vocabulary` is None where there is no output layer or its alphabet is unknown, and
    `normalize` where the source does not say whether clips are scaled to unit variance.
    """

    architecture: Architecture
    weights: dict[str, Tensor] = field(repr=False)
    vocabulary: Vocabulary | None
    normalize: bool | None
    sample_rate: int


def unsupported(where: object, what: str) -> InputError:
    return InputError(f"{where}: {what} is not supported. Use a model of {FAMILIES}.")


def require_vocabulary(checkpoint: Checkpoint, where: object) -> Vocabulary:
    """The alphabet of a model that is about to be used as it is."""
    if checkpoint.vocabulary is not None:
        return checkpoint.vocabulary
    if OUTPUT_LAYER[0] not in checkpoint.weights:
        raise InputError(
            f"{where}: this model is only pre-trained and has no output layer. Fine-tune it first."
        )
    raise InputError(
        f"{where}: the model has {len(checkpoint.weights[OUTPUT_LAYER[0]])} outputs, but its "
        "alphabet was not found. Put the dict.*.txt that it was trained with beside a fairseq "
        "file, or vocab.json in a transformers folder."
    )


def normalizes(checkpoint: Checkpoint, where: object) -> bool:
    """`normalize`, or the habit of the model's kind where the source is silent."""
    if checkpoint.normalize is not None:
        return checkpoint.normalize
    usual = checkpoint.architecture.extractor_norm == "layer"
    logger.warning(
        "%s does not say whether its audio is normalised; assuming %s, as usual for its extractor. "
        "To settle it, add a preprocessor_config.json with do_normalize.",
        where,
        "it is" if usual else "it is not",
    )
    return usual


def checked_weights(
    weights: Mapping[str, Any], architecture: Architecture, symbols: int | None, where: object
) -> dict[str, Tensor]:
    """The weights in fp32, if they are finite and exactly those of the architecture."""
    check_shapes(weights, architecture, symbols, where)
    result = {}
    for name, saved in weights.items():
        # A copy: a mapped tensor would crash the process if someone then overwrote its file.
        value = saved.detach().to("cpu", torch.float32, copy=True)
        if torch.stack(value.aminmax()).isfinite().all():
            result[name] = value
        elif name != MASK_EMBEDDING:  # transformers can save this one uninitialised
            raise InputError(f"{where}: {name} holds NaN or infinity. Use an earlier checkpoint.")
    return result


def check_shapes(
    weights: Mapping[str, Any], architecture: Architecture, symbols: int | None, where: object
) -> None:
    for name, value in weights.items():
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.is_meta:
            raise InputError(
                f"{where}: {name} is not a floating-point tensor. Use the unquantised model."
            )
    if architecture.layers > len(weights):
        raise InputError(
            f"{where}: {len(weights)} weights cannot fill the {architecture.layers} layers of "
            "its configuration. Fetch or save the model again."
        )
    shapes = dict(_encoder_shapes(architecture))
    if MASK_EMBEDDING in weights:
        shapes[MASK_EMBEDDING] = (architecture.dim,)
    if symbols is None:
        symbols = output_size(weights)
    if symbols is not None:
        shapes.update(_affine("proj", symbols, architecture.dim))

    if extra := weights.keys() - shapes.keys():
        raise unsupported(where, f"a network with the extra weights {_some(extra)}")
    if missing := shapes.keys() - weights.keys():
        raise InputError(
            f"{where}: the weights {_some(missing)} are missing. Fetch or save the model again."
        )
    for name, shape in shapes.items():
        if tuple(weights[name].shape) != shape:
            raise InputError(
                f"{where}: {name} has shape {tuple(weights[name].shape)}, but the configuration "
                f"implies {shape}. Use the configuration that was saved with these weights."
            )


def output_size(weights: Mapping[str, Any]) -> int | None:
    weight = weights.get(OUTPUT_LAYER[0])
    return len(weight) if isinstance(weight, Tensor) and weight.ndim and len(weight) else None


def _some(names: Iterable[str]) -> str:
    first, *rest = sorted(names)
    return ", ".join([first, *rest[:2]]) + (f" and {len(rest) - 2} more" if len(rest) > 2 else "")


def _affine(name: str, *shape: int) -> _Shapes:
    yield f"{name}.weight", shape
    yield f"{name}.bias", shape[:1]


def _encoder_shapes(architecture: Architecture) -> _Shapes:
    dim, inputs = architecture.dim, 1
    for index, (channels, taps, _) in enumerate(architecture.conv_layers):
        block = f"w2v_model.feature_extractor.conv_layers.{index}"
        yield f"{block}.0.weight", (channels, inputs, taps)
        if architecture.conv_bias:
            yield f"{block}.0.bias", (channels,)
        if architecture.extractor_norm == "layer":
            yield from _affine(f"{block}.2.1", channels)
        elif index == 0:
            yield from _affine(f"{block}.2", channels)
        inputs = channels
    if architecture.feature_norm:
        yield from _affine("w2v_model.layer_norm", inputs)
    if architecture.project:
        yield from _affine("w2v_model.post_extract_proj", dim, inputs)
    position, taps = "w2v_model.encoder.pos_conv.0", architecture.pos_kernel
    yield f"{position}.weight_g", (1, 1, taps)
    yield f"{position}.weight_v", (dim, dim // architecture.pos_groups, taps)
    yield f"{position}.bias", (dim,)
    yield from _affine("w2v_model.encoder.layer_norm", dim)
    for index in range(architecture.layers):
        layer = f"w2v_model.encoder.layers.{index}"
        for part in ("q", "k", "v", "out"):
            yield from _affine(f"{layer}.self_attn.{part}_proj", dim, dim)
        yield from _affine(f"{layer}.self_attn_layer_norm", dim)
        yield from _affine(f"{layer}.fc1", architecture.ffn_dim, dim)
        yield from _affine(f"{layer}.fc2", dim, architecture.ffn_dim)
        yield from _affine(f"{layer}.final_layer_norm", dim)
