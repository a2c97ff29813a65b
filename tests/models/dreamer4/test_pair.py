import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import worldnets as wn
from tests.evaluation.test_scores import ACTIONS, OBS, one_window, random_episodes
from tests.models.dreamer4 import parts
from tests.models.dreamer4.parts import seeded
from tests.observations.samples import random_batch, scramble
from worldnets.models.dreamer4 import Dreamer4, ShortcutDynamics, Tokenizer


@pytest.fixture
def model():
    return scramble(parts.pair(OBS, ACTIONS), 0.3)


@pytest.mark.parametrize("half", ["tokenizer", "dynamics"])
def test_each_loss_trains_all_of_its_own_half_and_nothing_else(model, half):
    model(random_batch(model, 2, 3)).losses[half].mean().backward()
    for name, weight in model.named_parameters():
        assert (weight.grad is not None) == name.startswith(half), name


def test_the_pair_and_each_half_come_back_from_a_file(model, tmp_path):
    model.tokenizer.max_masked, batch = 0.5, random_batch(model, 2, 6)
    model(batch).loss.backward()  # sets the trained lengths
    for name, part in [("pair", model), *model.named_children()]:
        wn.save(part, tmp_path / name)
    halves = Dreamer4(wn.load(tmp_path / "tokenizer"), wn.load(tmp_path / "dynamics"))
    for loaded in wn.load(tmp_path / "pair"), halves:
        assert_close(*(each(batch, generator=seeded()) for each in (loaded, model)), atol=0, rtol=0)
    filled = wn.load(tmp_path / "pair", into=parts.pair(OBS, ACTIONS))
    assert_close(filled.state_dict(), model.state_dict())


def test_numpy_numbers_from_a_sweep_are_saved(tmp_path):
    sizes = {name: np.int64(x) for name, x in parts.SIZES.items()} | {"soft_cap": np.float32(9)}
    two, half = np.int32(2), np.float32(0.5)
    tokenizer = Tokenizer(OBS, two, two, patch=two, max_masked=half, **sizes)
    options = {"registers": two, "max_steps": two, "context_noise": half}
    model = Dreamer4(tokenizer, ShortcutDynamics(ACTIONS, two, two, **options, **sizes))
    wn.save(model, tmp_path / "pair")
    assert wn.load(tmp_path / "pair").dynamics.arguments == model.dynamics.arguments


@pytest.mark.parametrize("kind", [Tokenizer, ShortcutDynamics])
def test_a_setting_left_at_its_default_is_checked_like_any_other(kind, tmp_path):
    wn.save(kind(ACTIONS, width=16), tmp_path / "part")
    wn.load(tmp_path / "part", into=kind(ACTIONS, width=16, window=64))
    with pytest.raises(ValueError, match="its `window` is 8, but the file's is 64"):
        wn.load(tmp_path / "part", into=kind(ACTIONS, width=16, window=8))


def test_its_summary_has_both_halves_and_every_weight(model):
    table = wn.summary(model)
    rows = {row.var_name: row.output_size for row in table.summary_list if row.depth == 1}
    assert list(rows) == ["tokenizer", "dynamics"] and rows["tokenizer"] == [1, 16]
    (last,) = {row for row in table.summary_list if row.module is model.dynamics.narrow}
    assert last.output_size == [1, 2 * 16, 2, 3]  # each frame as past, and as noisy
    assert table.total_params == sum(weight.numel() for weight in model.parameters())


