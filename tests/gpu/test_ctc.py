"""The Triton CTC against torch's in float64."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.ctc.test_loss import PROPERTY, agree, problem, run
from w2v_plugin.ctc import ctc_loss, packed
from w2v_plugin.ctc.packed import PackedTargets, packed_ctc_loss

TARGET = 5e-5


@pytest.fixture
def device(tuned, monkeypatch):
    """Neither road to torch's own kernel is open."""
    assert packed.back_end(tuned) == "triton"
    monkeypatch.setattr("w2v_plugin.ctc.F", None)
    monkeypatch.setattr(packed, "native_loss_and_gradient", None)
    return tuned


@settings(PROPERTY, max_examples=15)
@given(seed=st.integers(0, 2**31))
def test_packed_clips_of_random_sizes(device, seed):
    rng = np.random.default_rng(seed)
    symbols = int(rng.choice([2, 3, 7, 40]))
    blank = int(rng.integers(symbols))
    logits = torch.from_numpy(rng.normal(0, rng.choice([0.1, 2, 20]), (2, 30, symbols))).float()
    targets = PackedTargets(torch.full((2, 24), -1), *torch.zeros(3, 2, 3).long())
    weights, exact = torch.from_numpy(rng.uniform(-1, 1, (2, 3))), logits.double().requires_grad_()
    expected = torch.zeros(2, 3, dtype=torch.float64) + 0 * exact.sum()
    for row in range(2):
        start = 0
        for slot in range(rng.integers(4)):
            length = int(rng.integers(1, 11))
            labels = torch.from_numpy(rng.integers(symbols - 1, size=rng.integers(length // 2 + 2)))
            labels += labels >= blank
            if rng.random() < 0.85:  # the rest have no loss
                first = int(targets.counts[row].sum())
                targets.labels[row, first : first + len(labels)] = labels
                targets.counts[row, slot], targets.lengths[row, slot] = len(labels), length
                own = exact[row, start : start + length].log_softmax(-1)
                sizes = [length], [len(labels)]
                expected[row, slot] = F.ctc_loss(own, labels, *sizes, blank, "sum", True)
            targets.starts[row, slot] = start
            start += length
        logits[row, start:] = math.nan  # unused frames may hold anything
    (expected * weights).sum().backward()

    logits = logits.to(device).requires_grad_()
    losses = packed_ctc_loss(logits, targets, blank, zero_infinity=True, normalize=True)
    (losses * weights.float().to(device)).sum().backward()
    torch.testing.assert_close(losses.cpu(), expected.float())
    torch.testing.assert_close(logits.grad.cpu(), exact.grad.float(), rtol=0, atol=TARGET)


@pytest.mark.parametrize(
    "frames,labels,symbols,blank",
    [
        (1, 0, 6, 0),
        (1, 1, 6, 5),
        (70, 31, 2, 1),  # nothing but repeats, and as many as a warp has lanes for
        (70, 32, 5, 2),
        (9, 4, 10_000, 9_999),
        (300, 80, 32, 0),
        pytest.param(3000, 700, 32, 0, marks=pytest.mark.slow),
    ],
)
def test_the_public_loss(device, frames, labels, symbols, blank):
    logits, targets, lengths, counts = problem(frames, labels, 2, symbols, blank)
    lengths[1] = min(frames, 5)
    options = {"blank": blank, "reduction": "none", "atol": TARGET}
    agree(ctc_loss, logits, targets, lengths, counts, device=device, **options)


@pytest.mark.slow
def test_joined_targets_lengths_on_the_device_and_compiling(device):
    logits, targets, lengths, counts = problem(12, 5)
    joined = torch.cat([row[:count] for row, count in zip(targets, counts, strict=True)])
    agree(ctc_loss, logits, joined.int(), lengths.tolist(), counts.tolist(), device=device)
    agree(ctc_loss, logits[:, 0], targets[0], lengths[0], counts[0], device=device)
    compiled = torch.compile(ctc_loss, fullgraph=True, dynamic=True)

    def on_device(log_probs, *rest):
        return compiled(log_probs, *(x.to(device) for x in rest))

    found = run(on_device, logits, joined, lengths, counts, device=device)
    expected = run(F.ctc_loss, logits, targets, lengths, counts)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_impossible_and_broken_clips_affect_themselves_alone(device, zero_infinity):
    logits, targets, lengths, counts = problem(10, 5, batch=7)
    targets[2], counts[2], lengths[2] = 1, 5, 8  # five repeats need nine frames
    counts[3], lengths[3] = 5, 2
    counts[4], lengths[4] = 1, 0
    logits[2, 5], logits[:, 6, 3], targets[6], counts[6] = math.nan, -math.inf, 1, 2
    arguments, options = (targets, lengths, counts), {"zero_infinity": zero_infinity}
    loss, gradient = run(ctc_loss, logits, *arguments, device=device, reduction="none", **options)
    assert loss[2:5].tolist() == [0 if zero_infinity else math.inf] * 3 and loss[5].isnan()
    assert gradient[0, 2:4].eq(0).all() if zero_infinity else gradient[0, 2:4].isnan().all()
    # torch's own gradient is NaN where a symbol has no probability.
    exact = logits.double().clamp(min=-1e4)
    expected, exact_gradient = run(F.ctc_loss, exact, *arguments, reduction="none")
    sound = [0, 1, 6]
    torch.testing.assert_close(loss[sound], expected[sound].float())
    torch.testing.assert_close(gradient[:, sound], exact_gradient[:, sound].float())


def test_what_is_out_of_range_is_refused_on_the_host_and_nan_on_the_device(device):
    logits, targets, lengths, counts = (x.to(device) for x in problem(6, 2))
    with pytest.raises(ValueError, match="input_lengths"):
        ctc_loss(logits, targets, [7, 1, 1, 1], counts)
    with pytest.raises(ValueError, match="sum of target_lengths"):
        ctc_loss(logits, targets[0], lengths, [1, 1, 1, 0])
    targets[0, 1], lengths[1], counts[2], counts[3] = 6, 7, 3, 0
    rows = PackedTargets(targets, counts[:, None], 0 * lengths[:, None], lengths[:, None])
    losses = packed_ctc_loss(logits.transpose(0, 1), rows, normalize=True)
    assert losses[:, 0].isnan().tolist() == [True, True, True, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_summed_in_fp32(device, dtype):
    logits, targets, lengths, counts = problem(40, 12, batch=2)
    rows = PackedTargets(targets, counts[:, None], 0 * lengths[:, None], lengths[:, None])
    rounded = logits.to(device, dtype).requires_grad_()
    losses = packed_ctc_loss(rounded.transpose(0, 1), rows, normalize=True)[:, 0]
    losses.sum().backward()
    exact = rounded.detach().cpu().double()
    expected, gradient = run(F.ctc_loss, exact, targets, lengths, counts, reduction="none")
    torch.testing.assert_close(losses.cpu(), expected.float())
    torch.testing.assert_close(rounded.grad.cpu().double(), gradient, rtol=2**-7, atol=TARGET)


def test_what_the_kernels_lack_goes_to_torch(tuned, monkeypatch):
    assert packed.back_end(tuned) == "triton"
    monkeypatch.setattr("w2v_plugin.ctc.triton_loss._launch", None)
    logits, *rest = problem(8, 3)
    loss, _ = run(ctc_loss, logits.double(), *rest, device=tuned)
    assert float(loss) == pytest.approx(
        float(run(F.ctc_loss, logits.double(), *rest)[0]), rel=1e-12
    )
    long = problem(9000, packed.MOST_TRITON_LABELS + 1, batch=2)
    found, expected = (run(f, *long, device=tuned)[0] for f in (ctc_loss, F.ctc_loss))
    torch.testing.assert_close(found, expected)


class Allocations(TorchDispatchMode):
    """The bytes of every new tensor, those inside our own operators too."""

    total = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "w2v_plugin":
            with self:
                return torch._library.custom_ops.OPDEFS[operator.name()]._init_fn(*arguments)
        results = operator(*arguments, **(options or {}))
        if not any(spec.alias_info for spec in operator._schema.returns):
            self.total += sum(x.nbytes for x in tree_leaves(results) if torch.is_tensor(x))
        return results


def test_only_the_gradient_grows_with_the_alphabet(device, monkeypatch):
    monkeypatch.setattr("w2v_plugin.ctc.triton_loss._launch", lambda *_, **__: None)
    targets = PackedTargets(torch.ones(2, 50).long(), *torch.full((3, 2, 1), 9))
    beyond = []
    for symbols in (32, 10_000):
        logits = torch.zeros(2, 200, symbols, device=device, dtype=torch.bfloat16)
        with Allocations() as allocations:
            losses = packed_ctc_loss(logits.requires_grad_(), targets, normalize=True)
            torch.autograd.grad(losses.sum(), logits)
        beyond.append(allocations.total - logits.nbytes)
    assert beyond[0] == beyond[1] > 0


def test_the_gradient_is_the_same_bit_for_bit(cuda, device):
    arguments = problem(1500, 400, batch=16, symbols=4)
    first, *others = (run(ctc_loss, *arguments, device=device)[1] for _ in range(5))
    assert all(torch.equal(first, other) for other in others)
