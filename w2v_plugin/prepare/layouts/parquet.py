"""Parquet files of the Hugging Face hub or Omnilingual ASR, with the audio in or beside them.

Folders named `column=value`, by which Hive and Arrow partition a data set, count as columns.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from w2v_plugin.audio.reading import read_header
from w2v_plugin.corpus.split import role_of
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, Embedded, tables
from w2v_plugin.prepare.audio_index import Folder
from w2v_plugin.prepare.layouts.table import read_records
from w2v_plugin.prepare.report import first_few, in_parallel, option
from w2v_plugin.prepare.source import CorpusSource
from w2v_plugin.prepare.splits import split_name, split_of_file, without_shard_number
from w2v_plugin.prepare.tables import Table, chosen_column, find_columns, name_key

_BYTE_LIST = re.compile(r"(large_)?list<\w+: u?int8( not null)?>")

_PARTITION = re.compile(r"\w+=.*")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_SPLITS = {name_key(name) for name in tables.NAMES["split"].split()}
# The folders of these columns are parts of one whole. Others, such as those of `language` and
# `version`, hold different things or the same clips again.
_PARTS = {"corpus", *_SPLITS, *map(name_key, tables.NAMES["speaker"].split())}


def read_parquet(source: CorpusSource, top: Folder) -> list[Clip] | None:
    found = source.all_files((".parquet",))
    files = {path: split_of_file(without_shard_number(path.stem)) or found[path] for path in found}
    if not files:
        return None
    folders = list(dict.fromkeys(path.parent for path in files))
    _refuse_several_subsets(source, folders)
    chosen = _choose_folders(source, folders)
    has_splits = any(files.values())
    clips = []
    for path, split in files.items():
        if path.parent not in chosen:
            continue
        if has_splits and not split:  # such as Common Voice's `other` and `invalidated`
            name = path.parent.name if path.stem.isdecimal() else without_shard_number(path.stem)
            split = split_name(name)
        for clip in _read_file(source, path, split):
            clip.split = clip.split or ("" if source.is_file else split)
            clips.append(clip)
    return clips


def _refuse_several_subsets(source: CorpusSource, folders: list[Path]) -> None:
    """Raises for several subsets of a repository, which are other languages or the same clips."""
    subsets: dict[Path, None] = {}
    for folder in folders:
        while folder != source.top and _PARTITION.fullmatch(folder.name):
            folder = folder.parent
        beside = folder.parent.iterdir() if folder != source.top else ()
        has_split_beside = any(role_of(split_name(x.name)) and x.is_dir() for x in beside)
        subsets[folder.parent if has_split_beside else folder] = None
    if len(subsets) > 1:
        raise InputError(
            f"{source.path} holds several sets of Parquet files: "
            f"{first_few(list(map(str, subsets)), 8)}. Give those that you mean as sources."
        )


def _read_file(source: CorpusSource, path: Path, split: str) -> list[Clip]:
    table, kinds = _read_table(path, _partition_columns(source, path.parent))
    if source.options.audio_column is not None:
        columns = chosen_column(table, "--audio-column", source.options.audio_column)
    else:  # a list of bytes may as well be a mask, unless its name says audio
        columns = [
            index
            for index, kind in kinds.items()
            if table.header[index] in ("audio", "audio_bytes") or not _BYTE_LIST.match(str(kind))
        ]
    holders = [index for index in columns if index in kinds and _holds_audio(kinds[index])]
    if len(holders) > 1:
        raise InputError(
            f"{path}: more than one column holds audio: {table.describe(holders)}. "
            "Choose one with --audio-column."
        )
    if not table.rows:
        return []
    if not holders:
        clips = list(read_records(source, table, find_columns(table, source.options)).values())
        source.follow_paths(path, clips, split)
        return clips

    [holder] = holders
    names = [cells[holder] for _, cells in table.rows]
    for number, cells in table.rows:
        cells[holder] = f"{os.path.abspath(path)}/{number}/{cells[holder]}"
    rows = read_records(source, table, find_columns(table, source.options, audio=holder))
    return _measure(source, Embedded(path, table.header[holder], 0), rows, names, split)


def _measure(
    source: CorpusSource, place: Embedded, rows: dict[int, Clip], names: list[str], split: str
) -> list[Clip]:
    """Returns the clips with their embedded audio's headers read, while the file is at hand."""

    def measure(item: tuple[int, bytes | None]) -> None:
        number, content = item
        if (clip := rows.get(number)) is None or clip.excluded or not clip.text:
            return
        if content is not None:
            header = read_header(names[number - 1] or "the audio", content)
            clip.samples, clip.rate, clip.channels = header
            clip.embedded = place._replace(row=number)
        elif names[number - 1]:
            clip.audio = names[number - 1]
            outside.append(clip)
        else:
            raise InputError("the row has a text and no audio. Remove it.")

    outside: list[Clip] = []
    cells = enumerate(tables.stream_cells(place.file, place.column), 1)
    results = in_parallel(measure, cells, len(names), f"Reading {place.file.name}", threads=0)
    for number, result in enumerate(results, 1):
        if result is not None:
            source.findings.errors.append(f"{rows.pop(number).where}: {result}")
    if outside:
        source.follow_paths(place.file, outside, split)
    return list(rows.values())


