"""The batch of all ranks, for losses that compare the rows of a batch."""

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
    if not (torch.is_grad_enabled() and is_distributed()) or dist.get_world_size() == 1:
        return x
    ranks = Ranks()
    counts = ranks.gather(len(x), x.device)
    around = sum(counts[: ranks.rank]), sum(counts[ranks.rank + 1 :])
    return _Sum.apply(F.pad(x, (0, 0) * (x.dim() - 1) + around))
