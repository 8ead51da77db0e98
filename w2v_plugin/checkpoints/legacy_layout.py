"""Repacks a file that torch saved before 1.6, as fairseq's first models were, as torch's zip.

Newer torch reads the old layout only by running whatever the file names. Repacking runs nothing:
it lists the pickles' opcodes and copies bytes.

The old layout is five pickles (a magic number, a version, the platform, the content, and the keys
of its storages), and then each storage as a count of 8 bytes and its elements.
"""

from __future__ import annotations

import pickletools
import zipfile
from typing import IO, Any

_ELEMENT_BYTES = {
    f"torch {name}Storage": size
    for size, names in {
        1: ("Bool", "Byte", "Char"),
        2: ("BFloat16", "Half", "Short"),
        4: ("Float", "Int"),
        8: ("Double", "Long"),
    }.items()
    for name in names
}
_BLOCK = 1 << 24


def repack(old: IO[bytes], new: IO[bytes], weights: bool) -> None:
    """Writes `old`'s content to `new` in the zip layout. Raises if `old` is damaged."""
    for _ in range(3):
        _scan(old)
    start = old.tell()
    _, storages, views = _scan(old)
    end = old.tell()
    old.seek(start)
    content = bytearray(old.read(end - start))
    for position in reversed(views):
        del content[position - start]
    keys, _, _ = _scan(old)
    with zipfile.ZipFile(new, "w") as archive:
        archive.writestr("archive/data.pkl", bytes(content))
        archive.writestr("archive/version", "3\n")
        for key in keys if weights else ():
            left = int.from_bytes(_read(old, 8), "little") * storages[key]
            with archive.open(f"archive/data/{key}", "w", force_zip64=True) as member:
                while left:
                    left -= member.write(_read(old, min(left, _BLOCK)))


def _read(file: IO[bytes], size: int) -> bytes:
    if len(content := file.read(size)) < size:
        raise EOFError("its weights end early")
    return content


def _scan(file: IO[bytes]) -> tuple[list[Any], dict[str, int], list[int]]:
    """Reads one pickle. Returns its plain values, each storage's element size, and the places of
    the `None` that ends each reference to a storage, which the zip layout does not have."""
    values: list[Any] = []
    memo: dict[Any, Any] = {}
    storages: dict[str, int] = {}
    views: list[int] = []
    last_none = 0
    for opcode, argument, position in pickletools.genops(file):
        if opcode.name == "FRAME":
            raise NotImplementedError
        if opcode.name.endswith("PUT"):
            memo[argument] = values[-1] if values else None
        elif opcode.name.endswith("GET"):
            values.append(memo[argument])
        elif opcode.name == "NONE":
            values.append(None)
            last_none = position or 0
        elif opcode.name == "BINPERSID":
            if "module" in values[-4:-3]:  # a whole module's class, which torch refuses by name
                continue
            kind, key, _device, _count, view = values[-5:]
            if view is not None:
                raise ValueError("it has views of storages, as before torch 1.0")
            storages[key] = _ELEMENT_BYTES[kind]
            views.append(last_none)
        elif argument is not None and opcode.name != "PROTO":
            values.append(argument)
    return values, storages, views
