"""A grid of codes in a Box of pixels, as MiniGrid has it, is never divided by 255."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import small
from worldnets.spaces import Discrete, Image, Schema

SPACE = {"image": SimpleNamespace(shape=(7, 7, 3), dtype="uint8", low=0, high=255)}
GRID = np.full((1, 7, 7, 3), (1, 0, 0), np.uint8)
GRID[0, 0], GRID[0, 3, 3] = (2, 5, 0), (8, 1, 0)  # a wall and the goal


def step(space, frames):
    model = wn.WorldModel(space, Discrete(2), small("v3"))
    return len([model.step({"image": x}, [0], [True]) for x in frames])


def learn(space, frames):
    model = wn.WorldModel(space, Discrete(2), small("v3"))
    return len([model(model.example_batch() | {"obs": {"image": x[None]}}) for x in frames])


def store(space, frames):
    replay = wn.SequenceReplay(space, Discrete(2), 9)
    rest = dict.fromkeys(["prev_action", "reward", "is_first", "is_last", "is_terminal"], (0,))
    for x in frames:
        replay.add(obs={"image": x}, **rest)
    return len(replay)


@pytest.mark.parametrize("use", [step, learn, store])
def test_codes_are_refused_until_the_space_says_what_they_are(use):
    with pytest.raises(ValueError, match="obs/image looks like codes") as caught:
        use(Schema(SPACE), [0 * GRID, GRID])
    advice = eval(re.search("overrides=({.*})", str(caught.value))[1])
    assert advice == {"image": Discrete(16, shape=(7, 7, 3), dtype="uint8")}
    assert use(advice, [GRID]) == use({"image": Image((7, 7, 3))}, [GRID]) == 1


@pytest.mark.parametrize("use", [step, store])
def test_blank_frames_pass_and_so_do_dark_ones_after_a_bright_one(use):
    assert use(SPACE, [0 * GRID, np.full_like(GRID, (3, 5, 9)), 20 * GRID, GRID]) == 4


def test_the_doubt_is_no_part_of_a_stored_space():
    stated = Schema({"image": Image((7, 7, 3))})
    assert Schema(SPACE) == stated and Schema(SPACE).to_json() == stated.to_json()
    assert store(Schema.from_json(Schema(SPACE).to_json()), [GRID]) == 1


@pytest.mark.slow
def test_an_encoder_in_doubt_compiles_and_exports():
    encoder = wn.MultiEncoder.from_space(SPACE, depth=2)
    obs = {"image": torch.tensor(20 * GRID)}
    exported = torch.export.export(encoder, (obs,)).module()(obs)
    compiled = torch.compile(encoder, fullgraph=True, backend="eager")(obs)
    assert_close((exported, compiled), (encoder(obs),) * 2)
