import importlib
from pathlib import Path

import pytest
import torch


@pytest.fixture
def muon(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("muon")


@pytest.mark.parametrize("shape", [(1, 8, 40), (3, 40, 8), (2, 16, 16), (1, 1, 5)])
def test_each_singular_value_goes_through_the_quintic_five_times(muon, shape):
    torch.manual_seed(0)
    x = torch.randn(shape) + 3
    left, values, right = torch.linalg.svd(x.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = (left * values[:, None] @ right).float()
    torch.testing.assert_close(muon.orthogonalize(x), expected, atol=5e-3, rtol=0)


def test_a_weight_without_a_gradient_or_with_a_zero_one_stays(muon):
    weights = [torch.nn.Parameter(torch.ones(4, 2, 3, 3)) for _ in range(3)]
    weights[1].grad, weights[2].grad = torch.zeros(4, 2, 3, 3), torch.ones(4, 2, 3, 3)
    muon.Muon(weights).step()
    assert [bool((weight == 1).all()) for weight in weights] == [True, True, False]
    assert (weights[2] < 1).all()
