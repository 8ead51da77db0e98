"""The loader: a packed split's batches epoch after epoch, and the clips that fail on the way.

Its position survives a change of shapes or devices, as it records which clips have come.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from w2v_plugin.batching.batch import Batch
from w2v_plugin.batching.packed_split import PackedSplit, Steps
from w2v_plugin.corpus.split import AnySplit, source_of
from w2v_plugin.errors import InputError
from w2v_plugin.host import load_ahead

logger = logging.getLogger(__name__)


class Epochs:
    """Hands out a split's batches, which it loads ahead.

    Epochs count from 1. `position` counts the steps handed out, not those loaded ahead.
    Loading is in threads: decoding and resampling release the GIL, and XLA does not survive a
    fork. `finish` is applied to each batch there.
    """

    def __init__(
        self,
        data: PackedSplit,
        seed: int,
        workers: int,
        finish: Callable[[Batch], Batch] = lambda batch: batch,
    ) -> None:
        self.data, self.seed, self.workers, self.finish = data, seed, workers, finish
        self._start(1, np.zeros(len(data.split), np.int32))

    def _start(self, epoch: int, seen: np.ndarray) -> None:
        self.epoch, self.position = epoch, 0
        self._seen_before = seen  # how often each clip had come when this epoch was packed
        self._packed: dict[int, Steps] = {}  # this epoch, and those that the loader has reached
        self._loader: Iterator[Batch] | None = None

    def _steps_of(self, epoch: int) -> Steps:
        if epoch not in self._packed:
            seed = int(np.random.SeedSequence([self.seed, epoch]).generate_state(1)[0])
            counts = self.data.mixer.counts(self.seed, epoch)
            if epoch == self.epoch:
                counts = np.maximum(counts - self._seen_before, 0)
            self._packed[epoch] = self.data.steps(seed, self.data.training, counts)
        return self._packed[epoch]

    @property
    def steps(self) -> Steps:
        return self._steps_of(self.epoch)

    def end_of_epoch(self) -> bool:
        return self.position == len(self.steps)

    def next_epoch(self) -> Iterator[Batch]:
        """Yields the rest of this epoch, or all of the next. A validation split starts again."""
        if not self.data.training:
            self.position, self._loader = 0, None
        elif self.end_of_epoch():
            del self._packed[self.epoch]
            self.epoch, self.position = self.epoch + 1, 0
            self._seen_before = np.zeros_like(self._seen_before)
        return self._batches()

    def rewind(self, position: int) -> None:
        """Takes back the steps of this epoch that were handed out after so many."""
        self.position, self._loader = position, None

    def reshape(self, other: PackedSplit) -> None:
        """Takes over another plan of the same split, and repacks what is to come."""
        seen = self._seen()
        vars(self.data).update(vars(other), cache=self.data.cache)  # others refer to `data` too
        self._start(self.epoch, seen)

    def _batches(self) -> Iterator[Batch]:
        if self._loader is None:
            self._loader = self._load(self._coming(self.epoch, self.position))
        for batch in itertools.islice(self._loader, len(self.steps) - self.position):
            self.position += 1
            yield batch

    def _coming(self, first_epoch: int, position: int) -> Iterator[tuple[Steps, int]]:
        """Yields the steps to load. In training it runs on, so the next epoch loads early."""
        for epoch in itertools.count(first_epoch) if self.data.training else [first_epoch]:
            steps = self._steps_of(epoch)
            yield from ((steps, step) for step in range(position, len(steps)))
            position = 0

    def _load(self, wanted: Iterator[tuple[Steps, int]]) -> Iterator[Batch]:
        """Loads steps: a worker for each, or all on the rows of one that feeds several devices."""
        batching = self.data.batching
        shared = batching.rank is None and batching.devices > 1
        outer, inner = (min(self.workers, 2), self.workers) if shared else (self.workers, 0)

        def load(place: tuple[Steps, int]) -> Batch:
            return self.finish(self.data.load(*place, inner))

        return load_ahead(load, wanted, outer, self.data.steps_ahead(self.workers))

    def _plan(self) -> list[Any]:
        """Returns all that decides the packing, but for the clips."""
        batching = self.data.batching
        shapes, usable = [list(shape) for shape in self.data.shapes], int(self.data.packed.sum())
        devices = batching.devices, batching.rank is None
        return [shapes, usable, self.seed, batching.max_clips, *devices]

    def _seen(self) -> np.ndarray:
        return self._seen_before + self.steps.covered(self.position, len(self._seen_before))

    def _mix(self) -> list[dict[str, Any]] | None:
        """Returns the mix, or None for a single split, whose name and share decide nothing."""
        mixer = self.data.mixer
        if len(mixer.portions) == 1:
            return None
        return [
            {"split": portion.name, "repeats": portion.repeats, "share": share}
            for portion, share in zip(mixer.portions, mixer.shares(), strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        """Returns the position, with a bit for each clip of one split or a count for a mix's."""
        mix = self._mix()
        before, seen = (x if mix else np.packbits(x > 0) for x in (self._seen_before, self._seen()))
        return {
            "version": 1,
            "epoch": self.epoch,
            "iterations_in_epoch": self.position,
            "corpus": self.data.split.fingerprint,
            "plan": self._plan(),
            "seen_before": torch.from_numpy(before),
            "seen": torch.from_numpy(seen),
            "finished": self.end_of_epoch(),
            **({"mix": mix} if mix else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resumes from a position, as exactly as changes of the data and the shapes allow."""
        nothing = np.zeros_like(self._seen_before)
        old, new = state.get("mix"), self._mix()
        same_data = state["corpus"] == self.data.split.fingerprint
        same_names, same_mix = (_column(old, x) == _column(new, x) for x in ("split", "repeats"))
        epoch, finished = state["epoch"] + state["finished"], state["finished"]
        # New clips move the repeats too, and are then the cause to name.
        if not same_names or (same_data and not same_mix):
            logger.warning(
                f"the mix has changed from {_describe(old)} to {_describe(new)}, so epoch {epoch} "
                f"starts {'with the new one' if finished else 'again'}"
            )
        elif not same_data and not finished:
            logger.warning(f"the training data has changed, so epoch {epoch} starts again")
        if finished or not (same_data and same_names and same_mix):
            self._start(epoch, nothing)
            return
        before, seen = (
            (x if old else np.unpackbits(x, count=len(nothing))).astype(np.int32)
            for x in (state["seen_before"].numpy(), state["seen"].numpy())
        )
        if state["plan"] == self._plan():
            self._start(epoch, before)
            self.position = min(state["iterations_in_epoch"], len(self.steps))
            if np.array_equal(self._seen(), seen):  # another release may pack differently
                return
        logger.info(f"the batch shapes have changed: repacking the rest of epoch {epoch}")
        self._start(epoch, seen)


def _column(mix: list[dict[str, Any]] | None, key: str) -> list[Any]:
    return [part[key] for part in mix or ()]


def _describe(mix: list[dict[str, Any]] | None) -> str:
    parts = (f"{x['split']} {x['share']:.1%} ({x['repeats']:.3g} repeats)" for x in mix or ())
    return " + ".join(parts) or "a single split"


class BadClips:
    """Counts the clips that fail to decode in the middle of a run."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.faults: dict[tuple[str, int], str] = {}  # by split and clip

    def note(
        self,
        split: AnySplit,
        faults: Iterable[tuple[int, str]],
        quiet: bool = False,
        scored: bool = False,
    ) -> None:
        """Names each clip once, and raises when there are more than the limit."""
        for clip, fault in faults:
            source, index = source_of(split, clip)
            if (source.name, index) in self.faults:
                continue
            self.faults[source.name, index] = fault
            if len(self.faults) > self.limit:
                raise InputError(
                    f"{fault} With it, more than task.max_bad_clips={self.limit} clips could not "
                    "be decoded. List them all with `w2v check --decode` and mend them, or raise "
                    "that limit."
                )
            if not quiet:
                act = "counting a clip's words as errors" if scored else "skipping a clip"
                logger.warning(
                    f"{act} ({len(self.faults)} of at most task.max_bad_clips="
                    f"{self.limit}): {fault}"
                )
