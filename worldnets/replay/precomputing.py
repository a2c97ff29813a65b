"""Batches that come with a frozen encoder's output, which is computed once for each step."""

import tempfile
from collections.abc import Callable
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
    """

    def __init__(self, replay: SequenceReplay, precompute: Callable[[Any], Tensor | None]) -> None:
        self.replay, self._precompute = replay, precompute
        self._held = np.full(replay.capacity, -1)  # the index of the step in each slot
        self._results: np.memmap | None = None

    @torch.no_grad()
    def sample(self, batch_size: int, length: int, device: Device = None) -> Batch:
        """As the replay's."""
        batch = self.replay.sample(batch_size, length, device=device)
        index = batch["index"].cpu().numpy()
        slots = index % (len(self._held) // self.replay.num_envs * self.replay.num_envs)
        _, firsts = np.unique(index, return_index=True)
        new = firsts[self._held[slots.flat[firsts]] != index.flat[firsts]]
        for start in range(0, len(new), _CHUNK):
            places = np.unravel_index(new[start : start + _CHUNK], index.shape)
            if (
                results := self._precompute(select(batch["obs"], *map(torch.as_tensor, places)))
            ) is None:
                return batch
            if self._results is None:
                shape = len(self._held), *results.shape[1:]
                self._results = np.memmap(tempfile.TemporaryFile(), np.float16, "w+", shape=shape)  # noqa: SIM115 (the map holds it)
            self._results[slots[places]] = results.half().cpu().numpy()
            self._held[slots[places]] = index[places]
        if self._results is not None:
            batch["precomputed"] = torch.as_tensor(np.asarray(self._results[slots]), device=device)
        return batch
