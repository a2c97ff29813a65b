"""What all layers that run over time promise about their carry and about `is_first`."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import scramble

LAYERS = {
    "attention": lambda: wn.Attention(8, 2, kv_heads=1, window=4),
    "block": lambda: wn.TransformerBlock(8, 2, window=3, soft_cap=2.0),
    "min_gru": lambda: wn.MinGRU(8, 5),
    "state_space": lambda: wn.StateSpaceLayer(8, 4),
}
pytestmark = pytest.mark.parametrize("name", LAYERS)


def in_chunks(layer, x, is_first, cuts):
    outputs, carry = [], None
    for start, stop in pairwise(sorted({0, *cuts, x.shape[1]})):
        y, carry = layer(x[:, start:stop], is_first[:, start:stop], carry)
        outputs.append(y)
    return torch.cat(outputs, 1), carry


@settings(max_examples=8)
@given(cuts=st.sets(st.integers(1, 10), min_size=1) | st.just(range(11)))
def test_chunks_equal_the_whole_in_outputs_carry_and_gradients(name, cuts):
    layer, x = scramble(LAYERS[name]()).double(), torch.randn(3, 11, 8).double().requires_grad_()
    is_first = torch.rand(3, 11) < torch.tensor([[0], [0.2], [0.6]])
    wanted, found = layer(x, is_first), in_chunks(layer, x, is_first, cuts)
    assert_close(found, wanted)
    inputs, weights = [x, *layer.parameters()], torch.randn_like(wanted[0])
    assert_close(*(torch.autograd.grad(y, inputs, weights) for y, _ in (found, wanted)))


def test_every_step_gives_the_carry_that_stopping_there_would(name):
    layer, x, is_first = scramble(LAYERS[name]()), torch.randn(2, 9, 8), torch.rand(2, 9) < 0.3
    _, carries = layer(x, is_first, every_step=True)
    for t in range(9):
        _, wanted = layer(x[:, : t + 1], is_first[:, : t + 1])
        assert_close([part[:, t] for part in carries], wanted)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("cuts", [(), (4, 5)], ids=["whole", "chunks"])
def test_an_episode_is_as_if_nothing_had_come_before(name, poison, cuts):
    layer, x = scramble(LAYERS[name]()), torch.randn(9, 9, 8)
    is_first = torch.eye(9).bool()  # row i starts anew at step i
    after = is_first.cumsum(1).bool()
    spoilt = torch.where(after[..., None], x, poison).requires_grad_()
    found, _ = in_chunks(layer, spoilt, is_first, cuts)
    alone = torch.cat([layer(x.requires_grad_()[i, i:])[0] for i in range(9)])
    assert_close(found[after], alone)
    (ours,), (wanted,) = (
        torch.autograd.grad(y.sin().sum(), z) for y, z in ((found[after], spoilt), (alone, x))
    )
    assert_close(ours[after], wanted[after], atol=1e-4, rtol=1e-4)


def test_a_nan_shows_in_the_steps_after_it_and_in_none_before(name):
    x = torch.randn(2, 7, 8)
    x[0, 4, 0] = math.nan
    spoilt = LAYERS[name]()(x)[0].isnan().any(-1)
    assert spoilt.tolist() == [[False] * 4 + [True] * 3, [False] * 7]


def test_inputs_that_do_not_fit_are_named(name):
    layer, x = LAYERS[name](), torch.zeros(2, 3, 4, 8)
    for carry in layer.initial(3, 2), layer.initial(1, 1), (), layer.initial(2, 3)[0]:
        with pytest.raises(ValueError, match="`carry` must"):
            layer(x, carry=carry)
    with pytest.raises(ValueError, match="one flag per step"):
        layer(x, torch.zeros(2, 3))
    with pytest.raises(ValueError, match="For a single step"):
        layer(torch.zeros(8))
    with pytest.raises(ValueError, match=r"shape \(..., 8\)"):
        layer(x[..., :7])
