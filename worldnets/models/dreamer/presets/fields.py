"""The fields of a preset, and their checks."""

from typing import Literal

from worldnets._base.settings import Settings
from worldnets.init import Scheme
from worldnets.layers.mlp import Activation, Norm
from worldnets.observations.geometry import ImageNet

Core = Literal["block_gru", "layer_norm_gru", "gru", "transformer", "state_space", "min_gru"]
ObjectiveKind = Literal["reconstruction", "redundancy", "infonce"]
LatentKind = Literal["categorical", "gumbel", "gaussian"]
RewardOutput = Literal["two_hot", "symlog_two_hot", "gaussian"]


_USED_WITH = {
    "blocks": {"core": ["block_gru"]},
    "core_layers": {"core": ["block_gru", "transformer", "state_space", "min_gru"]},
    **{name: {"core": ["transformer"]} for name in ("heads", "kv_heads", "window")},
    "state_size": {"core": ["state_space"]},
    **{name: {"latent": ["categorical", "gumbel"]} for name in ("classes", "unimix")},
    **{name: {"image_net": ["pooled"]} for name in ("kernel", "decoder_kernel", "decoder_blocks")},
    "bins": {"reward_output": ["two_hot", "symlog_two_hot"]},
}


class Fields(Settings):
    """The numbers and names of a `Config`."""

    _may_be_zero = (
        *("core_layers", "prior_layers", "posterior_layers", "decoder_blocks"),
        *("decoder_layers", "reward_layers", "continue_layers"),
    )

    # The core
    core: Core = "block_gru"
    """The deterministic step: DreamerV3's block GRU, V2's GRU with a norm or V1's standard one,
    in an RSSM. Or one of the three that train in parallel over time."""
    deter: int = 2048
    """The width of the deterministic state."""
    hidden: int = 256
    """The width of the layers inside the dynamics."""
    blocks: int = 8
    """The groups of a block GRU; it divides `deter`."""
    core_layers: int = 1
    """The hidden layers of a block GRU, or the layers of a parallel core."""
    heads: int = 8
    """A transformer's query heads."""
    kv_heads: int = 2
    """A transformer's key and value heads; it divides `heads`."""
    window: int = 64
    """The steps that each of a transformer's layers sees, the current one included."""
    state_size: int = 128
    """The complex states of each state-space layer."""
    learn_initial: bool = False
    """Start an episode from a learned state, not from zeros."""
    clip_actions: bool = True
    """Divide the code of each bounded action by max(1, |a|), and compress unbounded ones."""
    clip_unbounded: bool = False
    """Divide those too, as the official code does, so that all beyond ±1 look alike."""

    # The latent
    latent: LatentKind = "categorical"
    """The kind of stochastic state. "gumbel" is R2-Dreamer's form of the categorical one."""
    stoch: int = 32
    """The number of categoricals, or of Gaussian dimensions."""
    classes: int = 16
    """The classes of each categorical."""
    unimix: float = 0.01
    """The share of probability that is spread evenly over the classes."""
    prior_layers: int = 2
    """The hidden layers of the prior."""
    posterior_layers: int = 1
    """The hidden layers of the posterior."""
    features: int | None = None
    """The width of the features, where your own parts set it. `WorldModel` fills it in."""

    # All hidden layers
    units: int = 256
    """The width of the MLPs outside the dynamics."""
    norm: Norm = "rms"
    """The norm of every hidden layer."""
    activation: Activation = "silu"
    """The activation of every hidden layer."""
    init: Scheme = "normal_in"
    """How weights start; see `wn.init.variance_scaling_`."""

    # The encoder and the decoder
    image_net: ImageNet = "pooled"
    """The CNN: max-pooled (DreamerV3, Nature), strided (2023), or unpadded (V1 and V2)."""
    image_activation: Activation | None = None
    """The activation of the CNNs; None follows `activation`."""
    depth: int = 16
    """Stage i of a CNN has `depth * mults[i]` channels."""
    mults: tuple[int, ...] = (2, 3, 4, 4)
    """One multiplier of `depth` for each stage."""
    kernel: int = 5
    """The size of a pooled CNN's kernels."""
    symlog: bool = True
    """Whether floats go through symlog, where their spec does not say."""
    gaussian: bool = False
    """Score observations as unit Gaussians, not by squared error."""
    encoder_layers: int = 3
    """The layers of the vector encoder."""
    encoder_units: int | None = None
    """The vector encoder's width; None follows `units`."""
    decoder_layers: int = 3
    """The hidden layers of the vector decoder."""
    decoder_blocks: int = 8
    """The blocks through which the image decoder reads deter; 0 for a dense projection."""
    decoder_units: int | None = None
    """The decoder's width; None follows `units`."""
    decoder_depth: int | None = None
    """The decoder's `depth`; None follows that."""
    decoder_mults: tuple[int, ...] | None = None
    """The decoder's `mults`; None follows those."""
    decoder_kernel: int | None = None
    """The decoder's `kernel`; None follows that."""

    # The heads
    reward_output: RewardOutput = "two_hot"
    """How rewards and values are predicted; see `ScalarHead`."""
    bins: int = 255
    """The bins of a two-hot output."""
    reward_layers: int = 1
    """The hidden layers of the reward head."""
    reward_units: int | None = None
    """The reward head's width; None follows `units`."""
    continue_layers: int = 1
    """The hidden layers of the continuation head."""
    continue_units: int | None = None
    """The continuation head's width; None follows `units`."""
    horizon: float | None = 333
    """The continuation target is scaled by 1 - 1 / horizon; None leaves it at 1."""

    # The loss
    objective: ObjectiveKind = "reconstruction"
    """What shapes the features. With another than the first, a model has no decoder by default;
    given `decoder=True`, it has one that learns on stopped gradients, to look at."""
    free_nats: float = 1.0
    """The floor under both KL losses."""
    free_nats_over: Literal["step", "mean"] = "step"
    """Whether each step is floored (DreamerV3), or the batch's mean (V1 and V2)."""
    dynamics_weight: float = 1.0
    """The weight of the KL that trains the prior."""
    representation_weight: float = 0.1
    """The weight of the KL that trains the posterior."""
    obs_weight: float = 1.0
    """The weight of each reconstructed key."""
    vector_weight: float = 1.0
    """A further factor for the keys that are no images, whose few values would count for little."""
    reward_weight: float = 1.0
    """The weight of the reward loss."""
    continue_weight: float = 1.0
    """The weight of the continuation loss."""
    latent_goals: bool = False
    """Measure a whole goal with a camera in the latent, so that a search decodes no frames."""
    tiny: bool = False
    """Train by the recipe for a laptop's CPU, not by the published one."""

    def __post_init__(self) -> None:
        if self.unimix > 1:
            raise ValueError(f"`unimix` is a share from 0 to 1, got {self.unimix}.")
        if self.horizon is not None and self.horizon <= 1:
            raise ValueError(f"`horizon` must be above 1, or None; got {self.horizon}.")
        if self._is_parallel and (self.learn_initial or not self.core_layers):
            raise ValueError(
                f"A {self.core} core needs `core_layers` of at least 1, and no `learn_initial`."
            )

    def _why_unused(self, name: str) -> str | None:
        """The setting under which the field `name` means nothing, if it does not."""
        for setting, values in _USED_WITH.get(name, {}).items():
            if getattr(self, setting) not in values:
                return f"{setting}={getattr(self, setting)!r}"
        return None

    @property
    def _is_parallel(self) -> bool:
        return self.core in ("transformer", "state_space", "min_gru")

    @property
    def stoch_dim(self) -> int:
        """The width of the flat stochastic state."""
        return self.stoch if self.latent == "gaussian" else self.stoch * self.classes

    @property
    def feature_dim(self) -> int:
        """The width of `state.features`."""
        return self.features or self.deter + self.stoch_dim
