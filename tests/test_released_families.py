"""What 797cd7e stored of every family, of both agents, of a replay and of runs opens whole."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from tests import stored
from tests.run.conftest import command  # noqa: F401

RELEASE = Path(__file__).parent / "fixtures/797cd7e"
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@functools.cache
def states():
    return torch.load(RELEASE / "states.pt")


@functools.cache
def pickled():
    return wn.load(RELEASE / "models.pt")


def assert_optimiser_goes_on(module, saved):
    assert list(dict(module.named_parameters())) == saved["parameters"], "its state is by position"
    optimizer = module.make_optimizer()
    optimizer.load_state_dict(saved["optimizer"])
    stored.update(module, optimizer)
    assert not optimizer.skipped


@pytest.mark.parametrize("form", ["checkpoint", "pickle", "state_dict", "into"])
@pytest.mark.parametrize("name", stored.CHANGES)
def test_a_model_computes_what_it_did(name, form, tmp_path):
    saved, path = states()[name], RELEASE / f"{name}.safetensors"
    if form == "state_dict":
        model = stored.build(name)
        model.load_state_dict(saved["weights"])
    elif form == "into":
        model = wn.load(path, into=stored.build(name))
    else:
        model = wn.load(path) if form == "checkpoint" else pickled()[name]
    assert_close(stored.outputs(model), saved["outputs"], **CLOSE)
    wn.save(model, tmp_path / "again")
    assert_close(stored.outputs(wn.load(tmp_path / "again")), saved["outputs"], **CLOSE)
    if form in ("checkpoint", "state_dict"):
        assert_optimiser_goes_on(model, saved)


@pytest.mark.parametrize("form", ["checkpoint", "state_dict"])
@pytest.mark.parametrize("name", stored.AGENTS)
def test_an_agent_computes_what_it_did(name, form):
    saved = states()[f"{name}_agent"]
    if form == "checkpoint":
        agent = wn.load(RELEASE / f"{name}_agent.safetensors")
        assert_close(agent.eval()(stored.batch(6), sample=False).loss, saved["loss"], **CLOSE)
    else:
        agent = stored.AGENTS[name](stored.build(name))
        agent.load_state_dict(saved["weights"])
    assert_optimiser_goes_on(agent, saved)


def test_a_replay():
    batch = wn.SequenceReplay.load(RELEASE / "replay.npz").sample(1, 12)
    assert batch["obs_missing"][0].tolist() == [False] * 5 + [True] + [False] * 5 + [True]
    assert_close(batch["obs"][0, :5], torch.from_numpy(stored.episodes()["obs"][:5]))
    assert batch["prev_action"][0, 1:6].tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("run", "more", "steps"),
    [("fit", "--updates 9", 9), ("train", "--steps 170", 170), ("train_tdmpc2", "--steps 42", 42)],
)
def test_a_run_goes_on(command, tmp_path, run, more, steps):  # noqa: F811
    shutil.unpack_archive(RELEASE / "runs.zip", tmp_path)
    settings = json.loads((tmp_path / run / "run.json").read_text())
    if run == "fit":
        settings["source"] = str(tmp_path / "episodes.npz")
        (tmp_path / run / "run.json").write_text(json.dumps(settings))
    status, _, errors = command(f"{settings['command']} --resume --logdir {run} {more} --debug")
    assert status == 0, errors
    (state,) = (tmp_path / run).glob("saves/*/state.pt")
    assert torch.load(state)["steps"] == steps


def test_torch_load_still_opens_the_pickled_models():
    saved = torch.load(RELEASE / "states.pt")
    for name, model in torch.load(RELEASE / "models.pt", weights_only=False).items():
        assert_close(stored.outputs(model), saved[name]["outputs"], **CLOSE)
