"""A model that a researcher has edited gives the plain result, or error, on every path."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import worldnets as wn
from tests.accel.conftest import Path
from tests.accel.twins import (
    actions_for,
    assert_close,
    assert_twins,
    batch_for,
    gradients,
    learn,
    running,
    weighted,
    world_model,
)
from tests.io.tiny import PRESETS, scrambled
from worldnets.accel import gate


def put(layer, name, value):
    setattr(layer, name, nn.Parameter(value.detach()))


def as_buffer(layer, name, dtype):
    value = getattr(layer, name).detach().to(dtype)
    delattr(layer, name)
    layer.register_buffer(name, value)


def tie(layer, name, model):
    own = getattr(layer, name)
    alike = (p for p in model.parameters() if p.shape == own.shape and p is not own)
    setattr(layer, name, next(alike, own))


def subclass(layer, **members):
    layer.__class__ = type("Mine", (type(layer),), members)


def doubled(layer):
    forward = type(layer).forward
    return lambda *args, **keywords: 2 * forward(*args, **keywords)


EDITS = {
    "swap": lambda m, n, w, _: put(m, n, torch.randn_like(w) / 3),
    "slice rows": lambda m, n, w, _: put(m, n, w[:-1]),
    "slice columns": lambda m, n, w, _: put(m, n, w[..., :-1]),
    "one row": lambda m, n, w, _: put(m, n, w[:1]),
    "widen": lambda m, n, w, _: put(m, n, torch.cat((w, w))),
    "stride": lambda m, n, w, _: put(m, n, torch.stack((w, w), -1)[..., 0]),
    "expand": lambda m, n, w, _: put(m, n, w[:1].expand_as(w)),
    "remove": lambda m, n, w, _: setattr(m, n, None),
    "tie": lambda m, n, w, model: tie(m, n, model),
    "prune": lambda m, n, w, _: prune.l1_unstructured(m, n, 0.5),
    "reparametrise": lambda m, n, w, _: parametrizations.weight_norm(m, n, None),
    "half": lambda m, n, w, _: put(m, n, w.half()),
    "double": lambda m, n, w, _: put(m, n, w.double()),
    "buffer": lambda m, n, w, _: as_buffer(m, n, torch.float32),
    "half buffer": lambda m, n, w, _: as_buffer(m, n, torch.float16),
    "freeze": lambda m, n, w, _: w.requires_grad_(False),
    "hook": lambda m, n, w, _: m.register_forward_hook(lambda _, args, y: 0.5 * y),
    "pre-hook": lambda m, n, w, _: m.register_forward_pre_hook(
        lambda _, args: (-args[0], *args[1:])
    ),
    "gradient hook": lambda m, n, w, _: w.register_hook(lambda grad: 3 * grad),
    "patch": lambda m, n, w, _: setattr(m, "forward", functools.partial(doubled(m), m)),
    "replace": lambda m, n, w, _: subclass(m, forward=doubled(m)),
    "empty subclass": lambda m, n, w, _: subclass(m),
}


def outcome(model, job):
    torch.manual_seed(1)
    try:
        return job(model), gradients(model)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def learn_and_dream(model):
    out = model(batch_for(model, 16, 4))
    dream = model.rssm.imagine(out.last, actions_for(16, 2))
    (out.loss + weighted(dream.features)).backward()
    return out, dream


def assert_same_outcome(build, job, paths=("default", "recompute", "native")):
    def built():
        torch.manual_seed(0)
        return build()

    wanted = outcome(wn.set_fast(built(), False), job)
    for path in paths:
        found = outcome(Path(path)(built()), job)
        if isinstance(wanted, str) or isinstance(found, str):
            assert found == wanted, path
        else:
            assert_close(found, wanted, 1e-3)
    return wanted


def edited(preset, edit, place):
    model = world_model(preset, encoder_layers=1, decoder_layers=1, mults=(1, 3))
    names = [name for name, _ in model.named_parameters()]
    owner, _, name = (place if place in names else names[place % len(names)]).rpartition(".")
    layer = model.get_submodule(owner)
    EDITS[edit](layer, name, getattr(layer, name), model)
    return model


@pytest.mark.slow
@settings(max_examples=40)
@given(st.sampled_from(PRESETS), st.sampled_from(list(EDITS)), st.integers(0, 999))
def test_any_edit_of_any_weight(preset, edit, place):
    assert_same_outcome(lambda: edited(preset, edit, place), learn_and_dream)


@pytest.mark.parametrize(
    "edit, place, fails",
    [
        ("tie", "dynamics.core.deter_in._model.1.weight", False),
        ("one row", "reward.mlp._model.3.bias", False),
        ("slice rows", "dynamics.core.deter_in._model.0.weight", True),
        ("half buffer", "dynamics.core.stoch_in._model.0.weight", True),
        ("half buffer", "encoder.cnn_encoder.cnns.0._model.0.conv.weight", True),
    ],
)
def test_edits_that_a_kernel_could_misread(edit, place, fails):
    found = assert_same_outcome(lambda: edited("dreamer_v3", edit, place), learn_and_dream)
    assert isinstance(found, str) == fails


@pytest.mark.parametrize("net, change", [("prior_net", -5), ("posterior_net", 50)])
def test_a_head_of_the_wrong_width(net, change):
    def build():
        model = world_model()
        getattr(model.rssm.latent, net).model[-1] = nn.Linear(13, 15 + change)
        return model

    assert "unflatten" in assert_same_outcome(build, learn_and_dream)


def test_noise_that_the_batch_shares():
    def build():
        model = world_model()
        subclass(model.rssm.latent, noise=lambda _, lead, **source: torch.rand(lead[0], 1, 3))
        return model

    assert not isinstance(assert_same_outcome(build, learn_and_dream), str)


@pytest.mark.parametrize("scale", [1e-7, 1e-20])
def test_tiny_inputs_keep_their_digits(scale):
    net = wn.MLP(1, None, [1], {"bias": False}, activation=nn.ELU)
    nn.init.ones_(net.model[0].weight)
    x = -scale * torch.linspace(1, 2, 64)[:, None]
    with running(Path("native"), ["layers"]):
        torch.testing.assert_close(wn.accelerate(net)(x), x.expm1(), rtol=1e-6, atol=0)


def decoder():
    args = {"norm_layer": wn.RMSNorm, "activation": nn.SiLU, "kernel_size": 3}
    return scrambled(wn.DeCNN(3, [4, 2], wn.UpsampleConv2d, **args))


def test_functional_call_with_other_weights(path):
    def job(net):
        others = {name: (3 * x).detach().requires_grad_() for name, x in net.named_parameters()}
        y = torch.func.functional_call(net, others, torch.randn(5, 3, 4, 4).to(path.device))
        return y, torch.autograd.grad(weighted(y), list(others.values()))

    assert_twins(decoder(), path, job, ran=["layers"])


@pytest.mark.parametrize("name", ["_model.0.weight", "_model.1.weight", "_model.3.weight"])
def test_a_weight_edited_before_the_backward_pass(path, name):
    net = path(decoder())
    with running(path, ["layers"]):
        y = net(torch.randn(5, 3, 4, 4, device=path.device))
    with torch.no_grad():
        net.get_parameter(name).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_frozen_decoder_with_the_backward_pass_after_the_block(path):
    def job(net):
        x = torch.randn(5, 3, 4, 4).to(path.device).requires_grad_()
        with wn.frozen(net):
            y = net(x)
        weighted(y).backward()
        return y, x.grad

    assert_twins(decoder(), path, job, ran=["layers"])


def test_an_empty_subclass_of_a_core_and_torchs_norm_stay_fast():
    model = world_model()
    subclass(model.rssm.core)
    model.rssm.core.deter_in.model[1] = nn.LayerNorm(13)
    assert_twins(model, Path("native"), learn, word="native tape", ran=["filtering"])


@pytest.mark.parametrize("activation", ["gelu", "mish", "tanh"])
def test_explain_names_an_activation_without_a_kernel(activation):
    model = assert_twins(world_model(activation=activation), Path("native"), learn)
    is_named = f"{activation} has no native kernel" in wn.explain(model, batch_for(model))
    assert is_named == (activation == "tanh")


def test_explain_names_each_parts_path_and_changes_nothing():
    model = wn.accelerate(world_model())
    model.reward.mlp.register_buffer("calls", torch.zeros(()))
    model.reward.mlp.register_forward_hook(lambda module, *_: module.calls.add_(1) * 0 + _[1])
    model.reward.mlp.model[1] = nn.Dropout()
    model.rssm.core.cell.register_forward_hook(lambda *_: None)
    batch = batch_for(model, 16, 4)
    random_state = torch.get_rng_state()
    rows = {line.split()[0]: line for line in wn.explain(model, batch).splitlines()}
    assert "plain" in rows["dynamics"] and "BlockGRUCell has a hook" in rows["dynamics"]
    assert "no kernel for its Dropout" in rows["reward.mlp"]
    assert "native" in rows["encoder.cnn_encoder.cnns.0"] and "native" in rows["continuation.mlp"]
    assert not model.reward.mlp.calls and torch.equal(random_state, torch.get_rng_state())
    assert "wn.accelerate was not called" in wn.explain(world_model(), batch)


def test_a_twin_test_fails_if_its_path_is_switched_off(monkeypatch):
    monkeypatch.setattr(gate.native, "library", lambda: None)
    with pytest.raises(AssertionError, match="no C.. compiler"):
        assert_twins(world_model(), Path("native"), learn)
