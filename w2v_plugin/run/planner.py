"""The rule that makes a recipe for a corpus, a model, a machine and a time.

It turns on the run's *effort*: the hours of audio that the whole model could train on in its time.
The settings for a small effort were measured (see docs/results.md): fewer layers, small batches and
high rates. As the effort grows they move, evenly in its logarithm, to those of the model's
published recipe, which they meet at that recipe's own effort.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from w2v_plugin.corpus.folder_check import SAMPLE_RATE
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.errors import counted, duration
from w2v_plugin.run.published import ADAPTERS, LIMITS, TIME, WORLD_SIZE, nearest_recipe, settings_of
from w2v_plugin.run.survey import Skill, Speed

# What a plan may set, and so what a resumed run takes from its checkpoint.
PLANNED_KEYS = (
    *("model.keep_layers", "model.freeze_layers", "model.checkpoint_activations"),
    *("dataset.max_tokens", "optimization.update_freq", "optimization.lr"),
    *("model.new_weights_lr", "model.bias_lr_scale", "model.lowest_lr_scale"),
    *("optimizer.adam_betas", "lr_scheduler.warmup_steps"),
    *("model.dropout", "model.mask_prob", "model.mask_channel_prob"),
    *("dataset.validate_interval_updates", "dataset.max_valid_steps", *LIMITS),
)

# Efforts, in hours.
_SMALLEST = 0.15  # up to here half of the kept layers are frozen
_ALL_LAYERS_LEARN = 0.6  # from here only the lowest one is
_HALF_LEARNS = 2.0  # up to here half of Parakeet's or Granite's layers are
_MEASURED = 20.0  # from here no layer is dropped or frozen

_KEPT_SHARE, _FEWEST_KEPT = 0.6, 7  # of the layers
_SMALLEST_BATCH = 5.0  # seconds
_FEWEST_FRAMES = 150  # in a batch, or moving the weights costs more than using them
_VALID_BATCH = 20.0  # seconds, as in config/auto.yaml
_WIDTH = 768  # of the model for which the rates below were measured
_DROPOUT, _DROPOUT_FROM = 0.1, 2  # epochs
_MASKS_FROM, _WHOLE_MASKS_FROM = 16, 160  # epochs
_MODEL_LABELLED_EPOCHS = 5  # that one counts as, or the model would learn its own errors
_KNOWN_WER, _KNOWN_CER = 70, 20  # a model under either knows the language

_USUAL_WAIT = 1800.0  # seconds that a run without a limit is planned for,
_FEWEST_EPOCHS, _MOST_EPOCHS = 4, 150  # within these passes over the data
_VALIDATING_SHARE = 0.08  # of a run, for the validations between its first and its last
_END_VALIDATION_SHARE = 0.05  # of a timed run, for the first validation and for the last
_MOST_VALIDATIONS = 20
_STARTING_SECONDS = 15.0  # to load, check and save

_HOST_EFFICIENCY, _DEVICE_EFFICIENCY = 0.45, 0.15  # of the rate in a large product
_EXTRACTOR_FLOPS = 5e9  # for a second of audio


class _Rates(NamedTuple):
    top: float  # of the highest layer's matrices
    new: float  # of the output layer
    bias_scale: float
    lowest_scale: float


_NEW_LANGUAGE = _Rates(3e-4, 5e-3, 10, 0.2)
_NEW_PIECES = _Rates(7e-4, 4e-3, 10, 0.2)
# At higher rates a model forgets other speech, and learns the user's no better.
_KNOWN_LANGUAGE = _Rates(5e-5, 5e-4, 10, 1)


@dataclass(frozen=True, kw_only=True)
class Situation:
    """What a plan is made for."""

    hours: float  # of training speech
    long_clip: float  # seconds that nine training clips in ten stay within
    valid_seconds: float  # 0 if the run does not validate
    sizes: BaseArchitecture
    skill: Skill | None  # None for a model that writes no text
    is_ours: bool  # a checkpoint of this plugin, whose layers were chosen already
    speed: Speed
    given: dict[str, Any]  # the user's options, which the plan builds on
    model_labelled: bool = False  # some of the training speech is

    @property
    def knows_language(self) -> bool:
        return self.skill is not None and (
            self.skill.wer < _KNOWN_WER or self.skill.cer < _KNOWN_CER
        )

    @property
    def world_size(self) -> int:
        """The batches that the user has asked to train on at once."""
        return max(1, self.given.get(WORLD_SIZE) or 1)

    @property
    def seconds(self) -> float | None:
        """The time that the run may take, if it is limited."""
        return 3600 * (self.given.get(TIME) or 0) or None

    def audio_a_second(self, kept: int, trained: int) -> float:
        """Estimates the speed with so many layers. A backward pass costs two forward ones."""
        sizes, speed = self.sizes, self.speed
        forward = 2 * sizes.layer_weights * sizes.stride * SAMPLE_RATE / sizes.hop
        work = forward * (kept + 2 * trained) + _EXTRACTOR_FLOPS * sizes.has_extractor
        return speed.flops * (_HOST_EFFICIENCY if speed.is_host else _DEVICE_EFFICIENCY) / work


class Plan(NamedTuple):
    settings: dict[str, Any]  # to apply to the recipe `auto`
    lines: list[str]  # for the user


def make_plan(case: Situation) -> Plan:
    """Chooses every setting of `PLANNED_KEYS` that the user has not."""
    name = nearest_recipe(case.sizes, case.hours, case.given)
    published, effort = settings_of(name), _effort(case)
    devices = published[WORLD_SIZE]
    (batches,) = published.get("optimization.update_freq", [1])
    largest = published["dataset.max_tokens"] / SAMPLE_RATE
    whole = largest * devices * batches  # seconds in an update of the published recipe
    growth = _progress(effort, _SMALLEST, whole * published["optimization.max_update"] / 3600)
    adapts = name == ADAPTERS or bool(case.given.get("model.adapters_only"))

    batch = max(min(_batch_seconds(case, effort), whole) / case.world_size, case.long_clip)
    if case.given.get("dataset.batch_size"):  # which is then the limit that counts
        batch = largest
    parts = math.ceil(batch / max(largest, case.long_clip))
    chosen = {
        **({} if adapts else _layers(case, effort)),
        "dataset.max_tokens": math.ceil(batch / parts) * SAMPLE_RATE,
        "optimization.update_freq": [parts],
        **_rates(case, published, growth, adapts),
    }
    if effort >= _MEASURED and not case.given.keys() & {"optimizer", "optimizer._name"}:
        chosen["optimizer.adam_betas"] = published["optimizer.adam_betas"]
    if case.given.get("device") == "tpu":
        chosen.pop("model.lowest_lr_scale", None)  # it would split the stacks of the layers' loop
        if published["model.checkpoint_activations"]:
            chosen["model.checkpoint_activations"] = True

    run = _Estimate(case, chosen | case.given, effort)
    epochs = run.epochs * (_MODEL_LABELLED_EPOCHS if case.model_labelled else 1)
    chosen |= _regularisation(published, epochs)
    chosen["lr_scheduler.warmup_steps"] = max(1, round(run.updates / (10 if run.limited else 20)))
    chosen |= run.validation()
    if not (run.limited or case.valid_seconds):
        chosen["optimization.max_update"] = run.updates
    settings = {key: value for key, value in chosen.items() if key not in case.given}
    near = name if effort >= _MEASURED else None
    return Plan(settings, _describe(case, chosen | case.given, run, near))


def _progress(value: float, start: float, end: float) -> float:
    """Returns how far `value` has come from `start` to `end` in its logarithm, from 0 to 1."""
    return min(1.0, max(0.0, math.log(max(value, 1e-9) / start) / math.log(end / start)))


def _last(option: Any) -> float:
    """Returns the last value of an option that has one for each epoch."""
    return float(option[-1] if isinstance(option, list) else option)


def _batch_seconds(case: Situation, effort: float) -> float:
    least = _FEWEST_FRAMES * case.sizes.hop / case.sizes.stride / SAMPLE_RATE
    return max(least, _SMALLEST_BATCH * math.sqrt(max(1, effort / 0.2)))


def _effort(case: Situation) -> float:
    """Returns the effort at the first of the user's limits, or else that of a usual wait."""
    hourly = case.audio_a_second(case.sizes.layers, case.sizes.layers) / 3600
    limits = [case.hours * (case.given.get("optimization.max_epoch") or math.inf)]
    if case.seconds:
        limits.append(hourly * max(case.seconds - _STARTING_SECONDS, 1))
    if updates := case.given.get("optimization.max_update"):
        effort = _SMALLEST
        for _ in range(20):  # the batch grows with the effort, and the effort with the batch
            effort = updates * _batch_seconds(case, effort) / 3600
        limits.append(effort)
    if min(limits) < math.inf:
        return min(limits)
    return min(max(hourly * _USUAL_WAIT, _FEWEST_EPOCHS * case.hours), _MOST_EPOCHS * case.hours)


