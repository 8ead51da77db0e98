"""Turns the signals that would end a run into a request to save first."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
STOPPED = tuple(128 + number for number in _STOPS)  # exit statuses, as a shell reports them
_ECHO_SECONDS = 0.1  # `timeout` and `sudo` deliver one signal twice


def leave(*_: object) -> None:
    os._exit(128 + signal.SIGINT)


class Signals:
    """`received` is the first signal's number, or 0. A second Ctrl-C calls `on_second`.

    Python runs a handler only between bytecodes, and XLA can compile for minutes. So `on_first` and
    `on_second` are called from a thread, which the interpreter wakes at once.
    """

    def __init__(
        self, on_first: Callable[[int], object], on_second: Callable[[], object] = leave
    ) -> None:
        self.received = 0
        self._before: dict[int, Any] = {}
        if threading.current_thread() is not threading.main_thread():
            return
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._other_writer = signal.set_wakeup_fd(self._writer)
        for number in _STOPS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                self._before[number] = signal.signal(number, self._note)
        arguments = reader, on_first, on_second
        threading.Thread(target=self._watch, args=arguments, daemon=True).start()

    def _note(self, number: int, _: object) -> None:
        self.received = self.received or number

    def _watch(
        self, reader: int, on_first: Callable[[int], object], on_second: Callable[[], object]
    ) -> None:
        told, interrupted = False, None
        while byte := os.read(reader, 1):
            if byte[0] == signal.SIGINT:
                interrupted = interrupted or time.monotonic()
                if time.monotonic() - interrupted > _ECHO_SECONDS:
                    on_second()
            if byte[0] in self._before and not told:
                told = True
                on_first(byte[0])
        os.close(reader)

    def close(self) -> None:
        """Gives the signals back, as the next job of a sweep runs in the same process."""
        if self._before:
            before, self._before = self._before, {}
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            signal.set_wakeup_fd(self._other_writer)
            os.close(self._writer)
