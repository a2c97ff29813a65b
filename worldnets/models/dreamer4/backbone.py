"""What the tokenizer and the dynamics share."""

from typing import TypedDict

import torch
from torch import Tensor, nn


class Backbone(TypedDict, total=False):
    """The keywords of `SpaceTimeTransformer`."""

    layers: int
    heads: int
    kv_heads: int | None
    time_every: int
    window: int
    soft_cap: float | None


class Slots(nn.Embedding):
    """One learned vector of unit variance for each token of a frame, which tells it its role."""

    def forward(self, tokens: Tensor) -> Tensor:
        """Adds them to `(*B, n, width)`. Slots beyond those n stand alone, after them."""
        blanks = len(self.weight) - tokens.shape[-2]
        return torch.nn.functional.pad(tokens, (0, 0, 0, blanks)) + self.weight


def plain(**sizes: int) -> dict[str, int]:
    """For a checkpoint, whose JSON cannot hold NumPy's integers."""
    return {name: int(size) for name, size in sizes.items()}


def check_latents(module: nn.Module, latents: Tensor, shape: tuple[int, int]) -> None:
    """Raise unless `latents` is `(*B, T, *shape)`."""
    if latents.dim() < 3 or latents.shape[-2:] != shape:
        raise ValueError(
            f"{type(module).__name__} expects latents of shape (..., T, {shape[0]}, {shape[1]}), "
            f"got {tuple(latents.shape)}. Build it with the tokenizer's `latent_shape`."
        )
