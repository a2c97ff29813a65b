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
    pad, count = as_size(pad, "pad", 0), math.prod(images.shape[:-3])
    draws = noise_like(torch.rand, images.new_empty(2, count, dtype=torch.float32), generator)
    down, right = ((draws * (2 * pad + 1)).long() - pad)[..., None, None]
    pixels, (height, width) = images.movedim(-3, -1), images.shape[-2:]
    frames, rows, columns = (torch.arange(n, device=images.device) for n in (count, height, width))
    rows = frames[:, None, None] * height + (rows[:, None] + down).clamp(0, height - 1)
    sources = rows * width + (columns + right).clamp(0, width - 1)
    return (
        pixels.flatten(0, -2).index_select(0, sources.flatten()).view(pixels.shape).movedim(-1, -3)
    )
