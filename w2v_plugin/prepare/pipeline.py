"""The steps of `w2v prepare` in order, and the filters that leave clips out on the way."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from w2v_plugin.corpus.split import role_of
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import Clip, FilterOptions, Options, SourceOptions, Splits, report
from w2v_plugin.prepare.cleaning import MARK, UNINTELLIGIBLE, Cleaner, clean_clips
from w2v_plugin.prepare.layouts import read_source
from w2v_plugin.prepare.long_recordings import USUAL_SECONDS, Aligner, cut_long
from w2v_plugin.prepare.output import LOG, Destination, gather_audio, write_audio, write_text_files
from w2v_plugin.prepare.report import Findings
from w2v_plugin.prepare.segments import measure
from w2v_plugin.prepare.source import CorpusSource
from w2v_plugin.prepare.splits import find_copies, make_splits, merge_splits, name_sources

_EXAMPLES_SHOWN = 5
_ERRORS_SHOWN = 20
_OVERLAPS = "Overlapping in time (--drop-overlaps leaves them out)"
# Annotators' boundaries are not exact, so neighbours may share this much.
_TOUCH_SECONDS = 0.1

_Sources = Sequence[tuple[Path, SourceOptions]]
_Test = Callable[[Clip, FilterOptions], str]  # returns why the clip is left out, or ""


def prepare(sources: _Sources, out: Path, options: Options, align: Aligner | None = None) -> str:
    """Writes the data folder `out`, and returns the report. `align` cuts long recordings."""
    findings = Findings()
    paths = [path for path, _ in sources]
    destination = Destination(out, options.overwrite)
    destination.check_sources(paths)
    destination.check()
    try:
        titles, clips = _read(sources, options, align, destination, findings)
    except InputError as error:
        # Our own line breaks end a sentence or start a list's item. Others are from a file's name.
        raise InputError(report.as_text(re.split(r"(?<=\.)\n|\n(?=  )", str(error)))) from None
    clips = _drop_repeats(measure(clips, findings), findings)
    for clip in _overlapping(clips):
        if options.filters.drop_overlaps:
            clip.excluded = "overlaps another"
        else:
            findings.lists[_OVERLAPS].append(clip.where)
    clips = _filter(clips, _rejected_by_length, options.filters, findings)
    _require_clips(paths, clips, findings, options.skip_bad)

    divide = merge_splits if len({clip.corpus for clip in clips}) > 1 else make_splits
    splits = divide(clips, options.split, findings)
    destination.check(splits)
    if others := destination.others():
        findings.lists[f"Left as they are in {out}, and may not fit the new splits"] += others

    with destination.staging() as staging:
        planned = list(splits)
        broken = write_audio(clips, staging, options.convert, findings)
        clips, splits = _without(broken, clips, splits)
        _require_clips(paths, clips, findings, options.skip_bad)
        clips, splits = _without(find_copies(splits, findings), clips, splits)
        if emptied := [name for name in planned if name not in splits]:
            findings.notes.append(f"Every clip of {' and '.join(emptied)} was left out.")
        if "valid" in map(role_of, emptied) and len(splits.get("train", ())) > 1:
            # Hold out other clips for validation, and report only what is new.
            splits = divide(clips, options.split, again := Findings())
            findings.notes += [note for note in again.notes if note not in findings.notes]
            findings.lists.update(again.lists)
            clips, splits = _without(find_copies(splits, findings), clips, splits)
        gather_audio(clips, staging, destination.path)
        report.note_other_rates(clips, findings)
        top = [f"Read {' and '.join(titles)}, and wrote {out}:", *report.describe_splits(splits)]
        letters = report.Letters(clips)

        def describe(limit: int) -> list[str]:
            return [*top, *letters.describe(limit), *report.describe_findings(findings, limit)]

        log = report.as_text(describe(sys.maxsize))
        write_text_files(staging, destination.path, splits, letters.counts, len(clips), log)
    return report.as_text([*describe(_EXAMPLES_SHOWN), f"The full report is in {out / LOG}."])


def _read(
    sources: _Sources, options: Options, align: Aligner | None, out: Destination, findings: Findings
) -> tuple[list[str], list[Clip]]:
    """Returns how each source was read, and the clips with their texts cleaned."""
    opened = [CorpusSource(*source) for source in sources]
    names = name_sources([source.path for source in opened]) if len(opened) > 1 else [("", "")]
    titles, clips = [], []
    for source, (corpus, split) in zip(opened, names, strict=True):
        layout, found = read_source(source)
        out.check_sources(source.findings.guarded)
        out.check_sources(dict.fromkeys(clip.audio for clip in found))
        findings.add(source.findings)
        titles.append(f"{source.path} as {layout.title}")
        for clip in found:
            clip.corpus, clip.split = corpus, clip.split or split
            if options.separate_speakers and clip.speaker:
                clip.speaker = f"{corpus}/{clip.speaker}"
        if align is not None:
            found = _cut_long(found, align, options, findings)
        found = _filter(found, _rejected_by_text, options.filters, findings)
        clips += clean_clips(found, options.text, findings)
    return titles, clips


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


def _filter(
    clips: list[Clip], test: _Test, options: FilterOptions, findings: Findings
) -> list[Clip]:
    """Returns the clips that pass the test and are not excluded already, and lists the others."""
    kept = []
    for clip in clips:
        if cause := test(clip, options) or clip.excluded:
            findings.left_out[cause].append(clip.where)
        else:
            kept.append(clip)
    return kept


def _rejected_by_text(clip: Clip, options: FilterOptions) -> str:
    for pattern in options.drop_matching:
        if pattern.search(clip.text):
            return f"matches {pattern.pattern}"
    if options.only_matching and not any(p.search(clip.text) for p in options.only_matching):
        return "does not match " + " or ".join(p.pattern for p in options.only_matching)
    return ""


def _rejected_by_length(clip: Clip, options: FilterOptions) -> str:
    speaking_rate = (len(clip.text) - clip.text.count(" ")) / clip.seconds
    if options.max_seconds and clip.seconds > options.max_seconds:
        return f"longer than {options.max_seconds:g} s"
    if options.min_seconds and clip.seconds < options.min_seconds:
        return f"shorter than {options.min_seconds:g} s"
    if options.max_letters_per_second and speaking_rate > options.max_letters_per_second:
        return f"over {options.max_letters_per_second:g} letters a second"
    if options.min_letters_per_second and speaking_rate < options.min_letters_per_second:
        return f"under {options.min_letters_per_second:g} letters a second"
    return ""


def _overlapping(clips: Sequence[Clip]) -> Iterable[Clip]:
    """Returns the parts of recordings in which another part's words are heard too."""
    parts = [(c.track, c.span[0], c.span[0] + c.seconds, c) for c in clips if c.span is not None]
    found: dict[int, Clip] = {}
    latest_end, latest = 0.0, None
    for track, start, end, clip in sorted(parts, key=lambda part: part[:3]):
        if latest and track == latest.track and start < latest_end - _TOUCH_SECONDS:
            found |= {id(latest): latest, id(clip): clip}
        if not latest or track != latest.track or end > latest_end:
            latest_end, latest = end, clip
    return found.values()


