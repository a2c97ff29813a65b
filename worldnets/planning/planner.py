"""The search that CEM and MPPI share."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets._base.states import Lead, State, expand, features_of, lead_of, select
from worldnets._base.tensors import constant, noise_like, violated
from worldnets.core.model import Draw, Model
from worldnets.functional import upcast
from worldnets.layers.base import as_size
from worldnets.observations.actions import (
    action_specs,
    decode_actions,
    encode_actions,
    open_elements,
)
from worldnets.spaces import Discrete
from worldnets.spaces.values import as_tensor, common_lead

_CHUNK_VALUES = 2**25  # candidates are imagined in chunks of at most so many features


class Head(Protocol):
    """An actor or a critic."""

    def predict(self, features: Tensor) -> Any: ...


@dataclass
class Planner:
    """Draws plans, imagines them, and refits their distribution to the best, several times.

    It works on action codes: a normal for each continuous value, within its bounds, and a
    categorical for each discrete choice. A plan whose score is not finite ranks last.
    """

    model: Model
    _: KW_ONLY
    horizon: int
    """The steps of a plan."""
    candidates: int
    """The plans imagined for each environment in each iteration."""
    elites: int
    """How many of the best are kept."""
    iterations: int
    cost: Callable[[State, Any], Tensor] | None = None
    """In place of the reward head: states and raw actions `(*B, N, H, ...)` to `(*B, N, H)`."""
    bonus: Callable[[Tensor, Any], Tensor] | None = None
    """Added to each step's reward: from the features before it, and its raw action."""
    critic: Head | Callable[[Tensor], Tensor] | None = None
    """Adds the value of each plan's last state: a `Critic`, or a function of its features."""
    actor: Head | Callable[[Tensor], object] | None = None
    """Proposes some of the candidates: an `Actor`, or a function from features to actions."""
    proposals: int = 24
    discount: float | None = None
    """Multiplies each step's `alive`. By default 1, or with a critic what makes the model's."""
    stochastic: bool = False
    """Draw the imagined latents, in place of taking their mode."""
    hard_ends: bool = False
    """End a plan where termination is likelier than not, in place of weighing by its chance."""
    published: bool = False
    """Search as the papers do. Otherwise the current mean is always a candidate, a deviation at
    most halves in an iteration, an unbounded one may grow, and a goal counts on every step."""

    _std_range: ClassVar[tuple[float, float]]  # the deviation starts at its upper end

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model):
            raise TypeError(f"A planner takes a wn.Model, got {type(self.model).__name__}.")
        for name in ("horizon", "candidates", "elites", "iterations", "proposals"):
            as_size(getattr(self, name), name)
        if max(self.elites, self._proposals + 2) > self.candidates:
            raise ValueError(
                f"`candidates` must be at least `elites` ({self.elites}), and two more than the "
                f"actor's `proposals` ({self._proposals}); got {self.candidates}."
            )
        if self.discount is not None and not 0 <= self.discount <= 1:
            raise ValueError(f"`discount` must be from 0 to 1, got {self.discount}.")
        taken = self.model.action_space
        if (chosen := getattr(self.actor, "action_space", taken)) != taken:
            raise ValueError(f"The actor chooses {chosen}, but the model takes {taken}.")
        if not (self.critic is None or callable(self.critic) or hasattr(self.critic, "predict")):
            raise TypeError(f"`critic` must be a Critic or a function, got {self.critic!r}.")

    @property
    def _proposals(self) -> int:
        return 0 if self.actor is None else self.proposals

    @torch.no_grad()
    def __call__(
        self,
        state: State,
        plan: Tensor | None = None,
        is_first: object = False,
        *,
        goal: object = None,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> tuple[Any, Tensor]:
        """The action `(*B, ...)` for the environment, and the plan: mean codes `(*B, horizon, A)`.

        Args:
            state: `(*B)`, from `model.step`.
            plan: The previous step's, to start the search from.
            is_first: `(*B)`: where `plan` is ignored.
            goal: An observation to reach, in place of rewards: one for all, or `(*B)` of them.
            sample: False takes the best guess, where the planner would draw among its elites.
            generator: The source of all noise.
        """
        space, features = self.model.action_space, features_of(state)
        uniform, lead = self._uniform(features), tuple(features.shape[:-1])
        goal = None if goal is None else self._encoded(goal, lead)
        # Added, so that a choice which the last search ruled out can return.
        mean, is_choice = self._shifted(features, plan, is_first) + uniform, uniform > 0
        std, proposed = torch.full_like(mean, self._std_range[1]), self._propose(state, generator)
        size = max(_CHUNK_VALUES // max(features.numel() * self.horizon, 1), 1)
        chunks = [slice(first, first + size) for first in range(0, self.candidates, size)]
        for _ in range(self.iterations):
            drawn = self._draw(mean, std, is_choice, generator)
            kept = () if self.published else (mean.unsqueeze(-3),)
            actions = decode_actions(space, torch.cat((*proposed, *kept, drawn), -3))
            parts = (select(actions, *[slice(None)] * len(lead), rows) for rows in chunks)
            every = torch.cat([self._score(state, part, goal, generator) for part in parts], -1)
            scores, best = every.topk(self.elites)
            elites = encode_actions(space, actions).take_along_dim(best[..., None, None], -3)
            weights = self._weights(scores)[..., None, None]
            mean, std = self._refit(mean, std, elites, weights)
        message = "No plan has a finite score"
        if violated(scores[..., 0].isfinite().all(), message):
            raise ValueError(f"{message}. Check the state, the weights and the cost for NaN.")
        first = self._choose(
            mean[..., 0, :], std[..., 0, :], elites[..., 0, :], scores, sample, generator
        )
        return decode_actions(space, first), mean

    def _refit(
        self, mean: Tensor, std: Tensor, elites: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The elites' mean and deviation. An unbounded value's also counts how far it has moved."""
        moved = (weights * elites).sum(-3)
        spread = (weights * (elites - moved.unsqueeze(-3)).square()).sum(-3).sqrt()
        if self.published:
            return moved, spread.clamp(*self._std_range)
        spread = spread.maximum(std / 2).clamp(*self._std_range)
        is_open = constant(open_elements(self.model.action_space), torch.bool, mean)
        return moved, torch.where(is_open, spread.maximum((moved - mean).abs()), spread)

    def _weights(self, scores: Tensor) -> Tensor:
        """Of the elites, `(*B, elites)`."""
        raise NotImplementedError

    def _choose(
        self,
        mean: Tensor,
        std: Tensor,
        elites: Tensor,
        scores: Tensor,
        sample: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        """The code `(*B, A)` to act on, from the first step's `mean`, `std` and `elites`."""
        return mean

    def _uniform(self, like: Tensor) -> Tensor:
        """`(A)`: even odds in the entries of a choice, and 0 in those of a continuous value."""
        odds: list[float] = []
        for spec in action_specs(self.model.action_space).values():
            each = math.prod(spec.shape) / spec.width if isinstance(spec, Discrete) else 0.0
            odds += [each] * spec.width
        return constant(tuple(odds), torch.float32, like)

    def _shifted(self, features: Tensor, plan: Tensor | None, is_first: object) -> Tensor:
        """`plan` a step later, with zeros for its last step and for new episodes."""
        lead, device = tuple(features.shape[:-1]), features.device
        shape = (*lead, self.horizon, self.model.action_dim)
        reset = as_tensor(is_first, device, "is_first").bool()
        if reset.dim():
            common_lead({"the state": lead, "`is_first`": tuple(reset.shape)})
        if plan is None:
            return torch.zeros(shape, dtype=torch.float32, device=device)
        if (plan := as_tensor(plan, device, "plan")).shape != shape:
            raise ValueError(
                f"`plan` must have shape {shape}, got {tuple(plan.shape)}. Pass the one that the "
                "previous call returned, or None."
            )
        return F.pad(torch.where(reset[..., None, None], 0, plan[..., 1:, :].float()), (0, 0, 0, 1))

    def _draw(
        self, mean: Tensor, std: Tensor, is_choice: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        """`(*B, N, H, A)`. A choice's entries are log-frequencies plus Gumbel noise."""
        count = self.candidates - self._proposals - (0 if self.published else 1)
        mean = mean.unsqueeze(-3).expand(*mean.shape[:-2], count, *mean.shape[-2:])
        normal = mean + std.unsqueeze(-3) * noise_like(torch.randn, mean, generator)
        gumbel = -(-noise_like(torch.rand, mean, generator).clamp(min=1e-20).log()).log()
        return torch.where(is_choice, mean.clamp(min=1e-20).log() + gumbel, normal)

    def _propose(self, state: State, generator: torch.Generator | None) -> tuple[Tensor, ...]:
        """The actor's plans `(*B, proposals, H, A)`, if there is one."""
        if (actor := self.actor) is None:
            return ()

        def policy(each: State) -> object:
            features = features_of(each)
            return (
                actor.predict(features).sample(generator)
                if hasattr(actor, "predict")
                else actor(features)
            )

        rollouts = self.model.rollout(
            expand(state, len(lead_of(state)), self.proposals),
            policy,
            self.horizon,
            sample=self.stochastic,
            generator=generator,
        )
        return (encode_actions(self.model.action_space, rollouts.actions),)

    def _encoded(self, goal: object, lead: Lead) -> object:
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
        encoded = self.model.encode_goal(space.unflatten(leaves))
        return select(encoded, *[slice(None)] * len(found), None, None)

    def _score(
        self, state: State, actions: object, goal: object, generator: torch.Generator | None
    ) -> Tensor:
        """`(*B, N)`: the discounted rewards, plus the discounted value of the last state."""
        model, by_reward = self.model, goal is None and self.cost is None
        draw = Draw(sample=self.stochastic, generator=generator)
        ahead = model.imagine_plans(state, actions, heads=by_reward, **draw)
        if self.cost is not None:
            cost = self.cost(ahead if ahead.states is None else ahead.states, actions)
            rewards = -_checked(cost, tuple(ahead.features.shape[:-1]), "cost", "step")
        elif goal is not None and self.published:
            return _ranked(-model.goal_cost(ahead.features[..., -1:, :], goal)[..., 0])
        elif goal is not None:
            rewards = -model.goal_cost(ahead.features, goal)
        elif ahead.reward is None:
            raise ValueError("The model predicts no rewards, so plan with a `goal` or a `cost`.")
        else:
            rewards = upcast(ahead.reward)
        if self.bonus is not None:
            start = features_of(state)[..., None, None, :].expand_as(ahead.features[..., :1, :])
            bonus = self.bonus(torch.cat((start, ahead.features[..., :-1, :]), -2), actions)
            rewards = rewards + _checked(bonus, tuple(rewards.shape), "bonus", "step")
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
