"""What dynamics read beside an action: how it has changed, and the conditions."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from worldnets._base.states import State, features_of, map_tensors
from worldnets._base.tensors import constant
from worldnets.core.profile import Profile, block, unblock
from worldnets.layers.base import Composite
from worldnets.layers.linear import Linear
from worldnets.observations.encoder import MultiEncoder
from worldnets.observations.own import KeyedEncoder
from worldnets.spaces import Schema
from worldnets.spaces.schema import Checked

_CONDITION_DIM = 64
_LARGEST_CHANGE = 8.0  # in units of the data's pace


class Held(NamedTuple):
    """What steers the step after a state."""

    action: Tensor  # (*B, A): the code of the last single action, or of a likely one
    is_known: Tensor  # (*B, 1): whether it is more than the data's mean
    condition: Tensor  # (*B, C)


class Steered(NamedTuple):
    """A family's own state, whose attributes it has too, and what is held through a rollout."""

    inner: State
    held: Held

    @property
    def features(self) -> Tensor:
        return features_of(self.inner)

    def detach(self) -> "Steered":
        """The same state, cut from its graph, to carry into the next batch."""
        return map_tensors(lambda x: x.detach(), self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in getattr(self.inner, "_fields", ()):
            raise AttributeError(name)
        return getattr(self.inner, name)


class Steering(Composite):
    """Appends to each action's code its change, if `reads_change`, and the conditions' embedding.

    Where actions are positions, what moves the world is a small difference between large numbers.
    A network is slow to find that by itself.
    """

    def __init__(
        self,
        spaces: tuple[Schema, Schema],
        conditions: Collection[str],
        encoders: Mapping[str, nn.Module],
        reads_change: bool,
    ) -> None:
        super().__init__()
        (self.obs_space, self.action_space), self.reads_change = spaces, reads_change
        self.condition_dim, self.encoder = _CONDITION_DIM if conditions else 0, None
        if conditions:
            default = partial(MultiEncoder.from_space, depth=4, kernel=3, units=128, layers=1)
            self.encoder = KeyedEncoder(self.obs_space.only(conditions), encoders, default)
            # Together the values weigh as much as an action, which they would otherwise drown.
            self.narrow = Linear(self.encoder.output_dim, _CONDITION_DIM, scale=0.4)

    def blank(self, like: Tensor, action_dim: int, data: Profile | None) -> Held:
        """Before an episode's first step, with the leading dimensions of `like` `(*B, F)`."""
        width = action_dim // data.stride if data and self.reads_change else 0
        action, known, condition = (
            like.new_zeros(*like.shape[:-1], n) for n in (width, 1, self.condition_dim)
        )
        return Held(action, known.bool(), condition)

    def embed(self, obs: Checked) -> Tensor | None:
        """`(*B, condition_dim)`, if there are conditions."""
        return None if self.encoder is None else self.narrow(self.encoder(obs))

    def observe(
        self, obs: Checked, codes: Tensor, first: Tensor, before: Held, data: Profile | None
    ) -> tuple[Tensor, Held]:
        """For `(N, T)` steps: what the dynamics read, and what is held after each."""
        embedded, first = self.embed(obs), first[..., None]
        condition = codes[..., :0] if embedded is None else embedded.to(codes.dtype)
        if not (data and self.reads_change):
            return torch.cat((codes, condition), -1), Held(codes[..., :0], ~first, condition)
        last = unblock(codes, self.action_space, data.stride)[:, data.stride - 1 :: data.stride]
        last = torch.where(first, data.likely_action(self.obs_space, obs.leaves, last), last)
        known = ~first | bool(data.anchor)
        earlier = torch.cat((before.action[:, None], last[:, :-1]), 1)
        was_known = torch.cat((before.is_known[:, None], known[:, :-1]), 1)
        change = self._change(codes, earlier, was_known, data).masked_fill(first, 0)
        return torch.cat((codes, change, condition), -1), Held(last, known, condition)

    def imagine(self, codes: Tensor, held: Held, data: Profile | None) -> tuple[Tensor, Held]:
        """For `codes` `(*B, H, A)`: what the dynamics read, and what is held after the last."""
        condition = held.condition[..., None, :].expand(*codes.shape[:-1], -1).to(codes.dtype)
        after = held._replace(is_known=torch.ones_like(held.is_known))
        if not (data and self.reads_change):
            return torch.cat((codes, condition), -1), after
        last = unblock(codes, self.action_space, data.stride)[
            ..., data.stride - 1 :: data.stride, :
        ]
        earlier = torch.cat((held.action[..., None, :].to(last.dtype), last[..., :-1, :]), -2)
        is_later = torch.arange(codes.shape[-2], device=codes.device)[:, None] > 0
        change = self._change(codes, earlier, held.is_known[..., None, :] | is_later, data)
        return torch.cat((codes, change, condition), -1), after._replace(action=last[..., -1, :])

    def _change(self, codes: Tensor, earlier: Tensor, is_known: Tensor, data: Profile) -> Tensor:
        """`(*B, A)`: each action less the one before it, over the data's pace."""
        actions = unblock(codes[..., None, :], self.action_space, data.stride)
        earlier = torch.where(is_known, earlier, actions[..., 0, :])
        change = actions - torch.cat((earlier[..., None, :], actions[..., :-1, :]), -2)
        scale = constant(tuple(1 / x if x > 1e-6 else 0.0 for x in data.pace), codes.dtype, codes)
        change = (change * scale).clamp(-_LARGEST_CHANGE, _LARGEST_CHANGE)
        return block(change, self.action_space, data.stride)[..., 0, :]
