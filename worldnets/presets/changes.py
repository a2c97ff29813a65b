"""The keywords of a preset, for type checkers."""

from typing import Literal, TypedDict

from worldnets.init import Scheme
from worldnets.observations.geometry import ImageNet
from worldnets.presets.fields import Activation, Core, LatentKind, Norm, ObjectiveKind, RewardOutput


class Changes(TypedDict, total=False):
    """Any of the fields of `Config`."""

    core: Core
    deter: int
    hidden: int
    blocks: int
    core_layers: int
    heads: int
    kv_heads: int
    window: int
    state_size: int
    learn_initial: bool
    clip_actions: bool
    clip_unbounded: bool
    latent: LatentKind
    stoch: int
    classes: int
    unimix: float
    prior_layers: int
    posterior_layers: int
    features: int | None
    units: int
    norm: Norm
    activation: Activation
    init: Scheme
    image_net: ImageNet
    image_activation: Activation | None
    depth: int
    mults: tuple[int, ...]
    kernel: int
    symlog: bool
    gaussian: bool
    encoder_layers: int
    encoder_units: int | None
    decoder_layers: int
    decoder_blocks: int
    decoder_units: int | None
    decoder_depth: int | None
    decoder_mults: tuple[int, ...] | None
    decoder_kernel: int | None
    reward_output: RewardOutput
    bins: int
    reward_layers: int
    reward_units: int | None
    continue_layers: int
    continue_units: int | None
    horizon: float | None
    objective: ObjectiveKind
    free_nats: float
    free_nats_over: Literal["step", "mean"]
    dynamics_weight: float
    representation_weight: float
    obs_weight: float
    reward_weight: float
    continue_weight: float