def _layers(case: Situation, effort: float) -> dict[str, Any]:
    """Drops the top layers, which serve the model's earlier task, and freezes the lowest.

    Parakeet's and Granite's output layers fit only their last layer, and in a short run Granite
    learns as much with half of its layers frozen as with a quarter.
    """
    chosen: dict[str, Any] = {}
    if effort >= _MEASURED:
        return chosen
    layers = kept = case.sizes.layers
    whole = case.knows_language or case.is_ours or "model.freeze_layers" in case.given
    if not (whole or case.sizes.needs_pieces):
        kept = min(layers, max(_FEWEST_KEPT, round(_KEPT_SHARE * layers)))
    if kept < layers:
        chosen["model.keep_layers"] = kept
    kept = case.given.get("model.keep_layers", kept) or layers
    half = math.ceil(kept / 2)
    thaw = (_HALF_LEARNS, _MEASURED) if case.sizes.needs_pieces else (_SMALLEST, _ALL_LAYERS_LEARN)
    frozen = round(half - (half - 1) * _progress(effort, *thaw))
    if kept > 2 and not case.given.get("model.feature_grad_mult"):
        chosen["model.freeze_layers"] = frozen
    return chosen


def _rates(
    case: Situation, published: dict[str, Any], growth: float, adapts: bool
) -> dict[str, Any]:
    (theirs,) = published["optimization.lr"]
    if adapts:
        return {"optimization.lr": [theirs]}

    def between(short: float, long: float) -> float:
        return float(f"{short ** (1 - growth) * long**growth:.2g}")

    new = _NEW_PIECES if case.sizes.needs_pieces else _NEW_LANGUAGE
    own = _KNOWN_LANGUAGE if case.knows_language else new
    chosen = {
        "optimization.lr": [between(own.top * min(1, _WIDTH / case.sizes.dim), theirs)],
        "model.bias_lr_scale": between(own.bias_scale, 1),
        "model.lowest_lr_scale": between(own.lowest_scale, 1),
    }
    # An adapter would share the output layer's rate, which is far too high for it.
    if case.sizes.stride == 1 and not case.given.get("model.add_adapter"):
        chosen["model.new_weights_lr"] = between(own.new, theirs)
    return chosen


