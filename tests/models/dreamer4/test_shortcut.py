import math
from collections import Counter

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from tests.models.dreamer4.parts import ACTIONS, dynamics, reach, seeded, trained
from tests.observations.samples import random_value
from worldnets.spaces import Discrete, Vector

gym = pytest.importorskip("gymnasium")


def frames(*lead, space=ACTIONS):
    latents = torch.randn(*lead, 2, 3).double().tanh()
    return latents, random_value(space, *lead), torch.zeros(lead, dtype=torch.bool)


def with_network(network, **options):
    """Dynamics whose guess at z is `network(x, signal, step)`."""
    model = dynamics(**options).double()
    model._denoise = lambda x, signal, step, *_: (
        network(x, signal[..., None, None], step[..., None, None]),
        (torch.zeros(*x.shape[:-3], 1, 1, 1, 1),),
    )
    return model


@pytest.mark.parametrize(
    "step, loss, gradient",
    [
        # x = 0.5 z + 0.5 noise = 1, F = 0.5 + 0.5 + 0.125, and the weight is 0.9 * 0.5 + 0.1.
        (1 / 8, 0.55 * (1.125 - 3) ** 2, 0.55 * 2 * (1.125 - 3)),
        # v = (1.5 - 1) / 0.5 = 1. The half steps: v1 = (1.25 - 1) / 0.5 = 0.5, which leads to
        # x = 1.125 at a signal of 0.75, and v2 = (1.5625 - 1.125) / 0.25 = 1.75.
        (1 / 2, 0.55 * 0.5**2 * (1 - 1.125) ** 2, 0.55 * 0.5**2 * 2 * (1 - 1.125) / 0.5),
    ],
    ids=["smallest", "larger"],
)
def test_the_loss_equals_values_worked_out_by_hand(step, loss, gradient):
    gain, one = torch.tensor(0.5, requires_grad=True), torch.ones(1, 2, 3).double()
    model = with_network(lambda x, signal, step: gain * x + signal + step)
    found = model._loss(3 * one, -one, *torch.tensor([[0.5], [step]]).double(), None, None)
    found.backward()
    assert (found.item(), gain.grad.item()) == pytest.approx((loss, gradient))


def test_without_sampling_it_is_the_smallest_step_from_half_the_signal():
    model = with_network(lambda x, signal, step: x + signal + step)
    loss = model(torch.ones(1, 2, 3), *frames(1)[1:], sample=False)
    assert loss.item() == pytest.approx(0.55 * (0.5 + 0.5 + 0.125 - 1) ** 2)


def test_each_frame_draws_its_own_step_and_a_signal_on_that_steps_grid():
    calls = []
    model = with_network(lambda *inputs: calls.append(inputs) or inputs[0], max_steps=4)
    (latents, *rows), before = frames(2, 3000), torch.get_rng_state()
    model(latents, *rows, generator=seeded())
    x, signal, step = calls[-1]
    counts = Counter(zip(step.flatten().tolist(), signal.flatten().tolist(), strict=True))
    wanted = {(1 / n, i / n): 6000 / 3 / n for n in (1, 2, 4) for i in range(n)}
    assert counts == pytest.approx(wanted, rel=0.12)
    noise = (x - signal * latents) / (1 - signal)
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.02)
    assert torch.get_rng_state().equal(before)


def test_a_context_has_the_noise_of_the_past_and_few_sequences_take_larger_steps():
    calls = []
    model = with_network(lambda *inputs: calls.append(inputs) or inputs[0])
    loss = model(*frames(4000, 3), context=2, shortcut_share=0.25)
    _, signal, step = calls[-1]
    assert (signal[:, :2] == 7 / 8).all() and (step[:, :2] == 1 / 8).all()
    assert not loss[:, :2].any() and loss[:, 2].any()
    assert (step[:, 2] > 1 / 8).double().mean().item() == pytest.approx(0.25 * 3 / 4, abs=0.02)
    with pytest.raises(ValueError, match="`context` must be from 0 to 2"):
        model(*frames(3), context=3)


def test_a_network_that_knows_the_latents_has_no_loss_and_samples_them():
    latents, actions, is_first = frames(50, 1)
    model = with_network(lambda x, signal, step: latents)
    assert model(latents, actions, is_first).max() < 1e-20
    for steps in (1, 2, 8):
        carry = model.observe(latents, actions, is_first)
        assert_close(model.imagine(carry, actions, steps)[0], latents)


def test_no_frame_sees_a_later_one_or_an_earlier_episode():
    model, (latents, _, is_first) = trained(dynamics(Vector(2))), frames(6)
    is_first[3], levels = True, torch.full((6,), 0.5)
    actions = torch.rand(6, 2).double().requires_grad_()
    guess, _ = model._denoise(latents.requires_grad_(), levels, levels, actions, is_first)
    assert reach(guess, latents) == [[0], [0, 1], [0, 1, 2], [3], [3, 4], [3, 4, 5]]
    # A row's action led to it, so a first row has none.
    loss = model(latents, actions, is_first)
    assert [max(steps, default=None) for steps in reach(loss, actions)] == [0, 1, 2, None, 4, 5]
    assert torch.autograd.grad(loss.sum(), latents, allow_unused=True) == (None,)


