"""Learns from recordings without text: a teacher labels them, and a student trains on both.

The teacher is an ordinary run on the labelled data, in the folder `teacher`. Its labels go into
`model_labelled`, an ordinary data folder that lists the user's splits too. The student goes on from
the teacher's weights on that folder. A rerun takes up whichever step is unfinished.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
import shutil
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from w2v_plugin.audio.files import find_recordings
from w2v_plugin.checkpoints.load import Changes, read_own_file
from w2v_plugin.checkpoints.run_state import RunState
from w2v_plugin.corpus.folder_check import SAMPLE_RATE
from w2v_plugin.corpus.manifest import Manifest
from w2v_plugin.corpus.split import MODEL_LABELLED, find_splits, load_clips, role_of
from w2v_plugin.errors import InputError, counted, duration, printable_lines
from w2v_plugin.outputs import read_record, replacing, scratch, write_record
from w2v_plugin.run.alphabet import holds_pieces
from w2v_plugin.run.command import TrainCommand, run_program, setting
from w2v_plugin.run.labelling import CLIPS, REPORT, Labelling
from w2v_plugin.run.published import TIME
from w2v_plugin.run.recipe import ROUND, Request, settle, write_command
from w2v_plugin.run.save_dir import SaveDir, read_whole
from w2v_plugin.text.pieces import OWN

FORMAT = 1

_TEACHER, _RECORD = "teacher", "labelling.json"
_TEACHER_SHARE, _LABELLING_SHARE = 0.3, 0.15  # of the time
_CLOSING_SECONDS = 2.0  # to compare the two runs, and exit
_MOST_PER_LABELLED = 4  # model-labelled seconds that the student gets for each labelled one
_NEW_OUT = "choose another --out"

_SAVE_DIR, _RESTORE = "checkpoint.save_dir", "checkpoint.restore_file"
_TRAIN, _VALID = "dataset.train_subset", "dataset.valid_subset"
_WEIGHTS, _TEMPERATURE = "task.mix_weights", "task.mix_temperature"
_VALID_STEPS, _PIECES = "dataset.max_valid_steps", "task.pieces"
# The options that make a model of `--model`, which the teacher's checkpoint has been through.
_SHAPING = [f"model.{x}" for x in (*asdict(Changes()), "blank", "no_pretrained_weights")]
_REFUSED = {  # each with its reason
    "dataset.disable_validation": "the validation split tells which clips are confident",
    "checkpoint.no_save": "the first run's checkpoint labels the recordings",
    "checkpoint.finetune_from_model": "the second run starts from the first. Give it as --model",
    "checkpoint.continue_once": "the second run starts from the first. Give it as --model",
    TIME: "there are two runs. Use --time, or optimization.max_update for each",
}


class _Sources(NamedTuple):
    """What a folder's labels were made from, which a rerun must not change."""

    model: str  # with the options that shape it
    recordings: str  # a digest of their sizes, so that they may be renamed
    held_out: str  # a digest of the lengths of the clips that were kept out


class _Record(NamedTuple):
    sources: list[str]
    teacher: str  # from the run's folder if it is within that, so that the two can move together
    seconds: float  # that training it and labelling took


