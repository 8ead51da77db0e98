"""The graph of wav2vec 2.0, HuBERT, MMS, Omnilingual and WavLM."""

from __future__ import annotations

from typing import Any

import torch

from w2v_plugin.encoders.mms import AdaptedLayer
from w2v_plugin.encoders.wav2vec2 import EPSILON
from w2v_plugin.export.graph import layers
from w2v_plugin.export.graph.builder import Array
from w2v_plugin.export.graph.layers import layer_norm, linear, products

# The most frames that the extractor makes at once. Its first layer holds 6.5 MB for each second of
# audio, so a short stretch stays in the processor's cache.
_STRETCH = 25


def encode(network: Any, audio: Array) -> Array:
    """Maps samples, which are enough for a frame, to (T, D)."""
    sizes, encoder = network.architecture, network.w2v_model
    x = _extract(sizes, encoder.feature_extractor.conv_layers, audio)
    x = layer_norm(encoder.layer_norm, x) if sizes.feature_norm else x
    x = linear(encoder.post_extract_proj, x) if sizes.project else x
    conv, norm = encoder.encoder.pos_conv[0], encoder.encoder.layer_norm
    x = x + layers.grouped_convolution(x, conv.kernel(), conv.bias, conv.taps // 2).op("Gelu")
    x = x if sizes.pre_norm else layer_norm(norm, x)
    buckets = _buckets(encoder.rel_attn_embed, x.size()) if sizes.biased else None

    def attend(module: Any, x: Array) -> Array:
        if buckets is None:
            return layers.attention(module, x)
        return _gated_attention(module, x, encoder.rel_attn_embed.weight, buckets)

    for layer in network.layers:
        first, last = layer.self_attn_layer_norm, layer.final_layer_norm
        if sizes.pre_norm:
            x = x + attend(layer.self_attn, layer_norm(first, x))
            x = x + layers.feed_forward(layer.fc1, layer.fc2, layer_norm(last, x))
        else:
            x = layer_norm(first, x + attend(layer.self_attn, x))
            x = layer_norm(last, x + layers.feed_forward(layer.fc1, layer.fc2, x))
        if isinstance(layer, AdaptedLayer):
            adapter = layer.adapter_layer
            narrow = linear(adapter.linear_1, layer_norm(adapter.norm, x))
            x = x + linear(adapter.linear_2, narrow.op("Relu"))
    return layer_norm(norm, x) if sizes.pre_norm else x


def _extract(sizes: Any, blocks: Any, audio: Array) -> Array:
    """Runs the strided convolutions on stretches of equal length, which overlap a little."""
    first, (_, taps, stride) = blocks[0], sizes.conv_layers[0]
    frames = (audio.size() - sizes.receptive_field) // sizes.hop + 1
    count = (frames + (_STRETCH - 1)) // _STRETCH
    step = (frames + count - 1) // count * (sizes.hop // stride)  # in windows of the first layer
    overlap = (sizes.receptive_field - taps - sizes.hop) // stride + 1
    rows, weight, bias = layers.windows(audio, taps, stride), first[0].weight[:, 0], first[0].bias
    if sizes.extractor_norm == "group":
        rows = rows - rows.mean()
        scale = (_mean_squares(rows, weight, count) + EPSILON).op("Sqrt").op("Reciprocal")
        weight, bias = (scale * first[2].weight).transpose(1, 0) * weight, first[2].bias

    def extract(x: Array) -> Array:
        for block in blocks:
            conv, _, norm, _ = block
            x = products(x, weight, bias) if block is first else layers.strided_convolution(conv, x)
            x = (layer_norm(norm[1], x) if sizes.extractor_norm == "layer" else x).op("Gelu")
        return x

    places = (count.range() * step).unsqueeze(1) + (step + overlap).range()
    stretches = rows.pad(0, step)[places]
    return audio.builder.scan(extract, stretches).reshape(-1, sizes.feature_dim).slice(0, frames)


def _mean_squares(rows: Array, weight: torch.Tensor, count: Array) -> Array:
    """Returns the (1, channels) mean square of the first layer's output, in `count` parts.

    The windows' covariance would be less work, but float32 cannot hold it for upsampled audio.
    """
    total = rows.size()
    length = (total + count - 1) // count
    parts = rows.pad(0, count * length - total).reshape(count, length, weight.shape[1])

    def sum_squares(part: Array) -> Array:
        y = products(part, weight)
        return (y * y).op("ReduceSum", [0])  # ReduceSumSquare takes several times as long

    return rows.builder.scan(sum_squares, parts).op("ReduceSum", [0], keepdims=0) / total.to_float()


def _buckets(table: Any, frames: Array) -> Array:
    """Returns the (T, T) rows of WavLM's table."""
    farthest = table.starts[-1]
    offsets = torch.arange(-farthest, farthest + 1)
    buckets = torch.bucketize(offsets.abs(), torch.tensor(table.starts), right=True)
    places = layers.offsets(frames).op("Clip", -farthest, farthest) + farthest
    return frames.builder.op("Gather", buckets + table.count * (offsets > 0), places)


def _gated_attention(module: Any, x: Array, table: torch.Tensor, buckets: Array) -> Array:
    gates = module.gru_rel_pos_linear
    weight, bias = (part.unflatten(0, (2, 4)).sum(1) for part in (gates.weight, gates.bias))

    def score(query: Array, key: Array, inputs: Array, values: Array, constant: Array) -> Array:
        both = products(inputs, weight, bias).op("Sigmoid")
        gate = both.slice(0, 1, 1) * (both.slice(1, 2, 1) * constant - 1.0) + 2.0
        return products(query, key, gate * values[buckets])

    by_head = x.reshape(0, module.heads, -1).transpose(1, 0, 2)
    return layers.attention(module, x, score, by_head, table.t(), module.gru_rel_pos_const[0])
