"""Writes a model for another library, and has that library check it before it is put in place."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from w2v_plugin.checkpoints import to_adapter, to_fairseq, to_onnx, to_transformers
from w2v_plugin.checkpoints.card import write_card
from w2v_plugin.checkpoints.checkpoint import Checkpoint, normalizes, require_vocabulary
from w2v_plugin.checkpoints.languages import check_code
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.checkpoints.model import CtcModel
from w2v_plugin.corpus.vocabulary import Vocabulary
from w2v_plugin.encoders.mms.config import MmsArchitecture
from w2v_plugin.errors import InputError, refuse_existing

# Of the largest logit. Rounding stays well below it, and a wrong weight or setting far above.
_TOLERANCE = 5e-4
_INT8_TOLERANCE = 0.5  # only a broken graph is further off; real speech shows what rounding costs
_PROBE_FRAMES = 100
_STAGING = ".w2v-export-"


def export(
    source: str | Path,
    out: Path,
    target: str,
    blank: str | None = None,
    language: str | None = None,
    int8: bool = False,
) -> tuple[Path, float]:
    """The path written, and the largest difference between its logits and ours."""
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
    goes_inside = out.is_dir() if target == "mms-adapter" else is_folder and _is_empty_folder(out)
    if not goes_inside:
        refuse_existing(out)

    is_file = os.path.isfile(os.path.expanduser(source))
    checkpoint = load_checkpoint(source, blank, None if is_file else language)
    if language is not None:  # a file of ours has one language, and this names it
        if not isinstance(checkpoint.architecture, MmsArchitecture):
            raise InputError(f"{source}: it has no language adapters. Leave --language out.")
        checkpoint = replace(checkpoint, language=check_code(language))
    if target == "mms-adapter":
        refuse_existing(out := to_adapter.path_in(out, checkpoint, source))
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
    folder.mkdir(parents=True, exist_ok=True)
    # Inside the target, so that the files move within one file system.
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as name:
        staging = Path(name)
        if target == "transformers":
            to_transformers.write(checkpoint, vocabulary, staging)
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
        # The file that makes the result loadable moves last.
        last = "config.json", to_onnx.MODEL, out.name
        for file in sorted(staging.iterdir(), key=lambda f: f.name in last):
            os.replace(file, folder / file.name)
    return out, difference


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


def _is_empty_folder(path: Path) -> bool:
    """What a killed export left behind does not count."""
    return path.is_dir() and all(name.startswith(_STAGING) for name in os.listdir(path))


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