@torch.no_grad()
def test_evaluation_equals_encoding_imagining_and_decoding_by_hand(model):
    before = torch.get_rng_state()
    errors = wn.evaluate(model, one_window(), context=2, horizon=2, windows=1, seed=5).errors
    assert list(errors) == ["obs/arm/joints", "obs/arm/tool", "obs/eye"]
    assert model.training and torch.get_rng_state().equal(before)

    batch = one_window().sample(1, 4, within_episode=True)
    latents, actions = model.tokenizer.encode(batch["obs"])[0], batch["prev_action"]
    seen = latents[:, :2], actions[:, :2], batch["is_first"][:, :2]
    carry = model.dynamics.observe(*seen, sample=False)
    dream, _ = model.dynamics.imagine(carry, actions[:, 2:], sample=False)
    for kind, z in ("reconstruction", latents), ("prediction", torch.cat((seen[0], dream), 1)):
        alone = model.tokenizer.decode(z, torch.ones(1, 4))[0]
        pixels = (alone["eye"].mean - batch["obs"]["eye"])[0, 2:] / 255
        assert_close(errors["obs/eye"][kind], pixels.square().mean((1, 2, 3)))


def test_its_pictures_show_the_truth_and_a_row_for_each_plan(model):
    report = wn.evaluate(model, one_window(), 2, 2, 1)
    assert (np.asarray(report.draw()) == 102).all(-1).sum() >= 128 * 128
    assert len(report.draw(animated=True).pixels) == 4
    start, left = random_episodes(1).sample(1, 2), -torch.ones(1, 3, 1)
    same, different = (
        wn.evaluation.what_if(model, start, {"a": left, "b": b}).pixels for b in (left, -left)
    )
    changed = np.flatnonzero((same != different).any((1, 2)))
    assert len(changed) and changed.min() > len(same) - 160  # only the last row of frames


def test_mistakes_are_explained(model):
    with pytest.raises(ValueError, match=r"\*tokenizer.latent_shape"):
        Dreamer4(model.tokenizer, ShortcutDynamics(ACTIONS, width=16))
    with pytest.raises(TypeError, match="got ShortcutDynamics and Tokenizer"):
        Dreamer4(model.dynamics, model.tokenizer)
    with pytest.raises(ValueError, match=r"lacks \['prev_action'\]"):
        model({"obs": None, "is_first": None})


def test_its_losses_are_those_of_its_halves_and_heads():
    model = scramble(Dreamer4(parts.tokenizer(), parts.dynamics(), reward=True, continuation=True))
    batch = random_batch(model, 2, 5)
    out, first = model(batch, sample=False), batch["is_first"]
    latents, _ = model.tokenizer.encode(batch["obs"], first)
    seen = model.observe(batch["obs"], batch["prev_action"], first, sample=False)
    wanted = {
        "tokenizer": model.tokenizer(batch["obs"], first, sample=False),
        "dynamics": model.dynamics(latents, batch["prev_action"], first, sample=False),
        "reward": model.reward.predict(seen.features).loss(batch["reward"]),
        "continue": -torch.where(batch["is_terminal"], 1 - seen.alive, seen.alive).log(),
    }
    assert_close((out.losses, out.last), (wanted, seen.last))
    weights = 1, 1, 0.01, 0.01
    assert_close(out.loss, sum(w * x.mean() for w, x in zip(weights, wanted.values(), strict=True)))


def test_a_frozen_tokenizer_keeps_its_reach_while_the_dynamics_train_on_longer_windows(model):
    obs = random_batch(model, 2, 6)["obs"]
    model(random_batch(model, 2, 2)).loss.backward()
    before, _ = model.tokenizer.requires_grad_(False).encode(obs)
    model(random_batch(model, 2, 6)).loss.backward()
    assert_close(model.tokenizer.encode(obs)[0], before)
    assert (model.tokenizer.trained_length.steps, model.dynamics.trained_length.steps) == (2, 6)


def test_a_goal_costs_the_squared_distance_to_its_latents(model):
    batch = random_batch(model, 2, 3)
    goal = tree_map(lambda x: x[0, 0], batch["obs"])
    latents, _ = model.tokenizer.encode(batch["obs"], batch["is_first"])
    features = model.observe(batch["obs"], batch["prev_action"], batch["is_first"]).features
    wanted = (latents - latents[0, 0]).square().sum((-2, -1))
    assert_close(model.goal_cost(features, model.encode_goal(goal)), wanted)
