"""Writes a model for another library, and has that library check it before it is put in place."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from w2v_plugin.checkpoints import to_adapter, to_fairseq, to_onnx, to_transformers
from w2v_plugin.checkpoints.card import write_card
from w2v_plugin.checkpoints.checkpoint import Checkpoint, normalizes, require_vocabulary
from w2v_plugin.checkpoints.languages import VOCABULARIES, check_code
from w2v_plugin.checkpoints.load import load_checkpoint, model_files
from w2v_plugin.checkpoints.model import CtcModel
from w2v_plugin.encoders.mms.config import MmsArchitecture
from w2v_plugin.errors import InputError
from w2v_plugin.outputs import refuse_to_replace, scratch
from w2v_plugin.text.vocabulary import Vocabulary

# Of the largest logit. Rounding stays well below it, and a wrong weight or setting far above.
_TOLERANCE = 5e-4
_INT8_TOLERANCE = 0.5  # only a broken graph is further off; real speech shows what rounding costs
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
    is_folder = target in ("transformers", "onnx")
    if target == "onnx":
        to_onnx.require_libraries()
        if out.suffix == ".onnx":
            raise InputError(f"{out}: name a folder, which gets the model and its vocabulary.")
    elif target != "fairseq":
        to_transformers.require_library()
    elif out.suffix != ".pt":
        out = out / "model.pt"
    sources = model_files(source)
    if target == "fairseq":
        refuse_to_replace([out], overwrite=overwrite, sources=sources)
    else:
        _check_folder(out, source, must_be_empty=is_folder and not overwrite)

    is_file = os.path.isfile(os.path.expanduser(source))
    checkpoint = load_checkpoint(source, blank, None if is_file else language)
    if language is not None:  # a file of ours has one language, and this names it
        if not isinstance(checkpoint.architecture, MmsArchitecture):
            raise InputError(f"{source}: it has no language adapters. Leave --language out.")
        checkpoint = replace(checkpoint, language=check_code(language))
    if target == "mms-adapter":
        out = to_adapter.path_in(out, checkpoint, source, overwrite)
        refuse_to_replace([out], overwrite=overwrite, sources=sources)
    vocabulary = require_vocabulary(checkpoint, source)
    if is_file:
        vocabulary = _without_overwritten(vocabulary)
    if twice := [symbol for symbol, count in Counter(vocabulary.symbols).items() if count > 1]:
        raise InputError(
            f"{source}: several outputs stand for {twice[0]!r}, which {target} cannot express. "
            "Fine-tune it with a dictionary that has each symbol once."
        )
    checkpoint = replace(
        checkpoint, vocabulary=vocabulary, normalize=normalizes(checkpoint, source)
    )
    probe = _probe(checkpoint)
    # An ONNX graph is traced at the first length, and has to be right at others.
    shorter = probe[: len(probe) * 3 // 7], probe[: checkpoint.architecture.receptive_field]
    probes = [probe, *shorter] if target == "onnx" else [probe]
    ours = _logits(checkpoint, vocabulary, probes)

    folder = out if is_folder else out.parent
    with scratch(folder) as staging:
        if target == "transformers":
            to_transformers.write(checkpoint, vocabulary, staging)
            to_transformers.refuse_leftovers(staging, folder)
            theirs = to_transformers.run(staging, checkpoint, probe, vocabulary)
            write_card(source, staging)
        elif target == "onnx":
            to_onnx.write(checkpoint, vocabulary, staging, probe)
            theirs = to_onnx.run(staging, checkpoint, probes)
        elif target == "mms-adapter":
            to_adapter.write(checkpoint, vocabulary, staging, out)
            theirs = to_adapter.run(staging, checkpoint, probe, vocabulary)
        else:
            to_fairseq.write(checkpoint, vocabulary, staging, out)
            theirs = to_fairseq.run(staging / out.name, probe, vocabulary)
        difference = _difference(theirs, ours, _TOLERANCE, out, target)
        if int8:
            to_onnx.quantise(staging)
            theirs = to_onnx.run(staging, checkpoint, probes)
            difference = _difference(theirs, ours, _INT8_TOLERANCE, out, "int8")
        names = {file.name for file in staging.iterdir()}
        if target == "fairseq":  # a dictionary that is there has the same alphabet, and stays
            names = {name for name in names if name == out.name or not (folder / name).exists()}
        extended = {VOCABULARIES} if target == "mms-adapter" else set()  # it loses nothing
        targets = [folder / name for name in sorted(names - extended)]
        refuse_to_replace(targets, overwrite=overwrite, sources=sources)
        main = {"transformers": "config.json", "onnx": to_onnx.MODEL}.get(target, out.name)
        _move(staging, folder, names - {main}, main)
    return out, difference


def _check_folder(out: Path, source: str | Path, must_be_empty: bool) -> None:
    """Refuses an output folder before the model is loaded. Hidden files, as git's, do not count."""
    if not out.exists():
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file. Name a folder for the export.")
    model = Path(os.path.expanduser(source))
    if model.is_dir() and out.samefile(model):
        raise InputError(
            f"{out} is the folder of the model itself, which is never replaced. Choose another."
        )
    if must_be_empty and any(not name.startswith(".") for name in os.listdir(out)):
        raise InputError(
            f"{out} exists and is not empty. Choose another folder, or add --overwrite to replace "
            "the files of an earlier export, with any README.md."
        )


def _move(staging: Path, folder: Path, others: set[str], main: str) -> None:
    """Puts the files in place. `main` makes them loadable, so a kill leaves no mixed model."""
    if others:
        (folder / main).unlink(missing_ok=True)
    for name in (*others, main):
        os.replace(staging / name, folder / name)


def _difference(theirs: Tensor, ours: Tensor, tolerance: float, out: Path, target: str) -> float:
    difference = float((theirs - ours).abs().max()) if theirs.shape == ours.shape else torch.inf
    if not difference <= tolerance * max(1.0, float(ours.abs().max())):
        raise InputError(
            f"{out}: not written, because {target} gives logits that differ from ours by "
            f"{difference:.2g}. Please report this, with the output of `w2v doctor`."
        )
    return difference


def _without_overwritten(vocabulary: Vocabulary) -> Vocabulary:
    """Renames the outputs that `#fairseq:overwrite` in a dictionary left without labels."""
    used = dict(vocabulary.ids)
    for row in reversed(range(len(vocabulary))):
        if not vocabulary.is_spoken(row):  # fairseq keeps its first blank
            used[vocabulary.symbols[row]] = row
    names = (s if used[s] == row else f"<unused{row}>" for row, s in enumerate(vocabulary.symbols))
    return replace(vocabulary, symbols=tuple(names))


def _probe(checkpoint: Checkpoint) -> Tensor:
    """Swelling noise with an offset, so that a wrong normalisation shows.

    It is loud because the libraries add different constants to the variance.
    """
    architecture = checkpoint.architecture
    samples = architecture.receptive_field + (_PROBE_FRAMES - 1) * architecture.hop
    noise = torch.randn(samples, generator=torch.Generator().manual_seed(0))
    return noise * torch.linspace(0.2, 1.0, samples) + 0.2


def _logits(checkpoint: Checkpoint, vocabulary: Vocabulary, probes: list[Tensor]) -> Tensor:
    model = CtcModel(checkpoint, vocabulary, bool(checkpoint.normalize), None).eval()
    with torch.no_grad():
        return torch.cat([model(probe[None])[0][0] for probe in probes])
