"""Writes a checkpoint and a dictionary for stock fairseq's `wav2vec_ctc`."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from w2v_plugin.checkpoints import MASK_EMBEDDING, Checkpoint
from w2v_plugin.checkpoints.from_fairseq import ACTIVATIONS, SIZE_KEYS
from w2v_plugin.checkpoints.native import PREFIX, write_state
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.encoders.families import FAMILIES
from w2v_plugin.errors import InputError
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary

_LABELS = {"letter": "ltr", "none": "phn", "silence": "phn"}
_NEVER = -1e4  # the logit of a special symbol that the model lacks; finite in fp16

# Runs in a process of its own, where nothing of this plugin is registered with fairseq.
_CHECK = """
import os, sys, torch
from fairseq.checkpoint_utils import load_model_ensemble_and_task

path, exchange = sys.argv[1:]
(model,), cfg, task = load_model_ensemble_and_task([path], {"data": os.path.dirname(path)})
source = torch.load(exchange, weights_only=True)
if cfg.task.normalize:
    source = torch.nn.functional.layer_norm(source, source.shape)
with torch.no_grad():
    logits = model.eval()(source=source[None], padding_mask=None)["encoder_out"][:, 0]
torch.save((logits, task.target_dictionary.symbols), exchange)
"""


def write(checkpoint: Checkpoint, vocabulary: Vocabulary, staging: Path, out: Path) -> None:
    """Writes into `staging` the files that will become `out` and its dictionary."""
    labels = _LABELS.get(vocabulary.post_process, "bpe")
    config = _config(checkpoint, vocabulary, labels, out)
    rows = _rows(vocabulary)
    lines = "".join(f"{symbol} 1\n" for symbol in rows if symbol not in FAIRSEQ_SPECIALS)
    dictionary = out.with_name(f"dict.{labels}.txt")
    if dictionary.exists() and dictionary.read_bytes().split()[::2] != lines.encode().split()[::2]:
        raise InputError(f"{dictionary} exists and has another alphabet. Choose another folder.")
    (staging / dictionary.name).write_text(lines, encoding="utf-8")

    weights = dict(checkpoint.weights)
    dim = checkpoint.architecture.dim
    seeded = torch.Generator().manual_seed(0)
    weights.setdefault(MASK_EMBEDDING, torch.rand(dim, generator=seeded))
    order = [len(vocabulary) if row is None else row for row in rows.values()]
    weights["proj.weight"] = torch.cat([weights["proj.weight"], torch.zeros(1, dim)])[order]
    weights["proj.bias"] = torch.cat([weights["proj.bias"], torch.tensor([_NEVER])])[order]
    # Plain data only: with torch 2.6 and newer, stock fairseq can load nothing else.
    state = {
        "args": None,
        "cfg": config,
        "model": {PREFIX + name: value for name, value in weights.items()},
        "optimizer_history": [
            {
                "criterion_name": "CtcCriterion",
                "optimizer_name": "FairseqAdam",
                "lr_scheduler_state": {"best": None},
                "num_updates": 0,
            }
        ],
        "task_state": {},
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }
    write_state(state, staging / out.name)


def run(path: Path, probe: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Returns stock fairseq's logits (frames, symbols), in our order of symbols."""
    exchange = path.with_name("probe.tensors")
    torch.save(probe, exchange)
    command = [sys.executable, "-c", _CHECK, str(path.absolute()), exchange.name]
    # In the staging folder, so that a folder named fairseq in the user's cannot shadow the package.
    result = subprocess.run(
        command, cwd=path.parent, capture_output=True, text=True, errors="replace", check=False
    )
    if result.returncode:
        last = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise InputError(
            f"{path.name}: not written, because stock fairseq could not load it ({last}). "
            "Run `w2v doctor` to check the installation."
        )
    logits, symbols = torch.load(exchange, weights_only=True)
    exchange.unlink()
    rows = _rows(vocabulary)
    if symbols != list(rows):
        raise InputError(
            f"{path.name}: not written, because stock fairseq misreads its dictionary. "
            "Look for white space in the model's symbols."
        )
    columns = {row: column for column, row in enumerate(rows.values())}
    return logits[:, [columns[row] for row in range(len(vocabulary))]]


def _rows(vocabulary: Vocabulary) -> dict[str, int | None]:
    """Maps fairseq's symbols, in order, to our rows. Its blank is <s>, which trades with ours."""
    blank = vocabulary.symbols[vocabulary.blank]
    swap = {"<s>": blank, blank: "<s>"}
    ours = {swap.get(symbol, symbol): row for row, symbol in enumerate(vocabulary.symbols)}
    return {**dict.fromkeys(FAIRSEQ_SPECIALS), **ours}


def encoder_config(architecture: Wav2VecArchitecture) -> dict[str, Any]:
    """Returns the sizes, under the keys of fairseq's `Wav2Vec2Config`."""
    return {
        "_name": "wav2vec2",
        "conv_feature_layers": str(list(architecture.conv_layers)),
        "extractor_mode": "layer_norm" if architecture.extractor_norm == "layer" else "default",
        "conv_bias": architecture.conv_bias,
        "layer_norm_first": architecture.pre_norm,
        **{key: getattr(architecture, ours) for ours, key in SIZE_KEYS.items()},
    }


def _config(
    checkpoint: Checkpoint, vocabulary: Vocabulary, labels: str, out: Path
) -> dict[str, Any]:
    """Returns the file's `cfg`. Refuses a network that stock fairseq cannot build."""
    architecture = checkpoint.architecture
    if type(architecture) is not Wav2VecArchitecture:
        title = FAMILIES[architecture.family].title
        raise InputError(f"{out}: stock fairseq has no {title}. Use --to transformers.")
    square = architecture.feature_dim == architecture.dim
    for lacking, what in (
        (not architecture.feature_norm, "no norm after the extractor"),
        (architecture.project and square, "a projection between equal widths"),
        (architecture.norm_eps != 1e-5, f"a layer norm epsilon of {architecture.norm_eps}"),
        (architecture.activation not in ACTIVATIONS, f"{architecture.activation} activations"),
    ):
        if lacking:
            raise InputError(
                f"{out}: stock fairseq cannot express a network with {what}. Use --to transformers."
            )
    # The dictionary's folder is given as ".", since its path would tell of the user's machine.
    # Stock defaults refer to other sections, such as ${common.tpu}, so those keys are all given.
    shared = {"data": ".", "normalize": checkpoint.normalize}
    task = {**shared, "sample_rate": checkpoint.sample_rate, "tpu": False}
    encoder = encoder_config(architecture)
    encoder.update(activation_fn=ACTIVATIONS[architecture.activation], feature_grad_mult=0.0)
    return {
        "task": {"_name": "audio_finetuning", "labels": labels, **task},
        "criterion": {
            "_name": "ctc",
            "post_process": vocabulary.post_process,
            "zero_infinity": True,
            "sentence_avg": True,
        },
        "model": {
            "_name": "wav2vec_ctc",
            "w2v_path": "",
            "w2v_args": {"model": encoder, "task": {"_name": "audio_pretraining", **task}},
            "ddp_backend": "legacy_ddp",
            **shared,
        },
    }
