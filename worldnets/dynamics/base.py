"""What the built-in dynamics share: from raw inputs of any leading dimensions to `Loops`."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from worldnets.distributions.policy import imagining
from worldnets.dynamics.actions import action_schema, action_width, encode_leaves
from worldnets.dynamics.latents import Latent
from worldnets.dynamics.loops import Actions, Loops
from worldnets.dynamics.protocol import Filtered, LatentDistribution, State
from worldnets.dynamics.state import CarriedState, RSSMState, Tree, map_tensors
from worldnets.functional import at_least_float32
from worldnets.layers.base import as_size, check_width, placement
from worldnets.spaces.values import as_tensor, common_lead

Lead = tuple[int, ...]
Noise = Callable[[int, int], Tensor | None]  # from the number of steps and of rows
Whole = TypeVar("Whole", RSSMState, CarriedState)


def regroup(tree: Tree, lead: Lead, new: Lead) -> Tree:
    """Every tensor from `(*lead, ...)` to `(*new, ...)`."""
    return map_tensors(lambda x: x.reshape((*new, *x.shape[len(lead) :])), tree)


class LatentDynamics(Loops, Generic[Whole]):
    """A `Dynamics` of a core, which advances `deter`, and a `Latent`, which draws `stoch`."""

    def __init__(
        self, core: nn.Module, latent: Latent, action_space: object, *, clip_actions: bool = True
    ) -> None:
        super().__init__()
        if not isinstance(latent, Latent):
            raise TypeError(
                f"`latent` must subclass wn.dynamics.Latent, got {type(latent).__name__}."
            )
        self.action_space, self.clip_actions = action_schema(action_space), clip_actions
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

    def initial(self, *lead: int) -> Whole:
        """The state before an episode's first step, with these leading dimensions."""
        raise NotImplementedError

    def step(
        self,
        embed: Tensor,
        prev_action: object,
        is_first: object,
        state: State | None = None,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> Whole:
        """Filter one step: no input has a time axis, and only the new state is returned."""
        return self._step(embed, prev_action, is_first, state, self._noise(sample, generator))

    def imagine(
        self,
        state: State,
        actions: object,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> RSSMState:
        """From `state` `(*B, ...)` and `actions` `(*B, H, ...)`, predict the state after each."""
        start, lead = self._rows(state)
        codes = self._encode(self.action_space.tensors(actions, placement(self)[0])[0])
        found: Lead = tuple(codes.shape[:-1])
        if not found or found[:-1] != lead:
            raise ValueError(
                f"`actions` must have the leading dimensions of the state, {lead}, and then "
                f"a time axis; got {found}. Start from `out.last`, not `out.states`."
            )
        codes = regroup(codes, lead, (math.prod(lead),))
        return self._dream(start, lead, codes, found[-1], self._noise(sample, generator))

    def rollout(
        self,
        state: State,
        policy: Callable[[Whole], object],
        horizon: int = 15,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> tuple[RSSMState, Any]:
        """Imagine from `state` `(*B, ...)` with the raw actions that `policy(state)` chooses.

        The policy gets the state with its graph; Dreamer's policies detach it.

        Returns:
            States and actions, both `(*B, horizon, ...)`. State h is the result of action h, so
            the starting state is not among them.
        """
        start, lead = self._rows(state)
        horizon = as_size(horizon, "horizon", 0)
        device, rows, chosen = placement(self)[0], (math.prod(lead),), []

        def act(flat: CarriedState) -> Tensor:
            action = policy(self._whole(regroup(_cast(flat, start.deter.dtype), rows, lead)))
            leaves, found = self.action_space.tensors(action, device)
            common_lead({"the state": lead, "The policy's action": found})
            chosen.append(leaves)
            return regroup(self._encode(leaves), lead, rows)

        with imagining():
            states = self._dream(start, lead, act, horizon, self._noise(sample, generator))
        if not horizon:
            return states, self.action_space.example(*lead, 0, device=device)
        stacked = {key: torch.stack([row[key] for row in chosen], len(lead)) for key in chosen[0]}
        return states, self.action_space.unflatten(stacked)

    def distribution(self, params: Tensor) -> LatentDistribution:
        """The distribution of a prior's or a posterior's parameters."""
        return self.latent.distribution(params)

    def store(self, state: State) -> dict[str, Tensor]:
        """What of a state is small enough to keep in a replay, by name."""
        return {"deter": state.deter, "stoch": state.stoch}

    def restore(self, stored: Mapping[str, Tensor]) -> Whole:
        """A whole state from what `store` kept, on the model's device and in its dtype."""
        carry = getattr(self.initial(*stored["deter"].shape[:-1]), "carry", ())
        state = CarriedState(stored["deter"], stored["stoch"], carry)
        return self._whole(state.to(*placement(self)))

    def _whole(self, state: CarriedState) -> Whole:
        """The state as users get it."""
        raise NotImplementedError

    def _carried(self, state: object) -> CarriedState:
        """The inverse of `_whole`, which refuses anything else."""
        raise NotImplementedError

    def _rows(self, given: object) -> tuple[CarriedState, Lead]:
        """A checked state as `(N, ...)`, and the leading dimensions that it had."""
        state = self._carried(given)
        check_width(self, state.deter, self.deter_dim, "state.deter")
        check_width(self, state.stoch, self.stoch_dim, "state.stoch")
        leads = {"state.deter": state.deter.shape[:-1], "state.stoch": state.stoch.shape[:-1]}
        lead = common_lead({name: tuple(shape) for name, shape in leads.items()})
        return regroup(state, lead, (math.prod(lead),)), lead

    def _encode(self, leaves: Mapping[str, Tensor], reset: Tensor | None = None) -> Tensor:
        return encode_leaves(
            self.action_space, leaves, placement(self)[1], self.clip_actions, reset
        )

    def _noise(self, sample: bool, generator: torch.Generator | None) -> Noise:
        """All draws of a sequence are made at once, so that every path consumes the same ones."""
        if not sample:
            return lambda steps, rows: None
        device, dtype = placement(self)
        draw = functools.partial(self.latent.noise, device=device, dtype=at_least_float32(dtype))
        if generator is None:  # compilers cannot trace `generator=None` with dynamic shapes
            return lambda steps, rows: draw((steps, rows))
        return lambda steps, rows: draw((steps, rows), generator=generator)

    def _inputs(
        self, embed: Tensor, prev_action: object, is_first: object
    ) -> tuple[tuple[Tensor, Tensor, Tensor], Lead]:
        """Checked action codes, embeddings and resets `(..., 1)`, and their leading dimensions."""
        device, dtype = placement(self)
        leaves, action_lead = self.action_space.tensors(prev_action, device)
        reset = as_tensor(is_first, device, "is_first").bool()
        leads = {"prev_action": action_lead, "is_first": tuple(reset.shape)}
        lead = common_lead({"the observation": tuple(embed.shape[:-1]), **leads})
        return (self._encode(leaves, reset[..., None]), embed.to(dtype), reset[..., None]), lead

    def _start(self, state: State | None, lead: Lead) -> tuple[CarriedState, CarriedState]:
        """The state `(N, ...)` before a sequence, and the initial one `(1, ...)`."""
        initial = self._carried(self.initial(1))
        if state is None:
            return initial.select(0).expand(math.prod(lead)), initial
        start, found = self._rows(state)
        common_lead({"the batch": lead, "`state`": found})
        return start, initial

    def _infer(
        self, inputs: tuple[Tensor, Tensor, Tensor], lead: Lead, state: State | None, noise: Noise
    ) -> tuple[RSSMState, Whole, Tensor]:
        """From `_inputs` `(N, T, ...)`: the states, the last one, and the posterior."""
        (start, initial), (rows, length) = self._start(state, lead), inputs[0].shape[:2]
        if length:
            inside = _cast(start, initial.deter.dtype)
            states, carry, posterior = self._observe(inside, initial, *inputs, noise(length, rows))
            states = states.to(dtype=start.deter.dtype)
            last = CarriedState(states.deter[:, -1], states.stoch[:, -1], carry)
        else:
            states, last = RSSMState(start.deter, start.stoch).expand(0), start
            posterior = inputs[1].new_zeros(rows, 0, *self.latent.param_shape)
        states, last, posterior = regroup((states, last, posterior), (rows,), lead)
        return states, self._whole(last), posterior

    def _step(
        self,
        embed: Tensor,
        prev_action: object,
        is_first: object,
        state: State | None,
        noise: Noise,
    ) -> Whole:
        check_width(self, embed, self.latent.embed_dim, "embed")
        inputs, lead = self._inputs(embed, prev_action, is_first)
        return self._infer(regroup(inputs, lead, (math.prod(lead), 1)), lead, state, noise)[1]

    def _sequences(
        self, embed: Tensor, prev_action: object, is_first: object
    ) -> tuple[tuple[Tensor, Tensor, Tensor], Lead]:
        """`_inputs` as `(N, T, ...)`, and the leading dimensions before the time axis."""
        inputs, full = self._inputs(embed, prev_action, is_first)
        if not full:
            raise ValueError("The inputs have no time axis; pass (B, T, ...), or use `step`.")
        return regroup(inputs, full[:-1], (math.prod(full[:-1]),)), full[:-1]

    def _filter(
        self,
        embed: Tensor,
        prev_action: object,
        is_first: object,
        state: State | None,
        noise: Noise,
    ) -> Filtered:
        check_width(self, embed, self.latent.embed_dim, "embed")
        inputs, lead = self._sequences(embed, prev_action, is_first)
        states, last, posterior = self._infer(inputs, lead, state, noise)
        return Filtered(
            states, last, self.latent.prior(states.deter.to(inputs[1].dtype)), posterior
        )

    def _dream(
        self, start: CarriedState, lead: Lead, actions: Actions, horizon: int, noise: Noise
    ) -> RSSMState:
        rows, states = start.deter.shape[0], RSSMState(start.deter, start.stoch).expand(0)
        if horizon:
            inside = _cast(start, placement(self)[1])
            states = self._imagine(inside, actions, horizon, noise(horizon, rows))
        return regroup(states.to(dtype=start.deter.dtype), (rows,), lead)

    def _example_inputs(self) -> tuple[object, ...]:
        embed = self._zeros((1, self.latent.embed_dim))
        return embed, self.action_space.example(1, 1, device=embed.device), embed[..., 0].bool()


def _cast(state: CarriedState, dtype: torch.dtype) -> CarriedState:
    """The carry keeps the dtypes that its core chose."""
    return CarriedState(state.deter.to(dtype), state.stoch.to(dtype), state.carry)
