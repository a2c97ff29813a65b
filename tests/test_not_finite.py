"""Values that are not finite never spread in silence."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import small
from worldnets.spaces import Discrete, Vector

BAD = pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])


def stepped(**options):
    weights = [nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(2, 2).double())]
    optimizer = wn.LaProp([{"params": [x]} for x in weights], warmup=0, **options)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    return weights, optimizer


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 1e30])
@pytest.mark.parametrize("options", [{"lr": 0.0}, {"lr": 0.1}, {"lr": 0.1, "clip": None}])
def test_a_bad_gradient_changes_no_weight_moment_or_count(bad, options):
    weights, optimizer = stepped(**options)
    before = copy.deepcopy((weights, optimizer.state_dict()["state"]))
    weights[0].grad[1] = bad
    with pytest.warns(RuntimeWarning, match=r"skipped a step \(1 so far\)"):
        optimizer.step()
    assert_close((weights, optimizer.state_dict()["state"]), before, atol=0, rtol=0)
    assert optimizer.skipped == copy.deepcopy(optimizer).skipped == 1


def test_a_step_needs_no_value_on_the_host():
    weight = nn.Parameter(torch.ones(3, device="meta"))
    weight.grad, optimizer = torch.ones_like(weight), wn.LaProp([weight])
    optimizer.step()
    assert optimizer.skipped.is_meta and optimizer.state[weight]["step"].is_meta


@pytest.mark.parametrize("size", [1e-17, 3e-18, 1e-18, 1e-19])
def test_a_tiny_gradient_takes_an_ordinary_step_with_denormals_flushed(size):
    weight = nn.Parameter(torch.zeros(1))
    weight.grad, optimizer = torch.full((1,), size), wn.LaProp([weight], lr=1.0, warmup=0)
    torch.set_flush_denormal(True)
    try:
        for _ in range(5):
            optimizer.step()
    finally:
        torch.set_flush_denormal(False)
    assert weight.item() == pytest.approx(-5 * size / (size + 1e-20), rel=1e-3)


@BAD
@pytest.mark.parametrize("make", [wn.ReturnNorm, lambda: wn.ValueNorm(1)])
def test_statistics_ignore_a_bad_batch(make, bad):
    norm, values = make(), torch.randn(100)
    norm.update(values)
    before, values[3] = copy.deepcopy(norm.state_dict()), bad
    with pytest.warns(RuntimeWarning, match="ignored a batch"):
        norm.update(values)
    assert_close(norm.state_dict(), before, atol=0, rtol=0)


@pytest.mark.slow
def test_more_returns_than_torchs_quantile_takes():
    norm = wn.ReturnNorm(rate=1.0)
    norm.update(torch.linspace(0, 100, 2**24 + 2))
    assert (norm.offset.item(), norm.scale.item()) == pytest.approx((5, 90), rel=1e-5)


@BAD
def test_bad_weights_do_not_replace_a_good_file(bad, tmp_path):
    critic = wn.Critic(4, units=4)
    wn.save(critic, tmp_path / "critic")
    good = (tmp_path / "critic").read_bytes()
    critic.value.mlp.model[0].bias.data[0] = bad
    with pytest.raises(ValueError, match="`value.mlp._model.0.bias` holds NaN or infinite"):
        wn.save(critic, tmp_path / "critic")
    assert (tmp_path / "critic").read_bytes() == good


@pytest.mark.parametrize("space", [Discrete(3), Vector((2,), low=-1, high=1)])
def test_nan_features_are_an_error_when_acting_but_reach_the_gradient_in_a_loss(space):
    model = wn.WorldModel(Vector((2,)), {"push": space}, small("v3"))
    actor = wn.Actor.from_preset(model.config, model.action_space)
    state = model.dynamics.initial(2)
    state.deter[1] = math.nan
    policy = actor.predict(state.features)
    for act in policy.sample, lambda: policy.mode:
        with pytest.raises(ValueError, match="action/push is NaN"):
            act()
    with torch.no_grad():
        dream, actions = model.dynamics.rollout(
            state, lambda state: actor.predict(state.features).sample(), 2
        )
    actor.predict(dream.features).log_prob(actions).sum().backward()
    with pytest.warns(RuntimeWarning, match="skipped"):
        wn.LaProp(actor.parameters()).step()


@pytest.mark.slow
def test_a_long_run_survives_three_faults_and_tells_of_each():
    space, told = Vector((3,)), []
    model = wn.accelerate(wn.WorldModel(space, Discrete(2), small("v3")))
    optimizer = wn.LaProp(model.parameters(), 1e-3, warmup=10)
    replay = wn.SequenceReplay(space, Discrete(2), 1000, seed=0)
    losses = []
    for t in range(504):
        row = {"obs": torch.full((1, 3), t % 4.0), "prev_action": [t % 2], "reward": [0.0]}
        row |= {100: {"obs": [[0, math.inf, 0]]}, 200: {"reward": [math.nan]}}.get(t, {})
        try:
            replay.add(**row, is_first=[t == 0], is_last=[False], is_terminal=[False])
        except ValueError as error:
            told.append(str(error))
        if t >= 4:
            losses.append(model(replay.sample(2, 4)).loss)
            optimizer.zero_grad()
            (losses[-1] * (1e38 if t == 300 else 1)).backward()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                optimizer.step()
            told += [str(warning.message) for warning in caught]
    assert [message.split()[0] for message in told] == ["obs", "reward", "LaProp"]
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert len(losses) == 500 and losses[-1] < losses[0] / 2 and optimizer.skipped == 1
