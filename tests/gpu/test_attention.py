"""Attention in blocks against the dense path, and what keeps the dense path exact on a GPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ctc.test_loss import PROPERTY
from tests.support import tiny_architecture
from w2v_plugin.backends import flex, kernels_for
from w2v_plugin.backends.biases import BandBias, GatedBias
from w2v_plugin.backends.cuda import CudaKernels
from w2v_plugin.backends.kernels import Kernels
from w2v_plugin.batching.batch import collate_audio, lay_out
from w2v_plugin.batching.packing import Shape, pack
from w2v_plugin.batching.shapes import Hardware, computed_blocks, plan_shapes
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.encoders.network import CtcNetwork, checkpoint_layers
from w2v_plugin.nn.layout import Layout
from w2v_plugin.nn.regularisation import Regularisation

SIZES = tiny_architecture()


def random_segments(rng, frames):
    """Clips that end on, before and after the blocks' edges. The last row is empty."""
    rows = [[], [], []]
    for row in rows[:2]:
        while (room := frames - sum(row) - len(row) - 1) > 0 and rng.random() < 0.9:
            row.append(min(room, int(rng.choice([1, 126, 127, 128, 256, rng.integers(1, 500)]))))
    placed = lay_out(rows, Shape(3, frames, max(1, *map(len, rows)), 1), SIZES)
    return Layout.of(*map(torch.from_numpy, placed), frames).segments()


def expanded(counts, lists):
    """(R, B, B): how often each block is listed."""
    listed = torch.arange(lists.shape[-1]) < counts[..., None]
    return torch.zeros_like(lists).scatter_add(-1, lists.long(), listed.int())[:, 0]


@settings(PROPERTY, max_examples=100)
@given(seed=st.integers(0, 2**31), frames=st.sampled_from([129, 256, 300, 704, 1280]))
def test_the_lists_hold_exactly_the_blocks_with_a_pair_of_one_clip(seed, frames):
    segments = random_segments(np.random.default_rng(seed), frames)
    mask = flex.block_mask(flex.blocks_of(segments), frames)
    same = F.pad(segments[:, :, None] == segments[:, None], (0, -frames % 128) * 2)
    tiles = same.unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
    some, every = tiles.any(4).any(2), tiles.all(4).all(2)
    for axis, turn in (("kv", lambda x: x), ("q", lambda x: x.mT)):  # forward, and backward
        mixed, full = (
            turn(expanded(getattr(mask, f"{kind}_num_blocks"), getattr(mask, f"{kind}_indices")))
            for kind in (axis, f"full_{axis}")
        )
        assert torch.equal(mixed + full, some.int()) and torch.equal(full, every.int())


@settings(PROPERTY, max_examples=25)
@given(seed=st.integers(0, 2**31), width=st.sampled_from([300, 640, 1280]))
def test_the_planner_prices_the_blocks_that_flex_computes(seed, width):
    frames = np.random.default_rng(seed).choice([1, 60, 126, 127, 128, 255, 299], 12)
    shape = Shape(2, width, 4, 1)
    packing, listed = pack(frames, 0 * frames, [shape], SIZES.gap, seed), []
    for batch in range(len(packing)):
        rows = [frames[row].tolist() for row in packing[batch][1]]
        placed = map(torch.from_numpy, lay_out(rows, shape, SIZES))
        mixed, _, full, *_ = flex.blocks_of(Layout.of(*placed, width).segments()).lists
        listed += ((mixed + full).sum((1, 2)) / mixed.shape[2] ** 2).tolist()[: len(rows)]
    assert computed_blocks(packing, frames, SIZES.gap, flex.BLOCK) == pytest.approx(listed)


def test_rows_are_long_with_flex_and_short_without():
    frames = np.random.default_rng(0).integers(50, 750, 600)
    arguments = frames, frames // 4, 10000, Wav2VecArchitecture()
    dear = Hardware(16, attention_price=CudaKernels.dense_attention_price)
    (skipping,), (dense,) = (
        plan_shapes(*arguments, hardware=Hardware(128, block=block)) for block in (128, 0)
    )
    assert skipping.frames > dense.frames
    assert plan_shapes(*arguments, hardware=dear)[0].frames < 1.1 * frames.max()
    assert plan_shapes(*arguments, 3, hardware=dear)[0].frames < 0.6 * frames.max()


