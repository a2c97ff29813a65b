"""The recurrent state-space model: its step, its two loops over time, and its KL."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from worldnets._twins import has_twin
from worldnets.layers.base import placement
from worldnets.models.dreamer.dynamics.entry import Actions, CheckedDynamics, Whole
from worldnets.models.dreamer.dynamics.latents import Latent
from worldnets.models.dreamer.dynamics.protocol import LatentDistribution
from worldnets.models.dreamer.dynamics.state import RSSMState
from worldnets.states import map_tensors, stack
from worldnets.training.joined import joined


class RSSM(CheckedDynamics):
    """The recurrent state-space model of every Dreamer (Hafner et al. 2019 to 2025).

        deter = core(deter, stoch, action)
        stoch ~ posterior(deter, embed), or in imagination prior(deter)

    Step t holds observation t with the action that *led to* it. `is_first` (bool, int or float)
    clears the state and that action. Actions are raw, as the environment takes them. The state
    leaves in the dtype it came in. `sample=False` takes the mode, with straight-through gradients;
    `eval()` does not turn sampling off.

    Args:
        core: The deterministic step: `BlockGRUCore`, `GRUCore` or your own.
        latent: The stochastic part: `CategoricalLatent`, `GaussianLatent` or your own `Latent`.
        action_space: Discrete actions are coded one-hot, and bounded ones mapped to [-1, 1].
        learn_initial: Start from a learned deter and its prior's mode (V3 of 2023), not from zeros.
        clip_actions: Divide a bounded action's code by max(1, |a|) (V3), and compress the others.
        clip_unbounded: Divide the others too, as the official code does.
    """

    def __init__(
        self,
        core: nn.Module,
        latent: Latent,
        action_space: object,
        *,
        learn_initial: bool = False,
        clip_actions: bool = True,
        clip_unbounded: bool = False,
    ) -> None:
        super().__init__(core, latent, action_space, clip_actions, clip_unbounded)
        self.initial_deter = nn.Parameter(torch.zeros(self.deter_dim)) if learn_initial else None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.initial_deter is not None:
            nn.init.zeros_(self.initial_deter)

    def initial(self, *lead: int) -> Whole:
        """The state before an episode's first step, with these leading dimensions."""
        device, dtype = placement(self)
        if self.initial_deter is None:
            sizes = self.deter_dim, self.stoch_dim
            return RSSMState(*(torch.zeros(*lead, n, device=device, dtype=dtype) for n in sizes))
        deter = torch.tanh(self.initial_deter)[None]
        stoch = self.latent.draw(self.latent.prior(deter), None).detach().to(dtype)
        return RSSMState(*(x[0].repeat(*lead, 1) for x in (deter, stoch)))

    # From here on, inputs are checked. States are (N, ...), sequences (N, T, ...) with T >= 1, and
    # noise is (T, N, ...), or None for the mode.

    def _advance(self, state: Whole, action: Tensor) -> Whole:
        """The state with its next deter."""
        deter = self.core(state.deter, state.stoch, action)
        return RSSMState(like(state.deter, deter, "The core"), state.stoch)

    def _transition(
        self, state: Whole, action: Tensor, embed: Tensor | None, noise: Tensor | None
    ) -> tuple[Whole, Tensor]:
        """The next state, drawn from the posterior or else the prior, and its parameters."""
        state = self._advance(state, action)
        if embed is None:
            params = self.latent.prior(state.deter)
        else:
            params = self.latent.posterior(state.deter, embed)
        stoch = like(state.stoch, self.latent.draw(params, noise), "The latent's `draw`")
        return state._replace(stoch=stoch), params

    @has_twin
    def _observe(
        self,
        state: Whole,
        initial: Whole,
        actions: Tensor,
        embeds: Tensor,
        resets: Tensor,
        noise: Tensor | None,
    ) -> tuple[RSSMState, Whole, Tensor]:
        """The posterior states, the last whole one, and the posterior's parameters."""
        states, posteriors = [], []
        steps = zip(actions.unbind(1), embeds.unbind(1), resets.unbind(1), strict=True)
        for t, (action, embed, reset) in enumerate(steps):
            state = restart(state, initial, reset)
            state, params = self._transition(state, action, embed, _at(noise, t))
            states.append(RSSMState(state.deter, state.stoch))
            posteriors.append(params)
        return stack(states, 1), state, torch.stack(posteriors, 1)

    @has_twin
    def _imagine(
        self, state: Whole, actions: Actions, horizon: int, noise: Tensor | None
    ) -> tuple[RSSMState, Whole]:
        """The prior states, and the last whole one."""
        states, given = [], actions.unbind(1) if isinstance(actions, Tensor) else ()
        for t in range(horizon):
            action = given[t] if isinstance(actions, Tensor) else actions(state)
            state, _ = self._transition(state, action, None, _at(noise, t))
            states.append(RSSMState(state.deter, state.stoch))
        return stack(states, 1), state


def kl_losses(
    distribution: Callable[[Tensor], LatentDistribution],
    prior: Tensor,
    posterior: Tensor,
    free_nats: float,
    over: Literal["step", "mean"],
    seen: Tensor,
) -> tuple[dict[str, Tensor], Tensor]:
    """KL(posterior, prior) as one floored loss for each side, and as it is. All are `(B, T)`.

    The mean is over the steps whose observation was `seen`, on all ranks.
    """
    trains_prior = distribution(posterior.detach()).kl(distribution(prior))
    trains_posterior = distribution(posterior).kl(distribution(prior.detach()))
    kl = level = trains_prior.detach()
    if over == "mean":
        total, count = joined(torch.stack((kl.where(seen, 0).sum(), seen.sum()))[None]).sum(0)
        level = total / count
    is_free = level < free_nats
    losses = {"dynamics": trains_prior, "representation": trains_posterior}
    return {name: torch.where(is_free, free_nats, loss) for name, loss in losses.items()}, kl


def restart(state: Whole, initial: Whole, reset: Tensor) -> Whole:
    """`initial` `(1, ...)` in the rows under `reset` `(N, 1)`. Selecting also clears NaN."""

    def choose(x: Tensor, fresh: Tensor) -> Tensor:
        mask = reset if x.dim() == 2 else reset.view(x.shape[0], *[1] * (x.dim() - 1))
        return torch.where(mask, fresh, x)

    return map_tensors(choose, state, initial)


def like(before: Tensor, result: Tensor, part: str) -> Tensor:
    """`result` in the dtype of the state that it replaces, whatever autocast made of it."""
    if result.shape != before.shape:
        raise ValueError(
            f"{part} must return shape {tuple(before.shape)}, got {tuple(result.shape)}. "
            "Make it agree with the width that it declares."
        )
    return result.to(before.dtype)


def _at(noise: Tensor | None, t: int) -> Tensor | None:
    return None if noise is None else noise[t]
