"""The Dreamers from V1 to V3, and their variants with other dynamics and objectives."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from worldnets.core.parts import Parts
from worldnets.io.folders import OLD_READERS
from worldnets.models.dreamer import fast  # noqa: F401
from worldnets.models.dreamer.model import WorldModel
from worldnets.models.dreamer.old_runs import read_agent
from worldnets.models.dreamer.presets import Config

_PARTS = inspect.signature(WorldModel.__init__).parameters.keys() - {"core", "latent", "parts"}
_PARTS |= Parts.__annotations__.keys()

_NATURE = {"evaluation": "sample", "bfloat16": True}
PAPERS: dict[str, dict[str, object]] = {
    "dreamer_v1": {"size": "published"},
    "dreamer_v2": {"size": "published"},
    "dreamer_v3_2023": {"size": "XL", "evaluation": "sample"},
    **{name: {"size": "200m", **_NATURE} for name in ("dreamer_v3", "transformer", "state_space")},
    "dreamer_v3/dmc_proprio": {"size": "1m"},
    "r2dreamer": {"size": "12m", **_NATURE},
}

OLD_READERS.append(read_agent)


def builder(preset: Callable[..., Config]) -> Callable[..., WorldModel]:
    """For the registry: a keyword goes to `WorldModel` if that takes it, and else to the preset."""

    def build(
        obs_space: object,
        action_space: object,
        size: str,
        *,
        reward: nn.Module | bool = True,
        continuation: nn.Module | bool = True,
        decoder: nn.Module | bool | None = None,
        **changes: Any,
    ) -> WorldModel:
        parts = {name: changes.pop(name) for name in _PARTS & changes.keys()}
        parts |= {"reward": reward, "continuation": continuation, "decoder": decoder}
        return WorldModel(obs_space, action_space, preset(size, **changes), **parts)

    build.__qualname__ = preset.__qualname__
    return build
