"""What users stored with a release opens whole, and what they wrote against it still runs."""

import inspect
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import worldnets as wn
from tests import test_public_api
from tests.io import tiny

RELEASED = Path(__file__).parent / "fixtures" / "459c94a"


def unpickle(name):
    return torch.load(RELEASED / name, weights_only=False)


@pytest.mark.parametrize("name", tiny.NAMES)
def test_a_pickled_model_computes_the_same_and_can_be_saved(name, tmp_path):
    model = unpickle("models.pt")[name]
    wanted = load_file(tiny.FIXTURES / f"{name}.outputs.safetensors")
    assert_close(tiny.outputs(model), wanted, atol=1e-4, rtol=1e-4)
    wn.save(model, tmp_path / "again")
    assert_close(wn.load(tmp_path / "again").state_dict(), model.state_dict())


@pytest.mark.parametrize("name", tiny.LATER_PRESETS)
def test_a_checkpoint_of_a_later_preset_computes_the_same(name):
    model = wn.load(tiny.FIXTURES / f"{name}.safetensors")
    wanted = load_file(tiny.FIXTURES / f"{name}.outputs.safetensors")
    assert_close(tiny.outputs(model), wanted, atol=1e-4, rtol=1e-4)


def test_pickled_layers_and_outputs():
    saved = unpickle("zoo.pt")
    for layer, x, y in saved["layers"].values():
        assert_close(layer(x), y)
    model = unpickle("models.pt")["dreamer_v1"]
    assert_close(tuple(saved["output"]), tuple(model(model.example_batch(1, 2), sample=False)))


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


def parameters(signature):
    defaults = {"torch": torch, "inf": float("inf"), "Scaling": lambda **fields: None}
    return inspect.signature(eval(f"lambda {signature[1:-1]}: 0", defaults)).parameters


def test_every_released_name_takes_its_released_arguments():
    def by_name(lines):
        pairs = (line.split(" = worldnets")[0].partition("(") for line in lines)
        return {name: bracket + rest for name, bracket, rest in pairs}

    today = by_name(test_public_api.public_api(aliases=True))
    for name, signature in by_name((RELEASED / "public_api.txt").read_text().splitlines()).items():
        assert name in today
        if signature and signature != today[name]:
            old, new = parameters(signature), parameters(today[name])
            assert [p for p in new.values() if p.name in old] == list(old.values()), name
            added = [p for p in new.values() if p.name not in old]
            assert all(p.default is not p.empty and p.kind is p.KEYWORD_ONLY for p in added), name
