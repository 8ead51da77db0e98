"""Turns other people's corpora into fairseq's manifests, labels and dictionary.

`pipeline` runs the steps: `layouts` finds the clips, `long_recordings` cuts them by alignment,
`cleaning` cleans their texts, `segments` measures their audio, `splits` divides them, `output`
writes them, `destination` puts them in place and `report` describes them. Where a corpus grows,
`earlier` reads what there was, `lineage` knows its clips again, `locating` finds those without
recorded times, and `growth` revises them.

This module has what all the steps share: the `Clip`, and the options, each field of which is the
flag of the same name.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from w2v_plugin.audio.samples import resampled_length
from w2v_plugin.corpus.provenance import Provenance

RATE = 16_000
CASES = ("lower", "upper", "keep")
# Annotators' boundaries are not exact, so neighbours may share this much.
TOUCH_SECONDS = 0.1
TIME_UNITS = ("s", "ms", "samples")

# Start and end of a part of a recording. No end means the recording's.
Span = tuple[float, float | None]
Key = TypeVar("Key")
Item = TypeVar("Item")


class TimeFormat(NamedTuple):
    """How the times in one file are to be read."""

    file: str
    unit: str = "s"  # one of TIME_UNITS, or "" where neither the file nor the user says
    slack: float = 0.05  # times are rounded, so an end may pass the recording's by these seconds


class Embedded(NamedTuple):
    """The place of a recording inside a Parquet file."""

    file: Path
    column: str
    row: int


class NamedChannel(NamedTuple):
    """A channel as a source names it, before the recording's channels are known."""

    name: str  # the cell, field or tier's name, as --channel can refer to it
    label: str  # the part of it that may be a number or a side; empty if it names no channel
    first: int | None = 1  # the number of the first channel, if the format fixes it
    group: str = ""  # the clips of a group count their channels alike


@dataclass(slots=True)
class Clip:
    """A recording, or a part of one, and its text. Every layout is read into these."""

    audio: str
    text: str
    where: str  # the file and line, for messages
    speaker: str = ""
    split: str = ""
    corpus: str = ""  # names the source, where there are several
    span: Span | None = None  # in the unit of `timing` until measured, and then in seconds
    timing: TimeFormat | None = None
    embedded: Embedded | None = None
    excluded: str = ""  # why a filter leaves the clip out, if one does
    replaced: bool = False  # whether --replace and --replace-regex have been applied to the text
    is_draft: bool = False  # whether the text is still exactly as a model wrote it
    samples: int = 0
    rate: int = 0
    named_channel: NamedChannel | None = None
    channel: int | None = None  # the one to cut from, counted from 0; None for the mix
    channels: int = 0  # how many the recording has
    origin: Provenance = Provenance("", "", "", None, None, "")  # noqa: RUF009
    is_earlier: bool = False  # whether an earlier run has settled its split
    is_stored: bool = False  # whether the folder that is being added to has its audio already
    # By split, its lines of `.ltr` and `.wrd` in that folder, which the user may have edited.
    lines: dict[str, tuple[str, str]] | None = None

    @property
    def track(self) -> tuple[str, int]:
        """The recording and its channel, or -1 for the mix."""
        return self.audio, -1 if self.channel is None else self.channel

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    @property
    def resampled(self) -> int:
        """The length at 16 kHz."""
        return resampled_length(self.samples, self.rate, RATE)


Splits = dict[str, list[Clip]]


class Condition(NamedTuple):
    """One `--where`."""

    column: str
    operator: str
    value: str

    def __str__(self) -> str:
        return "".join(self)


@dataclass(frozen=True)
class SourceOptions:
    """How to read one source."""

    layout: str | None = None
    audio_column: str | None = None
    text_column: str | None = None
    speaker_column: str | None = None
    split_column: str | None = None
    start_column: str | None = None
    end_column: str | None = None
    duration_column: str | None = None
    time_unit: str | None = None
    encoding: str | None = None
    audio_root: Path | None = None
    audio_files: str | None = None
    text_files: str | None = None
    tier: tuple[str, ...] = ()
    recording: tuple[tuple[str, str], ...] = ()  # a tier or speaker, and a pattern for its file
    # A speaker, tier or channel's name, and its channel from 0, or None for the mix.
    channel: tuple[tuple[str, int | None], ...] = ()
    speaker_pattern: re.Pattern[str] | None = None
    where: tuple[Condition, ...] = ()


@dataclass(frozen=True)
class TextOptions:
    case: str = "lower"  # one of CASES, or empty for that of the earlier clips
    turkish_i: bool | None = None
    keep: str = ""
    # --replace and --replace-regex, in the order given.
    replace: tuple[tuple[str | re.Pattern[str], str], ...] = ()


@dataclass(frozen=True)
class FilterOptions:
    min_seconds: float | None = None
    max_seconds: float | None = None
    min_letters_per_second: float | None = None
    max_letters_per_second: float | None = None
    drop_matching: tuple[re.Pattern[str], ...] = ()
    only_matching: tuple[re.Pattern[str], ...] = ()
    drop_overlaps: bool = False


@dataclass(frozen=True)
class SplitOptions:
    valid_share: float | None = None
    seed: int | None = None
    ignore_speakers: bool = False


@dataclass(frozen=True)
class Options:
    text: TextOptions = field(default_factory=TextOptions)
    filters: FilterOptions = field(default_factory=FilterOptions)
    split: SplitOptions = field(default_factory=SplitOptions)
    separate_speakers: bool = False
    convert: bool = False
    skip_bad: bool = False
    overwrite: bool = False
    add: bool = False


def grouped(pairs: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    """Returns the items of each key, in the order in which they come."""
    groups: dict[Key, list[Item]] = {}
    for key, item in pairs:
        groups.setdefault(key, []).append(item)
    return groups
