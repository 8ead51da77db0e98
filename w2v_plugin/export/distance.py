"""How far an export is from its original, on a test signal, in figures and in words."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.errors import InputError

PROBE_FRAMES = 100
# Of the largest logit. Rounding stays well below it, and a wrong weight or setting far above.
_TOLERANCE = 5e-4
# Of the mean logit, as on noise a single frame may tip over. Only a broken graph is further off.
_INT8_TOLERANCE = 0.5


class ExportDistance(NamedTuple):
    library: str
    int8: bool
    frames: int
    same: int  # frames with the original's likeliest symbol
    shift: float  # the largest change of a probability

    def describe(self) -> list[str]:
        """Returns what was measured, and what that does and does not show."""
        share = (
            f"all {self.frames}" if self.same == self.frames else f"{self.same} of {self.frames}"
        )
        # The figure is a bound, so it is rounded up.
        points = (int(self.shift * 10_000) + 1) / 100
        meaning = "That is only rounding, which may still tip a close call in speech."
        if self.int8:
            meaning = (
                "That rules out a broken export, but noise does not show what 8-bit weights cost "
                "on speech."
            )
        return [
            f"On test noise, {self.library} gave the original's likeliest symbol in {share} "
            f"frames, and every probability to within {points:g} percentage points.",
            meaning,
        ]


def probes(checkpoint: Checkpoint, any_length: bool) -> list[Tensor]:
    """Returns swelling noise with an offset, so that a wrong normalisation shows.

    It is loud because the libraries add different constants to the variance. A graph has to be
    right at every length, so `any_length` adds two shorter signals.
    """
    architecture = checkpoint.architecture
    samples = architecture.receptive_field + (PROBE_FRAMES - 1) * architecture.hop
    noise = torch.randn(samples, generator=torch.Generator().manual_seed(0))
    probe = noise * torch.linspace(0.2, 1.0, samples) + 0.2
    shorter = [probe[: samples * 3 // 7], probe[: architecture.receptive_field]]
    return [probe, *shorter] if any_length else [probe]


def measure(theirs: Tensor, ours: Tensor, library: str, int8: bool, out: Path) -> ExportDistance:
    """Compares logits (frames, symbols), and raises if the export's are too far from ours."""
    if int8:  # what a frame's logits share means nothing, and is most of Parakeet's
        theirs, ours = (x - x.mean(-1, keepdim=True) for x in (theirs, ours))
    errors = (theirs - ours).abs() if theirs.shape == ours.shape else torch.tensor(torch.inf)
    tolerance, size = (_INT8_TOLERANCE, torch.mean) if int8 else (_TOLERANCE, torch.max)
    if not size(errors) <= tolerance * max(1.0, float(size(ours.abs()))):
        raise InputError(
            f"{out}: not written, because {'int8' if int8 else library} gives logits that differ "
            f"from ours by {errors.max():.2g}. Please report this, with the output of `w2v doctor`."
        )
    same = int((theirs.argmax(-1) == ours.argmax(-1)).sum())
    shift = float((theirs.softmax(-1) - ours.softmax(-1)).abs().max())
    return ExportDistance(library, int8, len(ours), same, shift)
