"""Prints what `w2v evaluate` has found."""

from __future__ import annotations

import unicodedata
from collections.abc import Container, Sequence

from w2v_plugin.cli.recognition import clock
from w2v_plugin.decode.breakdown import SMALL_GROUP_SECONDS, ClipGroup, LetterTable, visible
from w2v_plugin.decode.evaluation import Evaluation, ScoredClip
from w2v_plugin.decode.findings import ROLES, SplitFindings
from w2v_plugin.decode.scoring import (
    Errors,
    describe_error_rate,
    describe_unknown_words,
    interval,
    total,
)
from w2v_plugin.errors import EXAMPLES, counted, duration, printable
from w2v_plugin.prepare.report import count

_ROWS = 10  # of a table


def print_findings(findings: SplitFindings, worst: int, suspects: int, closed: bool) -> None:
    """Prints the rates, the tables and so many clips. A `closed` search writes only known words."""
    scores = findings.scores[0]
    print(f"{findings.split}: {count(len(scores.clips), 'clip')}, {clock(scores.seconds)} of audio")
    if trained := findings.describe_trained():
        print(printable(trained))
    _print_rates(scores, findings.models[0].aids)
    if scores.unknown_words and closed:
        print("The closed search cannot write those. Leave out --no-open-vocabulary.")
    print_faults(scores.faults)
    for line in findings.describe_overlap():
        print(printable(line))
    if findings.differences:
        _print_comparison(findings)
    for key, groups in findings.groups.items():
        _print_groups(key, groups)
    _print_letters(findings.letters)
    _print_clips(scores, worst, suspects)


def _print_rates(scores: Evaluation, aids: str) -> None:
    """Prints each rate and how to read it. `aids` names what the search had beyond greedy's."""
    errors, unit = scores.errors, scores.unit
    rate, words = next(iter(errors.items()))
    greedy = [clip.greedy for clip in scores.clips]
    print(f"{rate} {_summary(scores.words, unit)}")
    if scores.phones:
        print("  As a rule of thumb, a PER under 15% is good, and one over 30% is poor.")
    else:
        print(f"CER {_summary(scores.characters, 'character')}")
        print(f"  {describe_error_rate(scores.characters.percent)}")
    if len(words) > 1:
        ranges = ("{} {:.2f}% to {:.2f}%".format(name, *interval(x)) for name, x in errors.items())
        print(f"95% intervals, from resampling the clips: {', '.join(ranges)}")
        print("  Other clips of this kind may score anywhere in that range. More clips narrow it.")
    if aids:
        print(f"Without the {aids}: {rate} {total(greedy).percent:.2f}%")
    if aids and len(words) > 1:
        low, high = interval(words, greedy)
        print(f"95% interval of the change in {rate}: {low:+.2f} to {high:+.2f} points")
        effect = "a clear gain" if high < 0 else "a clear loss" if low > 0 else "no clear change"
        print(f"  That is {effect} from the {aids}.")
    if scores.unknown_words is not None:
        share = 100 * scores.unknown_words / max(scores.words.length, 1)
        print(f"Out of its vocabulary: {share:.2f}% of the {unit}s ({scores.unknown_words})")
        print(f"  {describe_unknown_words(share)}")


def _summary(errors: Errors, unit: str) -> str:
    edits = (
        count(errors.substitutions, "substitution"),
        count(errors.deletions, "deletion"),
        count(errors.insertions, "insertion"),
    )
    return f"{errors.percent:.2f}%  ({', '.join(edits)} in {count(errors.length, unit)})"


def print_faults(faults: list[str], when: str = "") -> None:
    if faults:
        print(f"Clips that could not be read, whose words count as errors{when}: {len(faults):,}")
    for fault in faults[:EXAMPLES]:
        print(f"  {printable(fault)}")


def _print_comparison(findings: SplitFindings) -> None:
    print(f"\nComparison on the same {counted(len(findings.scores[0].clips), 'clip')}:")
    for role, model in zip(ROLES, findings.models, strict=True):
        print(printable(f"  {role}: {model.name}, with {model.search}"))
    rows = [["rate", *ROLES, "difference", "95% interval", "paired test"]]
    for x in findings.differences:
        rates = f"{x.rate:.2f}%", f"{x.other_rate:.2f}%", f"{x.points:+.2f}"
        rows.append([x.name, *rates, f"{x.low:+.2f} to {x.high:+.2f}", x.p_text])
    _print_table(rows)
    print(printable(findings.describe_winner()))


def _print_groups(key: str, groups: Sequence[ClipGroup]) -> None:
    first, *others = groups[0].scores
    rates = [*first.rates, *(f"other's {name}" for x in others for name in x.rates)]
    rows = [[key, "clips", "audio", f"{first.unit}s", *rates, ""]]
    for group in groups[:_ROWS]:
        own = group.scores[0]
        amounts = f"{len(own.clips):,}", duration(own.seconds), f"{own.words.length:,}"
        rates = [f"{rate:.2f}%" for x in group.scores for rate in x.rates.values()]
        rows.append([group.name, *amounts, *rates, "*" * group.is_small])
    print(f"\nBy {key}, the worst first:")
    _print_table(rows)
    if any(group.is_small for group in groups[:_ROWS]):
        print(f"  * Under {SMALL_GROUP_SECONDS} s of audio says little, so these come last.")
    _print_rest(len(groups))


def _print_letters(letters: LetterTable) -> None:
    if not (missed := [row for row in letters.rows if row.missed]):
        return
    rows = [[letters.unit, "in references", "right", "written", "most often became", ""]]
    for row in missed[:_ROWS]:
        assert row.became is not None
        counts = f"{row.occurrences:,}", f"{row.percent_right:.1f}%", f"{row.written:,}"
        became = f"{visible(row.became[0])} ({row.became[1]:,})"
        rows.append([visible(row.letter), *counts, became, row.remark])
    print(f"\nBy {letters.unit}, the most often missed first:")
    _print_table(rows, left=(0, 4, 5))
    _print_rest(len(missed))
    for sentence in letters.describe_unwritten():
        print(printable(sentence))


def _print_rest(rows: int) -> None:
    if rows > _ROWS:
        print(f"  --report FILE.html has these and {rows - _ROWS:,} more.")


def _print_table(rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> None:
    """Prints aligned columns: those numbered in `left` to the left, and the rest to the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = (" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        cells = (row[n] + gap if n in left else gap + row[n] for n, gap in enumerate(gaps))
        print(f"  {'  '.join(cells)}".rstrip())


def _width(text: str) -> int:
    """Returns the columns that a terminal gives a text: none to an accent, and two to Chinese."""
    spacing = (x for x in text if unicodedata.category(x) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(x) in "WF") for x in spacing)


def _print_clips(scores: Evaluation, worst: int, suspects: int) -> None:
    if clips := scores.worst(worst):
        print(f"\nClips with the most {scores.unit} errors:")
    for clip in clips:
        _print_clip(clip, f"{clip.words.count} in {count(clip.words.length, scores.unit)}")
    if suspects:
        clips = scores.suspect_labels(suspects)
        print("\nA doubt of 0 means that a text matches its sound. Check the highest by ear.")
        print(f"Clips whose text the model most disbelieves:{' none' * (not clips)}")
        for clip in clips:
            _print_clip(clip, f"doubt {clip.doubt:.2f}")


def _print_clip(clip: ScoredClip, figure: str) -> None:
    print(f"{printable(clip.where)}: {figure}")
    print(f"  reference:  {printable(clip.reference)}")
    print(f"  hypothesis: {printable(clip.hypothesis)}")
