"""TD-MPC2's world model: an encoder, and latent dynamics with a reward and a termination head."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Self, Unpack

from worldnets._base.settings import by_size
from worldnets._base.states import at_time, expand
from worldnets._base.tensors import violated
from worldnets.core.family import Family
from worldnets.core.model import Draw, Trajectory
from worldnets.core.parts import Losses, Parts, Steps, require_transitions, take_parts
from worldnets.distributions import Bernoulli, TwoHot
from worldnets.functional import upcast
from worldnets.layers.heads import Binned
from worldnets.models.tdmpc2.config import SIZES, Config, agent_recipe, recipe
from worldnets.models.tdmpc2.networks import Drift, Encoder, head, initialize, to_latent
from worldnets.models.tdmpc2.tasks import Tasks
from worldnets.objectives.embeddings import SIGReg
from worldnets.observations.actions import has_choices
from worldnets.observations.decoder import MultiDecoder
from worldnets.spaces import Schema, Vector
from worldnets.spaces.batch import Batch
from worldnets.spaces.schema import Checked
from worldnets.spaces.values import as_tensor
from worldnets.training.recipe import AgentRecipe, Recipe

_FINE = 0.01  # the error of a state below which its loss turns from linear to quadratic


class LatentState(NamedTuple):
    """The latent, followed by any task's embedding, conditions and action mask."""

    features: Tensor


