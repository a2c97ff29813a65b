"""Where a search starts: around the last action at the data's pace, or over the whole range."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets._base.tensors import constant
from worldnets.core.model import Model
from worldnets.core.profile import block, unblock
from worldnets.observations.actions import action_specs
from worldnets.spaces import Discrete

_REACH = 2.25  # how much further than the data's actions a plan may wander
_MEMORY = 0.96  # the correlation of its noise from one action to the next


class Prior:
    """The distribution of plans `(horizon, A)`, as codes, before any has been scored.

    Attributes:
        odds: `(A)`: even odds in the entries of a choice, and 0 in those of a continuous value.
        is_walk: Whether the data's actions are positions, so that a plan goes on from the last.
    """

    def __init__(self, model: Model, horizon: int, like: Tensor, uses_data: bool) -> None:
        self.space, self.horizon, self.like = model.action_space, horizon, like
        self.data = model.data if uses_data else None
        self.is_walk = self.data is not None and self.data.is_smooth
        self.stride = 1 if self.data is None else self.data.stride
        odds: list[float] = []
        for spec in action_specs(self.space).values():
            odds += [math.prod(spec.shape) / spec.width * isinstance(spec, Discrete)] * spec.width
        self.odds = self._tensor(tuple(odds))

    def _tensor(self, values: tuple[float, ...]) -> Tensor:
        return constant(values, torch.float32, self.like)

    def held(self, action: Tensor) -> Tensor:
        """The plan `(*B, horizon, A)` that repeats the code of one action, but for its choices."""
        steps = action[..., None, :].expand(*action.shape[:-1], self.horizon * self.stride, -1)
        return block(steps.float(), self.space, self.stride) * (self.odds == 0)

    def usual(self) -> Tensor:
        """The plan that holds the data's mean action, or the middle of the range."""
        return self.held(0 * self.odds if self.data is None else self._tensor(self.data.mean))

    def shifted(self, plan: Tensor) -> Tensor:
        """`plan` a step later. Its new last step holds the one before, or is the usual one."""
        last = unblock(plan, self.space, self.stride)[..., -1, :]
        tail = self.held(last) if self.is_walk else self.usual().expand_as(plan)
        return torch.cat((plan[..., 1:, :], tail[..., :1, :]), -2)

    def deviation(self, widest: float, is_lost: Tensor) -> Tensor:
        """`(*B, horizon, A)`. Under `is_lost` `(*B)`, a walk does not know where it starts."""
        if self.data is None:
            return torch.full_like(self.usual(), widest).expand(*is_lost.shape, -1, -1)
        spread = (2 * widest * self._tensor(self.data.deviation)).expand(
            self.horizon * self.stride, -1
        )
        spread = spread.where(spread > 2 * widest, spread.clamp(max=widest))  # unless unbounded
        if self.is_walk:
            steps = torch.arange(1, len(spread) + 1, device=spread.device)[:, None]
            walk = (_REACH * self._tensor(self.data.pace) * steps.sqrt()).minimum(spread)
            spread = torch.where(is_lost[..., None, None], spread / 2, walk)
        return block(spread, self.space, self.stride).expand(*is_lost.shape, -1, -1)

    def correlated(self, noise: Tensor, colour: float) -> Tensor:
        """White `noise` `(*B, horizon, A)`, as a walk's, or else of power 1 / f ** colour."""
        if not (self.is_walk or colour):
            return noise
        count = self.horizon * self.stride
        mixing = _mixing(count, None if self.is_walk else colour).to(noise)
        return block(mixing @ unblock(noise, self.space, self.stride), self.space, self.stride)


@functools.lru_cache(32)
@torch.inference_mode(False)
def _mixing(count: int, colour: float | None) -> Tensor:
    """The `(count, count)` matrix with rows of length 1 that correlates white noise in time."""
    lags = torch.arange(count)[:, None] - torch.arange(count)
    if colour is None:
        mixing = (_MEMORY ** lags.double()).tril()
        mixing[:, 1:] *= math.sqrt(1 - _MEMORY**2)
    else:
        amplitudes = torch.fft.rfftfreq(count).clamp(min=1 / count) ** (-colour / 2)
        mixing = torch.fft.irfft(amplitudes, count)[lags % count]
    return F.normalize(mixing.float(), dim=1)
