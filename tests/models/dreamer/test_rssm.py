"""Every test here runs for each Dreamer, on the plain and on the fast path."""

import math

import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import DREAMERS, random_value, scramble, small
from worldnets.spaces import Discrete, Vector

ACTIONS = {"grip": Discrete(3, start=1), "move": Vector((2,), low=-1, high=1)}


@pytest.fixture(params=[False, True], ids=["plain", "fast"])
def fast(request):
    return request.param


@pytest.fixture(params=DREAMERS)
def rssm(request, fast):
    model = wn.WorldModel(Vector(2), ACTIONS, small(request.param))
    return wn.set_fast(scramble(model.rssm), fast)


def sequence(*lead):
    return torch.randn(*lead, 8), random_value(ACTIONS, *lead), torch.zeros(lead, dtype=torch.bool)


def random_state(rssm, *lead):
    return wn.RSSMState(torch.randn(*lead, rssm.deter_dim), torch.randn(*lead, rssm.stoch_dim))


def at(value, index):
    """`value[index]`, through any nesting."""
    if isinstance(value, dict):
        return {key: x[index] for key, x in value.items()}
    if isinstance(value, torch.Tensor):
        return value[index]
    items = [at(x, index) for x in value]
    return wn.RSSMState(*items) if isinstance(value, wn.RSSMState) else tuple(items)


def times(*bounds):
    return slice(None), slice(*bounds)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def observe(rssm, *inputs, **draw):
    states, _, prior, posterior = rssm.filter(*inputs, **draw)
    return states, prior, posterior


def test_a_step_is_the_core_then_the_posterior(rssm):
    state, (embed, action, is_first) = random_state(rssm, 2), sequence(2, 1)
    action["move"] = action["move"].clamp(-1, 1)
    states, prior, posterior = at(
        observe(rssm, embed, action, is_first, state, sample=False), (slice(None), 0)
    )
    code = torch.cat((torch.eye(3)[action["grip"] - 1], action["move"]), -1)[:, 0]
    deter = rssm.core(state.deter, state.stoch, code)
    assert_close(states.deter, deter)
    assert_close((prior, posterior), rssm.latent(deter, embed[:, 0]))
    assert_close(states.stoch, rssm.latent.draw(posterior, None))
    assert_close(states.features, torch.cat((deter, states.stoch), 1))


def test_a_sequence_equals_single_steps_and_two_chunks(rssm):
    inputs, start = sequence(2, 5), random_state(rssm, 2)
    inputs[2][0, 3] = True
    whole = observe(rssm, *inputs, start, sample=False)
    state = start
    for t in range(5):
        state = rssm.step(*at(inputs, (slice(None), t)), state, sample=False)
        assert_close(state, at(whole[0], (slice(None), t)))
    head = observe(rssm, *at(inputs, times(2)), start, sample=False)
    tail = observe(rssm, *at(inputs, times(2, 5)), at(head[0], (slice(None), -1)), sample=False)
    assert_close((head, tail), (at(whole, times(2)), at(whole, times(2, 5))))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32])
def test_after_a_reset_a_row_starts_afresh_whatever_came_before(rssm, dtype):
    embed, actions, is_first = sequence(2, 4)
    clean = observe(rssm, embed, actions, is_first, sample=False)
    is_first[0, 1] = True
    fresh = observe(rssm, *at((embed, actions, is_first), (0, slice(1, None))), sample=False)

    embed[0, 0], actions["move"][0, :2], actions["grip"][0, 1] = math.nan, math.nan, -7
    inputs = embed, actions, is_first.to(dtype)
    before = at(inputs, torch.arange(2))  # a copy
    output = observe(rssm, *inputs, sample=False)
    assert_close(at(output, (0, slice(1, None))), fresh)
    assert_close(at(output, 1), at(clean, 1))
    assert_close(inputs, before, equal_nan=True)


