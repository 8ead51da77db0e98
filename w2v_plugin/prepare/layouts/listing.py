"""Files of ids and texts, whose recordings are found by id: MLS, AISHELL, LJ Speech, Arctic."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from w2v_plugin.audio.files import AUDIO_SUFFIXES
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip
from w2v_plugin.prepare.audio_index import Folder, Wanted, choosing, suffix_of
from w2v_plugin.prepare.layouts.kaldi import read_entries
from w2v_plugin.prepare.layouts.pairs import has_time_cells
from w2v_plugin.prepare.layouts.table import find_time_columns, read_records, table_text
from w2v_plugin.prepare.source import (
    ANNOTATION_SUFFIXES,
    COLUMN_OPTIONS,
    NORMALISED,
    TABLE_SUFFIXES,
    CorpusSource,
    adopt,
    list_unused_audio,
)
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
    # The view of the source that read it, so that the faults of an unused file do not count.
    source: CorpusSource

    def rank(self) -> tuple[bool, ...]:
        sample = self.clips[:100]
        has_prose = 2 * sum(is_prose(clip.text) for clip in sample) > len(sample)
        return has_prose, *_rank_of_name(self.path)


def read_listings(source: CorpusSource, top: Folder) -> list[Clip] | None:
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
            if is_chosen or not (is_output or _ABOUT_OTHERS.search(path.stem)):
                trial = source.trial()
                try:
                    clips = _read(trial, path)
                except (NotATable, NotText) as error:
                    source.passed_over.append(error)
                    if isinstance(error, NotText) and not source.is_file:
                        undecoded[path] = error
                    continue
                if clips:
                    if "utt2spk" in folder.files:
                        _add_speakers(trial, folder.path / "utt2spk", clips)
                    listings.append(_Listing(path, _split_of(path) or folder.split, clips, trial))
    if not listings:
        refuse_undecoded(undecoded, texts_are_missing=True)
        return None
    _find_audio(source, listings)
    chosen = _choose(source, listings)
    for listing in chosen:
        source.findings.add(listing.source.findings)
        source.findings.guarded.append(listing.path)
    clips = [clip for listing in chosen for clip in listing.clips]
    list_unused_audio(source, (clip.audio for clip in clips))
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
    """Whether a file names a recording for every second line, or for every second one in use."""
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
    named = sum(map(names_audio, cells | words))
    return named > 0 and 2 * named >= min(lines, len(stems))


def _read(source: CorpusSource, path: Path) -> list[Clip]:
    text = table_text(source, path)
    sample = _sample_lines(text)
    wants_columns = any(getattr(source.options, name) for name in COLUMN_OPTIONS)
    form = _line_form(source, sample)
    if form and not wants_columns and not _has_cells(source, sample, path):
        return _read_id_lines(source, path, text, form)
    is_table = suffix_of(path.name) in TABLE_SUFFIXES or has_time_cells(sample)
    has_recording = is_table and source.audio.knows(path.stem)
    if not (form or has_recording or _mentions_audio(source, sample)):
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
    # All at once, so that a recording goes to the listing that is nearest to it. Versions of one
    # listing lie in one folder, and are equally near.
    wanted = [
        Wanted(clip.audio, home, clip.split or listing.split, clip.where)
        for listing in listings
        for home in [os.path.dirname(os.path.abspath(listing.path))]
        for clip in listing.clips
    ]
    found = iter(source.audio.find(wanted))
    for listing in listings:
        kept = []
        for clip, recording in zip(listing.clips, found, strict=False):
            if recording:
                if listing.split:
                    recording = recording._replace(split="" if source.is_file else listing.split)
                adopt(source, clip, recording)
            elif clip.text and not clip.excluded:
                listing.source.findings.errors.append(
                    f"{clip.where}: no recording under {source.audio.root} fits {clip.audio!r}. "
                    "Add it, or correct the id."
                )
                continue
            kept.append(clip)
        listing.clips = kept


def _choose(source: CorpusSource, listings: list[_Listing]) -> list[_Listing]:
    """The best listing of each recording. Two that are as good are the user's to choose from."""
    ranks = {listing.path: listing.rank() for listing in listings}
    has_prose = any(rank[0] for rank in ranks.values())
    owners: dict[object, Path] = {}
    unused = []
    for listing in sorted(listings, key=lambda listing: ranks[listing.path], reverse=True):
        path, keys = listing.path, [(clip.audio, clip.span) for clip in listing.clips]
        rivals = [owners[key] for key in keys if key in owners]
        is_version = 2 * len(rivals) > len(keys)
        if is_version and ranks[rivals[0]] == ranks[path]:
            choice = choosing("--text-files", rivals[0], [path])
            raise InputError(
                f"{rivals[0]} and {path} both give texts for the same recordings. Remove one"
                + (f", or choose: {choice}" if choice else ".")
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


def _add_speakers(source: CorpusSource, path: Path, clips: list[Clip]) -> None:
    speakers = read_entries(source, path)
    for clip in clips:
        clip.speaker = speakers.get(clip.audio, ("", clip.speaker))[1]


def _rank_of_name(path: Path) -> tuple[bool, bool, bool]:
    """Whether the name speaks of normalised text, of a split, and of text at all."""
    name = path.name
    return bool(NORMALISED.search(name)), bool(_split_of(path)), bool(_ABOUT_TEXT.search(name))


def _split_of(path: Path) -> str:
    return split_of_file(_ABOUT_TEXT.sub("", path.stem))


def _sample_lines(text: str) -> list[str]:
    """Lines from all over the text, in which to look for ids."""
    lines = [line for line in map(str.strip, text.splitlines()) if line]
    return [line[:_LONGEST_LINE] for line in lines[:: len(lines) // _LINES_TRIED + 1]]


def _line_form(source: CorpusSource, lines: list[str]) -> _Form | None:
    def hits(form: _Form) -> int:
        matches = filter(None, map(form.fullmatch, lines))
        return sum(bool(m["text"]) and source.audio.knows(m["id"]) for m in matches)

    counts = {form: hits(form) for form in _FORMS}
    best = max(counts, key=counts.__getitem__)
    return best if _is_enough(source, counts[best], lines) else None


def _mentions_audio(source: CorpusSource, lines: list[str]) -> bool:
    """Whether the file has ids in some other column than the first."""
    hits = sum(any(map(source.audio.knows, _WORD.findall(line))) for line in lines)
    return _is_enough(source, hits, lines)


def _is_enough(source: CorpusSource, hits: int, lines: list[str]) -> bool:
    # People often download the audio of one part, and the texts of all.
    is_sampled = 2 * len(lines) > _LINES_TRIED
    return hits > 0 and (is_sampled or 2 * hits >= min(len(lines), len(source.audio.recordings)))


def _has_cells(source: CorpusSource, lines: list[str], path: Path) -> bool:
    """Whether the lines that start with an id go on with cells, and not with a text alone."""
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
