"""An encoder, an RSSM, a decoder and two heads, with Dreamer's loss."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from worldnets import builders
from worldnets.functional import floor_kl, upcast
from worldnets.kernels import native, private
from worldnets.kernels.compiled import Compiled
from worldnets.layers.base import Composite, placement
from worldnets.layers.fast_blocks import is_eager, is_untouched
from worldnets.presets import Config
from worldnets.rssm import RSSM, Latent, RSSMState
from worldnets.rssm.actions import action_schema, action_width
from worldnets.spaces import Schema
from worldnets.spaces.specs import Spec
from worldnets.spaces.values import as_tensor, common_lead

_COMPILED_ROWS = 64  # from here on, the native kernels act without a compilation per shape


class WorldModelOutput(NamedTuple):
    """What `WorldModel` returns for a `(B, T)` batch."""

    loss: Tensor  # the weighted sum of the means of `losses`
    losses: dict[str, Tensor]  # unweighted, (B, T), float32
    states: RSSMState  # the posterior states, (B, T, ...)
    last: RSSMState  # the state after the last step, (B, ...)
    prior: Tensor  # parameters, (B, T, ...), for `model.rssm.latent.distribution`
    posterior: Tensor


def _attribute(part: nn.Module, role: str, name: str) -> Any:
    if not hasattr(part, name):
        raise AttributeError(f"`{role}` needs `{name}`, which this {type(part).__name__} lacks.")
    return getattr(part, name)


@Compiled
def _compiled_step(model: Any, leaves: Any, action: Any, first: Any, state: Any, noise: Any) -> Any:
    return model.rssm._filter(model._embed(leaves), action, first, state, lambda *_: noise, 0)[0]


class WorldModel(Composite):
    """A Dreamer world model for any observation and action space.

    Args:
        obs_space, action_space: Gymnasium spaces, specs from `wn.spaces`, or dicts of them.
        config: A preset; by default `wn.presets.dreamer_v3("12m")`.
        reward, continuation: False leaves out that head, and its entry in the batch.
        overrides: Specs by observation key ("arm/camera"), used in place of the inferred ones.
        encode_only: Observation keys that are read but not reconstructed.
        encoder: Your own module from observations (tensors) to `(*B, encoder.output_dim)`.
        decoder: Your own module whose `predict(features)` gives, nested like the space,
            distributions with a `loss(target)` of shape `(*B)`.
        core, latent: Your own parts of the `RSSM`. The other parts adapt to their widths.

    Attributes:
        loss_weights: The weight of each named loss. Edit it freely.

    >>> from worldnets import presets, spaces
    >>> model = WorldModel(spaces.Vector((5,)), spaces.Discrete(3), presets.dreamer_v3("1m"))
    >>> out = model(model.example_batch(2, 8))
    >>> list(out.losses), out.states.features.shape
    (['dynamics', 'representation', 'reward', 'continue', 'obs'], torch.Size([2, 8, 640]))
    """

    def __init__(
        self,
        obs_space: Any,
        action_space: Any,
        config: Config | None = None,
        *,
        reward: bool = True,
        continuation: bool = True,
        overrides: Mapping[str, Spec] | None = None,
        encode_only: Collection[str] = (),
        encoder: nn.Module | None = None,
        decoder: nn.Module | None = None,
        core: nn.Module | None = None,
        latent: Latent | None = None,
    ) -> None:
        super().__init__()
        self.config = config = Config() if config is None else config
        if not isinstance(config, Config):
            raise TypeError(
                f"`config` must be a preset, as wn.presets.dreamer_v3('12m'); got {config!r}."
            )
        self.obs_space = Schema(obs_space, overrides=overrides)
        self.action_space = action_schema(action_space)
        self.obs_space.require(encode_only, "encode_only")
        self.encode_only = tuple(sorted(encode_only))

        self.encoder: Any = builders.encoder(config, self.obs_space) if encoder is None else encoder
        embed_dim = _attribute(self.encoder, "encoder", "output_dim")
        if latent is None:
            deter_dim = config.deter if core is None else _attribute(core, "core", "deter_dim")
            latent = builders.latent(config, deter_dim, embed_dim)
        elif _attribute(latent, "latent", "embed_dim") != embed_dim:
            raise ValueError(
                f"`latent` has embed_dim={latent.embed_dim}, but the encoder gives {embed_dim}. "
                f"Build it with embed_dim={embed_dim}."
            )
        widths = latent.deter_dim, latent.stoch_dim
        if core is None:
            core = builders.core(config, *widths, action_width(self.action_space))
        options = {"learn_initial": config.learn_initial, "clip_actions": config.clip_actions}
        self.rssm = RSSM(core, latent, self.action_space, **options)
        self.feature_dim = self.rssm.feature_dim
        if decoder is None:
            decoder = builders.decoder(config, self.obs_space, *widths, self.encode_only)
        _attribute(decoder, "decoder", "predict")
        self.decoder: Any = decoder
        self.reward = builders.reward(config, self.feature_dim) if reward else None
        self.continuation = (
            builders.continuation(config, self.feature_dim) if continuation else None
        )

        self._decoded = [key for key in self.obs_space.leaves if key not in self.encode_only]
        self.loss_weights = {
            "dynamics": config.dynamics_weight,
            "representation": config.representation_weight,
            **({"reward": config.reward_weight} if reward else {}),
            **({"continue": config.continue_weight} if continuation else {}),
            **{self.obs_space.label(key): config.obs_weight for key in self._decoded},
        }

    def forward(
        self,
        batch: Mapping[str, Any],
        *,
        state: RSSMState | None = None,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> WorldModelOutput:
        """Filter a batch of sequences and compute the losses.

        Args:
            batch: Raw `obs`, `prev_action`, `reward`, `is_first` and `is_terminal`, each
                `(B, T, ...)`, as tensors on any device or as arrays. Row t holds observation t with
                the action and the reward that led to it. Other entries are ignored.
            state: From before the sequences, such as the previous `out.last.detach()`.
            sample: False takes the latent's mode.
            generator: The source of the latent's noise.
        """
        obs, flags = self._read(batch)
        embed = self._embed(obs)
        states, prior, posterior = self.rssm(
            embed,
            batch["prev_action"],
            flags["is_first"],
            state,
            sample=sample,
            generator=generator,
        )
        features = states.features.to(placement(self)[1])
        losses = self._kl_losses(prior, posterior)
        if self.reward is not None:
            losses["reward"] = self.reward.predict(features).loss(flags["reward"])
        if self.continuation is not None:
            discount = 1 - 1 / self.config.horizon if self.config.horizon else 1.0
            target = (~flags["is_terminal"].bool()).to(upcast(features[..., :0]).dtype) * discount
            losses["continue"] = self.continuation.predict(features).loss(target)
        predictions = self.obs_space.flatten(self.decoder.predict(features), partial=True)
        for key in self._decoded:
            label = self.obs_space.label(key)
            if key not in predictions:
                raise ValueError(f"The decoder predicts no {label}; list {key!r} in `encode_only`.")
            losses[label] = predictions[key].loss(obs[key])
        common_lead({f"the loss {name!r}": tuple(x.shape) for name, x in losses.items()})

        if embed.shape[-2]:
            last = RSSMState(states.deter[..., -1, :], states.stoch[..., -1, :])
        else:
            last = self.rssm.initial(*embed.shape[:-2]) if state is None else state
        return WorldModelOutput(self._total(losses), losses, states, last, prior, posterior)

    def step(
        self,
        obs: Any,
        prev_action: Any,
        is_first: Any,
        state: RSSMState | None = None,
        *,
        sample: bool = True,
        generator: torch.Generator | None = None,
    ) -> RSSMState:
        """Update `state` with one observation, to act on it. Call it under `torch.no_grad()`.

        The inputs are raw tensors, arrays or numbers with the same leading dimensions, or none,
        and no time axis. Where `is_first` is set, `prev_action` and `state` are ignored.
        """
        device = placement(self)[0]
        leaves, lead = self.obs_space.tensors(obs, device)
        if not self._compiles_step(leaves, math.prod(lead)):
            return self.rssm.step(
                self._embed(leaves),
                prev_action,
                is_first,
                state,
                sample=sample,
                generator=generator,
            )
        action = self.action_space.unflatten(self.action_space.tensors(prev_action, device)[0])
        is_first = as_tensor(is_first, device, "is_first")
        state = self.rssm.initial(*lead) if state is None else state
        # Drawn here, because compiled code has a stream of its own.
        noise = self.rssm._noise(1, math.prod(lead), sample, generator)
        return _compiled_step(self, leaves, action, is_first, state, noise)

    def example_batch(self, batch_size: int = 1, length: int = 1) -> dict[str, Any]:
        """A blank but valid batch on the model's device, to show the format or to trace with."""
        device, lead = placement(self)[0], (batch_size, length)
        return {
            "obs": self.obs_space.example(*lead, device=device),
            "prev_action": self.action_space.example(*lead, device=device),
            "reward": torch.zeros(lead, device=device),
            "is_first": torch.zeros(lead, dtype=torch.bool, device=device),
            "is_terminal": torch.zeros(lead, dtype=torch.bool, device=device),
        }

    def _example_inputs(self) -> tuple[Any, ...]:
        return (self.example_batch(),)

    def _compiles_step(self, leaves: dict[str, Tensor], rows: int) -> bool:
        """On a few rows, Python takes longer than the arithmetic, and only compiling removes it."""
        rssm, x = self.rssm, next(iter(leaves.values()))
        if type(rssm) is not RSSM or not (rssm.fast and rssm.accelerated):
            return False
        if torch.is_grad_enabled() or not is_eager(x) or rows >= _COMPILED_ROWS:
            return False
        parts = *private.modules(self.encoder), *private.modules(rssm)
        return is_untouched(*parts) and (x.is_cuda or native.library() is not None)

    def _embed(self, leaves: dict[str, Tensor]) -> Tensor:
        if getattr(self.encoder, "space", None) is None:  # a user's own expects the model's floats
            dtype = placement(self)[1]
            leaves = {k: x.to(dtype) if x.is_floating_point() else x for k, x in leaves.items()}
        return self.encoder(self.obs_space.unflatten(leaves))

    def _read(self, batch: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The checked observation leaves and per-step scalars, on the model's device."""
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
        device, _ = placement(self)
        obs, lead = self.obs_space.tensors(batch["obs"], device)
        flags = {name: as_tensor(batch[name], device, name) for name in scalars}
        common_lead({"obs": lead, **{name: tuple(x.shape) for name, x in flags.items()}})
        return obs, flags

    def _kl_losses(self, prior: Tensor, posterior: Tensor) -> dict[str, Tensor]:
        of, floor = (
            self.rssm.latent.distribution,
            (self.config.free_nats, self.config.free_nats_over),
        )
        return {
            "dynamics": floor_kl(of(posterior.detach()).kl(of(prior)), *floor),
            "representation": floor_kl(of(posterior).kl(of(prior.detach())), *floor),
        }

    def _total(self, losses: dict[str, Tensor]) -> Tensor:
        if set(self.loss_weights) != set(losses):
            raise ValueError(
                f"`loss_weights` must have the keys {list(losses)}, got {list(self.loss_weights)}. "
                "Use a weight of 0 to switch a loss off."
            )
        total = torch.stack([self.loss_weights[name] * x for name, x in losses.items()]).sum(0)
        return total.mean() if total.numel() else total.sum()
