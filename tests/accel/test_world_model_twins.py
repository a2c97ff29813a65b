"""Every fast path of a whole world model against the plain one, on outputs and all gradients."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import worldnets as wn
from tests import official
from tests.accel.twins import (
    ACTIONS,
    act,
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
from tests.io.tiny import PRESETS
from worldnets._base import private

every_preset = pytest.mark.parametrize("preset", PRESETS)
both_cores = pytest.mark.parametrize("preset", ["dreamer_v3", "dreamer_v3_2023"])


def start_for(model, rows):
    state = (torch.randn(x.shape).to(x.device) for x in model.rssm.initial(rows))
    return wn.RSSMState(*(x.requires_grad_() for x in state))


def test_the_official_numbers(path):
    with running(path, ("layers", "filtering", "imagining")):
        official.assert_matches(path(official.load().world_model))


@every_preset
@pytest.mark.parametrize(
    "rows, length, sample", [(3, 5, True), (1, 9, False), (2, 1, True), (2, 3, True)]
)
def test_one_pass_with_resets(path, preset, rows, length, sample):
    ran = ("layers", "filtering")[: 1 + (length > 1)]
    assert_twins(
        world_model(preset), path, lambda m: learn(m, rows, length, sample=sample), ran=ran
    )


@both_cores
def test_a_given_state_gets_its_gradient(path, preset):
    def job(model):
        state = start_for(model, 3)
        return learn(model, state=state), [x.grad for x in state]

    assert_twins(world_model(preset), path, job)


@both_cores
def test_a_reset_clears_nan(path, preset):
    def job(model):
        batch, state = batch_for(model), start_for(model, 3).detach()
        state.deter[0], batch["prev_action"]["move"][0, 0] = torch.nan, torch.nan
        batch["is_first"][0, 0] = True
        out = model(batch, state=state)
        out.loss.backward()
        del out.details["before"]  # the state as it was given
        return out

    assert_twins(world_model(preset), path, job)


@both_cores
@pytest.mark.parametrize(
    "frozen",
    [("dynamics.core",), ("encoder", "dynamics.latent"), ("0.weight", "1.weight"), ("bias",)],
)
def test_frozen_weights(path, preset, frozen):
    model = world_model(preset)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen))
    assert_twins(model, path, lambda m: (learn(m), learn(m, length=1)))


@both_cores
def test_gradients_accumulate_over_changing_shapes(path, preset):
    shapes = (3, 5), (3, 5), (2, 4), (3, 5)
    assert_twins(world_model(preset), path, lambda m: [learn(m, *shape) for shape in shapes])


@both_cores
def test_two_forwards_before_one_backward(path, preset):
    def job(model):
        first = model(batch_for(model), state=start_for(model, 3))
        second = model(batch_for(model), state=first.last)
        (first.loss + 2 * second.loss).backward()
        return first, second

    assert_twins(world_model(preset), path, job)


def test_two_backwards_after_one_forward(path):
    def job(model):
        out = model(batch_for(model))
        out.losses["obs/image"].mean().backward(retain_graph=True)
        first = gradients(model)
        out.loss.backward()
        return first

    assert_twins(world_model(), path, job)


@every_preset
def test_later_optimiser_steps_see_the_new_weights(path, preset):
    def job(model):
        optimizer, outs = torch.optim.SGD(model.parameters(), 1e-3), []
        for _ in range(3):
            optimizer.zero_grad()
            outs.append(learn(model))
            optimizer.step()
        return outs, list(model.parameters())

    assert_twins(world_model(preset), path, job, 3e-4)


@every_preset
@pytest.mark.parametrize("rows, horizon", [(3, 4), (1, 2), (301, 2)])
def test_imagination(path, preset, rows, horizon):
    def job(model):
        state, actions = start_for(model, rows), actions_for(rows, horizon)
        actions["move"].requires_grad_()
        with torch.inference_mode():
            quick = model.rssm.imagine(state, actions)
        dream = model.rssm.imagine(state, actions)
        weighted(dream.features).backward()
        return quick, dream, actions["move"].grad, [x.grad for x in state]

    assert_twins(world_model(preset), path, job, ran=["imagining"])


@every_preset
@pytest.mark.parametrize("rows, freeze", [(3, False), (70, True)])
def test_a_rollout_with_a_policy(path, preset, rows, freeze):
    model = world_model(preset)
    actor = wn.Actor.from_preset(model.config, model.action_space)

    def job(both):
        model, actor = both

        def policy(state):
            return actor.predict(state.features).sample()

        model.requires_grad_(not freeze)
        with torch.no_grad():
            quick = model.rssm.rollout(start_for(model, rows), policy, 4)
        dream, actions = model.rssm.rollout(start_for(model, rows), policy, 4)
        weighted(dream.features).backward()
        return quick, dream, actions

    assert_twins(torch.nn.ModuleList([model, actor]), path, job, ran=["imagining"])


@every_preset
def test_acting(path, preset):
    ran = ["acting"] if path.name == "native" else []
    assert_twins(world_model(preset), path, act, ran=ran, word="compiled")


def test_acting_uses_the_running_statistics_of_an_encoder_of_ones_own(path):
    net = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.BatchNorm1d(4))
    net.output_dim, plain = 4, world_model()
    model = wn.WorldModel(plain.obs_space, ACTIONS, plain.config, encoders={"joints": net})
    assert_twins(model, path, act, ran=["acting"] if path.name == "native" else [], word="compiled")


@every_preset
def test_hessian_vector_products(path, preset):
    def job(model):
        loss = model(batch_for(model, 2, 3)).loss
        first = wn.training.flat_grad(loss, model, create_graph=True)
        weighted(first).backward()
        return first

    assert_twins(world_model(preset), path, job, 1e-3)


def test_inside_torchs_own_checkpointing(path):
    def job(model):
        loss = checkpoint(lambda batch: model(batch).loss, batch_for(model), use_reentrant=False)
        loss.backward()
        return loss

    assert_twins(world_model(), path, job)


@every_preset
def test_float64_agrees_to_rounding(path, preset):
    assert_twins(world_model(preset).double(), path, learn, 1e-10, word="default")


@pytest.mark.parametrize("has_instructions", [False, True])
def test_bfloat16_autocast_follows_the_weights(path, monkeypatch, has_instructions):
    monkeypatch.setattr(private, "cpu_has_bfloat16", lambda: has_instructions)

    def job(model):
        losses = []
        for scale in (1, 0.5):
            with torch.no_grad():
                for parameter in model.rssm.parameters():
                    parameter.mul_(scale)
            with torch.autocast(path.device, torch.bfloat16):
                out = model(batch_for(model, 64, 2))
            losses.append(
                (out.loss, out.states.deter, out.posterior, wn.training.flat_grad(out.loss, model))
            )
        return losses

    # Rounding could flip a categorical draw, which no tolerance would cover.
    assert_twins(world_model(latent="gaussian"), path, job, 0.1)


def test_noise_is_fresh_and_follows_the_generator(path):
    model = path(world_model())
    batch, generator = batch_for(model), torch.Generator(path.device)
    first, second = (model(batch).states.stoch for _ in range(2))
    assert (first != second).any()
    seeded = [model(batch, generator=generator.manual_seed(3)).states.stoch for _ in range(2)]
    assert torch.equal(*seeded)


def test_changed_settings_and_replaced_weights_are_noticed(path):
    def job(model):
        outs = [learn(model)]
        model.rssm.latent.unimix = 0.5
        outs.append(learn(model))
        model.load_state_dict({k: 0.9 * x for k, x in model.state_dict().items()}, assign=True)
        return outs, learn(model)

    assert_twins(world_model(), path, job)


def test_every_hook_still_runs(path):
    def job(model):
        learn(model)
        for module in model.modules():
            if isinstance(module, torch.nn.SiLU):
                module.register_forward_hook(lambda module, args, y: 0.5 * y)
        return learn(model)

    assert_twins(world_model(), path, job)


def test_keys_and_copies_are_unaffected(path):
    plain = world_model()
    model = path(copy.deepcopy(plain))
    learn(model)
    assert list(model.state_dict()) == list(plain.state_dict())
    batch = batch_for(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin(batch, sample=False), model(batch, sample=False))
