"""What a CPU can show of the code that only CUDA or Apple's MPS runs."""

import numpy as np
import torch
from torch.testing import assert_close

from worldnets._base import private
from worldnets.distributions.draws import draw_index, mixed_probs
from worldnets.distributions.policy import _log_ndtr
from worldnets.spaces.values import as_tensor


def test_a_device_assertion_has_a_message_that_cuda_takes(monkeypatch):
    messages = []
    monkeypatch.setattr(torch, "_assert_async", lambda condition, text: messages.append(text))
    private.assert_on_device(torch.tensor(True), 'Größe "' * 100)
    assert len(messages[0].encode()) < 255 and '"' not in messages[0]


def test_a_masked_class_is_not_drawn_when_a_parallel_sum_rises_at_it(monkeypatch):
    rising = torch.tensor([0.5, 0.5001, 1.0, 1.0001]).expand(3, 4)
    monkeypatch.setattr(torch.Tensor, "cumsum", lambda x, dim: rising)
    probs = torch.tensor([0.5, 0, 0.5, 0]).expand(3, 4)
    assert draw_index(probs, torch.tensor([0, 0.49995, 0.9])).tolist() == [2, 2, 0]


def test_float64_is_narrowed_before_it_moves_to_mps(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda x, device: x)
    assert as_tensor(np.zeros(2), "mps").dtype == torch.float32
    assert as_tensor(np.zeros(2), "cpu").dtype == torch.float64


def test_the_normal_tail_for_mps_equals_torchs():
    z = torch.linspace(-60, 8, 500, requires_grad=True)
    found, wanted = _log_ndtr(z), torch.special.log_ndtr(z.double()).float()
    assert_close(found, wanted, rtol=1e-5, atol=1e-6)
    slopes = (torch.autograd.grad(y.sum(), z) for y in (found, wanted))
    assert_close(*slopes, rtol=1e-3, atol=1e-6)


def test_few_classes_have_the_probabilities_that_other_devices_give():
    logits = torch.randn(3, 5, 4, requires_grad=True)
    found, wanted = mixed_probs(logits, 0), logits.softmax(-1)
    assert_close(found, wanted, check_stride=True)
    assert_close(*(torch.autograd.grad(y.square().sum(), logits) for y in (found, wanted)))
