"""Everything that the user can adjust. Each field is the flag of the same name."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class TableOptions:
    audio_column: str | None = None
    text_column: str | None = None
    speaker_column: str | None = None
    split_column: str | None = None
    encoding: str | None = None
    audio_root: Path | None = None


@dataclass(frozen=True)
class TextOptions:
    case: str = "lower"
    turkish_i: bool | None = None
    keep: str = ""
    replace: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class SplitOptions:
    valid_share: float | None = None
    seed: int | None = None
    ignore_speakers: bool = False


@dataclass(frozen=True)
class Options:
    table: TableOptions = field(default_factory=TableOptions)
    text: TextOptions = field(default_factory=TextOptions)
    split: SplitOptions = field(default_factory=SplitOptions)
    max_seconds: float | None = None
    convert: bool = False
    skip_bad: bool = False
    overwrite: bool = False
