"""Goals in a world whose model is exact, and plans that are played in blocks."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

import worldnets as wn
from worldnets.planning import Controller

gym = pytest.importorskip("gymnasium")


class Point(gym.Env):
    observation_space = gym.spaces.Box(-99, 99, (2,))

    def __init__(self):
        self.action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, seed=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal(size=2).astype(np.float32)
        return self.x, {"x": self.x}

    def step(self, action):
        self.x = self.x + action
        return self.x, 0.0, False, False, {"x": self.x}


class State(NamedTuple):
    features: torch.Tensor


class Exact(wn.Model):
    def __init__(self, stride):
        shape = (2,) if stride == 1 else (stride, 2)
        super().__init__(Point.observation_space, wn.spaces.Vector(shape, low=-1, high=1), 2)
        self.seen = []

    def observe(self, obs, prev_action, is_first, state=None, **draw):
        self.seen.append((obs[:, 0], prev_action[:, 0]))
        return wn.Trajectory(obs, State(obs[:, -1]))

    def imagine(self, state, actions, **draw):
        features = state.features[:, None] + actions.reshape(*actions.shape[:2], -1, 2).sum(
            2
        ).cumsum(1)
        return wn.Trajectory(features, State(features[:, -1]))

    def encode_goal(self, goal):
        return goal


def controller(stride=1, replan=1):
    return Controller(
        wn.CEM(Exact(stride), horizon=3, candidates=64, elites=8, iterations=4), stride, replan
    )


@pytest.mark.parametrize("stride, replan", [(1, 1), (1, 3), (2, 2)])
def test_an_exact_model_reaches_its_goals_and_random_play_does_not(stride, replan):
    def reached(info, goal):
        return np.linalg.norm(info["x"] - goal["x"]) < 0.4

    report = wn.evaluation.reach_goals(
        controller(stride, replan), Point, reached, goals=8, distance=8, budget=16
    )
    assert report.success == 1 and report.random_success < 0.3 and "100%" in str(report)


def test_blocks_are_played_in_order_and_each_episode_keeps_its_own_phase():
    player, x, played = controller(stride=3), torch.zeros(2, 2), []
    for t in range(7):
        played.append(player(x, [t == 0, t in (0, 1)], torch.full((2,), 5.0)))
        x = x + played[-1]
    played, seen = torch.stack(played, 1), player.planner.model.seen
    assert len(seen) == 5  # at steps 0, 3 and 6 for one, and 1 and 4 for the other
    assert torch.equal(seen[2][1][0], played[0, :3]) and torch.equal(seen[3][1][1], played[1, 1:4])


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="blocks"):
        Controller(wn.CEM(Exact(1)), stride=5)
    with pytest.raises(ValueError, match="at most the horizon"):
        controller(replan=4)
    with pytest.raises(ValueError, match="all set in the first"):
        controller()(torch.zeros(2, 2), [True, False])
    with pytest.raises(ValueError, match="never left the start"):
        wn.evaluation.reach_goals(controller(), Point, lambda *_: True, goals=1)
