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
from w2v_plugin.outputs import replacing, scratch
from w2v_plugin.run.command import TrainCommand, run_program
from w2v_plugin.run.labelling import REPORT, Labelling
from w2v_plugin.run.recipe import Request, settle, write_command
from w2v_plugin.run.save_dir import SaveDir, read_whole

FORMAT = 1

_TEACHER, _DATA, _RECORD = "teacher", "model_labelled", "labelling.json"
_TEACHER_SHARE, _LABELLING_SHARE = 0.3, 0.15  # of the time
_MOST_PER_LABELLED = 4  # model-labelled seconds that the student gets for each labelled one
_SAVE_DIR, _TRAIN, _MIX = "checkpoint.save_dir", "dataset.train_subset", "task.mix_weights"
_NEW_OUT = "choose another --out"
_REFUSED = {  # each with its reason
    "dataset.disable_validation": "the validation split tells which clips are confident",
    "checkpoint.no_save": "the first run's checkpoint labels the recordings",
    "checkpoint.finetune_from_model": "the second run starts from the first; give it as --model",
    "checkpoint.continue_once": "the second run starts from the first; give it as --model",
}
_SHAPING = ("model.blank", *(f"model.{name}" for name in asdict(Changes())))


class _Record(NamedTuple):
    """What a folder's labels were made from."""

    recordings: str  # a digest of their sizes, so that they may be renamed
    held_out: str  # a digest of the lengths of the clips that were kept out
    teacher: str
    seconds: float  # that training it and labelling took

    @classmethod
    def read(cls, path: Path) -> _Record:
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format") > FORMAT:
                raise InputError(f"{path} is from a later release. Upgrade w2v_plugin.")
            return cls(**stored)
        except InputError:
            raise
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(
                f"{path} cannot be read ({error}). Move {path.parent} away, or {_NEW_OUT}."
            ) from None


