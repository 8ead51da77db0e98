"""`common.profile`: a profiler's trace of a few real updates."""

from __future__ import annotations

import contextlib
import logging
from pathlib import Path

from w2v_plugin.train.settings import Settings

logger = logging.getLogger("w2v_plugin")

_SKIPPED = 3  # updates, which compile and tune
_TRACED = 3


class Profile:
    """`updates` are those that the run has left. A short run is traced earlier."""

    def __init__(self, settings: Settings, folder: Path, updates: float) -> None:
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
        """Also for a run that ends sooner."""
        if self._tracing:
            self._tracing = False
            self._backend.wait()
            self._trace.close()
            logger.info(f"wrote a trace of {self._done - self._first} updates to {self._folder}")
