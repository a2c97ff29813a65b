"""The arguments that the actor and the critic share."""

from collections.abc import Mapping
from typing import Any, Protocol

from worldnets.init import Scheme
from worldnets.layers.base import as_size
from worldnets.layers.factories import ModuleType
from worldnets.layers.mlp import ACTIVATIONS, NORMS, Style


class Preset(Protocol):
    """A preset or a model."""

    @property
    def head_arguments(self) -> dict[str, Any]: ...


def preset_arguments(config: Preset) -> dict[str, Any]:
    """Its widths and style."""
    if not hasattr(config, "head_arguments"):
        raise TypeError(f"`config` must be a preset or a model; got {type(config).__name__}.")
    return config.head_arguments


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
