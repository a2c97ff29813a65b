"""Statistics of a long series that a few stray values do not move."""

import numpy as np

_VALUES, _FEWEST_ROWS = 2**22, 2**10


class Sample:
    """Every n-th row of all that it is given, where n grows so that memory stays bounded."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self._every, self._seen = 1, 0

    def add(self, rows: np.ndarray) -> None:
        self._parts.append(rows[-self._seen % self._every :: self._every].astype(np.float64))
        self._seen += len(rows)
        while self._seen // self._every > max(_VALUES // max(rows[:1].size, 1), _FEWEST_ROWS):
            self._parts, self._every = [self.rows[::2]], 2 * self._every

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate(self._parts)

    def usual_range(self) -> np.ndarray:
        """`(2, ...)`: each element's 2nd and 98th percentile, rounded inward to a real row."""
        ordered = np.sort(self.rows, 0)
        cut = -(-len(ordered) // 50) if len(ordered) > 20 else 0
        return ordered[[cut, -1 - cut]]

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each element's mean and deviation, once values far from its usual range are drawn in."""
        low, high = self.usual_range()
        reach = np.where(high > low, 10 * (high - low), np.inf)
        rows = self.rows.clip(low - reach, high + reach)
        return rows.mean(0), rows.std(0)
