"""Walks a source, recognises its layout and gathers the clips, with the splits it gives them."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from w2v_plugin.audio.locate import is_audio
from w2v_plugin.errors import InputError
from w2v_plugin.prepare.clips import Clip, Findings, first_few
from w2v_plugin.prepare.columns import NotATable
from w2v_plugin.prepare.folders import CHAPTER_SUFFIX, read_chapter, read_pairs
from w2v_plugin.prepare.kaldi import read_kaldi
from w2v_plugin.prepare.options import TableOptions
from w2v_plugin.prepare.output import CONVERTED
from w2v_plugin.prepare.splits import split_of_folder, split_of_table
from w2v_plugin.prepare.table import TABLE_SUFFIXES, read_table

TABLE = "a table"
KALDI = "a Kaldi folder"
LIBRISPEECH = "a LibriSpeech tree"
PAIRS = "audio files with .txt files"
_SKIPPED_FOLDERS = ("__MACOSX", CONVERTED)


def read_source(source: Path, options: TableOptions, findings: Findings) -> tuple[str, list[Clip]]:
    """The layout's name and its clips."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a table or a folder of recordings.")
    if options.audio_root is not None and not options.audio_root.is_dir():
        raise InputError(f"--audio-root {options.audio_root} is not a folder.")
    if source.name == "wav.scp":
        source = source.parent
    if not source.is_dir():
        return TABLE, read_table(source, options, findings)

    walk = _Walk(options, findings)
    walk.visit(source, split="")
    if not walk.layouts:
        raise (
            walk.refused[0]
            if walk.refused
            else InputError(
                f"{source} holds no transcribed audio. Expected a CSV, TSV or JSON Lines table, a "
                "LibriSpeech tree, a Kaldi folder, or audio files with .txt files beside them."
            )
        )
    if len(walk.layouts) > 1:
        found = " and ".join(f"{layout} in {folder}" for layout, folder in walk.layouts.items())
        raise InputError(f"{source} holds {found}. Give the one that you mean as the source.")
    [layout] = walk.layouts
    if layout != TABLE:
        _refuse_unused_options(options, layout, source)
    # The walk also passes the folders in which a table or wav.scp keeps its audio.
    used = {clip.audio for clip in walk.clips}
    places = findings.left_out.pop("no transcript", [])
    if places := [place for place in places if os.path.abspath(place) not in used]:
        findings.left_out["no transcript"] = places
    findings.notes += [f"Not used: {error}" for error in walk.refused]
    return layout, walk.clips


@dataclass
class _Walk:
    options: TableOptions
    findings: Findings
    clips: list[Clip] = field(default_factory=list)
    layouts: dict[str, Path] = field(default_factory=dict)
    refused: list[NotATable] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)

    def visit(self, folder: Path, split: str) -> None:
        # Corpora are often put together from links, which may form a loop.
        if (real := os.path.realpath(folder)) in self.seen:
            return
        self.seen.add(real)
        with os.scandir(folder) as scan:
            entries = sorted((e.name, e.is_dir()) for e in scan if not e.name.startswith("."))
        files = [folder / name for name, is_dir in entries if not is_dir]

        # Kaldi folders and tables list their audio, so the folders below are not searched.
        if ("wav.scp", False) in entries:
            self._add(KALDI, folder, read_kaldi(folder, self.options, self.findings), split)
        elif (clips := self._read_tables(folder, files)) is not None:
            self._add(TABLE, folder, clips, split)
        else:
            encoding = self.options.encoding
            if any(file.name.endswith(CHAPTER_SUFFIX) for file in files):
                self._add(LIBRISPEECH, folder, read_chapter(files, encoding, self.findings), split)
            elif clips := read_pairs(files, encoding, self.findings):
                self._add(PAIRS, folder, clips, split)
            for name, is_dir in entries:
                if is_dir and name not in _SKIPPED_FOLDERS:
                    self.visit(folder / name, split or split_of_folder(name))

    def _add(self, layout: str, folder: Path, clips: list[Clip], split: str) -> None:
        self.layouts.setdefault(layout, folder)
        for clip in clips:
            clip.split = clip.split or split
        self.clips += clips

    def _read_tables(self, folder: Path, files: list[Path]) -> list[Clip] | None:
        recordings = {file.stem for file in files if is_audio(file.name)}
        tables = [
            file
            for file in files
            if file.suffix.lower() in TABLE_SUFFIXES
            and file.stem not in recordings  # metadata of one clip
            and not file.with_suffix(".ltr").exists()  # a manifest from an earlier run
        ]
        named = [table for table in tables if split_of_table(table.stem)]
        # Common Voice's validated.tsv holds all the clips that its other tables would add.
        validated = [table for table in tables if table.name == "validated.tsv"]
        for group in (named, validated, [t for t in tables if t not in named + validated]):
            read = self._try_tables(group)
            if len(read) > 1 and group is not named:
                raise InputError(
                    f"{folder} holds several tables of clips: {first_few([t.name for t in read])}. "
                    "Give one as the source, or name them after their splits, such as train.csv."
                )
            if read:
                if others := [table.name for table in tables if table not in group]:
                    self.findings.notes.append(f"Not used: {first_few(others, 8)} in {folder}")
                return [clip for clips in read.values() for clip in clips]
        return None

    def _try_tables(self, tables: list[Path]) -> dict[Path, list[Clip]]:
        read = {}
        for table in tables:
            try:
                read[table] = read_table(table, self.options, self.findings)
            except NotATable as error:
                self.refused.append(error)
                continue
            for clip in read[table]:
                clip.split = clip.split or split_of_table(table.stem)
        return read


def _refuse_unused_options(options: TableOptions, layout: str, source: Path) -> None:
    unused = [name for name in vars(options) if name.endswith("_column")]
    for name in unused if layout == KALDI else [*unused, "audio_root"]:
        if getattr(options, name) is not None:
            raise InputError(
                f"--{name.replace('_', '-')} is for tables, but {source} is read as {layout}. "
                "Drop the option, or give the table's file as the source."
            )
