"""Dreamer's transforms of numbers: symlog, two-hot codes and the KL floor."""

from typing import Literal

import torch
from torch import Tensor

__all__ = ["floor_kl", "symexp", "symlog", "two_hot", "two_hot_bins", "two_hot_mean"]


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which losses and draws are computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def upcast(x: Tensor) -> Tensor:
    """float64 stays; everything else becomes float32."""
    return x if x.dtype == torch.float64 else x.float()


def _sign(x: Tensor) -> Tensor:
    # Never 0, unlike torch.sign, which would zero the gradient at the origin.
    return 1 - 2 * (x < 0).to(x.dtype)


def symlog(x: Tensor) -> Tensor:
    """sign(x) log(1 + |x|), with gradient 1 at 0.

    >>> symlog(torch.tensor([-1000.0, 0.0, 1.0]))
    tensor([-6.9088,  0.0000,  0.6931])
    """
    x = x if x.is_floating_point() else x.float()
    sign = _sign(x)
    return sign * torch.log1p(sign * x)


def symexp(x: Tensor) -> Tensor:
    """The inverse of `symlog`, with gradient 1 at 0."""
    x = x if x.is_floating_point() else x.float()
    sign = _sign(x)
    return sign * torch.expm1(sign * x)


def two_hot_bins(
    count: int = 255,
    space: Literal["raw", "symlog"] = "raw",
    limit: float = 20.0,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`(count,)` mirrored bins: an even grid on [-limit, limit], or for "raw" its symexp."""
    if space not in ("raw", "symlog"):
        raise ValueError(f"`space` must be 'raw' or 'symlog', got {space!r}.")
    if count < 2:
        raise ValueError(f"A two-hot code needs at least 2 bins, got {count}.")
    steps = torch.arange(1 - count, count, 2, device=device, dtype=dtype)
    grid = steps * limit / (count - 1)
    return symexp(grid) if space == "raw" else grid


def two_hot_neighbours(x: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and weights, both `(*B, 2)`, of the sorted `bins` on either side of `x` `(*B)`."""
    x = x.to(bins.dtype).clamp(bins[0], bins[-1])[..., None]
    below = torch.bucketize(x.contiguous(), bins[1:-1], right=True)
    low, high = bins[below], bins[below + 1]
    weights = torch.cat((high - x, x - low), -1) / (high - low)
    return torch.cat((below, below + 1), -1), weights


def two_hot(x: Tensor, bins: Tensor) -> Tensor:
    """`(*B)` to `(*B, bins)` weights whose mean is `x`. Values beyond the ends are clipped.

    >>> two_hot(torch.tensor(0.25), torch.tensor([-1.0, 0.0, 1.0]))
    tensor([0.0000, 0.7500, 0.2500])
    """
    index, weights = two_hot_neighbours(x, bins)
    return weights.new_zeros(*x.shape, len(bins)).scatter(-1, index, weights)


def two_hot_mean(probs: Tensor, bins: Tensor) -> Tensor:
    """`(*B, bins)` to `(*B)`: the mean over mirrored `bins`, exactly 0 for symmetric `probs`."""
    half = len(bins) // 2
    # Outer bins reach 5e8, so a plain sum leaves rounding errors near 1; differences cancel first.
    differences = probs[..., -half:] - probs[..., :half].flip(-1)
    return (differences * bins[-half:]).sum(-1)


def floor_kl(
    kl: Tensor,
    free_nats: float,
    over: Literal["step", "mean"] = "step",
    *,
    mean: Tensor | None = None,
) -> Tensor:
    """Floor each value of `kl` (DreamerV3), or its mean (V1, V2). The shape is kept.

    `mean` stands in for `kl.mean()`, where only some steps count, or those of other ranks too.

    >>> kl = torch.tensor([0.5, 3.0])
    >>> floor_kl(kl, 1.0).mean(), floor_kl(kl, 1.0, "mean").mean()
    (tensor(2.), tensor(1.7500))
    """
    if over not in ("step", "mean"):
        raise ValueError(f"`over` must be 'step' or 'mean', got {over!r}.")
    level = kl if over == "step" else kl.mean() if mean is None else mean
    return torch.where(level < free_nats, free_nats, kl)
