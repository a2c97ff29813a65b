"""Model-predictive control: from raw observations to raw actions, step by step."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from worldnets._base.states import State, add_time_axis, at_time, expand, map_tensors, select
from worldnets.core.model import Draw, Model
from worldnets.data.resizing import resized
from worldnets.layers.base import as_size, unwrap
from worldnets.observations.actions import decode_actions
from worldnets.planning.methods import ICEM
from worldnets.planning.planner import Planner
from worldnets.planning.prior import Prior
from worldnets.spaces import Image
from worldnets.spaces.values import as_tensor

_SPARE = 0.7  # the share of a deadline that a search may plan to use


class Controller:
    """Keeps the state and the plan of one environment or many, and gives each step's action.

    Args:
        planner: A model, for which it chooses the search; or a planner.
        stride: For a model of every `stride`-th frame, whose actions are blocks `(stride, ...)`.
            The frames between are skipped, and the block's actions given one by one. By default
            that of the model's data.
        replan: The steps of a plan that are played before the next search.
        deadline: Seconds for a call. The search then stops with its best plan so far, and draws
            fewer candidates from then on if even one iteration takes too long.
    """

    def __init__(
        self,
        planner: Planner | Model,
        stride: int | None = None,
        replan: int = 1,
        *,
        deadline: float | None = None,
    ) -> None:
        if not isinstance(planner, Planner):
            if not isinstance(model := unwrap(planner), Model):
                raise TypeError(f"Expected a wn.Model or a planner, got {type(planner).__name__}.")
            planner = ICEM(model, **model.search)
        data, space = planner.model.data, planner.model.action_space
        self.planner, self.replan, self.deadline = planner, as_size(replan, "replan"), deadline
        self.stride = stride = as_size(
            (data.stride if data else 1) if stride is None else stride, "stride"
        )
        if self.replan > planner.horizon:
            raise ValueError(
                f"`replan` must be at most the horizon, {planner.horizon}; got {replan}."
            )
        if stride > 1 and any(spec.shape[:1] != (stride,) for spec in space.leaves.values()):
            raise ValueError(
                f"With stride={stride}, the model's actions must be blocks ({stride}, ...), got "
                f"{space}. Pass the stride that its data was read with."
            )
        if deadline is not None and not deadline > 0:
            raise ValueError(f"`deadline` is in seconds, and must be positive; got {deadline}.")
        self._age = torch.zeros(0, dtype=torch.int64)  # each episode's steps so far
        self._state: State = None
        self._plan: Tensor | None = None
        self._queue: Any = None  # the planned actions, (N, horizon, ...)
        self._block: Any = None  # those under way

    @torch.no_grad()
    def __call__(
        self,
        obs: object,
        is_first: object,
        goal: object = None,
        *,
        weights: Mapping[str, float] | None = None,
        **draw: Unpack[Draw],
    ) -> Any:
        """The action for an observation, as NumPy; or for `(N, ...)` of them, as tensors.

        Args:
            obs: As the environment gives it. Frames are resized to the model's.
            is_first: One flag, or one for each environment.
            goal: An observation to reach, or some of its keys. Without one, rewards count.
            weights: Of the goal's keys.
        """
        began, first = time.monotonic(), as_tensor(is_first, "cpu", "is_first").bool()
        space = self.planner.model.obs_space
        leaves, lead = space.tensors(self._resized(obs, "obs"))
        obs, first = space.unflatten(leaves if lead else expand(leaves, 0, 1)), first.reshape(-1)
        first = first.expand(lead[:1]) if lead and len(first) == 1 else first
        if len(lead) > 1 or (len(first) != len(self._age) and not first.all()):
            raise ValueError(
                f"`is_first` must have one flag for each environment, and all set in the first "
                f"call; got {first.tolist()} beside observations {lead}."
            )
        goal = None if goal is None else self._resized(goal, "goal")
        action = self._act(obs, first, began, {"goal": goal, "weights": weights, **draw})
        return action if lead else map_tensors(lambda x: x[0].cpu().numpy()[()], action)

    def _act(self, obs: object, first: Tensor, began: float, wishes: dict[str, Any]) -> Any:
        model, rows = self.planner.model, torch.arange(len(first))
        if first.all():
            self._age, self._block = torch.zeros_like(rows), model.action_space.example(len(rows))
            self._state = self._plan = self._queue = None
        self._age[first] = 0
        blocks, within = self._age // self.stride, self._age % self.stride
        if (looks := within == 0).any():
            seen = model.step(obs, self._block, first, self._state, sample=False)
            self._state = _where(looks, seen, self._state)
        if (plans := looks & (blocks % self.replan == 0)).any():
            action, plan = self._search(obs, first, began, wishes)
            later = at_time(decode_actions(model.action_space, plan), slice(1, None))
            queue = map_tensors(lambda *parts: torch.cat(parts, 1), add_time_axis(action), later)
            self._plan, self._queue = _where(plans, (plan, queue), (self._plan, self._queue))
        self._block = select(self._queue, rows, blocks % self.replan)
        self._age += 1
        return self._block if self.stride == 1 else select(self._block, rows, within)

    def _search(
        self, obs: object, first: Tensor, began: float, wishes: dict[str, Any]
    ) -> tuple[Any, Tensor]:
        planner, plan = self.planner, self._plan
        model, device = planner.model, planner.model.placement[0]
        prior = Prior(
            model, planner.horizon, torch.zeros(len(first), 1, device=device), not planner.published
        )
        for _ in range(self.replan - 1):  # the planner moves it on by one more
            plan = None if plan is None else prior.shifted(plan)
        if first.any() and prior.data and prior.data.anchor:
            leaves, _ = model.obs_space.tensors(obs, device)
            fresh = prior.held(prior.data.likely_action(model.obs_space, leaves, prior.like))
            plan, first = _where(first, fresh, plan), torch.zeros_like(first)
        if self.deadline is None:
            return planner(self._state, plan, first, **wishes)
        left = _SPARE * self.deadline - (time.monotonic() - began)
        result = planner(self._state, plan, first, deadline=left, **wishes)
        if time.monotonic() - began > self.deadline:
            fewest = max(planner.elites, planner._proposals + 2)
            self.planner = dataclasses.replace(
                planner, candidates=max(planner.candidates * 2 // 3, fewest)
            )
        return result

    def _resized(self, obs: object, name: str) -> object:
        """`obs`, with each frame at the model's size."""
        space = self.planner.model.obs_space
        leaves = space.flatten(obs, partial=True)
        if len(leaves) < len(space.leaves):
            space.require(space.keys_of(obs), name)
        for key, value in leaves.items():
            if isinstance(spec := space.leaves[key], Image):
                x = as_tensor(value, label=space.label(key))
                lead, shape = x.shape[: -len(spec.shape)], x.shape[-len(spec.shape) :]
                if shape != spec.shape:
                    frames = resized(np.reshape(x.cpu().numpy(), (-1, *shape)), spec)
                    leaves[key] = frames.reshape(*lead, *frames.shape[1:])
        return space.unflatten(leaves)


def _where(rows: Tensor, new: Any, old: Any) -> Any:
    if rows.all():
        return new
    return map_tensors(
        lambda a, b: a.where(rows.to(a.device).view(-1, *[1] * (a.dim() - 1)), b), new, old
    )
