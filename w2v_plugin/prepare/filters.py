"""Leaves clips out by their text, length or overlap, or because they are listed twice."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from w2v_plugin.prepare import TOUCH_SECONDS, Clip, FilterOptions
from w2v_plugin.prepare.report import Findings

_OVERLAPS = "Overlapping in time (--drop-overlaps leaves them out)"

_Test = Callable[[Clip, FilterOptions], str]  # returns why the clip is left out, or ""


def passing(
    clips: list[Clip], test: _Test, options: FilterOptions, findings: Findings
) -> list[Clip]:
    """Returns the clips that pass the test and are not excluded already, and lists the others."""
    kept = []
    for clip in clips:
        if cause := test(clip, options) or clip.excluded:
            clip.excluded = cause
            findings.left_out[cause].append(clip.where)
        else:
            kept.append(clip)
    return kept


def rejected_by_text(clip: Clip, options: FilterOptions) -> str:
    for pattern in options.drop_matching:
        if pattern.search(clip.text):
            return f"matches {pattern.pattern}"
    if options.only_matching and not any(p.search(clip.text) for p in options.only_matching):
        return "does not match " + " or ".join(p.pattern for p in options.only_matching)
    return ""


def rejected_by_length(clip: Clip, options: FilterOptions) -> str:
    speaking_rate = (len(clip.text) - clip.text.count(" ")) / clip.seconds
    if options.max_seconds and clip.seconds > options.max_seconds:
        return f"longer than {options.max_seconds:g} s"
    if options.min_seconds and clip.seconds < options.min_seconds:
        return f"shorter than {options.min_seconds:g} s"
    if options.max_letters_per_second and speaking_rate > options.max_letters_per_second:
        return f"over {options.max_letters_per_second:g} letters a second"
    if options.min_letters_per_second and speaking_rate < options.min_letters_per_second:
        return f"under {options.min_letters_per_second:g} letters a second"
    return ""


def note_overlaps(clips: Sequence[Clip], options: FilterOptions, findings: Findings) -> None:
    """Lists the clips that overlap in time, or excludes them for --drop-overlaps."""
    for clip in _overlapping(clips):
        if options.drop_overlaps:
            clip.excluded = "overlaps another"
        else:
            findings.lists[_OVERLAPS].append(clip.where)


def _overlapping(clips: Sequence[Clip]) -> Iterable[Clip]:
    """Returns the parts of recordings in which another part's words are heard too."""
    parts = [(c.track, c.span[0], c.span[0] + c.seconds, c) for c in clips if c.span is not None]
    found: dict[int, Clip] = {}
    latest_end, latest = 0.0, None
    for track, start, end, clip in sorted(parts, key=lambda part: part[:3]):
        if latest and track == latest.track and start < latest_end - TOUCH_SECONDS:
            found |= {id(latest): latest, id(clip): clip}
        if not latest or track != latest.track or end > latest_end:
            latest_end, latest = end, clip
    return found.values()


def drop_repeats(clips: Sequence[Clip], findings: Findings) -> list[Clip]:
    seen: dict[object, Clip] = {}
    conflicts: dict[object, Clip] = {}
    for clip in clips:
        earlier = seen.setdefault((clip.track, clip.span), clip)
        if earlier is clip:
            continue
        if (earlier.text, earlier.split) == (clip.text, clip.split):
            findings.left_out["listed twice"].append(clip.where)
        else:
            findings.errors.append(_conflict(clip, earlier))
            if earlier.text != clip.text:
                conflicts[clip.track, clip.span] = clip
    # Nothing says that the first text is the right one, or that it covers the whole recording.
    findings.errors += [_conflict(seen.pop(key), other) for key, other in conflicts.items()]
    return list(seen.values())


def _conflict(clip: Clip, other: Clip) -> str:
    return (
        f"{clip.where}: {clip.audio} is also at {other.where}, with another "
        f"{'split' if other.text == clip.text else 'text'}. Remove one of the two."
    )
