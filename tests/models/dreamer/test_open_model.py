"""A world model with parts of the user's own."""

import copy
import dataclasses
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import worldnets as wn
from tests.observations.samples import random_batch, random_value, scramble, small
from tests.test_docs import blocks
from worldnets.spaces import Discrete, Image, Vector

OBS = {"camera": Image((8, 8, 3)), "joints": Vector((3,))}
ACTIONS = {"grip": Discrete([2, 3], start=1), "move": Vector((2,), low=[-2, 0], high=[2, 5])}
PAGE = Path(__file__).parents[3] / "docs" / "extending.md"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("page"))
        for block in blocks(PAGE):
            exec(block, names)
    return names


def model_with(**parts):
    return scramble(wn.WorldModel(OBS, ACTIONS, small("v3"), **parts))


class Loss(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, context):
        return self.function(context)


@pytest.mark.parametrize("name", ["lstm", "auxiliary", "backbone"])
def test_each_worked_example_trains_and_is_restored(page, name):
    trained, restored = page[name]
    batch = page["replay"].sample(2, 4)
    assert_close(restored(batch, sample=False), trained(batch, sample=False), atol=0, rtol=0)
    for key, weight in trained.named_parameters():
        assert (weight.grad is None) == key.startswith("encoder.own"), key


def test_each_worked_example_takes_at_most_ten_lines():
    examples = [x[x.index("def with_") :] for x in blocks(PAGE) if "def with_" in x]
    assert [len(re.findall(r".+", x)) <= 10 for x in examples] == [True] * 3


def test_a_carry_is_reset_continued_and_kept_for_imagination(page):
    model = scramble(page["with_lstm"]())
    batch, dynamics = random_batch(model, 3, 6), model.dynamics
    out, state, steps = model(batch, sample=False), None, []
    for t in range(6):
        row = tree_map(lambda x, t=t: x[:, t], batch)
        state = model.step(row["obs"], row["prev_action"], row["is_first"], state, sample=False)
        steps.append(state)
    stacked = tree_map(lambda *xs: torch.stack(xs, 1), *steps)
    assert_close(out.last, state)
    assert_close(out.states.features, stacked.features)
    assert_close(dynamics.starts(out.states, batch["prev_action"], batch["is_first"]), stacked)
    assert_close(dynamics.restore(dynamics.store(state)), state)
    with pytest.raises(TypeError, match="out.last"):
        dynamics.imagine(out.states, batch["prev_action"][..., None])

    actor = wn.Actor.from_preset(model.config, model.action_space)
    step = wn.export_step(model, actor).module()
    before = tree_leaves(steps[-2].detach())
    found = step(row["obs"], row["prev_action"], row["is_first"], *before)
    assert_close(list(found[1:]), tree_leaves(state))


def test_objectives_get_the_context_and_join_the_total():
    per_step = Loss(lambda c: c.embed.sum(-1) + c.batch["extra"] + c.states.features[..., 0])
    whole = Loss(lambda c: (c.prior - c.posterior).square().sum())
    whole.loss_weight = 0.5
    model = model_with(decoder=False, objectives={"a": per_step, "b": whole})
    batch = random_batch(model, 2, 3) | {"extra": torch.ones(2, 3)}
    out = model(batch)
    assert list(out.losses) == ["dynamics", "representation", "reward", "continue", "a", "b"]
    assert_close(out.embed, model.encoder(batch["obs"]))
    assert_close(out.losses["a"], out.embed.sum(-1) + 1 + out.states.deter[..., 0])
    weights = [1, 0.1, 1, 1, 1, 0.5]
    assert_close(out.loss, sum(w * x.mean() for w, x in zip(weights, out.losses.values())))  # noqa: B905


def test_the_output_keeps_its_details_through_a_map_and_a_copy():
    model = model_with()
    out = model(random_batch(model, 2, 3))
    with pytest.raises(AttributeError, match="no `embedding`, only .*'embed'"):
        _ = out.embedding
    assert torch.equal(tree_map(lambda x: 2 * x, out).embed, 2 * out.embed)
    assert torch.equal(copy.deepcopy(tree_map(torch.detach, out)).embed, out.embed)


def test_assigning_dynamics_replaces_the_rssm():
    model, other = model_with(), model_with().rssm
    keys, model.dynamics = list(model.state_dict()), other
    assert model.rssm is model.dynamics is other and list(model.state_dict()) == keys
    with pytest.raises(AttributeError, match="`rssm` is a member of WorldModel"):
        model.rssm = model_with().dynamics


@pytest.mark.parametrize("name", ["reward", "continuation"])
def test_a_head_of_your_own_is_used(name):
    head = wn.ScalarHead(small("v3").feature_dim, "gaussian", units=3)
    model = model_with(**{name: head})
    model(random_batch(model, 2, 3)).loss.backward()
    assert getattr(model, name) is head and all(p.grad is not None for p in head.parameters())