@pytest.mark.parametrize("how", ["eager", "checkpointed", "traced"])
def test_a_network_gives_the_dense_paths_results_and_gradients(tuned, how, monkeypatch):
    torch.manual_seed(0)
    rng, shape = np.random.default_rng(0), Shape(3, 300, 3, 1)
    rows = [
        [rng.normal(0, 1, n).astype(np.float32) for n in row]
        for row in ([41000, 400, 50000], [90000])
    ]
    audio = collate_audio(rows, shape, SIZES, False)
    network = CtcNetwork(SIZES, 8, Regularisation()).to(tuned)
    for layer in network.layers:  # so that attention matters
        layer.self_attn.q_proj.weight.data *= 30
        layer.self_attn.v_proj.weight.data *= 30
    used = Layout.of(audio.starts, audio.lengths, shape.frames).used.to(tuned)
    upstream = torch.randn(3, 300, 8, device=tuned)[used]

    def results():
        logits = network(audio)[used]
        return logits, torch.autograd.grad(logits, network.trained_weights(False), upstream)

    expected, kernels = results(), kernels_for(used)
    kernels.flex_shapes = {(3, 300)}
    monkeypatch.setattr(type(kernels), "attend", None)
    if how == "checkpointed":
        checkpoint_layers(network.layers)
    elif how == "traced":  # on a CPU Inductor has no backward pass for flex
        backend = "aot_eager" if tuned.type == "cpu" else "inductor"
        for owner, name in network.regions():
            region = getattr(owner, name)
            setattr(owner, name, torch.compile(region, fullgraph=True, backend=backend))
    tolerance = 1e-4 if tuned.type == "cpu" else 1e-3
    torch.testing.assert_close(results(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_kernel_that_follows_the_lists_gives_the_dense_result(tuned):
    segments = random_segments(np.random.default_rng(1), 704).to(tuned)
    inputs = [torch.randn(3, 704, 2, 16, device=tuned) for _ in range(3)]
    kernels, blocks = kernels_for(segments), flex.blocks_of(segments)
    expected = kernels.attend(*inputs, kernels.attention_mask(segments, torch.float32), 0.0)
    torch.testing.assert_close(flex.compiled()(*inputs, blocks), expected, rtol=0, atol=1e-4)
    blocks.lists[0][0, 0, 1] = 0
    assert not torch.allclose(flex.compiled()(*inputs, blocks), expected, atol=1e-2)


def test_cudnn_is_never_offered_a_masked_attention(monkeypatch):
    offered, attend = [], F.scaled_dot_product_attention

    def spy(*arguments):
        offered.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments)

    kernels, x = CudaKernels(), torch.randn(1, 64, 2, 16)
    mask = kernels.attention_mask(torch.zeros(1, 64), x.dtype)
    traced = torch.compile(kernels.attend, fullgraph=True, backend="aot_eager")(x, x, x, mask, 0.0)
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    torch.testing.assert_close(kernels.attend(x, x, x, mask, 0.0), traced)
    assert offered == [False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("in_blocks", [False, True])
def test_gradients_are_finite_where_cudnn_is_reported_to_fail(cuda, in_blocks):
    """Rows of 64 frames more than a multiple of 128, whose scores are all near -200."""
    query, key, value = (torch.randn(2, 192, 12, 64, device=cuda).bfloat16() for _ in range(3))
    inputs = [x.requires_grad_() for x in (query + 5, key - 5, value)]
    segments, kernels = (torch.arange(192, device=cuda) // 100).repeat(2, 1), kernels_for(query)
    if in_blocks:
        mixed = kernels.attend_in_blocks(*inputs, flex.blocks_of(segments), None)
    else:
        mixed = kernels.attend(*inputs, kernels.attention_mask(segments, query.dtype), 0.0)
    gradients = torch.autograd.grad(mixed.sum(), inputs)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_the_first_convolution_stays_exact_under_tf32(monkeypatch):
    def rounded(x):
        return (x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)

    kernels, samples, weight = CudaKernels(), torch.randn(2, 400), torch.randn(8, 10)
    exact = kernels.filter(samples.double(), weight.double(), 5)
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: rounded(a).matmul(rounded(b)))
    assert (kernels.filter(samples, weight, 5) - exact).abs().max() > 1e-3
    kernels.rounds_fp32_products = True
    assert (kernels.filter(samples, weight, 5) - exact).abs().max() < 2e-5
    monkeypatch.undo()
    gradients = [
        torch.autograd.grad(k.filter(samples, weight.requires_grad_(), 5).square().sum(), weight)
        for k in (kernels, CudaKernels())
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["band", "gated"])
def test_a_score_function_is_compiled_whole(tuned, kind):
    """On a CPU Inductor builds the forward pass alone, and the backward pass is only traced."""
    segments = random_segments(np.random.default_rng(1), 300).to(tuned)
    blocks = flex.blocks_of(segments)
    sizes = [(3, 300, 2, 16)] * 3 + [(3, 300, 2, 9 if kind == "band" else 1), (2, 599)]
    *inputs, by_query, table = (torch.randn(x, device=tuned, requires_grad=True) for x in sizes)
    bias = BandBias(F.pad(by_query, (1, 0)), 6) if kind == "band" else GatedBias(by_query, table)
    leaves = [*inputs, by_query, *[table] * (kind == "gated")]
    backend = "aot_eager" if tuned.type == "cpu" else "inductor"
    found = torch.compile(flex.attend, fullgraph=True, backend=backend)(*inputs, blocks, bias)
    expected = Kernels().attend_biased(*inputs, segments, 0.0, bias)
    results = [  # both share the bias's graph, and a compiled backward pass may not retain it
        (x, torch.autograd.grad(x.square().sum(), leaves, retain_graph=x is expected))
        for x in (expected, found)
    ]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    with torch.no_grad():
        detached = [x.detach() for x in inputs]
        bias = bias._replace(by_query=bias.by_query.detach())
        built = flex.compiled()(*detached, blocks, bias)
    torch.testing.assert_close(built, expected.detach(), rtol=0, atol=1e-3)
