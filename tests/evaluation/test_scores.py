import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import random_value, scramble, small
from worldnets.evaluation import scores
from worldnets.spaces import Discrete, Image, Vector

OBS = {"arm": {"joints": Vector((2,)), "tool": Discrete([3, 2], start=1)}, "eye": Image((8, 8, 1))}
ACTIONS = Vector((1,), low=-1, high=1)


def add_episode(replay, obs, actions, rewards):
    for t, reward in enumerate(rewards):
        replay.add(
            obs=torch.utils._pytree.tree_map(lambda x, t=t: x[t : t + 1], obs),
            prev_action=actions[t : t + 1],
            reward=[reward],
            is_first=[t == 0],
            is_last=[t == len(rewards) - 1],
            is_terminal=[False],
        )
    return replay


def one_window():
    """An episode of four steps, and one of a single step that counts only toward the mean."""
    replay = wn.SequenceReplay(OBS, ACTIONS, 10)
    joints = torch.tensor([[0.0, 0], [1, 10], [2, 20], [4, 40], [3, 30]])
    tool = torch.tensor([[1, 1], [2, 1], [2, 2], [3, 2], [2, 2]])
    eye = torch.tensor([0, 51, 102, 255, 102]).byte().view(5, 1, 1, 1).expand(5, 8, 8, 1)
    for rows, rewards in (slice(4), [0, 1, 3, 6]), (slice(4, 5), [0]):
        obs = {"arm": {"joints": joints[rows], "tool": tool[rows]}, "eye": eye[rows]}
        add_episode(replay, obs, torch.linspace(-1, 1, 5)[rows, None], rewards)
    return replay


def random_episodes(count=6, length=9):
    replay = wn.SequenceReplay(OBS, ACTIONS, 100, seed=0)
    for _ in range(count):
        values = random_value(OBS, length), random_value(ACTIONS, length), torch.randn(length)
        add_episode(replay, *values)
    return replay


def model_for(obs_space=OBS, **options):
    return scramble(wn.WorldModel(obs_space, ACTIONS, small("v3"), **options), 0.3)


@pytest.mark.parametrize(
    "key, last_value, mean_value",
    [
        ("obs/arm/joints", [(1 + 100) / 2, (9 + 900) / 2], [0, (4 + 400) / 2]),  # mean (2, 20)
        ("obs/arm/tool", [0.5, 1], [0, 0.5]),  # commonest (2, 2)
        ("obs/eye", [0.2**2, 0.8**2], [0, 0.6**2]),  # mean 0.4
        ("reward", [2**2, 5**2], [1, 4**2]),  # mean 2
    ],
)
def test_the_baselines_equal_values_worked_out_by_hand(key, last_value, mean_value):
    errors = wn.evaluate(model_for(), one_window(), context=2, horizon=2, windows=3).errors[key]
    assert errors["last_value"].tolist() == pytest.approx(last_value)
    assert errors["mean_value"].tolist() == pytest.approx(mean_value)


@torch.no_grad()
def test_the_dream_and_the_reconstruction_equal_stepping_by_hand():
    model, replay = model_for(), one_window()
    errors = wn.evaluate(model, replay, context=2, horizon=2, windows=3).errors
    batch = replay.sample(1, 4, within_episode=True)
    start = model(torch.utils._pytree.tree_map(lambda x: x[:, :2], batch), sample=False).last
    dream = model.rssm.imagine(start, batch["prev_action"][:, 2:], sample=False).features
    seen = model(batch, sample=False).states.features[:, 2:]
    for kind, features in ("prediction", dream), ("reconstruction", seen):
        decoded, truth = model.decoder.predict(features), batch["obs"]
        pixels = (decoded["eye"].mean - truth["eye"][:, 2:]) / 255
        missed = decoded["arm"]["tool"].mode != truth["arm"]["tool"][:, 2:]
        reward = model.reward.predict(features).mean - batch["reward"][:, 2:]
        assert_close(errors["obs/eye"][kind], pixels.square().mean((0, 2, 3, 4)))
        assert_close(errors["obs/arm/tool"][kind], missed.float().mean((0, 2)))
        assert_close(errors["reward"][kind], reward[0].square(), rtol=1e-4, atol=0)


@torch.no_grad()
@pytest.mark.parametrize("preset", ["r2dreamer", "transformer", "state_space"])
def test_a_model_without_a_decoder_is_scored_on_rewards_and_its_own_latents(preset):
    config = small(preset, objective="redundancy")
    model, replay = scramble(wn.WorldModel(OBS, ACTIONS, config), 0.3), one_window()
    report = wn.evaluate(model, replay, context=2, horizon=2, windows=3)
    assert list(report.errors) == ["reward", "dynamics"] and "dynamics" in str(report)

    batch = replay.sample(1, 4, within_episode=True)
    start = model(torch.utils._pytree.tree_map(lambda x: x[:, :2], batch), sample=False).last
    dream = model.dynamics.imagine(start, batch["prev_action"][:, 2:], sample=False)
    reward = model.reward.predict(dream.features).mean - batch["reward"][:, 2:]
    assert_close(report.errors["reward"]["prediction"], reward[0].square(), rtol=1e-4, atol=0)
    latents = model(batch, sample=False).states.stoch[0]
    guesses = {
        "prediction": dream.stoch[0],
        "last_value": latents[1],
        "mean_value": latents.mean(0),
    }
    for kind, guess in guesses.items():
        assert_close(report.errors["dynamics"][kind], (guess - latents[2:]).square().mean(-1))


