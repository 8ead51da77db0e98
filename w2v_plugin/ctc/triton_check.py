"""Whether a device's loss runs on the Triton kernels: they must first agree with torch's there."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
import torch.nn.functional as F

from w2v_plugin.backends import backend_of
from w2v_plugin.backends.kernel_checks import Choice, check, largest_error, wanted_kernels

_TUNED, _PLAIN = "the Triton CTC", "torch's CTC"
_TOLERANCE = 1e-4
_INTERPRETED_FRAMES = 12  # of a clip; an interpreter on the host is slow

Sizes = tuple[int, int, int, int]  # R, T, S and L, as in `packed`

_refused: dict[torch.device, Choice] = {}  # where the kernels failed in a run's own sizes


def choose_ctc(device: torch.device) -> Choice:
    """Returns whether the Triton kernels are used on this device, checking them the first time."""
    return _refused.get(device) or _choose(device, wanted_kernels())


def check_ctc(
    device: torch.device, dtype: torch.dtype, symbols: int, shapes: Iterable[Sizes]
) -> Choice:
    """Checks the kernels that a run will use: Triton builds others for each type and width."""
    if not (choice := choose_ctc(device)).tuned:
        return choice
    error = functools.partial(_error, device, dtype, symbols)
    tolerance = _TOLERANCE + torch.finfo(dtype).eps  # the gradient has the logits' type
    choice = check(_TUNED, _PLAIN, lambda: max(map(error, shapes), default=0.0), tolerance)
    if not choice.tuned:
        _refused[device] = choice
    return choice


@torch.compiler.assume_constant_result
def triton_is_chosen(device: torch.device) -> bool:
    return choose_ctc(device).tuned


@functools.cache
def _choose(device: torch.device, wanted: str) -> Choice:
    backend = backend_of(device)
    if reason := backend.why_plain():
        return Choice(False, f"{_PLAIN}, as {reason}")
    # A GPU gets enough labels to need several warps.
    sizes = (1, 24, 3, 8) if backend.is_host else (1, 600, 3, 200)
    error = functools.partial(_error, device, torch.float32, 5, sizes)
    return check(_TUNED, _PLAIN, error, _TOLERANCE)


def _error(device: torch.device, dtype: torch.dtype, symbols: int, sizes: Sizes) -> float:
    """Measures the losses, with a gradient and without, and the gradient against float64.

    The last row has up to three clips, with repeated labels, and one of them with none.
    """
    from w2v_plugin.ctc.triton_loss import triton_losses

    (rows, frames, slots, labels), generator = sizes, torch.Generator().manual_seed(0)
    most = min(frames, 2 * _INTERPRETED_FRAMES) if backend_of(device).is_host else frames
    with torch.device("cpu"):
        lengths = torch.tensor([most // 2, most // 4, most // 8][:slots]).clamp(min=1)
        counts = torch.minimum(lengths // 3, labels // torch.tensor([2, 4, 2 * labels][:slots]))
        used = int(lengths.sum())
        logits = (2 * torch.randn(used, symbols, generator=generator)).to(device, dtype)
        said = torch.randint(1, symbols, (int(counts.sum()),), generator=generator)
        weights = torch.tensor([1.0, -3.0, 2.0][:slots], device=device)
    columns = zip(
        (said, counts, lengths.cumsum(0) - lengths, lengths), (labels, *[slots] * 3), strict=True
    )
    targets = [F.pad(x[None], (0, n - len(x), rows - 1, 0)).to(device) for x, n in columns]
    ours, exact = logits.clone().requires_grad_(), logits.double().requires_grad_()
    batch = F.pad(ours[None], (0, 0, 0, frames - used, rows - 1, 0))
    found, validated = (
        triton_losses(x, targets, blank=0, normalize=True)[-1, : len(lengths)]
        for x in (batch, batch.detach())
    )
    padded = torch.nn.utils.rnn.pad_sequence(list(exact.log_softmax(-1).split(lengths.tolist())))
    expected = F.ctc_loss(padded, said.to(device), lengths, counts, reduction="none")
    return largest_error(
        [found.detach(), validated, *torch.autograd.grad(found @ weights, ours)],
        [*[expected.detach()] * 2, *torch.autograd.grad(expected @ weights.double(), exact)],
    )
