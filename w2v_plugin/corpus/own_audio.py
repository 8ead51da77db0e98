"""Finds the audio that a data folder holds itself, after the folder has been moved or copied.

Stock fairseq takes a relative folder line from the working directory, which Hydra changes, so
manifests name their audio by its absolute path. That path goes stale when the folder moves, and may
then lead into the next corpus of the same name. The audio beside the manifest therefore wins.
"""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.audio.decoders import file_of
from w2v_plugin.audio.locate import locate
from w2v_plugin.errors import InputError

CONVERTED, SHARDS = "audio16k", "shards"

_PATHS_TRIED = 20
_PREPARED = re.compile(
    rf"(?:^|/)({CONVERTED}/[^/]*-[0-9a-f]{{12}}\.flac|{SHARDS}/[0-9a-f]{{16}}\.zip)(?::\d+:\d+)?\Z"
)


def prepared_name(location: str) -> str | None:
    """Returns a file's name within its data folder, if `w2v prepare` names its audio like this."""
    match = _PREPARED.search(location)
    return match[1] if match else None


class Move(NamedTuple):
    """Where a data folder was when its manifest was written, and where it is."""

    old: str
    new: str

    def follow(self, path: str) -> str:
        """Returns the present place of a path. One outside the folder stays as it is."""
        inside = f"{path}/".startswith(f"{self.old}/")
        return self.new + path[len(self.old) :] if inside else path


def find_move(manifest: Path, written: Iterable[str]) -> Move | None:
    """Returns the folder's move, as shown by the first of the manifest's clips that it holds.

    Only the first few paths are tried, and then those of prepared audio, which may follow any
    number of clips that were left in place. Refuses if other audio of the same names lies at both
    places, and nothing tells which is meant.
    """
    # A manifest that is a link may have its audio beside either end.
    folders = dict.fromkeys([str(manifest.parent.resolve()), str(manifest.resolve().parent)])
    has_prepared = any(
        os.path.isdir(f"{x}/{name}") for x in folders for name in (CONVERTED, SHARDS)
    )
    paths = iter(written)
    later = filter(prepared_name, paths if has_prepared else ())
    doubt = ""
    for path in filter(os.path.isabs, chain(islice(paths, _PATHS_TRIED), later)):
        for folder in folders:
            for slash in re.finditer("/", path):
                old, name = path[: slash.start()], path[slash.end() :]
                own, status = locate(folder, name)
                if status is None or os.path.isabs(name):
                    continue
                if os.path.realpath(f"{old}/") == folder:
                    return None
                if os.path.realpath(own) == os.path.realpath(path):
                    continue
                if _was_home(old, name, manifest):
                    return Move(old, folder)
                other = locate(f"{old}/", name)[0]
                if not doubt and _differ(own, other):
                    doubt = (
                        f"{manifest} names {other}, but its own folder holds {own}, which differs. "
                        f"If the folder was moved, write {folder} for {old} in the manifest. If "
                        f"not, write {os.path.relpath(os.path.realpath(f'{old}/'), folder)} for "
                        "it. Or move away the audio that is not meant."
                    )
    if doubt:
        raise InputError(doubt)
    return None


def _was_home(old: str, name: str, manifest: Path) -> bool:
    """Tells a former place from a folder of other audio with the same names, such as with noise."""
    return (
        prepared_name(name) == file_of(name)
        or os.path.exists(f"{old}/{manifest.name}")
        or locate(f"{old}/", name)[1] is None
    )


def _differ(one: str, other: str) -> bool:
    try:
        return not filecmp.cmp(file_of(one), file_of(other), shallow=False)
    except OSError:
        return False  # the check of the audio reports it
