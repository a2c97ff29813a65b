"""The Dreamers from V1 to V3, and their variants with other dynamics and objectives."""

import inspect
from collections.abc import Callable
from typing import Any

from worldnets.models.dreamer.model import WorldModel
from worldnets.models.dreamer.presets import Config

_PARTS = inspect.signature(WorldModel.__init__).parameters.keys() - {"core", "latent"}


def builder(preset: Callable[..., Config]) -> Callable[..., WorldModel]:
    """For the registry: a keyword goes to `WorldModel` if that takes it, and else to the preset."""

    def build(obs_space: object, action_space: object, size: str, **changes: Any) -> WorldModel:
        parts = {name: changes.pop(name) for name in _PARTS & changes.keys()}
        return WorldModel(obs_space, action_space, preset(size, **changes), **parts)

    return build
