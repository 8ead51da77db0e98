"""Reads from a network's logits what the searches and the confidences need."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from w2v_plugin.decode.windows import Emissions
from w2v_plugin.search.confidence import frame_doubts
from w2v_plugin.search.pieces import Variants

_FORBIDDEN = -1e4  # a logit; finite, so that sums of log-probabilities stay numbers


class Outputs(NamedTuple):
    """What is known of the network's outputs."""

    blank: int
    allowed: np.ndarray | None = None  # whether each may be given, if not all may
    variants: Variants | None = None


class Readout:
    """Works in two halves: a call on the logits' device, and then `emissions` on the host."""

    def __init__(self, outputs: Outputs, device: torch.device) -> None:
        def upload(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(device)

        self._blank, self._variants = outputs.blank, outputs.variants
        self._forbidden = None if outputs.allowed is None else upload(~outputs.allowed)
        if variants := outputs.variants:
            self._twins = upload(variants.twins)
            self._silent = upload(np.flatnonzero(variants.is_silent))

    def __call__(self, logits: Tensor) -> list[Tensor]:
        """Maps (..., frames, symbols) logits to the three arguments of `emissions`."""
        if self._forbidden is not None:
            logits = logits.masked_fill(self._forbidden, _FORBIDDEN)
        everything = logits.log_softmax(-1)
        best = logits.argmax(-1)
        return [best.int(), self._chances(everything, best), everything]

    def emissions(
        self, best: np.ndarray, chances: np.ndarray, log_probs: np.ndarray | None = None
    ) -> Emissions:
        """Returns one clip's output, with its scores in half precision, right to three digits."""
        doubts = frame_doubts(best, chances, self._blank, self._variants)
        scores = np.stack([chances[:, 0], doubts], 1)
        return Emissions(best, scores.astype(np.float16), log_probs)

    def _chances(self, log_probs: Tensor, best: Tensor) -> Tensor:
        """Returns the four log-probabilities of each frame that `frame_doubts` takes."""
        blanks = torch.full_like(best, self._blank)
        near = torch.stack([best, best.roll(1, -1), best.roll(-1, -1), blanks], -1)
        chances = log_probs.gather(-1, near)
        if not self._variants:
            return chances
        twins = self._twins.index_select(0, near.flatten()).view_as(near)
        others = log_probs.gather(-1, twins).masked_fill(twins == near, _FORBIDDEN)
        either = torch.stack([chances, others]).logsumexp(0)
        silent = log_probs.index_select(-1, self._silent).logsumexp(-1, keepdim=True)
        return torch.cat([either[..., :-1], silent], -1)
