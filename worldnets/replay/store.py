"""The writing half of a replay: its size, and the ways in which rows get in."""

from collections.abc import Mapping

import numpy as np

from worldnets._base.files import PathLike
from worldnets.data.arrays import Rows, as_array, positive
from worldnets.data.dataset import Dataset
from worldnets.data.formats import memory
from worldnets.replay.columns import FLAG, Columns
from worldnets.replay.ring import Ring
from worldnets.replay.samplers import OnlineQueue, Priorities
from worldnets.spaces import Schema
from worldnets.spaces.codes import refuse_codes
from worldnets.spaces.specs import Spec


def sampler_specs(online: bool, prioritized: bool) -> dict[str, Spec]:
    """The columns that these ways of sampling add to a row."""
    for name, value in ("online", online), ("prioritized", prioritized):
        if not isinstance(value, bool | np.bool_):
            raise ValueError(f"`{name}` must be True or False; got {value!r}.")
    return dict(OnlineQueue.COLUMNS * bool(online) + Priorities.COLUMNS * bool(prioritized))


class RowStore:
    """What `SequenceReplay` is built on, and whose arguments it documents."""

    _bookkeeping: Mapping[str, Spec] = {}  # columns that are derived, and so never saved
    _queue: OnlineQueue | None = None
    _priorities: Priorities | None = None

    def __init__(
        self,
        obs_space: object,
        action_space: object,
        capacity: int,
        num_envs: int = 1,
        directory: PathLike | None = None,
        seed: int | None = None,
        *,
        extras: Mapping[str, object] | None = None,
        online: bool = False,
        prioritized: bool = False,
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
        specs = {**self._columns.specs, **self._bookkeeping, **sampler_specs(online, prioritized)}
        self._ring = Ring(specs, num_envs, capacity // num_envs, directory)
        if online:
            self._queue = OnlineQueue(self._ring)
        if prioritized:
            self._priorities = Priorities(self._ring)

    @classmethod
    def required_bytes(
        cls,
        obs_space: object,
        action_space: object,
        capacity: int,
        *,
        extras: Mapping[str, object] | None = None,
        online: bool = False,
        prioritized: bool = False,
    ) -> int:
        """The size of a full replay, without allocating it."""
        own = {"obs_missing": FLAG, **cls._bookkeeping, **sampler_specs(online, prioritized)}
        row = Columns(obs_space, action_space, extras).row_bytes
        row += sum(np.dtype(spec.dtype).itemsize for spec in own.values())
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
    def online(self) -> bool:
        return self._queue is not None

    @property
    def prioritized(self) -> bool:
        return self._priorities is not None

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
        obs: object,
        prev_action: object,
        reward: object,
        is_first: object,
        is_last: object,
        is_terminal: object,
        obs_missing: object = None,
        extras: Mapping[str, object] | None = None,
        envs: object = None,
    ) -> None:
        """Append one row per environment, or per index in `envs`. Values are `(num_envs, ...)`.

        `obs_missing` marks an episode's last step whose `obs` is only a placeholder.
        Everything is checked first: a rejected call changes nothing.
        """
        columns, lanes = self._columns, self._lanes(envs)
        values = columns.leaves(columns.obs, obs) | columns.leaves(columns.action, prev_action)
        values.update(reward=reward, is_first=is_first, is_last=is_last, is_terminal=is_terminal)
        if obs_missing is not None:
            values["obs_missing"] = obs_missing
        if extras is not None:
            values.update(columns.flatten_extras(extras))
        self._append(lanes, columns.check_rows(values, len(lanes)))

    def add_episode(
        self, *, alignment: str | None = None, scaled_actions: bool | None = None, **arrays: object
    ) -> None:
        """Append a whole episode to the environment that has had the fewest rows.

        Arrays and tensors have time first, and the names and the options of `EpisodeFolder`:
        `obs` `(T + 1, ...)` with `action` and `reward` `(T, ...)`, say, or `obs` with `prev_action`
        and `reward`, all equally long. `terminated=True` says that it came to a true end.
        A rejected call changes nothing.
        """
        columns, source = self._columns, [memory.recording(arrays, "The episode")]
        columns.flatten_extras(arrays.get("extras") or {})
        spaces = columns.obs, columns.action
        data = Dataset(source, *spaces, alignment=alignment, scaled_actions=scaled_actions)
        if unknown := data._unknown_names():
            raise ValueError(
                f"add_episode has no use for {unknown}. It takes obs, action or prev_action, "
                "reward, terminated, truncated and extras, under any name that EpisodeFolder knows."
            )
        blocks = list(data._read(data._episodes, columns.specs, columns.check_rows))
        with self._ring.lock:
            for rows in blocks:
                self._append_block(rows)

    def _append_block(self, rows: Rows) -> None:
        """Store checked rows that begin an episode or go on from the last block. Hold the lock."""
        ring = self._ring
        if rows["is_first"][0]:
            self._filling = ring.stop.argmin(keepdims=True)
            self.end_episodes(self._filling)
        for i in range(0, len(rows["reward"]), ring.size):
            part = {name: value[i : i + ring.size] for name, value in rows.items()}
            self._append(self._filling, part, len(part["reward"]))

    def _lanes(self, envs: object) -> np.ndarray:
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
        for key, spec in self.obs_space.leaves.items():
            label = self.obs_space.label(key)
            refuse_codes(key, label, spec, rows[label])
        with ring.lock:
            steps = ring.stop[lanes, None] + np.arange(count)
            ring.write(lanes, steps, rows)
            self._track(lanes, steps)
            for sampler in self._queue, self._priorities:
                if sampler:
                    sampler.admit(ring.slots(lanes[:, None], steps).ravel())
            ring.commit(lanes, steps)

    def _track(self, lanes: np.ndarray, steps: np.ndarray) -> None:
        """Bring `_bookkeeping` up to date with the new rows at `steps` `(E, K)`."""

    def end_episodes(self, envs: object = None) -> None:
        """Set `is_last` on each environment's newest row, as for an episode that is abandoned."""
        ring, lanes = self._ring, self._lanes(envs)
        with ring.lock:
            lanes = lanes[ring.stop[lanes] > ring.start[lanes]]
            ring.data["is_last"][ring.slots(lanes, ring.stop[lanes] - 1)] = True
            ring.note_edit()
