"""Times a call that waits for its device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

_WARM_CALLS = 3
_FEWEST_CALLS = 5


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def first_and_steady(call: Callable[[], object], seconds: float) -> tuple[float, float]:
    """The first call's time, and the median over about so many seconds of warm calls."""
    first = timed(call)
    for _ in range(_WARM_CALLS):
        call()
    times: list[float] = []
    while len(times) < _FEWEST_CALLS or sum(times) < seconds:
        times.append(timed(call))
    return first, statistics.median(times)
