"""The RSSM's entry: raw inputs of any leading dimensions are checked, coded and folded to rows."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets.distributions.policy import imagining
from worldnets.functional import at_least_float32
from worldnets.layers.base import FastModule, as_size, check_width, placement
from worldnets.layers.reach import TrainedLength
from worldnets.model import Draw
from worldnets.models.dreamer.dynamics.latents import Latent
from worldnets.models.dreamer.dynamics.protocol import Filtered, LatentDistribution, State
from worldnets.models.dreamer.dynamics.state import CarriedState, RSSMState
from worldnets.observations.actions import Clip, action_schema, action_width, encode_leaves
from worldnets.spaces.values import as_tensor, common_lead
from worldnets.states import Lead, fold, stack, unfold

Whole = RSSMState | CarriedState
Actions = Tensor | Callable[[Whole], Tensor]  # codes (N, H, A), or what chooses each (N, A)


class CheckedDynamics(FastModule):
    """The `Dynamics` protocol, around the loops that `RSSM` writes."""

    initial: Callable[..., Whole]
    _observe: Callable[..., tuple[RSSMState, Whole, Tensor]]
    _imagine: Callable[..., tuple[RSSMState, Whole]]

    def __init__(
        self, core: nn.Module, latent: Latent, actions: object, clip: bool, clip_unbounded: bool
    ) -> None:
        super().__init__()
        if not isinstance(latent, Latent):
            raise TypeError(
                f"`latent` must subclass wn.dynamics.Latent, got {type(latent).__name__}."
            )
        self.action_space = action_schema(actions)
        self.clip: Clip = "none" if not clip else "all" if clip_unbounded else "bounded"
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
        inputs, full = self._inputs(embed, prev_action, is_first)
        if not full:
            raise ValueError("The inputs have no time axis; pass (B, T, ...), or use `step`.")
        lead = full[:-1]
        noise = self._noise(full[-1], math.prod(lead), sample, generator)
        states, last, posterior = self._infer(fold(inputs, lead), lead, state, noise)
        if isinstance(trained := getattr(self.core, "trained_length", None), TrainedLength):
            states = states._replace(deter=trained.note(states.deter, full[-1], self.core))
        prior = self.latent.prior(states.deter.to(placement(self)[1]))
        return Filtered(states, last, prior, posterior)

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
        noise = self._noise(1, math.prod(embed.shape[:-1]), **draw)
        return self._step(embed, prev_action, is_first, state, noise)

    def imagine(self, state: State, actions: object, **draw: Unpack[Draw]) -> RSSMState:
        """From `state` `(*B, ...)` and `actions` `(*B, H, ...)`, predict the state after each."""
        return self.unroll(state, actions, None, **draw)[0]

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
        states, _, actions = self.unroll(state, policy, as_size(horizon, "horizon", 0), **draw)
        return states, actions

    def unroll(
        self, state: State, actions: Any, horizon: int | None, **draw: Unpack[Draw]
    ) -> tuple[RSSMState, Whole, Any]:
        """`imagine`, or given a `horizon`, `rollout`: states, the last whole one, and actions."""
        (start, lead), (device, dtype), chosen = self._rows(state), placement(self), []

        def act(rows: Whole) -> Tensor:
            action = actions(unfold(_cast(rows, start.deter.dtype), lead))
            leaves, found = self.action_space.tensors(action, device)
            common_lead({"the state": lead, "The policy's action": found})
            chosen.append(self.action_space.unflatten(leaves))
            return fold(encode_leaves(self.action_space, leaves, dtype, self.clip), lead)

        source: Actions = act
        if horizon is None:
            leaves, found = self.action_space.tensors(actions, device)
            if not found or found[:-1] != lead:
                raise ValueError(
                    f"`actions` must have the leading dimensions of the state, {lead}, and then "
                    f"a time axis; got {found}. Start from `out.last`, not `out.states`."
                )
            codes = encode_leaves(self.action_space, leaves, dtype, self.clip)
            source, horizon = fold(codes, lead), found[-1]
        if not horizon:
            states, last = RSSMState(start.deter, start.stoch).expand(0), start
            return *unfold((states, last), lead), self.action_space.example(*lead, 0, device=device)
        with imagining():
            noise = self._noise(horizon, start.deter.shape[0], **draw)
            results = self._imagine(_cast(start, dtype), source, horizon, noise)
        states, last = (unfold(_cast(x, start.deter.dtype), lead) for x in results)
        return states, last, stack(chosen, len(lead)) if chosen else actions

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
        leads = {"state.deter": state.deter.shape[:-1], "state.stoch": state.stoch.shape[:-1]}
        lead = common_lead({name: tuple(shape) for name, shape in leads.items()})
        return fold(state, lead), lead

    def _start(self, state: State | None, lead: Lead) -> Whole:
        """The state `(N, ...)` before a sequence."""
        start, found = self._rows(self.initial(*lead) if state is None else state)
        common_lead({"the batch": lead, "`state`": found})
        return start

    def _inputs(
        self, embed: Tensor, prev_action: object, is_first: object
    ) -> tuple[tuple[Tensor, Tensor, Tensor], Lead]:
        """Action codes, embeddings and resets `(..., 1)`, and their leading dimensions."""
        device, dtype = placement(self)
        leaves, action_lead = self.action_space.tensors(prev_action, device)
        reset = as_tensor(is_first, device, "is_first").bool()
        leads = {"prev_action": action_lead, "is_first": tuple(reset.shape)}
        lead = common_lead({"the observation": tuple(embed.shape[:-1]), **leads})
        codes = encode_leaves(self.action_space, leaves, dtype, self.clip, reset)
        return (codes, embed.to(dtype), reset[..., None]), lead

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

    def _step(
        self,
        embed: Tensor,
        action: object,
        first: object,
        state: State | None,
        noise: Tensor | None,
    ) -> Whole:
        inputs, lead = self._inputs(embed, action, first)
        return self._infer(tuple(x[:, None] for x in fold(inputs, lead)), lead, state, noise)[1]

    def _infer(
        self, inputs: tuple[Tensor, ...], lead: Lead, state: State | None, noise: Tensor | None
    ) -> tuple[RSSMState, Whole, Tensor]:
        """From `_inputs` `(N, T, ...)`: the states, the last one, and the posterior."""
        start, embeds = self._start(state, lead), inputs[1]
        if not embeds.shape[1]:
            posterior = embeds.new_zeros(len(embeds), 0, *self.latent.param_shape)
            return unfold((RSSMState(start.deter, start.stoch).expand(0), start, posterior), lead)
        inside = _cast(start, embeds.dtype)
        states, last, posterior = self._observe(inside, self.initial(1), *inputs, noise)
        dtype = start.deter.dtype
        return unfold((_cast(states, dtype), _cast(last, dtype), posterior), lead)

    def _example_inputs(self) -> tuple[object, ...]:
        embed = self._zeros((1, self.latent.embed_dim))
        return embed, self.action_space.example(1, 1, device=embed.device), embed[..., 0].bool()


def _cast(state: Any, dtype: torch.dtype) -> Any:
    """A carry keeps the dtypes that its core chose."""
    return state._replace(deter=state.deter.to(dtype), stoch=state.stoch.to(dtype))
