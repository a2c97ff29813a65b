"""Muon (Jordan et al. 2024): momentum whose singular values are all pushed towards 1."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from worldnets._base.private import each
from worldnets.functional import upcast
from worldnets.training.laprop import LaProp

_QUINTIC = 3.4445, -4.775, 2.0315  # Jordan's: five rounds take most singular values to 0.7 ... 1.2


def orthogonalize(*stacks: Tensor) -> list[Tensor]:
    """Each `(G, M, N)` with the same singular vectors, and singular values near 1. They share M."""
    # The squares of a vanishing gradient underflow, and too small a norm makes the rounds diverge.
    scaled = [x / x.abs().amax((1, 2), keepdim=True).clamp(min=1e-30) for x in stacks]
    gram = torch.cat([x @ x.mT for x in scaled])
    squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None].clamp(min=1)
    # Each round multiplies x by a polynomial of x x^T, so only (M, M) matrices need to take part.
    (a, b, c), gram, total = _QUINTIC, gram / squared_norm, torch.empty(0)
    for rounds_left in reversed(range(5)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        total = factor / squared_norm.sqrt() if rounds_left == 4 else factor.bmm(total)
        if rounds_left:
            gram = factor.bmm(gram).bmm(factor)
    return list(map(torch.bmm, total.split([x.shape[0] for x in scaled]), scaled))


def _lying(x: Tensor) -> Tensor:
    """A view of a contiguous weight as `(G, M, N)`, with M at most N."""
    blocks = x if x.dim() == 3 else x.flatten(1)[None]
    return blocks.mT if blocks.shape[1] > blocks.shape[2] else blocks


class Muon(LaProp):
    """Muon for matrices, `(blocks, in, out)` weights and convolutions; LaProp for the rest.

    A constant background fills a few directions of each gradient, and under LaProp they drown the
    rest for a long time. Here every direction learns at one rate. `torch.optim.Muon` takes no
    convolutions or blocks, and works in bfloat16, which many CPUs emulate slowly.

    Args:
        params: Parameters. The first group holds the matrices, and the second the vectors.
        lr: About how far an entry of a matrix moves in a step. Vectors get six times that.
        warmup: The rate rises over this many steps.
        weight_decay: Of the matrices, decoupled, as in AdamW.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1.5e-3,
        *,
        warmup: int = 20,
        weight_decay: float = 0.0,
    ) -> None:
        if not 0 <= weight_decay < math.inf:
            raise ValueError(f"`weight_decay` must be finite and 0 or more, got {weight_decay}.")
        weights = list(params)
        matrices = {"params": [x for x in weights if x.dim() > 1], "orthogonal": True}
        matrices |= {"weight_decay": weight_decay}
        vectors = {"params": [x for x in weights if x.dim() < 2], "lr": 6 * lr}
        super().__init__([matrices, vectors], lr, (0.9, 0.99), warmup=warmup)

    def _steps(
        self,
        group: dict[str, Any],
        weights: list[Tensor],
        raw: list[Tensor],
        lengths: Tensor,
        done: Tensor,
        finite: Tensor,
    ) -> tuple[list[Tensor], Tensor]:
        if not group.get("orthogonal"):
            return super()._steps(group, weights, raw, lengths, done, finite)
        momenta, beta = [self.state[weight]["exp_avg"] for weight in weights], group["betas"][0]
        grads = [torch.where(finite, upcast(x), mean) for x, mean in zip(raw, momenta, strict=True)]
        each("lerp_", momenta, grads, 1 - beta)
        each("lerp_", grads, momenta, beta)
        grads = [x.contiguous() for x in grads]
        alike = defaultdict(list)  # matrices of one height share their products
        for blocks in (_lying(x) for x in grads if x.numel()):
            alike[blocks.shape[1]].append(blocks)
        for stacks in alike.values():
            for blocks, step in zip(stacks, orthogonalize(*stacks), strict=True):
                blocks.copy_(step * blocks.shape[2] ** 0.5)
        if decay := group.get("weight_decay"):
            each("add_", grads, [upcast(x) for x in weights], alpha=decay)
        return grads, torch.ones_like(done)
