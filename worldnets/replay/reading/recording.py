"""Named arrays over time that hold one or more episodes, wherever they are kept."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

import numpy as np

from worldnets import _tree
from worldnets.replay.archive import UNREADABLE
from worldnets.replay.columns import Rows, as_array

MAX_ARRAYS = 10_000
BLOCK_BYTES = 32 * 2**20  # read at a time, over all arrays

Header = tuple[tuple[int, ...], np.dtype]
Headers = dict[str, Header]


class Arrays(Protocol):
    """An open recording. Nested names are joined by "/"."""

    def headers(self) -> Headers:
        """The shape and dtype of every array, without its data."""

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        """Rows of one array, of which a scalar has one. Reading in order is fastest."""


class Recording(ABC):
    """Where some arrays are, and what that place says about them.

    Attributes:
        label: Its name in messages.
        file: The file that holds it, if there is one.
        is_episode: Whether it is one episode, whatever its flags say.
        is_demo: Whether it follows robomimic's convention.
        is_container: Whether its format also holds things other than episodes, as HDF5 does.
        spaces: The observation and action space that it declares.
    """

    is_episode = is_demo = is_container = False
    spaces: tuple[object, object] | None = None

    def __init__(self, label: str, file: Path | None) -> None:
        self.label, self.file = label, file

    @abstractmethod
    def open(self) -> AbstractContextManager[Arrays]: ...

    @contextmanager
    def blame(self) -> Iterator[None]:
        """Put the recording's name in front of any complaint."""
        try:
            yield
        except (TypeError, ValueError) as error:
            if str(error).startswith(self.label):
                raise
            raise ValueError(f"{self.label}: {str(error).rstrip('.')}.") from error


class Opener(ExitStack):
    """Keeps the recording that was last asked for open."""

    def open(self, recording: Recording) -> Arrays:
        # The last one is closed second, so that HDF5 keeps its index of a file that both are in.
        with self.pop_all():
            return self.enter_context(recording.open())


@contextmanager
def readable(label: object, kind: str) -> Iterator[None]:
    """Turn whatever a library raises on bad bytes into a ValueError that names their place."""
    try:
        yield
    except UNREADABLE as error:
        raise ValueError(f"{label} is not a readable {kind} ({error}).") from error


def check_count(arrays: int) -> None:
    if arrays > MAX_ARRAYS:
        raise ValueError(f"it has more than {MAX_ARRAYS:,} arrays, which is the limit")


def natural_order(name: str) -> str:
    """A key that sorts "2" before "10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def row_bytes(header: Header) -> int:
    return math.prod(header[0][1:]) * header[1].itemsize


class Reader:
    """Reads ahead, so that many short episodes cost no more than a few long ones."""

    def __init__(self, arrays: Arrays, headers: Headers, keys: Iterable[str]) -> None:
        self._arrays, self._headers = arrays, headers
        self._held: dict[str, tuple[int, np.ndarray]] = {}
        self.block = max(1, BLOCK_BYTES // max(1, sum(row_bytes(headers[key]) for key in keys)))

    def rows(self, key: str, start: int, stop: int) -> np.ndarray:
        shape, dtype = self._headers[key]
        first, held = self._held.get(key) or (0, np.zeros((0, *shape[1:]), dtype))
        if not first <= start <= first + len(held):
            first, held = start, held[:0]
        if stop > (end := first + len(held)):
            more = self._arrays.read(key, end, min(shape[0], max(stop, end + self.block)))
            held = np.concatenate([held[start - first :], more]) if start < end else more
            first = start
            self._held[key] = first, held
        return held[start - first : stop - first]

    def blocks(self, key: str) -> Iterator[np.ndarray]:
        """A whole array in parts, of which there is at least one."""
        length = self._headers[key][0][0]
        for start in range(0, max(length, 1), self.block):
            yield self.rows(key, start, min(start + self.block, length))


def _parts(_: _tree.Path, node: object) -> _tree.Branch | None:
    """A tuple of series belongs to a Tuple space, but a list or a tuple of numbers is a series."""
    if isinstance(node, tuple) and any(np.ndim(x) or isinstance(x, Mapping) for x in node):
        return node
    return node if isinstance(node, Mapping) else None


def _array(value: object) -> np.ndarray:
    try:
        return as_array(value, "")
    except TypeError:
        return np.empty((), object)  # enough to say that it is there, and is not numbers


class InMemory(Recording):
    """Arrays or tensors in nested dicts, or an episode that Minari has read."""

    def __init__(self, episode: object, label: str, copy: bool = False) -> None:
        super().__init__(label, None)
        if hasattr(episode, "terminations"):
            episode = {k: v for k, v in vars(episode).items() if k not in ("id", "infos")}
        if not isinstance(episode, Mapping):
            raise ValueError(
                f"{label} must be a path, or a dict of arrays such as {{'obs': ..., 'action': "
                f"...}}; got {type(episode).__name__}."
            )
        found = [(path, x) for path, x in _tree.leaves(episode, _parts) if x is not None]
        self.arrays: Rows = {_tree.key(path): _array(value) for path, value in found}
        if copy:
            self.arrays = {key: array.copy() for key, array in self.arrays.items()}

    def open(self) -> AbstractContextManager[Arrays]:
        return nullcontext(self)

    def headers(self) -> Headers:
        return {key: (array.shape, array.dtype) for key, array in self.arrays.items()}

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        return np.atleast_1d(self.arrays[key])[start:stop]
