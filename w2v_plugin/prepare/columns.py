"""Finds a table's header, and which column holds what."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from w2v_plugin.audio.locate import is_audio
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.options import TableOptions
from w2v_plugin.prepare.rows import SEPARATORS, Row, is_json, json_rows, split_rows

# Names are compared without case, spaces or punctuation.
NAMES = {
    "audio": "audio audio_file audio_filename audio_filepath audio_path clip file file_name "
    "file_path path recording wav wav_file wav_filename wav_path",
    "text": "text sentence transcript transcription normalized_text normalised_text raw_text "
    "normalized_transcription raw_transcription words wrd",
    "speaker": "speaker speaker_id speaker_name client_id spk spk_id",
    "split": "split subset set partition",
    "start": "offset start start_time begin",
    "end": "end end_time stop",
    "duration": "duration",
}
_ROWS_SEARCHED = 100


class NotATable(InputError):
    """The file lacks audio paths or texts. In a folder, it may be there for another purpose."""


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[Row]
    # The lines with text above the header, or above the first clip where there is none.
    title: list[int]
    has_header: bool = True


def parse_table(text: str, path: Path, options: TableOptions) -> Table:
    if is_json(text) or path.suffix.lower() == ".jsonl":
        return Table(path, *json_rows(text, path), title=[])
    lines = text.split("\n")
    tops = {mark: list(islice(split_rows(lines, mark), _ROWS_SEARCHED)) for mark in SEPARATORS}
    audio_names, text_names = _keys("audio", options), _keys("text", options)

    def cut(separator: str, first: int, has_header: bool) -> Table:
        rows = list(split_rows(lines, separator))
        cells = rows[first][1]
        header = cells if has_header else [str(n + 1) for n in range(len(cells))]
        title = [line for line, _ in rows[:first]]
        return Table(path, header, rows[first + has_header :], title, has_header)

    for separator, top in tops.items():
        for index, (_, cells) in enumerate(top):
            if any(map(is_audio, cells)):
                break
            keys = set(map(_key, cells))
            if keys & audio_names and keys & text_names:
                return cut(separator, index, True)

    # No known names: the header, if there is one, is the row above the first clip.
    for separator, top in tops.items():
        for index, (_, cells) in enumerate(top):
            if len(cells) > 1 and any(map(is_audio, cells)):
                has_header = index > 0 and sum(map(bool, top[index - 1][1])) > 1
                return cut(separator, index - has_header, has_header)

    # No file endings either, as in LJ Speech. Take the separator that gives even rows.
    for separator, top in tops.items():
        if top and len(top[0][1]) > 1 and len({len(cells) for _, cells in top}) == 1:
            is_named = any(_key(cell) in audio_names | text_names for cell in top[0][1])
            return cut(separator, 0, is_named or not _numbered(options))
    raise NotATable(
        f"{path} is not a table of clips. It needs a column of audio paths and a column of texts, "
        "with tabs, commas, semicolons or bars between them."
    )


def find_columns(table: Table, options: TableOptions) -> dict[str, int]:
    """Role -> index. Has "audio" and "text", and the other roles where the table does."""
    found = {role: _candidates(table, role, options) for role in NAMES}
    if options.audio_column is None:
        by_content = [i for i in range(len(table.header)) if any(map(is_audio, _sample(table, i)))]
        found["audio"] = (
            [i for i in found["audio"] if i in by_content] or by_content or found["audio"]
        )
    if not found["text"] and not table.has_header and len(table.header) == 2:
        others = [i for i in (0, 1) if i not in found["audio"]]
        found["text"] = [i for i in others if re.search(r"[^\d.,]", "".join(_sample(table, i)))]

    for role in ("audio", "text"):
        if not found[role]:
            raise NotATable(
                f"{table.path}: cannot tell which column holds the {role}. The columns are "
                f"{_describe(table)}. Give its name or number with --{role}-column."
            )
    for role in ("audio", "text", "speaker", "split"):
        if len(found[role]) > 1:
            raise InputError(
                f"{table.path}: more than one column could hold the {role}: "
                f"{_describe(table, found[role])}. Choose one with --{role}-column."
            )
    if found["audio"] == found["text"]:
        raise InputError(
            f"{table.path}: column {_describe(table, found['text'])} cannot hold both the audio "
            "and the text. Correct --audio-column or --text-column."
        )
    return {role: indices[0] for role, indices in found.items() if indices}


def _candidates(table: Table, role: str, options: TableOptions) -> list[int]:
    chosen = getattr(options, f"{role}_column", None)
    keys = _keys(role, options)
    named = [i for i, name in enumerate(table.header) if name and _key(name) in keys]
    if chosen is None or named:
        return named
    if chosen.isdecimal() and 1 <= int(chosen) <= len(table.header):
        return [int(chosen) - 1]
    if chosen == "none" and role in ("speaker", "split"):
        return []
    raise NotATable(
        f"{table.path} has no column {chosen!r}. Give --{role}-column one of {_describe(table)}."
    )


def _keys(role: str, options: TableOptions) -> set[str]:
    chosen = getattr(options, f"{role}_column", None)
    names = NAMES[role].split() if chosen is None else [chosen]
    return {_key(name) for name in names if not name.isdecimal()}


def _key(name: str) -> str:
    # A unit of seconds, as in "Start (s)", is no part of the name.
    return re.sub(r"\((s|sec|seconds)\)|[\W_]", "", name.casefold())


def _numbered(options: TableOptions) -> bool:
    return (options.audio_column or "").isdecimal() and (options.text_column or "").isdecimal()


def _sample(table: Table, column: int) -> list[str]:
    return [cells[column] for _, cells in table.rows[:_ROWS_SEARCHED] if column < len(cells)]


def _describe(table: Table, columns: Iterable[int] | None = None) -> str:
    shown = table.header if table.has_header else table.rows[0][1]
    return ", ".join(f"{i + 1} {shown[i][:40]!r}" for i in columns or range(len(shown))) or "none"
