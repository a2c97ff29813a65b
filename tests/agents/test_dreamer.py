import copy
import functools
import math
import tempfile

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import worldnets as wn
from tests import official
from tests.accel import twins
from tests.accel.conftest import path  # noqa: F401
from tests.accel.twins import running
from tests.observations.samples import random_batch, scramble, small
from worldnets.spaces import Discrete, Vector

ACTIONS = {"grip": Discrete(3), "move": Vector((2,), low=-2, high=2)}


def make_agent(preset="v3", obs=None, actions=ACTIONS, kind=wn.Dreamer, heads=None, **options):
    config = small(preset, bins=9)
    model = wn.WorldModel(obs or Vector((3,)), actions, config, **heads or {})
    actor = wn.Actor.from_preset(model.config, actions, layers=1)
    critic = wn.Critic.from_preset(model.config, layers=1)
    return scramble(kind(model, actor, critic, **{"horizon": 3} | options))


@functools.cache
def official_update():
    """The reference values, and the gradients under our parameters' names."""
    wanted = official.tensors("update.npz")
    gradients = {name: x.numpy() for name, x in official.group(wanted, "grad").items()}
    unknown = {name: np.full_like(x, 1e9) for name, x in official.params().items()}
    with tempfile.TemporaryDirectory() as folder:
        run = official.load(official.copy_run(folder, unknown | gradients))
    named = wn.Dreamer(run.world_model, run.actor, run.critic).named_parameters()
    return wanted, {name: x for name, x in named if x.requires_grad and x.max() < 1e9}


def assert_official(prepare):
    (wanted, gradients), run = official_update(), official.load()
    agent = prepare(wn.Dreamer(run.world_model, run.actor, run.critic))
    out = agent(official.inputs() | {"is_last": wanted["is_last"]}, sample=False)
    out.loss.backward()
    found = {
        "loss": out.loss,
        "losses/policy": out.losses["policy"],
        "losses/value": out.losses["value"],
        "losses/repval": out.losses["replay_value"],
        "return_low": agent.return_norm.low,
        "return_high": agent.return_norm.high,
    }
    parts = {"actor": agent.actor, "critic": agent.critic.value, "world_model": agent.model}
    for name, part in parts.items():
        norms = [x.grad.norm() for x in part.parameters()]
        found[f"grad_norm/{name}"] = torch.stack(norms).norm()
    for name, value in found.items():
        assert official.error(value, wanted[name]) < 1e-4, name
    assert {name.split(".")[0] for name in gradients} == {"model", "actor", "critic"}
    for name, gradient in gradients.items():
        assert (agent.get_parameter(name).grad.cpu() - gradient).norm() < 1e-4 * gradient.norm()


def test_the_plain_path_equals_the_official_agent():
    assert_official(lambda agent: wn.set_fast(agent, False))


def test_each_fast_path_equals_the_official_agent(path):  # noqa: F811
    with running(path, ["layers", "filtering", "imagining"]):
        assert_official(path)


def test_it_trains_every_weight_and_acts():
    agent = make_agent()
    out = agent(random_batch(agent.model, 2, 4))
    out.loss.backward()
    for name, weight in agent.named_parameters():
        assert (weight.grad is None) == name.startswith("critic.slow"), name
    for name, x in out.metrics.items():
        assert x.shape == () and x.isfinite() and not x.requires_grad, name
    assert out.metrics["loss"] == out.loss
    row = agent.model.example_batch(2, 1)
    action, state = agent.act(row["obs"][:, 0], agent.model.action_space.example(2), [True, True])
    assert action["move"].abs().max() <= 2 and state.features.shape == (2, agent.model.feature_dim)


@pytest.mark.parametrize("mask", [None, "legal"])
def test_only_a_small_actor_runs_twice_and_it_learns_the_same(mask, monkeypatch):
    agent, rows = make_agent(obs={"legal": Discrete(2, shape=(3,), dtype=bool)}, mask=mask), {}
    for name, part in ("actor", agent.actor), ("critic", agent.critic.value):

        def count(_, inputs, name=name):
            rows[name] = rows.get(name, 0) + inputs[0][..., 0].numel()

        part.register_forward_pre_hook(count)
    batch, results = random_batch(agent.eval().model, 2, 5), []
    for few, passes in (0, 1), (10**6, 2):
        monkeypatch.setattr("worldnets.agents.dreamer._FEW_VALUES", few)
        rows.clear()
        out = agent(batch, generator=torch.Generator().manual_seed(0))
        results.append((out.losses, torch.autograd.grad(out.loss, [*agent.actor.parameters()])))
        assert rows == {"actor": passes * 10 * 3, "critic": 10 * 4 + 10}  # with the replay's
    twins.assert_close(*results)
    assert all(x.any() for x in results[0][1])


