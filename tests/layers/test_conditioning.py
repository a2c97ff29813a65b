"""FiLM, Fourier features and the warp, by their formulas."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import worldnets as wn


@pytest.mark.parametrize("kind", [wn.FiLM, wn.AdaptiveGroupNorm])
def test_a_condition_scales_and_shifts_each_channel(kind):
    layer, x, condition = kind(64, 3), torch.randn(2, 64, 4, 5), torch.randn(2, 3)
    scale, shift = layer.linear(condition)[..., None, None].split(64, 1)
    groups = x.view(2, 2, -1)
    normal = (groups - groups.mean(-1, keepdim=True)) / groups.std(-1, correction=0, keepdim=True)
    wanted = (x if kind is wn.FiLM else normal.view_as(x)) * (1 + scale) + shift
    assert_close(layer(x, condition), wanted, atol=1e-4, rtol=1e-4)


def test_fourier_features():
    layer = wn.FourierFeatures(4)
    angles = 2 * math.pi * 0.3 * layer.frequencies
    assert_close(layer(torch.tensor(0.3)), torch.cat((angles.cos(), angles.sin())))


@given(right=st.integers(-3, 3), down=st.integers(-3, 3))
def test_a_whole_flow_reads_another_pixel_or_the_border(right, down):
    images = torch.rand(2, 3, 1, 5, 7)
    flow = torch.tensor([right, down]).float().view(2, 1, 1).expand(2, 3, 2, 5, 7)
    rows, columns = (torch.arange(5) + down).clamp(0, 4), (torch.arange(7) + right).clamp(0, 6)
    assert_close(wn.warp(images, flow), images[..., rows[:, None], columns])


def test_a_flow_with_its_channels_last_is_refused():
    with pytest.raises(ValueError, match=r"`flow` must be \(..., 2, H, W\)"):
        wn.warp(torch.zeros(3, 5, 7), torch.zeros(5, 7, 2))