class SelfTraining:
    """The steps of `w2v train --unlabelled`. What can be refused at once is refused here."""

    def __init__(self, request: Request, unlabelled: Path) -> None:
        self._request, self._settled = request, (settled := settle(request))
        options = settled.options
        if "--multirun" in request.overrides:
            raise InputError("--unlabelled makes one model. For a sweep, run it with each value.")
        for key, reason in _REFUSED.items():
            if options.get(key):
                raise InputError(f"--unlabelled cannot go with {key}, as {reason}.")
        if not unlabelled.is_dir():
            cause = "is a file" if unlabelled.exists() else "does not exist"
            raise InputError(f"--unlabelled: {unlabelled} {cause}. Name a folder of recordings.")
        self._out, self._suffix = settled.save_dir, settled.suffix
        self._data = self._out / _DATA
        self._train, valid = settled.names(_TRAIN), settled.names("dataset.valid_subset")
        if MODEL_LABELLED in (splits := find_splits(request.data)):
            raise InputError(f"{request.data} is model-labelled. Give the data that it came from.")
        held_out = [*valid, *(x for x in splits if role_of(x) in ("valid", "test"))]
        self._known = [*dict.fromkeys([*held_out, *self._train])]
        settled.splits(_TRAIN)  # a missing one is named now

        found = find_recordings(unlabelled)
        self._recordings = [x for x in found if not x.name.startswith(MODEL_LABELLED)]  # not ours
        sizes = sorted(map(_size, self._recordings))
        lengths = [self._manifest(name).counts.tolist() for name in sorted({*held_out})]
        self._sources = _digest(sizes), _digest(lengths)
        self._record = _Record.read(self._data / _RECORD) if self._data.exists() else None
        self._check_folder(unlabelled)

    def _manifest(self, split: str) -> Manifest:
        return Manifest(self._request.data / f"{split}.tsv", [])

    def _check_folder(self, unlabelled: Path) -> None:
        folder, record = SaveDir(str(self._out), self._suffix), self._record
        if record is None and folder.last.exists():
            raise InputError(
                f"{folder.path} holds a run without model-labelled clips. To build on it, give "
                f"{folder.best} as --model, and {_NEW_OUT}."
            )
        if record and record[:2] != self._sources:
            changed = "validation or test clips have"
            if record.recordings != self._sources[0]:
                changed = f"recordings in {unlabelled} have"
            raise InputError(
                f"The {changed} changed since {self._data} was labelled. To label anew, "
                f"{_NEW_OUT}; you may give this run's checkpoint as --model."
            )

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
            teacher = self._request.model
            if not self._is_taught():
                saved = read_whole(SaveDir(str(self._out / _TEACHER), self._suffix).last)
                print(command := self._teacher(), flush=True)
                teacher = str(command.run(began).checkpoint)
                began -= saved.state.training_time if saved else 0
            record = self._label(teacher, began)
            began += record.seconds
        self._list_labelled_splits()
        print(command := self._student(record), flush=True)
        return _better(self._out / record.teacher, Path(str(command.run(began).checkpoint)))

    def _is_taught(self) -> bool:
        """Returns whether the model is a checkpoint that was trained on these training splits."""
        data = RunState.of(read_own_file(self._request.model)).data
        learnt = {x["digest"] for x in data["train"]} if data else set()
        splits = self._settled.splits(_TRAIN)
        return bool(learnt) and all(split.identity["digest"] in learnt for split in splits)

    def _teacher(self) -> TrainCommand:
        request, given = self._request, self._settled.given
        has_words = self._settled.labels == "ltr"
        added = {} if "criterion.build_lm" in given else {"criterion.build_lm": has_words}
        seconds = request.seconds and _TEACHER_SHARE * request.seconds
        own = request.changed([_SAVE_DIR, "checkpoint.restore_file"], added)
        return write_command(replace(own, out=self._out / _TEACHER, seconds=seconds))

    def _label(self, teacher: str, began: float) -> _Record:
        request, out = self._request, self._out
        deadline = time.time() + _LABELLING_SHARE * (request.seconds or math.inf)
        known = [str(request.data / f"{name}.tsv") for name in self._known]
        recordings = [os.path.abspath(path) for path in self._recordings]
        with scratch(out) as folder:
            (staged := folder / _DATA).mkdir()
            device, labels = self._settled.options["device"], self._settled.labels
            job = Labelling(teacher, device, recordings, known, labels, str(staged), deadline)
            (folder / "job").write_text(json.dumps(job))
            run_program([sys.executable, "-m", Labelling.__module__, str(folder / "job")], {})
            # Within the folder it is named from there, so that the two can move together.
            name = os.path.abspath(os.path.expanduser(teacher))
            name = name.removeprefix(os.path.abspath(out) + os.sep)
            record = _Record(*self._sources, name, time.time() - began)
            (staged / _RECORD).write_text(json.dumps({"format": FORMAT, **record._asdict()}) + "\n")
            staged.rename(self._data)
        print(printable_lines(f"{self._data / REPORT} says what became of each recording."))
        return record

    def _student(self, record: _Record) -> TrainCommand:
        request, settled = self._request, self._settled
        if request.seconds and request.seconds <= record.seconds:
            raise InputError(
                f"Training and labelling have taken {duration(record.seconds)} already, which "
                "leaves no time to train on both. Give a longer --time."
            )
        added: dict[str, object] = {
            _TRAIN: [*self._train, MODEL_LABELLED],
            "dataset.valid_subset": settled.names("dataset.valid_subset"),
            "task.labels": settled.labels,
        }
        if "task.mix_temperature" not in settled.given:
            added[_MIX] = self._mix_weights()
        own = request.changed([_SAVE_DIR, "task.label_dir", *_SHAPING], added)
        teacher, out = str(self._out / record.teacher), self._out
        seconds = request.seconds and request.seconds - record.seconds
        return write_command(replace(own, data=self._data, model=teacher, out=out, seconds=seconds))

    def _mix_weights(self) -> list[float]:
        """Gives the splits their own shares, unless the labelled ones would drown."""
        sizes = (load_clips(self._data, x, SAMPLE_RATE) for x in (*self._train, MODEL_LABELLED))
        *labelled, new = (int(clips.samples.sum()) for clips in sizes)
        given = self._settled.given.get(_MIX, labelled)
        weights = [*map(float, given if isinstance(given, list) else str(given).split(","))]
        shares = [x / sum(weights) for x in weights]
        return [float(f"{x:.3g}") for x in (*shares, min(new / sum(labelled), _MOST_PER_LABELLED))]

    def _list_labelled_splits(self) -> None:
        """Copies the user's manifests, labels and dictionary as they are now, but no audio."""
        kind, source = self._settled.labels, self._settled.label_dir
        splits = [x for x in self._known if (source / f"{x}.{kind}").exists()]
        for name in ("dict", *splits):
            file = f"dict.{kind}.txt" if name == "dict" else f"{name}.{kind}"
            with replacing(self._data / file) as temporary:
                shutil.copyfile(source / file, temporary)
        for name in splits:
            manifest = self._manifest(name)
            rows = (
                f"{os.path.abspath(manifest.locate(path)[0])}\t{manifest.counts[row]}\n"
                for row, path in manifest.named_rows()
            )
            with replacing(self._data / f"{name}.tsv") as temporary:
                temporary.write_text("".join([f"{os.sep}\n", *rows]), "utf-8")


def _better(teacher: Path, student: Path) -> Path:
    """Says what the labels have brought, if the two were scored alike, and returns the better."""
    old, new = (RunState.of(read_own_file(path)) for path in (teacher, student))
    metric, before, after = new.best_metric, old.val_loss, new.val_loss
    if before is None or after is None or not (metric and old.best_metric):
        return student
    if metric.differs_from(old.best_metric):
        return student
    best = teacher if metric.beats(before, after) else student
    change = f"{metric.metric} on {metric.split} from {before:.2f} to {after:.2f}"
    print(printable_lines(f"The model-labelled clips took the {change}, so use {best}"))
    return best


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0  # a broken link is named by the labelling


def _digest(values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
