"""What a step minimises: the registered task's `train_step`, over its model and its criterion.

`train` and `run` know the three only through the protocols here, so a user's subclasses take their
place, and neither package imports fairseq.
"""

from __future__ import annotations

import contextlib
import inspect
import numbers
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from w2v_plugin.backends.base import Backend, tensors_of
from w2v_plugin.batching.batch import Batch
from w2v_plugin.batching.epochs import BadClips
from w2v_plugin.batching.packed_split import Batching
from w2v_plugin.corpus.checks import Check
from w2v_plugin.corpus.split import Split
from w2v_plugin.ctc.packed import PackedTargets
from w2v_plugin.encoders.network import CtcNetwork
from w2v_plugin.errors import InputError
from w2v_plugin.text.vocabulary import Vocabulary
from w2v_plugin.train.validation import Scorer

Sample = dict[str, Any]  # a batch as a criterion gets it: see `Task.make_sample`
LogOutput = dict[str, Any]  # fairseq's logging output
StepOutput = tuple[Tensor, Any, LogOutput]  # the summed loss, the sample size, and what to log

CRITERION_PREFIX = "criterion."  # of its weights' names in an optimizer's state
# The two entries of a logging output that are not single numbers.
CLIP_LOSSES, SCORES = "clip_losses", "frame_scores"
WRITTEN = "symbols_written"  # by the greedy path in training, which shows a collapse
ERROR_COUNTS = "error_counts"  # the entry that a validation adds on the host


class Model(Protocol):
    """A module around the network."""

    w2v_encoder: CtcNetwork
    frozen: bool

    def set_num_updates(self, num_updates: int) -> None: ...


class Criterion(Protocol):
    """A module that is called with the model and a sample."""

    scorer: Scorer

    def clip_losses(self, logits: Tensor, targets: PackedTargets) -> Tensor: ...
    def find_seen_sentences(self, train: Sequence[Split], valid: Sequence[Split]) -> None: ...


class Task(Protocol):
    """The data of a run, and the hooks that the loop calls."""

    data_dir: Path
    label_dir: Path
    labels: str
    vocabulary: Vocabulary
    bad_clips: BadClips
    skipped_checks: set[Check]
    network_weights: set[str]  # the names that the model has without a subclass

    def dataset(self, split: str) -> Split: ...
    def refuse_mistakes(self, train: Sequence[Split], valid: Sequence[Split]) -> None: ...
    def batching(self, max_tokens: int | None, max_clips: int | None, **rest: Any) -> Batching: ...
    def make_sample(self, batch: Batch) -> Sample: ...
    def train_step(
        self, sample: Sample, model: Any, criterion: Any, optimizer: Any, update_num: int
    ) -> StepOutput: ...
    def valid_step(self, sample: Sample, model: Any, criterion: Any) -> StepOutput: ...
    def begin_epoch(self, epoch: int, model: Any) -> None: ...
    def begin_valid_epoch(self, epoch: int, model: Any) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...


class Objective:
    """The three registered objects. `modules` are the model and the criterion."""

    def __init__(self, task: Task, model: Model, criterion: Criterion) -> None:
        assert isinstance(model, nn.Module) and isinstance(criterion, nn.Module)
        self.task: Task = task
        self.model: Model = model
        self.criterion: Criterion = criterion
        self.modules: tuple[nn.Module, nn.Module] = model, criterion
        self.network: CtcNetwork = self.model.w2v_encoder

    def named_weights(self) -> dict[str, nn.Parameter]:
        """Returns every parameter once, under its name in a checkpoint."""
        model, criterion = self.modules
        weights = dict(model.named_parameters())
        known = set(weights.values())
        added = ((name, x) for name, x in criterion.named_parameters() if x not in known)
        return weights | {CRITERION_PREFIX + name: weight for name, weight in added}

    def added_weights(self) -> list[nn.Parameter]:
        """Returns the parameters that subclasses have added beside the network."""
        known = set(self.network.parameters())
        return [weight for weight in self.named_weights().values() if weight not in known]

    def buffers(self) -> list[Tensor]:
        return list(dict.fromkeys(x for module in self.modules for x in module.buffers()))

    def set_training(self, training: bool) -> None:
        for module in self.modules:
            if module.training != training:
                module.train(training)


