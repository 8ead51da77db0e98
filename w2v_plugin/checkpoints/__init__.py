"""Model files: our own format, and other tools' coming in.

Every source becomes a `Checkpoint`, which this module defines, checks and puts into a network.
`load` is the way in. Nothing here imports fairseq or runs code from a file.
"""

from __future__ import annotations

import contextlib
import difflib
import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from w2v_plugin.checkpoints.output_layer import OUTPUT_LAYER, output_weights
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.encoders.conversion import unsupported
from w2v_plugin.encoders.mms import BOTTLENECK, MmsArchitecture
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.errors import InputError
from w2v_plugin.nn.regularisation import Regularisation
from w2v_plugin.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

MASK_EMBEDDING = "w2v_model.mask_emb"
NOT_FOR_CTC = "CTC needs nothing of its pre-training task"  # a reason to drop weights

_MAX_CODES = 8  # the most language codes that a message lists


@dataclass(frozen=True)
class Checkpoint:
    """A model as plain data.

    `weights` are fp32 and have `CtcNetwork`'s names. The mask embedding and the output layer may
    be absent. `vocabulary` is None where there is no output layer or its alphabet is unknown, and
    `normalize` where the source does not say whether clips are scaled to unit variance.
    `revision` is the commit of a model from the hub. With bottleneck adapters, `language` is
    their name, and `base` the fingerprint of the encoder that they began on, if it may differ.
    `extras` are what a user's subclass has added, under the fairseq model's names. `subclass`
    names it, if the network alone may not give its logits.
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
    extras: dict[str, Tensor] = field(default_factory=dict, repr=False)
    subclass: str | None = None


def require_vocabulary(checkpoint: Checkpoint, where: object) -> Vocabulary:
    """Returns the alphabet of a model that is to be used as it is, or says why it has none."""
    if checkpoint.subclass:
        raise InputError(
            f"{where}: it was trained with {checkpoint.subclass}, whose code a checkpoint "
            "does not hold. Run it with fairseq-validate or a program of your own and your "
            "--user-dir, or see keeps_logits in docs/extending.md."
        )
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
    """Returns `normalize`, or with a warning what is usual where the source does not say."""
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


def output_size(weights: Mapping[str, Any]) -> int | None:
    """Returns the number of outputs, or None for weights without an output layer."""
    weight = weights.get(OUTPUT_LAYER[0])
    return len(weight) if isinstance(weight, Tensor) and weight.ndim and len(weight) else None


# Checking the weights


def checked_weights(
    weights: Mapping[str, Any], architecture: BaseArchitecture, symbols: int | None, where: object
) -> dict[str, Tensor]:
    """Returns the weights in fp32, if they are finite and exactly those of the architecture."""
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
    """Raises unless the weights fit. With `symbols` None, any output layer or none will do."""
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
    symbols = symbols or output_size(weights)
    with torch.device("meta"), _SkipInitialisation():
        network = CtcNetwork(architecture, symbols or 1)
    shapes = {name: tuple(weight.shape) for name, weight in network.named_parameters()}
    if MASK_EMBEDDING not in weights:
        del shapes[MASK_EMBEDDING]
    if symbols is None:
        shapes = {name: shape for name, shape in shapes.items() if name not in OUTPUT_LAYER}

    if extra := weights.keys() - shapes.keys():
        raise unsupported(where, f"a network with the extra weights {_abridged(extra)}")
    if missing := shapes.keys() - weights.keys():
        raise InputError(
            f"{where}: the weights {_abridged(missing)} are missing. Fetch or save the model again."
        )
    for name, shape in shapes.items():
        if tuple(weights[name].shape) != shape:
            raise InputError(
                f"{where}: {name} has shape {tuple(weights[name].shape)}, but the configuration "
                f"implies {shape}. Use the configuration that was saved with these weights."
            )


def drop_weights(
    weights: Mapping[str, Any], unused: Callable[[str], object], reason: str, where: object
) -> dict[str, Any]:
    """Returns the weights without the `unused` ones, and names those in a warning."""
    if dropped := {name for name in weights if unused(name)}:
        logger.warning(
            "%s: %s, so these weights are not used: %s", where, reason, _abridged(dropped)
        )
    return {name: value for name, value in weights.items() if name not in dropped}


def _abridged(names: Iterable[str]) -> str:
    first, *rest = sorted(names)
    return ", ".join([first, *rest[:2]]) + (f" and {len(rest) - 2} more" if len(rest) > 2 else "")


# Building the network


def build_network(
    checkpoint: Checkpoint,
    vocabulary: Vocabulary | None = None,
    regularisation: Regularisation | None = None,
) -> CtcNetwork:
    """Returns a network with the checkpoint's weights. What those lack comes from the seed."""
    if vocabulary is None:
        vocabulary = require_vocabulary(checkpoint, "the checkpoint")
    as_it_is = vocabulary == checkpoint.vocabulary and regularisation is None
    with _SkipInitialisation() if as_it_is else contextlib.nullcontext():
        network = CtcNetwork(checkpoint.architecture, len(vocabulary), regularisation)
    initial = network.state_dict()
    weights = {**initial, **checkpoint.weights}
    if MASK_EMBEDDING not in checkpoint.weights and regularisation is not None:
        logger.info("The checkpoint has no mask embedding, so that starts from the seed.")
    if vocabulary != checkpoint.vocabulary:
        weights |= output_weights(checkpoint.weights, checkpoint.vocabulary, initial, vocabulary)
    network.load_state_dict(weights)
    return network


