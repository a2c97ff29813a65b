import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from tests.training.tiny import tiny_batch, tiny_model
from worldnets.training import frozen, get_parameters_by_name, numel, polyak_update, zip_strict


def test_numel_counts_tensors_and_modules():
    assert [numel(x) for x in (torch.tensor(1), torch.ones(2, 3), nn.Linear(2, 3))] == [1, 6, 9]
    with pytest.raises(TypeError, match="item 0 is a tuple"):
        numel(nn.Linear(2, 3).named_parameters())


def test_zip_strict_is_lazy():
    pairs = zip_strict([1, 2], iter("a"))
    assert next(pairs) == (1, "a")
    with pytest.raises(ValueError, match="shorter"):
        next(pairs)


@pytest.mark.parametrize("wrap", [lambda n: n, lambda n: [n], lambda n: iter([n])])
def test_tensors_found_by_name_are_the_models_own(wrap):
    norm = nn.BatchNorm1d(1)
    mean, var = get_parameters_by_name(norm, wrap("running_"))
    mean += 5
    var += 1
    assert (norm.running_mean, norm.running_var) == (5, 2)


@given(st.floats(0, 1))
def test_polyak_follows_its_formula(tau):
    source, target = nn.Linear(2, 3).double(), nn.Linear(2, 3)
    expected = (1 - tau) * target.weight + tau * source.weight
    assert polyak_update(source.parameters(), target.parameters(), tau) is None
    assert_close(target.weight, expected.float())


@pytest.mark.parametrize("of", [lambda net: net, lambda net: net.state_dict().values()])
def test_polyak_carries_buffers_over(of):
    source, target = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    source(torch.randn(8, 2))
    polyak_update(of(source), of(target), 0.5)
    assert_close(target.running_mean, source.running_mean / 2)
    assert target.num_batches_tracked == 1
    polyak_update(of(source), of(target), 1)
    assert_close(target.state_dict(), source.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("sizes", "tau", "message"),
    [((3, 1), 0.5, "Tensor 1 has shape"), ((3,), 0.5, "1 source tensors"), ((3, 3), 2, "tau")],
)
def test_polyak_checks_before_it_writes(sizes, tau, message):
    targets = torch.zeros(2, 3)
    with pytest.raises(ValueError, match=message):
        polyak_update(map(torch.ones, sizes), list(targets), tau)
    assert not targets.any()


def test_polyak_handles_infinities_and_shared_tensors():
    one, target = torch.ones(1), torch.tensor([math.inf])
    polyak_update([one], [target], 1)
    polyak_update([one], [one], 0.5)
    assert target == one == 1
    polyak_update([3 * one] * 2, [target, target.detach()], 0.5)
    assert target == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_polyak_refuses_a_target_that_rounding_would_stall(dtype):
    sources, targets = [torch.tensor(1.1)] * 2, [torch.tensor(1.0), torch.tensor(1.0, dtype=dtype)]
    with pytest.raises(ValueError, match="Keep the target in float32"):
        polyak_update(sources, targets, 0.02)
    assert targets == [1, 1]
    for _ in range(10):
        polyak_update(sources, targets, 0.5)
    assert targets[1].item() == pytest.approx(1.1, abs=1.5 * torch.finfo(dtype).eps)


def test_frozen_restores_each_flag_after_nesting_and_errors():
    net = nn.Linear(1, 1)
    net.bias.requires_grad_(False)
    with pytest.raises(KeyError), frozen(net):
        with frozen(net.parameters(), net):
            pass
        assert not net.weight.requires_grad
        raise KeyError
    assert (net.weight.requires_grad, net.bias.requires_grad) == (True, False)


def test_an_actor_learns_through_a_frozen_world_model():
    def dream_reward(model, actor):
        start = model(tiny_batch(), sample=False).last.detach()
        states, _ = model.rssm.rollout(start, lambda s: actor(s.features).tanh(), 3, sample=False)
        return model.reward.predict(states.features).loss(torch.ones(4, 3)).mean()

    model = tiny_model()
    actor = nn.Linear(model.feature_dim, 2)
    expected = torch.autograd.grad(dream_reward(copy.deepcopy(model), actor), actor.weight)[0]
    with frozen(model):
        loss = dream_reward(model, actor)
    loss.backward()
    assert expected.any()
    assert_close(actor.weight.grad, expected)
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
