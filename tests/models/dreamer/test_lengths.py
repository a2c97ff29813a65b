"""A sequence model looks no further back than it has trained to."""

import math

import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import random_batch, scramble, small
from worldnets.spaces import Vector

TORQUE = Vector(1, low=-1, high=1)
SIZES = {"units": 32, "hidden": 32, "deter": 32, "stoch": 8, "classes": 8, "obs_weight": 30.0}
SIZES |= {"encoder_layers": 1, "decoder_layers": 1, "prior_layers": 1}
CORES = {"transformer": {"heads": 2, "kv_heads": 1}, "state_space": {"state_size": 16}}


def swings(count, length):
    """A pendulum under random torques. Its speed is hidden, so it takes two frames to predict."""
    angle, speed, frames = math.pi * (2 * torch.rand(count) - 1), torch.randn(count), []
    torques = 2 * torch.rand(count, length, 1) - 1
    for torque in torques[..., 0].unbind(1):
        speed = 0.9 * speed + 0.5 * torque - 0.3 * angle.sin()
        angle = angle + 0.3 * speed
        frames.append(torch.stack((angle.cos(), angle.sin()), -1))
    first = (torch.arange(length) == 0).expand(count, -1)
    return {"obs": torch.stack(frames, 1), "prev_action": torques, "is_first": first}


def trained(config, length, updates=500):
    model = wn.accelerate(
        wn.WorldModel(Vector(2), TORQUE, config, reward=False, continuation=False)
    )
    data, optimizer = swings(256, 200), torch.optim.Adam(model.parameters(), fused=True)
    for done in range(updates):
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 2 * (1 - done / updates))
        rows, starts = (torch.randint(n, (256 // length, 1)) for n in (256, 200 - length))
        optimizer.zero_grad()
        model(
            {name: x[rows, starts + torch.arange(length)] for name, x in data.items()}
        ).loss.backward()
        optimizer.step()
    return model


@torch.no_grad()
def one_step_error(model, data, context):
    last = model({name: x[:, -1 - context : -1] for name, x in data.items()}, sample=False).last
    ahead = model.dynamics.imagine(last, data["prev_action"][:, -1:], sample=False)
    return (model.decoder.predict(ahead.features).mean - data["obs"][:, -1:]).square().mean().item()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.lengthy) for x in (1, 2))])
@pytest.mark.parametrize("length", [8, 16])
@pytest.mark.parametrize("preset", CORES)
def test_the_error_stays_level_far_past_the_trained_length(preset, length, seed):
    torch.manual_seed(seed)
    model = trained(getattr(wn.presets, preset)("1m", **SIZES | CORES[preset]), length)
    data = swings(512, 140)
    early, late = (one_step_error(model, data, context) for context in (6, 128))
    unchanged = (data["obs"][:, -1] - data["obs"][:, -2]).square().mean().item()
    print(f"{early:.4f} after 6 steps, {late / early:.2f} times that after 128")
    assert early < 0.8 * unchanged and late < 1.5 * early


def steps_read(model, length):
    """How many earlier observations reach the last deter of a sequence."""
    embed, rest = torch.randn(1, length, 8, requires_grad=True), torch.zeros(1, length, 1)
    model.eval().dynamics.filter(embed, rest, rest[..., 0]).states.deter[0, -1, 0].backward()
    return embed.grad.any(-1).sum().item()


def transformer():
    config = small("transformer", core_layers=1, window=12)
    return scramble(wn.WorldModel(Vector(2), TORQUE, config))


@pytest.mark.parametrize("lengths, reach", [((), 12), ((8,), 4), ((4, 10, 6), 5), ((13,), 12)])
def test_attention_reaches_over_half_of_the_longest_window_unless_that_fills_its_own(
    lengths, reach
):
    model = transformer()
    for length in lengths:
        model(random_batch(model, 1, length)).loss.backward()
    assert steps_read(model, 30) == reach


def test_dynamics_that_train_alone_count_their_windows_too():
    model = transformer()
    model.dynamics(
        torch.zeros(1, 6, 8), torch.zeros(1, 6, 1), torch.zeros(1, 6)
    ).prior.sum().backward()
    assert steps_read(model, 30) == 3


def test_only_training_counts_and_the_count_is_saved(tmp_path):
    model = transformer()
    model(random_batch(model, 1, 6)).loss.backward()
    long = random_batch(model, 1, 20)
    model.observe(long["obs"], long["prev_action"], long["is_first"])
    for spared in torch.no_grad(), wn.frozen(model):
        with spared:
            model(long)
    wn.explain(model, long)
    model.eval()(long).loss.backward()
    model.requires_grad_(False).train()(long)
    wn.save(model, tmp_path / "model")
    assert steps_read(model, 30) == steps_read(wn.load(tmp_path / "model"), 30) == 3


@pytest.mark.parametrize(("core", "fading"), [("state_space", 1.4), ("min_gru", 3)])
@torch.no_grad()
def test_a_linear_recurrence_fades_over_the_trained_length(core, fading):
    def echo(steps=10):
        """What a change of the first layer's carry leaves after so many steps."""
        dynamics, zeros = model.dynamics, torch.zeros(2, steps, 1)
        start = dynamics.initial(2)
        start.carry[0][1] += 1
        last = dynamics.filter(
            zeros.expand(-1, -1, 8), zeros, zeros[..., 0], start, sample=False
        ).last
        return last.carry[0][1] - last.carry[0][0]

    model = wn.WorldModel(Vector(2), TORQUE, small("state_space", core=core)).double()
    untrained = echo()
    with torch.enable_grad():
        model(random_batch(model, 1, 10)).loss.backward()
    assert_close(echo(), untrained * math.exp(-fading), atol=0, rtol=1e-4)


@pytest.mark.parametrize("preset", ["v3", "state_space"])
def test_a_stored_state_is_the_one_that_acting_had(preset):
    model = scramble(wn.WorldModel(Vector(2), TORQUE, small(preset)))
    state = model(random_batch(model, 2, 5)).last
    assert_close(model.restore(model.store(state)), state, atol=0, rtol=0)
