"""Cuts the text of a CSV, TSV or JSON file into numbered rows. Gives the cells no meaning.

CleverCSV is not used: it misreads padded cells and LJ Speech's bars, and gives no line numbers.
"""

from __future__ import annotations

import contextlib
import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from w2v_plugin.audio.reading import AUDIO_SUFFIXES
from w2v_plugin.errors import InputError

Row = tuple[int, list[str]]

SEPARATORS = "\t,;|"
_AUDIO_NAME = re.compile(
    rf"\w({'|'.join(map(re.escape, sorted(AUDIO_SUFFIXES)))})(?!\w)", re.IGNORECASE
)
# Past this many lines, an open quotation mark is a stray one and not a cell with line breaks.
_MAX_LINES_IN_CELL = 200


def split_rows(lines: list[str], separator: str) -> Iterator[Row]:
    """The rows that hold anything, with the line on which each starts.

    Spreadsheets quote cells, which may then span lines. Common Voice quotes nothing, and has
    sentences that open a quotation and never close it; a plain CSV reader swallows the rows that
    follow. So quoting is honoured only where it is well formed and takes in no other clip.
    """
    index = 0
    while index < len(lines):
        quoted = _read_quoted(lines, index, separator) if '"' in lines[index] else None
        cells, used = quoted or (lines[index].split(separator), 1)
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield index + 1, cells
        index += used


def _read_quoted(lines: list[str], start: int, separator: str) -> tuple[list[str], int] | None:
    window = lines[start : start + _MAX_LINES_IN_CELL]
    # The second try allows spaces after a closing mark, as people type them.
    padding = re.compile(rf'(?<=") +(?={re.escape(separator)}|$)')
    for trim in (False, True):
        feed = ((padding.sub("", line) if trim else line) + "\n" for line in window)
        reader = csv.reader(feed, delimiter=separator, strict=True, skipinitialspace=True)
        with contextlib.suppress(csv.Error):
            cells = next(reader)
            break
    else:
        return None
    if any("\n" in cell and separator in cell and _AUDIO_NAME.search(cell) for cell in cells):
        return None
    # Prose holds commas, but lines with the same number of tabs or bars are rows.
    counts = {line.count(separator) for line in window[: reader.line_num] if line}
    if reader.line_num > 1 and separator in "\t|" and len(counts) == 1:
        return None
    return cells, reader.line_num


def is_json(text: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*["\']', text) is not None


def json_rows(text: str, path: Path) -> tuple[list[str], list[Row]]:
    """The keys and the rows of JSON Lines, or of one JSON array of objects."""
    names: dict[str, None] = {}
    records = []
    for line, record in _json_values(text, path):
        if not isinstance(record, dict):
            raise InputError(f'{path}:{line}: expected an object such as {{"audio": ..., ...}}.')
        names.update(dict.fromkeys(record))
        records.append((line, record))
    return list(names), [
        (n, [cell_text(record.get(name)) for name in names]) for n, record in records
    ]


def _json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    # Value by value, to know each one's line, and to take indented objects too.
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[^\s,\[\]]")
    line, start, end = 1, 0, 0
    while found := gap.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(
                f"{path}:{line}: not valid JSON ({cause}). Write one object a line."
            ) from None
        yield line, value


def cell_text(value: Any) -> str:
    if isinstance(value, dict) and "path" in value:  # a Hugging Face audio feature
        value = value["path"]
    elif isinstance(value, list):  # a transcript as a list of words
        value = " ".join(map(cell_text, value))
    is_missing = value is None or value != value  # pandas writes NaN
    return "" if is_missing else str(value).strip()