def _read_table(path: Path, partitions: dict[str, str]) -> tuple[Table, dict[int, Any]]:
    """Returns all but the bulky columns as text, the folders' last, and the file's types."""
    with tables.open_parquet(path) as file:
        schema, length = file.schema_arrow, file.metadata.num_rows
        columns = [_read_column(file, field) or [""] * length for field in schema]
    added = [name for name in partitions if name not in schema.names]
    columns += [[partitions[name]] * length for name in added]
    rows = [(number, list(cells)) for number, cells in enumerate(zip(*columns, strict=True), 1)]
    table = Table(path, [*schema.names, *added], rows, title=[], counts=", row ")
    return table, dict(enumerate(schema.types))


def _read_column(file: Any, field: Any) -> list[str] | None:
    kind, name = field.type, field.name
    if "path" in _members(kind):
        name += ".path"
    # Python cannot hold the nanoseconds of timestamps.
    elif str(kind).startswith(("time", "duration")) or _is_bulky(kind):
        return None
    batches = file.iter_batches(columns=[name], use_threads=False)
    return [tables.cell_text(value) for batch in batches for value in batch.column(0).to_pylist()]


def _is_bulky(kind: Any) -> bool:
    return "binary" in str(kind) or (kind.num_fields > 0 and not str(kind).endswith("string>"))


def _holds_audio(kind: Any) -> bool:
    members = _members(kind)
    is_decoded = {"array", "sampling_rate"} <= members
    is_file = str(kind) in ("binary", "large_binary") or _BYTE_LIST.match(str(kind)) is not None
    return "bytes" in members or is_decoded or is_file


def _members(kind: Any) -> set[str]:
    return {field.name for field in kind} if str(kind).startswith("struct") else set()


def _partition_columns(source: CorpusSource, folder: Path) -> dict[str, str]:
    """Returns the columns that `folder` and those above it give its files.

    A source that is one split is divided anew, as in every layout, so its own split is left out.
    """
    below = len(folder.relative_to(source.top).parts)
    names = takewhile(_PARTITION.fullmatch, reversed(Path(os.path.abspath(folder)).parts))
    columns = {}
    for level, name in enumerate(names):
        column, _, value = name.partition("=")
        if level < below or name_key(column) not in _SPLITS:
            columns[column] = "" if value == _NO_VALUE else unquote(value)
    return dict(reversed(columns.items()))


def _choose_folders(source: CorpusSource, folders: Sequence[Path]) -> set[Path]:
    """Returns the folders that --where lets in. Refuses several languages that were not chosen."""
    conditions = source.options.where
    chosen: set[Path] = set()
    values: dict[str, dict[str, None]] = {}
    for folder in folders:
        columns = _partition_columns(source, folder)
        cells = {name_key(column): value for column, value in columns.items()}
        where = tables.Where([one for one in conditions if name_key(one.column) in cells])
        if cause := where.fails({column: cells[name_key(column)] for column in where.columns}):
            source.findings.lists[f"Not read ({cause})"].append(str(folder))
            continue
        chosen.add(folder)
        for column, value in columns.items():
            values.setdefault(column, {})[value] = None
    if not chosen:
        raise InputError(
            f"--where fits none of the folders {first_few(list(map(str, folders)))}. Correct it."
        )
    may_differ = _PARTS | {name_key(condition.column) for condition in conditions}
    for column, found in values.items():
        if len(found) > 1 and name_key(column) not in may_differ:
            choices = [option("--where", f"{column}={value}") for value in found]
            raise InputError(
                f"{source.path} holds Parquet files of more than one {column}. Name each that "
                f"you mean: {first_few(choices, 8, ' ')}"
            )
    return chosen
