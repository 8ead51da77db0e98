"""The steps of `w2v prepare`, in order."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from w2v_plugin.errors import InputError
from w2v_plugin.prepare import output, recordings, report
from w2v_plugin.prepare.clips import Clip, Findings, first_few
from w2v_plugin.prepare.layouts import read_source
from w2v_plugin.prepare.options import Options, TextOptions
from w2v_plugin.prepare.splits import make_splits
from w2v_plugin.prepare.text import Cleaner, has_turkish_i

_EXAMPLES_SHOWN = 5
_ERRORS_SHOWN = 20


def prepare(source: Path, out: Path, options: Options) -> str:
    """Writes the data folder `out`, and returns the report."""
    findings = Findings()
    # Checked again once the splits are known. This first look spares the wait for a refusal.
    output.guard(out, [output.DICTIONARY], [source], options.overwrite)
    layout, clips = read_source(source, options.table, findings)
    clips = _clean_texts(clips, options.text, findings)
    clips = _drop_repeats(recordings.measure(clips, findings), findings)
    clips = _drop_long(clips, options.max_seconds, findings)
    _stop_if_unusable(source, clips, findings, options.skip_bad)

    splits = make_splits(clips, options.split, findings)
    to_convert = [clip for clip in clips if options.convert or clip.span is not None]
    names = output.file_names(splits) + [output.CONVERTED] * bool(to_convert)
    output.guard(out, names, findings.tables, options.overwrite)

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".prepare-") as temporary:
        staging = Path(temporary)
        if to_convert:
            final = out.resolve() / output.CONVERTED
            failed = recordings.convert(to_convert, staging / output.CONVERTED, final, findings)
            clips = [clip for clip in clips if clip.audio not in failed]
            _stop_if_unusable(source, clips, findings, options.skip_bad)
            splits = {
                name: kept
                for name, members in splits.items()
                if (kept := [clip for clip in members if clip.audio not in failed])
            }
        report.note_other_rates(clips, findings)
        _note_stale_splits(out, names, findings)

        def describe(limit: int) -> list[str]:
            return [
                f"Read {source} as {layout}, and wrote {out}:",
                *report.describe_splits(splits),
                *report.describe_text(clips, limit),
                *report.describe_findings(findings, limit),
            ]

        output.write_splits(staging, splits)
        output.write_alphabet(staging, clips)
        output.write_lines(staging / output.LOG, describe(sys.maxsize))
        output.publish(staging, out)
    return "\n".join([*describe(_EXAMPLES_SHOWN), f"The full report is in {out / output.LOG}."])


def _clean_texts(clips: Sequence[Clip], options: TextOptions, findings: Findings) -> list[Clip]:
    turkish_i = options.turkish_i
    if turkish_i is None:
        turkish_i = options.case != "keep" and has_turkish_i(clip.text for clip in clips)
        if turkish_i:
            findings.notes.append("I pairs with ı and İ with i, as in Turkish (--no-turkish-i).")
    report.note_brackets(clips, [old for old, _ in options.replace], findings)
    clean = Cleaner(options, turkish_i)
    kept = []
    for clip in clips:
        if "\ufffd" in clip.text and not any("\ufffd" in old for old, _ in options.replace):
            findings.notes.append(f"An earlier conversion lost a letter (\ufffd): {clip.where}")
        clip.text = clean(clip.text)
        if clip.text:
            kept.append(clip)
        else:
            # An empty cell nearly always means speech that nobody has typed yet, not silence.
            findings.left_out["no transcript"].append(clip.where)
    return kept


def _drop_repeats(clips: Sequence[Clip], findings: Findings) -> list[Clip]:
    seen: dict[object, Clip] = {}
    for clip in clips:
        earlier = seen.setdefault((clip.audio, clip.span), clip)
        if earlier is clip:
            continue
        if (earlier.text, earlier.split) == (clip.text, clip.split):
            findings.left_out["listed twice"].append(clip.where)
        else:
            findings.errors.append(
                f"{clip.where}: {clip.audio} is also at {earlier.where}, with another "
                f"{'split' if earlier.text == clip.text else 'text'}. Remove one of the two."
            )
    return list(seen.values())


def _drop_long(clips: list[Clip], limit: float | None, findings: Findings) -> list[Clip]:
    if limit is None:
        return clips
    for clip in clips:
        if clip.seconds > limit:
            findings.left_out[f"longer than {limit:g} s"].append(clip.where)
    return [clip for clip in clips if clip.seconds <= limit]


def _stop_if_unusable(
    source: Path, clips: Sequence[Clip], findings: Findings, skip_bad: bool
) -> None:
    if findings.errors and not (skip_bad and clips):
        way_out = (
            "Mend them, or add --skip-bad to leave them out."
            if clips
            else "If the audio is in another folder, name it with --audio-root."
        )
        listed = first_few(findings.errors, _ERRORS_SHOWN, "\n  ")
        raise InputError(
            f"nothing was written, because of {len(findings.errors)} broken "
            f"clip{'s' * (len(findings.errors) > 1)}:\n  {listed}\n{way_out}"
        )
    if not clips:
        causes = report.describe_findings(findings, _EXAMPLES_SHOWN)
        raise InputError("\n".join([f"{source} holds no clip with audio and text.", *causes]))
    if findings.errors:
        findings.left_out["broken"] += findings.errors
        findings.errors = []


def _note_stale_splits(out: Path, names: Sequence[str], findings: Findings) -> None:
    if stale := sorted(path.stem for path in out.glob("*.ltr") if path.name not in names):
        findings.notes.append(
            f"From an earlier run, and not replaced: {', '.join(stale)} in {out}. Delete these "
            "splits unless you need them, as they may share clips with the new ones."
        )
