"""A CTC model's log-probabilities, here and in transformers, in fp32 and in bf16."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCTC, AutoProcessor

from benchmarks.speech import RATE
from w2v_plugin.backends import Backend, open_backend
from w2v_plugin.batching.batch import collate_audio
from w2v_plugin.batching.packing import Shape
from w2v_plugin.checkpoints import build_network
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.search.greedy import collapse

Outputs = dict[str, tuple[list[Tensor], list[str]]]  # each clip's logits and text, by contender
_EXACT = "transformers, fp32"
_THEIR_FEATURES = "packed, fp32, on transformers' features"


def _theirs(model: str, clips: list[np.ndarray], backend: Backend) -> Outputs:
    network = AutoModelForCTC.from_pretrained(model, dtype=torch.float32).to(backend.device)
    processor, outputs = AutoProcessor.from_pretrained(model), {}

    def run(clip: np.ndarray) -> Tensor:
        inputs = processor(clip, sampling_rate=RATE, return_tensors="pt").to(backend.device)
        frames = int(network._get_subsampling_output_length(inputs.attention_mask.sum()))
        return network(**inputs).logits[0, :frames].cpu()

    for name, dtype in ((_EXACT, torch.float32), ("transformers, bf16", torch.bfloat16)):
        with backend.autocast(dtype):
            logits = list(map(run, clips))
        texts = [processor.decode(x.argmax(-1), skip_special_tokens=True) for x in logits]
        outputs[name] = logits, [" ".join(text.split()) for text in texts]
    return outputs


def _ours(model: str, clips: list[np.ndarray], backend: Backend) -> Outputs:
    checkpoint, outputs = load_checkpoint(model), {}
    network = build_network(checkpoint).eval().to(backend.device)
    sizes, vocabulary = checkpoint.architecture, checkpoint.vocabulary
    extractor = AutoProcessor.from_pretrained(model).feature_extractor
    assert vocabulary is not None

    def run(row: list[np.ndarray], own_features: bool) -> list[Tensor]:
        width = sum(int(sizes.frames(len(clip))) + sizes.gap for clip in row)
        audio = collate_audio([row], Shape(1, width, len(row), 1), sizes, False)
        for clip, start in zip([] if own_features else row, audio.starts[0], strict=False):
            inputs = extractor(clip, sampling_rate=RATE, return_tensors="pt")
            theirs = inputs.input_features[inputs.attention_mask.bool()]
            audio.features[0, start * sizes.feature_stride :][: len(theirs)] = theirs
        logits = network(audio)[0].cpu()
        return [logits[a : a + n] for a, n in zip(audio.starts[0], audio.lengths[0], strict=True)]

    for name, dtype, rows in (
        ("alone, fp32", torch.float32, [[clip] for clip in clips]),
        ("packed, fp32", torch.float32, [clips]),
        (_THEIR_FEATURES, torch.float32, [clips]),
        ("packed, bf16", torch.bfloat16, [clips]),
    ):
        with backend.autocast(dtype):
            logits = [x for row in rows for x in run(row, name != _THEIR_FEATURES)]
        paths = (collapse(x.argmax(-1).numpy(), vocabulary.blank) for x in logits)
        outputs[f"w2v_plugin, {name}"] = logits, list(map(vocabulary.text, paths))
    return outputs


@torch.no_grad()
def gaps(model: str, clips: list[np.ndarray], device: str) -> dict[str, Any]:
    """Returns how far each contender is from transformers in fp32."""
    backend = open_backend(device)
    with backend.exact_fp32():
        outputs = _ours(model, clips, backend) | _theirs(model, clips, backend)
    exact, texts = outputs.pop(_EXACT)

    def compare(logits: list[Tensor], own: list[str]) -> dict[str, float]:
        found, expected = (torch.cat(x).float().log_softmax(-1) for x in (logits, exact))
        distance = (found - expected).abs()
        others = sum(map(operator.ne, own, texts))
        return {
            "mean": float(distance.mean()),
            "largest": float(distance.max()),
            "other_texts": others,
        }

    return {"gaps": {name: compare(*output) for name, output in outputs.items()}}


def measure(model: str, clips: str, device: str) -> dict[str, Any]:
    return gaps(model, list(np.load(clips).values()), device)
