"""Play a planner step by step."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from worldnets._base.states import State, map_tensors, select
from worldnets.core.model import Draw
from worldnets.layers.base import as_size
from worldnets.observations.actions import decode_actions
from worldnets.planning.planner import Planner
from worldnets.spaces.values import as_tensor


class Controller:
    """Keeps the state and the plan of N environments, and gives each step's action.

    Args:
        planner: With its model.
        stride: For a model of every `stride`-th frame, whose actions are blocks `(stride, ...)`.
            The frames between are skipped, and the block's actions given one by one.
        replan: The steps of a plan that are played before the next search.
    """

    def __init__(self, planner: Planner, stride: int = 1, replan: int = 1) -> None:
        self.planner, self.stride = planner, as_size(stride, "stride")
        self.replan, space = as_size(replan, "replan"), planner.model.action_space
        if self.replan > planner.horizon:
            raise ValueError(
                f"`replan` must be at most the horizon, {planner.horizon}; got {replan}."
            )
        if stride > 1 and any(spec.shape[:1] != (stride,) for spec in space.leaves.values()):
            raise ValueError(
                f"With stride={stride}, the model's actions must be blocks ({stride}, ...), got "
                f"{space}. Pass the stride that its data was read with."
            )
        self._age = torch.zeros(0, dtype=torch.int64)  # each episode's steps so far
        self._state: State = None
        self._plan: Tensor | None = None
        self._queue: Any = None  # the planned actions, (N, horizon, ...)
        self._block: Any = None  # those under way

    @torch.no_grad()
    def __call__(
        self, obs: object, is_first: object, goal: object = None, **draw: Unpack[Draw]
    ) -> Any:
        """The actions `(N, ...)` for observations `(N, ...)`, as a `Recorder` has them."""
        model, first = self.planner.model, as_tensor(is_first, "cpu", "is_first").bool()
        if first.dim() != 1 or (len(first) != len(self._age) and not first.all()):
            raise ValueError(
                f"`is_first` must have one flag for each environment, and all set in the first "
                f"call; got {first.tolist()}."
            )
        if first.all():
            self._age, self._state, self._plan = (
                torch.zeros_like(first, dtype=torch.int64),
                None,
                None,
            )
            self._queue, self._block = None, model.action_space.example(len(first))
        self._age[first] = 0
        blocks, within, rows = (
            self._age // self.stride,
            self._age % self.stride,
            torch.arange(len(first)),
        )
        looks = within == 0
        if looks.any():
            seen = model.step(obs, self._block, first, self._state, sample=False)
            self._state = _where(looks, seen, self._state)
        if (plans := looks & (blocks % self.replan == 0)).any():
            start = self._plan if self.replan == 1 else None
            action, plan = self.planner(self._state, start, first, goal=goal, **draw)
            later = select(decode_actions(model.action_space, plan), slice(None), slice(1, None))
            queue = map_tensors(lambda now, rest: torch.cat((now[:, None], rest), 1), action, later)
            self._plan, self._queue = _where(plans, (plan, queue), (self._plan, self._queue))
        self._block = select(self._queue, rows, blocks % self.replan)
        self._age += 1
        return self._block if self.stride == 1 else select(self._block, rows, within)


def _where(rows: Tensor, new: Any, old: Any) -> Any:
    if rows.all():
        return new
    return map_tensors(
        lambda a, b: a.where(rows.to(a.device).view(-1, *[1] * (a.dim() - 1)), b), new, old
    )
