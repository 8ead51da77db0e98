"""Reads Meta's own Omnilingual files without fairseq2.

Such a file holds only weights, bare or under `model`. Their shapes give the sizes, and all else is
the same in every one of Meta's configurations. The alphabet is a SentencePiece model beside it.
"""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from w2v_plugin.checkpoints import (
    NOT_FOR_CTC,
    Checkpoint,
    checked_weights,
    drop_weights,
    output_size,
)
from w2v_plugin.checkpoints.from_sentencepiece import read_sentencepiece
from w2v_plugin.checkpoints.hub import ModelFolder
from w2v_plugin.checkpoints.pickles import fields
from w2v_plugin.encoders.architecture import STANDARD_CONVOLUTIONS
from w2v_plugin.encoders.conversion import (
    Converter,
    ForeignConfig,
    NameTable,
    plain_weight_norm,
    unsupported,
)
from w2v_plugin.encoders.omnilingual import OmnilingualArchitecture
from w2v_plugin.errors import InputError
from w2v_plugin.text.vocabulary import Vocabulary, choose_post_process

logger = logging.getLogger(__name__)

_FRONT, _LAYER = "encoder_frontend.", "encoder.layers.{}."
_CONV, _POSITIONAL = _FRONT + "feature_extractor.layers.{}.", _FRONT + "pos_encoder.conv"
_PRETRAINING_ONLY = "quantizer.", "final_target_proj.", "final_proj."  # the last is no alphabet's
_PUBLISHED_WIDTHS = 1024, 1280, 2048
_TOKENIZERS = {9812: "omniASR_tokenizer.model", 10288: "omniASR_tokenizer_written_v2.model"}
_DOWNLOADS = "https://dl.fbaipublicfiles.com/mms"


class _Fairseq2Names(Converter):
    prefixes, head = (), "final_proj"

    def names(self) -> NameTable:
        return [
            ("feature_extractor.conv_layers.{}.0", _CONV + "conv"),
            ("feature_extractor.conv_layers.{}.2.1", _CONV + "layer_norm"),
            ("layer_norm", _FRONT + "post_extract_layer_norm"),
            ("post_extract_proj", _FRONT + "model_dim_proj"),
            ("encoder.pos_conv.0", _POSITIONAL),
            ("mask_emb", "masker.temporal_mask_embed"),
            (_LAYER + "self_attn.out_proj", _LAYER + "self_attn.output_proj"),
            (_LAYER + "fc1", _LAYER + "ffn.inner_proj"),
            (_LAYER + "fc2", _LAYER + "ffn.output_proj"),
            (_LAYER + "final_layer_norm", _LAYER + "ffn_layer_norm"),
            ("encoder", "encoder"),
        ]


def is_fairseq2(state: dict[str, Any]) -> bool:
    """Returns whether a file's content has the weights of a speech encoder of fairseq2."""
    return any(name.startswith(_FRONT) for name in _saved_weights(state))


def from_fairseq2(state: dict[str, Any], path: Path, folder: ModelFolder) -> Checkpoint:
    """Returns the model in the content of a fairseq2 file, which lies in `folder`."""
    architecture, saved = fairseq2_architecture(state, path), _saved_weights(state)
    if architecture.dim not in _PUBLISHED_WIDTHS:
        logger.warning(
            "%s: no published Omnilingual model is %d wide. The file does not record its attention "
            "heads, so their %d are assumed.",
            *(path, architecture.dim, architecture.heads),
        )
    if any(name.startswith("quantizer.") for name in saved):
        saved = drop_weights(saved, lambda x: x.startswith(_PRETRAINING_ONLY), NOT_FOR_CTC, path)
    _fold_weight_norm(saved)
    our_name = _Fairseq2Names(architecture).our_name
    weights = {our_name(name): value for name, value in saved.items()}
    weights = checked_weights(weights, architecture, None, path)
    outputs = output_size(weights)
    vocabulary = _vocabulary(folder, outputs, path) if outputs else None
    return Checkpoint(architecture, weights, vocabulary, normalize=True, sample_rate=16000)


