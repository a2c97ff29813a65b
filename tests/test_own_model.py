"""A model of the user's own works with everything, and `wn.check_model` finds its faults."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import worldnets as wn
from tests.own_models import Mine, Recurrent, Stacking, State
from worldnets._base.states import select
from worldnets.spaces import Discrete, Image, Vector
from worldnets.testing import CHECKS, random_batch, run_check

PLACE, PUSH = Vector(2), Vector(2, low=-1, high=1)
OBS = {"arm": {"joints": Vector(2), "tool": Discrete(3)}, "eye": Image((8, 8, 3))}
ACTIONS = {"grip": Discrete(3), "move": Vector(2, low=-2, high=2)}
STYLES = {
    "named tuple": lambda: Mine(PLACE, ACTIONS),
    "dict": lambda: Recurrent(OBS, ACTIONS),
    "property": lambda: Stacking(Discrete(3), 3),
}


def replay_of(model, batch):
    rows, length = batch["is_first"].shape
    replay = wn.SequenceReplay(model.obs_space, model.action_space, rows * length, rows, seed=0)
    for t in range(length):
        flags = {"is_first": [t == 0] * rows, "is_last": [False] * rows}
        replay.add(**select(batch, slice(None), t) | flags | {"is_terminal": [False] * rows})
    return replay


@pytest.fixture(scope="module")
def learnt():
    """`Mine` and its data: a point drifts home, is pushed, and earns its first coordinate."""
    torch.manual_seed(0)
    model = Mine(PLACE, PUSH)
    batch = random_batch(model, 8, 12)
    for t in range(1, 12):
        batch["obs"][:, t] = 0.5 * batch["obs"][:, t - 1] + batch["prev_action"][:, t]
    replay = replay_of(model, batch | {"reward": batch["obs"][..., 0]})
    optimizer = model.make_optimizer(0.03)
    for _ in range(300):
        optimizer.zero_grad()
        model(replay.sample(8, 4)).loss.backward()
        optimizer.step()
    return model, replay


def test_it_is_evaluated(learnt):
    report = wn.evaluate(*learnt, context=2, horizon=4, windows=16)
    assert list(report.errors) == ["reward", "dynamics"]
    for errors in report.errors.values():
        assert errors["prediction"].max() < 1e-4 and errors["shuffled_actions"].min() > 0.1
    # It infers no rewards, so each is predicted from the step before.
    assert report.errors["reward"]["reconstruction"].max() < 1e-4


@pytest.mark.parametrize("kind", [wn.CEM, wn.MPPI])
def test_it_is_planned_in_for_rewards_a_goal_or_a_cost(learnt, kind):
    model, _ = learnt
    state = model.step(np.array([1, -1], np.float32), [0.0, 0.0], True)
    planner, near = kind(model, horizon=1), {"atol": 0.1, "rtol": 0}
    assert planner(state, sample=False)[0][0] > 0.9
    action, _ = planner(state, goal=[0.2, 0.1], sample=False)
    assert_close(action, torch.tensor([-0.3, 0.6]), **near)
    planner = kind(model, horizon=1, cost=lambda ahead, _: 20 * ahead.features.square().sum(-1))
    assert_close(planner(state, sample=False)[0], torch.tensor([-0.5, 0.5]), **near)


def test_an_agent_learns_in_it_and_is_saved_loaded_and_exported(learnt, tmp_path):
    model, replay = learnt
    agent = wn.Dreamer(model, horizon=2)
    optimizer = torch.optim.Adam([*agent.actor.parameters(), *agent.critic.parameters()], 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        agent(replay.sample(8, 4)).loss.backward()
        optimizer.step()
        agent.update_slow()
    wn.save(agent, tmp_path / "agent")
    loaded = wn.load(tmp_path / "agent")
    inputs = torch.randn(5, 2), torch.zeros(5, 2), torch.ones(5).bool()
    action, state = agent.act(*inputs, sample=False)
    assert (action[:, 0] > 0.5).all() and type(loaded.model) is Mine
    exported = wn.export_step(loaded.model, loaded.actor).module()
    assert_close(exported(*inputs, torch.zeros(5, 2)), (action, *state))


@pytest.mark.parametrize("style", STYLES)
def test_each_style_passes_the_checks_and_is_evaluated(style):
    model = STYLES[style]()
    wn.check_model(model)
    names = {"named tuple": ["reward", "dynamics"], "property": ["dynamics"]}
    decoded = ["obs/arm/joints", "obs/arm/tool", "obs/eye", "reward"]
    report = wn.evaluate(model, replay_of(model, random_batch(model)), 2, 3, 4)
    assert list(report.errors) == names.get(style, decoded)


@pytest.mark.parametrize(
    "args, keywords",
    [((), {}), ((np.int64(6), (4, 3)), {"noise": np.float32(0.5)}), ((), {"hidden": [3]})],
)
def test_its_keywords_come_back_from_its_file(args, keywords, tmp_path):
    model = Recurrent(OBS, ACTIONS, *args, **keywords)
    model.loss_weights["obs"], batch = 2.0, random_batch(model)
    wn.save(model, tmp_path / "model")
    loaded = wn.load(tmp_path / "model")
    assert (loaded.hidden, loaded.noise) == (model.hidden, model.noise)
    assert_close(loaded(batch), model(batch), atol=0, rtol=0)


def test_a_file_keeps_the_default_that_its_model_had(tmp_path, monkeypatch):
    wn.save(Recurrent(OBS, ACTIONS), tmp_path / "model")
    monkeypatch.setitem(Recurrent.__init__.__kwdefaults__, "noise", 0.3)
    assert wn.load(tmp_path / "model").noise == 0.1
    with pytest.raises(ValueError, match="its `noise` is 0.3, but the file's is 0.1"):
        wn.load(tmp_path / "model", into=Recurrent(OBS, ACTIONS))


def test_a_subclass_comes_back_as_itself_once_it_is_defined(tmp_path, monkeypatch):
    class Variant(Mine):
        def __init__(self, obs_space, action_space, kind="linear"):
            super().__init__(obs_space, action_space)
            self.kind = kind

    wn.save(Variant(PLACE, PUSH), tmp_path / "model")
    assert type(wn.load(tmp_path / "model")) is Variant
    monkeypatch.delitem(wn.core.saveable.KINDS, Variant.kind)
    with pytest.raises(ValueError, match="Variant' is unknown.*define or import its class first"):
        wn.load(tmp_path / "model")


def test_arguments_that_a_file_cannot_hold_need_into(tmp_path):
    wn.save(model := Stacking(Discrete(3)), tmp_path / "model")
    with pytest.raises(ValueError, match="`actions` is an object of your own.*into=model"):
        wn.load(tmp_path / "model")
    filled = wn.load(tmp_path / "model", into=Stacking(Discrete(3)))
    assert_close(filled.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_acting_and_planning_leave_batch_statistics_as_they_are():
    model = Recurrent(OBS, ACTIONS)
    before = [x.clone() for x in model.buffers()]
    state = model.step(model.obs_space.example(), model.action_space.example(), True)
    actor = wn.Actor.from_preset(model, ACTIONS)
    wn.CEM(model, horizon=2, candidates=8, elites=2, actor=actor, proposals=2)(state)
    assert_close(list(model.buffers()), before)
    assert before and model.training


def test_mistakes_are_explained():
    model = Mine(PLACE, PUSH)
    with pytest.raises(AttributeError, match="`latent` is a member of Mine already"):
        model.latent = nn.Linear(2, 2)
    with pytest.raises(NotImplementedError, match="Model must define `observe`"):
        wn.Model(PLACE, PUSH, 2).step(torch.zeros(2), torch.zeros(2), True)
    with pytest.raises(TypeError, match="that has `features`; got Tensor"):
        model.step(torch.zeros(2), torch.zeros(2), True, torch.zeros(2))
    with pytest.raises(ValueError, match=r"`state` has leading dimensions \(3,\)"):
        model.step(torch.zeros(2), torch.zeros(2), True, model.initial(3))
    with pytest.raises(ValueError, match="names from .* to skip"):
        wn.check_model(model, skip=["exporting"])


def changed(method, change):
    """A fault: what `Mine`'s method gives is passed through `change`, with its arguments."""

    def faulty(self, *args, **draw):
        return change(getattr(Mine, method)(self, *args, **draw), *args)

    return {method: faulty}


