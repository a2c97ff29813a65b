import math
from collections import Counter

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from tests.models.dreamer4.parts import ACTIONS, dynamics, reach, seeded, trained
from tests.observations.samples import random_value
from worldnets.models.dreamer4.shortcut import Frames, Noisy, ShortcutDynamics
from worldnets.spaces import Discrete, Vector

gym = pytest.importorskip("gymnasium")


def frames(*lead, space=ACTIONS):
    latents = torch.randn(*lead, 2, 3).double().tanh()
    return latents, random_value(space, *lead), torch.zeros(lead, dtype=torch.bool)


def with_network(network, **options):
    """Dynamics whose guess at z is `network(x, signal, step)`, and the inputs of each call."""
    model, calls = dynamics(**options).double(), []

    def denoise(noisy, carry, paired=False):
        inputs = noisy.latents, noisy.signal[..., None, None], noisy.step[..., None, None]
        x, halves = noisy.latents, zip(*(z.chunk(1 + paired, -3) for z in inputs), strict=True)
        calls.extend(halves)
        cache = torch.zeros(*calls[-1][0].shape[: -2 if paired else -3], 1, 1, 1, 1)
        return network(*inputs), x[..., 0, :], (cache,)

    model._denoise = denoise
    return model, calls


def test_the_loss_and_its_gradient_follow_the_formulas_of_shortcut_forcing():
    def velocity(x, signal, step):
        return (gain * x + signal + step - x) / (1 - signal)

    gain, (latents, *rows) = torch.tensor(0.5).double().requires_grad_(), frames(8, 5)
    model, calls = with_network(lambda x, signal, step: gain * x + signal + step)
    found, wanted = model(latents, *rows).flatten(), []
    for z, x, signal, step in zip(*(x.flatten(0, 1) for x in (latents, *calls[1])), strict=True):
        target = (z - x) / (1 - signal)
        if step > 1 / 8:
            first = velocity(x, signal, step / 2)
            target = (first + velocity(x + first * step / 2, signal + step / 2, step / 2)) / 2
        wanted.append(
            ((1 - signal) * (velocity(x, signal, step) - target.detach())).square().mean()
        )
    assert_close(found, torch.stack(wanted))
    assert_close(*(torch.autograd.grad(sum(losses), gain) for losses in (found, wanted)))


def test_without_sampling_the_guess_is_made_from_nothing_at_the_smallest_step():
    model, _ = with_network(lambda x, signal, step: x + signal + step)
    latents, actions, is_first = frames(1)
    assert model(torch.ones(1, 2, 3), actions, is_first, sample=False).item() == (1 / 8 - 1) ** 2
    carry = model.observe(latents, actions, is_first)
    assert (model.imagine(carry, actions, sample=False)[0] == 1 / 8).all()


def test_by_default_three_frames_in_four_have_a_real_target_and_half_are_pure_noise():
    model, calls = with_network(lambda x, *_: x, max_steps=4)
    (latents, *rows), before = frames(4, 6000), torch.get_rng_state()
    model(latents, *rows, generator=seeded())
    x, signal, step = calls[1]
    counts = Counter(zip(step.flatten().tolist(), signal.flatten().tolist(), strict=True))
    wanted = {
        (1 / n, i / n): 24000 * share * (0.5 * (i == 0) + 0.5 / n)
        for n, share in ((1, 1 / 8), (2, 1 / 8), (4, 3 / 4))
        for i in range(n)
    }
    assert counts == pytest.approx(wanted, rel=0.12)
    noise = (x - signal * latents) / (1 - signal)
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.02)
    assert torch.get_rng_state().equal(before)


def test_the_past_has_the_light_noise_of_sampling_and_a_context_has_no_loss():
    (model, calls), (latents, *rows) = with_network(lambda x, *_: x), frames(1000, 3)
    loss = model(latents, *rows, context=2, shortcut_share=0.5)
    past, signal, step = calls[0]
    assert (signal == 7 / 8).all() and (step == 1 / 8).all()
    assert (past - 7 / 8 * latents).std().item() == pytest.approx(1 / 8, rel=0.03)
    assert not loss[:, :2].any() and loss[:, 2].any()
    assert (calls[1][2] > 1 / 8).sum() == 1500
    with pytest.raises(ValueError, match="`context` must be from 0 to 2"):
        model(*frames(3), context=3)


