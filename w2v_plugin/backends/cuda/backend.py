"""A GPU, which the host feeds without ever waiting for it in a step."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from w2v_plugin.backends.base import Backend, Graphs, Parts, Program, Tree
from w2v_plugin.backends.cuda.graphs import CudaGraphs
from w2v_plugin.backends.cuda.kernels import CudaKernels
from w2v_plugin.backends.tuning import wanted_kernels
from w2v_plugin.errors import InputError

# Before Ampere, Triton's products do not use the tensor cores, and there is no TF32.
_TURING, _AMPERE = (7, 5), (8, 0)


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _WithoutTf32:
    """Turns TF32 off while any thread is inside, and then restores the process's settings.

    cuDNN's is on by default, and a program that calls us may have turned cuBLAS's on.
    """

    def __init__(self) -> None:
        self._lock, self._inside = threading.Lock(), 0
        self._changed: list[Any] = []

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            for setting in (torch.backends.cudnn.conv, torch.backends.cuda.matmul):  # type: ignore[attr-defined]
                if setting.fp32_precision == "tf32":
                    setting.fp32_precision = "ieee"
                    self._changed.append(setting)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            while self._changed and not self._inside:
                self._changed.pop().fp32_precision = "tf32"


_WITHOUT_TF32 = _WithoutTf32()


class Cuda(Backend):
    kernels = CudaKernels()
    records_graphs = reports_full_memory = runs_from_any_thread = holds_features = True
    compile_gain = 0.3  # an estimate: Python launches a step more slowly than a large GPU runs it
    frame_multiple = 16  # or SDPA pads its mask again in every layer

    @classmethod
    def open(cls, name: str, for_training: bool) -> Backend:
        if not torch.cuda.is_available():
            raise InputError("torch sees no GPU here. Check the driver, or use the CPU.")
        index = torch.device(name).index  # each thread has a current GPU of its own
        if index is not None and index >= cls.present():
            raise InputError(f"There is no GPU {index}: torch sees {cls.present()}, from 0 on.")
        return cls(torch.device("cuda", torch.cuda.current_device() if index is None else index))

    @classmethod
    def open_all(cls, name: str) -> list[Backend]:
        """Every visible GPU, unless the name, the program or its launcher has chosen one."""
        first = cls.open(name, for_training=False)
        if ":" in name or first.device.index or "LOCAL_RANK" in os.environ:
            return [first]
        return [first, *(cls.open(f"cuda:{n}", False) for n in range(1, cls.present()))]

    @staticmethod
    def present() -> int:
        """The number of GPUs. Asking starts nothing, so ranks can still be spawned."""
        return torch.cuda.device_count()

    @staticmethod
    def select(index: int) -> None:
        """The GPU that `open` and NCCL will take."""
        torch.cuda.set_device(index)

    def describe(self) -> str:
        return f"GPU ({torch.cuda.get_device_name(self.device)})"

    def memory(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory

    def peak_memory(self) -> int:
        """What torch's allocator took from the driver, a graph's own memory included."""
        return torch.cuda.max_memory_reserved(self.device)

    def usable_memory(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)

    def forget_peak(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)

    def native_types(self) -> list[torch.dtype]:
        with torch.cuda.device(self.device):
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return [torch.bfloat16, torch.float16] if has_bf16 else [torch.float16]

    def exact_fp32(self) -> contextlib.AbstractContextManager[None]:
        return _WITHOUT_TF32

    def _lacks_for_triton(self, products: bool) -> str | None:
        least = _AMPERE if products else _TURING
        if wanted_kernels() == "triton" or torch.cuda.get_device_capability(self.device) >= least:
            return None
        return "this GPU's compute capability is below {}.{}".format(*least)

    def tune(self, dtype: torch.dtype) -> list[str]:
        """Training has few shapes, so trying cuDNN's algorithms on each pays.

        In half precision the only fp32 product is the one that must stay exact.
        """
        if wanted_kernels() == "plain":
            torch.backends.cudnn.allow_tf32 = False  # on by default
            return []
        torch.backends.cudnn.benchmark = True
        if dtype != torch.float32 or torch.cuda.get_device_capability(self.device) < _AMPERE:
            return ["convolutions: cuDNN's fastest for each shape"]
        torch.set_float32_matmul_precision("high")
        self.kernels.rounds_fp32_products = True
        return ["convolutions: cuDNN's fastest for each shape", "products: TF32"]

    def upload(self, tensor: Tensor) -> Tensor:
        """A copy from pageable memory may wait for all that is queued."""
        with torch.cuda.device(self.device):
            return tensor.pin_memory().to(self.device, non_blocking=True)

    def upload_rows(self, tensors: Tree) -> Tree:
        """On a stream of its own, beside the step. Only the calling thread waits for the copy."""
        stream, user = _upload_stream(self.device), torch.cuda.default_stream(self.device)

        def send(tensor: Tensor) -> Tensor:
            sent = tensor if tensor.device == self.device else self.upload(tensor)
            sent.record_stream(user)  # or its memory could be reused while the step reads it
            return sent

        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            tensors = tree_map_only(Tensor, send, tensors)
            stream.synchronize()
        return tensors

    def host_buffer(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch.cuda.device(self.device):
            return super().host_buffer(size, dtype).pin_memory()

    def assemble(self, size: Sequence[int], dtype: torch.dtype, parts: Parts) -> Tensor:
        """On the device and the stream of `upload_rows`. The parts must be pinned, or written."""
        stream = _upload_stream(self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            whole = torch.zeros(size, dtype=dtype, device=self.device)
            for index, part in parts:
                whole[index].copy_(part, non_blocking=True)
            whole.record_stream(torch.cuda.default_stream(self.device))
            stream.synchronize()
        return whole

    def start_download(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """The copies are queued now, so they do not wait for what is queued later."""
        with torch.cuda.device(self.device):
            pinned = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            done = torch.cuda.current_stream().record_event()

        def finish() -> list[Tensor]:
            done.synchronize()
            return [torch.empty(x.shape, dtype=x.dtype).copy_(x) for x in pinned]  # that is scarce

        return finish

    def seed(self, number: int) -> Tensor | None:
        """A graph reads the generator's seed at each replay."""
        torch.cuda.manual_seed(number)
        return super().seed(number)

    def record(self, function: Program, state: Sequence[Tensor]) -> Graphs:
        return CudaGraphs(function, state, self.device)

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)
