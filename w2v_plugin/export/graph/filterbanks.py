"""Each Conformer's `front_end` for one clip: from samples to (steps, feature_dim)."""

from __future__ import annotations

import math
from typing import Any

from w2v_plugin.encoders import granite as _granite
from w2v_plugin.encoders import parakeet as _parakeet
from w2v_plugin.encoders import w2v_bert as _bert
from w2v_plugin.encoders.log_mel import HOP, WINDOW
from w2v_plugin.export.graph.builder import Array
from w2v_plugin.export.graph.layers import windows


def parakeet(sizes: Any, audio: Array) -> Array:
    emphasised = audio - audio.pad(1, -1) * _parakeet.PREEMPHASIS
    energies = _energies(sizes, emphasised.pad(WINDOW // 2, WINDOW // 2 - HOP))
    # In units of the floor, a faint band's logarithm lies near 0, where float32 is finest.
    deviations, variance = _centred((energies / _parakeet.FLOOR + 1.0).op("Log"))
    return deviations / (variance.op("Sqrt") + _parakeet.EPSILON)


def granite(sizes: Any, audio: Array) -> Array:
    count = (audio.size() // HOP + 1) // _granite.STACKED * _granite.STACKED
    centre = (count - 1) * HOP  # of the last window
    last = centre.op("Max", audio.size() - 1)
    places = ((centre + WINDOW).range() - WINDOW // 2).op("Abs")
    mirrored = audio.pad(0, 1)[places.op("Min", last * 2 - places)]
    logs = _energies(sizes, mirrored).op("Max", _granite.FLOOR).op("Log") / math.log(10)
    logs = logs.op("Max", logs.op("ReduceMax") - _granite.RANGE) / 4.0 + 1.0
    time = count.range()
    slopes = (logs[(time + 1).op("Min", count - 1)] - logs[(time - 1).op("Max", 0)]) / 2.0
    return logs.op("Concat", slopes, axis=1).reshape(-1, sizes.feature_dim)


def w2v_bert(sizes: Any, audio: Array) -> Array:
    deviations, variance = _centred(_energies(sizes, audio).op("Max", _bert.FLOOR).op("Log"))
    features = deviations / (variance + _bert.EPSILON).op("Sqrt")
    paired = features.slice(0, features.size() // _bert.STACKED * _bert.STACKED)
    return paired.reshape(-1, sizes.feature_dim)


def _energies(sizes: Any, samples: Array) -> Array:
    bank = sizes.mel_bank()
    amplitudes = windows(samples, WINDOW, HOP).op("Gemm", bank.transform.numpy())
    return (amplitudes * amplitudes).op("Gemm", bank.paired_filters.numpy())


def _centred(logs: Array) -> tuple[Array, Array]:
    """Returns the bands less their means, and their variances."""
    shifted = logs - logs[0]  # so that a band that never changes is exactly zero
    deviations = shifted - shifted.mean()
    degrees = (logs.size() - 1).op("Max", 1).to_float()
    return deviations, deviations.op("ReduceSumSquare", [0]) / degrees
