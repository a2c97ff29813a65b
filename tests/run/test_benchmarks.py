"""Each benchmark's environment keeps its protocol."""

import numpy as np
import pytest

import worldnets as wn

benchmarks = pytest.importorskip("worldnets.run.benchmarks")


def make(benchmark, name, model="dreamer_v3"):
    return benchmarks.BENCHMARKS[benchmark].make(
        name, benchmarks.flags_of(benchmark, model)["repeat"]
    )


def test_atari_has_four_frames_to_a_step_and_no_sticky_actions():
    pytest.importorskip("ale_py")
    env = make("atari100k", "Pong")
    ale, starts = env.unwrapped.ale, set()
    for seed in range(3):
        obs, _ = env.reset(seed=seed)
        starts.add(before := ale.getEpisodeFrameNumber())
        env.step(0)
        assert ale.getEpisodeFrameNumber() == before + 4
    assert len(starts) > 1 and max(starts) <= 30 and obs.shape == (64, 64, 3)
    assert ale.getFloat("repeat_action_probability") == 0 and env.action_space.n == 6
    assert ale.getInt("max_num_frames_per_episode") == 108_000


@pytest.mark.parametrize("model, seconds", [("dreamer_v3", 0.025), ("tdmpc2", 0.05)])
def test_control_repeats_as_each_paper_does(model, seconds, monkeypatch):
    pytest.importorskip("shimmy")
    monkeypatch.setenv("MUJOCO_GL", "disable")
    env = make("dmc_proprio", "walker-walk", model)
    env.reset(seed=0)
    env.step(np.zeros(6))
    assert env.unwrapped.physics.time() == pytest.approx(seconds)


@pytest.mark.parametrize("name, camera", [("walker-walk", 0), ("quadruped-run", 2)])
def test_control_from_pixels_uses_the_camera_that_follows_the_body(name, camera, monkeypatch):
    pytest.importorskip("shimmy")
    monkeypatch.setenv("MUJOCO_GL", "disable")
    asked = []

    def render(_, **options):
        asked.append(options)
        return np.zeros((options["height"], options["width"], 3), np.uint8)

    monkeypatch.setattr("dm_control.mujoco.engine.Physics.render", render)
    assert make("dmc_vision", name).reset(seed=0)[0].shape == (64, 64, 3)
    assert asked[-1]["camera_id"] == camera


def test_crafter_has_its_whole_map_and_its_score():
    env = make("crafter", "crafter")
    env.reset(seed=0)
    assert env.unwrapped.game._area == (64, 64)
    episodes = [{"wood": 2, "iron": 0}, {"wood": 0, "iron": 0}]
    score = benchmarks.BENCHMARKS["crafter"].scores("", None, episodes)["crafter_score"]
    assert score == pytest.approx(51**0.5 - 1)


def test_the_command_evaluates_at_intervals_and_gives_the_benchmarks_score(command, metrics):
    pytest.importorskip("ale_py")
    small = "--size tiny --steps 8 --evaluate-every 4 --episodes 1 --no-accelerate --logdir run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("worldnets.run.train_command.play", lambda *_, **__: np.array([16.1]))
        status, out, errors = command(f"train Breakout --benchmark atari100k {small}")
    assert status == 0 and "human_normalized: 0.5" in out, errors
    assert [(x["step"], x["frames"]) for x in metrics() if "frames" in x] == [(4, 16), (8, 32)]
    assert wn.load("run").model.action_dim == 4
    assert "no game 'Pang'" in command("train Pang --benchmark atari100k")[2]
