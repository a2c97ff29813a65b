"""A preset builds each part of a world model from its numbers and names."""

from collections.abc import Collection

from torch import nn

from worldnets.layers.base import required
from worldnets.layers.heads import ScalarHead
from worldnets.layers.linear_recurrent import MinGRU, StateSpaceLayer
from worldnets.layers.mlp import ACTIVATIONS, NORMS, Style
from worldnets.layers.transformer import TransformerBlock
from worldnets.models.dreamer.dynamics import (
    RSSM,
    BlockGRUCore,
    CategoricalLatent,
    Dynamics,
    GaussianLatent,
    GRUCore,
    GumbelLatent,
    Latent,
    ParallelDynamics,
    SequenceCore,
)
from worldnets.models.dreamer.dynamics.latents import Networks
from worldnets.models.dreamer.presets.fields import Fields
from worldnets.objectives import InfoNCE, RedundancyReduction
from worldnets.observations.actions import action_schema, action_width
from worldnets.observations.decoder import MultiDecoder
from worldnets.observations.encoder import MultiEncoder


class Config(Fields):
    """What a `WorldModel` is built from. The defaults are DreamerV3 (Nature) at 12m.

    `Config(**dataclasses.asdict(config))` rebuilds it, also after a trip through JSON. The
    `build_*` methods give one part alone.

    >>> from worldnets.spaces import Vector
    >>> Config(units=32).build_encoder(Vector((5,))).output_dim
    32
    """

    @property
    def _style(self) -> Style:
        return Style(norm=NORMS[self.norm], activation=ACTIVATIONS[self.activation], init=self.init)

    @property
    def head_arguments(self) -> dict[str, object]:
        """The keywords of a `Critic` in this style. An `Actor` takes those that it has."""
        sizes = {"input_dim": self.feature_dim, "units": self.units, "bins": self.bins}
        style = {"norm": self.norm, "activation": self.activation, "init": self.init}
        return {**sizes, **style, "output": self.reward_output, "layers": 2 if self.tiny else 3}

    def build_encoder(self, obs_space: object) -> MultiEncoder:
        """Raw observations to `(*B, output_dim)`."""
        return MultiEncoder.from_space(
            obs_space,
            image_net=self.image_net,
            depth=self.depth,
            mults=self.mults,
            kernel=self.kernel,
            units=self.encoder_units or self.units,
            layers=self.encoder_layers,
            symlog=self.symlog,
            image_activation=ACTIVATIONS[self.image_activation or self.activation],
            **self._style,
        )

    def build_decoder(self, obs_space: object, encode_only: Collection[str] = ()) -> MultiDecoder:
        """`(*B, feature_dim)` to every key but those of `encode_only`."""
        is_split = self.deter < self.feature_dim and self.deter % max(self.decoder_blocks, 1) == 0
        return MultiDecoder.from_space(
            obs_space,
            self.feature_dim,
            encode_only=encode_only,
            deter_dim=self.deter if is_split or not self.features else None,
            blocks=self.decoder_blocks,
            gaussian=self.gaussian,
            image_net=self.image_net,
            depth=self.decoder_depth or self.depth,
            mults=self.decoder_mults or self.mults,
            kernel=self.decoder_kernel or self.kernel,
            units=self.decoder_units or self.units,
            layers=self.decoder_layers,
            symlog=self.symlog,
            image_activation=ACTIVATIONS[self.image_activation or self.activation],
            **self._style,
        )

    def build_latent(self, embed_dim: int, deter_dim: int | None = None) -> Latent:
        """The prior and the posterior, for a deter of `deter_dim`, or else of `deter`."""
        widths = deter_dim or self.deter, embed_dim, self.stoch
        networks: Networks = {
            "hidden": self.hidden,
            "prior_layers": self.prior_layers,
            "posterior_layers": self.posterior_layers,
            "posterior_reads_deter": not self._is_parallel,
            **self._style,
        }
        if self.latent == "gaussian":
            return GaussianLatent(*widths, **networks)
        kind = GumbelLatent if self.latent == "gumbel" else CategoricalLatent
        return kind(*widths, self.classes, unimix=self.unimix, **networks)

    def build_dynamics(
        self,
        embed_dim: int,
        action_space: object,
        *,
        core: nn.Module | None = None,
        latent: Latent | None = None,
    ) -> Dynamics:
        """The dynamics. Given a `core` or a `latent` of yours, the other is built to fit it."""
        if latent is None:
            deter_dim = None if core is None else required(core, "core", "deter_dim")
            latent = self.build_latent(embed_dim, deter_dim)
        elif required(latent, "latent", "embed_dim") != embed_dim:
            raise ValueError(
                f"`latent` has embed_dim={latent.embed_dim}, but the encoder gives {embed_dim}. "
                f"Build it with embed_dim={embed_dim}."
            )
        widths = latent.deter_dim, latent.stoch_dim, action_width(action_schema(action_space))
        core = self._build_core(*widths) if core is None else core
        clipping = {"clip_actions": self.clip_actions, "clip_unbounded": self.clip_unbounded}
        if self._is_parallel:
            return ParallelDynamics(core, latent, action_space, **clipping)
        return RSSM(core, latent, action_space, learn_initial=self.learn_initial, **clipping)

    def _build_core(self, deter_dim: int, stoch_dim: int, action_dim: int) -> nn.Module:
        if self._is_parallel:
            layers = [self._build_sequence_layer(deter_dim) for _ in range(self.core_layers)]
            return SequenceCore(stoch_dim, action_dim, layers, self.hidden, **self._style)
        widths = deter_dim, stoch_dim, action_dim, self.hidden
        if self.core == "block_gru":
            return BlockGRUCore(*widths, blocks=self.blocks, layers=self.core_layers, **self._style)
        return GRUCore(*widths, layer_norm=self.core == "layer_norm_gru", **self._style)

    def _build_sequence_layer(self, width: int) -> nn.Module:
        if self.core == "transformer":
            return TransformerBlock(width, self.heads, kv_heads=self.kv_heads, window=self.window)
        if self.core == "state_space":
            return StateSpaceLayer(width, self.state_size, retentive=self.tiny)
        return MinGRU(width, width)

    def _build_objectives(self, embed_dim: int) -> dict[str, nn.Module]:
        if self.objective == "reconstruction":
            return {}
        kind = RedundancyReduction if self.objective == "redundancy" else InfoNCE
        objective = kind(self.feature_dim, embed_dim)
        if self.tiny and kind is RedundancyReduction:
            objective.loss_weight *= 30  # it is a sum over an embedding, and a tiny one is narrow
        return {self.objective: objective}

    def build_reward(self) -> ScalarHead:
        """The reward head, on `(*B, feature_dim)`."""
        sizes = {"units": self.reward_units or self.units, "layers": self.reward_layers}
        return ScalarHead(
            self.feature_dim, self.reward_output, bins=self.bins, **sizes, **self._style
        )

    def build_continuation(self) -> ScalarHead:
        """The head that predicts whether an episode goes on."""
        sizes = {"units": self.continue_units or self.units, "layers": self.continue_layers}
        return ScalarHead(self.feature_dim, "bernoulli", **sizes, **self._style)
