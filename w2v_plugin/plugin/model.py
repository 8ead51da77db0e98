"""The network as a fairseq model."""

from __future__ import annotations

import logging
from dataclasses import fields
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models import BaseFairseqModel, register_model
from omegaconf import OmegaConf
from torch import Tensor

from w2v_plugin.checkpoints import build_network
from w2v_plugin.encoders.network import CtcNetwork, checkpoint_layers, train_only
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layout import PackedAudio
from w2v_plugin.nn.regularisation import Regularisation
from w2v_plugin.plugin.options import MODEL, TASK, ModelConfig, refuse_unsupported
from w2v_plugin.plugin.resume import changes_of, origin_of
from w2v_plugin.plugin.task import StaticAudioFinetuningTask

logger = logging.getLogger(__name__)


def _regularisation(cfg: ModelConfig) -> Regularisation:
    settings = {field.name: getattr(cfg, field.name) for field in fields(Regularisation)}
    if not cfg.apply_mask:
        settings.update(mask_prob=0.0, mask_channel_prob=0.0)
    try:
        return Regularisation(**settings)
    except InputError as error:
        raise InputError(f"model.{error}.") from None


@register_model(MODEL, dataclass=ModelConfig)
class StaticWav2VecCtc(BaseFairseqModel):
    def __init__(self, network: CtcNetwork, freeze_updates: int) -> None:
        super().__init__()
        self.w2v_encoder = network
        self.freeze_updates, self.frozen = freeze_updates, False
        if network.regularisation.checkpoint_activations:
            checkpoint_layers(network.layers)

    @classmethod
    def build_model(cls, cfg: ModelConfig, task: Any) -> StaticWav2VecCtc:
        if not isinstance(task, StaticAudioFinetuningTask):
            raise InputError(f"The model {MODEL} needs task._name={TASK}.")
        refuse_unsupported("model", cfg, ModelConfig)
        regularisation, symbols = _regularisation(cfg), len(task.vocabulary)
        if task.model_spec is None:
            if OmegaConf.is_missing(cfg, "w2v_path"):
                raise InputError("Set model.w2v_path to a checkpoint, a folder or a hub name.")
            changes = changes_of(cfg)
            start = changes.load(cfg.w2v_path, cfg.blank)
            task.origin = {**origin_of(start, cfg.w2v_path, cfg.blank), "changes": changes.given()}
            start = changes.apply(start, cfg.w2v_path)
            if start.revision:
                logger.info(f"{cfg.w2v_path} is at revision {start.revision}")
            task.adopt(start, cfg.w2v_path)
            if not cfg.no_pretrained_weights:
                network = build_network(start, task.vocabulary, regularisation)
                return cls(network, cfg.freeze_finetune_updates)
        assert task.model_spec is not None
        network = CtcNetwork(task.model_spec.architecture, symbols, regularisation)
        return cls(network, cfg.freeze_finetune_updates)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.w2v_encoder.architecture})"

    def set_num_updates(self, num_updates: int) -> None:
        """Freezes the encoder for a loop of your own too. Our step only reads `frozen`."""
        frozen = num_updates < self.freeze_updates
        if frozen != self.frozen:
            self.frozen = frozen
            train_only(self.w2v_encoder, self.w2v_encoder.trained_weights(frozen))

    def forward(
        self, source: Tensor | PackedAudio, padding_mask: Tensor | None = None
    ) -> dict[str, Any]:
        """`encoder_out` is (frames, rows, symbols). Takes a packed batch, or stock's padded one."""
        if isinstance(source, PackedAudio):
            return {"encoder_out": self.w2v_encoder(source).transpose(0, 1), "padding_mask": None}
        logits, lengths = self.w2v_encoder.on_padded(source, padding_mask)
        time = torch.arange(logits.shape[1], device=logits.device)
        padding = time >= lengths.to(logits.device)[:, None]
        return {"encoder_out": logits.transpose(0, 1), "padding_mask": padding}

    def get_logits(self, net_output: dict[str, Any], normalize: bool = False) -> Tensor:
        """As stock's: padded frames are certain to be blank."""
        logits, padding = net_output["encoder_out"], net_output["padding_mask"]
        if padding is not None:
            blank = torch.arange(logits.shape[-1], device=logits.device) == 0
            certain = torch.where(blank, 0, -torch.inf).to(logits.dtype)
            logits = torch.where(padding.t()[..., None], certain, logits)
        return F.log_softmax(logits.float(), -1) if normalize else logits

    def get_normalized_probs(
        self, net_output: dict[str, Any], log_probs: bool, sample: Any = None
    ) -> Tensor:
        normalised = self.get_logits(net_output, normalize=True)
        return normalised if log_probs else normalised.exp()
