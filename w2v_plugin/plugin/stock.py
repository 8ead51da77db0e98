"""What measuring beside stock fairseq needs of it: a model to start from, and a view of updates."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fairseq.models.wav2vec.wav2vec2 import Wav2Vec2Config
from fairseq.tasks.audio_pretraining import AudioPretrainingConfig
from fairseq.trainer import Trainer
from omegaconf import OmegaConf
from torch import Tensor

from w2v_plugin.backends import Backend, backend_of
from w2v_plugin.encoders.architecture import Wav2VecArchitecture
from w2v_plugin.export.to_fairseq import encoder_config
from w2v_plugin.run.loop import Run


def write_pretrained(path: Path, sizes: Wav2VecArchitecture, weights: Mapping[str, Tensor]) -> None:
    """Writes a `CtcNetwork`'s encoder as a pre-trained checkpoint that stock fine-tunes too."""
    encoder = {
        name.removeprefix("w2v_model."): weight.contiguous()
        for name, weight in weights.items()
        if name.startswith("w2v_model.")
    }
    encoder.setdefault("mask_emb", torch.rand(sizes.dim))
    model = Wav2Vec2Config(**encoder_config(sizes))
    task = AudioPretrainingConfig(_name="audio_pretraining", data="", normalize=True, tpu=False)
    # Every key is written: stock applies a fine-tuning setting only where the file has its key,
    # and would otherwise train with its default dropouts.
    cfg = {
        name: OmegaConf.to_container(OmegaConf.structured(part), enum_to_str=True)
        for name, part in (("model", model), ("task", task))
    }
    history = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}}
    state = {
        "cfg": {**cfg, "criterion": None, "lr_scheduler": None},
        "model": encoder,
        "optimizer_history": [{**history, "num_updates": 0}],
        "extra_state": {"train_iterator": {"epoch": 1}},
    }
    torch.save(state, path)


class WatchedUpdate(NamedTuple):
    backend: Backend
    clips: list[int]  # each one's samples, on all devices
    shape: tuple[int, ...]  # of its first batch's samples
    finish: Callable[[], object]  # waits for the device, and raises if training has gone wrong


def train_watched(watch: Callable[[WatchedUpdate], None]) -> None:
    """Runs `fairseq-hydra-train`, and shows `watch` each update of our loop or of stock's."""
    from fairseq_cli import hydra_train

    def ours(run: Run, samples: Any) -> WatchedUpdate:
        clips = [int(x.split.samples[place.clip]) for x in samples for place in x.places]
        shape = samples[0].audio.samples.shape
        return WatchedUpdate(run.step.backend, clips, shape, run.metrics.flush)

    def stocks(trainer: Any, samples: Any) -> WatchedUpdate:
        sizes = trainer.task.dataset(trainer.cfg.dataset.train_subset).sizes
        clips = [int(sizes[clip]) for x in samples for clip in x["id"].tolist()]
        backend = backend_of(next(trainer.model.parameters()).device)
        shape = samples[0]["net_input"]["source"].shape
        return WatchedUpdate(backend, clips, shape, backend.wait)  # it checks each update itself

    def add_watch(
        kind: Any, method: str, describe: Callable[[Any, Any], WatchedUpdate], **options: bool
    ) -> None:
        step = getattr(kind, method)

        def train_step(trainer: Any, samples: Any) -> Any:
            log = step(trainer, samples, **options)
            watch(describe(trainer, samples))
            return log

        setattr(kind, method, train_step)

    add_watch(Run, "update", ours)
    # Without `raise_oom` it would skip a batch that does not fit.
    add_watch(Trainer, "train_step", stocks, raise_oom=True)
    hydra_train.cli_main()
