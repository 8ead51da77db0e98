"""Finds where in a recording a clip was cut, by its samples."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from w2v_plugin.audio.reading import stream_audio
from w2v_plugin.errors import InputError
from w2v_plugin.prepare import RATE

_PROBE = 64  # the samples around a clip's loudest one, which stand for the clip
_HASHES = 1 << 22


def find_starts(cuts: Sequence[str], recording: str, channel: int | None) -> dict[int, float]:
    """Returns the start in seconds of each of the files `cuts` that the recording holds just once.

    The keys are places in `cuts`. A clip that was scaled or resampled otherwise is not found.
    """
    probes: dict[bytes, list[tuple[int, int]]] = {}
    is_wanted = np.zeros(_HASHES, bool)
    for number, path in enumerate(cuts):
        with suppress(InputError):
            samples = _as_written(np.concatenate(list(stream_audio(path, RATE))))
            if len(samples) >= _PROBE and samples.any():
                offset = min(int(np.abs(samples).argmax()), len(samples) - _PROBE)
                probe = samples[offset : offset + _PROBE]
                probes.setdefault(probe.tobytes(), []).append((number, offset))
                is_wanted[_hashes(probe)] = True
    starts: dict[int, list[int]] = {}
    held, position = np.zeros(0, np.int64), 0
    with suppress(InputError):
        for block in stream_audio(recording, RATE, channel=channel) if probes else ():
            held = np.concatenate([held, _as_written(block)])
            hashes = _hashes(held)
            for place in np.flatnonzero(is_wanted[hashes]).tolist():
                for number, offset in probes.get(held[place : place + _PROBE].tobytes(), ()):
                    starts.setdefault(number, []).append(position + place - offset)
            held, position = held[len(hashes) :], position + len(hashes)
    return {number: found[0] / RATE for number, found in starts.items() if len(found) == 1}


def _as_written(samples: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(samples * 32768), -32768, 32767).astype(np.int64)


def _hashes(samples: np.ndarray) -> np.ndarray:
    """Returns a hash of the probe that starts at each sample, as far as one fits."""
    count = max(len(samples) - _PROBE + 1, 0)
    hashes = np.zeros(count, np.int64)
    for offset in (0, 1, 2, _PROBE - 1):
        hashes = hashes * 8191 + samples[offset : offset + count]
    return hashes % _HASHES
