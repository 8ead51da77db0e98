"""Writes a model for another library, and has that library check it before it is put in place."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from w2v_plugin.checkpoints import Checkpoint, check_code, normalizes, require_vocabulary
from w2v_plugin.checkpoints.hub import VOCABULARIES
from w2v_plugin.checkpoints.load import CtcModel, load_checkpoint, model_files
from w2v_plugin.encoders.mms import MmsArchitecture
from w2v_plugin.errors import InputError
from w2v_plugin.export import to_fairseq, to_onnx, to_transformers
from w2v_plugin.outputs import refuse_to_replace, replacing, scratch
from w2v_plugin.text.vocabulary import Vocabulary

# Of the largest logit. Rounding stays well below it, and a wrong weight or setting far above.
_TOLERANCE = 5e-4
# Of the mean logit, as on noise a single frame may tip over. Only a broken graph is further off.
_INT8_TOLERANCE = 0.5
_PROBE_FRAMES = 100


def export(
    source: str | Path,
    out: Path,
    target: str,
    blank: str | None = None,
    language: str | None = None,
    int8: bool = False,
    overwrite: bool = False,
) -> tuple[Path, float]:
    """Returns the path written, and the largest difference between its logits and ours."""
    if int8 and target != "onnx":
        raise InputError("--int8 is for --to onnx. Leave it out.")
    refuse = partial(refuse_to_replace, overwrite=overwrite, sources=model_files(source))
    is_folder = target in ("transformers", "onnx")
    if target == "fairseq":
        refuse([out := out if out.suffix == ".pt" else out / "model.pt"])
    else:
        _check_folder(out, source, target, must_be_empty=is_folder and not overwrite)
    checkpoint = _load(source, blank, language)
    if target == "mms-adapter":
        refuse([out := to_transformers.language_path(out, checkpoint, source, overwrite)])
    vocabulary = _distinct_symbols(checkpoint, source, target)
    normalize = normalizes(checkpoint, source)
    checkpoint = replace(checkpoint, vocabulary=vocabulary, normalize=normalize)

    folder = out if is_folder else out.parent
    with scratch(folder) as staging:
        difference = _write_checked(checkpoint, vocabulary, target, int8, staging, out)
        if target == "transformers":
            to_transformers.write_card(source, staging)
        main = {"transformers": "config.json", "onnx": to_onnx.MODEL}.get(target, out.name)
        others = {file.name for file in staging.iterdir()} - {main}
        if target == "fairseq":  # a dictionary that is there has the same alphabet, and stays
            others = {name for name in others if not (folder / name).exists()}
        extended = {VOCABULARIES} if target == "mms-adapter" else set()  # it loses nothing
        refuse(folder / name for name in sorted({main, *others} - extended))
        if others:  # `main` makes the files loadable, so a kill leaves no mixed model
            (folder / main).unlink(missing_ok=True)
        for name in (*others, main):
            with replacing(folder / name, swept=True) as temporary:
                shutil.move(staging / name, temporary)
    return out, difference


def _check_folder(out: Path, source: str | Path, target: str, must_be_empty: bool) -> None:
    """Refuses a missing library or a wrong output folder, before the model is loaded."""
    if target == "onnx":
        to_onnx.require_libraries()
        if out.suffix == ".onnx":
            raise InputError(f"{out}: name a folder, which gets the model and its vocabulary.")
    else:
        to_transformers.require_library()
    if not out.exists():
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file. Name a folder for the export.")
    model = Path(os.path.expanduser(source))
    if model.is_dir() and out.samefile(model):
        raise InputError(
            f"{out} is the folder of the model itself, which is never replaced. Choose another."
        )
    # Hidden files, as git's, do not count.
    if must_be_empty and any(not name.startswith(".") for name in os.listdir(out)):
        raise InputError(
            f"{out} exists and is not empty. Choose another folder, or add --overwrite to replace "
            "the files of an earlier export, with any README.md."
        )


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


def _write_checked(
    model: Checkpoint, vocabulary: Vocabulary, target: str, int8: bool, staging: Path, out: Path
) -> float:
    """Writes the files into `staging`, and returns how far the library's logits are from ours."""
    probe = _probe(model)
    # An ONNX graph is traced at the first length, and has to be right at others.
    shorter = probe[: len(probe) * 3 // 7], probe[: model.architecture.receptive_field]
    probes = [probe, *shorter] if target == "onnx" else [probe]
    network = CtcModel(model, vocabulary, bool(model.normalize), None).eval()
    with torch.no_grad():
        ours = torch.cat([network(clip[None])[0][0] for clip in probes])
    del network  # or its weights would stay beside the library's copy
    if target == "transformers":
        to_transformers.write(model, vocabulary, staging)
        to_transformers.refuse_leftovers(staging, out)
        theirs = to_transformers.run(staging, model, probe, vocabulary)
    elif target == "mms-adapter":
        to_transformers.write_language(model, vocabulary, staging, out.parent)
        theirs = to_transformers.run_language(staging, model, probe, vocabulary)
    elif target == "onnx":
        to_onnx.write(model, vocabulary, staging, probe)
        theirs = to_onnx.run(staging, model, probes)
    else:
        to_fairseq.write(model, vocabulary, staging, out)
        theirs = to_fairseq.run(staging / out.name, probe, vocabulary)
    difference = _difference(theirs, ours, out, target)
    if not int8:
        return difference
    to_onnx.quantise(staging)
    rounded = to_onnx.run(staging, model, probes)
    # What a frame's logits share means nothing, and is most of Parakeet's.
    rounded, ours = (x - x.mean(-1, keepdim=True) for x in (rounded, ours))
    return _difference(rounded, ours, out, "int8")


def _probe(checkpoint: Checkpoint) -> Tensor:
    """Returns swelling noise with an offset, so that a wrong normalisation shows.

    It is loud because the libraries add different constants to the variance.
    """
    architecture = checkpoint.architecture
    samples = architecture.receptive_field + (_PROBE_FRAMES - 1) * architecture.hop
    noise = torch.randn(samples, generator=torch.Generator().manual_seed(0))
    return noise * torch.linspace(0.2, 1.0, samples) + 0.2


def _difference(theirs: Tensor, ours: Tensor, out: Path, target: str) -> float:
    """Returns the largest difference between the logits, and raises if that is too large."""
    errors = (theirs - ours).abs() if theirs.shape == ours.shape else torch.tensor(torch.inf)
    difference = float(errors.max())
    tolerance, size = (_INT8_TOLERANCE, torch.mean) if target == "int8" else (_TOLERANCE, torch.max)
    if not size(errors) <= tolerance * max(1.0, float(size(ours.abs()))):
        raise InputError(
            f"{out}: not written, because {target} gives logits that differ from ours by "
            f"{difference:.2g}. Please report this, with the output of `w2v doctor`."
        )
    return difference
