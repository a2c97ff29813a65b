import pytest
import torch
import torch.nn.functional as F
from einops import reduce, repeat
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import scramble
from worldnets.layers.resample import Conv2d


@pytest.mark.parametrize("kernel", [1, 3, 5])
def test_pooled_convolution_formula(kernel):
    layer, x = scramble(wn.PooledConv2d(2, 3, kernel)), torch.randn(2, 2, 6, 9)
    same = F.conv2d(x, layer.conv.weight, layer.conv.bias, padding="same")
    assert_close(layer(x), reduce(same[..., :8], "n c (h 2) (w 2) -> n c h w", "max"))


@pytest.mark.parametrize("kernel", [1, 3, 5])
def test_upsampling_convolution_formula(kernel):
    layer, x = scramble(wn.UpsampleConv2d(2, 3, kernel)), torch.randn(2, 2, 3, 4)
    doubled = repeat(x, "n c h w -> n c (h 2) (w 2)")
    assert_close(layer(x), F.conv2d(doubled, layer.weight, layer.bias, padding="same"))


@pytest.mark.parametrize("kind", [wn.PooledConv2d, wn.UpsampleConv2d])
def test_weights_start_with_unit_fan_in_variance(kind):
    weight, bias = kind(16, 32).parameters()
    assert weight.var().item() == pytest.approx(1 / (16 * 25), rel=0.05) and not bias.any()


@pytest.mark.parametrize("kind", [wn.PooledConv2d, wn.UpsampleConv2d])
def test_bad_kernels_and_input(kind):
    with pytest.raises(ValueError, match="odd"):
        kind(2, 3, 4)
    with pytest.raises(ValueError, match=r"\(\.\.\., 2, H, W\), got \(4, 4, 2\)"):
        kind(2, 3)(torch.zeros(4, 4, 2))


@pytest.mark.parametrize("frames", [1, 40])
def test_conv2d_equals_torch_when_a_small_input_changes_layout(frames):
    conv = Conv2d(16, 64, 4, stride=2)
    x = torch.randn(frames, 6, 6, 16).movedim(-1, 1).requires_grad_()
    found, wanted = conv(x), torch.conv2d(x, conv.weight, conv.bias, stride=2)
    assert found.is_contiguous() == (frames == 1)
    results = [(y, *torch.autograd.grad(y.sin().sum(), (x, conv.weight))) for y in (found, wanted)]
    assert_close(*results, atol=1e-4, rtol=1e-4)
