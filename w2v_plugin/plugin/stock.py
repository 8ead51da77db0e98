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
from w2v_plugin.encoders.wav2vec2.config import Architecture
from w2v_plugin.plugin.trainer import StaticTrainer


def write_pretrained(path: Path, sizes: Architecture, weights: Mapping[str, Tensor]) -> None:
    """A `CtcNetwork`'s encoder, as a pre-trained checkpoint that stock fine-tunes too."""
    encoder = {
        name.removeprefix("w2v_model."): weight.contiguous()
        for name, weight in weights.items()
        if name.startswith("w2v_model.")
    }
    encoder.setdefault("mask_emb", torch.rand(sizes.dim))
    model = Wav2Vec2Config(
        _name="wav2vec2",
        conv_feature_layers=str(list(sizes.conv_layers)),
        extractor_mode="layer_norm" if sizes.extractor_norm == "layer" else "default",
        conv_bias=sizes.conv_bias,
        layer_norm_first=sizes.pre_norm,
        encoder_embed_dim=sizes.dim,
        encoder_ffn_embed_dim=sizes.ffn_dim,
        encoder_layers=sizes.layers,
        encoder_attention_heads=sizes.heads,
        conv_pos=sizes.pos_kernel,
        conv_pos_groups=sizes.pos_groups,
    )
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


class Update(NamedTuple):
    backend: Backend
    clips: list[int]  # each one's samples, on all devices
    shape: tuple[int, ...]  # of its first batch's samples
    finish: Callable[[], object]  # waits for the device, and raises if training has gone wrong


def train_watched(watch: Callable[[Update], None]) -> None:
    """Runs `fairseq-hydra-train`, and shows `watch` each update of our trainer or of stock's."""
    from fairseq_cli import hydra_train

    def ours(trainer: StaticTrainer, samples: Any) -> Update:
        clips = [int(x.split.samples[place.clip]) for x in samples for place in x.places]
        return Update(
            trainer.settings.backend, clips, samples[0].audio.samples.shape, trainer.deferred.flush
        )

    def stocks(trainer: Any, samples: Any) -> Update:
        sizes = trainer.task.dataset(trainer.cfg.dataset.train_subset).sizes
        clips = [int(sizes[clip]) for x in samples for clip in x["id"].tolist()]
        backend = backend_of(next(trainer.model.parameters()).device)
        shape = samples[0]["net_input"]["source"].shape
        return Update(backend, clips, shape, backend.wait)  # it checks each update itself

    def add_watch(kind: Any, describe: Callable[[Any, Any], Update], **options: bool) -> None:
        step = kind.train_step

        def train_step(trainer: Any, samples: Any) -> Any:
            log = step(trainer, samples, **options)
            watch(describe(trainer, samples))
            return log

        kind.train_step = train_step

    add_watch(StaticTrainer, ours)
    add_watch(Trainer, stocks, raise_oom=True)  # or it would skip a batch that does not fit
    hydra_train.cli_main()
