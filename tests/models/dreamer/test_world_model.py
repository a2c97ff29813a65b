import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import worldnets as wn
from tests.observations.samples import DREAMERS, PRESETS, random_batch, scramble, small
from worldnets.distributions import Regression
from worldnets.models.dreamer.dynamics import GaussianLatent
from worldnets.spaces import Discrete, Image, Vector

OBS = {"image": Image((12, 12, 3)), "arm": {"joints": Vector((2,)), "tool": Discrete(3)}}
ACTIONS = Discrete(4)
LOSSES = ["dynamics", "representation", "reward", "continue"]
OBS_LOSSES = ["obs/arm/joints", "obs/arm/tool", "obs/image"]

both_paths = pytest.mark.parametrize("fast", [False, True], ids=["plain", "fast"])
every_preset = pytest.mark.parametrize("preset", PRESETS)
every_dreamer = pytest.mark.parametrize("preset", DREAMERS)


def build(preset="v3", fast=True, obs=OBS, changes=None, **options):
    model = wn.WorldModel(obs, ACTIONS, small(preset, **changes or {}), **options)
    return wn.set_fast(scramble(model), fast)


@every_dreamer
@both_paths
def test_the_output_is_what_the_parts_give(preset, fast):
    model = build(preset, fast)
    batch = random_batch(model, 2, 3)
    out = model(batch, sample=False)
    embed = model.encoder(batch["obs"])
    filtered = model.rssm.filter(embed, batch["prev_action"], batch["is_first"], sample=False)
    assert_close((out.states, out.last, out.prior, out.posterior), filtered)
    assert_close(out.last, tuple(x[:, -1] for x in out.states))

    assert list(out.losses) == list(model.loss_weights) == LOSSES + OBS_LOSSES
    assert all(x.shape == (2, 3) and x.dtype == torch.float32 for x in out.losses.values())
    features = out.states.features
    assert_close(out.losses["reward"], model.reward.predict(features).loss(batch["reward"]))
    image = model.decoder.predict(features)["image"]
    assert_close(out.losses["obs/image"], image.loss(batch["obs"]["image"]))
    assert_close(out.loss, sum(model.loss_weights[k] * x.mean() for k, x in out.losses.items()))


@pytest.mark.parametrize(
    ("preset", "alive"), [("v1", 0.99), ("v2", 0.999), ("v3_2023", 1), ("v3", 332 / 333)]
)
def test_the_continuation_target(preset, alive):
    model = build(preset)
    batch = random_batch(model, 1, 2) | {"is_terminal": torch.tensor([[0.0, 1.0]])}
    out = model(batch)
    logits, target = model.continuation(out.states.features), torch.tensor([[alive, 0.0]])
    expected = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    assert_close(out.losses["continue"], expected)


class StatedKL(GaussianLatent):
    """A unit prior, and a posterior whose KL from it is half the embedding's square."""

    def prior(self, deter):
        return self.posterior(deter, 0 * deter[..., :1])

    def posterior(self, deter, embed):
        return torch.stack((embed, torch.full_like(embed, math.log(math.expm1(0.9)))), -2)


class Unchanged(nn.Identity):
    output_dim = 1


@both_paths
@pytest.mark.parametrize(
    ("preset", "kls", "expected", "learns"),
    [
        ("v3", [0.5, 3.0], 2.0, [False, True]),
        ("v2", [0.5, 3.0], 1.75, [True, True]),
        ("v2", [0.1, 1.5], 1.0, [False, False]),
    ],
)
def test_the_kl_is_floored_per_step_or_after_the_mean(preset, kls, expected, learns, fast):
    parts = {"encoder": Unchanged(), "latent": StatedKL(16, 1, 1, hidden=4)}
    model = build(preset, fast, Vector(1), {"free_nats": 1.0}, **parts)
    obs = (2 * torch.tensor(kls)).sqrt().reshape(1, 2, 1).requires_grad_()
    losses = model(random_batch(model, 1, 2) | {"obs": obs}).losses
    for name in ("dynamics", "representation"):
        assert losses[name].mean().item() == pytest.approx(expected, rel=1e-5)
    (gradient,) = torch.autograd.grad(losses["representation"].sum(), obs)
    assert gradient.flatten().bool().tolist() == learns


def test_the_mean_that_is_floored_leaves_out_a_step_without_its_observation():
    parts = {"encoder": Unchanged(), "latent": StatedKL(16, 1, 1, hidden=4)}
    model = build("v2", True, Vector(1), {"free_nats": 1.0}, **parts)
    steps = {"obs": torch.tensor([[[1.0], [9.0]]]), "obs_missing": [[False, True]]}
    assert model(random_batch(model, 1, 2) | steps).losses["dynamics"].tolist() == [[1, 0]]


