"""Writes transcripts so that no terminal, spreadsheet or player takes their text for a command.

Subtitles are not written with pysubs2, which reads a cue's braces and backslashes as SubStation's
markup and has no escape for them.
"""

from __future__ import annotations

import html
import json
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from w2v_plugin.decode.cues import cues
from w2v_plugin.decode.transcript import Alignment, Transcript

JSON_FORMAT = 1

# Control characters, line separators, and the stand-ins for bytes of a file name that is not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_FORMULA_STARTS = ("=", "+", "-", "@", '"')
# SubRip has no escapes, so markup characters become their full-width twins.
_SUBRIP_MARKUP = re.compile(r"[<>{}\\]|&(?=#?\w+;)")
_FULL_WIDTH = 0xFEE0


def printable(text: str) -> str:
    """The text on one line, with control characters written as escapes."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def table_row(path: str, *cells: object) -> str:
    """A line of tab-separated cells, none of which a spreadsheet reads as a formula."""
    guarded = [_guarded(path, "./"), *(_guarded(str(cell), "'") for cell in cells)]
    return "\t".join(guarded) + "\n"


def _guarded(cell: str, prefix: str) -> str:
    return printable(prefix + cell if cell.lstrip().startswith(_FORMULA_STARTS) else cell)


def json_line(path: str, transcript: Transcript) -> str:
    words: list[dict[str, Any]] = [
        {
            "word": word.text,
            "start": round(word.start, 3),
            "end": round(word.end, 3),
            "confidence": round(word.confidence, 3),
        }
        for word in transcript.words
    ]
    record: dict[str, Any] = {
        "format": JSON_FORMAT,
        "audio": path,
        "duration": round(transcript.duration, 3),
        "text": transcript.text,
        "words": words,
    }
    if isinstance(transcript, Alignment):
        for entry, word in zip(words, transcript.words, strict=True):
            entry["spoken"] = word.spoken
        record["extra"] = [{"start": round(a, 3), "end": round(b, 3)} for a, b in transcript.extra]
    line = json.dumps(record, ensure_ascii=False)
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n"


def subrip(transcript: Transcript) -> str:
    blocks = []
    for number, (start, end, lines) in enumerate(cues(transcript), 1):
        text = _SUBRIP_MARKUP.sub(
            lambda found: chr(ord(found[0]) + _FULL_WIDTH), "\n".join(map(printable, lines))
        )
        blocks.append(f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n{text}\n\n")
    return "".join(blocks)


def webvtt(transcript: Transcript) -> str:
    blocks = ["WEBVTT\n\n"]
    for start, end, lines in cues(transcript):
        text = html.escape("\n".join(map(printable, lines)), quote=False)
        blocks.append(f"{_clock(start, '.')} --> {_clock(end, '.')}\n{text}\n\n")
    return "".join(blocks)


def word_table(alignment: Alignment) -> str:
    rows = (
        table_row(f"{x.start:.2f}", f"{x.end:.2f}", f"{x.confidence:.3f}", x.text, *notes)
        for x in alignment.words
        for notes in [[] if x.spoken else ["not spoken"]]
    )
    return "".join(rows)


def ctm(path: str, alignment: Alignment) -> str:
    """NIST's format. Spaces part its fields, and it has no place for a word without a length."""
    name = printable(re.sub(r"\s|^;", "_", Path(path).stem))
    return "".join(
        f"{name} 1 {x.start:.2f} {x.end - x.start:.2f} {printable(x.text)} {x.confidence:.3f}\n"
        for x in alignment.words
        if x.end > x.start
    )


def textgrid(alignment: Alignment) -> str:
    """Praat's long text format. Punctuation that stands alone has no length, and no interval."""
    end = round(alignment.duration, 6)
    missing = groupby((x for x in alignment.words if not x.spoken), lambda word: word.start)
    points = [
        {"number": round(time, 6), "mark": " ".join(x.text for x in run)} for time, run in missing
    ]
    words = [(x.start, x.end, x.text) for x in alignment.words if x.end > x.start]
    extra = [(*span, "speech") for span in alignment.extra]
    tiers = [
        ("IntervalTier", "words", "intervals", _intervals(words, end)),
        ("IntervalTier", "not in the text", "intervals", _intervals(extra, end)),
        ("TextTier", "not spoken", "points", points),
    ]
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', ""]
    lines += [*_fields(0, xmin=0, xmax=end), "tiers? <exists> ", "size = 3 ", "item []: "]
    for number, (kind, name, items, entries) in enumerate(tiers, 1):
        lines += [
            f"    item [{number}]:",
            *_fields(2, **{"class": kind}, name=name, xmin=0, xmax=end),
        ]
        lines.append(f"        {items}: size = {len(entries)} ")
        for place, entry in enumerate(entries, 1):
            lines += [f"        {items} [{place}]:", *_fields(3, **entry)]
    return "\n".join(lines) + "\n"


def _intervals(labelled: Sequence[tuple[float, float, str]], end: float) -> list[dict[str, Any]]:
    """A tier has no holes, so empty intervals fill them."""
    entries, time = [], 0.0
    for start, stop, text in [*labelled, (end, end, "")]:
        for limit, label in ((round(start, 6), ""), (round(stop, 6), text)):
            if limit > time:
                entries.append({"xmin": time, "xmax": limit, "text": label})
                time = limit
    return entries


def _fields(depth: int, **values: Any) -> list[str]:
    def shown(value: Any) -> str:
        return '"' + printable(value).replace('"', '""') + '"' if isinstance(value, str) else value

    return [f"{'    ' * depth}{name} = {shown(value)} " for name, value in values.items()]


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    whole, fraction = divmod(milliseconds, 1000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}{point}{fraction:03}"
