"""Policies in closed loop, recorded goals, and the quality of frames."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from tests.evaluation.test_diagnosis import Planted, walks
from tests.evaluation.test_goals import Point, controller
from worldnets.evaluation.quality import quality


def test_a_policy_gets_the_return_of_its_closed_loop():
    replay = walks(0)

    def score(policy):
        return wn.evaluate_policy(
            Planted(), policy, replay, 3, reward=lambda x, _: -x.abs().sum(-1)
        )

    still, halving = score(torch.zeros_like), score(lambda x: -x / 2)
    assert_close(halving.returns, still.returns * (1 / 2 + 1 / 4 + 1 / 8) / 3)
    assert still.mean == pytest.approx(-3, abs=0.3) and halving.obs.shape == (128, 3, 2)
    assert score(lambda x: 9 + 0 * x).actions.max() == 1
    with pytest.raises(ValueError, match="predicts no rewards"):
        float(wn.evaluate_policy(Planted(), torch.zeros_like, replay, 2))


def test_goals_come_from_recorded_episodes():
    def restore(env, obs):
        env.x = obs
        return obs, {"x": obs}

    def reached(info, goal):
        goals.append(goal["x"])
        return np.linalg.norm(info["x"] - goal["x"]) < 0.4

    goals, recorded = [], {"episodes": walks(50), "restore": restore}
    report = wn.evaluation.reach_goals(
        controller(), Point, reached, goals=6, distance=6, **recorded
    )
    assert report.draw().pixels.ndim == 4
    assert report.success == 1 and np.abs(np.array(goals) - 50).max() < 12


def test_psnr_and_ssim_by_their_definitions():
    filters = pytest.importorskip("scipy.ndimage")
    truth = np.random.default_rng(0).integers(50, 200, (20, 24)).astype(np.float64)
    guess = 0.8 * truth + np.random.default_rng(1).normal(20, 9, truth.shape)

    def local(x):
        return filters.gaussian_filter(x, 1.5, radius=5)[5:-5, 5:-5]

    x, y, small, large = local(guess), local(truth), (0.01 * 255) ** 2, (0.03 * 255) ** 2
    ssim = (2 * x * y + small) * (2 * (local(guess * truth) - x * y) + large)
    ssim /= (x**2 + y**2 + small) * (local(guess**2 + truth**2) - x**2 - y**2 + large)
    found = quality(
        wn.spaces.Image((20, 24)), *(torch.tensor(z)[None, None] for z in (guess, truth))
    )
    assert found["ssim"].item() == pytest.approx(ssim.mean(), abs=1e-4)
    assert found["psnr"].item() == pytest.approx(
        10 * np.log10(255**2 / ((guess - truth) ** 2).mean())
    )
