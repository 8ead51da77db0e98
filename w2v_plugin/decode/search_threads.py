"""Searches several recordings at once. The searches' compiled loops release the GIL."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import torch

from w2v_plugin.host import map_ahead
from w2v_plugin.search.greedy import Search

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 4  # as the rest of a search holds the GIL
_LONGEST = 15_000  # steps of 20 ms. Ctrl-C waits for the searches that other threads have begun.


def map_searches(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    search: Search | None,
    frames: Callable[[Item], int],
) -> Iterator[Result]:
    """Maps a function that runs `search` on a recording of so many `frames`, in order.

    It uses no more threads than torch may. A long recording is left to the caller's thread.
    """
    threads = min(torch.get_num_threads(), _MOST_THREADS)
    if search is None or threads == 1:
        yield from map(function, items)
        return

    def begin(item: Item) -> Callable[[], Result]:
        if frames(item) * search.steps > _LONGEST:
            return partial(function, item)
        result = function(item)
        return lambda: result

    for finish in map_ahead(begin, items, threads, 2 * threads):
        yield finish()
