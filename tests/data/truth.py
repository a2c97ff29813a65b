"""Episodes in which every value is unique, and the time steps that a replay must make of them."""

from typing import NamedTuple

import numpy as np

from tests.replay.rows import contents

T = np.arange(4)
OBS = np.stack([T, T], 1).astype(np.float32)
FIELDS = "prev_action", "reward", "is_first", "is_last", "is_terminal", "obs_missing"


class Episode(NamedTuple):
    obs: np.ndarray  # (steps + 1, 2)
    action: np.ndarray  # (steps, 2)
    reward: np.ndarray  # (steps,)
    is_terminal: bool

    @property
    def last(self):
        return np.arange(len(self.reward)) == len(self.reward) - 1

    @property
    def terminated(self):
        return self.last & self.is_terminal

    @property
    def truncated(self):
        return self.last & (not self.is_terminal)


def make(lengths, ends=None, seed=0):
    """Observations count up, whereas actions and rewards are random. Every other end is true."""
    rng, episodes, start = np.random.default_rng(seed), [], 0
    for number, steps in enumerate(lengths):
        codes, start = np.arange(start, start + steps + 1, dtype="f"), start + steps + 1
        action, reward = rng.uniform(-1, 1, (steps, 2)), rng.integers(1, 99, steps)
        is_terminal = number % 2 == 0 if ends is None else ends[number]
        obs = np.stack([codes, -codes], 1)
        episodes.append(Episode(obs, action.astype("f"), reward.astype("f"), is_terminal))
    return episodes


def frames(obs, size=(16, 16)):
    """A flat colour for each observation, reddish so that swapped channels show."""
    colours = 6 * (obs[:, :1] % 25) + [90, 50, 20]
    return np.broadcast_to(colours[:, None, None], (len(obs), *size, 3)).astype(np.uint8)


def expected(episodes, keeps=("final", "reward", "terminal"), stride=1):
    """The time steps, one by one, if a file keeps only these parts of the episodes."""
    steps = []
    for obs, action, reward, is_terminal in episodes:
        is_terminal = is_terminal and "terminal" in keeps
        reward = reward * ("reward" in keeps)
        seen = len(obs) - ("final" not in keeps)
        blank = np.zeros_like(action[0] if stride == 1 else action[[0] * stride])
        own = [{"obs": obs[0], "prev_action": blank, "reward": 0, "obs_missing": False}]
        for t in range(0, len(action), stride):
            is_missing = t + stride >= seen
            if is_missing and not (is_terminal or "reward" in keeps):
                break
            taken = action[np.minimum(range(t, t + stride), len(action) - 1)]
            step = {"obs": own[-1]["obs"] if is_missing else obs[t + stride]}
            step |= {"prev_action": taken.reshape(blank.shape), "obs_missing": is_missing}
            own.append(step | {"reward": reward[t : t + stride].sum()})
        for t, step in enumerate(own):
            is_last = t == len(own) - 1
            flags = {"is_first": t == 0, "is_last": is_last, "is_terminal": is_last and is_terminal}
            steps.append(step | flags)
    return {key: np.array([step[key] for step in steps]) for key in steps[0]}


def assert_holds(replay, wanted, levels=0):
    """Every observation is the state, or its `frames` within `levels`."""
    found = {"obs_missing": np.zeros(len(replay), bool)} | contents(replay)
    for field in FIELDS:
        np.testing.assert_array_equal(found[field], wanted[field], field)
    for key, value in replay.obs_space.flatten(found["obs"]).items():
        if value.ndim == 4:
            pixels = frames(wanted["obs"], value.shape[1:3])
            np.testing.assert_allclose(value.int(), pixels, rtol=0, atol=levels, err_msg=key)
        elif key != "task_index":
            np.testing.assert_array_equal(value, wanted["obs"], key)


def lists(replay, *fields):
    found = contents(replay)
    return [found[field].tolist() for field in fields]


def write(folder, *episodes):
    for number, arrays in enumerate(episodes):
        np.savez_compressed(folder / f"episode_{number}.npz", **arrays)
    return folder
