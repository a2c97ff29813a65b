"""An ensemble of MLPs, each of which gives a normal distribution of the next change."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Unpack

from worldnets._base.settings import Settings
from worldnets._base.states import expand
from worldnets._base.tensors import noise_like
from worldnets._base.twins import has_twin
from worldnets.core.direct import Direct, Recent
from worldnets.core.model import Draw, Trajectory
from worldnets.core.parts import Losses, Parts, Steps, require_transitions
from worldnets.functional import upcast
from worldnets.layers.base import FastModule, learns
from worldnets.layers.mlp import EnsembleMLP
from worldnets.observations.keys import flat_width
from worldnets.spaces.batch import Batch
from worldnets.spaces.specs import Spec, Vector
from worldnets.training.recipe import AgentRecipe, Recipe
from worldnets.training.standardizer import Standardizer, Whitener

_WIDEST = 1024  # values in an observation
_LOG_VARIANCES = -10.0, 2.0  # soft bounds, in z-scores of the change


class Config(Settings):
    """What `wn.create_model("pets", ...)` builds from. The defaults are the paper's."""

    members: int = 5
    width: int = 200
    layers: int = 4
    history: int = 2
    """The observations that it reads. Two show a velocity; the paper has one."""
    reward: bool = True
    continuation: bool = True
    tiny: bool = False
    """Train and plan by the recipe for a laptop's CPU."""


class Rolled(NamedTuple):
    vectors: Tensor  # (N, H, F)
    guesses: Tensor  # (N, H, F or more): each step's change, and then its reward, in z-scores
    outputs: Tensor  # (members, N, H, O)


