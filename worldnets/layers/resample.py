"""Convolutions that halve or double an image. Each knows its own initialisation."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldnets.init import Scheme, variance_scaling_
from worldnets.layers.base import Composite, check_image, fold_images, unfold_images
from worldnets.spaces.values import Device


def _reset(conv: "Conv2d | ConvTranspose2d") -> None:
    taps = math.prod(conv.kernel_size)
    fans = conv.in_channels * taps, conv.out_channels * taps
    variance_scaling_(conv.weight, *fans, conv.init)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)


def _same_padding(kernel_size: int) -> int:
    if not isinstance(kernel_size, int) or kernel_size < 1 or kernel_size % 2 == 0:
        raise ValueError(f"`kernel_size` must be an odd integer, such as 5; got {kernel_size!r}.")
    return kernel_size // 2


class Conv2d(nn.Conv2d):
    """`nn.Conv2d` with zero biases and `variance_scaling_` weights."""

    def __init__(self, *args: Any, init: Scheme = "normal_in", **kwargs: Any) -> None:
        self.init = init
        super().__init__(*args, **kwargs)

    reset_parameters = _reset

    def forward(self, x: Tensor) -> Tensor:
        # Torch would copy the weight into the input's layout; a small input is cheaper to copy.
        if x.is_cpu and not torch.compiler.is_exporting() and self.weight.numel() > 8 * x.numel():
            x = x.contiguous()
        return super().forward(x)


class ConvTranspose2d(nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` with zero biases and `variance_scaling_` weights."""

    def __init__(self, *args: Any, init: Scheme = "normal_in", **kwargs: Any) -> None:
        self.init = init
        super().__init__(*args, **kwargs)

    reset_parameters = _reset


class PooledConv2d(Composite):
    """A "same" convolution, then 2x2 max pooling. Give it to `CNN` as `cnn_layer`.

    Shape: `(*B, in_channels, H, W)` to `(*B, out_channels, H // 2, W // 2)`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 5,
        bias: bool = True,
        *,
        init: Scheme = "normal_in",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        options = {"padding": _same_padding(kernel_size), "device": device, "dtype": dtype}
        self.conv = Conv2d(in_channels, out_channels, kernel_size, bias=bias, init=init, **options)
        self.pool = nn.MaxPool2d(2)
        self.kernel_size = self.conv.kernel_size

    def forward(self, x: Tensor) -> Tensor:
        check_image(self, x, self.conv.in_channels)
        return unfold_images(self.pool(self.conv(fold_images(x))), x)


class UpsampleConv2d(Conv2d):
    """Nearest 2x upsampling, then a "same" convolution. Give it to `DeCNN` as `cnn_layer`.

    Inside a `DeCNN` the upsampling is folded into the kernel, which saves most of the work.

    Shape: `(*B, in_channels, H, W)` to `(*B, out_channels, 2H, 2W)`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 5,
        bias: bool = True,
        *,
        init: Scheme = "normal_in",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = {"padding": _same_padding(kernel_size), "device": device, "dtype": dtype}
        super().__init__(in_channels, out_channels, kernel_size, bias=bias, init=init, **options)

    def forward(self, x: Tensor) -> Tensor:
        check_image(self, x, self.in_channels)
        return unfold_images(super().forward(F.interpolate(fold_images(x), scale_factor=2.0)), x)
