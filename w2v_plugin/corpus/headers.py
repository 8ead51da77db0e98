"""Reads the header of every clip in a manifest, in parallel, and remembers the results."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from w2v_plugin.audio.decoders import AudioError
from w2v_plugin.audio.reading import check_length, read_header
from w2v_plugin.corpus.header_cache import ENTRY, HeaderCache, file_key
from w2v_plugin.corpus.manifest import Manifest
from w2v_plugin.corpus.report import Report, counted
from w2v_plugin.host import map_ahead

Result = TypeVar("Result")

THREADS = 8  # more than the cores of a small machine, as most of the wait is for storage


def read_headers(manifest: Manifest, rows: np.ndarray, report: Report) -> np.ndarray:
    """An `ENTRY` for each of the ascending rows. Bad clips are reported and have 0 samples."""
    cache = HeaderCache(manifest.path)

    def read(batch: np.ndarray) -> tuple[np.ndarray, list[str], int]:
        names = manifest.names(batch[0], batch[-1] + 1)
        found = [manifest.locate(names[row - batch[0]]) for row in batch]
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
    slices = (rows[start : start + size] for start in range(0, len(rows), size))
    with tqdm(total=len(rows), desc=title, unit="clip", delay=2, leave=False, disable=None) as bar:
        for result in map_ahead(work, slices, THREADS):
            yield result
            bar.update(min(size, len(rows) - bar.n))
