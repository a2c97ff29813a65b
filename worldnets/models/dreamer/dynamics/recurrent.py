"""Dynamics whose core has a memory of its own, beside the features."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from worldnets._base.private import pytree
from worldnets._base.states import fold, stack, unfold
from worldnets.layers.base import Carry, Composite, placement, required
from worldnets.models.dreamer.dynamics.protocol import State
from worldnets.models.dreamer.dynamics.rssm import RSSM, Whole, like, restart
from worldnets.models.dreamer.dynamics.state import CarriedState, RSSMState


class RecurrentDynamics(RSSM):
    """An RSSM around a core of yours that carries further tensors, such as an LSTM's cell.

    `filter` keeps that carry only for the last state, so imagine from `out.last`, or from `starts`.

    Args:
        core: A module with two methods. `initial(rows)` gives the first carry: a tuple, or any
            tree, of tensors `(rows, ...)`. `forward(deter, stoch, action, carry)` gives the next
            deter and carry. If it has `stores_carry = False`, replays keep no states.
    """

    def initial(self, *lead: int) -> CarriedState:
        """The state before an episode's first step, with these leading dimensions."""
        rows, (device, dtype) = math.prod(lead), placement(self)
        carry = required(self.core, "core", "initial")(rows)
        state = CarriedState(*super().initial(rows)[:2], carry)
        # Our own layers place their carries, some of which must stay float32.
        return unfold(state if isinstance(self.core, Composite) else state.to(device, dtype), lead)

    def _advance(self, state: Whole, action: Tensor) -> CarriedState:
        deter, carry = self.core(state.deter, state.stoch, action, self._whole(state).carry)
        return CarriedState(like(state.deter, deter, "The core"), state.stoch, carry)

    @torch.no_grad()
    def starts(
        self, states: State, prev_action: object, is_first: object, state: State | None = None
    ) -> CarriedState:
        """Where imagination may start: each of `states`, with the carry that goes with it.

        The other arguments are those that `filter` was given. The core runs over them once more.
        """
        actions, resets = self._read(states.deter, prev_action, is_first)
        lead, seen = tuple(resets.shape[:-1]), RSSMState(states.deter, states.stoch).detach()
        start = self._whole(self._start(state, lead))
        carries = self._carries(start, *fold((seen, actions, resets[..., None]), lead))
        return CarriedState(*seen, unfold(carries, lead))

    def _carries(
        self, state: CarriedState, seen: RSSMState, actions: Tensor, resets: Tensor
    ) -> Carry:
        """The carry `(N, T, ...)` that goes with each of the states `seen`."""
        carries, initial = [], self.initial(1)
        for t in range(actions.shape[1]):
            carries.append(
                self._advance(restart(state, initial, resets[:, t]), actions[:, t]).carry
            )
            state = CarriedState(seen.deter[:, t], seen.stoch[:, t], carries[-1])
        return stack(carries, 1)

    def store(self, state: State) -> dict[str, Tensor]:
        """What a replay keeps of a state, by name: all of it, or nothing."""
        if not getattr(self.core, "stores_carry", True):
            return {}
        carry = pytree.tree_leaves(self._whole(state).carry)
        return super().store(state) | {f"carry{i}": x for i, x in enumerate(carry)}

    def restore(self, stored: Mapping[str, Tensor]) -> CarriedState:
        """The state that `store` kept, on the model's device and in its dtype."""
        if not getattr(self.core, "stores_carry", True):
            raise ValueError(
                "This core's carry is too large for a replay, and without it a state is one that "
                "acting never meets. Pass state=None, to start each window afresh."
            )
        blanks, tree = pytree.tree_flatten(self.initial().carry)
        carry = [stored[f"carry{i}"].to(blank) for i, blank in enumerate(blanks)]
        return CarriedState(*super().restore(stored)[:2], pytree.tree_unflatten(carry, tree))

    def _whole(self, state: object) -> CarriedState:
        if not isinstance(state, CarriedState):
            raise TypeError(
                f"`state` must be a CarriedState, got {type(state).__name__}. The states of a "
                "sequence hold no carry: go on from `out.last`, or from `dynamics.starts`."
            )
        return state
