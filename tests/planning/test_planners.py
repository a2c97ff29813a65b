"""CEM and MPPI: on systems whose best plan is known, and on every kind of model and action."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import worldnets as wn
from tests.observations.samples import PRESETS, random_batch, scramble, small
from worldnets.models.dreamer.dynamics import encode_actions
from worldnets.spaces import Discrete, Vector

gym = pytest.importorskip("gymnasium")
linalg = pytest.importorskip("scipy.linalg")

OBS, FORCE = Vector((2,)), Vector((1,), low=-3, high=3)
NESTED = {"grip": Discrete([2, 3], start=1), "move": Vector((2,), low=[-2, 0], high=[2, 5])}
QUICK = {"horizon": 3, "candidates": 64, "elites": 8, "iterations": 5}
FEWER = {"candidates": 256, "elites": 32}
# A cart's position and speed under a force. A step costs x Q x + R u u, with x the new state.
A, B = torch.tensor([[1.0, 0.5], [0.0, 1.0]]), torch.tensor([[0.125], [0.5]])
Q, R = torch.diag(torch.tensor([10.0, 2.0])), 5.0
STARTS = torch.tensor([[2.0, 0.0], [-1.0, -1.0], [0.0, 1.5], [1.5, -2.0]])


@pytest.fixture(params=[wn.CEM, wn.MPPI])
def kind(request):
    return request.param


class Known(nn.Module):
    """Dynamics of a user's own, whose state is `advance(state, action)` with no noise."""

    feature_dim = 2
    initial = filter = step = distribution = starts = store = restore = NotImplemented

    def __init__(self, advance):
        super().__init__()
        self.advance = advance

    def imagine(self, state, actions, **_):
        rows = [state.deter]
        for action in actions.unbind(state.deter.dim() - 1):
            rows.append(self.advance(rows[-1], action))
        return at(torch.stack(rows[1:], -2))

    def rollout(self, state, policy, horizon, **_):
        start, actions = state, []
        for _ in range(horizon):
            actions.append(policy(state))
            state = at(self.advance(state.deter, actions[-1]))
        actions = torch.stack(actions, state.deter.dim() - 1)
        return self.imagine(start, actions), actions


