"""What TD-MPC2 does beyond the reference run."""

import copy

import pytest
import torch
from torch.testing import assert_close

import worldnets as wn
from tests.observations.samples import scramble
from worldnets.run.loops import learner
from worldnets.spaces import Discrete, Image, Vector
from worldnets.testing import random_batch

SMALL = {"width": 16, "latent_dim": 8, "encoder_width": 8, "channels": 2, "bins": 11, "q_heads": 3}
MIXED = {"grip": Discrete([2, 3], start=1), "move": Vector(2, low=[-2, 0], high=[2, 5])}


def build(obs=None, actions=MIXED, **options):
    return wn.TDMPC2(wn.create_model("tdmpc2", obs or Vector(3), actions, **SMALL), **options)


def gradients(agent, batch):
    agent.zero_grad()
    agent(batch, sample=False).loss.backward()
    return wn.training.flatten_gradients(agent)


def test_steps_after_an_episodes_end_teach_nothing():
    agent = scramble(build()).eval()
    batch = random_batch(agent.model, 3, 4)  # the first window starts another episode at step 2
    other = copy.deepcopy(batch)
    other["obs"][0, 2:], other["reward"][0, 2:], other["is_terminal"][0, 2:] = 9, 9, True
    assert_close(gradients(agent, other), gradients(agent, batch))
    other["reward"][0, 1] = 9
    assert not torch.allclose(gradients(agent, other), gradients(agent, batch))


def test_only_a_true_end_stops_the_bootstrap():
    agent = scramble(build()).eval()
    batch = random_batch(agent.model, 2, 4)
    target = agent(batch, sample=False).td_target
    assert target[0, 0] == batch["reward"][0, 1] and target[1, 0] != batch["reward"][1, 1]


def test_the_policy_and_the_rest_train_apart():
    agent = scramble(build())
    agent(random_batch(agent.model)).losses["policy"].mean().backward()
    assert {k.split(".")[0] for k, x in agent.named_parameters() if x.grad is not None} == {
        "policy"
    }
    groups = agent.make_optimizer(1e-3).param_groups
    assert [(x["lr"], x["eps"]) for x in groups] == [(1e-3, 1e-8), (3e-4, 1e-8), (1e-3, 1e-5)]
    assert sum(len(x["params"]) for x in groups) == sum(x.requires_grad for x in agent.parameters())


def test_the_targets_follow_by_their_rate():
    agent = scramble(build())
    live, slow = (wn.training.flatten_parameters(x) for x in (agent.q, agent.target_q))
    agent.update_slow()
    assert_close(wn.training.flatten_parameters(agent.target_q), 0.95 * slow + 0.05 * live)


@pytest.mark.parametrize("options", [{}, {"plan": False}, {"authors_planner": True}])
def test_any_space_is_acted_in_and_the_agent_is_one_file(options, tmp_path):
    obs = {
        "eye": Image((30, 40, 1)),
        "grid": Image((5, 5, 2), bool),
        "arm": Vector(2),
        "tool": Discrete(3),
    }
    agent = scramble(build(obs, **options))
    wn.save(agent, tmp_path / "agent")
    batch, results = random_batch(agent.model, 4, 1), []
    step = wn._base.states.select(
        (batch["obs"], batch["prev_action"], batch["is_first"]), slice(None), 0
    )
    for each in agent, wn.load(tmp_path / "agent"):
        generator = torch.Generator().manual_seed(0)
        _, state = each.act(*step, generator=generator)
        results.append(each.act(*step[:2], [False] * 4, state, generator=generator)[0])
    assert_close(*results)
    move, grip = results[0]["move"], results[0]["grip"]
    assert (move >= torch.tensor([-2, 0])).all() and (move <= torch.tensor([2, 5])).all()
    assert (grip >= 1).all() and (grip <= torch.tensor([2, 3])).all()


@pytest.mark.slow
def test_it_learns_a_bandit_with_mixed_actions():
    actions = {"arm": Discrete(3), "force": Vector(1, low=0, high=4)}
    model = wn.create_model("tdmpc2", Vector(1), actions, width=32, latent_dim=8, discount=0.0)
    agent = wn.TDMPC2(model)
    learn = learner(agent, agent.make_optimizer(3e-3))
    for _ in range(200):
        batch = random_batch(model, 64, 2)
        chosen = batch["prev_action"]
        batch["reward"] = 2.0 * (chosen["arm"] == 1) - (chosen["force"][..., 0] - 3).square()
        learn(batch)
    for agent.plan in True, False:
        action, _ = agent.eval().act([0.5], model.action_space.example(), True, sample=False)
        assert action["arm"] == 1 and abs(action["force"] - 3) < 0.6


@pytest.mark.parametrize(
    "length, discount, start", [(25, 0.95, 1000), (500, 0.99, 2500), (5000, 0.995, 25_000)]
)
def test_the_episodes_length_sets_the_discount_and_the_random_start(length, discount, start):
    with torch.device("meta"):
        model = wn.create_model("tdmpc2", Vector(3), MIXED, "5m", episode_length=length)
    recipe = model.agent_recipe
    assert model.discount == pytest.approx(discount)
    assert (recipe.updates_due(start - 1), recipe.updates_due(start)) == (0, start)


def test_a_random_shift_is_a_crop_of_the_padded_image():
    images = torch.randn(60, 2, 9, 7)
    padded = torch.nn.functional.pad(images, (1, 1, 1, 1), "replicate")
    crops = torch.stack([padded[..., i : i + 9, j : j + 7] for i in range(3) for j in range(3)])
    matches = (crops == wn.random_shift(images, 1)).flatten(2).all(-1)
    assert (matches.sum(0) == 1).all() and matches.any(1).all()


def test_other_models_are_refused():
    with pytest.raises(ValueError, match="wn.Dreamer"):
        wn.TDMPC2(wn.create_model("dreamer_v3", Vector(3), MIXED))


@pytest.mark.parametrize("favourite", [0, 2])
def test_between_choices_of_equal_value_the_search_follows_the_prior(favourite):
    agent = wn.TDMPC2(wn.create_model("tdmpc2", Vector(3), Discrete(3), continuation=False)).eval()
    agent.policy.mlp.model[-1].bias.data[favourite] = 0.5
    action, _ = agent.act(torch.randn(20, 3), torch.zeros(20).long(), [True] * 20, sample=False)
    assert action.tolist() == [favourite] * 20


@pytest.mark.parametrize("changes", [{}, {"sigreg_weight": 0}], ids=["default", "without"])
def test_without_rewards_sigreg_undoes_a_collapse(changes):
    options = SMALL | changes | {"reward": False, "continuation": False}
    model = wn.create_model("tdmpc2", Vector(3), Vector(2, low=-1, high=1), **options)
    [*model.encoder.parameters()][-2].data.fill_(0.01)  # the last norm's gain
    batch = model.example_batch(64, 2) | {"obs": torch.randn(64, 1, 3).expand(-1, 2, -1)}
    assert model(batch).losses["sigreg"].item() == pytest.approx(0.4 * 64, rel=0.02)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(100):
        optimizer.zero_grad()
        model(batch).loss.backward()
        optimizer.step()
    spread = model.encode(batch["obs"][:, 0]).std(0).mean().item()
    assert spread < 0.02 if changes else spread > 0.06