class SelfTraining:
    """The steps of `w2v train --unlabelled`. What can be refused at once is refused here."""

    def __init__(self, request: Request, unlabelled: Path) -> None:
        self._request, self._settled = request, (settled := settle(request))
        if "--multirun" in request.overrides:
            raise InputError("--unlabelled makes one model. For a sweep, run it with each value.")
        if joiner := settled.joined_by:
            raise InputError(f"--unlabelled runs on one node. Start it once, without {joiner}.")
        for key, reason in _REFUSED.items():
            if settled.given.get(key):
                raise InputError(f"--unlabelled cannot go with {key}, as {reason}.")
        if not unlabelled.is_dir():
            cause = "is a file" if unlabelled.exists() else "does not exist"
            raise InputError(f"--unlabelled: {unlabelled} {cause}. Name a folder of recordings.")
        self._out, self._data = settled.save_dir, settled.save_dir / MODEL_LABELLED
        self._folder = SaveDir(str(self._out), settled.suffix)
        self._train, self._labelled = settled.names(_TRAIN), settled.splits(_TRAIN)
        self._weights, self._held_out = self._given_weights(), self._find_held_out()
        ours = MODEL_LABELLED, CLIPS  # a run's own clips, if it lies within the folder
        self._recordings = [x for x in find_recordings(unlabelled) if x.parts[-3:-1] != ours]

        shaping = [setting(key, settled.given[key]) for key in _SHAPING if key in settled.given]
        self._sources = _Sources(
            " ".join([os.path.normpath(request.model), *shaping]),
            _digest(sorted(x.stat().st_size if x.exists() else 0 for x in self._recordings)),
            _digest(sorted(self._manifest(name).counts.tolist() for name in self._held_out)),
        )
        self._record = self._read_record(unlabelled)

    def _manifest(self, split: str) -> Manifest:
        return Manifest(self._request.data / f"{split}.tsv", [])

    def _given_weights(self) -> list[float]:
        """Returns the training splits' weights, and perhaps the model-labelled clips' too."""
        if (given := self._settled.given.get(_WEIGHTS)) is None:
            return []
        try:
            weights = [*map(float, given if isinstance(given, list) else str(given).split(","))]
        except (ValueError, TypeError):
            weights = []
        extra = len(weights) - len(self._train)
        if extra not in (0, 1) or not all(0 < x < math.inf for x in weights):
            raise InputError(
                f"{_WEIGHTS}={given} needs a number above 0 for each of {', '.join(self._train)}, "
                "and may have one more for the model-labelled clips."
            )
        return weights

    def _find_held_out(self) -> list[str]:
        """Returns the validation splits, and then all others that a model might be scored on."""
        settled, splits = self._settled, find_splits(self._request.data)
        if MODEL_LABELLED in splits:
            raise InputError(f"{self._request.data} is model-labelled. Give the data it came from.")
        names = [split.name for split in settled.splits(_VALID)]
        for name in splits:
            has_labels = (settled.label_dir / f"{name}.{settled.labels}").exists()
            is_scored = role_of(name) != "train" if role_of(name) else has_labels
            names += [name] * (is_scored and name not in [*names, *self._train])
        for manifest in map(self._manifest, names):
            for row, path in manifest.named_rows():
                if manifest.locate(path)[1] is None:
                    raise InputError(
                        f"{manifest.where(row)} is missing, so its audio cannot be kept out of "
                        "the model-labelled clips. Put it back, or delete that clip's lines."
                    )
        return names

    def _read_record(self, unlabelled: Path) -> _Record | None:
        """Returns the record of the labels if they were made, and checks that they still hold."""
        if not self._data.exists():
            if self._folder.files():
                raise InputError(
                    f"{self._out} holds a run without model-labelled clips. To build on it, give "
                    f"{self._folder.best} as --model, and {_NEW_OUT}."
                )
            return None
        record = read_record(self._data / _RECORD, FORMAT, _Record, f"To start anew, {_NEW_OUT}.")
        then, now = _Sources(*record.sources), self._sources
        if then.model != now.model:
            raise InputError(
                f"{self._out} is from a run that started from {then.model}, not {now.model}. To "
                f"resume that run, set it back. For a new one, {_NEW_OUT}."
            )
        if then != now:
            same = then.held_out == now.held_out
            changed = f"recordings in {unlabelled}" if same else "validation or test clips"
            raise InputError(
                f"The {changed} have changed since {self._data} was labelled. To label anew, "
                f"{_NEW_OUT}. You may give {self._out / record.teacher} as --model."
            )
        if not (self._folder.last.exists() or (self._out / record.teacher).exists()):
            raise InputError(
                f"{self._out / record.teacher}, which made the labels, is missing. Put it back, or "
                f"{_NEW_OUT}."
            )
        return record

    def describe(self) -> str:
        """Returns the steps that are left, and the next command."""
        if self._record:
            return str(self._student(self._record))
        steps = f"label {counted(len(self._recordings), 'recording')}, and train on both"
        if self._is_taught():
            return f"plan: {self._request.model} has learnt this data, so {steps}"
        return f"plan: train on the labelled speech, then {steps}\n{self._teacher()}"

    def run(self, began: float) -> Path:
        """Does the steps that are left, and returns the better of the two runs' checkpoints."""
        if not (record := self._record):
            teacher = os.path.expanduser(self._request.model)
            if not self._is_taught():
                saved = read_whole(SaveDir(str(self._out / _TEACHER), self._folder.suffix).last)
                print(command := self._teacher(), flush=True)
                teacher = str(command.run(began).checkpoint)
                began -= saved.state.training_time if saved else 0
            record = self._label(Path(teacher).absolute(), began)
            began += record.seconds
        print(printable_lines(f"{self._data / REPORT} says which recordings are model-labelled."))
        self._list_labelled_splits()
        print(command := self._student(record), flush=True)
        return _better(self._out / record.teacher, Path(str(command.run(began).checkpoint)))

    def _is_taught(self) -> bool:
        """Returns whether the model is a checkpoint that was trained on these training splits."""
        state = RunState.of(read_own_file(self._request.model))
        data = state.data if state.num_updates else None
        learnt = {x["digest"] for x in data["train"]} if data else set()
        return bool(learnt) and all(x.identity["digest"] in learnt for x in self._labelled)

    def _restores_student(self) -> bool:
        file = self._settled.given.get(_RESTORE)
        return bool(file) and Path(str(file)).parent.resolve() == self._out.resolve()

    def _teacher(self) -> TrainCommand:
        request, count = self._request, len(self._train)
        added: dict[str, object] = {}
        if "criterion.build_lm" not in self._settled.given:  # also in a short run
            added["criterion.build_lm"] = self._settled.labels == "ltr"
        if self._weights and count > 1:
            added[_WEIGHTS] = self._weights[:count]
        without = [_SAVE_DIR, _WEIGHTS, *[_TEMPERATURE] * (count == 1)]
        own = request.changed([*without, *[_RESTORE] * self._restores_student()], added)
        seconds = request.seconds and _TEACHER_SHARE * request.seconds
        return write_command(replace(own, out=self._out / _TEACHER, seconds=seconds))

    def _label(self, teacher: Path, began: float) -> _Record:
        request, options = self._request, self._settled.options
        # As in training, a machine without a GPU takes its CPU.
        device = "cpu" if options.get("common.cpu") else options["device"].replace("gpu", "auto")
        known = [str(request.data / f"{x}.tsv") for x in self._held_out + self._train]
        recordings = [str(path.absolute()) for path in self._recordings]
        seconds = _LABELLING_SHARE * (request.seconds or math.inf)
        with scratch(self._out) as folder:
            (staged := folder / MODEL_LABELLED).mkdir()
            labels = self._settled.labels
            units = labels, str(self._settled.label_dir / f"dict.{labels}.txt")
            job = Labelling(str(teacher), device, recordings, known, *units, str(staged), seconds)
            (folder / "job").write_text(json.dumps(job))
            run_program([sys.executable, "-m", Labelling.__module__, str(folder / "job")], {})
            name = str(teacher).removeprefix(f"{self._out.absolute()}{os.sep}")
            record = _Record(list(self._sources), name, time.time() - began)
            write_record(staged / _RECORD, FORMAT, record._asdict())
            staged.rename(self._data)
        return record

    def _list_labelled_splits(self) -> None:
        """Copies the user's manifests, labels and dictionary as they are now, but no audio."""
        kind, source = self._settled.labels, self._settled.label_dir
        splits = [x for x in self._held_out + self._train if (source / f"{x}.{kind}").exists()]
        for file in (f"dict.{kind}.txt", *(f"{name}.{kind}" for name in splits)):
            with replacing(self._data / file) as temporary:
                shutil.copyfile(source / file, temporary)
        for name in splits:
            manifest = self._manifest(name)
            rows = (
                f"{Path(manifest.locate(path)[0]).absolute()}\t{manifest.counts[row]}\n"
                for row, path in manifest.named_rows()
            )
            with replacing(self._data / f"{name}.tsv") as temporary:
                temporary.write_text("".join([f"{os.sep}\n", *rows]), "utf-8")

    def _student(self, record: _Record) -> TrainCommand:
        request, settled, teacher = self._request, self._settled, self._out / record.teacher
        taken = record.seconds + _CLOSING_SECONDS
        if request.seconds and request.seconds <= taken:
            raise InputError(
                f"Training and labelling have taken {duration(record.seconds)} already, which "
                "leaves no time to train on both. Give a longer --time."
            )
        added: dict[str, object] = {
            _TRAIN: [*self._train, MODEL_LABELLED],
            _VALID: settled.names(_VALID),
            "task.labels": settled.labels,
        }
        if self._weights or _TEMPERATURE not in settled.given:
            added[_WEIGHTS] = self._student_weights()
        without = [_SAVE_DIR, "task.label_dir"]
        if trained_here := Path(record.teacher).parent == Path(_TEACHER):
            without += [*_SHAPING, *[_RESTORE] * (not self._restores_student())]
            metric = RunState.of(read_own_file(teacher)).best_metric
            if metric and _VALID_STEPS not in settled.given:  # so that the two can be compared
                added[_VALID_STEPS] = metric.steps
        source = teacher if teacher.exists() else self._folder.last
        is_open = trained_here or _PIECES not in settled.given  # else no run has heeded it yet
        if is_open and holds_pieces(read_own_file(source), source):
            added[_PIECES] = OWN
        own = replace(request.changed(without, added), data=self._data, model=str(teacher))
        seconds = request.seconds and request.seconds - taken
        command = write_command(replace(own, out=self._out, seconds=seconds))
        if any(x.startswith(f"{ROUND}=") for x in command.words) and ROUND not in settled.given:
            raise InputError(
                f"The labelled speech has changed since the run in {self._out}, and may now hold "
                f"what was model-labelled. To label anew and train on, {_NEW_OUT}, and give "
                f"{self._folder.best} as --model."
            )
        return command

    def _student_weights(self) -> list[float]:
        """Gives the model-labelled clips their own share, unless the others would drown."""
        if len(self._weights) > len(self._train):
            return self._weights
        labelled = [float(split.samples.sum()) for split in self._labelled]
        new = load_clips(self._data, MODEL_LABELLED, SAMPLE_RATE).samples.sum() / sum(labelled)
        weights = self._weights or labelled
        shares = [x / sum(weights) for x in weights]
        return [float(f"{x:.3g}") for x in (*shares, min(new, _MOST_PER_LABELLED))]


def _better(teacher: Path, student: Path) -> Path:
    """Says what the labels have brought, and returns the better checkpoint."""
    old, new = (RunState.of(read_own_file(path)) for path in (teacher, student))
    before, after, metric = old.val_loss, new.val_loss, new.best_metric
    best, told = student, f"{teacher} was not scored alike. `w2v evaluate` compares it with"
    alike = metric and old.best_metric and not metric.differs_from(old.best_metric)
    if not new.num_updates:  # the student's best weights are those that it began with
        best, told = teacher, "The model-labelled clips brought no gain, so use"
    elif metric and alike and before is not None and after is not None:
        best = teacher if metric.beats(before, after) else student
        change = f"{metric.metric} on {metric.split} from {before:.2f} to {after:.2f}"
        told = f"The model-labelled clips took the {change}, so use"
    print(printable_lines(f"{told} {best}"))
    return best


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
