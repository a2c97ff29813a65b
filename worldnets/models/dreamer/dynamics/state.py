"""The states of the built-in dynamics. `State` describes their methods."""

from typing import NamedTuple

import torch
from torch import Tensor

from worldnets._base.states import expand, map_tensors, moved, select
from worldnets.layers.base import Carry
from worldnets.models.dreamer.dynamics.protocol import Index
from worldnets.spaces.values import Device


class RSSMState(NamedTuple):
    """The deterministic `deter` `(*B, D)` and the flat stochastic `stoch` `(*B, S)`."""

    deter: Tensor
    stoch: Tensor

    @property
    def features(self) -> Tensor:
        """`(*B, D + S)`: what decoders and heads read."""
        return torch.cat((self.deter, self.stoch), -1)

    def select(self, *index: Index) -> "RSSMState":
        return select(self, *index)

    def expand(self, count: int) -> "RSSMState":
        return expand(self, self.deter.dim() - 1, count)

    def to(self, device: Device = None, dtype: torch.dtype | None = None) -> "RSSMState":
        return moved(self, device, dtype)

    def detach(self) -> "RSSMState":
        return map_tensors(lambda x: x.detach(), self)


class CarriedState(NamedTuple):
    """An `RSSMState` with a `carry`: further tensors `(*B, ...)` that only the core reads."""

    deter: Tensor
    stoch: Tensor
    carry: Carry

    @property
    def features(self) -> Tensor:
        """`(*B, D + S)`: what decoders and heads read."""
        return torch.cat((self.deter, self.stoch), -1)

    def select(self, *index: Index) -> "CarriedState":
        return select(self, *index)

    def expand(self, count: int) -> "CarriedState":
        return expand(self, self.deter.dim() - 1, count)

    def to(self, device: Device = None, dtype: torch.dtype | None = None) -> "CarriedState":
        return moved(self, device, dtype)

    def detach(self) -> "CarriedState":
        return map_tensors(lambda x: x.detach(), self)
