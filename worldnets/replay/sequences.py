"""Replay of consecutive rows."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset

from worldnets._files import PathLike, user_path
from worldnets.replay import archive, windows
from worldnets.replay.columns import Columns, Rows, as_array, positive
from worldnets.replay.dataset import Batches
from worldnets.replay.ring import Ring
from worldnets.spaces import Schema
from worldnets.spaces.batch import Batch
from worldnets.spaces.specs import Spec
from worldnets.spaces.values import Device

Replay = TypeVar("Replay", bound="SequenceReplay")


class SequenceReplay:
    """A preallocated ring of rows, from which windows are drawn uniformly.

    Row `t` holds observation `t` with the action and reward that led to it. A window stays in one
    environment and may span episodes, which `is_first` separates.

    Args:
        obs_space, action_space: Of one environment, as `WorldModel` takes them.
        capacity: Rows over all environments, rounded down to a multiple of `num_envs`.
        num_envs: Streams of rows, each with an equal share of the capacity.
        directory: Keeps the rows in a memory-mapped working file there, instead of in memory.
            Only `save` outlasts the process.
        seed: Of the replay's own generator.
        extras: Specs of further per-row fields by name, such as latent states; see `update`.

    >>> from worldnets.spaces import Discrete, Vector
    >>> replay = SequenceReplay(Vector((3,)), Discrete(2), capacity=100, seed=0)
    >>> for t in range(8):
    ...     replay.add(obs=np.full((1, 3), t), prev_action=[1], reward=[0.5],
    ...                is_first=[t == 0], is_last=[False], is_terminal=[False])
    >>> replay.sample(2, 4)["obs"].shape
    torch.Size([2, 4, 3])
    """

    _bookkeeping: Mapping[str, Spec] = {}  # columns that are derived, and so never saved

    def __init__(
        self,
        obs_space: Any,
        action_space: Any,
        capacity: int,
        num_envs: int = 1,
        directory: PathLike | None = None,
        seed: int | None = None,
        *,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        capacity, num_envs = positive(capacity, "capacity"), positive(num_envs, "num_envs")
        if capacity < num_envs:
            raise ValueError(
                f"`capacity` counts rows over all environments, so it must be at least "
                f"num_envs={num_envs}; got {capacity}."
            )
        self._columns = Columns(obs_space, action_space, extras)
        self._rng = np.random.default_rng(seed)
        self._envs = np.arange(num_envs)
        specs = {**self._columns.specs, **self._bookkeeping}
        self._ring = Ring(specs, num_envs, capacity // num_envs, directory)

    @classmethod
    def required_bytes(
        cls,
        obs_space: Any,
        action_space: Any,
        capacity: int,
        *,
        extras: Mapping[str, Any] | None = None,
    ) -> int:
        """The size of a full replay, without allocating it."""
        row = Columns(obs_space, action_space, extras).row_bytes
        row += sum(np.dtype(spec.dtype).itemsize for spec in cls._bookkeeping.values())
        return positive(capacity, "capacity") * row

    @property
    def obs_space(self) -> Schema:
        return self._columns.obs

    @property
    def action_space(self) -> Schema:
        return self._columns.action

    @property
    def num_envs(self) -> int:
        return self._ring.lanes

    @property
    def capacity(self) -> int:
        return self._ring.lanes * self._ring.size

    @property
    def nbytes(self) -> int:
        """The size when full."""
        return sum(column.nbytes for column in self._ring.data.values())

    @property
    def total_added(self) -> int:
        """Rows ever added, including those since overwritten. `len` counts the rows held."""
        return int(self._ring.stop.sum())

    def __len__(self) -> int:
        return int((self._ring.stop - self._ring.start).sum())

    def __repr__(self) -> str:
        held = f"{len(self):,} of {self.capacity:,} rows"
        return f"{type(self).__name__}({held}, num_envs={self.num_envs}, nbytes={self.nbytes:,})"

    def add(
        self,
        *,
        obs: Any,
        prev_action: Any,
        reward: Any,
        is_first: Any,
        is_last: Any,
        is_terminal: Any,
        extras: Mapping[str, Any] | None = None,
        envs: Any = None,
    ) -> None:
        """Append one row per environment, or per index in `envs`. Values are `(num_envs, ...)`.

        Everything is checked first: a rejected call changes nothing.
        """
        lanes = self._lanes(envs)
        row = {"obs": obs, "prev_action": prev_action, "reward": reward, "extras": extras}
        row.update(is_first=is_first, is_last=is_last, is_terminal=is_terminal)
        self._append(lanes, self._columns.check_rows(self._columns.flatten(row), len(lanes)))

    def _lanes(self, envs: Any) -> np.ndarray:
        if envs is None:
            return self._envs
        lanes = as_array(envs, "`envs`")
        valid = lanes.ndim == 1 and (lanes.dtype.kind in "iu" or not lanes.size)
        if not valid or len(set(lanes.tolist()) & set(range(self.num_envs))) != len(lanes):
            raise ValueError(
                f"`envs` must list distinct integers from 0 to {self.num_envs - 1}; got {envs!r}."
            )
        return lanes.astype(np.int64)

    def _append(self, lanes: np.ndarray, rows: Rows, count: int = 1) -> None:
        """Store checked rows: `count` per lane, at most a lane's size, one lane after another."""
        ring = self._ring
        with ring.lock:
            steps = ring.stop[lanes, None] + np.arange(count)
            ring.write(lanes, steps, rows)
            self._track(lanes, steps)
            ring.commit(lanes, steps)

    def _track(self, lanes: np.ndarray, steps: np.ndarray) -> None:
        """Bring `_bookkeeping` up to date with the new rows at `steps` `(E, K)`."""

    def end_episodes(self, envs: Any = None) -> None:
        """Set `is_last` on each environment's newest row, as for an episode that is abandoned."""
        ring, lanes = self._ring, self._lanes(envs)
        with ring.lock:
            lanes = lanes[ring.stop[lanes] > ring.start[lanes]]
            ring.data["is_last"][ring.slots(lanes, ring.stop[lanes] - 1)] = True

    def can_sample(self, length: int) -> bool:
        """Whether some environment holds `length` rows."""
        return bool((self._ring.stop - self._ring.start).max() >= positive(length, "length"))

    def sample(
        self, batch_size: int, length: int, *, device: Device = None, within_episode: bool = False
    ) -> Batch:
        """Draw windows, with replacement, as tensors `(batch_size, length, ...)` of their own.

        With `within_episode`, the draw is uniform over the windows that stay inside one episode.

        Returns:
            `obs`, `prev_action`, `reward`, `is_first`, `is_last` and `is_terminal` as they were
            added; `index`, which names each row for `update`; and `extras`, if there are any.
        """
        sizes = positive(batch_size, "batch_size"), positive(length, "length")
        return self._batch(*sizes, device, self._rng, within_episode)

    def _batch(
        self,
        count: int,
        length: int,
        device: Device,
        rng: np.random.Generator,
        within_episode: bool = False,
    ) -> Batch:
        choose = windows.within_episodes if within_episode else windows.anywhere

        def draw(start: np.ndarray, stop: np.ndarray) -> tuple[Rows, np.ndarray]:
            lanes, firsts = choose(self._ring, start, stop, count, length, rng)
            return self._windows(lanes, firsts[:, None] + np.arange(length), rng, start, stop)

        return self._tensors(self._consistent(draw), device)

    def _windows(
        self,
        lanes: np.ndarray,
        steps: np.ndarray,
        rng: np.random.Generator,
        start: np.ndarray,
        stop: np.ndarray,
    ) -> tuple[Rows, np.ndarray]:
        """The rows at `steps` `(B, T)` of `lanes` `(B,)`, and the oldest indices that were read."""
        ring = self._ring
        rows = ring.read(self._columns.specs, ring.slots(lanes[:, None], steps))
        rows["index"] = steps * ring.lanes + lanes[:, None]
        return rows, rows["index"][:, 0]

    def _column(self, name: str) -> Iterator[np.ndarray]:
        """Views of all rows held of one column, such as "obs/image", a few megabytes at a time."""
        ring, column = self._ring, self._ring.data[name]
        size = max(1, 2**22 // column.strides[0])
        for span in (span for lane in range(ring.lanes) for span in ring.spans(lane)):
            yield from (column[span][i : i + size] for i in range(0, span.stop - span.start, size))

    def _tensors(self, rows: Rows, device: Device) -> Any:
        tensors = {name: torch.from_numpy(value) for name, value in rows.items()}
        if device is not None:
            tensors = {name: value.to(device) for name, value in tensors.items()}
        return self._columns.nest(tensors)

    def _consistent(self, draw: Callable[[np.ndarray, np.ndarray], tuple[Rows, np.ndarray]]) -> Any:
        """Draw until no row that was read has meanwhile been overwritten by another thread."""
        ring = self._ring
        while True:
            stop = ring.stop.copy()
            rows, oldest_read = draw(ring.start.copy(), stop)
            steps, lanes = np.divmod(oldest_read, ring.lanes)
            if (steps >= ring.start[lanes]).all():
                return rows

    def dataset(self, batch_size: int, length: int, batches: int | None = None) -> IterableDataset:
        """`batches` samples, or endless ones, for `DataLoader(dataset, batch_size=None)`.

        Workers draw different windows. They see rows that are added after they start only if the
        replay has a `directory`; otherwise, adding while they run gives a warning.
        """
        sizes = positive(batch_size, "batch_size"), positive(length, "length")
        count = None if batches is None else positive(batches, "batches")
        return Batches(functools.partial(self._batch, *sizes, None), self._ring, self._rng, count)

    def update(self, index: Any, extras: Mapping[str, Any]) -> int:
        """Write `extras`, each `(*index.shape, ...)`, to the rows that a sample's `index` names.

        Rows that have since been overwritten are skipped. Where a row is named twice, the later
        value wins. Returns the number of rows written.
        """
        ring, index = self._ring, as_array(index, "`index`")
        if index.dtype.kind not in "iu":
            raise ValueError(f"`index` must be a sample's integer `index`; got {index.dtype}.")
        named = self._columns.flatten_extras(extras)
        values = {k: self._columns.check(k, v, index.shape) for k, v in named.items()}
        unique, from_end = np.unique(index.ravel()[::-1].astype(np.int64), return_index=True)
        steps, lanes = np.divmod(unique, ring.lanes)
        with ring.lock:
            if (unknown := (steps < 0) | (steps >= ring.stop[lanes])).any():
                raise ValueError(
                    f"`index` has {unique[unknown][0]}, which names no row of this replay. Pass "
                    "the `index` of one of its own samples."
                )
            live = steps >= ring.start[lanes]
            slots, sources = ring.slots(lanes[live], steps[live]), index.size - 1 - from_end[live]
            for name, value in values.items():
                column = ring.data[name]
                column[slots] = value.reshape(index.size, *column.shape[1:])[sources]
        return len(slots)

    def save(self, path: PathLike) -> None:
        """Write the rows, cursors and random state to one file, which replaces `path` whole."""
        with self._ring.lock:
            settings = {"generator": self._rng.bit_generator.state, **self._settings()}
            archive.write(path, self._columns, self._ring, settings)

    def _settings(self) -> dict[str, Any]:
        return {}

    @classmethod
    def load(cls: type[Replay], path: PathLike, directory: PathLike | None = None) -> Replay:
        """Read a save into memory, or into a working file under `directory`."""
        return cls._load(path, directory, lambda reader: {})

    @classmethod
    def _load(
        cls: type[Replay],
        path: PathLike,
        directory: PathLike | None,
        options: Callable[[archive.Reader], dict[str, Any]],
    ) -> Replay:
        with open(user_path(path), "rb") as file:
            saved = archive.Reader(file, path)
            arguments = saved.obs_space, saved.action_space, saved.capacity, saved.num_envs
            try:
                replay = cls(*arguments, directory, extras=saved.extras, **options(saved))
            except MemoryError as error:
                raise MemoryError(f"Cannot load {path}. {error}") from None
            saved.fill(replay._columns, replay._ring)
        replay._rng = saved.rng
        replay._retrack()
        return replay

    def _retrack(self) -> None:
        ring = self._ring
        for lane in np.flatnonzero(ring.stop > ring.start) if self._bookkeeping else ():
            self._track(np.array([lane]), np.arange(ring.start[lane], ring.stop[lane])[None])
