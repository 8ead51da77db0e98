"""Every question about the hardware is asked here."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import platform
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from w2v_plugin.errors import InputError

_TYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def has_xla() -> bool:
    return importlib.util.find_spec("torch_xla") is not None


def open_device(name: str = "auto") -> torch.device:
    """The device called `auto`, `cpu`, `cuda` or `xla`; `auto` is a GPU if there is one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("torch sees no GPU here. Check the driver, or use the CPU.")
    if name != "xla":
        return torch.device(name)
    if not has_xla():
        raise InputError(
            "torch-xla is not installed. Install w2v_plugin with its `tpu` extra on a TPU, "
            "or with its `xla` extra to run XLA on the CPU."
        )
    import torch_xla

    return torch_xla.device()


def finish_step(device: torch.device) -> None:
    """On XLA, end the graph traced so far and start running it."""
    if device.type == "xla":
        import torch_xla

        torch_xla.sync()


def wait_for(device: torch.device) -> None:
    """Wait for the device. XLA on a CPU can return early: to time it, read a result as well."""
    if device.type == "xla":
        import torch_xla

        torch_xla.sync(wait=True)
    elif device.type == "cuda":
        torch.cuda.synchronize(device)


def replicate(tensor: Tensor) -> None:
    """Have each XLA device end the step with all of a result: reading a split one compiles anew."""
    if tensor.device.type == "xla":
        from torch_xla.distributed import spmd

        if (mesh := spmd.get_global_mesh()) is not None:
            spmd.mark_sharding(tensor, mesh, (None,) * tensor.dim())


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """CPU copies. On XLA this is one transfer, which compiles nothing for finished tensors."""
    if tensors and tensors[0].device.type == "xla":
        import torch_xla

        return torch_xla._XLAC._xla_get_cpu_tensors([tensor.detach() for tensor in tensors])
    return [tensor.detach().cpu() for tensor in tensors]


def seed_device(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "xla":
        import torch_xla

        torch_xla.manual_seed(seed)


def xla_counters() -> tuple[int, dict[str, int]]:
    """XLA's compilations so far, and how often each operation has fallen back to the host."""
    from torch_xla.debug import metrics

    compiled = metrics.metric_data("CompileTime")
    fallbacks = [name for name in metrics.counter_names() if name.startswith("aten::")]
    return compiled[0] if compiled else 0, {name: metrics.counter_value(name) for name in fallbacks}


@functools.cache
def _cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().split("\n\n")[0].splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"GPU ({torch.cuda.get_device_name(device)})"
    if device.type == "xla":
        from torch_xla import runtime

        return f"XLA on {runtime.device_type()}"
    name = _cpu_info().get("model name", platform.machine())
    return f"CPU ({name}, {torch.get_num_threads()} threads)"


def prefers_onednn() -> bool:
    """Whether fp32 products should go to oneDNN: torch's default, MKL, is tuned for Intel alone."""
    return torch.backends.mkldnn.is_available() and _cpu_info().get("vendor_id") == "AuthenticAMD"


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, for the rest of the process.

    A step on a CPU frees gigabytes that the next one needs again, and every fresh page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 2**30)


def _native_types(device: torch.device) -> list[torch.dtype]:
    """The half-precision types that the device computes in at full speed."""
    if device.type == "xla":
        return [torch.bfloat16]
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return [torch.bfloat16, torch.float16] if has_bf16 else [torch.float16]
    flags = _cpu_info().get("flags", _cpu_info().get("Features", "")).split()
    return [torch.bfloat16] if {"avx512_bf16", "amx_bf16", "bf16"} & set(flags) else []


def choose_precision(device: torch.device, wanted: torch.dtype) -> tuple[torch.dtype, str | None]:
    """The type to compute in, and a line for the user if it is not the one that they asked for.

    W2V_FORCE_PRECISION=1 keeps the wanted type on a CPU or GPU that can only emulate it.
    """
    native = _native_types(device)
    forced = os.environ.get("W2V_FORCE_PRECISION") == "1" and device.type != "xla"
    if wanted == torch.float32 or wanted in native or forced:
        return wanted, None
    chosen = native[0] if native else torch.float32
    return chosen, f"{describe(device)} lacks fast {type_name(wanted)}: using {type_name(chosen)}"


def type_name(dtype: torch.dtype) -> str:
    return _TYPE_NAMES[dtype]


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision in `dtype`; with fp32, plain arithmetic."""
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype)
