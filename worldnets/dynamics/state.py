"""The states of the built-in dynamics. `State` describes their methods."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from worldnets._private import pytree
from worldnets.dynamics.protocol import Index
from worldnets.layers.base import Carry
from worldnets.spaces.values import Device

Tree = TypeVar("Tree")


def map_tensors(function: Callable[..., Tensor], tree: Tree, *others: Tree) -> Tree:
    """`function` of each tensor of `tree`, and of those in the same place in `others`."""
    return pytree.tree_map(function, tree, *others)


def _expand(x: Tensor, axis: int, count: int) -> Tensor:
    return x.unsqueeze(axis).expand(*x.shape[:axis], count, *x.shape[axis:])


def _move(x: Tensor, device: Device, dtype: torch.dtype | None) -> Tensor:
    return x.to(device, dtype if x.is_floating_point() else None)


class RSSMState(NamedTuple):
    """The deterministic `deter` `(*B, D)` and the flat stochastic `stoch` `(*B, S)`."""

    deter: Tensor
    stoch: Tensor

    @property
    def features(self) -> Tensor:
        """`(*B, D + S)`: what decoders and heads read."""
        return torch.cat((self.deter, self.stoch), -1)

    def select(self, *index: Index) -> "RSSMState":
        return map_tensors(lambda x: x[index], self)

    def expand(self, count: int) -> "RSSMState":
        return map_tensors(lambda x: _expand(x, self.deter.dim() - 1, count), self)

    def to(self, device: Device = None, dtype: torch.dtype | None = None) -> "RSSMState":
        return map_tensors(lambda x: _move(x, device, dtype), self)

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
        return map_tensors(lambda x: x[index], self)

    def expand(self, count: int) -> "CarriedState":
        return map_tensors(lambda x: _expand(x, self.deter.dim() - 1, count), self)

    def to(self, device: Device = None, dtype: torch.dtype | None = None) -> "CarriedState":
        return map_tensors(lambda x: _move(x, device, dtype), self)

    def detach(self) -> "CarriedState":
        return map_tensors(lambda x: x.detach(), self)
