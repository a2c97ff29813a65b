"""A replay as a source for `torch.utils.data.DataLoader`."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from worldnets.replay.ring import Ring
from worldnets.spaces.batch import Batch


class Batches(IterableDataset):
    """The results of `draw(rng)`: `count` of them over all workers, or without end.

    `stateful` draws depend on earlier ones, and so cannot be split among workers.
    """

    def __init__(
        self,
        draw: Callable[[np.random.Generator], Batch],
        ring: Ring,
        rng: np.random.Generator,
        count: int | None,
        stateful: bool,
    ) -> None:
        self._draw, self._ring, self._rng, self._count = draw, ring, rng, count
        self._stateful = stateful
        ring.publish()

    def __iter__(self) -> Iterator[Batch]:
        rng, first, stride = self._rng, 0, 1
        if worker := get_worker_info():  # each holds a copy of one generator, so they must part
            if self._stateful:
                raise ValueError(
                    "Each DataLoader worker would have its own copy of the replay's online queue "
                    "and priorities. Use num_workers=0 with `online` or `prioritized`."
                )
            rng = np.random.default_rng([worker.seed, int(rng.integers(2**63))])
            first, stride = worker.id, worker.num_workers
        for _ in itertools.islice(itertools.count(), first, self._count, stride):
            if worker and self._ring.is_stale():
                raise RuntimeError(
                    "The replay has changed, but DataLoader workers hold the copy that they "
                    "started with. Build the replay with `directory=`, or use num_workers=0."
                )
            yield self._draw(rng)


class CountedBatches(Batches):
    """Batches that come to an end, and so have a length."""

    _count: int

    def __len__(self) -> int:
        return self._count