class TDMPC2Model(Family, Binned):
    """The next latent and the reward follow from a latent and an action alone.

    >>> from worldnets.spaces import Vector
    >>> model = TDMPC2Model.create(Vector(5), Vector(2, low=-1, high=1))
    >>> list(model(model.example_batch(2, 4)).losses)
    ['consistency', 'reward', 'termination']
    """

    _config_class = Config
    _training_settings = "slow_rate", "tiny"
    _unused_in_acting = "dynamics", "reward", "termination", "states", "objectives"

    def __init__(
        self,
        obs_space: object,
        action_space: object,
        config: Config | None = None,
        **parts: Unpack[Parts],
    ) -> None:
        super().__init__(obs_space, action_space, **parts)
        self.config = config = Config() if config is None else config
        self.tasks = (
            None if config.task is None else Tasks(self.obs_space, self.action_space, config)
        )
        self.input_dim = config.latent_dim + (0 if self.tasks is None else config.task_dim)
        self.input_dim += self._condition_dim
        self.encoder = Encoder(self.predicted, config, self._predicted_encoders)
        joint = self.input_dim + self.code_dim
        self.dynamics = (
            Drift(joint, config.width, config.latent_dim)
            if config.states
            else to_latent(joint, [config.width] * 2, config.latent_dim)
        )
        self.reward = head(joint, config.width, config.bins) if config.reward else None
        self.sigreg = None if config.reward or config.states else SIGReg()
        self.states: MultiDecoder | None = None
        if config.states:
            self.states = MultiDecoder.from_space(
                self.predicted, config.latent_dim, units=config.width, layers=1
            )
        self.termination = head(self.input_dim, config.width, 1) if config.termination else None
        weights = {"consistency": 20.0}
        weights |= {"reward": 0.1} if config.reward else {}
        weights |= {} if self.sigreg is None else {"sigreg": config.sigreg_weight}
        weights |= {"states": 1.0} if config.states else {}
        weights |= {"termination": 1.0} if config.termination else {}
        self._finish(self.input_dim + (0 if self.tasks is None else self.action_dim), weights)
        by_length = min(max(1 - 5 / config.episode_length, 0.95), 0.995)
        self.discount = by_length if config.discount is None else config.discount
        self._initialize()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A release's pickle predicts no states."""
        super().__setstate__(state if "states" in state["_modules"] else {"states": None} | state)

    @classmethod
    def create(
        cls,
        obs_space: object,
        action_space: object,
        size: str = "tiny",
        *,
        reward: bool = True,
        continuation: bool | None = None,
        episode_length: int = 500,
        **changes: Any,
    ) -> Self:
        """From a size and changes to its `Config`. `continuation` is its `termination`."""
        changes |= {} if continuation is None else {"termination": continuation}
        parts = take_parts(changes)
        row = by_size(SIZES, f"{size}m" if str(size).isdigit() else size)
        if size == "tiny" and not reward and parts.get("data") is not None:
            specs, held = Schema(obs_space).leaves, parts.get("conditions") or ()
            if all(isinstance(x, Vector) for key, x in specs.items() if key not in held):
                row = row | {"states": True, "rho": 0.9}
        config = Config(**row | changes, reward=reward, episode_length=episode_length)
        return cls(obs_space, action_space, config, **parts)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._initialize()

    def _initialize(self) -> None:
        for part in self.encoder.join, self.dynamics, self.reward, self.termination:
            if part is not None:
                initialize(part, zero_last=part is self.reward)

    def encode(self, obs: object, **draw: Unpack[Draw]) -> Tensor:
        """Raw `(*B, ...)` to features `(*B, F)`. Drawing shifts the images at random."""
        obs = self.obs_space.tensors(obs, self.placement[0])
        return self._encode(
            obs.leaves, None if self.steering is None else self.steering.embed(obs), draw
        )

    def _encode(self, obs: dict[str, Tensor], condition: Tensor | None, draw: Draw) -> Tensor:
        """The conditions join the features, for the policy and the Q heads to read."""
        task = () if self.tasks is None else self.tasks(obs)
        latent = self.encoder(obs, task[:1], **draw)
        held = *task[:1], *(() if condition is None else [condition]), *task[1:]
        return torch.cat((latent, *held), -1) if held else latent

    def _encode_steps(self, steps: Steps, draw: Draw) -> Tensor:
        width = self._condition_dim
        return self._encode(steps.obs, steps.codes[..., -width:] if width else None, draw)

    def split(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """What the networks read of `features`, and the task's action mask."""
        if self.tasks is None:
            return features, None
        return features[..., : self.input_dim], features[..., self.input_dim :].detach()

    def joint(self, features: Tensor, codes: Tensor) -> Tensor:
        """What the dynamics, the reward head and Q read."""
        read, mask = self.split(features)
        if mask is not None:
            codes = codes * F.pad(mask, (0, codes.shape[-1] - self.action_dim), value=1)
        return torch.cat((read, codes.to(read.dtype)), -1)

    def unroll(self, features: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """For `codes` `(*B, H, A)`: each step's `joint` input, and the features after it."""
        joints, results, task = [], [], features[..., self.config.latent_dim :]
        for code in codes.unbind(-2):
            joints.append(self.joint(features, code))
            features = self.dynamics(joints[-1]).to(features.dtype)
            features = torch.cat((features, task), -1) if task.shape[-1] else features
            results.append(features)
        return torch.stack(joints, -2), torch.stack(results, -2)

    def _initial(self, *lead: int) -> LatentState:
        device, dtype = self.placement
        return LatentState(torch.zeros(*lead, self.feature_dim, device=device, dtype=dtype))

    def _observe(self, steps: Steps, state: LatentState | None, draw: Draw) -> Trajectory:
        features = self._encode_steps(steps, draw)
        return Trajectory(features, LatentState(features[:, -1]))

    def _search(self, state: LatentState, codes: Tensor, heads: bool, draw: Draw) -> Trajectory:
        return self._imagine(expand(state, 1, codes.shape[1]), codes, draw, heads)

    def _imagine(
        self, state: LatentState, codes: Tensor, draw: Draw, heads: bool = True
    ) -> Trajectory:
        joints, features = self.unroll(state.features, codes)
        reward = alive = None
        if heads and self.reward is not None:
            reward = self.scalar(self.reward(joints)).mean
        if heads and self.termination is not None:
            alive = 1 - self._ending(features).mean
        return Trajectory(features, LatentState(features[..., -1, :]), reward, alive)

    def _losses(self, steps: Steps, batch: Batch, state: LatentState | None, draw: Draw) -> Losses:
        """The losses `(N, T - 1)` of one rollout from each window's first observation.

        For the agent, the output also has that rollout's `joints` and `predicted` features, and
        the `weights` rho ** t of its steps.
        """
        require_transitions(first := steps.first)
        self._check_targets(batch)
        start = self._encode_steps(at_time(steps, 0), draw)
        with torch.no_grad():
            encoded = self._encode_steps(at_time(steps, slice(1, None)), draw)
        joints, predicted = self.unroll(start, steps.codes[:, 1:])

        valid = first[:, 1:].cumsum(1) == 0  # the rollout means nothing in a later episode
        depth = torch.arange(valid.shape[1], device=valid.device, dtype=upcast(start).dtype)
        weights = valid * self.config.rho**depth
        targets = encoded
        if "obs_missing" in batch:
            targets = torch.where(
                batch["obs_missing"][:, 1:, None].bool(), predicted.detach(), encoded
            )
        errors = upcast(self.latent(predicted - targets)).square().mean(-1)
        losses = {"consistency": weights * errors}
        if self.reward is not None:
            losses["reward"] = weights * self.scalar(self.reward(joints)).loss(
                batch["reward"][:, 1:]
            )
        if self.sigreg is not None:  # with no rewards to predict, one constant latent would do
            centred = 8 * self.latent(start)[:, None] - 1  # each group of 8 sums to 1
            losses["sigreg"] = self.sigreg.of(centred, **draw)
        if self.states is not None:
            unrolled = self.latent(torch.cat((start[:, None], predicted), 1))
            guesses = self.states.predict_keys(unrolled, self.predicted.leaves).items()
            error = torch.stack([x.loss(steps.obs[key]) for key, x in guesses]).sum(0)
            missing = batch.get("obs_missing", torch.zeros_like(first)).bool()
            counts = F.pad(valid, (1, 0), value=True) & ~missing
            losses["states"] = (error + _FINE**2).sqrt().where(counts, 0)
        if self.termination is not None:
            losses["termination"] = valid * self._ending(predicted).loss(
                batch["is_terminal"][:, 1:]
            )

        features = torch.cat((start[:, None], targets), 1)
        details = {"joints": joints, "predicted": predicted, "weights": weights}
        if hasattr(self, "objectives"):
            details["learnt"] = torch.cat((start[:, None], predicted), 1)
        return Losses(losses, {}, LatentState(features[:, -1]), features, details)

    @property
    def _scalars(self) -> list[str]:
        return ["reward"] * self.config.reward + ["is_terminal"] * (self.termination is not None)

    def _encode_goal(self, goal: Checked) -> dict[str, Tensor] | Tensor:
        if self.states is not None and self.data and goal.leaves.keys() <= {*self.data.moving_keys}:
            return goal.leaves
        return super()._encode_goal(goal)

    def goal_cost(self, features: Tensor, goal: dict[str, Tensor] | Tensor) -> Tensor:
        """The distance of the latents, or with `states` that of the predicted vectors."""
        if isinstance(goal, Tensor) or self.states is None or self.data is None:
            return super().goal_cost(features, goal)
        guesses = self.states.predict_keys(self.latent(features), goal).items()
        costs = [self.data.steps_apart(self.obs_space, k, x.mean, goal[k]) for k, x in guesses]
        return torch.stack(costs).sum(0)

    def latent(self, features: Tensor) -> Tensor:
        return features[..., : self.config.latent_dim]

    @property
    def recipe(self) -> Recipe:
        return recipe(self.config)

    @property
    def agent_recipe(self) -> AgentRecipe:
        return agent_recipe(self.config, has_choices(self.action_space))

    def _ending(self, features: Tensor) -> Bernoulli:
        return Bernoulli(self.get_submodule("termination")(self.split(features)[0])[..., 0])

    def scalar(self, logits: Tensor) -> TwoHot:
        """A reward or a value: even bins in symlog space."""
        return self.two_hot(logits, "symlog", self.config.limit)

    def check_range(self, values: Tensor, name: str) -> None:
        """Raise if a reward or a value lies beyond the bins, which would cut it off."""
        most = math.expm1(self.config.limit)
        message = f"{name} is beyond {most:,.0f}. Scale the rewards, or raise the model's `limit`"
        if not self.config.clips and violated(
            (values.nan_to_num(0, 0, 0).abs() <= most).all(), message
        ):
            raise ValueError(f"{message}; got {values.abs().max():g}.")

    def _check_targets(self, batch: Batch) -> None:
        if self.reward is None:
            return
        self.check_range(batch["reward"], "A reward")
        message = "The batch has true ends, but this model would plan through them"
        is_unmet = self.config.termination is None and "is_terminal" in batch
        if is_unmet and violated(~as_tensor(batch["is_terminal"]).any().bool(), message):
            raise ValueError(f"{message}. Build it with continuation=True.")
