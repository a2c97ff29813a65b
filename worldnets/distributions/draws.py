"""Differentiable draws, as functions of given noise. Without noise, each gives the mode."""

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets._base.tensors import one_hot
from worldnets._base.twins import has_twin
from worldnets.functional import upcast

_VECTOR_WIDTH = 16  # a CPU's softmax over a shorter last axis is up to nine times slower


def mixed_probs(logits: Tensor, unimix: float) -> Tensor:
    """The float32 softmax over the last axis, with a share `unimix` spread evenly."""
    logits = upcast(logits)
    is_short = logits.dim() > 1 and logits.shape[-1] < _VECTOR_WIDTH
    if is_short and logits.is_cpu and not torch.compiler.is_compiling():
        probs = logits.mT.softmax(-2).mT.contiguous()
    else:
        probs = logits.softmax(-1)
    return probs * (1 - unimix) + unimix / logits.shape[-1] if unimix else probs


def draw_index(probs: Tensor, noise: Tensor | None, has_zeros: bool = True) -> Tensor:
    """`(*B, K)` to `(*B)`: the first class whose cumulative sum reaches 1 - `noise`."""
    if noise is None:
        return probs.argmax(-1)
    cumulative = probs.detach().cumsum(-1)
    if not has_zeros:
        return (cumulative < (1 - noise[..., None]) * cumulative[..., -1:]).sum(-1)
    # A parallel sum can rise by rounding even at a class of probability 0, so those are struck out.
    cumulative = torch.where(probs > 0, cumulative, -1)
    level = (1 - noise[..., None]) * cumulative.amax(-1, keepdim=True)
    return (cumulative >= level).to(probs.dtype).argmax(-1)


@has_twin
def draw_one_hot(logits: Tensor, noise: Tensor | None, unimix: float) -> Tensor:
    """`(*B, K)` one-hot draws at uniform `noise` `(*B)`, with the probabilities' gradient."""
    probs = mixed_probs(logits, unimix)
    hard = one_hot(draw_index(probs, noise, not unimix), probs.shape[-1], probs.dtype)
    return hard + (probs - probs.detach())


def gaussian_moments(params: Tensor, min_std: float) -> tuple[Tensor, Tensor]:
    """`(*B, 2, S)` to the mean and the standard deviation, both `(*B, S)`."""
    mean, spread = upcast(params).unbind(-2)
    return mean, F.softplus(spread) + min_std


@has_twin
def draw_gaussian(params: Tensor, noise: Tensor | None, min_std: float) -> Tensor:
    """`(*B, 2, S)` to `(*B, S)`, at standard normal `noise`."""
    mean, std = gaussian_moments(params, min_std)
    return mean if noise is None else mean + std * noise
