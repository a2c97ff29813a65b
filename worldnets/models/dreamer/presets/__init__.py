"""The published world models, as numbers and names.

Every preset takes changes to its fields as keywords:

>>> dreamer_v3("1m", deter=256).feature_dim
384
"""

from worldnets.models.dreamer.presets.config import Config
from worldnets.models.dreamer.presets.published import (
    dreamer_v1,
    dreamer_v2,
    dreamer_v3,
    dreamer_v3_2023,
    r2dreamer,
    state_space,
    transformer,
)

__all__ = [
    "Config",
    "dreamer_v1",
    "dreamer_v2",
    "dreamer_v3",
    "dreamer_v3_2023",
    "r2dreamer",
    "state_space",
    "transformer",
]
