"""Writes a TextGrid: a new one, or a copy whose other text stays as it was, in the same form."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from w2v_plugin.decode.drafts import TierEdit
from w2v_plugin.prepare.cues import Cue
from w2v_plugin.prepare.textgrid import TextGridFile
from w2v_plugin.prepare.verbatim import Splice, Verbatim

_Item = dict[str, str]  # an interval's or a point's values as they are written, by their names
_EMPTY = """File type = "ooTextFile"
Object class = "TextGrid"

xmin = 0
xmax = {}
tiers? <absent>
"""


def new_textgrid(edits: Sequence[TierEdit], seconds: float) -> bytes:
    """Returns Praat's long text form, in UTF-8."""
    path = Path("new.TextGrid")
    source = Verbatim(_EMPTY.format(_number(round(seconds, 6))).encode(), path, None)
    return edited_textgrid(source, TextGridFile(source.text, path), edits)


def edited_textgrid(source: Verbatim, grid: TextGridFile, edits: Sequence[TierEdit]) -> bytes:
    """Returns the file with the edits. It becomes UTF-8 if its encoding lacks a new letter."""
    splices = [x for edit in edits if edit.tier in grid.places for x in _edit(source, grid, edit)]
    if new := [edit for edit in edits if edit.tier not in grid.places]:
        tiers = "".join(_tier(grid, n, edit) for n, edit in enumerate(new, grid.size + 1))
        size = str(grid.size + len(new))
        if not grid.has_tiers:
            size = f"<exists> \nsize = {size} \nitem []:" if grid.is_long else f"<exists>\n{size}"
        end = len(source.text.rstrip("\x1a \t\r\n"))
        splices += [Splice(*grid.size_place, size), Splice(end, end, tiers)]
    text = source.spliced(splices)
    try:
        return text.encode(source.encoding)
    except UnicodeEncodeError:
        return text.encode("utf-8-sig")  # the mark counts before an --encoding for its neighbours


def _edit(source: Verbatim, grid: TextGridFile, edit: TierEdit) -> Iterator[Splice]:
    """Yields the new labels of a tier, or all its intervals anew if their number changes."""
    tier, places = edit.tier, grid.places[edit.tier]
    if not (edit.added or edit.removed):
        yield from (Splice(*places.labels[int(x.key)], _quoted(x.text)) for x in edit.filled)
        return
    removed = {cue.key for cue in edit.removed}
    kept = {
        cue.key: (cue.start, cue.end, source.text[slice(*places.labels[int(cue.key)])])
        for cue in tier.cues
        if cue.key not in removed
    }
    kept |= {cue.key: _labelled(cue) for cue in edit.filled}
    labelled = sorted([*kept.values(), *map(_labelled, edit.added)])
    boundaries = [] if removed else sorted(cue.start for cue in tier.gaps)
    items = _intervals(labelled, places.start, places.end, boundaries)
    stop = (places.labels[-1] if places.labels else places.size)[1]
    text = _items(grid, "intervals", items).replace("\r\n", "\n")  # as a label may have them
    yield Splice(places.size[0], stop, text)


def _tier(grid: TextGridFile, number: int, edit: TierEdit) -> str:
    if edit.has_points:
        kind, name = "TextTier", "points"
        items = [{"number": _number(x.start), "mark": _quoted(x.text)} for x in edit.added]
    else:
        kind, name = "IntervalTier", "intervals"
        items = _intervals(list(map(_labelled, edit.added)), grid.start, grid.end, [])
    head = {"class": _quoted(kind), "name": _quoted(edit.tier.name)}
    head |= {"xmin": _number(grid.start), "xmax": _number(grid.end)}
    count = f"\n        {name}: size = " if grid.is_long else "\n"
    return _block(grid, 1, f"item [{number}]:", head) + count + _items(grid, name, items)


def _intervals(
    labelled: Sequence[tuple[float, float, str]],
    start: float,
    end: float,
    boundaries: Sequence[float],
) -> list[_Item]:
    """Returns a tier's intervals. Praat allows no holes, so empty ones end at the `boundaries`."""
    intervals: list[tuple[float, float, str]] = []

    def fill_up(time: float, limit: float) -> None:
        inner = boundaries[bisect_right(boundaries, time) : bisect_left(boundaries, limit)]
        intervals.extend((a, b, '""') for a, b in pairwise([time, *inner, limit]) if b > a)

    for interval in labelled:
        fill_up(start, interval[0])
        intervals.append(interval)
        start = interval[1]
    fill_up(start, end)
    return [{"xmin": _number(a), "xmax": _number(b), "text": text} for a, b, text in intervals]


def _items(grid: TextGridFile, name: str, items: Sequence[_Item]) -> str:
    blocks = (_block(grid, 2, f"{name} [{n}]:", item) for n, item in enumerate(items, 1))
    return str(len(items)) + "".join(blocks)


def _block(grid: TextGridFile, depth: int, title: str, values: _Item) -> str:
    if not grid.is_long:
        return "".join(f"\n{value}" for value in values.values())
    line = "\n" + "    " * depth
    return f"{line}{title}" + "".join(f"{line}    {name} = {x}" for name, x in values.items())


def _labelled(cue: Cue) -> tuple[float, float, str]:
    return cue.start, cue.end, _quoted(cue.text)


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _number(seconds: float) -> str:
    return repr(float(seconds)).removesuffix(".0")