def seeing(features):
    return wn.Trajectory(features, State(features[:, -1]))


def counting(self, batch, **draw):
    self.net.calls += 1
    return Mine.forward(self, batch)


def with_counter(self, *spaces):
    Mine.__init__(self, *spaces)
    self.net.register_buffer("calls", torch.zeros(()))


FAULTS = [
    ("only_training_changes", {"__init__": with_counter, "forward": counting}),
    ("frozen_parts_stay", {"__init__": with_counter, "forward": counting}),
    ("shapes", changed("imagine", lambda x, *_: x._replace(reward=x.reward[..., None]))),
    ("shapes", changed("observe", lambda x, obs, *_: x._replace(last=State(obs[:, 0])))),
    ("stepping_equals_observing", changed("observe", lambda _, obs, *__: seeing(obs.cumsum(1)))),
    ("resets_cut", changed("observe", lambda _, obs, actions, *__: seeing(obs + actions))),
    ("resets_cut", changed("observe", lambda _, obs, *__: seeing(obs.cumsum(1)))),
    ("leading_dimensions", changed("observe", lambda _, obs, *__: seeing(obs - obs.mean(0)))),
    ("leading_dimensions", {"initial": lambda _, rows, *__: State(torch.zeros(rows, 2))}),
    ("rollouts_equal_imagining", changed("imagine", lambda x, state, _: x._replace(last=state))),
    ("generators_decide", changed("forward", lambda x, _: x._replace(loss=torch.rand(())))),
    ("training", changed("forward", lambda x, _: x._replace(loss=0 * x.loss))),
    ("training", {"forward": lambda self, _: wn.Output(self.net.weight.square().sum(), {})}),
    ("saving", {"state_dict": lambda _: {}, "load_state_dict": lambda *_: None}),
    ("summaries", changed("forward", lambda x, batch: x._replace(loss=x.losses["next"][1].sum()))),
    ("export", changed("observe", lambda x, obs, *_: x if obs.sum() > 0 else seeing(-obs))),
    ("planning", {"goal_cost": lambda _, features, goal: (features - goal).square()}),
    ("dreaming", changed("imagine", lambda x, *_: x._replace(reward=x.reward * math.nan))),
]


def test_every_check_has_a_planted_fault():
    assert {check for check, _ in FAULTS} == set(CHECKS)


@pytest.mark.filterwarnings("ignore:ReturnNorm")
@pytest.mark.parametrize("check, methods", FAULTS, ids=[check for check, _ in FAULTS])
def test_a_check_finds_its_fault(check, methods):
    if check == "summaries":
        pytest.importorskip("torchinfo")
    run_check(check, Mine(PLACE, PUSH))
    with pytest.raises(AssertionError, match=f"^{check}: "):
        wn.check_model(type("Faulty", (Mine,), methods)(PLACE, PUSH), set(CHECKS) - {check})


def test_checking_leaves_the_model_and_the_random_state_as_they_were():
    model = Mine(PLACE, PUSH)
    before = model.net.weight.clone(), torch.get_rng_state()
    wn.check_model(model, skip=["export"])
    assert_close((model.net.weight, torch.get_rng_state()), before, atol=0, rtol=0)
    assert model.training
