"""Reads the header of every clip in a manifest, in parallel, and remembers the results."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from w2v_plugin.data.audio import check_length, read_header
from w2v_plugin.data.decoders import AudioError
from w2v_plugin.data.header_cache import ENTRY, HeaderCache, file_key
from w2v_plugin.data.manifest import Manifest, locate
from w2v_plugin.data.report import Report, counted

Result = TypeVar("Result")

THREADS = 8  # more than the cores of a small machine, as most of the wait is for storage


def read_headers(manifest: Manifest, rows: np.ndarray, report: Report) -> np.ndarray:
    """An `ENTRY` for each of the ascending rows. Bad clips are reported and have 0 samples."""
    cache = HeaderCache(manifest.path)

    def read(batch: np.ndarray) -> tuple[np.ndarray, list[str], int]:
        names = manifest.names(batch[0], batch[-1] + 1)
        found = [locate(manifest.root, names[row - batch[0]]) for row in batch]
        entries = cache.look_up([file_key(location, status) for location, status in found])
        errors = []
        for place in np.flatnonzero(entries["samples"] == 0):
            location, status = found[place]
            try:
                header = read_header(location)
                check_length(location, header.samples / header.rate)
                entries[place] = (entries["key"][place], *header)
            except AudioError as error:
                sought = f" Looked for {location}" if status is None else ""
                errors.append(f"{manifest.where(batch[place])}: {error.cause}{sought}")
        return entries, errors, sum(status is None for _, status in found)

    parts, errors, missing = [np.zeros(0, ENTRY)], [], 0
    for entries, messages, absent in in_batches(read, rows, f"{manifest.path.name}: headers"):
        parts.append(entries)
        errors += messages
        missing += absent
    if missing == len(manifest) and (missing > 1 or not os.path.isdir(manifest.root)):
        errors = [
            f"{manifest.path}:1: none of {counted(missing, 'clip')} is found; the first should be "
            f"{manifest.location(0)}. Put the folder that holds the audio on the first line."
        ]
    report.errors += errors
    headers = np.concatenate(parts)
    cache.save(headers, complete=len(rows) == len(manifest))
    return headers


def in_batches(
    work: Callable[[np.ndarray], Result], rows: np.ndarray, title: str, largest: int = 256
) -> Iterable[Result]:
    """Runs `work` on slices of the rows in threads, and yields its results in order."""
    size = min(largest, len(rows) // (4 * THREADS) + 1)
    # Few batches wait at a time, so that Ctrl-C is prompt.
    waiting: deque[Future[Result]] = deque()
    with (
        ThreadPoolExecutor(THREADS) as pool,
        tqdm(total=len(rows), desc=title, unit="clip", delay=2, leave=False, disable=None) as bar,
    ):

        def collect(keep: int) -> Iterator[Result]:
            while len(waiting) > keep:
                yield waiting.popleft().result()
                bar.update(min(size, len(rows) - bar.n))

        for start in range(0, len(rows), size):
            waiting.append(pool.submit(work, rows[start : start + size]))
            yield from collect(THREADS)
        yield from collect(0)
