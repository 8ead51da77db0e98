"""Replaces a file so that a kill or a full disk leaves the old one whole."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from w2v_plugin.errors import InputError

_SUFFIX = ".w2v-partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path that takes `path`'s place if the block succeeds.

    A folder has one writer at a time, so any other temporary in it is a killed run's.
    """
    temporary = path.with_name(f".{path.name}.{os.getpid()}{_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for stale in path.parent.glob(f".*{_SUFFIX}"):
            stale.unlink(missing_ok=True)
        yield temporary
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
            f"{path}: could not be written ({cause.strerror or cause}). Earlier checkpoints are "
            "untouched. Free some space or choose another folder, then run the command again."
        ) from None
    finally:
        # Also after success: renaming one hard link onto another of the same file keeps both.
        with contextlib.suppress(OSError):
            temporary.unlink()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
