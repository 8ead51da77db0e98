"""Lays clips and their labels out in tensors of a planned shape."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from w2v_plugin.ctc.packed import PackedTargets
from w2v_plugin.data.packing import Shape
from w2v_plugin.nn.architecture import Architecture
from w2v_plugin.nn.layout import PackedAudio


def standardise(clip: np.ndarray) -> np.ndarray:
    """Zero mean and unit variance, as fairseq's `task.normalize` has it."""
    scale = 1 / np.sqrt(clip.var(dtype=np.float64) + 1e-5)
    return (clip - np.float32(clip.mean(dtype=np.float64))) * np.float32(scale)


def window_moments(clip: np.ndarray, taps: int, stride: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the first convolution's windows, and a square root of their covariance.

    The covariance is nearly singular for upsampled audio, so it is taken in float64. From its
    root the network gets each channel's variance as a sum of squares, which fp32 holds well.
    """
    windows = sliding_window_view(clip, taps)[::stride].T.astype(np.float64, order="C")
    mean = windows.mean(1)
    windows -= mean[:, None]
    # einsum, unlike `@`, starts no BLAS threads to compete with the training step.
    values, vectors = np.linalg.eigh(np.einsum("in,jn->ij", windows, windows) / windows.shape[1])
    return mean, vectors * np.sqrt(values.clip(min=0))


def collate_audio(
    rows: Sequence[Sequence[np.ndarray]], shape: Shape, architecture: Architecture, normalize: bool
) -> PackedAudio:
    """Rows that `rows` does not reach stay empty. Every clip must give at least one frame."""
    hop, (_, taps, stride) = architecture.hop, architecture.conv_layers[0]
    needs_moments = architecture.extractor_norm == "group"
    samples = np.zeros((shape.rows, shape.frames * hop), np.float32)
    starts, lengths = np.zeros((2, shape.rows, shape.slots), np.int64)
    mean = np.zeros((shape.rows, shape.slots, taps), np.float32)
    spread = np.zeros((shape.rows, shape.slots, taps, taps), np.float32)
    for row, clips in enumerate(rows):
        start = 0
        for slot, clip in enumerate(clips):
            clip = standardise(clip) if normalize else clip
            frames = int(architecture.frames(len(clip)))
            seen = (frames - 1) * hop + architecture.field  # later samples reach no frame
            samples[row, start * hop : start * hop + seen] = clip[:seen]
            starts[row, slot], lengths[row, slot] = start, frames
            if needs_moments:
                mean[row, slot], spread[row, slot] = window_moments(clip, taps, stride)
            start += frames + architecture.gap
    arrays = [samples, starts, lengths, *([mean, spread] if needs_moments else [])]
    return PackedAudio(*map(torch.from_numpy, arrays))


def collate_targets(
    rows: Sequence[Sequence[np.ndarray | None]], audio: PackedAudio, shape: Shape
) -> PackedTargets:
    """Labels for the clips of `audio`. None keeps a clip out of the loss."""
    labels = np.zeros((shape.rows, shape.labels), np.int64)
    counts = np.zeros((shape.rows, shape.slots), np.int64)
    lengths = audio.lengths.clone()
    for row, targets in enumerate(rows):
        end = 0
        for slot, target in enumerate(targets):
            if target is None:
                lengths[row, slot] = 0
                continue
            labels[row, end : end + len(target)] = target
            counts[row, slot] = len(target)
            end += len(target)
    return PackedTargets(torch.from_numpy(labels), torch.from_numpy(counts), audio.starts, lengths)
