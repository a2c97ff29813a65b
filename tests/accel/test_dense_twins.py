"""The native stack of dense layers and the native two-hot prediction, against the plain ones."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import worldnets as wn
from tests.accel.conftest import Path
from tests.accel.twins import (
    assert_close,
    assert_twins,
    batch_for,
    kernels_of,
    weighted,
    world_model,
)
from tests.io.tiny import scrambled
from worldnets._base import private
from worldnets.accel import native
from worldnets.distributions import TwoHot, merge, split

pytestmark = pytest.mark.skipif(native.library() is None, reason="needs a C++ compiler")
NATIVE = Path("native")


def head(output="two_hot", bins=9):
    torch.manual_seed(0)
    return scrambled(wn.ScalarHead(5, output, units=7, layers=2, bins=bins))


@given(st.sampled_from(["two_hot", "symlog_two_hot"]), st.sampled_from([2, 9, 64, 255]))
def test_the_mean_and_the_loss(output, bins):
    def job(net):
        x = torch.randn(10, 30, 5, requires_grad=True)
        prediction = net.predict(x)
        loss = prediction._summed_loss(100 * torch.randn(10, 30), torch.randn(10, 30))
        weighted(loss).backward()
        with torch.no_grad():
            return loss, prediction.mean, x.grad

    wanted = {"matmul_packed", "two_hot_mean", "two_hot_loss", "two_hot_loss_backward"}
    assert wanted <= kernels_of(
        lambda: assert_twins(head(output, bins), NATIVE, job, 3e-4, ran=["layers", "two-hot"])
    )


def test_under_autocast_the_stack_and_the_tape_multiply_in_bfloat16(monkeypatch):
    if not native.multiplies_bfloat16():
        pytest.skip("needs AVX-512's bfloat16 instructions")
    monkeypatch.setattr(private, "_cpu_name", lambda: "AMD")
    roundings, bind = set(), native.calls.bind

    def noting(name, *arrays, options=()):
        roundings.update(options * (name in ("pack", "matmul", "matmul_packed")))
        return bind(name, *arrays, options=options)

    for module in native, native.calls:
        monkeypatch.setattr(module, "bind", noting)

    def job(model):
        with torch.autocast("cpu", torch.bfloat16):
            out = model(batch_for(model, 8, 8))
        return out.loss, out.states.deter, wn.training.flat_grad(out.loss, model)

    model = world_model(obs_space={"joints": wn.spaces.Vector(5)}, latent="gaussian")
    assert_twins(model, NATIVE, job, 0.05, ran=["filtering", "layers"])
    assert roundings == {True}


def test_a_fresh_head_predicts_exactly_zero():
    with torch.no_grad():
        assert not wn.accelerate(wn.ScalarHead(5)).predict(torch.randn(64, 5)).mean.any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_values_that_are_not_finite_spoil_the_same_rows(value):
    fast = wn.accelerate(head()).predict(torch.randn(64, 5))
    with torch.no_grad():
        target = torch.zeros(64)
        fast.logits[3, 0] = fast.logits[5, 8] = fast.logits[6] = target[7] = value
        plain = TwoHot(fast.logits)
        found, wanted = ((x.mean, x.loss(target)) for x in (fast, plain))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3, equal_nan=True)


def test_second_derivatives_and_the_gradient_of_the_mean():
    def job(net):
        x = torch.randn(64, 5, requires_grad=True)
        prediction = net.predict(x)
        total = prediction.loss(torch.randn(64)).sum() + prediction.mean.sum() / 1e8
        (slope,) = torch.autograd.grad(total, x, create_graph=True)
        weighted(slope).backward()
        return slope, x.grad

    assert_twins(head(), NATIVE, job, ran=["layers", "two-hot"])


def test_batched_gradients_and_an_output_that_is_edited_in_place():
    def job(net):
        x = torch.randn(64, 5, requires_grad=True)
        loss = net.predict(x).loss(torch.randn(64)) + net(x).mul_(2).sum(-1)
        return torch.autograd.grad(loss, x, torch.randn(3, 64), is_grads_batched=True)

    assert_twins(head(), NATIVE, job, ran=["layers", "two-hot"])


@pytest.mark.parametrize("frozen", [0, 2, 4])
def test_a_frozen_layer_and_one_without_a_bias(frozen):
    net = scrambled(wn.MLP(5, 3, [7, 7], {"bias": False}, activation=nn.SiLU))
    net.model[frozen].requires_grad_(False)
    job = lambda net: weighted(net(torch.randn(300, 5))).backward()  # noqa: E731
    assert_twins(net, NATIVE, job, ran=["layers"])


def test_a_prediction_splits_and_merges_with_plain_ones():
    fast = wn.accelerate(head()).predict(torch.randn(2, 64, 5))
    first, second = split(fast)
    assert_close(merge([first, TwoHot(second.logits)]).mean, fast.mean)


def test_a_critics_nan_weight_shows_even_if_it_only_meets_zeros():
    critic, codes = wn.Critic(256, units=8, layers=1), torch.eye(256)[torch.arange(600) % 8]
    critic.value.mlp.model[0].weight.data[0, 200] = torch.nan
    for net in wn.set_fast(critic, False), wn.accelerate(wn.set_fast(copy.deepcopy(critic))):
        assert net.predict(codes).loss(torch.ones(600)).isnan().all()


@pytest.mark.parametrize("options", [{}, {"only": torch.tensor([2, 0])}, {"frozen": True}])
@pytest.mark.parametrize("activation", [nn.Mish, nn.ReLU])
def test_an_ensemble(options, activation):
    def job(net):
        x = torch.randn(10, 30, 5, requires_grad=True)
        weighted(y := net(x, **options)).backward()
        return y, x.grad

    net = wn.EnsembleMLP(5, 3, [7, 9], members=3, layer_norm=True, activation=activation)
    assert_twins(scrambled(net), NATIVE, job, ran=["layers"])
