"""Each finding, on a model in which that fault is planted."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch

import worldnets as wn


class State(NamedTuple):
    features: torch.Tensor


class Planted(wn.Model):
    """It knows that the position moves by the action, unless `see` or `move` say otherwise."""

    def __init__(self, see=lambda x: x, move=lambda x, action: x + action, decodes=True):
        super().__init__(wn.spaces.Vector(2), wn.spaces.Vector(2, low=-1, high=1), 2)
        self.see, self.move, self.reconstructs = see, move, decodes

    def observe(self, obs, prev_action, is_first, state=None, **draw):
        return wn.Trajectory(self.see(obs), State(self.see(obs)[:, -1]))

    def imagine(self, state, actions, **draw):
        steps = [state.features]
        for action in actions.unbind(1):
            steps.append(self.move(steps[-1], action))
        return wn.Trajectory(torch.stack(steps[1:], 1), State(steps[-1]))

    def decode(self, features):
        return SimpleNamespace(mean=features) if self.reconstructs else None


def walks(start):
    moves = np.random.default_rng(start).uniform(-1, 1, (300, 12, 2)).astype(np.float32)
    return wn.replay.from_episodes([{"obs": start + x.cumsum(0), "prev_action": x} for x in moves])


def evaluate(model, start=0):
    return wn.evaluate(model, walks(start), 2, 4, 256)


@pytest.mark.parametrize(
    "fault, kinds",
    [
        ({}, {"predicts"}),
        ({"move": lambda x, _: 0.9 * x}, {"only reconstructs", "ignores actions"}),
        ({"move": lambda x, action: x + 3 * action}, {"loses", "only reconstructs"}),
        ({"see": lambda x: x + 10}, {"loses", "ignores actions"}),
        ({"move": lambda x, _: x * torch.nan}, {"not finite"}),
        ({"move": lambda x, action: torch.where(x < 50, x + action, x)}, {"predicts"}),
    ],
)
def test_a_planted_fault_is_found(fault, kinds):
    found = {
        x.kind
        for x in wn.evaluation.diagnose(evaluate(Planted(**fault)), evaluate(Planted(**fault), 1))
    }
    assert (
        kinds <= found <= kinds | ({"predicts", "loses"} if "only reconstructs" in kinds else set())
    )


def test_a_model_that_knows_only_its_training_episodes_overfits():
    model = Planted(move=lambda x, action: torch.where(x < 50, x + action, x + 0.3 * action))
    kinds = [x.kind for x in wn.evaluation.diagnose(evaluate(model, 100), evaluate(model))]
    assert kinds == ["predicts", "overfits"]


def test_collapse_is_found_although_it_predicts_well():
    model = Planted(lambda x: 1 + 1e-4 * x, lambda x, action: x + 1e-4 * action, decodes=False)
    findings = wn.evaluation.diagnose(evaluate(model))
    assert [x.kind for x in findings] == ["predicts", "collapsed"] and "sigreg_weight" in findings[
        1
    ].text


def test_data_without_actions_is_not_blamed_for_them():
    report = evaluate(Planted(move=lambda x, _: x))
    assert "ignores actions" not in [
        x.kind for x in wn.evaluation.diagnose(report, has_actions=False)
    ]


def test_spread_rank_and_probes_by_the_formula():
    whole = evaluate(
        Planted(lambda x: 3 * x, lambda x, action: x + 3 * action, decodes=False)
    ).embedding
    assert whole.rank == pytest.approx(2, abs=0.05) and max(whole.probes["obs"].values()) < 1e-6
    assert whole.spread == pytest.approx(
        3 * (6.5 / 3) ** 0.5, rel=0.2
    )  # a walk's variance is t / 3
    half = evaluate(Planted(lambda x: x[..., [0, 0]], decodes=False)).embedding
    assert half.rank == pytest.approx(1, abs=0.01) and half.probes["obs"][
        "reconstruction"
    ] == pytest.approx(0.5, abs=0.25)
