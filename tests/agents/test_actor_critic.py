import copy
import json
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import worldnets as wn

gym = pytest.importorskip("gymnasium")
spaces = gym.spaces
special = pytest.importorskip("scipy.special")
stats = pytest.importorskip("scipy.stats")

INF = np.inf
SPACES = {
    "discrete": spaces.Discrete(5),
    "offset": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([3, 4], start=[2, 0], dtype=np.int32),
    "grid": spaces.MultiDiscrete([[2, 3], [4, 2]]),
    "multi_binary": spaces.MultiBinary(3),
    "bool": spaces.Box(0, 1, (2,), bool),
    "box": spaces.Box(np.float32([-2, 0.1]), np.float32([2, 0.3])),
    "scalar": spaces.Box(3, 7, ()),
    "matrix": spaces.Box(np.float32([[0, 1], [2, 3]]), 4),
    "one_sided": spaces.Box(np.float32([0, -INF, 5, -INF]), np.float32([INF, -3, INF, INF])),
    "fixed": spaces.Box(np.float32([0.3, -1]), np.float32([0.3, 1])),
    "float64": spaces.Box(-0.1, 0.1, (2,), np.float64),
    "float16": spaces.Box(-0.5, 0.25, (2,), np.float16),
    "integers": spaces.Box(1, 9, (2,), np.uint8),
    "large_integers": spaces.Box(0, 2**24 + 3, (2,), np.int64),
    "nested": spaces.Dict(
        {
            "arm": spaces.Dict({"type": spaces.Discrete(3), "x.y": spaces.Box(0, 5, (2,))}),
            "pair": spaces.Tuple((spaces.Discrete(2), spaces.Box(-1, 1, (1,)))),
        }
    ),
}
MIXED = {"grip": spaces.Discrete(3), "move": spaces.Box(np.float32([0, -3]), np.float32([4, -2]))}


def lively(module):
    """Weights that give outputs far from the first ones, which are nearly constant."""
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def transparent(space, **options):
    """An actor whose output is its input."""
    width = wn.Actor(1, space).output_dim
    actor = wn.Actor(width, space, layers=0, **options)
    nn.init.eye_(actor.mlp.model[0].weight)
    return actor