def _regularisation(published: dict[str, Any], epochs: float) -> dict[str, Any]:
    """Regularises only as far as the run repeats its clips, since it slows learning."""
    chosen = {"model.dropout": _DROPOUT} if epochs >= _DROPOUT_FROM else {}
    if share := _progress(epochs, _MASKS_FROM, _WHOLE_MASKS_FROM):
        for key in ("model.mask_prob", "model.mask_channel_prob"):
            chosen[key] = round(share * published[key], 2)
    return chosen


class _Estimate:
    """The length of a run with these settings."""

    def __init__(self, case: Situation, settings: dict[str, Any], effort: float) -> None:
        self._case, layers = case, case.sizes.layers
        self.kept = settings.get("model.keep_layers") or layers
        self.trained = max(0, self.kept - settings.get("model.freeze_layers", 0))
        self.speed = case.audio_a_second(self.kept, self.trained)
        tokens = settings["dataset.max_tokens"] or _SMALLEST_BATCH * SAMPLE_RATE
        batches = case.world_size * _last(settings["optimization.update_freq"])
        self.batch = min(tokens / SAMPLE_RATE * batches, 3600 * case.hours)
        limits = [
            (settings.get("optimization.max_update") or math.inf) * self.batch,
            (settings.get("optimization.max_epoch") or math.inf) * 3600 * case.hours,
            max((case.seconds or math.inf) - _STARTING_SECONDS, 1) * self.speed,
        ]
        self.limited = min(limits) < math.inf
        audio = (
            min(limits)
            if self.limited
            else 3600 * effort * self.speed / case.audio_a_second(layers, layers)
        )
        self.updates, self.epochs = max(1, round(audio / self.batch)), audio / 3600 / case.hours
        self.seconds = _STARTING_SECONDS + audio / self.speed

    def validation(self) -> dict[str, Any]:
        """Validates as seldom as keeps it cheap, and scores a part if the whole would not fit."""
        case = self._case
        chosen: dict[str, Any] = {}
        if not case.valid_seconds:
            return chosen
        seconds = case.valid_seconds / case.audio_a_second(self.kept, 0)
        if case.seconds and seconds > (allowed := _END_VALIDATION_SHARE * case.seconds):
            steps = case.valid_seconds * allowed / seconds / _VALID_BATCH
            chosen["dataset.max_valid_steps"], seconds = max(0, int(steps) - 1), allowed
        cheap = seconds / _VALIDATING_SHARE * self.speed / self.batch
        if not self.limited:  # its end waits for several validations
            cheap = min(cheap, self.updates / 8)
        interval = max(cheap, self.updates / _MOST_VALIDATIONS, 10)
        return chosen | {"dataset.validate_interval_updates": round(interval)}