class Head(nn.Module):
    """A reward, a continuation, a critic or an actor that is a known function of the features."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def predict(self, features):
        value = self.function(features)
        return SimpleNamespace(mean=value, sample=lambda generator: value)


def at(x):
    return wn.RSSMState(x, x[..., :0])


def known(advance, space, preset="v3", **heads):
    parts = {"decoder": False, "reward": False, "continuation": False} | heads
    return wn.WorldModel(OBS, space, small(preset), dynamics=Known(advance), **parts)


def learned(preset="v3", space=FORCE, **parts):
    model = scramble(wn.WorldModel(OBS, space, small(preset), **parts))
    return model, model(random_batch(model, 3, 5)).last.detach()


def push(x, u):
    return x @ A.T + u @ B.T


def quadratic(x, matrix):
    return ((x @ matrix) * x).sum(-1)


def cart_cost(states, u):
    return quadratic(states.deter, Q) + R * u[..., 0] ** 2


def riccati():
    """The least cost from x is x P x, under the force -K x."""
    whole = torch.tensor(linalg.solve_discrete_are(A, B, Q, [[R]])).float()
    return whole - Q, B.T @ whole @ A / (R + B.T @ whole @ B)


def excess(planner, **options):
    """The cost of steering each cart home, as a share above the least possible."""
    (least, _), x, plan, total = riccati(), STARTS, None, 0
    for _ in range(15):
        u, plan = planner(at(x), plan, **options)
        x = push(x, u)
        total = total + cart_cost(at(x), u)
    shares = (total + quadratic(x, least)) / quadratic(STARTS, least) - 1
    assert (shares > -1e-4).all(), "nothing can beat the optimum"
    return shares


def distance_to(space, target):
    """A cost on the actions alone."""
    goal = encode_actions(space, target)
    return lambda _, actions: 50 * (encode_actions(space, actions) - goal).square().sum(-1)


def first_draws(kind, space, plan, is_first):
    """The candidates `(2, N, H, ...)` with which a search starts."""
    drawn = []

    def cost(states, actions):
        drawn.append(actions)
        return states.deter[..., 0]

    planner = kind(known(lambda x, _: x, space), cost=cost, **QUICK | {"candidates": 2000})
    planner(at(torch.zeros(2, 2)), plan, is_first, generator=torch.Generator().manual_seed(0))
    return drawn[0]


def test_a_linear_system_is_steered_within_5_percent_of_the_optimal_cost(kind):
    planner = kind(known(push, FORCE), cost=cart_cost, horizon=6)
    assert excess(planner, sample=False).max() < 0.05
    assert excess(planner).mean() < 0.05


def test_mppi_does_not_stall_when_one_elite_takes_all_the_weight():
    planner = wn.MPPI(known(push, FORCE), cost=cart_cost, horizon=6, temperature=100)
    assert excess(planner).max() < 0.05


@pytest.mark.parametrize("given_as", [Head, lambda function: function], ids=["critic", "function"])
def test_a_value_makes_up_for_a_short_horizon(kind, given_as):
    model, (least, _) = known(push, FORCE), riccati()
    critic = given_as(lambda x: -quadratic(x, least))
    assert excess(kind(model, cost=cart_cost, horizon=1, **FEWER), sample=False).mean() > 0.2
    planner = kind(model, cost=cart_cost, horizon=1, critic=critic, **FEWER)
    assert excess(planner, sample=False).max() < 0.01


def test_a_good_actor_makes_up_for_a_poor_search(kind):
    model, (_, gain) = known(push, FORCE), riccati()
    poor = {"cost": cart_cost, "horizon": 8, "candidates": 3, "elites": 1, "iterations": 1}
    assert excess(kind(model, **poor)).mean() > 0.5
    assert excess(kind(model, **poor, actor=Head(lambda x: -x @ gain.T), proposals=1)).max() < 0.01


def test_a_poor_actor_does_no_harm(kind):
    actor = Head(lambda x: torch.full_like(x[..., :1], 3))
    planner = kind(known(push, FORCE), cost=cart_cost, horizon=6, actor=actor, **FEWER)
    assert excess(planner, sample=False).max() < 0.05


def test_discrete_plans_equal_those_of_an_exhaustive_search(kind):
    model = known(lambda x, choice: push(x, choice[..., None].float()), Discrete(3, start=-1))

    def cost(states, choices):
        return cart_cost(states, choices[..., None])

    plans = torch.tensor(list(itertools.product([-1, 0, 1], repeat=5))).expand(4, -1, -1)
    costs = cost(model.dynamics.imagine(at(STARTS).expand(3**5), plans), plans).sum(-1)
    best = plans[0, costs.argmin(1)]
    action, plan = kind(model, cost=cost, horizon=5)(at(STARTS), sample=False)
    assert_close((action, plan.argmax(-1) - 1), (best[:, 0], best))


def test_the_reward_head_is_maximised_unless_there_is_a_cost(kind):
    model = known(lambda x, u: x + u, FORCE, reward=Head(lambda x: -50 * x[..., 0] ** 2))
    options = QUICK | {"horizon": 1}
    action, _ = kind(model, **options)(at(STARTS), sample=False)
    assert_close(action, -STARTS[:, :1], atol=0.1, rtol=0)
    action, _ = kind(model, cost=distance_to(FORCE, [1.0]), **options)(at(STARTS), sample=False)
    assert_close(action, torch.ones(4, 1), atol=0.1, rtol=0)


@pytest.mark.parametrize(
    "discount, survival, waits", [(1, 1, 1), (0.6, 1, 1), (0.4, 1, 0), (1, 0.4, 0), (0.7, 0.7, 0)]
)
@pytest.mark.parametrize("as_value", [False, True])
def test_later_rewards_count_by_discount_and_continuation(
    kind, discount, survival, waits, as_value
):
    """The first action takes 10 at once, or waits a step for 20. A state is (step, that action)."""

    def advance(x, choice):
        return torch.stack((x[..., 0] + 1, torch.where(x[..., 0] == 0, choice, x[..., 1])), -1)

    reward = Head(lambda x: 10 * x[..., 0] * (x[..., 0] == x[..., 1] + 1))
    alive = Head(lambda x: torch.full_like(x[..., 0], survival))
    model = known(advance, Discrete(2), reward=reward, continuation=alive)
    ahead = {"horizon": 1, "critic": Head(lambda x: 20 * x[..., 1])} if as_value else {}
    planner = kind(model, discount=discount, **QUICK | ahead)
    assert planner(at(torch.zeros(2)), sample=False)[0] == waits


@pytest.mark.parametrize("preset", ["v3", "v3_2023"])
@pytest.mark.parametrize("later, waits", [(1.002, 0), (1.004, 1)])
def test_rewards_and_the_value_have_one_discount(kind, preset, later, waits):
    """A reward on the second step, or a value `later` times as large a step of 0.997 after."""

    def advance(x, choice):
        return torch.stack((x[..., 0] + 1, torch.where(x[..., 0] == 0, choice, x[..., 1])), -1)

    learnt = {"v3": 332 / 333, "v3_2023": 1}[preset]
    heads = {
        "reward": Head(lambda x: 1e4 * (x[..., 0] == 2) * (x[..., 1] == 0)),
        "continuation": Head(lambda x: torch.full_like(x[..., 0], learnt)),
    }
    model = known(advance, Discrete(2), preset, **heads)
    planner = kind(model, critic=Head(lambda x: 1e4 * later * x[..., 1]), **QUICK | {"horizon": 2})
    assert planner(at(torch.zeros(2)), sample=False)[0] == waits


def test_ending_an_episode_spares_no_cost(kind):
    """The choice 1 costs more, but ends the episode."""
    ends = Head(lambda x: (x[..., 0] == 0).float())
    model = known(lambda x, choice: x + choice[..., None], Discrete(2), continuation=ends)
    planner = kind(model, cost=lambda _, choices: 10 + 5 * choices, **QUICK)
    assert planner(at(torch.zeros(2)), sample=False)[0] == 0


class Position(nn.Module):
    def predict(self, features):
        return wn.distributions.Regression(features, event_dims=1)


@pytest.mark.parametrize("goal", [np.array([1.0, 1.0]), STARTS.flip(0) / 2], ids=["one", "each"])
def test_a_goal_is_reached_whatever_the_rewards_and_the_ends(kind, goal):
    heads = {
        "reward": Head(lambda x: 100 * x[..., 0]),
        "continuation": Head(lambda x: x[..., 0] * 0),
    }
    model = known(torch.add, Vector(2, low=-4, high=4), decoder=Position(), **heads)
    action, _ = kind(model, horizon=1, iterations=10)(at(STARTS), goal=goal, sample=False)
    assert_close(action, torch.as_tensor(goal).float() - STARTS, atol=0.1, rtol=0)


def test_goals_that_do_not_fit_are_explained(kind):
    model = known(push, FORCE, decoder=Position())
    with pytest.raises(ValueError, match="has a `cost`, so it takes no `goal`"):
        kind(model, cost=cart_cost, **QUICK)(at(STARTS), goal=STARTS)
    with pytest.raises(ValueError, match=r"`goal` has leading dimensions \(3,\)"):
        kind(model, **QUICK)(at(STARTS), goal=STARTS[:3])
    model = wn.WorldModel({"a": OBS, "b": OBS}, FORCE, small("v3"), encode_only=["a"])
    with pytest.raises(ValueError, match=r"one of the keys that are decoded, \['b'\]"):
        kind(model, **QUICK)(model.initial(), goal={"a": STARTS[0]})


def test_a_goal_may_hold_only_some_keys(kind):
    model = scramble(wn.WorldModel({"a": OBS, "b": OBS}, Discrete(5), small("v3")), 0.5)
    ahead = model.imagine(model.initial(5), torch.arange(5)[:, None], sample=False)
    goal = {"b": model.decode(ahead.features[:, 0])["b"].mean}
    planner = kind(model, horizon=1, candidates=64, elites=1, iterations=1)
    assert planner(model.initial(5), goal=goal)[0].tolist() == [0, 1, 2, 3, 4]


def test_a_cost_that_counts_is_discounted_too(kind):
    def cost(states, choices):
        total = states.deter[..., 0]
        return (choices == 0) + 10 * (total - choices > 0)  # a 1 is free now, and dear afterwards

    model = known(lambda x, choice: x + choice[..., None], Discrete(2))
    assert kind(model, cost=cost, discount=0.9, **QUICK)(at(torch.zeros(2)), sample=False)[0] == 0


@pytest.mark.parametrize(
    "space, target",
    [
        (gym.spaces.Discrete(5, start=2), 6),
        (gym.spaces.MultiDiscrete([3, 4]), [2, 1]),
        (gym.spaces.MultiBinary(3), [1, 0, 1]),
        (gym.spaces.Box(0, 10, (2, 1), np.float64), [[2.0], [10.0]]),
        (gym.spaces.Box(0, 6, (1,), np.int64), [4]),
        (gym.spaces.Box(-np.inf, np.inf, (1,)), [0.5]),
        (gym.spaces.Box(0, np.inf, (1,)), [0.0]),
        (gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(-2, 2, ())]), (2, -1.0)),
        (
            gym.spaces.Dict(
                arm=gym.spaces.Dict(grip=gym.spaces.Discrete(2), move=gym.spaces.Box(1, 3, (1,))),
                gear=gym.spaces.Discrete(4),
            ),
            {"arm": {"grip": 1, "move": [2.5]}, "gear": 3},
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_action_space_gets_its_cheapest_action(kind, space, target):
    model, state = learned(space=space)
    planner = kind(model, cost=distance_to(space, target), **QUICK | {"horizon": 1})
    actions, _ = planner(state)
    goal = encode_actions(space, target)
    assert_close(encode_actions(space, actions), goal.expand(3, -1), atol=0.15, rtol=0)
    assert space.contains(tree_map(lambda x: x[0].numpy(), actions))


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_is_searched_from_its_whole_state(kind, preset):
    """Enough candidates to hold every plan, so that the one elite is the best of all."""
    model, state = learned(preset, Discrete(3))
    critic = scramble(wn.Critic.from_preset(model.config, bins=3, output="gaussian"))
    plans = torch.tensor(list(itertools.product(range(3), repeat=2)))
    scores = []
    for plan in plans:
        features = model.dynamics.imagine(state, plan.expand(3, 2), sample=False).features
        reward = model.reward.predict(features).mean
        alive = model.continuation.predict(features).mean
        alive = alive * (1 - 1 / 333 if preset == "v3_2023" else 1)  # the others have learnt it
        last = reward[:, 1] + alive[:, 1] * critic.predict(features[:, 1]).mean
        scores.append(reward[:, 0] + alive[:, 0] * last)
    before = tree_map(torch.clone, state)
    planner = kind(model, critic=critic, horizon=2, candidates=128, elites=1, iterations=1)
    action, plan = planner(state)
    best = plans[torch.stack(scores).argmax(0)]
    assert_close((action, plan.argmax(-1), state), (best[:, 0], best, before))
    assert not plan.requires_grad


@pytest.mark.parametrize("preset", ["v3", "transformer", "state_space"])
@pytest.mark.parametrize("rows", [(0,), (slice(0),), (slice(None),), (None, slice(2))])
def test_any_leading_dimensions_with_an_actor_and_a_critic(kind, preset, rows):
    model, state = learned(preset, NESTED)
    state, config = state.select(*rows), model.config
    priors = {
        "actor": wn.Actor.from_preset(config, NESTED),
        "critic": wn.Critic.from_preset(config),
    }
    planner, lead = kind(model, **QUICK | {"iterations": 1} | priors), state.deter.shape[:-1]
    action, plan = planner(state, planner(state)[1], np.zeros(lead, bool))
    assert action["grip"].shape == action["move"].shape == (*lead, 2)
    assert plan.shape == (*lead, 3, 7)
    assert_close(plan[..., :5].sum(-1), torch.full((*lead, 3), 2.0))  # two sets of frequencies


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_model_of_any_precision_gives_actions_of_the_space(kind, dtype):
    model, state = learned()
    planner = kind(model.to(dtype), cost=distance_to(FORCE, [1.0]), **QUICK | {"horizon": 1})
    action, _ = planner(state.to(dtype=dtype))
    assert_close(action, torch.ones(3, 1), atol=0.3, rtol=0)


def test_the_search_starts_from_the_last_plan_a_step_later(kind):
    plan = torch.tensor([0.0, 1.0, -1.0]).view(1, 3, 1).expand(2, -1, -1)
    forces = first_draws(kind, FORCE, plan, False).median(1).values[..., 0]
    assert_close(forces, torch.tensor([[3.0, -3.0, 0.0]] * 2), atol=0.5, rtol=0)


@pytest.mark.parametrize("count", [3, 40])
def test_the_last_plan_favours_its_choices_and_rules_none_out(kind, count):
    plan = torch.eye(count)[:3].expand(2, -1, -1)
    choices = first_draws(kind, Discrete(count), plan, False)
    assert (choices[..., :2] == torch.tensor([1, 2])).float().mean() > 0.4
    assert (choices[:, 0, :2] == torch.tensor([1, 2])).all(), "the plan itself is a candidate"
    assert all(len(step.unique()) == count for step in choices.unbind(-1))


@pytest.mark.parametrize("space, width", [(FORCE, 1), (Discrete(3), 3)])
@pytest.mark.parametrize("is_first", [[True, False], np.array([1, 0]), torch.tensor([1.0, 0.0])])
def test_is_first_forgets_the_plan_of_that_environment_alone(kind, space, width, is_first):
    plan = torch.eye(width)[0].repeat(2, 3, 1)
    kept, fresh = first_draws(kind, space, plan, False), first_draws(kind, space, None, False)
    plan[0] = math.nan
    assert_close(first_draws(kind, space, plan, is_first), torch.stack((fresh[0], kept[1])))
    assert not torch.equal(kept[1], fresh[1])


def test_a_generator_is_the_only_source_of_noise(kind):
    model, state = learned(space=NESTED)
    actor = wn.Actor.from_preset(model.config, NESTED)
    planner, before = kind(model, actor=actor, stochastic=True, **QUICK), torch.get_rng_state()
    first, again, other = (
        tree_leaves(planner(state, generator=torch.Generator().manual_seed(n))) for n in (1, 1, 2)
    )
    assert_close((first, torch.get_rng_state()), (again, before), atol=0, rtol=0)
    assert not torch.equal(first[-1], other[-1])


@pytest.mark.parametrize("stochastic", [False, True])
def test_equal_plans_have_different_futures_only_if_stochastic(kind, stochastic):
    (model, state), futures = learned("v1", Discrete(1)), []

    def cost(states, _):
        futures.append(states.stoch)
        return states.stoch.sum(-1)

    kind(model, cost=cost, stochastic=stochastic, **QUICK)(state)
    assert (futures[0].std(1).max() > 0.01) == stochastic


def test_the_refit_weighs_elites_as_each_method_says(kind):
    drawn = []

    def cost(_, u):
        drawn.append(u / 3)
        return (u[..., 0] - 1).abs()

    planner = kind(known(push, FORCE), cost=cost, **QUICK | {"iterations": 1})
    action, plan = planner(at(STARTS[0]))
    scores, best = (3 * drawn[0] - 1).abs().sum((1, 2)).neg().topk(8)
    elites = drawn[0][best]
    weights = (0.5 * scores).softmax(0) if kind is wn.MPPI else torch.full((8,), 1 / 8)
    assert_close(plan, torch.einsum("e,eha->ha", weights, elites))
    allowed = elites[:, 0] if kind is wn.MPPI else plan[0]
    assert torch.isclose(action / 3, allowed).any()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_plans_without_a_finite_cost_are_avoided(kind, bad):
    def cost(_, u):
        return torch.where(u[..., 0] < 2, bad, 20 * u[..., 0])

    options = QUICK | {"horizon": 1, "elites": 32}
    action, _ = kind(known(push, FORCE), cost=cost, **options)(at(STARTS))
    assert ((action >= 2) & (action < 2.8)).all()


def test_the_search_goes_on_after_an_iteration_that_found_nothing(kind):
    penalties, distance = iter([math.inf, 0, 0, 0, 0]), distance_to(FORCE, [1.0])

    def cost(states, u):
        return distance(states, u) + next(penalties)

    action, _ = kind(known(push, FORCE), cost=cost, **QUICK | {"horizon": 1})(at(STARTS))
    assert_close(action, torch.ones(4, 1), atol=0.3, rtol=0)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"horizon": 0}, ValueError, "`horizon` must be at least 1"),
        ({"iterations": 1.5}, ValueError, "`iterations` must be an integer"),
        ({"elites": 65}, ValueError, "at least `elites` .65."),
        ({"actor": Head(abs), "proposals": 64}, ValueError, "`proposals` .64."),
        ({"discount": 1.5}, ValueError, "`discount` must be"),
        ({"discount": math.nan}, ValueError, "`discount` must be"),
        ({"cost": None}, ValueError, "no rewards, so plan with a `goal` or a `cost`"),
        ({"cost": lambda s, u: u}, ValueError, r"one number per step, \(4, 64, 3\); got \(4, "),
        ({"cost": lambda s, u: None}, ValueError, "one number per step"),
        ({"cost": lambda s, u: u[..., 0] * math.nan}, ValueError, "No plan has a finite score"),
        ({"actor": wn.Actor(2, Discrete(3))}, ValueError, "The actor chooses"),
        ({"critic": wn.Critic(5, units=4)}, ValueError, r"expects input of shape \(\.\.\., 5\)"),
        ({"model": nn.Identity()}, TypeError, "takes a wn.Model, got Identity"),
        ({"critic": 3}, TypeError, "`critic` must be a Critic or a function"),
        ({"critic": abs}, ValueError, r"one number per plan, \(4, 64\); got \(4, 64, 2\)"),
    ],
)
def test_bad_settings_are_explained(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind(**{"model": known(push, FORCE), "cost": cart_cost} | QUICK | options)(at(STARTS))


@pytest.mark.parametrize("temperature", [0, -1, math.inf])
def test_a_temperature_that_cannot_rank_is_refused(temperature):
    with pytest.raises(ValueError, match="`temperature` must be"):
        wn.MPPI(known(push, FORCE), cost=cart_cost, temperature=temperature)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((torch.zeros(4, 2, 1),), r"`plan` must have shape \(4, 3, 1\)"),
        ((torch.zeros(4, 3, 1), [True, False]), r"`is_first` has leading dimensions \(2,\)"),
        ((None, torch.zeros(4, 1)), r"`is_first` has leading dimensions \(4, 1\)"),
        ((np.zeros(4, bool),), "`plan` must have shape"),
    ],
)
def test_bad_calls_are_explained(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        kind(known(push, FORCE), cost=cart_cost, **QUICK)(at(STARTS), *arguments)


def test_a_bonus_sees_each_action_with_the_features_before_it(kind):
    model, seen = wn.create_model("tdmpc2", OBS, Discrete(3)), []

    def bonus(features, actions):
        seen.append((features, actions))
        return 10.0 * (actions == 2)

    state = model.step(STARTS, torch.zeros(4, dtype=torch.int64), [True] * 4)
    action, _ = kind(model, **QUICK, bonus=bonus)(state, sample=False)
    assert action.tolist() == [2] * 4
    features, actions = seen[0]
    assert_close(features[:, 5, 0], state.features)
    assert_close(features[:, 5, 1:], model.imagine(state, actions[:, 5, :-1]).features)
    with pytest.raises(ValueError, match="takes no `bonus`"):
        kind(model, **QUICK, bonus=bonus, published=True)(state, goal=STARTS)
