"""Files of ids and texts: LibriSpeech, MLS, AISHELL, LJ Speech, Arctic."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from w2v_plugin.audio.files import AUDIO_SUFFIXES
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip
from w2v_plugin.prepare.annotation_formats import ANNOTATION_SUFFIXES
from w2v_plugin.prepare.audio_index import Folder, Wanted, home_of, or_choose, suffix_of
from w2v_plugin.prepare.layouts.data_folders import read_entries
from w2v_plugin.prepare.layouts.pairs import audio_by_stem, has_time_cells
from w2v_plugin.prepare.layouts.table import find_time_columns, read_records, table_text
from w2v_plugin.prepare.report import Findings
from w2v_plugin.prepare.source import COLUMN_OPTIONS, NORMALISED, TABLE_SUFFIXES, CorpusSource
from w2v_plugin.prepare.splits import split_of_file
from w2v_plugin.prepare.tables import NotATable, NoTextColumn, find_columns, is_prose, parse_table
from w2v_plugin.text.files import NotText

_SUFFIXES = (*TABLE_SUFFIXES, "", ".txt", ".text", ".trn", ".trans", ".transcription", ".data")
_ABOUT_TEXT = re.compile(r"trans(cript(ion)?s?)?|text|prompts?|sentences?|labels?", re.IGNORECASE)
# These hold no transcripts, though most have ids.
_ABOUT_OTHERS = re.compile(
    r"segments|^(utt|spk|reco)2|phone|^(utt_?spk|handles|readme|licen[cs]e|copying)$", re.IGNORECASE
)

_Form = re.Pattern[str]
# The first of those that fit most lines is taken.
_FORMS = [
    re.compile(form)
    for form in (
        r'\(\s*(?P<id>\S+)\s+"(?P<text>.*)"\s*\)',  # Festival
        r"(?P<id>[^\t]+?) *(?:\t(?P<text>.*))?",
        r"(?P<id>[^|]+?)\s*\|(?P<text>.*)",
        r"(?P<id>[^\s:,;]+)\s*(?:::?|[,;])(?P<text>.*)",
        r"(?P<id>\S+)(?:\s+(?P<text>.*))?",  # Kaldi
        r"(?:<s>)?(?P<text>.*?)(?:</s>)?\s*\((?P<id>[^()\s]+)\)",  # Sphinx and sclite
    )
]
_LINES_TRIED = 1000
_LONGEST_LINE = 10_000
_WORD = re.compile(r'[^\s,;|"()]+')


@dataclass
class _Listing:
    path: Path
    split: str
    clips: list[Clip]
    findings: Findings  # its own, so that the faults of an unused file do not count

    def rank(self) -> tuple[bool, ...]:
        sample = self.clips[:100]
        has_prose = 2 * sum(is_prose(clip.text) for clip in sample) > len(sample)
        return has_prose, *_rank_of_name(self.path)


def read_librispeech(source: CorpusSource, folder: Folder) -> list[Clip] | None:
    """Returns the clips of one chapter, whose folder has the audio and a `.trans.txt`."""
    listings = [name for name in folder.files if name.endswith(".trans.txt")]
    if source.is_file or not listings:
        return None
    audio, home = audio_by_stem(source, folder), os.path.abspath(folder.path)
    clips = []
    for name in listings:
        # Ids are SPEAKER-CHAPTER-NUMBER, and in Zeroth's copy of the layout have underscores.
        for key, (where, text) in read_entries(source, folder.path / name).items():
            file = audio.pop(key, f"{key.replace('/', '_')}.flac")
            speaker = key.split("-" if "-" in key else "_")[0]
            clips.append(Clip(os.path.join(home, file), text, where, speaker))
    for name in audio.values():
        source.findings.left_out["no transcript"].append(str(folder.path / name))
    return clips


def read_listings(source: CorpusSource, top: Folder) -> list[Clip] | None:
    """Returns the clips of the source's lists, whose recordings may lie anywhere in it."""
    # An STM line starts with a recording's name too, but its times are no text.
    is_annotation = source.is_file and suffix_of(source.path.name) in ANNOTATION_SUFFIXES
    if is_annotation or not source.audio.recordings:
        return None
    listings = []
    undecoded: dict[Path, NotText] = {}
    for folder in source.folders():
        for path in [source.path] if source.is_file else source.files(folder, _SUFFIXES):
            is_chosen = source.is_file or source.options.text_files
            is_output = path.with_suffix(".ltr").name in folder.files or ".ltr." in path.name
            if not is_chosen and (is_output or _ABOUT_OTHERS.search(path.stem)):
                continue
            try:
                clips = _read(trial := source.trial(), path)
            except (NotATable, NotText) as error:
                source.passed_over.append(error)
                if isinstance(error, NotText) and not source.is_file:
                    undecoded[path] = error
                continue
            if clips and "utt2spk" in folder.files:
                speakers = read_entries(source, folder.path / "utt2spk")
                for clip in clips:
                    clip.speaker = speakers.get(clip.audio, ("", clip.speaker))[1]
            if clips:
                split = _split_of(path) or folder.split
                listings.append(_Listing(path, split, clips, trial.findings))
    if not listings:
        refuse_undecoded(undecoded, texts_are_missing=True)
        return None
    _find_audio(source, listings)
    chosen = _choose(source, listings)
    for listing in chosen:
        source.findings.add(listing.findings)
        source.findings.guarded.append(listing.path)
    clips = [clip for listing in chosen for clip in listing.clips]
    source.list_unused_audio(clip.audio for clip in clips)
    refuse_undecoded(undecoded, bool(source.findings.left_out.get("no transcript")), clips)
    return clips


