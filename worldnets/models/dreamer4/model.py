"""A tokenizer with its dynamics, and heads for rewards and continuation."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from worldnets._base.settings import by_size
from worldnets._base.states import at_time
from worldnets.core.family import Family
from worldnets.core.model import Draw, Output, Trajectory
from worldnets.core.parts import Losses, Steps, described_parts, take_parts
from worldnets.core.saveable import Description, spaces_of
from worldnets.layers.base import Carry
from worldnets.layers.heads import ScalarHead
from worldnets.models.dreamer4.config import (
    DYNAMICS_FIELDS,
    FOR_VECTORS,
    SIZES,
    TOKENIZER_FIELDS,
    Config,
)
from worldnets.models.dreamer4.shortcut import Frames, ShortcutDynamics
from worldnets.models.dreamer4.tokenizer import Tokenizer
from worldnets.objectives.own import Objective
from worldnets.observations.actions import Clip, with_old_clipping
from worldnets.spaces import Vector
from worldnets.spaces.batch import Batch
from worldnets.training.recipe import AgentRecipe, Recipe

_HEADS = "reward", "continuation"


class Dreamer4State(NamedTuple):
    """A frame's features, and the key-value caches of the dynamics and of the encoder."""

    features: Tensor
    cache: Carry
    encoder_cache: Carry | None


