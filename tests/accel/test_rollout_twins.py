"""The rollouts of `pets`, against the loop that calls every module."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import worldnets as wn
from tests.accel.conftest import Path
from tests.accel.twins import ACTIONS, actions_for, assert_twins, on_threads, weighted
from tests.io.tiny import scrambled
from worldnets.accel import native

OBS = {"arm": wn.spaces.Vector(5), "task": wn.spaces.Vector(3)}
needs_compiler = pytest.mark.skipif(native.library() is None, reason="needs a C++ compiler")


def pets(**changes):
    """With the statistics of one batch."""
    torch.manual_seed(0)
    model = wn.create_model("pets", OBS, ACTIONS, **{"width": 21} | changes)
    model(
        model.example_batch(20, 6) | {"obs": observations(20, 6), "prev_action": actions_for(20, 6)}
    )
    return scrambled(model).eval()


def observations(*lead, scale=1):
    return {key: 3 + scale * torch.randn(*lead, *spec.shape) for key, spec in OBS.items()}


def imagine(model, rows=7, scale=1, sample=False):
    first = torch.zeros(rows, 3, dtype=torch.bool)
    state = model.observe(observations(rows, 3, scale=scale), actions_for(rows, 3), first).last
    ahead = model.imagine(state, actions_for(rows, 4), sample=sample)
    if torch.is_grad_enabled():
        (weighted(ahead.features) + weighted(ahead.reward)).backward()
    return ahead.features, ahead.reward, ahead.alive, ahead.doubt, ahead.last.features


@needs_compiler
@given(
    st.fixed_dictionaries(dict.fromkeys(["members", "layers", "history"], st.integers(1, 3))),
    st.sampled_from([(), ("task",)]),
    st.sampled_from([1, 7, 600]),
    st.sampled_from([1, 30]),  # far enough to meet both clamps
)
def test_a_search_runs_natively(sizes, conditions, rows, scale):
    job = torch.no_grad()(lambda model: imagine(model, rows, scale))
    model = pets(**sizes, conditions=conditions)
    with on_threads(2 if rows == 600 else 1):
        assert_twins(model, Path("native"), job, ran=["rollout"])


@pytest.mark.parametrize("name", ["default", pytest.param("native", marks=needs_compiler)])
@pytest.mark.parametrize("sample", [False, True])
def test_gradients_and_draws_take_the_default_path(name, sample):
    job = lambda model: imagine(model, sample=sample)  # noqa: E731
    assert_twins(pets(), Path(name), job, ran=["rollout"], word="default")


@needs_compiler
def test_a_nan_spoils_its_own_plan_alone():
    model, plans = wn.accelerate(pets()), actions_for(3, 4)
    plans["move"][1, 2] = torch.nan
    with torch.no_grad():
        spoilt = model.imagine(model.initial(3), plans, sample=False).features.isnan().all(-1)
    assert spoilt.nonzero().tolist() == [[1, 2], [1, 3]]


@needs_compiler
@pytest.mark.parametrize("edit", ["hook", "activation"])
def test_an_edited_ensemble_runs_as_it_is(edit):
    model = pets()
    if edit == "hook":
        model.ensemble.layers[0].register_forward_hook(lambda _, inputs, y: -y)
    else:
        model.ensemble.layers[3] = nn.Tanh()
    assert_twins(model, Path("native"), torch.no_grad()(imagine), ran=["rollout"], word="plain")
