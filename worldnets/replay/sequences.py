"""Replay of consecutive rows."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset
from typing_extensions import Self

from worldnets._base.files import PathLike, user_path
from worldnets.data.arrays import Rows, as_array, positive
from worldnets.replay import archive, parts, windows
from worldnets.replay.dataset import Batches, CountedBatches
from worldnets.replay.store import RowStore, sampler_specs
from worldnets.spaces.batch import Batch
from worldnets.spaces.values import Device


class SequenceReplay(RowStore):
    """A preallocated ring of rows, from which windows are drawn, by default uniformly.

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
        online: Each environment queues its successive windows, which do not overlap. A batch takes
            those first, oldest first, so that every row is soon trained on, as in DreamerV3.
        prioritized: Windows are drawn by Curious Replay's rule; see `update_priorities`.

    >>> from worldnets.spaces import Discrete, Vector
    >>> replay = SequenceReplay(Vector((3,)), Discrete(2), capacity=100, seed=0)
    >>> for t in range(8):
    ...     replay.add(obs=np.full((1, 3), t), prev_action=[1], reward=[0.5],
    ...                is_first=[t == 0], is_last=[False], is_terminal=[False])
    >>> replay.sample(2, 4)["obs"].shape
    torch.Size([2, 4, 3])
    """

    _last_part: str | None = None
    stride = 1
    """Of the recorded frames, where `EpisodeFolder` has filled it."""

    def can_sample(self, length: int) -> bool:
        """Whether some environment holds `length` rows."""
        return self._ring.holds(positive(length, "length"))

    def sample(
        self,
        batch_size: int,
        length: int,
        *,
        device: Device = None,
        within_episode: bool = False,
        first_extras: bool = False,
    ) -> Batch:
        """Draw windows, with replacement, as tensors `(batch_size, length, ...)` of their own.

        Args:
            within_episode: Draw uniformly among the windows that stay inside one episode, and
                hold no placeholder. The online queue and the priorities then play no part.
            first_extras: Give only each window's first row of the extras, `(batch_size, 1, ...)`,
                which is all that a stored state is needed for.

        Returns:
            `obs`, `prev_action`, `reward`, `is_first`, `is_last` and `is_terminal` as they were
            added; `index`, which names each row for `update`; `extras`, if there are any; and
            `obs_missing`, if the replay holds or has held a step without its observation.
        """
        sizes = positive(batch_size, "batch_size"), positive(length, "length")
        if within_episode:
            return self._batch(*sizes, device, self._rng, True, first_extras)
        return self._next_batch(*sizes, device, self._rng, first_extras=first_extras)

    def _batch(
        self,
        count: int,
        length: int,
        device: Device,
        rng: np.random.Generator,
        within_episode: bool = False,
        first_extras: bool = False,
    ) -> Batch:
        """A uniform draw, which changes nothing but `rng`."""
        choose = windows.within_episodes if within_episode else windows.anywhere

        def draw(start: np.ndarray, stop: np.ndarray) -> tuple[Rows, np.ndarray]:
            lanes, firsts = choose(self._ring, start, stop, count, length, rng)
            steps = firsts[:, None] + np.arange(length)
            return self._windows(lanes, steps, rng, start, stop, first_extras)

        return self._tensors(self._ring.consistent(draw), device)

    def _next_batch(
        self, count: int, length: int, device: Device, rng: np.random.Generator, first_extras: bool
    ) -> Batch:
        """What the queue holds, filled up by priority or uniformly."""
        if not (self.online or self.prioritized):
            return self._batch(count, length, device, rng, False, first_extras)

        def draw(start: np.ndarray, stop: np.ndarray) -> tuple[Rows, np.ndarray]:
            windows.choices(self._ring, start, stop, length)
            parts = [self._queue.pop(count, length)] if self._queue else []
            rest = count - sum(len(lanes) for lanes, _ in parts)
            if self._priorities:
                parts.append(self._priorities.draw(rest, length, rng))
            else:
                parts.append(windows.anywhere(self._ring, start, stop, rest, length, rng))
            lanes, firsts = np.concatenate(parts, 1)
            steps = firsts[:, None] + np.arange(length)
            return self._windows(lanes, steps, rng, start, stop, first_extras)

        with self._ring.lock:
            rows = self._ring.consistent(draw)
        return self._tensors(rows, device)

    def _windows(
        self,
        lanes: np.ndarray,
        steps: np.ndarray,
        rng: np.random.Generator,
        start: np.ndarray,
        stop: np.ndarray,
        first_extras: bool,
    ) -> tuple[Rows, np.ndarray]:
        """The rows at `steps` `(B, T)` of `lanes` `(B,)`, and the oldest indices that were read."""
        ring, slots = self._ring, self._ring.slots(lanes[:, None], steps)
        brief = self._columns.extra_names if first_extras else []
        rows = ring.read([name for name in self._columns.specs if name not in brief], slots)
        if brief:
            rows |= ring.read(brief, slots[:, :1])
        if ring.has_placeholders:
            rows |= ring.read(["obs_missing"], slots)
        rows["index"] = steps * ring.lanes + lanes[:, None]
        return rows, rows["index"][:, 0]

    def _column(self, name: str) -> Iterator[np.ndarray]:
        """The real values of one column, such as "obs/image", a few megabytes at a time."""
        ring, is_observed = self._ring, name.startswith("obs")
        for slots in ring.runs(name):
            values, missing = ring.data[name][slots], ring.data["obs_missing"][slots]
            if not (is_observed and missing.any()):
                yield values
            elif not missing.all():
                yield values[~missing]

    def _episodes(self) -> tuple[np.ndarray, ...]:
        """The lane, the first step and the real observations of every episode."""
        with self._ring.lock:
            return windows.episodes(self._ring, self._ring.start, self._ring.stop)

    def _tensors(self, rows: Rows, device: Device) -> Any:
        tensors = {name: torch.from_numpy(value) for name, value in rows.items()}
        if device is not None:
            # From pinned memory a copy waits for nothing, so the host can draw the next batch.
            pins = torch.device(device).type == "cuda"
            tensors = {
                k: (x.pin_memory() if pins else x).to(device, non_blocking=pins)
                for k, x in tensors.items()
            }
        return self._columns.nest(tensors)

    def dataset(
        self,
        batch_size: int,
        length: int,
        batches: int | None = None,
        *,
        first_extras: bool = False,
    ) -> IterableDataset:
        """`batches` samples, or endless ones, for `DataLoader(dataset, batch_size=None)`.

        Workers draw different windows. They follow a replay that has a `directory`; one in memory
        must not change while they run. An `online` or `prioritized` replay takes no workers.
        """
        sizes = positive(batch_size, "batch_size"), positive(length, "length")
        count = None if batches is None else positive(batches, "batches")
        draw = functools.partial(self._next_batch, *sizes, None, first_extras=first_extras)
        kind = Batches if count is None else CountedBatches
        return kind(draw, self._ring, self._rng, count, self.online or self.prioritized)

    def update(self, index: object, extras: Mapping[str, object]) -> int:
        """Write `extras`, each `(*index.shape, ...)`, to the rows that a sample's `index` names.

        Rows that have since been overwritten are skipped. Where a row is named twice, the later
        value wins. A value that is not finite is an error, and nothing is written.
        Returns the number of rows written.
        """
        ring, rows = self._ring, _index(index)
        named = self._columns.flatten_extras(extras)
        values = {k: self._columns.check(k, v, rows.shape) for k, v in named.items()}
        with ring.lock:
            slots, sources = ring.locate(rows.ravel())
            for name, value in values.items():
                column = ring.data[name]
                column[slots] = value.reshape(rows.size, *column.shape[1:])[sources]
            ring.mark(slots)
            ring.note_edit()
        return len(slots)

    def update_priorities(self, index: object, loss: object) -> int:
        """Count a visit to each row of a sample's `index`, whose model `loss` is also `(B, T)`.

        A row's priority becomes `1e4 * 0.7**visits + (abs(loss) + 0.01)**0.7`; a new row's is 1e5.
        A window is drawn in proportion to its last row's. Otherwise it works as `update` does.
        """
        if self._priorities is None:
            raise ValueError("This replay has no priorities. Build it with prioritized=True.")
        rows, losses = _index(index), as_array(loss, "`loss`").astype(np.float64)
        if losses.shape != rows.shape:
            raise ValueError(
                f"`loss` must have the shape of `index`, {rows.shape}; got {losses.shape}. Pass "
                "each step's loss, not their mean."
            )
        if (bad := ~(np.abs(losses) <= np.finfo(np.float32).max)).any():
            raise ValueError(f"`loss` must be finite, got {losses[bad][0]}. Skip such a batch.")
        with self._ring.lock:
            slots, sources = self._ring.locate(rows.ravel())
            self._priorities.update(slots, losses.ravel()[sources])
        return len(slots)

    def save(self, path: PathLike) -> None:
        """Write the rows, the cursors and the state of sampling to one file, atomically.

        Given a folder that exists, it writes only what has changed since its last save there.
        """
        with self._ring.lock:
            settings = {"generator": self._rng.bit_generator.state, **self._settings()}
            if self._queue:
                settings["queue"] = self._queue.cursor.tolist()
            if self._priorities:
                settings["prioritized"] = True
            names = [*self._columns.specs, *sampler_specs(self.online, self.prioritized)]
            if not (path := user_path(path)).is_dir():
                archive.write(path, self._columns, self._ring, names, settings)
                return
            # Priorities change on rows that are not marked.
            ring = self._ring
            file = parts.next_path(path, None if self._priorities else self._last_part)
            if file.suffix == ".whole" or ring.changed is None:
                archive.write(
                    file := file.with_suffix(".whole"), self._columns, ring, names, settings
                )
            else:
                parts.write_changes(file, ring, np.flatnonzero(ring.changed), names, settings)
            ring.changed, self._last_part = np.zeros(self.capacity, bool), file.name
            parts.remove_outdated(path)

    def _settings(self) -> dict[str, object]:
        return {}

    @classmethod
    def load(
        cls,
        path: PathLike,
        directory: PathLike | None = None,
        *,
        capacity: int | None = None,
        online: bool | None = None,
        prioritized: bool | None = None,
    ) -> Self:
        """Read a save into memory, or into a working file under `directory`.

        The settings are as saved unless given. A smaller `capacity` keeps each environment's newest
        rows. A queue that is switched on starts empty, and priorities start as those of new rows.
        """
        return cls._load(path, directory, capacity, online, prioritized, lambda reader: {})

    @classmethod
    def _load(
        cls,
        path: PathLike,
        directory: PathLike | None,
        capacity: int | None,
        online: bool | None,
        prioritized: bool | None,
        options: Callable[[archive.Reader], dict[str, Any]],
    ) -> Self:
        path = user_path(path)
        whole, *changes = (parts.current(path) or [path]) if path.is_dir() else [path]
        with open(whole, "rb") as file:
            saved = archive.Reader(file, path)
            queued, settings = saved.queue is not None, options(saved)
            # Only what is on is passed, so that a subclass need not know of these keywords.
            if queued if online is None else online:
                settings["online"] = True
            if saved.prioritized if prioritized is None else prioritized:
                settings["prioritized"] = True
            sizes = saved.capacity if capacity is None else capacity, saved.num_envs
            arguments = saved.obs_space, saved.action_space, *sizes, directory
            try:
                replay = cls(*arguments, extras=saved.extras, **settings)
            except MemoryError as error:
                raise MemoryError(f"Cannot load {path}. {error}") from None
            kept = sampler_specs(queued and replay.online, saved.prioritized and replay.prioritized)
            saved.fill(replay._ring, [*replay._columns.specs, *kept])
        for later in changes:
            parts.apply_changes(later, replay._ring, saved)
        saved.warn_of_gaps(replay._ring, replay._columns.specs)
        replay._resume(saved)
        return replay

    def _resume(self, saved: archive.Reader) -> None:
        """Take up the state of sampling, and derive the columns that the save does not hold."""
        ring, self._rng = self._ring, saved.rng
        if self._queue:
            self._queue.cursor[:] = ring.stop if saved.queue is None else saved.queue
        for lane in np.flatnonzero(ring.stop > ring.start).tolist():
            steps = np.arange(ring.start[lane], ring.stop[lane])
            self._track(np.array([lane]), steps[None])
            if self._priorities and not saved.prioritized:
                self._priorities.admit(ring.slots(lane, steps))


def _index(index: object) -> np.ndarray:
    rows = as_array(index, "`index`")
    if rows.dtype.kind not in "iu":
        raise ValueError(f"`index` must be a sample's integer `index`; got {rows.dtype}.")
    return rows
