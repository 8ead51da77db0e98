"""What every source layout is read into."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

# Start and end of a part of a recording. No end means the recording's.
Span = tuple[float, float | None]

TIME_UNITS = ("s", "ms", "samples")

RATE = 16_000


@dataclass(frozen=True)
class TimeFormat:
    """How the times in one file are to be read."""

    file: str
    # "s", "ms" or "samples"; empty where neither the file nor the user says.
    unit: str = "s"
    # Times are rounded, so an end may pass the recording's by this many seconds.
    slack: float = 0.05


class Embedded(NamedTuple):
    """The place of a recording inside a Parquet file."""

    file: Path
    column: str
    row: int


class NamedChannel(NamedTuple):
    """A channel as a source names it, before the recording's channels are known."""

    # The cell, field or tier's name, as --channel can refer to it.
    name: str
    # The part of it that may be a number or a side; empty if it names no channel.
    label: str
    # The number of the first channel, if the format fixes it.
    first: int | None = 1
    # The clips of a group count their channels alike.
    group: str = ""


@dataclass(slots=True)
class Clip:
    audio: str
    text: str
    where: str
    speaker: str = ""
    split: str = ""
    # Names the source, where there are several.
    corpus: str = ""
    # In the unit of `timing` until the audio is measured, and in seconds from then on.
    span: Span | None = None
    timing: TimeFormat | None = None
    embedded: Embedded | None = None
    # Why a filter leaves the clip out, if one does.
    excluded: str = ""
    # Whether --replace and --replace-regex have been applied to the text.
    replaced: bool = False
    samples: int = 0
    rate: int = 0
    named_channel: NamedChannel | None = None
    # The one to cut from, counted from 0, of the recording's `channels`. None means their mix.
    channel: int | None = None
    channels: int = 0

    @property
    def track(self) -> tuple[str, int]:
        """The recording and its channel, or -1 for the mix."""
        return self.audio, -1 if self.channel is None else self.channel

    @property
    def seconds(self) -> float:
        return self.samples / self.rate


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
    # A tier or speaker, and a pattern for its file.
    recording: tuple[tuple[str, str], ...] = ()
    # A speaker, tier or channel's name, and its channel from 0, or None for the mix.
    channel: tuple[tuple[str, int | None], ...] = ()
    speaker_pattern: re.Pattern[str] | None = None
    where: tuple[Condition, ...] = ()


@dataclass(frozen=True)
class TextOptions:
    case: str = "lower"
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
