"""A model's log-probabilities in half precision, against its own in fp32 on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from w2v_plugin.backends import open_backend
from w2v_plugin.batching.batch import collate_audio
from w2v_plugin.batching.packing import Shape
from w2v_plugin.checkpoints import build_network
from w2v_plugin.checkpoints.load import load_checkpoint
from w2v_plugin.nn.layout import Layout

_ROWS = 2


def mean_errors(model: str, clips: list[np.ndarray], device: str, types: list[str]) -> list[float]:
    """One for each of `bfloat16`, `float16` and `rounded weights`, which computes in fp32."""
    checkpoint, backend = load_checkpoint(model), open_backend(device)
    sizes, rows = checkpoint.architecture, [clips[row::_ROWS] for row in range(_ROWS)]
    width = max(sum(int(sizes.frames(len(clip))) + sizes.gap for clip in row) for row in rows)
    audio = collate_audio(
        rows, Shape(_ROWS, width, len(rows[0]), 1), sizes, bool(checkpoint.normalize)
    )
    used, errors = Layout.of(audio.starts, audio.lengths, width).used, []
    with torch.no_grad():
        exact = build_network(checkpoint).eval()(audio).log_softmax(-1)
        for name in types:
            network = build_network(checkpoint).eval()
            if name == "rounded weights":
                for weight in network.parameters():
                    weight.copy_(weight.bfloat16() if weight.dim() == 2 else weight)
            with backend.autocast(getattr(torch, name, torch.float32)):
                logits = network.to(backend.device)(audio)
            backend.finish_step()
            found = backend.to_host([logits])[0].float().log_softmax(-1)
            errors.append(float((found - exact)[used].abs().mean()))
    return errors


def measure(model: str, clips: str, device: str, types: list[str]) -> dict[str, Any]:
    return {"errors": mean_errors(model, list(np.load(clips).values()), device, types)}
