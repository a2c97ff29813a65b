"""Whole models on Gymnasium's own spaces and samples."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

import worldnets as wn
from tests.observations.samples import DREAMERS, PRESETS, small

spaces = pytest.importorskip("gymnasium.spaces")
Box = spaces.Box


def samples(space, *lead):
    if isinstance(space, spaces.Dict):
        return {key: samples(child, *lead) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(samples(child, *lead) for child in space)
    space.seed(0)
    rows = np.stack([space.sample() for _ in range(math.prod(lead))])
    return rows.reshape((*lead, *space.shape))


def batch_of(obs_space, action_space, *lead):
    return {
        "obs": samples(obs_space, *lead),
        "prev_action": samples(action_space, *lead),
        "reward": np.ones(lead),
        "is_first": np.zeros(lead, bool),
        "is_terminal": np.zeros(lead, bool),
    }


def bright(space, *lead):
    return np.full((*lead, *space.shape), 0.9 * space.high).astype(space.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("preset", DREAMERS)
def test_a_robots_whole_space_trains(preset):
    images = {
        "camera": Box(0, 255, (64, 64, 3), np.uint8),
        "wide": Box(0, 255, (48, 96, 3), np.uint8),
        "depth": Box(0, 10, (32, 32), np.float32),
        "stack": Box(0, 255, (4, 84, 84), np.uint8),
        "frame": Box(0, 255, (210, 160, 3), np.uint8),
    }
    obs_space = spaces.Dict(
        **images,
        joints=Box(-3, 3, (7,), np.float64),
        speed=Box(0, 20, ()),
        tool=spaces.Discrete(4, start=1),
        slots=spaces.MultiDiscrete([3, 5]),
        hand=spaces.Dict(force=Box(-9, 9, (2, 3)), contacts=spaces.MultiBinary(3)),
    )
    action_space = spaces.Dict(move=Box(-2, 2, (2,)), grip=spaces.Discrete(2))
    # One still scene, so that a few steps lower the loss of every key and not just the total.
    batch = tree_map(lambda x: x.repeat(2, axis=1), batch_of(obs_space, action_space, 1, 1))
    batch["obs"].update({key: bright(space, 1, 2) for key, space in images.items()})

    model = wn.WorldModel(obs_space, action_space, small(preset))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    before = model(batch, sample=False)
    for _ in range(25):
        optimizer.zero_grad()
        model(batch).loss.backward()
        optimizer.step()
    after = model(batch, sample=False)

    assert after.loss < before.loss
    labels = [name for name in after.losses if name.startswith("obs/")]
    assert len(labels) == 11
    for name in labels:
        assert after.losses[name].mean() < before.losses[name].mean(), name


@pytest.mark.slow
@pytest.mark.parametrize("preset", DREAMERS)
@pytest.mark.lengthy
def test_each_key_comes_to_follow_its_observation(preset):
    """Two scenes in random order: a model that ignored its input would be right half the time."""
    obs_space = spaces.Dict(
        camera=Box(0, 255, (20, 28, 3), np.uint8),
        depth=Box(0, 10, (16, 16)),
        speed=Box(0, 10, ()),
        slots=spaces.MultiDiscrete([3, 5], start=[1, 1]),
    )
    scene = torch.rand(4, 4) < 0.5
    camera = torch.zeros(4, 4, 20, 28, 3, dtype=torch.uint8)
    camera[scene, :10], camera[~scene, :, 14:] = 255, 255
    obs = {
        "camera": camera,
        "depth": (2.0 + 5 * scene[..., None, None]).expand(4, 4, 16, 16),
        "speed": 1.0 + 4 * scene,
        "slots": torch.stack((1 + 2 * scene, 5 - 3 * scene), -1),
    }
    config = small(preset, depth=8, hidden=32, units=32, stoch=8)
    model = wn.WorldModel(obs_space, spaces.Discrete(2), config)
    batch = model.example_batch(4, 4) | {"obs": obs}
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(300):
        optimizer.zero_grad()
        model(batch).loss.backward()
        optimizer.step()
    predictions = model.decoder.predict(model(batch, sample=False).states.features)
    for key, truth in obs.items():
        error = (predictions[key].mode.float() - truth.float()).square().mean()
        assert error < 0.1 * truth.float().var((0, 1)).mean(), key


SIDES, COUNTS = st.integers(16, 40), st.integers(1, 4)
SMALL_SHAPES = st.lists(COUNTS, max_size=2).map(tuple)
IMAGE_SHAPES = st.one_of(
    st.tuples(SIDES, SIDES),
    st.tuples(SIDES, SIDES, COUNTS),
    st.tuples(COUNTS, SIDES, SIDES),
    st.tuples(COUNTS, SIDES, SIDES, COUNTS),
    st.tuples(COUNTS, COUNTS, SIDES, SIDES),
)


def box(shape, dtype):
    # Integers get their dtype's whole range, since a prediction is not held to a Box's bounds.
    if np.dtype(dtype).kind in "iu":
        return Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    return Box(0, 1, shape, bool) if dtype is bool else Box(-np.inf, np.inf, shape, dtype)


def nested(leaves):
    keys = st.sampled_from(["a", "b.c", "type", "items", "0", "é"])
    return st.recursive(
        leaves,
        lambda children: (
            st.dictionaries(keys, children, min_size=1, max_size=3).map(spaces.Dict)
            | st.lists(children, min_size=1, max_size=3).map(spaces.Tuple)
        ),
        max_leaves=5,
    )


DTYPES = st.sampled_from([np.uint8, np.float32, bool, np.float64, np.int16])
FLAT = st.one_of(
    st.builds(box, SMALL_SHAPES, DTYPES),
    st.builds(spaces.Discrete, COUNTS, start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, st.lists(COUNTS, min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, COUNTS),
)


def check_prediction(space, prediction, obs, lead):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        assert type(prediction) is (dict if isinstance(space, spaces.Dict) else tuple)
        assert len(prediction) == len(space)
        for key in space.keys() if isinstance(space, spaces.Dict) else range(len(space)):
            check_prediction(space[key], prediction[key], obs[key], lead)
        return
    mode = prediction.mode.detach().numpy()
    assert mode.shape == prediction.mean.shape == (*lead, *space.shape)
    assert mode.dtype.kind == space.dtype.kind
    assert space.contains(np.asarray(mode[(0,) * len(lead)], space.dtype))
    loss = prediction.loss(obs)
    assert loss.shape == lead and loss.isfinite().all()
    assert (prediction.loss(mode) <= loss + 1e-3).all()


@settings(max_examples=40)
@given(
    obs_space=nested(st.builds(box, IMAGE_SHAPES, DTYPES) | FLAT),
    action_space=nested(FLAT),
    preset=st.sampled_from(list(PRESETS)),
)
def test_random_spaces_come_back_as_they_went_in(obs_space, action_space, preset):
    model = wn.WorldModel(obs_space, action_space, small(preset), decoder=True)
    batch = batch_of(obs_space, action_space, 2, 3)
    out = model(batch)
    assert out.loss.isfinite()
    check_prediction(obs_space, model.decoder.predict(out.states.features), batch["obs"], (2, 3))

    obs = obs_space.sample()
    state = model.step(obs, action_space.sample(), False)
    check_prediction(obs_space, model.decoder.predict(state.features), obs, ())
