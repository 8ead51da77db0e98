"""The ways in which corpora are laid out, and the choice among them.

To add a layout, write a function that returns its clips, or None for files that are laid out
otherwise, and give it a row in `LAYOUTS`. `listing.read_librispeech` is the shortest example.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Literal, NamedTuple

from w2v_plugin.corpus.split import role_of
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, SourceOptions
from w2v_plugin.prepare.annotation_formats import ANNOTATION_SUFFIXES
from w2v_plugin.prepare.audio_index import Folder, fits
from w2v_plugin.prepare.layouts.annotations import read_annotated
from w2v_plugin.prepare.layouts.data_folders import read_kaldi, read_prepared
from w2v_plugin.prepare.layouts.listing import read_librispeech, read_listings, refuse_undecoded
from w2v_plugin.prepare.layouts.pairs import read_pairs, read_transcripts
from w2v_plugin.prepare.layouts.parquet import read_parquet
from w2v_plugin.prepare.layouts.table import read_tables
from w2v_plugin.prepare.report import count
from w2v_plugin.prepare.segments import apply_channel_options
from w2v_plugin.prepare.source import COLUMN_OPTIONS, CorpusSource, OtherLayout
from w2v_plugin.prepare.splits import split_name, splits_of_folders
from w2v_plugin.prepare.tables import NoTextColumn, Where


class CorpusLayout(NamedTuple):
    name: str  # the value of --layout
    title: str  # completes "Read SOURCE as ..."
    read: Callable[[CorpusSource, Folder], list[Clip] | None]
    options: tuple[str, ...]  # the fields of SourceOptions that it obeys, besides `_FOR_ALL`
    # What one call reads: a folder, a folder with all below it, or the whole source.
    scope: Literal["folder", "branch", "source"] = "source"


_FOR_ALL = ("layout", "encoding", "speaker_pattern", "where", "channel")
_AUDIO = ("audio_files",)
_SEARCH = ("audio_root", "audio_files", "text_files")
_TABLES = (*_SEARCH, *COLUMN_OPTIONS)
_PAIRS = ("audio_files", "text_files", "time_unit")
_TEXTS = (*_SEARCH, "time_unit")
_TIERS = (*_SEARCH, "tier", "recording")

# Those that read folders are tried together, in one walk. The others search more widely, and are
# tried after them in this order. The first that finds clips is taken.
LAYOUTS = (
    CorpusLayout("kaldi", "a Kaldi folder", read_kaldi, ("audio_root", "audio_files"), "branch"),
    CorpusLayout("table", "a table", read_tables, _TABLES, "branch"),
    CorpusLayout("librispeech", "a LibriSpeech tree", read_librispeech, _AUDIO, "folder"),
    CorpusLayout("pairs", "audio files with .txt files", read_pairs, _PAIRS, "folder"),
    CorpusLayout("parquet", "Parquet files", read_parquet, _TABLES),
    CorpusLayout("transcripts", "a transcript for each recording", read_transcripts, _TEXTS),
    CorpusLayout("annotations", "recordings with annotations", read_annotated, _TIERS),
    CorpusLayout("listing", "a list of ids and texts", read_listings, _TABLES),
    CorpusLayout("prepared", "a prepared data folder", read_prepared, ()),
)


class _NothingFits(InputError):
    """No further layout fits. Any other error means that one does, but cannot read its files."""


def read_source(source: CorpusSource) -> tuple[CorpusLayout, list[Clip]]:
    """Returns the layout that fits the source, and its clips."""
    readings = _readings(source)
    layout, clips, trial = next(readings)
    if _may_be_samples(trial, layout, clips):
        fewer = f"--layout {layout.name} fits too, but gives only {count(len(clips), 'clip')}."
        try:
            layout, clips, trial = next(other for other in readings if len(other[1]) > len(clips))
            source.findings.notes.append(fewer)
        except _NothingFits:
            pass
        except InputError as error:
            raise InputError(f"{error}\n{fewer}") from None
    source.findings.add(trial.findings)
    unused = map(str, [*trial.passed_over, *source.undecoded.values()])
    source.findings.notes += [f"Not used: {error}" for error in dict.fromkeys(unused)]
    _report_unused(source, layout, clips)
    _apply_options(source, layout, clips)
    if source.undecoded:
        refuse_undecoded(source.undecoded, _lacks_texts(source, layout, clips), clips)
    return layout, clips


def _lacks_texts(source: CorpusSource, layout: CorpusLayout, clips: list[Clip]) -> bool:
    """Returns whether a recording has no text. Not every layout reports those that it omits."""
    if source.findings.left_out.get("no transcript"):
        return True
    if layout.name not in ("table", "parquet", "kaldi"):
        return False
    used = {clip.audio for clip in clips}
    return any(recording.path not in used for recording in source.audio.recordings)


def _may_be_samples(source: CorpusSource, layout: CorpusLayout, clips: list[Clip]) -> bool:
    """Returns whether the clips may be a few samples of a corpus that keeps the rest apart."""
    if layout.name not in ("pairs", "transcripts"):
        return False
    is_minority = len(source.findings.left_out.get("no transcript", ())) > len(clips)
    return is_minority or bool(source.all_files((".parquet",)))


def _readings(source: CorpusSource) -> Iterator[tuple[CorpusLayout, list[Clip], CorpusSource]]:
    """Yields what each layout that fits finds. After the last, raises the likeliest cause."""
    options = source.options
    allowed = [layout for layout in LAYOUTS if options.layout in (None, layout.name)]
    rounds = [[layout for layout in allowed if layout.scope != "source"]]
    rounds += [[layout] for layout in allowed if layout.scope == "source"]
    passed_over: list[InputError] = []
    misfit = None
    for group in filter(None, rounds):
        trial = source.trial()
        try:
            layout, clips = _walk(trial, group)
        except OtherLayout:
            continue
        except InputError as error:
            # A layout that the options rule out must not stand in the way of one that they fit.
            if not all(_ignored_options(options, layout) for layout in group):
                raise
            misfit = misfit or error
            continue
        passed_over += trial.passed_over
        if layout and (unused := _ignored_options(options, layout)):
            misfit = misfit or _refuse_option(source, layout, unused[0])
        elif layout:
            yield layout, clips, trial
    likely = [error for error in passed_over if isinstance(error, NoTextColumn)]
    if source.undecoded:
        raise _NothingFits(next(iter(source.undecoded.values())))
    if misfit or likely:
        raise _NothingFits(misfit or likely[0])
    cause = passed_over[0] if passed_over else _nothing_found(source)
    if "--audio-root" in str(cause) or source.audio.recordings:
        raise _NothingFits(cause)
    raise _NothingFits(
        f"{cause}\n{source.audio.root} has no recordings: name their folder with --audio-root."
    )


def _walk(
    source: CorpusSource, group: list[CorpusLayout]
) -> tuple[CorpusLayout | None, list[Clip]]:
    found: dict[CorpusLayout, Path] = {}
    clips: list[Clip] = []
    for folder in source.folders():
        for layout in group:
            if (read := layout.read(source, folder)) is not None:
                found.setdefault(layout, folder.path)
                for clip in read:
                    clip.split = clip.split or folder.split
                clips += read
                if layout.scope != "folder":
                    folder.folders.clear()
                break
        if group[0].scope == "source":
            break
    if len(found) > 1:
        both = " and ".join(f"{layout.title} in {folder}" for layout, folder in found.items())
        raise InputError(f"{source.path} holds {both}. Give the one that you mean as the source.")
    return next(iter(found), None), clips


def _report_unused(source: CorpusSource, layout: CorpusLayout, clips: list[Clip]) -> None:
    findings = source.findings
    # The walk also passes the folders in which a table or wav.scp keeps its audio.
    if places := findings.left_out.pop("no transcript", []):
        used = {clip.audio for clip in clips}
        if places := [place for place in places if os.path.abspath(place) not in used]:
            findings.left_out["no transcript"] = places
    if layout.name in ("pairs", "transcripts") and (files := source.all_files(ANNOTATION_SUFFIXES)):
        findings.lists["Not used (--layout annotations reads these)"] += map(str, files)
    if layout.name not in ("table", "parquet") or any(clip.split for clip in clips):
        names = next(source.folders()).folders
        splits = splits_of_folders(names)
        if alike := [name for name in names if role_of(split_name(name)) and name not in splits]:
            heading = "Not taken for splits (rename them to train, dev or test)"
            findings.lists[heading] += [str(source.path / name) for name in alike]


def _apply_options(source: CorpusSource, layout: CorpusLayout, clips: list[Clip]) -> None:
    """Applies the options that every layout obeys."""
    options, findings = source.options, source.findings
    for clip in clips if options.audio_files else ():
        if not fits(clip.audio, options.audio_files):
            clip.excluded = clip.excluded or "not among --audio-files"
    if pattern := options.speaker_pattern:
        for clip in clips:
            if match := pattern.search(clip.audio):
                clip.speaker = match[match.lastindex or 0]
            else:
                findings.errors.append(
                    f"{clip.where}: --speaker-pattern finds nothing in {clip.audio}. Correct it."
                )
                clip.excluded = "no speaker"
    apply_channel_options(clips, options)
    if options.where and not findings.has_columns:
        where = Where(options.where)
        if other := set(where.columns) - {"speaker", "split"}:
            raise InputError(
                f"{source.path} is read as {layout.title}, which has no column {other.pop()!r}. "
                "--where can test `speaker` and `split` here."
            )
        for clip in clips:
            cells = {"speaker": clip.speaker, "split": clip.split}
            clip.excluded = clip.excluded or where.fails(cells)
    if options.split_column == "none":
        for clip in clips:
            clip.split = ""


def _ignored_options(options: SourceOptions, layout: CorpusLayout) -> list[str]:
    given = [field.name for field in fields(options) if getattr(options, field.name)]
    obeyed = (*layout.options, *_FOR_ALL, *["split_column"] * (options.split_column == "none"))
    return [name for name in given if name not in obeyed]


def _refuse_option(source: CorpusSource, layout: CorpusLayout, name: str) -> InputError:
    purpose = "is for TextGrid and ELAN files" if name == "tier" else "has nothing to do"
    purpose = "is for tables" if name in COLUMN_OPTIONS else purpose
    return InputError(
        f"{_flag(name)} {purpose}, but {source.path} is read as {layout.title}. "
        "Drop the option, or give the file that you mean as the source."
    )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _nothing_found(source: CorpusSource) -> InputError:
    options = source.options
    limits = [name for name in ("layout", "audio_files", "text_files") if getattr(options, name)]
    if limits:
        way_out = f"Check {' and '.join(map(_flag, limits))}."
    else:
        way_out = (
            "Expected a table, a Kaldi folder, Parquet files, a file of ids and texts, or "
            "transcripts, subtitles, TextGrids or ELAN files that are named like their recordings."
        )
    return InputError(f"{source.path} holds no transcribed audio. {way_out}")
