"""Where each clip of a data folder comes from: its speaker, and its place in the user's own files.

`w2v prepare` writes `clips.jsonl`, a header line and then an object for each clip. An entry is
found by its audio and not by its line, so it still fits after a manifest was edited or subset.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.audio.files import file_of
from w2v_plugin.corpus.manifest import prepared_name
from w2v_plugin.corpus.split import Split
from w2v_plugin.errors import InputError
from w2v_plugin.text.files import read_text

FORMAT = 1
PROVENANCE = "clips.jsonl"


class Provenance(NamedTuple):
    """One clip as the user knows it."""

    source: str  # the SOURCE that `w2v prepare` was given
    where: str  # the file and line of its text
    recording: str  # the file that holds its sound
    start: float | None  # in seconds; None for a whole recording
    end: float | None
    speaker: str  # empty if it is not known

    def __str__(self) -> str:
        times = "" if self.start is None else f" from {self.start:.2f} to {self.end:.2f} s"
        return f"{self.where} ({self.recording}{times})"


def clip_key(location: str) -> str:
    """Returns what names a clip in `clips.jsonl`, and stays the same if the folder is moved."""
    name = prepared_name(location)
    return name + location[len(file_of(location)) :] if name else location


def read_provenance(folder: Path) -> dict[str, Provenance]:
    """Returns the entries by `clip_key`. A folder that another program made has none."""
    if not (path := folder / PROVENANCE).exists():
        return {}
    header, *entries = map(json.loads, read_text(path).split("\n")[:-1])
    if header["format"] > FORMAT:
        raise InputError(f"{path} has format {header['format']}. Upgrade w2v_plugin.")
    return {x["audio"]: Provenance(*(x[name] for name in Provenance._fields)) for x in entries}


def provenance_of(split: Split, folder: Path) -> list[Provenance | None]:
    """Returns the entry of each of the split's clips, or None where it has none."""
    entries = read_provenance(folder)
    return [entries.get(clip_key(split.location(row))) for row in range(len(split))]
