"""Standardisation by the statistics of all the data that a model has trained on."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldnets.functional import upcast
from worldnets.training.joined import joined

_FARTHEST = 10.0  # deviations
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

    @property
    def deviation(self) -> Tensor:
        """`(width)`. A value that has never varied keeps its units."""
        return torch.where(
            self.variance > 1e-12 * (1 + self.mean.square()), self.variance, 1
        ).sqrt()

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.deviation).to(x.dtype)


def _drawn_in(rows: Tensor, used: Tensor) -> Tensor:
    """`(N, width)`, with no value ten times as far out as the others, which would set the scale."""
    if len(rows) < 50 or rows.shape[1] > _WIDEST:
        return rows
    ordered = rows.where(used[:, None], rows[used.byte().argmax(0, keepdim=True)]).sort(0).values
    low, high = ordered[len(rows) // 50], ordered[-1 - len(rows) // 50]
    reach = torch.where(high > low, 10 * (high - low), torch.inf)
    return rows.clamp(low - reach, high + reach)


class Whitening(NamedTuple):
    """A `Whitener` whose statistics are set."""

    mean: Tensor  # (width)
    matrix: Tensor  # (width, 2 width)
    limit: float = _FARTHEST

    def __call__(self, x: Tensor) -> Tensor:
        return ((x - self.mean) @ self.matrix).to(x.dtype).clamp(-self.limit, self.limit)


class Whitener(Standardizer):
    """`(*B, width)` to z-scores, followed by what is new in each, given those before it.

    The second half shows small differences between large inputs, as of a target and its joint.
    """

    correlation: Tensor
    whitening: Tensor

    def __init__(self, width: int, of: object = None) -> None:
        super().__init__(width, of)
        self.register_buffer("correlation", torch.eye(width))
        self.register_buffer("whitening", torch.eye(width))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.eye_(self.correlation)
        nn.init.eye_(self.whitening)

    def update(self, x: Tensor, counts: Tensor | None = None) -> None:
        if not (self.training and torch.is_grad_enabled()):
            return
        before = self.count.clone()
        super().update(x, counts)
        z = upcast(super().forward(x.detach())).nan_to_num().clamp(-_FARTHEST, _FARTHEST)
        z = joined((z if counts is None else z * counts[..., None]).flatten(0, -2))
        added, identity = self.count - before, torch.eye(len(self.mean), device=z.device)
        with torch.autocast(z.device.type, enabled=False) if not z.is_meta else nullcontext():
            # Early batches were scored by statistics that have moved since, so they count less.
            rate = (4 * added / self.count.clamp(min=1)).clamp(max=1)
            correlation = upcast(self.correlation).lerp(z.T @ z / added.clamp(min=1), rate)
            root = torch.linalg.cholesky_ex(correlation + 1e-3 * identity).L
            self.whitening.copy_(
                torch.linalg.solve_triangular(root, identity.to(root), upper=False)
            )
        self.correlation.copy_(correlation)

    def fixed(self) -> Whitening:
        """`forward` at the present statistics, which is quicker to call many times."""
        deviation = self.deviation
        both = torch.cat((torch.diag(1 / deviation), self.whitening.T / deviation[:, None]), 1)
        return Whitening(self.mean, both)

    def forward(self, x: Tensor) -> Tensor:
        return self.fixed()(x)
