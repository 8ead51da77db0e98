"""Tries the layouts on a source, and gathers the clips of the one that fits."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.prepare.channels import apply_answers
from w2v_plugin.prepare.clips import Clip, count
from w2v_plugin.prepare.columns import NoTextColumn
from w2v_plugin.prepare.filters import Where
from w2v_plugin.prepare.layouts import (
    annotated,
    kaldi,
    librispeech,
    listing,
    pairs,
    parquet,
    prepared,
    table,
    transcripts,
)
from w2v_plugin.prepare.layouts.layout import COLUMN_OPTIONS, Layout, OtherLayout
from w2v_plugin.prepare.options import SourceOptions, flag
from w2v_plugin.prepare.source import Source
from w2v_plugin.prepare.split_names import role_of, split_name, splits_of_folders
from w2v_plugin.prepare.tree import fits

# The first round that finds clips decides. The later ones search more widely.
ROUNDS = (
    (kaldi.LAYOUT, table.LAYOUT, librispeech.LAYOUT, pairs.LAYOUT),
    (parquet.LAYOUT,),
    (transcripts.LAYOUT,),
    (annotated.LAYOUT,),
    (listing.LAYOUT,),
    (prepared.LAYOUT,),
)
_FOR_ALL = ("layout", "encoding", "speaker_pattern", "where", "channel")


class _NothingFits(InputError):
    """No further layout fits. Any other error means that one does, but cannot read its files."""


def read_source(source: Source) -> tuple[Layout, list[Clip]]:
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
    _finish(source, layout, clips)
    if source.undecoded:
        listing.refuse_undecoded(source.undecoded, _lacks_texts(source, layout, clips), clips)
    return layout, clips


def _lacks_texts(source: Source, layout: Layout, clips: list[Clip]) -> bool:
    """Whether a recording has no text. Not every layout reports those that it omits."""
    if source.findings.left_out.get("no transcript"):
        return True
    if layout not in (table.LAYOUT, parquet.LAYOUT, kaldi.LAYOUT):
        return False
    used = {clip.audio for clip in clips}
    return any(recording.path not in used for recording in source.audio.recordings)


def _may_be_samples(source: Source, layout: Layout, clips: list[Clip]) -> bool:
    """A corpus may show a few recordings with their texts beside them, and keep the rest apart."""
    if layout not in (pairs.LAYOUT, transcripts.LAYOUT):
        return False
    is_minority = len(source.findings.left_out.get("no transcript", ())) > len(clips)
    return is_minority or any(source.files(folder, (".parquet",)) for folder in source.folders())


def _readings(source: Source) -> Iterator[tuple[Layout, list[Clip], Source]]:
    """What each round that fits finds. After the last, raises the likeliest cause of no more."""
    options = source.options
    rounds = [[one for one in group if options.layout in (None, one.name)] for group in ROUNDS]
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
            if not all(_unused(options, layout) for layout in group):
                raise
            misfit = misfit or error
            continue
        passed_over += trial.passed_over
        if layout and (unused := _unused(options, layout)):
            misfit = misfit or _refusal(source, layout, unused[0])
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


def _walk(source: Source, group: Sequence[Layout]) -> tuple[Layout | None, list[Clip]]:
    found: dict[Layout, Path] = {}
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


def _finish(source: Source, layout: Layout, clips: list[Clip]) -> None:
    options, findings = source.options, source.findings
    # The walk also passes the folders in which a table or wav.scp keeps its audio.
    if places := findings.left_out.pop("no transcript", []):
        used = {clip.audio for clip in clips}
        if places := [place for place in places if os.path.abspath(place) not in used]:
            findings.left_out["no transcript"] = places
    if layout in (pairs.LAYOUT, transcripts.LAYOUT):
        annotated.note_unused(source)
    if layout.name not in ("table", "parquet") or any(clip.split for clip in clips):
        _note_folders_like_splits(source, clips)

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
    apply_answers(clips, options)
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


def _note_folders_like_splits(source: Source, clips: list[Clip]) -> None:
    names = next(source.folders()).folders
    splits = splits_of_folders(names)
    if alike := [name for name in names if role_of(split_name(name)) and name not in splits]:
        source.findings.lists["Not taken for splits (rename them to train, dev or test)"] += [
            str(source.path / name) for name in alike
        ]


def _unused(options: SourceOptions, layout: Layout) -> list[str]:
    given = [field.name for field in fields(options) if getattr(options, field.name)]
    obeyed = (*layout.options, *_FOR_ALL, *["split_column"] * (options.split_column == "none"))
    return [name for name in given if name not in obeyed]


def _refusal(source: Source, layout: Layout, name: str) -> InputError:
    purpose = "is for TextGrid and ELAN files" if name == "tier" else "has nothing to do"
    purpose = "is for tables" if name in COLUMN_OPTIONS else purpose
    return InputError(
        f"{flag(name)} {purpose}, but {source.path} is read as {layout.title}. "
        "Drop the option, or give the file that you mean as the source."
    )


def _nothing_found(source: Source) -> InputError:
    options = source.options
    limits = [name for name in ("layout", "audio_files", "text_files") if getattr(options, name)]
    if limits:
        way_out = f"Check {' and '.join(map(flag, limits))}."
    else:
        way_out = (
            "Expected a table, a Kaldi folder, Parquet files, a file of ids and texts, or "
            "transcripts, subtitles, TextGrids or ELAN files that are named like their recordings."
        )
    return InputError(f"{source.path} holds no transcribed audio. {way_out}")
