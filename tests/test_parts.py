"""The keywords that every family takes, and `adapt`, over the registry."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import scramble
from tests.test_models import ACTIONS, CHANGES, OBS, create, every_model
from worldnets._base.states import at_time
from worldnets.spaces import Discrete, Vector, schema
from worldnets.testing import CHECKS, random_batch, run_check
from worldnets.training.standardizer import Standardizer

WITHOUT_ENCODERS = "pets", "flow", "diamond"


class Mine(nn.Module):
    output_dim = 5

    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, 5), nn.BatchNorm1d(5))

    def forward(self, x):
        return self.net(x.flatten(1).float() / 100)


def positions(stride=1):
    """Actions that move slowly, and are about where the observation is."""
    walks = 0.05 * np.random.default_rng(0).normal(size=(20, 40, 2)).cumsum(1)
    walks += np.linspace(-2, 2, 20)[:, None, None]
    episodes = [
        {"obs": {"arm": x, "task": np.full(40, i % 2)}, "prev_action": x}
        for i, x in enumerate(walks)
    ]
    return wn.replay.from_episodes(episodes, stride=stride, overrides={"task": Discrete(2)})


def steered(name, stride=2):
    replay = positions(stride)
    eye = {"eye": OBS["eye"]}
    space = replay.obs_space.unflatten(replay.obs_space.leaves) | eye
    parts = {"conditions": ["task"], "data": replay}
    return wn.create_model(name, space, replay.action_space, **CHANGES.get(name, {}), **parts)


@every_model
@pytest.mark.parametrize("method", ["forward", "observe", "step", "imagine"])
def test_inputs_are_checked_once(name, method, monkeypatch):
    model, labels = create(name, conditions=["arm/tool"]), []
    batch, state, check = random_batch(model), model.initial(4), schema.check_value
    steps = batch["obs"], batch["prev_action"], batch["is_first"]
    inputs = {"forward": [batch], "observe": steps, "step": at_time(steps, 0)}
    monkeypatch.setattr(schema, "check_value", lambda *x: labels.append(x[2]) or check(*x))
    getattr(model, method)(*inputs.get(method, (state, steps[1])))
    assert len(labels) == len(set(labels)) == (2 if method == "imagine" else 5)


@every_model
@pytest.mark.parametrize("key, width", [("eye", 576), ("arm/joints", 2)])
def test_an_encoder_of_your_own_learns_is_saved_and_moves_only_in_training(
    name, key, width, tmp_path
):
    if name in WITHOUT_ENCODERS:
        with pytest.raises(ValueError, match="has no encoders"):
            create(name, encoders={key: Mine(width)})
        return
    model = scramble(create(name, encoders={key: (mine := Mine(width))}))
    model(batch := random_batch(model)).loss.backward()
    assert mine.net[0].weight.grad.any()
    run_check("only_training_changes", model)
    wn.save(model, tmp_path / "model")
    loaded = wn.load(tmp_path / "model", into=create(name, encoders={key: Mine(width)}))
    assert_close(*(x.eval()(batch, sample=False).loss for x in (loaded, model)))


@every_model
def test_an_objective_adds_its_loss_and_its_gradient(name):
    def pull(context):
        return (context.features.mean(-1) - context.batch["reward"]).square()

    model = scramble(create(name, objectives={"pull": pull})).eval()
    out = model(batch := random_batch(model), sample=False)
    learning = [x for x in model.parameters() if x.requires_grad]
    grads = torch.autograd.grad(out.losses["pull"].sum(), learning, materialize_grads=True)
    model.loss_weights["pull"] = 0
    assert_close(out.loss, model(batch, sample=False).loss + out.losses["pull"].mean())
    assert any(x.any() for x in grads)


@every_model
def test_a_condition_steers_is_held_is_never_predicted_and_is_saved(name, tmp_path):
    wn.save(scramble(create(name, conditions=["arm/joints"])), tmp_path / "model")
    model = wn.load(tmp_path / "model").eval()
    batch = random_batch(model)
    steps = [at_time(batch["obs"], 0), at_time(batch["prev_action"], 0), [True] * 4]
    one = model.step(*steps, sample=False)
    steps[0]["arm"]["joints"] = steps[0]["arm"]["joints"].flip(0)
    other = model.step(*steps, sample=False)
    ahead = [model.imagine(x, batch["prev_action"], sample=False) for x in (one, other)]
    assert not ahead[0].features[:, -1].allclose(ahead[1].features[:, -1])
    assert_close(ahead[0].last.held.condition, one.held.condition)
    assert "arm/joints" not in model.obs_space.flatten(model.decode(one.features), partial=True)
    assert not any("joints" in loss for loss in model(batch).losses)
    assert_close(model.encode_goal(steps[0]), model.encode_goal(at_time(batch["obs"], 0)))


@every_model
def test_a_model_with_conditions_and_positions_keeps_the_contract(name):
    model = steered(name)
    assert model.data.is_smooth and model.data.anchor_keys == ("arm",)
    for check in CHECKS.keys() - {"export", "summaries", "training"}:
        run_check(check, model)


@pytest.mark.slow
@every_model
def test_conditions_survive_export(name):
    run_check("export", steered(name))


def test_the_dynamics_read_each_actions_change_over_the_datas_pace():
    model = steered("tdmpc2")
    obs = model.obs_space.example(1) | {"arm": torch.tensor([[1.0, 1.0]])}
    state = model.step(obs, model.action_space.example(1), [True])
    raw = torch.tensor([[[[1.0, 1.0], [1.05, 1.0]], [[1.05, 0.9], [1.05, 0.9]]]])
    codes, _ = model.steering.imagine(model.encode_actions(raw), state.held, model.data)
    wanted = torch.tensor([[0.0, 0, 1, 0], [0, -2, 0, 0]])  # the walk's steps are 0.05
    assert_close(codes[0, :, 4:8], wanted, atol=0.15, rtol=0)


@every_model
def test_adapting_to_the_same_spaces_copies_all(name):
    model = scramble(create(name, conditions=["arm/tool"]))
    model(random_batch(model)).loss.backward()
    other = model.adapt(OBS, ACTIONS)
    assert other.fresh_layers == [] and other.conditions == ("arm/tool",)
    assert_close(other.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert not {x.data_ptr() for x in other.parameters()} & {
        x.data_ptr() for x in model.parameters()
    }


@every_model
def test_adapting_to_another_robot_keeps_what_fits_and_says_what_is_new(name, capsys):
    model = scramble(create(name))
    model(random_batch(model)).loss.backward()
    before = copy.deepcopy(model.state_dict())
    other = model.adapt(OBS, Vector(7, low=-1, high=1))
    assert other.fresh_layers and other.fresh_layers[0] in capsys.readouterr().out
    kept = {
        k: x
        for k, x in other.state_dict().items()
        if k.rpartition(".")[0] not in other.fresh_layers
    }
    assert_close(kept, {k: before[k] for k in kept}, atol=0, rtol=0)
    assert len(kept) > len(before) / 2 and other(random_batch(other)).loss.isfinite()
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_statistic_is_kept_whole_or_started_afresh_and_encoders_follow_their_keys():
    model = wn.create_model("lewm", {"b": Vector(3), "c": Vector(3)}, Vector(2, low=-1, high=1))
    model(random_batch(model))
    other = model.adapt(
        {"a": Vector(4), "b": Vector(3), "c": Vector(3)}, Vector(2, low=0, high=512)
    )
    assert_close(other.action_scale.state_dict(), Standardizer(2).state_dict())
    assert_close(other.encoders[0].scale.state_dict(), Standardizer(4).state_dict())
    assert_close(other.encoders[2].state_dict(), model.encoders[1].state_dict())


def test_a_vector_keeps_its_scale_and_a_part_that_cannot_be_rebuilt_is_refused():
    model = wn.create_model("dreamer_v3", Vector(3, mean=100, std=5), Discrete(2))
    assert model.adapt(Vector(3), Discrete(3)).obs_space.leaves[""].mean == (100,)
    model = wn.create_model("dreamer_v3", Vector(3), Discrete(2), encoder=Mine(3))
    with pytest.raises(ValueError, match="part of your own"):
        model.adapt(Vector(3), Discrete(3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dreamer_v3", "tdmpc2", "lewm"])
def test_two_tasks_with_opposite_actions_are_told_apart_by_an_embedding(name):
    from worldnets.run import fit

    rng = np.random.default_rng(1)
    texts, episodes = rng.normal(size=(2, 96)).astype(np.float32) / 10, []
    for i, moves in enumerate(rng.uniform(-1, 1, (250, 16, 2)).astype(np.float32)):
        place = rng.normal(size=2) + (-1) ** i * 0.3 * moves.cumsum(0)
        obs = {"place": place.astype(np.float32), "text": texts[[i % 2] * 16]}
        episodes.append({"obs": obs, "prev_action": moves})
    train, held_out = wn.replay.EpisodeFolder(episodes).split(0.2, seed=0)
    heads = {"reward": False, "continuation": False}
    model = wn.create_model(name, train.obs_space, train.action_space, conditions=["text"], **heads)
    fit(model, train, dataclasses.replace(model.recipe, updates=500))
    report = wn.evaluate(model, held_out, 1, 4)
    print(name, {key: report.ratio(key) for key in report.errors})
    assert max(map(report.ratio, report.errors)) < 0.5
