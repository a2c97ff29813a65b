import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import scramble


@pytest.mark.parametrize("output", ["two_hot", "symlog_two_hot"])
def test_a_fresh_two_hot_head_predicts_exactly_zero(output):
    head, features = wn.ScalarHead(4, output, units=8), torch.randn(2, 3, 4)
    prediction = head.predict(features)
    assert head(features).shape == (2, 3, 255)
    assert torch.equal(prediction.mean, torch.zeros(2, 3))
    assert_close(prediction.loss(torch.randn(2, 3)), torch.full((2, 3), math.log(255)))


@pytest.mark.parametrize(
    ("output", "mean"), [("two_hot", math.expm1(10) / 2), ("symlog_two_hot", math.expm1(5))]
)
def test_the_two_kinds_of_two_hot_average_in_their_own_space(output, mean):
    head = wn.ScalarHead(4, output, layers=0, bins=5)  # at symexp of -20, -10, 0, 10 and 20
    head.load_state_dict({"mlp._model.0.bias": torch.tensor([0, 0, 1, 1, 0]).log()}, strict=False)
    assert head.predict(torch.zeros(4)).mean.item() == pytest.approx(mean, rel=1e-5)


def test_a_gaussian_head_scores_by_a_unit_normal():
    head, features, target = wn.ScalarHead(4, "gaussian"), torch.randn(5, 4), torch.randn(5)
    prediction = head.predict(features)
    assert_close(prediction.mode, head(features))
    normal = torch.distributions.Normal(head(features), 1)
    assert_close(prediction.loss(target), -normal.log_prob(target))


def test_a_bernoulli_head_takes_soft_targets():
    head, features, target = wn.ScalarHead(4, "bernoulli"), torch.randn(5, 4), torch.rand(5)
    expected = F.binary_cross_entropy_with_logits(head(features), target, reduction="none")
    assert_close(head.predict(features).loss(target), expected)


@pytest.mark.parametrize("output", ["two_hot", "symlog_two_hot", "gaussian", "bernoulli"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_predictions_of_a_half_precision_head_are_float32(output, dtype):
    head = scramble(wn.ScalarHead(4, output, units=8)).to(dtype)
    prediction = head.predict(torch.randn(5, 4, dtype=dtype))
    for value in (prediction.mean, prediction.loss(torch.full((5,), 1e6))):
        assert value.dtype == torch.float32 and value.isfinite().all()


@pytest.mark.parametrize("options", [{"output": "mse"}, {"bins": 1}, {"layers": -1}])
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        wn.ScalarHead(4, **options)


def test_a_tapered_head_stays_near_its_targets_under_muon():
    head, x = wn.ScalarHead(8, units=64, bins=63, taper=1.5), torch.randn(256, 8)
    head.reset_parameters()
    assert not head.predict(x).mean.any()
    optimizer, target = wn.training.Muon(head.parameters(), 3e-3), -x[:, 0].abs().clamp(max=2)
    for _ in range(100):
        optimizer.zero_grad()
        (prediction := head.predict(x)).loss(target).mean().backward()
        optimizer.step()
        assert prediction.mean.abs().max() < 4
    assert (prediction.mean - target).abs().mean() < 0.2
