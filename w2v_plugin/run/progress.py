"""Shows how a run is going: a bar, example transcripts, its curves, a profile and a summary."""

from __future__ import annotations

import contextlib
import logging
import math
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from w2v_plugin.checkpoints.native import HEADER
from w2v_plugin.checkpoints.run_state import History, error_rates
from w2v_plugin.checkpoints.seen import describe_seen
from w2v_plugin.corpus.split import Split
from w2v_plugin.decode.scoring import describe_error_rate
from w2v_plugin.errors import InputError, counted, printable, printable_lines
from w2v_plugin.outputs import replacing
from w2v_plugin.progress import ProgressBar, print_above_bars, terminal_columns
from w2v_plugin.run.same_data import forget_other_scores
from w2v_plugin.run.save_dir import SaveDir, SavedRun, read_whole
from w2v_plugin.train.metrics import Update
from w2v_plugin.train.objective import Task
from w2v_plugin.train.settings import StepSettings

logger = logging.getLogger("w2v_plugin")

_COUNTED = "{desc} {n}/{total} |{bar}| {remaining} left{postfix}"
_ENDLESS = "{desc} {n}, {elapsed}{postfix}"
_SMOOTHED = 10  # points of the history in the bar's loss
_BLANK_ROUNDS = 2  # validations in a row with nothing but blanks before that is explained
_MARKED = 60  # validations, beyond which dots would hide their line
_SKIPPED, _TRACED = 3, 3  # updates of a profile. The first ones compile and tune


class TerminalHandler(logging.Handler):
    """Shows our own messages and everyone's warnings. The log file has the rest."""

    def emit(self, record: logging.LogRecord) -> None:
        text = printable_lines(self.format(record))
        if record.levelno >= logging.WARNING:
            text = f"{record.levelname.lower()}: {text}"
        elif not record.name.startswith("w2v_plugin") or getattr(record, "file_only", False):
            return
        try:
            print_above_bars(text, sys.stdout)
        except (OSError, ValueError):  # the terminal has gone, and the run must still save
            self.handleError(record)


