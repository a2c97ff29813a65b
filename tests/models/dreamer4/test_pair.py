import numpy as np
import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from tests.evaluation.test_scores import ACTIONS, OBS, one_window, random_episodes
from tests.models.dreamer4 import parts
from tests.models.dreamer4.parts import seeded
from tests.observations.samples import random_batch, scramble
from worldnets.dreamer4 import Dreamer4, ShortcutDynamics, Tokenizer


@pytest.fixture
def model():
    return scramble(parts.pair(OBS, ACTIONS), 0.3)


@pytest.mark.parametrize("half", ["tokenizer", "dynamics"])
def test_each_loss_trains_all_of_its_own_half_and_nothing_else(model, half):
    model(random_batch(model, 2, 3))[half].mean().backward()
    for name, weight in model.named_parameters():
        assert (weight.grad is not None) == name.startswith(half), name


def test_the_pair_and_each_half_come_back_from_a_file(model, tmp_path):
    model.tokenizer.max_masked, batch = 0.5, random_batch(model, 2, 6)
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
    assert rows == {"tokenizer": [1, 1], "dynamics": [1, 1]}
    assert table.total_params == sum(weight.numel() for weight in model.parameters())


@torch.no_grad()
def test_evaluation_equals_encoding_sampling_and_decoding_by_hand(model):
    before = torch.get_rng_state()
    errors = wn.evaluate(model, one_window(), context=2, horizon=2, windows=1, seed=5).errors
    assert list(errors) == ["obs/arm/joints", "obs/arm/tool", "obs/eye"]
    assert model.training and torch.get_rng_state().equal(before)

    batch = one_window().sample(1, 4, within_episode=True)
    latents, actions = model.tokenizer.encode(batch["obs"])[0], batch["prev_action"]
    seen = latents[:, :2], actions[:, :2], batch["is_first"][:, :2]
    carry = model.dynamics.observe(*seen, generator=seeded(5))
    dream, _ = model.dynamics.imagine(carry, actions[:, 2:], 4, generator=seeded(6))
    for kind, z in ("reconstruction", latents), ("prediction", torch.cat((seen[0], dream), 1)):
        pixels = (model.tokenizer.decode(z)[0]["eye"].mean - batch["obs"]["eye"])[0, 2:] / 255
        assert_close(errors["obs/eye"][kind], pixels.square().mean((1, 2, 3)))
    # One window borrows its own actions, and both dreams have the same noise.
    assert_close(errors["obs/eye"]["shuffled_actions"], errors["obs/eye"]["prediction"])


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
