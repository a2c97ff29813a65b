"""Replay that gives episodes goals they did reach."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from worldnets._base.files import PathLike
from worldnets.data.arrays import Rows, as_array, positive
from worldnets.replay.archive import Reader
from worldnets.replay.goals import STRATEGIES, goal_rows
from worldnets.replay.ring import TooFewRows, pick
from worldnets.replay.sequences import SequenceReplay
from worldnets.spaces import Schema, Vector
from worldnets.spaces.values import Device

GoalFunction = Callable[[np.ndarray, np.ndarray, dict[str, np.ndarray]], object]
_ACHIEVED, _DESIRED = "obs/achieved_goal", "obs/desired_goal"


def _check_settings(strategy: str, relabel_prob: float) -> None:
    if strategy not in STRATEGIES:
        raise ValueError(f"`strategy` must be one of {STRATEGIES}; got {strategy!r}.")
    if not 0 <= relabel_prob <= 1:
        raise ValueError(f"`relabel_prob` must be from 0 to 1; got {relabel_prob!r}.")


class HindsightReplay(SequenceReplay):
    """A `SequenceReplay` that relabels goals as it samples. What is stored never changes.

    Observations are dicts with `achieved_goal` and `desired_goal`. Samples gain `is_relabeled`.

    Args:
        compute_reward: `(achieved_goal, desired_goal, info)` to `(N,)`, on NumPy arrays `(N, ...)`.
            `info` holds the rows' `extras`.
        compute_terminated: The same for tasks that end on success. Without it, `is_terminal` stays
            as recorded.
        strategy: Where a new goal was achieved: "future" (from here to the end of the episode),
            "final", "episode", or "random" (anywhere in the replay).
        relabel_prob: The share of transitions, or of episode segments, that get a new goal.

    The other arguments are those of `SequenceReplay`.
    """

    # Episodes are numbered per lane. No more of them than rows can be held, so a column has room
    # for the step after each one's newest row, at the slot of its number.
    _bookkeeping: Mapping[str, Vector] = dict.fromkeys(("episode", "ends"), Vector((), "int64"))

    def __init__(
        self,
        obs_space: object,
        action_space: object,
        capacity: int,
        num_envs: int = 1,
        directory: PathLike | None = None,
        seed: int | None = None,
        *,
        compute_reward: GoalFunction,
        compute_terminated: GoalFunction | None = None,
        strategy: str = "future",
        relabel_prob: float = 0.8,
        extras: Mapping[str, object] | None = None,
        online: bool = False,
        prioritized: bool = False,
    ) -> None:
        _check_settings(strategy, relabel_prob)
        if not callable(compute_reward) or not callable(compute_terminated or compute_reward):
            raise TypeError(
                "`compute_reward` and `compute_terminated` must be functions of "
                "(achieved_goal, desired_goal, info), such as env.unwrapped.compute_reward."
            )
        leaves = Schema(obs_space).leaves
        achieved, desired = leaves.get("achieved_goal"), leaves.get("desired_goal")
        if achieved is None or desired is None or achieved.shape != desired.shape:
            shapes = {key: spec.shape for key, spec in leaves.items()}
            raise ValueError(
                "Hindsight needs dict observations with 'achieved_goal' and 'desired_goal', two "
                f"arrays of one shape; the space has {shapes}."
            )
        if not np.can_cast(achieved.dtype, desired.dtype, "same_kind"):
            raise ValueError(
                f"An achieved_goal of {achieved.dtype} cannot stand in for a desired_goal of "
                f"{desired.dtype}. Give both the same dtype."
            )
        arguments = obs_space, action_space, capacity, num_envs, directory, seed
        super().__init__(*arguments, extras=extras, online=online, prioritized=prioritized)
        self._functions = {"compute_reward": compute_reward}
        if compute_terminated is not None:
            self._functions["compute_terminated"] = compute_terminated
        self._strategy, self._relabel_prob = strategy, float(relabel_prob)

    def _track(self, lanes: np.ndarray, steps: np.ndarray) -> None:
        ring, data, lanes = self._ring, self._ring.data, lanes[:, None]
        slots, before = ring.slots(lanes, steps), ring.slots(lanes, steps - 1)
        opens = data["is_first"][slots] | data["is_last"][before] | data["is_terminal"][before]
        current = data["episode"][before[:, :1]]
        data["episode"][slots] = episodes = current + opens.cumsum(1)
        data["ends"][ring.slots(lanes, current)] = steps[:, :1]  # undoes an interrupted write
        np.maximum.at(data["ends"], ring.slots(lanes, episodes), steps + 1)

    def _episode(
        self, index: np.ndarray, start: np.ndarray, stop: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The oldest and newest step still held of each row's episode."""
        ring, ends = self._ring, self._ring.data["ends"]
        steps, lanes = np.divmod(index, ring.lanes)
        episodes = ring.data["episode"][ring.slots(lanes, steps)]
        first = np.maximum(np.minimum(ends[ring.slots(lanes, episodes - 1)], steps), start[lanes])
        return first, np.minimum(ends[ring.slots(lanes, episodes)], stop[lanes]) - 1

    def _new_goals(
        self, index: np.ndarray, rng: np.random.Generator, start: np.ndarray, stop: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """One achieved goal for each observed row of `index`, and the index that it came from."""
        ring, missing = self._ring, self._ring.data["obs_missing"]
        steps, lanes = np.divmod(index, ring.lanes)
        if self._strategy == "random":
            pending = np.arange(len(index))
            while len(pending):
                lanes[pending], offsets = pick(np.maximum(stop - start, 0), len(pending), rng)
                steps[pending] = start[lanes[pending]] + offsets
                pending = np.flatnonzero(missing[ring.slots(lanes, steps)])
        else:
            first, last = self._episode(index, start, stop)
            last[missing[ring.slots(lanes, last)]] -= 1
            # No action achieved the goal that an episode starts on.
            first += ring.data["is_first"][ring.slots(lanes, first)]
            steps = goal_rows(self._strategy, steps, first, last, rng.random(len(index)))
        return ring.data[_ACHIEVED].take(ring.slots(lanes, steps), 0), steps * ring.lanes + lanes

    def _call(self, name: str, rows: Rows, goals: np.ndarray, mask: np.ndarray) -> np.ndarray:
        info = {k.removeprefix("extras/"): rows[k][mask] for k in self._columns.extra_names}
        label, count = f"The result of {name}", int(mask.sum())
        result = as_array(self._functions[name](rows[_ACHIEVED][mask], goals[mask], info), label)
        if result.shape not in ((count,), (count, 1)) or not np.isfinite(result).all():
            raise ValueError(
                f"{name} must return one finite value per goal, shape ({count},); got shape "
                f"{result.shape}. Vectorise it over the first axis, reducing with axis=-1."
            )
        return result.reshape(count)

    def _relabel(self, rows: Rows, chosen: np.ndarray, goals: np.ndarray) -> None:
        """Give the `chosen` rows these goals, and the outcomes that go with them."""
        recorded = rows[_DESIRED].copy()
        rows[_DESIRED][chosen], rows["is_relabeled"] = goals, chosen
        reached = chosen & ~rows["is_first"]
        if not reached.any():
            return
        rewards = self._call("compute_reward", rows, rows[_DESIRED], reached)
        rows["reward"][reached] = self._columns.check("reward", rewards, rewards.shape)
        if "compute_terminated" in self._functions:
            # An end that the recorded goal does not explain, such as a fall, is still an end.
            if (ended := reached & rows["is_terminal"]).any():
                rows["is_terminal"][ended] = (
                    self._call("compute_terminated", rows, recorded, ended) == 0
                )
            success = self._call("compute_terminated", rows, rows[_DESIRED], reached) != 0
            rows["is_terminal"][reached] |= success
            rows["is_last"][reached] |= success

    def _windows(
        self,
        lanes: np.ndarray,
        steps: np.ndarray,
        rng: np.random.Generator,
        start: np.ndarray,
        stop: np.ndarray,
        first_extras: bool,
    ) -> tuple[Rows, np.ndarray]:
        rows, oldest = super()._windows(lanes, steps, rng, start, stop, False)  # `info` needs all
        closed = rows["is_last"] | rows["is_terminal"]
        missing = rows.get("obs_missing", np.zeros_like(closed))
        closed[:, :-1] |= (rows["is_first"] | missing)[:, 1:]
        closed[:, -1] = True
        ends = closed & ~missing  # a placeholder belongs to no segment
        segments = (ends.cumsum() - ends.ravel()).reshape(steps.shape)
        # Drawn from a segment's last row, a future goal lies ahead of every row in it.
        goals, sources = self._new_goals(rows["index"][ends], rng, start, stop)
        chosen = ~missing
        chosen[~missing] = (rng.random(len(goals)) < self._relabel_prob)[segments[~missing]]
        recorded = {name: rows[name].copy() for name in ("is_last", "is_terminal")}
        self._relabel(rows, chosen, goals[segments[chosen]])

        # What a placeholder's step achieved is unknown, so a new goal's episode stops before it.
        cut = chosen[:, :-1] & missing[:, 1:]
        rows["is_last"][:, :-1][cut] = rows["is_first"][:, 1:][cut] = True
        rows["reward"][:, 1:][cut] = rows["is_terminal"][:, 1:][cut] = 0

        # Where the new goal ends an episode early, the next row opens another with the same goal.
        for t in np.flatnonzero((rows["is_terminal"] & ~closed).any(0)):
            opens = rows["is_terminal"][:, t] & ~closed[:, t]
            rows["is_first"][opens, t + 1], rows["reward"][opens, t + 1] = True, 0
            rows["is_terminal"][opens, t + 1] = False
            rows["is_last"][opens, t + 1] = recorded["is_last"][opens, t + 1]
        if first_extras:
            rows |= {name: rows[name][:, :1].copy() for name in self._columns.extra_names}
        return rows, np.concatenate([oldest, sources])

    def sample_transitions(self, batch_size: int, *, device: Device = None) -> dict[str, Any]:
        """Draw steps with both observations, uniformly with replacement, as `(batch_size, ...)`.

        Returns:
            `obs`, `action`, `next_obs`, and the `reward`, `is_terminal`, `is_last`, `is_relabeled`,
            `index` and any `extras` of the row that `next_obs` is in.
        """
        draw = functools.partial(self._transitions, positive(batch_size, "batch_size"))
        rows = self._ring.consistent(draw)
        before = {k[len("before/") :]: rows.pop(k) for k in list(rows) if k.startswith("before/")}
        batch = self._tensors(rows, device)
        batch["next_obs"], batch["action"] = batch["obs"], batch.pop("prev_action")
        batch["obs"] = self._tensors(before, device)["obs"]
        del batch["is_first"]
        return batch

    def _transitions(
        self, count: int, start: np.ndarray, stop: np.ndarray
    ) -> tuple[Rows, np.ndarray]:
        ring, rng = self._ring, self._rng
        index = self._steps_taken(count, start, stop)
        steps, lanes = np.divmod(index, ring.lanes)
        rows = ring.read(self._columns.specs, ring.slots(lanes, steps))
        observed = map(self.obs_space.label, self.obs_space.leaves)
        before = ring.read(observed, ring.slots(lanes, steps - 1))
        chosen = rng.random(count) < self._relabel_prob
        goals, sources = self._new_goals(index[chosen], rng, start, stop)
        self._relabel(rows, chosen, goals)
        before[_DESIRED][chosen] = goals
        rows.update({f"before/{name}": value for name, value in before.items()}, index=index)
        return rows, np.concatenate([index - ring.lanes, sources])

    def _steps_taken(self, count: int, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Indices of observed rows whose predecessor is held and belongs to the same episode."""
        ring, episode = self._ring, self._ring.data["episode"]
        choices = np.maximum(stop - start - 1, 0)

        def valid(lanes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
            steps = start[lanes] + 1 + offsets
            slots = ring.slots(lanes, steps)
            same = episode[slots] == episode[ring.slots(lanes, steps - 1)]
            return (steps * ring.lanes + lanes)[same & ~ring.data["obs_missing"][slots]]

        # At least every other row follows an action, unless episodes are cut off at their start.
        if choices.any():
            found = valid(*pick(choices, 3 * count + 32, self._rng))
            if len(found) >= count:
                return found[:count]
        found = valid(self._envs.repeat(choices), np.concatenate([*map(np.arange, choices)]))
        if not len(found):
            raise TooFewRows("Cannot sample transitions: add two rows of one episode first.")
        return self._rng.choice(found, count)

    def _settings(self) -> dict[str, object]:
        settings = {"strategy": self._strategy, "relabel_prob": self._relabel_prob}
        return {"hindsight": settings | {"terminates": "compute_terminated" in self._functions}}

    @classmethod
    def load(  # type: ignore[override]
        cls,
        path: PathLike,
        directory: PathLike | None = None,
        *,
        compute_reward: GoalFunction,
        compute_terminated: GoalFunction | None = None,
        strategy: str | None = None,
        relabel_prob: float | None = None,
        capacity: int | None = None,
        online: bool | None = None,
        prioritized: bool | None = None,
    ) -> "HindsightReplay":
        """Read a save of either replay. A file holds no code, so the functions are passed again.

        The other settings are as saved unless given.
        """

        def options(reader: Reader) -> dict[str, Any]:
            defaults = {"strategy": "future", "relabel_prob": 0.8, "terminates": False}
            with reader.checking():
                saved = defaults | reader.header.get("hindsight", {})
                _check_settings(saved["strategy"], saved["relabel_prob"])
            if saved["terminates"] and compute_terminated is None:
                raise ValueError(f"{path} was used with `compute_terminated`; pass it again.")
            return {
                "compute_reward": compute_reward,
                "compute_terminated": compute_terminated,
                "strategy": saved["strategy"] if strategy is None else strategy,
                "relabel_prob": saved["relabel_prob"] if relabel_prob is None else relabel_prob,
            }

        return cls._load(path, directory, capacity, online, prioritized, options)
