"""What every registered model promises. A new family is tested here once it has its name."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import worldnets as wn
from tests.observations.samples import scramble
from worldnets._base.states import expand, select
from worldnets.spaces import Discrete, Image, Vector
from worldnets.testing import CHECKS, random_batch, run_check

OBS = {"arm": {"joints": Vector(2), "tool": Discrete([3, 2], start=1)}, "eye": Image((12, 16, 3))}
ACTIONS = {"grip": Discrete(3, start=1), "move": (Vector(2, low=[-2, 0], high=[2, 5]),)}
# By name, the keywords of `create_model`. The windows are shorter than the checks' sequences.
CHANGES = {
    "transformer": {"window": 3},
    "state_space": {"core_layers": 2},
    "dreamer4": {"patch": 8, "layers": 2, "tokenizer_time_every": 2, "tokenizer_frames": None},
    "pets": {"width": 16, "layers": 1},
    "flow": {"channels": (4, 8), "width": 8},
    "diamond": {"channels": (8,), "depths": (1,), "width": 8, "memory": 8, "steps": 2},
    "dino_wm": {"encoder": None, "encoder_layers": 1, "encoder_width": 12, "image_size": 28},
}

every_model = pytest.mark.parametrize("name", wn.list_models())


def create(name, actions=ACTIONS, **changes):
    return wn.create_model(name, OBS, actions, **CHANGES.get(name, {}) | changes)


@every_model
@pytest.mark.parametrize(
    "check", [pytest.param(x, marks=[pytest.mark.slow] * (x == "export")) for x in CHECKS]
)
def test_the_contract(name, check):
    run_check(check, create(name))


@every_model
def test_it_comes_back_from_its_file_alone(name, tmp_path):
    model = scramble(create(name))
    model(batch := random_batch(model))
    wn.save(model, tmp_path / "model")
    loaded = wn.load(tmp_path / "model")
    assert type(loaded) is type(model) and loaded.describe() == model.describe()
    assert_close(*(x.eval()(batch, sample=False) for x in (loaded, model)), atol=0, rtol=0)


@every_model
def test_its_heads_can_be_left_out_for_data_without_rewards(name):
    model = create(name, reward=False, continuation=False)
    batch = {key: random_batch(model)[key] for key in ("obs", "prev_action", "is_first")}
    ahead = model.imagine(model.initial(4), batch["prev_action"])
    assert model(batch).loss.isfinite() and ahead.reward is ahead.alive is None
    with pytest.raises(ValueError, match="no reward head"):
        wn.Dreamer(model)
    with pytest.raises(ValueError, match="plan with a `goal` or a `cost`"):
        wn.CEM(model, horizon=1, candidates=4, elites=2)(model.initial())


@every_model
def test_a_misspelt_change_is_refused(name):
    with pytest.raises(TypeError, match="has no field `wdith`"):
        create(name, wdith=8)


@every_model
@torch.no_grad()
def test_a_search_finds_the_plan_that_ends_nearest_to_each_goal(name):
    """With enough candidates to hold every plan, the one elite is the best of all."""
    model = scramble(create(name, Discrete(3)), 0.2).eval()
    batch = random_batch(model)
    state = model.observe(batch["obs"], batch["prev_action"], batch["is_first"], sample=False).last
    goals, costs = select(batch["obs"], slice(None), 0), torch.zeros(4, 3)
    for row in range(4):
        starts, goal = expand(select(state, row), 0, 3), model.encode_goal(select(goals, row))
        ahead = model.imagine(starts, torch.arange(3)[:, None], sample=False)
        costs[row] = model.goal_cost(ahead.features[:, 0], goal)
    planner = wn.CEM(model, horizon=1, candidates=40, elites=1, iterations=1)
    chosen = planner(state, goal=goals)[0]
    assert_close(costs[range(4), chosen], costs.amin(1))
    assert (costs.amax(1) > costs.amin(1)).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, updates", [("dreamer_v3", 150), ("r2dreamer", 100), ("dreamer4", 50)]
)
def test_a_tiny_model_learns_a_corridor_and_walks_to_a_goal(name, updates):
    """One model for each way to score a goal: by a decoder, by surprise and by distance."""
    model = wn.create_model(name, Vector(5), Discrete(3), reward=False, continuation=False)
    optimizer, sights, first = model.make_optimizer(), torch.eye(5), torch.arange(4) == 0
    for _ in range(updates):
        cells, actions = torch.randint(5, (32, 4)), torch.randint(3, (32, 4))
        for t in range(1, 4):
            cells[:, t] = (cells[:, t - 1] + actions[:, t] - 1).clamp(0, 4)
        batch = {"obs": sights[cells], "prev_action": actions, "is_first": first.expand(32, 4)}
        optimizer.zero_grad()
        model(batch).loss.backward()
        optimizer.step()
    planner = wn.CEM(model, horizon=4, candidates=32, elites=4, iterations=2)
    (cell, goal), state = torch.cartesian_prod(torch.arange(5), torch.arange(5)).T, None
    action = torch.zeros(25).long()
    for t in range(5):
        state = model.step(sights[cell], action, [t == 0] * 25, state)
        action, _ = planner(state, goal=sights[goal])
        cell = (cell + action - 1).clamp(0, 4)
    assert (cell == goal).sum() >= 18  # five by chance


def with_placeholders(model):
    """Two batches that differ only in the observations that they lack."""
    batch, other = random_batch(model), random_batch(model)["obs"]
    missing = batch["is_first"].roll(-1, 1) & (torch.arange(4) < 3)[:, None]

    def mixed(own, stand_in):
        return torch.where(missing.view(*missing.shape, *[1] * (own.dim() - 2)), stand_in, own)

    batch |= {"obs_missing": missing}
    return batch, batch | {"obs": tree_map(mixed, batch["obs"], other)}


def gradients(module, batch):
    module = copy.deepcopy(module)  # a call may move running statistics
    torch.manual_seed(1)
    learning = [weight for weight in module.parameters() if weight.requires_grad]
    return torch.autograd.grad(module(batch).loss, learning, materialize_grads=True)


@every_model
def test_a_placeholder_for_a_last_observation_changes_no_gradient(name):
    model = scramble(create(name))
    batch, other = with_placeholders(model)
    assert_close(gradients(model, other), gradients(model, batch))
    for each in batch, other:
        del each["obs_missing"]
    with pytest.raises(AssertionError):
        assert_close(gradients(model, other), gradients(model, batch))


@every_model
def test_the_reward_and_the_true_end_of_a_step_without_its_observation_are_learnt(name):
    model = scramble(create(name))
    batch, _ = with_placeholders(model)
    missing, wanted = batch["obs_missing"], gradients(model, batch)
    ahead = model.imagine(model.initial(4), batch["prev_action"])
    if ahead.reward is None:
        pytest.skip("it predicts no rewards")
    changes = [{"reward": batch["reward"] + 3 * missing}]
    changes += [] if ahead.alive is None else [{"is_terminal": batch["is_terminal"] & ~missing}]
    for change in changes:
        with pytest.raises(AssertionError):
            assert_close(gradients(model, batch | change), wanted)


@every_model
def test_training_with_placeholders_never_reads_a_value_on_the_host(name):
    """Meta tensors have no values, so any such read raises. It would stall a GPU."""
    model = create(name)
    batch = tree_map(lambda x: x.to("meta"), with_placeholders(model)[0])
    assert model.to("meta")(batch).loss.is_meta


@pytest.mark.parametrize("name", ["dreamer_v3", "transformer", "dreamer4"])
def test_a_placeholder_changes_no_gradient_of_an_agent(name):
    agent = scramble(wn.Dreamer(create(name), horizon=2), 0.01).eval()
    assert_close(*(gradients(agent, batch) for batch in with_placeholders(agent.model)))
