import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import random_batch, scramble, small
from worldnets.objectives import Disagreement, InfoNCE, RedundancyReduction, SIGReg
from worldnets.objectives.context import blank_context
from worldnets.spaces import Discrete, Vector


def context_of(features, embed):
    return blank_context(features, embed, features)


def projected(kind):
    """The objective, its context, and the rows that it compares."""
    objective = kind(5, 3).double()
    features, embed = (torch.randn(2, 6, n).double().requires_grad_() for n in (5, 3))
    rows = features.view(12, 5) @ objective.projection.weight.T, embed.view(12, 3)
    return objective, context_of(features, embed), *rows


def test_redundancy_reduction_equals_a_sum_over_correlation_coefficients():
    objective, context, p, q = projected(RedundancyReduction)
    c = torch.corrcoef(torch.cat((p, q), 1).T)[:3, 3:] * 11 / 12
    terms = [
        (c[i, j] - 1) ** 2 if i == j else 5e-4 * c[i, j] ** 2 for i in range(3) for j in range(3)
    ]
    assert_close(objective(context), sum(terms))


def test_a_perfect_projection_of_uncorrelated_columns_leaves_only_the_unbiased_deviation():
    objective, x = RedundancyReduction(2, 2), torch.tensor([[[1.0, 1], [1, -1], [-1, 1], [-1, -1]]])
    objective.projection.weight.data = torch.eye(2)
    assert objective(context_of(x, x)).item() == pytest.approx(2 * (3 / 4 - 1) ** 2)


@pytest.mark.parametrize("lead", [(1, 1), (2, 3)])
def test_redundancy_reduction_survives_columns_that_do_not_vary(lead):
    objective, features = RedundancyReduction(2, 3), torch.zeros(*lead, 2, requires_grad=True)
    loss = objective(context_of(features, torch.ones(*lead, 3)))
    loss.backward()
    assert loss == 3 and features.grad.isfinite().all()


def test_infonce_is_torchs_cross_entropy_with_diagonal_labels():
    objective, context, p, q = projected(InfoNCE)
    assert_close(objective(context), F.cross_entropy(p @ q.T, torch.arange(12)))


@pytest.mark.parametrize("kind", [RedundancyReduction, InfoNCE])
def test_the_embedding_is_a_fixed_target_of_the_right_width(kind):
    objective, context, *_ = projected(kind)
    objective(context).backward()
    assert context.embed.grad is None and context.features.grad.all()
    with pytest.raises(ValueError, match=r"an embedding of shape \(..., 3\)"):
        objective(context._replace(embed=context.features))


def test_sigreg_equals_its_sum_over_knots():
    embed = torch.randn(5, 2, 3).double()
    directions = torch.randn(3, 4, generator=torch.Generator().manual_seed(1), dtype=embed.dtype)
    s, wanted = embed @ (directions / directions.norm(dim=0)), 0
    for knot in range(17):
        t = 3 * knot / 16
        phi, weight = math.exp(-(t**2) / 2), 3 / 16 if knot in (0, 16) else 3 / 8
        wanted += 5 * weight * phi * ((1j * t * s).exp().mean(0) - phi).abs().square().mean()
    context = context_of(embed, embed)._replace(generator=torch.Generator().manual_seed(1))
    assert_close(SIGReg(4)(context), wanted)


def test_sigreg_is_about_one_for_normal_embeddings_and_grows_with_a_collapsed_batch():
    normal, collapsed = torch.randn(32, 64, 16), torch.zeros(32, 1, 16)
    assert SIGReg(16)(context_of(normal, normal)).item() == pytest.approx(1.05, abs=0.1)
    assert SIGReg()(context_of(collapsed, collapsed)).item() == pytest.approx(0.40 * 32, rel=0.01)


