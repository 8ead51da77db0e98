"""Chooses the type that recognition computes in."""

from __future__ import annotations

import logging

import numpy as np
import torch

from w2v_plugin.backends import Backend
from w2v_plugin.backends.base import type_name

logger = logging.getLogger(__name__)

# Of `disagreement`. On clear speech in bf16, wav2vec2-base-960h has about 0.6%, and about 2% if its
# keys are not centred.
TOLERANCE = 0.015
_LEAST_SYMBOLS = 100  # that a batch must hold for the check to mean anything
_OVERFLOWS = 3  # batches, and a quarter of all, after which half precision no longer pays


def symbols_in(log_probs: np.ndarray, blank: int) -> float:
    """The expected number of the (frames, symbols) frames that are not blank."""
    return float((1 - np.exp(log_probs[:, blank])).sum())


def disagreement(found: np.ndarray, exact: np.ndarray, blank: int) -> float:
    """The probability that moved between two (frames, symbols) outputs, for each spoken symbol.

    It is the total variation summed over the frames. Dividing by the frames instead would let
    pauses hide a fault.
    """
    moved = float(np.abs(np.exp(found) - np.exp(exact)).sum()) / 2
    return moved / symbols_in(exact, blank) if np.isfinite(moved) else np.inf


class Precision:
    """The type for the next batch. `bf16` is as in `Recognizer.load`.

    Left to choose, it starts in fp32, with the device's half type as a candidate for `check`.
    """

    def __init__(self, backend: Backend, bf16: bool | None, blank: int) -> None:
        self.dtype, remark = backend.choose_precision(torch.bfloat16 if bf16 else torch.float32)
        if remark:
            logger.warning(remark)
        self._chooses, self._blank = bf16 is None, blank
        self.candidate = next(iter(backend.native_types()), None) if self._chooses else None
        self._batches = self._overflows = 0

    def can_check(self, exact: np.ndarray) -> bool:
        """Whether a batch with these fp32 log-probabilities holds enough speech."""
        return symbols_in(exact, self._blank) >= _LEAST_SYMBOLS

    def check(self, found: np.ndarray, exact: np.ndarray) -> None:
        """Adopts or drops the candidate, from one batch's log-probabilities in it and in fp32."""
        assert self.candidate is not None
        error, name = disagreement(found, exact, self._blank), type_name(self.candidate)
        if error <= TOLERANCE:
            self.dtype = self.candidate
            logger.info(f"Computing in {name}, which is within {error:.1%} of fp32.")
        else:
            how = f"differs from it by {error:.1%}" if np.isfinite(error) else "overflows"
            logger.info(f"Computing in fp32, as {name} {how} with this model.")
        self.candidate = None

    def count(self, overflowed: bool) -> None:
        """Notes a batch in half precision, and returns to fp32 if too many had to run twice."""
        self._batches += 1
        self._overflows += overflowed
        often = self._overflows >= max(_OVERFLOWS, self._batches / 4)
        if often and self._chooses and self.dtype != torch.float32:
            logger.info(f"Computing in fp32 from here on, as {type_name(self.dtype)} overflows.")
            self.dtype = torch.float32
