"""The steps of `w2v prepare` in order."""

from __future__ import annotations

import copy
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from w2v_plugin.corpus.provenance import PROVENANCE, Provenance, write_provenance
from w2v_plugin.corpus.split import role_of
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, Options, SplitOptions, Splits, filters, growth, report
from w2v_plugin.prepare.destination import DICTIONARY, LOG, Destination
from w2v_plugin.prepare.earlier import (
    Earlier,
    distinct,
    measure_unrecorded,
    read_earlier,
    removed_clips,
)
from w2v_plugin.prepare.lineage import Lineage
from w2v_plugin.prepare.long_recordings import Aligner
from w2v_plugin.prepare.output import gather_audio, split_files, write_audio, write_lines
from w2v_plugin.prepare.reading import Reading, Sources, read_sources
from w2v_plugin.prepare.report import Findings
from w2v_plugin.prepare.segments import measure
from w2v_plugin.prepare.settings import (
    Settings,
    logged_split_settings,
    refuse_conflicts,
    split_settings,
)
from w2v_plugin.prepare.splits import (
    find_copies,
    make_splits,
    merge_splits,
    note_speakers,
    remember_held_out,
)
from w2v_plugin.text.labels import write_dictionary
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS

_EXAMPLES_SHOWN = 5
_ERRORS_SHOWN = 20


def prepare(sources: Sources, out: Path, options: Options, align: Aligner | None = None) -> str:
    """Writes or grows the data folder `out`, and returns the report. `align` cuts recordings."""
    run = _Run(sources, out, options, align)
    return run.add() if options.add else run.write()


