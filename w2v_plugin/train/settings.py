"""The facts of a run that the step needs."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from w2v_plugin.backends import Backend
from w2v_plugin.backends.kernel_checks import wanted_kernels


@dataclass(frozen=True)
class LossScaling:
    """For fp16: halved at an overflow, and doubled after `window` updates without one."""

    start: float
    least: float
    window: int


@dataclass(frozen=True, kw_only=True)
class Settings:
    backend: Backend
    dtype: torch.dtype = torch.float32  # of the products; weights, loss and Adam's state are fp32
    devices: int = 1
    rank: int = 0  # of this process; one process drives all XLA devices
    host_memory: int = 8 * 10**9  # this rank's share of the bytes that its node has available
    strategy: str = "pytorch_ddp"  # or legacy_ddp, or fully_sharded
    compile: bool | None = False  # None leaves it to `train.compiling`
    seed: int = 1
    accumulates: bool = False  # whether an update can have several batches a device
    sentence_avg: bool = True  # average over clips, and not over labels
    clip_norm: float = 0.0
    loss_scaling: LossScaling | None = None
    bucket_cap_mb: int = 25
    gradient_as_bucket_view: bool = False
    reshard_after_forward: bool = True

    @property
    def sharded(self) -> bool:
        return self.strategy == "fully_sharded" and self.devices > 1

    @property
    def may_record(self) -> bool:
        """Whether a compiled update is for `Backend.record`. No check decides it: ranks agree."""
        wanted = self.compile is not False and wanted_kernels() != "plain"
        return wanted and self.backend.records_graphs and not self.sharded