class Backward(contextlib.ExitStack):
    """The `optimizer` that `train_step` gets. As a context, it applies mixed precision."""

    def __init__(self, backend: Backend, dtype: torch.dtype, scale: Tensor | None) -> None:
        super().__init__()
        self._backend, self._dtype, self._scale, self.called = backend, dtype, scale, False
        self.enter_context(backend.autocast(dtype))

    def backward(self, loss: Tensor) -> None:
        self.close()  # which also frees autocast's copies of the weights
        (loss if self._scale is None else loss * self._scale).backward()
        self.called = True
        self.enter_context(self._backend.autocast(self._dtype))


def upload_additions(sample: Sample, batch: Batch, backend: Backend, task: Task) -> Sample:
    """Sends to the device what a subclass's `make_sample` has added to an uploaded batch."""
    uploaded = set(map(id, tensors_of((batch.audio, batch.targets))))

    def upload(leaf: Any) -> Any:
        if leaf is None or id(leaf) in uploaded:
            return leaf
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (len(batch.rows),):
            raise InputError(
                f"{place_of(task.make_sample)} adds a value that is not a tensor with a row for "
                "each of the batch's rows. Only such tensors can enter the step."
            )
        return (backend.upload_rows(leaf) if leaf.is_cpu else leaf).to(backend.device)

    return tree_map(upload, sample)


def with_sizes(sample: Sample) -> Sample:
    """Adds the numbers of labels and of clips that have a loss, as tensors."""
    targets: PackedTargets = sample["target"]
    ntokens, nsentences = targets.counts.float().sum(), (targets.lengths > 0).float().sum()
    return {"ntokens": ntokens, "nsentences": nsentences, **sample}


class DeviceLog(NamedTuple):
    """A logging output whose numbers are still on the device, as one tensor."""

    names: list[str]
    values: Tensor

    @classmethod
    def of(cls, output: StepOutput, sample: Sample, device: torch.device, by: Any) -> DeviceLog:
        """Takes a step's output. Its loss and sample size come first, whatever was logged."""
        loss, size, logged = output
        sizes = {name: sample[name] for name in ("ntokens", "nsentences")}
        entries = dict.fromkeys(["loss", "sample_size"]) | sizes | logged
        entries.update(loss=loss, sample_size=size)
        for name in (CLIP_LOSSES, SCORES):
            entries.pop(name, None)
        values = [_scalar(name, value, device, by) for name, value in entries.items()]
        return cls(list(entries), torch.stack(values))


def _scalar(name: str, value: Any, device: torch.device, by: Any) -> Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        if value.device == device or not value.is_cpu:
            return value.detach().reshape(()).float()
        value = value.item()  # a copy from the host might wait, or read freed memory
    if isinstance(value, numbers.Real):
        return torch.full((), float(value), device=device)
    raise InputError(
        f"{place_of(by)} gives {name} a value that is not a single number. Sum it, or leave it "
        "out of the logging output."
    )


def read_logs(
    logs: Sequence[DeviceLog], to_host: Callable[[Sequence[Tensor]], Iterable[Tensor]]
) -> list[LogOutput]:
    """Waits for the device, and returns the logging outputs with Python's numbers."""
    values = to_host([log.values for log in logs])
    pairs = zip(logs, values, strict=True)
    return [dict(zip(log.names, row.tolist(), strict=True)) for log, row in pairs]


def place_of(code: Any) -> str:
    """Returns the name of a class or function with its file and line, for a message."""
    code = inspect.unwrap(getattr(code, "__func__", code))
    try:
        return f"{code.__qualname__} ({inspect.getfile(code)}:{inspect.getsourcelines(code)[1]})"
    except (OSError, TypeError):  # it was typed at a prompt
        return code.__qualname__