class PETS(Direct, FastModule):
    """Without `sample`, a step takes the mean of all members; with it, a draw from a random one.

    >>> from worldnets.spaces import Vector
    >>> model = PETS.create(Vector(5), Vector(2, low=-1, high=1))
    >>> list(model(model.example_batch(2, 4)).losses)
    ['obs', 'reward', 'continue']
    """

    config: Config
    _config_class = Config
    _sizes = {"tiny": {"members": 3, "width": 128, "layers": 3, "tiny": True}, "published": {}}  # noqa: RUF012
    _unused_in_acting = "ensemble", "objectives"

    def __init__(
        self,
        obs_space: object,
        action_space: object,
        config: Config | None = None,
        **parts: Unpack[Parts],
    ) -> None:
        super().__init__(obs_space, action_space, config := config or Config(), False, **parts)
        if self.raw.width > _WIDEST:
            raise ValueError(
                f"pets predicts at most {_WIDEST:,} values, got {self.raw.width:,}. Choose flow "
                "for cameras, or leave them out."
            )
        read = config.history * self.raw.width + self.code_dim - self._condition_dim
        self.input_scale = Whitener(read, of=(self.raw.others, self.action_space))
        self.reward_scale = Standardizer(1)
        self.normals = self.raw.width + config.reward
        self.ensemble = EnsembleMLP(
            2 * read + self._condition_dim,
            2 * self.normals + config.continuation,
            [config.width] * config.layers,
            members=config.members,
            activation=nn.SiLU,
        )
        weights = {"obs": 1.0} | ({"reward": 0.3} if config.reward else {})
        self._finish(self.feature_dim, weights | ({"continue": 0.3} if config.continuation else {}))

    def _inputs(self, seen: Sequence[Tensor], action: Tensor) -> Tensor:
        """The newest of K observations `(*B, F)`, the changes that led to it, and the action."""
        changes = (after - before for before, after in pairwise(seen))
        return torch.cat((seen[-1], *changes, action), -1)

    def _split_code(self, code: Tensor) -> Sequence[Tensor]:
        """The action, and the conditions."""
        return code.split([self.code_dim - self._condition_dim, self._condition_dim], -1)

    def _split_outputs(self, outputs: Tensor) -> Sequence[Tensor]:
        """Each member's means, log variances and logit of going on, `(members, *B, ...)`."""
        return upcast(outputs).split([self.normals] * 2 + [int(self.config.continuation)], -1)

    @has_twin
    def _roll(self, start: Tensor, codes: Tensor, draw: Draw) -> Rolled:
        return self._roll_with(self.ensemble, start, codes, draw)

    def _roll_with(
        self, ensemble: Callable[[Tensor], Tensor], start: Tensor, codes: Tensor, draw: Draw
    ) -> Rolled:
        """From `start` `(N, K, F)`. A search spends its time in this loop."""
        (size, width), whiten, move = start.shape[1:], self.input_scale.fixed(), self._mover()
        seen, guesses, outputs = list(start.unbind(1)), [], []
        for action, held in zip(*(x.unbind(1) for x in self._split_code(codes)), strict=True):
            x = whiten(self._inputs(seen[-size:], action))
            outputs.append(ensemble(torch.cat((x, held), -1) if self._condition_dim else x))
            if draw.get("sample", True):
                means, spreads, _ = self._split_outputs(outputs[-1])
                guesses.append(_drawn(means, spreads, draw))
            else:
                guesses.append(upcast(outputs[-1]).mean(0))
            seen.append(move(seen[-1], guesses[-1][:, :width]))
        return Rolled(*(torch.stack(x, -2) for x in (seen[size:], guesses, outputs)))

    def _imagine(self, state: Recent, codes: Tensor, draw: Draw, heads: bool = True) -> Trajectory:
        width, size = self.raw.width, self.config.history
        features, guess, outputs = self._roll(state.history[..., :width], codes, draw)
        if self._condition_dim:
            conditions = expand(state.features[:, width:], 1, codes.shape[1])
            features = torch.cat((features, conditions), -1)
        history = torch.cat((state.history, features), 1)[:, -size:]
        last = Recent(history, torch.cat((state.codes, codes.to(history.dtype)), 1)[:, -size:])
        if not heads:
            return Trajectory(features, last)
        means, _, goes_on = self._split_outputs(outputs)
        doubt = (means - means.mean(0))[..., :width].square().mean((0, -1))
        reward = alive = None
        if self.config.reward:
            reward = self.reward_scale.mean + self.reward_scale.deviation * guess[..., width]
        if self.config.continuation:
            alive = goes_on[..., 0].sigmoid().mean(0)
        return Trajectory(features, last, reward, alive, doubt=doubt)

    def _losses(self, steps: Steps, batch: Batch, state: Recent | None, draw: Draw) -> Losses:
        """`(N, T - 1)`, one step ahead. A step whose history lies before the window has none."""
        require_transitions(steps.first)
        features, follows = self._features(steps), self._follows(steps, batch)
        size = self.config.history
        now = torch.arange(follows.shape[1], device=follows.device)
        start = (now * steps.first[:, :-1]).cummax(1).values  # of each step's episode
        past = torch.maximum(
            now[:, None] + torch.arange(1 - size, 1, device=now.device), start[..., None]
        )
        history = features[torch.arange(past.shape[0], device=now.device)[:, None, None], past]
        is_whole = (now >= size - 1) | (steps.first[:, :-1].cumsum(1) > 0)
        is_step = ~steps.first[:, 1:] & is_whole
        actions, held = self._split_code(steps.codes[:, 1:])
        inputs = self._inputs(history[..., : self.raw.width].unbind(-2), actions)
        if learns(self.ensemble):
            if features.shape[1] <= size:
                raise ValueError(
                    f"pets reads {size} steps to predict one, so it learns from windows of at "
                    f"least {size + 1}; got {features.shape[1]}."
                )
            self._note_vectors(features, follows)
            self.input_scale.update(inputs, is_step)
            if self.config.reward:
                self.reward_scale.update(batch["reward"][:, 1:, None], is_step)

        outputs = self.ensemble(torch.cat((self.input_scale(inputs), held), -1))
        means, spreads, goes_on = self._split_outputs(outputs)
        width, seen = self.raw.width, features[..., : self.raw.width]
        errors = _nll(means[..., :width], spreads[..., :width], self.change_scale(seen.diff(dim=1)))
        losses = {"obs": errors.where(follows & is_whole, 0)}
        if self.config.reward:
            reward = self.reward_scale(batch["reward"][:, 1:, None].to(means.dtype))
            losses["reward"] = _nll(means[..., width:], spreads[..., width:], reward).where(
                is_step, 0
            )
        if self.config.continuation:
            logits = torch.where(
                batch["is_terminal"][:, 1:].bool(), goes_on[..., 0], -goes_on[..., 0]
            )
            losses["continue"] = F.softplus(logits).mean(0).where(is_step, 0)
        details = {}
        if hasattr(self, "objectives"):
            move = self._mover()
            guess = move(seen[:, :-1], means[..., :width].mean(0))
            details["learnt"] = torch.cat(
                (torch.cat((seen[:, :1], guess), 1), features[..., width:]), -1
            )
        return Losses(losses, {}, self._last(steps, features, state), features, details)

    @property
    def recipe(self) -> Recipe:
        if self.config.tiny:
            return Recipe(
                lr=4e-3, clip=1, batch_size=32, length=8, updates=16_000, schedule="cosine"
            )
        return Recipe(lr=1e-3, weight_decay=1e-4, clip=1, batch_size=64, length=6, updates=100_000)

    @property
    def agent_recipe(self) -> AgentRecipe:
        sizes: Any = {"batch_size": 32, "length": 6, "envs": 1, "train_ratio": 3 * 32 * 6}
        steps = 2000 if self.config.tiny else 100_000
        return AgentRecipe(agent="MPC", lr=2e-3, clip=1, steps=steps, random_steps=200, **sizes)

    @property
    def search(self) -> dict[str, Any]:
        if not self.config.tiny:
            return {"horizon": 30, "candidates": 500, "elites": 50, "iterations": 5}
        if self.data is None:  # an agent's, which searches at each of thousands of steps
            return {"horizon": 22, "candidates": 100, "elites": 10, "iterations": 3}
        return super().search


def suits(specs: Sequence[Spec]) -> bool:
    """Whether these are vectors, and few enough."""
    return all(isinstance(x, Vector) for x in specs) and sum(map(flat_width, specs)) <= _WIDEST


def _drawn(means: Tensor, spreads: Tensor, draw: Draw) -> Tensor:
    """From a random member's normal: `(members, N, F)` to `(N, F)`."""
    generator = draw.get("generator")
    member = noise_like(torch.rand, means[..., :1], generator).argmax(0, keepdim=True)
    mean, spread = (x.take_along_dim(member, 0)[0] for x in (means, spreads))
    return mean + (_bounded(spread) / 2).exp() * noise_like(torch.randn, mean, generator)


def _bounded(log_variance: Tensor) -> Tensor:
    low, high = _LOG_VARIANCES
    return low + F.softplus(high - F.softplus(high - log_variance) - low)


def _nll(mean: Tensor, spread: Tensor, target: Tensor) -> Tensor:
    """The members' mean negative log-likelihood, weighted by the deviation (Seitzer et al. 2022).

    Without that weight a member gives up on the hard steps, such as contacts, and calls them noise.
    """
    log_variance = _bounded(spread)
    each = (mean - target).square() * (-log_variance).exp() + log_variance - _LOG_VARIANCES[0]
    return (each * (log_variance.detach() / 2).exp()).mean((0, -1)) / 2
