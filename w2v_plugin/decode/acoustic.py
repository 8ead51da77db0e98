"""Runs a fine-tuned network over a stream of recordings, in bounded memory.

Threads read the recordings ahead and cut them into windows. The windows gather in pools, and each
pool is arranged into the batches that suit the device. Then each recording's outputs are joined.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from w2v_plugin.backends import Backend, open_backends
from w2v_plugin.backends.kernel_checks import first_line
from w2v_plugin.checkpoints import Checkpoint, build_network
from w2v_plugin.checkpoints.onnx_folder import OnnxModel
from w2v_plugin.decode.batch_plans import DEVICE_BATCH, Plan
from w2v_plugin.decode.onnx_runtime import OnnxRunner
from w2v_plugin.decode.readout import Outputs
from w2v_plugin.decode.replicas import BATCHES_PER_DEVICE, Replicas
from w2v_plugin.decode.windows import Emissions, correct, cut, is_muted, join
from w2v_plugin.encoders.architecture import BaseArchitecture
from w2v_plugin.errors import InputError
from w2v_plugin.host import map_ahead
from w2v_plugin.search.pieces import variants_of

logger = logging.getLogger(__name__)

T = TypeVar("T")
Source = Callable[[], Iterable[np.ndarray]]  # opens a recording as blocks at the model's rate
Progress = Callable[[float], object]  # is told the seconds of audio in each finished batch
Thinning = Callable[[np.ndarray], np.ndarray]  # keeps less of each frame's log-probabilities

_CPU_POOL, _DEVICE_POOL = 30_000, 100_000  # frames in the pool that batches are chosen from
_SPARE_POOL, _SPARE_FRAMES = 300_000, 90_000  # steps; the second repays starting the spare device
_HUGE_SAMPLE = 2.0**16  # a sample beyond this may overflow, and a NaN would spread along its row
_READERS = 4  # threads, for each device


class _End(NamedTuple):
    """Follows the last window of a recording."""

    samples: int
    error: InputError | None = None


class _WindowInfo(NamedTuple):
    """What is kept of a window once its samples are in a batch."""

    start: int
    fresh: int
    muted: bool
    after_silence: bool  # it meets the window before, without an overlap


class _Clip(NamedTuple):
    """A window, waiting for its batch."""

    audio: np.ndarray
    info: _WindowInfo


class _CollatedBatch(NamedTuple):
    audio: Any  # as the replicas collate it
    clips: dict[int, _WindowInfo]  # by their place in the pool, row by row
    seconds: float


_Item = _Clip | _End
_Pool = tuple[list[_End | _WindowInfo], list[_CollatedBatch]]


class AcousticModel:
    """Turns recordings into the network's output for each of them, in order."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backends: Sequence[Backend],
        bf16: bool | None,
        allowed: np.ndarray | None = None,
    ) -> None:
        """`allowed` says for each output whether the model may give it."""
        self.architecture = checkpoint.architecture
        self.sample_rate = checkpoint.sample_rate
        assert checkpoint.vocabulary is not None
        self._vocabulary = vocabulary = checkpoint.vocabulary
        outputs = Outputs(vocabulary.blank, allowed, variants_of(vocabulary))
        self.replicas: Replicas | OnnxRunner
        if isinstance(checkpoint, OnnxModel):
            self.replicas = OnnxRunner(checkpoint, outputs, backends[0])
        else:
            network = build_network(checkpoint).eval().requires_grad_(False)
            normalize = bool(checkpoint.normalize)
            self.replicas = Replicas(network, self.architecture, normalize, outputs, bf16, backends)
        self.spare_device: str | None = None  # slow to start, so it takes over only for much audio

    def emissions(
        self,
        sources: Iterable[Source],
        log_probs: bool,
        progress: Progress | None = None,
        thin: Thinning | None = None,
    ) -> Iterator[Emissions | InputError]:
        """Yields one result for each source. A recording that cannot be read gives its error."""
        pools = self._read(sources)
        windows: list[Emissions] = []
        starts: list[int] = []
        collated = _prefetched(map(self._collate, pools))
        for items, outputs in self._run_pools(collated, log_probs, progress, thin):
            for place, item in enumerate(items):
                if isinstance(item, _End):
                    windows = windows or [self._no_frames(log_probs, thin)]
                    yield item.error or self._joined(windows, starts or [0], item.samples)
                    windows, starts = [], []
                else:
                    windows.append(outputs.pop(place))
                    starts.append(item.start)

    def _read(self, sources: Iterable[Source]) -> Iterator[list[_Item]]:
        """Returns the pools. If the first is large, the spare device takes over at once."""
        devices = self.replicas.device_count
        if self.spare_device is None or not isinstance(self.replicas, Replicas):
            size = _CPU_POOL if self.replicas.backend.is_host else _DEVICE_POOL
            if devices > 1:
                size = max(size, (BATCHES_PER_DEVICE * devices + 1) * DEVICE_BATCH)
            return _read_pools(sources, self.architecture, size, devices)
        steps = self.architecture.steps
        pools = _read_pools(sources, self.architecture, _SPARE_POOL // steps)
        first = next(pools, [])
        samples = sum(len(item.audio) for item in first if isinstance(item, _Clip))
        if samples >= _SPARE_FRAMES // steps * self.architecture.hop:
            self.replicas = _moved(self.replicas, self.spare_device)
            self.spare_device = None
        return chain(iter([first]), pools)  # an iterator lets go of its list

    def _collate(self, pool: list[_Item]) -> _Pool:
        """Puts a pool's windows into batches. One with a huge sample gets a batch of its own."""
        clips = {place: item for place, item in enumerate(pool) if isinstance(item, _Clip)}
        huge = {place for place, clip in clips.items() if np.abs(clip.audio).max() > _HUGE_SAMPLE}
        plan = []
        for group in ([place for place in clips if place not in huge], *([x] for x in huge)):
            sizes = np.array([len(clips[place].audio) for place in group], np.int64)
            for shape, rows in self.replicas.plan(self.architecture.frames(sizes)):
                plan.append((shape, [[group[clip] for clip in row] for row in rows]))

        def collate(batch: Plan) -> _CollatedBatch:
            shape, rows = batch
            arrays = [[clips[place].audio for place in row] for row in rows]
            audio = self.replicas.collate(arrays, shape)
            infos = {place: clips[place].info for row in rows for place in row}
            seconds = sum(info.fresh for info in infos.values()) / self.sample_rate
            return _CollatedBatch(audio, infos, seconds)

        devices = self.replicas.device_count
        batches = list(map_ahead(collate, plan, threads=devices if devices > 1 else 0))
        return [x if isinstance(x, _End) else x.info for x in pool], batches

    def _run_pools(
        self,
        pools: Iterator[_Pool],
        log_probs: bool,
        progress: Progress | None,
        thin: Thinning | None,
    ) -> Iterator[tuple[list[_End | _WindowInfo], dict[int, Emissions]]]:
        """Yields each pool's outputs. Where it can, the device meanwhile works on the next.

        Each batch is thinned as it arrives, as a pool's log-probabilities may take gigabytes.
        """

        def run(batches: list[_CollatedBatch], progress: Progress | None) -> dict[int, Emissions]:
            outputs: dict[int, Emissions] = {}
            results = self.replicas.run([batch.audio for batch in batches], log_probs)
            for batch, clips in zip(batches, results, strict=True):
                for (place, info), clip in zip(batch.clips.items(), clips, strict=True):
                    correct(clip, self._vocabulary, info.muted, info.after_silence)
                    if thin and clip.log_probs is not None:
                        clip = clip._replace(log_probs=thin(clip.log_probs))
                    outputs[place] = clip
                if progress:
                    progress(batch.seconds)
            return outputs

        if not self.replicas.backend.runs_from_any_thread:
            yield from ((items, run(batches, progress)) for items, batches in pools)
            return
        for (items, batches), outputs in _prefetched((x, run(x[1], None)) for x in pools):
            if progress:  # in the caller's thread
                progress(sum(batch.seconds for batch in batches))
            yield items, outputs

    def _no_frames(self, log_probs: bool, thin: Thinning | None) -> Emissions:
        """Returns the output for a recording that is shorter than a frame."""
        empty = np.empty((0, len(self._vocabulary)), np.float32)
        kept = thin(empty) if thin else empty
        return Emissions(np.empty(0, int), np.empty((0, 2)), kept if log_probs else None)

    def _joined(
        self, windows: list[Emissions], starts: list[int], samples: int
    ) -> Emissions | InputError:
        emissions = join(windows, starts)
        if np.isnan(emissions.scores).any():
            return InputError(
                "the model's output is not a number. Check that the samples lie between -1 and 1; "
                "if they do, use an earlier checkpoint."
            )
        return emissions._replace(samples=samples)


def _moved(replicas: Replicas, device: str) -> Replicas:
    """Returns the network on another device, or as it is if that does not start."""
    try:
        backends = open_backends(device)
    except (InputError, RuntimeError) as error:  # a TPU serves one process at a time
        current = replicas.backend.describe()
        logger.warning(f"{device} did not start ({first_line(error)}). Using the {current}.")
        return replicas
    return replicas.moved_to(backends)


def _read_pools(
    sources: Iterable[Source], architecture: BaseArchitecture, frames: int, devices: int = 1
) -> Iterator[list[_Item]]:
    """Yields the windows and ends of all recordings in order, in pools of about so many frames.

    Threads decode several recordings at once, but of a long one only its start.
    """

    def begin(source: Source) -> Iterator[_Item]:
        items = _read_windows(source, architecture)
        return chain([next(items)], items)

    readers = max(_READERS, min(_READERS * devices, os.cpu_count() or 1))
    pool: list[_Item] = []
    held = 0
    for item in chain.from_iterable(map_ahead(begin, sources, readers, 2 * readers)):
        if isinstance(item, _Clip) and held >= frames:
            yield pool
            pool, held = [], 0
        pool.append(item)
        held += 1 if isinstance(item, _End) else len(item.audio) // architecture.hop
    if pool:
        yield pool


def _prefetched(items: Iterator[T]) -> Iterator[T]:
    """Makes the next item in another thread while the caller works on this one."""
    for ready in map_ahead(lambda _: list(islice(items, 1)), count(), threads=1):
        if not ready:
            return
        yield ready.pop()


def _read_windows(source: Source, architecture: BaseArchitecture) -> Iterator[_Item]:
    samples, end = 0, None
    try:
        for audio, start, fresh in cut(source(), architecture):
            samples = start * architecture.hop + len(audio)
            if frames := architecture.frames(len(audio)):
                yield _Clip(audio, _WindowInfo(start, fresh, is_muted(audio), start == end))
                end = start + frames
    except InputError as error:
        yield _End(samples, error)
    else:
        yield _End(samples)
