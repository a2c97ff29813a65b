"""The search that all planners share."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from worldnets._base.states import State, expand, features_of, lead_of
from worldnets._base.tensors import constant, noise_like, violated
from worldnets.core.model import Model
from worldnets.core.steering import Steered
from worldnets.layers.base import as_size
from worldnets.observations.actions import (
    decode_actions,
    encode_actions,
    has_choices,
    open_elements,
)
from worldnets.planning.prior import Prior
from worldnets.planning.scoring import Goal, Head, Scorer
from worldnets.spaces.values import as_tensor, common_lead

_CHUNK_VALUES = 2**25  # candidates are imagined in chunks of at most so many features

Rate = Callable[[Tensor], tuple[Tensor, Tensor]]  # codes to their scores, and valid codes


@dataclass(kw_only=True)
class Planner(Scorer):
    """Draws plans, imagines them, and refits their distribution to the best, several times.

    It works on action codes: a normal for each continuous value, within its bounds, and a
    categorical for each discrete choice.
    """

    horizon: int
    """The steps of a plan."""
    candidates: int
    """The plans imagined for each environment in each iteration."""
    elites: int
    """How many of the best are kept."""
    iterations: int
    actor: Head | Callable[[Tensor], object] | None = None
    """Proposes some of the candidates: an `Actor`, or a function from features to actions."""
    proposals: int = 24
    colour: float = 0.0
    """The noise's power falls as 1 / f ** colour. Where actions are positions, it is a walk's."""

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
        weights: Mapping[str, float] | None = None,
        deadline: float | None = None,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> tuple[Any, Tensor]:
        """The action `(*B, ...)` for the environment, and the plan: codes `(*B, horizon, A)`.

        Args:
            state: `(*B)`, from `model.step`.
            plan: The previous step's, to start the search from.
            is_first: `(*B)`: where `plan` is ignored.
            goal: An observation to reach, in place of rewards: one for all, or `(*B)` of them.
            weights: Of the goal's keys; 1 for the others.
            deadline: Seconds. No iteration but the first begins if it would end later.
            sample: False takes the best guess, where the planner would draw among its elites.
            generator: The source of all noise.
        """
        began, features = time.monotonic(), features_of(state)
        prior = Prior(self.model, self.horizon, features, not self.published)
        goals = None if goal is None else self._encoded(goal, weights, lead_of(state))
        rate = partial(self._rate, state, goals, generator)
        mean, widest = self._start(prior, state, plan, is_first)
        std, proposed, kept = widest, self._propose(state, generator), list[Tensor]()
        for iteration in range(self.iterations):
            now = time.monotonic()
            count = self._count(iteration) - self._proposals - (not self.published)
            given = [*proposed, *kept, *([] if self.published else [mean.unsqueeze(-3)])]
            drawn = self._draw(prior, mean, std, count - sum(x.shape[-3] for x in kept), generator)
            every, codes = rate(self._improve(torch.cat((*given, drawn), -3), rate, prior, std))
            scores, best = every.topk(self.elites)
            elites = codes.take_along_dim(best[..., None, None], -3)
            mean, std = self._refit(
                mean, std, widest, elites, self._weights(scores)[..., None, None]
            )
            kept = self._kept(elites)
            if deadline is not None and 2 * time.monotonic() - now - began > deadline:
                break
        message = "No plan has a finite score"
        if violated(scores[..., 0].isfinite().all(), message):
            raise ValueError(f"{message}. Check the state, the weights and the cost for NaN.")
        first, plan = self._choose(mean, std, elites, scores, sample, generator)
        return decode_actions(self.model.action_space, first), plan

    def _start(
        self, prior: Prior, state: State, plan: Tensor | None, is_first: object
    ) -> tuple[Tensor, Tensor]:
        """The first mean and deviation."""
        lead, device = lead_of(state), prior.odds.device
        reset = as_tensor(is_first, device, "is_first").bool()
        if reset.dim():
            common_lead({"the state": lead, "`is_first`": tuple(reset.shape)})
        mean, is_lost = prior.usual().expand(*lead, -1, -1), reset.new_ones(lead)
        if prior.is_walk and isinstance(state, Steered) and state.held.action.shape[-1]:
            mean, is_lost = prior.held(state.held.action), ~state.held.is_known[..., 0]
        if plan is not None:
            if (plan := as_tensor(plan, device, "plan")).shape != mean.shape:
                raise ValueError(
                    f"`plan` must have shape {tuple(mean.shape)}, got {tuple(plan.shape)}. Pass "
                    "the one that the previous call returned, or None."
                )
            mean = torch.where(reset[..., None, None], mean, prior.shifted(plan.float()))
            is_lost = is_lost & reset
        # The odds are added, so that a choice which the last search ruled out can return.
        return mean + prior.odds, prior.deviation(self._std_range[1], is_lost)

    def _draw(
        self, prior: Prior, mean: Tensor, std: Tensor, count: int, generator: torch.Generator | None
    ) -> Tensor:
        """`(*B, count, H, A)`. A choice's entries are log-frequencies plus Gumbel noise."""
        mean = expand(mean, mean.dim() - 2, max(count, 1))
        noise = prior.correlated(noise_like(torch.randn, mean, generator), self.colour)
        normal = mean + std.unsqueeze(-3) * noise
        if not has_choices(prior.space):
            return normal
        gumbel = -(-noise_like(torch.rand, mean, generator).clamp(min=1e-20).log()).log()
        return torch.where(prior.odds > 0, mean.clamp(min=1e-20).log() + gumbel, normal)

    def _rate(
        self, state: State, goal: Goal | None, generator: torch.Generator | None, codes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The scores `(*B, N)`, and the codes of the valid actions that `codes` stand for."""
        space, scores, valid = self.model.action_space, [], []
        size = max(_CHUNK_VALUES // max(features_of(state).numel() * self.horizon, 1), 1)
        for chunk in codes.split(size, -3):
            actions = decode_actions(space, chunk)
            scores.append(self._score(state, actions, goal, generator))
            valid.append(encode_actions(space, actions))
        return torch.cat(scores, -1), torch.cat(valid, -3)

    def _refit(
        self, mean: Tensor, std: Tensor, widest: Tensor, elites: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The elites' mean and deviation. An unbounded value's also counts how far it has moved."""
        moved = (weights * elites).sum(-3)
        spread = (weights * (elites - moved.unsqueeze(-3)).square()).sum(-3).sqrt()
        least = widest * (self._std_range[0] / self._std_range[1])
        if self.published:
            return moved, spread.clamp(least, widest)
        spread = spread.maximum(std / 2).clamp(least, widest)
        is_open = constant(open_elements(self.model.action_space), torch.bool, mean)
        return moved, torch.where(is_open, spread.maximum((moved - mean).abs()), spread)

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

    # Where the planners differ.

    def _count(self, iteration: int) -> int:
        """The candidates of an iteration."""
        return self.candidates

    def _improve(self, codes: Tensor, rate: Rate, prior: Prior, std: Tensor) -> Tensor:
        """The candidates, before they are ranked."""
        return codes

    def _weights(self, scores: Tensor) -> Tensor:
        """Of the elites, `(*B, elites)`. By default all that are finite count alike."""
        return torch.where(scores.isfinite(), 0, scores.float()).nan_to_num().softmax(-1)

    def _kept(self, elites: Tensor) -> list[Tensor]:
        """What the next iteration's candidates include."""
        return []

    def _choose(
        self,
        mean: Tensor,
        std: Tensor,
        elites: Tensor,
        scores: Tensor,
        sample: bool,
        generator: torch.Generator | None,
    ) -> tuple[Tensor, Tensor]:
        """The code `(*B, A)` to act on, and the plan."""
        return mean[..., 0, :], mean
