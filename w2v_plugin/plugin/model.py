"""The model: any family's network, with fairseq's interface. New families go in `encoders`."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.models import BaseFairseqModel, register_model
from omegaconf import OmegaConf
from torch import Tensor, nn

from w2v_plugin.checkpoints import build_network
from w2v_plugin.checkpoints.load import Changes
from w2v_plugin.checkpoints.native import PREFIX
from w2v_plugin.encoders.network import CtcNetwork, checkpoint_layers
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layout import PackedAudio
from w2v_plugin.nn.regularisation import Regularisation
from w2v_plugin.plugin.options import MODEL, TASK, ModelConfig, refuse_unsupported
from w2v_plugin.plugin.task import StaticAudioFinetuningTask
from w2v_plugin.run.resume import WantedModel, origin_of

logger = logging.getLogger(__name__)


def wanted_model(cfg: ModelConfig) -> WantedModel:
    """Returns the options that say which model to start from."""
    changes = Changes(**{option.name: getattr(cfg, option.name) for option in fields(Changes)})
    path = None if OmegaConf.is_missing(cfg, "w2v_path") else cfg.w2v_path
    return WantedModel(path, cfg.blank, changes)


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
    """The network `w2v_encoder`, which takes packed batches and stock's padded ones."""

    def __init__(self, cfg: ModelConfig, w2v_encoder: CtcNetwork) -> None:
        super().__init__()
        self.cfg, self.w2v_encoder = cfg, w2v_encoder
        self.frozen, self._freeze_updates = False, cfg.freeze_finetune_updates
        self._held: list[nn.Parameter] = []  # the weights that the freeze holds
        if w2v_encoder.regularisation.checkpoint_activations:
            checkpoint_layers(w2v_encoder.layers)

    @classmethod
    def build_model(cls, cfg: ModelConfig, task: Any) -> StaticWav2VecCtc:
        if not isinstance(task, StaticAudioFinetuningTask):
            raise InputError(f"The model {MODEL} needs task._name={TASK}.")
        refuse_unsupported("model", cfg, ModelConfig)
        regularisation, network = _regularisation(cfg), None
        if task.model_spec is None:  # else it has come with a checkpoint, as will the weights
            path, blank, changes = wanted = wanted_model(cfg)
            if path is None:
                raise InputError("Set model.w2v_path to a checkpoint, a folder or a hub name.")
            start = changes.load(path, blank)
            task.origin, start = origin_of(start, wanted), changes.apply(start, path)
            if start.revision:
                logger.info(f"{path} is at revision {start.revision}")
            task.adopt(start, path)
            if not cfg.no_pretrained_weights:
                network, task.added_weights = (
                    build_network(start, task.vocabulary, regularisation),
                    start.extras,
                )
        assert task.model_spec is not None
        if network is None:
            network = CtcNetwork(task.model_spec.architecture, len(task.vocabulary), regularisation)
        task.network_weights = {PREFIX + name for name in network.state_dict()}
        return cls(cfg, network)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.w2v_encoder.architecture})"

    def set_num_updates(self, num_updates: int) -> None:
        """Freezes the encoder for the first updates, and tells the modules that want to know."""
        self._freeze(num_updates < self._freeze_updates)
        for module in self._listeners:
            module.set_num_updates(num_updates)

    @functools.cached_property
    def _listeners(self) -> list[Any]:
        return [x for x in self.modules() if x is not self and hasattr(x, "set_num_updates")]

    def _freeze(self, frozen: bool) -> None:
        """Holds the encoder's trained weights, or lets go of those that it held."""
        if frozen == self.frozen:
            return
        if frozen:
            spared = set(self.w2v_encoder.trained_weights(frozen=True))
            weights = self.w2v_encoder.parameters()
            self._held = [x for x in weights if x.requires_grad and x not in spared]
        for weight in self._held:
            weight.requires_grad_(not frozen)
        self.frozen = frozen

    def forward(
        self,
        source: Tensor | PackedAudio,
        padding_mask: Tensor | None = None,
        layers: Sequence[int] = (),
    ) -> dict[str, Any]:
        """Returns `encoder_out`, the (frames, rows, symbols) logits, and their `padding_mask`.

        `layer_results` has the (frames, rows, width) output of each of `layers`, counted from 1.
        """
        with self.w2v_encoder.w2v_model.tapping(layers) as taps:
            logits, padding = self._logits(source, padding_mask)
        results = {number: x.transpose(0, 1) for number, x in taps.items()}
        return {
            "encoder_out": logits.transpose(0, 1),
            "padding_mask": padding,
            "layer_results": results,
        }

    def _logits(
        self, source: Tensor | PackedAudio, padding_mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(source, PackedAudio):
            return self.w2v_encoder(source), None
        logits, lengths = self.w2v_encoder.on_padded(source, padding_mask)
        time = torch.arange(logits.shape[1], device=logits.device)
        return logits, time >= lengths.to(logits.device)[:, None]

    def get_logits(self, net_output: dict[str, Any], normalize: bool = False) -> Tensor:
        """Returns the logits. As in stock, padded frames are certain to be blank."""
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
