"""Objectives on the encoder's output, which can stand in for a decoder. Each is one scalar."""

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets._base.tensors import noise_like
from worldnets.functional import upcast
from worldnets.layers.base import Composite, as_size, check_width
from worldnets.layers.linear import Linear
from worldnets.objectives.context import Context, blank_context
from worldnets.training.joined import joined


class _Projecting(Composite):
    """Compares one linear map of the features with the embedding, which is held fixed."""

    def __init__(self, feature_dim: int, embed_dim: int) -> None:
        super().__init__()
        widths = as_size(feature_dim, "feature_dim"), as_size(embed_dim, "embed_dim")
        self.projection = Linear(*widths, bias=False)

    def _pair(self, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Both `(B T, embed_dim)`, over all ranks, and `(B T, 1)`: which of those rows count."""
        check_width(self, context.features, self.projection.in_features, "features")
        check_width(self, context.embed, self.projection.out_features, "an embedding")
        projected, embed = self.projection(context.features), context.embed.detach()
        rows = torch.cat((upcast(projected), upcast(embed), context.seen[..., None]), -1)
        projected, embed, seen = joined(rows.flatten(0, -2)).split([*[embed.shape[-1]] * 2, 1], -1)
        return projected, embed.detach(), seen > 0

    def _example_inputs(self) -> tuple[object, ...]:
        embed, features = (self._zeros((2, width)) for width in self.projection.weight.shape)
        return (blank_context(features, embed, features),)


class RedundancyReduction(_Projecting):
    """R2-Dreamer's loss, after Barlow Twins (Zbontar et al. 2021).

    Over a batch, each projected dimension should correlate with its own dimension of the
    embedding, and with no other.

    Args:
        feature_dim, embed_dim: The model's.
        off_diagonal: The weight of the correlations with other dimensions.
    """

    loss_weight = 0.05

    def __init__(self, feature_dim: int, embed_dim: int, off_diagonal: float = 5e-4) -> None:
        super().__init__(feature_dim, embed_dim)
        self.off_diagonal = off_diagonal

    def forward(self, context: Context) -> Tensor:
        *pair, seen = self._pair(context)
        projected, embed = (_standardized(x, seen) for x in pair)
        correlation = upcast(projected.T @ embed) / seen.sum().clamp(min=1)
        own = correlation.diagonal()
        others = correlation.square().sum() - own.square().sum()
        return torch.where(seen.any(), (own - 1).square().sum() + self.off_diagonal * others, 0)


def _standardized(x: Tensor, seen: Tensor) -> Tensor:
    """Each column. Unlike `torch.std`, a norm has a gradient where a column is constant."""
    count = seen.sum().to(x.dtype)
    centred = (x - x.where(seen, 0).sum(0) / count.clamp(min=1)).where(seen, 0)
    deviation = torch.linalg.vector_norm(centred, dim=0) * (count - 1).clamp(min=1).rsqrt()
    return centred / (deviation + 1e-8)


class InfoNCE(_Projecting):
    """The contrastive loss (van den Oord et al. 2018): each row picks out its own embedding.

    Args:
        feature_dim, embed_dim: The model's.
    """

    loss_weight = 1.0

    def forward(self, context: Context) -> Tensor:
        projected, embed, seen = self._pair(context)
        picked = F.log_softmax(upcast(projected @ embed.T).where(seen.T, -1e30), -1).diagonal()
        return -picked.where(seen[:, 0], 0).sum() / seen.sum().clamp(min=1)


class SIGReg(Composite):
    """Pulls each step's batch of embeddings toward a standard normal (Balestriero and LeCun 2025).

    Along random directions, it compares their characteristic function with the normal's. Normal
    embeddings give about 1.05, and collapsed ones 0.4 times the batch size. It only keeps them
    spread out, so use it beside a loss that predicts.

    Args:
        directions: Drawn anew in each call.
        knots: The points from 0 to 3 at which the functions are compared.
    """

    loss_weight = 0.09

    def __init__(self, directions: int = 1024, knots: int = 17) -> None:
        super().__init__()
        self.directions, self.knots = as_size(directions, "directions"), as_size(knots, "knots", 2)

    def forward(self, context: Context) -> Tensor:
        return self.of(context.embed, generator=context.generator, seen=context.seen)

    def of(
        self,
        embed: Tensor,
        sample: bool = True,
        generator: torch.Generator | None = None,
        seen: Tensor | None = None,
    ) -> Tensor:
        """The loss on the `seen` of `embed` `(B, T, E)`. `sample=False` takes fixed directions."""
        if 0 in embed.shape:
            return upcast(embed).sum()
        like = upcast(embed.new_empty(embed.shape[-1], self.directions))
        if sample:
            return self.along(embed, noise_like(torch.randn, like, generator), seen)
        # The sines of squares have no pattern that embeddings could follow.
        fixed = torch.arange(1, like.numel() + 1).double().square().sin()
        return self.along(embed, fixed.view_as(like).to(like), seen)

    def along(self, embed: Tensor, directions: Tensor, seen: Tensor | None = None) -> Tensor:
        """The loss on the embeddings of all ranks, along the columns of `directions` `(E, D)`."""
        seen = torch.ones_like(embed[..., :1]).bool() if seen is None else seen[..., None]
        rows = joined(torch.cat((upcast(embed).where(seen, 0), seen), -1))
        embed, count = rows[..., :-1], rows[..., -1:, None].detach().sum(0)
        directions = F.normalize(directions, dim=0)
        t = torch.linspace(0, 3, self.knots, device=embed.device, dtype=embed.dtype)
        normal, angles = (-t.square() / 2).exp(), upcast(embed @ directions)[..., None] * t
        unseen = embed.shape[0] - count  # each has added a cosine of 1
        cos = (angles.cos().sum(0) - unseen) / count.clamp(min=1)
        sin = angles.sin().sum(0) / count.clamp(min=1)
        error = (cos - normal).square() + sin.square()
        # Twice the integral from 0, since the error is even in t.
        return 2 * torch.trapezoid(count * normal * error, t).mean()
