"""Parakeet and Granite on one whole clip, in a form that can be traced for every length.

Our networks take packed rows of a fixed length. transformers' take features, and pad a clip to
whole blocks. This runs our networks' weights on audio. Every large product is a matrix product, so
that it can be quantised, and the features are made in float64, so that they are not.

Arrays have no batch axis. T counts frames, D is the encoder's width, and W that of a head.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from w2v_plugin.encoders.log_mel import HOP
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.encoders.parakeet import distance_sinusoids


class OneClip(nn.Module):
    """Maps (1, samples), which are enough for a frame, to (1, T, symbols) logits.

    It transposes the network's matrices in place. The tracer would leave that to the graph for
    Granite's output layer, which is used twice, and the quantiser would then pass it over.
    """

    def __init__(self, network: CtcNetwork) -> None:
        super().__init__()
        self.network: Any = network
        for module in network.modules():
            if isinstance(module, nn.Linear):
                module.weight = nn.Parameter(module.weight.detach().t().contiguous())

    def forward(self, audio: Tensor) -> Tensor:
        sizes, samples = self.network.architecture, audio.shape[1]
        padded = F.pad(audio.double(), (0, _round_up(samples, sizes.hop) - samples))
        size = torch.full((1,), samples, dtype=torch.int64)
        features, _ = sizes.front_end(self.network.w2v_model.bank, padded, size)
        encode = {"parakeet": _parakeet, "granite": _granite}[sizes.family]
        x = encode(self.network, features[0].float(), samples // HOP)
        return _linear(self.network.proj, x)[None]


def _parakeet(network: Any, features: Tensor, windows: int) -> Tensor:
    sizes, subsampling = network.architecture, network.w2v_model.subsampling
    x = _first(features, windows)[None, None]  # (1, channels, steps, bands)
    for number, strided in enumerate(subsampling.strided):
        x = F.conv2d(x, strided.weight, strided.bias, 2, 1, groups=strided.groups)
        if number:
            pointwise = subsampling.pointwise[number - 1]
            x = F.conv2d(x, pointwise.weight.t()[..., None, None], pointwise.bias)
        x = F.relu(x)
    x = _linear(subsampling.linear, x[0].transpose(0, 1).flatten(1))
    x = x * sizes.dim**0.5 if sizes.scales_input else x
    sinusoids = distance_sinusoids(x[None])
    for layer in network.layers:
        own = layer.self_attn
        distances = _linear(own.relative_k_proj, sinusoids).unflatten(1, (sizes.heads, -1))
        x = _layer(layer, x, x.shape[0], distances.permute(1, 2, 0), own.bias_u, own.bias_v)
    return x


def _granite(network: Any, features: Tensor, windows: int) -> Tensor:
    sizes, encoder = network.architecture, network.w2v_model
    x = _linear(encoder.input_linear, _first(features, (windows + 1) // 2))
    for number, layer in enumerate(network.layers):
        if number == sizes.middle:
            x = x + _linear(encoder.out_mid, _linear(network.proj, x).softmax(-1))
        block = torch.sym_min(x.shape[0], sizes.block)
        rows = sizes.distances + block - 1 - torch.arange(2 * block - 1)
        x = _layer(layer, x, block, layer.self_attn.rel_pos_emb.weight[rows].t())
    return x


def _layer(layer: Any, x: Tensor, *for_attention: Any) -> Tensor:
    """Computes `ConformerLayer.transform`."""
    x = x + 0.5 * _feed_forward(layer.feed_forward1, layer.norm_feed_forward1(x))
    x = x + _attention(layer.self_attn, layer.norm_self_att(x), *for_attention)
    filtered = _convolution(layer.conv, layer.norm_conv(x))
    if layer.halves:  # an odd frame at the end is dropped
        even = 2 * torch.arange(x.shape[0] // 2)
        x, filtered = (x[even] + x[even + 1]) / 2, _first(filtered, x.shape[0] // 2)
    x = x + filtered
    return layer.norm_out(x + 0.5 * _feed_forward(layer.feed_forward2, layer.norm_feed_forward2(x)))


def _attention(own: Any, x: Tensor, block: int, distances: Tensor, *query_biases: Tensor) -> Tensor:
    """Attends within blocks of frames, of which the last may be short.

    `distances` is (W, 2 * block - 1), or that for each head, from a query's place less its key's of
    `block - 1` down. `query_biases`, if any, are added to the queries for the keys and for those.
    """
    frames, place = x.shape[0], torch.arange(block)
    numbers = block * torch.arange((frames + block - 1) // block)[:, None] + place
    query, key, value = (  # (blocks, heads, block, W)
        _linear(part, x)
        .unflatten(1, (own.heads, -1))[numbers.clamp(max=frames - 1)]
        .transpose(1, 2)
        for part in (own.q_proj, own.k_proj, own.v_proj)
    )
    for_keys, for_distances = [query + bias[:, None] for bias in query_biases] or (query, query)
    columns = (block - 1 - place[:, None] + place).expand(*query.shape[:2], -1, -1)
    scores = for_keys @ key.transpose(2, 3) + (for_distances @ distances).gather(3, columns)
    mask = torch.where(numbers < frames, 0.0, -torch.inf)[:, None, None]
    mixed = (scores * query.shape[3] ** -0.5 + mask).softmax(-1) @ value
    return _linear(own.out_proj, _first(mixed.transpose(1, 2).reshape(-1, x.shape[1]), frames))


def _convolution(own: Any, x: Tensor) -> Tensor:
    values, gates = _linear(own.pointwise1, x).chunk(2, -1)
    taps = own.depthwise_conv.weight
    image = (values * gates.sigmoid()).t()[None, :, None]  # ONNX Runtime is slow in one dimension
    reach = (0, taps.shape[2] // 2)
    bias = own.depthwise_conv.bias
    y = F.conv2d(image, taps[:, :, None], bias, (1, own.stride), reach, groups=taps.shape[0])
    return _linear(own.pointwise2, own.pointwise2.activation(own.norm(y[0, :, 0].t())))


def _feed_forward(own: Any, x: Tensor) -> Tensor:
    return _linear(own.linear2, own.linear2.activation(_linear(own.linear1, x)))


def _linear(own: Any, x: Tensor) -> Tensor:
    y = x @ own.weight
    return y if own.bias is None else y + own.bias


def _first(x: Tensor, count: int) -> Tensor:
    """Returns `x[:count]`. The tracer cannot prove that a slice is that long."""
    return x[torch.arange(count)]


def _round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step
