"""Settings and comparisons that the tests of training share."""

from pathlib import Path

import fairseq
import torch

from tests.support import QUICK_XLA

STOCK_RECIPES = Path(fairseq.__file__).parent / "examples/wav2vec/config/finetuning"
OUR_NAMES = (
    "task._name=static_audio_finetuning",
    "criterion._name=static_ctc",
    "model._name=static_wav2vec_ctc",
)
NO_RANDOMNESS = ("model.apply_mask=false", "model.layerdrop=0", "model.activation_dropout=0")
ALL_RANDOMNESS = (
    "model.mask_prob=0.65",
    "model.mask_channel_prob=0.25",
    "model.mask_channel_length=4",
    "model.layerdrop=0.1",
)
SGD = ("optimizer._name=sgd", "~optimizer.adam_betas")  # a tilde is needless, and must work


def on_xla(count=1, flags=""):
    """The options of `train` for so many XLA devices; add `device=tpu` to the overrides."""
    return {"env": {"CPU_NUM_DEVICES": count, "XLA_FLAGS": f"{QUICK_XLA} {flags}"}}


def column(run, key, tag="train_inner"):
    return [line[key] for line in run.logged(tag)]


def distance(first, second):
    """The largest difference between two checkpoints' weights."""
    assert first["model"].keys() == second["model"].keys()
    return max((first["model"][k] - v).abs().max().item() for k, v in second["model"].items())


def all_finite(state):
    moments = state["last_optimizer_state"]["state"].values()
    tensors = [*state["model"].values(), *(x for m in moments for x in m.values())]
    return all(x.isfinite().all() for x in tensors if torch.is_tensor(x))
