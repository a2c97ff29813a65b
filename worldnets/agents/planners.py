"""Choose actions by searching a model's imagination, with no actor needed."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from worldnets._tensors import constant, noise_like, violated
from worldnets.agents.actor import Actor
from worldnets.agents.critic import Critic
from worldnets.distributions.draws import draw_index
from worldnets.dynamics import State, decode_actions, encode_actions
from worldnets.dynamics.actions import action_specs, action_width
from worldnets.functional import upcast
from worldnets.layers.base import as_size
from worldnets.spaces import Discrete
from worldnets.spaces.values import as_tensor, common_lead
from worldnets.world_model import WorldModel


@dataclass
class Planner:
    """Draws plans, imagines them, and refits their distribution to the best, several times.

    It works on action codes: a normal for each continuous value, within its bounds, and a
    categorical for each discrete choice. A plan whose score is NaN ranks last.

    Two additions to the published methods keep a short search from stalling: the current mean is
    always a candidate, and a deviation at most halves in each iteration.
    """

    model: WorldModel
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
    critic: Critic | None = None
    """Adds the value of each plan's last state."""
    actor: Actor | None = None
    """Proposes `proposals` of the candidates."""
    proposals: int = 24
    discount: float = 1.0
    """Multiplies the continuation head's prediction, which for DreamerV3 includes a discount."""
    stochastic: bool = False
    """Draw the imagined latents, in place of taking their mode."""

    _std_range: ClassVar[tuple[float, float]]  # the deviation starts at its upper end

    def __post_init__(self) -> None:
        if not isinstance(self.model, WorldModel):
            raise TypeError(f"A planner takes a WorldModel, got {type(self.model).__name__}.")
        for name in ("horizon", "candidates", "elites", "iterations", "proposals"):
            as_size(getattr(self, name), name)
        if max(self.elites, self._proposals + 2) > self.candidates:
            raise ValueError(
                f"`candidates` must be at least `elites` ({self.elites}), and two more than the "
                f"actor's `proposals` ({self._proposals}); got {self.candidates}."
            )
        if not 0 <= self.discount <= 1:
            raise ValueError(f"`discount` must be from 0 to 1, got {self.discount}.")
        taken = self.model.action_space
        if (chosen := getattr(self.actor, "action_space", taken)) != taken:
            raise ValueError(f"The actor chooses {chosen}, but the model takes {taken}.")
        if self.cost is None and self.model.reward is None:
            raise ValueError("The model has no reward head, so the planner needs a `cost`.")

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
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> tuple[Any, Tensor]:
        """The action `(*B, ...)` for the environment, and the plan: mean codes `(*B, horizon, A)`.

        Args:
            state: `(*B)`, from `model.step`.
            plan: The previous step's, to start the search from.
            is_first: `(*B)`: where `plan` is ignored.
            sample: False takes the best guess, where the planner would draw among its elites.
            generator: The source of all noise.
        """
        space, uniform = self.model.action_space, self._uniform(state)
        # Added, so that a choice which the last search ruled out can return.
        mean, is_choice = self._shifted(state, plan, is_first) + uniform, uniform > 0
        std, starts = torch.full_like(mean, self._std_range[1]), state.expand(self.candidates)
        proposed = self._propose(state, generator)
        for _ in range(self.iterations):
            drawn = self._draw(mean, std, is_choice, generator)
            actions = decode_actions(space, torch.cat((*proposed, mean.unsqueeze(-3), drawn), -3))
            scores, best = self._score(starts, actions, generator).topk(self.elites)
            elites = encode_actions(space, actions).take_along_dim(best[..., None, None], -3)
            weights = self._weights(scores)[..., None, None]
            mean = (weights * elites).sum(-3)
            variance = (weights * (elites - mean.unsqueeze(-3)).square()).sum(-3)
            std = variance.sqrt().maximum(std / 2).clamp(*self._std_range)
        message = "No plan has a finite score"
        if violated(scores[..., 0].isfinite().all(), message):
            raise ValueError(f"{message}. Check the state, the weights and the cost for NaN.")
        first = self._choose(mean[..., 0, :], elites[..., 0, :], scores, sample, generator)
        return decode_actions(space, first), mean

    def _weights(self, scores: Tensor) -> Tensor:
        """Of the elites, `(*B, elites)`."""
        raise NotImplementedError

    def _choose(
        self,
        mean: Tensor,
        elites: Tensor,
        scores: Tensor,
        sample: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        """The code `(*B, A)` to act on, from the first step's `mean` and `elites`."""
        return mean

    def _uniform(self, state: State) -> Tensor:
        """`(A)`: even odds in the entries of a choice, and 0 in those of a continuous value."""
        odds: list[float] = []
        for spec in action_specs(self.model.action_space).values():
            odds += [isinstance(spec, Discrete) * math.prod(spec.shape) / spec.width] * spec.width
        return constant(tuple(odds), torch.float32, state.deter)

    def _shifted(self, state: State, plan: Tensor | None, is_first: object) -> Tensor:
        """`plan` a step later, with zeros for its last step and for new episodes."""
        lead, device = tuple(state.deter.shape[:-1]), state.deter.device
        shape = (*lead, self.horizon, action_width(self.model.action_space))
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
        count = self.candidates - self._proposals - 1
        mean = mean.unsqueeze(-3).expand(*mean.shape[:-2], count, *mean.shape[-2:])
        normal = (mean + std.unsqueeze(-3) * noise_like(torch.randn, mean, generator)).clamp(-1, 1)
        gumbel = -(-noise_like(torch.rand, mean, generator).clamp(min=1e-20).log()).log()
        return torch.where(is_choice, mean.clamp(min=1e-20).log() + gumbel, normal)

    def _propose(self, state: State, generator: torch.Generator | None) -> tuple[Tensor, ...]:
        """The actor's plans `(*B, proposals, H, A)`, if there is one."""
        if (actor := self.actor) is None:
            return ()
        _, actions = self.model.dynamics.rollout(
            state.expand(self.proposals),
            lambda each: actor.predict(each.features).sample(generator),
            self.horizon,
            sample=self.stochastic,
            generator=generator,
        )
        return (encode_actions(self.model.action_space, actions),)

    def _score(self, starts: State, actions: object, generator: torch.Generator | None) -> Tensor:
        """`(*B, N)`: the discounted rewards, plus the discounted value of the last state."""
        model = self.model
        states = model.dynamics.imagine(
            starts, actions, sample=self.stochastic, generator=generator
        )
        features = states.features
        if self.cost is None:
            rewards = model.reward.predict(features).mean
        else:
            rewards = -_checked_cost(self.cost(states, actions), tuple(features.shape[:-1]))
        alive = torch.full_like(rewards, self.discount)
        if model.continuation is not None:
            alive = alive * model.continuation.predict(features).mean
        reach = alive.cumprod(-1)
        scores = rewards[..., 0] + (reach[..., :-1] * rewards[..., 1:]).sum(-1)
        if self.critic is not None:
            scores = scores + reach[..., -1] * self.critic.predict(features[..., -1, :]).mean
        return torch.where(scores.isnan(), -math.inf, scores)


def _checked_cost(cost: object, lead: tuple[int, ...]) -> Tensor:
    if not isinstance(cost, Tensor) or cost.shape != lead:
        found = tuple(cost.shape) if isinstance(cost, Tensor) else type(cost).__name__
        raise ValueError(f"`cost` must give a tensor of one number per step, {lead}; got {found}.")
    return upcast(cost)


@dataclass(kw_only=True)
class CEM(Planner):
    """The cross-entropy method, with PlaNet's settings (Hafner et al. 2019).

    The elites count alike, and the action is the first of their mean.

    >>> from worldnets import presets, spaces
    >>> model = WorldModel(spaces.Vector((5,)), spaces.Discrete(3), presets.dreamer_v3("1m"))
    >>> action, plan = CEM(model, candidates=20, elites=5)(model.dynamics.initial(2))
    >>> action.shape, plan.shape
    (torch.Size([2]), torch.Size([2, 12, 3]))
    """

    horizon: int = 12
    candidates: int = 1000
    elites: int = 100
    iterations: int = 10

    _std_range = 0.0, 1.0

    def _weights(self, scores: Tensor) -> Tensor:
        return torch.where(scores.isfinite(), 0, scores.float()).nan_to_num().softmax(-1)


@dataclass(kw_only=True)
class MPPI(Planner):
    """Model-predictive path integral control, with TD-MPC2's settings (Hansen et al. 2024).

    Better elites count more, and the action is the first of one elite, drawn by its weight. The
    default horizon suits a `critic`; without one, plan further ahead.
    """

    horizon: int = 3
    candidates: int = 512
    elites: int = 64
    iterations: int = 6
    temperature: float = 0.5
    """The elites' weights are softmax(temperature * score), so higher is greedier."""

    _std_range = 0.05, 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"`temperature` must be positive and finite, got {self.temperature}.")

    def _weights(self, scores: Tensor) -> Tensor:
        return (self.temperature * scores.float()).nan_to_num().softmax(-1)

    def _choose(
        self,
        mean: Tensor,
        elites: Tensor,
        scores: Tensor,
        sample: bool,
        generator: torch.Generator | None,
    ) -> Tensor:
        if not sample:
            return mean
        weights = self._weights(scores)
        index = draw_index(weights, noise_like(torch.rand, weights[..., 0], generator))
        return elites.take_along_dim(index[..., None, None], -2).squeeze(-2)
