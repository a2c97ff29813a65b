"""What LeWM and DINO-WM add to the contract of every model."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import scramble
from worldnets._base.states import select
from worldnets.models.jepa import lewm
from worldnets.models.jepa.networks import Pace, SpatialSoftmax
from worldnets.spaces import Discrete, Image, Vector
from worldnets.testing import random_batch
from worldnets.training.standardizer import Standardizer

OBS = {
    "left": Image((16, 16, 3)),
    "right": Image((12, 20, 1)),
    "arm": Vector(3),
    "tool": Discrete(2),
}
ACTIONS = Vector(2, low=-5, high=5)
SMALL = {"lewm": {"image_size": 16}, "dino_wm": {"image_size": 8}}


class Patches(nn.Conv2d):
    """A user's encoder, which counts its pictures."""

    def __init__(self):
        super().__init__(3, 5, 4, 4)
        self.seen = 0

    def forward(self, x):
        self.seen += len(x)
        return super().forward(x).flatten(2).mT


def build(name, obs=OBS, **changes):
    own = {"encoder": Patches()} if name == "dino_wm" else {}
    return wn.create_model(name, obs, ACTIONS, **SMALL[name] | own | changes)


def state_after(model, steps):
    batch = random_batch(model, 2, steps)
    first = torch.zeros_like(batch["is_first"])
    return model.observe(batch["obs"], batch["prev_action"], first).last


@pytest.mark.parametrize("context", [1, 2, 5])
@torch.no_grad()
def test_lewms_search_equals_imagining_each_plan(context, monkeypatch):
    model, calls, roll_out = scramble(build("lewm"), 0.2).eval(), [], lewm.roll_out
    monkeypatch.setattr(lewm, "roll_out", lambda *x: calls.append(x) or roll_out(*x))
    state, plans = state_after(model, context), torch.randn(2, 7, 5, 2)
    found = model.imagine_plans(state, plans).features
    wanted = wn.set_fast(model, False).imagine_plans(state, plans).features
    assert len(calls) == 1
    assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("part", ["qkv", "out"])
@torch.no_grad()
def test_lewms_search_sees_an_adapter_on_its_attention(part):
    model = scramble(build("lewm"), 0.2).eval()
    state, plans = state_after(model, 1), torch.randn(2, 7, 5, 2)
    before = model.imagine_plans(state, plans).features
    layer = getattr(model.predictor.blocks[0].block.attention, part)
    layer.register_forward_hook(lambda module, inputs, y: 3 * y)
    found = model.imagine_plans(state, plans).features
    assert_close(found, wn.set_fast(model, False).imagine_plans(state, plans).features)
    assert not torch.allclose(found, before, atol=1e-3)


@pytest.mark.parametrize("name", SMALL)
@torch.no_grad()
def test_a_goal_costs_only_what_differs_in_its_keys(name):
    model = build(name).eval()
    here, there = (select(random_batch(model)["obs"], 0, t) for t in (0, 1))
    features = model.encode(here | {"right": there["right"]})
    assert model.goal_cost(features, model.encode_goal({"left": here["left"]})) < 1e-8
    assert model.goal_cost(features, model.encode_goal(here)) > 1e-6


@pytest.mark.parametrize("name", SMALL)
def test_a_search_encodes_its_goal_once(name):
    model, calls = build(name), []
    encode, goal = model.encode_goal, select(random_batch(model)["obs"], 0, 0)
    model.encode_goal = lambda x: calls.append(x) or encode(x)
    wn.CEM(model, horizon=2, candidates=8, elites=2)(state_after(model, 1), goal=goal)
    assert len(calls) == 1


def test_actions_are_normalised_by_those_of_the_training_batches():
    model = build("lewm", Vector(3))
    batch = random_batch(model, 16, 4)
    model(batch)
    codes = model.encode_actions(batch["prev_action"])[~batch["is_first"]]
    scaled = model.action_scale(codes)
    assert_close(torch.std_mean(scaled, 0, correction=0), (torch.ones(2), torch.zeros(2)))


