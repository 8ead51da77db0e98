"""Reads files of `torch.save` without running anything that they name.

fairseq's files hold objects of argparse, omegaconf, numpy and fairseq, which `weights_only`
refuses. Each is rebuilt as a `StandIn` that merely keeps its fields, so the real classes are
neither imported nor called. A file that names anything else is refused.

fairseq's first models have the layout of before torch 1.6, which newer torch reads only by running
what it names. They are first repacked as torch's zip, by listing opcodes and copying bytes.
"""

from __future__ import annotations

import argparse
import errno
import pickletools
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import torch
from torch.serialization import skip_data

from w2v_plugin.errors import InputError

_REPLACED = re.compile(
    r"""argparse\.Namespace
    | (fairseq|omegaconf)(\.[a-z_][a-z0-9_]*)+\.[A-Z]\w*
    | typing\.[A-Z]\w* | _?operator\.getitem | types\.NoneType  # omegaconf saves type hints
    | builtins\.(bool|bytes|dict|float|int|list|object|str|tuple|type)
    | numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))  # scores in the meters
    | pathlib(\._local)?\.(Pure)?(Posix|Windows)?Path""",
    re.VERBOSE,
)
# Protocol 2, which torch writes, spells built-in names as Python 2 did.
_PYTHON2 = {"__builtin__.long": "builtins.int", "__builtin__.unicode": "builtins.str"}
_ZIP_MAGIC = b"PK\x03\x04"

_STORAGES = {1: "Bool Byte Char", 2: "BFloat16 Half Short", 4: "Float Int", 8: "Double Long"}
_ELEMENT_BYTES = {f"torch {x}Storage": n for n, names in _STORAGES.items() for x in names.split()}
_BLOCK = 1 << 24  # bytes copied at once


def read_pickle(path: Path, *, weights: bool = True, member: IO[bytes] | None = None) -> Any:
    """Returns the file's content on the CPU, memory-mapped where its layout allows.

    Without `weights`, only the tensors' shapes and types count, and an old layout is not copied.
    If `path` is an archive, `member` is the open file in it to read.
    """
    try:
        with member or path.open("rb") as file:
            start = file.read(64)
            file.seek(0)
            if start.startswith(_ZIP_MAGIC):
                return _load(file, None if member else path)
            if not start.startswith(b"\x80"):
                raise InputError(f"{path}: {_not_a_pickle(start)}")
            with tempfile.TemporaryFile() as repacked, nullcontext() if weights else skip_data():
                _repack(file, repacked, weights)
                return _load(repacked, None)
    except (InputError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{path}: {_explain(error)}") from None


def _load(archive: IO[bytes], mapped: Path | None) -> Any:
    """Loads an open zip of torch's, by mapping the file at `mapped` if that is given."""
    names = _named_globals(archive)
    archive.seek(0)
    allowed: list[Any] = [(StandIn, name) for name in names if _REPLACED.fullmatch(name)]
    allowed.append((lambda *_: {}, "collections.defaultdict"))
    with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        return torch.load(mapped or archive, "cpu", weights_only=True, mmap=bool(mapped))


def _named_globals(file: IO[bytes]) -> set[str]:
    """Returns the classes and functions that the pickle in a zip of torch's names."""
    with zipfile.ZipFile(file) as archive:
        member = next((x for x in archive.namelist() if x.partition("/")[2] == "data.pkl"), None)
        if member is None:
            raise ValueError("a zip archive that torch did not write; unpack it")
        with archive.open(member) as content:
            names = {str(x).replace(" ", ".") for op, x, _ in _opcodes(content) if op == "GLOBAL"}
    return {_PYTHON2.get(name, name.replace("__builtin__.", "builtins.")) for name in names}


def _opcodes(file: IO[bytes]) -> Iterator[tuple[str, Any, int]]:
    """Yields the name, argument and position of each opcode of one pickle."""
    for opcode, argument, position in pickletools.genops(file):
        if opcode.name == "FRAME":  # of protocol 4 and later
            raise NotImplementedError
        yield opcode.name, argument, position or 0


def _not_a_pickle(start: bytes) -> str:
    if not start:
        return "the file is empty. Fetch or save it again."
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the weights. Run `git lfs pull`."
    return (
        "this is not a PyTorch checkpoint. Give a .pt file of fairseq, Omnilingual or w2v_plugin, "
        "a .nemo file, a transformers folder or a hub name."
    )


def _explain(error: Exception) -> str:
    if isinstance(error, NotImplementedError):
        return "torch reads only pickle protocol 2 safely. Save it with torch.save's defaults."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "there is no room to repack this old layout. Set TMPDIR to a larger folder."
    # torch's own message advises weights_only=False, so only the name is taken from it.
    if named := re.search(r"GLOBAL (\S+)", str(error)):
        return (
            f"loading it would call {named[1]}, so it is refused and nothing in it has run. "
            "Ask its author for a file that holds only weights and plain settings."
        )
    cause = "" if "weights_only" in str(error) else f" ({str(error).partition('. ')[0][:120]})"
    return f"the file is damaged or cut short{cause}. Fetch it again, or use an earlier checkpoint."


# Looking into what was read


class StandIn:
    """Takes any arguments and any state, and does nothing with them."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def fields(value: Any) -> dict[str, Any]:
    """Returns a dict, Namespace, omegaconf node or other saved object as a dict, one level deep."""
    value = _content(value)
    if isinstance(value, StandIn | argparse.Namespace):
        value = vars(value)
    if not isinstance(value, dict):
        return {}
    return {key: _item(item) for key, item in value.items() if isinstance(key, str)}


def first_text(value: Any) -> str:
    """Returns a saved text, the first of a list as in HuBERT's task, or else the empty string."""
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, str) else ""


def _item(value: Any) -> Any:
    value = _content(value)
    return [_content(item) for item in value] if isinstance(value, list) else value


def _content(value: Any) -> Any:
    """Returns what an omegaconf node wraps: `_val` in a leaf and `_content` in a container."""
    if isinstance(value, StandIn):
        return vars(value).get("_val", vars(value).get("_content", value))
    return value


# The old layout


def _repack(old: IO[bytes], new: IO[bytes], weights: bool) -> None:
    """Writes `old`'s content to `new` in the zip layout. Raises if `old` is damaged.

    The old layout is five pickles (a magic number, a version, the platform, the content, and the
    keys of its storages), and then each storage as a count of 8 bytes and its elements.
    """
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
    """Returns one pickle's plain values, each storage's element size, and the places to cut.

    Those are of the `None` that ends each reference to a storage, which the zip layout lacks.
    """
    values: list[Any] = []
    memo: dict[Any, Any] = {}
    storages: dict[str, int] = {}
    views: list[int] = []
    last_none = 0
    for opcode, argument, position in _opcodes(file):
        if opcode.endswith("PUT"):
            memo[argument] = values[-1] if values else None
        elif opcode.endswith("GET"):
            values.append(memo[argument])
        elif opcode == "NONE":
            values.append(None)
            last_none = position
        elif opcode == "BINPERSID":
            if "module" in values[-4:-3]:  # a whole module's class, which torch refuses by name
                continue
            kind, key, _device, _count, view = values[-5:]
            if view is not None:
                raise ValueError("it has views of storages, as before torch 1.0")
            storages[key] = _ELEMENT_BYTES[kind]
            views.append(last_none)
        elif argument is not None and opcode != "PROTO":
            values.append(argument)
    return values, storages, views
