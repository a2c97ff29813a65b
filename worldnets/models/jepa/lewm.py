"""LeWorldModel: an encoder and a predictor, trained end to end, and SIGReg against collapse."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from typing_extensions import Self, Unpack

from worldnets._tensors import is_on_host
from worldnets.functional import upcast
from worldnets.layers.base import FastModule, evaluating
from worldnets.model import Draw, Output, Trajectory
from worldnets.models.jepa.base import JEPA, History, is_jump
from worldnets.models.jepa.config import LEWM_SIZES, LeWMConfig, lewm_recipe
from worldnets.models.jepa.networks import CameraEncoder, Pace, Predictor, VectorEncoder
from worldnets.models.jepa.search import is_stock, roll_out
from worldnets.objectives import SIGReg
from worldnets.observations import keys
from worldnets.settings import by_size
from worldnets.spaces import Discrete, Image, Schema
from worldnets.spaces.batch import Batch
from worldnets.states import fold, lead_of, unfold
from worldnets.training.recipe import Recipe


class LeWM(JEPA, FastModule):
    """The features are the embedding, of which each key has a slice: a discrete one its one-hot.

    >>> from worldnets.spaces import Vector
    >>> model = LeWM.create(Image((64, 64, 3)), Vector(2, low=-1, high=1))
    >>> list(model(model.example_batch(2, 4)).losses)
    ['prediction', 'sigreg', 'slowness']
    """

    config: LeWMConfig
    _config_class = LeWMConfig
    _unused_in_acting = "predictor", "decoder"

    def __init__(
        self, obs_space: object, action_space: object, config: LeWMConfig | None = None
    ) -> None:
        self.config = config = LeWMConfig() if config is None else config
        super().__init__(obs_space, action_space, config.embed_dim)
        self.encoders, self.widths = nn.ModuleList(), {}
        for key, spec in self.obs_space.leaves.items():
            if isinstance(spec, Discrete):
                self.widths[key] = spec.width
                continue
            encoder = (
                CameraEncoder(spec, config)
                if isinstance(spec, Image)
                else VectorEncoder(spec, config)
            )
            self.encoders.append(encoder)
            self.widths[key] = encoder.output_dim
        self._learnt = [k for k, x in self.obs_space.leaves.items() if not isinstance(x, Discrete)]
        self.predictor = Predictor(sum(self.widths.values()), self.action_dim, config)
        self.sigreg = SIGReg(config.directions)
        weights = {"prediction": 1.0, "sigreg": config.sigreg_weight}
        weights |= {"slowness": config.slowness_weight} if config.slowness_weight else {}
        self._finish(sum(self.widths.values()), weights)
        self.pace = Pace(self.feature_dim) if config.slow_goals else None

    @classmethod
    def create(
        cls,
        obs_space: object,
        action_space: object,
        size: str = "tiny",
        *,
        decoder: bool = False,
        overrides: Any = None,
        **changes: Any,
    ) -> Self:
        """From a size and changes to its `LeWMConfig`."""
        config = LeWMConfig.changed(by_size(LEWM_SIZES, size), changes | {"decoder": decoder})
        return cls(Schema(obs_space, overrides=overrides), action_space, config)

    def encode(self, obs: object) -> Tensor:
        leaves, _ = self.obs_space.tensors(obs, self.placement[0])
        return torch.cat(list(self._encode_keys(leaves).values()), -1)

    def predict(self, embeddings: Tensor, codes: Tensor) -> Tensor:
        return self.predictor(embeddings, codes)

    @property
    def action_reader(self) -> nn.Module:
        return self.predictor

    def imagine_plans(
        self, state: History, plans: object, *, heads: bool = True, **draw: Unpack[Draw]
    ) -> Trajectory:
        # The shorter way must know how full the histories are, which would make a GPU wait.
        counts = state.filled.unique().tolist() if self.fast and is_on_host(state.filled) else []
        if (
            len(counts) != 1
            or not counts[0]
            or torch.is_grad_enabled()
            or not is_stock(self.predictor)
        ):
            return super().imagine_plans(state, plans, heads=heads, **draw)
        lead, oldest = lead_of(state), self.config.history - counts[0]
        state, codes = fold((state, self.encode_actions(plans)), lead)
        past = state.embeddings[:, oldest:], self._scaled(state.codes[:, oldest + 1 :])
        with evaluating(self.predictor):
            features = roll_out(self.predictor, *past, self._scaled(codes))
        return Trajectory(unfold(features, lead), None)

    def forward(
        self, batch: Batch, *, sample: bool = True, generator: torch.Generator | None = None
    ) -> Output:
        """The "prediction" loss `(B, T - 1)`, with no stopped gradient, and the scalar "sigreg".

        SIGReg acts on each learnt slice apart. With `sample=False` its directions are fixed.
        """
        batch = self.read(batch)
        slices = self._encode_keys(self.obs_space.flatten(batch["obs"]))
        embeddings = torch.cat(list(slices.values()), -1)
        prediction, last = self._prediction_loss(batch, embeddings, embeddings)
        spreads = [self.sigreg.of(slices[key], sample, generator) for key in self._learnt]
        sigreg = torch.stack(spreads).mean() if spreads else prediction.new_zeros(())
        losses = {"prediction": prediction, "sigreg": sigreg}
        changes = upcast(embeddings).diff(dim=1).masked_fill(is_jump(batch)[..., None], 0)
        if self.config.slowness_weight:
            losses["slowness"] = changes.square().mean(-1)
        if self.pace is not None:
            self.pace.update(changes)
        losses |= self._decoder_losses(batch["obs"], embeddings)
        metrics = {"spread": upcast(embeddings.detach()).flatten(0, 1).std(0, correction=0).mean()}
        return Output(self.total(losses), losses, metrics, last, embeddings)

    if TYPE_CHECKING:
        __call__ = forward

    def encode_goal(self, goal: object) -> dict[str, Tensor]:
        """The slices of the keys that it has."""
        with evaluating(self):
            return self._encode_keys(
                self.obs_space.tensors(goal, self.placement[0], partial=True)[0]
            )

    def goal_cost(self, features: Tensor, goal: Mapping[str, Tensor]) -> Tensor:
        """The squared distance over those slices, with `slow_goals` in units of a step's change."""
        costs, start = [], 0
        for key, width in self.widths.items():
            own, start = slice(start, start + width), start + width
            if key in goal:
                offset = upcast(features[..., own] - goal[key])
                costs.append(
                    offset.square().sum(-1) if self.pace is None else self.pace(offset, own)
                )
        return torch.stack(costs).sum(0)

    @property
    def recipe(self) -> Recipe:
        return lewm_recipe(self.config)

    def _encode_keys(self, leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
        space, slices = self.obs_space, {}
        encoders = dict(zip(self._learnt, self.encoders, strict=True))
        for key, spec in space.leaves.items():
            if isinstance(spec, Discrete) and key in leaves:
                slices[key] = keys.one_hot_code(
                    spec, leaves[key], self.placement[1], space.label(key)
                )
            elif key in leaves:
                slices[key] = encoders[key](leaves[key])
        return slices
