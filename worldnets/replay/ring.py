"""The storage: one lane of consecutive rows per environment."""

import math
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch

from worldnets._base.files import PathLike
from worldnets.data.arrays import Rows
from worldnets.replay.columns import FLAG
from worldnets.replay.memory import allocate
from worldnets.spaces.specs import Spec

_ALIGN = 64
_PARALLEL_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 22
_PATIENCE = 200  # waits of 5 ms for another process to finish its write

# Given each lane's `start` and `stop`: some rows, and the oldest indices that were read for them.
Draw = Callable[[np.ndarray, np.ndarray], tuple[Rows, np.ndarray]]


class TooFewRows(ValueError):
    """A draw found too little, which during a write to a full lane is true only for a moment."""


class Ring:
    """Columns of `lanes * size` rows in one block.

    A row is addressed by its lane and its step, which counts that lane's rows and never wraps.
    Lane `e` holds the steps from `start[e]` up to, but excluding, `stop[e]`. A write raises `start`
    first and `stop` last, so a row that is half written, or was interrupted, is never among them.

    Besides `specs` there is the column "obs_missing", and `has_placeholders` says whether that was
    ever set.
    """

    changed: np.ndarray | None = None  # a flag for each slot

    def __init__(
        self, specs: Mapping[str, Spec], lanes: int, size: int, directory: PathLike | None
    ) -> None:
        self.specs, self.lanes, self.size = {**specs, "obs_missing": FLAG}, lanes, size
        self._edits = 0  # by which a copy in another process can tell that it is stale
        self._published: torch.Tensor | None = None
        self._offsets, self._nbytes = {}, 16 * lanes + 1
        for name, spec in self.specs.items():
            self._offsets[name] = offset = self._nbytes + -self._nbytes % _ALIGN
            row_bytes = math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
            self._nbytes = offset + lanes * size * row_bytes
        self._owner = os.getpid()  # the one process in which `lock` holds off the writer
        block, self.path = allocate(self._nbytes, directory)
        self._attach(block)

    def _attach(self, block: mmap.mmap) -> None:
        self._block = block
        self.lock = threading.RLock()  # between writers; readers check `start` instead
        self.start, self.stop = np.ndarray((2, self.lanes), np.int64, block)
        self.has_placeholders = np.ndarray((), bool, block, 16 * self.lanes)
        self.data: Rows = {
            name: np.ndarray(
                (self.lanes * self.size, *s.shape), s.dtype, block, self._offsets[name]
            )
            for name, s in self.specs.items()
        }

    def mark(self, slots: np.ndarray) -> None:
        """Note rows that have changed, if a save in parts is under way."""
        if self.changed is not None:
            self.changed[slots] = True

    def slots(self, lanes: np.ndarray | int, steps: np.ndarray) -> np.ndarray:
        return lanes * self.size + steps % self.size

    def spans(self, lane: int) -> list[slice]:
        """The slots of a lane's rows, oldest first: one run, or two across the seam."""
        base, first = lane * self.size, int(self.start[lane]) % self.size
        end = first + int(self.stop[lane] - self.start[lane])
        runs = [(first, min(end, self.size)), (0, end - self.size)]
        return [slice(base + a, base + b) for a, b in runs if b > a]

    def runs(self, name: str, lane: int | None = None) -> Iterator[slice]:
        """The slots of one lane's rows, or all lanes', in runs of a few megabytes of a column."""
        size = max(1, _BLOCK_BYTES // self.data[name].strides[0])
        for each in range(self.lanes) if lane is None else [lane]:
            for span in self.spans(each):
                firsts = range(span.start, span.stop, size)
                yield from (slice(first, min(first + size, span.stop)) for first in firsts)

    def blocks(self, name: str, lane: int | None = None) -> Iterator[np.ndarray]:
        """Views of those runs, oldest first."""
        return (self.data[name][slots] for slots in self.runs(name, lane))

    def locate(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
        """The slots of the rows still held that a flat `index` names, and where it names each last.

        The second is a slice if that is every place, so that selecting by it copies nothing.
        """
        unique, from_end = np.unique(index[::-1].astype(np.int64), return_index=True)
        steps, lanes = np.divmod(unique, self.lanes)
        if (unknown := (steps < 0) | (steps >= self.stop[lanes])).any():
            raise ValueError(
                f"`index` has {unique[unknown][0]}, which names no row of this replay. Pass the "
                "`index` of one of its own samples."
            )
        live = np.sort(len(index) - 1 - from_end[steps >= self.start[lanes]])
        steps, lanes = np.divmod(index[live].astype(np.int64), self.lanes)
        return self.slots(lanes, steps), slice(None) if len(live) == len(index) else live

    def consistent(self, draw: Draw) -> Rows:
        """The rows of a draw during which none of them was overwritten.

        The first try takes no lock. A second does, since a fast writer could spoil every try.
        """
        is_owner, waits, tried = self._owner == os.getpid(), 0, False
        while True:
            locked, tried = tried and is_owner, True
            with self.lock if locked else nullcontext():
                stop = self.stop.copy()
                try:
                    rows, oldest = draw(self.start.copy(), stop)
                except TooFewRows as error:
                    if locked or waits == _PATIENCE:
                        raise ValueError(*error.args) from None
                    waits += 1
                    time.sleep(0 if is_owner else 0.005)
                    continue
                steps, lanes = np.divmod(oldest, self.lanes)
                if (steps >= self.start[lanes]).all():
                    return rows

    def holds(self, length: int) -> bool:
        """Whether some lane has `length` rows, once a write that is under way has ended."""
        if (self.stop - self.start).max() >= length:
            return True
        with self.lock if self._owner == os.getpid() else nullcontext():
            return bool((self.stop - self.start).max() >= length)

    def write(self, lanes: np.ndarray, steps: np.ndarray, rows: Rows) -> None:
        """Fill the steps `(E, K)` that come next in `lanes` `(E,)`; `commit` makes them visible."""
        self.start[lanes] = np.maximum(self.start[lanes], steps[:, -1] + (1 - self.size))
        slots = self.slots(lanes[:, None], steps).ravel()
        self.mark(slots)
        if "obs_missing" in rows:
            self.has_placeholders |= rows["obs_missing"].any()
        elif self.has_placeholders:
            self.data["obs_missing"][slots] = False
        for name, value in rows.items():
            self.data[name][slots] = value

    def commit(self, lanes: np.ndarray, steps: np.ndarray) -> None:
        self.stop[lanes] = steps[:, -1] + 1
        self.note_edit()

    def note_edit(self) -> None:
        if self._published is not None:
            self._edits += 1
            self._published.fill_(self._edits)

    def release(self) -> None:
        """Unmap the pages of a ring on disk, which keeps them from counting as this process's."""
        if self.path is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._block.madvise(mmap.MADV_DONTNEED)

    def publish(self) -> None:
        """Share the count of edits, if other processes can only get a copy of the rows."""
        if self.path is None and self._published is None:
            self._published = torch.tensor(self._edits).share_memory_()

    def is_stale(self) -> bool:
        return self._published is not None and int(self._published) > self._edits

    def read(self, names: Iterable[str], slots: np.ndarray) -> Rows:
        """Copies of these rows, each shaped `(*slots.shape, ...)`."""
        return {name: _gather(self.data[name], slots) for name in names}

    def __getstate__(self) -> dict[str, object]:
        attached = "_block", "lock", "start", "stop", "has_placeholders", "data"
        state = {name: value for name, value in vars(self).items() if name not in attached}
        if get_spawning_popen() is None:
            state["_published"] = None
        elif self.path is not None:
            return state  # a new process maps the same file, where any other copy gets its own rows
        with self.lock:
            spans = [span for lane in range(self.lanes) for span in self.spans(lane)]
            rows = [(k, span, v[span].copy()) for k, v in self.data.items() for span in spans]
            held = self.start.copy(), self.stop.copy(), rows
            return state | {"held": held, "had_placeholders": bool(self.has_placeholders)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "held" not in state:
            vars(self).update(state)
            with open(state["path"], "rb+") as file:
                self._attach(mmap.mmap(file.fileno(), self._nbytes))
            return
        Ring.__init__(self, state["specs"], state["lanes"], state["size"], None)
        self._published, self._edits = state["_published"], state.get("_edits", 0)
        self.has_placeholders[...] = state.get("had_placeholders", False)
        self.start[:], self.stop[:], rows = state["held"]
        for name, span, value in rows:
            self.data[name][span] = value


def _gather(column: np.ndarray, slots: np.ndarray) -> np.ndarray:
    if slots.size * column.strides[0] < _PARALLEL_BYTES or torch.get_num_threads() == 1:
        return column.take(slots, 0)
    # Frames are copied at the speed of one core's memory, so torch spreads them over its threads.
    rows = np.empty((*slots.shape, *column.shape[1:]), column.dtype)
    source = torch.from_numpy(column.reshape(len(column), -1).view(np.uint8))
    target = torch.from_numpy(rows.reshape(slots.size, -1).view(np.uint8))
    torch.index_select(source, 0, torch.from_numpy(slots.ravel()), out=target)
    return rows


def pick(counts: np.ndarray, draws: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Uniform draws from lanes of `counts` items each: the lanes, and the places within them."""
    ends = counts.cumsum()
    drawn = rng.integers(ends[-1], size=draws)
    lanes = ends.searchsorted(drawn, "right")
    return lanes, drawn - (ends - counts)[lanes]
