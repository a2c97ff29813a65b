"""The arguments that the actor and the critic share."""

from collections.abc import Mapping
from typing import Any, TypedDict

from worldnets.init import Scheme
from worldnets.layers.base import as_size
from worldnets.layers.factories import ModuleType
from worldnets.layers.mlp import Style
from worldnets.objectives.heads import Output
from worldnets.presets.config import ACTIVATIONS, NORMS, Config
from worldnets.presets.fields import Activation, Norm


class NetworkChanges(TypedDict, total=False):
    input_dim: int
    units: int
    layers: int
    norm: ModuleType | Norm
    activation: ModuleType | Activation
    init: Scheme


class ActorChanges(NetworkChanges, total=False):
    min_std: float
    max_std: float
    unimix: float


class CriticChanges(NetworkChanges, total=False):
    output: Output
    bins: int
    slow_rate: float


def preset_arguments(config: Config) -> NetworkChanges:
    """A preset's widths and style."""
    if not isinstance(config, Config):
        raise TypeError(
            f"`config` must be a preset, as `model.config` is; got {type(config).__name__}."
        )
    style = NetworkChanges(norm=config.norm, activation=config.activation, init=config.init)
    return {"input_dim": config.feature_dim, "units": config.units, **style}


def network_arguments(
    input_dim: int,
    units: int,
    layers: int,
    norm: ModuleType | str,
    activation: ModuleType | str,
    init: Scheme,
) -> tuple[Style, dict[str, Any]]:
    """The style as classes, and all arguments as a checkpoint records them."""
    norm_class, norm_name = _class_and_name("norm", norm, NORMS)
    activation_class, activation_name = _class_and_name("activation", activation, ACTIVATIONS)
    sizes = {"input_dim": as_size(input_dim, "input_dim"), "units": as_size(units, "units")}
    names = {"norm": norm_name, "activation": activation_name, "init": init}
    style = Style(norm=norm_class, activation=activation_class, init=init)
    return style, {**sizes, "layers": as_size(layers, "layers", 0), **names}


def _class_and_name(
    argument: str, value: ModuleType | str, table: Mapping[str, ModuleType]
) -> tuple[ModuleType, ModuleType | str]:
    """A class that no preset names stands in for its own name."""
    if isinstance(value, str) and value not in table:
        raise ValueError(f"`{argument}` must be a class or one of {list(table)}, got {value!r}.")
    kind = table[value] if isinstance(value, str) else value
    return kind, next((name for name in table if table[name] is kind), kind)