def test_a_network_that_knows_the_latents_has_no_loss_and_samples_them():
    latents, actions, is_first = frames(50, 1)
    latents = latents[:1].expand(50, -1, -1, -1)
    model, _ = with_network(lambda x, *_: latents[0, 0].expand_as(x))
    assert model(latents, actions, is_first).max() < 1e-20
    for steps in (1, 2, 8):
        carry = model.observe(latents, actions, is_first)
        assert_close(model.imagine(carry, actions, steps)[0], latents)


def test_each_frame_is_denoised_from_the_past_that_imagining_it_would_have():
    model, (latents, actions, is_first) = trained(dynamics()), frames(2, 6)
    is_first[0, 2] = True
    found = model(latents, actions, is_first, sample=False)
    for t in (1, 3, 5):
        past = tree_map(lambda x, t=t: x[:, :t], (latents, actions, is_first))
        action = tree_map(lambda x, t=t: x[:, [t]], actions)
        guess, _ = model.imagine(model.observe(*past, sample=False), action, sample=False)
        assert_close(found[:, t], (guess[:, 0] - latents[:, t]).square().mean((1, 2)))


def turning(rows, length):
    """Each latent is a point on a circle, which the action turns left or right, or leaves."""
    actions = torch.randint(3, (rows, length))
    angles = 2 * math.pi * torch.rand(rows, 1) + 0.8 * (actions - 1).cumsum(1)
    latents = 0.8 * torch.stack((angles.cos(), angles.sin()), -1)[:, :, None]
    return latents, actions, (torch.arange(length) == 0).expand(rows, -1)


@pytest.mark.slow
def test_the_default_loss_learns_to_predict():
    sizes = {"width": 32, "heads": 2, "layers": 2, "time_every": 2, "window": 2, "registers": 0}
    model = ShortcutDynamics(Discrete(3), 1, 2, **sizes)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
    for done in range(300):
        optimizer.param_groups[0]["lr"] = 5e-3 * min(1, 2 - done / 150)
        optimizer.zero_grad()
        model(*turning(16, 4)).mean().backward()
        optimizer.step()
    latents, actions, is_first = turning(256, 6)
    carry = model.observe(latents[:, :3], actions[:, :3], is_first[:, :3])
    error, shuffled = (
        (model.imagine(carry, plan[:, 3:])[0] - latents[:, 3:]).square().mean().item()
        for plan in (actions, actions.roll(1, 0))
    )
    print(f"{error:.3f}, or {shuffled:.3f} with shuffled actions")
    assert error < 0.2 * 0.32 and shuffled > 3 * error  # 0.32 is the error of the mean frame


def test_no_frame_sees_a_later_one_or_an_earlier_episode():
    model, (latents, _, is_first) = trained(dynamics(Vector(2))), frames(6)
    is_first[3], levels = True, torch.full((6,), 0.5)
    actions = torch.rand(6, 2).double().requires_grad_()
    noisy = Frames(latents.requires_grad_(), actions, is_first)
    guess, *_ = model._denoise(Noisy(*noisy, levels, levels), None)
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
    codes, past = model._encode(actions, is_first), 7 / 8 * seen[0] + noise(3) / 8
    for t in range(3, 6):
        x = noise(1)
        for signal in (torch.arange(steps) / steps).tolist():
            levels = torch.tensor([[7 / 8] * t + [signal], [1 / 8] * t + [1 / steps]])
            noisy = Frames(torch.cat((past, x), 1), codes[:, : t + 1], is_first[:, : t + 1])
            guess = model._denoise(Noisy(*noisy, *levels[:, None].expand(2, 2, -1)), None)[0][:, t:]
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
    guesses, *_ = model._denoise(Noisy(x, codes, is_first.expand(15, 1), *levels), None)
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
