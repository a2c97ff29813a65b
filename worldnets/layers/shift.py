"""Random shifts of images."""

import math

import torch
from torch import Tensor

from worldnets._base.tensors import noise_like
from worldnets.layers.base import as_size


def random_shift(images: Tensor, pad: int = 3, generator: torch.Generator | None = None) -> Tensor:
    """Move each of `(*B, C, H, W)` by up to `pad` pixels, repeating its edge, as DrQ does.

    It takes any dtype, so raw pixels can move before they are scaled.

    >>> random_shift(torch.ones(2, 3, 8, 8, dtype=torch.uint8)).unique()
    tensor([1], dtype=torch.uint8)
    """
    if images.dim() < 3:
        raise ValueError(f"random_shift expects shape (..., C, H, W), got {tuple(images.shape)}.")
    pad, lead = as_size(pad, "pad", 0), images.shape[:-3]
    draws = noise_like(
        torch.rand, images.new_empty(2, math.prod(lead), dtype=torch.float32), generator
    )
    down, right = ((draws * (2 * pad + 1)).long() - pad).reshape(2, *lead, 1, 1, 1)
    height, width = (torch.arange(side, device=images.device) for side in images.shape[-2:])
    rows = (height[:, None] + down).clamp(0, len(height) - 1)
    columns = (width + right).clamp(0, len(width) - 1)
    pixels, sources = images.flatten(-2), (rows * len(width) + columns).flatten(-2)
    return pixels.gather(-1, sources.expand_as(pixels)).view(images.shape)
