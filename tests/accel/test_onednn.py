"""oneDNN's products, here forced onto any CPU and any size."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.accel.twins import assert_close, assert_twins, learn, world_model
from worldnets._base import private
from worldnets.accel import mlp, products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def force(patch):
    """Returns a list that grows with each of oneDNN's products."""
    calls, linear = [], private.onednn_linear
    patch.setattr(private, "onednn_linear", lambda *args: calls.append(1) or linear(*args))
    patch.setattr(private, "_cpu_name", lambda: "AMD")
    patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    patch.setattr(products, "ONEDNN_WORK", 1)
    patch.setattr(mlp, "_LEAN_VALUES", 1)
    return calls


sides = st.sampled_from([1, 7, 64, 130])


@given(st.integers(1, 3), st.sampled_from([64, 99]), sides, sides, st.booleans(), st.booleans())
def test_values_and_two_derivatives_equal_torchs(groups, m, k, n, flip_a, flip_b):
    a = torch.randn(groups, k, m).mT if flip_a else torch.randn(m, groups, k).transpose(0, 1)
    b = torch.randn(groups, n, k).mT if flip_b else torch.randn(groups, k + 2, n)[:, 2:]
    inputs = a.requires_grad_(), b.requires_grad_()

    def results(y):
        first = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        return y, first, torch.autograd.grad(sum(x.square().sum() for x in first), inputs)

    with pytest.MonkeyPatch.context() as patch:
        calls = force(patch)
        assert_close(results(products.library_bmm(a, b)), results(a @ b))
    assert calls


def test_a_world_model_equals_its_plain_twin(path, monkeypatch):
    calls = force(monkeypatch)
    assert_twins(world_model(), path, lambda model: learn(model, 64, 3))
    assert bool(calls) == (path.device == "cpu")


def test_without_the_operator_torchs_own_product_runs(monkeypatch):
    calls, a = force(monkeypatch), torch.randn(1, 64, 64)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert_close(products.library_bmm(a, a), a @ a)
    assert not calls
