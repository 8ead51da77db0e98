"""A user dir with one criterion: CTC on the output, plus CTC on a layer in the middle.

    w2v train data --model NAME --user-dir examples/own_criterion criterion._name=intermediate_ctc

The method is from Lee and Watanabe (2021), "Intermediate Loss Regularization for CTC-based Speech
Recognition". Here the middle layer has an output layer of its own. That belongs to the criterion,
so the model stays one that every command can use.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from fairseq import metrics
from fairseq.criterions import register_criterion
from torch import Tensor, nn

from w2v_plugin import InputError
from w2v_plugin.plugin import CriterionConfig, StaticCtcCriterion


@dataclass
class IntermediateCtcConfig(CriterionConfig):
    layer: int = field(default=0, metadata={"help": "counted from 1; 0 is the middle one"})
    weight: float = field(default=0.3, metadata={"help": "that layer's share of the loss"})


@register_criterion("intermediate_ctc", dataclass=IntermediateCtcConfig)
class IntermediateCtc(StaticCtcCriterion):
    replayable = True  # `forward` does the same for every batch, so a device may replay it

    def __init__(self, cfg: IntermediateCtcConfig, task: Any) -> None:
        super().__init__(cfg, task)
        sizes = task.architecture
        if sizes.stride != 1:
            raise InputError("intermediate_ctc needs layers at the output's frame rate.")
        self.layer, self.weight = cfg.layer or max(1, sizes.layers // 2), cfg.weight
        symbols = len(task.target_dictionary)
        self.head = nn.Sequential(nn.LayerNorm(sizes.dim), nn.Linear(sizes.dim, symbols))

    def forward(
        self, model: Any, sample: dict[str, Any], reduce: bool = True
    ) -> tuple[Tensor, Any, dict[str, Any]]:
        if not self.training:  # validation losses stay comparable with those of plain CTC
            return super().forward(model, sample)
        output = model(**sample["net_input"], layers=[self.layer])
        loss, sample_size, logging_output = self.ctc(model.get_logits(output), sample)
        middle, _, _ = self.ctc(self.head(output["layer_results"][self.layer]), sample)
        logging_output["middle_loss"] = middle.detach()
        return (1 - self.weight) * loss + self.weight * middle, sample_size, logging_output

    @staticmethod
    def reduce_metrics(logging_outputs: list[dict[str, Any]]) -> None:
        """Logs the middle layer's loss as `loss` is logged: in bits, over the sample size."""
        StaticCtcCriterion.reduce_metrics(logging_outputs)
        if logs := [log for log in logging_outputs if "middle_loss" in log]:
            loss, size = (sum(log[key] for log in logs) for key in ("middle_loss", "sample_size"))
            metrics.log_scalar("middle_loss", loss / math.log(2) / max(size, 1), size, round=3)
