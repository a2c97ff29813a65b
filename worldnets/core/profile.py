"""What a model knows of the data that it learnt from."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from worldnets._base.tensors import constant
from worldnets.functional import upcast
from worldnets.observations.actions import action_specs, encode_leaves
from worldnets.observations.keys import flatten_event
from worldnets.replay import SequenceReplay
from worldnets.replay.ring import pick
from worldnets.spaces import Schema, Vector
from worldnets.spaces.specs import Spec

_STEPS, _WIDEST = 20_000, 256
_SMOOTH = 0.5  # of their deviation, by which actions that are positions change at most in a step

Floats = tuple[float, ...]


class Profile(NamedTuple):
    """How a dataset's actions are distributed, as codes, and how they change from step to step.

    With a stride, the numbers are of one action within a block.
    """

    stride: int
    mean: Floats
    deviation: Floats
    pace: Floats
    """The root mean square of the change from one action to the next; 0 for a discrete choice."""
    anchor_keys: tuple[str, ...] = ()
    """Observed vectors that tell about where the next action lies, as joints tell their targets."""
    anchor: Floats = ()
    """The linear map from those and a 1 to that action, row by row."""
    moving_keys: tuple[str, ...] = ()
    movement: tuple[Floats, ...] = ()
    """For each of those observed vectors, the root mean square of each value's change in a step."""

    @classmethod
    def of(
        cls, replay: SequenceReplay, space: Schema, observed: Mapping[str, Spec]
    ) -> "Profile | None":
        """For the actions `space`, from a fixed sample. None if episodes are too short."""
        lanes, firsts, sizes = replay._episodes()
        if sizes.max(initial=0) < 3:
            return None
        episodes, places = pick((sizes - 2).clip(min=0), _STEPS, np.random.default_rng(0))
        steps = (firsts[episodes] + places)[:, None] + np.arange(1, 3)
        slots, columns = replay._ring.slots(lanes[episodes, None], steps), replay._ring.data
        stride = replay.stride
        names = {key: f"prev_action/{key}".removesuffix("/") for key in space.leaves}
        leaves = {key: torch.from_numpy(columns[name][slots]) for key, name in names.items()}
        actions = unblock(encode_leaves(space, leaves, torch.float64, "none"), space, stride)
        specs = action_specs(space).values()
        moves = [isinstance(x, Vector) for x in specs for _ in range(x.width // stride)]
        pace = actions.diff(dim=1).square().mean((0, 1)).sqrt() * torch.tensor(moves)
        moments = actions.mean((0, 1)), actions.std((0, 1)), pace
        profile = cls(stride, *(tuple(x.tolist()) for x in moments))

        keys = tuple(k for k, x in observed.items() if isinstance(x, Vector) and x.width <= _WIDEST)
        seen = [columns[replay.obs_space.label(key)][slots].reshape(_STEPS, 2, -1) for key in keys]
        seen = [torch.from_numpy(x.astype(np.float64)) for x in seen]
        is_real = torch.from_numpy(~replay._ring.read(["obs_missing"], slots)["obs_missing"].any(1))
        movement = (x[is_real].diff(dim=1).square().mean((0, 1)).sqrt().nan_to_num() for x in seen)
        profile = profile._replace(
            moving_keys=keys, movement=tuple(tuple(x.tolist()) for x in movement)
        )
        if not (profile.is_smooth and 0 < sum(x.shape[-1] for x in seen) <= _WIDEST):
            return profile
        weights, missed = _regress(torch.cat(seen, -1)[:, 0], actions[:, stride])
        if not profile._is_small(missed.tolist()):
            return profile
        return profile._replace(anchor_keys=keys, anchor=tuple(weights.flatten().tolist()))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any] | None) -> "Profile | None":
        """The inverse of `_asdict`."""
        if fields is None:
            return None
        return cls(**{name: _frozen(x) for name, x in fields.items()})

    @property
    def is_smooth(self) -> bool:
        """Whether the actions change little at each step, as positions do, and torques do not."""
        return self._is_small(self.pace)

    def _is_small(self, spreads: Floats | list[float]) -> bool:
        rows = zip(spreads, self.deviation, self.pace, strict=True)
        shares = sorted(spread / deviation for spread, deviation, pace in rows if pace > 1e-6)
        return bool(shares) and shares[len(shares) // 2] < _SMOOTH

    def likely_action(self, space: Schema, obs: Mapping[str, Tensor], like: Tensor) -> Tensor:
        """The code `(*B, A)` of one action after `obs`. Without an anchor, it is the mean."""
        if not self.anchor:
            return constant(self.mean, like.dtype, like).expand(*like.shape[:-1], -1)
        seen = [flatten_event(space.leaves[key], obs[key]).float() for key in self.anchor_keys]
        inputs = torch.cat((*seen, torch.ones_like(seen[0][..., :1])), -1)
        weights = constant(self.anchor, torch.float32, like).view(inputs.shape[-1], -1)
        return (
            (inputs[..., None] * weights).sum(-2).to(like.dtype)
        )  # autocast would round a product

    def steps_apart(self, space: Schema, key: str, now: Tensor, goal: Tensor) -> Tensor:
        """`(*B)`: the distance between raw values of a moving key, in units of a step's change.

        What is hard to move then counts for more, as a pushed block does beside its pusher.
        """
        offset = flatten_event(space.leaves[key], upcast(now) - goal)
        weights = tuple(1 / x if x else 0.0 for x in self.movement[self.moving_keys.index(key)])
        return torch.linalg.vector_norm(offset * constant(weights, offset.dtype, offset), dim=-1)


def _frozen(x: Any) -> Any:
    return tuple(map(_frozen, x)) if isinstance(x, list | tuple) else x


def _regress(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression: the weights over their bias, and the deviation of what they miss."""
    scale = x.std(0).where(x.std(0) > 1e-6 * (1 + x.mean(0).abs()), math.inf)
    z = (x - x.mean(0)) / scale
    weights = torch.linalg.solve(z.T @ z + 1e-3 * len(z) * torch.eye(len(z.T)), z.T @ y)
    weights = weights / scale[:, None]
    missed = y - x @ weights
    return torch.cat((weights, missed.mean(0, keepdim=True))), missed.std(0)


def unblock(codes: Tensor, space: Schema, stride: int) -> Tensor:
    """The codes `(*B, T, A)` of blocks, as `(*B, T * stride, A / stride)` of single actions."""
    if stride == 1:
        return codes
    keys = codes.split([spec.width for spec in action_specs(space).values()], -1)
    return torch.cat([rearrange(x, "... t (s a) -> ... (t s) a", s=stride) for x in keys], -1)


def block(codes: Tensor, space: Schema, stride: int) -> Tensor:
    """The inverse of `unblock`."""
    if stride == 1:
        return codes
    keys = codes.split([spec.width // stride for spec in action_specs(space).values()], -1)
    return torch.cat([rearrange(x, "... (t s) a -> ... t (s a)", s=stride) for x in keys], -1)
