import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from worldnets.training import LaProp, Muon
from worldnets.training.muon import orthogonalize


def by_singular_values(x):
    """Each goes through the quintic five times."""
    left, values, right = torch.linalg.svd(x.double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values[..., None, :] @ right).to(x.dtype)


@pytest.mark.parametrize("shape", [(1, 8, 40), (3, 8, 9), (2, 16, 16), (1, 1, 5)])
def test_each_singular_value_goes_through_the_quintic_five_times(shape):
    stacks = torch.randn(shape) + 3, 1e-4 * torch.randn(2, shape[1], 50)
    assert_close(orthogonalize(*stacks), list(map(by_singular_values, stacks)), atol=5e-3, rtol=0)


def test_matrices_follow_nesterovs_momentum_and_vectors_laprop():
    """Two matrices of one shape, blocks and a convolution, and how each is seen as matrices."""
    views = [(4, 6), (4, 6), (2, 5, 3), (3, 8)]
    shapes = [*views[:3], (3, 2, 2, 2), (5,)]
    weights = [nn.Parameter(torch.randn(shape).double()) for shape in shapes]
    *wanted, vector = copy.deepcopy(weights)
    optimizer = Muon(weights, 0.1, warmup=2)
    reference, momenta = LaProp([vector], 0.6, (0.9, 0.99), warmup=2), [0] * 4
    for rate in 0, 0.05, 0.1, 0.1:
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        vector.grad = weights[-1].grad
        optimizer.step()
        reference.step()
        for i, view in enumerate(views):
            momenta[i] = 0.9 * momenta[i] + 0.1 * weights[i].grad
            direction = by_singular_values((0.9 * momenta[i] + 0.1 * weights[i].grad).view(view))
            wanted[i] = wanted[i] - rate * max(view[-2:]) ** 0.5 * direction.reshape(shapes[i])
        assert_close(weights, [*wanted, vector])


def test_a_weight_without_a_gradient_or_with_a_zero_one_stays():
    weights = [nn.Parameter(torch.ones(4, 2, 3, 3)) for _ in range(3)]
    weights[1].grad, weights[2].grad = torch.zeros(4, 2, 3, 3), torch.ones(4, 2, 3, 3)
    Muon(weights, warmup=0).step()
    assert [bool((weight == 1).all()) for weight in weights] == [True, True, False]
    assert (weights[2] < 1).all()


@pytest.mark.parametrize("spoilt", [0, 1], ids=["matrix", "vector"])
def test_a_step_that_is_not_finite_changes_nothing(spoilt):
    weights = list(nn.Linear(3, 2).parameters())
    optimizer = Muon(weights, warmup=0)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    before = copy.deepcopy((weights, optimizer.state_dict()["state"]))
    weights[spoilt].grad[0] = math.nan
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_close((weights, optimizer.state_dict()["state"]), before, atol=0, rtol=0)


@pytest.mark.parametrize("scale", [0, 1e-35, 5e-20, 1e-23, 1e18])
def test_a_gradient_of_any_scale_gives_a_bounded_step(scale):
    torch.set_flush_denormal(True)  # as the command does
    try:
        (step,) = orthogonalize(scale * torch.rand(1, 64, 96))
    finally:
        torch.set_flush_denormal(False)
    assert torch.linalg.matrix_norm(step, 2) < 1.25


def test_weight_decay_shrinks_matrices_by_the_rate_and_spares_vectors():
    matrix, vector = nn.Parameter(torch.ones(2, 3)), nn.Parameter(torch.ones(2))
    matrix.grad, vector.grad = torch.zeros(2, 3), torch.zeros(2)
    Muon([matrix, vector], 0.1, warmup=0, weight_decay=2).step()
    assert_close((matrix.detach(), vector.detach()), (torch.full((2, 3), 0.8), torch.ones(2)))
