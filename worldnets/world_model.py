"""An encoder, dynamics, and the objectives that train them."""

import dataclasses
from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from worldnets._private import first_parameter, pytree
from worldnets._twins import has_twin
from worldnets.dynamics import RSSM, Dynamics, Latent, SequenceCore, State
from worldnets.dynamics.actions import action_schema
from worldnets.functional import upcast
from worldnets.layers.base import FastModule, placement, required
from worldnets.objectives.context import Context, Objective
from worldnets.objectives.heads import ScalarHead
from worldnets.objectives.standard import KL, continue_loss, reconstruction_losses, reward_loss
from worldnets.observations.decoder import MultiDecoder
from worldnets.observations.own import KeyedEncoder
from worldnets.output import WorldModelOutput
from worldnets.presets import Config
from worldnets.spaces import Schema
from worldnets.spaces.batch import Batch
from worldnets.spaces.specs import Spec
from worldnets.spaces.values import as_tensor, common_lead


class WorldModel(FastModule):
    """A world model for any observation and action space. Every part can be your own.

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
        dynamics: If that is an `RSSM`, `rssm` is the same object.
        loss_weights: The weight of each named loss. Edit it freely.

    >>> from worldnets import presets, spaces
    >>> model = WorldModel(spaces.Vector((5,)), spaces.Discrete(3), presets.dreamer_v3("1m"))
    >>> out = model(model.example_batch(2, 8))
    >>> list(out.losses), out.states.features.shape
    (['dynamics', 'representation', 'reward', 'continue', 'obs'], torch.Size([2, 8, 640]))
    """

    # As with torch's own optional parts, a part that was left out is None.
    rssm: RSSM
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
        super().__init__()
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
        self.obs_space = Schema(obs_space, overrides=overrides)
        self.action_space = action_schema(action_space)
        self.obs_space.require(encode_only, "encode_only")
        self.encode_only = tuple(sorted(encode_only))

        if encoders:
            encoder = KeyedEncoder(self.obs_space, encoders, config.build_encoder)
        self.encoder = config.build_encoder(self.obs_space) if encoder is None else encoder
        embed_dim = required(self.encoder, "encoder", "output_dim")
        if dynamics is None:
            dynamics = config.build_dynamics(embed_dim, self.action_space, core=core, latent=latent)
        _check_dynamics(dynamics, embed_dim, self.action_space)
        setattr(self, "rssm" if isinstance(dynamics, RSSM) else "dynamics", dynamics)
        self.feature_dim = dynamics.feature_dim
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

        decoded = () if self.decoder is None else self.obs_space.leaves
        self._decoded = [key for key in decoded if key not in self.encode_only]
        self.loss_weights = {
            "dynamics": config.dynamics_weight,
            "representation": config.representation_weight,
            **({} if self.reward is None else {"reward": config.reward_weight}),
            **({} if self.continuation is None else {"continue": config.continue_weight}),
            **{self.obs_space.label(key): config.obs_weight for key in self._decoded},
        }
        self._add_objectives({**config._build_objectives(embed_dim), **(objectives or {})})

    def _add_objectives(self, objectives: Mapping[str, nn.Module]) -> None:
        taken = self._objectives().keys() | self.loss_weights.keys()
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

    def __setattr__(self, name: str, value: Any) -> None:
        # One slot has two names, since the weights of an RSSM are stored under "rssm".
        super().__setattr__("rssm" if name == "dynamics" and hasattr(self, "rssm") else name, value)

    @property
    def dynamics(self) -> Dynamics:
        """What predicts the next state."""
        found: Any = self.rssm if hasattr(self, "rssm") else super().__getattr__("dynamics")
        return found

    def forward(
        self,
        batch: Batch,
        *,
        state: State | None = None,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> WorldModelOutput:
        """Filter a batch of sequences and compute the losses.

        Args:
            batch: Raw `obs`, `prev_action`, `reward`, `is_first` and `is_terminal`, each
                `(B, T, ...)`, as tensors on any device or as arrays. Row t holds observation t with
                the action and the reward that led to it. Only objectives see the rest.
            state: From before the sequences, such as the previous `out.last.detach()`.
            sample: False takes the latent's mode.
            generator: The source of the latent's noise.
        """
        batch = self._read(batch)
        embed = self._embed(batch["obs"])
        if isinstance(core := getattr(self.dynamics, "core", None), SequenceCore):
            core.trained_length.note(batch["is_first"].shape[-1])
        states, last, prior, posterior = self.dynamics.filter(
            embed,
            batch["prev_action"],
            batch["is_first"],
            state,
            sample=sample,
            generator=generator,
        )
        features = states.features.to(self._placement()[1])
        losses = self._losses(Context(batch, embed, states, features, prior, posterior, generator))
        return WorldModelOutput(self._total(losses), losses, states, last, prior, posterior, embed)

    if TYPE_CHECKING:
        __call__ = forward

    def step(
        self,
        obs: object,
        prev_action: object,
        is_first: object,
        state: State | None = None,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> State:
        """Update `state` with one observation, to act on it. Call it under `torch.no_grad()`.

        The inputs are raw tensors, arrays or numbers with the same leading dimensions, or none,
        and no time axis. Where `is_first` is set, `prev_action` and `state` are ignored.
        """
        obs = self.obs_space.unflatten(self.obs_space.tensors(obs, self._placement()[0])[0])
        return self._step(obs, prev_action, is_first, state, sample, generator)

    def example_batch(self, batch_size: int = 1, length: int = 1) -> Batch:
        """A blank but valid batch on the model's device, to show the format or to trace with."""
        device, lead = self._placement()[0], (batch_size, length)
        return {
            "obs": self.obs_space.example(*lead, device=device),
            "prev_action": self.action_space.example(*lead, device=device),
            "reward": torch.zeros(lead, device=device),
            "is_first": torch.zeros(lead, dtype=torch.bool, device=device),
            "is_terminal": torch.zeros(lead, dtype=torch.bool, device=device),
        }

    def _placement(self) -> tuple[torch.device, torch.dtype]:
        """That of the dynamics, since a pretrained encoder may have a dtype of its own."""
        dynamics = self.dynamics
        if isinstance(dynamics, nn.Module) and first_parameter(dynamics) is not None:
            return placement(dynamics)
        return placement(self)

    def _example_inputs(self) -> tuple[object, ...]:
        return (self.example_batch(1, 16),)  # an objective may span several steps

    @has_twin
    def _step(
        self,
        obs: object,
        prev_action: object,
        is_first: object,
        state: State | None,
        sample: bool,
        generator: torch.Generator | None,
    ) -> State:
        inputs = self._embed(obs), prev_action, is_first, state
        return self.dynamics.step(*inputs, sample=sample, generator=generator)

    def _embed(self, obs: object) -> Tensor:
        if getattr(self.encoder, "space", None) is None:  # a user's own expects the model's floats
            dtype = self._placement()[1]
            obs = pytree.tree_map(lambda x: x.to(dtype) if x.is_floating_point() else x, obs)
        return self.encoder(obs)

    def _read(self, batch: Batch) -> Batch:
        """The batch, with the entries that the model needs checked and on its device."""
        heads = {"reward": self.reward, "is_terminal": self.continuation}
        scalars = ["is_first", *(name for name, head in heads.items() if head is not None)]
        wanted = ["obs", "prev_action", *scalars]
        if not hasattr(batch, "keys"):
            raise TypeError(f"`batch` must be a mapping of {wanted}, got {type(batch).__name__}.")
        missing = [name for name in wanted if name not in batch]
        if missing:
            raise ValueError(
                f"The batch lacks {missing}; it needs {wanted}. For data without rewards or "
                "terminations, build the model with reward=False or continuation=False."
            )
        entries: Any = dict(batch.items())
        device = self._placement()[0]
        obs, lead = self.obs_space.tensors(batch["obs"], device)
        actions, _ = self.action_space.tensors(batch["prev_action"], device)
        flags = {name: as_tensor(entries[name], device, name) for name in scalars}
        common_lead({"obs": lead, **{name: tuple(x.shape) for name, x in flags.items()}})
        entries.update(flags, obs=self.obs_space.unflatten(obs))
        return entries | {"prev_action": self.action_space.unflatten(actions)}

    def _objectives(self) -> dict[str, Objective]:
        kl = KL(self.dynamics.distribution, self.config.free_nats, self.config.free_nats_over)
        found: dict[str, Objective] = {"dynamics": kl.dynamics, "representation": kl.representation}
        if self.reward is not None:
            found["reward"] = partial(reward_loss, self.reward)
        if self.continuation is not None:
            found["continue"] = partial(continue_loss, self.continuation, self.config.horizon)
        if self.decoder is not None:
            shapes_features = self.config.objective == "reconstruction"
            found["obs"] = partial(
                reconstruction_losses, self.decoder, self.obs_space, self._decoded, shapes_features
            )
        return found | dict(getattr(self, "objectives", {}).items())

    def _losses(self, context: Context) -> dict[str, Tensor]:
        losses, lead = {}, context.embed.shape[:-1]
        for name, objective in self._objectives().items():
            result = objective(context)
            for key, loss in result.items() if isinstance(result, Mapping) else [("", result)]:
                label = f"{name}/{key}" if key else name
                if not isinstance(loss, Tensor) or (loss.dim() and loss.shape != lead):
                    raise ValueError(
                        f"The loss {label!r} must be a scalar, or have the leading dimensions "
                        f"{tuple(lead)}; got {getattr(loss, 'shape', loss)}."
                    )
                losses[label] = upcast(loss)
        return losses

    def _total(self, losses: dict[str, Tensor]) -> Tensor:
        if set(self.loss_weights) != set(losses):
            raise ValueError(
                f"`loss_weights` must have the keys {list(losses)}, got {list(self.loss_weights)}. "
                "Use a weight of 0 to switch a loss off."
            )
        weighted = [self.loss_weights[name] * loss for name, loss in losses.items()]
        total = torch.stack(torch.broadcast_tensors(*weighted)).sum(0)
        return total.mean() if total.numel() else total.sum()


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
