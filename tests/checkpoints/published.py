"""Tiny models of transformers, saved again as NVIDIA and Meta publish theirs."""

import io
import re
import tarfile

import torch
import yaml
from safetensors.torch import load_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from tests.encoders import models

LETTERS = ("<s>", "<pad>", "</s>", "<unk>", " ", *"abcde")
MODULES = "nemo.collections.asr.modules."
_TO_FAIRSEQ2 = {
    r"^wav2vec2\.": "",
    r"^feature_extractor.conv_layers": "encoder_frontend.feature_extractor.layers",
    r"^feature_projection.layer_norm": "encoder_frontend.post_extract_layer_norm",
    r"^feature_projection.projection": "encoder_frontend.model_dim_proj",
    r"^encoder.pos_conv_embed": "encoder_frontend.pos_encoder",
    r"parametrizations.weight.original0": "weight_g",
    r"parametrizations.weight.original1": "weight_v",
    r"^(encoder.layers.\d+).layer_norm": r"\1.self_attn_layer_norm",
    r"final_layer_norm": "ffn_layer_norm",
    r"attention\.": "self_attn.",
    r"out_proj": "output_proj",
    r"feed_forward.intermediate_dense": "ffn.inner_proj",
    r"feed_forward.output_dense": "ffn.output_proj",
    r"masked_spec_embed": "masker.temporal_mask_embed",
    r"lm_head": "final_proj",
}
_TO_NEMO = {
    r"subsampling.layers": "pre_encode.conv",
    r"subsampling.linear": "pre_encode.out",
    r"relative_k_proj": "linear_pos",
    r"o_proj": "linear_out",
    r"([qkv])_proj": r"linear_\1",
    r"bias_([uv])": r"pos_bias_\1",
    r"conv.norm": "conv.batch_norm",
    r"ctc_head": "decoder.decoder_layers.0",
}


def _renamed(folder, table):
    weights = load_file(folder / "model.safetensors")
    for pattern, new in table.items():
        weights = {re.sub(pattern, new, name): value for name, value in weights.items()}
    return weights


def sentencepiece_model(pieces, kind=TrainerSpec.BPE):
    model, types = ModelProto(), ModelProto.SentencePiece
    model.trainer_spec.model_type = kind
    for index, piece in enumerate(pieces):
        special = types.UNKNOWN if piece == "<unk>" else types.CONTROL
        model.pieces.add(piece=piece, score=-index, type=special if "<" in piece else types.NORMAL)
    return model.SerializeToString()


def omnilingual_weights(folder):
    """Writes a model of transformers, and returns its weights under fairseq2's names."""
    return _renamed(models.write(folder, "xls_r", num_attention_heads=16), _TO_FAIRSEQ2)


def write_omnilingual(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "omniASR_tokenizer.model").write_bytes(sentencepiece_model(LETTERS, TrainerSpec.CHAR))
    torch.save({"model": weights, "fs2": True}, folder / "omniASR-CTC-300M.pt")
    return folder / "omniASR-CTC-300M.pt"


def nemo_weights(folder, **changes):
    """Writes a model of transformers, and returns its weights under NeMo's names."""
    models.write(folder, "parakeet", intermediate_size=64, **changes)
    return {"preprocessor.featurizer.window": torch.hann_window(400), **_renamed(folder, _TO_NEMO)}


def nemo_config():
    return {
        "tokenizer": {"dir": "/gone", "type": "bpe", "model_path": "nemo:0a1b_tokenizer.model"},
        "preprocessor": {
            "_target_": MODULES + "AudioToMelSpectrogramPreprocessor",
            **{"window_size": 0.025, "features": 80, "n_fft": 512, "dither": 1e-5, "pad_to": 0},
        },
        "encoder": {
            "_target_": MODULES + "ConformerEncoder",
            **{"feat_in": 80, "n_layers": 3, "d_model": 32, "n_heads": 2, "ff_expansion_factor": 2},
            **{"subsampling": "dw_striding", "subsampling_factor": 8, "conv_kernel_size": 9},
            **{"subsampling_conv_channels": 8, "att_context_size": [-1, -1], "reduction": None},
        },
        "decoder": {"_target_": MODULES + "ConvASRDecoder"},
    }


def write_nemo(path, weights, config=None, mode="w", members=None):
    """`members` replace those of the archive, or with None remove them."""
    torch.save(weights, saved := io.BytesIO())
    usual = {
        "0a1b_tokenizer.model": sentencepiece_model(models.WORD_PIECES["parakeet"][:-1]),
        "model_config.yaml": yaml.safe_dump(config or nemo_config()).encode(),
        "model_weights.ckpt": saved.getvalue(),
    }
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in (usual | (members or {})).items():
            if content is not None:
                entry = tarfile.TarInfo(f"./{name}")
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return path