def as_numpy(actor, action, row):
    leaves = actor.action_space.flatten(action)
    return actor.action_space.unflatten({k: x[row].detach().numpy() for k, x in leaves.items()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", SPACES)
def test_actions_lie_in_their_space_and_have_finite_scores(name, dtype):
    space = SPACES[name]
    actor = lively(wn.Actor(6, space, units=8, layers=1)).to(dtype)
    policy = actor.predict(torch.randn(4, 8, 6, dtype=dtype))
    for action in (policy.mode, policy.sample()):
        assert all(space.contains(as_numpy(actor, action, row)) for row in np.ndindex(4, 8))
        assert policy.log_prob(action).shape == policy.entropy().shape == (4, 8)
        assert policy.log_prob(action).isfinite().all() and policy.entropy().isfinite().all()
    assert space.contains(as_numpy(actor, actor.predict(torch.ones(6, dtype=dtype)).sample(), ()))
    assert actor.predict(torch.ones(0, 6, dtype=dtype)).entropy().shape == (0,)


@pytest.mark.parametrize("name", SPACES)
def test_the_world_model_imagines_under_the_actor(name):
    config = wn.presets.dreamer_v3("1m", deter=16, hidden=8, units=8, stoch=2)
    model = wn.WorldModel(wn.spaces.Vector(2), SPACES[name], config)
    actor = wn.Actor.from_preset(config, SPACES[name])
    with torch.no_grad():
        states, actions = model.rssm.rollout(
            model.rssm.initial(3), lambda s: actor.predict(s.features).sample(clip=False), 2
        )
    actor.predict(states.features).log_prob(actions).sum().backward()
    gradient = actor.mlp.model[-1].bias.grad
    assert gradient.isfinite().all() and gradient.any()


@given(st.lists(st.floats(-4, 4, width=32), min_size=7, max_size=7), st.integers(0, 2))
def test_the_distribution_follows_dreamers_formulas_in_the_spaces_units(outputs, grip):
    policy = transparent(MIXED).predict(torch.tensor(outputs))
    logits, m, s = np.split(np.array(outputs), [3, 5])
    centre, half = np.array([2, -2.5]), np.array([2, 0.5])
    normal = stats.norm(centre + half * np.tanh(m), half * (0.9 * special.expit(s + 2) + 0.1))
    move = [1.5, -1.0]  # the second is beyond its bound, as an unclipped draw may be
    wanted = special.log_softmax(logits)[grip] + normal.logpdf(move).sum()
    assert policy.log_prob({"grip": grip, "move": move}).item() == pytest.approx(wanted, 1e-4, 1e-4)
    entropy = stats.entropy(special.softmax(logits)) + normal.entropy().sum()
    assert policy.entropy().item() == pytest.approx(entropy, abs=1e-5)
    assert policy.mode["move"].tolist() == pytest.approx(normal.mean(), abs=1e-5)
    assert policy.mode["grip"] == logits.argmax()


def test_a_bound_has_the_probability_of_being_clipped_to_it():
    policy = transparent(spaces.Box(0, 4, ())).predict(torch.tensor([0.3, 0.0]).expand(20_000, 2))
    normal = stats.norm(2 + 2 * math.tanh(0.3), 2 * (0.9 * special.expit(2) + 0.1))
    draws = policy.sample()
    for bound, mass in ((0.0, normal.cdf(0)), (4.0, normal.sf(4))):
        assert policy.log_prob(bound)[0].exp().item() == pytest.approx(mass, rel=1e-4)
        assert (draws == bound).float().mean().item() == pytest.approx(mass, abs=0.01)
    assert stats.kstest(policy.sample(clip=False).detach(), normal.cdf).pvalue > 0.01


@pytest.mark.parametrize("clip", [True, False])
def test_reinforce_finds_the_true_gradient_of_a_clipped_action(clip):
    def expected_action(m, s):
        normal = stats.norm(math.tanh(m), 0.9 * special.expit(s + 2) + 0.1)
        return normal.expect(lambda x: x, lb=-1, ub=1) + normal.sf(1) - normal.cdf(-1)

    outputs = torch.tensor([0.8, -2.0], requires_grad=True)
    policy = transparent(spaces.Box(-1, 1, ())).predict(outputs.expand(200_000, 2))
    action = policy.sample(clip=clip).detach()
    (policy.log_prob(action) * action.clamp(-1, 1)).mean().backward()
    by_m = (expected_action(0.81, -2) - expected_action(0.79, -2)) / 0.02
    by_s = (expected_action(0.8, -1.99) - expected_action(0.8, -2.01)) / 0.02
    assert outputs.grad.tolist() == pytest.approx([by_m, by_s], abs=0.01)


@pytest.mark.parametrize("value", [-1.0, 1.0])
def test_a_saturated_mean_keeps_scores_and_gradients_finite(value):
    outputs = torch.tensor([40.0, -40.0], requires_grad=True)
    score = transparent(spaces.Box(-1, 1, ())).predict(outputs).log_prob(value)
    score.backward()
    assert score.item() == pytest.approx(stats.norm(1, 0.1).logcdf(value), rel=1e-4)
    assert outputs.grad.isfinite().all()


def test_a_draw_is_reparameterised_and_follows_its_generator():
    actor, outputs = transparent(MIXED), torch.zeros(50, 7, requires_grad=True)
    first, second = (
        actor.predict(outputs).sample(torch.Generator().manual_seed(1), clip=False) for _ in "ab"
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    first["move"].sum().backward()
    assert outputs.grad[0, :5].tolist() == [0, 0, 0, 2, 0.5]


def test_a_new_actor_is_nearly_uniform_and_centred():
    parts = wn.Actor(32, MIXED).predict(torch.randn(64, 32)).parts
    assert (parts["grip"].probs - 1 / 3).abs().max() < 0.02
    assert (parts["move"].mean - torch.tensor([2, -2.5])).abs().max() < 0.1


def test_unimix_is_a_floor_that_spares_masked_actions():
    actor = transparent(spaces.Discrete(3), unimix=0.01)
    logits = torch.tensor([100.0, -100.0, 100.0], requires_grad=True)
    assert actor.predict(logits).log_prob(1).exp().item() == pytest.approx(0.01 / 3)
    policy = actor.predict(logits.expand(5000, 3), np.int8([0, 1, 1]))
    assert policy.parts[""].probs[0].tolist() == pytest.approx([0, 0.005, 0.995])
    assert set(policy.sample().tolist()) == {1, 2} and policy.mode[0] == 2
    (policy.entropy() + policy.log_prob(policy.mode)).sum().backward()
    assert logits.grad.isfinite().all()


def test_masks_are_nested_like_the_space_and_may_differ_by_row():
    space = {"a": (spaces.Discrete(2, start=5), spaces.Box(0, 1)), "b": spaces.Discrete(9)}
    mask = {"a": (torch.tensor([[True, False], [False, True]]), None)}
    assert wn.Actor(2, space).predict(torch.ones(2, 2), mask).sample()["a"][0].tolist() == [5, 6]


@pytest.mark.parametrize("mask", [(np.int8([0, 0, 1]), np.int8([1, 0])), [0, 0, 1, 1, 0]])
def test_several_choices_take_gymnasiums_tuple_or_one_joined_mask(mask):
    policy = wn.Actor(2, spaces.MultiDiscrete([3, 2])).predict(torch.ones(9, 2), mask)
    assert policy.sample().tolist() == [[2, 0]] * 9 and not policy.entropy().any()


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"gripp": [1, 1, 0]}, "for action/gripp, but masks fit only"),
        ({"move": [1, 1]}, "for action/move, but"),
        ([1, 1, 0], "Nest it like the action space"),
        ({"grip": [0.0, -INF, 0.0]}, "action/grip must be bool or integer"),
        ({"grip": [1, 1]}, r"shape \(2, 2, 3\) or \(3,\)"),
        ({"grip": torch.ones(2, 3, dtype=torch.bool)}, r"got torch.bool \(2, 3\)"),
        ({"grip": [0, 1, 2]}, "expected 0 or 1"),
        ({"grip": [0, 0, 0]}, "at least 1 in every row"),
    ],
)
def test_a_wrong_mask_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        wn.Actor(2, MIXED, units=4).predict(torch.ones(2, 2, 2), mask)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wn.Actor(2, MIXED, min_std=0), "min_std"),
        (lambda: wn.Actor(2, MIXED, min_std=2), "max_std"),
        (lambda: wn.Actor(2, MIXED, unimix=2), "unimix"),
        (lambda: wn.Actor(2, MIXED, norm="batch"), "`norm` must be a class or one of"),
        (lambda: wn.Actor(2, MIXED, layers=-1), "layers"),
        (lambda: wn.Actor(2, MIXED).predict(torch.ones(3)), r"\(..., 2\)"),
        (lambda: wn.Actor(2, MIXED).predict(torch.ones(2)).log_prob({"grip": 0}), "action/move"),
        (lambda: wn.Actor.from_preset("12m", MIXED), "must be a preset"),
        (lambda: wn.Critic(2, "bernoulli"), "output"),
        (lambda: wn.Critic(2, slow_rate=0), "slow_rate"),
        (lambda: wn.Critic(2).loss(torch.ones(3, 2), torch.ones(3, 1)), "shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_critics_loss_adds_a_pull_toward_its_slow_copy():
    critic, features = lively(wn.Critic(3, "gaussian", units=4, layers=1)), torch.randn(5, 3)
    returns = torch.randn(5, requires_grad=True)
    normal = stats.norm(critic(features).detach())
    on_returns, on_slow = (-normal.logpdf(x.detach()) for x in (returns, critic.slow(features)))
    for weight in (0, 0.5):
        loss = critic.loss(features, returns, slow_weight=weight)
        assert loss.tolist() == pytest.approx(on_returns + weight * on_slow, rel=1e-5)
    loss.sum().backward()
    assert returns.grad is None
    assert all((p.grad is None) == key.startswith("slow") for key, p in critic.named_parameters())


def test_the_slow_copy_starts_equal_and_trails_at_its_rate():
    critic = wn.Critic(3, units=4, slow_rate=0.25)
    torch.testing.assert_close(critic.slow.state_dict(), critic.value.state_dict())
    before = copy.deepcopy(critic.slow.state_dict())
    lively(critic.value)
    critic.update_slow()
    wanted = {key: 0.75 * before[key] + 0.25 * x for key, x in critic.value.state_dict().items()}
    torch.testing.assert_close(critic.slow.state_dict(), wanted)


def test_the_critic_learns_returns_of_very_different_sizes():
    critic, features = wn.Critic(2, "symlog_two_hot", units=16, layers=1), torch.eye(2)
    optimizer = wn.LaProp(critic.parameters(), lr=0.05, warmup=0)
    for _ in range(200):
        optimizer.zero_grad()
        critic.loss(features, [-0.5, 300.0], slow_weight=0).mean().backward()
        optimizer.step()
    assert critic.predict(features).mean.tolist() == pytest.approx([-0.5, 300], rel=0.05)


def test_presets_give_their_widths_and_style():
    config = wn.presets.dreamer_v3("1m")
    trunk = 640 * 64 + 2 * 64 * 64 + 3 * (64 + 64)
    assert wn.summary(wn.Actor.from_preset(config, MIXED)).total_params == trunk + 65 * 7
    table = wn.summary(wn.Critic.from_preset(config))
    assert table.trainable_params == trunk + 65 * 255 == table.total_params / 2
    critic = wn.Critic.from_preset(wn.presets.dreamer_v2(), input_dim=5, layers=1)
    assert [type(layer) for layer in critic.value.mlp.model][1:-1] == [nn.ELU]
    assert critic(torch.ones(4, 5)).shape == (4,)


BUILDERS = {
    "actor": lambda: wn.Actor(np.int64(3), MIXED, units=4, unimix=0.1, norm=wn.LayerNorm),
    "critic": lambda: wn.Critic(3, units=4, bins=9, norm=None, activation=nn.Tanh),
}


@pytest.mark.parametrize("kind", BUILDERS)
def test_recorded_arguments_and_copies_give_the_same_module(kind):
    module, features = lively(BUILDERS[kind]()), torch.randn(2, 3)
    output = module(features)
    space = {"action_space": module.action_space} if kind == "actor" else {}
    rebuilt = type(module)(**space, **json.loads(json.dumps(module.arguments)))
    rebuilt.load_state_dict(module.state_dict())
    for twin in (rebuilt, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin(features), output) and twin.arguments == module.arguments


@pytest.mark.parametrize("kind", BUILDERS)
def test_reset_parameters_sets_everything_after_building_on_meta(kind):
    with torch.device("meta"):
        module = BUILDERS[kind]()
    for parameter in module.to_empty(device="cpu").parameters():
        nn.init.constant_(parameter, math.nan)
    module.reset_parameters()
    assert module(torch.randn(8, 3)).abs().max() < 0.1
    if kind == "critic":
        torch.testing.assert_close(module.slow.state_dict(), module.value.state_dict())


class Acting(nn.Module):
    def __init__(self):
        super().__init__()
        names = "multi_discrete", "box", "one_sided", "integers", "discrete"
        self.actor = lively(wn.Actor(4, {name: SPACES[name] for name in names}, units=8, layers=1))

    def forward(self, features, mask):
        policy = self.actor.predict(features, {"discrete": mask})
        return policy.mode, policy.entropy(), policy.sample()["discrete"]


def acting_inputs(batch):
    return torch.randn(batch, 4), torch.eye(5, dtype=torch.bool)[torch.randint(5, (batch,))]


def exported(module):
    batch = torch.export.Dim("batch")
    return torch.export.export(module, acting_inputs(3), dynamic_shapes=({0: batch}, {0: batch}))


@pytest.mark.slow
def test_the_policy_exports_with_a_dynamic_batch():
    module = Acting()
    program = exported(module).module()
    for inputs in map(acting_inputs, (1, 5, 7)):
        torch.testing.assert_close(program(*inputs), module(*inputs))


@pytest.mark.slow
def test_the_policy_runs_in_onnxruntime():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    module, (features, mask) = Acting().eval(), acting_inputs(7)
    onnx = torch.onnx.export(exported(module), verbose=False).model_proto.SerializeToString()
    session = runtime.InferenceSession(onnx, providers=["CPUExecutionProvider"])
    found = session.run(None, {"features": features.numpy(), "mask": mask.numpy()})
    mode, *others = module(features, mask)
    torch.testing.assert_close([torch.from_numpy(x) for x in found], [*mode.values(), *others])


def test_a_real_environment_takes_the_actions():
    env = gym.make("Pendulum-v1")
    actor, recorder = lively(wn.Actor(3, env.action_space, units=8)), wn.Recorder(env)
    recorder.reset(seed=0)
    torques = []
    for _ in range(30):
        recorder.step(actor.predict(torch.from_numpy(recorder.obs)).sample())
        torques.append(recorder.prev_action.item())
    assert max(map(abs, torques)) == 2 and len(set(torques)) > 2


@pytest.mark.parametrize(
    "low, high, used", [(-np.inf, np.inf, (-1, 1)), (0, np.inf, (0, 1)), (-3e38, -5, (-7, -5))]
)
def test_the_environment_and_the_model_get_the_same_unbounded_action(low, high, used):
    space = spaces.Box(low, high, (1,))
    with pytest.warns(UserWarning, match=f"from .{used[0]}.0,. to .{used[1]}.0,."):
        actor = wn.Actor(2, space, units=4)
    actions = actor.predict(torch.zeros(2000, 2)).sample()
    assert tuple(map(float, actions.detach().aminmax())) == used
    assert wn.dynamics.encode_actions(space, actions).abs().max() == 1