@given(st.lists(st.integers(1, 9), min_size=2, max_size=5))
def test_a_standardizer_has_the_statistics_of_all_its_batches(sizes):
    batches, scale = [1e3 + 5 * torch.randn(n, 3).double() for n in sizes], Standardizer(3).double()
    for x in batches:
        scale.update(x)
    assert_close((scale.variance, scale.mean), torch.var_mean(torch.cat(batches), 0, correction=0))


@given(st.integers(0, 5), st.integers(0, 7))
@torch.no_grad()
def test_a_keypoint_lies_at_its_heat_maps_peak(row, column):
    net, heat = SpatialSoftmax(2, 2, 1).eval(), torch.zeros(3, 1, 2, 6, 8)
    net.features = nn.Identity()
    nn.init.dirac_(net.heat.weight)
    heat[..., 0, row, column] = 50
    wanted = torch.tensor([(column + 0.5) / 4 - 1, (row + 0.5) / 3 - 1, 0, 0])
    assert_close(net(heat), wanted.expand(3, 1, 4))


def test_rms_goals_add_each_keys_root_mean_square():
    model = build("lewm", rms_goals=True, slow_goals=False)
    goal = {"left": torch.full((12,), 3.0), "arm": torch.full((3,), -4.0)}
    features = torch.zeros(model.feature_dim, requires_grad=True)
    assert model.goal_cost(features, goal).item() == pytest.approx(7)
    model.goal_cost(features, {"arm": torch.zeros(3)}).backward()
    assert not features.grad.any()


def test_given_data_a_tiny_lewm_learns_keypoints_and_is_saved_with_them(tmp_path):
    batch = random_batch(build("lewm"), 1, 12)
    episode = select({name: batch[name] for name in ("obs", "prev_action")}, 0)
    model = build("lewm", data=wn.replay.from_episodes([episode], OBS, ACTIONS))
    model(batch).loss.backward()
    cameras = [x for x in model.modules() if isinstance(x, SpatialSoftmax)]
    assert len(cameras) == 2 and all(x.heat.weight.grad.any() for x in cameras)
    wn.save(model, tmp_path / "model")
    loaded = wn.load(tmp_path / "model").eval()
    assert_close(loaded.encode(batch["obs"]), model.eval().encode(batch["obs"]))
    assert loaded.config.rms_goals and loaded.recipe.optimizer == "muon"


def test_a_distance_counts_in_steps_of_each_direction():
    pace = Pace(2)
    for _ in range(200):
        pace.update(torch.tensor([[1.0, 0.5], [1.0, -0.5]]))
    costs = pace(torch.tensor([[3.0, 0.0], [0.0, 1.5]]), slice(None))
    assert costs.tolist() == pytest.approx([9, 9], rel=0.06)


def test_a_frozen_encoder_sees_each_step_once_and_stays_as_it_is():
    model = build("dino_wm", Image((8, 8, 3)))
    replay = wn.replay.SequenceReplay(model.obs_space, ACTIONS, 64)
    frames = np.random.default_rng(0).integers(256, size=(11, 8, 8, 3), dtype=np.uint8)
    replay.add_episode(obs=frames, action=np.ones((10, 2), np.float32))
    windows, optimizer = wn.replay.Precomputing(replay, model.precompute), model.make_optimizer()
    model.encoder.seen, before = 0, model.encoder.weight.clone()
    for _ in range(20):
        model(batch := windows.sample(8, 3)).loss.backward()
        optimizer.step()
    assert model.encoder.seen == 11 and torch.equal(model.encoder.weight, before)
    assert_close(batch["precomputed"].float(), model.precompute(batch["obs"]), atol=2e-3, rtol=2e-3)


def test_an_encoder_that_gives_no_tokens_is_refused():
    with pytest.raises(ValueError, match=r"to a tensor \(N, tokens, width\)"):
        build("dino_wm", encoder=nn.Conv2d(3, 4, 1))
