"""An encoder's last hidden states, here and in transformers, in fp32 and in bf16."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoFeatureExtractor, AutoModel

from benchmarks.speech import RATE
from w2v_plugin.backends import Backend, open_backend
from w2v_plugin.batching.batch import collate_audio
from w2v_plugin.batching.packing import Shape
from w2v_plugin.checkpoints import build_network
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.nn.layout import Layout
from w2v_plugin.text.vocabulary import FAIRSEQ_SPECIALS, Vocabulary

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def _theirs(model: str, clips: list[np.ndarray], backend: Backend) -> dict[str, Tensor]:
    network = AutoModel.from_pretrained(model).eval().to(backend.device)
    extractor, states = AutoFeatureExtractor.from_pretrained(model), {}
    inputs = [extractor(clip, sampling_rate=RATE, return_tensors="pt") for clip in clips]
    features = [x.input_features[x.attention_mask.bool()].to(backend.device) for x in inputs]
    for name, dtype in _TYPES.items():
        with backend.autocast(dtype):
            outputs = [network(x[None]).last_hidden_state[0] for x in features]
        states[f"transformers, {name}"] = torch.cat(outputs).cpu()
    return states


def _ours(model: str, clips: list[np.ndarray], backend: Backend) -> dict[str, Tensor]:
    network = build_network(load_checkpoint(model), Vocabulary(FAIRSEQ_SPECIALS)).eval()
    sizes, encoder, states = network.architecture, network.w2v_model.to(backend.device), {}
    width = sum(int(sizes.frames(len(clip))) + sizes.gap for clip in clips)
    audio = collate_audio([clips], Shape(1, width, len(clips), 1), sizes, False)
    used = Layout.of(audio.starts, audio.lengths, width).used
    for name, dtype in _TYPES.items():
        with backend.autocast(dtype):
            states[f"w2v_plugin, {name}"] = encoder(audio.to(backend.device)).cpu()[used]
    return states


@torch.no_grad()
def gaps(model: str, clips: list[np.ndarray], device: str) -> dict[str, Any]:
    """The mean and the largest distance of each from transformers in fp32."""
    backend = open_backend(device)
    states = _ours(model, clips, backend) | _theirs(model, clips, backend)
    exact = states.pop("transformers, fp32")
    distances = {name: (found.float() - exact).abs() for name, found in states.items()}
    return {
        "size": float(exact.abs().mean()),
        "gaps": {name: [float(x.mean()), float(x.max())] for name, x in distances.items()},
    }


def measure(model: str, clips: str, device: str) -> dict[str, Any]:
    return gaps(model, list(np.load(clips).values()), device)
