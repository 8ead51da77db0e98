"""Our names for weights, which are fairseq's, beside transformers'."""

from __future__ import annotations

import re

from w2v_plugin.encoders.wav2vec2.config import Architecture

# (ours, theirs), both without the encoder's prefix. {} stands for a layer's number.
_ENCODER = (
    ("feature_extractor.conv_layers.{}.0", "feature_extractor.conv_layers.{}.conv"),
    ("layer_norm", "feature_projection.layer_norm"),
    ("post_extract_proj", "feature_projection.projection"),
    ("mask_emb", "masked_spec_embed"),
    ("encoder.pos_conv.0", "encoder.pos_conv_embed.conv"),
    ("encoder.layer_norm", "encoder.layer_norm"),
    ("encoder.layers.{}.self_attn", "encoder.layers.{}.attention"),
    ("encoder.layers.{}.self_attn_layer_norm", "encoder.layers.{}.layer_norm"),
    ("encoder.layers.{}.fc1", "encoder.layers.{}.feed_forward.intermediate_dense"),
    ("encoder.layers.{}.fc2", "encoder.layers.{}.feed_forward.output_dense"),
    ("encoder.layers.{}.final_layer_norm", "encoder.layers.{}.final_layer_norm"),
)
_EXTRACTOR_NORM = {
    "group": ("feature_extractor.conv_layers.{}.2", "feature_extractor.conv_layers.{}.layer_norm"),
    "layer": (
        "feature_extractor.conv_layers.{}.2.1",
        "feature_extractor.conv_layers.{}.layer_norm",
    ),
}


def plain_weight_norm(name: str) -> str:
    """torch 2.1 gave weight norm's two tensors new names; we keep the old ones."""
    name = name.replace("parametrizations.weight.original0", "weight_g")
    return name.replace("parametrizations.weight.original1", "weight_v")


def our_name(name: str, architecture: Architecture, model_type: str) -> str:
    """Names that the table lacks stay as they are, for the check of the weights to report."""
    pairs = [(theirs, ours) for ours, theirs in _table(architecture, "")]
    return _rename(plain_weight_norm(name).removeprefix(f"{model_type}."), pairs)


def transformers_name(name: str, architecture: Architecture, model_type: str) -> str:
    return _rename(name, _table(architecture, f"{model_type}."))


def _table(architecture: Architecture, prefix: str) -> list[tuple[str, str]]:
    encoder = (*_ENCODER, _EXTRACTOR_NORM[architecture.extractor_norm])
    return [("proj", "lm_head"), *((f"w2v_model.{a}", prefix + b) for a, b in encoder)]


def _rename(name: str, pairs: list[tuple[str, str]]) -> str:
    for old, new in pairs:
        pattern = re.escape(old).replace(r"\{\}", r"(\d+)")
        if found := re.match(pattern + r"(?=\.|$)", name):
            return new.format(*found.groups()) + name[found.end() :]
    return name
