"""Translates a family's settings and weight names between ours and other libraries'.

Each family has a `Converter` to and from transformers. `ForeignConfig` reads a configuration that
transformers or fairseq wrote, and refuses one that describes a network that we would run wrongly.
"""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from torch import Tensor

from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.errors import InputError

T = TypeVar("T")
NameTable = list[tuple[str, str]]  # (ours, theirs); {} stands for a layer's number

_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}


class Converter:
    """Converts one model's config.json, feature extractor and weights, in both directions."""

    kind: type[BaseArchitecture]
    model_types: tuple[str, ...]  # in config.json
    prefixes: tuple[str, ...]  # that the encoder's weights have in a model with a head
    head = "lm_head"
    processor = "Wav2Vec2Processor"
    alphabet_file = "vocab.json"
    names_its_blank = False  # in blank_token_id, where the others take the padding token
    has_mask_embedding = True
    # The fields of the architecture that are positive whole numbers, each with its key there.
    size_keys: Mapping[str, str] = {
        "dim": "hidden_size",
        "ffn_dim": "intermediate_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
    }

    def __init__(self, architecture: Any) -> None:
        self.architecture = architecture

    def names(self) -> NameTable:
        """Returns the names of the encoder's weights, without its prefix. The first fit counts."""
        raise NotImplementedError

    def _all_names(self, prefix: str) -> NameTable:
        return [("proj", self.head), *((f"w2v_model.{a}", prefix + b) for a, b in self.names())]

    # From transformers

    @classmethod
    def recognises(cls, config: ForeignConfig) -> bool:
        """Returns whether this config.json is of the family."""
        return config.get("model_type", "") in cls.model_types

    @classmethod
    def read(cls, config: ForeignConfig) -> BaseArchitecture:
        """Returns the architecture that config.json describes."""
        raise NotImplementedError

    @classmethod
    def read_sizes(cls, config: ForeignConfig) -> dict[str, Any]:
        """Returns `size_keys` and the rest of `BaseArchitecture`, with the defaults of `kind`."""
        kind = cls.kind
        return {
            **{ours: config.size(key, getattr(kind, ours)) for ours, key in cls.size_keys.items()},
            "activation": config.activation("hidden_act", kind.activation),
            "norm_eps": config.get("layer_norm_eps", kind.norm_eps),
        }

    def read_normalize(self, audio: ForeignConfig) -> bool | None:
        """Checks the feature extractor's settings, if any, and returns whether it normalises."""
        return audio.get("do_normalize", True) if audio.values else None

    def our_name(self, name: str) -> str:
        """Returns our name for a weight. An unknown one stays, for the weights' check to report."""
        for prefix in self.prefixes:
            name = name.removeprefix(prefix)
        return _rename(plain_weight_norm(name), [(b, a) for a, b in self._all_names("")])

    def our_weights(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a file's weights under our names, still unchecked."""
        return {self.our_name(name): value for name, value in weights.items()}

    # To transformers

    @property
    def prefix(self) -> str:
        return self.prefixes[0]

    def config(self) -> dict[str, Any]:
        """Returns config.json, but for the alphabet and the masks."""
        raise NotImplementedError

    def write_sizes(self) -> dict[str, Any]:
        """Returns the keys that `read_sizes` reads."""
        return {
            **{key: getattr(self.architecture, ours) for ours, key in self.size_keys.items()},
            "hidden_act": activation_name(self.architecture.activation),
            "layer_norm_eps": self.architecture.norm_eps,
        }

    def feature_extractor(self, normalize: bool) -> dict[str, Any]:
        """Returns the family's own part of preprocessor_config.json."""
        raise NotImplementedError

    def their_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the weights under transformers' names."""
        table = self._all_names(self.prefix)
        return {_rename(name, table): value.contiguous() for name, value in weights.items()}


def _rename(name: str, pairs: NameTable) -> str:
    for old, new in pairs:
        pattern = re.escape(old).replace(r"\{\}", r"(\d+)")
        if found := re.match(pattern + r"(?=\.|$)", name):
            return new.format(*found.groups()) + name[found.end() :]
    return name


def plain_weight_norm(name: str) -> str:
    """Returns the name that a tensor of weight norm had before torch 2.1, which we keep."""
    name = name.replace("parametrizations.weight.original0", "weight_g")
    return name.replace("parametrizations.weight.original1", "weight_v")


def activation_name(ours: str) -> str:
    """Returns transformers' name for one of our activations."""
    return next(theirs for theirs, meaning in _ACTIVATIONS.items() if meaning == ours)


def unsupported(where: object, what: str) -> InputError:
    """Returns the error for a model of no family, which lists the families."""
    return InputError(
        f"{where}: {what} is not supported. Use wav2vec 2.0, XLSR-53, XLS-R, MMS, HuBERT, Parakeet "
        "CTC or Omnilingual CTC, or, as transformers saves them, w2v-BERT 2.0, MMS with adapters, "
        "Granite turbo CTC or WavLM."
    )


class ForeignConfig:
    """Typed access to a configuration. Keys that nobody asks for, stale ones too, are ignored."""

    def __init__(self, values: Mapping[str, Any], where: object) -> None:
        self.values = values
        self.where = where

    def get(self, key: str, default: T) -> T:
        """Returns the value, which must have the default's type. Null counts as absent."""
        value: Any = self.values.get(key)
        if value is None:
            return default
        kind: Any = type(default)
        if type(value) is int and (kind is float or (kind is bool and value in (0, 1))):
            value = kind(value)
        if type(value) is not kind:
            raise self.wrong(key, f"of type {kind.__name__}")
        return cast(T, value)

    def size(self, key: str, default: int) -> int:
        if (value := self.get(key, default)) < 1:
            raise self.wrong(key, "positive")
        return value

    def sizes(self, key: str, default: list[int]) -> list[int]:
        values = self.get(key, default)
        if not all(type(value) is int and value > 0 for value in values):
            raise self.wrong(key, "a list of positive whole numbers")
        return values

    def choice(self, key: str, default: str, meanings: Mapping[str, str]) -> str:
        """Returns what the value means, and refuses one that `meanings` lacks."""
        if (value := self.get(key, default)) not in meanings:
            raise unsupported(self.where, f"a network with {key}={value!r}")
        return meanings[value]

    def activation(self, key: str, default: str) -> str:
        """Returns our name for an activation of transformers."""
        return self.choice(key, default, _ACTIVATIONS)

    def require(self, **expected: Any) -> None:
        """Refuses the variants of the network that other values of these keys switch on."""
        for key, value in expected.items():
            if (found := self.get(key, value)) != value:
                raise unsupported(self.where, f"a network with {key}={found!r}")

    def architecture(self, kind: type[T], **fields: Any) -> T:
        """Builds an architecture, and names this file if the fields do not fit together."""
        try:
            return kind(**fields)
        except InputError as error:
            raise InputError(f"{self.where}: {error}. Correct its configuration.") from None

    def wrong(self, key: str, expected: str) -> InputError:
        """Returns the error for a value that is not as `expected`."""
        return InputError(
            f"{self.where}: {key} is {reprlib.repr(self.values.get(key))}, but must be {expected}. "
            "Correct the configuration, or fetch the model again."
        )
