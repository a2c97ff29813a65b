"""How an RSSM reads actions, and what it says of inputs that do not fit."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import worldnets as wn
from worldnets.models.dreamer.dynamics import GaussianLatent, GRUCore
from worldnets.spaces import Discrete, Image, Vector


class Echo(nn.Module):
    """A core whose next deter is the coded action."""

    def forward(self, deter, stoch, action):
        return action


def echo(space, width, **options):
    return wn.RSSM(Echo(), GaussianLatent(width, 1, 2, hidden=4), space, **options)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    ("space", "action", "clip", "code"),
    [
        (Discrete(3, start=5), 6, True, [0, 1, 0]),
        (Discrete([2, 3]), [1, 0], True, [0, 1, 1, 0, 0]),
        (Vector(2, low=-1, high=1), [0.5, -4.0], True, [0.5, -1]),
        (Vector(2), [0.5, -4.0], False, [0.5, -4]),
        (Vector((), low=0, high=10), 7.5, True, [0.5]),
        (Vector(3, low=[-2, 0, 5], high=[2, math.inf, math.inf]), [1, 3, 7], False, [0.5, 3, 1]),
        (Vector(1, low=-3.4e38, high=3.4e38), [0.5], True, [0.5]),
        ({"b": Vector(()), "a": (Discrete(2),)}, {"b": 0.5, "a": (1,)}, True, [0, 1, 0.5]),
    ],
)
def test_the_code_of_an_action(space, action, clip, code, fast):
    rssm = wn.set_fast(echo(space, len(code), clip_actions=clip), fast)
    assert rssm.step(torch.zeros(1), action, False).deter.tolist() == code
    assert not rssm.step(torch.zeros(1), action, True).deter.any()


@pytest.mark.parametrize(
    "clip_unbounded, code", [(False, [0.5, -1 - math.log(4), 1]), (True, [0.5, -1, 1])]
)
def test_an_unbounded_action_is_compressed_so_that_distinct_ones_stay_distinct(
    clip_unbounded, code
):
    space = Vector(3, low=[-math.inf, -math.inf, -1], high=[math.inf, 0, 1])
    state = echo(space, 3, clip_unbounded=clip_unbounded).step(torch.zeros(1), [0.5, -4, 4], False)
    assert state.deter.tolist() == pytest.approx(code)


def test_no_gradient_passes_through_the_divisor_of_a_clipped_action():
    action = torch.tensor([0.5, -4.0], requires_grad=True)
    echo(Vector(2, low=-1, high=1), 2).step(torch.zeros(1), action, False).deter.sum().backward()
    assert_close(action.grad, torch.tensor([1, 0.25]))


EMBED, ACTION, FIRST = torch.zeros(2, 5, 1), torch.zeros(2, 5).long(), torch.zeros(2, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r(torch.zeros(2, 5, 4), ACTION, FIRST), r"embed of shape \(\.\.\., 1\)"),
        (lambda r: r(EMBED, ACTION + 3, FIRST), "action is out of range"),
        (lambda r: r(EMBED, torch.zeros(2, 5, 3), FIRST), "not a one-hot code"),
        (lambda r: r(EMBED, ACTION[:, 1:], FIRST), r"prev_action has leading dimensions \(2, 4\)"),
        (lambda r: r(EMBED, ACTION, FIRST[..., None]), "is_first has leading dimensions"),
        (lambda r: r(EMBED, ACTION, FIRST, r.initial(1)), "`state` has leading dimensions"),
        (lambda r: r(torch.zeros(1), 0, False), "no time axis"),
        (lambda r: r.imagine(r.initial(2, 5), ACTION), "out.last"),
        (lambda r: r.imagine(r.initial(2)[::-1], ACTION), "state.deter"),
        (lambda r: r.rollout(r.initial(2), lambda _: 0), "policy's action has leading"),
        (lambda r: r.rollout(r.initial(2), lambda _: 0, -1), "horizon"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call(echo(Discrete(3), 3))


def test_parts_that_do_not_fit_together():
    latent = GaussianLatent(4, 1, 2)
    with pytest.raises(ValueError, match="action_dim=5.*need 3"):
        wn.RSSM(GRUCore(4, 2, 5, 8), latent, Discrete(3))
    with pytest.raises(ValueError, match="action/brush is an Image"):
        wn.RSSM(Echo(), latent, {"brush": Image((8, 8))})
    with pytest.raises(TypeError, match="subclass wn.dynamics.Latent"):
        wn.RSSM(Echo(), nn.Identity(), Discrete(3))
