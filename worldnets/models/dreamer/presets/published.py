"""The settings of each published model."""

import dataclasses
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, cast

from worldnets._base.settings import by_size
from worldnets.models.dreamer.presets.config import Config

# What every preset changes at the size "tiny". Small tasks need a precise state more than a
# robust one: hence the low floor under the KL, and the weight on vectors.
_TINY: dict[str, Any] = {"tiny": True, "deter": 128, "hidden": 64, "units": 64, "depth": 4}
_TINY |= {"stoch": 32, "classes": 16, "bins": 63, "kernel": 3, "blocks": 2}
_TINY |= {"heads": 2, "kv_heads": 1, "window": 8, "prior_layers": 1}
_TINY |= {"encoder_layers": 2, "decoder_layers": 2, "reward_layers": 1, "continue_layers": 1}
_TINY |= {"free_nats": 0.1, "dynamics_weight": 1.0, "representation_weight": 0.3}
_TINY |= {"vector_weight": 30.0}
_TINY_CORES: dict[str, dict[str, Any]] = {
    "transformer": {"deter": 64},
    "state_space": {"deter": 64, "core_layers": 2},
}


Fields = ParamSpec("Fields")


class _Preset(Protocol[Fields]):
    def __call__(self, size: str = ..., *_: Fields.args, **changes: Fields.kwargs) -> Config: ...


def _changes_of(_: Callable[Fields, Config]) -> Callable[[Callable[..., Config]], _Preset[Fields]]:
    """Tells type checkers that a preset's keywords are the fields of that class."""
    return lambda preset: cast(_Preset[Fields], preset)


def _changed(config: Config, size: str, changes: dict[str, Any]) -> Config:
    """A preset at its size, with a user's changes, each of which must mean something to it."""
    if size.lower() == "tiny":
        config = dataclasses.replace(config, **_TINY | _TINY_CORES.get(config.core, {}))
        if config.norm == "rms":  # the Nature model, and those built on it
            config = dataclasses.replace(config, reward_output="symlog_two_hot", latent_goals=True)
            if not changes.keys() & {"classes", "unimix"}:  # classes learn far more slowly
                config = dataclasses.replace(config, latent="gaussian", stoch=16)
    config = dataclasses.replace(config, **changes)
    for name in changes:
        if setting := config._why_unused(name):
            raise ValueError(f"`{name}` means nothing to a model with {setting}; leave it out.")
    return config


def _nature(size: str, **changes: Any) -> Config:
    widths = {"tiny": 64, "1m": 64, "12m": 256, "25m": 384, "50m": 512, "100m": 768}
    units = by_size(widths | {"200m": 1024, "400m": 1536}, size)
    sizes = {"hidden": units, "units": units, "classes": units // 16, "depth": units // 16}
    return Config(**{"deter": 8 * units, **sizes, **changes})


@_changes_of(Config)
def dreamer_v3(size: str = "12m", **changes: Any) -> Config:
    """DreamerV3 (Hafner et al., Nature 2025): tiny, 1m, 12m, 25m, 50m, 100m, 200m or 400m."""
    return _changed(_nature(size), size, changes)


@_changes_of(Config)
def transformer(size: str = "12m", **changes: Any) -> Config:
    """`dreamer_v3` with two transformer blocks as dynamics, after STORM (Zhang et al. 2023)."""
    core = {"core": "transformer", "core_layers": 2, "deter": 2 * _nature(size).units}
    return _changed(_nature(size, dynamics_weight=0.5, **core), size, changes)


@_changes_of(Config)
def state_space(size: str = "12m", **changes: Any) -> Config:
    """`dreamer_v3` with four state-space layers as dynamics, after R2I (Samsami et al. 2024)."""
    units = _nature(size).units
    core = {"core": "state_space", "core_layers": 4, "deter": 3 * units, "state_size": units // 2}
    return _changed(_nature(size, dynamics_weight=0.5, **core), size, changes)


@_changes_of(Config)
def r2dreamer(size: str = "12m", **changes: Any) -> Config:
    """`dreamer_v3` with R2-Dreamer's redundancy reduction in place of the decoder."""
    authors = {} if size.lower() == "tiny" else {"latent": "gumbel", "horizon": None}
    return _changed(_nature(size, objective="redundancy", **authors), size, changes)


@_changes_of(Config)
def dreamer_v3_2023(size: str = "S", **changes: Any) -> Config:
    """DreamerV3 as first published (Hafner et al. 2023), in the sizes tiny and XS to XL.

    As in the official code, the MLPs that encode and decode vectors have 5 layers of 1024 units at
    every size. Passing `units` sets their width too.
    """
    table = {
        "tiny": (64, 64, 4, 1),
        "XS": (256, 256, 24, 1),
        "S": (512, 512, 32, 2),
        "M": (1024, 640, 48, 3),
        "L": (2048, 768, 64, 4),
        "XL": (4096, 1024, 96, 5),
    }
    deter, units, depth, layers = by_size(table, size)
    vector_units = None if "units" in changes or size.lower() == "tiny" else 1024
    config = Config(
        core="layer_norm_gru",
        deter=deter,
        hidden=units,
        learn_initial=True,
        classes=32,
        prior_layers=1,
        units=units,
        norm="layer",
        init="normal_avg",
        image_net="strided",
        depth=depth,
        mults=(1, 2, 4, 8),
        encoder_layers=5,
        encoder_units=vector_units,
        decoder_layers=5,
        decoder_units=vector_units,
        reward_output="symlog_two_hot",
        reward_layers=layers,
        continue_layers=layers,
        horizon=None,
        dynamics_weight=0.5,
    )
    return _changed(config, size, changes)


_V2 = Config(
    core="layer_norm_gru",
    deter=600,
    hidden=600,
    clip_actions=False,
    classes=32,
    unimix=0.0,
    prior_layers=1,
    units=400,
    norm="none",
    activation="elu",
    init="uniform_avg",
    image_net="valid",
    depth=48,
    mults=(1, 2, 4, 8),
    symlog=False,
    gaussian=True,
    encoder_layers=4,
    decoder_layers=4,
    reward_output="gaussian",
    reward_layers=4,
    continue_layers=4,
    horizon=1000,
    free_nats=0.0,
    free_nats_over="mean",
    dynamics_weight=0.08,
    representation_weight=0.02,
    continue_weight=5.0,
)
_V1 = dataclasses.replace(
    _V2,
    core="gru",
    deter=200,
    hidden=200,
    latent="gaussian",
    stoch=30,
    image_activation="relu",
    depth=32,
    reward_layers=2,
    continue_layers=3,
    horizon=100,
    free_nats=3.0,
    dynamics_weight=1.0,
    representation_weight=1.0,
    continue_weight=10.0,
)


@_changes_of(Config)
def dreamer_v2(size: str = "published", **changes: Any) -> Config:
    """DreamerV2 for Atari (Hafner et al. 2021): KL scale 0.1, balanced 0.8 to 0.2. Or tiny."""
    return _changed(by_size({"tiny": _V2, "published": _V2}, size), size, changes)


@_changes_of(Config)
def dreamer_v1(size: str = "published", **changes: Any) -> Config:
    """Dreamer (Hafner et al. 2020), or tiny. Its KL term is split in two, one per side."""
    return _changed(by_size({"tiny": _V1, "published": _V1}, size), size, changes)
