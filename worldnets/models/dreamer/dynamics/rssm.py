"""The recurrent state-space model: its step, and its two loops over time."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets._base.states import Lead, add_time_axis, fold, map_tensors, stack, unfold
from worldnets._base.twins import has_twin
from worldnets.core.model import Draw
from worldnets.distributions.policy import imagining
from worldnets.functional import at_least_float32
from worldnets.layers.base import FastModule, as_size, check_width, placement
from worldnets.layers.reach import TrainedLength
from worldnets.models.dreamer.dynamics.latents import Latent
from worldnets.models.dreamer.dynamics.protocol import Filtered, LatentDistribution, State
from worldnets.models.dreamer.dynamics.state import CarriedState, RSSMState
from worldnets.observations.actions import Clip, action_schema, action_width, encode_leaves
from worldnets.spaces.values import as_tensor, common_lead

Whole = RSSMState | CarriedState
Actions = Tensor | Callable[[Whole], Tensor]  # codes (N, H, A), or what chooses each (N, A)


class Coded(NamedTuple):
    """In place of raw actions: codes that a model has made already."""

    codes: Tensor


class RSSM(FastModule):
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
        super().__init__()
        if not isinstance(latent, Latent):
            raise TypeError(
                f"`latent` must subclass wn.dynamics.Latent, got {type(latent).__name__}."
            )
        self.action_space = action_schema(action_space)
        self.clip: Clip = "none" if not clip_actions else "all" if clip_unbounded else "bounded"
        self.deter_dim, self.stoch_dim = latent.deter_dim, latent.stoch_dim
        self.action_dim = action_width(self.action_space)
        self.feature_dim = self.deter_dim + self.stoch_dim
        for name in ("deter_dim", "stoch_dim", "action_dim"):
            if getattr(core, name, getattr(self, name)) != getattr(self, name):
                raise ValueError(
                    f"The core has {name}={getattr(core, name)}, but the latent and the action "
                    f"space need {getattr(self, name)}. Build them with the same widths."
                )
        self.core, self.latent = core, latent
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

    # The maths. States are (N, ...), sequences (N, T, ...) with T >= 1, and noise is (T, N, ...),
    # or None for the mode.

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

    def _noise(
        self, steps: int, rows: int, sample: bool = True, generator: torch.Generator | None = None
    ) -> Tensor | None:
        """All draws of a sequence are made at once, so that every path consumes the same ones."""
        if not sample:
            return None
        device, dtype = placement(self)
        # Compilers cannot trace `generator=None` with dynamic shapes.
        source: Any = {} if generator is None else {"generator": generator}
        return self.latent.noise(
            (steps, rows), device=device, dtype=at_least_float32(dtype), **source
        )

    def _infer(
        self, start: Whole, codes: Tensor, embeds: Tensor, resets: Tensor, noise: Tensor | None
    ) -> tuple[RSSMState, Whole, Tensor]:
        """`_observe` in the weights' dtype, for a state in any, and for any number of steps."""
        if not embeds.shape[1]:
            posterior = embeds.new_zeros(len(embeds), 0, *self.latent.param_shape)
            return RSSMState(start.deter, start.stoch).expand(0), start, posterior
        inputs = self.initial(1), codes, embeds.to(codes.dtype), resets[..., None], noise
        states, last, posterior = self._observe(_cast(start, codes.dtype), *inputs)
        return _cast(states, start.deter.dtype), _cast(last, start.deter.dtype), posterior

    def _predict(
        self, state: object, actions: Actions, horizon: int, draw: Draw
    ) -> tuple[RSSMState, Whole]:
        """Likewise for `_imagine`."""
        start, _ = self._rows(state)
        if not horizon:
            return RSSMState(start.deter, start.stoch).expand(0), start
        own = start.deter.dtype
        source = actions if isinstance(actions, Tensor) else lambda x: actions(_cast(x, own))
        noise = self._noise(horizon, start.deter.shape[0], **draw)
        with imagining():
            states, last = self._imagine(_cast(start, placement(self)[1]), source, horizon, noise)
        return _cast(states, own), _cast(last, own)

    # The `Dynamics` protocol: raw actions, and any leading dimensions.

    def forward(
        self,
        embed: Tensor,
        prev_action: object,
        is_first: object,
        state: State | None = None,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> Filtered:
        """Infer states from `embed` `(*B, T, E)`, going on from `state` `(*B)` if there is one."""
        check_width(self, embed, self.latent.embed_dim, "embed")
        codes, resets = self._read(embed, prev_action, is_first)
        if not resets.dim():
            raise ValueError("The inputs have no time axis; pass (B, T, ...), or use `step`.")
        lead, length = tuple(resets.shape[:-1]), resets.shape[-1]
        noise = self._noise(length, math.prod(lead), sample, generator)
        inputs = self._start(state, lead), *fold((codes, embed, resets), lead), noise
        states, last, posterior = unfold(self._infer(*inputs), lead)
        if isinstance(trained := getattr(self.core, "trained_length", None), TrainedLength):
            first = resets if state is None else None
            states = states._replace(deter=trained.note(states.deter, length, self.core, first))
        return Filtered(states, last, self.latent.prior(states.deter.to(codes.dtype)), posterior)

    def filter(self, *inputs: Any, **keywords: Any) -> Filtered:
        """Call the module."""
        return self(*inputs, **keywords)

    def step(
        self,
        embed: Tensor,
        prev_action: object,
        is_first: object,
        state: State | None = None,
        **draw: Unpack[Draw],
    ) -> Whole:
        """Filter one step: no input has a time axis, and only the new state is returned."""
        check_width(self, embed, self.latent.embed_dim, "embed")
        (codes, resets), lead = self._read(embed, prev_action, is_first), tuple(embed.shape[:-1])
        inputs = add_time_axis(fold((codes, embed, resets), lead))
        noise = self._noise(1, math.prod(lead), **draw)
        return unfold(self._infer(self._start(state, lead), *inputs, noise)[1], lead)

    def imagine(self, state: State, actions: object, **draw: Unpack[Draw]) -> RSSMState:
        """From `state` `(*B, ...)` and `actions` `(*B, H, ...)`, predict the state after each."""
        (start, lead), codes = self._rows(state), self._codes(actions)
        if codes.dim() < 2 or codes.shape[:-2] != lead:
            raise ValueError(
                f"`actions` must have the leading dimensions of the state, {lead}, and then a "
                f"time axis; got {tuple(codes.shape[:-1])}. Start from `out.last`."
            )
        return unfold(self._predict(start, fold(codes, lead), codes.shape[-2], draw)[0], lead)

    def rollout(
        self,
        state: State,
        policy: Callable[[Whole], object],
        horizon: int = 15,
        **draw: Unpack[Draw],
    ) -> tuple[RSSMState, Any]:
        """Imagine from `state` `(*B, ...)` with the raw actions that `policy(state)` chooses.

        The policy gets the state with its graph; Dreamer's policies detach it. The states and
        the actions are `(*B, horizon, ...)`, and state h is the result of action h.
        """
        (start, lead), space, chosen = self._rows(state), self.action_space, []

        def choose(rows: Whole) -> Tensor:
            action = space.tensors(policy(unfold(rows, lead)), start.deter.device)
            common_lead({"the state": lead, "The policy's action": action.lead})
            chosen.append(space.unflatten(action.leaves))
            return fold(self._codes(action), lead)

        states, _ = self._predict(start, choose, as_size(horizon, "horizon", 0), draw)
        none = space.example(*lead, 0, device=start.deter.device)
        return unfold(states, lead), stack(chosen, len(lead)) if chosen else none

    def starts(
        self, states: State, prev_action: object, is_first: object, state: State | None = None
    ) -> State:
        """Where imagination may start: at every one of `states`."""
        return states.detach()

    def distribution(self, params: Tensor) -> LatentDistribution:
        """The distribution of a prior's or a posterior's parameters."""
        return self.latent.distribution(params)

    def store(self, state: State) -> dict[str, Tensor]:
        """What a replay keeps of a state, by name."""
        return {"deter": state.deter, "stoch": state.stoch}

    def restore(self, stored: Mapping[str, Tensor]) -> Whole:
        """The state that `store` kept, on the model's device and in its dtype."""
        return RSSMState(stored["deter"], stored["stoch"]).to(*placement(self))

    def _codes(self, actions: object, reset: Tensor | None = None) -> Tensor:
        device, dtype = placement(self)
        leaves, lead = self.action_space.tensors(actions, device)
        common_lead(
            {"is_first": lead if reset is None else tuple(reset.shape), "prev_action": lead}
        )
        return encode_leaves(self.action_space, leaves, dtype, self.clip, reset)

    def _read(self, embed: Tensor, prev_action: object, is_first: Any) -> tuple[Tensor, Tensor]:
        """The actions' codes, and the resets."""
        if isinstance(prev_action, Coded):
            return prev_action.codes, is_first
        reset = as_tensor(is_first, embed.device, "is_first").bool()
        common_lead({"the observation": tuple(embed.shape[:-1]), "is_first": tuple(reset.shape)})
        return self._codes(prev_action, reset), reset

    def _whole(self, state: object) -> Whole:
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise TypeError(
                f"`state` must be an RSSMState(deter, stoch), got {type(state).__name__}."
            )
        return RSSMState(*state)

    def _rows(self, given: object) -> tuple[Whole, Lead]:
        """A checked state as `(N, ...)`, and the leading dimensions that it had."""
        state = self._whole(given)
        check_width(self, state.deter, self.deter_dim, "state.deter")
        check_width(self, state.stoch, self.stoch_dim, "state.stoch")
        lead = tuple(state.deter.shape[:-1])
        common_lead({"state.deter": lead, "state.stoch": tuple(state.stoch.shape[:-1])})
        return fold(state, lead), lead

    def _start(self, state: State | None, lead: Lead) -> Whole:
        """The state `(N, ...)` before a sequence."""
        if state is None:
            return self.initial(math.prod(lead))
        start, found = self._rows(state)
        common_lead({"the batch": lead, "`state`": found})
        return start

    def _example_inputs(self) -> tuple[object, ...]:
        embed = self._zeros((1, self.latent.embed_dim))
        return embed, self.action_space.example(1, 1, device=embed.device), embed[..., 0].bool()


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


def _cast(state: Any, dtype: torch.dtype) -> Any:
    """A carry keeps the dtypes that its core chose."""
    return state._replace(deter=state.deter.to(dtype), stoch=state.stoch.to(dtype))