class Progress:
    """Adds to a run's history, and shows it as a bar and as a picture.

    The bar appears only if the log goes to a `TerminalHandler`. `splits` are those to validate on.
    The bar has room for the first, which picks the best checkpoint.
    """

    def __init__(
        self, history: History, picture: Path | None, shown: bool, splits: Sequence[str]
    ) -> None:
        self.history, self.picture, self._splits = history, picture, list(splits)
        handlers = logging.getLogger().handlers
        self._on_terminal = shown and any(isinstance(x, TerminalHandler) for x in handlers)
        self._bar = ProgressBar("update", disable=True)
        self._blank_rounds = dict.fromkeys(splits, 0)

    def begin(self, done: int, left: float) -> None:
        self._bar = ProgressBar(
            "update",
            None if math.isinf(left) else done + int(left),
            initial=done,
            bar_format=_ENDLESS if math.isinf(left) else _COUNTED,
            file=sys.stdout,
            disable=not self._on_terminal,
            smoothing=0,  # the mean since the start, which allows for validating and saving
            miniters=1,
            ncols=terminal_columns(),
            nrows=2,
        )
        self._show_figures()

    def move_to(self, done: int, left: float) -> None:
        if not self._bar.disable:
            self._bar.total = None if math.isinf(left) else done + int(left)
            self._bar.desc, self._bar.ncols = "update", terminal_columns()
            self._bar.update(done - self._bar.n)

    def say(self, activity: str) -> None:
        self._bar.set_description_str(f"{activity}, update")

    def close(self) -> None:
        self._bar.close()

    def trained(self, last: int, updates: Sequence[Update], rate: float) -> None:
        if finite := [update for update in updates if update.is_finite]:
            bits = sum(update.loss for update in finite) / math.log(2)
            size = sum(update.sample_size for update in finite)
            self.history.add_updates(last, bits, size, float(rate))
            self._show_figures()

    def validated(
        self, split: str, stats: dict[str, Any], unreached: int, examples: list[tuple[str, str]]
    ) -> None:
        """Records a validation, and shows and clears its references and hypotheses."""
        update, partial = (
            stats["num_updates"],
            {"clips_not_reached": unreached} if unreached else {},
        )
        entry = self.history.add_validation(update, split, {**stats, **partial})
        self._show_figures()
        if self._on_terminal:  # elsewhere the JSON line says it
            logger.info(f"update {update}: {_describe(entry)}, blanks {entry['blanks']:.0f}%")
        # Drawing can take longer than a small split.
        if self.picture and update and split == self._splits[-1]:
            try:
                draw(self.history, self.picture)
            except InputError as error:  # a checkpoint may still fit, or be wanted elsewhere
                logger.warning(error)
        label = f"{split} " if self._splits[1:] else ""
        for place, (reference, hypothesis) in enumerate(examples):
            extra = {"file_only": place > 0}
            logger.info(f"{label}reference:  {printable(reference)}", extra=extra)
            logger.info(f"{label}hypothesis: {printable(hypothesis)}", extra=extra)
        examples.clear()

    def watch_blanks(self, split: str, blanks: float, frozen_until: int | None) -> None:
        """Explains a model that says nothing. `blanks` is their share of frames, in per cent."""
        self._blank_rounds[split] = self._blank_rounds[split] + 1 if blanks >= 99.9 else 0
        if self._blank_rounds[split] != _BLANK_ROUNDS:
            return
        advice = "If it lasts, lower optimization.lr, and check that the text matches the audio."
        if frozen_until:
            advice = f"The encoder is frozen until update {frozen_until}."
        logger.warning(
            f"the model gives only blanks{f' on {split}' if self._splits[1:] else ''}, so WER "
            "stays at 100. A new output layer often does for its first hundreds or thousands of "
            f"updates, while the loss falls. {advice}"
        )

    def _show_figures(self) -> None:
        history, figures = self.history, []
        if self._bar.disable:
            return
        if recent := history.points[-_SMOOTHED:]:
            loss = sum(point[1] for point in recent) / max(sum(point[2] for point in recent), 1)
            figures.append(f"loss {loss:.4g}")
        if own := [entry for entry in history.validations if entry["split"] in self._splits[:1]]:
            name, value = error_rates(own[-1]).popitem()
            label = f"{self._splits[0]} {name}" if self._splits[1:] else name
            figures.append(f"{label} {value:.1f}%")
        self._bar.set_postfix_str(", ".join(figures), refresh=False)


def _describe(validation: dict[str, Any]) -> str:
    rates = ", ".join(f"{name} {value:.1f}%" for name, value in error_rates(validation).items())
    text = f"{validation['split']} {rates}, loss {validation['loss']:.4g}"
    if clips := int(validation.get("clips_not_reached", 0)):
        return f"{text} (partial: dataset.max_valid_steps left out {counted(clips, 'clip')})"
    return text


def summarise(
    folder: SaveDir | None, task: Task, valid: Sequence[Split], picture: Path | None
) -> Path | None:
    """Says where the best model is, how good it is and what to type next, and returns it."""
    lines, result = [f"curves: {picture}"] if picture and picture.exists() else [], None
    if skipped := task.bad_clips.faults:
        lines.append(f"{counted(len(skipped), 'clip')} could not be decoded: see the warnings")
    if folder is None:
        lines.append("nothing was saved, as checkpoint.no_save is set")
    elif result := read_whole(folder.best):
        forget_other_scores(result.state, valid)
        lines += _describe_best(result)
    elif result := read_whole(folder.last):
        update = result.state.num_updates
        lines.append(f"last checkpoint: {result.path}, at update {update}, not validated")
    if result and result.content[HEADER]["subclass"]:
        lines.append("next: score it with fairseq-validate and your --user-dir")
    elif result:
        if valid and task.label_dir.samefile(task.data_dir):
            words = ["w2v", "evaluate", str(result.path), str(task.data_dir), "--split"]
            words += [valid[0].name, *["--labels", task.labels] * (task.labels != "ltr")]
            lines.append(f"next: {shlex.join(words)}")
        lines.append(f"next: {shlex.join(['w2v', 'transcribe', str(result.path), 'RECORDING'])}")
    for line in lines:
        logger.info(line)
    return result.path if result else None


