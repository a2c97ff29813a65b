"""Open a run that the official JAX implementation of DreamerV3 (Nature) saved."""

from worldnets.models.dreamer.official.r2dreamer import load_r2dreamer
from worldnets.models.dreamer.official.run import DreamerV3Run, load_dreamerv3

__all__ = ["DreamerV3Run", "load_dreamerv3", "load_r2dreamer"]
