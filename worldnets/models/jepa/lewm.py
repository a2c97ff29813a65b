"""LeWorldModel: an encoder and a predictor, trained end to end, and SIGReg against collapse."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self, Unpack

from worldnets._base.settings import by_size
from worldnets._base.tensors import is_on_host
from worldnets.core.model import Draw, Trajectory
from worldnets.core.parts import Losses, Parts, Steps, take_parts
from worldnets.functional import upcast
from worldnets.layers.base import FastModule, by_key
from worldnets.models.jepa.base import JEPA, History, is_jump
from worldnets.models.jepa.config import LEWM_SIZES, LeWMConfig, lewm_recipe
from worldnets.models.jepa.networks import CameraEncoder, OwnEncoder, Pace, Predictor, VectorEncoder
from worldnets.models.jepa.search import is_stock, roll_out
from worldnets.objectives import SIGReg
from worldnets.observations import keys
from worldnets.spaces import Image, Schema, Vector
from worldnets.spaces.batch import Batch
from worldnets.spaces.schema import Checked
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
    _unused_in_acting = "predictor", "decoder", "objectives"

    def __init__(
        self,
        obs_space: object,
        action_space: object,
        config: LeWMConfig | None = None,
        **parts: Unpack[Parts],
    ) -> None:
        super().__init__(obs_space, action_space, **parts)
        self.config = config = LeWMConfig() if config is None else config
        encoders: dict[str, OwnEncoder | CameraEncoder | VectorEncoder] = {}
        self.widths = {}
        for key, spec in self.predicted.leaves.items():
            if key in self._encoders:
                encoders[key] = OwnEncoder(self._encoders[key], self.obs_space, key, config)
            elif isinstance(spec, Image):
                encoders[key] = CameraEncoder(spec, config)
            elif isinstance(spec, Vector):
                encoders[key] = VectorEncoder(spec, config)
            self.widths[key] = (
                encoders[key].output_dim if key in encoders else keys.flat_width(spec)
            )
        self.encoders, self._learnt = by_key(encoders), list(encoders)
        steering = self.code_dim - self.action_dim
        self.predictor = Predictor(sum(self.widths.values()), self.action_dim, steering, config)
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
        **changes: Any,
    ) -> Self:
        """From a size and changes to its `LeWMConfig`."""
        parts = take_parts(changes)
        if size == "tiny" and parts.get("data") is not None:
            changes = {"plain_vectors": 64} | changes
            if any(isinstance(x, Image) for x in Schema(obs_space).leaves.values()):
                changes = {"encoder": "keypoints", "rms_goals": True} | changes
        config = LeWMConfig.changed(by_size(LEWM_SIZES, size), changes | {"decoder": decoder})
        return cls(obs_space, action_space, config, **parts)

    def _encode(self, obs: Checked) -> Tensor:
        return torch.cat(list(self._encode_keys(obs.leaves).values()), -1)

    def predict(self, embeddings: Tensor, codes: Tensor) -> Tensor:
        return self.predictor(embeddings, codes)

    @property
    def _action_reader(self) -> nn.Module:
        return self.predictor

    def _search(self, state: History, codes: Tensor, heads: bool, draw: Draw) -> Trajectory:
        # The shorter way must know how full the histories are, which would make a GPU wait.
        counts = state.filled.unique().tolist() if self.fast and is_on_host(state.filled) else []
        if (
            len(counts) != 1
            or not counts[0]
            or torch.is_grad_enabled()
            or not is_stock(self.predictor)
        ):
            return super()._search(state, codes, heads, draw)
        oldest = self.config.history - counts[0]
        past = state.embeddings[:, oldest:], self._scaled(state.codes[:, oldest + 1 :])
        return Trajectory(roll_out(self.predictor, *past, self._scaled(codes)), None)

    def _losses(self, steps: Steps, batch: Batch, state: History | None, draw: Draw) -> Losses:
        """The "prediction" loss `(N, T - 1)`, with no stopped gradient, and the scalar "sigreg".

        SIGReg acts on each learnt slice apart. With `sample=False` its directions are fixed.
        """
        slices = self._encode_keys(steps.obs)
        embeddings = torch.cat(list(slices.values()), -1)
        prediction, _ = self._prediction_loss(steps, batch, embeddings, embeddings)
        pairs = zip(self._learnt, self.encoders, strict=True)
        learnt = [key for key, encoder in pairs if not getattr(encoder, "is_plain", False)]
        spreads = [self.sigreg.of(slices[key], **draw) for key in learnt]
        sigreg = torch.stack(spreads).mean() if spreads else prediction.new_zeros(())
        losses = {"prediction": prediction, "sigreg": sigreg}
        changes = upcast(embeddings).diff(dim=1).masked_fill(is_jump(batch)[..., None], 0)
        if self.config.slowness_weight:
            losses["slowness"] = changes.square().mean(-1)
        if self.pace is not None:
            self.pace.update(changes)
        losses |= self._decoder_losses(steps, embeddings)
        metrics = {"spread": upcast(embeddings.detach()).flatten(0, 1).std(0, correction=0).mean()}
        last = self._after(None, embeddings, steps.codes, steps.first)
        return Losses(losses, metrics, last, embeddings)

    def _encode_goal(self, goal: Checked) -> dict[str, Tensor]:
        """The slices of the keys that it has."""
        return self._encode_keys(goal.leaves)

    def goal_cost(self, features: Tensor, goal: Mapping[str, Tensor]) -> Tensor:
        """The squared distance over those slices, with `slow_goals` in units of a step's change."""
        costs = []
        for key, target in goal.items():
            offset = upcast(features[..., (own := self._slice(key))] - target)
            cost = offset.square().sum(-1) if self.pace is None else self.pace(offset, own)
            is_rms = self.config.rms_goals  # the floor keeps the gradient finite at the goal
            costs.append((cost / self.widths[key] + 1e-12).sqrt() if is_rms else cost)
        return torch.stack(costs).sum(0)

    @property
    def recipe(self) -> Recipe:
        return lewm_recipe(self.config, self._sees_only_vectors)

    def _slice(self, key: str) -> slice:
        start = sum(list(self.widths.values())[: list(self.widths).index(key)])
        return slice(start, start + self.widths[key])

    def _prepare_export(self) -> None:
        for key in self.widths:
            if self.pace is not None:
                self.pace.fix(self._slice(key))

    def _encode_keys(self, leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
        space, slices = self.obs_space, {}
        encoders = dict(zip(self._learnt, self.encoders, strict=True))
        for key in (key for key in self.widths if key in leaves):
            if key in encoders:
                slices[key] = encoders[key](leaves[key])
            else:
                spec, dtype = space.leaves[key], self.placement[1]
                slices[key] = keys.flat_code(spec, leaves[key], dtype, space.label(key), False)
        return slices
