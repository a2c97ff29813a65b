"""The Dreamer family's model: an encoder, dynamics, and the objectives that train them."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from typing_extensions import Self, Unpack

from worldnets._private import first_parameter
from worldnets._twins import has_twin
from worldnets.layers.base import (
    FastModule,
    Upgrading,
    as_size,
    evaluating,
    frozen_parts,
    placement,
    required,
)
from worldnets.layers.heads import ScalarHead
from worldnets.layers.reach import TrainedLength
from worldnets.model import Draw, Model, Output, Trajectory
from worldnets.models.dreamer import losses, recipes
from worldnets.models.dreamer.dynamics import (
    RSSM,
    Dynamics,
    Latent,
    ParallelDynamics,
    State,
)
from worldnets.models.dreamer.presets import Config
from worldnets.objectives.context import Context
from worldnets.observations.actions import action_schema, with_old_clipping
from worldnets.observations.decoder import MultiDecoder
from worldnets.observations.own import KeyedEncoder
from worldnets.saveable import Description
from worldnets.spaces import Image, Schema
from worldnets.spaces.batch import Batch
from worldnets.spaces.specs import Spec
from worldnets.states import map_tensors
from worldnets.training.recipe import AgentRecipe, Recipe

_OPTIONAL = "reward", "continuation", "decoder"


class WorldModel(Model, FastModule, Upgrading):
    """A Dreamer for any observation and action space. Every part can be your own.

    Args:
        obs_space, action_space: Gymnasium spaces, specs from `wn.spaces`, or dicts of them.
        config: A preset; by default `wn.presets.dreamer_v3("12m")`.
        reward, continuation: False leaves out that head, and its entry in the batch. Or your own
            module, whose `predict(features)` has a `mean` and a `loss(target)`, both `(*B)`.
        overrides: Specs by observation key ("arm/camera"), used in place of the inferred ones.
        encode_only: Observation keys that are read but not reconstructed.
        encoder: Your own module from observations (tensors) to `(*B, encoder.output_dim)`.
        encoders: By key, your own module from that key's raw `(N, *shape)` to `(N, output_dim)`.
        decoder: Whether there is one; by default, if the preset's objective is reconstruction. Or
            your own module, whose `predict(features)` gives, nested like the space, distributions
            with a `loss(target)` of shape `(*B)`.
        dynamics: Your own `wn.dynamics.Dynamics`.
        core, latent: Your own parts of the preset's dynamics.
        objectives: Further losses by name: modules from a `wn.objectives.Context` to `(B, T)` or a
            scalar. Each has the weight 1, or that of its `loss_weight` attribute.

    Attributes:
        config: The preset, with the widths that your own parts gave the features.

    >>> from worldnets import presets, spaces
    >>> model = WorldModel(spaces.Vector((5,)), spaces.Discrete(3), presets.dreamer_v3("1m"))
    >>> out = model(model.example_batch(2, 8))
    >>> list(out.losses), out.states.features.shape
    (['dynamics', 'representation', 'reward', 'continue', 'obs'], torch.Size([2, 8, 640]))
    """

    _config_class = Config
    _unused_in_acting = "decoder", "reward", "continuation", "objectives"

    # As with torch's own optional parts, a part that was left out is None.
    decoder: MultiDecoder
    reward: ScalarHead
    continuation: ScalarHead
    objectives: nn.ModuleDict

    def __init__(
        self,
        obs_space: object,
        action_space: object,
        config: Config | None = None,
        *,
        reward: nn.Module | bool = True,
        continuation: nn.Module | bool = True,
        overrides: Mapping[str, Spec] | None = None,
        encode_only: Collection[str] = (),
        encoder: nn.Module | None = None,
        encoders: Mapping[str, nn.Module] | None = None,
        decoder: nn.Module | bool | None = None,
        dynamics: Dynamics | None = None,
        core: nn.Module | None = None,
        latent: Latent | None = None,
        objectives: Mapping[str, nn.Module] | None = None,
    ) -> None:
        config = Config() if config is None else config
        if not isinstance(config, Config):
            raise TypeError(
                f"`config` must be a preset, as wn.presets.dreamer_v3('12m'); got {config!r}."
            )
        if encoders and encoder is not None:
            raise ValueError(
                "`encoder` reads every key, so `encoders` is unused; pass one of them."
            )
        if dynamics is not None and (core is not None or latent is not None):
            raise ValueError("`core` and `latent` are parts of `dynamics`; pass those or that.")
        super().__init__(Schema(obs_space, overrides=overrides), action_space, config.feature_dim)
        self.obs_space.require(encode_only, "encode_only")
        self.encode_only = tuple(sorted(encode_only))

        if encoders:
            encoder = KeyedEncoder(self.obs_space, encoders, config.build_encoder)
        self.encoder = config.build_encoder(self.obs_space) if encoder is None else encoder
        embed_dim = required(self.encoder, "encoder", "output_dim")
        if dynamics is None:
            dynamics = config.build_dynamics(embed_dim, self.action_space, core=core, latent=latent)
        _check_dynamics(dynamics, embed_dim, self.action_space)
        self.dynamics, self.feature_dim = dynamics, dynamics.feature_dim
        self.config = config = _with_widths(config, dynamics)

        decoder = config.objective == "reconstruction" if decoder is None else decoder
        build_decoder = partial(config.build_decoder, self.obs_space, self.encode_only)
        for name, given, build in (
            ("decoder", decoder, build_decoder),
            ("reward", reward, config.build_reward),
            ("continuation", continuation, config.build_continuation),
        ):
            part = given if isinstance(given, nn.Module) else build() if given else None
            if part is not None:
                required(part, name, "predict")
            setattr(self, name, part)

        if config.horizon:
            self.discount = 1 - 1 / config.horizon

        decoded = () if self.decoder is None else self.obs_space.leaves
        self._decoded = [key for key in decoded if key not in self.encode_only]
        self.loss_weights = {
            "dynamics": config.dynamics_weight,
            "representation": config.representation_weight,
            **({} if self.reward is None else {"reward": config.reward_weight}),
            **({} if self.continuation is None else {"continue": config.continue_weight}),
        }
        for key in self._decoded:
            factor = 1 if isinstance(self.obs_space.leaves[key], Image) else config.vector_weight
            self.loss_weights[self.obs_space.label(key)] = factor * config.obs_weight
        self._add_objectives({**config._build_objectives(embed_dim), **(objectives or {})})

    def _add_objectives(self, objectives: Mapping[str, nn.Module]) -> None:
        taken = {*self.loss_weights, *(["obs"] if self._decoded else [])}
        for name, module in objectives.items():
            if not isinstance(module, nn.Module):
                raise TypeError(
                    f"objectives[{name!r}] must be an nn.Module, got {type(module).__name__}."
                )
            if name in taken or not name or "." in name or hasattr(nn.ModuleDict(), name):
                raise ValueError(
                    f"An objective cannot be called {name!r}; choose a name without a dot that is "
                    f"none of {sorted(taken)}. A weight of 0 switches one of those off."
                )
            self.loss_weights[name] = getattr(module, "loss_weight", 1.0)
        if objectives:
            self.objectives = nn.ModuleDict(objectives)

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

    def initial(self, *lead: int) -> State:
        return self.dynamics.initial(*lead)

    def observe(
        self,
        obs: object,
        prev_action: object,
        is_first: object,
        state: State | None = None,
        **draw: Unpack[Draw],
    ) -> Trajectory:
        (obs, actions, first), _ = self.read_steps(obs, prev_action, is_first)
        lengths = (x for x in self.modules() if isinstance(x, TrainedLength))
        with evaluating(*lengths):  # observing is not training
            inputs = self._embed(obs), actions, first, state
            states, last, _, _ = self.dynamics.filter(*inputs, **draw)
        return self._trajectory(states, last, True)

    def imagine(self, state: State, actions: object, **draw: Unpack[Draw]) -> Trajectory:
        return self._unroll(state, actions, None, True, draw)

    def forward(
        self,
        batch: Batch,
        *,
        state: State | None = None,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> Output:
        """The losses. The output also has `states`, `prior`, `posterior` and `embed`, by step.

        Args:
            batch: Raw `obs`, `prev_action`, `reward`, `is_first` and `is_terminal`, each
                `(B, T, ...)`, as tensors on any device or as arrays. Only objectives see the rest.
            state: From before the sequences, such as the previous `out.last.detach()`.
        """
        draw: Draw = {"sample": sample, "generator": generator}
        heads = {"reward": self.reward, "is_terminal": self.continuation}
        batch = self.read(batch, *(name for name, head in heads.items() if head is not None))
        if True:
            embed = self._embed(batch["obs"])
            inputs = embed, batch["prev_action"], batch["is_first"], state
            states, last, prior, posterior = self.dynamics.filter(*inputs, **draw)
            if "obs_missing" in batch:
                states = losses.with_prior_draws(self.dynamics, states, prior, batch, draw)
            features = states.features.to(self.placement[1])
            inferred = Context(batch, embed, states, features, prior, posterior, generator)
            terms, metrics = losses.compute(self, inferred)
        details = {"states": states, "prior": prior, "posterior": posterior, "embed": embed}
        details |= {} if state is None else {"before": state}
        return Output(self.total(terms), terms, metrics, last, features, details)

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
    ) -> State:
        inputs, _ = self.read_steps(obs, prev_action, is_first)
        with evaluating(*self._own_encoders()):  # one observation has no batch statistics
            return self._step(*inputs, state, draw.get("sample", True), draw.get("generator"))

    def rollout(
        self,
        state: State,
        policy: Callable[[State], object],
        horizon: int = 15,
        **draw: Unpack[Draw],
    ) -> Trajectory:
        return self._unroll(state, policy, as_size(horizon, "horizon"), True, draw)

    def imagine_plans(
        self, state: State, plans: object, *, heads: bool = True, **draw: Unpack[Draw]
    ) -> Trajectory:
        dynamics = self.dynamics
        if isinstance(dynamics, ParallelDynamics) and (
            states := dynamics.search(state, plans, **draw)
        ):
            return self._trajectory(states, None, heads)
        candidates = self.action_space.tensors(plans)[1][-2]
        return self._unroll(state.expand(candidates), plans, None, heads, draw)

    def decode(self, features: Tensor) -> Any:
        return None if self.decoder is None else self.decoder.predict(features)

    def decode_keys(self, features: Tensor, keys: Collection[str]) -> dict[str, Any]:
        if type(self.decoder) is MultiDecoder and self.decoder.space is not None:
            return self.decoder.predict_keys(features, keys)
        return super().decode_keys(features, keys)

    def latent(self, features: Tensor) -> Tensor:
        return features[..., self.initial().deter.shape[-1] :]

    def encode_goal(self, goal: object) -> dict[str, Tensor] | Tensor:
        """The goal's keys, for the decoder to score. Without one, its embedding."""
        device = self.placement[0]
        if self.decoder is None:
            obs = self.obs_space.unflatten(self.obs_space.tensors(goal, device)[0])
            with evaluating(*self._own_encoders()):
                return self._embed(obs)
        leaves, _ = self.obs_space.tensors(goal, device, partial=True)
        if not leaves.keys() & self._decoded:
            raise ValueError(f"A goal needs one of the keys that are decoded, {self._decoded}.")
        return {key: x for key, x in leaves.items() if key in self._decoded}

    def goal_cost(self, features: Tensor, goal: dict[str, Tensor] | Tensor) -> Tensor:
        """The decoder's loss on the goal. Without one, how much the goal would surprise."""
        return losses.goal_cost(self, features, goal)

    @torch.no_grad()
    def starts(self, batch: Batch, out: Output, **draw: Unpack[Draw]) -> Trajectory:
        before = out.details.get("before")
        states = self.dynamics.starts(out.states, batch["prev_action"], batch["is_first"], before)
        features = states.features
        alive = None if self.continuation is None else self.continuation.predict(features).mean
        return Trajectory(features, out.last, alive=alive, states=states)

    def store(self, state: State) -> dict[str, Tensor]:
        return self.dynamics.store(state)

    def restore(self, stored: Mapping[str, Tensor]) -> State:
        return self.dynamics.restore(stored)

    @property
    def recipe(self) -> Recipe:
        return recipes.of(self.config)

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
        return {"decoder": True} | with_old_clipping(description)

    @classmethod
    def rebuild(cls, description: Description, **more: object) -> Self:
        options = {name: description[name] for name in (*_OPTIONAL, "encode_only")}
        return super().rebuild(description, **options)

    def adopt(self, description: Description) -> None:
        if (clips := description["config"]["clip_unbounded"]) != self.config.clip_unbounded:
            self.config = dataclasses.replace(self.config, clip_unbounded=clips)
            if isinstance(self.dynamics, RSSM) and self.dynamics.clip != "none":
                self.dynamics.clip = "all" if clips else "bounded"

    def upgrade(self, state: dict[str, Any], prefix: str) -> None:
        for key in [key for key in state if key.startswith(f"{prefix}rssm.")]:
            state[f"{prefix}dynamics.{key.removeprefix(f'{prefix}rssm.')}"] = state.pop(key)

    @has_twin
    def _step(
        self,
        obs: object,
        prev_action: object,
        is_first: Tensor,
        state: State | None,
        sample: bool,
        generator: torch.Generator | None,
    ) -> State:
        inputs = self._embed(obs), prev_action, is_first, state
        return self.dynamics.step(*inputs, sample=sample, generator=generator)

    def _unroll(
        self, state: State, actions: Any, horizon: int | None, heads: bool, draw: Draw
    ) -> Trajectory:
        """`imagine`, or given a `horizon`, `rollout`."""
        states: State
        last: State
        if isinstance(self.dynamics, RSSM):
            states, last, actions = self.dynamics.unroll(state, actions, horizon, **draw)
        else:
            if horizon is None:
                states = self.dynamics.imagine(state, actions, **draw)
            else:
                states, actions = self.dynamics.rollout(state, actions, horizon, **draw)
            last = states.select(*[slice(None)] * (state.deter.dim() - 1), -1)
        return self._trajectory(states, last, heads)._replace(actions=actions if horizon else None)

    def _trajectory(self, states: State, last: State | None, heads: bool) -> Trajectory:
        features = states.features
        reward, alive = (
            head.predict(features.to(self.placement[1])).mean
            if heads and head is not None
            else None
            for head in (self.reward, self.continuation)
        )
        return Trajectory(features, last, reward, alive, states=states)

    def _own_encoders(self) -> list[nn.Module]:
        encoder = self.encoder
        if isinstance(encoder, KeyedEncoder):
            return list(encoder.own)
        return [] if getattr(encoder, "space", None) else [encoder]

    def _embed(self, obs: object) -> Tensor:
        if getattr(self.encoder, "space", None) is None:  # a user's own expects the model's floats
            dtype = self.placement[1]
            obs = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, obs)
        with evaluating(*(part for own in self._own_encoders() for part in frozen_parts(own))):
            return self.encoder(obs)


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
