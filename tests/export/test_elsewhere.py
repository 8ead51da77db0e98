"""Exports, and files of real stock training, in environments that uv builds without the plugin."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
import torch

from tests.checkpoints.builders import (
    ALPHABET,
    CLIP,
    LETTERS,
    assert_close,
    edit_state,
    write_dictionary,
    write_finetuned,
    write_pretrained,
)
from tests.environments import interpreter, needs_uv, uv
from w2v_plugin.checkpoints.load import load_checkpoint, load_model
from w2v_plugin.cli.main import main

pytestmark = [pytest.mark.slow, needs_uv]

CONSUMER = Path(__file__).with_name("consumer.py")


def run(*command, **options):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def environment(folder, python, *packages):
    uv("venv", "--python", python, folder)
    uv("pip", "install", "--python", folder, "torch==2.9.0", *packages)
    return folder / "bin"


@pytest.fixture(scope="module")
def transformers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    yield environment(folder, sys.executable, "transformers")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def fairseq(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fairseq")
    packages = ("fairseq==0.12.2", "torchaudio==2.9.0", "numpy<2", "soundfile", "editdistance")
    yield environment(folder, interpreter("3.10"), *packages)
    shutil.rmtree(folder)


def consume(programs, library, model, clips, folder):
    torch.save(clips, folder / "clips.pt")
    run(programs / "python", "-I", CONSUMER, library, model, "clips.pt", "results.pt", cwd=folder)
    return torch.load(folder / "results.pt", weights_only=True)


@torch.no_grad()
def greedy(model, clip):
    logits = model(clip[None])[0][0]
    return logits, model.vocabulary.text(logits.argmax(-1).unique_consecutive().tolist())


@pytest.mark.parametrize("library", ["transformers", "fairseq"])
@pytest.mark.parametrize("kind", ["base", "large"])
def test_an_export_gives_our_logits_and_text(tmp_path, request, library, kind):
    def never_pad_or_end(state):  # as in any trained model: no target holds those symbols
        state["model"]["w2v_encoder.proj.bias"][1:4] = -20

    write_finetuned(tmp_path / "stock.pt", kind)
    edit_state(tmp_path / "stock.pt", never_pad_or_end)
    model = load_model(tmp_path / "stock.pt")
    model.save(tmp_path / "ours.pt")
    assert main(["export", str(tmp_path / "ours.pt"), str(tmp_path / "out"), "--to", library]) == 0

    exported = "out" if library == "transformers" else "out/model.pt"
    programs = request.getfixturevalue(library)
    ((logits, text),) = consume(programs, library, exported, [CLIP[0]], tmp_path)
    our_logits, our_text = greedy(model, CLIP[0])
    assert_close(logits, our_logits)
    assert text.split() == our_text.split()
    assert len(our_text) > 3


def test_a_file_of_real_stock_training_loads_and_its_export_validates(tmp_path, fairseq):
    write_pretrained(tmp_path / "pretrained.pt")
    write_dictionary(tmp_path / "data")
    soundfile.write(tmp_path / "data" / "a.wav", 0.2 * CLIP[0].numpy(), 16000)
    for split in ("train", "valid"):
        (tmp_path / "data" / f"{split}.tsv").write_text(f"{tmp_path / 'data'}\na.wav\t3333\n")
        (tmp_path / "data" / f"{split}.ltr").write_text(" ".join(LETTERS[::-1]) + "\n")
    (tmp_path / "stock.yaml").write_text(
        f"""# @package _group_
common: {{cpu: true}}
checkpoint: {{save_dir: {tmp_path / "run"}, best_checkpoint_metric: wer}}
task: {{_name: audio_finetuning, data: {tmp_path / "data"}, labels: ltr}}
dataset: {{max_tokens: 20000, num_workers: 0}}
distributed_training: {{distributed_world_size: 1}}
criterion: {{_name: ctc}}
optimization: {{max_update: 2, lr: [0.001]}}
optimizer: {{_name: adam}}
lr_scheduler: {{_name: fixed}}
model: {{_name: wav2vec_ctc, w2v_path: {tmp_path / "pretrained.pt"}}}
"""
    )
    train = fairseq / "fairseq-hydra-train"
    run(train, "--config-dir", tmp_path, "--config-name", "stock", cwd=tmp_path)
    trained = tmp_path / "run" / "checkpoint_best.pt"
    assert load_checkpoint(trained).vocabulary == ALPHABET

    assert main(["export", str(trained), str(tmp_path / "out"), "--to", "fairseq"]) == 0
    model = load_model(trained)
    (tmp_path / "pretrained.pt").unlink()
    ((logits, _),) = consume(fairseq, "fairseq", "out/model.pt", [CLIP[0]], tmp_path)
    assert_close(logits, greedy(model, CLIP[0])[0])
    options = ("--task", "audio_finetuning", "--labels", "ltr", "--max-tokens", "20000", "--cpu")
    command = (fairseq / "fairseq-validate", "data", "--path", "out/model.pt", *options)
    run(*command, "--model-overrides", "{'data': 'data'}", cwd=tmp_path)