def test_a_reset_clears_a_carried_state_without_changing_it(rssm):
    inputs, state = sequence(2), random_state(rssm, 2)
    inputs[2][:] = True
    state.deter[0], state.stoch[1] = math.nan, math.inf
    before = at(state, torch.arange(2))
    output = rssm.step(*inputs, state, sample=False)
    assert_close(output, rssm.step(*inputs, sample=False))
    assert_close(state, before, equal_nan=True)
    gradients = torch.autograd.grad(output.deter.sum(), list(rssm.core.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_no_gradient_crosses_a_reset(rssm):
    (embed, actions, is_first), state = sequence(2, 3), random_state(rssm, 2)
    is_first[0, 1] = True
    sources = [x.requires_grad_() for x in (embed, actions["move"], *state)]
    features = observe(rssm, embed, actions, is_first, state)[0].features[:, -1]
    d_embed, d_move, *d_state = torch.autograd.grad(features.sin().sum(), sources)
    assert d_embed.any(-1).tolist() == [[False, True, True], [True] * 3]
    assert d_move.any(-1).tolist() == [[False, False, True], [True] * 3]
    assert all(gradient.any(-1).tolist() == [False, True] for gradient in d_state)


def test_the_initial_state_is_zero_or_learned(rssm):
    state = rssm.initial(2, 3)
    assert state.features.shape == (2, 3, rssm.feature_dim)
    if rssm.initial_deter is None:
        assert not state.features.any()
        return
    deter = rssm.initial_deter.tanh()
    mode = torch.eye(4)[rssm.latent.prior(deter).argmax(-1)].flatten()
    assert_close(at(state, (1, 2)), (deter, mode))
    inputs = sequence(2)
    inputs[2][:] = True
    rssm.step(*inputs, random_state(rssm, 2)).deter.sum().backward()
    assert rssm.initial_deter.grad.all()


@pytest.mark.parametrize("horizon", [0, 1, 3])
@pytest.mark.parametrize("lead", [(), (2, 3), (0,)], ids=str)
def test_a_rollout_equals_imagining_its_actions(rssm, lead, horizon):
    start, seen = random_state(rssm, *lead), []

    def policy(state):
        seen.append(state)
        return {"grip": state.deter[..., :3].argmax(-1) + 1, "move": state.deter[..., :2].tanh()}

    states, actions = rssm.rollout(start, policy, horizon, generator=seeded(1))
    assert states.features.shape == (*lead, horizon, rssm.feature_dim)
    assert (actions["grip"].shape, actions["move"].shape) == ((*lead, horizon), (*lead, horizon, 2))
    assert_close(rssm.imagine(start, actions, generator=seeded(1)), states)
    before_each = [start, *(at(states, (..., t, slice(None))) for t in range(horizon))]
    assert_close(seen, before_each[:horizon])


def test_imagining_is_the_core_then_the_prior(rssm):
    state, actions = random_state(rssm, 2), random_value(ACTIONS, 2, 3)
    dream = rssm.imagine(state, actions, sample=False)
    for t in range(3):
        step = slice(None), t
        deter = rssm.step(torch.zeros(2, 8), at(actions, step), torch.zeros(2), state).deter
        state = wn.RSSMState(deter, rssm.latent.draw(rssm.latent.prior(deter), None))
        assert_close(at(dream, step), state)


def test_gradients_flow_through_a_frozen_rssm_to_the_policy(rssm):
    move = torch.zeros(2, 2, requires_grad=True)
    action = {"grip": torch.ones(2).long(), "move": move}
    states, _ = rssm.requires_grad_(False).rollout(random_state(rssm, 2), lambda _: action, 3)
    states.stoch[:, -1].sin().mul(torch.randn(rssm.stoch_dim)).sum().backward()
    assert move.grad.all()


def test_a_sequence_of_no_steps(rssm):
    states, prior, posterior = observe(rssm, *sequence(2, 0))
    assert states.features.shape == (2, 0, rssm.feature_dim)
    assert prior.shape == posterior.shape == (2, 0, *rssm.latent.param_shape)


def test_noise_comes_from_the_generator_alone_also_in_eval_mode(rssm):
    inputs = sequence(4, 3)
    outside = torch.get_rng_state()
    first, again, other = (rssm.eval()(*inputs, generator=seeded(s))[0].stoch for s in (1, 1, 2))
    rssm(*inputs, sample=False)
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(outside, torch.get_rng_state())
    assert_close(wn.set_fast(rssm, False)(*inputs, generator=seeded(1))[0].stoch, first)


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "autocast"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_state_leaves_in_the_dtype_it_came_in(rssm, precision, dtype):
    inputs = sequence(2, 3)
    state = wn.RSSMState(*(x.to(dtype) for x in random_state(rssm, 2)))
    if precision != "autocast":
        rssm.to(getattr(torch, precision))
    with torch.autocast("cpu", enabled=precision == "autocast"):
        outputs = (
            observe(rssm, *inputs, state)[0],
            rssm.step(*at(inputs, (slice(None), 0)), state),
            rssm.imagine(state, inputs[1]),
            rssm.rollout(state, lambda _: random_value(ACTIONS, 2), 2)[0],
        )
    assert all(x.dtype == dtype and x.isfinite().all() for output in outputs for x in output)
