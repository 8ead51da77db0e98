"""A user dir with the subclasses of test_extending.py."""

from dataclasses import dataclass

import torch
from fairseq.criterions import register_criterion
from fairseq.models import register_model
from fairseq.tasks import register_task
from torch import nn

from w2v_plugin.plugin import (
    CriterionConfig,
    ModelConfig,
    StaticAudioFinetuningTask,
    StaticCtcCriterion,
    StaticWav2VecCtc,
    TaskConfig,
)


@dataclass
class ScaledConfig(CriterionConfig):
    factor: float = 1.0


@register_criterion("scaled", dataclass=ScaledConfig)
class Scaled(StaticCtcCriterion):
    replayable = True

    def forward(self, model, sample, reduce=True):
        loss, size, log = super().forward(model, sample)
        return self.cfg.factor * loss, size, {**log, "factor": self.cfg.factor, "frames": 5}


@register_criterion("halved_size")
class HalvedSize(StaticCtcCriterion):
    def forward(self, model, sample, reduce=True):
        loss, size, log = super().forward(model, sample)
        return loss, size / 2, log


@register_criterion("growing")
class Growing(Scaled):
    """Reads the device, and Python's state. It inherits no promise, so it is never replayed."""

    calls = 0

    def forward(self, model, sample, reduce=True):
        loss, size, log = super().forward(model, sample)
        self.calls += self.training
        return loss, size, {**log, "calls": self.calls, "read": loss.item()}


@register_criterion("hooked")
class Hooked(StaticCtcCriterion):
    """Takes the layers' outputs by hooks, which a loop over the layers would not call."""

    replayable = True

    def forward(self, model, sample, reduce=True):
        seen, last = [], model.w2v_encoder.layers[-1].fc1
        with last.register_forward_hook(lambda _, __, x: seen.append(x)):
            loss, size, log = super().forward(model, sample)
        return loss + seen[0].float().square().mean(), size, log


@register_criterion("two_views")
class TwoViews(StaticCtcCriterion):
    def forward(self, model, sample, reduce=True):
        source = sample["net_input"]["source"]
        model(source=source._replace(features=0 * source.features))
        return super().forward(model, sample)


@register_criterion("logs_a_list")
class LogsAList(StaticCtcCriterion):
    def forward(self, model, sample, reduce=True):
        loss, size, log = super().forward(model, sample)
        return loss, size, {**log, "starts": sample["target"].starts}


@dataclass
class GainConfig(ModelConfig):
    gain: float = 1.0


@register_model("with_gain", dataclass=GainConfig)
class WithGain(StaticWav2VecCtc):
    """Has a weight of its own, one that it never uses, a buffer, and a frozen layer."""

    replayable = True

    def __init__(self, cfg, w2v_encoder):
        super().__init__(cfg, w2v_encoder)
        self.gain = nn.Parameter(torch.full((w2v_encoder.proj.out_features,), cfg.gain))
        self.unused = nn.Parameter(torch.ones(4))
        self.register_buffer("batches", torch.zeros(1))
        w2v_encoder.layers[0].requires_grad_(False)

    def forward(self, **inputs):
        output = super().forward(**inputs)
        if self.training:
            self.batches.add_(1)
        return {**output, "encoder_out": output["encoder_out"] * self.gain}


@register_model("redrawn")
class Redrawn(StaticWav2VecCtc):
    keeps_logits = True

    def __init__(self, cfg, w2v_encoder):
        super().__init__(cfg, w2v_encoder)
        nn.init.zeros_(w2v_encoder.layers[-1].fc2.weight)


@register_model("patched")
class Patched(StaticWav2VecCtc):
    def __init__(self, cfg, w2v_encoder):
        super().__init__(cfg, w2v_encoder)
        last = w2v_encoder.layers[-1].fc2
        last.forward = lambda x, usual=last.forward: 9 * usual(x)


@register_task("as_stock")
class AsStock(StaticAudioFinetuningTask):
    replayable = True

    def train_step(self, sample, model, criterion, optimizer, update_num, ignore_grad=False):
        model.train()
        model.set_num_updates(update_num)
        return super().train_step(sample, model, criterion, optimizer, update_num)


@dataclass
class TwiceConfig(TaskConfig):
    instead: str = "train"


@register_task("twice", dataclass=TwiceConfig)
class Twice(StaticAudioFinetuningTask):
    """Trains on another split, adds to the sample, and makes two backward passes."""

    def load_dataset(self, split, combine=False, **options):
        super().load_dataset(name := self.cfg.instead if split == "mine" else split)
        self.datasets[split] = self.datasets[name]

    def make_sample(self, batch):
        return {**super().make_sample(batch), "count": torch.tensor([len(x) for x in batch.rows])}

    def train_step(self, sample, model, criterion, optimizer, update_num, ignore_grad=False):
        super().train_step(sample, model, criterion, optimizer, update_num)
        loss, size, log = super().train_step(sample, model, criterion, optimizer, update_num)
        return loss, size, {**log, "counted": sample["count"].sum(), "update_num": update_num}

    def begin_epoch(self, epoch, model):
        print(f"hook: epoch {epoch} of {type(model).__name__}", flush=True)

    def begin_valid_epoch(self, epoch, model):
        print(f"hook: validating in epoch {epoch}", flush=True)

    def post_validate(self, model, stats, meters):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        stats["mine"] = -stats["loss"] * (1 - 2 * rank)  # the ranks must still agree on the best


@register_task("own_batches")
class OwnBatches(StaticAudioFinetuningTask):
    def get_batch_iterator(self, *arguments, **options):
        return super().get_batch_iterator(*arguments, **options)
