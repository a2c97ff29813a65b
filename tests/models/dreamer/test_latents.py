import pytest
import torch
import torch.nn.functional as F
from torch import distributions as td
from torch.testing import assert_close

from worldnets.models.dreamer.dynamics import CategoricalLatent, GaussianLatent


def draws(latent, params, count):
    noise = latent.noise((count,), device="cpu", dtype=torch.float32)
    return latent.draw(params.expand(count, *params.shape), noise)


def test_categorical_draws_are_one_hot_with_the_mixed_frequencies():
    latent = CategoricalLatent(4, 4, groups=2, classes=3, unimix=0.3)
    logits = torch.tensor([[100.0, -100.0, -100.0], [0.0, 1.0, 2.0]])
    drawn = draws(latent, logits, 20_000).unflatten(1, (2, 3))
    assert set(drawn.unique().tolist()) == {0, 1} and (drawn.sum(2) == 1).all()
    assert_close(drawn.mean(0), 0.7 * logits.softmax(1) + 0.1, atol=0.015, rtol=0)


@pytest.mark.parametrize("noise", [None, torch.tensor([0.1, 0.9])])
def test_a_categorical_draw_has_the_gradient_of_its_probabilities(noise):
    latent, logits, weights = CategoricalLatent(4, 4, 2, 3), torch.randn(2, 3), torch.randn(6)
    ours = torch.func.grad(lambda x: latent.draw(x, noise) @ weights)(logits)
    assert_close(ours, torch.func.grad(lambda x: 0.99 * x.softmax(1).flatten() @ weights)(logits))
    assert torch.equal(latent.draw(logits, None), torch.eye(3)[logits.argmax(1)].flatten())


def test_categorical_kl_is_between_the_mixtures_and_summed_over_groups():
    latent, logits = CategoricalLatent(4, 4, 2, 3), 5 * torch.randn(2, 7, 2, 3)
    p, q = (td.Categorical(0.99 * x.softmax(-1) + 0.01 / 3) for x in logits)
    ours = latent.distribution(logits[0]).kl(latent.distribution(logits[1]))
    assert_close(ours, td.kl_divergence(p, q).sum(1))


def test_gaussian_draws_and_kl():
    latent, params = GaussianLatent(4, 4, 3), torch.randn(2, 2, 3)
    p, q = (td.Normal(mean, F.softplus(spread) + 0.1) for mean, spread in params)
    drawn = draws(latent, params[0], 20_000)
    assert_close((drawn.mean(0), drawn.std(0)), (p.mean, p.stddev), atol=0.04, rtol=0)
    assert torch.equal(latent.draw(params[0], None), p.mean)
    ours = latent.distribution(params[0]).kl(latent.distribution(params[1]))
    assert_close(ours, td.kl_divergence(p, q).sum())


def test_unimix_is_a_share():
    with pytest.raises(ValueError, match="unimix"):
        CategoricalLatent(4, 4, unimix=2)
