"""Times a training loop from inside its process, for a set time after a warm-up."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

from w2v_plugin.backends import Backend
from w2v_plugin.encoders.wav2vec2.config import Architecture
from w2v_plugin.speed.arithmetic import training_flops
from w2v_plugin.speed.inputs import RATE


class Timing(NamedTuple):
    updates: int
    seconds: float
    audio_seconds: float  # without padding
    flops: int
    memory: int | None  # the peak, in bytes


class Stopwatch:
    """`finish` returns once the device has made every update so far."""

    def __init__(
        self, backend: Backend, sizes: Architecture, seconds: float, finish: Callable[[], object]
    ) -> None:
        self._finish = finish
        self.backend, self._sizes, self._seconds = backend, sizes, seconds
        # An accelerator's allocator and its compiler take longer to settle.
        self._warm_up = 1 if backend.is_host else 2 if backend.compiles_shapes else 10
        self._updates, self._started = 0, 0.0
        self._clips: list[int] = []
        self._shapes: set[Hashable] = set()

    def count(self, clips: list[int], shape: Hashable) -> Timing | None:
        """Call after each update, with its clips' samples. Once the time is up, the result.

        An accelerator chooses kernels for each new shape, so that begins the measurement anew.
        """
        self._updates += 1
        if shape not in self._shapes and not self.backend.is_host:
            self._shapes.add(shape)
            self._warm_up = max(self._warm_up, self._updates)
        if self._updates <= self._warm_up:
            self._finish()
            if self._updates == 1:  # so that trials of kernels are charged to nobody
                self.backend.forget_peak()
            self._started, self._clips = time.perf_counter(), []
            return None
        self._clips += clips
        timed = self._updates - self._warm_up
        if timed.bit_count() == 1:  # now and then, or the host could queue minutes of work
            self._finish()
        if time.perf_counter() - self._started < self._seconds:
            return None
        self._finish()
        return Timing(
            timed,
            time.perf_counter() - self._started,
            sum(self._clips) / RATE,
            training_flops(self._sizes, self._clips, cached=False),
            self.backend.peak_memory(),
        )