@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"core": wn.dynamics.GRUCore(40, 12, 7, 8)},
        lambda: {"latent": wn.dynamics.GaussianLatent(16, 8, 5)},
        lambda: {"dynamics": small("v1", deter=24).build_dynamics(8, ACTIONS)},
    ],
)
def test_the_config_tells_the_width_of_the_features(parts):
    model = wn.WorldModel(Vector((2,)), ACTIONS, small("v3"), **parts())
    features = model(random_batch(model, 2, 3)).states.features
    assert model.config.feature_dim == features.shape[-1]
    assert wn.Actor.from_preset(model.config, ACTIONS)(features).shape[:2] == (2, 3)
    assert wn.WorldModel(Vector((2,)), ACTIONS, model.config).config.features is None


@pytest.mark.parametrize(
    "parts, error, message",
    [
        ({"objectives": {"reward": nn.Identity()}}, ValueError, "cannot be called 'reward'"),
        ({"objectives": {"a": 3}}, TypeError, "must be an nn.Module"),
        ({"objectives": {"a": Loss(lambda c: c.embed)}}, ValueError, "The loss 'a' must be"),
        ({"encoders": {"camra": nn.Identity()}}, ValueError, "camra"),
        ({"encoders": {"joints": nn.Identity()}}, AttributeError, "needs `output_dim`"),
        ({"reward": nn.Linear(2, 1)}, AttributeError, "`reward` needs `predict`"),
        ({"dynamics": nn.LSTM(2, 2)}, AttributeError, "`dynamics` needs `feature_dim`"),
        ({"dynamics": small("v3").build_dynamics(3, ACTIONS)}, ValueError, "an embedding of 3"),
    ],
)
def test_mistakes_are_explained(parts, error, message):
    with pytest.raises(error, match=message):
        model = model_with(**parts)
        model(random_batch(model, 2, 3))


def test_loading_into_a_model_that_does_not_fit_changes_nothing(tmp_path):
    def build(width=2, **changes):
        objectives = {"a": nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))}
        return scramble(wn.WorldModel(OBS, ACTIONS, small("v3", **changes), objectives=objectives))

    saved, path = build(), tmp_path / "model"
    saved.loss_weights["a"] = 3.0
    wn.save(saved, path)
    with pytest.raises(ValueError, match="into=model"):
        wn.load(path)
    broken = build()
    broken.objectives.register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    for model, message in [
        (build(3), "`objectives.a.0.weight` is"),
        (build(activation="relu"), "its `activation` is 'relu'"),
        (broken, "division by zero"),
    ]:
        before = copy.deepcopy((model.state_dict(), model.loss_weights))
        with pytest.raises((ValueError, ZeroDivisionError), match=message):
            wn.load(path, into=model)
        assert_close((model.state_dict(), model.loss_weights), before, atol=0, rtol=0)
    model = build().double()
    weight = next(model.parameters())
    assert wn.load(path, into=model) is model and next(model.parameters()) is weight
    assert_close(model.float().state_dict(), saved.state_dict())
    assert model.loss_weights["a"] == 3


@pytest.mark.parametrize("carried", [False, True])
def test_rows_of_a_state(carried):
    deter, stoch, carry = torch.randn(3, 2, 4), torch.randn(3, 2, 5), torch.ones(3, 2, 6, 7).bool()
    state = (
        wn.dynamics.CarriedState(deter, stoch, (carry,)) if carried else wn.RSSMState(deter, stoch)
    )
    leaves = tree_leaves(state)
    assert state[0] is deter
    assert_close(tree_leaves(state.select([2, 0])), [x[[2, 0]] for x in leaves])
    assert_close(state.expand(4).select(slice(None), slice(None), 3), state)
    dtypes = [x.dtype for x in tree_leaves(state.to("meta", torch.half))]
    assert dtypes == [torch.half, torch.half, torch.bool][: len(leaves)]


@given(st.lists(st.integers(0, 3), max_size=2))
def test_decoding_inverts_encoding(lead):
    actions = random_value(ACTIONS, *lead)
    actions["move"] = torch.rand(*lead, 2) * torch.tensor([2, 5])
    codes = wn.dynamics.encode_actions(ACTIONS, actions)
    assert_close(codes[..., 5:], actions["move"] / torch.tensor([2, 2.5]) - torch.tensor([0, 1]))
    assert_close(wn.dynamics.decode_actions(ACTIONS, codes), actions)


def test_every_field_of_a_preset_is_documented():
    fields = [field.name for field in dataclasses.fields(wn.presets.Config)]
    source = Path(wn.presets.__file__).with_name("fields.py").read_text("utf-8")
    assert re.findall(r'^    (\w+): .*\n    """', source, re.M) == list(fields)