class _Run:
    """One command: `write` makes a folder anew, and `add` grows one."""

    def __init__(self, sources: Sources, out: Path, options: Options, align: Aligner | None):
        self._sources, self._out, self._options, self._align = sources, out, options, align
        self._findings = Findings()
        self._kept: set[str] = set()  # the earlier files that stay as they are
        self._changes: list[str] = []  # lines for the top of the report
        self._lineages: list[Lineage] = []  # those whose clips are remembered if they go
        self._destination = Destination(out, options.overwrite or options.add)
        self._destination.check_sources(path for path, _ in sources)
        self._destination.check()

    def write(self) -> str:
        options = self._options
        reading = self._read(None)
        reading.settings.split = split_settings(options, [one for _, one in self._sources])
        old = self._measure([clip for clip in reading.clips if clip.is_earlier], Lineage([]))
        lineage = Lineage([*old, *(x for one in reading.records for x in removed_clips(one, old))])
        self._lineages.append(lineage)
        new = [clip for clip in reading.clips if not clip.is_earlier]
        reading.declined = [clip for clip in reading.declined if not clip.is_earlier]
        new = self._measure(new, lineage, reading.declined)
        self._require([*old, *new])
        # A trial, so that a mistake in the options shows before the audio is converted.
        planned = _divide([copy.copy(clip) for clip in (*old, *new)], options.split, Findings())
        self._destination.check(planned)

        with self._destination.staging(self._kept) as staging:
            clips = self._write_audio([*old, *new], lineage, reading, staging)
            old, new = ([c for c in clips if c.is_earlier == side] for side in (True, False))
            is_grown = old and (new or reading.declined)
            revision = self._revise(lineage, new, reading, []) if is_grown else None
            if revision:
                clips = [*revision.apply(old), *revision.added]
            clips, split_options = self._follow_overwritten(clips, reading)
            splits = self._divide_apart(clips, split_options, list(planned))
            if revision:
                self._changes.append(revision.describe(distinct(splits.values())))
            return self._finish(staging, reading, splits, [], {})

    def add(self) -> str:
        earlier, findings = self._read_grown(), self._findings
        taken_out = distinct(earlier.taken_out.values())
        before = split_files(earlier.splits, self._destination.path)
        reading = self._read(earlier.settings)
        reading.symbols = earlier.symbols
        present = [*earlier.clips, *taken_out]
        lineage = Lineage([*present, *removed_clips(earlier.record, present)])
        self._lineages.append(lineage)
        new = self._measure(reading.clips, lineage, reading.declined)

        with self._destination.staging(self._kept) as staging:
            new = self._write_audio(new, lineage, reading, staging)
            revision = self._revise(lineage, new, reading, taken_out)
            if not (splits := growth.extend_splits(earlier.splits, revision, findings)):
                raise InputError(f"nothing was written, as no clip would be left in {self._out}.")
            self._destination.check(splits)
            theirs = {name: clips for name, clips in earlier.taken_out.items() if name}
            splits = _without(find_copies(theirs | splits, findings), splits)
            self._changes.append(revision.describe(distinct(splits.values())))
            return self._finish(staging, reading, splits, taken_out, before)

    def _read_grown(self) -> Earlier:
        """Returns the folder that --add is to grow, and refuses options that do not fit it."""
        if not (names := self._destination.splits()):
            raise InputError(f"{self._out} holds no prepared data to add to. Drop --add.")
        if given := list(split_settings(Options(split=self._options.split), [])):
            raise InputError(
                f"--{given[0].replace('_', '-')} has nothing to do with --add, which moves no clip "
                "and holds out none. Drop it."
            )
        earlier = read_earlier(self._destination.path, names)
        refuse_conflicts(self._out, earlier.settings, self._options.text, earlier.clips)
        measure_unrecorded([c for c in distinct(earlier.taken_out.values()) if c.split])
        measure_unrecorded(earlier.clips)
        return earlier

    def _read(self, added_to: Settings | None) -> Reading:
        try:
            out, findings = self._destination, self._findings
            return read_sources(self._sources, self._options, added_to, self._align, out, findings)
        except InputError as error:
            # Our own line breaks end a sentence or start a list's item. Others are from a name.
            lines = re.split(r"(?<=\.)\n|\n(?=  )", str(error))
            raise InputError(report.as_text(lines)) from None

    def _measure(
        self, clips: list[Clip], lineage: Lineage, declined: list[Clip] | None = None
    ) -> list[Clip]:
        """Returns the clips that pass the filters, with their lengths.

        `declined` is left with those that do not, as far as they may bear on an earlier clip.
        """
        options, findings = self._options.filters, self._findings
        declined = [] if declined is None else declined
        lineage.follow_recordings([*clips, *declined], findings)
        clips = [*clips, *filter(lineage.has_recording, declined)]
        measured = measure(clips, lineage.headers(clips), findings)
        clips = filters.drop_repeats([c for c in measured if c.text and not c.excluded], findings)
        filters.note_overlaps(clips, options, findings)
        clips = filters.passing(clips, filters.rejected_by_length, options, findings)
        declined[:] = [clip for clip in measured if clip.excluded or not clip.text]
        return clips

    def _write_audio(
        self, clips: list[Clip], lineage: Lineage, reading: Reading, staging: Path
    ) -> list[Clip]:
        """Cuts and converts the clips that are not known yet, and returns all but broken ones."""
        may_be_none = self._options.add and bool(reading.declined)  # which may remove earlier ones
        self._require(clips, may_be_none)
        unread = [clip for clip in clips if clip.is_earlier or not lineage.is_known(clip)]
        broken = set(
            map(id, write_audio(unread, staging, reading.settings.convert, self._findings))
        )
        clips = [clip for clip in clips if id(clip) not in broken]
        self._require(clips, may_be_none)
        cut = [clip for clip in unread if not clip.is_earlier and id(clip) not in broken]
        lineage.recognise_cuts(cut, self._findings)
        return clips

    def _revise(
        self, lineage: Lineage, new: list[Clip], reading: Reading, frozen: list[Clip]
    ) -> growth.Revision:
        is_partial = "broken" in self._findings.left_out or any(
            options.tier or options.audio_files for _, options in self._sources
        )
        return growth.revise(lineage, new, reading.declined, frozen, is_partial, self._findings)

    def _follow_overwritten(
        self, clips: list[Clip], reading: Reading
    ) -> tuple[list[Clip], SplitOptions]:
        """Keeps the splits and the symbols of an earlier result, if that is of the same corpus."""
        options, findings, settings = self._options.split, self._findings, reading.settings
        if not (names := self._destination.splits()):
            return clips, options
        try:
            earlier = read_earlier(self._destination.path, names)
        except InputError as error:
            findings.notes.append(f"The earlier splits are not kept, as they are damaged: {error}")
            return clips, options
        measure_unrecorded(earlier.clips)
        lineage = Lineage([*earlier.clips, *removed_clips(earlier.record, earlier.clips)])
        lineage.follow_recordings(clips, Findings())
        lineage.recognise_cuts(clips, findings)
        clips, _ = growth.set_drafts_aside(lineage, clips, findings)
        self._require(clips)
        descents = lineage.trace(clips, lambda _: True)
        growth.note_dropped(earlier.clips, descents, findings)
        if not growth.is_same_corpus(descents):
            findings.notes.append("Few of the clips were there before, so they are divided anew.")
            return clips, options
        reading.keep_symbols(earlier.symbols, earlier.settings.text)
        given, before = settings.split or {}, earlier.settings.split
        if before is None:
            before = logged_split_settings(self._earlier_log(), given)
        if not given.items() <= before.items():
            findings.notes.append("The options for splits are new, so the clips are divided anew.")
            return clips, options
        self._lineages.append(lineage)
        if (kept := growth.keep_splits(clips, descents, findings)) is not None:
            settings.split = before
            is_merge = len({clip.corpus for clip in kept}) > 1
            return kept, SplitOptions(ignore_speakers=is_merge and options.ignore_speakers)
        return clips, options

    def _earlier_log(self) -> str:
        return (self._destination.path / LOG).read_text("utf-8", "replace").rstrip()

    def _divide_apart(self, clips: list[Clip], options: SplitOptions, planned: list[str]) -> Splits:
        """Returns splits that share no sound."""
        findings = self._findings
        splits = _divide(clips, options, findings)
        splits = _without(find_copies(splits, findings), splits)
        is_growing = any(clip.is_earlier for clip in clips)
        if emptied := [
            x for x in planned if x not in splits and (x == role_of(x) or not is_growing)
        ]:
            findings.notes.append(f"Every clip of {' and '.join(emptied)} was left out.")
        if "valid" in map(role_of, emptied) and len(splits.get("train", ())) > 1:
            # Hold out other clips for validation, and report only what is new.
            left = set(map(id, distinct(splits.values())))
            splits = _divide([c for c in clips if id(c) in left], options, again := Findings())
            findings.notes += [note for note in again.notes if note not in findings.notes]
            findings.lists.update(again.lists)
            splits = _without(find_copies(splits, findings), splits)
        return splits

    def _finish(
        self,
        staging: Path,
        reading: Reading,
        splits: Splits,
        taken_out: list[Clip],
        before: dict[str, list[str]],
    ) -> str:
        """Writes the text files that differ from those `before`, and returns the report."""
        findings, final = self._findings, self._destination.path
        clips = distinct(splits.values())
        remember_held_out(splits)
        gather_audio([clip for clip in clips if not clip.is_stored], staging, final)
        for name, lines in (files := split_files(splits, final)).items():
            # `.wrd` is written along with any change, as it may have been missing or out of step.
            if lines == before.get(name) and (
                name[-3:] != "wrd" or f"{name[:-3]}ltr" in self._kept
            ):
                self._kept.add(name)
            else:
                write_lines(staging / name, lines)
        entries = self._entries(splits, taken_out)
        write_provenance(staging / PROVENANCE, reading.settings.stored(), entries)
        self._write_dictionary(staging, splits, files, reading.symbols)

        if not self._options.split.ignore_speakers:
            note_speakers(splits, findings)
        report.note_other_rates(clips, findings)
        if others := self._destination.others():
            heading = f"Left as they are in {self._out}, and may not fit the new splits"
            findings.lists[heading] += others
        top = [f"Read {' and '.join(reading.titles)}, and wrote {self._out}:"]
        top += [*report.describe_splits(splits), *self._changes]
        letters = report.Letters(clips)

        def describe(limit: int) -> list[str]:
            return [*top, *letters.describe(limit), *report.describe_findings(findings, limit)]

        log = [report.as_text(describe(sys.maxsize))]
        if self._options.add:
            log += ["", "Before that:", self._earlier_log()]
        write_lines(staging / LOG, log)
        ending = f"The full report is in {self._out / LOG}."
        return report.as_text([*describe(_EXAMPLES_SHOWN), ending])

    def _entries(self, splits: Splits, taken_out: list[Clip]) -> Iterator[tuple[str, Provenance]]:
        """Yields the audio and the provenance of each clip that the folder has, or has had."""

        def entry(clip: Clip, split: str, is_removed: bool = False) -> tuple[str, Provenance]:
            role = role_of(split)
            return clip.audio, clip.origin._replace(
                speaker=clip.speaker,
                rate=clip.rate,
                draft=(clip.text or clip.origin.draft) if clip.is_draft else "",
                split=role if role in ("train", "valid", *splits) else split,
                is_removed=is_removed,
            )

        homes = {id(clip): (clip, name) for name, clips in splits.items() for clip in clips}
        yield from (entry(clip, name) for clip, name in homes.values())
        yield from (entry(clip, clip.origin.split) for clip in taken_out)
        noted = [*(clip for clip, _ in homes.values()), *taken_out]
        for lineage in self._lineages:
            gone = lineage.vacated(noted)
            yield from (entry(clip, clip.split, is_removed=True) for clip in gone)
            noted += gone

    def _write_dictionary(
        self, staging: Path, splits: Splits, files: dict[str, list[str]], earlier: Sequence[str]
    ) -> None:
        labels = {
            (id(clip), line): line
            for name, clips in splits.items()
            for clip, line in zip(clips, files[f"{name}.ltr"], strict=True)
        }
        counts = Counter(chain.from_iterable(map(str.split, labels.values())))
        write_dictionary(staging / DICTIONARY, counts, earlier)
        if earlier and (new := sorted(counts.keys() - {*earlier, *FAIRSEQ_SPECIALS})):
            self._changes.append(f"New symbols, numbered after the others: {' '.join(new)}")
        if unused := [symbol for symbol in earlier if symbol not in counts]:
            self._changes.append(f"No longer used, but kept in {DICTIONARY}: {' '.join(unused)}")

    def _require(self, clips: list[Clip], may_be_none: bool = False) -> None:
        """Raises if no clip is left, or if some are broken and may not be skipped."""
        findings, is_enough = self._findings, bool(clips) or may_be_none
        if findings.errors and not (self._options.skip_bad and is_enough):
            skipping = ", or add --skip-bad to leave them out" if is_enough else ""
            way_out = " ".join([*dict.fromkeys(findings.advice), f"Mend them{skipping}."])
            broken = report.count(len(findings.errors), "broken clip")
            lines = [*report.indented(findings.errors, _ERRORS_SHOWN), way_out]
            raise InputError(report.as_text([f"nothing was written, because of {broken}:", *lines]))
        if not is_enough:
            lines = report.describe_findings(findings, _EXAMPLES_SHOWN)
            paths = " and ".join(str(path) for path, _ in self._sources)
            heading = f"no clip with audio and text is left of {paths}."
            raise InputError(report.as_text([heading, *lines]))
        if findings.errors:
            findings.left_out["broken"] += findings.errors
            findings.errors = []


def _divide(clips: Sequence[Clip], options: SplitOptions, findings: Findings) -> Splits:
    divide = merge_splits if len({clip.corpus for clip in clips}) > 1 else make_splits
    return divide(clips, options, findings)


def _without(gone: list[Clip], splits: Splits) -> Splits:
    ids = set(map(id, gone))
    kept = {name: [clip for clip in splits[name] if id(clip) not in ids] for name in splits}
    return {name: clips for name, clips in kept.items() if clips}
