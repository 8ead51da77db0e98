"""Whether a label file belongs with its manifest and its dictionary, and if not, why."""

from __future__ import annotations

import numpy as np

from w2v_plugin.corpus.manifest import BLANK, Manifest
from w2v_plugin.corpus.report import Check, Report, counted, listed
from w2v_plugin.text.files import quoted, tidy
from w2v_plugin.text.labels import Labels
from w2v_plugin.text.vocabulary import UNKNOWN, UNSPACED_SCRIPT, WORD_BOUNDARIES, Vocabulary

# Shares of all labels above which unknown symbols are a mistake and not a few strays.
_WITH_KNOWN_CAUSE = 0.05
_WITH_ANY_CAUSE = 0.25
_LONGEST_WORD = 30  # labels; a longer line is surely several words


def check_pairing(manifest: Manifest, labels: Labels, report: Report) -> bool:
    """True if line for line each clip has its labels."""
    blanks = np.flatnonzero(manifest.counts == BLANK)
    clips = len(manifest) - len(blanks)
    filled = labels.counts > 0
    lines = len(filled) - int(filled[::-1].argmax()) if filled.any() else 0
    # Blank lines at the end are empty transcripts only if they make the count exactly right.
    if len(filled) == clips:
        lines = clips
    sizes = (
        f"{manifest.path} has {counted(clips, 'clip')} and "
        f"{labels.path} has {counted(lines, 'line')}"
    )
    for row in blanks.tolist():
        report.errors.append(
            f"{manifest.path}:{manifest.line(row)}: blank line among the clips, which could give "
            f"later clips the wrong text: {sizes}. Delete it, and its label line if it has one."
        )
    if len(blanks):
        return False
    if lines != clips:
        place = f"{labels.path}:{clips + 1} has no clip"
        if lines < clips:
            place = f"{manifest.where(lines)} has no labels"
        report.errors.append(
            f"{sizes}, so {place}. A line lost or added anywhere gives every later clip the "
            "wrong text. Make the files agree line for line, or run `w2v prepare` again."
        )
        return False
    empty = np.flatnonzero(~filled[:clips])
    if len(empty):
        places = listed(
            (f"{labels.path.name}:{row + 1}" for row in empty), len(empty), report.examples
        )
        doubt = " The last line is one: check that no earlier line is lost."
        report.warnings.append(
            f"{counted(len(empty), 'empty transcript')}, taken to mean no speech: {places}."
            + (doubt if empty[-1] == clips - 1 else "")
        )
    return True


def _are_spaced_letters(labels: Labels) -> bool:
    """Whether nearly all labels are single letters of a script that parts its words."""
    letters = (
        n for x, n in labels.frequencies.items() if len(x) == 1 and not UNSPACED_SCRIPT.match(x)
    )
    return sum(letters) > 0.9 * labels.frequencies.total()


def check_symbols(labels: Labels, vocabulary: Vocabulary, report: Report) -> None:
    known = {tidy(symbol): index for index, symbol in enumerate(vocabulary.symbols)}
    for symbol, line in labels.first_lines.items():
        if symbol in known and not vocabulary.is_spoken(known[symbol]):
            report.errors.append(
                f"{labels.path}:{line}: {symbol} is reserved for the CTC blank or for padding, "
                "and cannot be a label. Delete it from the labels."
            )
    boundary = WORD_BOUNDARIES["letter"]
    if (
        boundary in known
        and boundary not in labels.frequencies
        and labels.counts.max(initial=0) > _LONGEST_WORD
    ):
        finding = (
            f"{labels.path.name}: no line has the dictionary's {boundary}, so the text has no "
            f"word breaks. Write {boundary} after each word: more spaces do not separate words."
        )
        # Phones, word pieces and scripts such as Chinese do without it.
        if labels.path.suffix == ".ltr" and _are_spaced_letters(labels):
            report.mistake(Check.WORD_BREAKS, finding)
        else:
            report.warnings.append(finding)
    unknown = [symbol for symbol, _ in labels.frequencies.most_common() if symbol not in known]
    if not unknown:
        return
    total = labels.frequencies.total()

    def share(symbols: list[str]) -> float:
        return sum(labels.frequencies[symbol] for symbol in symbols) / total

    def first(symbols: list[str]) -> str:
        symbol = min(symbols, key=labels.first_lines.__getitem__)
        return f"{labels.path}:{labels.first_lines[symbol]}: {quoted(symbol)}"

    folded = {symbol.casefold() for symbol in known}
    other_case = [symbol for symbol in unknown if symbol.casefold() in folded]
    runs = [s for s in unknown if s[0] not in "<[" and sum(c in folded for c in s.casefold()) > 1]
    # Word pieces and phones are runs of letters too, so this cause fits a dictionary of letters.
    of_letters = sum(len(symbol) == 1 for symbol in known) > 0.9 * sum(s[:1] != "<" for s in known)
    details = (
        f"{quoted(symbol)} ({counted(labels.frequencies[symbol], 'time')}, "
        f"first on line {labels.first_lines[symbol]})"
        for symbol in unknown
    )
    if of_letters and share(runs) > _WITH_KNOWN_CAUSE:
        report.errors.append(
            f"{first(runs)} is not spaced into the dictionary's letters, nor are "
            f"{share(runs):.0%} of the labels. Put a space after each letter and | after each "
            "word, as in 'H I | Y O U |', or let `w2v prepare` do so."
        )
    elif share(other_case) > _WITH_KNOWN_CAUSE:
        report.errors.append(
            f"{first(other_case)} is in another letter case than the dictionary, as are "
            f"{share(other_case):.0%} of the labels. Change the case of one of the two."
        )
    elif share(unknown) > _WITH_ANY_CAUSE or UNKNOWN not in known:
        report.errors.append(
            f"{labels.path}: the dictionary lacks {share(unknown):.0%} of the labels: "
            f"{listed(details, len(unknown), 20)}. Use the dictionary made for these labels, "
            "with a space after each symbol, or add the symbols to it."
        )
    else:
        most = None if report.examples is None else 20
        report.warnings.append(
            f"{labels.path.name}: the dictionary lacks {counted(len(unknown), 'symbol')}, read as "
            f"{UNKNOWN}: {listed(details, len(unknown), most)}. Add them, or correct the labels."
        )
