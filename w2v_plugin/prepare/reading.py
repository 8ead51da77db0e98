"""Reads the sources into clips that know where they come from, with their texts cleaned."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.corpus.provenance import Provenance, Record, read_provenance
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, Options, SourceOptions, TextOptions
from w2v_plugin.prepare.cleaning import MARK, UNINTELLIGIBLE, Cleaner, clean_clips, cleaner_for
from w2v_plugin.prepare.destination import Destination
from w2v_plugin.prepare.earlier import is_still_draft, read_symbols, stamp_of
from w2v_plugin.prepare.filters import passing, rejected_by_text
from w2v_plugin.prepare.layouts import read_source
from w2v_plugin.prepare.long_recordings import USUAL_SECONDS, Aligner, cut_long
from w2v_plugin.prepare.report import Findings
from w2v_plugin.prepare.settings import Settings, continued, parse_settings
from w2v_plugin.prepare.source import CorpusSource
from w2v_plugin.prepare.splits import name_sources

Sources = Sequence[tuple[Path, SourceOptions]]


@dataclass
class Reading:
    """What the sources hold."""

    titles: list[str]  # how each was read
    settings: Settings  # for the folder that is written
    symbols: tuple[str, ...] = ()  # those of an earlier dictionary, which keep their numbers
    clips: list[Clip] = field(default_factory=list)
    declined: list[Clip] = field(default_factory=list)  # excluded, or without a usable text
    records: list[Record] = field(default_factory=list)  # of the data folders among the sources

    def keep_symbols(self, symbols: tuple[str, ...], spelt_with: TextOptions) -> None:
        """Keeps an earlier dictionary's order, unless other text options do away with a symbol."""
        letters = {"|"}.union(*(clip.text for clip in self.clips)) if symbols else set()
        if spelt_with == self.settings.text or letters.issuperset(symbols):
            self.symbols = symbols


class _Found(NamedTuple):
    path: Path
    clips: list[Clip]
    is_prepared: bool  # whether it is a data folder that the other sources grow


def read_sources(
    sources: Sources,
    options: Options,
    added_to: Settings | None,
    align: Aligner | None,
    out: Destination,
    findings: Findings,
) -> Reading:
    """Returns the sources' clips. `added_to` has the settings of the folder that --add grows."""
    titles, found = _find_clips(sources, options, added_to, out, findings)
    folders = [(source, read_provenance(source.path)) for source in found if source.is_prepared]
    earlier, symbols = (added_to, ()) if added_to else _grown_from(folders, findings)
    # A lone data folder of another program is cleaned as any corpus is.
    is_foreign = earlier.is_inferred and len(found) == 1 and not added_to
    text = continued(TextOptions() if is_foreign else earlier.text, options.text)
    convert = options.convert or (earlier.convert and not is_foreign)
    reading = Reading(titles, replace(earlier, text=text, convert=convert))
    reading.records = [record for _, record in folders]
    is_turkish = []
    for source in found:
        # The labels of a data folder have been through its own rules already.
        own = replace(text, replace=options.text.replace) if source.is_prepared else text
        clips = source.clips
        if align is not None:
            clips = _cut_long(clips, align, replace(options, text=own), findings)
        _note_origins(clips, source.path, reading.settings)
        kept = passing(clips, rejected_by_text, options.filters, findings)
        clean = cleaner_for([clip.text for clip in kept], own, findings)
        is_turkish.append(clean.turkish_i)
        reading.clips += clean_clips(kept, clean, findings)
        reading.declined += [clip for clip in clips if clip.excluded or not clip.text]
    if not added_to:
        if all(is_turkish):
            reading.settings.text = replace(text, turkish_i=True)
        reading.settings.divided = [os.path.abspath(found[0].path)] if len(found) == 1 else []
        reading.keep_symbols(symbols, earlier.text)
    return reading


def _find_clips(
    sources: Sources,
    options: Options,
    added_to: Settings | None,
    out: Destination,
    findings: Findings,
) -> tuple[list[str], list[_Found]]:
    """Returns how each source was read, and its clips as they are written."""
    opened = [CorpusSource(*source) for source in sources]
    names = [("", "")]
    if len(opened) > 1 or added_to:
        names = name_sources([source.path for source in opened])
    titles, found = [], []
    for source, (corpus, split) in zip(opened, names, strict=True):
        layout, clips = read_source(source)
        out.check_sources(source.findings.guarded)
        out.check_sources(dict.fromkeys(clip.audio for clip in clips))
        findings.add(source.findings)
        titles.append(f"{source.path} as {layout.title}")
        is_prepared = layout.name == "prepared" and not added_to
        # A file that an earlier run divided is not one split, whatever its name.
        is_known = added_to and os.path.abspath(source.path) in added_to.divided
        if is_known or source.options.split_column == "none":
            split = ""
        for clip in clips:
            clip.corpus, clip.split = corpus, clip.split or split
            clip.is_earlier = is_prepared and bool(clip.split)
            clip.is_draft = clip.is_draft or is_still_draft(clip)
            if options.separate_speakers and clip.speaker:
                clip.speaker = f"{corpus}/{clip.speaker}"
        found.append(_Found(source.path, clips, is_prepared))

    return titles, found


def _grown_from(
    folders: Sequence[tuple[_Found, Record]], findings: Findings
) -> tuple[Settings, tuple[str, ...]]:
    """Returns the settings and the symbols of the first data folder among the sources, if any."""
    if not folders:
        return Settings(TextOptions()), ()
    settings, *others = (parse_settings(x.path, record.header, x.clips) for x, record in folders)
    first = folders[0][0].path
    for other in others:
        settings.sources = other.sources | settings.sources
    try:
        return settings, read_symbols(first)
    except InputError:
        findings.notes.append(
            f"The dictionary of {first} is unreadable, so its symbols are numbered anew."
        )
        return settings, ()


def _note_origins(clips: Sequence[Clip], source: Path, settings: Settings) -> None:
    """Notes where each clip comes from, unless it comes from a data folder that says so."""
    if not (clips := [clip for clip in clips if not clip.origin.where]):
        return
    label, here, stamp = settings.label_of(source), os.getcwd(), cache(stamp_of)
    for clip in clips:
        where = os.path.normpath(os.path.join(here, clip.where))
        file = clip.embedded.file if clip.embedded else clip.audio
        clip.origin = Provenance(
            label, where, clip.audio, None, None, clip.speaker, text=clip.text, stamp=stamp(file)
        )


def _cut_long(
    clips: list[Clip], align: Aligner, options: Options, findings: Findings
) -> list[Clip]:
    clean = Cleaner(options.text, turkish_i=False, findings=findings)
    places = {clip.text: clip.where for clip in clips}

    def rules(text: str) -> str:
        # A mark that --drop-matching asks for must still be there to drop the part that has it.
        patterns = options.filters.drop_matching
        spared = {x.lower() for x in MARK.findall(text) if any(p.search(x) for p in patterns)}
        # One word stands for any mark of unintelligible speech, so that no cut falls inside it.
        marked = UNINTELLIGIBLE.sub(" xxx ", clean.apply_rules(text))
        return clean.remove_marks(marked, places[text], spared)

    return cut_long(clips, align, rules, options.filters.max_seconds or USUAL_SECONDS, findings)
