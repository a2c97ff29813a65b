import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import worldnets as wn
from worldnets.training import LaProp


def test_five_steps_equal_the_official_ones(official):
    weight = nn.Parameter(official["optimizer/start"])
    optimizer = LaProp([weight], lr=0.01, warmup=2)
    for grad, after in zip(official["optimizer/grads"], official["optimizer/params"], strict=True):
        weight.grad = grad.clone()
        optimizer.step()
        assert_close(weight.data, after, atol=5e-7, rtol=0)
        assert torch.equal(weight.grad, grad)


def test_the_defaults_are_dreamers():
    expected = {"lr": 4e-5, "betas": (0.9, 0.999), "eps": 1e-20}
    expected |= {"clip": 0.3, "min_norm": 1e-3, "warmup": 1000}
    assert LaProp([torch.zeros(1)]).defaults == expected


def by_formula(weight, grads, lr, clip, warmup):
    m = v = 0
    for t, g in enumerate(grads, 1):
        if clip:
            g = g / max(1, np.linalg.norm(g) / (clip * max(1e-3, np.linalg.norm(weight))))
        v = 0.999 * v + 0.001 * g * g
        m = 0.9 * m + 0.1 * g / (np.sqrt(v / (1 - 0.999**t)) + 1e-20)
        weight = weight - lr * (min(1, (t - 1) / warmup) if warmup else 1) * m / (1 - 0.9**t)
    return weight


@given(st.sampled_from([None, 0.3]), st.integers(0, 3), st.lists(st.integers(0, 7), max_size=6))
def test_each_tensor_follows_the_formula_on_the_steps_it_has_a_gradient(clip, warmup, presence):
    starts = [torch.randn(3, 2).double(), torch.zeros(()).double(), torch.randn(4).double()]
    weights, seen = [nn.Parameter(start.clone()) for start in starts], [[], [], []]
    groups = [{"params": weights[:2]}, {"params": weights[2:], "lr": 0.5}]
    optimizer = LaProp(groups, lr=0.1, clip=clip, warmup=warmup)
    for bits in presence:
        optimizer.zero_grad()
        for index, weight in enumerate(weights):
            if bits >> index & 1:
                weight.grad = torch.randn_like(weight) * 10.0 ** (bits - 4)
                seen[index].append(weight.grad.numpy())
        optimizer.step()
    for weight, start, grads, lr in zip(weights, starts, seen, (0.1, 0.1, 0.5), strict=True):
        expected = by_formula(start.numpy(), grads, lr, clip, warmup)
        np.testing.assert_allclose(weight.detach(), expected, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_restored_optimiser_continues_exactly(dtype):
    def train(net, optimizer):
        for scale in (1.0, 0.1, 3.0):
            optimizer.zero_grad()
            net(torch.tensor([scale, 0.0], dtype=dtype)).square().sum().backward()
            optimizer.step()

    net = nn.Linear(2, 3, dtype=dtype)
    optimizer = LaProp(net.parameters(), lr=0.1, warmup=5)
    train(net, optimizer)
    twin = copy.deepcopy(net)
    restored = LaProp(twin.parameters())
    restored.load_state_dict(optimizer.state_dict())
    train(net, optimizer)
    train(twin, restored)
    assert_close(twin.state_dict(), net.state_dict(), atol=0, rtol=0)
    assert restored.state[twin.weight]["exp_avg_sq"].dtype == torch.float32


def test_a_closure_and_a_scheduler_work():
    weight = nn.Parameter(torch.ones(()))
    optimizer = LaProp([weight], lr=0.1, warmup=0)
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)

    def closure():
        (loss := 3 * weight).backward()
        return loss

    assert optimizer.step(closure) == 3
    assert weight.item() == pytest.approx(0.95)


@pytest.mark.parametrize(
    "bad", [{"lr": -1}, {"betas": (0.9, 1)}, {"eps": 0}, {"clip": 0}, {"warmup": -1}]
)
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        LaProp([{"params": [torch.zeros(1)], **bad}])


def test_sparse_gradients_are_refused():
    table = nn.Embedding(3, 2, sparse=True)
    table(torch.tensor(1)).sum().backward()
    with pytest.raises(ValueError, match="dense"):
        LaProp(table.parameters()).step()


def test_fused_heads_are_clipped_as_separate_layers_would_be():
    actor = wn.Actor(3, {"a": wn.spaces.Discrete(2), "b": wn.spaces.Vector((1,), low=-1, high=1)})
    fused = actor.mlp.model[-1].weight
    apart = [nn.Parameter(x.detach().clone()) for x in fused.split([2, 1, 1])]
    optimizers = LaProp([fused], 0.1, warmup=0, heads_of=actor), LaProp(apart, 0.1, warmup=0)
    for scales in [1, 1, 1e-6, 1], [1e-6, 1e-6, 1, 9]:
        fused.grad = torch.randn_like(fused) * torch.tensor(scales)[:, None]
        for weight, grad in zip(apart, fused.grad.split([2, 1, 1]), strict=True):
            weight.grad = grad
        for optimizer in optimizers:
            optimizer.step()
    assert_close(fused, torch.cat(apart))


def test_without_torchs_batched_operators_the_steps_are_the_same(official, monkeypatch):
    for name in [name for name in dir(torch) if name.startswith("_foreach_")]:
        monkeypatch.delattr(torch, name)
    test_five_steps_equal_the_official_ones(official)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_steps_too_small_for_16_bits_add_up(dtype):
    weight = nn.Parameter(torch.ones(1, dtype=dtype))
    weight.grad, optimizer = torch.ones_like(weight), LaProp([weight], lr=2**-13, warmup=0)
    for _ in range(64):
        optimizer.step()
    assert weight.item() == 1 - 64 * 2**-13


def test_the_count_of_skipped_steps_is_part_of_the_state():
    weight = nn.Parameter(torch.ones(1))
    weight.grad, optimizer, restored = torch.tensor([torch.nan]), LaProp([weight]), LaProp([weight])
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
        restored.load_state_dict(optimizer.state_dict())
        restored.step()
    assert (optimizer.skipped, restored.skipped) == (1, 2)
