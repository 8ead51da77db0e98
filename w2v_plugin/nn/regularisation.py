"""What a network does differently in training. Names that fairseq has keep its meanings."""

from __future__ import annotations

from dataclasses import dataclass, fields

from w2v_plugin.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Regularisation:
    """The dropout, masking and freezing of a network in training. All are off by default.

    `feature_grad_mult=0` freezes the convolutional extractor, and `freeze_layers` the lowest so
    many layers and all beneath them. `adapters_only` trains just the adapters and the output layer,
    and is by default true for a model with bottleneck adapters. `conv_dropout` is for a Conformer's
    convolution blocks.
    """

    dropout_input: float = 0.0
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    final_dropout: float = 0.0
    layerdrop: float = 0.0
    mask_prob: float = 0.0
    mask_length: int = 10
    mask_channel_prob: float = 0.0
    mask_channel_length: int = 10
    mask_channel_before: bool = False
    mask_dropout: float = 0.0
    feature_grad_mult: float = 0.0
    checkpoint_activations: bool = False
    conv_dropout: float = 0.0
    freeze_layers: int = 0
    adapters_only: bool | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if "drop" in field.name and not 0 <= value < 1:
                raise InputError(f"{field.name}={value} must be at least 0 and below 1")
            if field.name.endswith("length") and value < 1:
                raise InputError(f"{field.name}={value} must be at least 1")
            if (value or 0) < 0:
                raise InputError(f"{field.name}={value} must not be negative")