def test_nan_stays_in_its_episode():
    model, (latents, actions, is_first) = trained(dynamics()), frames(5)
    is_first[3] = True
    wanted = model(latents, actions, is_first, generator=seeded())
    latents[1], actions["move"][3], actions["grip"][3] = math.nan, math.nan, -7
    wanted[1:3] = math.nan
    assert_close(model(latents, actions, is_first, generator=seeded()), wanted, equal_nan=True)
    carry = model.observe(latents, actions, is_first)
    assert model.imagine(carry, random_value(ACTIONS, 2))[0].isfinite().all()


@torch.no_grad()
@pytest.mark.parametrize("steps", [1, 4])
def test_cached_generation_equals_a_full_pass_for_every_step(steps):
    """Six frames are more than the window of four."""
    model, (latents, actions, is_first) = trained(dynamics(layers=4)), frames(2, 6)
    is_first[0, 2], generator = True, seeded()
    seen = tree_map(lambda x: x[:, :3], (latents, actions, is_first))
    carry = model.observe(*seen, generator=generator)
    found, _ = model.imagine(
        carry, tree_map(lambda x: x[:, 3:], actions), steps, generator=generator
    )

    def noise(count):
        return torch.randn(2, count, 2, 3, generator=generator, dtype=torch.float64)

    generator.manual_seed(0)
    codes, past = model._encode(actions, is_first[..., None]), 7 / 8 * seen[0] + noise(3) / 8
    for t in range(3, 6):
        x = noise(1)
        for signal in (torch.arange(steps) / steps).tolist():
            levels = torch.tensor([[7 / 8] * t + [signal], [1 / 8] * t + [1 / steps]])
            rows = *levels[:, None].expand(2, 2, -1), codes[:, : t + 1], is_first[:, : t + 1]
            guess = model._denoise(torch.cat((past, x), 1), *rows)[0][:, t:]
            x = x + (guess - x) / (1 - signal) / steps
        assert_close(found[:, t - 3], x[:, 0])
        past = torch.cat((past, 7 / 8 * x + noise(1) / 8), 1)


def test_a_dream_can_go_on_from_its_cache():
    model, actions = trained(dynamics()), random_value(ACTIONS, 2, 4)
    start, generator = model.observe(*frames(2, 2)), seeded()
    whole, last = model.imagine(start, actions, generator=seeded())
    _, carry = model.imagine(start, tree_map(lambda x: x[:, :1], actions), generator=generator)
    rest = model.imagine(carry, tree_map(lambda x: x[:, 1:], actions), generator=generator)
    assert_close(rest, (whole[:, 1:], last))


def test_the_network_tells_every_signal_and_step_apart():
    model, (latents, actions, is_first) = trained(dynamics()), frames(1, 1)
    levels = torch.tensor([(i / n, 1 / n) for n in (1, 2, 4, 8) for i in range(n)]).T[..., None]
    x, codes = latents.expand(15, 1, 2, 3), model._encode(actions, None).expand(15, 1, -1)
    guesses, _ = model._denoise(x, *levels, codes, is_first.expand(15, 1))
    assert torch.pdist(guesses.flatten(1)).min() > 1e-4


@pytest.mark.parametrize(
    "space",
    [
        Discrete(9, start=-1),
        Vector((), low=0, high=9),
        gym.spaces.Box(-1, 1, (2, 3)),
        gym.spaces.MultiBinary(4),
        gym.spaces.Dict(a=gym.spaces.Tuple((gym.spaces.MultiDiscrete([2, 5]),) * 2)),
    ],
    ids=str,
)
def test_any_action_space_steers_the_dream(space):
    model = trained(dynamics(space))
    rows = frames(3, 2, space=model.action_space)
    rows = rows[0], *tree_map(torch.Tensor.numpy, rows[1:])
    assert model(*rows).isfinite().all()
    carry, plans = model.observe(*rows), [random_value(model.action_space, 3, 2) for _ in "ab"]
    one, again, other = (model.imagine(carry, plans[i], generator=seeded())[0] for i in (0, 0, 1))
    assert one.shape == (3, 2, 2, 3) and one.equal(again) and not one.equal(other)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"max_steps": 6}, "power of 2"),
        ({"max_steps": 1}, "`max_steps` must be at least 2"),
        ({"context_noise": math.nan}, "`context_noise` from 0 to 1"),
        ({"time_every": 3}, "No layer attends over time"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        dynamics(**options)


def test_inputs_that_do_not_fit_are_named():
    model, (latents, actions, is_first) = dynamics(), frames(2, 3)
    with pytest.raises(ValueError, match="tokenizer's `latent_shape`"):
        model(latents.mT, actions, is_first)
    with pytest.raises(ValueError, match="is_first has leading dimensions"):
        model(latents, actions, is_first[0])
    carry = model.observe(latents, actions, is_first)
    with pytest.raises(ValueError, match="`steps` must divide max_steps=8"):
        model.imagine(carry, actions, 3)
    for lead in (2,), (2, 0), (3, 1):
        with pytest.raises(ValueError, match=r"the carry, \(2,\), and then at least one step"):
            model.imagine(carry, random_value(ACTIONS, *lead))
