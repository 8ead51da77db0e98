"""What every source layout is read into."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(slots=True)
class Clip:
    audio: str
    text: str
    where: str
    speaker: str = ""
    split: str = ""
    # Start and end in seconds, for a part of a recording. No end means the recording's.
    span: tuple[float, float | None] | None = None
    samples: int = 0
    rate: int = 0

    @property
    def seconds(self) -> float:
        return self.samples / self.rate


@dataclass
class Findings:
    """All that the user has to hear about, so that nothing is dropped or guessed in silence."""

    # Broken clips. They stop the command unless it is told to skip them.
    errors: list[str] = field(default_factory=list)
    # Cause -> places, for clips that are whole but of no use.
    left_out: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)


def first_few(items: Sequence[str], limit: int = 3, separator: str = ", ") -> str:
    more = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *more])
