"""The presets that change DreamerV3's dynamics or its objective, each as a whole model."""

import math
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import worldnets as wn
from tests.observations.samples import random_batch, random_value, scramble, small
from worldnets.layers.branches import Branches
from worldnets.models.dreamer.dynamics import CategoricalLatent, ParallelDynamics, SequenceCore
from worldnets.spaces import Discrete, Vector

ACTIONS = {"grip": Discrete(3, start=1), "move": Vector((2,), low=-1, high=1)}
CONFIGS = {
    "transformer": small("transformer"),
    "state_space": small("state_space"),
    "min_gru": small("state_space", core="min_gru", latent="gaussian"),
    "r2dreamer": small("r2dreamer"),
}
LENGTH = 11  # the transformer's two windows of 3 reach back over 5 steps

every_kind = pytest.mark.parametrize("kind", CONFIGS)
parallel_kinds = pytest.mark.parametrize("kind", list(CONFIGS)[:3])


def build(kind):
    return scramble(wn.WorldModel(Vector(2), ACTIONS, CONFIGS[kind])).double()


def episodes(model):
    """Three rows: without a reset, with one at the start and one inside, and with two in a row."""
    is_first = torch.zeros(3, LENGTH, dtype=torch.bool)
    is_first[[1, 1, 2, 2], [0, 7, 3, 4]] = True
    return random_batch(model, 3, LENGTH) | {"is_first": is_first}


def at(tree, steps):
    return tree_map(lambda x: x[:, steps], tree)


def gradients(model, y):
    weights = torch.arange(y.numel()).sin().view(y.shape).to(y)
    found = torch.autograd.grad(y, list(model.parameters()), weights, materialize_grads=True)
    return dict(zip(dict(model.named_parameters()), found, strict=True))


@every_kind
def test_the_whole_equals_step_by_step_with_gradients(kind):
    model, state, steps = build(kind), None, []
    batch = episodes(model)
    whole = model(batch, sample=False)
    for t in range(LENGTH):
        row = at(batch, t)
        state = model.step(row["obs"], row["prev_action"], row["is_first"], state, sample=False)
        steps.append(state.features)
    both = torch.stack(steps, 1), whole.states.features
    assert_close((both[0], state), (both[1], whole.last))
    assert_close(*(gradients(model, features) for features in both))


@every_kind
@pytest.mark.parametrize("cuts", [(4,), (1, 3, 3, 10)], ids=str)
def test_the_whole_equals_chunks_with_a_carried_state_with_gradients(kind, cuts):
    def rows(out):
        losses = [loss[..., None] for loss in out.losses.values() if loss.dim()]
        return torch.cat((out.states.features, out.prior.flatten(2), *losses), -1)

    model, state, chunks = build(kind), None, []
    batch = episodes(model)
    whole = model(batch, sample=False)
    for start, stop in pairwise((0, *cuts, LENGTH)):
        out = model(at(batch, slice(start, stop)), state=state, sample=False)
        state = out.last
        chunks.append(rows(out))
    both = torch.cat(chunks, 1), rows(whole)
    assert_close((both[0], state), (both[1], whole.last))
    assert_close(*(gradients(model, x) for x in both))


@parallel_kinds
def test_the_loop_and_the_scan_draw_the_same_latents(kind):
    model, batch = build(kind), episodes(build(kind))
    fast, plain = (
        wn.set_fast(model, on)(batch, generator=torch.Generator().manual_seed(1))
        for on in (True, False)
    )
    assert_close(fast, plain)
    assert not torch.allclose(fast.states.stoch, model(batch, sample=False).states.stoch)


@every_kind
@torch.no_grad()
def test_nothing_crosses_is_first_not_even_nan(kind):
    model = build(kind)
    batch = random_batch(model, 2, 7) | {"is_first": (torch.arange(7) == 3).expand(2, 7)}
    wanted = model(at(batch, slice(3, None)), sample=False)
    batch["obs"][:, 2], batch["prev_action"]["move"][:, :4] = math.nan, math.nan
    batch["prev_action"]["grip"][:, 3] = -1
    state = tree_map(lambda x: torch.full_like(x, math.nan), wanted.last)
    out = model(batch, state=state, sample=False)
    assert out.states.deter[:, :3].isnan().all()
    assert_close(at(out.states, slice(3, None)), wanted.states)
    plan = random_value(ACTIONS, 2, 3)
    assert_close(*(model.dynamics.imagine(x.last, plan, sample=False) for x in (out, wanted)))


@pytest.mark.parametrize("kind, oldest", [("transformer", 5), ("state_space", 0), ("min_gru", 0)])
def test_deter_reads_the_earlier_observations_within_its_reach(kind, oldest):
    model = build(kind)
    batch = episodes(model)
    embed = torch.randn(3, LENGTH, 8).double().requires_grad_()
    states = model.dynamics.filter(embed, batch["prev_action"], batch["is_first"]).states
    states.deter[0, 10, 0].backward()
    assert embed.grad.any(-1).nonzero().tolist() == [[0, t] for t in range(oldest, 10)]


