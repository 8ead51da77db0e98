"""WavLM's sizes, and their names in transformers. The defaults are those of the base model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from w2v_plugin.encoders.conversion import NameTable
from w2v_plugin.encoders.wav2vec2.config import Architecture, Wav2VecConverter
from w2v_plugin.errors import InputError


@dataclass(frozen=True)
class WavLmArchitecture(Architecture):
    family: ClassVar[str] = "wavlm"
    biased: ClassVar[bool] = True

    buckets: int = 320  # of distances, half for each direction
    farthest: int = 800  # frames, from which distances share the last bucket

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.buckets // 4 < self.farthest:
            raise InputError(f"{self.buckets} buckets cannot cover {self.farthest} frames")


class WavLmConverter(Wav2VecConverter):
    model_types, prefixes, kind = ("wavlm",), ("wavlm.",), WavLmArchitecture
    size_keys: Mapping[str, str] = {
        **Wav2VecConverter.size_keys,
        "buckets": "num_buckets",
        "farthest": "max_bucket_distance",
    }

    def config(self) -> dict[str, Any]:
        return {**super().config(), "model_type": "wavlm", "architectures": ["WavLMForCTC"]}

    def names(self) -> NameTable:
        return [("rel_attn_embed", "encoder.layers.0.attention.rel_attn_embed"), *super().names()]
