"""The step of a latent dynamics model, and its two loops over time."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from worldnets._twins import has_twin
from worldnets.dynamics.latents import Latent
from worldnets.dynamics.state import CarriedState, RSSMState, map_tensors
from worldnets.layers.base import Carry, FastModule

Actions = Tensor | Callable[[CarriedState], Tensor]  # codes (N, H, A), or what chooses each (N, A)


class Loops(FastModule):
    """The maths, on checked rows: states are `(N, ...)`, and sequences `(N, T, ...)` with T >= 1.

    Noise is `(T, N, ...)`, or None for the mode.
    """

    core: nn.Module
    latent: Latent
    action_dim: int

    def _advance(self, state: CarriedState, action: Tensor) -> tuple[Tensor, Carry]:
        """The next deter and carry."""
        return self.core(state.deter, state.stoch, action, state.carry)

    def _transition(
        self, state: CarriedState, action: Tensor, embed: Tensor | None, noise: Tensor | None
    ) -> tuple[CarriedState, Tensor]:
        """The next state, drawn from the posterior or else the prior, and its parameters."""
        deter, carry = self._advance(state, action)
        deter = like(state.deter, deter, "The core")
        params = self.latent.prior(deter) if embed is None else self.latent.posterior(deter, embed)
        stoch = like(state.stoch, self.latent.draw(params, noise), "The latent's `draw`")
        return CarriedState(deter, stoch, carry), params

    @has_twin
    def _observe(
        self,
        state: CarriedState,
        initial: CarriedState,
        actions: Tensor,
        embeds: Tensor,
        resets: Tensor,
        noise: Tensor | None,
    ) -> tuple[RSSMState, Carry, Tensor]:
        """The posterior states, the last carry, and the posterior's parameters."""
        rows = []
        columns = actions.unbind(1), embeds.unbind(1), resets.unbind(1)
        for t, (action, embed, reset) in enumerate(zip(*columns, strict=True)):
            state = restart(state, initial, reset)
            state, params = self._transition(state, action, embed, at(noise, t))
            rows.append((state.deter, state.stoch, params))
        deter, stoch, posterior = (torch.stack(column, 1) for column in zip(*rows, strict=True))
        return RSSMState(deter, stoch), state.carry, posterior

    @has_twin
    def _imagine(
        self, state: CarriedState, actions: Actions, horizon: int, noise: Tensor | None
    ) -> RSSMState:
        """The prior states."""
        rows, given = [], actions.unbind(1) if isinstance(actions, Tensor) else ()
        for t in range(horizon):
            action = given[t] if isinstance(actions, Tensor) else actions(state)
            state, _ = self._transition(state, action, None, at(noise, t))
            rows.append((state.deter, state.stoch))
        return RSSMState(*(torch.stack(column, 1) for column in zip(*rows, strict=True)))


def restart(state: CarriedState, initial: CarriedState, reset: Tensor) -> CarriedState:
    """`initial` `(1, ...)` in the rows under `reset` `(N, 1)`. Selecting also clears NaN."""

    def choose(x: Tensor, fresh: Tensor) -> Tensor:
        mask = reset if x.dim() == 2 else reset.view(x.shape[0], *[1] * (x.dim() - 1))
        return torch.where(mask, fresh, x)

    return map_tensors(choose, state, initial)


def at(noise: Tensor | None, t: int) -> Tensor | None:
    return None if noise is None else noise[t]


def like(before: Tensor, result: Tensor, part: str) -> Tensor:
    """`result` in the dtype of the state that it replaces, whatever autocast made of it."""
    if result.shape != before.shape:
        raise ValueError(
            f"{part} must return shape {tuple(before.shape)}, got {tuple(result.shape)}. "
            "Make it agree with the width that it declares."
        )
    return result.to(before.dtype)
