"""DIAMOND against a run of its authors' code."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import worldnets as wn
from worldnets.models.diamond import denoiser as denoising
from worldnets.models.diamond.official import _renamed
from worldnets.spaces import Discrete, Image

FOLDER = Path(__file__).parents[2] / "fixtures" / "diamond"
RUN = dict(np.load(FOLDER / "run.npz"))
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def run(name):
    return torch.as_tensor(RUN[name])


def scaled(levels):
    return levels / 255 * 2 - 1


FRAMES, CODES = scaled(run("frames")), F.one_hot(run("action").long(), 5).float()


@pytest.fixture
def model():
    pytest.importorskip("yaml")
    return wn.load_diamond(FOLDER / "agent.pt", FOLDER / "config.yaml")


@pytest.fixture
def draws(monkeypatch):
    """Its entries stand in for the next normal draws."""
    queue = []
    monkeypatch.setattr(denoising, "_normal", lambda like, _: queue.pop(0).reshape(like.shape))
    return queue


def batch(length):
    return {
        "obs": run("frames")[:, :length].movedim(2, -1),
        "prev_action": run("action").long().roll(1, 1)[:, :length],
        "is_first": (torch.arange(length) == 0).expand(3, -1),
        "reward": run("rew_end/reward").roll(1, 1)[:, :length],
        "is_terminal": run("rew_end/end").roll(1, 1)[:, :length].bool(),
    }


def nearly_the_levels(found, wanted):
    """Rounding down turns an error of 1e-6 into a level, now and then."""
    difference = (found - wanted).abs() * 127.5
    assert difference.max() < 2.5 and (difference > 0.1).float().mean() < 0.04


def check_gradients(model, loss, name):
    theirs = {str(key): torch.ones(1, 1) for key in RUN[f"{name}/grad/names"]}
    weights = [model.get_parameter(key) for key in _renamed(theirs, 3)]
    norms = torch.stack([x.norm() for x in torch.autograd.grad(loss, weights)])
    assert_close(norms, run(f"{name}/grad/norms").float(), **CLOSE)


@pytest.mark.parametrize("name", ["denoise", "odd"])
def test_the_network(model, name):
    past = scaled(run("odd/frames")) if name == "odd" else FRAMES[:, :4]
    output, estimate = model.denoisers[0](
        run(f"{name}/x"), run(f"{name}/sigma"), past, CODES[:, :4]
    )
    assert_close(output, run(f"{name}/network"), **CLOSE)
    nearly_the_levels(model.denoisers[0].rounded(estimate), scaled(run(f"{name}/levels")))


def test_the_loss_and_its_gradients(model, draws):
    model.config = dataclasses.replace(model.config, targets=1)
    draws += [run(f"single/draw_{name}") for name in ("sigma", "offset", "pixel")]
    loss = model(batch(5)).losses["obs"].mean()
    assert_close(loss, run("single/loss").float(), **CLOSE)
    check_gradients(model, loss, "single")


def test_two_terms_with_padding(model, draws):
    mask, terms = run("train/mask").bool(), []
    frames, codes = (
        FRAMES[:, :6] * mask[..., None, None, None],
        CODES[:, :6].where(mask[..., None], torch.eye(5)[0]),
    )
    for k in range(2):
        draws += [run(f"train/draw_{name}")[k] for name in ("sigma", "offset", "pixel")]
        errors, guess = model.denoisers[0].loss(
            frames[:, 4 + k], frames[:, k : 4 + k], codes[:, k : 4 + k], {}
        )
        frames = frames.index_copy(1, torch.tensor([4 + k]), guess.detach()[:, None])
        terms.append(errors[mask[:, 4 + k]].mean())
    assert_close(sum(terms) / 2, run("train/loss").float(), **CLOSE)


@pytest.mark.parametrize("name", ["euler", "heun"])
def test_the_samplers(model, draws, name):
    denoiser = model.denoisers[0]
    draws.append(run(f"{name}/path")[0])
    if name == "heun":
        fields = zip(
            ("churn", "churn_min", "churn_max", "churn_noise"), RUN["heun/settings"], strict=True
        )
        steps = len(RUN["heun/sigmas"]) - 1
        denoiser.config = dataclasses.replace(model.config, heun=True, steps=steps, **dict(fields))
        draws += run("heun/draws")
    assert_close(torch.tensor(denoiser.levels()), run(f"{name}/sigmas"), **CLOSE)
    nearly_the_levels(denoiser.sample(FRAMES[:, :4], CODES[:, :4], {}), run(f"{name}/path")[-1])


def test_the_judge_and_its_gradients(model):
    mask, ends = run("rew_end/mask").bool(), run("rew_end/end").long()
    frames = FRAMES * (mask | ends.roll(1, 1).bool())[..., None, None, None]
    codes, counts = CODES.where(mask[..., None], torch.eye(5)[0])[:, :-1], mask[:, :-1]
    pairs, blank = torch.cat((frames[:, :-1], frames[:, 1:]), 2), model.initial(3).carry
    rewards, end, carry = model.judge(
        [pairs], codes[..., :0], codes, torch.zeros_like(counts), blank
    )
    assert_close((rewards, end), (run("rew_end/reward_logits"), run("rew_end/end_logits")), **CLOSE)
    assert_close(carry[1], run("rew_end/c").reshape(3, -1), **CLOSE)
    truth = {"reward": run("rew_end/reward")[:, :-1], "is_terminal": ends[:, :-1]}
    losses = [x[counts].mean() for x in model._judge_losses(rewards, end, truth).values()]
    assert_close(losses, [run(f"rew_end/loss_{x}").float() for x in ("reward", "end")], **CLOSE)
    check_gradients(model, sum(losses), "rew_end")


@torch.no_grad()
def test_imagining(model, draws, monkeypatch):
    seen, actions = batch(4), run("action").long()[:, 3:6]
    state = model.observe(seen["obs"], seen["prev_action"], seen["is_first"]).last
    draws += run("dream/start").unbind(1)
    ahead = model.imagine(state, actions)
    nearly_the_levels(scaled(model.decode(ahead.features).mean.movedim(-1, 2)), run("dream/frames"))
    odds = run("dream/reward_logits").softmax(-1)
    assert_close(ahead.reward, odds[..., 2] - odds[..., 0], atol=2e-3, rtol=0)
    assert_close(ahead.alive, run("dream/end_logits").softmax(-1)[..., 0], atol=2e-3, rtol=0)
    monkeypatch.undo()
    frames = model.decode(model.imagine(state, actions, sample=False).features).mode
    nearly_the_levels(scaled(frames.movedim(-1, 2)), scaled(run("mode/levels")))


def test_the_published_size():
    with torch.device("meta"):
        model = wn.create_model("diamond", Image((64, 64, 3)), Discrete(4), "published")
    assert [wn.training.numel(x) for x in (model.denoisers, model.judge)] == [4_405_955, 5_900_864]


def test_a_config_of_another_model_is_refused_by_name(tmp_path, model):
    (tmp_path / "other.yaml").write_text("agent: {denoiser: 3}")
    with pytest.raises(ValueError, match="other.yaml are no whole DIAMOND"):
        wn.load_diamond(FOLDER / "agent.pt", tmp_path / "other.yaml")
