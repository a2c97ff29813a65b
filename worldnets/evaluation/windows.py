"""The windows that an evaluation scores, and the actions that it swaps into them."""

from typing import Any

import numpy as np

from worldnets.replay import SequenceReplay
from worldnets.replay.ring import pick
from worldnets.spaces.batch import Batch

_FEW_EPISODES, _FEW_STEPS = 5, 0.1  # a count, and a share of all


class Windows:
    """Draws windows of `length` steps, each inside one episode."""

    def __init__(self, replay: SequenceReplay, length: int, rng: np.random.Generator) -> None:
        self.replay, self.length, self.rng = replay, length, rng
        self.lanes, self.firsts, self.sizes = replay._episodes()
        self.counts = np.maximum(self.sizes - (length - 1), 0)
        fitting = self.sizes[self.counts > 0]
        if not len(fitting):
            raise ValueError(
                f"Cannot sample {length} rows within one episode: the longest has "
                f"{self.sizes.max()}. Ask for shorter windows, or add longer episodes."
            )
        if len(fitting) < _FEW_EPISODES and fitting.sum() < _FEW_STEPS * self.sizes.sum():
            raise ValueError(
                f"Only {len(fitting)} of {len(self.sizes)} episodes have {length} steps, which is "
                "too few to stand for the others. Lower `context` and `horizon` to a sum of "
                f"{int(np.median(self.sizes))}."
            )

    def draw(self, count: int) -> tuple[Batch, Any]:
        """Uniformly, and for each window the actions of one in another episode.

        If there is no other, they are those of random steps. The batch's `index` counts the steps
        of all episodes, end to end.
        """
        episodes, offsets = pick(self.counts, count, self.rng)
        own, total = self.counts[episodes], self.counts.cumsum()
        along = np.arange(self.length)
        if own[0] < total[-1]:
            drawn = (total[episodes] + self.rng.integers(total[-1] - own)) % total[-1]
            others = total.searchsorted(drawn, "right")
            places = (drawn - (total - self.counts)[others])[:, None] + along
        else:
            others = episodes
            places = self.rng.integers(1, self.sizes[episodes[0]], (count, self.length))
        ring, space = self.replay._ring, self.replay.action_space
        slots = self._slots(others, places)
        actions = {k: ring.data[f"prev_action/{k}".removesuffix("/")][slots] for k in space.leaves}
        return self._batch(episodes, offsets), space.unflatten(actions)

    def openings(self, count: int) -> Batch:
        """The first windows of episodes, each of which comes once before any comes twice."""
        episodes = np.resize(self.rng.permutation(np.flatnonzero(self.counts)), count)
        return self._batch(episodes, np.zeros_like(episodes))

    def _batch(self, episodes: np.ndarray, offsets: np.ndarray) -> Batch:
        places = offsets[:, None] + np.arange(self.length)
        rows = self.replay._ring.read(self.replay._columns.specs, self._slots(episodes, places))
        rows["index"] = (self.sizes.cumsum() - self.sizes)[episodes, None] + places
        return self.replay._tensors(rows, None)

    def _slots(self, episodes: np.ndarray, places: np.ndarray) -> np.ndarray:
        steps = self.firsts[episodes, None] + places
        return self.replay._ring.slots(self.lanes[episodes, None], steps)
