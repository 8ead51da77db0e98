"""Finds a table's columns of times, and what their names and values say of the unit."""

from __future__ import annotations

import re
from dataclasses import dataclass
from statistics import median

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.clips import Span, Timing
from w2v_plugin.prepare.columns import Table, chosen_column, name_key
from w2v_plugin.prepare.options import SourceOptions
from w2v_plugin.prepare.times import is_time, parse_span, parse_time, unit_of

_ROLES = {
    "start": "start|begin|beginning|offset|onset|from|tmin|xmin|in",
    "end": "end|stop|to|tmax|xmax|out|finish",
    "duration": "duration|dur|length|len",
}
_UNITS = {
    "s": "s|sec|secs|second|seconds|ssmsec|hhmmssms|hhmmss",
    "ms": "ms|msec|msecs|millis|millisecond|milliseconds",
    "samples": "sample|samples|sampleindex|samp",
}
_NAME = re.compile(
    "(?:seg|segment|utt|utterance|clip|audio|time|timestamp|t)?"
    f"(?:{'|'.join(f'(?P<{role}>{words})' for role, words in _ROLES.items())})"
    "(?:time|timestamp|point|frame|index|idx)?(?:in)?"
    f"(?:{'|'.join(f'(?P<{unit}>{words})' for unit, words in _UNITS.items())})?"
)
# These are times whatever their cells hold, so that a slip in one is named.
_SURE = re.compile(r"(offset|start|starttime|begin|end|endtime|stop|duration)(s|sec|seconds)?")
_THOUSANDS = re.compile(r"[1-9]\d\d,\d{3}|[1-9]\d?[.,]\d{3}")
_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000)


@dataclass(frozen=True)
class TimeColumns:
    start: int
    end: int | None
    duration: int | None
    timing: Timing
    # Turns the duration into the unit of the start.
    duration_scale: float

    def span(self, cells: list[str]) -> Span | None:
        start, end, duration = (
            None if column is None else cells[column]
            for column in (self.start, self.end, self.duration)
        )
        unit = self.timing.unit
        for cell in (start or "", end or ""):
            if is_time(cell) and unit_of(cell) not in ("", unit or "s"):
                raise InputError(f"{cell!r} is not in the unit of the others. Write all alike.")
            if unit in ("ms", "samples") and _THOUSANDS.fullmatch(cell):
                raise InputError(f"{cell!r} may count thousands. Write it with no separator.")
        if duration and not end and self.duration_scale != 1:
            duration = f"{parse_time(duration) * self.duration_scale:f}"
        return parse_span(start, end, duration)


def find_time_columns(table: Table, options: SourceOptions) -> TimeColumns | None:
    named = {role: _named(table, role) for role in _ROLES}
    # Beside an onset or a start, an offset is where the sound stops.
    offsets = [i for i in named["start"] if name_key(table.header[i]).startswith("offset")]
    onsets = [i for i in named["start"] if name_key(table.header[i]).startswith("onset")]
    if offsets and onsets and not named["end"]:
        named["start"], named["end"] = onsets, offsets
    columns: dict[str, int | None] = {}
    for role, found in named.items():
        if (choice := getattr(options, f"{role}_column")) is not None:
            found = chosen_column(table, f"--{role}-column", choice, may_be_none=True)
        columns[role] = found[0] if found else None
    start, end, duration = columns.values()
    if start is None:
        given = {options.end_column, options.duration_column, options.time_unit} - {None, "none"}
        if given:
            raise InputError(
                f"{table.path}: no column holds the start times. The columns are "
                f"{table.describe()}. Give its name or number with --start-column."
            )
        return None

    unit = options.time_unit or _unit_in_name(table, start) or _unit_in_cells(table, columns)
    scale = 1.0
    if duration is not None and end is None:
        own = _unit_in_name(table, duration) or unit
        scale = {("s", "ms"): 1000, ("ms", "s"): 0.001}.get((own, unit), 1.0)
        if unit == "" and own:
            unit = own
        elif own != unit and scale == 1:
            raise InputError(
                f"{table.path}: the starts are in {unit} and the durations in {own}. "
                "Write both in one unit, or add a column of ends."
            )
    elif end is not None and not options.time_unit:
        own = _unit_in_name(table, end)
        if own and unit and own != unit:
            raise InputError(
                f"{table.path}: the starts are in {unit} and the ends in {own}. Choose two columns "
                f"of one unit with --start-column and --end-column: {table.describe()}."
            )
    return TimeColumns(start, end, duration, Timing(str(table.path), unit), scale)


def _named(table: Table, role: str) -> list[int]:
    sure, likely = [], []
    for index, name in enumerate(table.header if table.has_header else []):
        if (match := _NAME.fullmatch(name_key(name))) and match[role]:
            cells = [cell for cell in table.sample(index) if cell]
            if _SURE.fullmatch(name_key(name)):
                sure.append(index)
            elif _unit_in_name(table, index) or sum(map(is_time, cells)) > len(cells) / 2:
                likely.append(index)
    return sure + likely


def _unit_in_name(table: Table, column: int) -> str:
    match = _NAME.fullmatch(name_key(table.header[column]))
    return next((unit for unit in _UNITS if match and match[unit]), "")


def _unit_in_cells(table: Table, columns: dict[str, int | None]) -> str:
    times = [table.sample(column) for column in columns.values() if column is not None]
    if stated := next(filter(None, map(unit_of, filter(is_time, times[0]))), ""):
        return stated
    if len(times) == 3:
        # SpeechBrain gives start and stop in samples, and the duration in seconds.
        rows = [map(parse_time, row) for row in zip(*times, strict=True) if all(map(is_time, row))]
        ratios = [(end - start) / duration for start, end, duration in rows if duration]
        ratio = median(ratios) if ratios else 1
        if abs(ratio / 1000 - 1) < 0.02:
            return "ms"
        if any(abs(ratio / rate - 1) < 0.02 for rate in _RATES):
            return "samples"
    cells = [cell for cells in times[:2] for cell in cells if is_time(cell)]
    is_whole = all(parse_time(cell).is_integer() and not unit_of(cell) for cell in cells)
    return "" if is_whole else "s"