def _describe_best(best: SavedRun) -> list[str]:
    state, metric, own = best.state, best.state.best_metric, best.state.validations
    assert metric is not None
    by = f"{metric.metric} on {metric.split}" if len(own) > 1 else metric.metric
    scores = "; ".join(map(_describe, own.values())) or f"{metric.metric} {state.val_loss:g}"
    lines = [f"best checkpoint by {by}: {best.path}, at update {state.num_updates}"]
    lines.append(f"scores: {scores}")
    if not state.num_updates:
        lines.append("no update has improved on the starting model, so these are its weights")
    elif first := state.history.validations_at(0):
        lines.append(f"at the start: {'; '.join(map(_describe, first.values()))}")
    if "CER" in (rates := error_rates(own[metric.split]) if metric.split in own else {}):
        lines.append(describe_error_rate(rates["CER"]))
    return lines + [f"{x}: {describe_seen(y, best.content)}" for x, y in own.items()]


def draw(history: History, path: Path) -> None:
    """Draws the losses, error rates and learning rate. A viewer never finds half a picture."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 8), dpi=100)
    figure.subplots_adjust(left=0.12, right=0.97, top=0.97, bottom=0.07, hspace=0.08)
    losses, errors, rates = figure.subplots(3, sharex=True, height_ratios=(3, 3, 2))
    updates = [point[0] for point in history.points]
    trained = [bits / max(size, 1) for _, bits, size, _ in history.points]
    losses.plot(updates, trained, color="0.6", linewidth=1, label="training")
    rates.plot(updates, [point[3] for point in history.points], color="0.3")
    splits = dict.fromkeys(entry["split"] for entry in history.validations)
    for number, split in enumerate(splits):
        own = [entry for entry in history.validations if entry["split"] == split]
        updates = [entry["update"] for entry in own]
        style = {"color": f"C{number}", "marker": "." if len(own) <= _MARKED else ""}
        name = " " + split.replace("$", r"\$")  # matplotlib reads $ as maths, and hides _names
        losses.plot(updates, [entry["loss"] for entry in own], label=name, **style)
        for rate, line in zip(error_rates(own[-1]), ("-", "--"), strict=False):
            values = [error_rates(entry).get(rate) for entry in own]
            label = f"{name} {rate}, now {values[-1]:.1f}%"
            errors.plot(updates, values, linestyle=line, label=label, **style)
    for axes, title in (
        (losses, "loss, bits"),
        (errors, "error rate, %"),
        (rates, "learning rate"),
    ):
        axes.set_ylabel(title)
        top = axes.dataLim.y1  # minus infinity if nothing finite was drawn
        axes.set_ylim(0, 1.05 * top if top > 0 else 1)
        axes.grid(alpha=0.3)
        if axes is not rates and axes.lines:
            axes.legend(loc="best")  # named, since the default warns when it is slow
    rates.yaxis.set_major_formatter(lambda value, _: f"{value:.2g}")
    rates.xaxis.set_major_locator(MaxNLocator(integer=True))
    rates.set_xlabel("update")
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png")


class Profile:
    """Traces a few updates for `common.profile`, earlier in a run that has few `updates` left."""

    def __init__(self, settings: StepSettings, folder: Path, updates: float) -> None:
        self._backend, self._folder = settings.backend, folder / f"rank{settings.rank}"
        self._first = int(max(0, min(_SKIPPED, updates - _TRACED)))
        self._done, self._tracing = 0, False
        self._trace = contextlib.ExitStack()

    def before_update(self) -> None:
        if self._done == self._first:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._trace.enter_context(self._backend.trace(self._folder))
            self._tracing = True

    def after_update(self) -> None:
        self._done += 1
        if self._done == self._first + _TRACED:
            self.finish()

    def finish(self) -> None:
        """Writes the trace, also for a run that ends before it is complete."""
        if self._tracing:
            self._tracing = False
            self._backend.wait()
            self._trace.close()
            logger.info(f"wrote a trace of {self._done - self._first} updates to {self._folder}")
