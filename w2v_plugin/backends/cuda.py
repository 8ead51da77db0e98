"""NVIDIA GPUs, with torch's own kernels."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from w2v_plugin.backends.base import Backend, Tree
from w2v_plugin.errors import InputError


class Cuda(Backend):
    frame_multiple = 16  # or SDPA pads its mask again in every layer

    @classmethod
    def open(cls, name: str, for_training: bool) -> Backend:
        if not torch.cuda.is_available():
            raise InputError("torch sees no GPU here. Check the driver, or use the CPU.")
        if for_training:  # fairseq has chosen this rank's GPU
            name = f"cuda:{torch.cuda.current_device()}"
        return super().open(name, for_training)

    @staticmethod
    def present() -> int:
        """The number of GPUs. Asking starts nothing, so ranks can still be spawned."""
        return torch.cuda.device_count()

    def describe(self) -> str:
        return f"GPU ({torch.cuda.get_device_name(self.device)})"

    def memory(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def native_types(self) -> list[torch.dtype]:
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return [torch.bfloat16, torch.float16] if has_bf16 else [torch.float16]

    def upload_rows(self, tensors: Tree) -> Tree:
        """Only pins them, so that the network's own copies do not block."""
        with torch.cuda.device(self.device):  # a loader's thread would start on the first GPU
            return tree_map_only(Tensor, Tensor.pin_memory, tensors)

    def seeded(self, seed: Tensor) -> contextlib.AbstractContextManager[None]:
        torch.cuda.manual_seed(int(seed))
        return super().seeded(seed)

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)
