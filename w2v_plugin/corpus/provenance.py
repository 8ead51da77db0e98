"""Where each clip of a data folder comes from: its speaker, and its place in the user's own files.

`w2v prepare` writes `clips.jsonl`, a header line and then an object for each clip. An entry is
found by its audio and not by its line, so it still fits after a manifest was edited or subset.
Clips that the folder once had stay in the file, so that one in their place gets their split.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from w2v_plugin.audio.files import file_of
from w2v_plugin.corpus.manifest import prepared_name
from w2v_plugin.corpus.split import Split
from w2v_plugin.errors import InputError
from w2v_plugin.text.files import decode

FORMAT = 1
PROVENANCE = "clips.jsonl"
WAY_OUT = "Restore the file, or move it away to do without the clips' speakers and sources."

_FORMAT_FIELD = re.compile(rb'"format"\s*:\s*\d')
_TEXTS = ("audio", "source", "where", "recording", "speaker", "text", "draft", "split")
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_TEXTS, (str,)),
    **dict.fromkeys(("start", "end"), (float, int, type(None))),
    **dict.fromkeys(("rate", "excerpt"), (int,)),
    "channel": (int, type(None)),
    "is_removed": (bool,),
}
_LISTS = {"header": [int] * 3, "stamp": [int] * 2}


class Provenance(NamedTuple):
    """One clip as the user knows it. The fields with defaults let `w2v prepare` know it again."""

    source: str  # a short name for the SOURCE that `w2v prepare` was given
    where: str  # the file and line of its text; empty if the clip is older than the record
    recording: str  # the file that holds its sound
    start: float | None  # in seconds; None for a whole recording
    end: float | None
    speaker: str  # empty if it is not known
    channel: int | None = None  # counted from 0; None for the mix
    text: str = ""  # as the source has it
    header: tuple[int, ...] = ()  # the recording's samples, rate and channels
    stamp: tuple[int, ...] = ()  # the recording's size, and its time of change in nanoseconds
    rate: int = 0  # of the clip's own audio
    excerpt: int = 0  # the `hash_excerpt` of a held-out clip
    draft: str = ""  # its label as it was written, if that is a model's uncorrected text
    split: str = ""  # the one that it was written to
    is_removed: bool = False

    def __str__(self) -> str:
        times = "" if self.start is None else f" from {self.start:.2f} to {self.end:.2f} s"
        return f"{self.where} ({self.recording}{times})"


class Record(NamedTuple):
    """The content of `clips.jsonl`."""

    header: dict[str, Any]  # empty if the folder has no such file
    entries: dict[str, list[Provenance]]  # by `ClipKeys`; clips of one sound may share a file
    removed: list[tuple[str, Provenance]]  # clips that `w2v prepare` has removed, with their keys


class ClipKeys:
    """Names audio so that the name survives a move of its data folder, and links among folders."""

    def __init__(self) -> None:
        self._folders: dict[str, str] = {}

    def __call__(self, location: str) -> str:
        if name := prepared_name(location):
            return name + location[len(file_of(location)) :]
        folder, name = os.path.split(location)
        if folder not in self._folders:
            self._folders[folder] = os.path.join(os.path.realpath(folder), "")
        return self._folders[folder] + name


def provenance_of(split: Split, folder: Path) -> list[Provenance | None]:
    """Returns the entry of each of the split's clips, or None where it has none."""
    entries, key = read_provenance(folder).entries, ClipKeys()
    if not entries:
        return [None] * len(split)
    found = (entries.get(key(split.location(row))) for row in range(len(split)))
    return [some[0] if some and some[0].where else None for some in found]


def read_provenance(folder: Path) -> Record:
    """Returns the folder's record, which is empty if another program or release 0.2 made it."""
    record, key = Record({}, {}, []), ClipKeys()
    if not (path := folder / PROVENANCE).exists():
        return record
    try:
        lines = decode(path.read_bytes(), path, way_out=WAY_OUT).split("\n")
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). {WAY_OUT}") from None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            if not isinstance(fields := json.loads(line), dict):
                raise ValueError("it is not a JSON object")
            if record.header:
                if (entry := _entry(fields)).is_removed:
                    record.removed.append((fields["audio"], entry))
                else:
                    record.entries.setdefault(key(fields["audio"]), []).append(entry)
            elif type(fields.get("format")) is not int:
                raise ValueError("it lacks the `format` that `w2v prepare` starts the file with")
            elif fields["format"] > FORMAT:
                raise InputError(f"{path} is from a later release. Upgrade w2v_plugin.")
            else:
                record.header.update(fields)
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            cause = f"not JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{path}:{number}: the line is damaged ({cause}). {WAY_OUT}") from None
    if not record.header:
        raise InputError(f"{path} is empty. {WAY_OUT}")
    return record


def _entry(fields: dict[str, Any]) -> Provenance:
    values = {**Provenance._field_defaults, **fields}
    for name, types in _TYPES.items():
        if type(values.get(name, ...)) not in types:
            raise ValueError(f"`{name}` is {'of the wrong kind' if name in values else 'missing'}")
    for name, kinds in _LISTS.items():
        value = values[name]
        if type(value) not in (list, tuple) or list(map(type, value)) not in ([], kinds):
            raise ValueError(f"`{name}` is not a list of {len(kinds)} whole numbers")
        values[name] = tuple(value)
    if (values["start"] is None) != (values["end"] is None):
        raise ValueError("it has only one of `start` and `end`")
    return Provenance._make(map(values.__getitem__, Provenance._fields))


def write_provenance(
    path: Path, header: Mapping[str, object], entries: Iterable[tuple[str, Provenance]]
) -> None:
    """Writes the header, and each entry with the location of its audio."""
    key, encode = ClipKeys(), json.JSONEncoder(ensure_ascii=False).encode
    # A name that is not UTF-8 holds lone surrogates, whose Python escapes are JSON's too.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(encode({"format": FORMAT, **header}) + "\n")
        for location, entry in entries:
            file.write(encode({"audio": key(location), **entry._asdict()}) + "\n")


def is_provenance(path: Path) -> bool:
    """Returns whether `w2v prepare` wrote the file. A user's own table may have the same name."""
    if path.name != PROVENANCE or not path.is_file():
        return False
    with path.open("rb") as file:
        return _FORMAT_FIELD.search(file.readline(1 << 20).replace(b"\0", b"")) is not None
