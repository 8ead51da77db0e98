"""What a layout tells about itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from w2v_plugin.prepare.clips import Clip
from w2v_plugin.prepare.source import Source
from w2v_plugin.prepare.tree import Folder

COLUMN_OPTIONS = (
    *(f"{role}_column" for role in ("audio", "text", "speaker", "split")),
    *(f"{role}_column" for role in ("start", "end", "duration")),
    "time_unit",
)
SEARCH_OPTIONS = ("audio_root", "audio_files", "text_files")


@dataclass(frozen=True)
class Layout:
    # The value of --layout.
    name: str
    # Completes "Read SOURCE as ...".
    title: str
    # The clips, or None if the files are not in this layout.
    read: Callable[[Source, Folder], list[Clip] | None]
    # What one call reads: a folder, a folder with all below it, or the whole source.
    scope: Literal["folder", "branch", "source"]
    # The fields of SourceOptions that it obeys, besides those that every layout does.
    options: tuple[str, ...]


class OtherLayout(Exception):
    """The files fit this layout, but a later one reads them better."""
