import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import scramble

both_forms = pytest.mark.parametrize("parallel", [True, False], ids=["parallel", "loop"])


@given(st.integers(1, 35), st.sampled_from([torch.float64, torch.complex128]), st.booleans())
def test_the_scan_equals_its_loop_and_the_recurrence_with_gradients(length, dtype, shared):
    shapes = (3,) if shared else (2, length, 3), (2, length, 3), (2, 3)
    a, b, x = inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    is_first, states = torch.rand(2, length) < 0.15, []
    for t in range(length):
        x = a.expand_as(b)[:, t] * x * ~is_first[:, t, None] + b[:, t]
        states.append(x)
    wanted, weights = torch.stack(states, 1), torch.randn_like(b)
    gradients = torch.autograd.grad(wanted, inputs, weights)
    for parallel in (True, False):
        found = wn.linear_scan(a, b, is_first, inputs[2], parallel=parallel)
        assert_close(found, wanted)
        assert_close(torch.autograd.grad(found, inputs, weights), gradients)


@both_forms
def test_factors_of_one_give_a_cumulative_sum(parallel):
    b = torch.randn(2, 37, 3)
    assert_close(wn.linear_scan(torch.ones(()), b, parallel=parallel), b.cumsum(1))
    assert wn.linear_scan(torch.ones(()), b[:, :0], parallel=parallel).shape == (2, 0, 3)


@both_forms
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nothing_before_a_reset_reaches_it(parallel, poison):
    a, b = torch.rand(2, 11, 11, 1)
    is_first = torch.eye(11).bool()  # row i starts anew at step i
    after = is_first.cumsum(1).bool()
    spoilt = [torch.where(after[..., None], x, poison).requires_grad_() for x in (a, b)]
    found = wn.linear_scan(*spoilt, is_first, torch.full((11, 1), poison), parallel=parallel)
    assert_close(found[after], wn.linear_scan(a, b, is_first)[after])
    assert all(x[after].isfinite().all() for x in torch.autograd.grad(found[after].sum(), spoilt))


def test_the_parallel_scan_takes_a_number_of_rounds_that_is_logarithmic():
    def depth(length):
        ones = torch.ones(length, 1, requires_grad=True)
        level, count = {wn.linear_scan(ones, ones).grad_fn}, 0
        while level := {before for node in level for before, _ in node.next_functions if before}:
            count += 1
        return count

    assert depth(1024) < 2.5 * depth(32)


@pytest.mark.parametrize(
    "a, b, keywords, message",
    [
        ((4,), (4,), {}, r"`b` must have shape \(..., T, D\)"),
        ((5, 2), (4, 2), {}, "`a` must broadcast"),
        ((2,), (3, 4, 2), {"initial": torch.zeros(3, 1, 2)}, "`initial` must broadcast"),
        ((2,), (3, 4, 2), {"is_first": torch.zeros(4)}, "one flag per step"),
    ],
)
def test_the_scan_names_a_shape_that_does_not_fit(a, b, keywords, message):
    with pytest.raises(ValueError, match=message):
        wn.linear_scan(torch.ones(a), torch.ones(b), **keywords)


@both_forms
def test_min_gru_follows_its_formula(parallel):
    layer, inputs = wn.set_fast(scramble(wn.MinGRU(3, 4)), parallel), torch.randn(9, 3)
    found, h = layer(inputs)[0], torch.zeros(4)
    for u, state in zip(inputs, found, strict=True):
        gate, raw = layer.linear(u).split(4)
        candidate = torch.tensor(
            [x + 0.5 if x >= 0 else 1 / (1 + math.exp(-x)) for x in raw.tolist()]
        )
        h = h.lerp(candidate, gate.sigmoid())
        assert_close(state, h)


def complex_parts(layer):
    """The eigenvalues, B and C."""
    real, imag = layer.from_state.weight.chunk(2, 1)
    halves = layer.eigenvalues.chunk(2), layer.to_state.weight.chunk(2), (real, -imag)
    return [torch.complex(*pair) for pair in halves]


@both_forms
def test_the_state_space_layer_follows_r2is_formulas_in_complex_numbers(parallel):
    layer = wn.set_fast(scramble(wn.StateSpaceLayer(3, 16)), parallel).double()
    (eigenvalues, b, c), step = complex_parts(layer), layer.log_step.exp()
    inputs, x, half = torch.randn(9, 3).double(), 0, step * eigenvalues / 2
    found, (last,) = layer(inputs)
    for u, y in zip(inputs, found, strict=True):
        x = (1 + half) / (1 - half) * x + step * (b @ (u + 0j)) / (1 - half)
        value, gate = layer.gate(F.gelu((c @ x).real + layer.skip * u)).split(3)
        norm = layer.norm.weight, layer.norm.bias, layer.norm.eps
        assert_close(y, F.layer_norm(u + value * gate.sigmoid(), (3,), *norm))
    assert_close(last, torch.cat((x.real, x.imag)))


@torch.no_grad()
def test_the_state_space_layer_starts_from_eight_copies_of_hippo():
    layer, sides = wn.StateSpaceLayer(64, 128), range(16)
    skew = [[math.copysign(((i + 0.5) * (j + 0.5)) ** 0.5, j - i) for j in sides] for i in sides]
    wanted = torch.linalg.eigvals(torch.tensor(skew).fill_diagonal_(-0.5)).repeat(8)
    eigenvalues, b, c = complex_parts(layer)
    assert_close(eigenvalues.real, wanted.real, atol=1e-4, rtol=0)
    assert_close(eigenvalues.imag.sort().values, wanted.imag.sort().values, atol=1e-4, rtol=1e-4)
    low, high = layer.log_step.exp().aminmax()
    assert 0.001 <= low < 0.002 and 0.05 < high <= 0.1
    assert b.abs().square().mean() == pytest.approx(1 / 64, rel=0.1)
    assert c.abs().square().mean() == pytest.approx(1 / 128, rel=0.1)
    # In another basis the system is real, so every power of it is.
    assert (c @ (eigenvalues[:, None] * b)).imag.abs().max() < 1e-3


@torch.no_grad()
def test_a_retentive_layers_slow_states_hear_an_input_as_its_fast_ones_do():
    layer = wn.StateSpaceLayer(64, 128, retentive=True)
    _, (state,) = layer(torch.randn(256, 1, 64))
    power = state.square().mean(0).view(2, -1).sum(0)[layer.log_step.argsort()]
    assert [x.mean().item() for x in power.chunk(2)] == pytest.approx([1, 1], rel=0.15)


@torch.no_grad()
def test_eigenvalues_that_training_pushed_past_zero_stay_stable():
    layer = wn.StateSpaceLayer(2, 4)
    layer.eigenvalues[:4], layer.log_step[:] = 5.0, math.log(0.1)
    _, (state,) = layer(torch.zeros(1000, 2), carry=(torch.ones(8),))
    assert state.norm() <= math.sqrt(8)


@torch.no_grad()
def test_in_bfloat16_a_thousand_single_steps_carry_what_one_pass_does():
    layer, x, carry = wn.StateSpaceLayer(32, 32).bfloat16(), torch.randn(1, 32).bfloat16(), None
    for _ in range(1000):
        _, carry = layer(x, carry=carry)
    _, (wanted,) = layer.double()(x.double().expand(1000, -1))
    assert (carry[0] - wanted).norm() < 0.005 * wanted.norm()
