"""Batches that come with a frozen encoder's output, which is computed once for each step."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldnets._base.states import select
from worldnets.replay.sequences import SequenceReplay
from worldnets.spaces.batch import Batch
from worldnets.spaces.values import Device

_CHUNK = 64  # observations in one call of the encoder


class Precomputing:
    """A replay whose `sample` adds `batch["precomputed"]`, from `model.precompute`.

    A step's result is computed when it is first drawn. It is kept as float16 in a temporary file,
    which the system holds in memory while there is room.

    Args:
        folder: Keeps the results there, for other processes and later runs. It must be for this
            encoder alone, and for a replay that does not change.
    """

    def __init__(
        self,
        replay: SequenceReplay,
        precompute: Callable[[Any], Tensor | None],
        folder: Path | None = None,
    ) -> None:
        self.replay, self._precompute, self._folder = replay, precompute, folder
        self._held = np.zeros(replay.capacity, np.int64)  # one more than each slot's step's index
        self._results: np.ndarray | None = None

    def _open(self, shape: tuple[int, ...]) -> np.ndarray:
        """The results, with `_held` beside them, so that both outlast a kill together."""
        row = np.dtype([("held", np.int64), ("result", np.float16, shape)])
        if self._folder is not None:
            self._folder.mkdir(exist_ok=True)
        with (
            tempfile.TemporaryFile()
            if self._folder is None
            else open(self._folder / "rows", "ab+") as file
        ):
            file.truncate(len(self._held) * row.itemsize)
            rows = np.memmap(file, row, "r+", shape=len(self._held))
        self._held = rows["held"]
        return rows["result"]

    @torch.no_grad()
    def sample(self, batch_size: int, length: int, device: Device = None) -> Batch:
        """As the replay's."""
        batch = self.replay.sample(batch_size, length, device=device)
        index = batch["index"].cpu().numpy()
        slots, (_, firsts) = index % len(self._held), np.unique(index, return_index=True)
        if self._results is None:
            if (first := self._precompute(select(batch["obs"], 0, slice(1)))) is None:
                return batch
            self._results = self._open(first.shape[1:])
            self._results[slots[0, 0]] = first[0].half().cpu().numpy()
            self._held[slots[0, 0]] = index[0, 0] + 1
        new = firsts[self._held[slots.flat[firsts]] != index.flat[firsts] + 1]
        for start in range(0, len(new), _CHUNK):
            places = np.unravel_index(new[start : start + _CHUNK], index.shape)
            results: Any = self._precompute(select(batch["obs"], *map(torch.as_tensor, places)))
            self._results[slots[places]] = results.half().cpu().numpy()
            self._held[slots[places]] = index[places] + 1
        batch["precomputed"] = torch.as_tensor(np.asarray(self._results[slots]), device=device)
        return batch
