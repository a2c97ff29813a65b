"""Layers through which a vector, such as an action or a noise level, steers a feature map."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from worldnets.functional import upcast
from worldnets.layers.base import (
    Composite,
    as_size,
    check_image,
    check_width,
    fold_images,
    unfold_images,
)
from worldnets.layers.patches import cropped, padded


class FiLM(Composite):
    """x (1 + scale) + shift, with both a linear map of the condition (Perez et al. 2018).

    Shape: `(*B, channels, H, W)` and `(*B, condition_dim)` to the first.
    """

    def __init__(self, channels: int, condition_dim: int) -> None:
        super().__init__()
        self.channels = as_size(channels, "channels")
        self.linear = nn.Linear(as_size(condition_dim, "condition_dim"), 2 * channels)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        check_image(self, x, self.channels)
        check_width(self, condition, self.linear.in_features, "condition")
        scale, shift = self.linear(condition)[..., None, None].chunk(2, -3)
        return torch.addcmul(shift, self._normalized(x), 1 + scale)

    def _normalized(self, x: Tensor) -> Tensor:
        return x

    def _example_inputs(self) -> tuple[object, ...]:
        return self._zeros((self.channels, 8, 8)), self._zeros(self.linear.in_features)


class AdaptiveGroupNorm(FiLM):
    """`FiLM` after a group norm with 32 channels in a group (Dhariwal and Nichol 2021)."""

    def _normalized(self, x: Tensor) -> Tensor:
        return unfold_images(F.group_norm(fold_images(x), groups_of(self.channels)), x)


def groups_of(channels: int) -> int:
    """As many groups of at least 32 channels as divide them evenly, or else one."""
    return max(n for n in range(1, max(channels // 32, 1) + 1) if channels % n == 0)


class FourierFeatures(nn.Module):
    """The cosines and the sines of a number at fixed, random frequencies (Tancik et al. 2020).

    Shape: `(*B)` to `(*B, output_dim)`.
    """

    frequencies: Tensor

    def __init__(self, output_dim: int) -> None:
        super().__init__()
        if as_size(output_dim, "output_dim") % 2:
            raise ValueError(f"`output_dim` must be even, got {output_dim}.")
        self.register_buffer("frequencies", torch.randn(output_dim // 2))

    def reset_parameters(self) -> None:
        self.frequencies.normal_()

    def forward(self, x: Tensor) -> Tensor:
        angles = 2 * math.pi * upcast(x)[..., None] * self.frequencies
        return torch.cat((angles.cos(), angles.sin()), -1).to(self.frequencies.dtype)


def patches(x: Tensor, side: int) -> Tensor:
    """`(N, C, H, W)` with each square of pixels as channels, after padding to whole squares."""
    x = rearrange(padded(x, side), "n c (h i) (w j) -> n h w (c i j)", i=side, j=side)
    return x.movedim(-1, 1)  # channels last, as the convolutions want them


def pixels(x: Tensor, side: int, like: Tensor) -> Tensor:
    """The inverse of `patches`, at the size of `like`."""
    x = rearrange(x, "n (c i j) h w -> n c (h i) (w j)", i=side, j=side)
    return cropped(x, like.shape[-2:])


def pixel_grid(like: Tensor) -> Tensor:
    """`(2, H, W)`: the column and the row of each pixel of `like` `(..., H, W)`, from -1 to 1."""
    rows, columns = (
        (torch.arange(1, 2 * n, 2, device=like.device) / n - 1).to(like.dtype)
        for n in like.shape[-2:]
    )
    return torch.stack(torch.broadcast_tensors(columns, rows[:, None]))


def warp(images: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    """`images` `(*B, C, H, W)`, where each pixel is read from as far away as `flow` says.

    `flow` `(*B, 2, H, W)` is in pixels, to the right and down. Beyond the edge lies the border.

    >>> flow = torch.tensor([[[0.5] * 3], [[0.0] * 3]])
    >>> warp(torch.tensor([[[1.0, 2.0, 4.0]]]), flow)
    tensor([[[1.5000, 3.0000, 4.0000]]])
    """
    if images.dim() < 3 or flow.shape != (*images.shape[:-3], 2, *images.shape[-2:]):
        raise ValueError(
            f"`flow` must be (..., 2, H, W) beside images (..., C, H, W); got {tuple(flow.shape)} "
            f"and {tuple(images.shape)}."
        )
    flow, (height, width) = upcast(fold_images(flow)), images.shape[-2:]
    column, row = pixel_grid(flow)
    grid = torch.stack((column + flow[:, 0] * (2 / width), row + flow[:, 1] * (2 / height)), -1)
    moved = F.grid_sample(fold_images(images).to(grid.dtype), grid, mode, "border", False)
    return unfold_images(moved.to(images.dtype), images)
