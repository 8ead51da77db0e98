"""Omnilingual's sizes, and their names in transformers. The defaults are the 300M model's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from w2v_plugin.encoders.conversion import Converter, ForeignConfig, NameTable
from w2v_plugin.encoders.wav2vec2.config import (
    LAYER_NAMES,
    POSITIONAL_KEYS,
    Architecture,
    read_convolutions,
    write_convolutions,
)


@dataclass(frozen=True)
class OmnilingualArchitecture(Architecture):
    family: ClassVar[str] = "omnilingual"

    extractor_norm: str = "layer"
    conv_bias: bool = True
    pre_norm: bool = True
    dim: int = field(default=1024, kw_only=True)
    ffn_dim: int = field(default=4096, kw_only=True)
    layers: int = field(default=24, kw_only=True)
    heads: int = field(default=16, kw_only=True)


class OmnilingualConverter(Converter):
    model_types = "omniasr_ctc", "omniasr_audio"
    prefixes = "model.audio_tower.", "audio_tower.", "model."
    head, processor, alphabet_file = "ctc_head", "OmniASRCTCProcessor", "tokenizer.json"
    names_its_blank = True
    has_mask_embedding = False
    size_keys: Mapping[str, str] = {**Converter.size_keys, **POSITIONAL_KEYS}

    @classmethod
    def read(cls, config: ForeignConfig) -> OmnilingualArchitecture:
        if config.get("model_type", "") == "omniasr_ctc":
            config = ForeignConfig(config.get("audio_config", {}), config.where)
        config.require(hidden_act="gelu")  # there it is the convolutions' activation too
        kind = OmnilingualArchitecture
        sizes = cls.read_sizes(config, kind) | read_convolutions(config, kind)
        return config.architecture(kind, **sizes)

    def read_normalize(self, audio: ForeignConfig) -> bool:
        return audio.get("do_normalize", True)

    def config(self) -> dict[str, Any]:
        encoder = {**self.write_sizes(), **write_convolutions(self.architecture)}
        return {
            "model_type": "omniasr_ctc",
            "architectures": ["OmniASRForCTC"],
            "audio_config": {"model_type": "omniasr_audio", **encoder},
        }

    def feature_extractor(self, normalize: bool) -> dict[str, Any]:
        return {"feature_extractor_type": "OmniASRFeatureExtractor", "do_normalize": normalize}

    def names(self) -> NameTable:
        ours, theirs = "feature_extractor.conv_layers.{}.", "subsampling.conv_layers.{}."
        return [
            (ours + "0", theirs + "conv"),
            (ours + "2.1", theirs + "layer_norm"),
            ("layer_norm", "subsampling.layer_norm"),
            ("post_extract_proj", "subsampling.projection"),
            ("encoder.pos_conv.0", "encode_positions.conv"),
            ("encoder.layer_norm", "layer_norm"),
            *(("encoder.layers.{}." + a, "layers.{}." + b) for a, b in LAYER_NAMES),
        ]