def fairseq2_architecture(state: dict[str, Any], path: Path) -> OmnilingualArchitecture:
    """Returns the architecture that the weights' shapes imply."""
    saved = _saved_weights(state)
    if any(name.startswith("llama_decoder.") for name in saved):
        raise InputError(
            f"{path}: this is an Omnilingual LLM model, which has no CTC output. Use an "
            "omniASR-CTC file, or an omniASR-W2V file to fine-tune."
        )

    def shape(name: str, rank: int) -> tuple[int, ...]:
        value = saved.get(name)
        if not isinstance(value, Tensor) or value.ndim != rank or not value.numel():
            raise unsupported(path, f"a fairseq2 model without Omnilingual's {name}")
        return tuple(value.shape)

    shape("encoder.layer_norm.weight", 1)  # which only a network with its norms first has
    kernel = "weight_v" if f"{_POSITIONAL}.weight_v" in saved else "weight"
    dim, group, taps = shape(f"{_POSITIONAL}.{kernel}", 3)
    convolutions = (
        (shape(_CONV.format(n) + "layer_norm.weight", 1)[0], *layer[1:])
        for n, layer in enumerate(STANDARD_CONVOLUTIONS)
    )
    return ForeignConfig({}, path).architecture(
        OmnilingualArchitecture,
        conv_layers=tuple(convolutions),
        dim=dim,
        ffn_dim=shape(_LAYER.format(0) + "ffn.inner_proj.weight", 2)[0],
        layers=sum(name.endswith(".ffn.inner_proj.weight") for name in saved),
        heads=16,  # at every size
        pos_kernel=taps,
        pos_groups=max(dim // group, 1),
    )


def _saved_weights(state: dict[str, Any]) -> dict[str, Any]:
    saved = fields(state.get("model", state))
    return {plain_weight_norm(name.removeprefix("module.")): x for name, x in saved.items()}


def _fold_weight_norm(saved: dict[str, Any]) -> None:
    """Replaces the positional convolution's direction, and each tap's length, by its weight."""
    names = f"{_POSITIONAL}.weight_v", f"{_POSITIONAL}.weight_g"
    match [saved.get(name) for name in names]:
        case [Tensor() as direction, Tensor() as size] if size.shape == (1, 1, direction.shape[2]):
            norm = direction.float().norm(dim=(0, 1), keepdim=True)
            saved[f"{_POSITIONAL}.weight"] = direction.float() * (size.float() / norm)
            del saved[names[0]], saved[names[1]]


def _vocabulary(folder: ModelFolder, outputs: int, path: Path) -> Vocabulary:
    """Returns the alphabet of the tokenizer of the right size. The blank is its first piece."""
    published = _TOKENIZERS.get(outputs)
    names = [name for name in folder.names if name.endswith(".model")]
    found = {
        name: tuple(x.piece for x in read_sentencepiece(file.read_bytes(), file).pieces)
        for name in ([published] if published and published in names else names)
        if (file := folder(name))
    }
    fitting = {pieces: name for name, pieces in found.items() if len(pieces) == outputs}
    if len(fitting) > 1:
        raise InputError(
            f"{path}: its tokenizer could be {' or '.join(fitting.values())}. "
            "Keep only the right one there."
        )
    if not fitting:
        sizes = ", ".join(f"{name} has {len(pieces):,} pieces" for name, pieces in found.items())
        wanted = "the SentencePiece .model file that it was trained with"
        raise InputError(
            f"{path}: it has {outputs:,} outputs, but {sizes or 'no tokenizer is beside it'}. "
            f"Put {f'{_DOWNLOADS}/{published}' if published else wanted} in its folder."
        )
    (pieces,) = fitting
    # Meta's tokenizers list letters, and the space as it is.
    spelling = {" ": "|", "|": "¦"} if " " in pieces else {}
    symbols = tuple(spelling.get(piece, piece) for piece in pieces)
    return Vocabulary(symbols, 0, choose_post_process(symbols, "letter" if spelling else None))