@pytest.mark.parametrize("preset, heads", [("v3_2023", {}), ("v3", {"continuation": False})])
def test_a_head_that_has_not_learnt_the_discount_is_discounted(preset, heads):
    class Constant(wn.Dreamer):
        def reward(self, dream):
            return torch.ones(dream.features.shape[:-1])

    agent = make_agent(preset, kind=Constant, heads=heads, lam=1.0)
    agent.critic.reset_parameters()  # it then predicts 0
    if agent.model.continuation is not None:
        agent.model.continuation.mlp.model[-1].bias.data.fill_(100)
    g = 1 - 1 / 333
    found = agent(random_batch(agent.model, 2, 4)).metrics["return"]
    assert found.item() == pytest.approx(((1 + g + g * g) + (1 + g) + 1) / 3)


def test_returns_and_the_actors_loss_can_be_replaced():
    class Changed(wn.Dreamer):
        def returns(self, reward, value, alive):
            return value[..., :-1] + 2

        def actor_loss(self, dream, advantage):
            return 0 * advantage

    agent = make_agent(kind=Changed).eval()
    agent.critic.reset_parameters()
    out = agent(random_batch(agent.model, 2, 4))
    assert out.metrics["advantage"].item() == pytest.approx(2, abs=0.01)
    assert not out.losses["policy"].any() and agent.return_norm.high == 0


@pytest.mark.parametrize("preset", ["v3", "state_space"])
def test_stored_states_go_round_through_a_replay(preset):
    agent = make_agent(preset).eval()
    model, whole = agent.model, random_batch(agent.model, 1, 6)
    whole["is_first"][:], whole["is_terminal"][:] = False, False
    replay = wn.SequenceReplay(model.obs_space, ACTIONS, 6, extras=agent.stored_specs, seed=0)
    for t in range(6):
        row = torch.utils._pytree.tree_map(lambda x, t=t: x[:, t], whole)
        replay.add(**row, is_last=[False])
    batch = replay.sample(1, 6, first_extras=True)
    out = agent(batch, sample=False)
    assert replay.update(batch["index"][:, 1:], out.stored) == 5

    batch = next(b for _ in range(99) if (b := replay.sample(1, 3))["index"][0, 0] == 3)
    found, wanted = agent(batch, sample=False).model.states.deter, out.model.states.deter[:, 3:]
    fresh = model(batch, sample=False).states.deter
    assert not torch.allclose(found, fresh, atol=1e-3)
    assert_close(found, wanted, atol=5e-3, rtol=0)
    del batch["extras"]["stoch"]
    with pytest.raises(ValueError, match="extras=agent.stored_specs"):
        agent(batch)


def test_a_transformer_keeps_no_states_in_a_replay_and_starts_from_none():
    agent = make_agent("transformer").eval()
    model, batch = agent.model, random_batch(agent.model, 2, 4)
    out = agent(batch, sample=False)
    assert agent.stored_specs == out.stored == model.dynamics.store(out.model.last) == {}
    without_cache = {"deter": out.model.states.deter, "stoch": out.model.states.stoch}
    with pytest.raises(ValueError, match="a state is one that acting never meets"):
        model.dynamics.restore(without_cache)
    # A replay from an earlier release holds such states.
    assert agent(batch | {"extras": without_cache}, sample=False).loss == out.loss


def test_an_agent_without_a_reward_head_learns_from_a_reward_of_its_own():
    class Curious(wn.Dreamer):
        def reward(self, dream):
            return torch.full(dream.features.shape[:-1], 2.0)

    agent = make_agent(kind=Curious, heads={"reward": False})
    batch = {name: x for name, x in random_batch(agent.model, 2, 4).items() if name != "reward"}
    assert agent(batch).metrics["reward"] == 2


