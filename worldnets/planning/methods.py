"""The planners."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from worldnets._base.tensors import noise_like
from worldnets.distributions.draws import draw_index
from worldnets.layers.base import as_size
from worldnets.planning.planner import Planner, Rate
from worldnets.planning.prior import Prior


@dataclass(kw_only=True)
class CEM(Planner):
    """The cross-entropy method, with PlaNet's settings (Hafner et al. 2019).

    The elites count alike, and the action is the first of their mean.

    >>> from worldnets import create_model, spaces
    >>> model = create_model("dreamer_v3", spaces.Vector(5), spaces.Discrete(3))
    >>> action, plan = CEM(model, candidates=20, elites=5)(model.initial(2))
    >>> action.shape, plan.shape
    (torch.Size([2]), torch.Size([2, 12, 3]))
    """

    horizon: int = 12
    candidates: int = 1000
    elites: int = 100
    iterations: int = 10

    _std_range = 0.0, 1.0


@dataclass(kw_only=True)
class MPPI(Planner):
    """Model-predictive path integral control, with TD-MPC2's settings (Hansen et al. 2024).

    Better elites count more, and the action is the first of one elite, drawn by its weight. The
    default horizon suits a `critic`; without one, plan further ahead.
    """

    horizon: int = 3
    candidates: int = 512
    elites: int = 64
    iterations: int = 6
    temperature: float = 0.5
    """The elites' weights are softmax(temperature * score), so higher is greedier."""
    explore: bool = False
    """Add noise of the search's final deviation to the drawn elite, as TD-MPC2 does in training."""

    _std_range = 0.05, 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"`temperature` must be positive and finite, got {self.temperature}.")

    def _weights(self, scores: Tensor) -> Tensor:
        return (self.temperature * scores.float()).nan_to_num().softmax(-1)

    def _choose(
        self,
        mean: Tensor,
        std: Tensor,
        elites: Tensor,
        scores: Tensor,
        sample: bool,
        generator: torch.Generator | None,
    ) -> tuple[Tensor, Tensor]:
        if not sample:
            return mean[..., 0, :], mean
        weights, spread = self._weights(scores), std[..., 0, :]
        index = draw_index(weights, noise_like(torch.rand, weights[..., 0], generator))
        chosen = elites[..., 0, :].take_along_dim(index[..., None, None], -2).squeeze(-2)
        if self.explore:
            chosen = chosen + spread * noise_like(torch.randn, spread, generator)
        return chosen, mean


@dataclass(kw_only=True)
class ICEM(Planner):
    """The improved cross-entropy method (Pinneri et al. 2020), which needs few candidates.

    Its noise is correlated in time, its best elites are kept, and it acts on the very best.
    """

    horizon: int = 15
    candidates: int = 200
    elites: int = 16
    iterations: int = 4
    colour: float = 2.0
    keep: float = 0.3
    """The share of the elites that compete again."""
    decay: float = 1.25
    """Each iteration has so many times fewer candidates, down to twice the elites."""

    _std_range = 0.0, 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 <= self.keep <= 1 and self.decay >= 1):
            raise ValueError(
                f"Expected 0 <= `keep` <= 1 <= `decay`, got {self.keep} and {self.decay}."
            )

    def _count(self, iteration: int) -> int:
        fewest = min(2 * self.elites + self._proposals, self.candidates)
        return max(round(self.candidates / self.decay**iteration), fewest)

    def _kept(self, elites: Tensor) -> list[Tensor]:
        return [elites[..., : math.ceil(self.keep * self.elites), :, :]]

    def _choose(
        self, mean: Tensor, std: Tensor, elites: Tensor, *_: object
    ) -> tuple[Tensor, Tensor]:
        return elites[..., 0, 0, :], elites[..., 0, :, :]


@dataclass(kw_only=True)
class GradientPlanner(ICEM):
    """`ICEM` on a few candidates, each of which first climbs its score's gradient by Adam.

    After Bharadhwaj et al. (2020). Discrete choices have no gradient, and are only drawn.
    """

    candidates: int = 16
    elites: int = 4
    iterations: int = 2
    steps: int = 10
    """Of Adam, in each iteration."""
    lr: float = 0.2
    """In units of the search's deviation."""

    def _improve(self, codes: Tensor, rate: Rate, prior: Prior, std: Tensor) -> Tensor:
        if (prior.odds > 0).all():
            return codes
        noise = torch.zeros_like(codes, requires_grad=True)
        optimizer, best = torch.optim.Adam([noise], self.lr, maximize=True), codes
        highest = torch.full_like(codes[..., 0, 0], -math.inf)
        for step in range(as_size(self.steps, "steps") + 1):
            with torch.enable_grad():
                moved = codes + std.unsqueeze(-3) * prior.correlated(noise, 0)
                scores, _ = rate(moved)
                total = scores.sum()
            best = torch.where((scores > highest)[..., None, None], moved, best)
            highest = highest.maximum(scores)
            if not total.requires_grad:
                raise ValueError("No gradient leads from the score to the actions; use wn.ICEM.")
            if step < self.steps:
                noise.grad = torch.autograd.grad(total, noise)[0].nan_to_num(0, 0, 0)
                optimizer.step()
        return best
