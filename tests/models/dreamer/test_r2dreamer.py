"""R2-Dreamer against a run of its authors' code."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from worldnets.models.dreamer.official.r2dreamer import _matched
from worldnets.spaces import Image, Vector

FOLDER = Path(__file__).parents[2] / "fixtures" / "r2dreamer"
RUN = dict(np.load(FOLDER / "run.npz"))
OBS = {"image": Image((64, 64, 3)), "position": Vector(3), "velocity": Vector(2)}
ACTIONS, CLOSE = Vector(3, low=-1, high=1), {"atol": 1e-4, "rtol": 1e-4}
NAMES = {"dyn": "dynamics", "rep": "representation", "barlow": "redundancy", "rew": "reward"}


def run(name):
    return torch.as_tensor(RUN[name])


@pytest.fixture
def agent():
    pytest.importorskip("yaml")
    return wn.load_r2dreamer(FOLDER, OBS, ACTIONS)


def forward(model, sample=False, renamed=lambda key: key):
    batch = {name: run(name) for name in ("prev_action", "reward", "is_first", "is_terminal")}
    state = wn.RSSMState(run("initial/deter"), run("initial/stoch").flatten(1))
    obs = {renamed(key): run(f"obs/{key}") for key in OBS}
    return model(batch | {"obs": obs}, state=state, sample=sample)


@pytest.mark.parametrize("path", ["plain", "default", "accelerated"])
@pytest.mark.parametrize("name", ["mode", "gumbel"])
def test_states_losses_and_gradients(agent, name, path):
    model = wn.accelerate(wn.set_fast(agent.model, path != "plain"), path == "accelerated")
    model.dynamics.latent.noise = lambda *_, **__: run("gumbel/noise").transpose(0, 1).flatten(2)
    out = forward(model, name == "gumbel")
    assert_close(out.states.deter, run(f"{name}/deter"), **CLOSE)
    assert_close(
        (out.prior, out.posterior), (run(f"{name}/prior"), run(f"{name}/posterior")), **CLOSE
    )
    for theirs, ours in (NAMES | {"con": "continue"}).items():
        assert_close(out.losses[ours].mean(), run(f"{name}/loss/{theirs}").float(), **CLOSE)
    assert_close(out.loss, run(f"{name}/loss/total").float(), **CLOSE)
    out.loss.backward()
    norms = dict(zip(RUN[f"{name}/grad/names"], run(f"{name}/grad/norms").float(), strict=True))
    saved = torch.load(FOLDER / "latest.pt")["agent_state_dict"]
    wanted = _matched({k: norms.get(k, x) for k, x in saved.items()}, agent)
    found = {k: x.grad.norm() for k, x in model.named_parameters("model")}
    assert_close(found, {k: wanted[k] for k in found}, **CLOSE)


def test_imagining(agent):
    ahead = agent.model.imagine(forward(agent.model).last, run("dream/action"), sample=False)
    assert_close(ahead.states.deter, run("dream/deter"), **CLOSE)
    assert_close(ahead.alive, run("dream/continue"), **CLOSE)
    assert_close(ahead.reward, run("dream/reward_mean"), atol=1e-3, rtol=1e-3)


def test_vectors_are_joined_in_the_order_of_the_space(agent):
    renamed = {"position": "z", "velocity": "a", "image": "image"}.get
    other = wn.load_r2dreamer(FOLDER, {renamed(key): x for key, x in OBS.items()}, ACTIONS)
    assert_close(forward(other.model, renamed=renamed).loss, forward(agent.model).loss)
    with pytest.raises(ValueError, match="no whole R2-Dreamer for these spaces"):
        wn.load_r2dreamer(FOLDER, OBS | {"velocity": Vector(3)}, ACTIONS)


def test_the_published_size_is_the_authors():
    with torch.device("meta"):
        model = wn.create_model("r2dreamer", OBS["image"], Vector(6, low=-1, high=1), "12m")
    parts = model.encoder, model.dynamics, model.reward, model.continuation, model.objectives
    assert list(map(wn.training.numel, parts)) == [220_416, 5_979_648, 721_407, 656_129, 2_621_440]
    assert (
        isinstance(model.dynamics.latent, wn.dynamics.GumbelLatent) and model.learnt_discount == 1
    )
