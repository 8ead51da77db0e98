"""Checks that this machine computes the loss correctly, and trains through the real command."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor

from w2v_plugin.backends import Backend, open_backend
from w2v_plugin.backends.cuda import Cuda
from w2v_plugin.checkpoints.native import HEADER, PREFIX, make_header, write_state
from w2v_plugin.ctc import ctc_loss
from w2v_plugin.ctc.triton_check import choose_ctc
from w2v_plugin.doctor import REPORT_FACTS, Finding, describe_run, json_lines
from w2v_plugin.encoders.architecture import STANDARD_CONVOLUTIONS, Wav2VecArchitecture
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layers import SelfAttention
from w2v_plugin.text.labels import read_dictionary
from w2v_plugin.train.tuning import choose_attention

_LETTERS = "abc|"
_TRAIN = "from fairseq_cli.hydra_train import cli_main; cli_main()"


def examine(kind: str, compiled: bool) -> Iterator[Finding]:
    """Checks training, the tuned kernels and the loss on a `cpu`, `gpu` or `tpu`."""
    # Training goes first: a TPU serves one process at a time, and the loss check keeps it open.
    with tempfile.TemporaryDirectory() as folder:
        yield from _check_training(kind, Path(folder), compiled)
    try:
        backend = open_backend(kind)
        yield from _check_kernels(backend)
        yield _check_loss(backend)
    except (InputError, RuntimeError) as error:
        yield Finding("loss", str(error), passed=False)


def _check_training(kind: str, folder: Path, compiled: bool) -> Iterator[Finding]:
    """Trains a tiny model through `fairseq-hydra-train`, and checks that its loss halves."""
    _write_task(folder)
    ranks = max(1, Cuda.present()) if kind == "gpu" else 1
    settings = {
        "device": kind,
        "task.data": ".",
        "task.skip_checks": "same_sound",  # it validates on its training clips
        "model.w2v_path": "start.pt",
        "model.compile": compiled,
        "optimization.lr": [0.01],
        "optimization.max_update": 99,
        "optimization.max_epoch": 6,
        "dataset.max_tokens": 96000,
        "distributed_training.distributed_world_size": ranks,
        "checkpoint.save_interval": 1,
    }
    command = [sys.executable, "-c", _TRAIN, "--user-dir", "w2v_plugin", "--config-name", "demo"]
    command += (f"{key}={value}" for key, value in (settings | REPORT_FACTS).items())
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    yield from describe_run(done.stdout)
    epochs = json_lines(done.stdout, "[train][INFO] -")
    if done.returncode or len(epochs) < 2:
        text = f"ended with status {done.returncode}\n{done.stderr[-3000:]}"
        yield Finding("training", text, passed=False)
        return
    first, last = (float(epoch.get("train_loss", "nan")) for epoch in (epochs[0], epochs[-1]))
    step = 1000 / float(epochs[-1]["train_ups"])
    text = f"loss {first:.1f} to {last:.1f}, {step:.0f} ms a step"
    yield Finding("training", text, passed=last < first / 2)
    if kind == "tpu":
        settled, total = (int(float(epochs[n]["train_compilations"])) for n in (2, -1))
        on_host = int(float(epochs[-1]["train_fallbacks"]))
        text = f"{total} compilations, {total - settled} of them late; {on_host} host fallbacks"
        yield Finding("xla", text, total == settled and not on_host)


def _write_task(folder: Path) -> None:
    """Writes a data folder of tones that stand for letters, and a tiny untrained model."""
    rng, rows, lines = np.random.default_rng(0), ["."], []
    for clip in range(32):
        letters = rng.integers(len(_LETTERS), size=rng.integers(2, 8))
        wave = 0.3 * np.sin(np.outer(0.1 * 2.0**letters, np.arange(2400))).ravel()
        soundfile.write(folder / f"{clip}.wav", wave, 16000)
        rows.append(f"{clip}.wav\t{len(wave)}")
        lines.append(" ".join(_LETTERS[letter] for letter in letters))
    for split in ("train", "valid"):
        (folder / f"{split}.tsv").write_text("\n".join(rows) + "\n")
        (folder / f"{split}.ltr").write_text("\n".join(lines) + "\n")
    (folder / "dict.ltr.txt").write_text("".join(f"{letter} 1\n" for letter in _LETTERS))
    vocabulary = read_dictionary(folder / "dict.ltr.txt")
    convolutions = tuple((16, taps, stride) for _, taps, stride in STANDARD_CONVOLUTIONS)
    tiny = Wav2VecArchitecture(convolutions, dim=32, ffn_dim=64, layers=1, heads=2, pos_groups=4)
    torch.manual_seed(0)
    weights = CtcNetwork(tiny, len(vocabulary)).state_dict(prefix=PREFIX)
    header = make_header(tiny, vocabulary, normalize=False, sample_rate=16000)
    write_state({HEADER: header, "model": weights}, folder / "start.pt")


def _check_kernels(backend: Backend) -> Iterator[Finding]:
    """Checks the tuned kernels. One that fails is a fault, though a run would go on."""
    if backend.kernels.own_names:
        return
    choices = [choose_ctc(backend.device)]
    if not backend.why_plain(products=True):
        dtype, _ = backend.choose_precision(torch.bfloat16)
        choices.append(choose_attention(backend, SelfAttention(768, 12, 0.0), dtype, [(2, 640)]))
    yield from (Finding("kernels", choice.text, not choice.failed) for choice in choices)


def _check_loss(backend: Backend) -> Finding:
    """Compares the loss and its gradient with torch's in float64."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 4, 20, generator=generator)
    targets = torch.randint(1, 20, (4, 40), generator=generator)
    lengths, counts = torch.tensor([[200, 150, 90, 9], [40, 30, 1, 0]])

    def loss_and_gradient(function: Callable[..., Tensor], x: Tensor) -> list[Tensor]:
        log_probs = x.requires_grad_().log_softmax(-1)
        loss = function(log_probs, targets.to(x.device), lengths, counts, 0, "sum")
        return [loss, *torch.autograd.grad(loss, x)]

    ours = loss_and_gradient(ctc_loss, logits.to(backend.device, copy=True))
    backend.finish_step()
    loss, gradient = backend.to_host(ours)
    exact, exact_gradient = (x.detach() for x in loss_and_gradient(F.ctc_loss, logits.double()))
    errors = float(abs(loss / exact - 1)), float((gradient - exact_gradient).abs().max())
    text = "against float64, loss off by {:.0e} of itself and gradient by {:.0e}".format(*errors)
    # A path's score is a sum of 200 logarithms, whose errors add up like a random walk.
    allowed = max(1e-5, backend.log_error), max(1e-3, 30 * backend.log_error)
    return Finding("loss", text, passed=errors[0] < allowed[0] and errors[1] < allowed[1])
