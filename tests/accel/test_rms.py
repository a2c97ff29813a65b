import pytest
import torch
import torch.nn.functional as F

from tests.accel.twins import assert_close
from worldnets.accel.rms import rms_norm


@pytest.mark.parametrize("twice", [False, True])
def test_it_equals_torchs_own_to_the_second_derivative(twice):
    x = torch.randn(3, 700, 17, dtype=torch.float64, requires_grad=True)
    gain = torch.randn(17, dtype=torch.float64, requires_grad=True)
    ours, theirs = rms_norm(x, gain, 1e-4), F.rms_norm(x, (17,), gain, 1e-4)
    assert ours.grad_fn.next_functions[0][0].name() == "_RMSNormBackward"
    results = []
    for y in (ours, theirs):
        grads = torch.autograd.grad(y.sin().sum(), (x, gain), create_graph=twice)
        if twice:
            grads = torch.autograd.grad(sum(grad.square().sum() for grad in grads), (x, gain))
        results.append((y, grads))
    assert_close(*results, 1e-12)
