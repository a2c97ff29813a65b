"""Draws in proportion to weights that change, in logarithmic time."""

import numpy as np

_FAN = 32  # children per node; few levels suit NumPy, whose cost is per call


class SumTree:
    """`size` weights, which start at 0."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # each `(nodes, children)`, from the leaves up
        while not self._levels or size > 1:
            size = -(-size // _FAN)
            self._levels.append(np.zeros((size, _FAN)))

    def set(self, places: np.ndarray, weights: np.ndarray) -> None:
        """Sums are taken afresh, since adding differences would let rounding errors grow."""
        for level in self._levels:
            level.reshape(-1)[places] = weights
            places = np.unique(places // _FAN)
            weights = level[places].sum(1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """`count` places, with replacement. Some weight must be above 0."""
        places = np.zeros(count, np.int64)
        for level in reversed(self._levels):
            ends = level[places].cumsum(1)
            places = places * _FAN + (ends <= rng.random((count, 1)) * ends[:, -1:]).sum(1)
        return places
