"""Each back end's kernels against torch's plain operations in float64."""

import builtins

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from w2v_plugin import InputError
from w2v_plugin.backends import backend_of, open_backend

SEGMENTS = torch.tensor([[1] * 5 + [0] + [2] * 7 + [0] * 3, [1] * 15 + [0]])


def assert_agree(ours, plain, device, *shapes):
    """In the result, and in the gradient of each random input."""
    torch.manual_seed(0)
    inputs, results = [torch.randn(shape) for shape in shapes], []
    for function, moved in (
        (ours, [x.to(device) for x in inputs]),
        (plain, map(torch.Tensor.double, inputs)),
    ):
        leaves = [x.detach().requires_grad_() for x in moved]
        y = function(*leaves)
        weights = torch.linspace(-1, 2, y.numel()).view(y.shape).to(y)
        outputs = [y, *torch.autograd.grad((y * weights).sum(), leaves)]
        backend_of(y.device).finish_step()
        results.append([x.double() for x in backend_of(y.device).to_host(outputs)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-4)


def plain_attention(query, key, value):
    same = (SEGMENTS[:, :, None] == SEGMENTS[:, None])[:, None]
    scores = torch.einsum("rqhw,rkhw->rhqk", query, key) / query.shape[3] ** 0.5
    return torch.einsum("rhqk,rkhw->rqhw", scores.masked_fill(~same, -np.inf).softmax(-1), value)


def attention_on(device, p=0.0):
    kernels = backend_of(device).kernels
    mask = kernels.attention_mask(SEGMENTS.to(device), torch.float32)
    return lambda *parts: kernels.attend(*parts, mask, p)


def test_attention(device):
    assert_agree(attention_on(device), plain_attention, device, *[(2, 16, 3, 4)] * 3)


def test_attention_a_few_heads_at_a_time(xla, monkeypatch):
    from w2v_plugin.backends.xla import kernels

    monkeypatch.setattr(kernels, "_MOST_SCORES", 2 * 2 * 16**2)
    assert kernels.heads_at_once(2, 16, 5) == 2
    assert_agree(attention_on(xla), plain_attention, xla, *[(2, 16, 5, 4)] * 3)


def test_attention_drops_the_same_weights_forwards_and_backwards(xla):
    """With the identity for values the result is the weights, from which the mask can be read."""
    backend, identity = backend_of(xla), torch.eye(16)[None, :, None].expand(2, 16, 3, 16)

    def ours(*parts):
        with backend.seeded(backend.seed(5)):
            return attention_on(xla, 0.25)(*parts)

    kept = ours(*(x.to(xla) for x in (0 * identity, 0 * identity, identity))).cpu() > 0

    def plain(query, key, value):
        weights = plain_attention(query, key, identity.double()) * kept / 0.75
        return torch.einsum("rqhk,rkhw->rqhw", weights, value)

    assert 0.68 < kept[1, :15, :, :15].float().mean() < 0.82
    assert_agree(ours, plain, xla, *[(2, 16, 3, 16)] * 3)


@pytest.mark.parametrize("p", [0.0, 0.25])
def test_activated_linear(device, p):
    backend, shape = backend_of(device), (2, 300, 512)  # several blocks, and a weight for oneDNN

    def ours(*tensors):
        with backend.seeded(backend.seed(3)):
            return backend.kernels.activated_linear(*tensors, F.gelu, p)

    with backend.seeded(backend.seed(3)):
        ones = torch.ones(shape).to(device)
        mask = (backend.kernels.dropout(ones, p) if p else ones).cpu()
    assert (mask == 0).float().mean() == pytest.approx(p, abs=0.005)

    def plain(x, weight, bias):
        return F.linear(F.gelu(x) * mask, weight, bias)

    scaled = [lambda *x, f=f: f(*x) / 100 for f in (ours, plain)]
    assert_agree(*scaled, device, shape, (128, 512), (128,))


@pytest.mark.parametrize("stride,groups,taps", [(2, 1, 3), (1, 2, 6)])
def test_convolution(device, stride, groups, taps, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def ours(*tensors):
        return backend_of(device).kernels.convolve(*tensors, stride, groups)

    def plain(x, weight, bias):
        return F.conv1d(x.transpose(1, 2), weight, bias, stride, groups=groups).transpose(1, 2)

    assert_agree(ours, plain, device, (2, 21, 4), (6, 4 // groups, taps), (6,))


def test_xlas_random_numbers_are_uniform_and_unrelated(xla):
    backend, draws = backend_of(xla), []
    for seed in (0, 1, 0):
        with backend.seeded(backend.seed(seed)):
            draws += [backend.kernels.uniform((4, 200, 100), xla).cpu().numpy() for _ in range(2)]
    assert np.array_equal(draws[:2], draws[4:])
    x = draws[0]
    counts = np.histogram(x, 100, (0, 1))[0]
    assert x.max() < 1 and 60 < ((counts - 800) ** 2 / 800).sum() < 150  # chi-squared, of 99
    for other in (*draws[1:4], *(np.roll(x, 1, axis) for axis in range(3))):
        assert abs(np.corrcoef(x.ravel(), other.ravel())[0, 1]) < 4 / x.size**0.5


def test_a_later_trace_sees_what_a_replay_wrote(xla):
    backend = backend_of(xla)
    weight = backend.place(torch.nn.Parameter(torch.ones(2, 3).to(xla)))

    @torch.no_grad()
    def add(x):
        weight.add_(x.sum())
        return [weight[:, 0].sum() + weight.detach().sum()]

    replay = backend.capture(add, [weight])
    results = [replay(backend.upload(torch.ones(size)))[0] for size in (1, 1, 2, 1, 2)]
    assert [float(x) for x in backend.to_host(results)] == [8 * n for n in (2, 3, 5, 6, 8)]


def test_a_function_that_a_replay_would_freeze_is_traced(xla, caplog):
    backend = backend_of(xla)
    draw = backend.capture(lambda x: [x + torch.rand(4, device=xla)], [])
    first, second = (backend.to_host(draw(backend.upload(torch.zeros(4))))[0] for _ in range(2))
    assert not torch.equal(first, second) and "traced anew" in caplog.text


def test_a_missing_libpython_is_explained(monkeypatch):
    def failing(name, *rest, real=builtins.__import__):
        if name.startswith("w2v_plugin.backends.xla"):
            raise ImportError("libpython3.11.so.1.0: cannot open shared object file")
        return real(name, *rest)

    monkeypatch.setattr(builtins, "__import__", failing)
    with pytest.raises(InputError, match="LD_LIBRARY_PATH"):
        open_backend("xla")


def test_a_long_filter_over_few_channels_is_right_in_bf16():
    torch.manual_seed(0)
    x, weight, backend = torch.randn(1, 300, 16), torch.randn(16, 8, 16), open_backend("cpu")
    with backend.autocast(torch.bfloat16):
        found = backend.kernels.convolve(x, weight, None, groups=2)
    exact = torch.conv1d(x.double().transpose(1, 2), weight.double(), groups=2).transpose(1, 2)
    assert found.dtype == torch.bfloat16 and (found - exact).norm() < 0.01 * exact.norm()


@torch.no_grad()
def test_a_fixed_weight_gives_the_same_products_in_both_precisions():
    kernels, generator = open_backend("cpu").kernels, torch.Generator().manual_seed(0)
    sizes = (2, 5, 256), (300, 256), (300,)
    x, weight, bias = (torch.randn(size, generator=generator) for size in sizes)
    exact = F.linear(x.double(), weight.double(), bias.double())
    kernels.fix_weights([weight, bias])
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            rounded = kernels.linear(x, weight, bias)
        assert rounded.dtype == torch.bfloat16 and (rounded - exact).abs().max() < 0.5
    assert (kernels.linear(x, weight, bias) - exact).abs().max() < 1e-3
