"""The sizes of a network with bottleneck adapters, and their names in transformers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from w2v_plugin.encoders.architecture import SavedActivations
from w2v_plugin.encoders.conversion import ForeignConfig, NameTable
from w2v_plugin.encoders.wav2vec2.config import Architecture, Wav2VecConverter
from w2v_plugin.errors import InputError


@dataclass(frozen=True)
class MmsArchitecture(Architecture):
    family: ClassVar[str] = "mms"
    kept: ClassVar[SavedActivations] = SavedActivations(9, 4, 1)

    adapter_dim: int = 16  # MMS's own

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.pre_norm and self.feature_norm):
            raise InputError(
                "transformers loads bottleneck adapters only in a large wav2vec 2.0 model that "
                "normalises before each block, such as XLS-R or MMS"
            )


class MmsConverter(Wav2VecConverter):
    kind = MmsArchitecture
    size_keys: Mapping[str, str] = {**Wav2VecConverter.size_keys, "adapter_dim": "adapter_attn_dim"}

    @classmethod
    def recognises(cls, config: ForeignConfig) -> bool:
        # transformers builds no adapters in the other order of norms, whatever their width.
        adapted = config.get("adapter_attn_dim", 0) and config.get("do_stable_layer_norm", False)
        return super().recognises(config) and bool(adapted)

    def names(self) -> NameTable:
        adapter = "encoder.layers.{}.adapter_layer"
        return [*super().names(), (adapter, adapter)]
