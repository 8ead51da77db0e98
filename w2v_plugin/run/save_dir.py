"""A run's folder: who may write to it, which checkpoints it holds, and which of them to average."""

from __future__ import annotations

import errno
import fcntl
import itertools
import logging
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from w2v_plugin.checkpoints.native import read_state
from w2v_plugin.checkpoints.run_state import BestMetric, RunState
from w2v_plugin.errors import InputError
from w2v_plugin.outputs import replacing

logger = logging.getLogger(__name__)


_RANKED = r"\.best_\w+_[\d.]+"  # for `keep_best_checkpoints`
_ANY = rf"\d+|_\d+_\d+|_best|_last|{_RANKED}"


class SavedRun(NamedTuple):
    """A checkpoint that a run can go on from. Its tensors are memory-mapped."""

    path: Path
    content: dict[str, Any]
    state: RunState

    @property
    def config(self) -> dict[str, Any]:
        return self.content["cfg"]


def read_run(path: Path) -> SavedRun:
    content = read_state(path)
    if not (state := RunState.of(content)).is_resumable:
        raise InputError(f"{path} holds weights alone. Give it as model.w2v_path.")
    return SavedRun(path, content, state)


def read_whole(path: Path) -> SavedRun | None:
    """Returns None for a file that is absent or damaged, or that no run of ours wrote."""
    try:
        return read_run(path)
    except InputError:
        return None


def copy_checkpoint(source: Path, target: Path) -> None:
    """Copies atomically. With a hard link, a `cp` onto one name would change the other too."""
    with replacing(target) as temporary:
        shutil.copyfile(source, temporary)


class Saved(NamedTuple):
    """Whose a checkpoint is, and where in that run it stands."""

    run: str | None  # older checkpoints name none
    epoch: int
    updates: int
    score: float | None

    @classmethod
    def of(cls, state: RunState) -> Saved:
        return cls(state.run, state.train_iterator["epoch"], state.num_updates, state.val_loss)


