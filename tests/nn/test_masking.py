"""Masks against the statistics of stock fairseq's."""

import numpy as np
import pytest
import torch
from fairseq.data.data_utils import compute_mask_indices

from w2v_plugin.encoders.encoder import channel_mask, time_mask
from w2v_plugin.nn.layout import Layout

DRAWS = 400


def layout_of(lengths, frames):
    lengths = torch.tensor([lengths] * DRAWS)
    return Layout.of((lengths + 1).cumsum(1) - lengths - 1, lengths, frames)


def stock(size, prob, length, fewest):
    np.random.seed(0)
    draws = [
        compute_mask_indices((1, size), None, prob, length, min_masks=fewest) for _ in range(DRAWS)
    ]
    return np.concatenate(draws).mean()


@pytest.mark.parametrize("prob,length", [(0.65, 10), (0.05, 4)])
def test_each_clip_is_masked_as_stock_masks_it_alone(prob, length):
    torch.manual_seed(0)
    layout = layout_of([200, 3, 30, 0], 250)
    masked = time_mask(layout, prob, length)
    assert not (masked & ~layout.used).any()
    assert not masked[:, 201:204].any(), "a clip shorter than a span is left whole"
    assert masked[:, :200].float().mean() == pytest.approx(stock(200, prob, length, 2), abs=0.01)
    assert masked[:, 205:235].float().mean() == pytest.approx(stock(30, prob, length, 2), abs=0.02)


@pytest.mark.parametrize("prob", [0.1, 0.5])
def test_channels_are_masked_as_stock_masks_them_and_for_each_clip(prob):
    torch.manual_seed(0)
    masked = channel_mask(layout_of([5, 5], 12), 768, prob, 64)
    assert masked.float().mean() == pytest.approx(stock(768, prob, 64, 0), abs=0.01)
    assert (masked[:, 0] != masked[:, 1]).any(1).float().mean() > 0.9