def _describe(
    case: Situation, settings: dict[str, Any], run: _Estimate, near: str | None
) -> list[str]:
    if case.skill is None:
        skill = "The model writes no text yet."
    else:
        verdict = "it knows the language" if case.knows_language else "the language is new to it"
        skill = f"On a few clips the model has a CER of {case.skill.cer:.0f}%, so {verdict}."
    layers = case.sizes.layers
    kept = f"the lowest {run.kept} of its {layers}" if run.kept < layers else f"its {layers}"
    trained = f"the top {run.trained} of those" if run.trained < run.kept else "all of them"
    if "model.bias_lr_scale" not in settings:
        trained = "only the adapters"
    masks = f"masks of {x:g}" if (x := settings.get("model.mask_prob")) else "no masks"
    rates = f"{_last(settings['optimization.lr']):g}"
    if new := settings.get("model.new_weights_lr"):
        rates += f" ({new:g} for the output layer)"
    length = f"about {counted(run.updates, 'update')} and {run.epochs:.2g} epochs"
    if case.seconds:
        end = f"for {length}, and end within {duration(case.seconds)}"
    elif run.limited or not case.valid_seconds:
        end = f"for {length}, in about {duration(run.seconds)}"
    else:
        end = f"until validation stops improving: {length}, in perhaps {duration(run.seconds)}"
        end += ". --time sets a limit"
    lines = [
        f"{skill} The {case.speed.device} should train on {run.speed:,.0f} s of audio a second.",
        f"plan: keep {kept} layers, and train {trained}",
        f"plan: {run.batch:.0f} s of audio an update, at a rate of {rates}, with {masks}",
        f"plan: train {end}",
    ]
    if near:
        lines.append(f"plan: no run of this size was measured, so it leans on the recipe {near}")
    return lines
