"""The recurrent state-space model."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from worldnets.kernels import graphs
from worldnets.layers.base import as_size, check_width, placement
from worldnets.layers.fast_blocks import FastModule, is_eager, use_native
from worldnets.rssm.actions import action_schema, action_width, encode_actions
from worldnets.rssm.fast_scan import FastScan
from worldnets.rssm.graph_scan import GraphScan
from worldnets.rssm.latents import Latent
from worldnets.rssm.scan import Scan
from worldnets.rssm.state import RSSMState
from worldnets.spaces.values import as_tensor, common_lead

Lead = tuple[int, ...]


def _time_major(x: Tensor, lead: Lead, length: int) -> Tensor:
    """`(*lead, length, D)` to `(length, N, D)`."""
    rows, width = math.prod(lead), x.shape[-1]
    # Through flat rows, so that the gradient leaves contiguous: traced ELUs assume that it does.
    return x.reshape(rows * length, width).view(rows, length, width).transpose(0, 1)


def _shaped(state: Any, lead: Lead, dtype: torch.dtype) -> RSSMState:
    return RSSMState(*(x.reshape(*lead, x.shape[-1]).to(dtype) for x in state))


class RSSM(FastModule):
    """The recurrent state-space model of every Dreamer (Hafner et al. 2019 to 2025).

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
        action_space: Any,
        *,
        learn_initial: bool = False,
        clip_actions: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(latent, Latent):
            raise TypeError(f"`latent` must subclass wn.rssm.Latent, got {type(latent).__name__}.")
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
        self.initial_deter = nn.Parameter(torch.zeros(self.deter_dim)) if learn_initial else None
        self._graphs = graphs.Graphs()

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
        prev_action: Any,
        is_first: Any,
        state: RSSMState | None = None,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> tuple[RSSMState, Tensor, Tensor]:
        """See `observe`."""
        noise = functools.partial(self._noise, sample=sample, generator=generator)
        states, posterior = self._filter(embed, prev_action, is_first, state, noise, 1)
        return states, self.latent.prior(states.deter.to(placement(self)[1])), posterior

    def observe(
        self,
        embed: Tensor,
        prev_action: Any,
        is_first: Any,
        state: RSSMState | None = None,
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
            `(*B, T, ...)`. `latent.distribution` turns parameters into a distribution.
        """
        return self(embed, prev_action, is_first, state, sample=sample, generator=generator)

    def step(
        self,
        embed: Tensor,
        prev_action: Any,
        is_first: Any,
        state: RSSMState | None = None,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> RSSMState:
        """`observe` for one step: no input has a time axis, and only the new state is returned."""
        noise = functools.partial(self._noise, sample=sample, generator=generator)
        return self._filter(embed, prev_action, is_first, state, noise, 0)[0]

    def imagine(
        self,
        state: RSSMState,
        actions: Any,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> RSSMState:
        """From `state` `(*B, ...)` and `actions` `(*B, H, ...)`, predict the state after each."""
        device, dtype = placement(self)
        lead = self._check_state(state)
        leaves, found = self.action_space.tensors(actions, device)
        if len(found) != len(lead) + 1 or found[:-1] != lead:
            raise ValueError(
                f"`actions` must have the leading dimensions {(*lead, 'H')}, those of the state "
                f"and a time axis; got {found}. Start from `out.last`, not `out.states`."
            )
        codes = encode_actions(self.action_space, leaves, dtype, self.clip_actions)
        codes = _time_major(codes, lead, found[-1])
        return self._dream(state, lead, found[-1], codes, sample, generator)

    def rollout(
        self,
        state: RSSMState,
        policy: Callable[[RSSMState], Any],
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
        device, dtype = placement(self)
        lead, horizon = self._check_state(state), as_size(horizon, "horizon", 0)
        chosen = []

        def act(flat: RSSMState) -> Tensor:
            action = policy(_shaped(flat, lead, state[0].dtype))
            leaves, found = self.action_space.tensors(action, device)
            common_lead({"the state": lead, "The policy's action": found})
            chosen.append(leaves)
            code = encode_actions(self.action_space, leaves, dtype, self.clip_actions)
            return code.reshape(math.prod(lead), self.action_dim)

        states = self._dream(state, lead, horizon, act, sample, generator)
        if not horizon:
            return states, self.action_space.example(*lead, 0, device=device)
        stacked = {key: torch.stack([row[key] for row in chosen], len(lead)) for key in chosen[0]}
        return states, self.action_space.unflatten(stacked)

    def _example_inputs(self) -> tuple[Any, ...]:
        embed = self._zeros((1, self.latent.embed_dim))
        return embed, self.action_space.example(1, 1, device=embed.device), embed[..., 0].bool()

    def _check_state(self, state: Any) -> Lead:
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise TypeError(
                f"`state` must be an RSSMState(deter, stoch), got {type(state).__name__}."
            )
        check_width(self, state[0], self.deter_dim, "state.deter")
        check_width(self, state[1], self.stoch_dim, "state.stoch")
        return common_lead(
            {"state.deter": tuple(state[0].shape[:-1]), "state.stoch": tuple(state[1].shape[:-1])}
        )

    def _noise(
        self, length: int, rows: int, sample: bool, generator: torch.Generator | None
    ) -> Tensor | None:
        """All draws of a sequence at once, so that every path consumes the same ones."""
        if not sample:
            return None
        device, dtype = placement(self)
        source = {} if generator is None else {"generator": generator}
        wide = torch.promote_types(dtype, torch.float32)
        return self.latent.noise((length, rows), device=device, dtype=wide, **source)

    def _filter(
        self,
        embed: Tensor,
        prev_action: Any,
        is_first: Any,
        state: RSSMState | None,
        noise: Callable[[int, int], Tensor | None],
        time_axes: int,
    ) -> tuple[RSSMState, Tensor]:
        device, dtype = placement(self)
        check_width(self, embed, self.latent.embed_dim, "embed")
        leaves, action_lead = self.action_space.tensors(prev_action, device)
        reset = as_tensor(is_first, device, "is_first").bool()
        leads = {"prev_action": action_lead, "is_first": tuple(reset.shape)}
        full = common_lead({"the observation": tuple(embed.shape[:-1]), **leads})
        if len(full) < time_axes:
            raise ValueError("The inputs have no time axis; pass (B, T, ...), or use `step`.")
        lead, length = (full[:-1], full[-1]) if time_axes else (full, 1)
        if state is not None:
            common_lead({"the batch": lead, "`state`": self._check_state(state)})
        rows, given = math.prod(lead), dtype if state is None else state[0].dtype
        reset = reset[..., None]
        actions = encode_actions(self.action_space, leaves, dtype, self.clip_actions, reset)
        if length:
            initial = self.initial(1)
            start = (x.expand(rows, -1) for x in initial) if state is None else state
            scan = self._scan(embed.to(dtype), length, rows, observing=True)
            *states, params = scan.observe(
                _shaped(start, (rows,), dtype),
                initial,
                _time_major(actions, lead, length),
                _time_major(embed.to(dtype), lead, length),
                _time_major(reset, lead, length),
                noise(length, rows),
            )
        else:
            states, params = list(self.initial(0)), embed.new_zeros(0)
        return _shaped(states, full, given), params.reshape(*full, *self.latent.param_shape)

    def _dream(
        self,
        start: RSSMState,
        lead: Lead,
        horizon: int,
        actions: Tensor | Callable[[RSSMState], Tensor],
        sample: bool,
        generator: torch.Generator | None,
    ) -> RSSMState:
        if not horizon:
            return _shaped(self.initial(0), (*lead, 0), start[0].dtype)
        rows = math.prod(lead)
        noise = self._noise(horizon, rows, sample, generator)
        state = _shaped(start, (rows,), placement(self)[1])
        scan = self._scan(state.deter, horizon, rows, observing=False)
        states = scan.imagine(state, actions, horizon, noise)
        return _shaped(states, (*lead, horizon), start[0].dtype)

    def _scan(self, like: Tensor, length: int, rows: int, observing: bool) -> Scan:
        parts = self.core, self.latent
        if not self.fast or not is_eager(like):
            return Scan(*parts)
        capture = self.accelerated and graphs.CudaRecorder.accepts(like)
        # Asked for one step of one row, which rearranges no weights.
        if capture and FastScan(*parts, (1, 1, False), observing).fused:
            return GraphScan(*parts, observing, self._graphs)
        use = length, rows, use_native(self, like)
        return FastScan(*parts, use, observing) if FastScan.pays(use, observing) else Scan(*parts)
