"""The state of a training run: how far it has come, its best score, its history and its data.

The loop works on one `RunState`, and a checkpoint stores it as plain data under `extra_state`.
Nothing else reads that key, apart from `upgrade`.
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple, TypedDict

from w2v_plugin.corpus.identity import Identity

_MOST_POINTS = 1000
# The scores that the history keeps of a validation.
_SCORES = (
    *("loss", "wer", "cer", "per", "blanks", "clips_not_reached"),
    *("seen_sentences", "unseen_sentences", "unseen_wer", "unseen_cer"),
)


class BestMetric(NamedTuple):
    """What picks the best checkpoint: all that must agree for two scores to be compared."""

    metric: str
    maximize: bool
    split: str
    # A run that does not validate has no clips, and release 0.1 recorded few of the rest.
    clips: str | None = None  # the split's fingerprint
    decoding: str | None = None
    content: str | None = None  # the split's, which leaves names out
    # A score without `content` left out the clips without frames, and those over its `tokens`.
    tokens: int | None = None  # of the smallest batch that holds any clip that is scored
    unheard: int = 0  # clips that are unreadable, or too short for a frame
    steps: int | None = None  # dataset.max_valid_steps

    def beats(self, score: float, other: float | None) -> bool:
        """Returns whether `score` is strictly better. Any score beats none."""
        return other is None or (score > other if self.maximize else score < other)

    def has_other_clips(self, old: BestMetric) -> bool:
        """Returns whether the two splits differ, by the best record that both have."""
        for now, then in ((self.content, old.content), (self.clips, old.clips)):
            if now and then:
                return now != then
        return bool(self.clips) and self.split != old.split

    def differs_from(self, old: BestMetric) -> str | None:
        """Returns why scores by `old` cannot be compared with ours, if they cannot."""
        if (self.metric, self.maximize) != (old.metric, old.maximize):
            now, then = (f"{'highest' if x.maximize else 'lowest'} {x.metric}" for x in (self, old))
            return f"best_checkpoint_metric asks for the {now}, and it had the {then}"
        if self.has_other_clips(old):
            if self.split != old.split:
                return f"it was scored on {old.split}, not on {self.split}"
            return f"the clips or labels of {self.split} have changed"
        had_long = old.tokens and (self.tokens or 0) > old.tokens
        if not old.content and (had_long or self.unheard):
            return f"its score left out the long or unreadable clips of {self.split}"
        if self.clips and self.steps != old.steps:
            return "dataset.max_valid_steps has changed"
        if old.decoding not in (None, self.decoding):
            return "the criterion's settings have changed"
        return None


@dataclass
class Patience:
    """Counts the validations since the score last improved, for `checkpoint.patience`."""

    best: float | None = None
    num_runs: int = 0

    def count(self, score: float, metric: BestMetric) -> int:
        """Takes a validation's score, and returns the new count."""
        if metric.beats(score, self.best):
            self.best, self.num_runs = score, 0
        else:
            self.num_runs += 1
        return self.num_runs


@dataclass
class PaceState:
    """What `run.pace` has decided so far."""

    lowered: float = 1.0  # the share of the learning rate that collapses have left
    warm_from: int = 0  # the update at which the last warm-up began
    ends_at: int | None = None  # the last update, once a run without a limit anneals
    annealed: bool = False  # the run has reached its limit
    ended_hours: float = 0.0  # that limit, if it was the time
    update_freq: list[int] | None = None  # as configured; `cfg` has that of the run's devices


@dataclass
class History:
    """A run's losses, learning rates and validation scores.

    A long run's updates are merged, `stride` into each point.
    """

    # Each point's last update, its summed loss in bits, its sample size and its learning rate.
    points: list[list[float]] = field(default_factory=list)
    stride: int = 1
    validations: list[dict[str, Any]] = field(default_factory=list)  # `update`, `split`, scores

    def add_updates(self, update: float, bits: float, size: float, rate: float) -> None:
        self._merge([update, bits, size, rate])
        if len(self.points) > _MOST_POINTS:
            points, self.points, self.stride = self.points, [], 2 * self.stride
            for point in points:
                self._merge(point)

    def _merge(self, point: list[float]) -> None:
        update, bits, size, rate = point
        if self.points and (self.points[-1][0] - 1) // self.stride == (update - 1) // self.stride:
            _, earlier_bits, earlier_size, _ = self.points.pop()
            bits, size = bits + earlier_bits, size + earlier_size
        self.points.append([update, bits, size, rate])

    def add_validation(self, update: int, split: str, stats: dict[str, Any]) -> dict[str, Any]:
        """Records a validation and returns its entry. It replaces one that a rerun has repeated."""
        scores = {name: float(value) for name, value in stats.items() if name in _SCORES}
        kept = (x for x in self.validations if (x["update"], x["split"]) != (update, split))
        self.validations = [*kept, {"update": update, "split": split, "loss": math.nan, **scores}]
        return self.validations[-1]

    def validations_at(self, update: int) -> dict[str, dict[str, Any]]:
        """Returns the validations of this update's weights, by split."""
        return {entry["split"]: entry for entry in self.validations if entry["update"] == update}


