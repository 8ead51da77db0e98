"""Whether the tuned kernels are wanted, and the check that each passes before it is used."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from w2v_plugin.errors import InputError

logger = logging.getLogger("w2v_plugin")

_NEGLIGIBLE = 1e-3


def wanted_kernels() -> str:
    """Returns the value of W2V_KERNELS: `auto`, `plain` or `triton`."""
    wanted = os.environ.get("W2V_KERNELS") or "auto"
    if wanted not in ("auto", "plain", "triton"):
        raise InputError(f"W2V_KERNELS={wanted} must be auto, plain or triton.")
    return wanted


class Choice(NamedTuple):
    """The choice between a tuned kernel and the plain one."""

    tuned: bool
    text: str  # the kernel in use, and why
    failed: bool = False  # the tuned one was tried


def first_line(error: BaseException) -> str:
    """Returns an error's type and first line, as a compiler's message can be pages long."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}"


def largest_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the largest error of a tensor, over the expected one's norm. NaN is infinite."""
    errors = [
        (x.float() - y.float()).norm() / y.float().norm().clamp(min=1e-30)
        for x, y in zip(found, expected, strict=True)
    ]
    return float(torch.stack(errors).nan_to_num(torch.inf, torch.inf).max())


def errors_of_each(found: Iterable[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """Returns each tensor's error, over the expected one's norm. A NaN counts as infinite.

    A tensor that should be zero holds only rounding, so no norm counts for less than a small
    share of the usual one. Where the expected tensor has overflowed there is no error.
    """
    pairs = []
    for x, y in zip(found, expected, strict=True):
        y = y.to(x.device).float()
        pairs.append(torch.stack([(x.float() - y).norm(), y.norm()]).cpu())
    errors, norms = torch.stack(pairs).unbind(1)
    least = (_NEGLIGIBLE * norms[norms.isfinite() & (norms > 0)].median()).nan_to_num(1e-30)
    shares = (errors / norms.clamp(min=least)).nan_to_num(torch.inf, torch.inf)
    return torch.where(norms.isfinite(), shares, 0)


def excess(error: float, tolerance: float) -> str | None:
    """Returns the fault in words, unless the error is within the tolerance."""
    if error <= tolerance:
        return None
    return f"is off by {error:.0e}, where {tolerance:.0e} is allowed"


def warn_of_fallback(fault: str, instead: str) -> None:
    """Warns that a slower way is taken. `w2v doctor` reports it as a fault."""
    logger.warning(
        f"{fault}. Going on {instead}, which is slower.", extra={"facts": {"fault": fault}}
    )


def check(tuned: str, plain: str, measure: Callable[[], float], tolerance: float) -> Choice:
    """Chooses the kernel named `tuned` if `measure`, its error beside `plain`, is small enough."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            error = measure()
    except Exception as failure:  # compilers and drivers raise errors of every kind
        fault: str | None = f"failed ({first_line(failure)})"
    else:
        if not (fault := excess(error, tolerance)):
            return Choice(True, f"{tuned}, within {error:.0e} of {plain}")
    warn_of_fallback(f"{tuned} {fault}", f"with {plain}")
    return Choice(False, f"{plain}, as {tuned} {fault}", failed=True)