def _drop_repeats(clips: Sequence[Clip], findings: Findings) -> list[Clip]:
    seen: dict[object, Clip] = {}
    conflicts: dict[object, Clip] = {}
    for clip in clips:
        earlier = seen.setdefault((clip.track, clip.span), clip)
        if earlier is clip:
            continue
        if (earlier.text, earlier.split) == (clip.text, clip.split):
            findings.left_out["listed twice"].append(clip.where)
        else:
            findings.errors.append(_conflict(clip, earlier))
            if earlier.text != clip.text:
                conflicts[clip.track, clip.span] = clip
    # Nothing says that the first text is the right one, or that it covers the whole recording.
    findings.errors += [_conflict(seen.pop(key), other) for key, other in conflicts.items()]
    return list(seen.values())


def _conflict(clip: Clip, other: Clip) -> str:
    return (
        f"{clip.where}: {clip.audio} is also at {other.where}, with another "
        f"{'split' if other.text == clip.text else 'text'}. Remove one of the two."
    )


def _require_clips(paths: list[Path], clips: list[Clip], findings: Findings, skip: bool) -> None:
    """Raises if no clip is left, or if some are broken and may not be skipped."""
    if findings.errors and not (skip and clips):
        skipping = ", or add --skip-bad to leave them out" if clips else ""
        way_out = " ".join([*dict.fromkeys(findings.advice), f"Mend them{skipping}."])
        broken = report.count(len(findings.errors), "broken clip")
        lines = [*report.indented(findings.errors, _ERRORS_SHOWN), way_out]
        raise InputError(report.as_text([f"nothing was written, because of {broken}:", *lines]))
    if not clips:
        lines = report.describe_findings(findings, _EXAMPLES_SHOWN)
        heading = f"no clip with audio and text is left of {' and '.join(map(str, paths))}."
        raise InputError(report.as_text([heading, *lines]))
    if findings.errors:
        findings.left_out["broken"] += findings.errors
        findings.errors = []


def _without(gone: list[Clip], clips: list[Clip], splits: Splits) -> tuple[list[Clip], Splits]:
    ids = set(map(id, gone))
    kept = {name: [clip for clip in splits[name] if id(clip) not in ids] for name in splits}
    return [clip for clip in clips if id(clip) not in ids], {x: kept[x] for x in kept if kept[x]}
