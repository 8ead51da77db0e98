"""Writes the user's files so that nothing of theirs is lost, and nothing of ours is left behind.

A result is made in a hidden folder beside its place and then renamed, so a kill or a full disk
leaves the old file whole. The folder is locked while its command lives. The system drops the lock
however the process ends, which tells the next command that the folder can go.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from w2v_plugin.errors import InputError

Record = TypeVar("Record")

_PREFIX, _SUFFIX = ".", ".w2v-partial"


def refuse_to_replace(
    targets: Iterable[Path], *, overwrite: bool, sources: Iterable[str | Path] = ()
) -> None:
    """Raises if a target is one of the command's sources, or exists and `overwrite` is not set."""
    taken = [target for target in targets if os.path.lexists(target) and not _is_stream(target)]
    if not taken:
        return
    read = {_identity(Path(source)): source for source in sources if os.path.exists(source)}
    for target in taken:
        if target.exists() and (source := read.get(_identity(target))):
            same = "" if Path(source) == target else f" as {source}"
            raise InputError(
                f"{target} is read by this command{same}, so it is never replaced. "
                "Choose another name for the output."
            )
        if target.is_dir():
            raise InputError(f"{target} is a folder. Choose another name for the output file.")
    if not overwrite:
        more = f", as do {len(taken) - 1:,} more of the outputs" if len(taken) > 1 else ""
        raise InputError(
            f"{taken[0]} exists{more}. Choose another name, or add --overwrite to replace it."
        )


@contextlib.contextmanager
def replacing(path: Path, *, swept: bool = False) -> Iterator[Path]:
    """Yields a temporary path that takes `path`'s place if the block succeeds.

    A sweep lists the whole folder, so a command that writes many files calls `sweep` once itself
    and sets `swept`.
    """
    if _is_stream(path):
        yield path
        return
    try:
        with scratch(path.parent, swept=swept) as folder:
            yield (temporary := folder / path.name)
            _flush(temporary)
            os.replace(temporary, path)
        with contextlib.suppress(OSError):  # not every file system can flush a folder
            _flush(path.parent)
    except (OSError, RuntimeError) as error:
        # After a failed write torch's zip writer raises its own error on top of the real one.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise InputError(
            f"{path}: could not be written ({cause.strerror or cause}). Earlier files are "
            "untouched. Free some space or choose another folder, then run the command again."
        ) from None


def write_record(path: Path, version: int, fields: Mapping[str, object]) -> None:
    """Writes a small JSON file with the version of its format."""
    with replacing(path) as temporary:
        temporary.write_text(json.dumps({"format": version, **fields}) + "\n", "utf-8")


def read_record(path: Path, version: int, kind: Callable[..., Record], way_out: str) -> Record:
    """Returns the fields of such a file as a `kind`. `way_out` is the advice if it is damaged."""
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("format") <= version:
            return kind(**fields)
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}). {way_out}") from None
    raise InputError(f"{path} is from a later release. Upgrade w2v_plugin.")


@contextlib.contextmanager
def scratch(folder: Path, *, swept: bool = False) -> Iterator[Path]:
    """Yields an empty, hidden working folder within `folder`, and removes it afterwards."""
    folder.mkdir(parents=True, exist_ok=True)
    if not swept:
        sweep(folder)
    holder = Path(tempfile.mkdtemp(_SUFFIX, _PREFIX, folder))
    try:
        with (holder / "new").open("wb") as lock:
            # Only a held lock gets its name. Without locks, nobody else removes the folder.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (holder / "new").rename(holder / "lock")
            (holder / "work").mkdir()
            yield holder / "work"
    finally:
        _remove(holder)


def sweep(folder: Path) -> None:
    """Removes the working folders that killed commands left in `folder`."""
    for holder in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            with (holder / "lock").open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(holder)


def _remove(holder: Path) -> None:
    """Removes the lock last, so that a removal that is itself killed is finished later."""
    shutil.rmtree(holder / "work", ignore_errors=True)
    shutil.rmtree(holder, ignore_errors=True)


def _is_stream(path: Path) -> bool:
    """Returns whether the path is a pipe, device or standard output, which are written in place."""
    named = os.path.abspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/"))
    return named or path.is_fifo() or path.is_char_device()


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
