"""Dynamics whose core has a memory of its own, beside the features."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from worldnets._private import pytree
from worldnets.dynamics.base import LatentDynamics, regroup
from worldnets.dynamics.loops import restart
from worldnets.dynamics.protocol import Filtered, State
from worldnets.dynamics.state import CarriedState, RSSMState, map_tensors
from worldnets.layers.base import Carry, placement, required


class RecurrentDynamics(LatentDynamics[CarriedState]):
    """An RSSM around a core of yours that carries further tensors, such as an LSTM's cell.

    It does the loops, the resets, the action codes and the draws. `filter` keeps the carry only for
    the last state, so imagine from `out.last`, or from `starts`.

    Args:
        core: A module with two methods. `initial(rows)` gives the first carry: a tuple, or any
            tree, of tensors `(rows, ...)`. `forward(deter, stoch, action, carry)` gives the next
            deter and carry. If it has `stores_carry = False`, replays keep only deter and stoch.
        latent, action_space, clip_actions: As for `RSSM`.
    """

    def initial(self, *lead: int) -> CarriedState:
        """The state before an episode's first step, with these leading dimensions."""
        (device, dtype), rows = placement(self), math.prod(lead)
        sizes = self.deter_dim, self.stoch_dim
        deter, stoch = (torch.zeros(rows, n, device=device, dtype=dtype) for n in sizes)
        carry = required(self.core, "core", "initial")(rows)
        return regroup(CarriedState(deter, stoch, carry).to(device, dtype), (rows,), lead)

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
        return self._filter(embed, prev_action, is_first, state, self._noise(sample, generator))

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
        """Call the module."""
        return self(embed, prev_action, is_first, state, sample=sample, generator=generator)

    @torch.no_grad()
    def starts(
        self, states: State, prev_action: object, is_first: object, state: State | None = None
    ) -> CarriedState:
        """Where imagination may start: each of `states`, with the carry that goes with it.

        The other arguments are those that `filter` was given. The core runs over them once more.
        """
        (actions, _, resets), lead = self._sequences(states.deter, prev_action, is_first)
        rows = (actions.shape[0],)
        seen = regroup(RSSMState(states.deter, states.stoch).detach(), lead, rows)
        carries = self._carries(*self._start(state, lead), seen, actions, resets)
        return regroup(CarriedState(*seen, carries), rows, lead)

    def store(self, state: State) -> dict[str, Tensor]:
        """What of a whole state is small enough to keep in a replay, by name."""
        kept = self._carried(state).carry if getattr(self.core, "stores_carry", True) else ()
        carry = {f"carry{i}": x for i, x in enumerate(pytree.tree_leaves(kept))}
        return super().store(state) | carry

    def restore(self, stored: Mapping[str, Tensor]) -> CarriedState:
        """A whole state from what `store` kept, on the model's device and in its dtype."""
        state = super().restore(stored)
        blanks, tree = pytree.tree_flatten(state.carry)
        carry = [stored.get(f"carry{i}", blank).to(blank) for i, blank in enumerate(blanks)]
        return CarriedState(state.deter, state.stoch, pytree.tree_unflatten(carry, tree))

    def _carries(
        self,
        state: CarriedState,
        initial: CarriedState,
        seen: RSSMState,
        actions: Tensor,
        resets: Tensor,
    ) -> Carry:
        """The carry `(N, T, ...)` that goes with each of the states `seen`."""
        carries = []
        for t in range(actions.shape[1]):
            carries.append(self._advance(restart(state, initial, resets[:, t]), actions[:, t])[1])
            state = CarriedState(seen.deter[:, t], seen.stoch[:, t], carries[-1])
        return map_tensors(lambda *steps: torch.stack(steps, 1), *carries)

    def _whole(self, state: CarriedState) -> CarriedState:
        return state

    def _carried(self, state: object) -> CarriedState:
        if not isinstance(state, CarriedState):
            raise TypeError(
                f"`state` must be a CarriedState, got {type(state).__name__}. The states of a "
                "sequence hold no carry: go on from `out.last`, or from `dynamics.starts`."
            )
        return state
