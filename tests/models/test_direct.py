"""The families that predict observations themselves."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import scramble
from worldnets.run import fit
from worldnets.spaces import Discrete, Image, Vector
from worldnets.testing import random_batch

CAMERAS = {"top": Image((17, 22, 3)), "depth": Image((2, 9, 9), "float32", "CHW"), "arm": Vector(2)}


@pytest.mark.parametrize("name", ["pets", "flow", "diamond"])
@torch.no_grad()
def test_decoding_undoes_observing_for_every_kind_of_key(name):
    space = {
        "eye": Image((3, 6, 8)),
        "mask": Image((4, 4), bool),
        "tool": Discrete([3, 2], start=1),
    }
    model = wn.create_model(name, space | {"arm": Vector((2, 2), mean=5, std=3)}, Discrete(2))
    batch = random_batch(model)
    features = model.observe(batch["obs"], batch["prev_action"], batch["is_first"]).features
    assert_close({key: x.mode for key, x in model.decode(features).items()}, batch["obs"])


@pytest.mark.parametrize("name", ["flow", "diamond"])
@torch.no_grad()
def test_frames_stay_bounded_over_100_steps_of_unseen_actions(name):
    model = scramble(wn.create_model(name, CAMERAS, Vector(2), channels=(4, 8), width=8)).eval()
    state = model.step(model.obs_space.example(), torch.zeros(2), True)
    decoded = model.decode(model.imagine(state, 1e6 * torch.randn(100, 2)).features)
    assert decoded["top"].mean.min() + 1e-3 >= 0 and decoded["top"].mean.max() <= 255.001
    assert decoded["depth"].mean.isfinite().all() and decoded["arm"].mean.abs().max() <= 10


def test_pets_learns_the_mean_and_the_noise_and_doubts_what_it_has_not_seen():
    rng = np.random.default_rng(0)
    moves = rng.uniform(-1, 1, (60, 20, 1))
    places = (0.5 * moves + 0.1 * rng.normal(size=moves.shape)).cumsum(1)
    steps = zip(places, moves, strict=True)
    replay = wn.replay.from_episodes(
        [{"obs": x, "prev_action": a, "reward": 3 * a[:, 0]} for x, a in steps], seed=0
    )
    model = wn.create_model("pets", replay.obs_space, replay.action_space, width=32, layers=2)
    fit(model, replay, dataclasses.replace(model.recipe, updates=250))
    with torch.no_grad():
        near, far = (
            model.step(torch.full((999, 1), x), torch.zeros(999, 1), [True] * 999)
            for x in (0.0, 9.0)
        )
        drawn, doubted = (model.imagine(x, torch.full((999, 1, 1), 0.6)) for x in (near, far))
    assert drawn.features.mean() == pytest.approx(0.3, abs=0.04)
    assert drawn.features.std() == pytest.approx(0.1, abs=0.03)
    assert drawn.reward.mean() == pytest.approx(1.8, abs=0.15)
    assert doubted.doubt.mean() > 3 * drawn.doubt.mean()


def test_pets_refuses_a_camera():
    with pytest.raises(ValueError, match="at most 1,024 values.*flow"):
        wn.create_model("pets", Image((64, 64, 3)), Discrete(2))


@pytest.mark.slow
def test_flow_learns_to_move_a_square():
    rng, episodes = np.random.default_rng(0), []
    for _ in range(60):
        moves = rng.integers(-1, 2, (8, 2))
        frame = np.zeros((16, 16, 3), np.uint8)
        frame[6:10, 6:10] = rng.integers(100, 255, 3)
        frames = [np.roll(frame, place, (0, 1)) for place in moves.cumsum(0)]
        episodes.append({"obs": np.stack(frames), "prev_action": moves.astype(np.float32)})
    train, held_out = wn.replay.EpisodeFolder(episodes).split(0.2, seed=0)
    model = wn.create_model(
        "flow", train.obs_space, train.action_space, reward=False, continuation=False
    )
    fit(model, train, dataclasses.replace(model.recipe, updates=250, length=4))
    assert wn.evaluate(model, held_out, 2, 4).ratio("obs") < 0.4


def test_a_keypoint_finds_where_the_action_points():
    from worldnets.layers.conditioning import pixel_grid
    from worldnets.models.flow.keypoints import Keypoints

    points, frames = Keypoints(2, 2), torch.zeros(32, 1, 16, 16)
    optimizer = torch.optim.Adam(points.parameters(), 0.02)
    for _ in range(150):
        actions = torch.rand(32, 2) - 0.5
        distances = (pixel_grid(frames) + actions[..., None, None]).norm(dim=1, keepdim=True)
        optimizer.zero_grad()
        points.loss(spots := points(actions, frames), (distances < 0.12).float()).mean().backward()
        optimizer.step()
    found = distances.flatten(1).gather(1, spots.flatten(2).argmax(2))
    assert found.mean(0).min() < 0.1