def test_without_its_observation_a_steps_heads_learn_from_what_imagination_gives():
    model = build(obs=Vector(2))
    batch = random_batch(model, 2, 3) | {"is_first": torch.zeros(2, 3)}
    out = model(batch | {"obs_missing": (torch.arange(3) == 2).expand(2, 3)}, sample=False)
    start = model(tree_map(lambda x: x[:, :2], batch), sample=False).last
    features = model.imagine(start, batch["prev_action"][:, 2:], sample=False).features
    wanted = model.reward.predict(features).loss(batch["reward"][:, 2:])
    assert_close(out.losses["reward"][:, 2:], wanted)
    assert not any(out.losses[name][:, 2].any() for name in ("dynamics", "representation", "obs"))


@pytest.mark.parametrize("latent_goals", [True, False])
def test_a_search_to_a_picture_decodes_only_without_latent_goals(latent_goals):
    model = wn.create_model(
        "dreamer_v3", Image((16, 16, 3)), Discrete(2), latent_goals=latent_goals
    )
    planner, calls = wn.CEM(model, horizon=2, candidates=4, elites=2, iterations=1), []
    model.decoder.cnn_decoder.register_forward_hook(lambda *_: calls.append(1))
    planner(model.initial(), goal=model.obs_space.example())
    assert bool(calls) != latent_goals


def test_without_a_decoder_a_goal_costs_as_much_as_it_would_surprise():
    model, goal = build("r2dreamer", obs=Vector(2)), torch.randn(2)
    state = model(random_batch(model, 3, 2)).last
    posterior, prior = (
        torch.distributions.Categorical(logits=logits)
        for logits in model.dynamics.latent(state.deter, model.encoder(goal).expand(3, -1))[::-1]
    )
    wanted = torch.distributions.kl_divergence(posterior, prior).sum(-1)
    assert_close(model.goal_cost(state.features, model.encode_goal(goal)), wanted)


@every_preset
@both_paths
@pytest.mark.parametrize(
    ("loss", "trained", "spared"),
    [("dynamics", "prior_net", "posterior_net"), ("representation", "posterior_net", "prior_net")],
)
def test_each_kl_term_reaches_only_its_own_side(loss, trained, spared, preset, fast):
    model = build(preset, fast, Vector(2), {"free_nats": 0.0})
    # One step, because later priors depend on earlier posteriors through the state.
    model(random_batch(model, 4, 1)).losses[loss].sum().backward()
    assert all(p.grad.any() for p in getattr(model.dynamics.latent, trained).parameters())
    spared = getattr(model.dynamics.latent, spared).parameters()
    assert all(p.grad is None or not p.grad.any() for p in spared)


@both_paths
def test_dreamer_v1s_two_kl_terms_have_the_gradient_of_its_one(fast):
    model = build("v1", fast, Vector(2), {"free_nats": 0.0})
    out, parameters = model(random_batch(model, 2, 3)), list(model.rssm.parameters())
    posterior, prior = (
        torch.distributions.Normal(x[..., 0, :], F.softplus(x[..., 1, :]) + 0.1)
        for x in (out.posterior, out.prior)
    )
    whole = torch.distributions.kl_divergence(posterior, prior).sum(-1).mean()
    split = sum(model.loss_weights[name] * out.losses[name].mean() for name in LOSSES[:2])
    assert_close(*(torch.autograd.grad(x, parameters, retain_graph=True) for x in (split, whole)))


@both_paths
def test_acting_on_numpy_equals_filtering_the_sequence(fast):
    model = build(fast=fast)
    batch = random_batch(model, 1, 4)
    states, state = model(batch, sample=False).states, None
    for t in range(4):
        row = tree_map(lambda x, t=t: x[0, t].numpy(), batch)
        action, is_first = int(row["prev_action"]), bool(row["is_first"])
        state = model.step(row["obs"], action, is_first, state, sample=False)
        assert_close(state[:2], tuple(x[0, t] for x in states))


@both_paths
def test_a_carried_state_joins_two_batches(fast):
    model = build(fast=fast)
    batch = random_batch(model, 2, 5)
    head = model(tree_map(lambda x: x[:, :2], batch), sample=False)
    state = head.last.detach()
    empty = model(tree_map(lambda x: x[:, :0], batch), state=state)
    tail = model(tree_map(lambda x: x[:, 2:], batch), state=empty.last, sample=False)
    assert empty.loss == 0 and not state.deter.requires_grad
    assert_close(tail.losses, {k: x[:, 2:] for k, x in model(batch, sample=False).losses.items()})


@every_preset
@both_paths
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "autocast"])
def test_losses_stay_float32_and_finite_in_low_precision(precision, preset, fast):
    model = build(preset, fast)
    batch = random_batch(model, 2, 3) | {"reward": torch.full((2, 3), 1e5)}
    if precision != "autocast":
        model.to(getattr(torch, precision))
    with torch.autocast("cpu", enabled=precision == "autocast"):
        out = model(batch)
    for loss in (out.loss, *out.losses.values()):
        assert loss.dtype == torch.float32 and loss.isfinite().all()


