"""Runs a fine-tuned network over a stream of recordings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from w2v_plugin.backends import Backend
from w2v_plugin.batching.collate import collate_audio
from w2v_plugin.checkpoints import Checkpoint
from w2v_plugin.checkpoints.network import build_network
from w2v_plugin.decode.batches import fitted_batches, static_batches
from w2v_plugin.decode.loading import End, Piece, Source, prefetched, read_pools
from w2v_plugin.decode.windows import Emissions, Window, join
from w2v_plugin.errors import InputError
from w2v_plugin.nn.layout import PackedAudio

Progress = Callable[[float], object]  # is told the seconds of audio in each finished batch

# Frames in a batch, and in the pool of clips that batches are chosen from. A CPU gains nothing
# from batches beyond its caches.
_CPU_BATCH, _CPU_POOL = 1000, 30_000
_DEVICE_BATCH, _DEVICE_POOL = 8000, 100_000
_NEVER = -100.0  # a log-probability


class _Batch(NamedTuple):
    audio: PackedAudio
    rows: list[list[int]]  # places in the pool
    seconds: float


class _Mark(NamedTuple):
    """What is kept of a window once its samples are in a batch."""

    start: int
    muted: bool


_Pool = tuple[list[End | _Mark], list[_Batch]]
Thinning = Callable[[np.ndarray], np.ndarray]  # keeps less of each frame's log-probabilities


def _is_muted(audio: np.ndarray) -> bool:
    return bool(-1 <= audio.min() == audio.max() <= 1)


class AcousticModel:
    """Recordings in, the network's output for each of them out, in order."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend, dtype: torch.dtype) -> None:
        self.architecture = checkpoint.architecture
        self.sample_rate = checkpoint.sample_rate
        self._normalize = bool(checkpoint.normalize)
        self._symbols = len(checkpoint.weights["proj.weight"])
        assert checkpoint.vocabulary is not None
        self._blank = checkpoint.vocabulary.blank
        letters = checkpoint.vocabulary.post_process == "letter"
        self._separator = checkpoint.vocabulary.bar if letters else None
        self._backend = backend
        self._dtype = dtype
        self._network = build_network(checkpoint).eval().requires_grad_(False).to(backend.device)
        backend.finish_step()

    def emissions(
        self,
        sources: Iterable[Source],
        log_probs: bool,
        progress: Progress | None = None,
        thin: Thinning | None = None,
    ) -> Iterator[Emissions | InputError]:
        """One result for each source. A recording that cannot be read gives its error."""
        size = _CPU_POOL if self._backend.is_host else _DEVICE_POOL
        pools = read_pools(sources, self.architecture, size)
        windows: list[Emissions] = []
        starts: list[int] = []
        collated = prefetched(map(self._collate, pools))
        for ends, outputs in self._run_pools(collated, log_probs, progress):
            for place, end in enumerate(ends):
                if isinstance(end, End):
                    windows = windows or [self._nothing(log_probs, thin)]
                    yield end.error or self._whole(windows, starts or [0], end.samples)
                    windows, starts = [], []
                    continue
                window = self._silenced(outputs.pop(place)) if end.muted else outputs.pop(place)
                if windows and starts[-1] + len(windows[-1].best) == end.start:
                    self._start_word(window)
                if thin and window.log_probs is not None:
                    window = window._replace(log_probs=thin(window.log_probs))
                windows.append(window)
                starts.append(end.start)

    def _silenced(self, window: Emissions) -> Emissions:
        """No network was trained on samples that never change, and some hear letters in them."""
        window.best[:], window.scores[:] = self._blank, 0
        if window.log_probs is not None:
            window.log_probs[:] = np.where(np.arange(self._symbols) == self._blank, 0, _NEVER)
        return window

    def _start_word(self, window: Emissions) -> None:
        """After a cut at a silence. Many models write no separator after a clip's last word."""
        if self._separator is not None and window.best[0] == self._blank:
            window.best[0], pair = self._separator, [self._blank, self._separator]
            if window.log_probs is not None:
                window.log_probs[0, pair] = window.log_probs[0, pair[::-1]]

    def _collate(self, pool: list[Piece]) -> _Pool:
        clips = {place: piece for place, piece in enumerate(pool) if isinstance(piece, Window)}
        places = list(clips)
        sizes = np.array([len(clip.audio) for clip in clips.values()], np.int64)
        frames = self.architecture.frames(sizes)
        gap, stride = self.architecture.gap, self.architecture.stride
        if self._backend.compiles_shapes:
            plan = static_batches(frames, gap, self._backend.frame_multiple, stride)
        else:
            budget = _CPU_BATCH if self._backend.is_host else _DEVICE_BATCH
            plan = fitted_batches(frames, gap, budget // stride)
        batches = []
        for shape, chosen in plan:
            rows = [[places[clip] for clip in row] for row in chosen]
            arrays = [[clips[place].audio for place in row] for row in rows]
            audio = collate_audio(arrays, shape, self.architecture, self._normalize)
            samples = sum(clips[place].fresh for row in rows for place in row)
            batches.append(_Batch(audio, rows, samples / self.sample_rate))
        marks = [x if isinstance(x, End) else _Mark(x.start, _is_muted(x.audio)) for x in pool]
        return marks, batches

    def _run_pools(
        self, pools: Iterator[_Pool], log_probs: bool, progress: Progress | None
    ) -> Iterator[tuple[list[End | _Mark], dict[int, Emissions]]]:
        """Where it can, the device works on the next pool while the caller decodes this one."""
        if not self._backend.runs_from_any_thread:
            for ends, batches in pools:
                yield ends, dict(self._run(batches, log_probs, progress))
            return
        finished = ((pool, dict(self._run(pool[1], log_probs, None))) for pool in pools)
        for (ends, batches), outputs in prefetched(finished):
            if progress:  # in the caller's thread
                progress(sum(batch.seconds for batch in batches))
            yield ends, outputs

    def _run(
        self, batches: list[_Batch], log_probs: bool, progress: Progress | None
    ) -> Iterator[tuple[int, Emissions]]:
        download = self._backend.start_download
        launched = (download(self._launch(batch.audio, log_probs)) for batch in batches)
        current = next(launched, list)
        for batch in batches:
            # The device gets its next batch before the host waits for this one.
            following = next(launched, list)
            best, scores, *rest = (output.numpy() for output in current())
            current = following
            starts, lengths = batch.audio.starts.tolist(), batch.audio.lengths.tolist()
            for row, places in enumerate(batch.rows):
                for place, start, length in zip(places, starts[row], lengths[row], strict=False):
                    at = (row, slice(start, start + length))
                    yield place, Emissions(best[at], scores[at], rest[0][at] if rest else None)
            if progress:
                progress(batch.seconds)

    @torch.no_grad()
    def _launch(self, audio: PackedAudio, log_probs: bool) -> list[torch.Tensor]:
        """Starts one batch, and leaves on the device only what the search reads."""
        with self._backend.autocast(self._dtype):
            logits = self._network(self._backend.upload_rows(audio)).float()
        everything = logits.log_softmax(-1)
        outputs = [logits.argmax(-1).int(), everything.amax(-1)]
        if log_probs:
            outputs.append(everything)
        del logits, everything  # XLA would make an output of every tensor that is still alive
        self._backend.finish_step()
        return outputs

    def _nothing(self, log_probs: bool, thin: Thinning | None) -> Emissions:
        """For a recording that is shorter than a frame."""
        empty = np.empty((0, self._symbols), np.float32)
        kept = thin(empty) if thin else empty
        return Emissions(np.empty(0, int), empty[:, 0], kept if log_probs else None)

    def _whole(
        self, windows: list[Emissions], starts: list[int], samples: int
    ) -> Emissions | InputError:
        emissions = join(windows, starts)
        if np.isnan(emissions.scores).any():
            return InputError(
                "the model's output is not a number. Check that the samples lie between -1 and 1; "
                "if they do, use an earlier checkpoint."
            )
        return emissions._replace(samples=samples)
