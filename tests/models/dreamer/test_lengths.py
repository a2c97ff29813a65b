"""A sequence model looks no further back than it has trained to."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import random_batch, scramble, small
from worldnets.run import fit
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


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, *(pytest.param(x, marks=pytest.mark.lengthy) for x in (2, 3))])
def test_so_does_that_of_a_tiny_state_space_by_its_own_recipe(seed):
    torch.manual_seed(seed)
    model = wn.create_model("state_space", Vector(2), TORQUE, reward=False, continuation=False)
    data = swings(64, 200)
    rows = [
        {"obs": x, "prev_action": a} for x, a in zip(data["obs"], data["prev_action"], strict=True)
    ]
    replay = wn.replay.from_episodes(rows, Vector(2), TORQUE, seed=seed)
    fit(wn.accelerate(model), replay, replace(model.recipe, batch_size=16, length=16, updates=500))
    data = swings(512, 140)
    *within, late = (one_step_error(model.eval(), data, steps) for steps in (6, 10, 15, 128))
    early = sum(within) / len(within)  # errors this small differ by half from one step to the next
    print(f"{early:.6f} within a window, {late / early:.2f} times that after 128")
    assert early < 0.05 * data["obs"].diff(dim=1).square().mean() and late < 1.5 * early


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


@pytest.mark.parametrize(
    ("changes", "starts", "goes_on", "fading"),
    [
        ({}, [0, 4], False, 1.4),
        ({}, [0, None], True, 1.4),
        ({}, [0, None], False, 3),
        ({"tiny": True}, [0, None], False, 6),
        ({"core": "min_gru"}, [0, 4], False, 3),
    ],
)
@torch.no_grad()
def test_a_linear_recurrence_fades_over_the_trained_length(changes, starts, goes_on, fading):
    def echo(steps=10):
        """What a change of the first layer's carry leaves after so many steps."""
        dynamics, zeros = model.dynamics, torch.zeros(2, steps, 1)
        start = dynamics.initial(2)
        start.carry[0][1] += 1
        last = dynamics.filter(
            zeros.expand(-1, -1, 8), zeros, zeros[..., 0], start, sample=False
        ).last
        return last.carry[0][1] - last.carry[0][0]

    model = wn.WorldModel(Vector(2), TORQUE, small("state_space", **changes)).double()
    untrained, batch = echo(), random_batch(model, 2, 10)
    batch["is_first"] = torch.tensor([[t == start for t in range(10)] for start in starts])
    with torch.enable_grad():
        model(batch, state=model.initial(2) if goes_on else None).loss.backward()
    assert_close(echo(), untrained * math.exp(-fading), atol=0, rtol=1e-4)


def test_weights_that_were_stored_without_a_fading_keep_theirs_in_training():
    model = wn.create_model("state_space", Vector(2), TORQUE, reward=False, continuation=False)
    model.load_state_dict({k: x for k, x in model.state_dict().items() if "fading" not in k})
    model({name: x[:, 1:] for name, x in swings(2, 6).items()}).loss.backward()
    assert model.dynamics.core.trained_length.fading == 3


@pytest.mark.parametrize("preset", ["v3", "state_space"])
def test_a_stored_state_is_the_one_that_acting_had(preset):
    model = scramble(wn.WorldModel(Vector(2), TORQUE, small(preset)))
    state = model(random_batch(model, 2, 5)).last
    assert_close(model.restore(model.store(state)), state, atol=0, rtol=0)
