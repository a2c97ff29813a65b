"""Dreamer's critic."""

import copy
from typing import Any

import torch
from torch import Tensor

from worldnets._base.tensors import Array
from worldnets.agents.arguments import Preset, network_arguments, preset_arguments
from worldnets.core.saveable import Saveable
from worldnets.distributions.discrete import Bernoulli
from worldnets.distributions.regression import Regression, TwoHot
from worldnets.init import Scheme
from worldnets.layers.base import as_size
from worldnets.layers.factories import ModuleType
from worldnets.layers.heads import Output, ScalarHead
from worldnets.layers.mlp import Activation, Norm
from worldnets.spaces.values import as_tensor
from worldnets.training.parameters import polyak_update


class Critic(Saveable):
    """DreamerV3's critic: a `ScalarHead`, and a slow copy of it that steadies its training.

    Args:
        input_dim, output, units, layers, bins, init: As for `ScalarHead`.
        slow_rate: How far each `update_slow` moves the copy.
        norm, activation: Classes, or their names in a preset.

    Attributes:
        value: The head that learns.
        slow: Its moving average, which takes no gradients. `slow.predict` gives target values.
        arguments: As for `Actor`.

    Shape: `(*B, input_dim)` to `(*B, bins)` two-hot logits, or for "gaussian" to `(*B)`.

    >>> critic, features = Critic(8), torch.ones(2, 8)
    >>> critic.predict(features).mean.tolist()
    [0.0, 0.0]
    >>> critic.loss(features, torch.tensor([3.0, -1.0])).mean().backward()
    >>> critic.update_slow()  # after each step of the optimiser
    """

    _training_settings = "slow_rate", "init"
    _editable = ("slow_rate",)

    def __init__(
        self,
        input_dim: int,
        output: Output = "two_hot",
        *,
        units: int = 256,
        layers: int = 3,
        bins: int = 255,
        slow_rate: float = 0.02,
        norm: ModuleType | Norm = "rms",
        activation: ModuleType | Activation = "silu",
        init: Scheme = "normal_in",
    ) -> None:
        super().__init__()
        if output not in ("two_hot", "symlog_two_hot", "gaussian"):
            raise ValueError(
                f"`output` must be two_hot, symlog_two_hot or gaussian; got {output!r}."
            )
        if not 0 < slow_rate <= 1:
            raise ValueError(f"`slow_rate` must be above 0 and at most 1, got {slow_rate}.")
        style, named = network_arguments(input_dim, units, layers, norm, activation, init)
        self.input_dim = int(input_dim)
        self.slow_rate = float(slow_rate)
        bins = as_size(bins, "bins", 2)
        self.arguments = {**named, "output": output, "bins": bins, "slow_rate": self.slow_rate}
        self.value = ScalarHead(input_dim, output, units=units, layers=layers, bins=bins, **style)
        self.slow = copy.deepcopy(self.value).requires_grad_(False)

    @classmethod
    def from_preset(cls, config: Preset, **changes: Any) -> "Critic":
        """As `Actor.from_preset`, with the output and the bins of the preset's reward head."""
        return cls(**preset_arguments(config) | changes)

    def reset_parameters(self) -> None:
        self.value.reset_parameters()
        self.slow.load_state_dict(self.value.state_dict())

    def forward(self, features: Tensor) -> Tensor:
        return self.value(features)

    def predict(self, features: Tensor) -> TwoHot | Regression | Bernoulli:
        """A distribution over `(*B)` returns, with `.mean` and `.loss(target)`."""
        return self.value.predict(features)

    def loss(self, features: Tensor, returns: Array, *, slow_weight: float = 1.0) -> Tensor:
        """`(*B)`: the loss on fixed `returns`, plus `slow_weight` times that on the slow value."""
        prediction = self.predict(features)
        loss = prediction.loss(as_tensor(returns, label="`returns`").detach())
        if not slow_weight:
            return loss
        with torch.no_grad():
            slow = self.slow.predict(features).mean
        return loss + slow_weight * prediction.loss(slow)

    def update_slow(self) -> None:
        """Move `slow` toward `value` by the share `slow_rate`."""
        polyak_update(self.value, self.slow, self.slow_rate)
