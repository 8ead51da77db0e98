"""Omnilingual CTC: the network of XLS-R under other names, without weight norm."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.encoders.conversion import ForeignConfig, NameTable
from w2v_plugin.encoders.wav2vec2 import LAYER_NAMES, PositionalConv, Wav2Vec, Wav2VecConverter

# The architecture


@dataclass(frozen=True, kw_only=True)
class OmnilingualArchitecture(Wav2VecArchitecture):
    """The defaults are those of the 300M model."""

    family: ClassVar[str] = "omnilingual"

    extractor_norm: str = "layer"
    conv_bias: bool = True
    pre_norm: bool = True
    dim: int = 1024
    ffn_dim: int = 4096
    layers: int = 24
    heads: int = 16


# The network


class PlainConv(PositionalConv):
    def __init__(self, architecture: Wav2VecArchitecture) -> None:
        super().__init__(architecture)
        self.weight = nn.Parameter(self.random_weight())

    def kernel(self) -> Tensor:
        return self.weight


class Omnilingual(Wav2Vec):
    positional = PlainConv


# Conversion to and from transformers


class OmnilingualConverter(Wav2VecConverter):
    kind = OmnilingualArchitecture
    model_types = "omniasr_ctc", "omniasr_audio"
    prefixes = "model.audio_tower.", "audio_tower.", "model."
    head, processor, alphabet_file = "ctc_head", "OmniASRCTCProcessor", "tokenizer.json"
    names_its_blank = True
    has_mask_embedding = False

    @classmethod
    def read(cls, config: ForeignConfig) -> Wav2VecArchitecture:
        if config.get("model_type", "") == "omniasr_ctc":
            config = ForeignConfig(config.get("audio_config", {}), config.where)
        config.require(hidden_act="gelu")  # there it is the convolutions' activation too
        return config.architecture(cls.kind, **cls.read_sizes(config))

    def read_normalize(self, audio: ForeignConfig) -> bool:
        return audio.get("do_normalize", True)

    def config(self) -> dict[str, Any]:
        return {
            "model_type": "omniasr_ctc",
            "architectures": ["OmniASRForCTC"],
            "audio_config": {"model_type": "omniasr_audio", **self.write_sizes()},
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
