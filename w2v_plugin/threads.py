"""Maps a function over items in threads, a bounded distance ahead of the reader."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_ahead(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int,
    ahead: int = 0,
    initializer: Callable[[], None] | None = None,
) -> Iterator[Result]:
    """The results in order, with `ahead` more (by default `threads`) under way.

    `Executor.map` would take in every item at once: gigabytes for a large corpus, and a slow
    Ctrl-C. With no threads, the reader's own does the work.
    """
    if not threads:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads, initializer=initializer)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > (ahead or threads):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def load_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int = 0
) -> Iterator[Result]:
    """As `map_ahead`, in threads in which torch starts no OpenMP team.

    Each thread has its own limit, which it takes at its first use of torch from the last that any
    thread has set. `get_num_threads` counts as that use, so the reader keeps its limit.
    """
    import torch  # the other users of this module start without it

    def use_one_core() -> None:
        torch.get_num_threads()
        torch.set_num_threads(1)

    torch.get_num_threads()
    return map_ahead(function, items, threads, ahead, use_one_core)
