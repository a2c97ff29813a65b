"""Turn the results of a Gymnasium environment into aligned rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from worldnets.data.arrays import Rows, as_array
from worldnets.replay.columns import Columns
from worldnets.replay.sequences import SequenceReplay
from worldnets.replay.simulator import DISABLED, NEXT_STEP, SAME_STEP, Environment, Simulator
from worldnets.spaces import Schema


def _columns(
    simulator: Simulator, replay: SequenceReplay | None, obs_space: object, action_space: object
) -> Columns:
    """What is recorded: the replay's spaces, else those given, else the environment's."""
    if replay is not None:
        for space, held in (obs_space, replay.obs_space), (action_space, replay.action_space):
            if space is not None and Schema(space, images=held.name == "obs") != held:
                raise ValueError(
                    f"The replay holds {held}, not {space}. Leave the spaces out: with a replay, "
                    "its own are recorded."
                )
        return replay._columns
    if obs_space is None:
        obs_space = simulator.space("observation_space")
    if action_space is None:
        action_space = simulator.space("action_space")
    try:  # rows only pass through, so no layout has to be inferred, or stated
        return Columns(Schema(obs_space, images=False), action_space)
    except ValueError as error:
        raise ValueError(
            f"{error} Recorder takes the spaces to record as `obs_space=` and `action_space=`."
        ) from None


class Recorder:
    """Steps a Gymnasium environment, single or vector, and adds every row to a replay.

    Finished episodes restart by themselves under any autoreset mode. `obs`, `prev_action` and
    `is_first` are the newest row as NumPy arrays `(num_envs, ...)`, ready for `model.step`; a
    single environment counts as one of one. A simulator that gives tensors gets its actions as
    tensors on the same device.

    Args:
        env: The environment. Only the recorder should step or reset it.
        replay: Where rows go. None keeps only the newest, as for evaluation.
        obs_space, action_space: Of one environment, for use without a replay. Keys that
            `obs_space` lacks, such as text, are not recorded. By default the environment's.
        autoreset_mode: "NextStep", "SameStep" or "Disabled", or Gymnasium's `AutoresetMode`, in
            place of what a batched environment declares. It is required if that declares none.

    Example::

        recorder = Recorder(env, replay)
        recorder.reset(seed=0)
        while True:
            state = model.step(recorder.obs, recorder.prev_action, recorder.is_first, state=state)
            _, reward, terminated, truncated, _ = recorder.step(policy(state))
    """

    def __init__(
        self,
        env: Environment,
        replay: SequenceReplay | None = None,
        *,
        obs_space: object = None,
        action_space: object = None,
        autoreset_mode: object = None,
    ) -> None:
        self.env, self.replay = env, replay
        self._simulator = Simulator(env, autoreset_mode)
        self.num_envs = self._simulator.num_envs
        if replay is not None and replay.num_envs != self.num_envs:
            raise ValueError(
                f"The replay has num_envs={replay.num_envs}, but there are {self.num_envs} "
                f"environments. Build it with num_envs={self.num_envs}."
            )
        self._columns = _columns(self._simulator, replay, obs_space, action_space)
        self._rows: Rows | None = None
        self._added = 0

    @property
    def obs(self) -> Any:
        """The observation to act on."""
        return self._newest("obs")

    @property
    def prev_action(self) -> Any:
        """The action that led to `obs`, or a placeholder where `is_first`."""
        return self._newest("prev_action")

    @property
    def is_first(self) -> np.ndarray:
        """Whether `obs` starts an episode."""
        return self._started()["is_first"].copy()

    def _newest(self, field: str) -> object:
        rows = {k: v.copy() for k, v in self._started().items() if k.startswith(field)}
        return self._columns.nest(rows)[field]

    def _started(self) -> Rows:
        if self._rows is None:
            raise RuntimeError("Call recorder.reset() first, and again after a step has failed.")
        return self._rows

    def reset(
        self, *, seed: object = None, options: Mapping[str, object] | None = None
    ) -> tuple[Any, ...]:
        """Start new episodes everywhere, and return what `env.reset` does.

        Episodes that the replay holds unfinished, as after a `load`, end as if truncated.
        """
        for name in {"reset_mask", "env_idx"} & set(options or ()):
            raise ValueError(f"recorder.reset() resets every environment; leave out `{name}`.")
        self._rows = None
        obs, info = self._simulator.reset(seed, options)
        rows = self._first_rows(obs)
        if self.replay is not None:
            self.replay.end_episodes()
        self._store(rows)
        self._rows = rows
        return obs, info

    def step(
        self, action: object, *, extras: Mapping[str, object] | None = None
    ) -> tuple[Any, ...]:
        """Take `action`, record the outcome, and return what `env.step` does.

        Args:
            action: Arrays or tensors `(num_envs, ...)`; a single environment's may lack that axis.
            extras: Stored with the row that the action leads to, `(num_envs, ...)`.
        """
        columns, simulator, before = self._columns, self._simulator, self._started()
        if self.replay is not None and self.replay.total_added != self._added:
            raise RuntimeError(
                "Other rows were added to the replay in the middle of this recorder's episodes. "
                "Call recorder.reset() to start new ones."
            )
        actions = self._actions(action)
        given = columns.flatten_extras(extras) if extras is not None else {}
        values = {k: columns.check(k, v, (self.num_envs,)) for k, v in given.items()} | actions
        sent = {name: simulator.send(value) for name, value in actions.items()}

        self._rows = None  # a step that fails from here on leaves a gap, which only a reset mends
        result = simulator.step(columns.nest(sent)["prev_action"])
        obs, *outcome, info = result
        reward, terminated, truncated = map(self._per_env, outcome)
        done = columns.check("is_last", truncated, (self.num_envs,)) | (terminated != 0)
        flags = {"is_first": np.zeros_like(done), "is_last": done, "is_terminal": terminated}
        rows = self._checked({**values, **self._observed(obs), **flags, "reward": reward})

        if simulator.mode == NEXT_STEP and before["is_last"].any():
            # These environments ignored their action, and were reset instead.
            rows = _merge(before["is_last"], self._first_rows(obs), rows)
        elif simulator.mode == SAME_STEP and done.any():
            if (final := simulator.final_obs(info)) is not None:
                self._use_final_obs(rows, done, final)
            else:  # those observations are already the next episodes'
                for name in map(columns.obs.label, columns.obs.leaves):
                    rows[name][done] = before[name][done]
                rows["obs_missing"] = done
        self._store(rows)
        rows.pop("obs_missing", None)

        if simulator.mode != NEXT_STEP and done.any():
            if simulator.mode == DISABLED:
                obs = simulator.restart(done)
            rows = _merge(done, self._first_rows(obs), rows)
            self._store(rows, done)
        self._rows = rows
        return result

    def _per_env(self, value: object) -> np.ndarray:
        """A time limit that wraps a whole batch gives one flag for all of it."""
        array = as_array(value, "The result of env.step")
        is_shared = not array.ndim and array.dtype == bool
        return np.full(self.num_envs, array) if is_shared else array.reshape(-1)

    def _actions(self, action: object) -> Rows:
        columns, actions = self._columns, {}
        for name, leaf in columns.leaves(columns.action, action).items():
            array = as_array(leaf, name)
            if not self._simulator.is_batched and array.shape == columns.specs[name].shape:
                array = array[None]
            actions[name] = columns.check(name, array, (self.num_envs,))
        return actions

    def _observed(self, obs: object) -> dict[str, object]:
        leaves = self._columns.leaves(self._columns.obs, obs)
        if self._simulator.is_batched:
            return leaves
        return {name: as_array(leaf, name)[None] for name, leaf in leaves.items()}

    def _checked(self, values: Mapping[str, object]) -> Rows:
        # Copied, because an environment may reuse its arrays.
        return {k: v.copy() for k, v in self._columns.check_rows(values, self.num_envs).items()}

    def _first_rows(self, obs: object) -> Rows:
        return self._checked({**self._observed(obs), "is_first": np.ones(self.num_envs, bool)})

    def _use_final_obs(self, rows: Rows, done: np.ndarray, final: object) -> None:
        """`final` has an entry for each environment, or is one batch, like an observation."""
        columns, lanes = self._columns, np.flatnonzero(done)
        if isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object):
            for lane in lanes:
                for name, leaf in columns.leaves(columns.obs, final[lane]).items():
                    rows[name][lane] = columns.check(name, leaf, ())
            return
        for name, leaf in self._observed(final).items():
            rows[name][lanes] = columns.check(name, leaf, done.shape, unused=~done)[lanes]

    def _store(self, rows: Rows, mask: np.ndarray | None = None) -> None:
        if self.replay is not None:
            lanes = np.arange(self.num_envs) if mask is None else np.flatnonzero(mask)
            is_all = len(lanes) == self.num_envs
            self.replay._append(lanes, rows if is_all else {k: v[lanes] for k, v in rows.items()})
            self._added = self.replay.total_added


def _merge(mask: np.ndarray, chosen: Rows, rows: Rows) -> Rows:
    for name, value in rows.items():
        value[mask] = chosen[name][mask]
    return rows