def refuse_undecoded(
    errors: dict[Path, NotText], texts_are_missing: bool, clips: Sequence[Clip] = ()
) -> None:
    """Raises for a file that could not be decoded, unless nothing suggests that it is needed."""
    for path in sorted(errors, key=_rank_of_name, reverse=True):
        if texts_are_missing or any(_rank_of_name(path)) or _lists_audio(path, clips):
            raise errors[path]


def _lists_audio(path: Path, clips: Sequence[Clip]) -> bool:
    """Returns whether a file that cannot be decoded is a list of recordings, by its bytes."""
    stems = {os.fsencode(Path(clip.audio).stem) for clip in clips}
    suffixes = set(map(os.fsencode, AUDIO_SUFFIXES))
    content = path.read_bytes().replace(b"\0", b"")  # UTF-16 has one beside each ASCII letter
    cells = {cell.strip() for cell in re.split(rb'[\r\n\t,;|"]', content)}
    words = {word for cell in cells for word in re.split(rb"[\s()]", cell)}

    def names_audio(word: bytes) -> bool:
        name = word.replace(b"\\", b"/").rpartition(b"/")[2]
        stem, suffix = os.path.splitext(name)
        is_prose_or_mail = re.search(rb"[ @]", name) and stem not in stems  # `j@example.edu.au`
        return name in stems or (suffix.lower() in suffixes and not is_prose_or_mail)

    lines = sum(bool(line.strip()) for line in content.splitlines())
    return _is_list(sum(map(names_audio, cells | words)), lines, len(stems))


