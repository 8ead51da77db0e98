"""The loss and its gradient at the logits, against torch's kernel in float64."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from w2v_plugin.backends import backend_of
from w2v_plugin.ctc import ctc_loss
from w2v_plugin.ctc.packed import PackedTargets, packed_ctc_loss

PROPERTY = settings(
    derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)


@pytest.fixture
def device(device, monkeypatch):
    """Eagerly, off XLA, `ctc_loss` is torch's own, which is the oracle. Take the compiled path."""
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    return device


def problem(frames, labels, batch=4, symbols=6, blank=0, seed=0):
    """Ragged inputs. The first target has the full length, the second is empty."""
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(frames, batch, symbols, generator=generator)
    targets = torch.randint(symbols - 1, (batch, labels), generator=generator)
    lengths = torch.randint((frames + 1) // 2, frames + 1, (batch,), generator=generator)
    counts = torch.randint(labels // 2 + 1, (batch,), generator=generator)
    lengths[0], counts[0], counts[1] = frames, labels, 0
    return logits, targets + (targets >= blank), lengths, counts


def run(function, logits, *arguments, device="cpu", **options):
    logits = logits.to(device, copy=True).requires_grad_()
    targets, *lengths = arguments
    loss = function(logits.log_softmax(-1), targets.to(device), *lengths, **options)
    loss.sum().backward()
    backend_of(logits.device).finish_step()
    return backend_of(logits.device).to_host([loss, logits.grad])


def agree(function, logits, *arguments, device="cpu", atol=2e-5, **options):
    loss, gradient = run(function, logits, *arguments, device=device, **options)
    expected, expected_gradient = run(F.ctc_loss, logits.double(), *arguments, **options)
    torch.testing.assert_close(loss.double(), expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(gradient.double(), expected_gradient, rtol=0, atol=atol)


@pytest.mark.parametrize("frames,labels", [(1, 0), (1, 1), (2, 1), (37, 12), (1500, 400)])
def test_matches_float64(device, frames, labels):
    # torch's own fp32 kernel, which serves off XLA, drifts on long inputs.
    atol = 5e-3 if frames > 100 and device.type != "xla" else 5e-5
    agree(ctc_loss, *problem(frames, labels), device=device, reduction="none", atol=atol)


@pytest.mark.parametrize("blank,reduction", [(0, "sum"), (3, "mean"), (5, "none")])
def test_any_blank_and_reduction(device, blank, reduction):
    agree(ctc_loss, *problem(20, 7, blank=blank), device=device, blank=blank, reduction=reduction)


def test_a_case_worked_out_on_paper(device):
    """With two equal symbols, only `a-a` spells "aa" in 3 frames, and 6 paths spell "a"."""
    targets = torch.ones(2, 2, dtype=torch.long)
    loss, _ = run(
        ctc_loss, torch.zeros(3, 2, 2), targets, [3, 3], [2, 1], device=device, reduction="none"
    )
    assert loss.tolist() == pytest.approx([math.log(8), math.log(8 / 6)], abs=1e-6)


@pytest.mark.parametrize("blank,reduction", [(0, "sum"), (2, "mean"), (1, "none")])
def test_the_eager_loss_is_the_sum_over_every_path(blank, reduction):
    def by_definition(log_probs, targets, lengths, counts, blank, reduction):
        losses = []
        for clip, (length, count) in enumerate(zip(lengths, counts, strict=True)):
            scores = [
                log_probs[range(length), clip, path].sum()
                for path in itertools.product(range(3), repeat=length)
                if [x for x, _ in itertools.groupby(path) if x != blank]
                == targets[clip, :count].tolist()
            ]
            losses.append(-torch.stack(scores).logsumexp(0))
        losses = torch.stack(losses)
        return {"none": losses, "sum": losses.sum(), "mean": (losses / counts.clamp(min=1)).mean()}[
            reduction
        ]

    arguments, options = (
        problem(5, 2, symbols=3, blank=blank),
        {"blank": blank, "reduction": reduction},
    )
    torch.testing.assert_close(*(run(f, *arguments, **options) for f in (ctc_loss, by_definition)))


def test_joined_targets_and_unbatched_input(device):
    logits, targets, lengths, counts = problem(20, 7)
    joined = torch.cat([row[:count] for row, count in zip(targets, counts, strict=True)])
    agree(ctc_loss, logits, joined, tuple(lengths.tolist()), tuple(counts.tolist()), device=device)
    single = logits[:, 0], targets[0], lengths[0], counts[0]
    agree(ctc_loss, *single, device=device, reduction="none")


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_an_impossible_pair_affects_itself_alone(device, zero_infinity):
    logits, targets, lengths, counts = problem(20, 7)
    targets[2], counts[2], lengths[2] = 1, 7, 12  # seven repeats need 13 frames
    arguments = logits, targets, lengths, counts
    options = {"reduction": "none", "zero_infinity": zero_infinity}
    loss, gradient = run(ctc_loss, *arguments, device=device, **options)
    expected, expected_gradient = run(F.ctc_loss, logits.double(), *arguments[1:], **options)
    assert loss[2] == (0 if zero_infinity else math.inf)
    torch.testing.assert_close(loss, expected.float())
    sound = [0, 1, 2, 3] if zero_infinity else [0, 1, 3]
    torch.testing.assert_close(gradient[:, sound], expected_gradient[:, sound].float())


def test_xla_is_ten_times_as_exact_as_fp32_torch_and_stays_on_the_device(xla):
    logits, *rest = problem(1500, 400, symbols=32)
    before = backend_of(xla).counters()
    _, ours = run(ctc_loss, logits, *rest, device=xla, reduction="sum")
    assert backend_of(xla).counters() == {**before, "compilations": before["compilations"] + 1}
    _, exact = run(F.ctc_loss, logits.double(), *rest, reduction="sum")
    _, theirs = run(F.ctc_loss, logits, *rest, reduction="sum")
    assert (ours - exact).abs().max() <= (theirs - exact).abs().max() / 10


def test_the_pieces_of_a_tpu_product_survive_bf16(xla, monkeypatch):
    from w2v_plugin.ctc.xla import split_product

    x = -30 * torch.rand(2, 50, 8, generator=torch.Generator().manual_seed(0))
    one_hot = torch.eye(8).expand(2, 8, 8)
    on_xla = split_product(x.to(xla), one_hot.to(xla)).cpu()
    monkeypatch.setattr(torch, "einsum", lambda _, a, b: a.bfloat16().float() @ b)
    for result in (on_xla, split_product(x, one_hot)):
        torch.testing.assert_close(result, x, rtol=0, atol=1e-5)


def test_compiles_as_one_graph():
    compiled = torch.compile(ctc_loss, fullgraph=True, backend="aot_eager")
    logits, targets, lengths, counts = problem(20, 7, blank=2)
    agree(compiled, logits, targets, lengths, counts, blank=2)
    lengths[0] = 3
    joined = torch.cat([row[:count] for row, count in zip(targets, counts, strict=True)])
    agree(compiled, logits, joined, lengths, counts, blank=2, reduction="none", zero_infinity=True)


@PROPERTY
@given(seed=st.integers(0, 2**31))
def test_packed_clips_get_their_own_losses(device, seed):
    rng = np.random.default_rng(seed)
    logits = torch.from_numpy(rng.normal(0, 2, (2, 40, 4))).float()
    packed = PackedTargets(torch.zeros(2, 16, dtype=torch.long), *torch.zeros(3, 2, 4).long())
    weights, exact = torch.from_numpy(rng.random((2, 4))).float(), logits.double().requires_grad_()
    expected = torch.zeros(2, 4, dtype=torch.float64) + 0 * exact.sum()
    for row in range(2):
        start = 0
        for slot in range(rng.integers(5)):
            length = int(rng.integers(1, 10))
            target = torch.from_numpy(rng.integers(1, 4, rng.integers(min(5, (length + 3) // 2))))
            if rng.random() < 0.85:  # the rest are kept out of the lattice
                first = int(packed.counts[row].sum())
                packed.labels[row, first : first + len(target)] = target
                packed.counts[row, slot], packed.lengths[row, slot] = len(target), length
                own = exact[row, start : start + length].log_softmax(-1)
                expected[row, slot] = F.ctc_loss(own, target, [length], [len(target)], 0, "sum")
            packed.starts[row, slot] = start
            start += length + 1
    (expected * weights).sum().backward()

    logits = logits.to(device).requires_grad_()
    losses = packed_ctc_loss(logits.log_softmax(-1), PackedTargets(*(x.to(device) for x in packed)))
    (losses * weights.to(device)).sum().backward()
    backend_of(device).finish_step()
    torch.testing.assert_close(losses.cpu(), expected.float())
    torch.testing.assert_close(logits.grad.cpu(), exact.grad.float())


@pytest.mark.parametrize(
    "change,words",
    [
        ({"reduction": "max"}, "reduction"),
        ({"blank": 6}, "blank"),
        ({"input_lengths": [3]}, "4 int"),
    ],
)
def test_refuses_bad_arguments(change, words):
    names = ("log_probs", "targets", "input_lengths", "target_lengths")
    with pytest.raises(ValueError, match=words):
        ctc_loss(**{**dict(zip(names, problem(5, 2), strict=True)), **change})


def test_does_not_import_fairseq():
    code = "import sys; from w2v_plugin.ctc import ctc_loss; sys.exit('fairseq' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
