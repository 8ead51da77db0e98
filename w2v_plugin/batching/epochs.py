"""A packed split's batches, epoch after epoch, from a position that survives a change of shapes."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from w2v_plugin.batching.batch import Batch
from w2v_plugin.batching.batches import PackedSplit, Steps
from w2v_plugin.host import load_ahead

logger = logging.getLogger(__name__)


class Epochs:
    """Epochs count from 1. `position` counts the steps handed out, not those loaded ahead.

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
        """The rest of this epoch, or all of the next. A validation split starts again."""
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
        """In training this has no end, so an epoch's first batches load during the one before."""
        for epoch in itertools.count(first_epoch) if self.data.training else [first_epoch]:
            steps = self._steps_of(epoch)
            yield from ((steps, step) for step in range(position, len(steps)))
            position = 0

    def _load(self, wanted: Iterator[tuple[Steps, int]]) -> Iterator[Batch]:
        """Workers share the rows of a step that feeds several devices, or take a step each."""
        batching = self.data.batching
        shared = batching.rank is None and batching.devices > 1
        outer, inner = (min(self.workers, 2), self.workers) if shared else (self.workers, 0)

        def load(place: tuple[Steps, int]) -> Batch:
            return self.finish(self.data.load(*place, inner))

        return load_ahead(load, wanted, outer, self.data.steps_ahead(self.workers))

    def _plan(self) -> list[Any]:
        """All that decides the packing, but for the clips."""
        batching = self.data.batching
        shapes = [list(shape) for shape in self.data.shapes]
        usable = int(self.data.packed.sum())
        return [
            shapes,
            usable,
            self.seed,
            batching.max_clips,
            batching.devices,
            batching.rank is None,
        ]

    def _seen(self) -> np.ndarray:
        return self._seen_before + self.steps.covered(self.position, len(self._seen_before))

    def _mix(self) -> list[dict[str, Any]] | None:
        """None for a single split, whose name and share decide nothing."""
        mixer = self.data.mixer
        if len(mixer.portions) == 1:
            return None
        return [
            {"split": portion.name, "repeats": portion.repeats, "share": share}
            for portion, share in zip(mixer.portions, mixer.shares(), strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        """A single split stores a bit for each clip, and a mix stores a count."""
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
        nothing = np.zeros_like(self._seen_before)
        old, new = state.get("mix"), self._mix()
        same_data = state["corpus"] == self.data.split.fingerprint
        # New clips move the repeats too, and are then the cause to name.
        if _names(old) != _names(new) or (same_data and _repeats(old) != _repeats(new)):
            epoch = state["epoch"] + state["finished"]
            logger.warning(
                f"the mix has changed from {_describe(old)} to {_describe(new)}, so epoch {epoch} "
                f"starts {'with the new one' if state['finished'] else 'again'}"
            )
            self._start(epoch, nothing)
            return
        if state["finished"]:
            self._start(state["epoch"] + 1, nothing)
            return
        if not same_data:
            logger.warning(f"the training data has changed, so epoch {state['epoch']} starts again")
            self._start(state["epoch"], nothing)
            return
        before, seen = (
            (x if old else np.unpackbits(x, count=len(nothing))).astype(np.int32)
            for x in (state["seen_before"].numpy(), state["seen"].numpy())
        )
        if state["plan"] == self._plan():
            self._start(state["epoch"], before)
            self.position = min(state["iterations_in_epoch"], len(self.steps))
            if np.array_equal(self._seen(), seen):  # another release may pack differently
                return
        logger.info(f"the batch shapes have changed: repacking the rest of epoch {state['epoch']}")
        self._start(state["epoch"], seen)


def _names(mix: list[dict[str, Any]] | None) -> list[str]:
    return [part["split"] for part in mix or ()]


def _repeats(mix: list[dict[str, Any]] | None) -> list[float]:
    return [part["repeats"] for part in mix or ()]


def _describe(mix: list[dict[str, Any]] | None) -> str:
    parts = (f"{x['split']} {x['share']:.1%} ({x['repeats']:.3g} repeats)" for x in mix or ())
    return " + ".join(parts) or "a single split"
