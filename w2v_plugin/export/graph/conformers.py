"""The graphs of Parakeet, Granite and w2v-BERT, from their log-mel features on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from w2v_plugin.encoders.parakeet import sinusoid_rates
from w2v_plugin.export.graph import layers
from w2v_plugin.export.graph.builder import Array
from w2v_plugin.export.graph.layers import layer_norm, linear, products

# Parakeet and Granite


def parakeet(network: Any, features: Array) -> Array:
    sizes, subsampling = network.architecture, network.w2v_model.subsampling
    x = features.unsqueeze(0, 1)  # (1, channels, steps, bands)
    for number, conv in enumerate(subsampling.strided):
        x = x.op("Conv", conv.weight, conv.bias, strides=(2, 2), pads=(1,) * 4, group=conv.groups)
        if number:
            pointwise = subsampling.pointwise[number - 1]
            x = x.op("Conv", pointwise.weight[..., None, None], pointwise.bias)
        x = x.op("Relu")
    x = linear(subsampling.linear, x[0].transpose(1, 0, 2).op("Flatten"))
    x = x * sizes.dim**0.5 if sizes.scales_input else x
    last = x.size() - 1
    angles = (last - (last * 2 + 1).range()).to_float().unsqueeze(1, 2)
    angles = angles * sinusoid_rates(sizes.dim)[:, None]
    sinusoids = angles.op("Sin").op("Concat", angles.op("Cos"), axis=2).op("Flatten")
    columns = layers.offsets(x.size()) + last
    for layer in network.layers:
        x = _layer(layer, x, partial(_sinusoid_attention, sinusoids=sinusoids, columns=columns))
    return x


def _sinusoid_attention(module: Any, x: Array, sinusoids: Array, columns: Array) -> Array:
    def score(query: Array, key: Array, distances: Array, u: Array, v: Array) -> Array:
        by_distance = products(query + v, distances).op("GatherElements", columns, axis=1)
        return products(query + u, key, by_distance)

    width = module.bias_u.shape[1]
    distances = linear(module.relative_k_proj, sinusoids).reshape(0, -1, width).transpose(1, 0, 2)
    biases = (bias * width**-0.5 for bias in (module.bias_u, module.bias_v))
    return layers.attention(module, x, score, distances, *biases)


def granite(network: Any, features: Array) -> Array:
    sizes, encoder = network.architecture, network.w2v_model
    x = linear(encoder.input_linear, features)
    for number, layer in enumerate(network.layers):
        if number == sizes.middle:
            x = x + linear(encoder.out_mid, linear(network.proj, x).op("Softmax"))
        x = _layer(layer, x, partial(_block_attention, sizes=sizes))
    return x


def _block_attention(module: Any, x: Array, sizes: Any) -> Array:
    """Attends within blocks of frames, of which the last may be short."""
    frames = x.size()
    block = frames.op("Min", sizes.block)
    places = (((frames + block - 1) // block).range() * block).unsqueeze(1) + block.range()
    query, key, value = (  # (H, blocks, block, W)
        part.op("Gather", places.op("Min", frames - 1), axis=1)
        for part in layers.project_heads(module, x)
    )
    rows = (block - (block * 2 - 1).range()) + (sizes.distances - 1)
    distances = x.builder.op("Gather", module.rel_pos_emb.weight, rows).transpose(1, 0)
    scores = query @ key.transpose(0, 1, 3, 2)
    columns = (layers.offsets(block) + (block - 1)).op("Expand", scores.op("Shape"))
    scores = scores + (query @ distances).op("GatherElements", columns, axis=3)
    mask = places.op("Less", frames).op("Where", 0.0, -torch.inf).unsqueeze(1)
    mixed = ((scores + mask).op("Softmax") @ value).reshape(0, -1, sizes.dim // sizes.heads)
    return layers.join_heads(module, mixed.slice(0, frames, 1))


def _layer(layer: Any, x: Array, attend: Callable[[Any, Array], Array]) -> Array:
    """Computes `ConformerLayer.transform`."""

    def half_step(module: Any, norm: Any, x: Array) -> Array:
        return x + layers.feed_forward(module.linear1, module.linear2, layer_norm(norm, x)) * 0.5

    x = half_step(layer.feed_forward1, layer.norm_feed_forward1, x)
    x = x + attend(layer.self_attn, layer_norm(layer.norm_self_att, x))
    filtered = _convolution(layer.conv, layer_norm(layer.norm_conv, x))
    if layer.halves:  # an odd frame at the end is dropped
        pairs = x.size() // 2
        even = pairs.range() * 2
        x, filtered = (x[even] + x[even + 1]) * 0.5, filtered.slice(0, pairs)
    x = half_step(layer.feed_forward2, layer.norm_feed_forward2, x + filtered)
    return layer_norm(layer.norm_out, x)


def _convolution(module: Any, x: Array) -> Array:
    """Computes the convolution block, with its batch norm folded into the taps."""
    conv, norm = module.depthwise_conv, module.norm
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    taps, bias = conv.weight * scale[:, None, None], norm(0 if conv.bias is None else conv.bias)
    x = layers.glu(linear(module.pointwise1, x), len(taps))
    x = layers.grouped_convolution(x, taps, bias, taps.shape[2] // 2, module.stride)
    return linear(module.pointwise2, layers.activate(module.pointwise2, x))


# w2v-BERT


def w2v_bert(network: Any, features: Array) -> Array:
    sizes, encoder = network.architecture, network.w2v_model
    # Silent bands are nearly equal, and ONNX Runtime 1.22's norm rounds their variance away.
    centred = features - features.op("ReduceMean", [1])
    x = linear(encoder.post_extract_proj, layer_norm(encoder.layer_norm, centred))
    columns = layers.offsets(x.size()).op("Clip", -sizes.left, sizes.right) + sizes.left
    for layer in network.layers:
        x = x + _feed_forward(layer.ffn1, layer_norm(layer.ffn1_layer_norm, x)) * 0.5
        x = x + _band_attention(layer.self_attn, layer_norm(layer.self_attn_layer_norm, x), columns)
        x = x + _causal_convolution(layer.conv_module, x)
        x = x + _feed_forward(layer.ffn2, layer_norm(layer.ffn2_layer_norm, x)) * 0.5
        x = layer_norm(layer.final_layer_norm, x)
    for layer in encoder.adapter:
        attended = _halve(layer.self_attn_conv, layer_norm(layer.self_attn_layer_norm, x))
        x = _halve(layer.residual_conv, layer_norm(layer.residual_layer_norm, x))
        x = x + layers.attention(layer.self_attn, attended)
        x = x + _feed_forward(layer.ffn, layer_norm(layer.ffn_layer_norm, x))
    return x


def _feed_forward(module: Any, x: Array) -> Array:
    return layers.feed_forward(module.intermediate_dense, module.output_dense, x)


def _band_attention(module: Any, x: Array, columns: Array) -> Array:
    def score(query: Array, key: Array) -> Array:
        by_distance = products(query, module.distance_embedding.weight)
        return products(query, key, by_distance.op("GatherElements", columns, axis=1))

    return layers.attention(module, x, score)


def _causal_convolution(module: Any, x: Array) -> Array:
    taps = module.depthwise_conv.weight
    x = layers.glu(linear(module.pointwise_conv1, layer_norm(module.layer_norm, x)), len(taps))
    x = layers.grouped_convolution(x, taps, None, taps.shape[2] - 1)
    x = layers.activate(module, layer_norm(module.depthwise_layer_norm, x))
    return linear(module.pointwise_conv2, x)


def _halve(conv: Any, x: Array) -> Array:
    return layers.glu(layers.strided_convolution(conv, x.pad(1, 1)), conv.in_channels)
