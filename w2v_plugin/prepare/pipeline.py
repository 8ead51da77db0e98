"""The steps of `w2v prepare`, in order."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from w2v_plugin.corpus.split import role_of
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import (
    Clip,
    FilterOptions,
    Options,
    SourceOptions,
    SplitOptions,
    TextOptions,
)
from w2v_plugin.prepare.cleaning import MARK, Cleaner, cleaner_for
from w2v_plugin.prepare.layouts import read_source
from w2v_plugin.prepare.long_recordings import USUAL_SECONDS, Aligner, cut_long
from w2v_plugin.prepare.output import (
    LOG,
    Destination,
    gather_audio,
    write_alphabet,
    write_audio,
    write_lines,
    write_splits,
)
from w2v_plugin.prepare.report import (
    Findings,
    Letters,
    as_text,
    describe_errors,
    describe_findings,
    describe_splits,
    note_oddities,
    note_other_rates,
)
from w2v_plugin.prepare.segments import measure
from w2v_plugin.prepare.source import CorpusSource
from w2v_plugin.prepare.splits import find_copies, make_splits, merge_splits, name_sources

_EXAMPLES_SHOWN = 5
_ERRORS_SHOWN = 20

# Annotators' boundaries are not exact, so neighbours may share this much.
_TOUCH_SECONDS = 0.1


def prepare(
    sources: Sequence[tuple[Path, SourceOptions]],
    out: Path,
    options: Options,
    align: Aligner | None = None,
) -> str:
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
        raise InputError(as_text(re.split(r"(?<=\.)\n|\n(?=  )", str(error)))) from None
    clips = _drop_repeats(measure(clips, findings), findings)
    find_overlaps(clips, options.filters.drop_overlaps, findings)
    clips = filter_measured(clips, options.filters, findings)
    _stop_if_unusable(paths, clips, findings, options.skip_bad)

    is_merger = len({clip.corpus for clip in clips}) > 1
    divide = merge_splits if is_merger else make_splits
    splits = divide(clips, options.split, findings)
    destination.check(splits)
    if others := destination.others():
        heading = f"Left as they are in {out}, and may not fit the new splits"
        findings.lists[heading] += others

    with destination.staging() as staging:
        planned = list(splits)
        broken = write_audio(clips, staging, options.convert, findings)
        clips, splits = _without(broken, clips, splits)
        _stop_if_unusable(paths, clips, findings, options.skip_bad)
        clips, splits = _without(find_copies(splits, findings), clips, splits)
        if emptied := [name for name in planned if name not in splits]:
            findings.notes.append(f"Every clip of {' and '.join(emptied)} was left out.")
        if "valid" in map(role_of, emptied) and len(splits.get("train", ())) > 1:
            splits = _divide_again(divide, clips, options.split, findings)
            clips, splits = _without(find_copies(splits, findings), clips, splits)
        gather_audio(clips, staging, destination.path)
        note_other_rates(clips, findings)
        top = [f"Read {' and '.join(titles)}, and wrote {out}:", *describe_splits(splits)]
        letters = Letters(clips)

        def describe(limit: int) -> list[str]:
            return [*top, *letters.describe(limit), *describe_findings(findings, limit)]

        write_splits(staging, splits, destination.path)
        write_alphabet(staging, letters.counts, len(clips))
        write_lines(staging / LOG, [as_text(describe(sys.maxsize))])
    ending = f"The full report is in {out / LOG}."
    return as_text([*describe(_EXAMPLES_SHOWN), ending])


def _read(
    sources: Sequence[tuple[Path, SourceOptions]],
    options: Options,
    align: Aligner | None,
    destination: Destination,
    findings: Findings,
) -> tuple[list[str], list[Clip]]:
    """How each source was read, and the clips with their texts cleaned."""
    opened = [CorpusSource(*source) for source in sources]
    names = name_sources([source.path for source in opened]) if len(opened) > 1 else [("", "")]
    titles, clips = [], []
    for source, (corpus, split) in zip(opened, names, strict=True):
        layout, own = read_source(source)
        destination.check_sources(source.findings.guarded)
        destination.check_sources(dict.fromkeys(clip.audio for clip in own))
        findings.add(source.findings)
        titles.append(f"{source.path} as {layout.title}")
        for clip in own:
            clip.corpus, clip.split = corpus, clip.split or split
            if options.separate_speakers and clip.speaker:
                clip.speaker = f"{corpus}/{clip.speaker}"
        if align is not None:
            own = _cut_long(own, align, options, findings)
        own = filter_written(own, options.filters, findings)
        clips += _clean_texts(own, options.text, findings)
    return titles, clips


def _cut_long(
    clips: Sequence[Clip], align: Aligner, options: Options, findings: Findings
) -> list[Clip]:
    clean = Cleaner(options.text, turkish_i=False, findings=findings)
    places = {clip.text: clip.where for clip in clips}

    def rules(text: str) -> str:
        # A mark that --drop-matching asks for must still be there to drop the part that has it.
        patterns = options.filters.drop_matching
        spared = {x.lower() for x in MARK.findall(text) if any(p.search(x) for p in patterns)}
        return clean.replace(text, places[text], spared)

    return cut_long(clips, align, rules, options.filters.max_seconds or USUAL_SECONDS, findings)


def _clean_texts(clips: Sequence[Clip], options: TextOptions, findings: Findings) -> list[Clip]:
    clean = cleaner_for([clip.text for clip in clips], options, findings)
    kept = []
    for clip in clips:
        replaced = (clean.remove_marks if clip.replaced else clean.replace)(clip.text, clip.where)
        note_oddities(replaced, clip.where, findings)
        clip.text = clean.finish(replaced)
        if clip.text:
            kept.append(clip)
        else:
            # An empty cell nearly always means speech that nobody has typed yet, not silence.
            findings.left_out["no transcript"].append(clip.where)
    return kept


def filter_written(clips: Sequence[Clip], options: FilterOptions, findings: Findings) -> list[Clip]:
    """Applies the filters that need no audio. Patterns see the text as it is written."""

    def cause(clip: Clip) -> str:
        for pattern in options.drop_matching:
            if pattern.search(clip.text):
                return f"matches {pattern.pattern}"
        if options.only_matching and not any(p.search(clip.text) for p in options.only_matching):
            return "does not match " + " or ".join(p.pattern for p in options.only_matching)
        return clip.excluded

    return _leave_out(clips, cause, findings)


def filter_measured(
    clips: Sequence[Clip], options: FilterOptions, findings: Findings
) -> list[Clip]:
    def cause(clip: Clip) -> str:
        seconds = clip.seconds
        pace = (len(clip.text) - clip.text.count(" ")) / seconds
        if options.max_seconds and seconds > options.max_seconds:
            return f"longer than {options.max_seconds:g} s"
        if options.min_seconds and seconds < options.min_seconds:
            return f"shorter than {options.min_seconds:g} s"
        if options.max_letters_per_second and pace > options.max_letters_per_second:
            return f"over {options.max_letters_per_second:g} letters a second"
        if options.min_letters_per_second and pace < options.min_letters_per_second:
            return f"under {options.min_letters_per_second:g} letters a second"
        return clip.excluded

    return _leave_out(clips, cause, findings)


def _leave_out(
    clips: Sequence[Clip], cause: Callable[[Clip], str], findings: Findings
) -> list[Clip]:
    kept = []
    for clip in clips:
        if why := cause(clip):
            findings.left_out[why].append(clip.where)
        else:
            kept.append(clip)
    return kept


def find_overlaps(clips: Sequence[Clip], drop: bool, findings: Findings) -> None:
    """Marks or reports the parts of a recording in which another part's words are heard too."""
    parts = sorted(
        ((c.track, c.span[0], c.span[0] + c.seconds, c) for c in clips if c.span is not None),
        key=lambda part: part[:3],
    )
    overlapping: dict[int, Clip] = {}
    recording, latest, latest_clip = ("", 0), 0.0, None
    for audio, start, end, clip in parts:
        if latest_clip and audio == recording and start < latest - _TOUCH_SECONDS:
            overlapping |= {id(latest_clip): latest_clip, id(clip): clip}
        if audio != recording or end > latest:
            recording, latest, latest_clip = audio, end, clip
    for clip in overlapping.values():
        if drop:
            clip.excluded = "overlaps another"
        else:
            findings.lists["Overlapping in time (--drop-overlaps leaves them out)"].append(
                clip.where
            )


