"""The arithmetic from raw runs to table cells."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

Run = dict[str, Any]  # one process's results; it has an "error" if it failed
Runs = dict[str, list[Run]]  # by contender


class Report(NamedTuple):
    text: str  # Markdown
    raw: dict[str, Any]


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        median, low, high = (format(value, spec) for value in self)
        return median if low == high else f"{median} ({low} to {high})"


def spread(values: Iterable[float]) -> Spread:
    ordered = sorted(values)
    return Spread(statistics.median(ordered), ordered[0], ordered[-1])


def failure(runs: Sequence[Run]) -> str | None:
    return next((run["error"] for run in runs if "error" in run), None)


def spreads(runs: Runs, figure: Callable[[Run], float]) -> dict[str, Spread]:
    """A figure of each contender that finished all its runs."""
    return {name: spread(map(figure, own)) for name, own in runs.items() if not failure(own)}


def ratio(figures: dict[str, Spread], above: str | None, below: str | None) -> str:
    if above not in figures or below not in figures:
        return ""
    return f"{figures[above].median / figures[below].median:.2f}"


def highest(figures: dict[str, Spread], names: Iterable[str]) -> str | None:
    return max(figures.keys() & set(names), key=lambda name: figures[name].median, default=None)


def steady_rate(run: Run, audio_seconds: float) -> float:
    """Seconds of real audio a second, over the epochs after the first."""
    steady = run["epochs"][1:]
    return audio_seconds * len(steady) / sum(epoch["seconds"] for epoch in steady)


def warm_up(run: Run) -> float:
    """What the first epoch took beyond a later one: compiling, and filling caches."""
    first, *steady = (epoch["seconds"] for epoch in run["epochs"])
    return first - statistics.mean(steady)


def audio_per_update(run: Run, audio_seconds: float) -> float:
    steady = run["epochs"][1:]
    return audio_seconds * len(steady) / sum(epoch["updates"] for epoch in steady)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Short rows are filled with empty cells."""
    lines = [header, ["---"] * len(header)]
    lines += [[*row, *[""] * (len(header) - len(row))] for row in rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)


def contender_table(header: Sequence[str], runs: Runs, cells: Callable[[str], list[str]]) -> str:
    """A row for each contender. One that failed shows why in place of its figures."""
    rows = ([name, *([why] if (why := failure(runs[name])) else cells(name))] for name in runs)
    return table(["Contender", *header], rows)
