"""Gaussian distributions."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from worldnets._base.tensors import Array, noise_like
from worldnets.distributions.events import as_value, check_family, sum_event
from worldnets.functional import upcast

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True, eq=False)
class DiagGaussian:
    """Independent normals with `mean` `(*B, *event)` and a `std` that broadcasts against it.

    `log_prob`, `entropy` and `kl` are summed over the last `event_dims` axes.
    """

    mean: Tensor
    std: Tensor
    _: KW_ONLY
    event_dims: int = 1

    def _moments(self) -> tuple[Tensor, Tensor]:
        mean, std = torch.broadcast_tensors(upcast(self.mean), upcast(self.std))
        return mean, std

    @property
    def mode(self) -> Tensor:
        """The mean."""
        return self.mean

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        """One reparameterised draw: gradients reach `mean` and `std`."""
        mean, std = self._moments()
        return mean + std * noise_like(torch.randn, mean, generator)

    def log_prob(self, value: Array) -> Tensor:
        """`(*B, *event)` to `(*B)`."""
        mean, std = self._moments()
        z = (as_value(value, mean, tuple(mean.shape)).to(mean.dtype) - mean) / std
        return sum_event(-0.5 * z.square() - std.log() - HALF_LOG_2PI, self.event_dims)

    def loss(self, target: Array) -> Tensor:
        """The negative log-likelihood, `(*B)`."""
        return -self.log_prob(target)

    def entropy(self) -> Tensor:
        """`(*B)`, in nats."""
        return sum_event(0.5 + HALF_LOG_2PI + self._moments()[1].log(), self.event_dims)

    def kl(self, other: "DiagGaussian") -> Tensor:
        """KL(self, other), `(*B)`."""
        check_family(self, other)
        (mean, std), (other_mean, other_std) = self._moments(), other._moments()
        ratio, shift = std / other_std, (mean - other_mean) / other_std
        return sum_event(0.5 * (ratio.square() + shift.square() - 1) - ratio.log(), self.event_dims)
