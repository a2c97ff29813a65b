"""Ways to choose windows that depend on what was sampled before. Hold the ring's lock to use them.

Both keep their values per row in columns of the ring, which are saved with it.
"""

import numpy as np

from worldnets.replay.ring import Ring
from worldnets.replay.sumtree import SumTree
from worldnets.replay.windows import Windows
from worldnets.spaces import Vector

# Curious Replay (Kauvar et al., 2023).
_NEW_PRIORITY, _NOVELTY, _NOVELTY_DECAY, _LOSS_OFFSET, _LOSS_POWER = 1e5, 1e4, 0.7, 0.01, 0.7


def _runs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[e]` items in each lane `e`: every item's lane, and its place within it."""
    lanes = np.arange(len(counts)).repeat(counts)
    return lanes, np.arange(len(lanes)) - (counts.cumsum() - counts)[lanes]


class OnlineQueue:
    """Hands out each lane's successive windows once, oldest first, as DreamerV3's replay does."""

    COLUMNS = (("arrival", Vector((), "int64")),)  # the rows that were added before this one

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.cursor = np.zeros(ring.lanes, np.int64)  # where each lane's next window begins

    def admit(self, slots: np.ndarray) -> None:
        """Take note of new rows."""
        self.ring.data["arrival"][slots] = self.ring.stop.sum() + np.arange(len(slots))

    def pop(self, count: int, length: int) -> Windows:
        """At most `count` windows. Those whose first row has been overwritten are dropped."""
        ring = self.ring
        self.cursor += -(-np.maximum(ring.start - self.cursor, 0) // length) * length
        lanes, places = _runs(np.clip((ring.stop - self.cursor) // length, 0, count))
        firsts = self.cursor[lanes] + places * length
        arrivals = ring.data["arrival"][ring.slots(lanes, firsts + length - 1)]
        oldest = arrivals.argsort(kind="stable")[:count]
        np.add.at(self.cursor, lanes[oldest], length)
        return lanes[oldest], firsts[oldest]


class Priorities:
    """Draws each window in proportion to the priority of its last row.

    The tree holds 0 for rows that cannot end a window. It catches up with the ring when it is
    used, so that adding a row does not pay for it.
    """

    COLUMNS = (("priority", Vector(())), ("visits", Vector((), "int32")))

    def __init__(self, ring: Ring) -> None:
        self.ring, self._tree, self._length = ring, SumTree(ring.lanes * ring.size), 1
        # The steps of each lane that the tree takes to end a window.
        self._first = self._stop = np.zeros(ring.lanes, np.int64)

    def admit(self, slots: np.ndarray) -> None:
        """Take note of new rows."""
        self.ring.data["priority"][slots], self.ring.data["visits"][slots] = _NEW_PRIORITY, 0

    def draw(self, count: int, length: int, rng: np.random.Generator) -> Windows:
        self._catch_up(length)
        lanes, lasts = self._steps(self._tree.draw(count, rng))
        return lanes, lasts - (length - 1)

    def update(self, slots: np.ndarray, losses: np.ndarray) -> None:
        """Count a visit to each of these distinct rows, and give it a priority by its loss."""
        data = self.ring.data
        data["visits"][slots] += 1
        novelty = _NOVELTY * _NOVELTY_DECAY ** data["visits"][slots]
        data["priority"][slots] = novelty + (np.abs(losses) + _LOSS_OFFSET) ** _LOSS_POWER
        self._catch_up(self._length)
        self._refresh(slots)

    def _steps(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lane of each slot, and its step: the first there that is not before `_first`."""
        lanes = slots // self.ring.size
        return lanes, self._first[lanes] + (slots - self._first[lanes]) % self.ring.size

    def _refresh(self, slots: np.ndarray) -> None:
        lanes, steps = self._steps(slots)
        self._tree.set(slots, self.ring.data["priority"][slots] * (steps < self._stop[lanes]))

    def _catch_up(self, length: int) -> None:
        ring, changed = self.ring, []
        first, stop = np.minimum(ring.start + length - 1, ring.stop), ring.stop.copy()
        for old, new in (self._first, first), (self._stop, stop):
            lanes, places = _runs(np.minimum(np.abs(new - old), ring.size))
            changed.append(ring.slots(lanes, np.minimum(old, new)[lanes] + places))
        self._first, self._stop, self._length = first, stop, length
        self._refresh(np.concatenate(changed))
