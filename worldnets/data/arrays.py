"""Arrays with time first, of which only the steps that are asked for are read."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch

from worldnets.spaces.specs import Spec
from worldnets.spaces.values import as_tensor

MAX_ARRAYS, MAX_STEPS, MAX_EPISODES, MAX_STEP_BYTES = 10_000, 10**9, 10**7, 2**30
BLOCK_BYTES = 2**24  # read at a time

Rows = dict[str, np.ndarray]


class Array(Protocol):
    """What NumPy's arrays and HDF5's have in common. Reading in order is fastest."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, steps: slice, /) -> np.ndarray: ...


Arrays = Mapping[str, Array]  # nested names are joined by "/"


class Piece(NamedTuple):
    """Consecutive steps of an array, from the step `first`."""

    first: int
    values: np.ndarray


class Piecewise:
    """An array made of the pieces that `load(step)` gives. The last of them is kept.

    `spec` is what one step holds, if the format says more than its shape and dtype do.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        load: Callable[[int], Piece],
        spec: Spec | None = None,
    ) -> None:
        self.shape, self.dtype, self.spec = shape, dtype, spec
        self._load, self._piece = load, Piece(0, np.empty(0))

    def __getitem__(self, steps: slice) -> np.ndarray:
        wanted = range(self.shape[0])[steps]
        result, done = np.empty((len(wanted), *self.shape[1:]), self.dtype), 0
        while done < len(wanted):
            first, values = self._piece_at(wanted[done])
            part = values[wanted[done] - first : wanted.stop - first : wanted.step]
            np.copyto(result[done : done + len(part)], part)
            done += len(part)
        return result

    def _piece_at(self, step: int) -> Piece:
        first, values = self._piece
        if not first <= step < first + len(values):
            first, values = self._piece = self._load(step)
            if values.shape[1:] != self.shape[1:] or step >= first + len(values):
                raise ValueError(f"step {step} has shape {values.shape[1:]}, not {self.shape[1:]}")
        return self._piece


def in_order(begin: Callable[[], Iterator[np.ndarray]]) -> Callable[[int], Piece]:
    """The `load` of a stream that only moves forward, and which `begin` starts again."""
    stream: Iterator[np.ndarray] | None = None
    position = 0

    def load(step: int) -> Piece:
        nonlocal stream, position
        if stream is None or step < position:
            stream, position = begin(), 0
        for values in stream:
            position += len(values)
            if step < position:
                return Piece(position - len(values), values)
        raise EOFError(f"it ends before step {step}")

    return load


class Unread:
    """Stands for something that is no array of numbers, so that it can be listed."""

    shape: tuple[int, ...] = ()
    dtype: np.dtype = np.dtype(object)

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __getitem__(self, steps: slice) -> np.ndarray:
        raise ValueError(f"expected numbers, found {self.reason}")


class Lost(Unread):
    """Stands for an observation that the dataset declares, and does not hold."""


def positive(value: object, name: str) -> int:
    """`value` as an int. A whole float, such as 1e6, counts."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1:
        raise ValueError(f"`{name}` must be a positive integer; got {value!r}.")
    return operator.index(value)


def as_array(value: object, label: str) -> np.ndarray:
    """A NumPy array on the host, whatever device or graph `value` belongs to."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    tensor = as_tensor(value, label=label)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def is_series(array: Array) -> bool:
    return bool(array.shape) and array.dtype.kind in "biuf"


def step_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def block_steps(nbytes: int) -> int:
    """How many steps of this size to read at a time."""
    return max(1, BLOCK_BYTES // max(1, nbytes))


def blocks(array: Array, start: int = 0, stop: int | None = None) -> Iterator[Piece]:
    stop, size = array.shape[0] if stop is None else stop, block_steps(step_bytes(array))
    return (Piece(t, array[t : min(t + size, stop)]) for t in range(start, stop, size))


def check_size(key: str, shape: tuple[int, ...], itemsize: int) -> None:
    if sum(shape[:1]) > MAX_STEPS or math.prod(shape[1:]) * itemsize > MAX_STEP_BYTES:
        raise ValueError(
            f"{key!r} has shape {shape}, over the limit of {MAX_STEPS:,} steps, or of "
            f"{MAX_STEP_BYTES:,} bytes each"
        )


def check_count(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise ValueError(f"it has more than {limit:,} {things}, which is the limit")


def where(array: Array, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The steps that pass `test`, which takes a block and gives one flag for each step."""
    found = [first + np.flatnonzero(test(values)) for first, values in blocks(array)]
    return np.concatenate([np.zeros(0, np.int64), *found])
