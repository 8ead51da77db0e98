"""What every kind of model file becomes, and the check that it is whole."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.encoders.settings import unsupported
from w2v_plugin.errors import InputError
from w2v_plugin.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

MASK_EMBEDDING = "w2v_model.mask_emb"
OUTPUT_LAYER = ("proj.weight", "proj.bias")
PRETRAINING = "CTC needs nothing of its pre-training task"  # a reason for `without`


@dataclass(frozen=True)
class Checkpoint:
    """A model as plain data.

    `weights` are fp32 and have `CtcNetwork`'s names. The mask embedding and the output layer may
    be absent. `vocabulary` is None where there is no output layer or its alphabet is unknown, and
    `normalize` where the source does not say whether clips are scaled to unit variance.
    `revision` is the commit of a model from the hub. With bottleneck adapters, `language` is
    their name, and `base` the fingerprint of the encoder that they began on, if it may differ.
    """

    architecture: BaseArchitecture
    weights: dict[str, Tensor] = field(repr=False)
    vocabulary: Vocabulary | None
    normalize: bool | None
    sample_rate: int
    revision: str | None = None
    language: str | None = None
    base: str | None = None
    has_language_model: bool = False  # in a transformers folder


def without(
    weights: Mapping[str, Any], unused: Callable[[str], object], reason: str, where: object
) -> dict[str, Any]:
    """The one way to leave weights out, so that it never happens in silence."""
    if dropped := {name for name in weights if unused(name)}:
        logger.warning("%s: %s, so these weights are not used: %s", where, reason, _some(dropped))
    return {name: value for name, value in weights.items() if name not in dropped}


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
    usual = checkpoint.architecture.usually_normalizes
    logger.warning(
        "%s does not say whether its audio is normalised; assuming %s, as usual for its extractor. "
        "To settle it, add a preprocessor_config.json with do_normalize, or set task.normalize.",
        where,
        "it is" if usual else "it is not",
    )
    return usual


def checked_weights(
    weights: Mapping[str, Any], architecture: BaseArchitecture, symbols: int | None, where: object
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
    weights: Mapping[str, Any], architecture: BaseArchitecture, symbols: int | None, where: object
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
    if symbols is None:
        symbols = output_size(weights)
    shapes = _expected_shapes(architecture, symbols or 1)
    if MASK_EMBEDDING not in weights:
        del shapes[MASK_EMBEDDING]
    if symbols is None:
        shapes = {name: shape for name, shape in shapes.items() if name not in OUTPUT_LAYER}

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


class SkipInitialisation(TorchFunctionMode):
    """Drawing weights that are about to be overwritten takes longer than reading the file."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (nn.init.kaiming_uniform_, nn.init.normal_, Tensor.normal_):
            return args[0] if args else kwargs["tensor"]
        if func is Tensor.uniform_ and args[0].is_meta:  # it would import sympy, in a second
            return args[0]
        return func(*args, **kwargs)


def _expected_shapes(architecture: BaseArchitecture, symbols: int) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"), SkipInitialisation():
        network = CtcNetwork(architecture, symbols)
    return {name: tuple(weight.shape) for name, weight in network.named_parameters()}