class Dreamer4(Family):
    """Dreamer 4's world model. One call trains both halves, and neither trains the other.

    A frame's features are its latents, and then the dynamics' summary of the past up to it.

    Args:
        tokenizer, dynamics: Used as they are.
        config: For the fields that belong to neither half.
        reward, continuation: Whether to add that head, which shapes the summary.
    """

    reconstructs = True
    _config_class = Config
    _training_settings = (
        "max_masked",
        "context_noise",
        "context_scale",
        "steps",
        "shortcut_share",
        "tokenizer_frames",
        "tiny",
        "clip_unbounded",
    )
    _unused_in_acting = *_HEADS, "objectives"

    def __init__(
        self,
        tokenizer: Tokenizer,
        dynamics: ShortcutDynamics,
        config: Config | None = None,
        *,
        reward: bool = False,
        continuation: bool = False,
        objectives: Mapping[str, Objective] | None = None,
    ) -> None:
        if not isinstance(tokenizer, Tokenizer) or not isinstance(dynamics, ShortcutDynamics):
            kinds = f"{type(tokenizer).__name__} and {type(dynamics).__name__}"
            raise TypeError(f"Dreamer4 takes a Tokenizer and ShortcutDynamics, got {kinds}.")
        if tokenizer.latent_shape != dynamics.latent_shape:
            raise ValueError(
                f"The tokenizer gives latents of shape {tokenizer.latent_shape}, but the dynamics "
                f"take {dynamics.latent_shape}. Build them with *tokenizer.latent_shape."
            )
        super().__init__(tokenizer.obs_space, dynamics.action_space, objectives=objectives)
        self._join(tokenizer, dynamics, config or Config(), reward, continuation)

    def _join(
        self,
        tokenizer: Tokenizer,
        dynamics: ShortcutDynamics,
        config: Config,
        reward: bool,
        continuation: bool,
    ) -> None:
        fields = _fields(tokenizer._settings(), dynamics._settings())
        self.config = config = dataclasses.replace(config, **fields)
        if config.shortcut_share > 1 or config.steps.bit_count() != 1:
            raise ValueError(
                "`shortcut_share` must be from 0 to 1, and `steps` a power of 2; got "
                f"{config.shortcut_share} and {config.steps}."
            )
        width = config.latents * config.latent_dim + config.width
        self.tokenizer, self.dynamics = tokenizer, dynamics
        sizes: Any = {"units": config.units, "bins": config.bins}
        self.reward = ScalarHead(width, taper=1.5, **sizes) if reward else None
        self.continuation = (
            ScalarHead(width, "bernoulli", units=config.units) if continuation else None
        )
        # Cross-entropies are far larger than the squared error that shares their transformer.
        weights = {"tokenizer": 1.0, "dynamics": 1.0}
        weights |= {"reward": 0.01} if reward else {}
        self._finish(width, weights | ({"continue": 0.01} if continuation else {}))

    @classmethod
    def create(
        cls,
        obs_space: object,
        action_space: object,
        size: str = "tiny",
        *,
        reward: bool = True,
        continuation: bool = True,
        **changes: Any,
    ) -> Self:
        """Both halves and the heads, from a size and changes to its `Config`."""
        model = cls.__new__(cls)  # the halves can be built only once the parts are known
        Family.__init__(model, obs_space, action_space, **take_parts(changes))
        fields = by_size(SIZES, size)
        if fields.get("tiny") and model._sees_only_vectors:
            fields = fields | FOR_VECTORS
        config = Config(**fields | changes)
        tokenizer = Tokenizer(
            model.predicted,
            encoders=model._predicted_encoders,
            **{name: getattr(config, field) for name, field in TOKENIZER_FIELDS.items()},
        )
        dynamics = ShortcutDynamics(
            Vector(model.code_dim) if model.steering else action_space,
            **{name: getattr(config, field) for name, field in DYNAMICS_FIELDS.items()},
        )
        model._join(tokenizer, dynamics, config, reward, continuation)
        return model

    def _initial(self, *lead: int) -> Dreamer4State:
        device, dtype = self.placement
        return Dreamer4State(
            torch.zeros(*lead, self.feature_dim, device=device, dtype=dtype),
            self.dynamics.transformer.initial(*lead, len(self.dynamics.slots.weight)),
            self.tokenizer.encoder.initial(*lead, len(self.tokenizer.encoder_slots.weight)),
        )

    def _observe(self, steps: Steps, state: Dreamer4State | None, draw: Draw) -> Trajectory:
        latents, cache = self.tokenizer.encode(
            steps.checked, steps.first, state and state.encoder_cache
        )
        frames = Frames(latents.detach(), steps.codes, steps.first)
        summary, own_cache = self.dynamics.remember(frames, state and state.cache, **draw)
        return self._trajectory(self._features(latents, summary), own_cache, cache)

    def _imagine(self, state: Dreamer4State, codes: Tensor, draw: Draw) -> Trajectory:
        steps = min(self.config.steps, self.config.max_steps)
        latents, summary, cache = self.dynamics.predict(state.cache, codes, steps, **draw)
        # The encoder has not seen the imagined frames, so its cache is of no further use.
        return self._trajectory(self._features(latents, summary), cache, None)

    def _losses(
        self, steps: Steps, batch: Batch, state: Dreamer4State | None, draw: Draw
    ) -> Losses:
        """The losses "tokenizer" and "dynamics", and those of the heads."""
        missing = batch.get("obs_missing", torch.zeros_like(steps.first)).bool()
        early, is_unseen = at_time((steps, missing), slice(self.config.tokenizer_frames))
        autoencoding = self.tokenizer(early.checked, early.first, **draw).where(~is_unseen, 0)
        with torch.no_grad():
            latents, encoder_cache = self.tokenizer.encode(steps.checked, steps.first)
        frames = Frames(latents, steps.codes, steps.first)
        if "obs_missing" in batch:
            with torch.no_grad():
                frames = self.dynamics.fill(frames, missing)
        denoising, summary, caches = self.dynamics.learn(frames, self.config.shortcut_share, **draw)
        features = self._features(frames.latents, summary)

        losses = {
            "tokenizer": autoencoding.mean() if self.config.tokenizer_frames else autoencoding,
            "dynamics": denoising.where(~missing, 0),
        }
        if self.reward is not None:
            losses["reward"] = self.reward.predict(features).loss(batch["reward"])
        if self.continuation is not None:
            losses["continue"] = self.continuation.predict(features).loss(
                ~batch["is_terminal"].bool()
            )
        last = Dreamer4State(*at_time((features, caches), -1), encoder_cache)
        return Losses(losses, {}, last, features, {"caches": caches})

    def decode(self, features: Tensor) -> Any:
        """Each frame is decoded alone. `tokenizer.decode` also reads the frames before it."""
        latents = self.latent(features).unflatten(-1, self.tokenizer.latent_shape)
        return self.obs_space.unflatten(
            self.predicted.flatten(self.tokenizer.decode_frames(latents))
        )

    @property
    def _clip(self) -> Clip:
        return self.dynamics.clip

    def latent(self, features: Tensor) -> Tensor:
        return features[..., : -self.config.width]

    def _starts(self, steps: Steps, out: Output) -> Trajectory:
        features = torch.as_tensor(out.features).detach()
        states = Dreamer4State(features, tuple(x.detach() for x in out.caches), None)
        return Trajectory(features, out.last, states=states)

    @property
    def recipe(self) -> Recipe:
        if self.config.tiny:
            return Recipe(
                optimizer="muon", lr=8e-4, warmup=20, batch_size=16, length=6, updates=4000
            )
        return Recipe(lr=1e-4, weight_decay=0.01, clip=1, length=64, updates=200_000)

    @property
    def agent_recipe(self) -> AgentRecipe:
        """The critic's gradient would drown the denoiser's, so it trains no features."""
        if not self.config.tiny:
            shared: dict[str, Any] = dataclasses.asdict(self.recipe) | {
                "schedule": "constant",
                "shapes_features": False,
            }
            return AgentRecipe(
                **shared, steps=1_000_000, envs=16, train_ratio=32, capacity=5_000_000
            )
        own: Any = {"model_optimizer": "muon", "model_lr": self.recipe.lr, "shapes_features": False}
        return AgentRecipe(
            optimizer="laprop",
            lr=2e-3,
            warmup=50,
            centred=True,
            saturation_weight=1e-3,
            stochastic=not self._sees_only_vectors,
            batch_size=16,
            length=6,
            entropy_weight=0.01,
            choice_entropy_weight=0.01,
            **own,
        )

    @property
    def head_arguments(self) -> dict[str, Any]:
        sizes = {"units": self.config.units, "bins": self.config.bins}
        return super().head_arguments | sizes

    def describe(self) -> Description:
        return super().describe() | {name: getattr(self, name) is not None for name in _HEADS}

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | _fields(self.tokenizer._settings(), self.dynamics._settings())

    @classmethod
    def upgraded(cls, description: Description) -> Description:
        """Format 1 named each half's keywords, as in "tokenizer.width"."""
        names = {f"tokenizer.{name}": field for name, field in TOKENIZER_FIELDS.items()}
        names |= {f"dynamics.{name}": field for name, field in DYNAMICS_FIELDS.items()}
        config = {names.get(name, name): x for name, x in description["config"].items()}
        config = {"steps": 4, "context_scale": 1.0} | config
        lacking = dict.fromkeys(_HEADS, False) | {"loss_weights": {"tokenizer": 1, "dynamics": 1}}
        return lacking | with_old_clipping(description | {"config": config})

    def adopt(self, description: Description) -> None:
        super().adopt(description)
        self.dynamics.adopt(description)
        sampler = {name: description["config"][name] for name in ("steps", "context_scale")}
        self.config = dataclasses.replace(self.config, **sampler)

    @classmethod
    def rebuild(cls, description: Description, **more: object) -> Self:
        heads: Any = (
            {name: description[name] for name in _HEADS} | described_parts(description) | more
        )
        return cls.create(**spaces_of(description), size="10m", **heads, **description["config"])

    def _trajectory(
        self, features: Tensor, cache: Carry, encoder_cache: Carry | None
    ) -> Trajectory:
        heads = self.reward, self.continuation
        reward, alive = (None if x is None else x.predict(features).mean for x in heads)
        return Trajectory(
            features, Dreamer4State(features[..., -1, :], cache, encoder_cache), reward, alive
        )

    def _features(self, latents: Tensor, summary: Tensor) -> Tensor:
        return torch.cat((latents.flatten(-2).to(summary.dtype), summary), -1)


def _fields(tokenizer: dict[str, Any], dynamics: dict[str, Any]) -> dict[str, Any]:
    """The halves' keywords, under the names of `Config`."""
    own = {TOKENIZER_FIELDS[name]: x for name, x in tokenizer.items()}
    return own | {DYNAMICS_FIELDS[name]: x for name, x in dynamics.items()}
