"""What a `WorldModel` needs of its dynamics."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from worldnets.core.model import Draw
from worldnets.spaces.values import Device

Index = int | slice | Tensor | list[int] | None


class State(Protocol):
    """A named tuple, or another pytree, of tensors that share their leading dimensions `*B`."""

    @property
    def deter(self) -> Tensor:
        """`(*B, D)`: what follows from the past alone."""

    @property
    def stoch(self) -> Tensor:
        """`(*B, S)`: what was drawn at this step."""

    @property
    def features(self) -> Tensor:
        """`(*B, D + S)`: what decoders and heads read."""

    def select(self, *index: Index) -> Self:
        """Index the leading axes: `select(rows)`, or `select(slice(None), t)` for one step."""

    def expand(self, count: int) -> Self:
        """`(*B)` to `(*B, count)`: each row `count` times, without copying."""

    def to(self, device: Device = None, dtype: torch.dtype | None = None) -> Self:
        """Move every tensor, and cast those that are floats."""

    def detach(self) -> Self:
        """The same state, cut from its graph, to carry into the next batch."""


class LatentDistribution(Protocol):
    """A prior or a posterior."""

    def kl(self, other: Self) -> Tensor:
        """KL(self, other), `(*B)`."""


class Filtered(NamedTuple):
    """What `Dynamics.filter` infers from `(*B, T)` rows."""

    states: State
    """The posterior states, `(*B, T)`. They hold only what gives the features."""
    last: State
    """The whole state after the last row, `(*B)`, from which to go on."""
    prior: Tensor
    """Parameters `(*B, T, ...)`, for `Dynamics.distribution`."""
    posterior: Tensor


class Dynamics(Protocol):
    """A module that owns its loop over time. `RSSM` and `ParallelDynamics` are two.

    Row t holds observation t with the raw action that *led to* it; `is_first` clears the state and
    that action. `sample=False` takes the mode of every draw.
    """

    feature_dim: int

    def initial(self, *lead: int) -> State:
        """The state before an episode's first step."""

    def filter(
        self,
        embed: Tensor,
        prev_action: object,
        is_first: object,
        state: State | None = None,
        **draw: Unpack[Draw],
    ) -> Filtered:
        """Infer states from `embed` `(*B, T, E)`, going on from `state` `(*B)` if there is one."""

    def step(
        self,
        embed: Tensor,
        prev_action: object,
        is_first: object,
        state: State | None = None,
        **draw: Unpack[Draw],
    ) -> State:
        """`filter` for one row, to act on: no input has a time axis."""

    def imagine(self, state: State, actions: object, **draw: Unpack[Draw]) -> State:
        """From `state` `(*B)` and `actions` `(*B, H, ...)`, the states `(*B, H)` after each."""

    def rollout(
        self,
        state: State,
        policy: Callable[[State], object],
        horizon: int = 15,
        **draw: Unpack[Draw],
    ) -> tuple[State, Any]:
        """`imagine` with the actions that `policy` chooses; returns those too."""

    def distribution(self, params: Tensor) -> LatentDistribution:
        """The distribution of a prior's or a posterior's parameters."""

    def starts(
        self, states: State, prev_action: object, is_first: object, state: State | None = None
    ) -> State:
        """Where imagination may start: whole, detached states `(*B, K)` for the last K of `states`.

        The other arguments are those that `filter` was given.
        """

    def store(self, state: State) -> dict[str, Tensor]:
        """What of a whole state is small enough to keep in a replay, by name."""

    def restore(self, stored: Mapping[str, Tensor]) -> State:
        """A whole state from what `store` kept. Other entries are ignored."""
