"""DINO-WM against a run of its authors' code."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import worldnets as wn
from worldnets.models.jepa.official_dino import renamed

FOLDER = Path(__file__).parents[2] / "fixtures" / "dino_wm"
RUN, CLOSE = dict(np.load(FOLDER / "run.npz")), {"atol": 1e-4, "rtol": 1e-4}


def run(name):
    return torch.as_tensor(RUN[name]).float()


class Recorded(nn.Module):
    """Gives the recorded tokens of the frame whose number is its pixels' level."""

    def forward(self, images):
        return run("tokens").flatten(0, 1)[((images[:, 0, 0, 0] + 1) * 127.5).round().long() % 10]


def batch(length):
    numbers = torch.arange(10).byte().view(2, 5, 1, 1, 1).expand(2, 5, 48, 48, 3)
    return {
        "obs": {"visual": numbers[:, :length], "proprio": run("proprio")[:, :length]},
        "prev_action": run("action").roll(1, 1)[:, :length],
        "is_first": (torch.arange(length) == 0).expand(2, -1),
    }


@pytest.fixture
def model():
    pytest.importorskip("yaml")
    return wn.load_dino_wm(FOLDER, encoder=Recorded())


def test_the_loss_and_its_gradients(model):
    (loss := model(batch(4)).loss).backward()
    assert_close(loss, run("loss/total"), **CLOSE)
    names = renamed({str(name): torch.ones(1, 1) for name in RUN["grad/names"]})
    norms = torch.stack([model.get_parameter(name).grad.norm() for name in names])
    assert_close(norms, run("grad/norms"), **CLOSE)


@pytest.mark.parametrize("name, context", [("dream", 3), ("dream_one", 1)])
def test_rollouts_and_goal_costs(model, name, context):
    actions = run("action")[:, context - 1 : context + 3].requires_grad_()
    ahead = model.imagine(model.observe(*batch(context).values()).last, actions).features
    assert_close(ahead, run(name).flatten(2), **CLOSE)
    goal = model.encode_goal({key: x[:, 4] for key, x in batch(5)["obs"].items()})
    assert_close(cost := model.goal_cost(ahead[:, -1], goal), run(f"{name}/cost"), **CLOSE)
    wanted = run(f"{name}/cost_grad")[:, context - 1 :]
    assert_close(torch.autograd.grad(cost.sum(), actions)[0], wanted, **CLOSE)


@pytest.mark.slow
def test_the_pretrained_encoders_tokens():
    hub = pytest.importorskip("huggingface_hub")
    try:
        model = wn.load_dino_wm(FOLDER)
    except (OSError, hub.errors.LocalEntryNotFoundError):
        pytest.skip("DINOv2 cannot be fetched")
    tokens = model.precompute({"visual": RUN["pixels"], "proprio": RUN["proprio"]})
    assert_close(tokens, run("tokens"), atol=1e-3, rtol=1e-3)
