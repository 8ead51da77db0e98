"""Reads files of `torch.save` without running anything that they name.

fairseq's files hold objects of argparse, omegaconf, numpy and fairseq, which `weights_only`
refuses. Each is rebuilt as a `StandIn` that merely keeps its fields, so the real classes are
neither imported nor called. A file that names anything else is refused.
"""

from __future__ import annotations

import argparse
import errno
import pickletools
import re
import tempfile
import warnings
import zipfile
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

import torch
from torch.serialization import skip_data

from w2v_plugin.checkpoints.legacy_layout import repack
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


class StandIn:
    """Takes any arguments and any state, and does nothing with them."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def _empty_dict(*_: Any) -> dict[Any, Any]:
    return {}


def read_pickle(path: Path, *, weights: bool = True) -> Any:
    """Returns the file's content on the CPU, memory-mapped where its layout allows.

    Without `weights`, only the tensors' shapes and types count, and an old layout is not copied.
    """
    try:
        with path.open("rb") as file:
            start = file.read(64)
            file.seek(0)
            if start.startswith(_ZIP_MAGIC):
                return _load(file, path)
            if not start.startswith(b"\x80"):
                raise InputError(f"{path}: {_not_a_pickle(start)}")
            with tempfile.TemporaryFile() as repacked, nullcontext() if weights else skip_data():
                repack(file, repacked, weights)
                return _load(repacked, None)
    except (InputError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{path}: {_explain(error)}") from None


def _load(archive: IO[bytes], mapped: Path | None) -> Any:
    """Loads an open zip of torch's, by mapping the file at `mapped` if that is given."""
    names = _names_in_zip(archive)
    archive.seek(0)
    allowed: list[Any] = [(StandIn, name) for name in names if _REPLACED.fullmatch(name)]
    allowed.append((_empty_dict, "collections.defaultdict"))
    with torch.serialization.safe_globals(allowed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        return torch.load(mapped or archive, "cpu", weights_only=True, mmap=bool(mapped))


def fields(value: Any) -> dict[str, Any]:
    """A dict, Namespace, omegaconf node or other saved object as a dict, one level deep."""
    value = _content(value)
    if isinstance(value, StandIn | argparse.Namespace):
        value = vars(value)
    if not isinstance(value, dict):
        return {}
    return {key: _item(item) for key, item in value.items() if isinstance(key, str)}


def first_text(value: Any) -> str:
    """A saved setting that is text, or as in HuBERT's task a list of it. Empty if it is neither."""
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, str) else ""


def _item(value: Any) -> Any:
    value = _content(value)
    return [_content(item) for item in value] if isinstance(value, list) else value


def _content(value: Any) -> Any:
    """What an omegaconf node wraps: `_val` in a leaf and `_content` in a container."""
    if isinstance(value, StandIn):
        return vars(value).get("_val", vars(value).get("_content", value))
    return value


def _names(file: IO[bytes]) -> set[str]:
    names = set()
    for opcode, argument, _position in pickletools.genops(file):
        if opcode.name == "GLOBAL":
            name = str(argument).replace(" ", ".")
            names.add(_PYTHON2.get(name, name.replace("__builtin__.", "builtins.")))
        elif opcode.name == "FRAME":
            raise NotImplementedError
    return names


def _names_in_zip(file: IO[bytes]) -> set[str]:
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.partition("/")[2] == "data.pkl":
                with archive.open(name) as content:
                    return _names(content)
    raise ValueError("a zip archive that torch did not write; unpack it")


def _not_a_pickle(start: bytes) -> str:
    if not start:
        return "the file is empty. Fetch or save it again."
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the weights. Run `git lfs pull`."
    return (
        "this is not a PyTorch checkpoint. Give a .pt file of fairseq or w2v_plugin, "
        "a transformers folder or a hub name."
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