def error_rates(validation: dict[str, Any]) -> dict[str, float]:
    """Returns the rates that mean something for the model's alphabet, by their usual names."""
    names = ("per",) if "per" in validation else ("wer", "cer")
    return {name.upper(): validation[name] for name in names}


class _Ancestry(TypedDict, total=False):
    first: list[Any]  # the source and revision of the earliest run, if there were several


class Origin(_Ancestry):
    """The model that a run started from."""

    source: str
    revision: str | None
    blank: str | None
    content: str  # a digest of its weights
    changes: dict[str, object]  # the `model.` options that changed its shape


class Restored(TypedDict):
    """The `checkpoint.restore_file` that a line of runs began with."""

    path: str
    content: str  # a digest of its weights, or empty if that is not known


class StepChoices(TypedDict):
    """What a run's start chose. A resumed run keeps it, or it would round and pack otherwise."""

    basis: list[Any]  # what the choices rest on
    specialised: bool | None  # see `Step.specialised`; None if there was no choice
    may_merge: bool  # false once merged batches have run out of memory


class ScoredIdentity(Identity):
    content: str  # see `BestMetric`


class DataRecord(TypedDict):
    """The identities of a run's splits."""

    train: list[Identity]
    valid: dict[str, ScoredIdentity]


class CorpusSize(TypedDict):
    """A corpus that weights were trained on, for the model card."""

    splits: str
    clips: int
    seconds: float


@dataclass(kw_only=True)
class RunState:
    """All that a run remembers, besides its weights, optimizer and scheduler."""

    num_updates: int = 0
    train_iterator: dict[str, Any] = field(default_factory=dict)  # see `Epochs.state_dict`
    training_time: float = 0.0  # seconds
    pace: PaceState = field(default_factory=PaceState)
    writes: bool = False  # the model is known to write more than blanks: see `run.collapse`

    best_metric: BestMetric | None = None
    val_loss: float | None = None  # this update's score, under fairseq's name for it
    best: float | None = None  # the score to beat
    patience: Patience = field(default_factory=Patience)
    mid_validation: bool = False  # a validation has begun, and its last split is not scored yet
    history: History = field(default_factory=History)

    run: str | None = None  # an id that every resume keeps
    round: int = 1  # a later one is a new run from the weights of the one before: see `run.rounds`
    origin: Origin | None = None  # of the first round
    restored: Restored | None = None
    resets: list[str] = field(default_factory=list)  # the `reset_` options of its command
    step: StepChoices | None = None
    data: DataRecord | None = None  # releases 0.1 and 0.2 recorded none
    corpora: list[CorpusSize] = field(default_factory=list)  # the latest last
    trained: str = ""  # `TrainedClips`, of this run and of those whose weights it began with
    averaged: list[str] = field(default_factory=list)  # the files whose mean the weights are

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> RunState:
        """Reads an upgraded checkpoint's state. A file that no run wrote has the defaults."""
        stored = checkpoint.get("extra_state", {})
        state = cls(**{x.name: stored[x.name] for x in fields(cls) if x.name in stored})
        state.patience = Patience(**stored.get("patience", {}))
        state.pace = PaceState(**stored.get("pace", {}))
        state.history = History(**stored.get("history", {}))
        if stored.get("best_metric"):
            state.best_metric = BestMetric(**stored["best_metric"])
        return state

    def stored(self) -> dict[str, Any]:
        """Returns the checkpoint's entry, as data that `torch.load` reads with `weights_only`."""
        best_metric = self.best_metric and self.best_metric._asdict()
        return {"extra_state": {**asdict(self), "best_metric": best_metric}}

    @property
    def is_resumable(self) -> bool:
        """Whether a run can go on from it, unlike from a model's own save or an average."""
        return bool(self.train_iterator) and not self.averaged

    @property
    def validations(self) -> dict[str, dict[str, Any]]:
        """The validations of the present weights, by split."""
        return self.history.validations_at(self.num_updates)