@parallel_kinds
@torch.no_grad()
def test_a_dream_equals_the_core_run_once_over_the_real_and_the_dreamt_steps(kind):
    model = build(kind)
    batch, dynamics = episodes(model), model.dynamics
    seen = model(at(batch, slice(4)) | {"is_first": torch.zeros(3, 4)})
    dream = dynamics.imagine(seen.last, at(batch["prev_action"], slice(4, None)), sample=False)
    stoch = torch.cat((0 * dream.stoch[:, :1], seen.states.stoch, dream.stoch[:, :-1]), 1)
    codes = wn.dynamics.encode_actions(ACTIONS, batch["prev_action"]).clamp(-1, 1).double()
    assert_close(dream.deter, dynamics.core(stoch, codes)[0][:, 4:])
    assert_close(dream.stoch, dynamics.latent.draw(dynamics.latent.prior(dream.deter), None))


@parallel_kinds
@torch.no_grad()
def test_imagination_may_start_from_any_step_as_if_filtering_had_stopped_there(kind):
    model = build(kind)
    before, batch = model(episodes(model)).last, episodes(model)
    states = model(batch, state=before, sample=False).states
    starts = model.dynamics.starts(states, batch["prev_action"], batch["is_first"], before)
    for t in (0, 4, LENGTH - 1):
        wanted = model(at(batch, slice(t + 1)), state=before, sample=False).last
        assert_close(starts.select(slice(None), t), wanted)


@parallel_kinds
def test_training_calls_each_module_as_often_for_any_length(kind):
    model, calls, counts = build(kind), [], []
    for module in model.modules():
        module.register_forward_hook(lambda *_: calls.append(1))
    for length in (2, 70):
        assert model(random_batch(model, 1, length)).loss.isfinite()
        counts.append(len(calls))
    assert counts[1] == 2 * counts[0]


def test_a_core_that_no_preset_has_comes_back_from_a_file(tmp_path):
    model = build("min_gru")
    batch = episodes(model)
    wn.save(model, tmp_path / "model")
    loaded = wn.load(tmp_path / "model")
    assert loaded.config == model.config and loaded.loss_weights == model.loss_weights
    assert_close(loaded(batch, sample=False), model(batch, sample=False), atol=0, rtol=0)


def test_a_core_can_mix_its_layers():
    layers = wn.MinGRU(6, 8), wn.TransformerBlock(8, 2, window=2), wn.StateSpaceLayer(8, 2)
    latent = CategoricalLatent(8, 8, 3, 4, hidden=4, posterior_reads_deter=False)
    dynamics = ParallelDynamics(SequenceCore(12, 5, layers, 4), latent, ACTIONS)
    model = wn.WorldModel(Vector(2), ACTIONS, small("v3"), dynamics=dynamics).eval()
    batch = episodes(model)
    head = model(at(batch, slice(5)), sample=False)
    tail = model(at(batch, slice(5, None)), state=head.last, sample=False)
    assert_close(tail.states, at(model(batch, sample=False).states, slice(5, None)))


def test_mistakes_are_explained():
    for layers in [], [wn.TransformerBlock(8, 2)]:
        with pytest.raises(ValueError, match="Give attention a `window`"):
            SequenceCore(12, 5, layers)
    with pytest.raises(ValueError, match="posterior_reads_deter=False"):
        core = SequenceCore(12, 5, [wn.MinGRU(8, 8)])
        ParallelDynamics(core, CategoricalLatent(8, 8, 3, 4), ACTIONS)
    with pytest.raises(ValueError, match="no `learn_initial`"):
        small("transformer", learn_initial=True)
    model = build("transformer")
    batch = random_batch(model, 2, 3)
    with pytest.raises(TypeError, match="go on from `out.last`"):
        model(batch, state=at(model(batch).states, -1))
    for other in (
        build("state_space"),
        wn.WorldModel(Vector(2), ACTIONS, small("transformer", core_layers=3)),
    ):
        with pytest.raises(ValueError, match="`carry` must"):
            model(batch, state=other(batch).last)


@torch.no_grad()
def test_a_bfloat16_model_keeps_a_float32_carry_through_acting_and_a_replay():
    model = build("state_space").bfloat16()
    row = at(episodes(model), 0)
    state = model.step(row["obs"], row["prev_action"], row["is_first"])
    dream = model.imagine(state, random_value(ACTIONS, 3, 2))
    for each in model.initial(3), state, model.restore(model.store(state)), dream.last:
        assert each.deter.dtype == torch.bfloat16
        assert {x.dtype for x in each.carry} == {torch.float32}


@pytest.mark.parametrize("context", [1, 3, 9])
@pytest.mark.parametrize("sample", [False, True])
def test_candidates_that_share_their_past_equal_those_with_copies(context, sample, monkeypatch):
    spaces = wn.spaces.Vector(2), wn.spaces.Discrete(3)
    model = scramble(wn.create_model("transformer", *spaces, window=5), 0.2).eval()
    steps, step = [], Branches.__call__
    monkeypatch.setattr(Branches, "__call__", lambda *x: steps.append(x) or step(*x))
    batch, plans, results = random_batch(model, 2, context), torch.randint(3, (2, 4, 7)), []
    for fast in (True, False):
        wn.set_fast(model, fast)
        state = model.observe(batch["obs"], batch["prev_action"], batch["is_first"], sample=False)
        draw = {"sample": sample, "generator": torch.Generator().manual_seed(0)}
        ahead = model.imagine_plans(state.last, plans, **draw)
        loss = ahead.features.square().mean() + ahead.reward.mean()
        grads = torch.autograd.grad(loss, list(model.dynamics.core.parameters()))
        results.append((ahead.features, ahead.reward, grads))
    assert len(steps) == 7 * model.config.core_layers
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
