"""Reads times as tools write them, and settles their unit against the recordings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from statistics import median

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.clips import Clip, Findings, Span, Timing

_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?(?:[eE][-+]?\d\d?)?|[.,]\d+)(?: ?m?s)?")
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "samples": "samples"}
# Speech has about 4 Chinese characters or 14 Latin letters a second.
_LETTERS_PER_SECOND = (2, 40)
_SAME_LENGTH_SECONDS = 0.1
_PADDING_SECONDS = 1.0


def is_time(cell: str) -> bool:
    return _TIME.fullmatch(cell) is not None


def unit_of(cell: str) -> str:
    """The unit that a time states itself, if any."""
    return "ms" if cell.endswith("ms") else "s" if cell.endswith("s") or ":" in cell else ""


def parse_time(cell: str) -> float:
    if not (match := _TIME.fullmatch(cell)):
        raise InputError(f"{cell!r} is not a time. Write a number (12.5) or h:mm:ss (0:00:12.5).")
    hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
    return 3600 * hours + 60 * minutes + seconds


def parse_span(start: str | None, end: str | None, duration: str | None = None) -> Span | None:
    """The part of a recording that the cells name. A duration alone describes the whole file."""
    if start == "" and end:
        raise InputError("the clip has an end and no start. Fill it in.")
    if not start:
        return None
    first = parse_time(start)
    last = parse_time(end) if end else first + parse_time(duration) if duration else None
    if last is not None and last <= first:
        raise InputError(f"the clip runs from {first:g} to {last:g}. Correct the times.")
    return first, last


def settle_units(clips: Sequence[Clip], findings: Findings) -> None:
    """Turns the spans into seconds. The clips still have their whole recordings' lengths."""
    files: dict[Timing, list[Clip]] = {}
    for clip in clips:
        if clip.span is not None and clip.timing is not None:
            files.setdefault(clip.timing, []).append(clip)
    for timing, timed in files.items():
        units = [timing.unit] if timing.unit else list(_UNIT_NAMES)
        if any(_are_cut_already(timed, unit) for unit in units):
            findings.lists["Used whole, as the recordings are as long as their times say"].append(
                timing.file
            )
            for clip in timed:
                clip.span = None
            continue
        unit = timing.unit or _infer_unit(timing, timed, findings)
        for clip in timed:
            start, end = _in_seconds(clip, unit)
            clip.span = start, (end if clip.span and clip.span[1] else None)


def _infer_unit(timing: Timing, clips: list[Clip], findings: Findings) -> str:
    if _most_fit(clips, "s"):
        return "s"
    fitting = [unit for unit in ("ms", "samples") if _most_fit(clips, unit)]
    slowest, fastest = _LETTERS_PER_SECOND
    likely = [unit for unit in fitting if slowest <= _pace(clips, unit) <= fastest]
    # Milliseconds fit as samples too, but samples would fill a recording only by chance.
    if "ms" in fitting and max(_in_seconds(c, "ms")[1] / c.seconds for c in clips) > 0.5:
        likely = ["ms"]
    if len(likely) == 1:
        heading = f"Times read as {_UNIT_NAMES[likely[0]]} (if they are not, set --time-unit)"
        findings.lists[heading].append(timing.file)
        return likely[0]
    if fitting:
        choices = " or ".join(f"--time-unit {unit}" for unit in fitting)
        raise InputError(
            f"{clips[0].where}: the times do not fit the recordings as seconds. "
            f"Correct them, or say what they count: {choices}"
        )
    return "s"


def _in_seconds(clip: Clip, unit: str) -> tuple[float, float]:
    start, end = clip.span or (0, None)
    scale = {"s": 1, "ms": 1000, "samples": clip.rate}[unit]
    return start / scale, end / scale if end else clip.seconds


def _fits(clip: Clip, unit: str) -> bool:
    start, end = _in_seconds(clip, unit)
    return start < clip.seconds and end <= clip.seconds + _SAME_LENGTH_SECONDS


def _most_fit(clips: list[Clip], unit: str) -> bool:
    # Seconds get the benefit of the doubt, so that a table's few wrong times are named.
    fitting = sum(_fits(clip, unit) for clip in clips)
    return fitting > (0 if unit == "s" and len(clips) < 3 else len(clips) / 2)


def _pace(clips: list[Clip], unit: str) -> float:
    spans = (_in_seconds(clip, unit) for clip in clips)
    return median(
        len(clip.text) / max(end - start, 1e-6)
        for clip, (start, end) in zip(clips, spans, strict=True)
    )


def _are_cut_already(clips: list[Clip], unit: str) -> bool:
    """Some corpora keep the times that each clip had in the recording that it was cut from."""
    if len({clip.audio for clip in clips}) < len(clips) or all(_fits(c, unit) for c in clips):
        return False

    def is_whole(clip: Clip) -> bool:
        start, end = _in_seconds(clip, unit)
        # A start past the end leaves no doubt, so the clip may have been padded.
        slack = _PADDING_SECONDS if start >= clip.seconds else _SAME_LENGTH_SECONDS
        return abs(end - start - clip.seconds) <= slack

    late = sum(_in_seconds(clip, unit)[0] >= clip.seconds for clip in clips)
    # Each recording's first clip starts early, and is padded like the others.
    return sum(map(is_whole, clips)) > (0.5 if 2 * late > len(clips) else 0.9) * len(clips)
