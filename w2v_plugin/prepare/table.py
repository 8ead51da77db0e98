"""Reads the clips of one table: a spreadsheet, Common Voice, NeMo or Hugging Face metadata."""

from __future__ import annotations

import re
from pathlib import Path

from w2v_plugin.audio.locate import is_audio
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.clips import Clip, Findings, first_few
from w2v_plugin.prepare.columns import NotATable, find_columns, parse_table
from w2v_plugin.prepare.encodings import read_source_text
from w2v_plugin.prepare.locate import choose_root, find_audio
from w2v_plugin.prepare.options import TableOptions
from w2v_plugin.prepare.splits import split_name, split_of_folder

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".tab", ".psv", ".jsonl", ".ndjson", ".json"})
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?(?:[eE][-+]?\d\d?)?|[.,]\d+)")
# What a spreadsheet puts in place of a cell that it took for a formula.
_FORMULA_ERROR = re.compile(r"#(NAME\?|REF!|VALUE!|N/A|DIV/0!)")


def read_table(path: Path, options: TableOptions, findings: Findings) -> list[Clip]:
    _refuse_binary(path)
    table = parse_table(read_source_text(path, options.encoding, findings), path, options)
    columns = find_columns(table, options)
    findings.tables.append(path)
    if table.title:
        lines = first_few([str(line) for line in table.title])
        findings.notes.append(f"Taken for a title and skipped: {path}, line {lines}")

    clips = []
    width = len(table.header)
    for line, cells in table.rows:
        where = f"{path}:{line}"
        row = {role: cells[index] if index < len(cells) else "" for role, index in columns.items()}
        if table.has_header and cells == table.header:  # tables joined with `cat`
            continue
        if not row["text"] and not is_audio(row["audio"]):
            findings.left_out["no audio file and no transcript"].append(where)
        elif any(cells[width:]):
            findings.errors.append(
                f"{where}: the row has {len(cells)} cells and the table has {width} columns. "
                "Put a text that holds the separator between double quotes."
            )
        elif not row["audio"]:
            findings.errors.append(f"{where}: the row has a text and no audio path. Fill it in.")
        elif _FORMULA_ERROR.fullmatch(row["text"]):
            findings.errors.append(
                f"{where}: the text is {row['text']}, a spreadsheet's error. Type the text again."
            )
        else:
            if "\n" in row["text"]:
                findings.notes.append(f"A text of several lines, read as one clip's: {where}")
            clip = Clip(row["audio"], row["text"], where, row.get("speaker", ""))
            clip.split = split_name(row.get("split", ""))
            try:
                clip.span = parse_span(row.get("start"), row.get("end"), row.get("duration"))
                clips.append(clip)
            except InputError as error:
                findings.errors.append(f"{where}: {error}")

    if path.stem.lower() == "metadata" and "split" not in columns and not options.split_column:
        _take_splits_from_paths(clips)
    root = choose_root(path, [clip.audio for clip in clips], options.audio_root)
    for clip in clips:
        clip.audio = find_audio(root, clip.audio)
    return clips


def parse_span(
    start: str | None, end: str | None, duration: str | None = None
) -> tuple[float, float | None] | None:
    """The part of a recording that the cells name. A duration alone describes the whole file."""
    if start == "" and end:
        raise InputError("the clip has an end and no start. Fill it in.")
    if not start:
        return None
    first = _seconds(start)
    last = _seconds(end) if end else first + _seconds(duration) if duration else None
    if last is not None and last <= first:
        raise InputError(f"the clip runs from {first:g} s to {last:g} s. Correct the times.")
    return first, last


def _seconds(cell: str) -> float:
    if not (match := _TIME.fullmatch(cell)):
        raise InputError(f"{cell!r} is not a time. Write seconds (12.5) or h:mm:ss (0:00:12.5).")
    hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
    return 3600 * hours + 60 * minutes + seconds


def _take_splits_from_paths(clips: list[Clip]) -> None:
    """One Hugging Face metadata file can list clips in train/ and test/."""
    for clip in clips:
        folders = [] if Path(clip.audio).is_absolute() else re.split(r"[/\\]", clip.audio)[:-1]
        clip.split = next(filter(None, map(split_of_folder, folders)), "")


def _refuse_binary(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(4)
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1") or start.startswith(b"\x1f\x8b"):
        raise NotATable(
            f"{path} is a workbook, an archive or a Parquet file. "
            "Unpack an archive; save a table as CSV (UTF-8)."
        )
    if is_audio(path.name):
        raise NotATable(f"{path} is one recording. Give its folder, or a table of recordings.")
