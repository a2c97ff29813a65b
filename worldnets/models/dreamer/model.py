"""The Dreamer family's model: an encoder, dynamics, and the objectives that train them."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from typing_extensions import Self, Unpack

from worldnets._base.private import first_parameter
from worldnets._base.states import at_time, expand, fold, moved, unfold
from worldnets._base.twins import has_twin
from worldnets.core.family import Family
from worldnets.core.model import Draw, Output, Trajectory
from worldnets.core.parts import Losses, Parts, Steps
from worldnets.core.saveable import Description
from worldnets.functional import at_least_float32
from worldnets.layers.base import FastModule, Upgrading, evaluating, placement, required
from worldnets.layers.heads import ScalarHead
from worldnets.layers.reach import TrainedLength
from worldnets.models.dreamer import losses, recipes
from worldnets.models.dreamer.dynamics import (
    RSSM,
    Dynamics,
    Latent,
    ParallelDynamics,
    RSSMState,
    State,
)
from worldnets.models.dreamer.dynamics.rssm import Coded
from worldnets.models.dreamer.presets import Config
from worldnets.objectives.context import Context
from worldnets.observations.actions import Clip, action_schema, decode_actions, with_old_clipping
from worldnets.observations.decoder import MultiDecoder
from worldnets.observations.own import KeyedEncoder
from worldnets.spaces import Image, Schema, Vector
from worldnets.spaces.batch import Batch
from worldnets.spaces.schema import Checked
from worldnets.training.recipe import AgentRecipe, Recipe

_OPTIONAL = "reward", "continuation", "decoder"


class WorldModel(Family, FastModule, Upgrading):
    """A Dreamer for any observation and action space. Every part can be your own.

    Its output also has `states`, `prior`, `posterior` and `embed`, by step.

    Args:
        obs_space, action_space: Gymnasium spaces, specs from `wn.spaces`, or dicts of them.
        config: A preset; by default `wn.presets.dreamer_v3("12m")`.
        reward, continuation: False leaves out that head, and its entry in the batch. Or your own
            module, whose `predict(features)` has a `mean` and a `loss(target)`, both `(*B)`.
        encode_only: Observation keys that are read but not reconstructed.
        encoder: Your own module from observations (tensors) to `(*B, encoder.output_dim)`.
        decoder: Whether there is one; by default, if the preset's objective is reconstruction. Or
            your own module, whose `predict(features)` gives, nested like the space, distributions
            with a `loss(target)` of shape `(*B)`.
        dynamics: Your own `wn.dynamics.Dynamics`.
        core, latent: Your own parts of the preset's dynamics.
        parts: The keywords that `wn.create_model` takes for every family.

    Attributes:
        config: The preset, with the widths that your own parts gave the features.

    >>> from worldnets import presets, spaces
    >>> model = WorldModel(spaces.Vector((5,)), spaces.Discrete(3), presets.dreamer_v3("1m"))
    >>> out = model(model.example_batch(2, 8))
    >>> list(out.losses), out.states.features.shape
    (['dynamics', 'representation', 'reward', 'continue', 'obs'], torch.Size([2, 8, 640]))
    """

    _config_class = Config
    _training_settings = (
        "free_nats",
        "free_nats_over",
        "init",
        "tiny",
        "clip_unbounded",
        "latent_goals",
    )
    _unused_in_acting = "decoder", "reward", "continuation", "objectives"

    # As with torch's own optional parts, a part that was left out is None.
    decoder: MultiDecoder
    reward: ScalarHead
    continuation: ScalarHead

    def __init__(
        self,
        obs_space: object,
        action_space: object,
        config: Config | None = None,
        *,
        reward: nn.Module | bool = True,
        continuation: nn.Module | bool = True,
        encode_only: Collection[str] = (),
        encoder: nn.Module | None = None,
        decoder: nn.Module | bool | None = None,
        dynamics: Dynamics | None = None,
        core: nn.Module | None = None,
        latent: Latent | None = None,
        **parts: Unpack[Parts],
    ) -> None:
        super().__init__(obs_space, action_space, **parts)
        config, encoders = Config() if config is None else config, self._predicted_encoders
        if not isinstance(config, Config):
            raise TypeError(
                f"`config` must be a preset, as wn.presets.dreamer_v3(); got {config!r}."
            )
        if encoders and encoder is not None:
            raise ValueError("`encoder` reads every key, so `encoders` is unused; pass only one.")
        if dynamics is not None and (core is not None or latent is not None):
            raise ValueError("`core` and `latent` are parts of `dynamics`; pass those or that.")
        self.obs_space.require(encode_only, "encode_only")
        self.encode_only, undecoded = tuple(sorted(encode_only)), {*encode_only, *self.conditions}

        if encoders:
            encoder = KeyedEncoder(self.predicted, encoders, config.build_encoder)
        self.encoder = config.build_encoder(self.predicted) if encoder is None else encoder
        embed_dim = required(self.encoder, "encoder", "output_dim")
        taken = action_schema(Vector(self.code_dim)) if self.steering else self.action_space
        if dynamics is None:
            dynamics = config.build_dynamics(embed_dim, taken, core=core, latent=latent)
        _check_dynamics(dynamics, embed_dim, taken)
        self.dynamics, self.config = dynamics, _with_widths(config, dynamics)

        config, decodes = self.config, config.objective == "reconstruction"
        build_decoder = partial(config.build_decoder, self.obs_space, undecoded)
        for name, given, build in (
            ("decoder", decodes if decoder is None else decoder, build_decoder),
            ("reward", reward, config.build_reward),
            ("continuation", continuation, config.build_continuation),
        ):
            part = given if isinstance(given, nn.Module) else build() if given else None
            if part is not None:
                required(part, name, "predict")
            setattr(self, name, part)
        self.discount = 1 - 1 / config.horizon if config.horizon else self.discount

        decoded = () if self.decoder is None else self.obs_space.leaves
        self._decoded = [key for key in decoded if key not in undecoded]
        weights = {
            "dynamics": config.dynamics_weight,
            "representation": config.representation_weight,
        }
        weights |= {} if self.reward is None else {"reward": config.reward_weight}
        weights |= {} if self.continuation is None else {"continue": config.continue_weight}
        for key in self._decoded:
            factor = 1 if isinstance(self.obs_space.leaves[key], Image) else config.vector_weight
            weights[self.obs_space.label(key)] = factor * config.obs_weight
        self._finish(dynamics.feature_dim, weights, **config._build_objectives(embed_dim))

    def _initial(self, *lead: int) -> State:
        return self.dynamics.initial(*lead)

    def _observe(self, steps: Steps, state: State | None, draw: Draw) -> Trajectory:
        lengths = (x for x in self.modules() if isinstance(x, TrainedLength))
        with evaluating(*lengths):  # observing is not training
            inputs = self._embed(steps.checked), self._given(steps), steps.first, state
            states, last, _, _ = self.dynamics.filter(*inputs, **draw)
        return self._trajectory(states, last)

    @has_twin
    def _step(self, steps: Steps, state: State | None, draw: Draw) -> State:
        inputs = self._embed(steps.checked), self._given(steps), steps.first
        return self.dynamics.step(*at_time(inputs, 0), state, **draw)

    def _imagine(self, state: State, codes: Tensor, draw: Draw, heads: bool = True) -> Trajectory:
        if isinstance(self.dynamics, RSSM):
            return self._trajectory(
                *self.dynamics._predict(state, codes, codes.shape[1], draw), heads
            )
        states = self.dynamics.imagine(state, self._raw(codes), **draw)
        return self._trajectory(states, at_time(states, -1), heads)

    def _rollout(
        self, state: State, choose: Callable[[State], Tensor], horizon: int, draw: Draw
    ) -> Trajectory:
        if isinstance(self.dynamics, RSSM):
            return self._trajectory(*self.dynamics._predict(state, choose, horizon, draw))
        states, _ = self.dynamics.rollout(state, lambda x: self._raw(choose(x)), horizon, **draw)
        return self._trajectory(states, at_time(states, -1))

    def _search(self, state: State, codes: Tensor, heads: bool, draw: Draw) -> Trajectory:
        dynamics, lead = self.dynamics, (codes.shape[0], codes.shape[1])
        if isinstance(dynamics, ParallelDynamics) and (
            states := dynamics._search(state, codes, draw)
        ):
            return self._trajectory(states, None, heads)
        starts, codes = fold((expand(state, 1, lead[1]), codes), lead)
        return unfold(self._imagine(starts, codes, draw, heads), lead)

    def _losses(self, steps: Steps, batch: Batch, state: State | None, draw: Draw) -> Losses:
        embed, dynamics = self._embed(steps.checked), self.dynamics
        inputs = embed, self._given(steps), steps.first, state
        states, last, prior, posterior = dynamics.filter(*inputs, **draw)
        if "obs_missing" in batch and isinstance(dynamics, RSSM):
            # Where an episode's last observation is missing, the heads see what imagination would.
            noise = dynamics._noise(1, steps.first.numel(), **draw)
            noise = None if noise is None else noise[0].unflatten(0, steps.first.shape)
            drawn = dynamics.latent.draw(prior, noise).detach().to(states.stoch.dtype)
            missing = batch["obs_missing"].bool()[..., None]
            states = RSSMState(states.deter, torch.where(missing, drawn, states.stoch))
        features = states.features.to(self.placement[1])
        inferred = Context(batch, embed, states, features, prior, posterior, None)
        details = {"states": states, "prior": prior, "posterior": posterior, "embed": embed}
        return Losses(*losses.compute(self, inferred, steps.obs), last, features, details)

    def _starts(self, steps: Steps, out: Output) -> Trajectory:
        states = self.dynamics.starts(out.states, self._given(steps), steps.first, out.before)
        features = states.features
        alive = None if self.continuation is None else self.continuation.predict(features).mean
        return Trajectory(features, out.last, alive=alive, states=states)

    def _encode_goal(self, goal: Checked) -> dict[str, Tensor] | Tensor:
        """The goal's keys, for the decoder to score, or else its embedding."""
        specs = self.predicted.leaves
        spares_frames = (
            self.config.latent_goals
            and hasattr(self.dynamics, "latent")
            and goal.leaves.keys() == specs.keys()
            and any(isinstance(spec, Image) for spec in specs.values())
        )
        if self.decoder is None or spares_frames:
            self._require_whole(goal)
            return self._embed(goal)
        if not goal.leaves.keys() & self._decoded:
            raise ValueError(f"A goal needs one of the keys that are decoded, {self._decoded}.")
        return {key: x for key, x in goal.leaves.items() if key in self._decoded}

    def goal_cost(self, features: Tensor, goal: dict[str, Tensor] | Tensor) -> Tensor:
        """The decoder's distance from a goal's keys, or how much its embedding would surprise."""
        lead, specs, dynamics = features.shape[:-1], self.obs_space.leaves, self.dynamics
        if isinstance(goal, Tensor):
            latent = required(dynamics, "dynamics", "latent")
            prior, posterior = latent(features[..., : latent.deter_dim], goal.expand(*lead, -1))
            return dynamics.distribution(posterior).kl(dynamics.distribution(prior))
        costs = [
            self.data.steps_apart(self.obs_space, key, x.mean, goal[key])
            if self.data and key in self.data.moving_keys
            else x.loss(goal[key].expand(*lead, *specs[key].shape))
            for key, x in self.decode_keys(features, goal).items()
        ]
        return torch.stack([x.to(at_least_float32(features.dtype)) for x in costs]).sum(0)

    def decode(self, features: Tensor) -> Any:
        return None if self.decoder is None else self.decoder.predict(features)

    def decode_keys(self, features: Tensor, keys: Collection[str]) -> dict[str, Any]:
        if type(self.decoder) is MultiDecoder and self.decoder.space is not None:
            return self.decoder.predict_keys(features, keys)
        return super().decode_keys(features, keys)

    def latent(self, features: Tensor) -> Tensor:
        return features[..., self._initial().deter.shape[-1] :]

    def store(self, state: State) -> dict[str, Tensor]:
        return self.dynamics.store(self._apart(state)[0])

    def restore(self, stored: Mapping[str, Tensor]) -> State:
        return self._fresh(self.dynamics.restore(stored))

    if TYPE_CHECKING:

        class _Output(Output):
            last: State
            features: Tensor
            states: State
            prior: Tensor
            posterior: Tensor
            embed: Tensor

        def __call__(
            self, batch: Batch, *, state: State | None = None, **draw: Unpack[Draw]
        ) -> _Output: ...

        def step(
            self,
            obs: object,
            prev_action: object,
            is_first: object,
            state: State | None = None,
            **draw: Unpack[Draw],
        ) -> State: ...

    @property
    def rssm(self) -> Dynamics:
        """`dynamics`, to read."""
        return self.dynamics

    @property
    def reconstructs(self) -> bool:  # type: ignore[override]
        return self.decoder is not None and self.config.objective == "reconstruction"

    @property
    def learnt_discount(self) -> float:  # type: ignore[override]
        horizon = self.config.horizon
        return 1 - 1 / horizon if horizon and self.continuation is not None else 1.0

    @property
    def recipe(self) -> Recipe:
        return recipes.of(self.config, self._sees_only_vectors)

    @property
    def agent_recipe(self) -> AgentRecipe:
        return recipes.of_agent(self.config)

    @property
    def head_arguments(self) -> dict[str, Any]:
        return self.config.head_arguments

    @property
    def has_reward(self) -> bool:
        return self.reward is not None

    @property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        """That of the dynamics, since a pretrained encoder may have a dtype of its own."""
        dynamics = self.dynamics
        is_placed = isinstance(dynamics, nn.Module) and first_parameter(dynamics) is not None
        return placement(dynamics if isinstance(dynamics, nn.Module) and is_placed else self)

    def describe(self) -> Description:
        parts = {name: getattr(self, name) is not None for name in _OPTIONAL}
        return super().describe() | parts | {"encode_only": list(self.encode_only)}

    @classmethod
    def upgraded(cls, description: Description) -> Description:
        config = {"latent_goals": False} | description["config"]
        return {"decoder": True} | with_old_clipping(description | {"config": config})

    @classmethod
    def rebuild(cls, description: Description, **more: object) -> Self:
        options = {name: description[name] for name in _OPTIONAL}
        keys = Schema.from_json(description["obs_space"]).leaves
        options["encode_only"] = [key for key in description["encode_only"] if key in keys]
        return super().rebuild(description, **options, **more)

    def adopt(self, description: Description) -> None:
        super().adopt(description)
        stored = {name: description["config"][name] for name in ("latent_goals", "clip_unbounded")}
        differs = stored["clip_unbounded"] != self.config.clip_unbounded
        if differs and isinstance(self.dynamics, RSSM) and self.dynamics.clip != "none":
            self.dynamics.clip = "all" if stored["clip_unbounded"] else "bounded"
        self.config = dataclasses.replace(self.config, **stored)

    def upgrade(self, state: dict[str, Any], prefix: str) -> None:
        for key in [key for key in state if key.startswith(f"{prefix}rssm.")]:
            state[f"{prefix}dynamics.{key.removeprefix(f'{prefix}rssm.')}"] = state.pop(key)

    @property
    def _clip(self) -> Clip:
        return self.dynamics.clip if isinstance(self.dynamics, RSSM) else "none"

    def _given(self, steps: Steps) -> object:
        """The actions as the dynamics take them: a user's own take them raw."""
        if isinstance(self.dynamics, RSSM):
            return Coded(steps.codes)
        return steps.codes if self.steering else self.action_space.unflatten(steps.actions)

    def _raw(self, codes: Tensor) -> object:
        return codes if self.steering else decode_actions(self.action_space, codes, clip=False)

    def _embed(self, obs: Checked) -> Tensor:
        if getattr(self.encoder, "space", None) is not None:
            return self.encoder(obs)
        return self.encoder(self.obs_space.unflatten(moved(obs.leaves, None, self.placement[1])))

    def _trajectory(self, states: State, last: State | None, heads: bool = True) -> Trajectory:
        features, dtype = states.features, self.placement[1]
        reward, alive = (
            head.predict(features.to(dtype)).mean if heads and head is not None else None
            for head in (self.reward, self.continuation)
        )
        return Trajectory(features, last, reward, alive, states=states)


def _check_dynamics(dynamics: object, embed_dim: int, action_space: Schema) -> None:
    if not isinstance(dynamics, nn.Module):
        raise TypeError(f"`dynamics` must be an nn.Module, got {type(dynamics).__name__}.")
    for name in ("feature_dim", *(name for name in vars(Dynamics) if not name.startswith("_"))):
        required(dynamics, "dynamics", name)
    found_dim = getattr(getattr(dynamics, "latent", None), "embed_dim", embed_dim)
    found_space = getattr(dynamics, "action_space", action_space)
    if found_dim != embed_dim or action_schema(found_space) != action_space:
        raise ValueError(
            f"`dynamics` reads an embedding of {found_dim} and actions of {found_space}, but the "
            f"model has {embed_dim} and {action_space}. Build it for those."
        )


def _with_widths(config: Config, dynamics: Dynamics) -> Config:
    """`config`, with a `feature_dim` that is true of these dynamics."""
    deter = getattr(dynamics, "deter_dim", config.deter)
    features = None if deter + config.stoch_dim == dynamics.feature_dim else dynamics.feature_dim
    return dataclasses.replace(config, deter=deter, features=features)
