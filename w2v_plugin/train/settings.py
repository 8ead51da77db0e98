"""The settings of a step: its devices, its precision, and what may be done to speed it up."""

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
class StepSettings:
    backend: Backend
    dtype: torch.dtype = torch.float32  # of the products; weights, loss and Adam's state are fp32
    devices: int = 1
    rank: int = 0  # of this process; one process drives all XLA devices
    host_memory: int = 8 * 10**9  # this rank's share of the bytes that its node has available
    strategy: str = "pytorch_ddp"  # or fully_sharded
    compile: bool | None = False  # None leaves it to `train.tuning`
    seed: int = 1
    accumulates: bool = False  # whether an update can have several batches a device
    clip_norm: float = 0.0
    loss_scaling: LossScaling | None = None
    bucket_cap_mb: int = 25
    gradient_as_bucket_view: bool = False
    reshard_after_forward: bool = True
    subclassed: bool = False  # the task, the model or the criterion is a user's
    uncaptured: str | None = None  # why the step's Python must run for every batch

    @property
    def sharded(self) -> bool:
        return self.strategy == "fully_sharded" and self.devices > 1

    @property
    def may_record(self) -> bool:
        """Whether a compiled update is for `Backend.record`. No check decides it: ranks agree."""
        wanted = self.compile is not False and wanted_kernels() != "plain"
        return wanted and self.backend.records_graphs and not self.sharded

    @property
    def sums_gradients(self) -> bool:
        """Whether ranks sum their gradients themselves, as torch's DDP cannot.

        It cannot be recorded, and it waits for ever for a weight that a subclass leaves unused.
        """
        ranks = self.devices > 1 and not (self.sharded or self.backend.drives_all_devices)
        return ranks and (self.may_record or self.subclassed)
