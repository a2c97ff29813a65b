"""A part that takes no gradients keeps its statistics too."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import random_batch, small
from worldnets.spaces import Discrete, Vector

SPACES = {"x": Vector(3)}, Discrete(2)


class Backbone(nn.Sequential):
    output_dim = 4

    def __init__(self):
        super().__init__(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())

    def forward(self, obs):
        x = obs["x"] if isinstance(obs, dict) else obs
        return super().forward(x.reshape(-1, 3)).view(*x.shape[:-1], 4)


@pytest.fixture(params=["encoders", "encoder"])
def around(request):
    def build(net, preset="v3"):
        own = {"x": net} if request.param == "encoders" else net
        return wn.WorldModel(*SPACES, small(preset), **{request.param: own})

    return build


def statistics(net):
    return [x.clone() for x in net.buffers()]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_frozen_encoder_computes_as_in_eval_mode_through_train(around, when):
    net = Backbone().requires_grad_(when == "after")
    model = around(net)
    net.requires_grad_(False)
    batch, wanted = random_batch(model, 2, 3), copy.deepcopy(net).eval()
    assert_close(model.train()(batch).embed, wanted(batch["obs"]))
    assert_close(statistics(net), statistics(wanted))


def test_statistics_stand_still_inside_frozen_and_move_again_after_it(around):
    model = around(net := Backbone())
    batch, before = random_batch(model, 2, 3), statistics(net)
    with wn.frozen(model):
        model(batch)
    assert_close(statistics(net), before)
    model(batch)
    assert_close(net[1].running_mean, 0.1 * net[0](batch["obs"]["x"]).mean((0, 1)))


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad])
def test_acting_on_one_observation_uses_the_running_statistics(around, learns, mode):
    model, obs = around(net := Backbone().requires_grad_(learns)), {"x": torch.randn(3)}
    wanted = copy.deepcopy(model).eval()
    with mode():
        assert_close(*(each.step(obs, 0, True, sample=False) for each in (model, wanted)))
    assert_close(model.state_dict(), wanted.state_dict())
    assert net.training


def test_so_does_a_goal_without_a_decoder(around):
    model, goal = around(net := Backbone(), "r2dreamer"), {"x": torch.randn(3)}
    assert_close(model.encode_goal(goal), net.eval()(goal))