@pytest.mark.parametrize("lead", [(0, 3), (2, 0)])
def test_an_empty_batch_has_a_loss_of_zero(lead):
    objectives = {
        "sigreg": SIGReg(4),
        "nce": InfoNCE(28, 8),
        "new": Disagreement(28, 12, Vector(1)),
    }
    model = wn.WorldModel(Vector(2), Vector(1), small("r2dreamer"), objectives=objectives)
    out = model(random_batch(model, *lead))
    assert out.loss == 0 and all(loss.isfinite().all() for loss in out.losses.values())


@pytest.mark.parametrize("objective, weight", [("redundancy", 0.05), ("infonce", 1)])
def test_a_preset_without_a_decoder_trains_its_encoder_through_the_features(objective, weight):
    config = small("r2dreamer", objective=objective)
    model = wn.WorldModel(Vector(2), Discrete(2), config, objectives={"sigreg": SIGReg(4)})
    assert model.decoder is None
    assert list(model.loss_weights.items())[-2:] == [(objective, weight), ("sigreg", 0.09)]
    model(random_batch(model, 3, 4)).losses[objective].backward()
    assert all(p.grad.any() for p in model.encoder.parameters())


def test_a_decoder_beside_it_is_only_to_look_at():
    model = wn.WorldModel(Vector(2), Discrete(2), small("r2dreamer"), decoder=True)
    model(random_batch(model, 3, 4)).losses["obs"].sum().backward()
    for name, weight in model.named_parameters():
        assert (weight.grad is not None) == name.startswith("decoder."), name


def explorer():
    ensemble = scramble(Disagreement(28, 12, Discrete(3), members=3, hidden_sizes=[5]))
    return wn.WorldModel(
        Vector(2), Discrete(3), small("v3"), objectives={"new": ensemble}
    ), ensemble


def test_disagreement_predicts_each_latent_from_the_state_and_the_action_before_it():
    model, objective = explorer()
    batch = random_batch(model, 1, 5) | {"is_first": torch.arange(5)[None] == 3}
    out, wanted = model(batch), torch.zeros(1, 5)
    for t in (1, 2, 4):
        action = torch.eye(3)[batch["prev_action"][0, t]]
        guesses = objective.ensemble(torch.cat((out.states.features[0, t - 1], action)))
        wanted[0, t] = sum(guess.dist(out.states.stoch[0, t]) ** 2 for guess in guesses) / 3
    assert_close(out.losses["new"], wanted)
    out.losses["new"].sum().backward()
    for name, weight in model.named_parameters():
        assert (weight.grad is not None) == name.startswith("objectives.new."), name


@torch.no_grad()
def test_its_reward_is_the_members_deviation_averaged_over_dimensions():
    _, objective = explorer()
    features, actions = torch.randn(4, 28), torch.tensor([2, 0, 1])
    guesses = objective.ensemble(torch.cat((features[:3], torch.eye(3)[actions]), -1)).numpy()
    wanted = [0, *guesses.std(0).mean(-1).tolist()]
    assert objective.reward(features, actions).tolist() == pytest.approx(wanted, rel=1e-5)
    with pytest.raises(ValueError, match="one step more than `actions`"):
        objective.reward(features[:3], actions)
    with pytest.raises(ValueError, match=r"features of shape \(..., 28\)"):
        objective.reward(features[:, :5], actions)


@pytest.mark.parametrize("kind", [RedundancyReduction, InfoNCE, SIGReg])
def test_a_step_without_its_observation_counts_as_absent(kind):
    def loss(features, embed, **batch):
        context = context_of(features, embed)
        generator = torch.Generator().manual_seed(0)
        return objective(context._replace(batch=context.batch | batch, generator=generator))

    objective = SIGReg(4) if kind is SIGReg else kind(5, 3)
    features, embed = torch.randn(6, 2, 5), torch.randn(6, 2, 3)
    missing = (torch.arange(6) >= 4)[:, None].expand(6, 2)
    assert_close(loss(features, embed, obs_missing=missing), loss(features[:4], embed[:4]))