def _read(source: CorpusSource, path: Path) -> list[Clip]:
    """Returns the clips of a file of lines with an id and a text, or of a table with ids."""
    text = table_text(source, path)
    lines = [line for line in map(str.strip, text.splitlines()) if line]
    sample = [line[:_LONGEST_LINE] for line in lines[:: len(lines) // _LINES_TRIED + 1]]
    # Where the sample is only a part of the lines, one id in it is enough.
    recordings = 0 if 2 * len(sample) > _LINES_TRIED else len(source.audio.recordings)
    hits = {form: _count_ids(source, form, sample) for form in _FORMS}
    best = max(hits, key=hits.__getitem__)
    form = best if _is_list(hits[best], len(sample), recordings) else None
    wants_columns = any(getattr(source.options, name) for name in COLUMN_OPTIONS)
    if form and not wants_columns and not _has_cells(source, sample, path):
        return _read_id_lines(source, path, text, form)
    is_table = suffix_of(path.name) in TABLE_SUFFIXES or has_time_cells(sample)
    has_recording = is_table and source.audio.knows(path.stem)
    # The ids may be in another column than the first.
    mentions = (any(map(source.audio.knows, _WORD.findall(line))) for line in sample)
    if not (form or has_recording or _is_list(sum(mentions), len(sample), recordings)):
        return []
    table = parse_table(text, path, source.options)
    audio = None
    if has_recording and not form and not source.options.audio_column:
        # An annotator's export for the recording of the same name.
        if not find_time_columns(table, source.options):
            if has_time_cells(sample):
                raise NoTextColumn(
                    f"{path}: cannot tell which columns hold the times. The columns are "
                    f"{table.describe()}. Give --start-column and --end-column."
                )
            return []
        audio = len(table.header)
        rows = [(n, [*(c + [""] * audio)[:audio], path.stem, *c[audio:]]) for n, c in table.rows]
        table = replace(table, header=[*table.header, ""], rows=rows)
    columns = find_columns(table, source.options, source.audio.knows, audio)
    return list(read_records(source, table, columns).values())


def _find_audio(source: CorpusSource, listings: list[_Listing]) -> None:
    """Finds the audio of all listings at once, so that each recording goes to the nearest."""
    # Versions of one listing lie in one folder, and are equally near.
    wanted = [
        Wanted(clip.audio, home, clip.split or listing.split, clip.where)
        for listing in listings
        for home in [home_of(listing.path)]
        for clip in listing.clips
    ]
    found = iter(source.audio.find(wanted))
    for listing in listings:
        kept = []
        for clip, recording in zip(listing.clips, found, strict=False):
            if recording:
                if listing.split:
                    recording = recording._replace(split="" if source.is_file else listing.split)
                source.adopt(clip, recording)
            elif clip.text and not clip.excluded:
                listing.findings.errors.append(
                    f"{clip.where}: no recording under {source.audio.root} fits {clip.audio!r}. "
                    "Add it, or correct the id."
                )
                continue
            kept.append(clip)
        listing.clips = kept


def _choose(source: CorpusSource, listings: list[_Listing]) -> list[_Listing]:
    """Returns the best listing of each recording. Two that are as good are the user's choice."""
    ranks = {listing.path: listing.rank() for listing in listings}
    has_prose = any(rank[0] for rank in ranks.values())
    owners: dict[object, Path] = {}
    unused = []
    for listing in sorted(listings, key=lambda listing: ranks[listing.path], reverse=True):
        path, keys = listing.path, [(clip.audio, clip.span) for clip in listing.clips]
        rivals = [owners[key] for key in keys if key in owners]
        is_version = 2 * len(rivals) > len(keys)
        if is_version and ranks[rivals[0]] == ranks[path]:
            raise InputError(
                f"{rivals[0]} and {path} both give texts for the same recordings. "
                f"Remove one{or_choose('--text-files', rivals[0], path)}"
            )
        # Single words beside sentences are more likely speakers or labels, unless the name says so.
        if is_version or (has_prose and not any(ranks[path])):
            unused.append(path)
        else:
            owners |= dict.fromkeys(keys, path)
    if unused:
        source.findings.lists["Not used (--text-files chooses)"] += map(str, unused)
    skipped = set(unused)
    return [listing for listing in listings if listing.path not in skipped]


def _rank_of_name(path: Path) -> tuple[bool, bool, bool]:
    """Returns whether the name speaks of normalised text, of a split, and of text at all."""
    name = path.name
    return bool(NORMALISED.search(name)), bool(_split_of(path)), bool(_ABOUT_TEXT.search(name))


def _split_of(path: Path) -> str:
    return split_of_file(_ABOUT_TEXT.sub("", path.stem))


def _count_ids(source: CorpusSource, form: _Form, lines: list[str]) -> int:
    matches = filter(None, map(form.fullmatch, lines))
    return sum(bool(match["text"]) and source.audio.knows(match["id"]) for match in matches)


def _is_list(hits: int, lines: int, recordings: int) -> bool:
    """Returns whether a file names a recording for every second line, or every second recording.

    People often download the audio of one part, and the texts of all.
    """
    return hits > 0 and 2 * hits >= min(lines, recordings)


def _has_cells(source: CorpusSource, lines: list[str], path: Path) -> bool:
    """Returns whether the lines that start with an id go on with cells, not with a text alone."""
    rows = [line for line in lines if (word := _WORD.search(line)) and source.audio.knows(word[0])]
    rows = rows or lines
    marks, fewest = ("\t,;|", 1) if suffix_of(path.name) in TABLE_SUFFIXES else ("\t|", 2)
    return any(2 * sum(row.count(mark) >= fewest for row in rows) > len(rows) for mark in marks)


def _read_id_lines(source: CorpusSource, path: Path, text: str, form: _Form) -> list[Clip]:
    clips = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        where = f"{path}:{number}"
        match = form.fullmatch(line)
        if not line or (match and source.audio.knows(match["id"])):
            pass
        elif (other := _FORMS[4].fullmatch(line)) and source.audio.knows(other["id"]):
            match = other  # a space where the others have a tab
        elif line.startswith(("#", ";;")) or (number == 1 and not re.search(r"\d", line)):
            source.findings.lists["Taken for a heading or comment, and skipped"].append(where)
            continue
        elif not match:
            source.findings.errors.append(
                f"{where}: the line does not give an id and a text as the others do. Correct it."
            )
        if match:
            clips.append(Clip(match["id"], (match["text"] or "").strip(), where))
    return clips
