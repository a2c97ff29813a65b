"""Uses of a model that could change it, or give a wrong result without a word."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from tests.evaluation.test_diagnosis import Planted, State
from worldnets.spaces import Image, Vector
from worldnets.testing import random_batch

SPACES = Vector(3), Vector(1, low=-1, high=1)


def test_a_loss_without_a_backward_pass_leaves_the_trained_length(tmp_path):
    model = wn.create_model("state_space", *SPACES)
    model(random_batch(model, 2, 8)).loss.backward()
    wn.save(model.eval(), tmp_path / "model")
    loaded = wn.load(tmp_path / "model")
    loaded(random_batch(model, 2, 40))
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert model.dynamics.core.trained_length.steps == 8


def test_frozen_encoders_give_the_same_embeddings_after_training():
    model = wn.create_model("lewm", {"eye": Image((16, 16, 3)), "arm": Vector(3)}, SPACES[1])
    model.encoders.requires_grad_(False)
    batch, optimizer = random_batch(model), model.make_optimizer()
    before = copy.deepcopy(model.encode_goal(batch["obs"]))
    model(batch).loss.backward()
    optimizer.step()
    assert_close(model.encode_goal(batch["obs"]), before, atol=0, rtol=0)


def test_one_stray_value_does_not_set_a_scale():
    from worldnets.training.standardizer import Standardizer

    scale, x = Standardizer(1), torch.linspace(-1, 1, 600)[:, None]
    scale.update(x.index_fill(0, torch.tensor([7]), 1e6))
    assert scale.variance.sqrt() < 1.2


def test_tdmpc2_refuses_what_it_would_mislearn():
    model = wn.create_model("tdmpc2", *SPACES, "1m")
    batch = model.example_batch(2, 4)
    with pytest.raises(ValueError, match="true ends.*continuation=True"):
        wn.TDMPC2(model)(batch | {"is_terminal": ~batch["is_terminal"]})
    with pytest.raises(ValueError, match="reward is beyond 22,025.*`limit`; got 100000"):
        model(batch | {"reward": batch["reward"] + 1e5})
    wide = wn.create_model("tdmpc2", *SPACES, limit=20)
    assert wide(batch | {"reward": batch["reward"] + 1e5}).loss.isfinite()
    with pytest.raises(ValueError, match="simulator's order"):
        wn.load_tdmpc2("any.pt", {"b": Vector(1), "a": Vector(2)}, SPACES[1])


def test_tdmpc2s_optimiser_follows_its_recipe():
    agent = wn.TDMPC2(wn.create_model("tdmpc2", *SPACES))
    optimizer = agent.make_optimizer(recipe=wn.training.Recipe(weight_decay=0.25))
    assert {group["weight_decay"] for group in optimizer.param_groups} == {0.25}
    with pytest.raises(ValueError, match="optimizer='adam', got 'muon'"):
        agent.make_optimizer(recipe=wn.training.Recipe(optimizer="muon"))


@pytest.mark.parametrize("kind", [wn.CEM, wn.MPPI])
@pytest.mark.parametrize("bounds, best", [({}, 3), ({"low": 0}, 3), ({"high": 5}, -12)])
def test_a_planner_finds_an_action_beyond_one_where_a_bound_is_infinite(kind, bounds, best):
    model = wn.create_model("tdmpc2", Vector(3), Vector(1, **bounds))
    planner = kind(model, horizon=1, cost=lambda _, x: (x[..., 0] - best).square())
    assert planner(model.initial(), sample=False)[0].item() == pytest.approx(best, abs=0.1)


def test_a_misspelt_key_of_a_goal_is_refused():
    model = wn.create_model("lewm", {"arm": Vector(2), "block": Vector(2)}, SPACES[1])
    with pytest.raises(ValueError, match=r"`goal` names \['blok'\]"):
        wn.CEM(model)(model.initial(), goal={"arm": [0.0, 0.0], "blok": [0.0, 0.0]})


def walks(lengths):
    moves = [np.random.default_rng(i).uniform(-1, 1, (n, 2)) for i, n in enumerate(lengths)]
    return wn.replay.from_episodes([{"obs": x.cumsum(0), "prev_action": x} for x in moves])


def test_two_long_episodes_do_not_stand_for_a_hundred():
    with pytest.raises(ValueError, match="Only 2 of 100 episodes.*sum of 11"):
        wn.evaluate(Planted(), walks([11] * 98 + [20] * 2))


@pytest.mark.parametrize("lengths", [[20], [20, 20], [20, 60]])
def test_shuffled_actions_are_never_a_windows_own(lengths):
    errors = wn.evaluate(Planted(), walks(lengths), windows=64).errors["obs"]
    assert errors["prediction"].max() < 1e-9 and errors["shuffled_actions"][0] > 0.4


@pytest.mark.parametrize("length", [22, 400])
def test_a_probe_finds_nothing_in_noise(length):
    class Noise(Planted):
        def observe(self, obs, *_, **__):
            features = (1e3 * obs[..., :1] * torch.arange(1, 65)).sin()
            return wn.Trajectory(features, State(features[:, -1]))

    model = Noise(move=lambda x, _: x, decodes=False)
    probes = wn.evaluate(model, walks([length])).embedding.probes
    assert probes == {} if length == 22 else probes["obs"]["reconstruction"] > 0.8


def test_a_smudge_is_not_praised_and_each_key_gets_one_piece_of_advice():
    from types import SimpleNamespace

    def report(**errors):
        errors = {"shuffled_actions": 2.0, "last_value": 1.0, "mean_value": 1.0} | errors
        errors = {"obs": {kind: torch.tensor([x]) for kind, x in errors.items()}}
        return wn.evaluation.Report(errors, 1, 1, 1, {"obs": SimpleNamespace(spec=Image((8, 8)))})

    smudge = report(prediction=0.9, reconstruction=0.8)
    text = " ".join(x.text for x in wn.evaluation.diagnose(smudge)) + repr(smudge)
    assert text.count("barely better than the mean frame") == 2 and "beats" not in text
    reports = report(prediction=1.1, reconstruction=0.4), report(prediction=0.3, reconstruction=0.1)
    text = " ".join(x.text for x in wn.evaluation.diagnose(*reports))
    assert text.count("Record more episodes") == 1 and "longer" not in text
