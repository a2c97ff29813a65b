"""The settings of each published model."""

import dataclasses
from typing import TypeVar

from typing_extensions import Unpack

from worldnets.presets.changes import Changes
from worldnets.presets.config import Config

Row = TypeVar("Row")


def _row(table: dict[str, Row], size: str) -> Row:
    for name, row in table.items():
        if name.lower() == str(size).lower():
            return row
    raise ValueError(f"`size` must be one of {list(table)}, got {size!r}.")


def dreamer_v3(size: str = "12m", **changes: Unpack[Changes]) -> Config:
    """DreamerV3 (Hafner et al., Nature 2025), in the sizes 1m, 12m, 25m, 50m, 100m, 200m, 400m."""
    table = {"1m": 64, "12m": 256, "25m": 384, "50m": 512, "100m": 768, "200m": 1024, "400m": 1536}
    units = _row(table, size)
    config = Config(
        deter=8 * units, hidden=units, units=units, classes=units // 16, depth=units // 16
    )
    return dataclasses.replace(config, **changes)


def transformer(size: str = "12m", **changes: Unpack[Changes]) -> Config:
    """`dreamer_v3` with two transformer blocks as dynamics, after STORM (Zhang et al. 2023)."""
    config = dreamer_v3(size, core="transformer", core_layers=2, dynamics_weight=0.5)
    config = dataclasses.replace(config, deter=2 * config.units)
    return dataclasses.replace(config, **changes)


def state_space(size: str = "12m", **changes: Unpack[Changes]) -> Config:
    """`dreamer_v3` with four state-space layers as dynamics, after R2I (Samsami et al. 2024)."""
    config = dreamer_v3(size, core="state_space", core_layers=4, dynamics_weight=0.5)
    config = dataclasses.replace(config, deter=3 * config.units, state_size=config.units // 2)
    return dataclasses.replace(config, **changes)


def r2dreamer(size: str = "12m", **changes: Unpack[Changes]) -> Config:
    """`dreamer_v3` with R2-Dreamer's redundancy reduction in place of the decoder."""
    return dataclasses.replace(dreamer_v3(size, objective="redundancy"), **changes)


def dreamer_v3_2023(size: str = "S", **changes: Unpack[Changes]) -> Config:
    """DreamerV3 as first published (Hafner et al. 2023), in the sizes XS, S, M, L and XL.

    As in the official code, the MLPs that encode and decode vectors have 5 layers of 1024 units at
    every size. Passing `units` sets their width too.
    """
    table = {
        "XS": (256, 256, 24, 1),
        "S": (512, 512, 32, 2),
        "M": (1024, 640, 48, 3),
        "L": (2048, 768, 64, 4),
        "XL": (4096, 1024, 96, 5),
    }
    deter, units, depth, layers = _row(table, size)
    vector_units = None if "units" in changes else 1024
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
    return dataclasses.replace(config, **changes)


def dreamer_v2(**changes: Unpack[Changes]) -> Config:
    """DreamerV2 for Atari (Hafner et al. 2021): KL scale 0.1, balanced 0.8 to 0.2."""
    config = Config(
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
    return dataclasses.replace(config, **changes)


def dreamer_v1(**changes: Unpack[Changes]) -> Config:
    """Dreamer (Hafner et al. 2020). Its one KL term is split in two of weight 1, one per side."""
    config = dreamer_v2(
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
    return dataclasses.replace(config, **changes)