class _SkipInitialisation(TorchFunctionMode):
    """Leaves new weights undrawn: drawing them takes longer than reading the file."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if func in (nn.init.kaiming_uniform_, nn.init.normal_, Tensor.normal_):
            return tensor
        if func in (nn.init.uniform_, Tensor.uniform_) and tensor.is_meta:
            return tensor  # drawing it would import sympy, in a second
        return func(*args, **kwargs)


# A model with bottleneck adapters is one shared encoder, and a small file for each language.


def is_language_weight(name: str) -> bool:
    """Returns whether each language has its own such weight: an adapter or the output layer."""
    return BOTTLENECK in name or name in OUTPUT_LAYER


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """Returns a digest of the shared encoder. Sums of its bits are far quicker than their hash."""
    sums = [
        (name, int(weights[name].contiguous().view(torch.int32).sum()))
        for name in sorted(weights)
        if not is_language_weight(name) and name != MASK_EMBEDDING
    ]
    return hashlib.sha256(str(sums).encode()).hexdigest()


def with_base(model: Checkpoint) -> Checkpoint:
    """Records the encoder that the adapters belong to, before anything can change it."""
    if model.base or not isinstance(model.architecture, MmsArchitecture):
        return model
    return replace(model, base=fingerprint(model.weights))


def check_code(language: str) -> str:
    """Returns the language's code, if that can be part of a file's name."""
    if not re.fullmatch(r"\w[\w-]{0,63}", language):
        raise InputError(
            f"the language {language!r} is no code. Use up to 64 letters, digits, - and _, as in "
            "tur or azj-script_latin."
        )
    return language


def no_such_language(language: str, known: Iterable[str], where: object) -> InputError:
    """Returns the error for a language that the model lacks, which lists the nearest."""
    codes = sorted(known)
    if len(codes) > _MAX_CODES:
        variants = [code for code in codes if code.startswith(language.lower())]
        near = variants or difflib.get_close_matches(language.lower(), codes, _MAX_CODES, 0)
        have = f"Of its {len(codes):,} languages, the nearest are {', '.join(near[:_MAX_CODES])}."
    else:
        have = f"It has {', '.join(codes) or 'no named language'}."
    return InputError(
        f"{where}: it has no adapters for the language {language}. {have} To train a new "
        "language, add model.new_adapters=true."
    )
