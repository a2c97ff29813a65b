import math

import numpy as np
import pytest
import torch
import torch.distributions as D
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from worldnets.distributions import ActivatedGaussian, DiagGaussian

integrate = pytest.importorskip("scipy.integrate")
special = pytest.importorskip("scipy.special")
stats = pytest.importorskip("scipy.stats")

TRANSFORMS = {"tanh": D.TanhTransform(), "sigmoid": D.SigmoidTransform()}
activations = pytest.mark.parametrize("activation", TRANSFORMS)


def doubles(*values):
    return [torch.tensor([value], dtype=torch.float64) for value in values]


@given(st.lists(st.integers(1, 3), max_size=2), st.booleans())
def test_gaussian_equals_torch(batch, shared_std):
    means = torch.randn(2, *batch, 3)
    stds = torch.rand((2, 3) if shared_std else means.shape) + 0.1
    p, q = map(DiagGaussian, means, stds)
    torch_p, torch_q = (D.Independent(normal, 1) for normal in map(D.Normal, means, stds))
    value = p.sample()
    assert_close(p.log_prob(value), torch_p.log_prob(value))
    assert_close(p.entropy(), torch_p.entropy())
    assert_close(p.kl(q), D.kl_divergence(torch_p, torch_q))


@pytest.mark.parametrize(
    ("build", "low", "high"),
    [
        (DiagGaussian, -12, 12),
        (ActivatedGaussian, -1, 1),
        (lambda loc, scale: ActivatedGaussian(loc, scale, "sigmoid"), 0, 1),
    ],
)
def test_mass_mean_entropy_and_kl_equal_integrals_of_the_density(build, low, high):
    p, q = build(*doubles(0.4, 0.7)), build(*doubles(-0.3, 1.1))
    x = torch.linspace(low, high, 200_001, dtype=torch.float64)[1:-1]
    log_p, log_q = p.log_prob(x[:, None]), q.log_prob(x[:, None])
    integrals = [torch.trapezoid(log_p.exp() * f, x).item() for f in (1, x, -log_p, log_p - log_q)]
    closed = [1, p.mean.item(), p.entropy().item(), p.kl(q).item()]
    assert closed == pytest.approx(integrals, abs=1e-6)


def test_gaussian_draws_are_reparameterised():
    mean, std = torch.tensor([1.0], requires_grad=True), torch.tensor([2.0], requires_grad=True)
    draws = DiagGaussian(mean.expand(20_000, 1), std).sample()
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((1, 2), abs=0.05)
    draws.square().mean().backward()
    assert (mean.grad.item(), std.grad.item()) == pytest.approx((2, 4), abs=0.15)


@activations
def test_activated_equals_torch(activation):
    loc, scale = torch.randn(4, 3).double(), torch.rand(3).double() + 0.1
    dist = ActivatedGaussian(loc, scale, activation)
    expected = D.TransformedDistribution(
        D.Independent(D.Normal(loc, scale), 1), TRANSFORMS[activation]
    )
    value, log_prob = dist.sample_and_log_prob(torch.Generator().manual_seed(1))
    assert torch.equal(value, dist.sample(torch.Generator().manual_seed(1)))
    assert_close(log_prob, expected.log_prob(value))
    assert_close(dist.log_prob(value), expected.log_prob(value))
    assert_close(dist.mode, TRANSFORMS[activation](loc))


@given(st.floats(-40, 40), st.floats(-3, 2))
def test_quadrature_holds_for_narrow_wide_and_saturated_gaussians(loc, log_scale):
    scale = 10**log_scale
    z = np.linspace(-9, 9, 20_001)
    u = loc + scale * z

    def expect(values):
        return integrate.trapezoid(values * stats.norm.pdf(z), z)

    log_slope = math.log(4) + special.log_expit(2 * u) + special.log_expit(-2 * u)
    entropy = stats.norm(loc, scale).entropy() + expect(log_slope)
    dist = ActivatedGaussian(*doubles(loc, scale))
    assert dist.mean.item() == pytest.approx(expect(np.tanh(u)), abs=1e-6)
    assert dist.entropy().item() == pytest.approx(entropy, abs=1e-6)


@activations
def test_quadrature_has_the_right_gradients(activation):
    def moments(loc, scale):
        dist = ActivatedGaussian(loc, scale, activation)
        return dist.mean, dist.entropy()

    loc = torch.tensor([0.0, 0.5, -12.0], dtype=torch.float64, requires_grad=True)
    scale = torch.tensor([0.1, 1.0, 20.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(moments, (loc, scale))


@activations
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("mean", [0.0, 40.0, -40.0])
def test_bounds_and_saturated_means_give_finite_values_and_gradients(activation, dtype, mean):
    loc = torch.full((2,), mean, dtype=dtype, requires_grad=True)
    scale = torch.ones(2, dtype=dtype, requires_grad=True)
    value = torch.tensor([1.0, -1.0 if activation == "tanh" else 0.0], requires_grad=True)
    dist = ActivatedGaussian(loc, scale, activation)
    total = dist.log_prob(value) + dist.sample_and_log_prob()[1] + dist.entropy()
    grads = torch.autograd.grad(total, (loc, scale, value))
    assert total.isfinite() and all(grad.isfinite().all() for grad in grads)


def test_values_outside_the_range_are_impossible():
    dist = ActivatedGaussian(torch.zeros(2, 2), torch.ones(2))
    found = dist.log_prob(torch.tensor([[0.0, 1.5], [0.0, 0.0]]))
    assert found.tolist() == pytest.approx([-math.inf, -math.log(2 * math.pi)])


def test_unknown_or_mixed_activations_are_refused():
    moments = torch.zeros(1), torch.ones(1)
    with pytest.raises(ValueError, match="relu"):
        ActivatedGaussian(*moments, "relu")
    with pytest.raises(TypeError, match="one activation"):
        ActivatedGaussian(*moments).kl(ActivatedGaussian(*moments, "sigmoid"))
