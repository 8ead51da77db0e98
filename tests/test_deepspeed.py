"""examples/deepspeed_zero3.py under real DeepSpeed, on two CPU ranks that talk over loopback."""

import importlib.util
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F

from w2v_plugin import load_model
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.checkpoints.native import make_header, write_state
from w2v_plugin.cli.main import main
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary

pytestmark = [
    pytest.mark.slow,  # DeepSpeed compiles an extension on its first run
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed"),
]

EXAMPLE = Path(__file__).parents[1] / "examples" / "deepspeed_zero3.py"
TEXTS = ("a b |", "b b a |", "c |", "a c | b |")
LEARNING_RATE = 3e-3
LARGE_KIND = Wav2VecArchitecture(
    conv_layers=((16, 10, 5), (16, 8, 8), (16, 8, 8)),
    extractor_norm="layer",
    conv_bias=True,
    pre_norm=True,
    dim=32,
    ffn_dim=48,
    layers=3,
    heads=2,
)


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    vocabulary = Vocabulary((*FAIRSEQ_SPECIALS, "a", "b", "c", "|"))
    weights = CtcNetwork(LARGE_KIND, len(vocabulary)).state_dict(prefix="w2v_encoder.")
    header = make_header(LARGE_KIND, vocabulary, True, 16000)
    write_state({"w2v_plugin": header, "model": weights}, tmp_path / "start.pt")
    rows, random = [str(tmp_path)], np.random.default_rng(0)
    for number in range(len(TEXTS)):
        audio = random.normal(0, 0.1, 9000 + 2500 * number)
        soundfile.write(tmp_path / f"{number}.wav", audio, 16000)
        rows.append(f"{number}.wav\t{len(audio)}")
    (tmp_path / "train.tsv").write_text("\n".join(rows) + "\n")
    (tmp_path / "train.ltr").write_text("\n".join(TEXTS) + "\n")
    return tmp_path


def run_example(folder, updates, *options):
    """Each update's loss and gradient norm. Two ranks of two clips see all four every time."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # for ninja
        "DS_ACCELERATOR": "cpu",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", EXAMPLE]
    command += [folder / "start.pt", folder, folder / "end.pt", "--clips=2"]
    command += [f"--updates={updates}", f"--lr={LEARNING_RATE}", *options]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    log = re.findall(r"update \d+ loss (\S+) gradient norm (\S+)", result.stdout)
    assert len(log) == updates
    return np.array(log, float)


def plain_training(folder, updates):
    """One process, one clip at a time, with torch's own loss."""
    model, log = load_model(folder / "start.pt").train(), []
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, betas=(0.9, 0.98))
    for _ in range(updates):
        loss = 0
        for number, text in enumerate(TEXTS):
            audio = torch.from_numpy(soundfile.read(folder / f"{number}.wav", dtype="float32")[0])
            labels = torch.tensor([model.vocabulary.symbols.index(s) for s in text.split()])
            scores = model(audio[None])[0][0].log_softmax(-1)
            loss += F.ctc_loss(scores, labels, (len(scores),), (len(labels),), reduction="sum") / 4
        optimizer.zero_grad()
        loss.backward()
        norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]).norm()
        optimizer.step()
        log.append((loss.item(), norm.item()))
    return model, np.array(log)


def test_two_ranks_train_as_one_process_does(folder, capsys):
    log = run_example(folder, 6, "--no-regularisation")
    model, expected = plain_training(folder, 6)
    np.testing.assert_allclose(log, expected, rtol=1e-4)
    assert log[-1, 0] < log[0, 0] / 2
    probe = torch.randn(1, 8000)
    saved = load_model(folder / "end.pt")
    torch.testing.assert_close(saved(probe)[0], model(probe)[0], atol=1e-3, rtol=0)
    assert main(["transcribe", str(folder / "end.pt"), str(folder / "0.wav")]) == 0
    assert capsys.readouterr().out.count("\n") == 1


@pytest.mark.parametrize("precision", [[], ["--bf16"]], ids=["fp32", "bf16"])
def test_weight_norm_trains_under_zero3(folder, precision):
    """With masking, LayerDrop, activation checkpointing and a frozen extractor."""
    log = run_example(folder, 12, *precision)
    assert np.isfinite(log).all()
    assert log[-3:, 0].mean() < log[0, 0] / 2
    start, end = (load_checkpoint(folder / name).weights for name in ("start.pt", "end.pt"))
    for name in ("encoder.pos_conv.0.weight_g", "encoder.pos_conv.0.weight_v", "mask_emb"):
        assert (end[f"w2v_model.{name}"] - start[f"w2v_model.{name}"]).abs().max() > 5e-3
    for name in (name for name in start if "feature_extractor" in name):
        assert torch.equal(end[name], start[name].bfloat16().float() if precision else start[name])