@pytest.mark.parametrize("spec", [Discrete(2, shape=(3,), dtype=bool), Vector((3,), "int8")])
def test_masks_are_observed_at_the_start_and_then_predicted(spec):
    class Watched(wn.Dreamer):
        def reward(self, dream):
            self.chosen = dream.actions["grip"]
            return super().reward(dream)

    agent = make_agent(obs={"legal": spec}, kind=Watched, mask="legal")
    last = agent.model.decoder.mlp_decoder.mlp.model[-1]
    last.weight.data.zero_()
    only_2 = [9, 0, 9, 0, 0, 9] if isinstance(spec, Discrete) else [0, 0, 0.7]
    last.bias.data.copy_(torch.tensor(only_2))
    batch = random_batch(agent.model, 4, 4)
    batch["obs"]["legal"][:] = torch.tensor([0, 1, 0])
    batch["obs"]["legal"][0, 0] = 0  # a finished game
    assert agent(batch).loss.isfinite()
    assert (agent.chosen[1:, :, 0] == 1).all() and (agent.chosen[..., 1:] == 2).all()
    obs = {"legal": batch["obs"]["legal"][:, 1]}
    action, _ = agent.act(obs, agent.model.action_space.example(4), [True] * 4)
    assert action["grip"].tolist() == [1] * 4


@pytest.mark.parametrize(
    "options, message",
    [
        ({"mask": "absent"}, "flat key that the model decodes"),
        ({"mask": {"move": ""}}, "one flag per choice"),
        ({"horizon": 0}, "`horizon` must be at least 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        make_agent(**options)


def test_parts_that_do_not_fit_are_named():
    agent = make_agent()
    with pytest.raises(ValueError, match="The critic reads 5 features"):
        wn.Dreamer(agent.model, agent.actor, wn.Critic(5))
    with pytest.raises(ValueError, match="The actor chooses"):
        wn.Dreamer(agent.model, wn.Actor(agent.model.feature_dim, Discrete(2)), agent.critic)
    with pytest.raises(TypeError, match="an Actor and a Critic; got Critic and Actor"):
        wn.Dreamer(agent.model, agent.critic, agent.actor)
    with pytest.raises(TypeError, match="takes a wn.Model, got DataParallel"):
        wn.Dreamer(torch.nn.DataParallel(agent.model))
    with pytest.raises(ValueError, match="no reward head; give it one, or replace `reward`"):
        make_agent(heads={"reward": False})


def test_a_generator_is_the_only_source_of_noise():
    agent = make_agent().eval()
    batch, before = random_batch(agent.model, 2, 4), torch.get_rng_state()
    first, again, other = (
        agent(batch, generator=torch.Generator().manual_seed(seed)).loss for seed in (1, 1, 2)
    )
    assert first == again != other and torch.get_rng_state().equal(before)


def update(agent, optimizer, batch):
    out = agent(batch)
    optimizer.zero_grad()
    out.loss.backward()
    optimizer.step()
    agent.update_slow()
    return out.metrics


@pytest.mark.parametrize("preset", ["v3", "transformer", "state_space", "r2dreamer"])
def test_an_update_never_reads_a_value_on_the_host(preset):
    """Meta tensors have no values, so any such read raises."""
    agent = make_agent(preset)
    batch = torch.utils._pytree.tree_map(lambda x: x.to("meta"), random_batch(agent.model, 2, 3))
    optimizer, uploads = wn.LaProp(agent.to("meta").parameters(), heads_of=agent), []

    class Uploads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), keywords=None):
            result = function(*args, **keywords or {})
            if "copy" in function.__name__ and isinstance(result, torch.Tensor) and result.is_meta:
                uploads.extend(x for x in args if isinstance(x, torch.Tensor) and x.is_cpu)
            return result

    update(agent, optimizer, batch)
    with Uploads():
        assert update(agent, optimizer, batch)["loss"].is_meta
    assert not uploads


@pytest.mark.slow
def test_an_update_compiles_whole_and_only_once():
    agent, graphs = make_agent(horizon=2), []
    twin = copy.deepcopy(agent)
    batches = [random_batch(agent.model, 2, 2) for _ in range(4)]

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    optimizers = [wn.LaProp(each.parameters(), 1e-2, warmup=2) for each in (agent, twin)]
    whole = functools.partial(torch.compile, backend=backend, fullgraph=True)
    agent.compile(backend=backend, fullgraph=True)
    agent.update_slow, counts = whole(agent.update_slow), []
    optimizers[0].step = torch.compile(optimizers[0].step, backend=backend)
    for batch in batches:
        for each, optimizer in zip((agent, wn.set_fast(twin, False)), optimizers, strict=True):
            torch.manual_seed(1)
            update(each, optimizer, batch)
        counts.append(len(graphs))
    assert counts[1] == counts[3]  # the first step also makes the optimiser's state
    assert_close(agent.state_dict(), twin.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "size", "actions", "weight"),
    [
        ("dreamer_v3", "tiny", Discrete(3), 1e-2),
        ("dreamer_v3", "tiny", ACTIONS, 1e-2),
        ("dreamer_v3", "1m", Discrete(3), 3e-4),
        ("r2dreamer", "tiny", Discrete(3), 1e-2),
        ("r2dreamer", "tiny", ACTIONS, 3e-4),
    ],
)
def test_only_a_tiny_agent_departs_from_the_papers_entropy(name, size, actions, weight):
    model = wn.create_model(name, Vector(2), actions, size)
    assert wn.Dreamer(model).entropy_weight == weight
    assert wn.Dreamer(model, entropy_weight=0.0).entropy_weight == 0


