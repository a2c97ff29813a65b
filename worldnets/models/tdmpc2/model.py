"""TD-MPC2's world model: an encoder, and latent dynamics with a reward and a termination head."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self, Unpack

from worldnets._tensors import violated
from worldnets.distributions import Bernoulli, TwoHot
from worldnets.functional import upcast
from worldnets.layers.heads import Binned
from worldnets.model import Draw, Model, Output, Trajectory
from worldnets.models.tdmpc2.config import SIZES, Config, agent_recipe, recipe
from worldnets.models.tdmpc2.networks import Encoder, head, initialize, to_latent
from worldnets.models.tdmpc2.tasks import Tasks
from worldnets.objectives.embeddings import SIGReg
from worldnets.observations.actions import has_choices
from worldnets.settings import by_size
from worldnets.spaces import Schema
from worldnets.spaces.batch import Batch
from worldnets.spaces.values import as_tensor
from worldnets.states import select
from worldnets.training.recipe import AgentRecipe, Recipe


class LatentState(NamedTuple):
    """The latent, followed by any task's embedding and action mask. There is no memory."""

    features: Tensor


class TDMPC2Model(Model, Binned):
    """The next latent and the reward follow from a latent and an action alone.

    >>> from worldnets.spaces import Vector
    >>> model = TDMPC2Model.create(Vector(5), Vector(2, low=-1, high=1))
    >>> list(model(model.example_batch(2, 4)).losses)
    ['consistency', 'reward', 'termination']
    """

    _config_class = Config
    _unused_in_acting = "dynamics", "reward", "termination"

    def __init__(
        self, obs_space: object, action_space: object, config: Config | None = None
    ) -> None:
        self.config = config = Config() if config is None else config
        super().__init__(obs_space, action_space, config.latent_dim)
        self.tasks = (
            None if config.task is None else Tasks(self.obs_space, self.action_space, config)
        )
        self.input_dim = config.latent_dim + (0 if self.tasks is None else config.task_dim)
        self.feature_dim = self.input_dim + (0 if self.tasks is None else self.action_dim)
        self.encoder = Encoder(self.obs_space, config)
        joint = self.input_dim + self.action_dim
        self.dynamics = to_latent(joint, [config.width] * 2, config.latent_dim)
        self.reward = head(joint, config.width, config.bins) if config.reward else None
        self.sigreg = None if config.reward else SIGReg()
        self.termination = head(self.input_dim, config.width, 1) if config.termination else None
        self.loss_weights = {"consistency": 20.0}
        self.loss_weights |= {"reward": 0.1} if config.reward else {"sigreg": config.sigreg_weight}
        self.loss_weights |= {"termination": 1.0} if config.termination else {}
        by_length = min(max(1 - 5 / config.episode_length, 0.95), 0.995)
        self.discount = by_length if config.discount is None else config.discount
        self._initialize()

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
        overrides: Any = None,
        **changes: Any,
    ) -> Self:
        """From a size and changes to its `Config`. `continuation` is its `termination`."""
        changes |= {} if continuation is None else {"termination": continuation}
        row = by_size(SIZES, f"{size}m" if str(size).isdigit() else size)
        config = Config(**row | changes, reward=reward, episode_length=episode_length)
        return cls(Schema(obs_space, overrides=overrides), action_space, config)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._initialize()

    def _initialize(self) -> None:
        for part in self.children():
            initialize(part, zero_last=part is self.reward)

    def encode(self, obs: object, **draw: Unpack[Draw]) -> Tensor:
        """Raw `(*B, ...)` to features `(*B, F)`. Drawing shifts the images at random."""
        leaves, _ = self.obs_space.tensors(obs, self.placement[0])
        if self.tasks is None:
            return self.encoder(leaves, (), **draw)
        embedding, mask = self.tasks(leaves)
        return torch.cat((self.encoder(leaves, (embedding,), **draw), embedding, mask), -1)

    def split(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """What the networks read of `features`, and the task's action mask."""
        if self.tasks is None:
            return features, None
        return features[..., : self.input_dim], features[..., self.input_dim :].detach()

    def joint(self, features: Tensor, codes: Tensor) -> Tensor:
        """What the dynamics, the reward head and Q read."""
        read, mask = self.split(features)
        return torch.cat((read, codes.to(read.dtype) if mask is None else codes * mask), -1)

    def unroll(self, features: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """For `codes` `(*B, H, A)`: each step's `joint` input, and the features after it."""
        joints, results, task = [], [], features[..., self.config.latent_dim :]
        for code in codes.unbind(-2):
            joints.append(self.joint(features, code))
            features = self.dynamics(joints[-1]).to(features.dtype)
            features = features if self.tasks is None else torch.cat((features, task), -1)
            results.append(features)
        return torch.stack(joints, -2), torch.stack(results, -2)

    def initial(self, *lead: int) -> LatentState:
        device, dtype = self.placement
        return LatentState(torch.zeros(*lead, self.feature_dim, device=device, dtype=dtype))

    def observe(
        self,
        obs: object,
        prev_action: object,
        is_first: object,
        state: Any = None,
        **draw: Unpack[Draw],
    ) -> Trajectory:
        (obs, _, _), _ = self.read_steps(obs, prev_action, is_first)
        features = self.encode(obs, **draw)
        return Trajectory(features, LatentState(features[..., -1, :]))

    def imagine(self, state: LatentState, actions: object, **draw: Unpack[Draw]) -> Trajectory:
        return self._imagine(state.features, self.read_plan(state, actions), True)

    def imagine_plans(
        self, state: LatentState, plans: object, *, heads: bool = True, **draw: Unpack[Draw]
    ) -> Trajectory:
        codes = self.encode_actions(plans)
        return self._imagine(
            state.features[..., None, :].expand(*codes.shape[:-2], -1), codes, heads
        )

    def _imagine(self, start: Tensor, codes: Tensor, heads: bool) -> Trajectory:
        joints, features = self.unroll(start, codes)
        reward = alive = None
        if heads and self.reward is not None:
            reward = self.scalar(self.reward(joints)).mean
        if heads and self.termination is not None:
            alive = 1 - self._ending(features).mean
        return Trajectory(features, LatentState(features[..., -1, :]), reward, alive)

    def forward(
        self, batch: Batch, *, sample: bool = True, generator: torch.Generator | None = None
    ) -> Output:
        """The losses `(B, T - 1)` of one rollout from each window's first observation.

        For the agent, the output also has that rollout's `joints` and `predicted` features, and
        the `weights` rho ** t of its steps.
        """
        draw: Draw = {"sample": sample, "generator": generator}
        heads = {"reward": self.reward, "is_terminal": self.termination}
        batch = self.read(batch, *(name for name, each in heads.items() if each is not None))
        self._check_targets(batch)
        obs, first = batch["obs"], batch["is_first"]
        if first.dim() != 2 or first.shape[1] < 2:
            raise ValueError(
                f"TD-MPC2 learns from windows (B, T) of T >= 2, got {tuple(first.shape)}."
            )
        start = self.encode(select(obs, slice(None), 0), **draw)
        with torch.no_grad():
            encoded = self.encode(select(obs, slice(None), slice(1, None)), **draw)
        joints, predicted = self.unroll(
            start, self.encode_actions(batch["prev_action"], first)[:, 1:]
        )

        valid = first[:, 1:].cumsum(1) == 0  # the rollout means nothing in a later episode
        steps = torch.arange(valid.shape[1], device=valid.device, dtype=upcast(start).dtype)
        weights = valid * self.config.rho**steps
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
        if self.termination is not None:
            losses["termination"] = valid * self._ending(predicted).loss(
                batch["is_terminal"][:, 1:]
            )

        features = torch.cat((start[:, None], targets), 1)
        details = {"joints": joints, "predicted": predicted, "weights": weights}
        return Output(
            self.total(losses), losses, {}, LatentState(features[:, -1]), features, details
        )

    if TYPE_CHECKING:
        __call__ = forward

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
