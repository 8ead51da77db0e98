"""Compiles every kernel of ours for GPUs that are not here, as the loss would launch it."""

from __future__ import annotations

import re
import subprocess
import tempfile
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from w2v_plugin.ctc import triton_loss

_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
}


def _launches(dtype: str, labels: int, symbols: int) -> list[Any]:
    scores = torch.zeros(2, labels + 1, symbols, dtype=getattr(torch, dtype), requires_grad=True)
    targets = [torch.zeros(2, labels).long(), *torch.zeros(3, 2, 1).long()]
    with mock.patch.object(triton_loss, "_launch") as launch:
        triton_loss.triton_losses(scores, targets, 0, normalize=True).sum().backward()
    return launch.call_args_list


def _build(sm: int, kernel: Any, arguments: list[Any], options: dict[str, int]) -> dict[str, Any]:
    constants = {name: value for name, value in options.items() if name.isupper()}
    types = dict.fromkeys(kernel.arg_names, "constexpr")
    for parameter, value in zip(kernel.params, arguments, strict=False):
        if torch.is_tensor(value):
            types[parameter.name] = _TYPES[value.dtype]
        elif value == 1 and not parameter.do_not_specialize:  # as Triton does at a launch
            constants[parameter.name] = 1
        else:
            types[parameter.name] = "i32"
    aligned = {
        (place,): [["tt.divisibility", 16]]
        for place, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=False))
        if torch.is_tensor(value) or not (value % 16 or parameter.do_not_specialize)
    }
    built = triton.compile(
        triton.compiler.ASTSource(kernel, types, constants, aligned),
        GPUTarget("cuda", sm, 32),
        {"num_warps": options.get("num_warps", 4)},
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "kernel": kernel.__name__,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]),  # bytes a thread
        "shared": built.metadata.shared,
        "shuffles": built.asm["ptx"].count("shfl."),
        "atomics": len(re.findall(r"\s(?:atom|red)\.", built.asm["ptx"])),
        "doubles": len(re.findall(r"\.f64\b", built.asm["ptx"])),
    }


def measure(cases: list[list[Any]], targets: list[int], device: str = "cpu") -> dict[str, Any]:
    """A case is the logits' type, a row's labels and the symbols."""
    builds = [
        {"case": case, "sm": sm, **_build(sm, call.args[0], call.args[2:], call.kwargs)}
        for case in cases
        for call in _launches(*case)
        for sm in targets
    ]
    return {"builds": builds}
