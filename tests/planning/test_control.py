"""Searching where the data is, and the controller, in a world whose model is exact."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from worldnets.planning import controller as controlling
from worldnets.planning import planner as searching
from worldnets.planning.prior import _mixing
from worldnets.spaces import Discrete, Image, Vector

PLANNERS = [wn.CEM, wn.MPPI, wn.ICEM, wn.GradientPlanner]


class State(NamedTuple):
    features: torch.Tensor


class Follower(wn.Model):
    """It goes to where the last action of a block says."""

    def __init__(self, stride=1, knows_data=True):
        walks = 5 * np.random.default_rng(0).normal(size=(40, 41, 2)).cumsum(1)
        walks += np.linspace(100, 400, 40)[:, None, None]
        episodes = [{"obs": x, "prev_action": x} for x in walks.astype(np.float32)]
        replay = wn.replay.from_episodes(episodes, None, Vector(2, low=0, high=512), stride=stride)
        super().__init__(replay.obs_space, replay.action_space, 2)
        self.data, self.tried = self._profile(replay) if knows_data else None, []

    def observe(self, obs, prev_action, is_first, state=None, **draw):
        return wn.Trajectory(obs.float(), State(obs[:, -1].float()))

    def imagine(self, state, actions, **draw):
        self.tried.append(actions.detach().reshape(len(actions), -1, 2))
        features = actions.reshape(*actions.shape[:2], -1, 2)[:, :, -1]
        return wn.Trajectory(features, State(features[:, -1]))

    def encode_goal(self, goal):
        return goal


@pytest.mark.parametrize("stride", [1, 4])
def test_a_profile_has_the_datas_pace(stride):
    data = Follower(stride).data
    assert data.stride == stride and data.is_smooth and data.anchor_keys == ("",)
    assert data.pace == pytest.approx([5 / 256] * 2, rel=0.1)


@pytest.mark.parametrize("stride", [1, 4])
@pytest.mark.parametrize("kind", [None, *PLANNERS])
def test_a_search_starts_where_the_robot_is_at_the_datas_pace_and_arrives(kind, stride):
    model = Follower(stride)
    small = {"horizon": 4, "candidates": 32, "elites": 6, "iterations": 2}
    control = wn.Controller(model if kind is None else kind(model, **small))
    place, goal = np.float32([150, 150]), np.float32([200, 120])
    for step in range(32):
        place = control(place, step == 0, goal=goal, sample=False)
    first = model.tried[0]
    assert (first[:, 0] - 150).abs().mean() < 15 and first.diff(dim=1).abs().mean() < 15
    assert isinstance(place, np.ndarray) and np.abs(place - goal).max() < 15


def test_without_a_profile_a_search_spans_the_range():
    model = Follower(knows_data=False)
    wn.CEM(model, iterations=1)(State(torch.zeros(2)), goal=torch.zeros(2))
    assert model.tried[0].diff(dim=1).abs().mean() > 150


def test_coloured_noise_has_its_spectrum():
    power = torch.fft.rfft(_mixing(32, 2.0) @ torch.randn(32, 4000), dim=0).abs().square().mean(1)
    assert_close(power[1:9] / power[1], 1 / torch.arange(1.0, 9) ** 2, atol=0, rtol=0.15)


@pytest.mark.parametrize("kind", [wn.ICEM, wn.GradientPlanner])
def test_torques_and_choices_are_found(kind):
    model = wn.create_model(
        "pets", Vector(1), {"gear": Discrete(3), "torque": Vector(2, low=-2, high=2)}, width=4
    )

    def cost(_, action):
        return (action["torque"] - torch.tensor([1.5, -0.5])).square().sum(-1) + (
            action["gear"] != 2
        )

    planner = kind(model, horizon=2, candidates=100, elites=16, iterations=6, cost=cost)
    action, _ = planner(model.initial(3))
    assert action["gear"].tolist() == [2] * 3
    assert_close(action["torque"], torch.tensor([[1.5, -0.5]] * 3), atol=0.25, rtol=0)


def test_a_goal_may_weight_its_keys_and_frames_are_resized():
    model = wn.create_model(
        "flow", {"eye": Image((8, 8, 3)), "a": Vector(1), "b": Vector(1)}, Discrete(2)
    )
    planner = wn.ICEM(model, horizon=2, candidates=4, elites=2, iterations=1)
    goal = planner._encoded({"a": [1.0], "b": [3.0]}, {"b": 10}, ())
    assert planner._distance(model.initial(1, 1).features, goal).item() == pytest.approx(31)
    control = wn.Controller(planner)
    obs = {"eye": np.full((24, 24, 3), 255, np.uint8), "a": [0.0], "b": [0.0]}
    assert control(obs, True, goal={"eye": obs["eye"]}) in (0, 1)
    assert_close(control._state.features[0, :192], torch.ones(192))
    with pytest.raises(ValueError, match=r"`weights` names \['c'\]"):
        control(obs, True, goal={"a": [1.0]}, weights={"c": 2})


@pytest.mark.parametrize(
    "cost, iterations, candidates", [(0.001, 4, 200), (0.015, 2, 200), (0.06, 1, 133)]
)
def test_a_deadline_ends_the_search_with_its_best_plan_so_far(
    monkeypatch, cost, iterations, candidates
):
    model = Follower()
    clock = SimpleNamespace(monotonic=lambda: cost * len(model.tried))
    for module in controlling, searching:
        monkeypatch.setattr(module, "time", clock)
    control = wn.Controller(model, deadline=0.05)
    action = control(np.float32([150, 150]), True, goal=np.float32([150, 150]))
    assert (len(model.tried), control.planner.candidates) == (iterations, candidates)
    assert np.abs(action - 150).max() < 20


def test_caution_shuns_disagreement():
    model = wn.create_model("pets", Vector(1), Vector(1, low=-1, high=1), width=8)
    state, actions = model.initial(), torch.linspace(-1, 1, 41).view(-1, 1, 1)
    calmest = actions[model.imagine_plans(state, actions, sample=False).doubt.argmin()]
    planner = wn.ICEM(model, horizon=1, caution=1e9)
    assert planner(state)[0].item() == pytest.approx(calmest.item(), abs=0.1)


def pushes():
    """A pusher that moves ten times as far in a step as its block."""
    walks = np.random.default_rng(0).normal(size=(30, 41, 2)).cumsum(1).astype(np.float32)
    episodes = [{"obs": x * np.float32([10, 1]), "prev_action": x[:, :1]} for x in walks]
    return wn.replay.from_episodes(episodes)


@pytest.mark.parametrize("name", ["dreamer_v3", "tdmpc2"])
def test_a_goals_distance_is_in_steps_of_the_data(name, tmp_path):
    replay = pushes()
    model = wn.create_model(name, replay.obs_space, replay.action_space, reward=False, data=replay)
    wn.check_model(model, skip=["export"])
    wn.save(model, tmp_path / "model.safetensors")
    model = wn.load(tmp_path / "model.safetensors")
    features = model.step([0.0, 0.0], [0.0], True).features
    seen = model.decode(features) or model.states.predict(features)
    goal = model.encode_goal(seen.mean + torch.tensor([30.0, 4.0]))
    assert model.goal_cost(features, goal).item() == pytest.approx(5, rel=0.05)


def test_given_data_lewm_embeds_a_vector_as_its_z_scores():
    replay = pushes()
    model = wn.create_model("lewm", replay.obs_space, replay.action_space, data=replay)
    batch = replay.sample(4, 4)
    assert model(batch).losses["sigreg"] == 0
    rows = batch["obs"].flatten(0, 1)
    assert_close(model.eval().encode(rows), (rows - rows.mean(0)) / rows.std(0, correction=0))
