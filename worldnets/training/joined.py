"""The batch of all ranks, for losses that compare the rows of a batch."""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from worldnets.training.ranks import Ranks, is_distributed


class _Sum(torch.autograd.Function):
    """The sum over ranks, whose gradient is again the sum over ranks."""

    @staticmethod
    def forward(_: object, x: Tensor) -> Tensor:
        return Ranks().sum(x)

    @staticmethod
    def backward(_: object, *grads: Tensor) -> Tensor:
        return Ranks().sum(grads[0])


def joined(x: Tensor) -> Tensor:
    """`(N, ...)` to the rows of every rank, if `x` is on its way to a gradient under DDP.

    A loss on the result is the same on all ranks, and DDP's mean of its gradients is that of one
    process on the joined batch. Without gradients, as when one rank validates, `x` stays as it is.
    """
    return _joined(x)[0]


def on_joined(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """This rank's rows of `function(joined(x))`."""
    rows, start = _joined(x)
    return function(rows)[start : start + len(x)]


def _joined(x: Tensor) -> tuple[Tensor, int]:
    if not (torch.is_grad_enabled() and is_distributed()) or dist.get_world_size() == 1:
        return x, 0
    ranks = Ranks()
    counts = ranks.gather(len(x), x.device)
    before, after = sum(counts[: ranks.rank]), sum(counts[ranks.rank + 1 :])
    return _Sum.apply(F.pad(x, (0, 0) * (x.dim() - 1) + (before, after))), before