def _drop_repeats(clips: Sequence[Clip], findings: Findings) -> list[Clip]:
    seen: dict[object, Clip] = {}
    doubtful: dict[object, Clip] = {}
    for clip in clips:
        earlier = seen.setdefault((clip.track, clip.span), clip)
        if earlier is clip:
            continue
        if (earlier.text, earlier.split) == (clip.text, clip.split):
            findings.left_out["listed twice"].append(clip.where)
        else:
            findings.errors.append(_conflict(clip, earlier))
            if earlier.text != clip.text:
                doubtful[clip.track, clip.span] = clip
    # Nothing says that the first text is the right one, or that it covers the whole recording.
    findings.errors += [_conflict(seen.pop(key), other) for key, other in doubtful.items()]
    return list(seen.values())


def _conflict(clip: Clip, other: Clip) -> str:
    return (
        f"{clip.where}: {clip.audio} is also at {other.where}, with another "
        f"{'split' if other.text == clip.text else 'text'}. Remove one of the two."
    )


def _stop_if_unusable(
    sources: Sequence[Path], clips: Sequence[Clip], findings: Findings, skip_bad: bool
) -> None:
    if findings.errors and not (skip_bad and clips):
        skipping = ", or add --skip-bad to leave them out" if clips else ""
        way_out = " ".join([*dict.fromkeys(findings.advice), f"Mend them{skipping}."])
        listed = describe_errors(findings.errors, _ERRORS_SHOWN)
        raise InputError(as_text([*listed, way_out]))
    if not clips:
        causes = describe_findings(findings, _EXAMPLES_SHOWN)
        names = " and ".join(map(str, sources))
        heading = f"no clip with audio and text is left of {names}."
        raise InputError(as_text([heading, *causes]))
    if findings.errors:
        findings.left_out["broken"] += findings.errors
        findings.errors = []


def _divide_again(
    divide: Callable[[Sequence[Clip], SplitOptions, Findings], dict[str, list[Clip]]],
    clips: Sequence[Clip],
    options: SplitOptions,
    findings: Findings,
) -> dict[str, list[Clip]]:
    """Holds out clips for a corpus that lost its validation split, and reports what is new."""
    again = Findings()
    splits = divide(clips, options, again)
    findings.notes += [note for note in again.notes if note not in findings.notes]
    findings.lists.update(again.lists)
    return splits


def _without(
    gone: Iterable[Clip], clips: Sequence[Clip], splits: Mapping[str, list[Clip]]
) -> tuple[list[Clip], dict[str, list[Clip]]]:
    ids = set(map(id, gone))
    kept = {name: [clip for clip in own if id(clip) not in ids] for name, own in splits.items()}
    return [clip for clip in clips if id(clip) not in ids], {x: kept[x] for x in kept if kept[x]}
