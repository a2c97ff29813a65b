"""The two planners, which differ in how they weigh their elites."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from worldnets._base.tensors import noise_like
from worldnets.distributions.draws import draw_index
from worldnets.planning.planner import Planner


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

    def _weights(self, scores: Tensor) -> Tensor:
        return torch.where(scores.isfinite(), 0, scores.float()).nan_to_num().softmax(-1)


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
    ) -> Tensor:
        if not sample:
            return mean
        weights = self._weights(scores)
        index = draw_index(weights, noise_like(torch.rand, weights[..., 0], generator))
        chosen = elites.take_along_dim(index[..., None, None], -2).squeeze(-2)
        return chosen + std * noise_like(torch.randn, std, generator) if self.explore else chosen
