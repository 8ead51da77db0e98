"""Pre-trained checkpoints in stock fairseq's format, which both trainers start from."""

from __future__ import annotations

from pathlib import Path

from w2v_plugin.encoders.wav2vec2.config import Architecture

SMALL = Architecture(
    conv_layers=((32, 10, 5), *[(32, 3, 2)] * 4, *[(32, 2, 2)] * 2),
    dim=128,
    ffn_dim=512,
    layers=2,
    heads=4,
)
THIN = Architecture(
    tuple((8, taps, stride) for _, taps, stride in SMALL.conv_layers),
    dim=16,
    ffn_dim=32,
    heads=2,
    pos_kernel=16,
    pos_groups=2,
)
SMALL_TEXT = f"A random model of {SMALL.layers} layers of width {SMALL.dim}"


def write_pretrained(path: Path, source: str | Architecture) -> Architecture:
    """The encoder of `source`, or a random one of those sizes."""
    import torch
    from fairseq.models.wav2vec.wav2vec2 import Wav2Vec2Config
    from fairseq.tasks.audio_pretraining import AudioPretrainingConfig
    from omegaconf import OmegaConf

    from w2v_plugin.checkpoints import load_checkpoint
    from w2v_plugin.encoders.wav2vec2.model import CtcNetwork

    torch.manual_seed(0)
    if isinstance(source, Architecture):
        sizes, weights = source, CtcNetwork(source, 1).state_dict()
    else:
        checkpoint = load_checkpoint(source)
        sizes, weights = checkpoint.architecture, checkpoint.weights
    encoder = {
        name.removeprefix("w2v_model."): weight.contiguous()
        for name, weight in weights.items()
        if name.startswith("w2v_model.")
    }
    encoder.setdefault("mask_emb", torch.rand(sizes.dim))
    model = Wav2Vec2Config(
        _name="wav2vec2",
        conv_feature_layers=str(list(sizes.conv_layers)),
        extractor_mode="layer_norm" if sizes.extractor_norm == "layer" else "default",
        conv_bias=sizes.conv_bias,
        layer_norm_first=sizes.pre_norm,
        encoder_embed_dim=sizes.dim,
        encoder_ffn_embed_dim=sizes.ffn_dim,
        encoder_layers=sizes.layers,
        encoder_attention_heads=sizes.heads,
        conv_pos=sizes.pos_kernel,
        conv_pos_groups=sizes.pos_groups,
    )
    task = AudioPretrainingConfig(_name="audio_pretraining", data="", normalize=True, tpu=False)
    # Every key is written: stock applies a fine-tuning setting only where the file has its key,
    # and would otherwise train with its default dropouts.
    cfg = {
        name: OmegaConf.to_container(OmegaConf.structured(part), enum_to_str=True)
        for name, part in (("model", model), ("task", task))
    }
    history = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}}
    state = {
        "cfg": {**cfg, "criterion": None, "lr_scheduler": None},
        "model": encoder,
        "optimizer_history": [{**history, "num_updates": 0}],
        "extra_state": {"train_iterator": {"epoch": 1}},
    }
    torch.save(state, path)
    return sizes
