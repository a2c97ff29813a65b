"""What users stored with a release opens whole, and computes what it did."""

import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import worldnets as wn
from tests.io import tiny

FIRST, SECOND = (Path(__file__).parent / "fixtures" / name for name in ("459c94a", "0a49a6e"))
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def unpickle(name):
    return torch.load(FIRST / name, weights_only=False)


@pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda path: path.name)
def test_pickled_models_compute_the_same_and_can_be_saved(release, tmp_path):
    models = wn.load(release / "models.pt")
    assert set(tiny.NAMES) <= set(models)
    for name in models.keys() - {"dreamer4"}:
        wanted = load_file(tiny.FIXTURES / f"{name}.outputs.safetensors")
        assert_close(tiny.outputs(models[name]), wanted, **CLOSE)
        wn.save(models[name], tmp_path / "again")
        assert_close(wn.load(tmp_path / "again").state_dict(), models[name].state_dict())


@pytest.mark.parametrize("write", [torch.save, lambda x, path: path.write_bytes(pickle.dumps(x))])
def test_a_pickle_opens_and_never_runs_its_code(write, tmp_path):
    agent = wn.Dreamer(tiny.build(), lam=0.5)
    write(agent, tmp_path / "agent.pt")
    loaded = wn.load(tmp_path / "agent.pt")
    assert_close(loaded.state_dict(), agent.state_dict())
    assert loaded.lam == 0.5

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in Trap(), agent.state_dict():
        write(content, tmp_path / "other.pt")
        with pytest.raises(ValueError, match="other.pt is a pickle"):
            wn.load(tmp_path / "other.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", tiny.LATER_PRESETS)
def test_a_checkpoint_of_a_later_preset_computes_the_same(name):
    model = wn.load(tiny.FIXTURES / f"{name}.safetensors")
    wanted = load_file(tiny.FIXTURES / f"{name}.outputs.safetensors")
    assert_close(tiny.outputs(model), wanted, **CLOSE)


@pytest.mark.parametrize("name", ["dreamer_v3", "transformer", "state_space"])
def test_state_dicts_load_and_training_sets_them_no_limit(name):
    saved = torch.load(SECOND / "agents.pt")
    batch, saved = saved["batch"], saved["agents"][name]
    config = getattr(wn.presets, name)(**saved["changes"])
    model = wn.WorldModel(wn.spaces.Vector(3), wn.spaces.Discrete(3), config)
    actor = wn.Actor.from_preset(config, model.action_space, layers=1)
    agent = wn.Dreamer(model, actor, wn.Critic.from_preset(config, layers=1))
    agent.load_state_dict(saved["agent"])
    wn.LaProp(agent.parameters()).load_state_dict(saved["optimizer"])
    names = [key.replace(".rssm.", ".dynamics.") for key in saved["parameters"]]
    assert names == list(dict(agent.named_parameters())), "an optimiser's state goes by position"
    for each in model, wn.load(SECOND / f"{name}.safetensors"):
        each(each.example_batch(1, 4))
        out = each(batch, sample=False)
        assert_close((out.features, out.loss), (saved["features"], saved["loss"]), **CLOSE)


@pytest.mark.parametrize("form", ["whole", "halves", "pickled"])
@torch.no_grad()
def test_dreamer4_computes_the_same(form):
    if form == "halves":
        halves = (wn.load(SECOND / f"{name}.safetensors") for name in ("tokenizer", "shortcut"))
        model = wn.dreamer4.Dreamer4(*halves)
    elif form == "whole":
        model = wn.load(SECOND / "dreamer4.safetensors")
    else:
        model = wn.load(SECOND / "models.pt")["dreamer4"]
    batch, wanted = torch.load(SECOND / "dreamer4.outputs.pt").values()
    first, actions, generator = (
        batch["is_first"],
        batch["prev_action"],
        torch.Generator().manual_seed(0),
    )
    latents, _ = model.tokenizer.encode(batch["obs"], first)
    carry = model.dynamics.observe(latents, actions, first, generator=generator)
    found = {
        "latents": latents,
        "eye": model.tokenizer.decode(latents, first)[0]["eye"].mean,
        "dream": model.dynamics.imagine(carry, actions, generator=generator)[0],
        "loss/tokenizer": model(batch, sample=False).losses["tokenizer"],
    }
    assert_close(found, {name: wanted[name] for name in found}, atol=1e-3, rtol=1e-4)


def test_pickled_layers():
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):  # the file also holds a model's output
            is_output = name in ("WorldModelOutput", "RSSMState")
            return (
                type(name, (), {"__new__": lambda *_: None})
                if is_output
                else super().find_class(module, name)
            )

    reader = SimpleNamespace(__name__="reader", Unpickler=Unpickler)
    for layer, x, y in torch.load(FIRST / "zoo.pt", None, reader, weights_only=False)[
        "layers"
    ].values():
        assert_close(layer(x), y)


@pytest.mark.parametrize("form", ["state", "whole"])
def test_an_optimiser_continues_where_it_stopped(form):
    saved = unpickle("laprop.pt")
    optimizer = saved["whole"]
    if form == "state":
        optimizer = wn.LaProp([torch.nn.Parameter(x) for x in saved["weights"]])
        optimizer.load_state_dict(saved["state"])
    weights = optimizer.param_groups[0]["params"]
    for grads in saved["grads"]:
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        optimizer.step()
    assert_close([x.detach() for x in weights], saved["after"])
