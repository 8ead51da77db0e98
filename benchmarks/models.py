"""Pre-trained checkpoints in a peer's format, which we start from too."""

from __future__ import annotations

from pathlib import Path

from w2v_plugin.encoders.architecture import Wav2VecArchitecture

SMALL = Wav2VecArchitecture(
    conv_layers=((32, 10, 5), *[(32, 3, 2)] * 4, *[(32, 2, 2)] * 2),
    dim=128,
    ffn_dim=512,
    layers=2,
    heads=4,
)
THIN = Wav2VecArchitecture(
    tuple((8, taps, stride) for _, taps, stride in SMALL.conv_layers),
    dim=16,
    ffn_dim=32,
    heads=2,
    pos_kernel=16,
    pos_groups=2,
)
LARGE = Wav2VecArchitecture(
    extractor_norm="layer",
    conv_bias=True,
    pre_norm=True,
    dim=1024,
    ffn_dim=4096,
    layers=24,
    heads=16,
)
SMALL_TEXT = f"A random model of {SMALL.layers} layers of width {SMALL.dim}"


def write_pretrained(path: Path, source: str | Wav2VecArchitecture) -> Wav2VecArchitecture:
    """The encoder of `source`, or a random one of those sizes."""
    import torch

    from w2v_plugin.checkpoints.load import load_checkpoint
    from w2v_plugin.encoders.network import CtcNetwork
    from w2v_plugin.plugin import stock

    torch.manual_seed(0)
    if isinstance(source, Wav2VecArchitecture):
        sizes, weights = source, CtcNetwork(source, 1).state_dict()
    else:
        checkpoint = load_checkpoint(source)
        sizes, weights = checkpoint.architecture, checkpoint.weights
    stock.write_pretrained(path, sizes, weights)
    return sizes


def write_lowest_layers(folder: Path, source: str, layers: int) -> None:
    """A transformers folder, for an encoder that stock fairseq lacks."""
    from transformers import AutoFeatureExtractor, AutoModel

    model = AutoModel.from_pretrained(source, vocab_size=1)
    model.encoder.layers = model.encoder.layers[:layers]
    model.config.num_hidden_layers = layers
    model.save_pretrained(folder)
    AutoFeatureExtractor.from_pretrained(source).save_pretrained(folder)
