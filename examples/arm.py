"""Write the robot tutorial's datasets: a two-joint arm whose actions are positions, as most are."""

import gymnasium as gym
import numpy as np

JOINTS, HAND = "observation.joints", "observation.hand"
STEPS = 50  # of an episode


class Arm(gym.Env):
    """Each joint's servo pulls it toward the action. A `load` slows it, and makes it sag."""

    action_space = gym.spaces.Box(-1.5, 1.5, (2,))
    observation_space = gym.spaces.Dict(
        {JOINTS: gym.spaces.Box(-3, 3, (2,)), HAND: gym.spaces.Box(-2, 2, (2,))}
    )

    def __init__(self, load=0.0):
        self.load = load

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.joints, self.speeds = self.np_random.uniform(-1, 1, 2), np.zeros(2)
        return self.look(), {}

    def step(self, action):
        sag = 0.1 * self.load * np.cos(self.joints.cumsum())
        self.speeds = 0.3 * self.speeds + 0.4 * (action - self.joints - sag) / (1 + self.load)
        self.joints = self.joints + self.speeds
        return self.look(), 0.0, False, False, {}

    def look(self):
        angles = self.joints.cumsum()
        hand = np.cos(angles).sum(), np.sin(angles).sum()
        return {JOINTS: np.float32(self.joints), HAND: np.float32(hand)}


def record(path, arm, episodes, seed):
    """Smooth random motion, in LeRobot's columns."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        obs, _ = arm.reset(seed=int(rng.integers(2**31)))
        action, drift = obs[JOINTS], 0
        for frame in range(STEPS):
            drift = 0.8 * drift + rng.normal(0, 0.04, 2)
            action = np.float32(action + drift).clip(-1.5, 1.5)
            rows.append(obs | {"action": action, "episode_index": episode, "frame_index": frame})
            obs, *_ = arm.step(action)
    np.savez(path, **{column: [row[column] for row in rows] for column in rows[0]})


if __name__ == "__main__":
    record("arm.npz", Arm(), 200, seed=0)
    record("loaded.npz", Arm(load=2), 20, seed=1)
