"""What a plan is worth."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from worldnets._base.states import Lead, State, features_of, select
from worldnets.core.model import Draw, Model
from worldnets.functional import upcast
from worldnets.spaces.values import common_lead

# Where actions are positions, a step counts as this power of its number, so that a detour can pay.
# Other actions can jump, and would put off arriving.
_PATIENCE = 3

Goal = list[tuple[float, Any]]  # encoded parts, each with its weight


class Head(Protocol):
    """An actor or a critic."""

    def predict(self, features: Tensor) -> Any: ...


@dataclass
class Scorer:
    """Imagines plans, and scores them. One whose score is not finite ranks last."""

    model: Model
    _: KW_ONLY
    cost: Callable[[State, Any], Tensor] | None = None
    """In place of the reward head: states and raw actions `(*B, N, H, ...)` to `(*B, N, H)`."""
    bonus: Callable[[Tensor, Any], Tensor] | None = None
    """Added to each step's reward: from the features before it, and its raw action."""
    critic: Head | Callable[[Tensor], Tensor] | None = None
    """Adds the value of each plan's last state: a `Critic`, or a function of its features."""
    discount: float | None = None
    """Multiplies each step's `alive`. By default 1, or with a critic what makes the model's."""
    stochastic: bool = False
    """Draw the imagined latents, in place of taking their mode."""
    hard_ends: bool = False
    """End a plan where termination is likelier than not, in place of weighing by its chance."""
    caution: float = 0.0
    """What a step loses for each unit of an ensemble's disagreement, to stay near the data."""
    published: bool = False
    """Search as the papers do. Otherwise the current mean is always a candidate, a deviation at
    most halves in an iteration, an unbounded one may grow, a goal counts on every step, and
    the search starts from what the model knows of its data."""

    def _encoded(self, goal: object, weights: Mapping[str, float] | None, lead: Lead) -> Goal:
        """The goal, encoded once, with axes for the candidates and the steps."""
        if self.cost is not None:
            raise ValueError("The planner has a `cost`, so it takes no `goal`; leave one out.")
        if self.bonus is not None and self.published:
            raise ValueError("A published search to a goal takes no `bonus`; leave one out.")
        space = self.model.obs_space
        leaves, found = space.tensors(goal, partial=True)
        if len(leaves) < len(space.leaves):  # a whole observation may hold more, as for `step`
            space.require(space.keys_of(goal), "goal")
        if found:
            common_lead({"the state": lead, "`goal`": found})
        if weights and not weights.keys() <= leaves.keys():
            raise ValueError(f"`weights` names {list(weights)}, but the goal has {list(leaves)}.")
        parts = [(1.0, leaves)]
        if weights:
            scored = (key for key in leaves if key not in self.model.conditions)
            parts = [(weights.get(key, 1.0), {key: leaves[key]}) for key in scored]
        axes = *[slice(None)] * len(found), None, None
        return [(w, select(self.model.encode_goal(space.unflatten(x)), *axes)) for w, x in parts]

    def _distance(self, features: Tensor, goal: Goal) -> Tensor:
        return torch.stack([w * self.model.goal_cost(features, part) for w, part in goal]).sum(0)

    def _score(
        self, state: State, actions: object, goal: Goal | None, generator: torch.Generator | None
    ) -> Tensor:
        """`(*B, N)`: the discounted rewards, plus the discounted value of the last state."""
        model, by_reward = self.model, goal is None and self.cost is None
        draw = Draw(sample=self.stochastic, generator=generator)
        ahead = model.imagine_plans(state, actions, heads=by_reward or self.caution > 0, **draw)
        if self.cost is not None:
            cost = self.cost(ahead if ahead.states is None else ahead.states, actions)
            rewards = -_checked(cost, tuple(ahead.features.shape[:-1]), "cost", "step")
        elif goal is not None and self.published:
            return _ranked(-self._distance(ahead.features[..., -1:, :], goal)[..., 0])
        elif goal is not None:
            rewards = -self._distance(ahead.features, goal)
            if model.data is not None and model.data.is_smooth:
                steps = torch.arange(1, rewards.shape[-1] + 1, device=rewards.device)
                rewards = rewards * (steps / len(steps)) ** _PATIENCE
        elif ahead.reward is None:
            raise ValueError("The model predicts no rewards, so plan with a `goal` or a `cost`.")
        else:
            rewards = upcast(ahead.reward)
        if self.bonus is not None:
            start = features_of(state)[..., None, None, :].expand_as(ahead.features[..., :1, :])
            bonus = self.bonus(torch.cat((start, ahead.features[..., :-1, :]), -2), actions)
            rewards = rewards + _checked(bonus, tuple(rewards.shape), "bonus", "step")
        if self.caution:
            if ahead.doubt is None:
                raise ValueError("`caution` needs a model with an ensemble, such as pets.")
            rewards = rewards - self.caution * ahead.doubt
        # A cost goes on after an episode's end, or ending it would look attractive.
        alive = ahead.alive if by_reward else None
        if self.hard_ends and alive is not None:
            alive = torch.where(alive < 0.5 * model.learnt_discount, 0, model.learnt_discount)
        reach = self._rates(rewards, alive).cumprod(-1)
        scores = rewards[..., 0] + (reach[..., :-1] * rewards[..., 1:]).sum(-1)
        if self.critic is not None:
            critic, last = self.critic, ahead.features[..., -1, :]
            value = critic.predict(last).mean if hasattr(critic, "predict") else critic(last)
            scores = scores + reach[..., -1] * _checked(
                value, tuple(scores.shape), "critic", "plan"
            )
        return _ranked(scores)

    def _rates(self, rewards: Tensor, alive: Tensor | None) -> Tensor:
        """What each step leaves of the future. With a critic, that is its values' discount."""
        rate = 1.0 if self.discount is None else self.discount
        if self.discount is None and self.critic is not None:
            rate = self.model.discount / (1 if alive is None else self.model.learnt_discount)
        return torch.full_like(rewards, rate) if alive is None else rate * alive


def _ranked(scores: Tensor) -> Tensor:
    return torch.where(scores.isfinite(), scores, -math.inf)


def _checked(x: object, lead: Lead, name: str, unit: str) -> Tensor:
    if not isinstance(x, Tensor) or x.shape != lead:
        found = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(
            f"`{name}` must give a tensor of one number per {unit}, {lead}; got {found}."
        )
    return upcast(x)
