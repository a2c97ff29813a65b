"""Standardisation by the statistics of all the data that a model has trained on."""

import torch
from torch import Tensor, nn

from worldnets.functional import upcast
from worldnets.training.joined import joined

_WIDEST = 1024  # wider rows are a network's features, which have no stray values


class Standardizer(nn.Module):
    """`(*B, width)` to z-scores. Before the first `update` it changes nothing.

    Args:
        of: What the values are, such as a spec. `Model.adapt` keeps the statistics if that stays.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor

    of: object = None

    def __init__(self, width: int, of: object = None) -> None:
        super().__init__()
        self.of = of
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def reset_parameters(self) -> None:
        self.count.zero_()
        self.mean.zero_()
        self.variance.fill_(1)

    def update(self, x: Tensor, counts: Tensor | None = None) -> None:
        """In training, add the rows of `x`, or those under `counts` `(*B)`, of every rank."""
        if not (self.training and torch.is_grad_enabled()):
            return
        rows = upcast(x.detach()).reshape(-1, len(self.mean))
        used = (
            rows.isfinite().all(-1)
            if counts is None
            else rows.isfinite().all(-1) & counts.flatten()
        )
        rows, used = joined(rows.nan_to_num()), joined(used[:, None].to(rows.dtype))
        rows = _drawn_in(rows, used[:, 0] > 0)
        added = used.sum()
        mean = (used * rows).sum(0) / added.clamp(min=1)
        variance = (used * (rows - mean).square()).sum(0) / added.clamp(min=1)
        self.count.add_(added.long())
        weight = added / self.count.clamp(min=1)
        between = weight * (1 - weight) * (mean - self.mean).square()
        self.variance.copy_(upcast(self.variance).lerp(variance, weight) + between)
        self.mean.copy_(upcast(self.mean).lerp(mean, weight))

    def forward(self, x: Tensor) -> Tensor:
        # A value that has never varied keeps its units.
        varies = self.variance > 1e-12 * (1 + self.mean.square())
        return ((x - self.mean) * torch.where(varies, self.variance, 1).rsqrt()).to(x.dtype)


def _drawn_in(rows: Tensor, used: Tensor) -> Tensor:
    """`(N, width)`, with no value ten times as far out as the others, which would set the scale."""
    if len(rows) < 50 or rows.shape[1] > _WIDEST:
        return rows
    ordered = rows.where(used[:, None], rows[used.byte().argmax(0, keepdim=True)]).sort(0).values
    low, high = ordered[len(rows) // 50], ordered[-1 - len(rows) // 50]
    reach = torch.where(high > low, 10 * (high - low), torch.inf)
    return rows.clamp(low - reach, high + reach)