def test_an_actor_that_learns_through_the_dynamics_gets_the_returns_gradient():
    model = wn.create_model("dreamer_v3", wn.spaces.Vector(2), wn.spaces.Vector(1, low=-1, high=1))
    agent = (
        scramble(wn.Dreamer(model, backprop=True, entropy_weight=0, horizon=3), 0.1).double().eval()
    )
    batch, bias = model.example_batch(2, 2), agent.actor.mlp.model[-1].bias
    agent(batch, sample=False).losses["policy"].sum().backward()
    assert bias.grad[0] and not any(
        x.grad is not None for x in (*model.parameters(), *agent.critic.parameters())
    )
    with pytest.raises(ValueError, match="discrete action"):
        wn.Dreamer(
            wn.create_model("dreamer_v3", wn.spaces.Vector(2), wn.spaces.Discrete(2)), backprop=True
        )


def test_centred_advantages_have_no_mean():
    class Watched(wn.Dreamer):
        def actor_loss(self, dream, advantage):
            return advantage

    spaces = wn.spaces.Vector(2), wn.spaces.Vector(1, low=-1, high=1)
    model = wn.create_model("dreamer_v3", *spaces)
    agent, batch = scramble(Watched(model, horizon=3), 0.1).eval(), random_batch(model, 4, 4)
    centred = agent(batch, sample=False).losses["policy"]
    agent.centred = False
    plain = agent(batch, sample=False).losses["policy"]
    assert centred.mean().abs() < 1e-3 * plain.mean().abs()


def test_saturation_costs_minus_the_log_of_the_tanhs_slope():
    actions = {"move": wn.spaces.Vector(2, low=1, high=5), "grip": wn.spaces.Discrete(2)}
    model = wn.create_model("dreamer_v3", wn.spaces.Vector(2), actions, continuation=False)
    agent = wn.Dreamer(model, horizon=1, saturation_weight=0).eval()
    batch = random_batch(model, 2, 3)
    with torch.no_grad():
        agent.actor.mlp.model[-1].weight.zero_()
        agent.actor.mlp.model[-1].bias.fill_(2)
    plain = agent(batch, sample=False).losses["policy"]
    agent.saturation_weight = 0.5
    added = agent(batch, sample=False).losses["policy"] - plain
    assert added.mean().item() == pytest.approx(0.5 * 2 * 2 * math.log(math.cosh(2)), rel=1e-3)


@pytest.mark.parametrize("stochastic", [False, True])
def test_an_agent_may_imagine_the_mode_and_still_draw_its_actions(stochastic):
    class Watched(wn.Dreamer):
        def reward(self, dream):
            dreams.append(dream)
            return super().reward(dream)

    model, dreams = wn.create_model("dreamer_v3", wn.spaces.Vector(2), wn.spaces.Discrete(9)), []
    Watched(model, horizon=2, stochastic=stochastic)(random_batch(model, 4, 4))
    deter, stoch = dreams[0].features[:, :, 1:].tensor_split([model.config.deter], -1)
    assert (
        torch.allclose(stoch, model.dynamics.latent.prior(deter)[..., 0, :], atol=1e-5)
        != stochastic
    )
    assert (dreams[0].actions != dreams[0].policy.mode).any()


def test_the_model_and_the_agent_have_their_own_rates_and_schedules():
    from worldnets.run.loops import set_rate

    agent = wn.Dreamer(
        wn.create_model("dreamer_v1", wn.spaces.Vector(2), wn.spaces.Discrete(2), "published")
    )
    set_rate(optimizer := agent.make_optimizer(), 0.5, of_model=1.0)
    rates = {id(x): group["lr"] for group in optimizer.param_groups for x in group["params"]}
    assert {rates[id(x)] for x in agent.model.parameters()} == {6e-4}
    assert {rates[id(x)] for x in agent.actor.parameters()} == {4e-5}