@both_paths
def test_a_copy_made_in_mid_training_trains_alike(fast):
    model = build(fast=fast)
    batch = random_batch(model, 2, 3)
    model(batch).loss.backward()
    twin, losses = copy.deepcopy(model), []
    for each in (model, twin):
        optimizer = torch.optim.SGD(each.parameters(), 0.01)
        optimizer.zero_grad()
        each(batch, sample=False).loss.backward()
        optimizer.step()
        losses.append(each(batch, sample=False).loss)
    assert twin.rssm.fast is fast and torch.equal(*losses)


def test_heads_can_be_left_out_for_data_without_rewards():
    model = build(obs=Vector(2), reward=False, continuation=False)
    batch = random_batch(model, 2, 3)
    del batch["reward"], batch["is_terminal"]
    assert list(model(batch | {"note": "ignored"}).losses) == ["dynamics", "representation", "obs"]
    assert model.reward is None and model.continuation is None


def test_a_key_can_be_overridden_or_read_without_being_reconstructed():
    model = build(overrides={"arm/tool": Vector((), "int64")}, encode_only=["image"])
    out = model(random_batch(model, 2, 3))
    assert list(out.losses) == LOSSES + OBS_LOSSES[:2]
    assert model.encoder.cnn_keys == ["image"] and model.decoder.cnn_decoder is None
    assert isinstance(model.decoder.predict(out.last.features)["arm"]["tool"], Regression)


def test_loss_weights_can_be_edited():
    model = build()
    model.loss_weights = dict.fromkeys(model.loss_weights, 0) | {"reward": 2}
    out = model(random_batch(model, 2, 3))
    assert_close(out.loss, 2 * out.losses["reward"].mean())
    model.loss_weights["image"] = 2
    with pytest.raises(ValueError, match="`loss_weights` must have the keys"):
        model(model.example_batch())


class OwnCore(nn.Module):
    deter_dim = 6

    def __init__(self, inputs):
        super().__init__()
        self.cell = nn.RNNCell(inputs, 6)

    def forward(self, deter, stoch, action):
        return self.cell(torch.cat((stoch, action), -1), deter)


class OwnDecoder(nn.Linear):
    def predict(self, features):
        return Regression(self(features), event_dims=1)


PARTS = {
    "core": lambda: OwnCore(12 + 4),
    "latent": lambda: GaussianLatent(24, 8, 5, hidden=4),
    "encoder": lambda: wn.ResidualMLP(2, width=7),
    "decoder": lambda: OwnDecoder(16 + 12, 2),
}


@both_paths
@pytest.mark.parametrize("role", PARTS)
def test_a_part_of_ones_own_is_used_and_trained(role, fast):
    part = PARTS[role]()
    model = build("v3", fast, Vector(2), {"free_nats": 0.0}, **{role: part})
    out = model(random_batch(model, 2, 3))
    out.loss.backward()
    assert any(module is part for module in model.modules())
    assert all(parameter.grad.any() for parameter in model.parameters())
    assert model.rssm.imagine(out.last, np.zeros((2, 4), int)).deter.shape[:2] == (2, 4)


def test_an_encoder_of_ones_own_reads_float64_observations():
    model = build(obs=Vector(2, "float64"), encoder=PARTS["encoder"]())
    state = model.step(np.array([0.5, 1.0]), 0, True, sample=False)
    assert_close(state, model.step(torch.tensor([0.5, 1.0]), 0, True, sample=False))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"encoder": nn.Identity()}, AttributeError, "`encoder` needs `output_dim`"),
        ({"decoder": nn.Identity()}, AttributeError, "`decoder` needs `predict`"),
        ({"core": nn.Identity()}, AttributeError, "`core` needs `deter_dim`"),
        ({"latent": GaussianLatent(8, 3, hidden=2)}, ValueError, "embed_dim=8"),
        ({"encode_only": ["arm"]}, ValueError, "encode_only"),
        ({"config": "12m"}, TypeError, "must be a preset"),
    ],
)
def test_bad_construction(options, error, message):
    with pytest.raises(error, match=message):
        wn.WorldModel(Vector(2), ACTIONS, **{"config": small("v3")} | options)


@pytest.mark.parametrize("name", ["obs", "prev_action", "reward", "is_first", "is_terminal"])
def test_a_missing_entry_is_named(name):
    model = build(obs=Vector(2))
    batch = model.example_batch(2, 3)
    del batch[name]
    with pytest.raises(ValueError, match=rf"lacks \['{name}'\]"):
        model(batch)


@pytest.mark.parametrize("name", ["prev_action", "reward", "is_first", "is_terminal"])
def test_a_trailing_axis_is_never_broadcast(name):
    model = build(obs=Vector(2))
    batch = model.example_batch(3, 3)
    with pytest.raises(ValueError, match=rf"{name} has leading dimensions \(3, 3, 1\)"):
        model(batch | {name: batch[name][..., None]})
