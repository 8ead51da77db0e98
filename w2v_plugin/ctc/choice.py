"""Whether a device's loss runs on the Triton kernels: they must first agree with torch's there."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F

from w2v_plugin.backends import backend_of
from w2v_plugin.backends.tuning import Choice, check, largest_error, wanted_kernels

_TUNED, _PLAIN = "the Triton CTC", "torch's CTC"


def choose_ctc(device: torch.device) -> Choice:
    return _choose(device, wanted_kernels())


@torch.compiler.assume_constant_result
def triton_is_chosen(device: torch.device) -> bool:
    return choose_ctc(device).tuned


@functools.cache
def _choose(device: torch.device, wanted: str) -> Choice:
    backend = backend_of(device)
    if reason := backend.why_plain():
        return Choice(False, f"{_PLAIN}, as {reason}")
    # An interpreter on the host is slow. A GPU gets enough labels to need several warps.
    frames = 12 if backend.is_host else 400
    return check(_TUNED, _PLAIN, functools.partial(_error, device, frames), tolerance=1e-4)


def _error(device: torch.device, frames: int) -> float:
    """Against float64, on a row of three clips: one with repeats, one without labels."""
    from w2v_plugin.ctc.triton_loss import triton_losses

    generator, symbols = torch.Generator().manual_seed(0), 5
    with torch.device("cpu"):
        lengths = torch.tensor([frames, 2, frames // 2])
        counts = torch.tensor([frames // 3, 0, frames // 6])
        logits = 2 * torch.randn(int(lengths.sum()), symbols, generator=generator)
        labels = torch.randint(1, symbols, (int(counts.sum()),), generator=generator)
        weights = torch.tensor([1.0, 2.0, -3.0], device=device)
    ours, exact = (x.to(device).requires_grad_() for x in (logits.float(), logits.double()))
    targets = [x[None].to(device) for x in (labels, counts, lengths.cumsum(0) - lengths, lengths)]
    found = triton_losses(ours[None], targets, blank=0, normalize=True)[0]
    padded = torch.nn.utils.rnn.pad_sequence(list(exact.log_softmax(-1).split(lengths.tolist())))
    expected = F.ctc_loss(padded, targets[0][0], lengths, counts, reduction="none")
    return largest_error(
        [found.detach(), *torch.autograd.grad(found @ weights.float(), ours)],
        [expected.detach(), *torch.autograd.grad(expected @ weights.double(), exact)],
    )
