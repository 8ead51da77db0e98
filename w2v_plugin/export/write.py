"""Writes a model for another library, and has that library check it before it is put in place."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from w2v_plugin.checkpoints import Checkpoint, check_code, normalizes, require_vocabulary
from w2v_plugin.checkpoints.kept_lm import copy_kept_lm, find_kept_lm
from w2v_plugin.checkpoints.load import CtcModel, load_checkpoint, model_files
from w2v_plugin.encoders.mms import MmsArchitecture
from w2v_plugin.errors import InputError
from w2v_plugin.export.distance import ExportDistance, measure, probes
from w2v_plugin.export.readme import write_readme
from w2v_plugin.export.targets import TARGETS, ExportOptions, ExportTarget, StagedExport
from w2v_plugin.outputs import refuse_to_replace, replacing, scratch
from w2v_plugin.text.vocabulary import Vocabulary


class Exported(NamedTuple):
    path: Path  # the folder, or the one file that matters
    distance: ExportDistance
    has_lm: bool  # whether the original has a tuned language model, and --no-lm is not given
    holds_lm: bool  # whether the format takes one


def export(options: ExportOptions) -> Exported:
    """Writes the export. A refusal leaves the files that were there as they were."""
    _refuse_flags(options)
    target, source = TARGETS[options.to](options), options.model
    checkpoint = _load(source, options.blank, options.language)
    vocabulary = _distinct_symbols(checkpoint, source, options.to)
    main = target.place(checkpoint, vocabulary)
    has_lm = not options.no_lm and _has_lm(target)
    normalize = normalizes(checkpoint, source)
    checkpoint = replace(checkpoint, vocabulary=vocabulary, normalize=normalize)

    path = main.parent if target.readme else main
    with scratch(main.parent) as folder:
        signals = probes(checkpoint, target.any_length)
        staged = StagedExport(checkpoint, vocabulary, folder, main, signals)
        distance = _write_checked(target, staged, path)
        if has_lm and target.holds_lm:
            copy_kept_lm(source, folder, options.language)
        if target.readme:
            write_readme(target.readme, source, staged, distance)
        _put_in_place(target, folder, main)
    return Exported(path, distance, has_lm, target.holds_lm)


def _refuse_flags(options: ExportOptions) -> None:
    """Refuses an option that only other targets take."""
    for flag in sorted({flag for kind in TARGETS.values() for flag in kind.flags}):
        takers = [name for name, kind in TARGETS.items() if flag in kind.flags]
        if getattr(options, flag) and options.to not in takers:
            option = flag.replace("_", "-")
            raise InputError(f"--{option} is for --to {' or '.join(takers)}. Leave it out.")


def _has_lm(target: ExportTarget) -> bool:
    """Returns whether the model has a tuned language model. A damaged one matters only if taken."""
    try:
        return find_kept_lm(target.options.model, target.options.language) is not None
    except InputError:
        if target.holds_lm:
            raise
        return True


def _load(source: str | Path, blank: str | None, language: str | None) -> Checkpoint:
    """Loads the model. A file of ours has one language, which `language` names, not chooses."""
    is_file = os.path.isfile(os.path.expanduser(source))
    checkpoint = load_checkpoint(source, blank, None if is_file else language)
    if language is not None:
        if not isinstance(checkpoint.architecture, MmsArchitecture):
            raise InputError(f"{source}: it has no language adapters. Leave --language out.")
        checkpoint = replace(checkpoint, language=check_code(language))
    if is_file and checkpoint.vocabulary is not None:
        checkpoint = replace(checkpoint, vocabulary=_without_overwritten(checkpoint.vocabulary))
    return checkpoint


def _without_overwritten(vocabulary: Vocabulary) -> Vocabulary:
    """Renames the outputs that `#fairseq:overwrite` in a dictionary left without labels."""
    used = dict(vocabulary.ids)
    for row in reversed(range(len(vocabulary))):
        if not vocabulary.is_spoken(row):  # fairseq keeps its first blank
            used[vocabulary.symbols[row]] = row
    names = (s if used[s] == row else f"<unused{row}>" for row, s in enumerate(vocabulary.symbols))
    return replace(vocabulary, symbols=tuple(names))


def _distinct_symbols(checkpoint: Checkpoint, source: str | Path, target: str) -> Vocabulary:
    """Returns the model's alphabet, if that has each symbol once."""
    vocabulary = require_vocabulary(checkpoint, source)
    if twice := [symbol for symbol, count in Counter(vocabulary.symbols).items() if count > 1]:
        raise InputError(
            f"{source}: several outputs stand for {twice[0]!r}, which {target} cannot express. "
            "Fine-tune it with a dictionary that has each symbol once."
        )
    return vocabulary


def _write_checked(target: ExportTarget, staged: StagedExport, out: Path) -> ExportDistance:
    """Writes the model's files, and returns how far the library's logits are from ours."""
    checkpoint = staged.checkpoint
    network = CtcModel(checkpoint, staged.vocabulary, bool(checkpoint.normalize), None).eval()
    with torch.no_grad():
        ours = torch.cat([network(probe[None])[0][0] for probe in staged.probes])
    del network  # or its weights would stay beside the library's copy
    theirs = target.write(staged)
    distance = measure(theirs, ours, target.library, False, out)
    if target.options.int8:
        theirs = target.quantise(staged)
        distance = measure(theirs, ours, target.library, True, out)
    target.finish(staged, theirs)
    return distance


def _put_in_place(target: ExportTarget, staging: Path, main: Path) -> None:
    """Moves the staged files beside `main`, and removes what an earlier export left."""
    folder, stale = main.parent, target.stale_files()
    others = sorted({file.name for file in staging.iterdir()} - {main.name})
    replaced = [main, *(folder / name for name in others if name not in target.extends), *stale]
    sources = model_files(target.options.model)
    refuse_to_replace(replaced, overwrite=target.options.overwrite, sources=sources)
    if others:  # `main` makes the files loadable, so a kill leaves no mixed model
        for file in (main, *stale):
            file.unlink(missing_ok=True)
    for name in (*others, main.name):
        with replacing(folder / name, swept=True) as temporary:
            shutil.move(staging / name, temporary)
