"""The recurrent state-space model."""

import torch
from torch import Tensor, nn

from worldnets.dynamics.base import LatentDynamics
from worldnets.dynamics.latents import Latent
from worldnets.dynamics.protocol import Filtered, State
from worldnets.dynamics.state import CarriedState, RSSMState
from worldnets.layers.base import Carry, placement


class RSSM(LatentDynamics[RSSMState]):
    """The recurrent state-space model of every Dreamer (Hafner et al. 2019 to 2025).

        deter = core(deter, stoch, action)
        stoch ~ posterior(deter, embed), or in imagination prior(deter)

    Row t holds observation t with the action that *led to* it. `is_first` (bool, int or float)
    clears the state and that action. Actions are raw, as the environment takes them. The state
    leaves in the dtype it came in. `sample=False` takes the mode, with straight-through gradients;
    `eval()` does not turn sampling off.

    Args:
        core: The deterministic step: `BlockGRUCore`, `GRUCore` or your own.
        latent: The stochastic part: `CategoricalLatent`, `GaussianLatent` or your own `Latent`.
        action_space: Discrete actions are coded one-hot, and bounded ones mapped to [-1, 1].
        learn_initial: Start from a learned deter and its prior's mode (V3 of 2023), not from zeros.
        clip_actions: Divide each coded action by max(1, |a|) (V3).
    """

    def __init__(
        self,
        core: nn.Module,
        latent: Latent,
        action_space: object,
        *,
        learn_initial: bool = False,
        clip_actions: bool = True,
    ) -> None:
        super().__init__(core, latent, action_space, clip_actions=clip_actions)
        self.initial_deter = nn.Parameter(torch.zeros(self.deter_dim)) if learn_initial else None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.initial_deter is not None:
            nn.init.zeros_(self.initial_deter)

    def initial(self, *lead: int) -> RSSMState:
        """The state before an episode's first step, with these leading dimensions."""
        device, dtype = placement(self)
        if self.initial_deter is None:
            sizes = self.deter_dim, self.stoch_dim
            return RSSMState(*(torch.zeros(*lead, n, device=device, dtype=dtype) for n in sizes))
        deter = torch.tanh(self.initial_deter)[None]
        stoch = self.latent.draw(self.latent.prior(deter), None).detach().to(dtype)
        return RSSMState(*(x[0].repeat(*lead, 1) for x in (deter, stoch)))

    def forward(
        self,
        embed: Tensor,
        prev_action: object,
        is_first: object,
        state: State | None = None,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> tuple[RSSMState, Tensor, Tensor]:
        """See `observe`."""
        noise = self._noise(sample, generator)
        states, _, prior, posterior = self._filter(embed, prev_action, is_first, state, noise)
        return RSSMState(states.deter, states.stoch), prior, posterior

    def observe(
        self,
        embed: Tensor,
        prev_action: object,
        is_first: object,
        state: State | None = None,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> tuple[RSSMState, Tensor, Tensor]:
        """Filter a sequence.

        Args:
            embed: `(*B, T, E)`.
            prev_action, is_first: With leading dimensions `(*B, T)`.
            state: `(*B, ...)`, from before the sequence; None starts afresh.

        Returns:
            The posterior states, and the prior's and the posterior's parameters, all
            `(*B, T, ...)`. `distribution` turns parameters into a distribution.
        """
        return self(embed, prev_action, is_first, state, sample=sample, generator=generator)

    def filter(
        self,
        embed: Tensor,
        prev_action: object,
        is_first: object,
        state: State | None = None,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> Filtered:
        """`observe`, with the last state too."""
        inputs = embed, prev_action, is_first, state
        states, prior, posterior = self(*inputs, sample=sample, generator=generator)
        if embed.shape[-2]:
            state = RSSMState(states.deter[..., -1, :], states.stoch[..., -1, :])
        last = self.initial(*embed.shape[:-2]) if state is None else state
        return Filtered(states, last, prior, posterior)

    def starts(
        self, states: State, prev_action: object, is_first: object, state: State | None = None
    ) -> State:
        """Where imagination may start: at every one of `states`."""
        return states.detach()

    def _advance(self, state: CarriedState, action: Tensor) -> tuple[Tensor, Carry]:
        return self.core(state.deter, state.stoch, action), ()

    def _whole(self, state: CarriedState) -> RSSMState:
        return RSSMState(state.deter, state.stoch)

    def _carried(self, state: object) -> CarriedState:
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise TypeError(
                f"`state` must be an RSSMState(deter, stoch), got {type(state).__name__}."
            )
        return CarriedState(state[0], state[1], ())
