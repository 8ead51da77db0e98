"""Tables of clips: a spreadsheet, Common Voice, NeMo or Hugging Face metadata."""

from __future__ import annotations

import re
from pathlib import Path

from w2v_plugin.audio.locate import is_audio
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.clips import Clip, first_few
from w2v_plugin.prepare.columns import NotATable, find_columns, parse_table
from w2v_plugin.prepare.layouts.layout import COLUMN_OPTIONS, SEARCH_OPTIONS, Layout
from w2v_plugin.prepare.locate import follow_paths
from w2v_plugin.prepare.records import read_records
from w2v_plugin.prepare.source import ANNOTATION_SUFFIXES, TABLE_SUFFIXES, Source
from w2v_plugin.prepare.split_names import split_of_file, splits_of_folders
from w2v_plugin.prepare.tree import Folder, suffix_of
from w2v_plugin.text.files import NotText


def read_tables(source: Source, folder: Folder) -> list[Clip] | None:
    if source.is_file:
        is_other = suffix_of(source.path.name) in (*ANNOTATION_SUFFIXES, ".parquet")
        return None if is_other else _try(source, [source.path], "").get(source.path)
    if not (tables := source.files(folder, TABLE_SUFFIXES)):
        return None
    recordings = {name.rpartition(".")[0] for name in folder.files if is_audio(name)}
    tables = [
        table
        for table in tables
        if table.stem not in recordings  # metadata of one clip
        and not table.with_suffix(".ltr").exists()  # a manifest from an earlier run
    ]
    named = [table for table in tables if split_of_file(table.stem)]
    # Common Voice's validated.tsv holds all the clips that its other tables would add.
    validated = [table for table in tables if table.name == "validated.tsv"]
    unnamed = sorted(set(tables) - {*named, *validated})
    for group in (named, validated, unnamed):
        read = _try(source, group, folder.split, may_be_unrelated=group is unnamed)
        if len(read) > 1 and group is not named:
            raise InputError(
                f"{folder.path} holds several tables of clips: "
                f"{first_few([table.name for table in read])}. "
                "Give those that you mean as sources, or name them after splits, as in train.csv."
            )
        if read:
            if others := sorted(set(tables) - set(group)):
                source.findings.lists["Not used"] += map(str, others)
            return [clip for clips in read.values() for clip in clips]
    return None


def table_text(source: Source, path: Path) -> str:
    """The text of a file that may list clips. Raises NotATable for well-known binary files."""
    with path.open("rb") as file:
        start = file.read(4)
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1") or start.startswith(b"\x1f\x8b"):
        raise NotATable(
            f"{path} is a workbook, an archive or a Parquet file under another name. "
            "Unpack an archive; save a table as CSV (UTF-8); end a Parquet file's name in .parquet."
        )
    if is_audio(path.name):
        raise NotATable(f"{path} is one recording. Give its folder, or a table of recordings.")
    return source.text(path, may_be_unrelated=True)


def _try(
    source: Source, paths: list[Path], split: str, may_be_unrelated: bool = False
) -> dict[Path, list[Clip]]:
    read = {}
    for path in paths:
        try:
            table = parse_table(table_text(source, path), path, source.options)
            columns = find_columns(table, source.options)
            clips = list(read_records(source, table, columns).values())
        except NotATable as error:
            source.passed_over.append(error)
            continue
        except NotText as error:
            if not may_be_unrelated:
                raise
            source.undecoded[path] = error
            continue
        if path.stem.lower() == "metadata" and "split" not in columns:
            _take_splits_from_paths(clips)
        own = "" if source.is_file else split_of_file(path.stem) or split
        hint = own or split_of_file(path.stem)
        follow_paths(source, path, clips, hint)
        for clip in clips:
            clip.split = clip.split or own
        read[path] = clips
    return read


def _take_splits_from_paths(clips: list[Clip]) -> None:
    """One Hugging Face metadata file can list clips in train/ and test/."""
    folders = [
        [] if Path(clip.audio).is_absolute() else re.split(r"[/\\]", clip.audio)[:-1]
        for clip in clips
    ]
    splits = splits_of_folders(list({name for names in folders for name in names}))
    for clip, names in zip(clips, folders, strict=True):
        clip.split = next((splits[name] for name in names if name in splits), "")


LAYOUT = Layout("table", "a table", read_tables, "branch", (*COLUMN_OPTIONS, *SEARCH_OPTIONS))