def test_a_decoder_that_is_only_to_look_at_is_scored_beside_them():
    model = wn.WorldModel(OBS, ACTIONS, small("r2dreamer"), decoder=True)
    assert {"obs/eye", "reward", "dynamics"} < set(wn.evaluate(model, one_window(), 2, 2, 1).errors)


class Integrator(nn.Module):
    """A core and a decoder in one: deter sums the actions, and is read as the observation."""

    deter_dim = 1

    def forward(self, deter, stoch, action):
        return deter + action

    def predict(self, features):
        return wn.distributions.Regression(features[..., :1], event_dims=1)


def test_a_perfect_model_is_told_from_one_that_ignores_the_actions():
    replay = wn.SequenceReplay(Vector((1,)), ACTIONS, 800)
    for _ in range(200):
        actions = (2 * torch.randint(2, (4, 1)) - 1.0) * (torch.arange(4)[:, None] > 0)
        add_episode(replay, actions.cumsum(0), actions, [0] * 4)
    model = wn.WorldModel(
        Vector((1,)), ACTIONS, small("v3"), core=Integrator(), decoder=Integrator(), reward=False
    )
    report = wn.evaluate(model, replay, context=1, horizon=3, windows=2000)
    assert list(report.errors) == ["obs"] and not report.errors["obs"]["prediction"].any()
    # A random walk's variance grows by 1 a step, and that between two walks by 2.
    assert report.errors["obs"]["last_value"].tolist() == pytest.approx([1, 2, 3], rel=0.2)
    assert report.errors["obs"]["shuffled_actions"].tolist() == pytest.approx([2, 4, 6], rel=0.2)
    assert "obs beats both baselines (0 of" in str(report) and "uses the actions" in str(report)

    model.rssm.core.forward = lambda deter, stoch, action: deter + 1
    words = str(wn.evaluate(model, replay, context=1, horizon=3))
    assert "does not beat both baselines" in words and "ignores the actions" in words


def test_it_repeats_for_a_seed_and_leaves_everything_as_it_was():
    model, replay = model_for(), random_episodes()
    model.decoder.eval()
    modes, untouched = [m.training for m in model.modules()], copy.deepcopy(replay)
    random_state = torch.get_rng_state()
    first, again, other = (wn.evaluate(model, replay, 2, 3, 8, seed).errors for seed in (0, 0, 1))
    assert_close(first, again, atol=0, rtol=0)
    assert not torch.equal(first["reward"]["last_value"], other["reward"]["last_value"])
    assert modes == [m.training for m in model.modules()]
    assert torch.equal(random_state, torch.get_rng_state())
    assert_close(replay.sample(4, 4), untouched.sample(4, 4))


def test_batches_are_bounded_and_count_every_window(monkeypatch):
    model, sizes = model_for(), []
    wanted = wn.evaluate(model, one_window(), 2, 2, 7).errors
    monkeypatch.setattr(scores, "_BATCH_ROWS", 12)
    model.encoder.register_forward_hook(lambda module, args, y: sizes.append(len(y)))
    assert_close(wn.evaluate(model, one_window(), 2, 2, 7).errors, wanted, rtol=1e-4, atol=1e-6)
    assert sizes == [3, 3, 3, 3, 1, 1]  # the context, and then the rest


def test_the_mean_of_a_large_column_comes_from_a_share_of_its_rows(monkeypatch):
    replay = wn.SequenceReplay(Vector(()), ACTIONS, 400)
    add_episode(replay, torch.arange(400.0) % 2, torch.zeros(400, 1), [0] * 400)
    monkeypatch.setattr(scores, "_MEAN_VALUES", 200)
    mean = scores._mean_value(replay, "obs", Vector(()), np.random.default_rng(0))
    assert mean != 0.5 and mean == pytest.approx(0.5, abs=0.1)


def test_keys_that_are_not_decoded_are_left_out():
    report = wn.evaluate(model_for(encode_only=["eye"], reward=False), random_episodes(), 2, 3, 4)
    assert list(report.errors) == ["obs/arm/joints", "obs/arm/tool"]


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"horizon": 8}, ValueError, "the longest has 9"),
        ({"context": 0}, ValueError, "`context` must be at least 1"),
        ({"replay": {}}, TypeError, "a wn.Model and a SequenceReplay; got WorldModel and dict"),
        ({"model": model_for({"ear": Vector((2,))})}, ValueError, "obs/ear"),
    ],
)
def test_mistakes_are_explained(arguments, error, message):
    defaults = {"model": model_for(), "replay": random_episodes(1), "context": 2, "horizon": 2}
    with pytest.raises(error, match=message):
        wn.evaluate(**defaults | arguments)
