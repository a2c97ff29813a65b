import importlib.util
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import worldnets as wn
from tests import official
from tests.io import tiny
from tests.observations.samples import random_batch, small
from worldnets.agents import Actor
from worldnets.io import export_step
from worldnets.spaces import Discrete, Schema

gym = pytest.importorskip("gymnasium")

ort = pytest.importorskip("onnxruntime")
slow = pytest.mark.slow


def agent(obs_space, action_space, preset="dreamer_v3"):
    model = tiny.build(preset, obs_space, action_space)
    return model, tiny.scrambled(Actor.from_preset(model.config, action_space))


def session(path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def eager(model, actor, obs, prev_action, is_first, *state):
    with torch.no_grad():
        state = model.step(obs, prev_action, is_first, wn.RSSMState(*state), sample=False)
        return actor.predict(state.features).mode, *state


def drawn(space, rows):
    schema = Schema(space, images=False)
    samples = [schema.flatten(space.sample()) for _ in range(rows)]
    stacked = {key: np.stack([sample[key] for sample in samples]) for key in schema.leaves}
    return schema.unflatten({key: torch.from_numpy(x) for key, x in stacked.items()})


def named(space, name, value):
    return {f"{name}/{key}": x.numpy() for key, x in space.flatten(value).items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1"])
def test_onnxruntime_follows_the_eager_step_in_an_environment(tmp_path, name):
    env = gym.make(name, max_episode_steps=40)
    config = wn.presets.dreamer_v3("1m", encoder_layers=1)
    model = wn.WorldModel(env.observation_space, env.action_space, config)
    actor = tiny.scrambled(Actor.from_preset(config, env.action_space, layers=1))
    export_step(model, actor, tmp_path / "step.onnx")
    runtime = session(tmp_path / "step.onnx")

    # Each side carries its own action and state, so that an error would accumulate.
    ours = model.action_space.example(1), *model.rssm.initial(1)
    theirs, resets, actions = [x.numpy() for x in ours], 0, set()
    (obs, _), done = env.reset(seed=0), True
    for _ in range(100):
        inputs = dict(zip(("prev_action", "deter", "stoch"), theirs, strict=True))
        inputs |= {"obs": obs[None], "is_first": np.array([done])}
        theirs = runtime.run(["action", "next_deter", "next_stoch"], inputs)
        ours = eager(model, actor, obs[None], ours[0], [done], *ours[1:])
        for found, wanted in zip(theirs, ours, strict=True):
            torch.testing.assert_close(torch.from_numpy(found), wanted, rtol=0, atol=1e-4)
        assert env.action_space.contains(theirs[0][0])
        actions.add(theirs[0].item())
        obs, _, terminated, truncated, _ = env.step(theirs[0][0])
        if done := terminated or truncated:
            obs, resets = env.reset()[0], resets + 1
    assert resets >= 2 and len(actions) > 1


@slow
@pytest.mark.parametrize("preset", tiny.PRESETS)
@pytest.mark.lengthy
def test_any_space_exports_with_a_dynamic_batch(tmp_path, preset):
    box, spaces = gym.spaces.Box, gym.spaces
    obs_space = spaces.Dict(
        arm=spaces.Tuple((box(-9, 9, (), np.float64), spaces.Discrete(3, start=2))),
        flags=spaces.MultiBinary(3),
        image=box(0, 255, (3, 20, 30), np.uint8),
        seed=0,
        **{"arm-cam": box(0, 9, (16, 16))},  # sorts before "arm/0", but is nested after it
    )
    action_space = spaces.Dict(grip=spaces.MultiDiscrete([2, 3]), move=box(0, 5, (2,)), seed=0)
    model, actor = agent(obs_space, action_space, preset)
    program = export_step(model, actor, tmp_path / "step.onnx")
    runtime, module = session(tmp_path / "step.onnx"), program.module()
    assert {x.shape[0] for x in runtime.get_inputs() + runtime.get_outputs()} == {"batch"}
    for rows in (1, 5):
        obs, action, is_first = (
            drawn(obs_space, rows),
            drawn(action_space, rows),
            torch.arange(rows) == 3,
        )
        state = [torch.randn_like(x) for x in model.rssm.initial(rows)]
        state[0][is_first] = torch.nan
        wanted = eager(model, actor, obs, action, is_first, *state)
        torch.testing.assert_close(module(obs, action, is_first, *state), wanted)
        inputs = named(model.obs_space, "obs", obs) | named(
            model.action_space, "prev_action", action
        )
        inputs |= {
            "is_first": is_first.numpy(),
            "deter": state[0].numpy(),
            "stoch": state[1].numpy(),
        }
        found = runtime.run(["action/grip", "action/move", "next_deter", "next_stoch"], inputs)
        for value, expected in zip(found, (*wanted[0].values(), *wanted[1:]), strict=True):
            torch.testing.assert_close(torch.from_numpy(value), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "preset, runtime",
    [
        ("transformer", "torch"),
        pytest.param("transformer", "onnx", marks=slow),
        pytest.param("state_space", "onnx", marks=slow),
    ],
)
def test_a_carry_goes_round_through_the_graph(tmp_path, preset, runtime):
    config = small(preset, core_layers=1)
    model = tiny.scrambled(
        wn.WorldModel(wn.spaces.Vector(2), wn.spaces.Vector(1, low=-1, high=1), config)
    )
    actor = tiny.scrambled(Actor.from_preset(config, model.action_space, layers=1))
    model(random_batch(model, 1, 7)).loss.backward()  # the trained length is exported too
    path = tmp_path / "step.onnx" if runtime == "onnx" else None
    step = export_step(model, actor, path).module()
    if path:
        graph = session(path)

        def step(*inputs):
            pairs = zip(graph.get_inputs(), inputs, strict=True)
            return map(torch.from_numpy, graph.run(None, {k.name: x.numpy() for k, x in pairs}))

    batch = random_batch(model, 3, 7)
    batch["is_first"][:, 0], batch["is_first"][0, 1:] = True, False  # one row outlasts the window
    features = model(batch, sample=False).states.features.detach()
    state = [torch.full_like(x, torch.nan) for x in tree_leaves(model.dynamics.initial(3))]
    for t in range(7):
        row = (batch[name][:, t] for name in ("obs", "prev_action", "is_first"))
        action, *state = step(*row, *state)
        wanted = features[:, t], actor.predict(features[:, t]).mode
        torch.testing.assert_close((torch.cat(state[:2], 1), action), wanted, rtol=0, atol=1e-4)


@slow
def test_a_sampling_step_draws_from_the_policy(tmp_path):
    model, actor = agent(Discrete(2), {"grip": Discrete(3), "move": wn.spaces.Vector((1,))})
    export_step(model, actor, tmp_path / "step.onnx", sample=True)
    rows, start = 20000, model.rssm.initial(20000)
    obs, action = torch.ones(rows).long(), model.action_space.example(rows)
    inputs = {"obs": obs.numpy(), **named(model.action_space, "prev_action", action)}
    inputs |= {
        "is_first": np.ones(rows, bool),
        **{k: x.numpy() for k, x in start._asdict().items()},
    }
    grip, move, _, stoch = session(tmp_path / "step.onnx").run(None, inputs)
    with torch.no_grad():
        state = model.step(obs, action, torch.ones(rows))
        wanted = actor.predict(state.features).sample()
    np.testing.assert_allclose(stoch.mean(0), state.stoch.mean(0), atol=0.03)
    np.testing.assert_allclose(np.bincount(grip), wanted["grip"].bincount(), atol=0.03 * rows)
    np.testing.assert_allclose(move.std(), wanted["move"].std(), atol=0.03)


def test_the_program_is_a_snapshot_of_only_what_acting_needs():
    run, batch, wanted = official.load(), official.inputs(), official.expected()
    program = export_step(run.world_model, run.actor)
    assert not [name for name in program.state_dict if "decoder" in name or "reward" in name]
    assert run.world_model.training and run.world_model.rssm.fast and run.world_model.decoder
    for parameter in run.world_model.parameters():
        assert parameter.requires_grad
        parameter.detach().zero_()
    step, state = program.module(), run.world_model.rssm.initial(2)
    for t in range(4):
        obs, action = ({k: x[:, t] for k, x in batch[n].items()} for n in ("obs", "prev_action"))
        obs["tool"], action["grip"] = obs["tool"].long(), action["grip"].long()
        chosen, *state = step(obs, action, batch["is_first"][:, t], *state)
        assert official.error(state[0], wanted["deter"][:, t]) < 1e-4
        assert official.error(chosen["move"], wanted["policy/move/mean"][:, t]) < 1e-4


@slow
def test_a_saved_program_runs_without_worldnets(tmp_path):
    model, actor = agent(tiny.OBS_SPACE, tiny.ACTION_SPACE)
    export_step(model, actor, tmp_path / "step.pt2")
    inputs = model.obs_space.example(3), model.action_space.example(3), torch.ones(3).bool()
    inputs += tuple(model.rssm.initial(3))
    torch.save((inputs, eager(model, actor, *inputs)), tmp_path / "case.pt")
    script = (
        "import sys, torch; sys.modules['worldnets'] = None;"
        "inputs, wanted = torch.load('case.pt');"
        "torch.testing.assert_close(torch.export.load('step.pt2').module()(*inputs), wanted)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_mistakes_are_refused_before_anything_is_written(tmp_path, monkeypatch):
    model, actor = agent(Discrete(2), Discrete(3))
    with pytest.raises(TypeError, match="got Actor and WorldModel"):
        export_step(actor, model)
    with pytest.raises(ValueError, match="its own actor"):
        export_step(model, Actor.from_preset(model.config, Discrete(4)))
    with pytest.raises(ValueError, match="same device and dtype"):
        export_step(model, Actor.from_preset(model.config, Discrete(3)).double())
    with pytest.raises(ValueError, match="step.pt must end in .onnx"):
        export_step(model, actor, tmp_path / "step.pt")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"worldnets\[export\]"):
        export_step(model, actor, tmp_path / "step.onnx")
    assert not list(tmp_path.iterdir())