class SaveDir:
    def __init__(self, path: str, suffix: str) -> None:
        self.path, self.suffix = Path(path), suffix
        self.last = self.path / f"checkpoint_last{suffix}.pt"
        self.best = self.path / f"checkpoint_best{suffix}.pt"
        self._lock: IO[bytes] | None = None

    def check_writable(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(
            f"{self.path.absolute()} cannot be written ({error.strerror}), so nothing could be "
            "saved. Choose another checkpoint.save_dir; checkpoint.restore_file can name a "
            "checkpoint in this one."
        )

    def lock(self) -> None:
        """Keeps other runs out. The system drops the lock however the process ends."""
        try:
            file = (self.path / ".lock").open("a+b", buffering=0)
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            with file:
                file.seek(0)
                owner = file.read().decode(errors="replace")
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise InputError(
                    f"Another run ({owner}) is saving into {self.path.absolute()}. Stop it, or "
                    "give this one its own checkpoint.save_dir."
                ) from None
            logger.warning(f"{self.path} cannot be locked ({error.strerror}): start no second run")
            return
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        self._lock = file

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()

    def files(self, kinds: str = _ANY) -> list[Path]:
        """Lists the files with a run's names: not a user's copies, nor another suffix's."""
        name = re.compile(rf"checkpoint({kinds}){re.escape(self.suffix)}\.pt")
        return sorted(x for x in self.path.glob("checkpoint*.pt") if name.fullmatch(x.name))

    def is_own(self, model: str) -> bool:
        """Returns whether a path names the best or last checkpoint of this or an earlier round."""
        path, folder = Path(model).resolve(), self.path.resolve()
        is_inside = folder == path.parent or (
            folder == path.parent.parent and re.fullmatch(r"round\d+", path.parent.name)
        )
        return bool(is_inside) and path.name in (self.best.name, self.last.name)

    def weights_for_round(self, model: str | None) -> Path:
        """Returns the file that the next round starts from, where `model` is what was asked for."""
        if model and self.is_own(model) and os.path.exists(model):
            return Path(model)
        return self.best if self.best.exists() else self.last

    def ranked(self) -> list[Path]:
        return self.files(_RANKED)

    def checkpoints(self) -> dict[Path, Saved]:
        """Reads those of `files` that are whole checkpoints of a run."""
        return {x: Saved.of(saved.state) for x in self.files() if (saved := read_whole(x))}

    def newest_whole(self) -> tuple[Path, int] | None:
        whole = [(path, saved.updates) for path, saved in self.checkpoints().items()]
        return max(whole, key=lambda found: found[1], default=None)

    def separate_links(self) -> None:
        """Gives each checkpoint that shares its bytes with another name a file of its own."""
        for path in [*self.files(), *self.path.glob("earlier*/checkpoint*.pt")]:
            if path.is_file() and path.lstat().st_nlink > 1:
                copy_checkpoint(path, path)

    def set_aside(self, paths: Sequence[Path], keep_last: bool = False, name: str = "") -> Path:
        """Moves checkpoints that the run would overwrite or prune, and returns their new folder.

        That has the given name if it is free.
        """
        numbered = (f"earlier{number}" for number in itertools.count(1))
        folders = (self.path / x for x in itertools.chain([name], numbered))
        folder = next(folder for folder in folders if not folder.exists())
        folder.mkdir()
        # The last one goes last: while it is here, a killed run plans the same move again.
        for path in sorted(paths, key=self.last.__eq__):
            if keep_last and path == self.last:
                copy_checkpoint(path, folder / path.name)
            else:
                path.rename(folder / path.name)
        return folder


class Candidate(NamedTuple):
    """A checkpoint that may go into an average."""

    path: Path
    updates: int | None  # None unless a run wrote it
    score: float | None
    metric: BestMetric | None

    def __str__(self) -> str:
        update = "" if self.updates is None else f", at update {self.updates}"
        scored = self.metric and self.score is not None and f", {self.metric.metric} {self.score:g}"
        return f"{self.path}{update}{scored or ''}"


def list_checkpoints(sources: Sequence[Path]) -> list[Candidate]:
    """Reads these files. A folder stands for those that its run wrote."""
    found = []
    for source in sources:
        if not source.exists():
            raise InputError(f"{source}: no such file or folder. Give a run's checkpoint.save_dir.")
        for path in SaveDir(str(source), "").files() if source.is_dir() else [source]:
            state = RunState.of(read_state(path))
            updates = state.num_updates if state.is_resumable else None
            found.append(Candidate(path, updates, state.val_loss, state.best_metric))
    return found


def distinct(found: Iterable[Candidate]) -> list[Candidate]:
    """Keeps one file of each update, which a run saves under several names."""
    places = {}
    for one in found:
        # Files that were gathered from several runs have names of the user's own.
        own = one.updates is not None and one.path in SaveDir(str(one.path.parent), "").files()
        places[one.path.parent.resolve(), one.updates if own else one.path.name] = one
    return list(places.values())


def choose(found: Sequence[Candidate], count: int, by_score: bool) -> list[Candidate]:
    """Returns the best or the latest so many. The later one wins a tie.

    The weights that a run started with are none of its results, and are passed over.
    """
    usable = (x for x in found if x.updates and (x.score is not None or not by_score))
    ranked = sorted(distinct(usable), key=lambda x: -(x.updates or 0))
    if len(ranked) < count:
        way_out = f"checkpoint.keep_best_checkpoints={count}"
        if not by_score:
            way_out = (
                f"checkpoint.save_interval_updates=N checkpoint.keep_interval_updates={count}, for "
                f"{count} intervals past dataset.validate_after_updates"
            )
        raise InputError(
            f"{count} checkpoints were asked for, and there are {len(ranked)} different ones"
            f"{' with a score' * by_score}. Ask for fewer, or train with {way_out}."
        )
    if by_score:
        latest = ranked[0]
        for other in ranked:
            if latest.metric and other.metric and latest.metric.differs_from(other.metric):
                raise InputError(
                    f"{other.path} and {latest.path} were scored in different ways, so they "
                    "cannot be ranked. Name the files to average, or use --last."
                )
        sign = -1 if latest.metric and latest.metric.maximize else 1
        ranked.sort(key=lambda x: sign * (x.score or 0))
    return ranked[:count]
