"""Reads the programs that XLA's compiler leaves in a dump folder."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*)", re.MULTILINE)
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
# These only name, move or repeat values.
_FREE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "while", "call", "copy", "bitcast"),
    *("reshape", "transpose", "broadcast", "slice", "dynamic-slice", "dynamic-update-slice"),
    *("pad", "concatenate", "reverse", "all-reduce", "fusion"),
}


class Instruction(NamedTuple):
    name: str
    kind: str
    types: list[str]  # one for each array of the result
    sizes: list[int]  # of the first
    rest: str  # operands and attributes


def dump_flags(folder: Path) -> str:
    """For XLA_FLAGS."""
    return f"--xla_dump_to={folder} --xla_dump_hlo_as_text --xla_dump_hlo_pass_re=spmd-partitioning"


def instructions(text: str) -> Iterator[Instruction]:
    for name, result, kind, rest in _LINE.findall(text):
        arrays = _ARRAY.findall(result)
        sizes = [int(size) for size in arrays[0][1].split(",") if size] if arrays else []
        yield Instruction(name, kind, [name for name, _ in arrays], sizes, rest)


def programs(folder: Path) -> list[str]:
    """What one device runs, in the order of compilation: after partitioning, if there was any."""
    found = []
    for whole in sorted(folder.glob("*.before_optimizations.txt")):
        module = whole.name.partition(".")[0]
        found.append(next(folder.glob(f"{module}.*after_spmd-partitioning*"), whole).read_text())
    return found


def largest_compiled(folder: Path) -> str:
    """What one device runs of the largest program, after all the compiler's passes."""
    return max((path.read_text() for path in folder.glob("*after_optimizations.txt")), key=len)


def operations(text: str) -> tuple[int, int]:
    """Those of the products, and all others. A loop's body counts once."""
    products = others = 0
    known: dict[str, list[int]] = {}
    for name, kind, _, sizes, rest in instructions(text):
        known[name] = sizes
        operands = [known[x] for x in re.findall(r"[\w.-]+", rest.split(")")[0]) if x in known]
        if kind == "dot":
            axes = re.findall(r"\d+", re.findall(r"lhs_contracting_dims=\{(.*?)\}", rest)[0])
            products += 2 * math.prod(sizes) * math.prod(operands[0][int(axis)] for axis in axes)
        elif kind == "convolution":
            outputs = operands[1][re.findall(r"dim_labels=\w+_(\w+)", rest)[0].index("o")]
            products += 2 * math.prod(sizes) * math.prod(operands[1]) // outputs
        elif kind not in _FREE:
            others += max(map(math.prod, [sizes, *operands]))
    return products, others


def peak_bytes(folder: Path) -> int:
    """The most that any compiled program needs on a device: arguments, results and scratch."""
    reports = (path.read_text() for path in folder.glob("*memory-usage-report.txt"))
    return max(int(re.findall(r"Total bytes used: (\d+)", report)[0]) for report in reports)
